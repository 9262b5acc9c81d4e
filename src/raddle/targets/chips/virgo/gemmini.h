// The commands of Gemmini, which is both Virgo's matrix unit and its DMA. Each copy and each product is one *loop*
// command or more, of which at most QUEUE are unfinished. The commanding warp gives the signals that it owes whenever
// it waits for anything.
typedef debts commands;
static int holds_a_sum;  // whether the accumulator has some terms of the sum that a loop of the kernel carries

enum { UNIT = 0xff043000, UNFINISHED = UNIT + 0x28, BLOCK = 8, BLOCK_BYTES = 256, ACCUMULATOR_BLOCKS = 64 };
enum { CONFIGURE = 0, RUN = 8, BOUNDS = 9, ADDRESSES = 10, STRIDES = 12, PLACES = 24 };
enum { LOAD_A = 0x2f0, MULTIPLY = 0x2b8, MULTIPLY_AND_STORE = 0x238, STORE = 0x278 };  // each skips the other parts
#define SCALE_OF_1 (0x3f800000ull << 32)

// One lane sends a command. The mask narrows and widens in one statement, so that the compiler sets nothing between.
FUNCTION void send(int funct, uint64_t a, uint64_t b) {
  __asm__ volatile(LANE_MASK("%0") "sw %3, 16(%2)\n sw %4, 20(%2)\n sw %5, 24(%2)\n sw %6, 28(%2)\n sw %7, 0(%2)\n" LANE_MASK("%1")
                   ::"r"(1), "r"(255), "r"(UNIT), "r"((uint32_t)a), "r"((uint32_t)(a >> 32)), "r"((uint32_t)b), "r"((uint32_t)(b >> 32)),
                   "r"(0x20b07b | funct << 25) : "memory");
}
INLINE uint32_t row_of(const char* at) { return (uint32_t)(at - SCRATCHPAD) / 32; }

FUNCTION void catch_up(commands* queue) {
  queue->finished = queue->started - *(volatile uint32_t*)UNFINISHED;
  pay_what_is_due(queue);
}
FUNCTION void finish(commands* queue) { do catch_up(queue); while (queue->finished != queue->started); }
FUNCTION void signal_when_done(commands* queue, port_counter* counter) {
  while (!has_room_to_owe(queue)) catch_up(queue);
  owe(queue, counter);
  catch_up(queue);
}
FUNCTION void finish_and_await(commands* queue, port_counter* counter, uint32_t count) {
  while (!chip_reached(counter, count)) catch_up(queue);
  FENCE();
}
INLINE void make_room(commands* queue) { while (queue->started - queue->finished >= QUEUE) catch_up(queue); }

// Runs a loop over blocks: A has `rows` x `depth` of them, and B `depth` x `columns`.
typedef struct { const char *a, *b, *c; uint32_t rows, columns, depth, accumulates, flags; } loop;
FUNCTION void run_loop(commands* queue, loop each) {
  send(BOUNDS, 0, each.rows | each.columns << 16 | (uint64_t)each.depth << 32);
  send(PLACES, row_of(each.a), row_of(each.b + each.depth * each.columns * BLOCK_BYTES));
  __asm__ volatile(LANE_MASK("%0") "csrwi 0xacc, 2\n" LANE_MASK("%1") ::"r"(1), "r"(255) : "memory");  // counts it as unfinished
  send(RUN, each.accumulates, (uint64_t)row_of(each.c) << 32 | each.flags);
  queue->started++;
}

// Products.

// A tile's blocks lie by rows, unless it is the transpose of what is stored.
INLINE int is_transposed(port_tile tile) { return tile.row == 4; }

