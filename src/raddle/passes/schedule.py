"""The choices that the passes make, as plain data that a user can read, edit and pass back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raddle.errors import CompileError
from raddle.machines.hopper import REGISTER_COUNTS, THREAD_REGISTERS

VERSION = 1
_NUMBERS = {
    "cluster": range(1, 3),
    "band": range(1 << 16),
    "staging": range(3),
    "residents": range(1, 17),
    "queue": range(1, 17),
    "register_limit": range(REGISTER_COUNTS.start, THREAD_REGISTERS + 1),
}
_TABLES = {"roles": range(1, 5), "depths": range(1, 17), "registers": REGISTER_COUNTS}


@dataclass
class Schedule:
    """None leaves a choice to the compiler, which fills it in. docs/schedules.md explains each."""

    roles: dict[str, int] = field(default_factory=dict)
    stream: bool | None = None
    transpose: bool | None = None
    prefetch: bool | None = None
    overlap: bool | None = None
    turns: bool | None = None
    hold: bool | None = None
    cluster: int | None = None
    persistent: bool | None = None
    dynamic: bool | None = None
    band: int | None = None
    staging: int | None = None
    depths: dict[str, int] = field(default_factory=dict)
    residents: int | None = None
    pack: bool | None = None
    queue: int | None = None
    register_limit: int | None = None
    registers: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Schedule":
        if not isinstance(data, Mapping):
            raise TypeError(f"a schedule is a dict such as plan.schedule, not {type(data).__name__}")
        choices = dict(data)
        if (version := choices.pop("version", VERSION)) != VERSION:
            raise CompileError(f"this schedule has version {version!r}, and this release reads version {VERSION}")
        known = [entry.name for entry in dataclasses.fields(Schedule)]
        for key, choice in choices.items():
            if key not in known:
                raise CompileError(f"a schedule has no choice {key!r}; its choices are {', '.join(known)}")
            if key in _TABLES:
                if not isinstance(choice, Mapping):
                    raise CompileError(f"a schedule's {key} map names to integers, not {choice!r}")
                for name, number in choice.items():
                    _check_number(f"{key}[{name!r}]", number, _TABLES[key])
            elif choice is not None and key in _NUMBERS:
                _check_number(key, choice, _NUMBERS[key])
            elif not isinstance(choice, bool | None):
                raise CompileError(f"a schedule's {key} is True, False or None, not {choice!r}")
        return Schedule(**choices).but()

    def to_data(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    def but(self, **changes: Any) -> "Schedule":
        copied: dict[str, Any] = {key: dict(getattr(self, key)) for key in _TABLES}
        return dataclasses.replace(self, **copied | changes)


def _check_number(what: str, number: Any, allowed: range) -> None:
    if type(number) is not int or number not in allowed:
        kind = "an integer" if allowed.step == 1 else f"a multiple of {allowed.step}"
        raise CompileError(f"a schedule's {what} is {kind} from {allowed[0]} to {allowed[-1]}, not {number!r}")
