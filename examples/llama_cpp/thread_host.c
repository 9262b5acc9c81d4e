// A raddle_host on POSIX threads, for trying the kernels on any computer. It has room for one launch at a time.
// A copy is made only when it is waited for, and leaves NaN until then, so that a missing wait shows.
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "recurrent/port.h"
#include "recurrent/host.h"

typedef struct { pthread_t thread; void (*work)(int, void*); void* shared; int number; } worker;

static struct {
  pthread_t matrix_thread;
  void (*job)(void*);
  port_copy copies[RADDLE_MOST_COPIES];
  unsigned started, finished;
} own;

static void* as_worker(void* given) {
  worker* const self = given;
  self->work(self->number, self->shared);
  return NULL;
}

static void run_workers(void* context, int count, void (*work)(int, void*), void* shared) {
  worker workers[count];
  for (int i = 0; i < count; ++i) {
    workers[i] = (worker){.work = work, .shared = shared, .number = i};
    if (pthread_create(&workers[i].thread, NULL, as_worker, &workers[i])) abort();
  }
  for (int i = 0; i < count; ++i) pthread_join(workers[i].thread, NULL);
}

static void* as_matrix_thread(void* shared) {
  own.job(shared);
  return NULL;
}

static void start_matrix_job(void* context, void (*job)(void*), void* shared) {
  own.job = job;
  if (pthread_create(&own.matrix_thread, NULL, as_matrix_thread, shared)) abort();
}

static void await_matrix_job(void* context) { pthread_join(own.matrix_thread, NULL); }

static void start_copy(void* context, const port_copy* copy) {
  for (int row = 0; row < copy->rows; ++row) memset(copy->to + row * copy->to_row, 0xff, copy->bytes);
  own.copies[own.started++ % RADDLE_MOST_COPIES] = *copy;
}

static int finish_copy(void* context, int must_wait) {
  if (!must_wait) return 0;
  const port_copy* const copy = &own.copies[own.finished++ % RADDLE_MOST_COPIES];
  for (int row = 0; row < copy->rows; ++row) memcpy(copy->to + row * copy->to_row, copy->from + row * copy->from_row, copy->bytes);
  return 1;
}

static void give_way(void* context) { sched_yield(); }

const raddle_host thread_host = {NULL, run_workers, start_matrix_job, await_matrix_job, start_copy, finish_copy, give_way};
