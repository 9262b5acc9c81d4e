"""Decides which blocks take which work items, and in what order.

It assumes that tiles have places, and that loads and loops are still as the kernel wrote them.
It guarantees that the `parallel` op states the order, which `distribute` carries out, and that the schedule's
`persistent`, `dynamic`, `band` and `cluster` are filled in.

Think of the items as a grid. Its columns run along the `minor` axis: the one that the items' lengths depend on, or
else the last. The other axes together number its rows. A band is some neighbouring rows, and it is finished, longest
items first, before the next begins. That keeps what the band shares in L2. Two blocks whose items load the same tiles
form a cluster and fetch half each.

    parallel m, n       =>      parallel m, n, band  axis=1 step=-1
        load b[k, j]                load b[k, j] multicast
"""

import math
from collections.abc import Sequence

import numpy as np

from raddle.analysis.flow import computed_by_math, dependents
from raddle.analysis.nesting import controls, in_loops
from raddle.analysis.sampling import SAMPLES, Samples
from raddle.errors import CompileError
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.facts import Fact
from raddle.ir.types import Data, float32, int32
from raddle.machines import Machine
from raddle.passes.cost import matrix_cycles
from raddle.passes.loops.axes import unfold_axis
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_CLUSTER = 2  # blocks in a cluster
_BAND_BY_L2 = 0  # as a schedule's `band`: as many rows as suit L2, worked out at launch
_BAND_STEP = 4  # rows; on an H100, bands of 8 and 12 were each 1% faster than one of 11
_L2_SHARE = 0.64  # of L2 that a band's tiles may fill
_SHARERS = 4  # blocks that start on each of a band's rows, so that they do not all wait for memory at once
_ADDERS = 16  # the same, if they add to the row's sums
_CLEARLY_LONGER = 1.25  # one item's guessed work, over another's


@compiler_pass(
    needs=[Fact.PLACES],
    before=[Fact.FLAT, Fact.CHANNELS],
    gives=[Fact.ITEM_ORDER],
    decides=["persistent", "dynamic", "band", "cluster", "evict_first"],
)
def order_work(program: Program, schedule: Schedule, target: Target) -> None:
    """Chooses the cluster, how blocks come by their items, the band, and the direction along the minor axis."""
    items, machine = program.items, target.machine
    grid = _Grid(program)
    while not target.launches_some_items and _slopes(program, grid) and unfold_axis(program, grid.minor):
        grid = _Grid(program)
    program.uneven, program.sloping = bool(grid.uneven_axes), _slopes(program, grid)
    program.minor_axis, program.shares_sums = grid.minor, grid.rows_share_sums
    program.evicts_first = schedule.evict_first = bool(schedule.evict_first)
    if grid.rows_share_sums and "evict_first" not in target.lacking_choices:
        for access in grid.own_accesses():  # so that L2 keeps the sums, each miss of which costs a read and a write
            access.attrs["evict_first"] = True
    if schedule.cluster != 1:
        _choose_cluster(program, schedule, target, grid)
    _choose_how_blocks_get_items(program, schedule)
    if schedule.band is None:
        schedule.band = _best_band(grid, machine)

    build = Builder([], items.position)
    band = _band_at_launch(build, program, schedule.band, grid, machine)
    program.body.ops[-1:-1] = build.ops
    items.args.append(band)
    items.attrs["axis"] = grid.minor
    items.attrs["step"] = -1 if grid.uneven_axes and _trend(program, grid.minor) > 0 else 1


