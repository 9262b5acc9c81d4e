// What generated kernels call, with no CUDA header needed. Scratchpad addresses have 32 bits.
// CAPABILITY is the machine's, and not the card's, so that a newer card can run an older one's code as it is.
typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
struct __align__(64) TensorMap { u64 opaque[16]; };
template <typename T, int N> struct __align__(sizeof(T) * N) Vector { T at[N]; };
#define INLINE __device__ __forceinline__
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)
// The C++ compiler would merge a part of it with the stores for a ragged edge, and split the rest.
template <typename Run> INLINE void store_whole(void* at, const Run& run) {
  const u32* const x = (const u32*)&run;
  if constexpr (sizeof(Run) == 16) asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(at)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
  else if constexpr (sizeof(Run) == 8) asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(at)), "r"(x[0]), "r"(x[1]) : "memory");
  else *(Run*)at = run;
}
template <int N> INLINE void add_whole(float* at, const Vector<float, N>& v) {
  const u64 to = __cvta_generic_to_global(at);
  if constexpr (CAPABILITY < 90) { EACH(i, N) atomicAdd(at + i, v.at[i]); }
  else if constexpr (N == 4) asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v.at[0]), "f"(v.at[1]), "f"(v.at[2]), "f"(v.at[3]) : "memory");
  else asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(v.at[0]), "f"(v.at[1]) : "memory");
}

