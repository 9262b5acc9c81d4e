"""`rd.derivative`: differentiates an elementwise function, by following each of its ops with that op's derivative.

A value's slope is its derivative by the function's argument. A value that does not depend on the argument has none.
"""

from collections.abc import Callable
from math import log, pi, sqrt
from typing import Any, TypeAlias, overload

from raddle.errors import CompileError
from raddle.ir.carrying import add_carried
from raddle.ir.core import Block, Op, Value
from raddle.ir.ops import KINDS, ROUNDINGS
from raddle.ir.types import FLOATS, float32
from raddle.language.context import current, refuse
from raddle.language.hooks import callee
from raddle.language.operands import as_value, broadcast
from raddle.language.scalars import Scalar
from raddle.language.tiles import Number, Operand, Tile, apply

_Slope: TypeAlias = Tile | float

# For each kind of op, its derivatives by each operand, from its result `y` and its operands.
_PARTIALS: dict[str, Callable[..., tuple[_Slope, ...]]] = {
    "convert": lambda y, x: (1.0,),
    "to_tfloat32": lambda y, x: (1.0,),
    "broadcast": lambda y, x: (1.0,),
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: ((x > 0).astype(float32) - (x < 0),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * log(2),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (1 / log(2) / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "tanh": lambda y, x: (1 - y * y,),
    "rough_tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "rsqrt": lambda y, x: (-0.5 * y * y * y,),
    "sqrt": lambda y, x: (0.5 / y,),
    "pow": lambda y, a, b: (
        apply("where", b == 0, 0.0, b * apply("pow", a, b - 1)),
        apply("where", (a == 0) & (b >= 0), 0.0, y * apply("log", a)),
    ),
    "sin": lambda y, x: (apply("cos", x),),
    "cos": lambda y, x: (-apply("sin", x),),
    "erf": lambda y, x: (2 / sqrt(pi) * apply("exp", -x * x),),
}
_WITH_POLES = ("div", "log", "log2", "log1p", "rsqrt", "sqrt", "pow")  # their derivatives may be infinite
_CHOICES = ("where", "maximum", "minimum")  # their result is one of their last two operands


@overload
def derivative(function: Callable[[Scalar], Operand], x: Number) -> tuple[Scalar, Scalar]: ...
@overload
def derivative(function: Callable[[Tile], Operand], x: Tile) -> tuple[Tile, Tile]: ...
def derivative(function: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
    """`function(x)` and its derivative at `x`, in fp32, for a function that treats each element alone.

        y, slope = rd.derivative(lambda x: x * rd.sigmoid(x), x)

    The function may have branches, but no run-time loop. A derivative that is the same for all the elements may come
    back as a scalar or a number.
    """
    if not isinstance(x, Tile) or x.dtype not in FLOATS:
        refuse(f"rd.derivative needs a tile or a run-time scalar of floats, not {x!r}")
    # The argument is a copy, since the function may also use `x` itself, as a constant.
    argument = current().build.value("convert", [as_value(x)], x.dtype, x.shape)
    if argument.literal is not None:
        refuse("rd.derivative needs a tile or a run-time scalar, not a constant")
    block = current().open[-1]
    start = len(block.ops)
    result = callee(function)(Tile(argument))
    slopes: dict[Value, _Slope] = {argument: 1.0}
    _differentiate(block, start, slopes)
    return result, slopes.get(as_value(result), 0.0)


def _differentiate(block: Block, start: int, slopes: dict[Value, _Slope]) -> None:
    """Adds to `slopes` those of the results of the block's ops from `start` on.

    The block is the open one. Its ops are taken out and put back one by one, so each slope is computed after its op.
    """
    ops = block.ops[start:]
    del block.ops[start:]
    for op in ops:
        block.ops.append(op)
        if slopes.keys().isdisjoint(op.reads()) or not any(x.dtype in FLOATS for x in op.results):
            continue
        if op.kind in ROUNDINGS:  # its result is flat, whatever its operand does
            continue
        if op.kind == "if":
            _differentiate_branch(op, slopes)
        elif op.kind in _CHOICES:
            slopes[op.result] = _slope_of_choice(op, slopes)
        elif op.kind in _PARTIALS:
            slopes[op.result] = _slope_by_chain_rule(op, slopes)
        else:
            raise CompileError(f"rd.derivative cannot go through {_obstacle(op)}", op.position)


def _obstacle(op: Op) -> str:
    """Words for an op that has no derivative here."""
    if op.blocks:
        return "a loop"
    return op.kind if KINDS[op.kind].elementwise else f"{op.kind}, which is not elementwise"


def _slope_by_chain_rule(op: Op, slopes: dict[Value, _Slope]) -> _Slope:
    """The sum, over the operands that have a slope, of that slope times the op's derivative by the operand."""
    partials = _PARTIALS[op.kind](*(Tile(x).astype(float32) for x in (op.result, *op.args)))
    terms = [_term(op.kind, slopes[arg], partial) for arg, partial in zip(op.args, partials) if arg in slopes]
    return sum(terms[1:], terms[0])


def _term(kind: str, slope: _Slope, partial: _Slope) -> _Slope:
    """`slope * partial`, but 0 where the slope is 0. So what a clamp holds still stays still, even at a pole."""
    if kind in _WITH_POLES and isinstance(slope, Tile):
        return apply("where", slope == 0, 0.0, slope * partial)
    return slope * partial


def _slope_of_choice(op: Op, slopes: dict[Value, _Slope]) -> Tile:
    """The slope of the operand that is chosen. The other has no part, even if its slope is infinite.

    A tie gives the mean of the two, as in torch.
    """
    first, second = (slopes.get(arg, 0.0) for arg in op.args[-2:])
    if op.kind == "where":
        return apply("where", Tile(op.args[0]), first, second)
    a, b = map(Tile, op.args)
    if op.kind == "minimum":
        a, b = b, a
    first_wins, second_wins = a > b, a < b
    return apply("where", first_wins, first, apply("where", second_wins, second, (first + second) * 0.5))


def _differentiate_branch(branch: Op, slopes: dict[Value, _Slope]) -> None:
    """Differentiates both sides of a branch, and gives it one more result for the slope of each float result."""
    floats = {index: result for index, result in enumerate(branch.results) if result.dtype in FLOATS}
    sides = [_differentiate_side(side, floats, slopes) for side in branch.blocks]
    for result, *yielded in zip(floats.values(), *sides):
        slopes[result] = Tile(add_carried(branch, Value(float32, result.shape), yielded)[0])


def _differentiate_side(side: Block, floats: dict[int, Value], slopes: dict[Value, _Slope]) -> list[Value]:
    """Opens one side of a branch again, and returns the slopes of what it yields for these results."""
    trace = current()
    trace.closed.difference_update(x for op in side.ops for x in op.results)
    trace.open.append(side)
    _differentiate(side, 0, slopes)
    found = []
    for index, result in floats.items():
        slope = slopes.get(side.yields[index], 0.0)
        found.append(broadcast(as_value(slope, float32), result.shape))
    trace.close()
    return found
