"""Has the matrix unit compute the transposes of a connected group of products, where that spares the scratchpad.

Only its left operand can come from registers. A group with a reduction stays as written, since a transpose would turn
a sum within warps into one across them.

    w = convert x                   w = convert x
    y = dot a, w        =>          y = dot a, w swapped
"""

from raddle.analysis.flow import connected
from raddle.analysis.nesting import nesting
from raddle.analysis.values import viewed
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import carried
from raddle.ir.facts import Fact
from raddle.ir.ops import REDUCTIONS
from raddle.ir.types import QUARTERS
from raddle.passes.cost import TYPICAL_TRIPS
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_ALONG_ROWS = (*REDUCTIONS, "cumsum", "invert_blocks")


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ROLES], gives=[Fact.ORIENTED], decides=["transpose"])
def orient(program: Program, schedule: Schedule, target: Target) -> None:
    links = []
    for op in program.body.walk():
        for values in [(*same, *sources) for same, sources in carried(op)] if op.blocks else [(*op.args, *op.results)]:
            links.append([value for value in values if value.shape and viewed(value).kind != "load"])
    depths = {op: sum(outer.kind == "for" for outer in (*around, op)) for op, around in nesting(program.body)}

    def staged(operand: Value) -> int:
        """Elements written to the scratchpad if this is the right operand."""
        tile = viewed(operand)
        return 0 if tile.kind == "load" else tile.size * TYPICAL_TRIPS ** depths[tile.source]

    def gains(products: list[Op]) -> bool:
        whole = all(op.result.shape[1] % 64 == 0 and op.args[0].dtype not in QUARTERS for op in products)
        return whole and sum(staged(op.args[1]) - staged(op.args[0]) for op in products) > 0

    for group in connected(links) if schedule.transpose is not False else ():
        products = [x.source for x in group if x.kind == "dot"]
        if gains(products) and not any(x.kind in _ALONG_ROWS for x in group):
            for op in products:
                op.attrs["swapped"] = True
    schedule.transpose = any(op.left for op in program.find("dot"))
