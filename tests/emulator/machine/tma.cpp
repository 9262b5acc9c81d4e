// TMA, which copies boxes between arrays and shared memory.
#include "state.h"

namespace emulator {
namespace {
constexpr u32 MAP_ALIGNMENT = 64, TILE_ALIGNMENT = 128, ARRAY_ALIGNMENT = 16;

// As driver.py packs it. The innermost axis comes first, and axes beyond the rank have size 1.
struct TensorMap {
  u8* address;
  u64 sizes[5];
  u64 strides[5];  // in bytes
  u16 box[5];
  u16 rank;
  u16 swizzle;  // the bytes of a swizzled row, or 0
  u16 floats;   // whether the elements are

  u64 itemsize() const { return strides[0]; }
  u32 elements() const { return box[0] * box[1] * box[2] * box[3] * box[4]; }
  u32 bytes() const { return itemsize() * elements(); }

  // The address of element `number` of the box that starts at `at`, or null if it is outside the array.
  u8* in_array(const List<int>& at, u32 number) const {
    u64 offset = 0;
    bool inside = true;
    for (u32 axis = 0; axis < rank; ++axis) {
      const u64 index = (long long)at.at[axis] + number % box[axis];
      inside &= index < sizes[axis];
      offset += index * strides[axis];
      number /= box[axis];
    }
    if (inside) return address + offset;
    (void)*(volatile u8*)address;  // an H100 touches the map's own address then
    return nullptr;
  }

  // Calls `visit` for each element of a box, with its address in the tile and that from `in_array`.
  template <typename F> void each(u32 tile, const List<int>& at, F visit) const {
    for (u32 i = 0; i < elements(); ++i) {
      u8* const element = in_array(at, i);
      visit(in_cluster(swizzled(tile + i * itemsize(), swizzle), itemsize(), 1), element);
    }
  }
};

// Starts to fill a tile in one block. It holds NaN until the scheduler lets the bytes arrive.
void start_load(const TensorMap& map, const List<int>& at, u32 tile, u32 bar) {
  memset(in_cluster(tile, map.bytes(), TILE_ALIGNMENT), 0xff, map.bytes());
  loads.push_back([=] {
    map.each(tile, at, [&](u8* to, u8* from) {
      if (from) memcpy(to, from, map.itemsize());
      else memset(to, 0, map.itemsize());
    });
    MBarrier::at(bar).change(0, -(int)map.bytes());
  });
}

// Starts to store a tile, or to add it to the array. The tile is read at one time, and the array written at a later.
void start_store(Transfer kind, TensorMap map, const List<int>& at, u32 tile) {
  const u64 size = map.itemsize();
  for (int start : at.at)
    if (start < 0) fail("a bulk store starts before its array");
  while (map.sizes[0] * size % ARRAY_ALIGNMENT) ++map.sizes[0];  // an H100 writes past the end of a row
  if (kind == add && !map.floats) fail("a bulk add needs a tensor map of floats");
  in_cluster(tile, map.bytes(), TILE_ALIGNMENT);

  struct Element { u8* to; u32 bits; };
  auto* const held = new std::vector<Element>;
  self->reads.actions.push_back([=] {
    map.each(tile, at, [&](u8* from, u8* to) {
      if (!to) return;
      held->push_back({to, 0});
      memcpy(&held->back().bits, from, size);
    });
  });
  self->writes.actions.push_back([=] {
    for (auto [to, bits] : *held) {
      if (kind == add) *(float*)to += __builtin_bit_cast(float, bits);
      else memcpy(to, &bits, size);
    }
    delete held;
  });

  if (one_in(4)) {
    self->reads.finish_all();
    if (!one_in(2)) self->writes.finish_all();
  }
}
}  // namespace

// cp.async.bulk.tensor. A load with a `mask` goes to the same place in each block whose bit is set.
void tensor_copy(Transfer kind, int rank, u32 tile, u64 address, List<int> at, u32 bar, u32 mask) {
  const TensorMap map = *(TensorMap*)address;
  if (address % MAP_ALIGNMENT || map.rank != rank || at.count != rank) fail("this is no tensor map of %d axes", rank);
  if ((u64)map.address % ARRAY_ALIGNMENT || at.at[0] * map.itemsize() % ARRAY_ALIGNMENT)
    fail("a box does not start on a multiple of 16 bytes");
  if (kind != load) return start_store(kind, map, at, tile);

  for (u32 block = 0; block < blocks.size(); ++block) {
    const bool receives = mask ? mask >> block & 1 : block == tile / RANK;
    if (receives) start_load(map, at, tile % RANK + block * RANK, bar % RANK + block * RANK);
  }
}

void bulk_commit() {
  self->reads.commit();
  self->writes.commit();
}

// Waits until all but the latest groups of stores have read their tiles, and if asked, have been `written` too.
void bulk_wait(u32 pending, bool written) {
  self->reads.wait(pending);
  if (written) self->writes.wait(pending);
}
}  // namespace emulator
