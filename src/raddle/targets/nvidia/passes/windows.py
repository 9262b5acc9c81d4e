"""A step of `find_rows`: finds the gathers that only repeat the elements of a window, and loads that window.

Quantised weights are often spelled so, with two in a byte and one scale for a group of them:

    p = gather w, n[:, None], (k + arange) // 2         p = repeat (load w[128, 64] n, k // 2) times=2
    s = gather scales, n[:, None], (k + arange) // 128  =>  s = load scales[128, 1] n, k // 128

TMA can then fetch the window ahead, and each element comes once. A gather whose rows or columns are all the same is
narrowed to one of them, even if that is no window.
"""

from collections.abc import Collection
from typing import NamedTuple

from raddle.analysis.integers import factor
from raddle.analysis.runs import Pattern, pattern_of
from raddle.ir.arrays import Array, Window
from raddle.ir.attributes import Repeat
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.ops import KINDS
from raddle.passes.roles.parts import WORTH_STREAMING
from raddle.targets.nvidia.copying import TMA_ALIGNMENT, copy_engine_obstacle
from raddle.targets.nvidia.passes.lines import Lines, NoLine, is_matrix


def load_windows(program: Program, among_products: Collection[Op]) -> bool:
    """Rewrites the gathers, and says whether any has changed. Only large ones among products get a `repeat`."""
    written = program.written
    replaced: dict[Value, Value] = {}
    for op, build in rebuild(program.body):
        build.ops.append(op)
        if op.kind != "gather" or not is_matrix(op.result) or op.attrs["array"] in written:
            continue
        attempt = Builder([], op.position, op.role)
        may_repeat = op in among_products and op.result.size >= WORTH_STREAMING
        try:
            tile = _as_window(attempt, op, program, written, may_repeat=may_repeat) or _narrowed(attempt, op, written)
        except NoLine:
            continue
        if tile:
            tile.name = op.result.name
            is_whole = tile.shape == op.result.shape
            replaced[op.result] = tile if is_whole else attempt.value("broadcast", [tile], tile.dtype, op.result.shape)
            build.ops += attempt.ops
    if replaced:
        substitute(program.body, replaced)
        _skip_broadcasts(program.body, set(replaced.values()))
        remove_dead(program.body)
    return bool(replaced)


def show_alignment(program: Program) -> bool:
    """Spells aligned starts such as `k // 2` or `k % C` as multiples, so that TMA may load there. Says if any was."""
    found = False
    for op, build in rebuild(program.body):
        if op.kind == "load" and len(op.result.shape) == 2:
            build.role = None
            found |= _align_start(build, op, program)
        build.ops.append(op)
    return found


def _align_start(build: Builder, load: Op, program: Program) -> bool:
    """Does that for the start of a load along the contiguous axis, if it needs it and is known to be aligned."""
    window = load.attrs["window"]
    step = TMA_ALIGNMENT // window.array.dtype.itemsize
    inner = window.array.storage().inner
    if inner is None or inner not in window.axes or factor(start := window.starts(load)[inner]) % step == 0:
        return False
    pattern = pattern_of(start, -1, 1, program.arrays)
    if pattern is None or not pattern.is_aligned(step):
        return False
    load.args[inner] = build("mul", build("floordiv", start, step), step)
    return True


class _Sweep(NamedTuple):
    """Along one axis of a gather, the index of this axis of the array goes up by 1 after each so many elements."""

    axis: int
    times: int


def _changing(gather: Op, axis: int) -> dict[int, Pattern | None]:
    """The patterns, over one whole axis of the tile, of the indices that may change along it; by the array's axis."""
    width = gather.result.shape[axis]
    patterns = {number: pattern_of(index, axis - 2, width) for number, index in enumerate(gather.args)}
    return {number: pattern for number, pattern in patterns.items() if pattern is None or not pattern.is_uniform}


def _sweep(changing: dict[int, Pattern | None]) -> _Sweep | None:
    """The sweep that these indices make, if they make one."""
    (axis, pattern), *others = changing.items()
    if others or pattern is None:
        return None
    first, count = pattern.offsets[0], len(pattern.offsets)
    times = pattern.offsets.count(first)
    is_even = count % times == 0 and pattern.offsets == tuple(first + place // times for place in range(count))
    return _Sweep(axis, times) if is_even else None


def _as_window(build: Builder, gather: Op, program: Program, written: set[Array], *, may_repeat: bool) -> Value | None:
    """Builds a load, and any repeat, that broadcasts to the gather's tile. Returns None if there is no such load."""
    array, tile = gather.attrs["array"], gather.result
    sweeps: dict[int, _Sweep] = {}  # by the tile's axis
    for axis in range(2):
        if changing := _changing(gather, axis):
            sweep = _sweep(changing)
            if sweep is None:
                return None
            sweeps[axis] = sweep
    extents = {sweep.axis: tile.shape[axis] // sweep.times for axis, sweep in sweeps.items()}
    repeats = [Repeat(axis, sweep.times) for axis, sweep in sweeps.items() if sweep.times > 1]
    if len(extents) < len(sweeps) or len(repeats) > 1 or (repeats and not may_repeat):
        return None

    corner = Lines(tile, 0, written, gather.position)
    starts = [corner.first_element(index) for index in gather.args]
    window = Window(array, tuple(extents.get(axis) for axis in range(len(starts))))
    load = Op("load", starts, [Value(tile.dtype, window.shape)], gather.position, {"window": window}, role=build.role)
    _align_start(corner.build, load, program)
    if repeats and copy_engine_obstacle(load, program):
        return None
    build.ops += [*corner.ops, load]

    loaded = load.result if list(extents) == sorted(extents) else build.transpose(load.result)
    shape = tuple(extents[sweeps[axis].axis] if axis in sweeps else 1 for axis in range(2))
    loaded = build.reshape(loaded, shape)
    if not repeats:
        return loaded
    shape = tuple(tile.shape[axis] if axis in sweeps else 1 for axis in range(2))
    return build.value("repeat", [loaded], tile.dtype, shape, repeat=repeats[0])


def _narrowed(build: Builder, gather: Op, written: set[Array]) -> Value | None:
    """Builds a gather of the tile's one column or its one row, if the others are the same. Otherwise returns None."""
    tile = gather.result
    for axis in range(2):
        if not _changing(gather, 1 - axis):
            lines = Lines(tile, axis, written, gather.position)
            indices = [lines.first_column(index) for index in gather.args]
            build.ops += lines.ops
            vector = build.value("gather", indices, tile.dtype, (lines.count,), **gather.attrs)
            return build.reshape(vector, (lines.count, 1) if axis == 0 else (1, lines.count))
    return None


def _skip_broadcasts(body: Block, tiles: set[Value]) -> None:
    """Where one of these tiles is a broadcast, has each op that would broadcast by itself take the smaller tile."""
    for op in body.walk():
        if KINDS[op.kind].elementwise:
            for number, arg in enumerate(op.args):
                others = op.args[:number] + op.args[number + 1 :]
                if arg in tiles and arg.kind == "broadcast" and any(other.shape == arg.shape for other in others):
                    op.args[number] = arg.source.args[0]
