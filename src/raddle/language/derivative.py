"""Differentiates an elementwise function, by following each of its traced ops with that op's derivative."""

from collections.abc import Callable
from math import log
from typing import Any, overload

from raddle.errors import CompileError
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import add_carried
from raddle.ir.ops import KINDS
from raddle.ir.types import FLOATS, float32
from raddle.language.context import current, refuse
from raddle.language.rewrite import callee
from raddle.language.tiles import Number, Operand, Scalar, Tile, apply, as_value, broadcast

# The derivatives by each operand, from the result and the operands.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(("convert", "broadcast"), lambda y, x: (1.0,)),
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
    **dict.fromkeys(("tanh", "rough_tanh"), lambda y, x: (1 - y * y,)),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "rsqrt": lambda y, x: (-0.5 * y * y * y,),
}
_WITH_POLES = ("div", "log", "log2", "log1p", "rsqrt")
_CHOICES = ("where", "maximum", "minimum")


@overload
def derivative(function: Callable[[Scalar], Operand], x: Number) -> tuple[Scalar, Scalar]: ...
@overload
def derivative(function: Callable[[Tile], Operand], x: Tile) -> tuple[Tile, Tile]: ...
@overload  # TEMPORARY: until the kernels are typed
def derivative(function: Callable[[Any], Any], x: Any) -> tuple[Any, Any]: ...
def derivative(function: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
    """`function(x)`, and its derivative in fp32, for a function that treats each element alone.

    A derivative that is the same for all the elements may be a scalar or a number.
    """
    if not isinstance(x, Tile) or x.dtype not in FLOATS:
        refuse(f"rd.derivative needs a tile or a run-time scalar of floats, not {x!r}")
    own = current().build.value(
        "convert", [as_value(x)], x.dtype, x.shape
    )  # the function may use `x` as a constant too
    if own.literal is not None:
        refuse("rd.derivative needs a tile or a run-time scalar, not a constant")
    block, slopes = current().open[-1], dict[Value, Any]({own: 1.0})
    start, y = len(block.ops), callee(function)(Tile(own))
    _differentiate(block, start, slopes)
    return y, slopes.get(as_value(y), 0.0)


def _differentiate(block: Block, start: int, slopes: dict[Value, Any]) -> None:
    """The block is open, and its ops from `start` on are put back one by one."""
    block.ops[start:], ops = [], block.ops[start:]
    for op in ops:
        block.ops.append(op)
        if slopes.keys().isdisjoint(op.reads()) or not any(x.dtype in FLOATS for x in op.results):
            continue
        if op.kind == "if":
            _through_branch(op, slopes)
            continue
        if op.kind not in _PARTIALS and op.kind not in _CHOICES:
            what = op.kind if KINDS[op.kind].elementwise else f"{op.kind}, which is not elementwise"
            raise CompileError(f"rd.derivative cannot go through {'a loop' if op.blocks else what}", op.position)
        args, given = list(map(Tile, op.args)), [slopes.get(arg) for arg in op.args]
        if op.kind in _CHOICES:
            slopes[op.result] = _chosen(op.kind, args, *(0.0 if x is None else x for x in given[-2:]))
        else:
            partials = _PARTIALS[op.kind](*(x.astype(float32) for x in (Tile(op.result), *args)))
            first, *rest = [_chained(op.kind, slope, by) for slope, by in zip(given, partials) if slope is not None]
            slopes[op.result] = sum(rest, first)


def _chained(kind: str, slope: Any, partial: Any) -> Any:
    """What a clamp holds still stays so, even at a pole."""
    if kind in _WITH_POLES and isinstance(slope, Tile):
        return apply("where", slope == 0, 0.0, slope * partial)
    return slope * partial


def _chosen(kind: str, args: list[Tile], first: Any, second: Any) -> Tile:
    """What is not chosen has no part, though its derivative be infinite. A tie gives the mean, as in torch."""
    if kind == "where":
        return apply("where", args[0], first, second)
    a, b = args[:: 1 if kind == "maximum" else -1]
    return apply("where", a > b, first, apply("where", a < b, second, (first + second) * 0.5))


def _through_branch(branch: Op, slopes: dict[Value, Any]) -> None:
    trace, results = current(), [(i, x) for i, x in enumerate(branch.results) if x.dtype in FLOATS]

    def side(block: Block) -> list[Value]:
        trace.closed.difference_update(x for op in block.ops for x in op.results)
        trace.open.append(block)
        _differentiate(block, 0, slopes)
        found = [broadcast(as_value(slopes.get(block.yields[i], 0.0), float32), x.shape) for i, x in results]
        trace.close()
        return found

    for (_, result), *sources in zip(results, *map(side, branch.blocks)):
        slopes[result] = Tile(add_carried(branch, Value(float32, result.shape), sources)[0])
