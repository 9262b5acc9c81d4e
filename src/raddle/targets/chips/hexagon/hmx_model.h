// What we take HMX's instructions to do, in plain C. It sums in fp32. A result is rounded to the nearest float16, and one
// that is too large becomes the largest.
typedef float hmx_sums[32][32];

static inline int model_place(int row, int column) { return row / 2 * 64 + 2 * column + row % 2; }

static inline float model_widened(uint32_t half) {
  const uint32_t size = half & 0x7fff;
  const union { uint32_t bits; float number; } moved = {half >> 15 << 31 | size << 13 | (size >= 0x7c00 ? 0x7f800000 : 0)};
  return moved.number * 0x1p112f;
}

static inline uint16_t model_narrowed(float x) {
  const union { float number; uint32_t bits; } given = {x}, small = {(x < 0 ? -x : x) + .5f};  // which has steps of 2^-24
  const uint32_t size = given.bits & 0x7fffffff, sign = given.bits >> 31 << 15;
  if (x != x) return 0x7fff;
  if (size < 113u << 23) return sign | (small.bits & 0x7ff);
  const uint32_t rounded = ((size + 0xfff + (size >> 13 & 1)) >> 13) - (112 << 10);
  return sign | (rounded < 0x7bff ? rounded : 0x7bff);
}

static inline void model_clear(hmx_sums sums) {
  for (int i = 0; i < 32 * 32; ++i) sums[i / 32][i % 32] = 0;
}

static inline void model_add(hmx_sums sums, const char* a, const char* b, int tiles) {
  for (int k = 0; k < 32 * tiles; ++k) {
    const uint16_t *const left = (const uint16_t*)a + k / 32 * 1024, *const right = (const uint16_t*)b + k / 32 * 1024;
    float weights[32];
    for (int column = 0; column < 32; ++column) weights[column] = model_widened(right[model_place(k % 32, column)]);
    for (int row = 0; row < 32; ++row) {
      const float activation = model_widened(left[model_place(row, k % 32)]);
      for (int column = 0; column < 32; ++column) sums[row][column] += activation * weights[column];
    }
  }
}

static inline void model_store(hmx_sums sums, char* at) {
  for (int i = 0; i < 32 * 32; ++i) ((uint16_t*)at)[model_place(i / 32, i % 32)] = model_narrowed(sums[i / 32][i % 32]);
}
