// A thread's own accesses to shared memory and to arrays.
#include "state.h"

namespace emulator {
// The address at which this block's shared memory starts.
u32 shared_base() { return BASE + (self->block - blocks.data()) * RANK; }

// The bytes at an address in this block's shared memory, which must be a multiple of their number.
void* shared(u32 address, u32 bytes) {
  if (address / RANK != shared_base() / RANK) fail("%#x is outside this block's scratchpad", address);
  return in_cluster(address, bytes, bytes);
}

// st.global, of a vector.
void store_words(void* at, List<u32> words) {
  const u32 bytes = sizeof(u32) * words.count;
  if ((u64)at % bytes) fail("a store of %d words is misaligned", words.count);
  memcpy(at, words.at, bytes);
}

// red.global.add, of a vector.
void add_floats(u64 at, List<float> numbers) {
  if (at % (sizeof(float) * numbers.count)) fail("an add of %d floats is misaligned", numbers.count);
  for (int i = 0; i < numbers.count; ++i) ((float*)at)[i] += numbers.at[i];
}
}  // namespace emulator
