// A Hopper multiprocessor, as the PTX manual describes it. Threads are fibers, and clusters run one after another.
// Warps take random turns, and what is asynchronous happens at a random time, as late as it may or at once.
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
constexpr u32 BASE = 1024, RANK = 1 << 24;  // a scratchpad address is BASE + rank * RANK + offset
constexpr u32 STACK = 1 << 18, MOST_THREADS = 2048;
using Action = std::function<void()>;

// Asynchronous work in committed groups, which is done in order.
struct Queue {
  std::vector<Action> actions;
  std::vector<size_t> ends;
  size_t done = 0, awaited = 0;
  void finish(size_t end) { while (done < end) std::exchange(actions[done++], nullptr)(); }
  void commit() { ends.push_back(actions.size()); }
  void wait(u32 pending) { if (ends.size() > pending) finish(awaited = std::max(awaited, ends[ends.size() - pending - 1])); }
  bool busy() const { return awaited < actions.size(); }
};
struct Barrier { u32 arrived, expected; u64 round; };
struct Block {
  u32 index, running;
  std::vector<u8> memory;
  Barrier barriers[16];
};
struct Warp {
  Barrier meeting;
  const char* what;
  void* shown[32];
  Queue products;
  u32 laziness;
};
struct Thread {
  jmp_buf context;
  Block* block;
  Warp* warp;
  u32 index;
  bool started, ended;
  const u64* watched;  // it sleeps while this word is what it has `seen`
  u64 seen, cluster_round;
  const char* waiting;
  Queue reads, writes;  // the two halves of its bulk stores
};

std::vector<Block> blocks;
std::vector<Warp> warps;
std::vector<Thread> threads;
std::vector<Action> loads;
Barrier cluster;
Thread* self;
Action kernel;
jmp_buf scheduler;
sigjmp_buf failure;
char message[2048];
u64 chance;

u32 draw(u32 below) { return ((chance = chance * 6364136223846793005 + 1442695040888963407) >> 33) % below; }

[[noreturn]] void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int start = snprintf(message, sizeof message, "block %u, thread %u: ", block_index.x, thread_index.x);
  vsnprintf(message + start, sizeof message - start, format, values);
  siglongjmp(failure, 1);
}

void sleep_on(const u64& word, const char* what) {
  self->watched = &word, self->seen = word, self->waiting = what;
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

// The last lane to come acts for the warp, with what each lane has shown.
template <typename T, typename F> void together(const char* what, T& mine, F act) {
  Warp& warp = *self->warp;
  if (warp.meeting.arrived && strcmp(warp.what, what)) fail("some lanes are at %s, and others at %s", warp.what, what);
  warp.what = what, warp.shown[self->index % 32] = &mine;
  if (++warp.meeting.arrived < 32) return sleep_on(warp.meeting.round, what);
  act((T**)warp.shown);
  warp.meeting.arrived = 0, ++warp.meeting.round;
}

u8* in_cluster(u32 address, u32 bytes, u32 alignment) {
  const u32 rank = address / RANK, offset = address % RANK - BASE;
  if (rank >= blocks.size() || (u64)offset + bytes > blocks[rank].memory.size()) fail("%#x is outside the scratchpad", address);
  if (address % alignment) fail("%#x is not a multiple of %u", address, alignment);
  if (!blocks[rank].running) fail("%#x is in a block that has ended", address);
  return &blocks[rank].memory[offset];
}

u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 3 & (span - 16)) : address; }

struct Bits { int exponent, fraction; u32 largest; bool saturates; };
constexpr Bits FORMATS[] = {{8, 7, 0x7f7f, false}, {5, 10, 0x7bff, false}, {4, 3, 0x7e, true}, {5, 2, 0x7b, true}};
u32 size_of(Format format) { return format < e4m3 ? 2 : 1; }

std::vector<float> all_values(Format format) {
  const auto [exponent, fraction, largest, _] = FORMATS[format];
  const u32 sign = 1 << (exponent + fraction);
  std::vector<float> values(2 * sign);
  for (u32 bits = 0; bits < sign; ++bits) {
    const int power = bits >> fraction, digits = bits % (1 << fraction) + (power ? 1 << fraction : 0);
    const float x = ldexpf(digits, std::max(power, 1) - (1 << (exponent - 1)) + 1 - fraction);
    values[sign + bits] = -(values[bits] = bits <= largest ? x : bits == largest + 1 && format != e4m3 ? INFINITY : NAN);
  }
  return values;
}
const std::vector<float> VALUES[] = {all_values(bf16), all_values(f16), all_values(e4m3), all_values(e5m2)};
}  // namespace