// Arithmetic. Integers wrap, division floors, and maximum and minimum pass NaN on.
INLINE int add(int a, int b) { return (u32)a + (u32)b; }
INLINE float add(float a, float b) { return a + b; }
INLINE int sub(int a, int b) { return (u32)a - (u32)b; }
INLINE int mul(int a, int b) { return (u32)a * (u32)b; }
INLINE int floor_div(int a, int b) {
  if (b == 0) return 0;
  const u32 size = b < 0 ? 0u - b : b, flip = b < 0 ? -(a > 0) : a >> 31;
  return (((b < 0 ? 0u - a : (u32)a) ^ flip) / size) ^ flip;
}
INLINE int floor_mod(int a, int b) { return b == 0 ? 0 : sub(a, mul(floor_div(a, b), b)); }
// The same with no branch, so that several can overlap, and a quotient and its remainder take only one division.
INLINE int straight_div(int a, int b) {
  const u32 size = max(b < 0 ? 0u - b : (u32)b, 1u), flip = b < 0 ? -(a > 0) : a >> 31;
  return ((((b < 0 ? 0u - a : (u32)a) ^ flip) / size) ^ flip) & -(b != 0);
}
INLINE int straight_mod(int a, int b) { return sub(a, mul(straight_div(a, b), b)) & -(b != 0); }
INLINE int shift_left(int a, int b) { return (u32)b < 32 ? (u32)a << b : 0; }
INLINE int shift_right(int a, int b) { return a >> min((u32)b, 31u); }
INLINE int maximum(int a, int b) { return max(a, b); }
INLINE int minimum(int a, int b) { return min(a, b); }
// The same for u32 and i64. As templates, these serve only operands that both have such a type.
template <typename T> struct Wide {};
template <> struct Wide<u32> { using Bits = u32; };
template <> struct Wide<i64> { using Bits = u64; };
#define WIDE template <typename T, typename Bits = typename Wide<T>::Bits> INLINE T
WIDE add(T a, T b) { return (Bits)a + (Bits)b; }
WIDE sub(T a, T b) { return (Bits)a - (Bits)b; }
WIDE mul(T a, T b) { return (Bits)a * (Bits)b; }
WIDE negative(T a) { return 0 - (Bits)a; }
WIDE magnitude(T a) { return a < 0 ? negative(a) : a; }
WIDE floor_div(T a, T b) {
  if (b == 0) return 0;
  const bool by_negative = b < 0;
  const Bits flip = (by_negative ? a > 0 : a < 0) ? ~(Bits)0 : 0;
  return (((Bits)(by_negative ? negative(a) : a) ^ flip) / (Bits)magnitude(b)) ^ flip;
}
WIDE floor_mod(T a, T b) { return b == 0 ? 0 : sub(a, mul(floor_div(a, b), b)); }
WIDE shift_left(T a, T b) { return (Bits)b < 8 * sizeof(T) ? (Bits)a << b : 0; }
WIDE shift_right(T a, T b) { return (Bits)b < 8 * sizeof(T) ? a >> b : a >> (8 * sizeof(T) - 1) >> 1; }
WIDE maximum(T a, T b) { return max(a, b); }
WIDE minimum(T a, T b) { return min(a, b); }
INLINE i64 truncated_to_i64(float x) { return x == x ? __float2ll_rz(x) : 0; }  // the instruction makes NaN the least
INLINE float maximum(float a, float b) { float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
INLINE float minimum(float a, float b) { float r; asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
INLINE float divide(float a, float b) { float r; asm("div.full.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
INLINE float fast_exp2(float x) { float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
INLINE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
INLINE float fast_sqrt(float x) { float r; asm("sqrt.approx.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
INLINE float rough_tanh(float x) { float r; asm("tanh.approx.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
template <typename T> INLINE T select(bool first, T a, T b) { return first ? a : b; }
INLINE int high_product(int a, int b) { return (i64)a * b >> 32; }
INLINE u32 high_product(u32 a, u32 b) { return __umulhi(a, b); }
INLINE i64 high_product(i64 a, i64 b) { return __mul64hi(a, b); }
template <typename T> INLINE T integer_power(T base, T exponent) {
  if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
  T result = 1;
  for (; exponent; exponent >>= 1, base = mul(base, base)) result = exponent & 1 ? mul(result, base) : result;
  return result;
}
// The sine of x and some QUARTERS of a turn. CUDA's own keeps a table in local memory, which would count as a spill.
// Whole half turns are taken away, with pi in three parts. From 2^20 on, the bits of 1 / pi that matter multiply x as an integer.
template <int QUARTERS> INLINE float sine(float x) {
  const float shifted = QUARTERS ? fmaf(x, 0.318309886f, 0.5f) + 0x1.8p23f : fmaf(x, 0.318309886f, 0x1.8p23f);
  const float halves = shifted - 0x1.8p23f - 0.5f * QUARTERS;
  u32 sign = __float_as_uint(shifted) << 31;
  float r = fmaf(halves, 3.43024902e-15f, fmaf(halves, 8.74227766e-8f, fmaf(halves, -3.14159274f, x)));
  if (__builtin_expect(fabsf(x) >= 0x1p20f, 0)) {
    const u32 bits = __float_as_uint(x), skipped = (bits >> 23 & 255) - 147;
    const u64 first = 0x0517cc1b727220a9, second = 0x4fe13abe8fa9a6ee, third = 0x06db14acc9e21c82;  // 1 / (16 pi)
    const u64 high = skipped < 64 ? first : second, low = skipped < 64 ? second : third;
    const u64 turns = (high << skipped % 64 | low >> 1 >> (63 - skipped % 64)) * (bits & 0x7fffff | 0x800000);
    const u64 angle = (x < 0 ? 0 - turns : turns) + ((u64)QUARTERS << 62);
    sign = (angle + (1ull << 62)) >> 63 << 31;
    r = fmaf((float)(i64)(angle << 1), 3.14159274f * 0x1p-64f, x - x);  // which is NaN for an infinity
  }
  r = __uint_as_float(__float_as_uint(r) ^ sign);
  const float s = r * r, series = fmaf(fmaf(fmaf(2.60831598e-6f, s, -1.98106907e-4f), s, 8.33307859e-3f), s, -0.166666597f);
  return fmaf(series * s, r, r);
}

// Random numbers, as ir/philox.py has them. The counters have 32 or 64 bits.
template <typename T> INLINE void philox(u32 (&x)[4], T block, u32 key_low, u32 key_high) {
  x[0] = block, x[1] = (i64)block >> 32, x[2] = x[3] = 0;
  EACH(round, 10) {
    const u32 first = x[0], second = x[2];
    x[0] = __umulhi(second, 0xcd9e8d57u) ^ x[1] ^ (key_low + round * 0x9e3779b9u), x[1] = second * 0xcd9e8d57u;
    x[2] = __umulhi(first, 0xd2511f53u) ^ x[3] ^ (key_high + round * 0xbb67ae85u), x[3] = first * 0xd2511f53u;
  }
}
INLINE u32 word_of(const u32 (&x)[4], u32 place) { return select(place & 2, select(place & 1, x[3], x[2]), select(place & 1, x[1], x[0])); }
INLINE float fraction(u32 word) { return (float)(word >> 8) * 0x1p-24f; }
template <typename T> INLINE float random_number(T counter, u32 key_low, u32 key_high) {
  u32 x[4];
  philox(x, counter >> 2, key_low, key_high);
  return fraction(word_of(x, counter));
}
// N counters that count up from a multiple of N share a block. For any others, a loop makes each block that they need.
template <typename T, int N> INLINE void random_run(float* out, const T (&counters)[N], u32 key_low, u32 key_high) {
  u32 x[4], words[N];
  bool is_one_block = counters[0] % N == 0;
  EACH(i, N) is_one_block &= sub(counters[i], counters[0]) == i;
  if (__builtin_expect(is_one_block, 1)) {
    philox(x, counters[0] >> 2, key_low, key_high);
    EACH(i, N) words[i] = word_of(x, counters[0] & (4 - N) | i);
  } else {
    _Pragma("unroll 1") for (u32 wanted = (1 << N) - 1; wanted;) {
      T block = 0;
      EACH(i, N) if (wanted >> i & 1) block = counters[i] >> 2;
      philox(x, block, key_low, key_high);
      EACH(i, N) if (counters[i] >> 2 == block) words[i] = word_of(x, counters[i]), wanted &= ~(1 << i);
    }
  }
  EACH(i, N) out[i] = fraction(words[i]);
}

// A tile of 16-bit floats is held in pairs. One element alone is a float that has been rounded.
struct bfloat16 {
  static INLINE u32 pack(float lo, float hi) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo)); return r; }
  static INLINE float unpack(u32 pair, int hi) { return __uint_as_float(hi ? pair & 0xffff0000 : pair << 16); }
#if CAPABILITY >= 90
  static INLINE u32 multiply(u32 a, u32 b) { u32 r; asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
  static INLINE u32 add(u32 a, u32 b) { u32 r; asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
  static INLINE u32 subtract(u32 a, u32 b) { u32 r; asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
#else  // there is only a multiply-add. Adding -0 changes no product, and multiplying by 1 no term
  static INLINE u32 fused(u32 a, u32 b, u32 c) { u32 r; asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }
  static INLINE u32 multiply(u32 a, u32 b) { return fused(a, b, 0x80008000); }
  static INLINE u32 add(u32 a, u32 b) { return fused(b, 0x3f803f80, a); }
  static INLINE u32 subtract(u32 a, u32 b) { return fused(b, 0xbf80bf80, a); }
#endif
  static constexpr int FRACTION = 7, BIAS = 127;  // the bits of its fraction, and the exponent of 1
};
struct float16 {
  static INLINE u32 pack(float lo, float hi) { u32 r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo)); return r; }
  static INLINE float unpack(u32 pair, int hi) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"((u16)(pair >> 16 * hi))); return r; }
  static INLINE u32 multiply(u32 a, u32 b) { u32 r; asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
  static INLINE u32 add(u32 a, u32 b) { u32 r; asm("add.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
  static INLINE u32 subtract(u32 a, u32 b) { u32 r; asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
  static constexpr int FRACTION = 10, BIAS = 15;  // the bits of its fraction, and the exponent of 1
};
INLINE u32 select_pair(bool lo, bool hi, u32 a, u32 b) {
  u32 r;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"((lo ? 0x10 : 0x54) | (hi ? 0x3200 : 0x7600)));
  return r;
}
// Floats from a few bits, as emit/pairs.py explains. Each is `least` plus the `width` bits from `start` on, of which some
// are flipped. All but the first argument are constants once the loops are unrolled.
INLINE u32 mask_and_flip(u32 x, u32 mask, u32 flips) { u32 r; asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(r) : "r"(x), "r"(mask), "r"(flips)); return r; }
INLINE float field_to_float(u32 word, int start, int width, u32 flips, int least) {
  const int shift = start + width > 23 ? 16 : 0, at = start - shift, power = 23 - at;
  const u32 biased = mask_and_flip(word >> shift, ((1u << width) - 1) << at, (127u + power) << 23 | flips << at);
  return __uint_as_float(biased) - (float)((1 << power) - least);
}
// Two bytes of one word, from byte `i` on, and two of another, from byte `j` on. Past a word's end they mean nothing.
INLINE u32 halves_from(u32 a, int i, u32 b, int j) { return __byte_perm(a, b, i | (i + 1) % 4 << 4 | (4 + j) << 8 | (4 + (j + 1) % 4) << 12); }
// The bits of a 16-bit float for an integer that it holds exactly, in both halves of a word.
template <typename Half> INLINE u32 twice(int number) {
  const u32 wide = __float_as_uint((float)number), size = ((wide & 0x7fffffff) >> (23 - Half::FRACTION)) - ((127 - Half::BIAS) << Half::FRACTION);
  return number ? ((wide >> 16 & 0x8000) | size) * 0x10001 : 0;
}
template <typename Half> INLINE u32 fields_to_pair(u32 halves, int start, int width, u32 flips, int least) {
  const int shift = start + width > Half::FRACTION ? start : 0, at = start - shift, base = 1 << (Half::FRACTION - at);
  const u32 mask = ((1u << width) - 1) * 0x10001 << at, flipped = flips * 0x10001 << at;
  if (width <= Half::FRACTION) {
    const u32 biased = mask_and_flip(halves >> shift, mask, twice<Half>(base) | flipped);
    return base == least ? biased : Half::subtract(biased, twice<Half>(base - least));
  }
  // Eight bits overfill the fraction of a bfloat16. But with no exponent set they are n / 2^133, which 2^127 and 64 undo.
  const u32 scaled = bfloat16::multiply(mask_and_flip(halves >> shift, mask, flipped), 0x7f007f00);
  u32 r;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(scaled), "r"(twice<bfloat16>(64)), "r"(twice<bfloat16>(least)));
  return r;
}
#if CAPABILITY >= 89
#define CONVERSIONS(FORMAT, FRACTION) \
  static INLINE u16 pair(float lo, float hi) { u16 r; asm("cvt.rn.satfinite." FORMAT ".f32 %0, %1, %2;" : "=h"(r) : "f"(hi), "f"(lo)); return r; } \
  static INLINE u32 widen(u16 pair) { u32 r; asm("cvt.rn.f16x2." FORMAT " %0, %1;" : "=r"(r) : "h"(pair)); return r; }
#else
// The nearest 8-bit float with so many bits of fraction, or else the largest. Below the least normal number, adding a
// power of two rounds off the right bits. Above it, the bits of the float32 are rounded to even.
template <int FRACTION> INLINE u32 narrowed(float x) {
  constexpr int BIAS = FRACTION == 3 ? 7 : 15, DROPPED = 23 - FRACTION;
  const float size = minimum(fabsf(x), FRACTION == 3 ? 448.f : 57344.f), lift = __uint_as_float((128 - BIAS + DROPPED) << 23);
  const u32 bits = __float_as_uint(size), small = __float_as_uint(__fadd_rn(size, lift)) - __float_as_uint(lift);
  const u32 normal = (bits - ((127 - BIAS) << 23) + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  return x != x ? 0x7f : __float_as_uint(x) >> 24 & 0x80 | (bits < (128 - BIAS) << 23 ? small : normal);
}
// Two of them as float16. An e5m2 is the upper byte of one. An e4m3 needs another exponent, and its last code is NaN.
template <int FRACTION> INLINE u32 widened(u32 pair) {
  const u32 upper = __byte_perm(pair, 0, 0x1404), size = upper >> 1 & 0x3f803f80, is_nan = size + 0x00800080 & 0x40004000;
  return FRACTION == 2 ? upper : float16::multiply(upper & 0x80008000 | size | is_nan, 0x5c005c00);
}
#define CONVERSIONS(FORMAT, FRACTION) \
  static INLINE u16 pair(float lo, float hi) { return narrowed<FRACTION>(lo) | narrowed<FRACTION>(hi) << 8; } \
  static INLINE u32 widen(u16 pair) { return widened<FRACTION>(pair); }
#endif
// An 8-bit float as it is stored. In registers it is a float that has been rounded.
#define QUARTER(NAME, FORMAT, FRACTION) struct NAME { \
  u8 bits; \
  NAME() = default; \
  INLINE NAME(float x) { bits = pair(x, x); } \
  CONVERSIONS(FORMAT, FRACTION) \
  static INLINE float unpack(const NAME* run, int i) { return float16::unpack(widen(((const u16*)run)[i / 2]), i % 2); } \
  INLINE operator float() const { return float16::unpack(widen(bits), 0); } \
}
QUARTER(float8_e4m3fn, "e4m3x2", 3);
QUARTER(float8_e5m2, "e5m2x2", 2);
// Of 16 columns of two rows, a lane of an accumulator has 2 and then 2 more. As a left operand of 8 bits it needs 4 together.
template <typename Quarter> INLINE void pack_quarters(u32& upper, u32& lower, const float (&x)[2][4], u32 lane) {
  u32 halves[2];
  EACH(i, 2) asm("mov.b32 %0, {%1, %2};" : "=r"(halves[i]) : "h"(Quarter::pair(x[0][2 * i], x[0][2 * i + 1])), "h"(Quarter::pair(x[1][2 * i], x[1][2 * i + 1])));
  const u32 source = lane % 2 * 2 + lane / 2 % 2, order = lane & 2 ? 0x1054 : 0x5410;
  const u32 first = __shfl_sync(~0u, select(lane & 1, halves[1], halves[0]), source, 4);
  const u32 second = __shfl_sync(~0u, select(lane & 1, halves[0], halves[1]), source ^ 1, 4);
  upper = __byte_perm(first, second, order);
  lower = __byte_perm(first, second, order + 0x2222);
}
template <typename Half> INLINE float rounded(float x) { return Half::unpack(Half::pack(x, 0.f), 0); }

// The coordinate, along one axis of a tile, of a thread's element i.
template <int RUN, int LANES, int LANE_STRIDE, int REPEAT, int WARPS, int WARP_STRIDE> struct Spread {
  static INLINE int step(int i) { return i % RUN + i / RUN % REPEAT * (RUN * LANES) + i / (RUN * REPEAT) * (RUN * LANES * REPEAT * WARPS); }
  static INLINE int at(u32 warp, u32 lane, int i) {
    return (int)(warp / WARP_STRIDE % WARPS * (RUN * LANES * REPEAT) + lane / LANE_STRIDE % LANES * RUN) + step(i);
  }
};
// Running sums along an axis that lies within a warp.
template <int RUN, int LANES, int STRIDE, typename T, int N> INLINE void scan(T (&x)[N], u32 lane) {
  const int place = lane / STRIDE % LANES;
  T before = 0;
  EACH(j, N / RUN) {
    T* const run = x + j * RUN;
    EACH(i, RUN - 1) run[i + 1] = add(run[i], run[i + 1]);
    T total = run[RUN - 1];
    EACH(level, 5) if (1 << level < LANES) {
      const T earlier = __shfl_up_sync(~0u, total, STRIDE << level);
      total = select(place >= 1 << level, add(earlier, total), total);
    }
    total = j ? add(before, total) : total;
    const T start = select(place > 0, __shfl_up_sync(~0u, total, STRIDE), before);
    EACH(i, RUN) run[i] = i < RUN - 1 ? add(start, run[i]) : total;
    before = __shfl_sync(~0u, total, lane + (LANES - 1 - place) * STRIDE);
  }
}
// An element of a tile in the scratchpad: panels of ROWS x WIDTH elements of SIZE bytes, swizzled by MASK.
template <int ROWS, int WIDTH, int SIZE, int MASK> struct Panels {
  static INLINE u32 address(u32 tile, u32 row, u32 column) {
    const u32 start = row * (WIDTH * SIZE), inside = column % WIDTH * SIZE ^ (start >> 3 & MASK);
    return tile + column / WIDTH * (ROWS * WIDTH * SIZE) + start + inside;
  }
  template <typename T> static INLINE T& at(u32 tile, u32 row, u32 column) { return *(T*)__cvta_shared_to_generic(address(tile, row, column)); }
};
// The address that lies a swizzled offset `step` beyond `first`, if the two come from coordinates with no bit in common.
// The swizzle changes the bits in `mask`.
INLINE u32 further(u32 first, u32 step, u32 mask) { return (first ^ (step & mask)) + (step & ~mask); }
template <typename T> INLINE T& beyond(u32 first, u32 step, u32 mask) { return *(T*)__cvta_shared_to_generic(further(first, step, mask)); }

INLINE u32 scratchpad_base() {
  extern __shared__ __align__(1024) u8 scratchpad[];  // the widest swizzle repeats every 1024 bytes
  return (u32)__cvta_generic_to_shared(scratchpad);
}
// The shuffle tells ptxas that a value is the same in every lane, so descriptors stay in uniform registers.
template <typename T> INLINE T uniform(T x) { return __shfl_sync(~0u, x, 0); }
INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
template <int N> INLINE void registers_grow() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> INLINE void registers_shrink() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }

// A position in a ring. A producer waits on `phase ^ 1`, so its first lap never blocks.
template <int DEPTH> struct Ring {
  u32 slot = 0, phase = 0;
  INLINE u32 advance() {
    const u32 current = slot;
    if (++slot == DEPTH) { slot = 0; phase ^= 1; }
    return current;
  }
};
INLINE void mbar_init(u32 bar, u32 count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count)); }
INLINE void mbar_publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void mbar_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
INLINE void mbar_arrive(u32 bar, bool doit = true) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(bar), "r"((u32)doit) : "memory");
}
// Signals another block at the default block scope, which is enough because it publishes no data.
INLINE void mbar_arrive_in(u32 bar, u32 block, bool doit) {
  asm volatile("{.reg .pred p; .reg .b32 r; setp.ne.u32 p, %2, 0; @p mapa.shared::cluster.u32 r, %0, %1;"
               "@p mbarrier.arrive.shared::cluster.b64 _, [r];}" ::"r"(bar), "r"(block), "r"((u32)doit) : "memory");
}
#if CAPABILITY >= 90
#define TRY_WAIT "mbarrier.try_wait"
#else
#define TRY_WAIT "mbarrier.test_wait"
#endif
INLINE void mbar_wait(u32 bar, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: " TRY_WAIT ".parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               ::"r"(bar), "r"(parity) : "memory");
}
// Sets a flag in the host's memory after 2^31 ns, and traps once the other stuck roles have had time to set theirs.
INLINE void mbar_watch(u32 bar, u32 parity, u8* stuck) {
  asm volatile("{.reg .pred p; .reg .u32 t0, t; mov.u32 t0, %%globaltimer_lo;"
               "AGAIN: " TRY_WAIT ".parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
               "mov.u32 t, %%globaltimer_lo; sub.u32 t, t, t0; setp.lt.u32 p, t, 0x80000000; @p bra AGAIN;"
               "st.volatile.global.u8 [%2], 1; setp.lt.u32 p, t, 0x90000000; @p bra AGAIN; trap; DONE:}"
               ::"r"(bar), "r"(parity), "l"(stuck) : "memory");
}
INLINE void named_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void named_arrive(u32 id, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// A branch that is never taken. ptxas does not move a wait for a product across one.
INLINE void hold() {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 1; AGAIN: @p nanosleep.u32 0; @p bra.uni AGAIN;}" ::"r"(gridDim.z) : "memory");
}
// The same, and it uses these tiles. ptxas would put off making them, and keep their wider operands in the meantime.
template <int R, int C> INLINE void use(const u32 (&x)[R][C]) { EACH(r, R) EACH(c, C) asm volatile("nanosleep.u32 %0;" ::"r"(x[r][c])); }
template <typename... Tiles> INLINE void hold_packed(const Tiles&... tiles) {
  for (u32 one;; (use(tiles), ...)) {
    asm volatile("mov.u32 %0, %%nctaid.z;" : "=r"(one));
    if (__builtin_expect(one == 1, 1)) break;
  }
}

// Between a thread's ordinary accesses to the scratchpad and the matrix unit's or the copy engine's.
INLINE void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int PENDING> INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }
// Four 8 x 8 matrices of a warp, two words from each of a thread's two rows. Each lane points at one row in the scratchpad.
#define MATRICES(TURNED, TRANS) \
  template <> INLINE void read_matrices<TURNED>(u32 at, u32* upper, u32* lower) { \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(upper[0]), "=r"(lower[0]), "=r"(upper[1]), "=r"(lower[1]) : "r"(at) : "memory"); \
  } \
  template <> INLINE void write_matrices<TURNED>(u32 at, const u32* upper, const u32* lower) { \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 [%4], {%0, %1, %2, %3};" \
                 ::"r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(at) : "memory"); \
  }
