"""Says which keys each query sees in the op's own terms, and calls the op with them.

A `Layout` stands for a boolean mask of [batch, 1, queries, keys], and takes at most a number for each token. It gives
what that mask would, at padded queries too. It is made once for all the layers that share a mask.

Offsets can skip padding, since a sequence may have keys and no queries. For two rows of 4, the second padded by 1:

    offsets       0 0 4 4 8
    key_offsets   0 0 4 5 8     the third sequence has the padding's key, and no queries
"""

from typing import Any, NamedTuple

import torch

from raddle import ops
from raddle.compat.transformers._devices import is_readable, is_trained
from raddle.compat.transformers._rules import Rule, finer

_FEW_QUERIES = 16  # up to which a call with earlier keys is a decoding step, and so must not wait for the GPU


class Layout(NamedTuple):
    """Which keys each query sees. The last query's own key is the last that is in use."""

    causal: bool
    window: tuple[int | None, int | None] = (None, None)
    used: int | None = None  # only so many of the keys are in use
    lengths: Any = None  # [batch]: the same, where only the GPU knows it or it changes with each step
    real: Any = None  # [batch, keys]: false at padding
    query_groups: Any = None  # [batch, queries]: a query sees only the keys of its own sequence or chunk
    key_groups: Any = None  # [batch, keys]
    offsets: Any = None  # if there are any, these two say all that the last three do, of the rows laid end to end
    key_offsets: Any = None

    def to(self, device: Any) -> "Layout":
        """Returns the same layout on a device."""
        return self._replace(**{name: x.to(device) for name, x in self._asdict().items() if torch.is_tensor(x)})

    def of_last(self, queries: int) -> "Layout":
        """Returns the layout of only so many of the last queries. The offsets were for all, so it has none."""
        groups = None if self.query_groups is None else self.query_groups[:, -queries:]
        return self._replace(query_groups=groups, offsets=None, key_offsets=None)

    def hides_only_later_keys(self) -> bool:
        """Whether there is nothing to it but `causal`."""
        others = (*self.window, self.used, self.lengths, self.real, self.key_groups)
        return all(x is None for x in others)


class Extent(NamedTuple):
    """The tokens that a mask is for. The first query and the first key are counted from the start of their rows."""

    batch: int
    queries: int
    keys: int
    first_query: Any = 0  # a static cache gives a tensor
    first_key: int = 0


# Making a layout.


def layout_of(rule: Rule, extent: Extent, padding: Any, device: Any, ends: Any = None) -> Layout | None:
    """Returns the layout of a mask, or None if only a dense mask can say it.

    `padding` is transformers' `attention_mask` of [batch, tokens], or None. `ends` may be the offsets of the rule's
    sequences, for when those cannot be read.
    """
    batch, queries, keys, first_query, first_key = extent
    if torch.is_tensor(first_query) and queries > 1 and _may_wait(rule, queries) and is_readable(first_query):
        first_query = int(first_query)
    end = first_query + (queries - first_key)  # of the queries' own keys
    if not _can_be_said(rule, extent, end):
        return None
    used: Any = end if rule.causal else keys
    is_step = torch.is_tensor(used) or queries == 1 or (queries <= _FEW_QUERIES and used > queries)

    layout = Layout(rule.causal, _window(rule, max(queries, keys)))
    if torch.is_tensor(used):
        layout = layout._replace(lengths=used.expand(batch).contiguous())
    elif used < keys and is_step:
        layout = layout._replace(lengths=torch.full((batch,), used, device=device))
    elif used < keys:
        layout, keys = layout._replace(used=used), used
    if padding is not None:
        layout = layout._replace(real=_stretch(padding, first_key, keys))
    query_groups, key_groups = _groups(rule, Extent(batch, queries, keys, first_query, first_key), device)
    if key_groups is not None:
        layout = layout._replace(query_groups=query_groups.int(), key_groups=key_groups.int())
    if is_step:
        return layout
    return _with_offsets(layout, queries, keys, ends if rule.chunk is None else None)


