"""Orders the accesses to an array in which one work item may touch an element twice. It assumes that ops have roles.

store@math a[i], x              barrier math, storer;  store@math a[i], x
y = load@storer a[i]    =>      barrier math, storer;  y = load@storer a[i]
"""

import math
from collections.abc import Mapping

from raddle.analysis.integers import advance
from raddle.analysis.nesting import nesting
from raddle.ir.core import Array, Op, Program
from raddle.ir.edit import rebuild


def _revisited(program: Program) -> set[Array]:
    """The written arrays in which one work item may touch an element twice."""
    accesses = {op: around for op, around in nesting(program.body) if op.kind in ("load", "store")}

    def moves_on(op: Op, loop: Op) -> bool:
        window = op.attrs["window"]
        return any(abs(advance(x, loop) or 0) >= (n or 1) for x, n in zip(window.starts(op), window.extents))

    def constant_ranges(op: Op) -> list[range | None]:
        window = op.attrs["window"]
        starts = [None if x.literal is None else int(x.literal) for x in window.starts(op)]
        return [None if x is None else range(x, x + (n or 1)) for x, n in zip(starts, window.extents)]

    def may_meet(a: Op, b: Op) -> bool:
        apart = any(x and y and (x.stop <= y.start or y.stop <= x.start) for x, y in zip(ranges[a], ranges[b]))
        return a is not b and not apart

    ranges = {op: constant_ranges(op) for op in accesses}
    found = set()
    for array in program.written:
        groups = [[op for op in accesses if op.attrs["window"].array is array]]
        for axis in range(len(array.sizes)):
            groups = [part for group in groups for part in _overlapping({op: ranges[op][axis] for op in group})]
        if any(
            any(may_meet(op, x) for x in group) or not all(moves_on(op, x) for x in accesses[op] if x.kind == "for")
            for group in groups
            for op in group
            if op.kind == "store" and "adds" not in op.attrs
        ):
            found.add(array)
    return found


def _overlapping(ranges: Mapping[Op, range | None]) -> list[list[Op]]:
    """Groups of the ops whose ranges are apart from all other groups'. None may be anywhere."""
    known = {op: x for op, x in ranges.items() if x}
    if len(known) < len(ranges):
        return [list(ranges)]
    groups, end = list[list[Op]](), -math.inf
    for op in sorted(known, key=lambda op: known[op].start):
        if known[op].start >= end:
            groups.append([])
        groups[-1].append(op)
        end = max(end, known[op].stop)
    return groups


def order_accesses(program: Program) -> None:
    """Another thread may have touched the same element, so all those that use the array meet first."""
    for array in sorted(_revisited(program), key=lambda array: array.index):
        accesses = {op for op in program.find("load", "store") if op.attrs["window"].array is array}
        roles = tuple(role for role in program.roles if any(op.role is role for op in accesses))
        for op, build in rebuild(program.body):
            if op in accesses:
                build.op("barrier", roles=roles).role = None
                op.attrs["ordered"] = True
            build.ops.append(op)


def has_ordered_access(op: Op) -> bool:
    """Whether the op is, or holds, a load or store that must stay behind its barrier and in order with the others."""
    return any("ordered" in inner.attrs for inner in op.walk())
