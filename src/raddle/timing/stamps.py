"""Where a profile stamps the clock, and which ops have run between one stamp and the next.

Waits, products, stores and signals get stamps. So does one op of any other straight run of code that works on tiles,
since nothing else would show whether its branch was taken. The stamps then give a track's way through its program.

A loop with no wait, product, store or signal counts as a single op. Stamps in each of its steps would slow it too much.
"""

from collections.abc import Iterator
from typing import NamedTuple

from raddle.ir.core import Block, Op, Program
from raddle.timing.timeline import MARKED, WAITS, works_on_tiles


class Neighbours(NamedTuple):
    """The ops without stamps that lie around one that has a stamp after it, in its straight run of code."""

    before: list[Op]  # since the last op with a stamp
    after: list[Op]  # to the end of the run, if no other stamp follows in it


def stamping(program: Program) -> dict[Op, bool]:
    """The ops to stamp the clock after, each with whether to stamp it before too."""
    return {op: is_timed(op) for op in stamped_ops(program)}


def is_timed(op: Op) -> bool:
    """Whether the op's own start is wanted, as well as its end."""
    return op.kind in (*WAITS, "issue", "store") or bool(op.blocks)


def stamped_ops(program: Program) -> dict[Op, Neighbours]:
    """The ops to stamp the clock after, each with its neighbours."""
    found = {}
    for body in program.bodies.values():
        for run in _straight_runs(body):
            stamped = _places_to_stamp(run, opens_role=body.ops[0] in run)
            start = 0
            for place in stamped:
                after = run[place + 1 :] if place == stamped[-1] else []
                found[run[place]] = Neighbours(run[start:place], after)
                start = place + 1
    return found


def _places_to_stamp(run: list[Op], *, opens_role: bool) -> list[int]:
    """The places, in a straight run of code, of the ops that get stamps."""
    places = [place for place, op in enumerate(run) if op.kind in MARKED or (op.blocks and _has_work(op))]
    if not places:
        on_tiles = [place for place, op in enumerate(run) if works_on_tiles(op)]
        places = on_tiles[-1:]
    if opens_role and 0 not in places:  # or the role's first work would have no start
        places.insert(0, 0)
    return places


def _straight_runs(block: Block) -> Iterator[list[Op]]:
    """The block's ops, and those within them, in lists that each run as a whole or not at all."""
    run: list[Op] = []
    for op in block.ops:
        if _is_stamped_within(op):
            yield run
            run = []
            for inner in op.blocks:
                yield from _straight_runs(inner)
        else:
            run.append(op)
    yield run


def _is_stamped_within(op: Op) -> bool:
    """Whether the op is a loop or a branch that has stamps inside it. Any other counts as a single op."""
    if op.kind == "if" and _has_work(op):
        return True
    return bool(op.blocks) and any(inner.kind in MARKED for inner in op.walk())


def _has_work(op: Op) -> bool:
    """Whether the op, or any within it, works on tiles."""
    return any(works_on_tiles(inner) for inner in op.walk())
