// How a thread that holds whole vectors moves elements of `size` bytes, as bits.
// A whole vector in the scratchpad is aligned; of others, only some lanes are moved.
typedef uint16_t halfwords __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));
INLINE ints lane_numbers(void) { ints n; _Pragma("unroll") for (int i = 0; i < LANES; ++i) n[i] = i; return n; }
// A lane that a loop chooses is reached in memory. As `x[i]`, clang gives each use a vector of HVX's stack for itself.
#define LANE(x, i) ((__typeof__(+(x)[0])*)&(x))[i]
#if __has_feature(thread_sanitizer)  // which overlooks an access of more than 16 bytes, unless it is a call
void* memcpy(void*, const void*, size_t);
static void* (*volatile const MOVE)(void*, const void*, size_t) = memcpy;
#else
#define MOVE __builtin_memcpy
#endif
INLINE int get(const char* at, int size) { uint32_t bits = 0; MOVE(&bits, at, size); return bits; }
INLINE void put(char* at, int size, int bits) { MOVE(at, &bits, size); }
#define BY_SIZE(size, statement) \
  if (size == 4) { typedef words stored; statement; } else if (size == 2) { typedef halfwords stored; statement; } else { typedef bytes stored; statement; }
INLINE ints get_vector(const char* at, int size) { BY_SIZE(size, stored x; MOVE(&x, __builtin_assume_aligned(at, sizeof x), sizeof x); return CONVERT(x, ints)) }
INLINE void put(char* at, int size, ints bits) { BY_SIZE(size, stored x = CONVERT(bits, stored); MOVE(__builtin_assume_aligned(at, sizeof x), &x, sizeof x)) }
FUNCTION ints gather(const char* at, int size, ptrdiff_t step, range lanes) {
  if (step == size && lanes.end - lanes.first == LANES) { BY_SIZE(size, stored x; MOVE(&x, at, sizeof x); return CONVERT(x, ints)) }
  ints bits = {0};
  EACH_LANE(i, lanes.first, lanes.end) LANE(bits, i) = size == 4 ? get(at + i * step, 4) : size == 2 ? get(at + i * step, 2) : get(at + i * step, 1);
  return bits;
}
FUNCTION void scatter(char* at, int size, ptrdiff_t step, range lanes, ints bits) {
  if (step == size && lanes.end - lanes.first == LANES) { BY_SIZE(size, stored x = CONVERT(bits, stored); MOVE(at, &x, sizeof x); return) }
  EACH_LANE(i, lanes.first, lanes.end) size == 4 ? put(at + i * step, 4, LANE(bits, i)) : size == 2 ? put(at + i * step, 2, LANE(bits, i)) : put(at + i * step, 1, LANE(bits, i));
}

// Clears a copy's tile if some of it lies outside the array, and narrows the copy to the rest. Returns whether any is left.
FUNCTION int clip(port_copy* copy, int size, range rows, range columns) {
  if (rows.end - rows.first < copy->rows || (columns.end - columns.first) * size < copy->bytes)
    __builtin_memset(copy->to, 0, copy->rows * copy->to_row);
  if (rows.first == rows.end || columns.first == columns.end) return 0;
  copy->to += rows.first * copy->to_row + columns.first * size;
  copy->from += rows.first * copy->from_row + columns.first * size;
  copy->rows = rows.end - rows.first;
  copy->bytes = (columns.end - columns.first) * size;
  return 1;
}
