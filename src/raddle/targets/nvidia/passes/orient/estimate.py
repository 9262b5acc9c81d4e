"""A quick estimate of what a kernel costs with some of its products transposed.

There are too many ways to orient a kernel to compile them all. This adds up the work that depends on the way, with no
regard for what overlaps, so that only the most promising are compiled and priced:

- rows of padding, in products and in vector work. A role's warp groups have 64 rows each, whether or not they exist;
- operands that must go through shared memory;
- reductions and running sums that cross warps;
- stores that go against the grain of their array.

No way can be faster than the loads, so a product that only waits for those stays as it is written.
"""

import math
from collections import defaultdict
from collections.abc import Set

from raddle.analysis.flow import ancestors, dependents
from raddle.analysis.nesting import nesting
from raddle.analysis.typical import TYPICAL_TRIPS
from raddle.analysis.values import viewed
from raddle.ir.carrying import carried_in, is_endless
from raddle.ir.core import Block, Op, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS, REDUCTIONS
from raddle.ir.types import HALVES, cdiv, round_up
from raddle.machines.hopper import WARP_LANES
from raddle.targets.nvidia.passes.orient.groups import Group
from raddle.targets.nvidia.passes.place.depths import is_loaded_across_depth
from raddle.targets.nvidia.passes.place.registers import lies_by_columns
from raddle.targets.nvidia.passes.place.shared import WIDEST_SUMS
from raddle.targets.target import Target

_GROUP_COUNTS = (2, 3, 4)  # of a role whose rows they divide, the likeliest first
_SMALL_RESULT = 8192  # elements, which take a quarter of one warp group's registers
_SCATTERED_PER_CYCLE = 8  # elements that a multiprocessor stores, where neighbouring registers lie far apart


