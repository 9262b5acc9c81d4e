// What software.c and runner.c need of Linux. Each port also supplies port_run_threads, and calls `run`.
#include "port.h"

enum { SYSTEM_THREADS = 192, SYSTEM_STACK = 1 << 20 };
void system_sleep(uint32_t* word, uint32_t seen);  // unless the word has changed; it may wake early
void system_wake(uint32_t* word);
char* system_memory(size_t bytes);  // zeroed, and on a page boundary
long system_read(char* to, size_t bytes);
long system_write(const char* from, size_t bytes);
int run(void);

// Only hexagon/qemu needs these, which bare.h supplies, but for the last.
void system_start_thread(char* stack_end, void (*function)(void));
void system_end_thread(void);
void system_yield(void);
void system_fail(const char* reason);  // ends the process
const void* system_host(char* scratchpad, size_t bytes);
