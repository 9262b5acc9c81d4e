// Gemmini's loop command, as we read it in its public sources. A loop does its work only when the program polls the
// unit, and only some time after it was sent. So a missing wait shows.
#include <string.h>

#include "machine.h"

enum { BLOCK = 8, ROW_BYTES = 32, ACCUMULATOR_BLOCKS = 64, QUEUE = 4, DELAY = 400 };  // the last is in rounds
enum { CONFIGURE = 0, RUN = 8, BOUNDS = 9, OPERANDS = 10, RESULTS = 11, OPERAND_STRIDES = 12, RESULT_STRIDES = 13, PLACES = 24 };
enum { SKIP_A = 1 << 3, SKIP_B = 1 << 4, SKIP_D = 1 << 5, SKIP_PRODUCT = 1 << 6, SKIP_STORE = 1 << 7, OTHER_HALF = 1 << 8, TO_SCRATCHPAD = 1 << 9 };
enum { SCALE_OF_1 = 0x3f800000, COUNT_A_LOOP = 2 };

typedef float block[BLOCK][BLOCK];
typedef struct { uint64_t first, second; } operands;

// What the commands CONFIGURE have set: the operands that are transposed, and the bytes between rows of A, B and C.
typedef struct { uint32_t transposed, row_bytes[3]; } configuration;

// The loop unit has two of these, which it uses in turn.
typedef struct { operands bounds, places, in_memory[2], strides[2]; } settings;

typedef struct {
  configuration configured;
  settings set;
  uint32_t rows, columns, depth;  // in blocks
  uint32_t a_row, b_row, c_row, flags, accumulates;
  uint64_t sent;  // the round
} loop;

int minds_overlap;
static uint32_t registers[4], counted_ahead, has_uncounted;
static configuration configured;
static settings sets[2];
static loop queue[QUEUE];
static uint64_t started, finished, last_end;
static block accumulator[ACCUMULATOR_BLOCKS];

// Doing a loop.

static block* blocks_at(uint32_t row, uint32_t count) {
  if (row + (uint64_t)count * BLOCK > SCRATCHPAD_BYTES / ROW_BYTES) stop("a loop reaches outside the scratchpad");
  return (block*)bytes_at(SCRATCHPAD + row * ROW_BYTES, count * sizeof(block));
}

// Moves blocks in from memory, or out to it. The loop's stride finds each block, and the configured one each of its rows.
static void move(block* blocks, uint32_t rows, uint32_t columns, uint32_t address, uint32_t stride, uint32_t row_bytes, int is_in) {
  for (uint32_t i = 0; i < rows; ++i)
    for (uint32_t j = 0; j < columns; ++j)
      for (int row = 0; row < BLOCK; ++row) {
        const uint32_t at = address + (i * stride + j) * ROW_BYTES + row * row_bytes;
        if (at % sizeof(float)) stop("the DMA's access at 0x%08x is misaligned", at);
        void *const near = blocks[i * columns + j][row], *const far = bytes_at(at, ROW_BYTES);
        memcpy(is_in ? near : far, is_in ? far : near, ROW_BYTES);
      }
}

static void multiply(const loop* l, block* a, block* b) {
  const int a_turned = l->flags & 1, b_turned = l->flags >> 1 & 1;
  for (uint32_t i = 0; i < l->rows; ++i)
    for (uint32_t j = 0; j < l->columns; ++j)
      for (uint32_t k = 0; k < l->depth; ++k) {
        block *const left = &a[a_turned ? k * l->rows + i : i * l->depth + k], *const right = &b[b_turned ? j * l->depth + k : k * l->columns + j];
        for (int r = 0; r < BLOCK; ++r)
          for (int c = 0; c < BLOCK; ++c) {
            float sum = 0;
            for (int d = 0; d < BLOCK; ++d)
              sum += (l->configured.transposed & 1 ? (*left)[d][r] : (*left)[r][d]) * (l->configured.transposed & 2 ? (*right)[c][d] : (*right)[d][c]);
            float* const total = &accumulator[i * l->columns + j][r][c];
            *total = k || l->accumulates ? *total + sum : sum;
          }
      }
}

static void finish(const loop* l) {
  const int loads_a = !(l->flags & SKIP_A), loads_b = !(l->flags & SKIP_B), multiplies = !(l->flags & SKIP_PRODUCT);
  block* const a = loads_a || multiplies ? blocks_at(l->a_row, l->rows * l->depth) : NULL;
  block* const b = loads_b || multiplies ? blocks_at(l->b_row, l->depth * l->columns) : NULL;
  const operands *const at = l->set.in_memory, *const strides = l->set.strides;
  const uint32_t* const row_bytes = l->configured.row_bytes;
  if (loads_a) move(a, l->rows, l->depth, at[0].first, strides[0].first, row_bytes[0], 1);
  if (loads_b) move(b, l->depth, l->columns, at[0].second, strides[0].second, row_bytes[1], 1);
  if (multiplies) multiply(l, a, b);
  if (l->flags & SKIP_STORE) return;
  if (l->flags & TO_SCRATCHPAD) memcpy(blocks_at(l->c_row, l->rows * l->columns), accumulator, l->rows * l->columns * sizeof(block));
  else move(accumulator, l->rows, l->columns, at[1].second, strides[1].second, row_bytes[2], 0);
}

