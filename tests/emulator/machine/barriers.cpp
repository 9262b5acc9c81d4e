// How threads meet: within a warp, at named barriers, at the cluster's barrier and at mbarriers.
#include "state.h"

namespace emulator {

// Within a warp

// An instruction that does nothing here but wait for the warp's other lanes.
void meet(const char* what) { together(what, what, [](auto) {}); }

// What the lane with the number `source` has brought.
u64 shuffle(u64 mine, u32 source) {
  struct { u64 given, source, taken; } lane{mine, source, 0};
  together("a shuffle", lane, [](auto lanes) {
    for (u32 i = 0; i < LANES; ++i) lanes[i]->taken = lanes[lanes[i]->source]->given;
  });
  return lane.taken;
}

// Whether it is true in any lane.
bool any(bool mine) {
  together("a vote", mine, [](bool** votes) {
    bool outcome = false;
    for (u32 i = 0; i < LANES; ++i) outcome |= *votes[i];
    for (u32 i = 0; i < LANES; ++i) *votes[i] = outcome;
  });
  return mine;
}

// True in one lane.
bool elect() {
  meet("elect");
  return self->index % LANES == 0;
}

// Named barriers, and the cluster's

// bar.sync, or without the `wait`, bar.arrive. A warp arrives as one.
void barrier(u32 number, u32 count, bool wait) {
  if (number >= NAMED_BARRIERS || count % LANES) fail("there is no barrier %u for %u threads", number, count);
  Barrier& named = self->block->barriers[number];
  u64 round;  // in which the warp arrives
  together("a named barrier", round, [&](u64** rounds) {
    if (named.arrived && named.expected != count)
      fail("barrier %u is for %u threads and for %u", number, named.expected, count);
    for (u32 i = 0; i < LANES; ++i) *rounds[i] = named.round;
    named.expected = count;
    named.arrived += LANES;
    if (named.arrived == count) named.end_round();
  });
  if (wait && named.round == round) sleep_on(named.round, "a named barrier");
}

void sync_block() { barrier(0, threads.size() / blocks.size(), true); }

void cluster_arrive() {
  self->cluster_round = cluster.round;
  if (++cluster.arrived == threads.size()) cluster.end_round();
}

void cluster_wait() {
  if (cluster.round == self->cluster_round) sleep_on(cluster.round, "the cluster's barrier");
}

// mbarriers

// It lies in shared memory, so that a tile on top of it does harm. Fresh bytes are all ones, and so `unset`.
struct MBarrier {
  static constexpr int LIMIT = 1 << 20;  // of each count

  u64 expected : 20;  // arrivals in each phase
  u64 pending : 20;   // arrivals that this phase still needs
  u64 phase : 1;
  u64 unset : 2;
  long long bytes : 21;  // that this phase still needs, which is negative if they came before they were announced

  static MBarrier& at(u32 address) {
    MBarrier& bar = *(MBarrier*)in_cluster(address, sizeof(u64), sizeof(u64));
    if (bar.unset) fail("there is no mbarrier at %#x", address);
    return bar;
  }

  // Counts arrivals, and bytes that are announced, or if `more_bytes` is negative, that have come.
  void change(u32 arrivals, int more_bytes) {
    if (arrivals > pending) fail("an mbarrier has more arrivals than it expects");
    if (abs(bytes + more_bytes) >= LIMIT) fail("an mbarrier's count of bytes overflows");
    pending -= arrivals;
    bytes += more_bytes;
    if (!pending && !bytes) {
      pending = expected;
      phase ^= 1;
    }
  }
};
static_assert(sizeof(MBarrier) == sizeof(u64));

void mbarrier_init(u32 bar, u32 count) {
  if (count < 1 || count >= MBarrier::LIMIT) fail("an mbarrier cannot count to %u", count);
  *(MBarrier*)shared(bar, sizeof(MBarrier)) = {count, count, 0, 0, 0};
}

void mbarrier_arrive(u32 bar, u32 bytes) { MBarrier::at(bar).change(1, bytes); }

// Waits until the phase of this parity has ended. The real instruction may give up sooner, and return false.
bool mbarrier_wait(u32 bar, u32 parity) {
  while (MBarrier::at(bar).phase == parity) sleep_on(*(u64*)shared(bar, sizeof(MBarrier)), "an mbarrier");
  return true;
}
}  // namespace emulator
