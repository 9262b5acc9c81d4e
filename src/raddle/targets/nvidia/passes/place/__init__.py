"""Gives every tile a place: a layout in its role's registers, or one in shared memory.

It assumes that each role has its warps, and that a tile which one role makes for another is stashed already.

It guarantees that every op finds its operands where it can use them. Tiles that meet in an op have the same layout, so
no element has to change threads. Where one must, the tile goes by way of shared memory: a `stash` puts it there, and a
`read` takes it back in any layout.

    w = convert x               w = convert x           (registers)
    y = dot a, w        =>      t = stash w             (scratchpad)
                                y = dot a, t            (accumulator)
"""

from raddle.ir.core import Program
from raddle.ir.facts import Fact
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.place.exchanges import make_operands, reduce_across_warps, scan_within_warps
from raddle.targets.nvidia.passes.place.families import Families
from raddle.targets.nvidia.passes.place.grids import lay_warps_in_grids
from raddle.targets.nvidia.passes.place.lines import face_running_sums, find_picks, pick_across_warps
from raddle.targets.nvidia.passes.place.registers import lay_out_registers, transpose_before_stores
from raddle.targets.nvidia.passes.place.shared import lay_out_shared_memory, mark_stores
from raddle.targets.nvidia.passes.place.slices import slices_read_in_place
from raddle.targets.nvidia.passes.place.stashes import hoist_stashes, move_operands, share_stashes, stash_at_once
from raddle.targets.nvidia.passes.place.sums import keep_sums_in_warps
from raddle.targets.nvidia.passes.place.takes import read_reshaping_takes, take_across_warps, take_from_shared_memory
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.WARPS, Fact.CROSSINGS], gives=[Fact.PLACES], decides=["warp_grid"])
def place(program: Program, schedule: Schedule, target: Target) -> None:
    """Chooses each tile's memory and layout, and adds the moves between them."""
    body, matrix = program.items.body, target.matrix
    is_compact = schedule.compact is not False

    # Which tiles are in registers, and in what layout.
    families = Families()
    if schedule.shuffle:
        find_picks(body)
        face_running_sums(program, families, matrix)
    in_place = slices_read_in_place(body, matrix) if is_compact else set()
    read_reshaping_takes(body)
    move_operands(body, matrix, in_place)
    take_from_shared_memory(body)
    families.connect(body)
    turned = transpose_before_stores(body, families)
    lay_out_registers(body, families, matrix, turned)

    # Ops that need elements from other threads.
    keep_sums_in_warps(body)
    reduce_across_warps(body)
    scan_within_warps(body)
    pick_across_warps(body)
    take_across_warps(body)
    make_operands(body, matrix)

    # The tiles in shared memory: as few as can be, made early, and then laid out.
    share_stashes(body)
    hoist_stashes(body)
    stash_at_once(body)
    lay_out_shared_memory(body, matrix, is_compact)
    mark_stores(program, matrix)

    # Only now is it settled which operands stay in shared memory.
    may_share_rows = schedule.warp_grid is not False and "warp_grid" not in target.lacking_choices
    schedule.warp_grid = may_share_rows and lay_warps_in_grids(body)
