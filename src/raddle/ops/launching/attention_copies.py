"""When attention first copies a cache's keys and values, and the launches that do so. The kernels' module says why."""

from dataclasses import replace

from raddle.api.arguments import View
from raddle.ir.types import HALVES, INT32_MAX, QUARTERS, DType, cdiv, float16, int32
from raddle.kernels.attention.copies import Copies, copy_keys, plan_copies
from raddle.kernels.attention.pages import LEAST_RUN
from raddle.ops.launching.attention import AttentionCall, Tiles

# So many rows must read a key for its copy to pay. By an estimate from times on an H100, a copy costs what 600 rows
# lose by widening the key for themselves, or 2,200 by gathering it.
_ROWS_THAT_WIDEN, _ROWS_THAT_GATHER = 1024, 3072
_LEAST_QUERIES = 32  # more than a sequence that decodes has
_LEAST_KEYS = 1024  # that a sequence can have, below which the launches cost more than they save
_MOST_BYTES = 512 << 20
_WORKERS_EACH = 8  # for each multiprocessor


def weights_type(call: AttentionCall) -> DType:
    """The type of the second product's operands, unless they are of 8 bits too."""
    if call.v.dtype not in QUARTERS:
        return call.v.dtype
    return call.q.dtype if call.q.dtype in HALVES else float16


def queries_that_pay(call: AttentionCall, tiles: Tiles) -> int | None:
    """How many queries a sequence needs for a copy of its keys to pay, or None if none can have so many."""
    target = call.recipe.target
    if target.prefers_small_tiles or not target.holds_tiles_in_registers:  # only Hopper's copies are priced
        return None
    if call.is_invariant or call.is_latent or call.needs_indices:  # a copy may move a key to another index
        return None
    if call.keys < _LEAST_KEYS or 0 in (call.sequences, call.group) or call.sequences * call.keys > INT32_MAX:
        return None
    if call.v.dtype in QUARTERS:
        rows = _ROWS_THAT_WIDEN
    elif (call.run_in(tiles) or LEAST_RUN) < LEAST_RUN:
        rows = _ROWS_THAT_GATHER
    else:
        return None
    least = max(cdiv(rows, int(call.group)), _LEAST_QUERIES)
    return least if call.most_queries >= least and (call.batch.left is None or call.batch.left >= least) else None


def copied(call: AttentionCall, least: int) -> tuple[AttentionCall, View | None]:
    """Adds the launches that copy the keys of the sequences with at `least` so many queries, as far as there is room.

    Returns the same call on the copies, and the array that says which sequences have one. That is None if all must.
    """
    recipe, heads = call.recipe, call.k.shape[-2]
    types = call.q.dtype, weights_type(call)
    key_bytes = heads * (call.key_width * types[0].itemsize + call.value_width * types[1].itemsize)
    wanted = _most_keys(call, least)
    room = min(wanted, max(1, _MOST_BYTES // key_bytes))
    copies = Copies(
        k=recipe.empty((room, heads, call.key_width), types[0]),
        v=recipe.empty((room, heads, call.value_width), types[1]),
        offsets=recipe.empty((call.sequences + 1,), int32),
        is_copied=recipe.empty((call.sequences + 1,), int32),
    )
    workers = cdiv(_WORKERS_EACH * recipe.target.multiprocessors, heads)
    recipe.launch(plan_copies, call.q, call.k, call.batch, copies, least=least, main=False)
    recipe.launch(copy_keys, call.q, call.k, call.v, call.batch, copies, workers, main=False, follows=True)

    batch = call.batch._replace(key_offsets=copies.offsets, lengths=None, pages=None)
    has_all = not (call.batch.offsets or call.batch.key_offsets) and room == wanted
    return replace(call, k=copies.k, v=copies.v, batch=batch), None if has_all else copies.is_copied


def _most_keys(call: AttentionCall, least: int) -> int:
    """The most keys that the sequences with so many queries can see in all."""
    if call.batch.key_offsets:
        return call.k.shape[0]
    sequences = min(call.sequences, call.queries // least) if call.batch.offsets else call.sequences
    each = call.keys if call.batch.left is None else min(call.keys, call.queries + call.batch.left)
    return sequences * each