// Numbers

float widen(u32 bits, Format format) { return VALUES[format][bits & (VALUES[format].size() - 1)]; }

u32 narrow(float x, Format format) {
  const auto [exponent, fraction, largest, saturates] = FORMATS[format];
  const u32 sign = 1 << (exponent + fraction);
  if (x != x) return sign - 1;
  const int least = 2 - (1 << (exponent - 1)), power = std::min(std::max(ilogbf(x), least), 128);
  const double bits = ((power - least) << fraction) + nearbyint(ldexp(fabs(x), fraction - power));
  return (signbit(x) ? sign : 0) | (u32)std::min<double>(bits, largest + !saturates);
}

u32 multiply_pairs(u32 a, u32 b, Format f) {
  return narrow(widen(a, f) * widen(b, f), f) | narrow(widen(a >> 16, f) * widen(b >> 16, f), f) << 16;
}

u32 permute(u32 a, u32 b, u32 selector) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= (u32)(u8)(((u64)b << 32 | a) >> (selector >> 4 * i & 7) * 8) << 8 * i;
  return word;
}

float extreme(float a, float b, bool largest) {
  return a != a || b != b ? NAN : (a == b ? (bool)signbit(b) : a > b) == largest ? a : b;
}

float power_of_2(float x) { return x < -126 ? 0 : exp2f(x); }

u32 clock() {
  static u32 now;
  return ++now;
}

// Ordinary accesses

u32 shared_base() { return BASE + (self->block - blocks.data()) * RANK; }

void* shared(u32 address, u32 bytes) {
  if (address / RANK != shared_base() / RANK) fail("%#x is outside this block's scratchpad", address);
  return in_cluster(address, bytes, bytes);
}

void store_words(void* at, List<u32> words) {
  if ((u64)at % (4 * words.count)) fail("a store of %d words is misaligned", words.count);
  memcpy(at, words.at, 4 * words.count);
}

void add_floats(u64 at, List<float> numbers) {
  if (at % (4 * numbers.count)) fail("an add of %d floats is misaligned", numbers.count);
  for (int i = 0; i < numbers.count; ++i) ((float*)at)[i] += numbers.at[i];
}

// Warps and barriers

void meet(const char* what) { together(what, what, [](auto) {}); }

u64 shuffle(u64 mine, u32 source) {
  struct { u64 given, source, taken; } lane{mine, source, 0};
  together("a shuffle", lane, [](auto all) { for (int i = 0; i < 32; ++i) all[i]->taken = all[all[i]->source]->given; });
  return lane.taken;
}

bool any(bool mine) {
  together("a vote", mine, [](bool** all) {
    for (int i = 0; i < 32; ++i) *all[0] |= *all[i];
    for (int i = 0; i < 32; ++i) *all[i] = *all[0];
  });
  return mine;
}

bool elect() {
  meet("elect");
  return self->index % 32 == 0;
}

void barrier(u32 number, u32 count, bool wait) {
  if (number >= 16 || count % 32) fail("there is no barrier %u for %u threads", number, count);
  Barrier& bar = self->block->barriers[number];
  u64 round;
  together("a named barrier", round, [&](u64** all) {
    if (bar.arrived && bar.expected != count) fail("barrier %u is for %u threads and for %u", number, bar.expected, count);
    for (int i = 0; i < 32; ++i) *all[i] = bar.round;
    bar.expected = count;
    if ((bar.arrived += 32) == count) bar.arrived = 0, ++bar.round;
  });
  if (wait && bar.round == round) sleep_on(bar.round, "a named barrier");
}

void sync_block() { barrier(0, threads.size() / blocks.size(), true); }

void cluster_arrive() {
  self->cluster_round = cluster.round;
  if (++cluster.arrived == threads.size()) cluster.arrived = 0, ++cluster.round;
}

void cluster_wait() { if (cluster.round == self->cluster_round) sleep_on(cluster.round, "the cluster's barrier"); }