def _may_wait(rule: Rule, queries: int) -> bool:
    """Whether a call is surely no decoding step."""
    return queries > _FEW_QUERIES or rule.sequences is not None


def _can_be_said(rule: Rule, extent: Extent, end: Any) -> bool:
    """Whether the op can align the queries with their own keys, which end at `end`, and has a window for the rule."""
    if rule.left is not None and rule.left < 0:
        return False
    if rule.positions is not None and rule.sequences is None:  # only within a sequence do they rise as indices do
        return False
    if torch.is_tensor(end):
        return rule.causal and rule.sequences is None
    if rule.sequences is not None and (extent.first_key != 0 or end != extent.queries):
        return False
    if rule.causal:
        return bool(0 <= end <= extent.keys)
    needs_alignment = rule.left is not None or rule.right is not None or rule.sequences is not None
    return not needs_alignment or bool(end == extent.keys)


def _window(rule: Rule, tokens: int) -> tuple[int | None, int | None]:
    """Returns the op's `window`, without a side that hides none of so many tokens."""
    left = None if rule.left is None or rule.left >= tokens - 1 else rule.left
    right = None if rule.right is None or rule.right >= tokens - 1 else rule.right
    return left, right


def _stretch(padding: Any, first: int, count: int) -> Any:
    """Returns a copy of so many columns of a padding mask. Those past its end are padding."""
    columns = padding[:, first : first + count].bool()
    return torch.nn.functional.pad(columns, (0, count - columns.shape[1]))


def _groups(rule: Rule, extent: Extent, device: Any) -> tuple[Any, Any]:
    """Returns numbers for the queries and for the keys, which are equal within one chunk of one sequence; or Nones."""
    if rule.chunk is None:
        return rule.sequences, rule.sequences
    first_chunk = rule.first_chunk[:, None]
    if rule.positions is not None:
        chunks = (rule.positions - first_chunk) // rule.chunk
        groups = rule.sequences + starts(chunks).cumsum(1)
        return groups, groups
    of_queries = (torch.arange(extent.queries, device=device) + extent.first_query - first_chunk) // rule.chunk
    of_keys = (torch.arange(extent.keys, device=device) + extent.first_key - first_chunk) // rule.chunk
    return finer(of_queries, rule.sequences), finer(of_keys, rule.sequences)


def starts(groups: Any) -> Any:
    """Returns whether each token has another number than the token before it in its row."""
    return torch.nn.functional.pad(groups[:, 1:] != groups[:, :-1], (1, 0))


def _with_offsets(layout: Layout, queries: int, keys: int, ends: Any) -> Layout:
    """Returns a layout with offsets, if they can say it. This reads the padding and the groups, where it can."""
    if layout.real is not None:
        if not is_readable(layout.real):
            return layout
        if not layout.real.all():
            return _around_padding(layout, queries) if layout.key_groups is None else layout
        layout = layout._replace(real=None)
    if layout.key_groups is None or queries != keys:
        return layout
    if not is_readable(layout.key_groups):
        return layout._replace(offsets=ends, key_offsets=ends)

    is_first = starts(layout.key_groups)
    is_first[:, 0] = True
    offsets = torch.nn.functional.pad(is_first.flatten().nonzero()[:, 0], (0, 1), value=is_first.numel())
    if len(offsets) == len(is_first) + 1:  # each row is one group
        return layout._replace(query_groups=None, key_groups=None)
    return layout._replace(offsets=offsets, key_offsets=offsets)


