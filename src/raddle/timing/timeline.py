"""What one block did when. The model and the profile both give this."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.ir.core import Op, Program, Role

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

    def stalls(self) -> dict[str, dict[str, float]]:
        """For each lane, the share of its time that it waits for each thing."""
        found = {}
        for lane, marks in self.marks.items():
            waits: Counter[str] = Counter()
            for op, start, end in (mark for mark in marks if mark.op.kind in WAITS):
                waits[awaited(op)] += round(end - start)
            span = max(1, marks[-1].end - marks[0].start) if marks else 1
            found[lane.name] = {cause: cycles / span for cause, cycles in waits.most_common()}
        return found
