"""The addresses and bounds of arrays, and the loads that each thread does for itself, without TMA.

What lies outside an array is loaded as 0. A thread moves a run of neighbours at a time if the
window is aligned and lies inside the array along the contiguous axis. That is known only as the kernel runs, so the
text has a second branch that moves one element at a time.
"""

import math
from collections.abc import Sequence

from raddle.ir.arrays import Array
from raddle.ir.core import Op, Value
from raddle.ir.layouts import Scratch, dense_strides
from raddle.ir.segments import segments_of
from raddle.ir.types import HALVES, Shape, cdiv
from raddle.machines.hopper import WARP_LANES
from raddle.targets.emit.arrays import WindowAccess, bounds_tests, strided_terms
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.parameters import Parameter
from raddle.targets.nvidia.emit.runs import Runs, decoded, run_width, stored_type
from raddle.targets.nvidia.emit.writer import Writer, all_of
from raddle.targets.nvidia.gathering import Blocks, blocks_of

_BATCH = 8  # loads that each thread of a copying role has in flight


def pointer_of(w: Writer, array: Array) -> str:
    """Returns the parameter that points at an array's first element."""
    return w.parameter(Parameter("pointer", array.index), f"{stored_type(array.dtype)}*", array.name)


def stride_of(w: Writer, array: Array, axis: int) -> str:
    """Returns the stride of an axis, in elements. That of the contiguous axis needs no parameter."""
    if axis == array.storage().inner:
        return "1ll"
    return _stride_parameter(w, array, axis)


def _stride_parameter(w: Writer, array: Array, axis: int) -> str:
    """Returns the parameter that holds the stride of an axis."""
    return w.parameter(Parameter("stride", array.index, axis), "i64", f"{array.name}_stride{axis}")


class Access(WindowAccess):
    """The addresses and the bounds of a load, store or copy. Making one declares `origin`, its first element."""

    unsigned_type = "u32"

    def __init__(self, w: Writer, op: Op) -> None:
        self.w = w
        self._is_abreast = "abreast" in op.attrs or "entry" in op.attrs
        super().__init__(op, w.name)
        self.stored_type = stored_type(self.array.dtype)
        pointer = pointer_of(w, self.array)
        if entry := op.attrs.get("entry"):  # the CUDA compiler then sees that its neighbours have the same first term
            first = self.address(pointer, [*self.starts[:-1], f"sub({self.starts[-1]}, {entry})"])
            origin = f"({first}) + {entry} * {self.strides[-1]}"
        else:
            origin = self.address(pointer, self.starts)
        w.line(f"{self.stored_type}* const origin = {origin};")

    def clipped_end(self, size: str, stop: str) -> str:
        return f"max(0, min({size}, {stop}))"

    def index(self, start: str, offset: str | None) -> str:
        return f"{start} + {offset or 0}"

    def stride(self, axis: int) -> str:
        """Asks how the array lies only where that pays, since the plan then depends on the answer."""
        if axis in self.axes or self._is_abreast:
            return stride_of(self.w, self.array, axis)
        return _stride_parameter(self.w, self.array, axis)

    def at(self, coordinates: Sequence[str]) -> str:
        """Returns the address of the element at these coordinates of the tile."""
        return " + ".join(["origin", *self.offset_terms(coordinates)])

    def of_element(self, tile: Value, index: Sequence[str]) -> str:
        """Returns the address of one of a thread's elements.

        It is counted from the thread's first, so that the rest of the sum is the same for all threads.
        """
        first = self.at(self.w.first_coordinates(tile))
        return " + ".join([f"({first})", *self.offset_terms(self.w.steps(tile, *index))])

    def exists(self, coordinates: Sequence[str]) -> list[str]:
        """Returns the conditions for the element at these coordinates to lie inside the array."""
        return self.bounds(self.indices(coordinates))

    def can_move(self, tile: Value, index: Sequence[str], known_axis: int | None = None) -> list[str]:
        """Returns the conditions for one of a thread's elements to lie inside the array, and not to be padding.

        Along `known_axis` of the tile, the window is known to lie inside the array.
        """
        skipping = [] if known_axis is None else [self.axes[known_axis]]
        indices = self.indices(self.w.coordinates(tile, *index))
        return self.bounds(indices, skipping) + self.w.inside(tile, *index)

    def suits_runs(self, axis: int, width: int) -> str:
        """Returns the condition for the window to lie inside the array along an axis of the tile, and to be aligned."""
        start, end = self.starts[self.axes[axis]], self.ends[self.axes[axis]]
        return f"{start} >= 0 && {start} % {width} == 0 && {start} <= {end} - {self.window.shape[axis]}"

    def lies_inside(self) -> str:
        """Returns the condition for the whole window to lie inside the array."""
        spans = zip(self.starts, self.ends, self.window.extents)
        return all_of([f"{start} >= 0 && {start} <= {end} - {extent or 1}" for start, end, extent in spans])

    def value_or_zero(self, address: str, conditions: list[str]) -> str:
        """Returns an expression for the element at an address, as it is stored, or for 0 if a condition fails."""
        return f"{all_of(conditions)} ? *({address}) : {self.stored_type}()"