class Estimate:
    """The cycles of a typical work item of one kernel, for any set of swapped products."""

    def __init__(self, body: Block, groups: list[Group], target: Target) -> None:
        self._machine, self._matrix = target.machine, target.matrix
        self._group_of = {tile: group for group in groups for tile in group.tiles}
        self._times = {op: math.prod(map(_trips, around)) for op, around in nesting(body)}
        carried_tiles = [same[-1] for same, _ in carried_in(body) if same[-1].shape]
        self._colleagues = _likely_roles(body, [group for group in groups if group.products], carried_tiles)
        self._recurrent: set[Value] = set()  # the values that lead from a carried tile to its next value
        for tile in carried_tiles:
            self._recurrent |= dependents(body, [tile]) & ancestors(body, [tile])
        self._vector_work: defaultdict[Group, list[Op]] = defaultdict(list)
        for op in body.walk():
            if op.kind == "store" or KINDS[op.kind].unit in ("vector", "special"):
                tile = op.args[0] if op.kind == "store" else op.result
                if tile in self._group_of:
                    self._vector_work[self._group_of[tile]].append(op)
        loads = [op for op in body.walk() if op.kind == "load"]
        loaded_bytes = sum(self._times[op] * op.result.size * op.result.dtype.itemsize for op in loads)
        self._loading_cycles: float = loaded_bytes / self._machine.fill_bytes_per_cycle
        self._known: dict[tuple[Group, bool, int], float] = {}  # the cycles of a group's vector work

    def cycles(self, swapped: Set[Op]) -> float:
        """The estimate, if just these products are swapped."""
        total = 0.0
        stashed: dict[Value, None] = {}
        free: dict[Group, bool] = {}  # whether each group with no products is transposed, once an operand has said
        for colleagues in self._colleagues:
            warps = self._warps([op for group in colleagues for op in group.products], swapped)
            for group in colleagues:
                is_transposed = group.products[0] in swapped
                total += self._vector_cycles(group, is_transposed, warps)
                for op in group.products:
                    is_swapped = op in swapped
                    left, right = (op.args[1], op.args[0]) if is_swapped else (op.args[0], op.args[1])
                    in_registers = self._lies(left, is_swapped, swapped, free)
                    stashed.update(dict.fromkeys(map(viewed, [right] if in_registers else [left, right])))
                    total += self._times[op] * self._product_cycles(op, is_swapped, in_registers, warps)
                    if is_loaded_across_depth(op, 0 if is_swapped else 1):  # it is read, and written the other way
                        total += self._times[op] * 2 * self._moving_cycles(right)
                    if group.tiles[op.result] != (is_swapped != is_transposed):  # its result has to be turned round
                        total += self._times[op] * 2 * self._moving_cycles(op.result)
        total += sum(self._stashing_cycles(tile) for tile in stashed if tile.kind != "load")
        return max(total, self._loading_cycles)

    def _warps(self, products: list[Op], swapped: Set[Op]) -> int:
        """The warps that a role with these products is likely to have. One group will do for small results."""
        if all(op.result.size <= _SMALL_RESULT for op in products):
            return self._matrix.warps
        strips = max(cdiv(op.result.shape[1 if op in swapped else 0], self._matrix.rows) for op in products)
        groups = next((count for count in _GROUP_COUNTS if strips % count == 0), min(strips, _GROUP_COUNTS[0]))
        return groups * self._matrix.warps

    def _lies(self, operand: Value, transposed: bool, swapped: Set[Op], free: dict[Group, bool]) -> bool:
        """Whether the operand is in registers, and is transposed there or not, as asked."""
        group = self._group_of.get(operand)
        if group is None:
            return viewed(operand).kind != "load"
        first_as_needed = transposed != group.tiles[operand]
        if group.products:
            return (group.products[0] in swapped) == first_as_needed
        return free.setdefault(group, first_as_needed) == first_as_needed

    def _stashing_cycles(self, tile: Value) -> float:
        """What it costs a work item to have this operand in shared memory. Within a recurrence, nothing hides that."""
        op = tile.source
        times = self._times[op] * (1 if tile in op.results else _trips(op))  # a carried tile is new in each step
        delay: int = self._machine.signal_latency if tile in self._recurrent else 0
        return times * (self._moving_cycles(tile) + delay)

    def _product_cycles(self, product: Op, is_swapped: bool, left_in_registers: bool, warps: int) -> float:
        """The time of the multiply-adds, or that of reading the operands from shared memory if that is longer."""
        matrix, machine = self._matrix, self._machine
        rows, columns = reversed(product.result.shape) if is_swapped else product.result.shape
        rows = round_up(rows, matrix.rows * warps // matrix.warps)
        columns = round_up(columns, matrix.columns.step)
        depth, itemsize = product.args[0].shape[1], product.args[0].dtype.itemsize
        lines_read = rows // matrix.rows * columns + (0 if left_in_registers else rows)
        reading: float = lines_read * depth * itemsize / machine.scratchpad_bytes_per_cycle
        multiplying: float = rows * columns * depth / machine.multiply_adds_per_cycle
        if "truncates" in product.attrs:  # an instruction has half the depth of one on 16 bits
            multiplying *= 2
        return max(reading, multiplying)

    def _moving_cycles(self, tile: Value) -> float:
        """The time to put a tile into shared memory, and for the warps to meet."""
        cycles: float = tile.size * tile.dtype.itemsize / self._machine.scratchpad_bytes_per_cycle
        return cycles + self._machine.wait_cycles

    def _vector_cycles(self, group: Group, is_transposed: bool, warps: int) -> float:
        """The time of a group's vector work and stores, in a role of so many warps."""
        key = group, is_transposed, warps
        if key not in self._known:
            upright = self._matrix.result_layout(warps)
            layouts = {is_transposed: upright, not is_transposed: upright.transposed()}  # by how a tile lies
            total = 0.0
            for op in self._vector_work[group]:
                tile = op.args[0] if op.kind in ("store", *REDUCTIONS) else op.result
                layout = layouts[group.tiles.get(tile, False)]
                total += self._times[op] * self._op_cycles(op, tile, layout, warps)
            self._known[key] = total
        return self._known[key]

    def _op_cycles(self, op: Op, tile: Value, layout: Registers, warps: int) -> float:
        """The time of a store or of vector work, whose largest tile has this layout."""
        machine = self._machine
        if op.kind == "store":
            return tile.size / _SCATTERED_PER_CYCLE if self._is_scattered(op, layout) else 0
        threads = warps * WARP_LANES
        lanes = machine.special_lanes if KINDS[op.kind].unit == "special" else machine.vector_lanes
        cycles: float = math.prod(layout.counts(tile.shape)) * threads / lanes
        if op.kind in REDUCTIONS or op.kind == "cumsum":
            along = layout.along(tile.shape, op.attrs["axis"])
            shuffles = math.prod(layout.counts(op.result.shape)) * math.log2(along.lanes)
            cycles += shuffles * warps
            if along.warps > 1:
                cycles += 2 * self._moving_cycles(op.result)
        return cycles

    def _is_scattered(self, store: Op, layout: Registers) -> bool:
        """Whether the tile lies across its array's contiguous axis, and so leaves in pieces that are too small.

        A tile that is added, or has 16 bits, may be turned round as it is staged. Of any other, neighbouring lanes
        still fill a sector.
        """
        tile = store.args[0]
        if len(tile.shape) < 2 or min(tile.shape) == 1 or layout.is_transposed == lies_by_columns(store):
            return False
        _, columns = layout.extents(tile.shape)
        if "atomic" in store.attrs:
            return columns % self._matrix.columns.step != 0 or columns > WIDEST_SUMS
        return tile.dtype in HALVES and not self._matrix.stages_halves(columns)


def _trips(op: Op) -> int:
    """How often the op runs its body: a typical number if it is a loop whose bounds are not known."""
    if op.kind != "for":
        return 1
    start, stop = op.args[0].literal, op.args[1].literal
    if start is None or stop is None or is_endless(op):
        return TYPICAL_TRIPS
    return len(range(start, stop, op.attrs["step"]))


def _likely_roles(body: Block, groups: list[Group], carried_tiles: list[Value]) -> list[list[Group]]:
    """Sorts the groups by whether they run ahead of the recurrences, in them or after them. Each may be a role."""
    fed, feeding = dependents(body, carried_tiles), ancestors(body, carried_tiles)
    roles: defaultdict[tuple[bool, bool], list[Group]] = defaultdict(list)
    for group in groups:
        is_fed = not fed.isdisjoint(group.tiles)
        roles[is_fed, is_fed and not feeding.isdisjoint(group.tiles)].append(group)
    return list(roles.values())
