// The descriptors are as we read them in public sources. Each is linked to the one before.
#include "dma.h"

#define TWO_AXES (1u << 24)
#define IN_ORDER (1u << 30)
#define DONE (1u << 31)

// Whether a descriptor has finished. They finish in order.
static int is_done(raddle_dma* dma, uint32_t number) {
  uint32_t status;
  __asm__ volatile("%0 = dmpoll" : "=r"(status) :: "memory");
  while (dma->done != dma->linked && dma->ring[dma->done % RADDLE_DESCRIPTORS].word[1] & DONE) dma->done++;
  return (int32_t)(dma->done - number) > 0;
}

// Hands over a descriptor that has these words after its first.
static void hand_over(raddle_dma* dma, uint32_t flags, const char* from, char* to, uint32_t kind, uint32_t extents, uint32_t strides) {
  while (dma->linked - dma->done == RADDLE_DESCRIPTORS && !is_done(dma, dma->done)) {}
  volatile uint32_t *const word = dma->ring[dma->linked % RADDLE_DESCRIPTORS].word, *const last = dma->ring[(dma->linked - 1) % RADDLE_DESCRIPTORS].word;
  word[0] = 0, word[1] = flags | IN_ORDER, word[2] = (uint32_t)from, word[3] = (uint32_t)to;
  word[4] = kind, word[5] = extents, word[6] = strides, word[7] = 0;
  __asm__ volatile("release(%0):at" ::"r"(word) : "memory");
  if (dma->linked++ == dma->done) __asm__ volatile("dmstart(%0)" ::"r"(word) : "memory");
  else __asm__ volatile("dmlink(%0, %1)" ::"r"(last), "r"(word) : "memory");
}

// A copy whose strides do not fit a descriptor of two axes takes one descriptor for each row. A row fits the scratchpad,
// so its length has 24 bits at most.
void raddle_dma_start(void* given, const port_copy* copy) {
  raddle_dma* const dma = given;
  const uint32_t rows = copy->rows, bytes = copy->bytes, from_row = copy->from_row, to_row = copy->to_row;
#ifdef WIDE_DESCRIPTORS
  const int fits = (bytes | from_row | to_row) < 1 << 24 && rows < 1 << 16;
  if (fits) hand_over(dma, TWO_AXES | to_row, copy->from, copy->to, 9, bytes | rows << 24, rows >> 8 | from_row << 8);
#else
  const int fits = (bytes | from_row | to_row | rows) < 1 << 16;
  if (fits) hand_over(dma, TWO_AXES, copy->from, copy->to, 0, bytes | rows << 16, from_row | to_row << 16);
#endif
  for (int row = 0; !fits && row < copy->rows; ++row) hand_over(dma, bytes, copy->from + row * copy->from_row, copy->to + row * copy->to_row, 0, 0, 0);
  dma->ends[dma->started++ % RADDLE_MOST_COPIES] = dma->linked;
}

int raddle_dma_finish(void* given, int must_wait) {
  raddle_dma* const dma = given;
  while (!is_done(dma, dma->ends[dma->finished % RADDLE_MOST_COPIES] - 1))
    if (!must_wait) return 0;
  dma->finished++;
  return 1;
}
