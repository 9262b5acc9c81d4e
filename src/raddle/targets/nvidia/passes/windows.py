"""A step of `find_rows`: finds the gathers that only repeat the elements of a window, and loads that window.

Quantised weights are often spelled so, with two in a byte and one scale for a group of them:

    p = gather w, n[:, None], (k + arange) // 2         p = repeat (load w[128, 64] n, k // 2) times=2
    s = gather scales, n[:, None], (k + arange) // 128  =>  s = load scales[128, 1] n, k // 128

TMA can then fetch the window ahead, and each element comes once. A gather whose rows or columns are all the same is
narrowed to one of them, even if that is no window. One with a few wide stripes of equal rows or columns, whose window
TMA cannot address, takes a vector for each:

    s = gather scales, n[:, None], (k + arange) // 32   =>  s = stripes (load scales[128] n, k // 32), .. times=32

If what is repeated is no window, but comes in aligned pieces of 16 bytes, it is gathered once and then repeated.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from raddle.analysis.flow import ancestors
from raddle.analysis.integers import factor
from raddle.analysis.runs import Pattern, pattern_of, repeats
from raddle.analysis.values import is_matrix
from raddle.ir.arrays import Array, Window
from raddle.ir.attributes import Repeat
from raddle.ir.build import Builder
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.segments import segments_of
from raddle.passes.roles.parts import WORTH_STREAMING
from raddle.targets.nvidia.copying import CHUNK_BYTES, TMA_ALIGNMENT, chunk_obstacle, copy_engine_obstacle
from raddle.targets.nvidia.passes.lines import Chunks, Lines, NoLine
from raddle.targets.nvidia.passes.repeats import drop_whole_periods, work_before_repeating

_NARROWEST_STRIPE = 16  # elements, which is the depth of one wgmma
_MOST_STRIPES = 8  # of one tile; each is loaded by itself


def load_windows(program: Program, among_products: Collection[Op]) -> bool:
    """Rewrites the gathers, and says whether any has changed. Only large ones among products get a `repeat`.

    Of the gathers of vectors it rewrites those among products, and the stripes that it has just made.
    """
    given = set(program.find("gather"))
    matrices = {op for op in given if is_matrix(op.result)}
    # `Lines` cannot follow a repeat, so what may name the rows of another gather gets none.
    indices = ancestors(program.body, [index for op in given if len(op.args) > 1 for index in op.args])
    tiles = _rewrite(program, matrices, {op for op in matrices if op in among_products and op.result not in indices})
    vectors = {op for op in program.find("gather") if not is_matrix(op.result) and 0 < len(op.result.shape) <= 2}
    tiles += _rewrite(program, {op for op in vectors if op in among_products or op not in given}, ())
    for op in program.find("stripes"):
        for line in op.args:
            if (vector := line.source.args[0]).kind == "load":
                vector.source.attrs["abreast"] = True
    if tiles:
        work_before_repeating(program.body, tiles)
        drop_whole_periods(program.body)
        remove_dead(program.body)
    return bool(tiles)


def _rewrite(program: Program, gathers: set[Op], repeatable: Collection[Op]) -> list[Value]:
    """Rewrites those of the gathers that it can, and returns the tiles that take their places."""
    written = program.written
    replaced: dict[Value, Value] = {}
    for op, build in rebuild(program.body):
        attempt = Builder([], op.position, op.role)
        tile = None
        if op in gathers and op.attrs["array"] not in written:
            may_repeat = op in repeatable and op.result.size >= WORTH_STREAMING
            with suppress(NoLine):
                tile = _as_window(attempt, op, program, written, may_repeat=may_repeat)
                tile = tile or _as_stripes(attempt, op, written, may_repeat=may_repeat)
                tile = tile or (_thinned(attempt, op, program, written) if may_repeat else None)
        if tile is None:
            build.ops.append(op)
            continue
        tile.name = op.result.name
        is_whole = tile.shape == op.result.shape
        replaced[op.result] = tile if is_whole else attempt.value("broadcast", [tile], tile.dtype, op.result.shape)
        build.ops += attempt.ops
    substitute(program.body, replaced)
    return list(replaced.values())


def show_alignment(program: Program) -> bool:
    """Spells aligned starts such as `k // 2` or `k % C` as multiples, so that TMA may load there. Says if any was."""
    found = False
    for op, build in rebuild(program.body):
        if op.kind == "load" and len(op.result.shape) == 2:
            build.role = None
            segments = segments_of(op)
            for segment in segments:
                found |= _align_start(build, segment, program)
            op.args = [index for segment in segments for index in segment.args]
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
    shape = gather.result.shape
    patterns = {number: pattern_of(index, axis - len(shape), shape[axis]) for number, index in enumerate(gather.args)}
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
    axes = range(len(tile.shape))
    for axis in axes:
        if changing := _changing(gather, axis):
            sweep = _sweep(changing)
            if sweep is None:
                return None
            sweeps[axis] = sweep
    extents = {sweep.axis: tile.shape[axis] // sweep.times for axis, sweep in sweeps.items()}
    repeated = [Repeat(axis, sweep.times) for axis, sweep in sweeps.items() if sweep.times > 1]
    if len(extents) < len(sweeps) or len(repeated) > 1 or (repeated and not may_repeat):
        return None

    corner = Lines(tile, 0, written, gather.position)
    starts = [corner.first_element(index) for index in gather.args]
    window = Window(array, tuple(extents.get(axis) for axis in range(len(starts))))
    load = Op("load", starts, [Value(tile.dtype, window.shape)], gather.position, {"window": window}, role=build.role)
    _align_start(corner.build, load, program)
    if repeated and copy_engine_obstacle(load, program):
        return None
    build.ops += [*corner.ops, load]

    loaded = load.result if list(extents) == sorted(extents) else build.transpose(load.result)
    if not sweeps:
        return loaded
    shape = tuple(tile.shape[axis] if axis in sweeps else 1 for axis in axes)
    if repeated and len(sweeps) == 1:  # a vector is repeated as it lies in the scratchpad, with its one axis
        loaded = build.value("repeat", [loaded], tile.dtype, (math.prod(shape),), repeat=repeated[0]._replace(axis=0))
    elif repeated:
        loaded = build.value("repeat", [loaded], tile.dtype, shape, repeat=repeated[0])
    return build.reshape(loaded, shape)


def _as_stripes(build: Builder, gather: Op, written: set[Array], *, may_repeat: bool) -> Value | None:
    """Builds gathers of the few columns or rows that a matrix repeats, and the tile of those. It may return None."""
    tile = gather.result
    if not is_matrix(tile):
        return None
    for across in 1, 0:
        if not _changing(gather, across):
            return _stripe(build, gather, written, across, 0)
    for across in (1, 0) if may_repeat else ():
        times = repeats(gather, across - 2)
        if times >= _NARROWEST_STRIPE and tile.shape[across] <= _MOST_STRIPES * times:
            stripes = [_stripe(build, gather, written, across, at) for at in range(0, tile.shape[across], times)]
            return build.value("stripes", stripes, tile.dtype, tile.shape, repeat=Repeat(across, times))
    return None


def _thinned(build: Builder, gather: Op, program: Program, written: set[Array]) -> Value | None:
    """Builds a gather that has each repeated element once, and the repeat of it, if that can be fetched as rows."""
    tile, array = gather.result, gather.attrs["array"]
    for across in 1, 0:
        times = repeats(gather, across - 2)
        if times == 1 or tile.size < times * WORTH_STREAMING or chunk_obstacle(array):
            continue
        lines = Chunks(tile, 1 - across, written, gather.position, times)
        indices = [lines.of(index).first for index in gather.args]
        if lines.chunks % (CHUNK_BYTES // array.dtype.itemsize) == 0 and name_chunks(indices, array, -1, program):
            build.ops += lines.ops
            thin = build.value("gather", indices, tile.dtype, (lines.count, lines.chunks), array=array)
            thin = thin if across == 1 else build.transpose(thin)
            return build.value("repeat", [thin], tile.dtype, tile.shape, repeat=Repeat(across, times))
    return None


def name_chunks(indices: Sequence[Value], array: Array, axis: int, program: Program) -> bool:
    """Whether these indices name 16 aligned bytes at a time, along an axis of their tile that counts from the end.

    Any beyond the array's own need only be the same throughout each chunk.
    """
    inner, chunk = array.storage().inner, CHUNK_BYTES // array.dtype.itemsize
    for number, tile in enumerate(indices):
        pattern = pattern_of(tile, axis, chunk, program.arrays)
        if pattern is None:
            return False
        is_one_piece = pattern.counts_up and pattern.is_aligned(chunk) if number == inner else pattern.is_uniform
        if not is_one_piece:
            return False
    return True


def _stripe(build: Builder, gather: Op, written: set[Array], across: int, at: int) -> Value:
    """Builds a gather of the one column or row of a matrix that has this coordinate along the axis `across`."""
    lines = Lines(gather.result, 1 - across, written, gather.position)
    indices = [lines.column(index, at) for index in gather.args]
    build.ops += lines.ops
    vector = build.value("gather", indices, gather.result.dtype, (lines.count,), **gather.attrs)
    vector.name = gather.result.name
    return build.reshape(vector, (lines.count, 1) if across == 1 else (1, lines.count))
