// How Hexagon's workers reach HMX's tiles, and wait for each other.

// A row of a tile is one half of each word of a vector. A tile is `step` bytes from the one before.
#define BLOCK_ROW(row, step) (((row) >> 5) * (step) + ((row) & 30) * 64 + ((row) & 1) * 2)
#define BLOCK_COLUMN(column, step) (((column) >> 5) * (step) + ((column) & 31) * 4)
FUNCTION ints gather_at(const char* at, int size, ints offsets, ints mask) {
  ints bits = {0};
  EACH_LANE(i, 0, LANES) if (LANE(mask, i)) LANE(bits, i) = get(at + LANE(offsets, i), 2);
  return bits;
}
#ifdef __HVX__
INLINE ints get_block_row(const char* at) {
  const uintptr_t half = (uintptr_t)at & 2;
  return (ints)(*(const words*)(at - half) >> 8 * half) & 0xffff;
}
INLINE void put_block_row(char* at, ints bits) {  // another worker may be writing the other halves
  const uintptr_t half = (uintptr_t)at & 2;
  __builtin_HEXAGON_V6_vS32b_qpred_ai_128B(__builtin_HEXAGON_V6_vandvrt_128B(spread(-1), 0xffffu << 8 * half), at - half, (ints)((words)bits << 8 * half));
}
INLINE ints rotated(ints x, int distance) { return __builtin_HEXAGON_V6_vror_128B(x, 4 * distance); }
#else
INLINE ints get_block_row(const char* at) { return gather(at, 2, 4, (range){0, LANES}); }
INLINE void put_block_row(char* at, ints bits) { scatter(at, 2, 4, (range){0, LANES}, bits); }
INLINE ints rotated(ints x, int distance) { ints moved; EACH_LANE(i, 0, LANES) moved[i] = x[(i + distance) % LANES]; return moved; }
#endif
INLINE floats rotated(floats x, int distance) { return (floats)rotated((ints)x, distance); }
#define lane_of(x, lane) (x)[lane]

// HMX gives the largest float16 for a product that overflows. That is read as infinity, so that it does not pass unseen.
INLINE ints unsaturated(ints bits) { return bits + truth((bits & 0x7fff) == 0x7bff); }

// The stores of the vector and matrix units are not among those that an atomic orders.
INLINE void order_memory(void) {
#ifdef __hexagon__
  __asm__ volatile("syncht" ::: "memory");
#endif
}
INLINE uint32_t count_of(port_counter* counter) { return __atomic_load_n(&counter->count, __ATOMIC_ACQUIRE); }
static uint32_t chip_signal(port_counter* counter) {
  order_memory();
  return __atomic_fetch_add(&counter->count, 1, __ATOMIC_ACQ_REL);
}
INLINE int chip_reached(port_counter* counter, uint32_t count) { return is_at_least(count_of(counter), count); }
FUNCTION void await_on(const raddle_host* host, port_counter* counter, uint32_t count) {
  while (!chip_reached(counter, count)) host->pause(host->context);
}
FUNCTION void meet_on(const raddle_host* host, port_barrier* barrier, int parties) {  // the last to arrive ends the round
  const uint32_t round = count_of(&barrier->rounds) + 1;
  if (chip_signal(&barrier->arrived) + 1 == round * parties) chip_signal(&barrier->rounds);
  else await_on(host, &barrier->rounds, round);
}
#define chip_await(counter, count) await_on(state->host, counter, count)
#define chip_meet(barrier, parties) meet_on(state->host, &state->meetings[resident][barrier], parties)
