"""Machines, as data. docs/chips.md explains the fields of those whose matrix unit works in the scratchpad."""

import dataclasses
import functools
import os
import re
import tomllib
from pathlib import Path
from typing import Any

VERSION = 1
PORTS = ("host", "hexagon", "rv32")
_HERE = Path(__file__).parent
_FLOATS = ("float32", "bfloat16", "float16")
_MOST = {"workers": 64, "queue_depth": 16, "most_residents": 16}


def _needed_if(works_in_scratchpad: bool, otherwise: Any = 1) -> Any:
    return dataclasses.field(default=otherwise, metadata={"works_in_scratchpad": works_in_scratchpad})


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    scratchpad_bytes: int
    multiply_adds_per_cycle: int
    fill_bytes_per_cycle: int
    scratchpad_bytes_per_cycle: int
    signal_latency: int
    wait_cycles: int
    clock_mhz: int
    works_in_scratchpad: bool = False  # the matrix unit's results go there, and no worker's registers hold a tile
    operand_types: tuple[str, ...] = _needed_if(True, ("bfloat16", "float16"))

    # `h100.toml` explains these.
    multiplies_fp8: bool = False
    multiprocessors: int = _needed_if(False)
    registers: int = _needed_if(False)
    l2_bytes: int = _needed_if(False)
    vector_lanes: int = _needed_if(False)
    special_lanes: int = _needed_if(False)
    product_latency: int = _needed_if(False)
    load_latency: int = _needed_if(False)
    l2_bytes_per_cycle: int = _needed_if(False)
    copy_latency: int = _needed_if(False)
    memory_gigabytes_per_second: int = _needed_if(False)
    lone_issue_percent: int = _needed_if(False)
    special_serial_percent: int = _needed_if(False)
    product_issue_percent: int = _needed_if(False)
    product_queued_percent: int = _needed_if(False)
    product_gap: int = _needed_if(False)
    busy_clock_mhz: int = _needed_if(False)
    launch_ns: int = _needed_if(False)

    workers: int = _needed_if(True)
    vector_bytes: int = _needed_if(True, 16)
    matrix_tile: int = _needed_if(True)
    tile_alignment: int = _needed_if(True)
    queue_depth: int = _needed_if(True)
    command_latency: int = _needed_if(True)
    instruction_cycles: int = _needed_if(True)
    barrier_cycles: int = _needed_if(True)
    worker_bytes_per_cycle: int = _needed_if(True)
    shared_queue: bool = False
    opposite_halves: bool = False
    most_residents: int = 1
    port_bytes: int = 0
    port: str = "host"
    target: str = ""
    features: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), list):
                object.__setattr__(self, field.name, value := tuple(value))
            if wanted := _unmet(field, value):
                raise ValueError(f"a machine's {field.name} must be {wanted}, not {value!r}")
        if self.works_in_scratchpad and self.multiplies_fp8:
            raise ValueError("no port takes 8-bit floats, so a machine that works_in_scratchpad has no multiplies_fp8")
        if self.port_bytes >= self.scratchpad_bytes:
            raise ValueError("a machine's port_bytes are part of its scratchpad_bytes, so they must be fewer")
        if self.opposite_halves and self.most_residents > 1:
            raise ValueError("a machine with opposite_halves has room for one resident, so most_residents must be 1")

    @property
    def lanes(self) -> int:
        """Of a worker."""
        return self.vector_bytes // 4

    def replace(self, **changes: Any) -> "Machine":
        return dataclasses.replace(self, **changes)


def _unmet(field: dataclasses.Field[Any], value: Any) -> str | None:
    """What the value should be, if it is not."""

    def words(pattern: str) -> bool:
        return isinstance(value, tuple) and all(isinstance(x, str) and re.fullmatch(pattern, x) for x in value)

    if field.name == "operand_types":
        return None if value and words("|".join(_FLOATS)) else f"a list of some of {', '.join(_FLOATS)}"
    if field.name == "features":  # they reach the compiler's command line
        return None if words(r"-m(?!llvm)[\w=+.-]+") else "a list of the compiler's -m options"
    if field.name == "port":
        return None if value in PORTS else f"one of {', '.join(PORTS)}"
    if field.type in (str, bool):
        return None if type(value) is field.type else "text" if field.type is str else "true or false"
    if field.name in ("vector_bytes", "tile_alignment"):
        least = 16 if field.name == "vector_bytes" else 1
        return (
            None if type(value) is int and value >= least and value.bit_count() == 1 else f"a power of 2 from {least}"
        )
    if field.name in _MOST and type(value) is int and value > _MOST[field.name]:
        return f"at most {_MOST[field.name]}"
    return None if type(value) is int and value >= (field.name != "port_bytes") else "a positive integer"


def _load(path: Path) -> Machine:
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if "version" not in fields:
            raise ValueError(f"it lacks `version = {VERSION}`")
        if (version := fields.pop("version")) != VERSION:
            raise ValueError(f"it has version {version!r}, and this release reads version {VERSION}")
        known = {field.name: field for field in dataclasses.fields(Machine)}
        if (like := fields.pop("like", None)) is not None:
            if like not in _names():
                raise ValueError(f"`like` must be one of {', '.join(_names())}, not {like!r}")
            fields = vars(_shipped(like)) | fields
            if fields["works_in_scratchpad"] != _shipped(like).works_in_scratchpad:
                raise ValueError(f"it cannot be like {like} and differ in works_in_scratchpad")
        if unknown := [name for name in fields if name not in known]:
            raise ValueError(f"there is no field {unknown[0]}")
        kind = fields.get("works_in_scratchpad", False)
        needed = [
            name
            for name, field in known.items()
            if field.default is dataclasses.MISSING or field.metadata.get("works_in_scratchpad") is kind
        ]
        if missing := [name for name in needed if name not in fields]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        return Machine(**fields)
    except ValueError as error:
        raise ValueError(f"{path} is not a machine description: {error}") from error


@functools.cache
def _names() -> list[str]:
    return sorted(path.stem for path in _HERE.glob("*.toml"))


@functools.cache
def _shipped(name: str) -> Machine:
    return _load(_HERE / f"{name}.toml")


def machine(which: "str | os.PathLike[str] | Machine") -> Machine:
    """The machine with this name, or the one that this TOML file describes."""
    if isinstance(which, Machine):
        return which
    if not isinstance(which, str | os.PathLike):
        raise TypeError(f"a machine is a name, a TOML file's path or an rd.machine, not {type(which).__name__}")
    if which in _names():
        return _shipped(str(which))
    if Path(which).is_file():
        return _load(Path(which))
    raise ValueError(f"{which!r} is neither a TOML file nor one of the machines {', '.join(_names())}")
