"""Writes in simpler ops what no target computes directly.

It takes any traced program. It leaves no tile of more than two axes (`matrices.py`), no `take` that a load could do
instead (`pulling.py`), no running sum that is too long for a warp (`long_sums.py`), and no `inverse_lower`.

A triangular inverse becomes products, by block substitution. If X inverts the diagonal blocks of size b, then -X L X
has the lower left quarters of those of size 2b. Unlike a series in powers of L, this stays bounded. Where the size
allows, each warp starts from a block that it inverts by itself.

    y = inverse_lower l     =>      x = invert_blocks -l
                                    x = where(quarters of size 16, x @ -l @ x, x)
                                    y = where(quarters of size 32, x @ -l @ x, x)
"""

from raddle.ir.build import Builder
from raddle.ir.core import Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.facts import Fact
from raddle.ir.types import float16, float32, int32
from raddle.passes.manager import compiler_pass
from raddle.passes.prepare.long_sums import cut_long_sums
from raddle.passes.prepare.matrices import hold_as_matrices
from raddle.passes.prepare.pulling import pull_takes
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(gives=[Fact.EXPANDED])
def expand(program: Program, schedule: Schedule, target: Target) -> None:
    """Replaces tiles of many axes, and each `inverse_lower`, with ops that the target can compute."""
    if target.holds_tiles_in_registers:
        cut_long_sums(program)
    if any(op.kind == "take" or any(len(value.shape) > 2 for value in op.results) for op in program.body.walk()):
        remove_dead(program.body)  # so that a kernel is refused only for what it needs
        hold_as_matrices(program)
        remove_dead(program.body)
        pull_takes(program)
    replaced = {}
    for op, build in rebuild(program.body):
        if op.kind == "inverse_lower":
            inverse = _inverse_lower(build, op.args[0], target.matrix.rows_per_warp)
            inverse.name = op.result.name
            replaced[op.result] = inverse
        else:
            build.ops.append(op)
    substitute(program.body, replaced)


class _Masks:
    """Builds masks for a square tile that is cut into square blocks."""

    def __init__(self, build: Builder, size: int) -> None:
        self.build = build
        indices = build.value("arange", [], int32, (size,))
        self.rows = build.reshape(indices, (size, 1))
        self.columns = build.reshape(indices, (1, size))

    def below_diagonal(self, block_size: int) -> Value:
        """True in the blocks of this size that lie below the diagonal."""
        return self._compare("lt", block_size)

    def on_diagonal(self, block_size: int) -> Value:
        """True in the blocks of this size that lie on the diagonal."""
        return self._compare("eq", block_size)

    def _compare(self, kind: str, block_size: int) -> Value:
        """Compares the column of each element's block with its row."""
        build = self.build
        return build(kind, build("floordiv", self.columns, block_size), build("floordiv", self.rows, block_size))


def _inverse_lower(build: Builder, lower: Value, rows_per_warp: int | None) -> Value:
    """Builds the inverse of the identity plus what is below the diagonal of `lower`. It works in float16."""
    size, zero = lower.shape[0], literal(0, float16)
    masks = _Masks(build, size)
    negated = build.convert(build("neg", lower), float16)

    # `inverse` has the inverses of the diagonal blocks of `block_size`, and `below` has what is left to take in.
    if rows_per_warp is not None and size % rows_per_warp == 0:
        block_size = rows_per_warp
        below = build("where", masks.below_diagonal(block_size), negated, zero)
        inverse = build.value("invert_blocks", [negated], float16, lower.shape, block_size=block_size)
    else:  # the inverse of [[1, 0], [l, 1]] is [[1, 0], [-l, 1]]
        block_size = 2
        below = build("where", masks.below_diagonal(1), negated, zero)
        diagonal = masks.on_diagonal(1)
        corners = build("where", masks.on_diagonal(block_size), below, zero)
        inverse = build("where", diagonal, literal(1, float16), corners)
    below.name = "lower"

    while block_size < size:
        inverse.name = "inverse"
        quarters = build("and", masks.below_diagonal(block_size), masks.on_diagonal(2 * block_size))
        new_quarters = _product(build, _product(build, inverse, below), inverse)
        inverse = build("where", quarters, new_quarters, inverse)
        block_size *= 2
    return build.convert(inverse, float32)


def _product(build: Builder, left: Value, right: Value) -> Value:
    """Builds the product of two square tiles, rounded to float16."""
    return build.convert(build.value("dot", [left, right], float32, left.shape), float16)
