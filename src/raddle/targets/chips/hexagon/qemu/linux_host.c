// A raddle_host for Hexagon Linux with no C library, as QEMU runs it. Its copies go by dma.c.
#include "dma.h"
#include "missing.h"
#include "system.h"

static struct {
  raddle_dma dma;
  void (*job)(void*);
  void* shared;
  port_counter jobs;  // that have ended
} context;

static void run_workers(void* unused, int count, void (*work)(int, void*), void* shared) { port_run_threads(count, work, shared); }

static void on_matrix_thread(void) {
  context.job(context.shared);
  port_signal(&context.jobs);
  system_end_thread();
}

static void start_matrix_job(void* unused, void (*job)(void*), void* shared) {
  context.job = job, context.shared = shared;
  missing.matrix_stack = system_memory(SYSTEM_STACK);
  system_start_thread(missing.matrix_stack + SYSTEM_STACK, on_matrix_thread);
}

static void await_matrix_job(void* unused) { port_await(&context.jobs, 1); }

static void pause(void* unused) { system_yield(); }

const void* system_host(char* scratchpad, size_t bytes) {
  static const raddle_host host = {&context, run_workers, start_matrix_job, await_matrix_job, raddle_dma_start, raddle_dma_finish, pause};
  missing.scratchpad = scratchpad, missing.scratchpad_bytes = bytes;
  return &host;
}
