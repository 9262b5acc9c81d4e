"""The compiler for GPUs that multiply by `mma.sync`: those from Ampere on, other than Hopper.

It has Hopper's passes, with another matrix instruction and other ways to copy. What they lack is left out: clusters,
TMA, products that run beside their warps, and the trading of registers between roles.
"""

from collections.abc import Sequence

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.machines import Machine
from raddle.passes.manager import Pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import ASYNC_WINDOWS, PLAIN_LOADS
from raddle.targets.nvidia.mma import mma_of
from raddle.targets.nvidia.passes.columns.suggest import suggest_cuts
from raddle.targets.nvidia.passes.deferring import defer_slices, read_before_filling
from raddle.targets.nvidia.passes.masks import suggest_whole_loops
from raddle.targets.nvidia.passes.orient import other_orientations
from raddle.targets.nvidia.passes.own_loads import check_own_loads, count_copies, suggest_own_loads, take_over_loads
from raddle.targets.nvidia.passes.park import parking
from raddle.targets.nvidia.residents import several_residents
from raddle.targets.nvidia.search import Suggester
from raddle.targets.nvidia.target import HopperTarget


class AmpereTarget(HopperTarget):
    """GPUs such as the A100, the RTX 4090 and, for now, the B200."""

    suggesting: Sequence[Suggester] = (
        several_residents,
        other_orientations,
        suggest_whole_loops,
        suggest_cuts,
        suggest_own_loads,
        parking,
    )
    scheduling: Sequence[Pass] = (*HopperTarget.scheduling, defer_slices, check_own_loads)
    finishing: Sequence[Pass] = (take_over_loads, *HopperTarget.finishing, count_copies, read_before_filling)

    copy_methods = (ASYNC_WINDOWS, PLAIN_LOADS)
    lacking_choices = ("pack", "queue", "registers", "turns", "hold", "evict_first")
    prefers_small_tiles = True
    defers_slices = True

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.matrix = mma_of(machine)
        self.widens_fp8 = not machine.multiplies_fp8

    def schedule(self, prepared: Program, wanted: Schedule) -> tuple[Program, Schedule]:
        """Schedules as Hopper does, with no clusters, turns or holds. Steps overlap only if the schedule asks."""
        if (wanted.cluster or 1) > 1:
            raise CompileError(f"{self.machine.name} has no clusters", prepared.position)
        plain = wanted.but(
            cluster=1, overlap=bool(wanted.overlap), turns=wanted.turns or False, hold=wanted.hold or False
        )
        return super().schedule(prepared, plain)
