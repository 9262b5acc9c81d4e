"""The choices that the passes make, as plain data that a user can read, edit and pass back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raddle.errors import CompileError

VERSION = 1
_RANGES = {"groups": range(1, 5), "cluster": range(1, 3), "band": range(1 << 16), "staging": range(3)}
_DEPTHS = range(1, 17)


@dataclass
class Schedule:
    """None leaves a choice to the compiler, which fills it in. docs/schedules.md explains each."""

    groups: int | None = None
    stream: bool | None = None
    overlap: bool | None = None
    turns: bool | None = None
    hold: bool | None = None
    cluster: int | None = None
    persistent: bool | None = None
    dynamic: bool | None = None
    band: int | None = None
    staging: int | None = None
    depths: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Schedule":
        if not isinstance(data, Mapping):
            raise TypeError(f"a schedule is a dict such as plan.schedule, not {type(data).__name__}")
        choices = dict(data)
        if (version := choices.pop("version", VERSION)) != VERSION:
            raise CompileError(f"this schedule has version {version!r}; this release reads version {VERSION}")
        known = [entry.name for entry in dataclasses.fields(Schedule)]
        for key, choice in choices.items():
            if key not in known:
                raise CompileError(f"a schedule has no choice {key!r}; its choices are {', '.join(known)}")
            if key == "depths":
                if not isinstance(choice, Mapping):
                    raise CompileError(f"a schedule's depths map channel names to slot counts, not {choice!r}")
                for name, depth in choice.items():
                    _check_number(f"depth of {name}", depth, _DEPTHS)
            elif choice is not None and key in _RANGES:
                _check_number(key, choice, _RANGES[key])
            elif not isinstance(choice, bool | None):
                raise CompileError(f"a schedule's {key} is True, False or None, not {choice!r}")
        return Schedule(**choices).but()

    def to_data(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    def but(self, **changes: Any) -> "Schedule":
        return dataclasses.replace(self, depths=dict(self.depths), **changes)


def _check_number(what: str, number: Any, allowed: range) -> None:
    if type(number) is not int or number not in allowed:
        raise CompileError(f"a schedule's {what} is an integer from {allowed[0]} to {allowed[-1]}, not {number!r}")
