// HMX, as we read it in public sources. No assembler that is packaged knows it, so its instructions are words here.
// A tile has 32 x 32 of float16 in 2,048 aligned bytes, and each pair of its rows is interleaved.
// Anywhere but on Hexagon, hmx_model.h stands in for the instructions.
enum { TILE_BYTES = 2048, MOST_TILES = 32, BIAS_BYTES = 256 };
#ifdef __hexagon__
#define HMX(words, first, second, third) do { \
    const char *const first_ = first, *const third_ = third; \
    const int second_ = second; \
    register const char* r0 __asm__("r0") = first_; register int r1 __asm__("r1") = second_; register const char* r2 __asm__("r2") = third_; \
    __asm__ volatile(words ::"r"(r0), "r"(r1), "r"(r2) : "memory"); \
  } while (0)
#define hmx_set_bias(at) HMX(".word 0x9200c3fe", at, 0, 0)  // bias = mxmem2(r0)
#define hmx_clear() HMX(".word 0xa6e0c013", 0, 0, 0)        // mxclracc.hf
#define hmx_store(at) HMX(".word 0xa6e0e104", at, 0, 0)     // mxmem(r0,r1):after.hf = acc
// { activation.hf = mxmem(r0,r1):deep; weight.hf = mxmem(r2,r1) }
#define hmx_add(a, b, tiles) HMX(".word 0x920041e2, 0x9202e1ef", a, (tiles) * TILE_BYTES - 1, b)
#else
static _Thread_local hmx_sums own_sums;
#define hmx_set_bias(at) (void)(at)
#define hmx_clear() model_clear(own_sums)
#define hmx_store(at) model_store(own_sums, at)
#define hmx_add(a, b, tiles) model_add(own_sums, a, b, tiles)
#endif

// Each column of a result is scaled by 1, and nothing is added to it.
FUNCTION void prepare_matrix_unit(char* bias) {
  for (int i = 0; i < BIAS_BYTES / 4; ++i) ((volatile uint32_t*)bias)[i] = i < 32 ? 0x3c00 : 0;
  order_memory();
  hmx_set_bias(bias);
}

// c = a b, all in float16. Here a tile's `row` and `column` are the bytes from one of HMX's tiles to the next.
// One pair of instructions takes several tiles of the depth, if they lie side by side in both operands.
FUNCTION void multiply(port_product p) {
  const int depth = VECTORS(p.depth), at_once = p.a.column == TILE_BYTES && p.b.row == TILE_BYTES ? MOST_TILES : 1;
  for (int i = 0; i < VECTORS(p.rows); ++i)
    for (int j = 0; j < VECTORS(p.columns); ++j) {
      hmx_clear();
      for (int k = 0; k < depth; k += at_once)
        hmx_add(p.a.at + i * p.a.row + k * p.a.column, p.b.at + k * p.b.row + j * p.b.column, minimum(at_once, depth - k));
      hmx_store(p.c.at + i * p.c.row + j * p.c.column);
    }
}
