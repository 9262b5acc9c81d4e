"""Copies of whole windows into shared memory by cp.async, on GPUs that have no TMA.

A thread copies 16 bytes at a time, which is a *chunk*. Neighbouring lanes share a row of a panel, and the role's
threads cover as many rows at once as they can. A chunk that lies outside the array is filled with zeros.

For a joined window the threads form *teams*, one for each segment. So a thread works out one address, as it does for a
plain window, and not one for each segment. If the teams do not come out even, each takes several segments in turn.
"""

import math
from typing import NamedTuple

from raddle.ir.core import Op, Value
from raddle.ir.segments import segments_of
from raddle.ir.types import cdiv
from raddle.machines.hopper import WARP_LANES
from raddle.targets.nvidia.copying import BAND_ROWS, CHUNK_BYTES
from raddle.targets.nvidia.emit import rows
from raddle.targets.nvidia.emit.memory import Access
from raddle.targets.nvidia.emit.segments import chosen_segment
from raddle.targets.nvidia.emit.writer import Writer

_THREAD = f"(warp * {WARP_LANES} + lane)"  # among those of the role


class _Team(NamedTuple):
    """Threads that copy a window, or one segment of it."""

    size: int
    member: str  # a thread's number among them
    top: str | None = None  # the tile's row at which their segment starts


def copy(w: Writer, op: Op) -> None:
    """Writes the copy of a vector or a matrix whose rows are aligned in its array."""
    tile, threads = op.args[1], WARP_LANES * w.role.warps
    if not op.attrs["window"].is_joined:
        with w.block(""):
            _copy_window(w, op, tile, _Team(threads, _THREAD))
        return
    segments = segments_of(op)
    height = tile.shape[0] // len(segments)
    teams = math.gcd(len(segments), threads * CHUNK_BYTES // tile.scratch.row_bytes)  # each covers whole rows
    size = threads // teams
    for first in range(0, len(segments), teams):
        with w.block(""):
            w.line(f"const int team = {_THREAD} / {size};")
            own = chosen_segment(w, segments[first : first + teams], "team")
            _copy_window(w, own, tile, _Team(size, f"({_THREAD} % {size})", f"({first} + team) * {height}"))


def _copy_window(w: Writer, op: Op, tile: Value, team: _Team) -> None:
    """Writes a team's copy of the op's window, which is not joined, into the tile."""
    layout = tile.scratch
    per_chunk = CHUNK_BYTES // tile.dtype.itemsize
    height, width = layout.extents(op.attrs["window"].shape)
    across = layout.row_bytes // CHUNK_BYTES if layout.swizzled else team.size
    down, span = team.size // across, across * per_chunk  # the rows and the columns that the team covers at once

    def in_tile(row: str, column: str) -> list[str]:
        return layout.in_tile_order(tile.shape, [row, column])

    access = Access(w, op)
    w.line(f"const int row = {team.member} / {across}, column = {team.member} % {across} * {per_chunk};")
    w.line(f"const {access.stored_type}* const first = {access.at(in_tile('row', 'column'))};")
    with w.block(f"EACH(i, {cdiv(height, down)}) EACH(j, {cdiv(width, span)})"):
        steps, here = in_tile(f"i * {down}", f"j * {span}"), in_tile(f"row + i * {down}", f"column + j * {span}")
        if down % BAND_ROWS == 0:  # each step then has the same swizzle
            target = f"{w.shared_address(tile, in_tile('row', 'column'))} + {w.shared_offset(tile, steps)}"
        else:
            target = w.shared_address(tile, here)
        if team.top:
            target += f" + {team.top} * {layout.row_bytes}"
        source = " + ".join(["first", *access.offset_terms(steps)])
        in_rows = f"((i + 1) * {down} <= {height} || row + i * {down} < {height})"
        in_columns = f"((j + 1) * {span} <= {width} || column + j * {span} < {width})"
        w.line(f"if ({in_rows} && {in_columns}) {_copying(w, access, target, source, here)}")


def _copying(w: Writer, access: Access, target: str, source: str, coordinates: list[str]) -> str:
    """Returns the statement that copies the chunk which starts at these coordinates of the tile."""
    storage = access.array.storage("ends_aligned")
    assert storage.inner is not None
    indices = list(access.starts)
    for axis, coordinate in zip(access.axes, coordinates):
        indices[axis] = f"add({access.starts[axis]}, {coordinate})"
    exists = " & ".join(f"({test})" for test in access.bounds(indices))
    address = f"__cvta_generic_to_global({source})"
    if storage.ends_aligned and storage.inner not in access.window.clipped:
        return rows.call(w, "copy_chunk", target, address, exists)
    itemsize = access.array.dtype.itemsize
    left = f"min((u32){access.ends[storage.inner]} - (u32){indices[storage.inner]}, {CHUNK_BYTES // itemsize}u)"
    return rows.call(w, "copy_bytes", target, address, f"select({exists}, {left} * {itemsize}, 0u)")