// An mbarrier lies in the scratchpad, so that a tile on top of it does harm. Fresh bytes are all ones.
struct MBarrier {
  u64 expected : 20, pending : 20, phase : 1, unset : 2;
  long long bytes : 21;
  static MBarrier& at(u32 address) {
    MBarrier& bar = *(MBarrier*)in_cluster(address, 8, 8);
    if (bar.unset) fail("there is no mbarrier at %#x", address);
    return bar;
  }
  void change(u32 arrivals, int more) {
    if (arrivals > pending) fail("an mbarrier has more arrivals than it expects");
    if (abs(bytes + more) >= 1 << 20) fail("an mbarrier's count of bytes overflows");
    pending -= arrivals, bytes += more;
    if (!pending && !bytes) pending = expected, phase ^= 1;
  }
};

void mbarrier_init(u32 bar, u32 count) {
  if (count < 1 || count >= 1 << 20) fail("an mbarrier cannot count to %u", count);
  *(MBarrier*)shared(bar, 8) = {count, count, 0, 0, 0};
}

void mbarrier_arrive(u32 bar, u32 bytes) { MBarrier::at(bar).change(1, bytes); }

bool mbarrier_wait(u32 bar, u32 parity) {
  while (MBarrier::at(bar).phase == parity) sleep_on(*(u64*)shared(bar, 8), "an mbarrier");
  return true;
}

// The copy engine

struct TensorMap {  // as driver.py packs it
  u8* address;
  u64 sizes[5], strides[5];
  u16 box[5], rank, swizzle, floats;

  // Calls f with each element's address in the scratchpad, and that in the array or null.
  template <typename F> void each(u32 tile, const List<int>& at, F f) const {
    for (u32 i = 0; i < bytes() / strides[0]; ++i) {
      u64 offset = 0;
      bool inside = true;
      for (u32 axis = 0, rest = i; axis < rank; rest /= box[axis++]) {
        const u64 index = (long long)at.at[axis] + rest % box[axis];
        inside &= index < sizes[axis], offset += index * strides[axis];
      }
      if (!inside) (void)*(volatile u8*)address;  // as an H100 does
      f(in_cluster(swizzled(tile + i * strides[0], swizzle), strides[0], 1), inside ? address + offset : nullptr);
    }
  }
  u32 bytes() const { return strides[0] * box[0] * box[1] * box[2] * box[3] * box[4]; }
};

void tensor_copy(Transfer kind, int rank, u32 tile, u64 address, List<int> at, u32 bar, u32 mask) {
  TensorMap map = *(TensorMap*)address;
  const u64 size = map.strides[0];
  if (address % 64 || map.rank != rank || at.count != rank) fail("this is no tensor map of %d axes", rank);
  if (((u64)map.address | at.at[0] * size) % 16) fail("a box does not start on a multiple of 16 bytes");
  if (kind == load) {
    for (u32 block = 0; block < blocks.size(); ++block) {
      if (mask ? ~mask >> block & 1 : block != tile / RANK) continue;
      const u32 there = tile % RANK + block * RANK;
      memset(in_cluster(there, map.bytes(), 128), 0xff, map.bytes());
      loads.push_back([=] {
        map.each(there, at, [&](u8* to, u8* from) { from ? memcpy(to, from, size) : memset(to, 0, size); });
        MBarrier::at(bar % RANK + block * RANK).change(0, -map.bytes());
      });
    }
    return;
  }
  for (int x : at.at) if (x < 0) fail("a bulk store starts before its array");
  while (map.sizes[0] * size % 16) ++map.sizes[0];  // an H100 writes past the end of a row
  if (kind == add && !map.floats) fail("a bulk add needs a tensor map of floats");
  in_cluster(tile, map.bytes(), 128);
  auto* const held = new std::vector<std::pair<u8*, u32>>;
  self->reads.actions.push_back([=] {
    map.each(tile, at, [&](u8* from, u8* to) { if (to) memcpy(&held->emplace_back(to, 0).second, from, size); });
  });
  self->writes.actions.push_back([=] {
    for (auto [to, bits] : *held) kind == add ? (void)(*(float*)to += __builtin_bit_cast(float, bits)) : (void)memcpy(to, &bits, size);
    delete held;
  });
  if (!draw(4)) self->reads.finish(self->reads.actions.size()), self->writes.finish(draw(2) * self->reads.done);
}

void bulk_commit() { self->reads.commit(), self->writes.commit(); }

void bulk_wait(u32 pending, bool written) {
  self->reads.wait(pending);
  if (written) self->writes.wait(pending);
}

// Matrices. Of an 8 x 8 one, lane 4r + c / 2 has row r, columns c and c + 1.

