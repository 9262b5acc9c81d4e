// Arithmetic on vectors, of which a thread holds HELD lanes. Nothing here branches on what a lane holds, since on Virgo
// each lane is a thread and a warp's threads must stay together. Nothing relies on how a sum is rounded, since
// Hexagon's qfloat does not round as IEEE does.
typedef float floats __attribute__((vector_size(4 * HELD)));
typedef int32_t ints __attribute__((vector_size(4 * HELD)));
typedef uint32_t words __attribute__((vector_size(4 * HELD)));

INLINE ints spread(int x) { return x + (ints){0}; }
INLINE floats spread(float x) { return (floats)spread(to_bits(x)); }

// The compiler must not see through masks. On Virgo it would make branches of them. For HVX, clang 19 fails on a test
// for NaN, and on a mask that it converts to floats. A choice by a word's lowest bit it makes byte by byte, wrongly.
// If it sees that a float's sign is cleared, it does so lane by lane.
#if defined(LANES_ARE_THREADS)
INLINE ints hidden(ints x) { int bits = x[0]; __asm__("" : "+r"(bits)); return (ints){bits}; }
#elif defined(__HVX__) && HELD > 1
INLINE ints hidden(ints x) { __asm__("" : "+v"(x)); return x; }
#else
INLINE ints hidden(ints x) { return x; }
#endif

