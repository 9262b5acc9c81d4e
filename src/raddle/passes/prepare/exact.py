"""Has a division or a root done with more care, where an error in its last bit could change a whole number.

It takes any traced program. It guarantees that an exact quotient or root is exact on the machine too, if it leads to a
conversion to integers, to `floor`, `ceil` or `round`, or to a view of its bits. It may get there through any ops on
floats but a product, and round loops. The new kinds mean what the old ones do, and no later pass rewrites them.

    q = div a, b                        q = exact_div a, b
    n = convert q to int32      =>      n = convert q to int32

A conversion to a narrower float does not count. It rounds to the nearest, so it puts such an error right.
"""

from raddle.ir.build import Builder
from raddle.ir.carrying import carried_in
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import rebuild
from raddle.ir.facts import Fact
from raddle.ir.ops import ROUNDINGS
from raddle.ir.types import FLOATS, INTEGERS, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_EXACT = {"div": "exact_div", "sqrt": "exact_sqrt"}


@compiler_pass(before=[Fact.EXPANDED], gives=[])
def keep_exact(program: Program, schedule: Schedule, target: Target) -> None:
    """Gives those divisions and roots their exact kinds."""
    delicate = _floats_made_whole(program.body)
    if not delicate:
        return
    for op, build in rebuild(program.body):
        if op.kind in _EXACT and op.result in delicate:
            op.kind = _EXACT[op.kind]
        elif op.kind == "rsqrt" and op.result in delicate:
            _divide_by_root(build, op)
        build.ops.append(op)


def _makes_whole(op: Op) -> bool:
    """Whether the op makes whole numbers of floats."""
    if op.kind in ("convert", "to_bits"):
        return op.args[0].dtype in FLOATS and op.result.dtype in INTEGERS
    return op.kind in ROUNDINGS


def _floats_made_whole(body: Block) -> set[Value]:
    """The floats that such an op takes, and those that they are computed from since the last product."""
    sources_of = {value: sources for same, sources in carried_in(body) for value in same}
    found: set[Value] = set()
    work = [op.args[0] for op in body.walk() if _makes_whole(op)]
    while work:
        value = work.pop()
        if value in found or value.dtype not in FLOATS or value.op is None:
            continue
        found.add(value)
        if value.op.blocks:
            work += sources_of.get(value, ())
        elif value.kind != "dot":
            work += value.op.args
    return found


def _divide_by_root(build: Builder, inverse_root: Op) -> None:
    """Turns an `rsqrt` into a division, and builds its divisor."""
    root = build("exact_sqrt", *inverse_root.args)
    inverse_root.kind, inverse_root.args = "exact_div", [literal(1, float32), root]