class _Grid:
    """What changes from one work item to the next, along each axis of the `parallel` op."""

    def __init__(self, program: Program) -> None:
        self.items = program.items
        body = self.items.body
        self.varying = [dependents(body, [index]) for index in body.params]  # for each axis: the values that follow it
        trip_deciders = {value for op in body.walk() for value in controls(op)}
        self.uneven_axes = [axis for axis, values in enumerate(self.varying) if values & trip_deciders]
        axes = range(len(body.params))
        self.minor = self.uneven_axes[-1] if self.uneven_axes else axes[-1]
        # Items cannot be taken longest first along an axis on which their lengths are only loaded.
        sloping = [axis for axis in axes if _is_computed_from(trip_deciders, body.params[axis], loads=False)]
        if sloping and self.minor not in sloping and _trend(program, sloping[-1]):
            self.minor = sloping[-1]
        self.majors = [axis for axis in axes if axis != self.minor]

        looped = in_loops(body)
        self.loads = [op for op in looped if op.kind == "load" and op.result.shape]  # of tiles, in loops
        self.row_loads = self.loads_shared_along(self.minor)  # the same for all the items of a row
        # Whether the items of a row add to the same elements.
        self.rows_share_sums = any("atomic" in op.attrs and not self._moves_along(op, self.minor) for op in looped)

    def loads_shared_along(self, axis: int) -> list[Op]:
        """The loads in loops that cover much the same elements for every item along the axis."""
        return [op for op in self.loads if not self._moves_along(op, axis)]

    def own_accesses(self) -> list[Op]:
        """The plain loads and stores that an item makes once, and at another place than the rest of its row."""
        looped = in_loops(self.items.body)
        accesses = [op for op in self.items.body.walk() if op.kind in ("load", "store") and op not in looped]
        plain = [op for op in accesses if "atomic" not in op.attrs and "ordered" not in op.attrs]
        return [op for op in plain if self._moves_along(op, self.minor)]

    def _moves_along(self, access: Op, axis: int) -> bool:
        """Whether the place of a load or store depends on the item's index along the axis.

        A loop's index covers much the same range whatever its bounds are, so it does not count.
        """
        place = access.args[1:] if access.kind == "store" else access.args
        index = self.items.body.params[axis]
        return _is_computed_from(self.varying[axis].intersection(place), index, loads=True)


def _is_computed_from(values: set[Value], index: Value, *, loads: bool) -> bool:
    """Whether `index` goes into one of the values, other than by a loop's parameters, or by loads unless `loads`."""
    seen: set[Value] = set()
    work = list(values)
    while work:
        value = work.pop()
        if value not in seen:
            seen.add(value)
            if value.op and value in value.op.results and (loads or value.kind != "load"):
                work += value.op.reads()
    return index in seen


def _choose_how_blocks_get_items(program: Program, schedule: Schedule) -> None:
    """Fills in `persistent`, whether a block takes many items, and `dynamic`, whether it draws them as it goes."""
    leader = program.roles[0]
    if schedule.persistent is None:  # it pays if the next item's tiles can be on their way during this one
        schedule.persistent = leader.copies_asynchronously and (leader.host is None or _leaves_no_room(program))
        if program.uneven and not leader.is_one_thread:  # it cannot draw items, but the hardware deals out blocks so
            schedule.persistent = False
    # Just one thread must draw each item, and no other block would learn what it drew.
    can_draw = schedule.persistent and program.cluster == 1 and leader.is_one_thread
    if schedule.dynamic and not can_draw:
        reason = "a dynamic schedule needs persistent blocks, a loader and no cluster"
        raise CompileError(reason, program.items.position)
    if schedule.dynamic is None:
        schedule.dynamic = can_draw and program.uneven


def _leaves_no_room(program: Program) -> bool:
    """Whether the residents need so many registers that the hardware could not run another block beside them."""
    need = max(role.need for role in program.computing_roles)
    return need * (program.residents + 1) > program.registers * program.residents


# Bands.


def _best_band(grid: _Grid, machine: Machine) -> int:
    """The rows in a band, for a schedule that leaves that open."""
    if grid.rows_share_sums:
        return _BAND_BY_L2
    column_loads = grid.loads_shared_along(grid.majors[-1]) if grid.majors else []
    if grid.row_loads and column_loads:  # the blocks that run at once are to cover a square of elements
        ratio = sum(op.result.size for op in column_loads) / sum(op.result.size for op in grid.row_loads)
        rows = math.sqrt(machine.multiprocessors * ratio)
        return max(1, round(rows)) if rows < 2 * _BAND_STEP else _BAND_STEP * round(rows / _BAND_STEP)
    return _BAND_BY_L2 if grid.uneven_axes else 1


def _band_at_launch(build: Builder, program: Program, chosen: int, grid: _Grid, machine: Machine) -> Value:
    """Builds the `parallel` op's last argument: the rows in a band, given the schedule's `band`."""
    if chosen != _BAND_BY_L2:
        band = literal(chosen)
    elif grid.rows_share_sums:
        band = _rows_that_start_together(build, grid, machine)
    else:
        band = _rows_that_fit_l2(build, grid, machine)
    if program.cluster > 1 and program.cluster_axis != grid.minor:  # the argument counts rows of clusters
        band = build("floordiv", band, program.cluster)
    return build("maximum", band, 1)


