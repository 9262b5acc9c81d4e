// The units and the synchronisation of port.h, in plain C, for a system that can put a thread to sleep.
// A command does its work only once it is waited for, and its result is NaN until then, so that a missing wait shows.
#include "system.h"

enum { MOST_COMMANDS = 16 };
static struct {
  int copies, products;
  port_copy copy[MOST_COMMANDS];
  port_product product[MOST_COMMANDS];
} queues[SYSTEM_THREADS];

void port_start_copy(int thread, const port_copy* copy) {
  for (int row = 0; row < copy->rows; ++row) __builtin_memset(copy->to + row * copy->to_row, 0xff, copy->bytes);
  queues[thread].copy[queues[thread].copies++] = *copy;
}

void port_wait_copies(int thread) {
  while (queues[thread].copies) {
    const port_copy* copy = &queues[thread].copy[--queues[thread].copies];
    for (int row = 0; row < copy->rows; ++row) __builtin_memcpy(copy->to + row * copy->to_row, copy->from + row * copy->from_row, copy->bytes);
  }
}

static char* at(port_tile tile, int row, int column) { return tile.at + row * tile.row + column * tile.column; }

static float element(const char* at, port_type type) {
  if (type == PORT_FLOAT32) return *(const float*)at;
  const uint32_t half = *(const uint16_t*)at, size = half & 0x7fff;
  union { uint32_t bits; float number; } x = {half << 16};
  if (type == PORT_BFLOAT16) return x.number;
  x.bits = half >> 15 << 31 | size << 13 | (size >= 0x7c00 ? 0x7f800000 : 0);
  return x.number * 0x1p112f;
}

void port_start_product(int thread, const port_product* p) {
  for (int row = 0; row < p->rows && p->onto.at != p->c.at; ++row)
    for (int column = 0; column < p->columns; ++column) *(float*)at(p->c, row, column) = __builtin_nanf("");
  queues[thread].product[queues[thread].products++] = *p;
}

void port_wait_products(int thread) {
  for (const port_product* p = queues[thread].product; queues[thread].products; --queues[thread].products, ++p)
    for (int row = 0; row < p->rows; ++row)
      for (int column = 0; column < p->columns; ++column) {
        float sum = p->onto.at ? *(float*)at(p->onto, row, column) : 0.f;
        for (int k = 0; k < p->depth; ++k) sum += element(at(p->a, row, k), p->type) * element(at(p->b, k, column), p->type);
        *(float*)at(p->c, row, column) = sum;
      }
}

uint32_t port_signal(port_counter* counter) {
  const uint32_t before = __atomic_fetch_add(&counter->count, 1, __ATOMIC_ACQ_REL);
  system_wake(&counter->count);
  return before;
}

static uint32_t count_of(port_counter* counter) { return __atomic_load_n(&counter->count, __ATOMIC_ACQUIRE); }

int port_reached(port_counter* counter, uint32_t count) { return (int32_t)(count_of(counter) - count) >= 0; }

void port_await(port_counter* counter, uint32_t count) {
  for (uint32_t seen; seen = count_of(counter), (int32_t)(seen - count) < 0;) system_sleep(&counter->count, seen);
}

void port_meet(port_barrier* barrier, int parties) {
  const uint32_t round = count_of(&barrier->rounds) + 1;
  if (__atomic_add_fetch(&barrier->arrived.count, 1, __ATOMIC_ACQ_REL) == round * parties) port_signal(&barrier->rounds);
  else port_await(&barrier->rounds, round);
}