void move_matrices(bool loading, bool turned, u32 row, List<const u32*> words) {
  struct { u16* row; const u32* const* words; } lane{(u16*)shared(row, 16), words.at};
  together(loading ? "ldmatrix" : "stmatrix", lane, [=](auto all) {
    for (int m = 0; m < 4; ++m) for (int r = 0; r < 8; ++r) for (int c = 0; c < 8; ++c) {
      u16 &held = ((u16*)all[4 * r + c / 2]->words[m])[c % 2], &stored = turned ? all[8 * m + c]->row[r] : all[8 * m + r]->row[c];
      loading ? held = stored : stored = held;
    }
  });
}

u32 transpose(u32 word) {
  struct { u32 given, taken; } lane{word, 0};
  together("movmatrix", lane, [](auto all) {
    for (int r = 0; r < 8; ++r) for (int c = 0; c < 8; ++c)
      all[4 * r + c / 2]->taken |= (all[4 * c + r / 2]->given >> r % 2 * 16 & 0xffff) << c % 2 * 16;
  });
  return lane.taken;
}

void mma(List<u32*> d, List<u32> a, List<u32> b, List<u32> c) {
  struct { u32 *a, *b, *c, d[2]; } lane{a.at, b.at, c.at, {}};
  together("mma", lane, [](auto all) {
    for (int r = 0; r < 16; ++r) for (int n = 0; n < 8; ++n) {
      auto& owner = *all[r % 8 * 4 + n / 2];
      float sum = widen(owner.c[r / 8] >> n % 2 * 16, f16);
      for (int k = 0; k < 16; ++k)
        sum += widen(all[r % 8 * 4 + k % 8 / 2]->a[k / 8 * 2 + r / 8] >> k % 2 * 16, f16) * widen(all[n * 4 + k % 8 / 2]->b[k / 8] >> k % 2 * 16, f16);
      owner.d[r / 8] |= narrow(sum, f16) << n % 2 * 16;
    }
  });
  *d.at[0] = lane.d[0], *d.at[1] = lane.d[1];
}

namespace {
// Element k, along the summed axis, of a line of the operand that a descriptor stands for.
float described(u32 block, u64 descriptor, bool turned, Format format, u32 line, u32 k) {
  const auto field = [=](int bit) { return (u32)(descriptor >> bit & 0x3fff) << 4; };
  if (!(descriptor >> 62) || descriptor & 0x3fffc000c000c000) fail("a descriptor has no swizzle, or stray bits");
  const u32 span = 256 >> (descriptor >> 62), size = size_of(format), leading = field(16), stride = field(32);
  const u32 offset = turned ? line * size / span * leading + line * size % span + k / 8 * stride + k % 8 * span
                            : line / 8 * stride + line % 8 * span + k * size;
  const u8* const at = in_cluster(block + swizzled(field(0) + offset, span), size, 1);
  return widen(size == 2 ? *(u16*)at : *at, format);
}

// Each warp of the group has 16 of the 64 rows.
void issue(int n, Format format, float* d, int count, u64 a, List<u32> words, u64 b, bool onto, bool turn_a, bool turn_b) {
  if (n != 2 * count) fail("%d columns do not fit %d registers", n, count);
  struct Lane { float* d; List<u32> words; u64 a, b; } lane{d, words, a, b};
  together("wgmma", lane, [=](Lane** shown) {
    std::vector<Lane> all;
    for (int i = 0; i < 32; ++i) if (all.emplace_back(*shown[i]).a != a || all[i].b != b) fail("the lanes' descriptors differ");
    const u32 block = shared_base() - BASE, first = self->index / 32 % 4 * 16, size = size_of(format), depth = 32 / size;
    Queue& queue = self->warp->products;
    queue.actions.push_back([=] {
      float left[32][16];
      for (u32 k = 0; k < depth; ++k) for (u32 r = 0, byte = k * size; r < 16; ++r)
        left[k][r] = words.count ? widen(all[r % 8 * 4 + byte % 16 / 4].words.at[byte / 16 * 2 + r / 8] >> byte % 4 * 8, format)
                                 : described(block, a, turn_a, format, first + r, k);
      for (int c = 0; c < n; ++c) {
        float sums[16] = {};
        for (u32 k = 0; k < depth; ++k) {
          const float right = described(block, b, turn_b, format, c, k);
          for (int r = 0; r < 16; ++r) sums[r] += left[k][r] * right;
        }
        for (int r = 0; r < 16; ++r) {
          float& sum = all[r % 8 * 4 + c % 8 / 2].d[c / 8 * 4 + r / 8 * 2 + c % 2];
          sum = onto ? sum + sums[r] : sums[r];
        }
      }
    });
    if (!draw(8)) queue.finish(queue.actions.size());
  });
}
}  // namespace