// The accumulator takes a piece of the result at a time. A loop needs its operands' blocks side by side, which within a
// piece they may be for only one block of the depth.
FUNCTION void multiply(commands* queue, port_product p, uint32_t rows, uint32_t columns, uint32_t depth) {
  const int a_turned = is_transposed(p.a), b_turned = is_transposed(p.b);
  const uint32_t width = minimum((int)columns, ACCUMULATOR_BLOCKS), height = ACCUMULATOR_BLOCKS / width;
  const uint32_t at_once = (a_turned && height < rows) || (!b_turned && width < columns) ? 1 : depth;
  make_room(queue);
  send(CONFIGURE, SCALE_OF_1 | 1 << 16 | b_turned << 9 | a_turned << 8 | 4, 1ull << 48);
  for (uint32_t i = 0; i < rows; i += height)
    for (uint32_t j = 0; j < columns; j += width)
      for (uint32_t k = 0; k < depth; k += at_once) {
        const int stores = !p.onto.at && k + at_once == depth;
        make_room(queue);
        run_loop(queue, (loop){
          .a = p.a.at + (a_turned ? k * rows + i : i * depth + k) * BLOCK_BYTES,
          .b = p.b.at + (b_turned ? j * depth + k : k * columns + j) * BLOCK_BYTES,
          .c = p.c.at + (i * columns + j) * BLOCK_BYTES,
          .rows = minimum((int)height, (int)(rows - i)), .columns = minimum((int)width, (int)(columns - j)), .depth = at_once,
          .accumulates = k || (p.onto.at && holds_a_sum),
          .flags = (stores ? MULTIPLY_AND_STORE : MULTIPLY) | b_turned << 1 | a_turned,
        });
      }
}

// No command loads the accumulator. So `onto` is always a sum that has stayed there: the kernel clears it, adds products
// to it, and moves it to the scratchpad, with no other product between.
FUNCTION void start_product(commands* queue, port_product p) {
  const uint32_t rows = VECTORS(p.rows), columns = VECTORS(p.columns);
  if (p.depth) {
    multiply(queue, p, rows, columns, VECTORS(p.depth));
  } else if (p.onto.at && holds_a_sum) {
    make_room(queue);
    run_loop(queue, (loop){p.c.at, p.c.at, p.c.at, rows, columns, 1, 1, STORE});
  } else if (p.onto.at) {
    for (uint32_t at = 0; at < rows * columns * BLOCK_BYTES; at += 4 * LANES) put_block_row(p.c.at + at, spread(0));
  }
  holds_a_sum = p.depth && p.onto.at;
}

// Copies.

FUNCTION void load_blocks(commands* queue, char* to, const char* from, uint32_t from_row, uint32_t rows, uint32_t columns) {
  make_room(queue);
  send(CONFIGURE, SCALE_OF_1 | BLOCK << 16 | 1 << 8 | 1, from_row);
  send(ADDRESSES, (uint32_t)from, 0);
  send(STRIDES, from_row / 4, 0);
  run_loop(queue, (loop){to, to, to, rows, 1, columns, 0, LOAD_A});
}

// The DMA loads the blocks that lie wholly inside the array. At the array's edge, the commanding warp's own lanes fill
// the others. They also fill all if the rows run backwards, since the DMA's stride has no sign.
FUNCTION void start_copy(commands* queue, port_copy copy, int size, range rows, range columns) {
  const int height = copy.rows / BLOCK, width = copy.bytes / size / BLOCK, step = width * BLOCK_BYTES;
  const range down = {VECTORS(rows.first), copy.from_row < 0 ? 0 : rows.end / BLOCK}, across = {VECTORS(columns.first), columns.end / BLOCK};
  const int at_once = across.end - across.first == width ? down.end - down.first : 1;
  for (int i = down.first; i < down.end && across.first < across.end; i += at_once) {
    const char* const from = copy.from + i * BLOCK * copy.from_row + across.first * BLOCK * size;
    load_blocks(queue, copy.to + i * step + across.first * BLOCK_BYTES, from, copy.from_row, at_once, across.end - across.first);
  }
  if (down.end - down.first == height && across.end - across.first == width) return;

  for (int row = 0; row < copy.rows; ++row)
    for (int j = 0; j < width; ++j) {
      if (down.first <= row / BLOCK && row / BLOCK < down.end && across.first <= j && j < across.end) continue;
      const range lanes = {columns.first - j * BLOCK, (rows.first <= row && row < rows.end ? columns.end : columns.first) - j * BLOCK};
      put_block_row(copy.to + BLOCK_ROW(row, step) + j * BLOCK_BYTES, gather(copy.from + row * copy.from_row + j * BLOCK * size, size, size, lanes));
    }
}