template <bool TURNED> INLINE void read_matrices(u32 at, u32* upper, u32* lower);
template <bool TURNED> INLINE void write_matrices(u32 at, const u32* upper, const u32* lower);
MATRICES(false, "")
MATRICES(true, ".trans")
// A warp's 16 rows of 64 packed columns, into 2 KiB under the 128-byte swizzle.
INLINE void stage_rows(u32 slot, u32 lane, const u32* upper, const u32* lower) {
  EACH(j, 4) write_matrices<false>(slot + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, upper + 2 * j, lower + 2 * j);
}
// The same turned over: 64 rows of 16, under the 32-byte swizzle.
INLINE void stage_columns(u32 slot, u32 lane, const u32* upper, const u32* lower) {
  EACH(j, 4) write_matrices<true>(slot + (16 * j + lane / 16 * 8 + lane % 8) * 32 + (lane / 8 ^ lane / 4) % 2 * 16, upper + 2 * j, lower + 2 * j);
}
// A warp's 16 rows of WIDTH sums, unswizzled, each with some unused columns after it.
template <int WIDTH, int PADDING = 0> INLINE void stage_sums(u32 slot, u32 lane, const float* upper, const float* lower) {
  EACH(j, WIDTH / 8) EACH(i, 2) {
    const float* const x = (i ? lower : upper) + 2 * j;
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(slot + ((lane / 4 + 8 * i) * (WIDTH + PADDING) + 8 * j + lane % 4 * 2) * 4), "f"(x[0]), "f"(x[1]) : "memory");
  }
}

