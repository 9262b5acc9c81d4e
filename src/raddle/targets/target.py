"""What a kind of hardware supplies. The rest of Raddle asks a `Target`, and never which kind it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raddle.ir.copying import CopyMethod
from raddle.ir.core import Program
from raddle.machines import Machine
from raddle.targets.matrix import MatrixInstruction

if TYPE_CHECKING:
    from raddle.api.plan import Plan
    from raddle.passes.manager import Pass
    from raddle.passes.schedule import Schedule


class Target(ABC):
    """A kind of hardware, with the figures of one machine of that kind."""

    # Its units.
    matrix: MatrixInstruction
    copy_methods: Sequence[CopyMethod]  # the fastest first

    # Its limits.
    reserved_bytes: int  # of the scratchpad, that the system takes for each block
    adds_atomically: bool  # to arrays, as `rd.atomic_add` does
    bundles_tiles: bool  # tiles that are needed together gain from sharing a slot and its barriers

    # Its compiler: `preparing` runs once, `schedule` for each attempt to fit the machine, and `finishing` once.
    preparing: Sequence[Pass]
    finishing: Sequence[Pass]
    plan_class: type[Plan]

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    @abstractmethod
    def schedule(self, prepared: Program, wanted: Schedule) -> tuple[Program, Schedule]:
        """A copy of the program with roles, channels and offsets, and the choices that led to it.

        It raises `OverBudget` if the copy does not fit the scratchpad.
        """
