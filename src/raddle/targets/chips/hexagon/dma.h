// A queue of copies on Hexagon's user DMA, for a host that has none. It fits `start_copy` and `finish_copy` of a
// raddle_host whose context starts with it. It starts as zeros, and only one thread may use it.
// Build dma.c with -DWIDE_DESCRIPTORS for v75 and later.
#ifndef RADDLE_DMA_H
#define RADDLE_DMA_H
#include "port.h"
#include "host.h"

enum { RADDLE_DESCRIPTORS = 64 };
typedef struct { _Alignas(32) volatile uint32_t word[8]; } raddle_descriptor;
typedef struct {
  raddle_descriptor ring[RADDLE_DESCRIPTORS];
  uint32_t linked, done;              // descriptors so far
  uint32_t started, finished;         // copies so far
  uint32_t ends[RADDLE_MOST_COPIES];  // for each unfinished copy, `linked` after its last descriptor
} raddle_dma;

void raddle_dma_start(void* dma, const port_copy* copy);
int raddle_dma_finish(void* dma, int must_wait);
#endif
