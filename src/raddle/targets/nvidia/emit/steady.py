"""Works round a fault of ptxas before 13.2, with a product's operand in registers that no step of a loop changes.

If the product is the only use of those registers, ptxas gives them away after the first step. NVRTC finds more such
*steady* operands than Raddle can: it may prove a condition false, say, and so drop the one term that varies. So the
doubt goes the other way here. An operand gets a second use unless all of it surely varies.
"""

import math
from enum import IntEnum

from raddle.analysis.flow import dependents
from raddle.analysis.values import literal_of
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Value
from raddle.ir.ops import KINDS, REDUCTIONS, VIEWS
from raddle.ir.types import FLOATS
from raddle.targets.nvidia.emit.writer import Writer

_FRESH = ("read", "get", "draw", "issue")  # their results are new in each step, and no compiler can know them
_SIGNED = ("add", "sub", "mul", "fma", "neg", "where", *VIEWS)  # one operand of any sign gives them any sign
_ACROSS_LANES = (*REDUCTIONS, "extreme", "exponent")  # they shuffle or vote, in each step
_EQUALITIES = ("eq", "ne")
_COMPARISONS = ("lt", "le", *_EQUALITIES)


class _Known(IntEnum):
    """What is sure of every element of a tile, from one step of a loop to the next."""

    NOTHING = 0
    VARIES_OR_LITERAL = 1  # ptxas makes a literal anew in each step, so that is safe too
    VARIES = 2


def keep_operands(w: Writer, loop: Op) -> None:
    """Gives a second use to each operand in registers that may be steady in this loop.

    The use is here, before the loop. If the loop makes the operand, `w.steady` has `matrix` put it at the product.
    """
    operands = {op: op.args[op.left] for op in loop.walk() if op.kind == "issue"}
    in_registers = {product: operand for product, operand in operands.items() if not operand.in_scratchpad}
    if not in_registers:
        return

    variation = _Variation(loop)
    made_inside = {value for op in loop.walk() for value in op.defined()}
    for product, operand in in_registers.items():
        # A use that an outer loop left to the product is not final, since this loop may be a better place.
        is_held_already = w.steady.get(product) is False
        if is_held_already or variation.of(operand) is not _Known.NOTHING:
            continue
        w.steady[product] = operand in made_inside
        if operand not in made_inside:
            w.line(f"hold_packed({w.name(operand)});")