def _rows_that_start_together(build: Builder, grid: _Grid, machine: Machine) -> Value:
    """Builds the number of rows whose items can all run at once. Sums that leave L2 cost a read and a write."""
    columns = build("maximum", grid.items.args[grid.minor], 1)
    rows = build("floordiv", machine.multiprocessors, columns)
    return build("minimum", rows, machine.multiprocessors // _ADDERS)


def _rows_that_fit_l2(build: Builder, grid: _Grid, machine: Machine) -> Value:
    """Builds the number of rows for which L2 can hold all that each row's items share."""
    shared_bytes = literal(1, float32)  # over all the rows; it starts at 1, since it is to be a divisor
    for array in dict.fromkeys(op.attrs["window"].array for op in grid.row_loads):
        factors = [build.convert(factor, float32) for factor in (*array.sizes, literal(array.dtype.itemsize))]
        shared_bytes = build("add", shared_bytes, product_of(build, factors))
    rows = build("div", literal(_L2_SHARE * machine.l2_bytes, float32), shared_bytes)  # so far, a share of all rows
    for axis in grid.majors:
        rows = build("mul", rows, build.convert(grid.items.args[axis], float32))
    return build("minimum", build.convert(rows, int32), machine.multiprocessors // _SHARERS)


def product_of(build: Builder, factors: Sequence[Value]) -> Value:
    """Builds the product of one or more scalars."""
    product = factors[0]
    for factor in factors[1:]:
        product = build("mul", product, factor)
    return product


# The direction along the minor axis.


def _slopes(program: Program, grid: _Grid) -> bool:
    """Whether the items' lengths rise or fall along the minor axis."""
    return bool(grid.uneven_axes) and _trend(program, grid.minor) != 0


def _trend(program: Program, axis: int) -> int:
    """1 if the last items along the axis are clearly longer than the first, as causal ones are; -1 if shorter; or 0."""
    items = program.items
    index, extent = items.body.params[axis], Samples(program).of(items.args[axis])
    first, last = (_guessed_work(items.body, Samples(program, {index: at})).sum() for at in (0, extent - 1))
    if max(first, last) <= _CLEARLY_LONGER * min(first, last):
        return 0
    return 1 if last > first else -1


def _guessed_work(block: Block, samples: Samples) -> Data:
    """For each made-up run, the elements of the tiles that the block loads and computes."""
    work = np.zeros(SAMPLES)
    for op in block.ops:
        inner = [_guessed_work(each, samples) for each in op.blocks]
        if op.kind == "for":
            work += samples.steps_of(op) * inner[0]
        elif op.kind == "if":
            work += np.where(samples.of(op.args[0]), *inner)
        else:
            work += sum(value.size for value in op.results if value.shape)
    return work


# Clusters.


def _choose_cluster(program: Program, schedule: Schedule, target: Target, grid: _Grid) -> None:
    """Forms clusters along the axis on which neighbours share the most, if asked to or if L2 could not keep up."""
    items = program.items
    loads = [op for op in grid.loads if op.role and op.role.copies_outlast_signals]
    shared_loads: dict[int, list[Op]] = {}
    if _neighbours_stay_in_step(program):
        for axis, varying in enumerate(grid.varying):
            if axis not in grid.uneven_axes and items.args[axis].literal != 1:
                same = [op for op in loads if varying.isdisjoint(op.args) and _could_fill_another_block(op)]
                shared_loads[axis] = [op for op in same if _can_be_halved(op)]
    best_axis = max(shared_loads, key=lambda axis: _loaded_bytes(shared_loads[axis]), default=0)
    shared = shared_loads.get(best_axis, [])

    if schedule.cluster is None:
        starved = _loaded_bytes(loads) > target.machine.l2_bytes_per_cycle * matrix_cycles(items.body, target)
        schedule.cluster = _CLUSTER if starved and shared and not schedule.dynamic else 1
    if schedule.cluster > 1:
        if not shared:
            raise CompileError("a cluster needs neighbouring items that load the same tiles in step", items.position)
        program.cluster = schedule.cluster
        program.cluster_axis = best_axis
        for op in shared:
            op.attrs["multicast"] = True


def _could_fill_another_block(load: Op) -> bool:
    """Whether a unit does the load and reports to the slot's barrier. Only so would another block learn of it."""
    return load.role is not None and load.role.copies_outlast_signals and load.role.is_one_thread


def _can_be_halved(load: Op) -> bool:
    """Whether each block of a cluster could fetch an equal share of the load's tile."""
    return bool(load.result.scratch.pieces(_CLUSTER, load.attrs["window"].segments))


def _neighbours_stay_in_step(program: Program) -> bool:
    """Whether no access is ordered, and no loop or branch depends on what the computing roles compute."""
    computed = computed_by_math(program)
    return all("ordered" not in op.attrs and computed.isdisjoint(controls(op)) for op in program.items.body.walk())


def _loaded_bytes(loads: list[Op]) -> int:
    """What these loads put in the scratchpad."""
    return sum(op.result.scratch.bytes for op in loads)