def _around_padding(layout: Layout, queries: int) -> Layout:
    """Returns a layout with offsets that skip the padding, unless it has holes or they would move a query's own key."""
    real = layout.real
    batch, keys = real.shape
    before = (real.cumsum(1) == 0).sum(1)
    end = before + real.sum(1)
    places = torch.arange(keys, device=real.device)
    is_aligned = layout.causal or layout.window != (None, None)
    last = keys if is_aligned else end[:, None]
    if not torch.equal(real, (places >= before[:, None]) & (places < last)):
        return layout
    rows = torch.arange(batch, device=real.device)
    key_ends = torch.stack([before, end], 1) + keys * rows[:, None]
    query_ends = queries * torch.stack([rows, rows + 1], 1)
    offsets, key_offsets = [torch.nn.functional.pad(x.flatten(), (1, 0)) for x in (query_ends, key_ends)]
    return layout._replace(offsets=offsets, key_offsets=key_offsets)


# Using one.


def dense(layout: Layout, shape: tuple[int, ...], device: Any) -> Any:
    """Returns the boolean mask of this shape, [batch, 1, queries, keys], that a layout stands for."""
    _, _, queries, keys = shape
    used = keys if layout.used is None else layout.used
    end = used if layout.lengths is None else layout.lengths[:, None, None]
    own = torch.arange(queries, device=device)[None, :, None] + (end - queries)
    places = torch.arange(used, device=device)
    left, right = layout.window
    seen = places <= own if layout.causal else torch.ones(1, queries, used, dtype=torch.bool, device=device)
    if left is not None:
        seen = seen & (places >= own - left)
    if right is not None:
        seen = seen & (places <= own + right)
    if layout.real is not None:
        seen = seen & layout.real[:, None, :]
    if layout.key_groups is not None:
        seen = seen & (layout.query_groups[:, :, None] == layout.key_groups[:, None, :])
    return torch.nn.functional.pad(seen, (0, keys - used))[:, None].expand(shape)


def attend_in_layout(query: Any, key: Any, value: Any, layout: Layout, scale: float, bias: Any, **options: Any) -> Any:
    """Calls the op on tensors of [batch, heads, length, dim]. Its output is [batch, length, heads, dim]."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    used, lengths = layout.used, layout.lengths
    # The op has no gradients with `lengths`.
    if lengths is not None and is_trained(q, k, v, bias) and is_readable(lengths):
        used, lengths = int(lengths[0]), None
    if used is not None:
        k, v = k[:, :used], v[:, :used]
        bias = None if bias is None else bias[..., :used]

    options = {**options, "window": layout.window, "check": False}  # a check would wait for the GPU
    if layout.offsets is None or bias is not None or options.get("return_lse"):
        return ops.attention(q, k, v, layout.causal, scale, bias=bias, lengths=lengths, **_by_token(layout), **options)
    q, k, v = [x.flatten(0, 1) for x in (q, k, v)]
    out = ops.attention(
        q, k, v, layout.causal, scale, offsets=layout.offsets, key_offsets=layout.key_offsets, **options
    )
    return out.view(query.shape[0], query.shape[2], *out.shape[1:])


def _by_token(layout: Layout) -> dict[str, Any]:
    """Returns the op's options that look up each token's padding and group."""
    groups = layout.query_groups, layout.key_groups
    if layout.key_groups is None:
        return {} if layout.real is None else {"mask_mod": _is_real, "tables": (layout.real,)}
    if layout.real is None:
        return {"mask_mod": _is_in_group, "tables": groups}
    return {"mask_mod": _is_real_in_group, "tables": (layout.real, *groups)}


def _is_real(b: Any, h: Any, i: Any, j: Any, real: Any) -> Any:
    """Whether a key is no padding."""
    return real[b, j]


def _is_in_group(b: Any, h: Any, i: Any, j: Any, query_groups: Any, key_groups: Any) -> Any:
    """Whether a key is in the query's group."""
    return query_groups[b, i] == key_groups[b, j]


def _is_real_in_group(b: Any, h: Any, i: Any, j: Any, real: Any, query_groups: Any, key_groups: Any) -> Any:
    """Whether both hold."""
    return real[b, j] & (query_groups[b, i] == key_groups[b, j])