def axis_of_runs(op: Op, tile: Value) -> int | None:
    """Returns the axis of the tile along which a thread can move several elements at once, if there is one."""
    window = op.attrs["window"]
    for axis in range(len(tile.shape)):
        if run_width(tile, axis) > 1:
            storage = window.array.storage()
            return axis if storage.aligned and storage.inner == window.axes[axis] else None
    return None


def load(w: Writer, op: Op) -> None:
    """Writes the load of a scalar, or of a tile into registers."""
    value = op.result
    w.line(f"{w.declaration(value)};")
    with w.block(""):
        access = Access(w, op)
        if not value.shape:
            stored = f"({access.value_or_zero('origin', access.exists([]))})"
            w.line(f"{w.name(value)} = {w.as_uniform(decoded(stored, value.dtype), value.dtype)};")
        elif (axis := axis_of_runs(op, value)) is None:
            w.line(_loading_elements(w, access, value))
        else:
            _load_runs(w, access, value, axis)
            w.line(f"else {{ {_loading_elements(w, access, value)} }}")


def _load_runs(w: Writer, access: Access, tile: Value, axis: int) -> None:
    """Writes the branch that loads runs along this axis."""
    width = run_width(tile, axis)
    runs = Runs(tile, width)
    with w.block(f"if ({access.suits_runs(axis, width)})"):
        conditions = access.can_move(tile, runs.index, known_axis=axis)
        runs.load(w, f"*({runs.vector_type}*)({access.of_element(tile, runs.index)})", conditions)


def _loading_elements(w: Writer, access: Access, tile: Value) -> str:
    """Returns a statement that loads a tile one element at a time."""

    def stored(*index: str) -> str:
        conditions = access.can_move(tile, index)
        return f"({access.value_or_zero(access.of_element(tile, index), conditions)})"

    if tile.dtype not in HALVES:
        return w.filling(tile, lambda *index: decoded(stored(*index), tile.dtype))
    # The bits of two 16-bit floats go into one word as they are.
    array = ThreadArray(tile)
    low, high = stored(*array.outer, "(2 * c)"), stored(*array.outer, "(2 * c + 1)")
    return w.filling_words(tile, f"{low} | (2 * c + 1 < {array.columns} ? (u32){high} << 16 : 0)")


def gather(w: Writer, op: Op) -> None:
    """Writes a load whose indices are tiles. Neighbours that come from one block of the array share a load."""
    array, dtype = op.attrs["array"], op.result.dtype
    if blocks := blocks_of(op):
        _gather_blocks(w, op, blocks)
        return
    pointer = pointer_of(w, array)
    strides = [stride_of(w, array, axis) for axis in range(len(op.args))]

    def element(*index: str) -> str:
        exists, offset = place_in_array(w, array, [w.element(arg, *index) for arg in op.args], strides)
        return decoded(f"({exists} ? {pointer}[{offset}] : {stored_type(dtype)}())", dtype)

    w.define(op.result, element)


def place_in_array(w: Writer, array: Array, indices: list[str], strides: list[str]) -> tuple[str, str]:
    """Returns the condition that the element with these indices exists, and its offset."""
    sizes = [w.name(size) for size in array.sizes]
    return all_of(bounds_tests(indices, sizes, Access.unsigned_type)), " + ".join(strided_terms(indices, strides))


