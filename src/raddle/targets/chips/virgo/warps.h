// Virgo's lanes, barriers and counters. Each lane is a thread that holds one element of a vector. All the lanes of a
// warp run all of its scalar code too, so a warp never diverges: a lane that has nothing to move is given a harmless
// address instead.
#define LANE_OP(funct3, a, b) ".insn r 0x0b, " #funct3 ", 0, x0, " a ", " b "\n"
#define LANE_MASK(register) LANE_OP(0, register, "x0")
#define FENCE() __asm__ volatile("fence iorw, iorw" ::: "memory")
#define FIXED_CSR(number) ({ uint32_t value; __asm__("csrr %0, " #number : "=r"(value)); value; })

// The top of the scratchpad is not the kernel's. It has a word for each lane, and then the counters.
#define SCRATCHPAD ((char*)0xff000000)
#define LANE_WORDS ((volatile int32_t*)(SCRATCHPAD + 262144 - 2048))
#define COUNTERS ((port_counter*)(SCRATCHPAD + 262144 - 1024))

INLINE uint32_t own_lane(void) { return FIXED_CSR(0xcc0); }
INLINE uint32_t own_hart(void) { return FIXED_CSR(mhartid); }
INLINE ints lane_numbers(void) { return spread((int)own_lane()); }

// Lanes pass values to each other through their words.
INLINE ints from_lane(ints x, uint32_t lane) {
  LANE_WORDS[own_hart()] = x[0];
  return spread(LANE_WORDS[own_hart() - own_lane() + lane % LANES]);
}
INLINE floats from_lane(floats x, uint32_t lane) { return (floats)from_lane((ints)x, lane); }
INLINE int lane_of(ints x, int lane) { return from_lane(x, lane)[0]; }
INLINE float lane_of(floats x, int lane) { return from_lane(x, lane)[0]; }
#define rotated(x, distance) from_lane(x, own_lane() + (distance))

// Elements of `size` bytes, as bits.
INLINE int get(const char* at, int size) { return size == 4 ? *(const int32_t*)at : size == 2 ? *(const uint16_t*)at : *(const uint8_t*)at; }
INLINE void put(char* at, int size, int bits) { if (size == 4) *(int32_t*)at = bits; else if (size == 2) *(uint16_t*)at = bits; else *at = bits; }
INLINE ints get_vector(const char* at, int size) { return spread(get(at + own_lane() * size, size)); }
INLINE void put(char* at, int size, ints bits) { put(at + own_lane() * size, size, bits[0]); }
INLINE ints is_among(range lanes) { return (words)(lane_numbers() - lanes.first) < (uint32_t)(lanes.end - lanes.first); }
INLINE char* unless_idle(const char* at, ints offsets, ints mask) {
  return (char*)pick(mask, add(spread((int)at), offsets), spread((int)(LANE_WORDS + own_hart())))[0];
}
INLINE ints gather_at(const char* at, int size, ints offsets, ints mask) { return spread(get(unless_idle(at, offsets, mask), size)) & hidden(mask); }
INLINE ints gather(const char* at, int size, ptrdiff_t step, range lanes) { return gather_at(at, size, mul(lane_numbers(), spread((int)step)), is_among(lanes)); }
INLINE void scatter(char* at, int size, ptrdiff_t step, range lanes, ints bits) {
  put(unless_idle(at, mul(lane_numbers(), spread((int)step)), is_among(lanes)), size, bits[0]);
}

// The matrix unit's tiles are blocks of 8 x 8 floats, each by rows. A block is `step` bytes from the one before.
#define BLOCK_ROW(row, step) (((row) >> 3) * (step) + ((row) & 7) * 32)
#define BLOCK_COLUMN(column, step) (((column) >> 3) * (step) + ((column) & 7) * 4)
INLINE ints get_block_row(const char* at) { return get_vector(at, 4); }
INLINE void put_block_row(char* at, ints bits) { put(at, 4, bits); }

// A barrier spans the cluster, and opens when each of the four cores has brought its share of the warps.
INLINE void chip_meet(int barrier, int warps) {
  FENCE();
  __asm__ volatile(LANE_OP(4, "%0", "%1") ::"r"(barrier), "r"((uint32_t)warps / CORES) : "memory");
}

// There are no atomics, so only one warp ever signals a given counter.
INLINE uint32_t count_of(port_counter* counter) { return *(volatile uint32_t*)&counter->count; }
static uint32_t chip_signal(port_counter* counter) {
  const uint32_t before = count_of(counter);
  FENCE();
  *(volatile uint32_t*)&counter->count = before + 1;
  return before;
}
INLINE int chip_reached(port_counter* counter, uint32_t count) { return is_at_least(count_of(counter), count); }
INLINE void chip_await(port_counter* counter, uint32_t count) {
  while (!chip_reached(counter, count)) {}
  FENCE();
}
