"""Sequences that use only a span of their tokens, as `seqused_q`, `seqused_k` and `cache_leftpad` make them.

The op knows only whole sequences. So each is cut into pieces, and each piece goes to the op as a sequence of its own.
A piece with no queries costs nothing, and one with no keys gives 0. So unused tokens never reach a result or a
gradient, whatever they hold. The pieces' offsets are worked out on the tensors' device, with no wait.
"""

from typing import Any

import torch

from raddle import ops
from raddle.ops.checks import check_offsets
from raddle.ops.limits import ATTENTION_HEAD_SIZES

Options = dict[str, Any]  # keywords of `ops.attention`

_BY_SEQUENCE = ("alibi", "q_scale", "k_scale", "v_scale", "pages")  # with two axes, these have a row for each sequence


def with_unused_tokens(options: Options, used_queries: Any, used_keys: Any) -> Options:
    """Returns the options for packed sequences of which only the first so many tokens count. None means all.

    The three pieces of a sequence are its used queries with its used keys, its other queries, and its other keys.
    """
    if options["offsets"] is None:
        raise ValueError("seqused_q, and seqused_k for packed keys, need cu_seqlens_q")
    pieces = _repeated(options, 3)
    start, middle, end = _bounds("seqused_q", options["offsets"], used_queries)
    pieces["offsets"] = _offsets(options["offsets"], middle, end, end)
    if options.get("key_offsets") is not None:
        _, middle, end = _bounds("seqused_k", options["key_offsets"], used_keys)
        pieces["key_offsets"] = _offsets(options["key_offsets"], middle, middle, end)
        return pieces

    lengths = options["lengths"]
    none = torch.zeros_like(lengths)
    pieces["lengths"] = torch.stack([lengths, none, none], dim=1).flatten()
    if options["pages"] is None:  # a row of the cache is one long page
        pieces["pages"] = torch.arange(len(start), device=start.device).repeat_interleave(3)[:, None]
    return pieces


def _bounds(name: str, offsets: Any, used: Any) -> tuple[Any, Any, Any]:
    """Returns where each packed sequence starts, where its used tokens end, and where it ends."""
    start, end = offsets[:-1], offsets[1:]
    if used is None:
        return start, end, end
    check_counts(name, used, len(start), end - start, "the sequence's length")
    return start, start + torch.minimum(used.clamp(min=0), end - start), end


def _offsets(whole: Any, *ends: Any) -> Any:
    """Returns the offsets of the pieces. Each of the `ends` has the end of one piece of every sequence."""
    return torch.cat([whole[:1], torch.stack(ends, dim=1).flatten()])


def _repeated(options: Options, count: int) -> Options:
    """Returns the options, with each sequence's rows repeated for so many pieces."""
    found = dict(options)
    for name in _BY_SEQUENCE:
        x = options.get(name)
        if isinstance(x, torch.Tensor) and x.ndim == 2 and (len(x) > 1 or name == "pages"):
            found[name] = x.repeat_interleave(count, dim=0)
    return found


def attend_after_padding(q: Any, k_cache: Any, v_cache: Any, pads: Any, options: Options) -> Any:
    """Attends to a cache in which the keys of sequence b start at `pads[b]`, and returns what the op does.

    If it can, it takes the cache's rows for packed keys. The two pieces of a sequence are then its queries with its
    keys, and the way from there to the next one's keys, which has no queries and may lead backwards.
    Otherwise a mask hides the padding. A batch-invariant call always takes the mask, since the two ways differ in their
    last bits.
    """
    pages = options["pages"]
    is_paged = pages is not None and pages.shape[1] != 1
    if is_paged or options.get("batch_invariant") or not (_can_be_packed(k_cache) and _can_be_packed(v_cache)):
        return ops.attention(q, k_cache, v_cache, **options, mask_mod=_is_after_padding, tables=(pads,))

    count, capacity = k_cache.shape[:2]
    rows = torch.arange(count, device=q.device) if pages is None else pages[:, 0].long()
    check_counts("cache_batch_idx", rows, len(pads), count - 1, "the cache's last row")
    check_counts("cache_seqlens", options["lengths"], len(pads), capacity, "the cache's capacity")
    origin = rows.clamp(-1, count) * capacity
    end = origin + options["lengths"].clamp(0, capacity)
    start = origin + pads.clamp(0, capacity)
    key_offsets = torch.cat([torch.stack([start, end], dim=1).flatten(), end.new_zeros(1)])

    pieces = _repeated(options | {"pages": None, "lengths": None}, 2)
    pieces.update(key_offsets=key_offsets, check=False)
    k, v = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    if options["offsets"] is None:
        return _attend_as_packed(q, k, v, pieces)
    if is_checked(q):
        check_offsets("cu_seqlens_q", len(q), options["offsets"])
    pieces["offsets"] = options["offsets"].repeat_interleave(2)[1:]
    return ops.attention(q, k, v, **pieces)


def _attend_as_packed(q: Any, k: Any, v: Any, pieces: Options) -> Any:
    """Attends with queries that have a batch axis, as the first of each sequence's two pieces."""
    batch, queries = q.shape[:2]
    offsets = torch.arange(1, 2 * batch + 2, device=q.device) // 2 * queries
    out = pieces.get("out")
    own_rows = out.flatten(0, 1) if out is not None and _has_even_rows(out) else None
    options: Options = pieces | {"offsets": offsets, "out": own_rows}
    results = ops.attention(q.flatten(0, 1), k, v, **options)
    found, lse = results if pieces["return_lse"] else (results, None)

    found = found.view(batch, queries, *found.shape[1:])
    if out is None:
        out = found
    elif own_rows is None:
        out.copy_(found)
    return out if lse is None else (out, lse.view(len(lse), batch, queries).transpose(0, 1).contiguous())


def _can_be_packed(cache: Any) -> bool:
    """Whether the op would read the cache's rows as packed tokens where they lie, with no copy."""
    return _has_even_rows(cache) and cache.shape[-1] % ATTENTION_HEAD_SIZES.step == 0


def _has_even_rows(x: Any) -> bool:
    """Whether the first two axes can be viewed as one."""
    return bool(x.shape[0] == 1 or x.shape[1] == 1 or x.stride(0) == x.shape[1] * x.stride(1))


def _is_after_padding(b: Any, h: Any, i: Any, j: Any, pads: Any) -> Any:
    """The mask that hides each sequence's padding."""
    return j >= pads[b]


def check_counts(name: str, x: Any, sequences: int, most: Any, limit: str) -> None:
    """Refuses all but an integer for each sequence. On the CPU, each must be from 0 to `most`, which `limit` names."""
    if not torch.is_tensor(x) or x.shape != (sequences,) or x.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must have an int32 or int64 for each of the {sequences} sequences")
    if is_checked(x) and ((x < 0) | (x > most)).any():
        raise ValueError(f"{name} must be from 0 to {limit}, but is {x.tolist()}")


def is_checked(x: Any) -> bool:
    """Whether a tensor's contents can be read with no wait: on the CPU, and not while torch traces or maps it."""
    return not (x.is_cuda or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())
