"""Decides who adds a product to a sum: the matrix unit, or the workers.

It assumes a simplified program, in which a product that could accumulate has what it adds to as a third argument.
It guarantees that, on a chip's own instructions, a product has one only if that sum can stay in the accumulator.

Neither chip can load its accumulator from the scratchpad. Virgo's can keep one sum through a loop that has no other
product, which saves a store and the workers' addition in each step. A product with the identity could bring any other
sum back, but that takes as long as the product itself, and turns an infinity into NaN. So the workers add those.

    for .. (acc):                       for .. (acc):
        s = dot q, k            =>          s = dot q, k
        yield dot s, v, acc                 y = dot s, v
                                            yield add acc, y
"""

from raddle.ir.core import Op, Program
from raddle.ir.edit import rebuild
from raddle.ir.facts import Fact
from raddle.ir.types import round_up
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.chips.instructions import Chip, chip_of
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ROLES], gives=[])
def choose_adders(program: Program, schedule: Schedule, target: Target) -> None:
    """Gives the workers the additions that the matrix unit cannot do."""
    chip = chip_of(target.machine)
    if chip is None:
        return
    body = program.items.body
    handed_over = {op for op in program.find("dot") if op.args[2:] and not _stays_with_the_unit(op, chip, target)}
    for op, build in rebuild(body):
        if op in handed_over:
            product = build.op("dot", op.args[:2], [op.result.like()], **op.attrs).result
            build.op("add", [op.args[2], product], op.results)
        else:
            build.ops.append(op)


def _stays_with_the_unit(product: Op, chip: Chip, target: Target) -> bool:
    """Whether the product adds to a sum that its loop carries and that fits, with no other product in the loop."""
    onto = product.args[2]
    if onto.kind != "for":
        return False
    rows, columns = (round_up(extent, target.machine.matrix_tile) for extent in onto.shape)
    is_alone = [op for op in onto.source.walk() if op.kind == "dot"] == [product]
    return is_alone and rows * columns <= chip.accumulator_elements
