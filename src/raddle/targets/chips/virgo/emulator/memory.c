// The pieces of memory that exist. An access must lie within one, and be aligned to its size.
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum { MOST_PIECES = 16 };
static struct { uint32_t address, bytes; char* held; } pieces[MOST_PIECES];
static int piece_count;

void add_memory(uint32_t address, uint32_t bytes) {
  if (piece_count == MOST_PIECES) stop("the program has too many segments");
  pieces[piece_count].address = address, pieces[piece_count].bytes = bytes;
  pieces[piece_count++].held = calloc((size_t)bytes + 1, 1);
}

char* bytes_at(uint32_t address, uint32_t bytes) {
  for (int i = 0; i < piece_count; ++i) {
    const uint32_t offset = address - pieces[i].address;
    if ((uint64_t)offset + bytes <= pieces[i].bytes) return pieces[i].held + offset;
  }
  stop("there is no memory at 0x%08x", address);
}

static char* element_at(uint32_t address, int size) {
  if (address % size) stop("an access of %d bytes at 0x%08x is misaligned", size, address);
  return bytes_at(address, size);
}

uint32_t load(uint32_t address, int size) {
  uint32_t bits = 0;
  memcpy(&bits, element_at(address, size), size);
  return bits;
}

void store(uint32_t address, int size, uint32_t bits) {
  char* const at = element_at(address, size);
  if (memcmp(at, &bits, size)) last_change = rounds;
  memcpy(at, &bits, size);
}
