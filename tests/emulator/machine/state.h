// The state of the cluster that is running, and how a thread waits or fails.
#pragma once
#undef _FORTIFY_SOURCE  // which refuses a longjmp to another stack
#define MACHINE
#include "cuda.h"

#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <functional>
#include <utility>
#include <vector>

namespace emulator {
Index thread_index, block_index, grid;

namespace {
constexpr u32 LANES = 32;
constexpr u32 NAMED_BARRIERS = 16;
// An address in shared memory is BASE + rank * RANK + offset, where the rank is the block's place in its cluster.
constexpr u32 BASE = 1024, RANK = 1 << 24;

using Action = std::function<void()>;

// Asynchronous work, which is done in order. It is committed in groups, and waited for by the group.
struct Queue {
  std::vector<Action> actions;
  std::vector<size_t> group_ends;
  size_t done = 0;     // actions
  size_t awaited = 0;  // actions that the program knows to be done

  void finish_up_to(size_t end) {
    while (done < end) std::exchange(actions[done++], nullptr)();
  }
  void finish_all() { finish_up_to(actions.size()); }
  void commit() { group_ends.push_back(actions.size()); }

  // Finishes all groups but the latest `pending`.
  void wait(u32 pending) {
    if (group_ends.size() <= pending) return;
    awaited = std::max(awaited, group_ends[group_ends.size() - pending - 1]);
    finish_up_to(awaited);
  }
  bool may_be_busy() const { return awaited < actions.size(); }
};

// A place where threads meet. Those that wait sleep until the round changes.
struct Barrier {
  u32 arrived, expected;
  u64 round;

  void end_round() {
    arrived = 0;
    ++round;
  }
};

struct Block {
  u32 index;    // in the grid
  u32 running;  // threads that have not ended
  std::vector<u8> memory;
  Barrier barriers[NAMED_BARRIERS];
};

struct Warp {
  Barrier meeting;  // of its lanes, at an instruction that they all take part in
  const char* instruction;
  void* shown[LANES];  // what each lane has brought to that instruction
  Queue products;
  u32 laziness;  // it takes one in so many of the turns that it is offered
};

struct Thread {
  jmp_buf context;
  Block* block;
  Warp* warp;
  u32 index;  // in its block
  bool started, ended;
  const u64* watched;  // it sleeps while this word is what it has `seen`
  u64 seen;
  const char* waiting_at;
  u64 cluster_round;    // in which it last arrived at the cluster's barrier
  Queue reads, writes;  // the two halves of its TMA stores
  Queue chunks;         // that it copies by cp.async
};

std::vector<Block> blocks;
std::vector<Warp> warps;
std::vector<Thread> threads;
std::vector<Action> loads;  // by TMA or cp.async, which are still on their way
Barrier cluster;
Thread* self;  // the one that is running

jmp_buf scheduler;
sigjmp_buf failure;
char message[2048];
u64 chance;  // the state of `draw`

// A random number from 0 up to `below`, by a linear congruential generator.
u32 draw(u32 below) {
  chance = chance * 6364136223846793005 + 1442695040888963407;
  return (chance >> 33) % below;
}

bool one_in(u32 times) { return draw(times) == 0; }

// Ends the launch with a message that names the running thread.
[[noreturn]] void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int start = snprintf(message, sizeof message, "block %u, thread %u: ", block_index.x, thread_index.x);
  vsnprintf(message + start, sizeof message - start, format, values);
  siglongjmp(failure, 1);
}

// Lets other threads run, until this word has changed.
void sleep_on(const u64& word, const char* what) {
  self->watched = &word;
  self->seen = word;
  self->waiting_at = what;
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

// Carries out an instruction that all lanes of a warp take part in.
// The last lane to come acts for the warp. `act` gets a pointer to each lane's `mine`, through which it can answer.
template <typename T, typename F> void together(const char* instruction, T& mine, F act) {
  Warp& warp = *self->warp;
  if (warp.meeting.arrived && strcmp(warp.instruction, instruction))
    fail("some lanes are at %s, and others at %s", warp.instruction, instruction);
  warp.instruction = instruction;
  warp.shown[self->index % LANES] = &mine;
  if (++warp.meeting.arrived < LANES) return sleep_on(warp.meeting.round, instruction);
  act((T**)warp.shown);
  warp.meeting.end_round();
}

// The bytes at an address in the shared memory of any of the cluster's blocks.
u8* in_cluster(u32 address, u32 bytes, u32 alignment) {
  const u32 rank = address / RANK, offset = address % RANK - BASE;
  if (rank >= blocks.size() || (u64)offset + bytes > blocks[rank].memory.size())
    fail("%#x is outside the scratchpad", address);
  if (address % alignment) fail("%#x is not a multiple of %u", address, alignment);
  if (!blocks[rank].running) fail("%#x is in a block that has ended", address);
  return &blocks[rank].memory[offset];
}

// Where an address goes if rows of `span` bytes are swizzled, or if that is 0, not at all.
// The number of its 16-byte piece is XORed with that of its 128-byte line.
u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 3 & (span - 16)) : address; }
}  // namespace
}  // namespace emulator
