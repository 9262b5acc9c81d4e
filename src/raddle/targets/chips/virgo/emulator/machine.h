// An emulator of one Virgo cluster, instruction by instruction. It keeps no time. It is stricter than the chip: it stops
// with a message wherever the chip would silently go wrong.
//
//   main.c      loads a program and its data, and has the warps take turns
//   memory.c    which addresses exist
//   warps.c     RV32IMF, and the six instructions for lanes and barriers
//   gemmini.c   the matrix unit and its DMA
#include <stdint.h>

enum { CORES = 4, WARPS = 8, LANES = 8, BARRIERS = 8, MOST_SPLITS = 32 };  // warps of a core, and lanes of a warp
enum { SCRATCHPAD = 0xff000000, SCRATCHPAD_BYTES = 256 << 10, UNIT = 0xff043000, UNIT_BYTES = 0x30 };

// Where the lanes that a `split` has put aside go on, and the mask after both sides.
typedef struct { uint32_t pc, waiting, whole; } split;

typedef struct {
  int core, number;
  uint32_t pc, mask;  // with no lanes, it has ended or has not started
  int barrier;        // at which it waits, or -1
  uint32_t parties;   // the warps of each core that it waits for there
  uint32_t x[32][LANES];
  float f[32][LANES];
  split splits[MOST_SPLITS];
  int split_count;
} warp;

// main.c
extern warp warps[CORES][WARPS];
extern uint64_t rounds;      // in each, every warp that can runs one instruction
extern uint64_t last_change;  // the latest round in which memory changed, or the unit finished a loop
_Noreturn void stop(const char* format, ...);

// memory.c
void add_memory(uint32_t address, uint32_t bytes);
char* bytes_at(uint32_t address, uint32_t bytes);
uint32_t load(uint32_t address, int size);
void store(uint32_t address, int size, uint32_t bits);

// warps.c
void step(warp* w);

// gemmini.c
extern int minds_overlap;  // whether a product may not read what an unfinished loop before it loads
uint32_t unit_read(uint32_t offset);
void unit_write(uint32_t offset, uint32_t word);
void unit_short_command(uint32_t word);
int unit_is_busy(void);
