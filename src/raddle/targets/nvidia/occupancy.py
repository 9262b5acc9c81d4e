"""Has ptxas make do with fewer registers, where one more block then fits a multiprocessor.

A kernel with no loader and no products has nothing but other warps to hide its waits under. It launches a block for
each work item, and the hardware runs as many at once as their registers allow. ptxas does not know that this matters,
and takes registers that it could do without. Only a build shows whether it can.

    __launch_bounds__(128, 1): 122 registers, 4 blocks      =>      __launch_bounds__(128, 5): 96 at most
"""

from collections.abc import Callable

from raddle.ir.core import Program
from raddle.ir.types import round_up
from raddle.machines.figures import GpuFigures
from raddle.machines.hopper import REGISTER_COUNTS, RESERVED_BYTES, WARP_LANES
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.emit.parameters import Source
from raddle.targets.nvidia.register_shares import whole_steps
from raddle.targets.nvidia.runtime import nvrtc

_ENOUGH_WARPS = 20  # on a multiprocessor, whose loads in flight then fill the memory's bandwidth
_LEAST_KEPT = 0.75  # of its registers; with fewer, ptxas would spill or recompute too much


def with_another_block(
    program: Program, schedule: Schedule, machine: GpuFigures, built: nvrtc.Binary, emit: Callable[[], Source]
) -> nvrtc.Binary:
    """A binary of which one more block fits, and whose `residents` the program then keeps; or else the one `built`."""
    is_limited = schedule.register_limit is not None or schedule.registers or program.residents > 1
    if is_limited or schedule.persistent or len(program.roles) > 1 or program.find("issue") or built.spilled_bytes:
        return built
    each_thread = machine.registers // (WARP_LANES * program.warps)  # if one block had them all
    blocks = each_thread // round_up(max(1, built.registers), REGISTER_COUNTS.step)
    has_bytes = (blocks + 1) * (program.scratchpad_bytes + RESERVED_BYTES) <= machine.scratchpad_bytes
    is_within_reach = whole_steps(each_thread // (blocks + 1)) >= _LEAST_KEPT * built.registers
    if blocks * program.warps >= _ENOUGH_WARPS or not has_bytes or not is_within_reach:
        return built
    program.residents = blocks + 1
    leaner = nvrtc.build(emit().text)
    if leaner.spilled_bytes:
        program.residents = 1
        return built
    return leaner
