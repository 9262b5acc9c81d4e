"""The forward pass, with an online softmax in base 2, as in FlashAttention."""

from math import e, inf, log, log2

import raddle as rd
from raddle.kernels.attention.block_mask import BlockMask, stretches
from raddle.kernels.attention.dropout import is_kept
from raddle.kernels.attention.grid import item_at, item_extents
from raddle.kernels.attention.item import Batch, Item, padded_width
from raddle.kernels.attention.scores import Mods, Terms, is_bounded, scoring, visible, with_sinks, with_spare_rows
from raddle.kernels.types import DType


@rd.kernel
def attention(
    q: rd.Array, k: rd.Array, v: rd.Array, out: rd.Array, lse: rd.Array | None, scale: rd.Scalar,
    batch: Batch[rd.Array] = Batch(), terms: Terms[rd.Array] = Terms(), survey: BlockMask[rd.Array] = BlockMask(),
    *, causal: bool, positive: bool = True, mods: Mods = Mods(), group: int | None = None, split: bool = True,
    weights: DType | None = None, latent: bool = False, in_order: bool = False, few: int | None = None, kind: int = 0,
    least_tiles: int = 0, one_tile: bool = False, run: int | None = None, BM: int = 128, BN: int = 128,
) -> None:  # fmt: skip
    """Sets out = softmax(scale q k') v, and `lse` to the log-sum-exp of each query's scores.

    `q`, `k`, `v` and `out` are [batch, length, heads, dim], and `lse` is [batch, heads, length]. Packed arrays have no
    axis for the batch. `attend` explains the other options, but for these:

    - With a `group`, so many query heads share a tile. If it is `split`, so are the keys, and the results are those of
      each part, for `merge`. Keys that fill fewer than `least_tiles` are split as if they filled so many.
    - `one_tile` vouches that each sequence's rows fit a tile. All the sequences' first parts can then start first.
    - Sequences of up to `few` queries are left out, for `attention_in_shares`.
    - If the batch has `kinds`, all sequences but those of this `kind` are left out.
    - If a tile of keys spans pages, they lie together in each `run` of so many.
    """
    extents = item_extents(q, out, batch, group=group, split=split, BM=BM)
    for b, h, *i in rd.parallel(*(extents[:2] if one_tile else extents)):
        item = item_at(
            (b, h, 0 if one_tile else i[0]), q, k, out, batch,
            causal=causal, group=group, split=split, BM=BM, BN=BN, run=run, least_tiles=least_tiles,
        )  # fmt: skip
        if (few is None or item.Lq > few) and (batch.kinds is None or batch.kinds[item.b] == kind):
            result, log_total = attend(item, q, k, v, scale, terms, survey, positive, mods, weights, latent, in_order)
            item.store(out, result, lse, log_total)


def attend(
    item: Item, q: rd.Array, k: rd.Array, v: rd.Array, scale: rd.Scalar, terms: Terms[rd.Array],
    survey: BlockMask[rd.Array], positive: bool, mods: Mods, weights: DType | None, latent: bool,
    in_order: bool = False,
) -> tuple[rd.Tile, rd.Tile]:  # fmt: skip
    """The output of an item's rows, and their log-sum-exps.

    `survey` is the block mask, if one has been made. `positive` vouches that the scale is above 0, and `latent` that
    the values are the keys' first channels. `weights` is the type of the second product's operands, if not that of
    `v`. `in_order` has each row meet its keys in one order, whatever the other rows are.
    """
    weights = v.dtype if weights is None else weights
    slack, lift = _headroom(weights)
    bounded = is_bounded(terms, mods)
    queries = item.queries(q)
    scores, unit = scoring(item, terms, mods, scale, positive)
    c = log2(e) * unit  # turns what `scores` gives into a power of 2

    # For each query so far: about its highest score, the sum of its weights, and that of its weighted values.
    top, total, acc = rd.full((item.BM, 1), -inf), rd.zeros((item.BM, 1)), rd.zeros((item.BM, padded_width(v)))
    for masked, steps, tile_of in stretches(item, survey, terms, mods, in_order=in_order):
        for step in steps:
            # The scores with tile n of the keys.
            n = tile_of(step)
            keys = item.keys(k, n, clipped=latent).astype(q.dtype)
            s = scores(queries @ keys.T, n)
            if masked:
                s = rd.where(visible(item, terms, mods, n), s, -inf)

            # Their weights. The top moves only when it is far behind, so that `shrink` is mostly exactly 1.
            high = s.max(axis=1, keepdims=True)
            new = rd.where((high - top) * c > slack, high, top)
            base = new if bounded and not masked else rd.where(new == -inf, 0.0, new)
            p = rd.exp2(s * c - (base * c - lift) if bounded else (s - base) * c + lift)

            # The sums so far move to the new top, and gain this tile.
            shrink = rd.exp2((top - base) * c)
            top = new
            total = total * shrink + p.sum(axis=1, keepdims=True)
            if terms.dropout is not None:  # a dropped weight still counts in the total
                p = rd.where(is_kept(terms.dropout, item, n), p, 0.0)
            acc = acc * shrink + p.astype(weights) @ _values(item, v, n, keys if latent else None).astype(weights)

    # Divide by the sum of the weights. A query that has seen no key gives 0.
    factor = rd.where(total > 0, 1 / total, 0.0)
    if terms.dropout is not None:
        factor *= terms.dropout.gain
    log_total = top * unit + (rd.log2(total) - lift) * log(2)
    factor, log_total = with_sinks(factor * item.factor(terms.v_scale), log_total, item, terms)
    factor, log_total = with_spare_rows(factor, log_total, item)
    return acc * factor, log_total[:, 0]


def _values(item: Item, v: rd.Array, n: rd.Scalar, keys: rd.Tile | None) -> rd.Tile:
    """Tile n of the values: the first channels of these keys, or without them a load."""
    return item.keys(v, n, clipped=True) if keys is None else keys[:, : padded_width(v)]


def _headroom(weights: DType) -> tuple[int, int]:
    """How far the top may lag behind the highest score, and how far all weights are lifted, as powers of 2.

    A weight reaches 2 to the sum of these. The lift keeps small weights within the range of an 8-bit float.
    """
    return (2, 6) if weights == rd.float8_e4m3 else (8, 0)
