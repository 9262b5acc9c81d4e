"""Writes a triangular inverse in terms of products, by block substitution.

If X inverts the diagonal blocks of size b, then -X L X has the lower left quarters of those of size 2b. Unlike a series
in powers of L, this stays bounded. Where the size allows, each warp starts from a block that it inverts by itself.

    y = inverse_lower l     =>      x = invert_blocks -l
                                    x = where(quarters of size 16, x @ -l @ x, x)
                                    y = where(quarters of size 32, x @ -l @ x, x)
"""

from raddle.ir.build import Builder
from raddle.ir.core import Program, Value, literal
from raddle.ir.edit import rebuild, substitute
from raddle.ir.facts import Fact
from raddle.ir.layouts import WARP_ROWS
from raddle.ir.types import float16, float32, int32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(gives=[Fact.EXPANDED])
def expand(program: Program, schedule: Schedule, target: Target) -> None:
    replaced = {}
    for op, build in rebuild(program.body):
        if op.kind == "inverse_lower":
            replaced[op.result] = _inverse_lower(build, op.args[0], by_warps=target.matrix.rows_per_warp is not None)
            replaced[op.result].name = op.result.name
        else:
            build.ops.append(op)
    substitute(program.body, replaced)


def _inverse_lower(build: Builder, lower: Value, by_warps: bool) -> Value:
    size, zero = lower.shape[0], literal(0, float16)
    indices = build.value("arange", [], int32, (size,))
    i, j = build.reshape(indices, (size, 1)), build.reshape(indices, (1, size))

    def compared(kind: str, block: int) -> Value:
        return build(kind, build("floordiv", j, block), build("floordiv", i, block))

    def product(a: Value, b: Value) -> Value:
        return build.convert(build.value("dot", [a, b], float32, lower.shape), float16)

    negated, block = build.convert(build("neg", lower), float16), WARP_ROWS if by_warps and size % WARP_ROWS == 0 else 1
    below = build("where", compared("lt", block), negated, zero)
    below.name = "lower"
    if block == WARP_ROWS:
        inverse = build.value("invert_blocks", [negated], float16, lower.shape)
    else:
        inverse = build("where", compared("eq", 1), literal(1, float16), build("where", compared("eq", 2), below, zero))
        block = 2
    while block < size:
        inverse.name = "inverse"
        quarters = build("and", compared("lt", block), compared("eq", 2 * block))
        inverse, block = build("where", quarters, product(product(inverse, below), inverse), inverse), 2 * block
    return build.convert(inverse, float32)