// Taking commands.

static int overlaps(uint32_t row, uint32_t blocks, uint32_t other_row, uint32_t other_blocks) {
  return row < other_row + other_blocks * BLOCK && other_row < row + blocks * BLOCK;
}

static int reads(const loop* l, uint32_t row, uint32_t blocks) {
  return overlaps(l->a_row, l->rows * l->depth, row, blocks) || overlaps(l->b_row, l->depth * l->columns, row, blocks);
}

// On the chip two loops overlap, and a product waits only for the loads of its own.
static void check_overlap(const loop* product) {
  for (uint64_t i = finished; i < started; ++i) {
    const loop* const l = &queue[i % QUEUE];
    if ((!(l->flags & SKIP_A) && reads(product, l->a_row, l->rows * l->depth)) || (!(l->flags & SKIP_B) && reads(product, l->b_row, l->depth * l->columns)))
      stop("a product reads a tile that may still be loading");
  }
}

static void start_loop(operands given) {
  if (started - finished == QUEUE) stop("the matrix unit's queue of %d overflows", QUEUE);
  const settings set = sets[started % 2];
  loop l = {.configured = configured, .set = set, .flags = given.second, .c_row = given.second >> 32, .accumulates = given.first & 1, .sent = rounds};
  l.rows = set.bounds.second & 0xffff, l.columns = set.bounds.second >> 16 & 0xffff, l.depth = set.bounds.second >> 32 & 0xffff;
  l.a_row = set.places.first, l.b_row = set.places.second - l.depth * l.columns * BLOCK;
  if (counted_ahead) counted_ahead--;
  else has_uncounted = 1;

  const int loads = ~l.flags & (SKIP_A | SKIP_B), uses_accumulator = ~l.flags & (SKIP_PRODUCT | SKIP_STORE);
  if (!l.rows || !l.columns || !l.depth) stop("a loop has no bounds");
  if (set.bounds.first || !(l.flags & SKIP_D) || l.flags & OTHER_HALF || (loads && l.flags & 3))
    stop("padding, a bias, transposed loads and the accumulator's halves are not emulated");
  if ((l.flags & 3) == 3) stop("a product transposes both of its operands");
  if (uses_accumulator && l.rows * l.columns > ACCUMULATOR_BLOCKS) stop("%u x %u blocks overflow the accumulator", l.rows, l.columns);
  if (minds_overlap && !(l.flags & SKIP_PRODUCT)) check_overlap(&l);
  queue[started++ % QUEUE] = l;
}

static void configure(operands given) {
  const int kind = given.first & 3;
  if ((kind == 2 ? given.second : given.first) >> 32 != SCALE_OF_1) stop("only a scale of 1 is emulated");
  if (kind == 0) configured.transposed = given.first >> 8 & 3;
  else configured.row_bytes[kind == 2 ? 2 : given.first >> 3 & 1] = given.second;
}

void unit_write(uint32_t offset, uint32_t word) {
  if (offset >= 0x10 && offset < 0x20) {
    registers[offset / 4 - 4] = word;
    return;
  }
  if (offset || (word & 0x1ffffff) != 0x20b07b) stop("0x%08x at offset 0x%x is no command of the matrix unit's", word, offset);
  const operands given = {registers[0] | (uint64_t)registers[1] << 32, registers[2] | (uint64_t)registers[3] << 32};
  settings* const set = &sets[started % 2];
  const int funct = word >> 25;
  switch (funct) {
    case CONFIGURE: configure(given); break;
    case BOUNDS: set->bounds = given; break;
    case PLACES: set->places = given; break;
    case OPERANDS: case RESULTS: set->in_memory[funct - OPERANDS] = given; break;
    case OPERAND_STRIDES: case RESULT_STRIDES: set->strides[funct - OPERAND_STRIDES] = given; break;
    case RUN: start_loop(given); break;
    default: stop("the command %d is not emulated", funct);
  }
}

void unit_short_command(uint32_t word) {
  if (word != COUNT_A_LOOP) stop("the short command 0x%x is not emulated", word);
  if (++counted_ahead + (started - finished) > QUEUE) stop("the matrix unit's queue of %d overflows", QUEUE);
}

uint32_t unit_read(uint32_t offset) {
  const loop* const oldest = &queue[finished % QUEUE];
  if (finished < started && rounds > oldest->sent + DELAY && rounds > last_end + DELAY) {
    finish(oldest);
    finished++, last_end = last_change = rounds;
  }
  if (offset == 0x20) return unit_is_busy();
  if (offset != 0x28) stop("the matrix unit has nothing to read at offset 0x%x", offset);
  if (has_uncounted) stop("the count of unfinished loops is wrong, since a loop was sent without being counted");
  return started - finished + counted_ahead;
}

int unit_is_busy(void) { return finished < started; }
