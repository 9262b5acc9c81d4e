"""What a kind of hardware supplies. The rest of Raddle asks a `Target`, and never which kind it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raddle.ir.copying import CopyMethod
from raddle.ir.core import Op, Program
from raddle.ir.types import QUARTERS, DType
from raddle.machines import Machine
from raddle.targets.matrix import MatrixInstruction, Memory

if TYPE_CHECKING:
    from raddle.api.plan import Plan
    from raddle.passes.manager import Pass
    from raddle.passes.schedule import Schedule

_ROOMY_BYTES = 160 << 10


class Target(ABC):
    """A kind of hardware, with the figures of one machine of that kind."""

    # Its units.
    matrix: MatrixInstruction
    copy_methods: Sequence[CopyMethod]  # the fastest first
    multiprocessors: int  # that share a kernel's work items

    # Its limits.
    reserved_bytes: int  # of the scratchpad, that the system takes for each block
    adds_atomically: bool  # to arrays, as `rd.atomic_add` does
    scatters: bool  # it can store a tile at tiles of indices
    bundles_tiles: bool  # tiles that are needed together gain from sharing a slot and its barriers
    copy_alignment: int  # in bytes, at which an array's rows must start for the fastest copy method; 1 if anywhere
    lacking_choices: Sequence[str] = ()  # of a schedule, which mean nothing here and are refused
    launches_some_items: bool  # a launch may ask for only some of a kernel's work items

    # What suits it, for those who choose a kernel and its tiles.
    square_tile: int | None  # the side of the tiles that suit its products; None if the best shape depends on the work
    splits_sums: bool  # where work items are few, it pays to cut a long sum into parts that run side by side
    prefers_small_tiles: bool = False  # its warps wait for their own products, so it needs two blocks, or few warps
    widens_fp8: bool = False  # it takes 8-bit floats as operands, but multiplies them as 16-bit ones
    defers_slices: bool = False  # its warps read their operands themselves, and can do so a slice ahead
    prefers_products: bool  # its vector units are so slow that rounding float32 for the matrix unit pays

    # Its compiler: `preparing` runs once, `schedule` for each attempt to fit the machine, and `finishing` once.
    preparing: Sequence[Pass]
    finishing: Sequence[Pass]
    plan_class: type[Plan]

    def __init__(self, machine: Machine) -> None:
        """A subclass sets the attributes above that depend on the machine. The others are the same for its kind."""
        self.machine = machine
        self.multiprocessors = machine.multiprocessors

    @property
    def holds_tiles_in_registers(self) -> bool:
        """Whether products leave their results in registers. If not, every tile takes room in the scratchpad."""
        return self.matrix.result is Memory.REGISTERS

    @property
    def has_small_scratchpad(self) -> bool:
        """Whether it has too few bytes for the tiles that suit an A100, as most GPUs outside data centres do."""
        return self.prefers_small_tiles and self.machine.scratchpad_bytes < _ROOMY_BYTES

    @property
    def wide_operand_types(self) -> tuple[DType, ...]:
        """The types of 16 bits or more that its matrix unit multiplies, in the order that the machine lists them."""
        return tuple(dtype for dtype in self.matrix.operand_types if dtype not in QUARTERS)

    @property
    def multiplies_fp8(self) -> bool:
        """Whether its matrix unit multiplies 8-bit floats."""
        return any(dtype in QUARTERS for dtype in self.matrix.operand_types)

    @abstractmethod
    def cycles(self, op: Op) -> float:
        """The price of an op: how long it keeps its unit busy, over all its role's warps.

        It is rougher while the op's tiles have no places. The target's searches and timed model use the same prices.
        """

    @abstractmethod
    def schedule(self, prepared: Program, wanted: Schedule) -> tuple[Program, Schedule]:
        """A copy of the program with roles, channels and offsets, and the choices that led to it.

        It raises `OverBudget` if the copy does not fit the scratchpad.
        """
