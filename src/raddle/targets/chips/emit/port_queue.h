// The queue of a role that gives commands through a port.
// The role does not wait for each. Its signals are put off until it does, which is when it could otherwise block,
// when the queue is full, and before each product but the first.
typedef struct { int thread, copies, products, signals; port_counter* owed[OWED]; } commands;
FUNCTION void finish(commands* queue) {
  if (queue->copies) port_wait_copies(queue->thread);
  if (queue->products) port_wait_products(queue->thread);
  for (int i = 0; i < queue->signals; ++i) port_signal(queue->owed[i]);
  queue->copies = queue->products = queue->signals = 0;
}
FUNCTION void signal_when_done(commands* queue, port_counter* counter) {
  queue->owed[queue->signals++] = counter;
  if (!(queue->copies + queue->products) || queue->signals == OWED) finish(queue);
}
FUNCTION void finish_and_await(commands* queue, port_counter* counter, uint32_t count) {
  if (!port_reached(counter, count)) finish(queue);
  port_await(counter, count);
}
FUNCTION void start_product(commands* queue, port_product product) {
  if (queue->products || queue->copies == QUEUE) finish(queue);
  port_start_product(queue->thread, &product);
  queue->products++;
}
FUNCTION void start_copy(commands* queue, port_copy copy, int size, range rows, range columns) {
  if (!clip(&copy, size, rows, columns)) return;
  if (queue->copies + queue->products == QUEUE) finish(queue);
  port_start_copy(queue->thread, &copy);
  queue->copies++;
}
