"""The step of `economise` that divides a product's tile by a row, a column or a scalar through one reciprocal.

The GPU divides by multiplying with a reciprocal anyway. But for each element it first scales both operands, in case
the divisor is so large or so small that its reciprocal is out of range. Here a warp skips that unless it has such a
divisor. So the quotients are those that the GPU would give.

    q = div a, d        =>      f = 1, or a power of 2 that brings d into range
                                q = mul (mul a, f), (div 1, (mul d, f))
"""

from raddle.analysis.flow import ancestors
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import rebuild
from raddle.ir.types import float32
from raddle.targets.nvidia.registers import elements_per_thread

_LARGEST_DIVISOR = 2.0**126  # whose reciprocal is a normal float32
_SHRINKING = 2.0**-2
_GROWING = 2.0**24
_LEAST_SHARERS = 8  # of a thread's elements that must have one factor


def divide_by_reciprocals(body: Block) -> None:
    """Rewrites the divisions in which many of a thread's elements share each divisor.

    It leaves those that lead to a maximum, since the simulator must find that equal to a quotient made elsewhere.
    """
    divisions = {op for op in body.walk() if op.kind == "div" and _shares_divisors(op)}
    if not divisions:
        return
    compared = ancestors(body, [arg for op in body.walk() if _meets_a_maximum(op) for arg in op.args])
    for op, build in rebuild(body):
        if op in divisions and op.result not in compared:
            _multiply_instead(build, op)
        build.ops.append(op)


def _meets_a_maximum(op: Op) -> bool:
    """Whether the op finds an extreme, or takes one away."""
    return op.kind in ("max", "min", "exponent") or "from_top" in op.attrs


def _shares_divisors(division: Op) -> bool:
    """Whether it divides a tile in the matrix unit's layout by far fewer numbers, which ptxas does not know."""
    tile, divisors = division.args
    if not tile.shape or tile.dtype != float32 or tile.shape != division.result.shape or divisors.literal is not None:
        return False
    return tile.registers.of_matrix_unit and shares_factors(tile, divisors)


def shares_factors(tile: Value, factors: Value) -> bool:
    """Whether a thread has so many elements for each factor that a test of the factors costs little beside them."""
    return elements_per_thread(tile) >= _LEAST_SHARERS * elements_per_thread(factors)


def _multiply_instead(build: Builder, division: Op) -> None:
    """Turns a division into a multiplication, and builds its operands."""
    tile, divisors = division.args

    def small(kind: str, *operands: Value | float) -> Value:
        """The result of an elementwise op that has the shape of the divisors."""
        result = build(kind, *(each if isinstance(each, Value) else literal(each, float32) for each in operands))
        result.place = divisors.place
        return result

    size = small("abs", divisors)
    factors = small("where", small("lt", size, 1 / _LARGEST_DIVISOR), _GROWING, 1)
    factors = small("where", small("lt", _LARGEST_DIVISOR, size), _SHRINKING, factors)
    reciprocals = small("div", 1, small("mul", divisors, factors))
    in_range = build.op("mul", [tile, factors], [tile.like()], skip_ones=True).result
    division.kind, division.args = "mul", [in_range, reciprocals]