def _gather_blocks(w: Writer, op: Op, blocks: Blocks) -> None:
    """Writes a gather that loads a block for each run, and then picks the run's elements out of that."""
    array, tile, width = op.attrs["array"], op.result, len(blocks.picks)
    own = ThreadArray(tile)
    first = (*own.outer, f"j * {width}")
    indices = [w.element(arg, *first) for arg in op.args]
    if blocks.size > 1:
        inner = array.storage().inner
        assert inner is not None
        indices[inner] = f"sub({indices[inner]}, {blocks.picks[0]})"
    exists, offset = place_in_array(w, array, indices, [stride_of(w, array, axis) for axis in range(len(indices))])
    if (tile.shape[0] if tile.registers.is_innermost(tile.shape, 0) else tile.shape[-1]) == width:
        # The pattern of a single run need not hold in the padding, whose blocks may then be misaligned.
        exists = all_of([exists, *w.inside(tile, *first)])

    is_paired = tile.dtype in HALVES and blocks.size > 1
    block_type = (
        f"Vector<u32, {blocks.size // 2}>" if is_paired else f"Vector<{stored_type(tile.dtype)}, {blocks.size}>"
    )
    loaded, picks = w.fresh("blocks"), w.fresh("picks")
    w.line(f"{block_type} {loaded}[{own.rows}][{own.columns // width}] = {{}};")
    fetch = f"{loaded}[{own.row}][j] = *({block_type}*)({pointer_of(w, array)} + {offset});"
    w.line(f"{own.each_row} EACH(j, {own.columns // width}) if ({exists}) {fetch}")
    w.line(f"constexpr int {picks}[] = {{{', '.join(map(str, blocks.picks))}}};")

    def block(column: str) -> str:
        return f"{loaded}[{own.row}][{column} / {width}]"

    def pick(column: str) -> str:
        return f"{picks}[{column} % {width}]"

    if tile.dtype not in HALVES:
        w.define(tile, lambda *index: decoded(f"{block(index[-1])}.at[{pick(index[-1])}]", tile.dtype))
        return
    # The bits of two 16-bit floats go into one word as they are.
    low, high = "(2 * c)", "(2 * c + 1)"
    words = ", ".join(f"{block(column)}.at[{pick(column)} / 2]" for column in (low, high))
    selector = f"0x5410 + {pick(low)} % 2 * 0x22 + {pick(high)} % 2 * 0x2200"
    w.line(f"{w.declaration(tile)}; {w.filling_words(tile, f'__byte_perm({words}, {selector})')}")


def copy(w: Writer, op: Op) -> None:
    """Writes a copy into shared memory by plain loads.

    The role's threads share out the elements in the order in which they lie in the array. Each thread loads a batch of
    them, and then writes the batch.
    """
    for number, segment in enumerate(segments_of(op)):
        _copy_segment(w, segment, op.args[1], top=number * segment.attrs["window"].shape[0])


def _copy_segment(w: Writer, op: Op, tile: Value, top: int) -> None:
    """Writes the copy of a window that is not joined, into the tile's rows from `top` on."""
    shape, threads = op.attrs["window"].shape, WARP_LANES * w.role.warps
    size = math.prod(shape)
    number = f"const u32 i = (batch * {_BATCH} + j) * {threads} + warp * {WARP_LANES} + lane;"
    coordinates = _coordinates_of_number(tile.scratch, shape)
    in_tile = [f"{top} + {coordinates[0]}", *coordinates[1:]] if top else coordinates
    batches = cdiv(size, threads * _BATCH)
    with w.block(""):
        access = Access(w, op)
        with w.block(f'_Pragma("unroll 1") for (u32 batch = 0; batch < {batches}; ++batch)'):
            is_real = f"i < {size}"
            element = access.value_or_zero(access.at(coordinates), [is_real, *access.exists(coordinates)])
            w.line(f"{access.stored_type} v[{_BATCH}];")
            w.line(f"EACH(j, {_BATCH}) {{ {number} v[j] = {element}; }}")
            target = w.shared_reference(tile, access.stored_type, in_tile)
            w.line(f"EACH(j, {_BATCH}) {{ {number} if ({is_real}) {target} = v[j]; }}")


def _coordinates_of_number(layout: Scratch, shape: Shape) -> list[str]:
    """Returns the coordinates of element number `i` of a tile in shared memory, counting in the stored order."""
    extents = layout.extents(shape)
    stored = []
    for position, (extent, stride) in enumerate(zip(extents, dense_strides(extents))):
        text = "i"
        if position < len(extents) - 1:
            text += f" / {stride}"
        if position > 0:
            text += f" % {extent}"
        stored.append(f"(int)({text})")
    return layout.in_tile_order(shape, stored)
