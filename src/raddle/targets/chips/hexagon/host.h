// What a kernel in Hexagon's own instructions needs of its host: a pool of threads, a queue for the matrix unit and a
// queue of copies. docs/chips.md says what each function must guarantee.
#ifndef RADDLE_HOST_H
#define RADDLE_HOST_H
typedef struct {
  void* context;  // which each function is given first

  // Calls `work` on `count` threads that have the vector unit, all at once, and returns when they have.
  void (*run_workers)(void* context, int count, void (*work)(int worker, void* shared), void* shared);
  // Has the thread that holds the matrix unit call `job`, without waiting for that. A launch has one job.
  void (*start_matrix_job)(void* context, void (*job)(void* shared), void* shared);
  void (*await_matrix_job)(void* context);

  // Only that job makes copies, and has at most RADDLE_MOST_COPIES unfinished.
  void (*start_copy)(void* context, const port_copy* copy);
  // Returns whether the oldest unfinished copy has finished, which it then forgets. It may wait for that, and must if asked.
  int (*finish_copy)(void* context, int must_wait);

  void (*pause)(void* context);  // any thread calls this again and again while it waits for another
} raddle_host;
enum { RADDLE_MOST_COPIES = 16 };
#endif
