"""What one block did when. The model and the profile both give this."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.ir.core import Op, Program, Role
from raddle.ir.ops import KINDS

WAITS = ("acquire", "wait", "await", "take_turn", "barrier")
MARKED = (*WAITS, "issue", "publish", "release", "store")


class Lane(NamedTuple):
    """A warp group of a math role, or a role that fetches."""

    role: Role
    group: int

    @property
    def name(self) -> str:
        return f"{self.role.name} {self.group}" if self.role.groups > 1 else self.role.name


def lanes(program: Program) -> list[Lane]:
    return [Lane(role, group) for role in program.roles for group in range(role.groups)]


class Mark(NamedTuple):
    op: Op
    start: float  # in cycles
    end: float


class Work(NamedTuple):
    """The ops that a lane ran in a stretch of time in which it did not wait."""

    ops: Sequence[Op]
    start: float
    end: float


def works_on_tiles(op: Op) -> bool:
    """Whether the op computes or moves a tile. Views, signals and scalars take next to no time."""
    return KINDS[op.kind].unit not in ("none", "sync") and any(x.shape for x in (*op.args, *op.results))


def awaited(op: Op) -> str:
    if op.kind in ("acquire", "wait"):
        return f"{'an empty' if op.kind == 'acquire' else 'a full'} slot of {op.attrs['channel'].name}"
    return {"await": "a product", "take_turn": "its turn", "barrier": "a barrier"}[op.kind]


@dataclass
class Timeline:
    program: Program = field(repr=False)
    marks: dict[Lane, list[Mark]] = field(repr=False)  # the ops of the `MARKED` kinds, in order
    units: dict[str, list[Mark]] = field(repr=False)
    seconds: float  # of the whole launch
    overhead: float | None = None  # if it was measured: what the stamps add to that, as a fraction
    work: dict[Lane, list[Work]] = field(default_factory=dict, repr=False)  # in order
    # The acquires and releases that need no signal, since a role keeps the slots to itself.
    unsignalled: dict[Lane, list[Mark]] = field(default_factory=dict, repr=False)
    # The stalls, if the marks leave out so much of a nest that they do not show them.
    scaled_stalls: dict[str, dict[str, float]] | None = field(default=None, repr=False)

    def stalls(self) -> dict[str, dict[str, float]]:
        """For each lane, the share of its time that it waits for each thing."""
        if self.scaled_stalls is not None:
            return self.scaled_stalls
        found = {}
        for lane, marks in self.marks.items():
            waits: Counter[str] = Counter()
            for op, start, end in (mark for mark in marks if mark.op.kind in WAITS):
                waits[awaited(op)] += round(end - start)
            span = max(1, marks[-1].end - marks[0].start) if marks else 1
            found[lane.name] = {cause: cycles / span for cause, cycles in waits.most_common()}
        return found
