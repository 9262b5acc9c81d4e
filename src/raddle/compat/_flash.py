"""What FlashAttention's two versions share. Each function takes all of a call's arguments, by name.

As in FlashAttention, offsets, lengths and page tables on the GPU are not checked, since that would wait for it.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from raddle import ops
from raddle.compat._arguments import check_scale, is_used
from raddle.compat._flash_keywords import BATCHED, PACKED, with_keywords
from raddle.compat._flash_latent import with_qv
from raddle.compat._flash_spans import Options, with_unused_tokens
from raddle.compat._signatures import Given
from raddle.ops.checks import checked_rate

Window: TypeAlias = Sequence[int | None] | torch.Tensor | None

_DESCALES = {"q_descale": "q_scale", "k_descale": "k_scale", "v_descale": "v_scale"}  # each with the op's name for it


def batched(given: Given) -> Any:
    """Attends within sequences of one length. Returns the output, with the log-sum-exp if that is asked for."""
    given = with_keywords(given, BATCHED)
    options = common_options(given) | {"deterministic": given["deterministic"]}
    q, k, v = with_qv(given, given["q"], given["k"], given["v"])
    return ops.attention(q, k, v, given["causal"], given["softmax_scale"], **options)


def packed(given: Given) -> Any:
    """Attends within packed sequences, and returns what `batched` does. The keys are packed too, or are a cache."""
    given = with_keywords(given, PACKED)
    q, k, v = with_qv(given, given["q"], given["k"], given["v"], is_cache=given["k"].ndim == 4)
    options = common_options(given)
    options |= {"deterministic": given["deterministic"], "offsets": given["cu_seqlens_q"], "check": not q.is_cuda}
    pages, key_offsets, used_keys = page_table(given), given["cu_seqlens_k"], given.get("seqused_k")
    if pages is not None or k.ndim == 4:
        if used_keys is None and key_offsets is None:
            raise ValueError("a cache needs seqused_k or cu_seqlens_k")
        options |= {"pages": pages, "lengths": key_offsets.diff() if used_keys is None else used_keys}
        options |= invariance(given)
        used_keys = None
    elif key_offsets is None:
        raise ValueError("packed keys need cu_seqlens_k; only a cache, which has four axes, can do with seqused_k")
    else:
        options["key_offsets"] = key_offsets
    if given.get("seqused_q") is not None or used_keys is not None:
        options = with_unused_tokens(options, given.get("seqused_q"), used_keys)
    return ops.attention(q, k, v, given["causal"], given["softmax_scale"], **options)


def invariance(given: Given) -> Options:
    """Returns the option for a call on a cache that asks, as vLLM does, for results that no batch changes."""
    splits = given.get("num_splits", given["kwargs"].get("num_splits"))
    return {"batch_invariant": True} if splits == 1 and not is_used(given.get("dropout_p")) else {}


def unstacked(names: str, x: Any, axes: int) -> Given:
    """Returns views of the tensors that lie along the third axis from the end. Each letter of `names` is one."""
    if x.ndim != axes or x.shape[-3] != len(names):
        raise ValueError(f"{names} must have {axes} axes, and end in [{len(names)}, heads, dim], not {tuple(x.shape)}")
    return dict(zip(names, x.unbind(-3)))


def page_table(given: Given) -> Any:
    """Returns the page table under either of its names, or None."""
    first, second = given.get("block_table"), given.get("page_table")
    if first is not None and second is not None:
        raise ValueError("only one of block_table and page_table can be given")
    return second if first is None else first


def common_options(given: Given) -> Options:
    """Returns the op's options that all the functions have."""
    check_scale("softmax_scale", given["softmax_scale"])
    options = {
        "window": _window(given["window_size"]),
        "softcap": given["softcap"] or None,
        "alibi": given.get("alibi_slopes"),
        "return_lse": bool(given.get("return_attn_probs") or given.get("return_softmax_lse")),
    }
    if is_used(given.get("dropout_p")):
        options["dropout"] = checked_rate("dropout_p", given["dropout_p"])
    for name in "sinks", "out":
        if given.get(name) is not None:
            options[name] = given[name]
    for name, option in _DESCALES.items():
        descale = given.get(name)
        if isinstance(descale, bool):
            raise TypeError(f"{name} must be a tensor, a number or None, not bool")
        if descale is not None:
            options[option] = descale
    return options


def _window(sizes: Any) -> tuple[Any, ...]:
    """Returns a `window_size` as the op's `window`."""
    if sizes is None:
        return None, None
    sides = []
    for size in sizes:
        if isinstance(size, torch.Tensor) and size.is_cuda:
            raise ValueError("window_size must be on the CPU, since reading it would wait for the GPU")
        count = size.item() if isinstance(size, torch.Tensor) else size
        sides.append(None if count is None or count < 0 else count)
    return tuple(sides)