void wgmma(int n, Format format, float* d, int count, u64 a, u64 b, bool onto, int, int, bool turn_a, bool turn_b) {
  issue(n, format, d, count, a, {}, b, onto, turn_a, turn_b);
}

void wgmma(int n, Format format, float* d, int count, List<u32> a, u64 b, bool onto, int, int, bool turn_b) {
  issue(n, format, d, count, 0, a, b, onto, false, turn_b);
}

void wgmma_commit() { together("wgmma.commit_group", self, [](auto) { self->warp->products.commit(); }); }

void wgmma_wait(u32 pending) { together("wgmma.wait_group", pending, [=](auto) { self->warp->products.wait(pending); }); }

// The scheduler

namespace {
void fiber() {
  kernel();
  if (self->reads.busy()) fail("it ends while a bulk store may still read the scratchpad");
  if (self->warp->products.busy()) fail("it ends with a product in flight");
  self->writes.finish(self->writes.actions.size());
  self->ended = true, --self->block->running;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume(Thread& thread) {
  static char* const stacks = (char*)mmap(0, (u64)STACK * MOST_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  self = &thread, thread_index.x = thread.index, block_index.x = thread.block->index;
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.started, true)) _longjmp(thread.context, 1);
  static ucontext_t start = (getcontext(&start), start);
  start.uc_stack = {stacks + (&thread - threads.data()) * STACK, 0, STACK};
  makecontext(&start, fiber, 0);
  setcontext(&start);
}

bool take_turn(u32 warp) {
  bool moved = false;
  for (u32 i = 0, order = draw(32); i < 32; ++i) {
    Thread& thread = threads[32 * warp + (i ^ order)];
    if (!thread.ended && (!thread.started || *thread.watched != thread.seen)) resume(thread), moved = true;
  }
  return moved;
}

void run_cluster(u32 first, u32 count, u32 size, u32 bytes) {
  blocks.assign(count, {0, size, std::vector<u8>(bytes, 0xff), {}});
  warps.assign(count * size / 32, {});
  threads.assign(count * size, {});
  loads.clear(), cluster = {};
  for (u32 i = 0; i < count * size; ++i) {
    threads[i].block = &blocks[i / size], threads[i].warp = &warps[i / 32], threads[i].index = i % size;
    blocks[i / size].index = first + i / size, warps[i / 32].laziness = 1 << draw(5);
  }
  for (bool moved = true, urgent = false; moved || !urgent;) {
    urgent = !std::exchange(moved, false);
    for (u32 i = 0, start = draw(warps.size()); i < warps.size(); ++i) {
      const u32 warp = (start + i) % warps.size();
      if (urgent || !draw(warps[warp].laziness)) for (u32 turns = 1 << draw(8); turns-- && take_turn(warp);) moved = true;
    }
    if (loads.size() && (!moved || draw(2))) {
      std::swap(loads[draw(loads.size())], loads.back());
      loads.back()(), loads.pop_back(), moved = true;
    }
  }
  for (Thread& thread : threads) {
    thread_index.x = thread.index, block_index.x = thread.block->index;
    if (!thread.ended) fail("it waits for ever at %s", thread.waiting);
  }
}
}  // namespace

// Returns what went wrong, or null.
extern "C" const char* launch(void (*entry)(void**), void** arguments, u32 count, u32 per_cluster, u32 size, u32 bytes, u64 seed) {
  constexpr int SIGNALS[] = {SIGSEGV, SIGILL, SIGTRAP, SIGFPE};
  struct sigaction ours = {}, theirs[4];
  ours.sa_handler = [](int signal) { fail(signal == SIGSEGV ? "an access is outside the arrays" : "it traps, or does what C++ leaves undefined"); };
  for (int i = 0; i < 4; ++i) sigaction(SIGNALS[i], &ours, &theirs[i]);
  kernel = [=] { entry(arguments); }, chance = seed, grid.x = count, message[0] = 0;
  if (!sigsetjmp(failure, 1)) {
    for (u32 i = 0, start = draw(count / per_cluster) * per_cluster; i < count; i += per_cluster) run_cluster((start + i) % count, per_cluster, size, bytes);
  }
  for (int i = 0; i < 4; ++i) sigaction(SIGNALS[i], &theirs[i], nullptr);
  return message[0] ? message : nullptr;
}
}  // namespace emulator
