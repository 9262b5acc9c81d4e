"""Software-pipelines the innermost loops of a control role that shares one queue between its copies and products.

Each tile that changes role, outside a recurrence, starts a new stage, and a load comes one stage before its first use.
A step runs the last stage first, so no role waits for what another makes in the same step.

    for t:                                  for t:
        k = load;  s = dot q, k     =>          acc = f(acc, y[t - 4]);  y[t - 3] = dot p[t - 3], v[t - 3]
        p = exp2 s                              p[t - 2] = exp2 s[t - 2]
        v = load;  y = dot p, v                 v[t - 2] = load;  s[t - 1] = dot q, k[t - 1]
        acc = f(acc, y)                         k[t] = load
"""

import itertools
from collections import defaultdict

from raddle.analysis.nesting import is_innermost
from raddle.analysis.statements import is_fused
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead
from raddle.ir.facts import Fact
from raddle.machines import Machine
from raddle.passes.loops.rotate import Cut, rotate
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_LAST_STAGE = 4


@compiler_pass(needs=[Fact.CHANNELS], before=[Fact.SCALARS_SENT], gives=[Fact.PIPELINED])
def skew(program: Program, schedule: Schedule, target: Target) -> None:
    for block in list(program.items.body.blocks()) if schedule.overlap and not schedule.pack else ():
        for loop in [op for op in block.ops if op.kind == "for" and _is_skewed(op)]:
            for op, stage in _stages(loop.body).items():
                op.attrs["due"] = stage
            _skew(block, loop, target.machine)
    for op in program.body.walk():
        op.attrs.pop("due", None)
    remove_dead(program.body)


def _is_skewed(loop: Op) -> bool:
    return is_innermost(loop) and any(
        op.kind == "transfer" and op.attrs["channel"].producer.commands_units for op in loop.body.ops
    )


def _skew(block: Block, loop: Op, machine: Machine) -> None:
    for stage in range(max(op.attrs["due"] for op in loop.body.ops), 0, -1):
        branch = rotate(block, [Cut(loop, {op for op in loop.body.ops if op.attrs["due"] >= stage}, None)], machine)
        block, loop = branch.body, next(op for op in branch.body.ops if op.kind == "for" and "due" not in op.attrs)


def _stages(body: Block) -> dict[Op, int]:
    later = _constraints(body)
    reach = {op: _reachable(later, op) for op in body.ops}
    stages = dict.fromkeys(body.ops, 0)

    def crosses(op: Op, user: Op) -> bool:
        if (
            op.kind != "transfer"
            or user.kind == "release"
            or op in reach[user]
            or set(op.results).isdisjoint(user.reads())
        ):
            return False
        channel = op.attrs["channel"]
        return channel.fetched or any(inner.role not in (None, channel.producer) for inner in user.walk())

    def settle() -> None:
        while behind := [(y, n) for x, y, gap in gaps if (n := min(stages[x] + gap, _LAST_STAGE)) > stages[y]]:
            stages.update(sorted(behind, key=lambda pair: pair[1]))

    gaps = [(op, user, int(crosses(op, user))) for op in body.ops for user in later[op]]
    settle()
    for op in body.ops:
        if op.kind == "transfer" and op.attrs["channel"].fetched:
            stages[op] = max(stages[op], min(stages[user] for user in later[op]) - 1)
    settle()
    return stages


def _constraints(body: Block) -> dict[Op, set[Op]]:
    """For each op, those whose stage may be no earlier."""
    later: dict[Op, set[Op]] = {op: set() for op in body.ops}
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in body.ops:
        for value in op.reads():
            if value.op in later:
                later[value.op].add(op)
                later[op].update([value.source] * is_fused(value))
            if op.kind == "release":
                for reader in (x for x in readers[value] if any(inner.role is op.role for inner in x.walk())):
                    later[reader].add(op)
            else:
                readers[value].append(op)
    written = {inner.args[0] for inner in body.walk() if inner.kind == "write"}
    together = [readers[home] for home in written]
    together += [[*readers[x], *([y.op] if y.op in later else [])] for x, y in zip(body.params[1:], body.yields)]
    together.append(
        [op for op in body.ops if any(x.kind in ("store", "barrier") or "ordered" in x.attrs for x in op.walk())]
    )
    for first, second in (pair for ops in together for pair in itertools.pairwise(ops)):
        later[first].add(second)
        later[second].add(first)
    return later


def _reachable(later: dict[Op, set[Op]], start: Op) -> set[Op]:
    found, work = set[Op](), [start]
    while work:
        new = later[work.pop()] - found
        found |= new
        work += new
    return found
