// The units and the synchronisation of port.h, in plain C, for a system that can put a thread to sleep.
// A command does its work only once it is waited for, and its result is NaN until then, so that a missing wait shows.
#include "system.h"

enum { MOST_COMMANDS = 16 };  // the largest queue_depth that a machine may have

// The commands that a thread has started, and not yet waited for.
typedef struct {
  int copies, products;
  port_copy copy[MOST_COMMANDS];
  port_product product[MOST_COMMANDS];
} command_queue;

static command_queue queues[SYSTEM_THREADS];

// Copies

void port_start_copy(int thread, const port_copy* copy) {
  for (int row = 0; row < copy->rows; ++row) __builtin_memset(copy->to + row * copy->to_row, 0xff, copy->bytes);
  command_queue* const queue = &queues[thread];
  queue->copy[queue->copies++] = *copy;
}

// Does the copies, the latest first.
void port_wait_copies(int thread) {
  command_queue* const queue = &queues[thread];
  while (queue->copies) {
    const port_copy* const copy = &queue->copy[--queue->copies];
    for (int row = 0; row < copy->rows; ++row)
      __builtin_memcpy(copy->to + row * copy->to_row, copy->from + row * copy->from_row, copy->bytes);
  }
}

// Products

// The address of an element of a tile.
static char* at(port_tile tile, int row, int column) { return tile.at + row * tile.row + column * tile.column; }

static float from_bits(uint32_t bits) {
  const union { uint32_t bits; float number; } both = {bits};
  return both.number;
}

// Moves the fields of a float16 to where a float32 has them. Scaling then changes the exponent's bias from 15 to 127.
static float from_float16(uint32_t half) {
  const uint32_t sign = half >> 15 << 31, size = half & 0x7fff;
  const uint32_t not_finite = size >= 0x7c00 ? 0x7f800000 : 0;
  return from_bits(sign | size << 13 | not_finite) * 0x1p112f;
}

// The number at this address of an operand.
static float element(const char* address, port_type type) {
  if (type == PORT_FLOAT32) return *(const float*)address;
  const uint32_t half = *(const uint16_t*)address;
  return type == PORT_BFLOAT16 ? from_bits(half << 16) : from_float16(half);
}

static void multiply(const port_product* p) {
  for (int row = 0; row < p->rows; ++row) {
    for (int column = 0; column < p->columns; ++column) {
      float sum = p->onto.at ? *(float*)at(p->onto, row, column) : 0.f;
      for (int k = 0; k < p->depth; ++k)
        sum += element(at(p->a, row, k), p->type) * element(at(p->b, k, column), p->type);
      *(float*)at(p->c, row, column) = sum;
    }
  }
}

void port_start_product(int thread, const port_product* p) {
  const int adds_in_place = p->onto.at == p->c.at;  // so the result's bytes are still needed
  if (!adds_in_place) {
    for (int row = 0; row < p->rows; ++row)
      for (int column = 0; column < p->columns; ++column) *(float*)at(p->c, row, column) = __builtin_nanf("");
  }
  command_queue* const queue = &queues[thread];
  queue->product[queue->products++] = *p;
}

// Does the products, in the order in which they were started.
void port_wait_products(int thread) {
  command_queue* const queue = &queues[thread];
  for (int i = 0; i < queue->products; ++i) multiply(&queue->product[i]);
  queue->products = 0;
}

// Counters and barriers

static uint32_t count_of(port_counter* counter) { return __atomic_load_n(&counter->count, __ATOMIC_ACQUIRE); }

// Whether one count has come as far as another. Counters wrap, so their difference decides.
static int is_at_least(uint32_t seen, uint32_t count) { return (int32_t)(seen - count) >= 0; }

uint32_t port_signal(port_counter* counter) {
  const uint32_t before = __atomic_fetch_add(&counter->count, 1, __ATOMIC_ACQ_REL);
  system_wake(&counter->count);
  return before;
}

int port_reached(port_counter* counter, uint32_t count) { return is_at_least(count_of(counter), count); }

void port_await(port_counter* counter, uint32_t count) {
  for (uint32_t seen = count_of(counter); !is_at_least(seen, count); seen = count_of(counter))
    system_sleep(&counter->count, seen);
}

// The last party to arrive ends the round, and the others wait for that.
void port_meet(port_barrier* barrier, int parties) {
  const uint32_t round = count_of(&barrier->rounds) + 1;
  const uint32_t arrivals = __atomic_add_fetch(&barrier->arrived.count, 1, __ATOMIC_ACQ_REL);
  if (arrivals == round * parties) {
    port_signal(&barrier->rounds);
  } else {
    port_await(&barrier->rounds, round);
  }
}