// An operand whose rows have ROW bytes. PANEL leads to its next panel, where it is contracted along its rows.
template <u32 ROW, u32 PANEL> INLINE u64 descriptor(u32 address) {
  return (u64)((address & 0x3ffff) >> 4) | (u64)(PANEL >> 4) << 16 | (u64)(8 * ROW >> 4) << 32 | (u64)(ROW == 128 ? 1 : ROW == 64 ? 2 : 3) << 62;
}
INLINE u64 stepped(u64 desc, u32 bytes) { return (desc & 0xffffffff00000000ull) | ((u32)desc + (bytes >> 4)); }
// Keeps the C++ compiler from making all its steps before a loop, and holding registers for them.
INLINE u64 anew(u64 desc) { u32 low = desc; asm volatile("" : "+r"(low)); return (desc & 0xffffffff00000000ull) | low; }
#define SUMS(D, count) asm volatile(".reg .f32 " D "<" #count ">;")
INLINE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// Two separate products of 8 x 8 matrices of float16, each a word in every lane: a0 b0 and a1 b1.
INLINE void small_products(u32& a0, u32& a1, u32 b0, u32 b1) {
  asm volatile("{.reg .b32 t0, t1; movmatrix.sync.aligned.m8n8.trans.b16 t0, %2; movmatrix.sync.aligned.m8n8.trans.b16 t1, %3;"
               "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%0, %4, %4, %1}, {t0, t1}, {%4, %4};}"
               : "+r"(a0), "+r"(a1) : "r"(b0), "r"(b1), "r"(0));
}
// The inverse of the identity less what is below the diagonal of a 16 x 16 block, by the substitution of passes/expand.py.
// The words are its upper left, lower left and lower right quarters.
INLINE void invert_block(u32 (&x)[3], u32 lane) {
  const u32 row = lane / 4, column = lane % 4 * 2;
  const u32 below = (column < row ? 0xffff : 0) | (column + 1 < row ? 0xffff0000 : 0), first = x[0] & below, second = x[2] & below;
  const u32 identity = row == column ? 0x3c00 : row == column + 1 ? 0x3c000000 : 0;
  x[0] = identity | ((row ^ column) < 2 ? first : 0);
  x[2] = identity | ((row ^ column) < 2 ? second : 0);
  EACH(level, 2) {
    u32 a = x[0], b = x[2];
    small_products(a, b, first, second);
    small_products(a, b, x[0], x[2]);
    const bool quarter = column < row && (row ^ column) >> (level + 1) == 1;
    x[0] = select(quarter, a, x[0]);
    x[2] = select(quarter, b, x[2]);
  }
  u32 corner = x[2], unused = 0;
  small_products(corner, unused, x[1], 0);
  small_products(corner, unused, x[0], 0);
  x[1] = corner;
}
// Keeps the C++ compiler from moving the making or the use of a tile across this point.
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }
INLINE void pin(i64& x) { asm volatile("" : "+l"(x)::"memory"); }
INLINE void pin(bool&) {}
INLINE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <typename T, int R, int C> INLINE void pin(T (&x)[R][C]) { EACH(r, R) EACH(c, C) pin(x[r][c]); }
template <typename T> INLINE void assign(T& to, const T& from) { to = from; }
template <typename T, int R, int C> INLINE void assign(T (&to)[R][C], const T (&from)[R][C]) { EACH(r, R) EACH(c, C) to[r][c] = from[r][c]; }

// Room for a warp's record, or null if the log is full.
INLINE u32* log_reserve(u32* log, u32 words, u32 limit, u32 lane) {
  const u64 start = 2 + uniform(lane == 0 ? atomicAdd((u64*)log, (u64)words) : 0ull);
  return start + words <= limit ? log + start : nullptr;
}
template <u32 STRIDE, u32 END> INLINE void stamp(u8* stamps, u32& next, u32 number) {
  asm volatile("{.reg .pred p; .reg .u32 t; .reg .u64 a; mov.u32 t, %%clock; setp.lt.u32 p, %0, %4;"
               "cvt.u64.u32 a, %0; add.u64 a, a, %1; @p st.global.v2.u32 [a], {%2, t}; @p add.u32 %0, %0, %3;}"
               : "+r"(next) : "l"(stamps), "r"(number), "n"(STRIDE), "n"(END) : "memory");
}