class _Variation:
    """What is known of each value in a loop.

    Products, reads of shared memory and loads from moving addresses are sure to be new in each step. The index is not.
    """

    def __init__(self, loop: Op) -> None:
        fresh = [result for op in loop.walk() if op.kind in _FRESH for result in op.results]
        self.loop = loop
        self.moving = dependents(Block(ops=[loop]), [loop.body.params[0], *fresh])
        self.undecidable = _undecidable_comparisons(loop)
        self.known: dict[Value, _Known] = {}

        before = None
        while self.known != before:  # carried values take what one step has shown to the next
            before = dict(self.known)
            self._go_through_step()

    def of(self, value: Value) -> _Known:
        """What is known of a value. Nothing is, of one from outside the loop."""
        return self.known.get(value, _Known.NOTHING)

    def _go_through_step(self) -> None:
        """Works out each value of the loop once more, from its operands."""
        for op in self.loop.walk():
            if op.results and not op.blocks:
                self.known.update(dict.fromkeys(op.results, self._of_result(op)))
            for same, sources in carried(op):
                # Of the loop itself, only what a step passes on counts, and not what it starts with.
                choices = sources[-1:] if op is self.loop else sources
                self.known.update(dict.fromkeys(same, self._of_either(choices)))

    def _of_non_literals(self, values: list[Value]) -> list[_Known]:
        """What is known of each of these values that is no literal."""
        return [self.of(value) for value in values if literal_of(value) is None]

    def _of_either(self, choices: list[Value]) -> _Known:
        """What is known of elements that may each come from any of these values."""
        levels = self._of_non_literals(choices)
        if not levels:
            return _Known.NOTHING
        if len(levels) < len(choices):
            return min(*levels, _Known.VARIES_OR_LITERAL)
        return min(levels)

    def _any_varies(self, values: list[Value]) -> bool:
        """Whether all of one of these values surely varies."""
        return any(self.of(value) is _Known.VARIES for value in values)

    def _is_masked_or_varies(self, tile: Value) -> bool:
        """Whether each element of a tile varies, or is a literal, or is the one scalar that a mask fills it with."""
        while self.of(tile) is _Known.NOTHING and tile.kind == "where":
            sides = [side for side in tile.source.args[1:] if side.shape]
            if len(sides) != 1:
                return False
            (tile,) = sides
        if self.of(tile) is _Known.NOTHING and tile.kind == "if":  # a branch may go round the mask
            sides = next(sources for same, sources in carried(tile.source) if tile in same)
            return all(side.shape and self._is_masked_or_varies(side) for side in sides)
        return self.of(tile) is not _Known.NOTHING

    def _of_result(self, op: Op) -> _Known:
        """What is known of the result of an op that is neither a loop nor a branch."""
        if op.kind in _FRESH:
            return _Known.VARIES
        if op.kind == "where":
            # Most conditions may be decided, element by element, and fixed sides may prove alike.
            condition, *sides = op.args
            if self.of(condition) is _Known.VARIES and self._any_varies(sides):
                return _Known.VARIES
            return self._of_either(sides)
        if op.kind == "stripes":
            return self._of_either(op.args)
        if op.kind == "look_up":
            return self.of(op.args[0])
        if op.kind == "shr" and self.of(op.args[0]) is _Known.VARIES:
            return _Known.VARIES_OR_LITERAL  # however far it shifts, each bit that is left varies or is 0
        if op in self.undecidable and self._any_varies(op.args):
            return _Known.VARIES
        if op.kind in ("load", "gather"):
            # What lies outside the array is the literal 0.
            return _Known.NOTHING if self.moving.isdisjoint(op.args) else _Known.VARIES_OR_LITERAL

        levels = self._of_non_literals(op.args) or [_Known.NOTHING]
        if op.kind in _ACROSS_LANES and self._is_masked_or_varies(op.args[0]):
            return _Known.VARIES  # literals too are shuffled in each step
        if op.kind == "pad" or (KINDS[op.kind].elementwise and op.result.dtype not in FLOATS):
            return min(*levels, _Known.VARIES_OR_LITERAL)  # an integer or a comparison may be decided too
        # No float hides another operand, as 0 * x would, since that may be NaN.
        return _Known.VARIES if _Known.VARIES in levels else min(levels)


def _undecidable_comparisons(loop: Op) -> set[Op]:
    """The comparisons of a literal with a float that may lie on either side of it, as a square does not of 0."""
    unbounded: set[Value] = set()  # floats of whose sign and size the compiler can know nothing
    found: set[Op] = set()
    for op in loop.walk():
        unbounded_operands = [arg for arg in op.args if arg in unbounded]
        if op.kind in _FRESH or op.kind in _ACROSS_LANES or (op.kind in _SIGNED and len(unbounded_operands) == 1):
            unbounded.update(result for result in op.results if result.dtype in FLOATS)
        elif op.kind in _COMPARISONS and unbounded_operands and _can_go_either_way(op):
            found.add(op)
    return found


def _can_go_either_way(comparison: Op) -> bool:
    """Whether a comparison is with a literal for which it is true of some floats, and false of others.

    No float is greater than infinity, so with that only a test of equality counts.
    """
    for literal in map(literal_of, comparison.args):
        if literal is None:
            continue
        if math.isfinite(literal) or (math.isinf(literal) and comparison.kind in _EQUALITIES):
            return True
    return False
