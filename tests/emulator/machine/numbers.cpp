// Narrow floats, and the arithmetic instructions that C++ lacks.
#include "state.h"

namespace emulator {
namespace {
struct Encoding {
  int exponent_bits, fraction_bits;
  u32 largest;     // the bits of the largest finite number
  bool saturates;  // a conversion gives that number, and never infinity

  u32 sign_bit() const { return 1 << (exponent_bits + fraction_bits); }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};
constexpr Encoding ENCODINGS[] = {  // by Format
    {8, 7, 0x7f7f, false}, {5, 10, 0x7bff, false}, {4, 3, 0x7e, true}, {5, 2, 0x7b, true}};

// The number that these bits stand for. The sign bit is clear.
float magnitude_of(u32 bits, Format format) {
  const Encoding& encoding = ENCODINGS[format];
  if (bits > encoding.largest) {
    const bool is_infinity = bits == encoding.largest + 1 && format != e4m3;
    return is_infinity ? INFINITY : NAN;
  }
  const int exponent = bits >> encoding.fraction_bits, one = 1 << encoding.fraction_bits;
  const int digits = bits % one + (exponent ? one : 0);
  return ldexpf(digits, std::max(exponent, 1) - encoding.bias() - encoding.fraction_bits);
}

// Every number of a format, by its bits.
std::vector<float> all_values(Format format) {
  const u32 sign = ENCODINGS[format].sign_bit();
  std::vector<float> values(2 * sign);
  for (u32 bits = 0; bits < sign; ++bits) {
    values[bits] = magnitude_of(bits, format);
    values[sign + bits] = -values[bits];
  }
  return values;
}
const std::vector<float> VALUES[] = {all_values(bf16), all_values(f16), all_values(e4m3), all_values(e5m2)};
}  // namespace

// The number in the lowest bits of a word.
float widen(u32 bits, Format format) { return VALUES[format][bits & (VALUES[format].size() - 1)]; }

// The bits of the nearest number, with ties to even.
u32 narrow(float x, Format format) {
  const Encoding& encoding = ENCODINGS[format];
  if (isnan(x)) return encoding.sign_bit() - 1;

  // Subnormal numbers have the least exponent. Digits that round up to the next power of 2 carry into the exponent.
  const int least = 1 - encoding.bias();
  const int exponent = std::min(std::max(ilogbf(x), least), 128);
  const double digits = nearbyint(ldexp(fabs(x), encoding.fraction_bits - exponent));
  const double bits = ((exponent - least) << encoding.fraction_bits) + digits;
  const u32 most = encoding.saturates ? encoding.largest : encoding.largest + 1;
  return (signbit(x) ? encoding.sign_bit() : 0) | (u32)std::min<double>(bits, most);
}

// Multiplies the low halves of two words, and their high halves.
u32 multiply_pairs(u32 a, u32 b, Format format) {
  const u32 low = narrow(widen(a, format) * widen(b, format), format);
  const u32 high = narrow(widen(a >> 16, format) * widen(b >> 16, format), format);
  return high << 16 | low;
}

// Adds the low halves of two words, and their high halves.
u32 add_pairs(u32 a, u32 b, Format format) {
  const u32 low = narrow(widen(a, format) + widen(b, format), format);
  const u32 high = narrow(widen(a >> 16, format) + widen(b >> 16, format), format);
  return high << 16 | low;
}

// a * b + c, for each half. It is rounded to a float first, which the hardware does not do.
u32 multiply_add_pairs(u32 a, u32 b, u32 c, Format format) {
  const u32 low = narrow(fmaf(widen(a, format), widen(b, format), widen(c, format)), format);
  const u32 high = narrow(fmaf(widen(a >> 16, format), widen(b >> 16, format), widen(c >> 16, format)), format);
  return high << 16 | low;
}

// lop3: each bit of the result is the bit of the table that the three operands' bits number.
u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 word = 0;
  for (int entry = 0; entry < 8; ++entry)
    if (table >> entry & 1) word |= (entry & 4 ? a : ~a) & (entry & 2 ? b : ~b) & (entry & 1 ? c : ~c);
  return word;
}

// prmt: each four bits of the selector pick one of the eight bytes of a and b.
u32 permute(u32 a, u32 b, u32 selector) {
  const u64 bytes = (u64)b << 32 | a;
  u32 word = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 picked = selector >> 4 * i & 7;
    word |= (u32)(u8)(bytes >> 8 * picked) << 8 * i;
  }
  return word;
}

// max.NaN or min.NaN, for which 0 is larger than -0.
float extreme(float a, float b, bool largest) {
  if (isnan(a) || isnan(b)) return NAN;
  const bool a_is_larger = a == b ? (bool)signbit(b) : a > b;
  return a_is_larger == largest ? a : b;
}

// ex2.ftz, which gives 0 in place of a subnormal number.
float power_of_2(float x) { return x < -126 ? 0 : exp2f(x); }
}  // namespace emulator
