"""The ops of a softmax whose scales have been folded; `ir/exponents.py` says what they mean."""

import itertools

from raddle.ir.core import Op, Value
from raddle.ir.exponents import Operands, operands
from raddle.ir.ops import VIEWS
from raddle.ir.types import boolean
from raddle.targets.nvidia.emit import vector
from raddle.targets.nvidia.emit.writer import Element, Writer

_UNFUSED = {"sub": "__fsub_rn({0}, {1})", "mul": "__fmul_rn({0}, {1})", "div": "divide({0}, {1})"}


def must_not_be_fused(op: Op) -> bool:
    """Whether the op is marked so, or takes away a maximum and could be fused with a multiplication."""
    if "unfused" in op.attrs:
        return True
    sources = list(op.args) if "from_top" in op.attrs else []
    seen: set[Value] = set()
    while sources:
        value = sources.pop()
        if value.kind == "mul":
            return True
        if value.kind in ("where", "neg", *VIEWS) and value.dtype != boolean and value not in seen:
            seen.add(value)
            sources += value.source.args
    return False


def unfused(w: Writer, op: Op) -> None:
    """Writes a subtraction or a multiplication that the CUDA compiler does not fuse with another op."""
    left, right = op.args
    w.define(op.result, lambda *index: _UNFUSED[op.kind].format(w.element(left, *index), w.element(right, *index)))


def extreme(w: Writer, op: Op) -> None:
    """Writes a maximum and a minimum, and a branch on the scale's sign that all threads take alike."""
    tile, scale = op.args
    w.line(f"{w.declaration(op.result)};")
    for kind, head in ("max", f"if (__builtin_expect((int)__float_as_uint({w.name(scale)}) >= 0, 1))"), ("min", "else"):
        reduction = Op(kind, [tile], [op.result.like()], op.position, op.attrs)
        with w.block(head):
            vector.reduce(w, reduction)
            w.line(f"assign({w.name(op.result)}, {w.name(reduction.result)});")


def exponent(w: Writer, op: Op) -> None:
    """Writes a multiply-add for each element, after a branch that a warp seldom takes.

    In that branch, each row whose top is far from 0 has its scores scaled and its top taken away, in place. The
    multiply-add then only applies the rate to such a row. So no row's result depends on the others in its warp.
    """
    given, result = operands(op, op.args), op.result
    top, rate = given.top, w.name(given.rate)
    offset, slope = (Value(top.dtype, top.shape, name, top.place) for name in ("offset", "slope"))
    is_far = Value(boolean, top.shape, "is_far", top.place)

    def if_far(tile: Value, replacement: Element) -> Element:
        return lambda *index: f"select({w.element(is_far, *index)}, {replacement(*index)}, {w.element(tile, *index)})"

    def fused(*index: str) -> str:
        return f"fmaf({w.element(result, *index)}, {w.element(slope, *index)}, -{w.element(offset, *index)})"

    w.line(f"{w.declaration(result)}; assign({w.name(result)}, {w.name(given.tile)});")
    with w.block(""):
        w.line("; ".join(map(w.declaration, (offset, slope, is_far))) + ";")
        _set(w, offset, lambda *index: f"__fmul_rn({w.element(top, *index)}, {rate})")
        _set(w, slope, lambda *index: w.name(given.slope))
        _set(w, is_far, lambda *index: f"!(fabsf({w.element(offset, *index)}) < {w.name(given.near)})")
        with w.block(f"if (__builtin_expect(__any_sync(~0u, {_any_of(w, is_far)}), 0))"):
            _set(w, result, lambda *index: _difference(w, given, w.element(is_far, *index), index))
            _set(w, slope, if_far(slope, lambda *index: rate))
            _set(w, offset, if_far(offset, lambda *index: "0.f"))
        _set(w, result, fused)


def _set(w: Writer, value: Value, element: Element) -> None:
    """Gives each element of a tile that has been declared a value, or gives one to a scalar."""
    w.line(w.filling(value, element) if value.shape else f"{w.name(value)} = {element()};")


def _any_of(w: Writer, flags: Value) -> str:
    """Returns the condition that one of a thread's elements of a tile is true."""
    counts = flags.registers.counts(flags.shape) if flags.shape else ()
    indices = itertools.product(*(map(str, range(count)) for count in counts))
    return " | ".join(w.element(flags, *index) for index in indices)


def _difference(w: Writer, given: Operands[Value], is_far: str, index: tuple[str, ...]) -> str:
    """Returns an expression for one scaled score less its top, rounded at each step; or if not far, the raw score.

    A row that is not far gets operands that change nothing. Choosing between the results instead would have ptxas move
    most of the tile to other registers before the branch.
    """

    def if_far(operand: str, neutral: str) -> str:
        return f"select({is_far}, {operand}, {neutral})"

    score = raw = w.element(given.tile, *index)
    for kind, by in given.scalings:
        score = _UNFUSED[kind].format(score, if_far(w.name(by), "1.f"))
    if given.hidden:
        least, greatest, fill = map(w.name, given.hidden)
        bound = if_far(least, "NOT_A_NUMBER")
        is_hidden = f"{raw} == {bound}" if least == greatest else f"({bound} <= {raw}) & ({raw} <= {greatest})"
        score = f"select({is_hidden}, {fill}, {score})"
    return _UNFUSED["sub"].format(score, if_far(w.element(given.top, *index), "0.f"))
