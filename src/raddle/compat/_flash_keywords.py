"""The keywords that FlashAttention's other version, vLLM and SGLang pass, beyond a function's own parameters.

Each is taken by the function, or is a hint with no effect, or must be unused. None is dropped in silence.
"""

from raddle.compat._arguments import is_used
from raddle.compat._signatures import Given

UNSUPPORTED = ("attention_chunk",)  # parameters that the functions have, and Raddle lacks

# What each kind of function takes.
_BY_ALL = ("out", "sinks", "qv", "alibi_slopes", "q_descale", "k_descale", "v_descale", "return_softmax_lse")
BATCHED = (*_BY_ALL, "dropout_p")
PACKED = (*BATCHED, "seqused_q", "seqused_k", "block_table", "page_table")
CACHED = (*_BY_ALL, "block_table", "page_table", "cu_seqlens_q", "cu_seqlens_k_new", "rotary_seqlens")

# These say which of the other projects' kernels is to run, and how.
_HINTS = (
    *("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "max_seqlen_q", "max_seqlen_k"),
    *("fa_version", "ver"),
)
_OTHER_NAMES = {"s_aux": "sinks", "q_v": "qv"}
# The servers pass these as None, False or 0 when they do not need them.
_OF_SERVERS = (
    *("only_qv", "output_scale", "dynamic_causal", "cp_rank", "cp_tot_seqused_k"),
    *("score_mod", "mask_mod", "aux_tensors", "aux_tensor_leading_dims", "block_sparse_tensors"),
    *("gather_kv_indices", "gather_kv_valid_length", "sfq", "sfk", "sfv"),
    *("rel_bias", "rel_bias_prep_cache", "rel_bias_presheared"),
)
_KNOWN = (*UNSUPPORTED, *PACKED, *CACHED, *_OF_SERVERS, "rotary_cos", "rotary_sin", "cache_leftpad")


def with_keywords(given: Given, taken: tuple[str, ...]) -> Given:
    """Returns a call's arguments, with those of its `kwargs` that are `taken` among them. Refuses what Raddle lacks."""
    found = dict(given)
    lacking = [name for name in UNSUPPORTED if is_used(given.get(name))]
    for keyword, x in given["kwargs"].items():
        name = _OTHER_NAMES.get(keyword, keyword)
        if name in taken:
            if x is not None and found.get(name) is not None:
                raise TypeError(f"{name} is given twice, under two of its names")
            found[name] = found.get(name) if x is None else x
        elif name == "cp_world_size":
            if x != 1:
                lacking.append(name)
        elif name in _KNOWN:
            if is_used(x):
                lacking.append(name)
        elif name not in _HINTS:
            raise TypeError(f"Raddle does not support {name}")
    if lacking:
        raise NotImplementedError(f"Raddle does not support {', '.join(lacking)}")
    return found
