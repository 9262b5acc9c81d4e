// Linux without a C library. The port that includes this has defined `call`, `spawn` and the number of `FUTEX`.
enum { READ = 63, WRITE = 64, EXIT = 93, EXIT_GROUP = 94, YIELD = 124, MMAP = 222 };

void system_sleep(uint32_t* word, uint32_t seen) { call(FUTEX, (long)word, 128, seen, 0, 0); }
void system_wake(uint32_t* word) { call(FUTEX, (long)word, 129, INT32_MAX, 0, 0); }
char* system_memory(size_t bytes) { return (char*)call(MMAP, 0, bytes, 3, 0x22, -1); }
long system_read(char* to, size_t bytes) { return call(READ, 0, (long)to, bytes, 0, 0); }
long system_write(const char* from, size_t bytes) { return call(WRITE, 1, (long)from, bytes, 0, 0); }

void system_yield(void) { call(YIELD, 0, 0, 0, 0, 0); }
void system_end_thread(void) { call(EXIT, 0, 0, 0, 0, 0); }

void system_fail(const char* reason) {
  for (; *reason; ++reason) call(WRITE, 2, (long)reason, 1, 0, 0);
  call(EXIT_GROUP, 2, 0, 0, 0, 0);
}

// The threads share memory, files and signal handlers.
void system_start_thread(char* stack_end, void (*function)(void)) {
  if (spawn(0x50f00, stack_end, function) < 0) system_fail("a thread cannot be started");
}

static struct { void (*function)(int, void*); void* shared; port_counter started, ended; } threads;

static void start(void) {
  threads.function(port_signal(&threads.started), threads.shared);
  port_signal(&threads.ended);
  system_end_thread();
}

void port_run_threads(int count, void (*function)(int, void*), void* shared) {
  char* const stacks = system_memory(count * SYSTEM_STACK);
  threads.function = function, threads.shared = shared, threads.started.count = threads.ended.count = 0;
  for (int i = 1; i <= count; ++i) system_start_thread(stacks + i * SYSTEM_STACK, start);
  port_await(&threads.ended, count);
}

void _start(void) { call(EXIT_GROUP, run(), 0, 0, 0, 0); }

#include "freestanding.h"
