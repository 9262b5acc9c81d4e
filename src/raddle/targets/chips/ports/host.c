// The port for the machine that Raddle runs on. It supplies what system.h declares, from the C library.
#include <linux/futex.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "system.h"

void system_sleep(uint32_t* word, uint32_t seen) { syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL); }

void system_wake(uint32_t* word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX); }

char* system_memory(size_t bytes) {
  return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

long system_read(char* to, size_t bytes) { return read(STDIN_FILENO, to, bytes); }

long system_write(const char* from, size_t bytes) { return write(STDOUT_FILENO, from, bytes); }

// A thread, and the call that it is to make.
typedef struct {
  pthread_t handle;
  void (*function)(int, void*);
  void* shared;
  int index;
} thread;

static void* start(void* given) {
  thread* const self = given;
  self->function(self->index, self->shared);
  return NULL;
}

void port_run_threads(int count, void (*function)(int, void*), void* shared) {
  thread threads[count];
  for (int i = 0; i < count; ++i) {
    threads[i] = (thread){.function = function, .shared = shared, .index = i};
    if (pthread_create(&threads[i].handle, NULL, start, &threads[i])) abort();
  }
  for (int i = 0; i < count; ++i) pthread_join(threads[i].handle, NULL);
}

int main(void) { return run(); }
