"""The choices that the passes make, as plain data that a user can read, edit and pass back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raddle.errors import CompileError

# A schedule is checked as it is read, before any machine is known, and has one format for all machines. Only Hopper
# has a use for its counts of registers, so the format allows the counts that Hopper does.
from raddle.machines.hopper import REGISTER_COUNTS, THREAD_REGISTERS

VERSION = 1
MOST_STRANDS = 16  # that a schedule can hand back

# The values that the format allows. A choice that is in none of these is True, False or None.
_NUMBERS = {
    "cluster": range(1, 3),
    "pieces": range(1, 5),
    "columns": range(1, 5),
    "unroll": range(1, 9),
    "band": range(1 << 16),
    "staging": range(3),
    "handed_back": range(MOST_STRANDS + 1),
    "residents": range(1, 17),
    "most_residents": range(1, 17),
    "queue": range(1, 17),
    "register_limit": range(REGISTER_COUNTS.start, THREAD_REGISTERS + 1),
}
_TABLES = {"roles": range(1, 5), "depths": range(1, 17), "registers": REGISTER_COUNTS}  # from names to such numbers
_LISTS = {"transposed": range(1 << 16)}  # of such numbers

# Choices that a stored schedule may lack, each with the value for which its roles and channels were named.
# A whole schedule that lacks one gets this value. A part of a schedule leaves it open.
_IF_ABSENT: dict[str, Any] = {
    "split_masks": False,
    "bypass_masks": False,
    "gather": False,
    "transposed": None,
    "most_residents": None,
    "narrow": False,
    "shuffle": False,
    "tighten": False,
    "handed_back": 0,
    "pieces": 1,
    "columns": 1,
    "common_role": False,
    "compact": False,
    "lag": True,
    "lead": False,
    "early_scales": False,
    "unroll": 1,
    "keep_order": True,
    "park": False,
    "rebase": False,
    "own_loads": False,
    "warp_grid": False,
    "evict_first": False,
}


@dataclass
class Schedule:
    """How a kernel is to run. It changes speed, and never meaning. docs/schedules.md explains each choice.

    None, or a name that a table lacks, leaves a choice to the compiler. The pass that `decides` it then fills it in.
    """

    roles: dict[str, int] = field(default_factory=dict)  # the computing roles, each with its number of warp groups
    stream: bool | None = None  # tiles for vector work are fetched ahead too, as operands are
    gather: bool | None = None  # gathered rows are fetched ahead too
    own_loads: bool | None = None  # the computing role starts its own loads, and there is no loader
    warp_grid: bool | None = None  # a role's warps divide the columns of its products, as well as the rows
    transpose: bool | None = None  # some products are transposed
    transposed: list[int] | None = None  # which ones, by their numbers in program order
    narrow: bool | None = None  # roles divide their work so that they pass each other no wide matrices
    handed_back: int | None = None  # strands of the work that could run ahead, which `math` does itself
    shuffle: bool | None = None  # running sums, and single rows and elements of tiles, stay in registers
    tighten: bool | None = None  # loops are reordered so that fewer tiles are alive at once
    split_masks: bool | None = None  # steps in which a mask hides nothing, or everything, have loops of their own
    bypass_masks: bool | None = None  # a branch goes round a mask in the steps where it hides nothing
    pieces: int | None = None  # the work items into which each is cut, with a piece of its widest tiles each
    columns: int | None = None  # the parts into which the widest tiles are cut, each for a role
    common_role: bool | None = None  # the work that those parts share is not in the first one's role
    compact: bool | None = None  # products read slices where they lie, and vectors in the scratchpad are not padded
    rebase: bool | None = None  # an online softmax takes its weights from a number that moves less than its maximum
    park: bool | None = None  # a computed operand that a loop does not change waits in the scratchpad
    prefetch: bool | None = None  # operands are prepared slice by slice
    overlap: bool | None = None  # loops are software-pipelined
    early_scales: bool | None = None  # the scales of quantised products are fetched ahead
    unroll: int | None = None  # steps that a loop does at a time, if it adds up scaled products
    lag: bool | None = None  # products that need the rows of all warp groups run a step late
    lead: bool | None = None  # such a product is issued before the step's last, and vectors are read early
    keep_order: bool | None = None  # loops whose running sums leave few registers free are not cut or reordered
    turns: bool | None = None  # a role's warp groups take turns at the matrix unit
    hold: bool | None = None  # the assembler may not move a wait for a product above the vector work under it
    cluster: int | None = None  # blocks that share loads
    persistent: bool | None = None  # the blocks that are resident at once take all the work items
    dynamic: bool | None = None  # those blocks draw items from a counter, rather than in a fixed order
    band: int | None = None  # rows of items that are finished together; 0 for as many as suit L2
    evict_first: bool | None = None  # what TMA loads is the first to leave L2
    staging: int | None = None  # slots through which each warp's stores leave; 0 to store from registers
    depths: dict[str, int] = field(default_factory=dict)  # the slots in each channel's ring
    residents: int | None = None  # blocks that must fit a multiprocessor together
    most_residents: int | None = None  # that the compiler tries if those are left open; None for what a call can fill
    pack: bool | None = None  # buffers are packed tightly, so that more residents fit
    queue: int | None = None  # commands that a role may have in flight
    register_limit: int | None = None  # the registers of each thread at launch
    registers: dict[str, int] = field(default_factory=dict)  # those of each role's threads

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Schedule":
        """Reads a user's schedule, or any part of one, and refuses what the format does not allow."""
        if not isinstance(data, Mapping):
            raise TypeError(f"a schedule is a dict such as plan.schedule, not {type(data).__name__}")
        choices = dict(data)
        version = choices.pop("version", VERSION)
        if version != VERSION:
            raise CompileError(f"this schedule has version {version!r}, and this release reads version {VERSION}")
        known = [entry.name for entry in dataclasses.fields(Schedule)]
        for key, choice in choices.items():
            if key not in known:
                raise CompileError(f"a schedule has no choice {key!r}; its choices are {', '.join(known)}")
            _check_choice(key, choice)
            if key in _LISTS and choice is not None:
                choices[key] = sorted(set(choice))
        is_whole = choices.keys() | _IF_ABSENT.keys() == set(known)
        if is_whole:
            choices = _IF_ABSENT | choices
        return Schedule(**choices).but()  # the copy shares no table with the user's data

    def to_data(self) -> dict[str, Any]:
        """The schedule as a dict that is ready for JSON, and that `from_data` reads."""
        return {"version": VERSION, **dataclasses.asdict(self)}

    def but(self, **changes: Any) -> "Schedule":
        """A copy with tables of its own, and with these choices changed."""
        tables: dict[str, Any] = {key: dict(getattr(self, key)) for key in _TABLES}
        return dataclasses.replace(self, **(tables | changes))


def _check_choice(key: str, choice: Any) -> None:
    """Refuses a value that this choice cannot have."""
    if key in _TABLES:
        if not isinstance(choice, Mapping):
            raise CompileError(f"a schedule's {key} map names to integers, not {choice!r}")
        for name, number in choice.items():
            _check_number(f"{key}[{name!r}]", number, _TABLES[key])
    elif choice is None:
        return
    elif key in _LISTS:
        if not isinstance(choice, list | tuple):
            raise CompileError(f"a schedule's {key} is a list of integers, not {choice!r}")
        for index, number in enumerate(choice):
            _check_number(f"{key}[{index}]", number, _LISTS[key])
    elif key in _NUMBERS:
        _check_number(key, choice, _NUMBERS[key])
    elif not isinstance(choice, bool):
        raise CompileError(f"a schedule's {key} is True, False or None, not {choice!r}")


def _check_number(what: str, number: Any, allowed: range) -> None:
    """Refuses anything but an integer in the range. A bool is no integer here."""
    if type(number) is not int or number not in allowed:
        kind = "an integer" if allowed.step == 1 else f"a multiple of {allowed.step}"
        raise CompileError(f"a schedule's {what} is {kind} from {allowed[0]} to {allowed[-1]}, not {number!r}")
