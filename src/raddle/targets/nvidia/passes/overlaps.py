"""Takes an operand from another that holds all its elements, so that they are fetched once.

It assumes only that `expand` has run. It guarantees the same results.

Latent attention's values are the first columns of its keys. A loop may well load both, which would double its traffic
and leave no room for spare slots. A product can read a slice where it lies, so one tile serves for the two.

    k = load cache[., 64, 576] page, 0, 0       =>      k = load cache[., 64, 576] page, 0, 0
    v = load cache[., 64, 512] page, 0, 0               v = slice k[:, :512]

The tiles may be gathered, one may be the other way round, and both may be converted, scaled or masked alike.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Set
from typing import NamedTuple

from raddle.analysis.values import is_matrix, literal_of, viewed
from raddle.ir.arrays import Array
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead, substitute
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.segments import segments_of
from raddle.ir.types import HALVES, int32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.place.slices import SLICE_STEP
from raddle.targets.target import Target


class _Stretch(NamedTuple):
    """Says that along one axis, a matrix has a range of its array's indices that is known at compile time."""

    tile: Value
    axis: int
    start: int
    recipe: Hashable  # all else that decides its elements. Two that have the same agree wherever they overlap

    @property
    def extent(self) -> int:
        """How many elements lie along the axis."""
        return self.tile.shape[self.axis]

    def holds(self, other: "_Stretch") -> bool:
        """Whether another with the same recipe is a part of this one that a product can read in place."""
        offset = other.start - self.start
        return 0 <= offset <= self.extent - other.extent and offset % SLICE_STEP == 0


@compiler_pass(needs=[Fact.EXPANDED], before=[Fact.ROWS_FOUND], gives=[])
def share_loads(program: Program, schedule: Schedule, target: Target) -> None:
    """Replaces each such operand with a slice, unless the schedule has products read no slices in place."""
    products = [op for op in program.find("dot") if all(map(is_matrix, op.args))]
    operands = {viewed(arg) for op in products for arg in op.args if arg.dtype in HALVES}
    if schedule.compact is False or len(operands) < 2:
        return
    written = program.written
    stretches = _Finder(program.body, written).stretches
    replaced: set[Value] = set()
    for block in program.body.blocks():
        own = [each for op in block.ops for tile in op.results if tile in operands for each in stretches[tile]]
        for whole, part in _overlaps(own):
            is_open = replaced.isdisjoint((whole.tile, part.tile))
            if is_open and _move_before(block, whole.tile.source, part.tile.source, written):
                # It is replaced at once, so that the slice moves with any op that needs it.
                substitute(block, {part.tile: _slice(block, whole, part)})
                replaced.add(part.tile)
    if replaced:
        remove_dead(program.body)


def _overlaps(stretches: list[_Stretch]) -> Iterator[tuple[_Stretch, _Stretch]]:
    """Each stretch that another holds, after the widest that does. Mere repeats are left to `simplify`."""
    wholes: defaultdict[Hashable, list[_Stretch]] = defaultdict(list)
    for part in sorted(stretches, key=lambda stretch: -stretch.extent):
        whole = next((whole for whole in wholes[part.recipe] if whole.holds(part)), None)
        if whole is None:
            wholes[part.recipe].append(part)
        elif (whole.extent, whole.axis) != (part.extent, part.axis):
            yield whole, part


def _move_before(block: Block, op: Op, other: Op, written: Set[Array]) -> bool:
    """Makes sure that an op of the block comes before another, with all that it needs. Returns whether it could."""
    at = block.ops.index(other)
    moved = {op}
    for later in reversed(block.ops[at:]):
        if later in moved:
            if later is other or not _is_pure(later, written):
                return False
            moved.update(arg.op for arg in later.args if arg.op)
    block.ops[at:] = sorted(block.ops[at:], key=lambda later: later not in moved)
    return True


def _slice(block: Block, whole: _Stretch, part: _Stretch) -> Value:
    """Builds the part from the whole, just after the op that made it."""
    op = part.tile.source
    build = Builder([], op.position)
    tile = whole.tile
    if part.extent < whole.extent:
        shape = part.tile.shape if part.axis == whole.axis else part.tile.shape[::-1]
        tile = build.value("slice", [tile], tile.dtype, shape, axis=whole.axis, start=part.start - whole.start)
    if part.axis != whole.axis:
        tile = build.transpose(tile)
    tile.name = part.tile.name
    after = block.ops.index(op) + 1
    block.ops[after:after] = build.ops
    return tile


