"""The step of `place` that finds the slices which products can read where they lie, with no copy.

A descriptor can point into a tile in shared memory, if the part starts where the tile's swizzle does.

    kv = load@loader ..
    v = slice kv[:, 256:512]        v stays in the slot of kv
    y = dot p, v
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import users
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.passes.place.stashes import is_shared

SLICE_STEP = 64  # elements, at whose multiples a panel starts however a 16-bit tile lies


class _Reader(NamedTuple):
    """A product that takes a slice, or a view of it, as an operand."""

    is_left: bool  # for the matrix unit
    sums_sliced_axis: bool


def slices_read_in_place(body: Block, matrix: MatrixInstruction) -> set[Op]:
    """Returns the slices that are to stay in shared memory: those that products take, and all can find there.

    A left operand is better off in registers, so it counts only if the whole is in shared memory anyway.
    """
    uses = users(body)
    found = set()
    for op in body.walk():
        if op.kind != "slice":
            continue
        readers = list(_readers(op.result, op.attrs["axis"], uses))
        is_wanted_there = any(is_shared(op.result) or not reader.is_left for reader in readers)
        steps = [matrix.depth(op.result.dtype) if reader.sums_sliced_axis else SLICE_STEP for reader in readers]
        if is_wanted_there and all(op.attrs["start"] % step == 0 for step in steps):
            found.add(op)
    return found


def _readers(tile: Value, axis: int, uses: Mapping[Value, list[Op]]) -> Iterator[_Reader]:
    """The products that take the tile or a view of it. `axis` is the one of the tile that was sliced."""
    for user in uses[tile]:
        if user.kind == "transpose":
            yield from _readers(user.result, 1 - axis, uses)
        elif user.kind == "slice":
            yield from _readers(user.result, axis, uses)
        elif user.kind == "dot":
            for which, operand in enumerate(user.args[:2]):
                if operand is tile:
                    yield _Reader(is_left=which == user.left, sums_sliced_axis=axis != which)
