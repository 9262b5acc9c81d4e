// What NVRTC has built in, and the instructions that machine.cpp carries out. No system header, so kernels build fast.
#pragma once
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

namespace emulator {
enum Format { bf16, f16, e4m3, e5m2 };
enum Transfer { load, store, add };
struct Index { u32 x, y = 1, z = 1; };
template <typename T> struct List {  // what PTX writes in braces
  T at[6] = {};
  int count;
  template <typename... X> List(X... x) : at{(T)x...}, count(sizeof...(x)) {}
};
struct Argument {
  void* at;
  template <typename T> operator T() const { return *(T*)at; }
};
extern Index thread_index, block_index, grid;

u32 narrow(float x, Format format);
float widen(u32 bits, Format format);
u32 multiply_pairs(u32 a, u32 b, Format format);
u32 add_pairs(u32 a, u32 b, Format format);
u32 multiply_add_pairs(u32 a, u32 b, u32 c, Format format);
u32 look_up_bits(u32 a, u32 b, u32 c, u32 table);
u32 permute(u32 a, u32 b, u32 selector);
float extreme(float a, float b, bool largest);
float power_of_2(float x);
u32 clock();

void* shared(u32 address, u32 bytes);
u32 shared_base();
void store_words(void* at, List<u32> words);
void add_floats(u64 at, List<float> numbers);

void meet(const char* what);
u64 shuffle(u64 mine, u32 source);
bool any(bool mine);
bool elect();
void barrier(u32 number, u32 threads, bool wait);
void sync_block();
void cluster_arrive();
void cluster_wait();

void mbarrier_init(u32 bar, u32 count);
void mbarrier_arrive(u32 bar, u32 bytes = 0);
bool mbarrier_wait(u32 bar, u32 parity);

void copy_chunk(u32 to, u64 from, int size, u32 bytes);
inline void copy_chunk(u32 to, u64 from, int size, bool ignored) { copy_chunk(to, from, size, ignored ? 0u : size); }
void arrive_after_chunks(u32 bar);
void wait_for_chunks();

void tensor_copy(Transfer kind, int rank, u32 tile, u64 map, List<int> at, u32 bar = 0, u32 blocks = 0);
void bulk_commit();
void bulk_wait(u32 pending, bool written);

void move_matrices(bool loading, bool turned, u32 row, List<const u32*> words);
u32 transpose(u32 word);
void mma(List<u32*> d, List<u32> a, List<u32> b, List<u32> c);
void wgmma(int n, Format format, float* d, int count, u64 a, u64 b, bool onto, int, int, bool turn_a = 0, bool turn_b = 0);
void wgmma(int n, Format format, float* d, int count, List<u32> a, u64 b, bool onto, int, int, bool turn_b = 0);
void wgmma_commit();
void wgmma_wait(u32 pending);
}  // namespace emulator

#ifndef MACHINE
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define gridDim emulator::grid
#define __syncthreads() emulator::sync_block()
#define __syncwarp() emulator::meet("__syncwarp")
#define __any_sync(mask, x) emulator::any(x)
#define __byte_perm emulator::permute
#define __cvta_generic_to_shared(start) emulator::shared_base()
#define __cvta_generic_to_global(at) (u64)(at)
#define __cvta_shared_to_generic(at) emulator::shared(at, sizeof(T))
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (u32)(x))
#define __float_as_uint(x) __builtin_bit_cast(u32, (float)(x))
#define __fadd_rn(a, b) ((a) + (b))
#define __fsub_rn(a, b) ((a) - (b))
#define __fmul_rn(a, b) ((a) * (b))
#define __logf __builtin_logf
#define __log2f __builtin_log2f
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define rsqrtf(x) (1.f / __builtin_sqrtf(x))
template <typename A, typename B> auto min(A a, B b) { return a < b ? a : b; }
template <typename A, typename B> auto max(A a, B b) { return a > b ? a : b; }
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x < -0x1p31f ? -0x7fffffff - 1 : (int)x; }
template <typename T> T atomicAdd(T* at, T x) { const T old = *at; *at += x; return old; }
inline u32 atomicInc(u32* at, u32 last) { const u32 old = *at; *at = old >= last ? 0 : old + 1; return old; }
template <typename T> T __shfl_sync(u32, T x, u32 source, u32 width = 32) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = emulator::shuffle(bits, threadIdx.x % 32 / width * width + source % width);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}
template <typename T> T __shfl_xor_sync(u32 all, T x, u32 flip) { return __shfl_sync(all, x, threadIdx.x ^ flip); }
template <typename T> T __shfl_up_sync(u32 all, T x, u32 by) { return __shfl_sync(all, x, threadIdx.x - (threadIdx.x % 32 < by ? 0 : by)); }
#endif
