// Arithmetic on scalars, and on vectors of LANES of them. Every float is held as fp32, and every other type as int32.
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halfwords __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));
#define INLINE static inline __attribute__((overloadable, unused))
#define VECTORS(extent) ((extent + LANES - 1) / LANES)
#define CONVERT __builtin_convertvector
#define EACH_LANE(i, first, end) for (int i = (first); i < (end); ++i)
#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

INLINE floats spread(float x) { return x - (floats){0}; }
INLINE ints spread(int x) { return x + (ints){0}; }
INLINE ints lane_numbers(void) { ints n; EACH_LANE(i, 0, LANES) n[i] = i; return n; }
// For HVX, clang 19 fails on a comparison that it reduces to a test for NaN, and on a mask that it converts to floats.
#ifdef __HVX__
#define HIDE(x) __asm__("" : "+v"(x))
#else
#define HIDE(x)
#endif
INLINE ints hidden(ints x) { HIDE(x); return x; }
INLINE floats hidden(floats x) { return (floats)hidden((ints)x); }
INLINE float hidden(float x) { return x; }
INLINE ints is_nan(floats x) { return hidden((ints)x & 0x7fffffff) > 0x7f800000; }
INLINE int truth(int x) { return x; }
INLINE ints truth(ints mask) { return hidden(mask) & 1; }
INLINE ints pick(ints mask, ints a, ints b) { return (a & mask) | (b & ~mask); }
INLINE floats pick(ints mask, floats a, floats b) { return (floats)pick(mask, (ints)a, (ints)b); }
INLINE ints where(ints truths, ints a, ints b) { return pick(-truths, a, b); }
INLINE floats where(ints truths, floats a, floats b) { return pick(-truths, a, b); }
INLINE int where(int first, int a, int b) { return first ? a : b; }
INLINE float where(int first, float a, float b) { return first ? a : b; }

// Integers wrap, division floors, and maximum and minimum pass NaN on.
#define WRAPPING(name, sign) \
  INLINE int name(int a, int b) { return (uint32_t)a sign (uint32_t)b; } \
  INLINE ints name(ints a, ints b) { return (ints)((words)a sign (words)b); }
WRAPPING(add, +) WRAPPING(sub, -) WRAPPING(mul, *)
#define EXTREME(name, sign) \
  INLINE int name(int a, int b) { return a sign b ? a : b; } \
  INLINE float name(float a, float b) { return a sign b || a != a ? a : b; } \
  INLINE ints name(ints a, ints b) { return pick(a sign b, a, b); } \
  INLINE floats name(floats a, floats b) { return pick((a sign b) | is_nan(a), a, b); }
