"""Machines, as data."""

import dataclasses
import functools
import os
import tomllib
from pathlib import Path
from typing import Any

VERSION = 1
_HERE = Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Machine:
    """`h100.toml` explains each field."""

    name: str
    multiprocessors: int
    scratchpad_bytes: int
    registers: int
    l2_bytes: int
    multiply_adds_per_cycle: int
    vector_lanes: int
    special_lanes: int
    product_latency: int
    signal_latency: int
    load_latency: int
    l2_bytes_per_cycle: int
    copy_latency: int
    fill_bytes_per_cycle: int
    scratchpad_bytes_per_cycle: int
    memory_gigabytes_per_second: int
    lone_issue_percent: int
    special_serial_percent: int
    product_issue_percent: int
    product_queued_percent: int
    product_gap: int
    wait_cycles: int
    clock_mhz: int
    busy_clock_mhz: int
    launch_ns: int

    def __post_init__(self) -> None:
        for key, number in vars(self).items():
            if key != "name" and (type(number) is not int or number < 1):
                raise ValueError(f"a machine's {key} must be a positive integer, not {number!r}")

    def replace(self, **changes: Any) -> "Machine":
        return dataclasses.replace(self, **changes)


def _load(path: Path) -> Machine:
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if (version := fields.pop("version", None)) != VERSION:
            raise ValueError(f"expected `version = {VERSION}`, found {version!r}")
        return Machine(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a machine description: {error}") from error


@functools.cache
def _shipped() -> dict[str, Machine]:
    return {path.stem: _load(path) for path in sorted(_HERE.glob("*.toml"))}


def machine(which: "str | os.PathLike[str] | Machine") -> Machine:
    """The machine with this name, or the one that this TOML file describes."""
    if isinstance(which, Machine):
        return which
    if not isinstance(which, str | os.PathLike):
        raise TypeError(f"a machine is a name, a TOML file's path or an rd.machine, not {type(which).__name__}")
    if which in _shipped():
        return _shipped()[str(which)]
    if Path(which).is_file():
        return _load(Path(which))
    raise ValueError(f"{which!r} is neither a TOML file nor one of the machines {', '.join(_shipped())}")
