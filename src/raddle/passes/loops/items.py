"""Decides which blocks take which work items, and in what order.

Items are visited in bands. The `minor` axis is the one that their lengths depend on, or else the last; a band is some
neighbouring values of the other axes, and it is finished, longest items first, before the next begins. That keeps what
the band shares in L2. Two blocks whose items load the same tiles form a cluster and fetch half each.

    parallel m, n       =>      parallel m, n, band  axis=1 step=-1
        load b[k, j]                load b[k, j] multicast
"""

import functools
import math
from typing import Any

import numpy as np

from raddle.analysis.flow import computed_by_math, dependents
from raddle.analysis.nesting import controls, in_loops
from raddle.errors import CompileError
from raddle.ir.build import Builder
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Program, Value, literal
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, evaluate
from raddle.ir.types import float32, int32
from raddle.machines import Machine
from raddle.passes.cost import matrix_cycles
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_L2_SHARE = 0.64  # of L2 that a band's tiles may fill
_SHARERS = 4  # blocks that start on each of a band's rows, so that they do not all wait for memory at once
_ADDERS = 16  # the same, if they add to the row's sums


@compiler_pass(
    needs=[Fact.PLACES],
    before=[Fact.FLAT, Fact.CHANNELS],
    gives=[Fact.ITEM_ORDER],
    decides=["persistent", "dynamic", "band", "cluster"],
)
def order_work(program: Program, schedule: Schedule, target: Target) -> None:
    machine = target.machine
    items = program.items
    varying = [dependents(items.body, [index]) for index in items.body.params]
    deciders = {value for op in items.body.walk() for value in controls(op)}
    uneven = [axis for axis, values in enumerate(varying) if values & deciders]
    minor, program.uneven = uneven[-1] if uneven else len(varying) - 1, bool(uneven)
    looped = [op for op in in_loops(items.body) if op.kind == "load" and op.result.shape]
    if schedule.cluster != 1:
        _choose_cluster(program, schedule, machine, looped, varying, uneven)
    if schedule.persistent is None:
        schedule.persistent = program.roles[0].copies_asynchronously
    can_draw = schedule.persistent and program.cluster == 1 and program.roles[0].copies_asynchronously
    if schedule.dynamic and not can_draw:
        raise CompileError("a dynamic schedule needs persistent blocks, a loader and no cluster", items.position)
    if schedule.dynamic is None:
        schedule.dynamic = can_draw and bool(uneven)

    def follows(op: Op, axis: int) -> bool:
        """A loop's index covers much the same range whatever its bounds are, so it does not count."""
        place = op.args[op.kind == "store" :]
        return any(x in varying[axis] and _reaches(x, items.body.params[axis]) for x in place)

    majors = [axis for axis in range(len(varying)) if axis != minor]
    along_minor = [op for op in looped if not follows(op, minor)]
    along_major = [op for op in looped if majors and not follows(op, majors[-1])]
    adding = any("adds" in op.attrs and not follows(op, minor) for op in in_loops(items.body))
    if schedule.band is None and adding:
        schedule.band = 0
    elif schedule.band is None and along_minor and along_major:
        ratio = sum(op.result.size for op in along_major) / sum(op.result.size for op in along_minor)
        schedule.band = max(1, round(math.sqrt(machine.multiprocessors * ratio)))  # the blocks cover a square
    elif schedule.band is None:
        schedule.band = 0 if uneven else 1
    build = Builder([], items.position)
    band = literal(schedule.band)
    if schedule.band == 0 and adding:  # sums that leave L2 cost a read and a write, so the band's items start together
        together = build("floordiv", machine.multiprocessors, build("maximum", items.args[minor], 1))
        band = build("minimum", together, machine.multiprocessors // _ADDERS)
    elif schedule.band == 0:  # as many as fit in L2
        size = literal(1, float32)
        for array in dict.fromkeys(op.attrs["window"].array for op in along_minor):
            factors = [build.convert(x, float32) for x in (*array.sizes, literal(array.dtype.itemsize))]
            size = build("add", size, functools.reduce(functools.partial(build, "mul"), factors))
        fitting = build("div", literal(_L2_SHARE * machine.l2_bytes, float32), size)
        for axis in majors:
            fitting = build("mul", fitting, build.convert(items.args[axis], float32))
        band = build("minimum", build.convert(fitting, int32), machine.multiprocessors // _SHARERS)
    if program.cluster > 1 and program.cluster_axis != minor:  # the argument counts rows of clusters
        band = build("floordiv", band, program.cluster)
    band = build("maximum", band, 1)
    program.body.ops[-1:-1] = build.ops
    items.args.append(band)
    index = items.body.params[minor]
    items.attrs.update({"axis": minor, "step": -1 if _trips(items, index, 7) > _trips(items, index, 0) else 1})


def _reaches(value: Value, index: Value) -> bool:
    seen, work = set(), [value]
    while work:
        if (value := work.pop()) not in seen:
            seen.add(value)
            work += value.source.reads() if value.op and value in value.source.results else []
    return index in seen


def _trips(items: Op, index: Value, at: int) -> int:
    """The steps that an item takes, for made-up sizes; only how it changes with `index` matters."""

    @memoised
    def guess(value: Value) -> Any:
        if value.literal is not None:
            return value.literal
        if value.op and KINDS[value.kind].meaning and not any(x.shape for x in (value, *value.op.args)):
            return evaluate(value.op, [guess(arg) for arg in value.op.args])
        return np.array(at if value is index else 0 if value.op else 4096).astype(value.dtype)[()]

    with np.errstate(all="ignore"):
        loops = [op for op in items.body.walk() if op.kind == "for"]
        return sum(len(range(guess(op.args[0]), guess(op.args[1]), op.attrs["step"])) for op in loops)


def _choose_cluster(
    program: Program,
    schedule: Schedule,
    machine: Machine,
    looped: list[Op],
    varying: list[set[Value]],
    uneven: list[int],
) -> None:
    items, late = program.items, computed_by_math(program)
    fetched = [op for op in looped if op.role and op.role.copies_asynchronously]
    in_step = not any("ordered" in op.attrs or late.intersection(controls(op)) for op in items.body.walk())
    shared = {
        axis: [op for op in fetched if values.isdisjoint(op.args) and op.result.scratch.pieces(2)]
        for axis, values in enumerate(varying)
        if in_step and axis not in uneven and items.args[axis].literal != 1
    }

    def size(loads: list[Op]) -> int:
        return sum(op.result.scratch.bytes for op in loads)

    axis = max(shared, key=lambda axis: size(shared[axis]), default=0)
    if schedule.cluster is None:
        starved = size(fetched) > machine.l2_bytes_per_cycle * matrix_cycles(items.body, machine)
        schedule.cluster = 2 if starved and shared.get(axis) and not schedule.dynamic else 1
    if schedule.cluster > 1:
        if not shared.get(axis):
            raise CompileError("a cluster needs neighbouring items that load the same tiles in step", items.position)
        program.cluster, program.cluster_axis = schedule.cluster, axis
        for op in shared[axis]:
            op.attrs["multicast"] = True
