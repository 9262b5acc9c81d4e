"""Writes the ops that the hardware lacks in terms of those that it has.

    y = cumsum x        =>      y = sum(where(i >= j, x[j], 0), over j)

An inverse comes by block substitution. If X inverts the diagonal blocks of size b, then X - mask(X L) X inverts those
of size 2b, where the mask keeps the lower left quarter of each. Unlike a series in powers of L, this stays bounded.
"""

from raddle.errors import CompileError
from raddle.ir.build import Builder
from raddle.ir.core import Op, Program, Value, literal
from raddle.ir.edit import rebuild, substitute
from raddle.ir.types import float16, float32, int32
from raddle.machines import Machine
from raddle.passes.schedule import Schedule

_LONGEST_CUMSUM = 256


def expand(program: Program, schedule: Schedule, machine: Machine) -> None:
    replaced = {}
    for op, build in rebuild(program.body):
        if op.kind in _EXPANSIONS:
            replaced[op.result] = _EXPANSIONS[op.kind](build, op)
            replaced[op.result].name = replaced[op.result].name or op.result.name
        else:
            build.ops.append(op)
    substitute(program.body, replaced)


def _coordinates(build: Builder, size: int) -> tuple[Value, Value]:
    indices = build.value("arange", [], int32, (size,))
    return build.reshape(indices, (size, 1)), build.reshape(indices, (1, size))


def _cumsum(build: Builder, op: Op) -> Value:
    (x,), size = op.args, op.result.shape[op.attrs["axis"]]
    if size == 1:
        return x
    if x.size != size or size > _LONGEST_CUMSUM:
        raise CompileError(f"cumsum compiles for one row or column of up to {_LONGEST_CUMSUM} elements", op.position)
    i, j = _coordinates(build, size)
    row = build.reshape(build.reshape(x, (size,)), (1, size))
    terms = build("where", build("le", j, i), row, literal(0, x.dtype))
    return build.reshape(build.reshape(build.value("sum", [terms], x.dtype, (size, 1), axis=1), (size,)), x.shape)


def _inverse_lower(build: Builder, op: Op) -> Value:
    size, zero = op.result.shape[0], literal(0, float32)
    i, j = _coordinates(build, size)

    def masked(tile: Value, block: int) -> Value:
        return build("where", build("eq", build("floordiv", build("xor", i, j), block), 1), tile, zero)

    negated = build("where", build("lt", j, i), build("neg", op.args[0]), zero)
    inverse = build("where", build("eq", i, j), literal(1, float32), masked(negated, 1))
    negated = build.convert(negated, float16)
    for level in range(1, (size - 1).bit_length()):
        half = build.convert(inverse, float16)
        corners = masked(build.value("dot", [half, negated], float32, inverse.shape), 1 << level)
        inverse = build.value("dot", [build.convert(corners, float16), half, inverse], float32, inverse.shape)
    return inverse


_EXPANSIONS = {"cumsum": _cumsum, "inverse_lower": _inverse_lower}
