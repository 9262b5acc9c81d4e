"""Where a profile stamps the clock, and which ops have run between one stamp and the next.

Waits, products, stores and signals get stamps. So does one op of any other straight run of code that works on tiles,
since nothing else would show whether its branch was taken. The stamps then give a lane's way through its program.

A loop with no wait, product, store or signal counts as a single op. Stamps in each of its steps would slow it too much.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from raddle.ir.core import Block, Op, Program
from raddle.timing.timeline import MARKED, WAITS, works_on_tiles


class Place(NamedTuple):
    """What lies around an op that has a stamp after it, in its straight run of code."""

    before: list[Op]  # since the last such op
    after: list[Op]  # to the end of the run, if no other stamp follows in it


def places(program: Program) -> dict[Op, Place]:
    found, openings = {}, {body.ops[0] for body in program.bodies.values()}
    for run in (run for body in program.bodies.values() for run in _straight_runs(body)):
        stamped = [at for at, op in enumerate(run) if op.kind in MARKED or (op.blocks and _has_work(op))]
        if not stamped:
            stamped = [at for at, op in enumerate(run) if works_on_tiles(op)][-1:]
        if openings.intersection(run):  # or the role's first work would have no start
            stamped = sorted({0, *stamped})
        for last, at in itertools.pairwise([-1, *stamped]):
            found[run[at]] = Place(run[last + 1 : at], run[at + 1 :] if at == stamped[-1] else [])
    return found


def stamping(program: Program) -> dict[Op, bool]:
    """The ops to stamp the clock after, each with whether to stamp it before too."""
    return {op: is_timed(op) for op in places(program)}


def is_timed(op: Op) -> bool:
    """Whether the op's own start is wanted, as well as its end."""
    return op.kind in (*WAITS, "issue", "store") or bool(op.blocks)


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
    if op.kind == "if" and _has_work(op):
        return True
    return bool(op.blocks) and any(inner.kind in MARKED for inner in op.walk())


def _has_work(op: Op) -> bool:
    return any(map(works_on_tiles, op.walk()))
