// Arithmetic on scalars. Every float is held as fp32, and every other type as int32.
#define INLINE static inline __attribute__((overloadable, unused))
#define FUNCTION static __attribute__((overloadable, unused))
#define VECTORS(extent) ((extent + LANES - 1) / LANES)
#define CONVERT __builtin_convertvector
#define EACH_LANE(i, first, end) for (int i = (first); i < (end); ++i)
#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

INLINE int is_less(float a, float b) { return a < b; }
INLINE int is_at_most(float a, float b) { return a <= b; }
INLINE int is_equal(float a, float b) { return a == b; }
INLINE int differs(float a, float b) { return a != b; }
INLINE int is_nonzero(float x) { return x != 0; }
INLINE int truth(int x) { return x; }
INLINE int where(int first, int a, int b) { return first ? a : b; }
INLINE float where(int first, float a, float b) { return first ? a : b; }
INLINE float as_float(int x) { return x; }
INLINE float from_bits(int bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
INLINE int to_bits(float x) { int bits; __builtin_memcpy(&bits, &x, 4); return bits; }

// Integers wrap, division floors, and maximum and minimum pass NaN on.
INLINE int add(int a, int b) { return (uint32_t)a + (uint32_t)b; }
INLINE int sub(int a, int b) { return (uint32_t)a - (uint32_t)b; }
INLINE int mul(int a, int b) { return (uint32_t)a * (uint32_t)b; }
INLINE int maximum(int a, int b) { return a > b ? a : b; }
INLINE int minimum(int a, int b) { return a < b ? a : b; }
INLINE float maximum(float a, float b) { return a > b || a != a ? a : b; }
INLINE float minimum(float a, float b) { return a < b || a != a ? a : b; }
INLINE int clamp(int x, int least, int most) { return maximum(least, minimum(x, most)); }
INLINE int magnitude(int x) { return maximum(x, sub(0, x)); }
INLINE int shift_left(int a, int b) { return (uint32_t)b < 32 ? (uint32_t)a << b : 0; }
INLINE int shift_right(int a, int b) { return a >> ((uint32_t)b < 31 ? b : 31); }
INLINE int high_product(int a, int b) { return (int64_t)a * b >> 32; }

// Neither chip divides quickly, so a divisor that is fixed for the launch comes with a multiplier and a shift.
INLINE uint32_t size_of(int x) { return x < 0 ? 0u - x : (uint32_t)x; }
INLINE uint32_t long_division(uint32_t high, uint32_t low, uint32_t divisor) {
  for (int bit = 0; bit < 32; ++bit) {
    high = high << 1 | low >> 31;
    low <<= 1;
    if (high >= divisor) high -= divisor, low |= 1;
  }
  return low;
}
INLINE void invert(int divisor, uint32_t* multiplier, uint8_t* shift) {
  const uint32_t size = size_of(divisor);
  *shift = size > 1 ? 32 - __builtin_clz(size - 1) : 0;
  *multiplier = long_division((1u << *shift) - size, 0, size) + 1;
}
#define FLOORED(quotient) \
  const uint32_t flip = b < 0 ? -(a > 0) : a >> 31, n = (b < 0 ? 0u - a : (uint32_t)a) ^ flip; \
  return b ? (quotient) ^ flip : 0
INLINE int floor_div(int a, int b) { FLOORED(long_division(0, n, size_of(b))); }
INLINE int floor_div(int a, int b, uint32_t multiplier, int shift) { FLOORED(((uint32_t)((uint64_t)n * multiplier >> 32) + n) >> shift); }
INLINE int rest_of(int a, int b, int quotient) { return b ? sub(a, mul(quotient, b)) : 0; }

// Of `count` elements from `start` on, those that lie within an axis of this size.
typedef struct { int first, end; } range;
INLINE range inside(int start, int count, int size) {
  const int first = start < -count ? count : maximum(-start, 0);
  return (range){first, start >= size ? first : start <= size - count ? count : maximum(first, size - start)};
}

// Which slot of a channel's ring a role has, and on which lap of the ring.
typedef struct { uint32_t lap; int index; } slot;
INLINE slot advance(slot* ring, int depth) {
  const slot current = *ring;
  if (++ring->index == depth) *ring = (slot){ring->lap + 1, 0};
  return current;
}