EXTREME(maximum, >) EXTREME(minimum, <)
INLINE int clamp(int x, int least, int most) { return maximum(least, minimum(x, most)); }
INLINE int magnitude(int x) { return maximum(x, sub(0, x)); }
INLINE ints magnitude(ints x) { return maximum(x, sub(spread(0), x)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }
INLINE int shift_left(int a, int b) { return (uint32_t)b < 32 ? (uint32_t)a << b : 0; }
INLINE int shift_right(int a, int b) { return a >> ((uint32_t)b < 31 ? b : 31); }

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
#define LANE_BY_LANE(name, call) INLINE ints name(ints a, ints b) { EACH_LANE(i, 0, LANES) a[i] = call; return a; }
LANE_BY_LANE(shift_left, shift_left(a[i], b[i])) LANE_BY_LANE(shift_right, shift_right(a[i], b[i]))
LANE_BY_LANE(floor_div, floor_div(a[i], b[i]))
INLINE int high_product(int a, int b) { return (int64_t)a * b >> 32; }
INLINE int integer_power(int base, int exponent) {
  if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
  int result = 1;
  for (; exponent; exponent >>= 1, base = mul(base, base)) result = exponent & 1 ? mul(result, base) : result;
  return result;
}
LANE_BY_LANE(high_product, high_product(a[i], b[i])) LANE_BY_LANE(integer_power, integer_power(a[i], b[i]))
INLINE ints floor_div(ints a, ints b, uint32_t multiplier, int shift) { EACH_LANE(i, 0, LANES) a[i] = floor_div(a[i], b[i], multiplier, shift); return a; }
INLINE ints rest_of(ints a, ints b, ints quotient) { return sub(a, mul(quotient, b)) & (b != 0); }

// Functions, from multiplications and additions alone.
#define FUNCTION static __attribute__((overloadable, unused))
INLINE floats as_float(ints x) { return CONVERT(x, floats); }
INLINE floats power_of_2(ints n) { return (floats)((n + 127) << 23); }
INLINE floats scaled(floats x, ints n) {  // by up to 2^(+-378)
  const ints third = n * 21845 >> 16;
  return x * power_of_2(third) * power_of_2(third) * power_of_2(n - 2 * third);
}
INLINE floats mantissa(floats x, ints* exponent) {  // from 1 up to 2 in size
  const ints tiny = magnitude(x) < 0x1p-126f, bits = (ints)pick(tiny, x * 0x1p24f, x);
  *exponent = (bits >> 23 & 255) - 127 - (tiny & 24);
  return (floats)((bits & ~0x7f800000) | 0x3f800000);
}
INLINE ints is_ordinary(floats x) { return (magnitude(x) > 0.f) & (magnitude(x) < INF); }
FUNCTION floats divide(floats a, floats b) {
  ints above, below;
  const floats top = mantissa(a, &above), bottom = mantissa(b, &below);
  floats r = (floats)(0x7ef311c7 - (words)bottom);
  EACH_LANE(step, 0, 3) r += r * (1.f - bottom * r);
  const floats q = top * r, flipped = (floats)((ints)b ^ 0x7f800000);  // of 0 and infinity, the reciprocal
  const floats special = a * pick(is_ordinary(b), bottom, pick(is_nan(b), b, flipped));
  return pick(is_ordinary(a) & is_ordinary(b), scaled(q + r * (top - q * bottom), above - below), special);
}
FUNCTION floats exact_quotient(floats a, floats b) {  // products of halves are exact, and so the remainder is
  const floats q = divide(a, b), q_high = (floats)((ints)q & -4096), b_high = (floats)((ints)b & -4096), q_low = q - q_high, b_low = b - b_high;
  const floats rest = a - q_high * b_high - q_high * b_low - q_low * b_high - q_low * b_low;
  return pick(is_ordinary(q) & (magnitude(a) > 0x1p-100f), q + divide(rest, b), q);
}
FUNCTION floats power(floats x) {
  const floats near = minimum(maximum(x, spread(-127.f)), spread(129.f)), shifted = near + 0x1.8p23f, f = near - (shifted - 0x1.8p23f);
  const floats p = 1.f + f * (6.9314718e-1f + f * (2.4022648e-1f + f * (5.5503324e-2f + f * (9.6184373e-3f + f * (1.3398874e-3f + f * 1.5353362e-4f)))));
  return pick(x < -126.f, spread(0.f), pick(is_nan(x), x, scaled(p, (ints)shifted - 0x4b400000)));
}
FUNCTION floats logarithm(floats x) {
  ints exponent;
  floats m = mantissa(x, &exponent);
  const ints large = m > 1.41421356f;
  m = pick(large, m * .5f, m);
  const floats z = divide(m - 1.f, m + 1.f), s = z * z;
  const floats series = z * (2.88539008f + s * (.961796694f + s * (.577078016f + s * (.412198583f + s * .320598898f))));
  const floats special = pick(x == 0.f, spread(-INF), pick(x == INF, x, spread(NOT_A_NUMBER)));
  return pick(is_ordinary(x) & (x > 0.f), as_float(exponent - large) + series, special);
}
FUNCTION floats inverse_root(floats x) {
  ints exponent;
  floats m = mantissa(x, &exponent);
  m *= power_of_2(exponent & 1);
  floats r = (floats)(0x5f375a86 - ((ints)m >> 1));
  EACH_LANE(step, 0, 3) r += r * (.5f - .5f * m * r * r);
  const floats special = pick((x == 0.f) | (x == INF), (floats)((ints)x ^ 0x7f800000), spread(NOT_A_NUMBER));
  return pick(is_ordinary(x) & (x > 0.f), r * power_of_2(-(exponent >> 1)), special);
}
FUNCTION floats square_root(floats x) {
  const floats inverse = inverse_root(x), half = .5f * x * inverse;  // half of it, whose square cannot overflow
  const floats root = x * inverse, better = root + (.5f * x - half * root) * inverse;
  return pick((x == 0.f) | (x == INF), x, pick(x < 0x1p-100f, root, better));
}
INLINE floats with_sign_of(floats x, floats size) { return (floats)((ints)magnitude(size) | ((ints)x & ~0x7fffffff)); }
FUNCTION floats round_to_even(floats x) {
  const floats size = magnitude(x);
  return pick(size < 0x1p23f, with_sign_of(x, hidden(size + 0x1p23f) - 0x1p23f), x);
}
FUNCTION floats round_down(floats x) { const floats near = round_to_even(x); return pick(near > x, near - 1.f, near); }
INLINE floats round_up(floats x) { return -round_down(-x); }
INLINE floats exponential(floats x) { return power(x * 1.44269504f); }
INLINE floats natural_log(floats x) { return logarithm(x) * .693147181f; }
FUNCTION floats log_of_1_plus(floats x) {
  const floats sum = 1.f + x;
  return pick((sum == 1.f) | (x == INF), x, natural_log(sum) * divide(x, sum - 1.f));
}
FUNCTION floats sigmoid(floats x) { return divide(spread(1.f), 1.f + exponential(-x)); }
FUNCTION floats hyperbolic_tangent(floats x) {
  const floats s = x * x, series = x + x * s * (-.333333333f + s * (.133333333f + s * (-.053968254f + s * .021869489f)));
  return pick(s < .0625f, series, 2.f * sigmoid(2.f * x) - 1.f);
}
INLINE ints truncated(floats x) {
  const ints high = x >= 0x1p31f;
  return CONVERT(pick(is_nan(x) | high, spread(0.f), maximum(x, spread(-0x1p31f))), ints) | (high & 0x7fffffff);
}

// The bits of narrow floats, which have E of exponent and M of mantissa. With 4 of exponent there is no infinity.
FUNCTION floats widened(ints bits, int E, int M) {
  const ints size = bits & ((1 << (E + M)) - 1), sign = bits >> (E + M) << 31;
  if (E == 8) return (floats)(bits << 16);
  const int bias = (1 << (E - 1)) - 1, top = E == 4 ? 0x7f : ((1 << E) - 1) << M;
  const ints normal = (size << (23 - M)) + ((127 - bias) << 23), tiny = (ints)(as_float(size) * power_of_2(spread(1 - bias - M)));
  return (floats)(sign | pick(size >= top, normal | 0x7f800000, pick(size < 1 << M, tiny, normal)));
}
FUNCTION ints narrowed(floats x, int E, int M) {
  const int bias = (1 << (E - 1)) - 1, dropped = 23 - M, all = (1 << (E + M)) - 1, infinity = ((1 << E) - 1) << M;
  const int most = E + M > 7 ? infinity : E == 4 ? all - 1 : infinity - 1;  // 8 bits saturate
  const ints size = minimum((ints)magnitude(x), spread(0x7f800000)), sign = (ints)((words)x >> 31) << (E + M);
  ints bits = ((size + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped) - ((127 - bias) << M);
  const floats step = power_of_2(spread(24 - bias - M));  // adding it rounds to the spacing of subnormals
  if (E < 8) bits = pick(size < (128 - bias) << 23, (ints)((floats)size + step) - (ints)step, bits);
  return sign | pick(is_nan(x), spread(all), minimum(bits, spread(most)));
}
INLINE floats rounded(floats x, int E, int M) { return widened(narrowed(x, E, M), E, M); }

#define ON_SCALARS(name) INLINE float name(float x) { return name(spread(x))[0]; }
ON_SCALARS(magnitude) ON_SCALARS(power) ON_SCALARS(logarithm) ON_SCALARS(inverse_root) ON_SCALARS(exponential)
ON_SCALARS(natural_log) ON_SCALARS(log_of_1_plus) ON_SCALARS(sigmoid) ON_SCALARS(hyperbolic_tangent)
ON_SCALARS(square_root) ON_SCALARS(round_to_even) ON_SCALARS(round_down) ON_SCALARS(round_up)
INLINE float divide(float a, float b) { return divide(spread(a), spread(b))[0]; }
INLINE float exact_quotient(float a, float b) { return exact_quotient(spread(a), spread(b))[0]; }
INLINE float rounded(float x, int E, int M) { return rounded(spread(x), E, M)[0]; }
INLINE float widened(int bits, int E, int M) { return widened(spread(bits), E, M)[0]; }
INLINE int narrowed(float x, int E, int M) { return narrowed(spread(x), E, M)[0]; }
INLINE int truncated(float x) { return truncated(spread(x))[0]; }
INLINE float as_float(int x) { return x; }
INLINE float from_bits(int bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
INLINE int to_bits(float x) { int bits; __builtin_memcpy(&bits, &x, 4); return bits; }
INLINE floats from_bits(ints bits) { return (floats)bits; }
INLINE ints to_bits(floats x) { return (ints)x; }

// Elements of `size` bytes, as bits. A whole vector in the scratchpad is aligned; of others, only some lanes are moved.
typedef struct { int first, end; } range;
#if __has_feature(thread_sanitizer)  // which overlooks an access of more than 16 bytes, unless it is a call
void* memcpy(void*, const void*, size_t);
static void* (*volatile const MOVE)(void*, const void*, size_t) = memcpy;
#else
#define MOVE __builtin_memcpy
#endif
INLINE range inside(int start, int count, int size) {
  const int first = start < -count ? count : maximum(-start, 0);
  return (range){first, start >= size ? first : start <= size - count ? count : maximum(first, size - start)};
}
INLINE int get(const char* at, int size) { uint32_t bits = 0; MOVE(&bits, at, size); return bits; }
INLINE void put(char* at, int size, int bits) { MOVE(at, &bits, size); }
#define BY_SIZE(size, statement) \
  if (size == 4) { typedef words stored; statement; } else if (size == 2) { typedef halfwords stored; statement; } else { typedef bytes stored; statement; }
INLINE ints get_vector(const char* at, int size) { BY_SIZE(size, stored x; MOVE(&x, __builtin_assume_aligned(at, sizeof x), sizeof x); return CONVERT(x, ints)) }
INLINE void put(char* at, int size, ints bits) { BY_SIZE(size, stored x = CONVERT(bits, stored); MOVE(__builtin_assume_aligned(at, sizeof x), &x, sizeof x)) }
FUNCTION ints gather(const char* at, int size, ptrdiff_t step, range lanes) {
  if (step == size && lanes.end - lanes.first == LANES) { BY_SIZE(size, stored x; MOVE(&x, at, sizeof x); return CONVERT(x, ints)) }
  ints bits = {0};
  EACH_LANE(i, lanes.first, lanes.end) bits[i] = size == 4 ? get(at + i * step, 4) : size == 2 ? get(at + i * step, 2) : get(at + i * step, 1);
  return bits;
}
FUNCTION void scatter(char* at, int size, ptrdiff_t step, range lanes, ints bits) {
  if (step == size && lanes.end - lanes.first == LANES) { BY_SIZE(size, stored x = CONVERT(bits, stored); MOVE(at, &x, sizeof x); return) }
  EACH_LANE(i, lanes.first, lanes.end) size == 4 ? put(at + i * step, 4, bits[i]) : size == 2 ? put(at + i * step, 2, bits[i]) : put(at + i * step, 1, bits[i]);
}
