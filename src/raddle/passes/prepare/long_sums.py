"""A step of `expand`: cuts the running sum of a long row into pieces, so that all of a role's warps share the work.

A running sum is done within a warp. So the pieces become the rows of a matrix, which the warps share out.

    y = cumsum x        =>      pieces = x as rows of 256
                                y = cumsum pieces, plus the sum of all the pieces before each
"""

from raddle.ir import takes
from raddle.ir.build import Builder
from raddle.ir.core import Program, Value, literal
from raddle.ir.edit import rebuild, substitute
from raddle.ir.offsets import ANY
from raddle.ir.types import Shape, cdiv

_PIECE = 256  # elements, of which each lane of a warp has a run
_SHORTEST = 8 * _PIECE  # that is worth cutting
_MOST_ROWS = 7  # with more, each warp has rows of its own


def cut_long_sums(program: Program) -> None:
    """Rewrites each running sum along the last axis of a few long rows."""
    replaced = {}
    for op, build in rebuild(program.body):
        if op.kind == "cumsum" and _has_few_long_rows(op.result, op.attrs["axis"]):
            replaced[op.result] = _in_pieces(build, op.args[0])
            replaced[op.result].name = op.result.name
        else:
            build.ops.append(op)
    substitute(program.body, replaced)


def _has_few_long_rows(tile: Value, axis: int) -> bool:
    """Whether the axis is the last, and warps would have to share the rows along it."""
    return axis == len(tile.shape) - 1 and tile.shape[axis] >= max(_SHORTEST, tile.size / _MOST_ROWS)


def _in_pieces(build: Builder, tile: Value) -> Value:
    """Builds the running sums."""

    def reshaped(value: Value, shape: Shape) -> Value:
        return takes.take(build, value, takes.in_order(shape))

    def summed(kind: str, value: Value, columns: int) -> Value:
        return build.value(kind, [value], value.dtype, (value.shape[0], columns), axis=1)

    length = tile.shape[-1]
    rows, count = tile.size // length, cdiv(length, _PIECE)
    whole = reshaped(tile, (rows, length))
    if padding := count * _PIECE - length:
        whole = takes.concatenated(build, [whole, build.reshape(literal(0, tile.dtype), (rows, padding))], 1)
    pieces = reshaped(whole, (rows * count, _PIECE))

    through = summed("cumsum", reshaped(summed("sum", pieces, 1), (rows, count)), count)
    before = takes.take(build, through, takes.along(through.shape, 1, [ANY, *range(count - 1)]))
    before = build("where", build("lt", 0, takes.coordinates(build, before.shape, 1)), before, literal(0, tile.dtype))
    sums = build("add", summed("cumsum", pieces, _PIECE), reshaped(before, (rows * count, 1)))
    kept = takes.along((rows, count * _PIECE), 1, range(length))
    return build.reshape(takes.take(build, sums, kept), tile.shape)
