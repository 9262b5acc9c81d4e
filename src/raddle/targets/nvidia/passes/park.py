"""Keeps in shared memory the computed left operands that a loop does not change, if the schedule says to `park` them.

It assumes that each op has its role. It guarantees the same results.

wgmma can take a left operand from registers, which saves a trip through shared memory. But one that no step changes
would hold its registers for the whole loop, and the loop may need them to overlap its steps. A parked tile is also
free of the matrix unit's layout, so what it is computed from can be loaded in wide runs.

    q = mul x, c                    q = mul x, c
    for ..:                 =>      t = stash q
        s = dot q, k                for ..:
                                        s = dot t, k

If the loop itself computes such an operand, that work moves out of it too.
"""

from collections.abc import Iterator, Set

from raddle.analysis.nesting import nesting
from raddle.analysis.values import viewed
from raddle.ir.arrays import Array
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import rebuild
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS
from raddle.ir.types import HALVES
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.place.stashes import is_shared, stash
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.target import Target

_LARGE_DEPTH = 128  # of a product whose left operand takes at least 32 registers of each thread


@compiler_pass(needs=[Fact.CROSSINGS], before=[Fact.PLACES], gives=[Fact.PARKED], decides=["park"])
def park(program: Program, schedule: Schedule, target: Target) -> None:
    """Stashes each such operand before the outermost loop that does not change it; by default, if one is large."""
    steady = {} if schedule.park is False else _steady_operands(program)
    if schedule.park is None and not any(_is_large(product) for products in steady.values() for product in products):
        steady = {}
    schedule.park = bool(steady)
    for loop, products in steady.items():
        _park_before(program, loop, products)


def parking(situation: Situation) -> Iterator[Choices]:
    """Suggests the other way, if some product in a loop has a computed left operand that the loop does not change."""
    transposed = situation.best[1].transposed or [] if situation.best else []
    program = situation.prepared
    products = [(op, around) for op, around in nesting(program.items.body) if op.kind == "dot"]
    for number, (product, around) in enumerate(products):
        operand = product.args[1 if number in transposed else 0]
        if _is_computed(operand) and _unchanging_loop(operand, around, program.written):
            tried = situation.best[1].park if situation.best else None
            yield from ({"park": choice} for choice in (True, False) if choice != tried)
            return


def _is_computed(operand: Value) -> bool:
    """Whether it is more than a tile of an array."""
    return viewed(operand).kind not in ("load", "gather")


def _is_large(product: Op) -> bool:
    """Whether a product's left operand is computed, and would take many of each thread's registers."""
    operand = product.args[product.left]
    depth = product.args[0].shape[1]
    return _is_computed(operand) and depth >= _LARGE_DEPTH


def _steady_operands(program: Program) -> dict[Op, list[Op]]:
    """The products whose left operand is in registers, by the outermost loop that does not change that operand."""
    found: dict[Op, list[Op]] = {}
    for op, around in nesting(program.items.body):
        if op.kind == "dot" and not is_shared(op.args[op.left]):
            loop = _unchanging_loop(op.args[op.left], around, program.written)
            if loop is not None:
                found.setdefault(loop, []).append(op)
    return found


def _unchanging_loop(operand: Value, around: tuple[Op, ...], written: Set[Array]) -> Op | None:
    """The outermost of these loops that does not change an operand of 16 bits. One of 8 must lie in a certain way."""
    if operand.dtype not in HALVES:
        return None
    loops = [op for op in around if op.kind == "for"]
    return next((loop for loop in loops if _makers_within(loop, operand, written) is not None), None)


def _makers_within(loop: Op, tile: Value, written: Set[Array]) -> set[Op] | None:
    """The ops in a loop that lead to a tile, or None if they could give another result in each step."""
    inside = set(loop.walk())
    makers: set[Op] = set()
    work = [tile]
    while work:
        op = work.pop().op
        if op is None or op not in inside or op in makers:
            continue
        is_steady_load = op.kind == "load" and op.attrs["window"].array not in written
        if not is_steady_load and (KINDS[op.kind].meaning is None or op.kind == "dot"):
            return None
        makers.add(op)
        work += op.args
    return makers


def _park_before(program: Program, loop: Op, products: list[Op]) -> None:
    """Computes and stashes the left operands of these products before a loop."""
    makers: set[Op] = set()
    for product in products:
        makers |= _makers_within(loop, product.args[product.left], program.written) or set()
    hoisted = [op for op in loop.walk() if op in makers]
    for block in loop.body.blocks():
        block.ops = [op for op in block.ops if op not in makers]

    for op, build in rebuild(program.items.body):
        if op is loop:
            build.ops += hoisted
            for product in products:
                build.role = product.role
                product.args[product.left] = stash(build, product.args[product.left])
        build.ops.append(op)
