"""The compiler for Hopper: its passes in order, its units and its limits."""

from collections.abc import Sequence

from raddle.ir.copying import CopyMethod
from raddle.ir.core import Op, Program
from raddle.machines import Machine
from raddle.machines.hopper import RESERVED_BYTES
from raddle.passes.loops.flatten import flatten
from raddle.passes.loops.items import order_work
from raddle.passes.manager import Pass
from raddle.passes.masks.split import split_by_masks
from raddle.passes.memory.allocate import allocate
from raddle.passes.memory.channels import add_channels
from raddle.passes.prepare.exact import keep_exact
from raddle.passes.prepare.expand import expand
from raddle.passes.prepare.simplify import simplify
from raddle.passes.roles.cross import cross_roles
from raddle.passes.roles.distribute import distribute
from raddle.passes.roles.scalars import send_scalars
from raddle.passes.roles.split import split_roles
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import ASYNC_COPIES, PLAIN_LOADS, TMA, TMA_ALIGNMENT
from raddle.targets.nvidia.costs import cycles
from raddle.targets.nvidia.passes.columns import split_columns
from raddle.targets.nvidia.passes.columns.pieces import split_items
from raddle.targets.nvidia.passes.columns.suggest import suggest_cuts
from raddle.targets.nvidia.passes.economise import economise
from raddle.targets.nvidia.passes.elements import keep_elements
from raddle.targets.nvidia.passes.factors import scale_weights
from raddle.targets.nvidia.passes.fill import fill_in_slices
from raddle.targets.nvidia.passes.gathers import find_rows
from raddle.targets.nvidia.passes.joins import find_joins
from raddle.targets.nvidia.passes.masks import cheapen_masks, suggest_whole_loops
from raddle.targets.nvidia.passes.maxima import steady_maxima
from raddle.targets.nvidia.passes.orient import orient, other_orientations
from raddle.targets.nvidia.passes.overlaps import share_loads
from raddle.targets.nvidia.passes.park import park, parking
from raddle.targets.nvidia.passes.partition import partition
from raddle.targets.nvidia.passes.pipeline import pipeline
from raddle.targets.nvidia.passes.place import place
from raddle.targets.nvidia.passes.prefetch import prefetch
from raddle.targets.nvidia.passes.preload import preload
from raddle.targets.nvidia.passes.products import count_pending, split_products
from raddle.targets.nvidia.passes.rescale import rescale
from raddle.targets.nvidia.passes.row_indices import index_rows
from raddle.targets.nvidia.passes.scaled_sums import fence_early, fetch_scales
from raddle.targets.nvidia.passes.segment_indices import index_segments
from raddle.targets.nvidia.passes.signs import settle_signs
from raddle.targets.nvidia.passes.steer import steer
from raddle.targets.nvidia.passes.tighten import tighten
from raddle.targets.nvidia.passes.unpack import keep_narrow, unpack
from raddle.targets.nvidia.passes.unroll import suggest_unrolling, unroll
from raddle.targets.nvidia.passes.warps import assign_warps
from raddle.targets.nvidia.plan import CudaPlan
from raddle.targets.nvidia.residents import more_groups, most_worth_trying, several_residents
from raddle.targets.nvidia.rings import without_lag, without_overlap
from raddle.targets.nvidia.search import Suggester, best_candidate
from raddle.targets.nvidia.wgmma import wgmma_of
from raddle.targets.target import Target


class HopperTarget(Target):
    """GPUs with wgmma and TMA, such as the H100."""

    preparing = (
        keep_exact,
        find_joins,
        expand,
        settle_signs,
        scale_weights,
        share_loads,
        find_rows,
        simplify,
        keep_narrow,
    )
    # `search.py` asks each suggester for choices to try. These passes then run once for each try.
    suggesting: Sequence[Suggester] = (
        several_residents,
        other_orientations,
        more_groups,
        suggest_whole_loops,
        suggest_cuts,
        parking,
        suggest_unrolling,
        without_lag,
        without_overlap,
    )
    arranging = (
        split_items,
        rescale,
        orient,  # a schedule names products by their numbers here, so no earlier pass may add or drop any
        split_columns,
        keep_elements,
        unroll,
        split_by_masks,
        steady_maxima,
    )
    # These two lists run once for each candidate set of roles.
    placing = (partition, assign_warps, cross_roles, park, place, tighten)
    scheduling: Sequence[Pass] = (
        unpack,
        economise,
        order_work,
        cheapen_masks,
        flatten,
        preload,
        prefetch,
        split_products,
        fetch_scales,
        add_channels,
        fill_in_slices,
        index_segments,
        pipeline,
        send_scalars,
        allocate,
    )
    finishing: Sequence[Pass] = (split_roles, distribute, fence_early, steer, index_rows, count_pending)
    plan_class = CudaPlan

    copy_methods: Sequence[CopyMethod] = (TMA, ASYNC_COPIES, PLAIN_LOADS)
    reserved_bytes = RESERVED_BYTES
    adds_atomically = True
    scatters = True
    bundles_tiles = True
    copy_alignment = TMA_ALIGNMENT
    lacking_choices: Sequence[str] = ("pack", "queue", "own_loads", "warp_grid")
    launches_some_items = False

    square_tile = None
    splits_sums = True
    prefers_products = False

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.matrix = wgmma_of(machine)

    def cycles(self, op: Op) -> float:
        """The op's price, from `demands.py`."""
        return cycles(op, self.machine)

    def schedule(self, prepared: Program, wanted: Schedule) -> tuple[Program, Schedule]:
        """Tries some choices and sets of roles, and keeps the candidate that the cost model likes best."""
        program, schedule = best_candidate(prepared, wanted, self)
        if wanted.residents is None and wanted.most_residents is None:
            program.most_residents = most_worth_trying(program, schedule, self.machine)
        return program, schedule
