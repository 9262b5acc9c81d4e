// ggml's GATED_DELTA_NET for one model, whose sizes are in model.h.
#ifndef GATED_DELTA_NET_H
#define GATED_DELTA_NET_H
#include "recurrent/port.h"
#include "recurrent/host.h"

// A tensor of float, as ggml has one: its sizes, and its strides in bytes, with the innermost axis first.
typedef struct { void* data; uint32_t ne[4], nb[4]; } gdn_tensor;
enum { GDN_Q, GDN_K, GDN_V, GDN_G, GDN_BETA, GDN_STATE, GDN_SOURCES };  // a state's sizes are (keys, values, heads, sequences)
typedef enum { GDN_OK, GDN_NO_SUPPORT, GDN_VTCM_TOO_SMALL } gdn_status;

// Writes the output to `dst`, and after it so many states: the final one, that of a token before, and so on.
// `vtcm` must be aligned to 2,048 bytes. Nothing is written unless the status is GDN_OK.
gdn_status gated_delta_net(const raddle_host* host, const gdn_tensor src[GDN_SOURCES], float* dst, int snapshots, char* vtcm, size_t vtcm_bytes);
#endif
