"""The figures that describe a machine: those that every target reads, and those that belong to one kind."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from raddle.machines.capabilities import HOPPER

_WORD_BYTES = 4  # of a lane


def _required(default: Any = 1) -> Any:
    """A field that a machine file of this kind must have. On machines of the other kind it has this default."""
    return dataclasses.field(default=default, metadata={"required": True})


@dataclass(frozen=True)
class Figures:
    """What every machine has. Times are in cycles."""

    name: str
    scratchpad_bytes: int
    multiply_adds_per_cycle: int
    fill_bytes_per_cycle: int  # from memory into the scratchpad
    scratchpad_bytes_per_cycle: int
    signal_latency: int  # from one role's signal to another's next instruction
    wait_cycles: int  # for a barrier that has completed already
    clock_mhz: int
    works_in_scratchpad: bool = False  # the matrix unit's results go there. This picks the target
    operand_types: tuple[str, ...] = ("bfloat16", "float16")  # of the matrix unit; a chip's file must have them


@dataclass(frozen=True)
class GpuFigures(Figures):
    """What a GPU has besides. `h100.toml` explains each field."""

    capability: int = HOPPER  # its compute capability times ten. This picks the matrix instruction
    multiplies_fp8: bool = False
    multiprocessors: int = _required()
    registers: int = _required()
    l2_bytes: int = _required()
    vector_lanes: int = _required()
    special_lanes: int = _required()
    product_latency: int = _required()
    load_latency: int = _required()
    l2_bytes_per_cycle: int = _required()
    copy_latency: int = _required()
    memory_gigabytes_per_second: int = _required()
    lone_issue_percent: int = _required()
    special_serial_percent: int = _required()
    product_issue_percent: int = _required()
    product_queued_percent: int = _required()
    product_gap: int = _required()
    busy_clock_mhz: int = _required()
    launch_ns: int = _required()


@dataclass(frozen=True)
class ChipFigures(Figures):
    """What a chip whose matrix unit works in the scratchpad has besides. docs/chips.md explains each field."""

    workers: int = _required()
    vector_bytes: int = _required(16)
    matrix_tile: int = _required()
    tile_alignment: int = _required()
    queue_depth: int = _required()
    command_latency: int = _required()
    instruction_cycles: int = _required()
    barrier_cycles: int = _required()
    worker_bytes_per_cycle: int = _required()
    shared_queue: bool = False
    opposite_halves: bool = False
    most_residents: int = 1
    port_bytes: int = 0
    port: str = "host"
    target: str = ""
    features: tuple[str, ...] = ()
    wide_descriptors: bool = False

    @property
    def lanes(self) -> int:
        """The 32-bit elements in a worker's vector."""
        return self.vector_bytes // _WORD_BYTES


def required_fields(works_in_scratchpad: bool) -> list[str]:
    """The names of the fields that a machine file of this kind must have."""
    names = []
    for field in dataclasses.fields(ChipFigures if works_in_scratchpad else GpuFigures):
        is_chips_types = works_in_scratchpad and field.name == "operand_types"
        if field.default is dataclasses.MISSING or field.metadata.get("required") or is_chips_types:
            names.append(field.name)
    return names
