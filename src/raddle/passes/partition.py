"""Chooses the roles, and who does each load.

A load that feeds the matrix unit goes to the loader, which drives the copy engine, or to the copier's ordinary loads
where that cannot address it. Everything else is the math role's, split by rows over its warp groups. A load stays
there too if it may alias a store, or if its address or whether it runs depends on what that role computes.

    x = load a[..]              x = load a[..] role=loader
    y = dot x, w        =>      y = dot x, w
    store c[..], y              store c[..], y
"""

from collections import Counter

from raddle.ir.core import Array, Op, Program, Role
from raddle.ir.edit import rebuild
from raddle.ir.types import cdiv
from raddle.machines import Machine
from raddle.passes.analysis import advance, computed_by_math, controls, copy_engine_obstacle, nesting, untransposed
from raddle.passes.cost import WARP_GROUP
from raddle.passes.schedule import Schedule

_WORTH_STREAMING = 2048  # elements


def group_counts(program: Program) -> list[int]:
    """The numbers of math warp groups worth trying, best first."""
    if products := program.find("dot"):
        strips = max(cdiv(op.result.shape[0], 64) for op in products)
        return [n for n in (2, 3, 4) if strips % n == 0] or [min(strips, 2)]
    largest = max(value.size for op in program.body.walk() for value in (*op.args, *op.results))
    return [1, 2, 4] if largest <= 4096 else [2, 4]


def partition(program: Program, schedule: Schedule, machine: Machine) -> None:
    assert schedule.groups is not None
    loader, copier = Role("loader", 1, solo=True), Role("copier", WARP_GROUP - 1)
    operands = {untransposed(arg) for op in program.find("dot") for arg in op.args[:2]}
    late, written = computed_by_math(program), program.written
    for op, around in nesting(program.items.body):
        if op.kind != "load" or len(op.result.shape) != 2:
            continue
        deciders = [*op.args, *(value for outer in around for value in controls(outer))]
        obstacle = None
        if op.attrs["window"].array in written:
            obstacle = "the kernel also writes this array"
        elif not late.isdisjoint(deciders):
            obstacle = "it depends on a value computed from tiles or read from a written array"
        if op.result in operands:
            if obstacle is None:
                obstacle = copy_engine_obstacle(op)
                op.attrs["role"] = copier if obstacle else loader
            if obstacle:
                program.slow_paths.append(f"{op.position}: an operand is fetched by ordinary loads: {obstacle}")
        elif schedule.stream and operands and obstacle is None and op.result.size >= _WORTH_STREAMING:
            looped = any(outer.kind == "for" for outer in around)
            if looped and copy_engine_obstacle(op) is None:
                op.attrs["role"] = loader
    used = {op.attrs.get("role") for op in program.find("load")}
    helpers = [loader, copier] if copier in used else [loader] if loader in used else []
    program.roles = [*helpers, Role("math", WARP_GROUP * schedule.groups)]
    _order_accesses(program)


def _revisited(program: Program) -> set[Array]:
    """The written arrays in which one work item may touch an element twice."""
    accesses = [(op, around) for op, around in nesting(program.body) if op.kind in ("load", "store")]
    counts = Counter(op.attrs["window"].array for op, _ in accesses)

    def moves_on(op: Op, loop: Op) -> bool:
        window = op.attrs["window"]
        return any(abs(advance(x, loop) or 0) >= (n or 1) for x, n in zip(window.starts(op), window.extents))

    return {
        op.attrs["window"].array
        for op, around in accesses
        if op.kind == "store"
        and (counts[op.attrs["window"].array] > 1 or not all(moves_on(op, x) for x in around if x.kind == "for"))
    }


def _order_accesses(program: Program) -> None:
    """Another thread of the role may have touched the same element, so they all meet first."""
    arrays = _revisited(program)
    for op, build in rebuild(program.body):
        if op.kind in ("load", "store") and op.attrs["window"].array in arrays:
            build.op("barrier")
            op.attrs["ordered"] = True
        build.ops.append(op)
