// emulator PROGRAM MINDS_OVERLAP ADDRESS BYTES [ADDRESS BYTES ...]
//
// It fills those pieces of memory from its input, runs the ELF program until every warp has ended, and writes the last
// piece to its output. On its error output it then gives the instructions that each warp has run, or why it stopped.
#include <elf.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum { STACK_BYTES = 8 << 10, PATIENCE = 1 << 22 };  // of each lane; and the rounds for which nothing may change

warp warps[CORES][WARPS];
uint64_t rounds, last_change;
static uint64_t instructions[CORES][WARPS];
static warp* running;

void stop(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  if (running) fprintf(stderr, " (core %d, warp %d, at 0x%08x)", running->core, running->number, running->pc);
  exit(1);
}

static void read_all(FILE* file, void* to, size_t bytes) {
  if (fread(to, 1, bytes, file) != bytes) stop("the program or its data is cut short");
}

// Copies the program's segments to memory, and returns the address at which it starts.
static uint32_t load_program(const char* path) {
  FILE* const file = fopen(path, "rb");
  if (!file) stop("the program cannot be opened");
  Elf32_Ehdr head;
  read_all(file, &head, sizeof head);
  if (memcmp(head.e_ident, ELFMAG, SELFMAG) || head.e_machine != EM_RISCV) stop("the program is no ELF file for RISC-V");
  for (int i = 0; i < head.e_phnum; ++i) {
    Elf32_Phdr segment;
    fseek(file, head.e_phoff + i * sizeof segment, SEEK_SET);
    read_all(file, &segment, sizeof segment);
    if (segment.p_type != PT_LOAD) continue;
    add_memory(segment.p_vaddr, segment.p_memsz);
    fseek(file, segment.p_offset, SEEK_SET);
    read_all(file, bytes_at(segment.p_vaddr, segment.p_filesz), segment.p_filesz);
  }
  return head.e_entry;
}

// Memory that nobody has written holds NaN, so that a read of it shows.
static void add_unwritten(uint32_t address, uint32_t bytes) {
  add_memory(address, bytes);
  memset(bytes_at(address, bytes), 0xff, bytes);
}

// Has each warp that can run one instruction. Returns whether any could.
static int take_turns(void) {
  int has_run = 0;
  for (int number = 0; number < WARPS; ++number)
    for (int core = 0; core < CORES; ++core) {
      running = &warps[core][number];
      if (!running->mask || running->barrier >= 0) continue;
      if (rounds - last_change > PATIENCE) stop("the warps wait for something that never happens");
      step(running);
      instructions[core][number]++;
      has_run = 1;
    }
  running = NULL;
  rounds++;
  return has_run;
}

int main(int count, char** words) {
  const uint32_t entry = load_program(words[1]), stacks = CORES * WARPS * LANES * STACK_BYTES;
  minds_overlap = atoi(words[2]);
  add_unwritten(SCRATCHPAD - stacks, stacks);
  add_unwritten(SCRATCHPAD, SCRATCHPAD_BYTES);
  uint32_t address = 0, bytes = 0;
  for (int i = 3; i + 1 < count; i += 2) {
    address = strtoul(words[i], NULL, 0), bytes = strtoul(words[i + 1], NULL, 0);
    add_memory(address, bytes);
    read_all(stdin, bytes_at(address, bytes), bytes);
  }

  for (int core = 0; core < CORES; ++core)
    for (int number = 0; number < WARPS; ++number)
      warps[core][number] = (warp){.core = core, .number = number, .pc = entry, .mask = number == 0, .barrier = -1};
  while (take_turns()) {}
  for (int core = 0; core < CORES; ++core)
    for (int number = 0; number < WARPS; ++number) {
      running = &warps[core][number];
      if (running->mask) stop("barrier %d never opens", running->barrier);
    }
  running = NULL;
  if (unit_is_busy()) stop("the program has ended without waiting for the matrix unit");

  fwrite(bytes_at(address, bytes), 1, bytes, stdout);
  for (int number = 0; number < WARPS; ++number)
    for (int core = 0; core < CORES; ++core) fprintf(stderr, "%llu ", (unsigned long long)instructions[core][number]);
  return 0;
}