#ifdef LANES_ARE_THREADS
INLINE ints pick(ints mask, ints a, ints b) { return b ^ ((a ^ b) & hidden(mask)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }
INLINE ints is_nan(floats x) { return hidden((ints)(x != x)); }
INLINE floats multiply_add(floats a, floats b, float c) { return __builtin_elementwise_fma(a, b, spread(c)); }
INLINE floats larger(floats a, floats b) { return __builtin_elementwise_max(a, b); }
INLINE floats smaller(floats a, floats b) { return __builtin_elementwise_min(a, b); }
#else
INLINE ints pick(ints mask, ints a, ints b) { return (a & mask) | (b & ~mask); }
INLINE floats magnitude(floats x) { return (floats)(hidden((ints)x) & 0x7fffffff); }
INLINE ints is_nan(floats x) { return (ints)magnitude(x) > 0x7f800000; }
INLINE floats multiply_add(floats a, floats b, float c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return (floats)pick(a > b, (ints)a, (ints)b); }  // of two that are not NaN
INLINE floats smaller(floats a, floats b) { return (floats)pick(a < b, (ints)a, (ints)b); }
#endif
INLINE floats pick(ints mask, floats a, floats b) { return (floats)pick(mask, (ints)a, (ints)b); }

// Each comparison gives a mask. For HVX, clang 19 takes floats to be equal if their bits are, and forgets NaN in <=.
#ifdef __HVX__
INLINE ints rank_of(floats x) { return ((ints)magnitude(x) ^ (ints)x >> 31) - ((ints)x >> 31); }
#define COMPARED(sign) ~(is_nan(a) | is_nan(b)) & (rank_of(a) sign rank_of(b))
#else
#define COMPARED(sign) hidden((ints)(a sign b))
#endif
INLINE ints is_less(floats a, floats b) { return COMPARED(<); }
INLINE ints is_at_most(floats a, floats b) { return COMPARED(<=); }
INLINE ints is_equal(floats a, floats b) { return COMPARED(==); }
INLINE ints differs(floats a, floats b) { return ~is_equal(a, b); }
INLINE ints is_nonzero(floats x) { return differs(x, spread(0.f)); }
INLINE ints is_below(floats x, float limit) { return is_less(x, spread(limit)); }
INLINE ints is_above(floats x, float limit) { return is_less(spread(limit), x); }
INLINE ints is_just(floats x, float number) { return is_equal(x, spread(number)); }

INLINE floats or_nan(floats x, ints mask) { return (floats)((ints)x | mask); }
INLINE ints truth(ints mask) { return hidden(mask) & 1; }
INLINE ints lowest_bit(ints x) { return hidden(x & 1); }
INLINE ints where(ints truths, ints a, ints b) { return pick(-truths, a, b); }
INLINE floats where(ints truths, floats a, floats b) { return pick(-truths, a, b); }
INLINE floats from_bits(ints bits) { return (floats)bits; }
INLINE ints to_bits(floats x) { return (ints)x; }

// As for scalars.
INLINE ints add(ints a, ints b) { return (ints)((words)a + (words)b); }
INLINE ints sub(ints a, ints b) { return (ints)((words)a - (words)b); }
INLINE ints mul(ints a, ints b) { return (ints)((words)a * (words)b); }
INLINE ints maximum(ints a, ints b) { return pick(a > b, a, b); }
INLINE ints minimum(ints a, ints b) { return pick(a < b, a, b); }
INLINE floats maximum(floats a, floats b) { return or_nan(larger(a, b), is_nan(a) | is_nan(b)); }
INLINE floats minimum(floats a, floats b) { return or_nan(smaller(a, b), is_nan(a) | is_nan(b)); }
INLINE ints magnitude(ints x) { return maximum(x, sub(spread(0), x)); }
INLINE ints shift_left(ints a, ints b) { return pick((words)b < 32, (ints)((words)a << ((words)b & 31)), spread(0)); }
INLINE ints shift_right(ints a, ints b) { return a >> pick((words)b < 31, b, spread(31)); }
INLINE ints high_product(ints a, ints b) { EACH_LANE(i, 0, HELD) a[i] = high_product(a[i], b[i]); return a; }
FUNCTION ints integer_power(ints base, ints exponent) {
  ints result = spread(1), square = base;
  for (int bit = 0; bit < 31; ++bit, square = mul(square, square)) result = where(lowest_bit(exponent >> bit), mul(result, square), result);
  return pick((exponent < 0) & (magnitude(base) != 1), spread(0), result);
}

// A floored quotient is that of the sizes, with the dividend and the result complemented if the signs differ.
INLINE ints flip_of(ints a, ints b) { return pick(b < 0, a > 0, a >> 31); }
INLINE words dividend_of(ints a, ints b) { return (words)(pick(b < 0, sub(spread(0), a), a) ^ flip_of(a, b)); }
FUNCTION ints floor_div(ints a, ints b) {
  words high = {0}, low = dividend_of(a, b);
  for (int bit = 0; bit < 32; ++bit) {
    high = high << 1 | low >> 31;
    const words fits = (words)hidden((ints)(high >= (words)magnitude(b)));
    high -= fits & (words)magnitude(b), low = (low << 1) - fits;
  }
  return pick(b == 0, b, (ints)low ^ flip_of(a, b));
}
INLINE ints floor_div(ints a, ints b, uint32_t multiplier, int shift) {
  words n = dividend_of(a, b);
  EACH_LANE(i, 0, HELD) n[i] = ((uint32_t)((uint64_t)n[i] * multiplier >> 32) + n[i]) >> shift;
  return pick(b == 0, b, (ints)n ^ flip_of(a, b));
}
INLINE ints rest_of(ints a, ints b, ints quotient) { return pick(b == 0, b, sub(a, mul(quotient, b))); }

// Functions, from multiplications and additions alone.
INLINE floats as_float(ints x) { return CONVERT(x, floats); }
INLINE floats power_of_2(ints n) { return (floats)((n + 127) << 23); }
INLINE floats scaled(floats x, ints n) {  // by up to 2^(+-378)
  const ints third = n * 21845 >> 16;
  return x * power_of_2(third) * power_of_2(third) * power_of_2(n - 2 * third);
}
INLINE floats mantissa(floats x, ints* exponent) {  // from 1 up to 2 in size
  const ints tiny = is_below(magnitude(x), 0x1p-126f), bits = (ints)pick(tiny, x * 0x1p24f, x);
  *exponent = (bits >> 23 & 255) - 127 - (tiny & 24);
  return (floats)((bits & ~0x7f800000) | 0x3f800000);
}
INLINE ints is_ordinary(floats x) { return is_above(magnitude(x), 0.f) & is_below(magnitude(x), INF); }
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
  return pick(is_ordinary(q) & is_above(magnitude(a), 0x1p-100f), q + divide(rest, b), q);
}
INLINE floats power(floats x) {  // an exponent field of 0 gives 0, and one of 255 infinity
  const floats near = smaller(larger(x, spread(-127.f)), spread(128.f));
  const ints exponent = CONVERT(near + 127.f, ints);
  const floats f = near - as_float(exponent - 127);
  floats p = multiply_add(f, spread(1.86713189e-3f), 9.01702637e-3f);
  p = multiply_add(f, multiply_add(f, multiply_add(f, multiply_add(f, p, 5.5799916e-2f), .240164449f), .693151312f), 1.f);
  return or_nan(p * (floats)(exponent << 23), is_nan(x));
}
FUNCTION floats logarithm(floats x) {
  ints exponent;
  floats m = mantissa(x, &exponent);
  const ints large = is_above(m, 1.41421356f);
  m = pick(large, m * .5f, m);
  const floats z = divide(m - 1.f, m + 1.f), s = z * z;
  const floats series = z * (2.88539008f + s * (.961796694f + s * (.577078016f + s * (.412198583f + s * .320598898f))));
  const floats special = pick(is_just(x, 0.f), spread(-INF), pick(is_just(x, INF), x, spread(NOT_A_NUMBER)));
  return pick(is_ordinary(x) & is_above(x, 0.f), as_float(exponent - large) + series, special);
}
FUNCTION floats inverse_root(floats x) {
  ints exponent;
  floats m = mantissa(x, &exponent);
  m *= power_of_2(lowest_bit(exponent));
  floats r = (floats)(0x5f375a86 - ((ints)m >> 1));
  EACH_LANE(step, 0, 3) r += r * (.5f - .5f * m * r * r);
  const floats special = pick(is_just(x, 0.f) | is_just(x, INF), (floats)((ints)x ^ 0x7f800000), spread(NOT_A_NUMBER));
  return pick(is_ordinary(x) & is_above(x, 0.f), r * power_of_2(-(exponent >> 1)), special);
}
FUNCTION floats square_root(floats x) {
  const floats inverse = inverse_root(x), half = .5f * x * inverse;  // half of it, whose square cannot overflow
  const floats root = x * inverse, better = root + (.5f * x - half * root) * inverse;
  return pick(is_just(x, 0.f) | is_just(x, INF), x, pick(is_below(x, 0x1p-100f), root, better));
}
INLINE floats with_sign_of(floats x, floats size) { return (floats)((ints)magnitude(size) | ((ints)x & ~0x7fffffff)); }
// The nearest whole number of steps of 2^place, or the even one of two, given the bits of a size below 2^(place + 23).
INLINE ints steps_of(ints size, int place) {
  const ints shift = maximum(minimum(150 + place - (size >> 23), spread(25)), spread(1)), digits = (size & 0x7fffff) | 0x800000;
  return (digits + (spread(1) << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift;
}
FUNCTION floats round_to_even(floats x) {
  const ints size = (ints)magnitude(x);
  return pick(size < 150 << 23, with_sign_of(x, as_float(steps_of(size, 0))), x);
}
FUNCTION floats round_down(floats x) { const floats near = round_to_even(x); return pick(is_less(x, near), near - 1.f, near); }
INLINE floats round_up(floats x) { return -round_down(-x); }
INLINE floats exponential(floats x) { return power(x * 1.44269504f); }
INLINE floats natural_log(floats x) { return logarithm(x) * .693147181f; }
FUNCTION floats log_of_1_plus(floats x) {
  const floats sum = 1.f + x;
  return pick(is_just(sum, 1.f) | is_just(x, INF), x, natural_log(sum) * divide(x, sum - 1.f));
}
FUNCTION floats sigmoid(floats x) { return divide(spread(1.f), 1.f + exponential(-x)); }
FUNCTION floats hyperbolic_tangent(floats x) {
  const floats s = x * x, series = x + x * s * (-.333333333f + s * (.133333333f + s * (-.053968254f + s * .021869489f)));
  return pick(is_below(s, .0625f), series, 2.f * sigmoid(2.f * x) - 1.f);
}
INLINE ints truncated(floats x) {
  const ints high = is_at_most(spread(0x1p31f), x);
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
  if (E < 8) bits = pick(size < (128 - bias) << 23, steps_of(size, 1 - bias - M), bits);  // subnormals
  return sign | pick(is_nan(x), spread(all), minimum(bits, spread(most)));
}
INLINE floats rounded(floats x, int E, int M) { return widened(narrowed(x, E, M), E, M); }