def _is_pure(op: Op, written: Set[Array]) -> bool:
    """Whether the op gives the same result wherever it runs, and the user has not pinned it."""
    if op.role:
        return False
    if op.kind in ("load", "gather"):
        return (op.attrs["window"].array if op.kind == "load" else op.attrs["array"]) not in written
    return KINDS[op.kind].meaning is not None


def _is_uniform(value: Value, axis: int) -> bool:
    """Whether an operand of an op on matrices is the same all along this axis."""
    return not value.shape or (len(value.shape) == 2 and value.shape[axis] == 1)


def _first_of_run(index: Value, extent: int) -> int | None:
    """The first of some indices, if they are `rd.arange(extent)` plus a constant and none wraps."""
    start = 0
    while index.size == extent and index.dtype == int32 and abs(start) < 2**30:
        if index.kind == "arange":
            return start
        if index.kind in ("reshape", "transpose"):
            index = index.source.args[0]
        elif index.kind == "add":
            constant, index = sorted(index.source.args, key=lambda term: literal_of(term) is None)
            if literal_of(constant) is None:
                return None
            start += int(literal_of(constant))
        else:
            return None
    return None


class _Finder:
    """Goes through a program in order, and finds the stretches of its matrices."""

    def __init__(self, body: Block, written: Set[Array]) -> None:
        self.stretches: defaultdict[Value, list[_Stretch]] = defaultdict(list)
        self._numbers: dict[Hashable, int] = {}  # for each way to compute something
        self._keys: dict[Value, Hashable] = {}  # equal for scalars and vectors that have the same elements in order
        for op in body.walk():
            if not _is_pure(op, written):
                continue
            if is_matrix(op.result):
                self.stretches[op.result] = list(self._stretches_of(op))
            else:
                self._keys[op.result] = self._key_of_result(op)

    def _key(self, value: Value) -> Hashable:
        """A key that is equal for two scalars, rows or columns only if their elements are."""
        return self._keys.get(value, value.identity)

    def _number(self, *description: Hashable) -> int:
        """A short stand-in for a description, so that keys do not nest."""
        return self._numbers.setdefault(description, len(self._numbers))

    def _key_of_result(self, op: Op) -> Hashable:
        """The key of a scalar or a vector."""
        if op.kind in VIEWS and op.args[0].size == op.result.size:
            return self._key(op.args[0])
        if op.kind in ("load", "gather", "arange", "convert") or KINDS[op.kind].elementwise:
            return self._number(op.kind, op.result.dtype, op.result.size, *op.attrs.values(), *map(self._key, op.args))
        return op.result

    def _stretches_of(self, op: Op) -> Iterator[_Stretch]:
        """Those of the matrix that an op makes."""
        if op.kind == "load":
            yield from self._of_load(op)
        elif op.kind == "transpose":
            yield from (each._replace(tile=op.result, axis=1 - each.axis) for each in self.stretches[op.args[0]])
        elif op.kind in ("gather", "convert") or KINDS[op.kind].elementwise:
            for axis in 0, 1:
                yield from self._along(op, axis)

    def _of_load(self, load: Op) -> Iterator[_Stretch]:
        """A stretch for each axis of the tile whose start is a constant."""
        window, segments = load.attrs["window"], segments_of(load)
        for axis, along in enumerate(window.axes):
            start, *other_starts = {segment.args[along].literal for segment in segments}
            runs_across_segments = window.is_joined and axis == 0
            if start is not None and not other_starts and not runs_across_segments:
                others = [self._key(arg) for each in segments for place, arg in enumerate(each.args) if place != along]
                across = window.axes[1 - axis], window.shape[1 - axis]
                recipe = self._number("load", window.array, window.clipped, along, across, *others)
                yield _Stretch(load.result, axis, int(start), recipe)

    def _along(self, op: Op, axis: int) -> Iterator[_Stretch]:
        """The stretch of a gather or an elementwise op, if just one of its operands changes along this axis."""
        changing = [place for place, arg in enumerate(op.args) if not _is_uniform(arg, axis)]
        if len(changing) != 1:
            return
        (place,), tile = changing, op.result
        others = [self._key(arg) for number, arg in enumerate(op.args) if number != place]
        step = op.kind, tile.dtype, tile.shape[1 - axis], place, *op.attrs.values(), *others
        if op.kind != "gather":
            for each in self.stretches[op.args[place]]:
                if each.axis == axis:
                    yield _Stretch(tile, axis, each.start, self._number(each.recipe, *step))
        elif (start := _first_of_run(op.args[place], tile.shape[axis])) is not None:
            yield _Stretch(tile, axis, start, self._number(*step))
