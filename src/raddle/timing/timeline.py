"""What one block did when. The model and the profile both give this."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.ir.core import Op, Program
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role

WAITS = ("acquire", "wait", "await", "take_turn", "barrier")  # the kinds of op at which a track can stall
MARKED = (*WAITS, "issue", "publish", "release", "store")  # the kinds whose times a timeline keeps

_AWAITED = {"await": "a product", "take_turn": "its turn", "barrier": "a barrier"}


class Track(NamedTuple):
    """A row of a timeline: a role, or one of its groups of warps if it has several."""

    role: Role
    group: int

    @property
    def name(self) -> str:
        """What reports call it, such as `loader` or `math 1`."""
        if self.role.groups > 1:
            return f"{self.role.name} {self.group}"
        return self.role.name


def tracks(program: Program) -> list[Track]:
    """The program's tracks, in the order of its roles."""
    return [Track(role, group) for role in program.roles for group in range(role.groups)]


class Mark(NamedTuple):
    """When one run of an op began and ended, in cycles."""

    op: Op
    start: float
    end: float


class Work(NamedTuple):
    """The ops that a track ran in a stretch of time in which it did not wait."""

    ops: Sequence[Op]
    start: float
    end: float


def works_on_tiles(op: Op) -> bool:
    """Whether the op computes or moves a tile. Views, signals and scalars take next to no time."""
    if KINDS[op.kind].unit in ("none", "sync"):
        return False
    return touches_tiles(op)


def touches_tiles(op: Op) -> bool:
    """Whether any of the op's operands or results is a tile."""
    return any(value.shape for value in (*op.args, *op.results))


def awaited(op: Op) -> str:
    """What an op of the `WAITS` kinds waits for, in the words of a report."""
    if op.kind == "acquire":
        return f"an empty slot of {op.attrs['channel'].name}"
    if op.kind == "wait":
        return f"a full slot of {op.attrs['channel'].name}"
    return _AWAITED[op.kind]


@dataclass
class Timeline:
    """What each track and each unit of one block did when.

    `seconds`, `overhead` and `stalls()` are stable. The other attributes are internal.
    """

    program: Program = field(repr=False)
    marks: dict[Track, list[Mark]] = field(repr=False)  # the ops of the `MARKED` kinds, in order
    units: dict[str, list[Mark]] = field(repr=False)  # the ops that kept each unit busy, in order
    seconds: float  # of the whole launch
    overhead: float | None = None  # if it was measured: what the stamps add to that, as a fraction
    work: dict[Track, list[Work]] = field(default_factory=dict, repr=False)  # in order
    # The acquires and releases that need no signal, since a role keeps the slots to itself.
    unsignalled: dict[Track, list[Mark]] = field(default_factory=dict, repr=False)
    # The stalls, if the marks leave out so much of a nest that they do not show them.
    scaled_stalls: dict[str, dict[str, float]] | None = field(default=None, repr=False)

    @property
    def is_measured(self) -> bool:
        """Whether it comes from clock stamps, and not from the model."""
        return self.overhead is not None

    def stalls(self) -> dict[str, dict[str, float]]:
        """For each track, by name, the share of its time that it waits for each thing. The longest wait is first."""
        if self.scaled_stalls is not None:
            return self.scaled_stalls
        return {track.name: _stalls_among(marks) for track, marks in self.marks.items()}


def _stalls_among(marks: list[Mark]) -> dict[str, float]:
    """The share of the time from the first mark to the last that goes to each kind of wait, the largest first."""
    if not marks:
        return {}
    waits: Counter[str] = Counter()
    for op, start, end in marks:
        if op.kind in WAITS:
            waits[awaited(op)] += round(end - start)
    whole = max(1, marks[-1].end - marks[0].start)
    return {cause: cycles / whole for cause, cycles in waits.most_common()}
