"""Orders the ops of a block so that products are issued early and awaited late.

issue a; await a; exp2 x; use a     =>      issue a; exp2 x; await a; use a
"""

import itertools
from collections.abc import Container, Mapping

from raddle.analysis.dependences import dependences, descendants, fetches
from raddle.analysis.values import index_tiles, viewed
from raddle.ir.core import Block, Op, Role, Value
from raddle.ir.edit import users
from raddle.machines import Machine
from raddle.passes.cost import cycles
from raddle.targets.nvidia.registers import Pressure, register_need, registers_of

_FEW = 2  # registers
_STRETCH = 200  # ops; the work of ordering them grows with the cube of this


def reorder(body: Block, machine: Machine, allowed: Mapping[Role, int]) -> None:
    """List scheduling of a loop's body. If that takes more registers than are `allowed`, it is redone within them."""
    written = body.ops
    body.ops = _listed(body, machine, {})
    if any(register_need(body, role) > count for role, count in allowed.items()):
        body.ops = written
        body.ops = _listed(body, machine, allowed)


def sink_waits(body: Block) -> None:
    """Keeps the order as written, but awaits each product only when something needs it. It takes few more registers."""
    before, position, done = dependences(body), {op: i for i, op in enumerate(body.ops)}, dict[Op, None]()
    _keep_operands(body, before)
    lazy = {op for op in body.ops if op.kind in ("await", "collect", "release", "neg") or _only_prepares(op)}
    for role in {op.role for op in body.ops}:  # its products end in turn
        for first, second in itertools.pairwise(op for op in body.ops if op.kind == "await" and op.role is role):
            before[second].append(first)
    releases = [op for op in body.ops if op.kind == "release"]
    for op in sorted(body.ops, key=lazy.__contains__):
        for step in sorted(_needed(before, op, done), key=position.__getitem__):
            done[step] = None
            done |= {x: None for x in releases if x not in done and all(map(done.__contains__, before[x]))}
    body.ops = list(done)


def _keep_operands(body: Block, before: dict[Op, list[Op]]) -> None:
    """A carried tile's next value takes its registers, so that must wait for a product that reads them."""
    for param, passed in zip(body.params[1:], body.yields):
        if param.shape and (made := viewed(passed).op) and made in before and not param.in_scratchpad:
            earlier = body.ops[: body.ops.index(made)]
            before[made] += [op for op in earlier if op.kind == "await" and param in map(viewed, op.args)]


def _only_prepares(op: Op) -> bool:
    """Whether doing it early would take registers and save next to no time."""
    widens = op.kind == "convert" and op.result.dtype.itemsize > op.args[0].dtype.itemsize and op.result.shape
    reads = op.kind == "read" and registers_of(op.result) > _FEW
    return fetches(op) or reads or op.kind in ("transpose", "reshape") or "ahead" in op.attrs or bool(widens)


def _scale_late(before: dict[Op, list[Op]], uses: Mapping[Value, list[Op]]) -> None:
    """An accumulator is scaled under the last product that leads to its own, but not under the first of several.

    Any earlier, ptxas copies it or waits for the products in flight.
    """
    for op in (op for op in before if op.kind == "issue" and op.args[2:]):
        if (scaling := op.args[2].op) in before and scaling.kind == "mul" and uses[scaling.result] == [op]:
            leading = list(filter((_needed(before, op) - {op}).__contains__, before))
            before[scaling] += [x for x in leading if x.kind == "issue"] + [x for x in leading if x.kind == "await"][:1]


def _needed(before: dict[Op, list[Op]], op: Op, done: Container[Op] = ()) -> set[Op]:
    """It and all that must come before it."""
    found, work = set(), [op]
    while work:
        if (need := work.pop()) not in done and need not in found:
            found.add(need)
            work += before[need]
    return found


def _listed(body: Block, machine: Machine, allowed: Mapping[Role, int]) -> list[Op]:
    """An op that only fetches an operand waits until something needs it. A long body is ordered a stretch at a time."""
    before, uses, cheap = dependences(body), users(body), index_tiles(body)
    _keep_operands(body, before)
    lazy = {op for op in body.ops if _only_prepares(op) or cheap.intersection(op.results)}
    pressures = [Pressure(body, role) for role in allowed if not role.minor]
    limits = [(x, set(filter(x.concerns, body.ops)), max(allowed[x.role], x.need(body))) for x in pressures]
    ordered, live = list[Op](), set(body.yields)
    for start in reversed(range(0, len(body.ops), _STRETCH)):
        members = set(ops := body.ops[start : start + _STRETCH])
        within = {op: [need for need in before[op] if need in members] for op in ops}
        _scale_late(within, uses)
        ordered[:0] = _listed_stretch(within, list(live), lazy, limits, machine)
        for op in reversed(ops) if start else ():
            live.difference_update(op.results)
            live.update(op.reads())
    return ordered


def _listed_stretch(
    before: dict[Op, list[Op]],
    live: list[Value],
    lazy: set[Op],
    limits: list[tuple[Pressure, set[Op], int]],
    machine: Machine,
) -> list[Op]:
    """An op goes ahead of its turn only if the registers would do were all the others then to follow in theirs."""
    position, remaining = {op: i for i, op in enumerate(before)}, dict.fromkeys(before, 0.0)
    for op in reversed(before):
        time = remaining[op] + cycles(op, machine)
        for need in before[op]:
            remaining[need] = max(remaining[need], time)
    releases, issues = ([op for op in before if op.kind == kind] for kind in ("release", "issue"))
    done, left = dict[Op, None](), before.copy()
    refused: set[Op] = set()

    def take(op: Op) -> list[Op]:
        """The ops that are done with it; none if it is refused."""
        missing = _needed(before, op, done)
        steps = sorted(missing, key=position.__getitem__)
        for pressure, own, limit in limits:
            if not own.isdisjoint(steps) and op is not next(iter(left)):
                order = [*done, *steps, *itertools.filterfalse(missing.__contains__, left)]
                if pressure.need(Block([], list(filter(own.__contains__, order)), live)) > limit:
                    refused.add(op)
                    return []
        for step in steps:
            done[step] = None
            del left[step]
        return steps

    def best(ready: dict[Op, None]) -> Op | None:
        return (
            next((op for op in releases if op in ready and all(x in done for x in before[op])), None)
            or max(filter(ready.__contains__, issues), key=remaining.__getitem__, default=None)
            or next((op for op in ready if op.kind != "release"), None)
        )

    while left:
        blocked = descendants(left, [op for op in left if op.kind == "await" or op in refused])
        ready = {op: None for op in left if op not in blocked and op not in lazy}
        while (chosen := best(ready)) and (steps := take(chosen)) and blocked.isdisjoint(steps):
            for step in steps:
                ready.pop(step, None)
        if left and not chosen:
            issued = {ticket: i for i, op in enumerate(done) for ticket in op.results}
            first, awaits = next(iter(left)), [op for op in left if op.kind == "await" and op.args[0].op not in left]
            if not take(min(awaits, key=lambda op: issued.get(op.args[0], -1), default=first)):
                take(first)
            refused.clear()
    return list(done)
