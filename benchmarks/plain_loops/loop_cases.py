"""Every case of the plain loops, by name."""

from functools import partial

from attention_cases import attention, mla, nsa, rope_attention, sparse_mla
from product_cases import conv, fp8_blockwise, linear_ce, moe_gather, norm_backward, w4a16
from recurrence_cases import delta, gla, ssd

TOLERANCE = 2e-2  # of a case's relative RMS error

# Each has a function from `Inputs` to a `Case`, and the name of its peer.
CASES = {
    "attention 128": (partial(attention, dim=128, causal=False), "rd.ops.attention"),
    "attention 128 causal": (partial(attention, dim=128, causal=True), "rd.ops.attention"),
    "attention 64 causal": (partial(attention, dim=64, causal=True, BM=192), "rd.ops.attention"),
    "attention 256 causal": (partial(attention, dim=256, causal=True, BN=80), "rd.ops.attention"),
    "rope_attention": (rope_attention, "compiled RoPE, then SDPA"),
    "mla": (mla, "Triton"),
    "sparse_mla": (sparse_mla, "Triton"),
    "nsa": (nsa, "Triton"),
    "delta": (delta, "rd.ops.gated_delta_rule"),
    "ssd": (ssd, "a copy"),
    "gla": (gla, "a copy"),
    "fp8_blockwise": (fp8_blockwise, "cuBLAS"),
    "w4a16 4096": (partial(w4a16, rows=4096, columns=8192), "cuBLAS on bf16 weights"),
    "w4a16 16": (partial(w4a16, rows=16, columns=28672, BM=16), "cuBLAS on bf16 weights"),
    "moe_gather": (moe_gather, "index_select, then bmm"),
    "conv": (conv, "cuDNN"),
    "linear_ce": (linear_ce, "cuBLAS, then a compiled loss"),
    "norm_backward": (norm_backward, "a copy"),
}
