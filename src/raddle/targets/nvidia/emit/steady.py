"""Works round a fault of ptxas before 13.2, with a product's operand in registers that no step of a loop changes.

If the product is the only use of those registers, ptxas gives them away after the first step. NVRTC finds more such
operands than Raddle can. So an operand gets a second use unless all of it surely varies.
"""

import math

from raddle.analysis.flow import dependents
from raddle.analysis.values import literal_of
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import carried
from raddle.ir.ops import KINDS, REDUCTIONS, VIEWS
from raddle.ir.types import FLOATS
from raddle.targets.nvidia.emit.writer import Writer

# What is known of every element of a tile. ptxas makes a literal anew in each step, so that is safe too.
_UNSURE, _VARIES_OR_LITERAL, _VARIES = range(3)
_FRESH = ("read", "get", "draw", "issue")
_SIGNED = ("add", "sub", "mul", "fma", "neg", "where", *VIEWS)  # one operand of any sign gives them any sign


def keep_operands(w: Writer, loop: Op) -> None:
    """The second use is here, before the loop, or at the product if the loop makes the operand."""
    issues = {op: op.args[op.left] for op in loop.walk() if op.kind == "issue" and not op.args[op.left].in_scratchpad}
    if not issues:
        return
    known, inside = _variation(loop), {x for op in loop.walk() for x in op.defined()}
    for op, operand in issues.items():
        if not known.get(operand) and w.steady.get(op, True):  # an inner loop may be a better place
            w.steady[op] = operand in inside
            if operand not in inside:
                w.line(f"hold_packed({w.name(operand)});")


def _undecidable(loop: Op) -> set[Op]:
    """Comparisons of a literal with a float that may lie on either side of it, as a square does not of 0."""
    hidden, found = set[Value](), set[Op]()
    for op in loop.walk():
        if op.kind in (*_FRESH, *REDUCTIONS) or (op.kind in _SIGNED and sum(x in hidden for x in op.args) == 1):
            hidden.update(x for x in op.results if x.dtype in FLOATS)
        elif op.kind in ("lt", "le", "eq", "ne") and not hidden.isdisjoint(op.args):
            bounds = [x for x in map(literal_of, op.args) if x is not None]
            found.update(op for x in bounds if math.isfinite(x) or (math.isinf(x) and op.kind in ("eq", "ne")))
    return found


def _variation(loop: Op) -> dict[Value, int]:
    """Products, reads of the scratchpad and loads from moving addresses are sure to be new. The index is not."""
    known: dict[Value, int] = {}
    fresh = [x for op in loop.walk() if op.kind in _FRESH for x in op.results]
    moving, undecidable = dependents(Block(ops=[loop]), [loop.body.params[0], *fresh]), _undecidable(loop)

    def either(choices: list[Value]) -> int:
        levels = [known.get(x, _UNSURE) for x in choices if literal_of(x) is None]
        return min(*levels, _VARIES if len(levels) == len(choices) else _VARIES_OR_LITERAL) if levels else _UNSURE

    def result(op: Op) -> int:
        if op.kind in _FRESH:
            return _VARIES
        if op.kind == "where":  # most conditions may be decided, element by element, and fixed sides may prove alike
            varying = [known.get(x) == _VARIES for x in op.args]
            return _VARIES if varying[0] and any(varying[1:]) else either(op.args[1:])
        if op in undecidable and _VARIES in map(known.get, op.args):
            return _VARIES
        if op.kind in ("load", "gather"):  # what lies outside the array is 0
            return _UNSURE if moving.isdisjoint(op.args) else _VARIES_OR_LITERAL
        levels = [known.get(x, _UNSURE) for x in op.args if literal_of(x) is None] or [_UNSURE]
        if op.kind in REDUCTIONS and any(levels):  # literals too are shuffled in each step
            return _VARIES
        if op.kind == "pad" or (KINDS[op.kind].elementwise and op.result.dtype not in FLOATS):
            return min(*levels, _VARIES_OR_LITERAL)  # an integer or a comparison may be decided too
        return _VARIES if _VARIES in levels else min(levels)  # no float hides another operand, since that may be NaN

    before = None
    while known != before:
        before = dict(known)
        for op in loop.walk():
            if op.results and not op.blocks:
                known.update(dict.fromkeys(op.results, result(op)))
            for same, sources in carried(op):
                known.update(dict.fromkeys(same, either(sources[-1:] if op is loop else sources)))
    return known
