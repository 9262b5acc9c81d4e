// One thread holds the matrix unit, and runs the commanding roles of all the residents in turn. It has no vector unit.
// Such a role keeps its variables in a frame. Where it would wait, it notes its place there and returns.
typedef struct { const raddle_host* host; debts all; int has_moved; } matrix_thread;
typedef struct { matrix_thread* thread; uint32_t last_copy; } commands;  // of one role
enum { ENDED = -1 };

#define RESUME_WHEN(place, condition) case place: if (!(condition)) { my->at = place; return; } my->queue.thread->has_moved = 1

FUNCTION int finish_oldest_copy(matrix_thread* thread, int must_wait) {
  if (thread->all.finished == thread->all.started || !thread->host->finish_copy(thread->host->context, must_wait)) return 0;
  thread->all.finished++;
  pay_what_is_due(&thread->all);
  return 1;
}

// Comes between two rounds of the roles. If none could move, only a copy or a worker can change that.
FUNCTION void between_rounds(matrix_thread* thread) {
  while (finish_oldest_copy(thread, 0)) thread->has_moved = 1;
  if (!thread->has_moved && !finish_oldest_copy(thread, 1)) thread->host->pause(thread->host->context);
  thread->has_moved = 0;
}

INLINE int has_copies(commands* queue) { return !is_at_least(queue->thread->all.finished, queue->last_copy); }

FUNCTION void signal_when_done(commands* queue, port_counter* counter) {
  while (has_copies(queue) && !has_room_to_owe(&queue->thread->all)) finish_oldest_copy(queue->thread, 1);
  if (has_copies(queue)) owe(&queue->thread->all, counter);
  else chip_signal(counter);
}

// The thread itself runs a product, so the signals that follow one are given at once.
INLINE void start_product(commands* queue, port_product product) { multiply(product); }

FUNCTION void start_copy(commands* queue, port_copy copy, int size, range rows, range columns) {
  matrix_thread* const thread = queue->thread;
  if (!clip(&copy, size, rows, columns)) return;
  while ((int)(thread->all.started - thread->all.finished) >= minimum(QUEUE * RESIDENTS, RADDLE_MOST_COPIES)) finish_oldest_copy(thread, 1);
  order_memory();
  thread->host->start_copy(thread->host->context, &copy);
  queue->last_copy = ++thread->all.started;
}
