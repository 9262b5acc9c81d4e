// The entry function: it checks ggml's tensors, describes them to a kernel, and runs that.
#include "gated_delta_net.h"

#include "model.h"
#include "recurrent/kernel.h"
#if !IS_KDA
#include "chunked/kernel.h"
#endif

enum { MOST_ARRAYS = 16, LEAST_FOR_CHUNKS = 17, STATE_BYTES = HEAD_SIZE * HEAD_SIZE * sizeof(float) };

// The arrays of a call, with Raddle's order of axes: the outermost first.
typedef struct { raddle_array q, k, v, g, beta, initial, out, final, snapshots; } call;

static int has_sizes(const gdn_tensor* x, uint32_t channels, uint32_t heads, uint32_t tokens, uint32_t sequences) {
  const int inner = channels > 1 ? 0 : 1;  // the axis that must be contiguous
  const int is_contiguous = x->nb[inner] == sizeof(float) || x->ne[inner] == 1;
  return is_contiguous && x->ne[0] == channels && x->ne[1] == heads && x->ne[2] == tokens && x->ne[3] == sequences;
}

static int is_supported(const gdn_tensor* src) {
  const uint32_t tokens = src[GDN_V].ne[2], sequences = src[GDN_V].ne[3];
  return has_sizes(&src[GDN_Q], HEAD_SIZE, KEY_HEADS, tokens, sequences) && has_sizes(&src[GDN_K], HEAD_SIZE, KEY_HEADS, tokens, sequences) &&
         has_sizes(&src[GDN_V], HEAD_SIZE, VALUE_HEADS, tokens, sequences) &&
         has_sizes(&src[GDN_G], IS_KDA ? HEAD_SIZE : 1, VALUE_HEADS, tokens, sequences) &&
         has_sizes(&src[GDN_BETA], 1, VALUE_HEADS, tokens, sequences) && has_sizes(&src[GDN_STATE], HEAD_SIZE, HEAD_SIZE, VALUE_HEADS, sequences);
}

// A kernel ignores the axes after its own, so a gate's innermost axis of size 1 may stay.
static raddle_array described(const gdn_tensor* x) {
  return (raddle_array){x->data, {x->ne[3], x->ne[2], x->ne[1], x->ne[0]}, {x->nb[3], x->nb[2], x->nb[1], x->nb[0]}};
}

static call call_of(const gdn_tensor* src, float* dst, int snapshots) {
  const int tokens = src[GDN_V].ne[2], sequences = src[GDN_V].ne[3], row = HEAD_SIZE * sizeof(float), token = VALUE_HEADS * row;
  char* const states = (char*)dst + (size_t)sequences * tokens * token;
  return (call){
      described(&src[GDN_Q]), described(&src[GDN_K]), described(&src[GDN_V]), described(&src[GDN_G]), described(&src[GDN_BETA]),
      .initial = described(&src[GDN_STATE]),
      .out = {(char*)dst, {sequences, tokens, VALUE_HEADS, HEAD_SIZE}, {tokens * token, token, row, sizeof(float)}},
      .final = {states, {sequences, VALUE_HEADS, HEAD_SIZE, HEAD_SIZE}, {VALUE_HEADS * STATE_BYTES, STATE_BYTES, row, sizeof(float)}},
      .snapshots = {states, {snapshots > 1 ? snapshots : 0, sequences, VALUE_HEADS, HEAD_SIZE, HEAD_SIZE},
                    {sequences * VALUE_HEADS * STATE_BYTES, VALUE_HEADS * STATE_BYTES, STATE_BYTES, row, sizeof(float)}},
  };
}

#define ARRAYS_OF(KERNEL, given) \
  [KERNEL##_ARRAY_q_1] = given->q, [KERNEL##_ARRAY_k_1] = given->k, [KERNEL##_ARRAY_v_1] = given->v, [KERNEL##_ARRAY_g_1] = given->g, \
  [KERNEL##_ARRAY_beta_1] = given->beta, [KERNEL##_ARRAY_initial_1] = given->initial, [KERNEL##_ARRAY_out_1] = given->out, \
  [KERNEL##_ARRAY_final_1] = given->final

static void token_by_token(const raddle_host* host, const call* given, char* vtcm) {
  const raddle_array arrays[MOST_ARRAYS] = {ARRAYS_OF(RECURRENT_KERNEL, given), [RECURRENT_KERNEL_ARRAY_snapshots_1] = given->snapshots};
  recurrent_kernel_launch launch = {.scale_1 = SCALE};
  recurrent_kernel_prepare(&launch, arrays);
  recurrent_kernel_run(&launch, arrays, vtcm, host);
}

#if !IS_KDA
// Returns whether the results are finite. A product that overflows float16 leaves some that are not.
static int by_chunks(const raddle_host* host, const call* given, char* vtcm) {
  const raddle_array arrays[MOST_ARRAYS] = {ARRAYS_OF(CHUNKED_KERNEL, given)};
  chunked_kernel_launch launch = {.scale_1 = SCALE};
  chunked_kernel_prepare(&launch, arrays);
  chunked_kernel_run(&launch, arrays, vtcm, host);

  const char* const end = given->final.data + (size_t)given->final.size[0] * given->final.stride[0];
  int are_finite = 1;
  for (const uint32_t* bits = (const uint32_t*)given->out.data; bits < (const uint32_t*)end; ++bits) are_finite &= (*bits & 0x7fffffff) < 0x7f800000;
  return are_finite;
}
#endif

gdn_status gated_delta_net(const raddle_host* host, const gdn_tensor src[GDN_SOURCES], float* dst, int snapshots, char* vtcm, size_t vtcm_bytes) {
  if (!is_supported(src) || snapshots < 1 || (uintptr_t)vtcm % 2048) return GDN_NO_SUPPORT;
  if (vtcm_bytes < RECURRENT_KERNEL_SCRATCHPAD_BYTES) return GDN_VTCM_TOO_SMALL;
  const call given = call_of(src, dst, snapshots);
#if !IS_KDA
  const int suits_chunks = snapshots == 1 && src[GDN_V].ne[2] >= LEAST_FOR_CHUNKS;
  if (suits_chunks && vtcm_bytes < CHUNKED_KERNEL_SCRATCHPAD_BYTES) return GDN_VTCM_TOO_SMALL;
  if (suits_chunks && by_chunks(host, &given, vtcm)) return GDN_OK;
#endif
  token_by_token(host, &given, vtcm);
  return GDN_OK;
}
