"""Orders the accesses to an array in which one work item may touch an element twice.

It assumes that ops have roles. A target's pass calls it once it has given them out.
It guarantees that such an array's loads and stores are marked `ordered`, and that each has a barrier before it.

    store@math a[i], x              barrier math, storer;  store@math a[i], x
    y = load@storer a[i]    =>      barrier math, storer;  y = load@storer a[i]
"""

import math
from dataclasses import dataclass

from raddle.analysis.integers import advance
from raddle.analysis.nesting import nesting
from raddle.ir.arrays import Array
from raddle.ir.core import Op, Program
from raddle.ir.edit import rebuild


def order_accesses(program: Program) -> None:
    """Makes all the roles that use such an array meet before each access.

    Even one role must meet, since another of its threads may have touched the same element.
    """
    for array in sorted(revisited_arrays(program), key=lambda array: array.index):
        accesses = {op for op in program.find("load", "store") if op.attrs["window"].array is array}
        involved = {op.role for op in accesses}
        roles = tuple(role for role in program.roles if role in involved)
        for op, build in rebuild(program.body):
            if op in accesses:
                barrier = build.op("barrier", roles=roles)
                barrier.role = None  # it is all of theirs
                op.attrs["ordered"] = True
            build.ops.append(op)


def has_ordered_access(op: Op) -> bool:
    """Whether the op is, or holds, a load or store that must stay behind its barrier and in order with the others."""
    return any("ordered" in inner.attrs for inner in op.walk())


@dataclass(eq=False)
class _Access:
    """A load or a store, with what is known of the elements that it touches."""

    op: Op
    loops: list[Op]  # those around it
    ranges: list[range | None]  # the indices that it covers along each axis; None if they may be anywhere

    @property
    def overwrites(self) -> bool:
        """Whether it is a plain store. Atomic adds may come in any order."""
        return self.op.kind == "store" and "atomic" not in self.op.attrs

    def may_meet(self, other: "_Access") -> bool:
        """Whether the two may touch the same element."""
        for mine, theirs in zip(self.ranges, other.ranges):
            if mine and theirs and (mine.stop <= theirs.start or theirs.stop <= mine.start):
                return False
        return True

    def moves_on_in(self, loop: Op) -> bool:
        """Whether each step of the loop takes it clear of the elements of the step before."""
        window = self.op.attrs["window"]
        for start, extent in zip(window.starts(self.op), window.extents):
            distance = 0 if start.shape else abs(advance(start, loop) or 0)
            if distance >= (extent or 1):
                return True
        return False


def revisited_arrays(program: Program) -> list[Array]:
    """The written arrays in which one work item may touch an element twice."""
    accesses: dict[Array, list[_Access]] = {array: [] for array in program.written}
    for op, around in nesting(program.body):
        if op.kind in ("load", "store") and op.attrs["window"].array in accesses and not op.attrs["window"].is_apart:
            loops = [outer for outer in around if outer.kind == "for"]
            accesses[op.attrs["window"].array].append(_Access(op, loops, _constant_ranges(op)))

    revisited = []
    for array, all_accesses in accesses.items():
        # An unrolled kernel has many accesses, so they are sorted into groups before pairs are compared.
        groups = [all_accesses]
        for axis in range(len(array.sizes)):
            groups = [part for group in groups for part in _groups_apart(group, axis)]
        if any(map(_touches_twice, groups)):
            revisited.append(array)
    return revisited


def _constant_ranges(op: Op) -> list[range | None]:
    """For each axis of the array, the indices that the op covers, if its start there is a literal."""
    window = op.attrs["window"]
    ranges: list[range | None] = []
    for start, extent in zip(window.starts(op), window.extents):
        if start.literal is None:
            ranges.append(None)
        else:
            ranges.append(range(int(start.literal), int(start.literal) + (extent or 1)))
    return ranges


def _groups_apart(accesses: list[_Access], axis: int) -> list[list[_Access]]:
    """The accesses in groups, each of which is apart from all the others along this axis."""
    covered: dict[_Access, range] = {}
    for access in accesses:
        indices = access.ranges[axis]
        if not indices:
            return [accesses]
        covered[access] = indices
    groups: list[list[_Access]] = []
    end = -math.inf
    for access in sorted(accesses, key=lambda access: covered[access].start):
        if covered[access].start >= end:
            groups.append([])
        groups[-1].append(access)
        end = max(end, covered[access].stop)
    return groups


def _touches_twice(group: list[_Access]) -> bool:
    """Whether a store in the group may meet another of its accesses, or itself in another step of a loop."""
    for store in group:
        if not store.overwrites:
            continue
        if any(other is not store and store.may_meet(other) for other in group):
            return True
        if not all(store.moves_on_in(loop) for loop in store.loops):
            return True
    return False
