"""Orders the ops of a loop's body so that products are issued early and awaited late. `pipeline` uses this.

It assumes that each product is an issue and an await, and that each tile has its place.
It guarantees an order that keeps every dependence, so no result changes.

    issue a; await a; exp2 x; use a     =>      issue a; exp2 x; await a; use a

There are two ways. `reorder` is list scheduling, which moves any op. `sink_waits` only puts off the awaits.
In both, a *lazy* op is one that is done only when something needs it.
"""

import itertools
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from raddle.analysis.dependences import dependences, descendants, fetches
from raddle.analysis.values import index_tiles, viewed
from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import users
from raddle.ir.roles import Role
from raddle.machines.figures import GpuFigures
from raddle.targets.nvidia.costs import cycles
from raddle.targets.nvidia.passes.prefetch import slices_in_flight
from raddle.targets.nvidia.registers import Pressure, ProductPressure, product_need, register_need, registers_of

_Graph = dict[Op, list[Op]]  # for each op, in the written order, those that must come before it

_FEW_REGISTERS = 2  # a tile that takes no more may as well be read early
_MANY_FACTORS = 16  # registers; an accumulator that is scaled column by column takes so many for the factors, or more
_STRETCH = 200  # ops that are ordered together; the work grows with the cube of this


class Allowance(NamedTuple):
    """The registers that a thread of a role may need in a loop."""

    in_all: int
    for_products: int


def fits(body: Block, allowed: Mapping[Role, Allowance]) -> bool:
    """Whether every role has the registers for a loop's body in this order."""
    return all(
        register_need(body, role) <= in_all and product_need(body, role) <= for_products
        for role, (in_all, for_products) in allowed.items()
    )


def reorder(body: Block, machine: GpuFigures, allowed: Mapping[Role, Allowance]) -> None:
    """List-schedules a loop's body, in place. If that takes more registers than are `allowed`, it keeps within them."""
    written = body.ops
    body.ops = _list_schedule(body, machine, allowed={})
    if not fits(body, allowed):
        body.ops = written
        body.ops = _list_schedule(body, machine, allowed)


def sink_waits(body: Block) -> None:
    """Keeps the order as written, but awaits each product only when something needs it. It takes few more registers."""
    before = _dependences_in_registers(body)
    _await_in_turn(body, before)
    eager: list[Op] = []
    lazy: list[Op] = []
    for op in body.ops:
        if op.kind in ("await", "collect", "release", "neg") or _only_prepares(op):
            lazy.append(op)
        else:
            eager.append(op)

    position = {op: index for index, op in enumerate(body.ops)}
    releases = [op for op in body.ops if op.kind == "release"]
    done: dict[Op, None] = {}  # in the new order
    for op in eager + lazy:
        for step in sorted(_with_predecessors(before, op, done), key=position.__getitem__):
            done[step] = None
            # A slot is released as soon as it can be.
            due = [release for release in releases if release not in done and _can_run(before, release, done)]
            done.update(dict.fromkeys(due))
    body.ops = list(done)


def _dependences_in_registers(body: Block) -> _Graph:
    """The body's dependences, and those that come from reusing registers.

    A carried tile's next value takes its registers. So it must wait for any product that still reads them.
    """
    before = dependences(body)
    for param, passed in zip(body.params[1:], body.yields):
        maker = viewed(passed).op
        if maker is None or maker not in before or not param.shape or param.in_scratchpad:
            continue
        earlier = body.ops[: body.ops.index(maker)]
        before[maker] += [op for op in earlier if op.kind == "await" and param in map(viewed, op.args)]
    _limit_slices_in_flight(body, before)
    return before


def _limit_slices_in_flight(body: Block, before: _Graph) -> None:
    """Makes each slice wait for the one that was issued so many before it, in its own step or in the last."""
    awaits = {op.args[0]: op for op in body.ops if op.kind == "await"}
    carried_as = dict(zip(reversed(body.yields), reversed(body.params)))
    position = {op: index for index, op in enumerate(body.ops)}
    for role in dict.fromkeys(op.role for op in body.ops if op.kind == "issue"):
        slices, most = slices_in_flight(body, role)
        for number, op in enumerate(slices):
            ticket = slices[number - most].results[1]
            earlier = awaits.get(ticket if number >= most else carried_as.get(ticket, ticket))
            if earlier and position[earlier] < position[op]:
                before[op].append(earlier)


def _await_in_turn(body: Block, before: _Graph) -> None:
    """Makes each role's awaits keep their order, since its products end in the order in which they were issued."""
    awaits: defaultdict[Role | None, list[Op]] = defaultdict(list)
    for op in body.ops:
        if op.kind == "await":
            awaits[op.role].append(op)
    for own in awaits.values():
        for first, second in itertools.pairwise(own):
            before[second].append(first)


def _scale_late(before: _Graph, uses: Mapping[Value, list[Op]]) -> None:
    """Holds back each multiplication that only scales an accumulator for its next product.

    It is to run under the last product that leads to that one, but not under the first of several. Any earlier, ptxas
    copies the accumulator or waits for the products in flight.
    """
    for product in before:
        if product.kind != "issue" or not product.args[2:]:
            continue
        scaling = product.args[2].op
        if scaling is None or scaling not in before or scaling.kind != "mul" or uses[scaling.result] != [product]:
            continue
        needed = _with_predecessors(before, product) - {product}
        issues = [op for op in before if op in needed and op.kind == "issue"]
        awaits = [op for op in before if op in needed and op.kind == "await"]
        before[scaling] += issues + awaits[:1]
        readers = _earlier_readers(before, scaling, uses)
        before[scaling] += readers
        if not awaits:  # nothing holds the scaling back
            _keep_from_first_products(before, scaling, readers)


def _keep_from_first_products(before: _Graph, scaling: Op, readers: list[Op]) -> None:
    """Keeps an accumulator's other readers, and so its scaling, from moving up under the first products of a step."""
    for op in readers:
        before[op] += _first_await_before(before, op)
    if min(map(registers_of, scaling.args)) >= _MANY_FACTORS:
        before[scaling] += _ends_of_copies(before, readers, scaling)


def _first_await_before(before: _Graph, later: Op) -> list[Op]:
    """The first await of this op's role, if it is written before the op; or else nothing."""
    earlier = itertools.takewhile(lambda op: op is not later, before)
    return [op for op in earlier if op.kind == "await" and op.role is later.role][:1]


def _earlier_readers(before: _Graph, scaling: Op, uses: Mapping[Value, list[Op]]) -> list[Op]:
    """The ops written before the scaling that read the tile which it scales. After them it can work in place."""
    earlier = set(itertools.takewhile(lambda op: op is not scaling, before))
    tiles = [arg for arg in scaling.args if arg.shape == scaling.result.shape]
    return [op for tile in tiles for op in uses[tile] if op in earlier]


def _ends_of_copies(before: _Graph, readers: list[Op], scaling: Op) -> list[Op]:
    """The awaits, written before the scaling, of the products that take those readers' results from registers.

    Beside such a copy of the accumulator and many factors, ptxas finds no room to scale it in place.
    """
    copies = {result for op in readers for result in op.results}
    earlier = itertools.takewhile(lambda op: op is not scaling, before)
    return [op for op in earlier if op.kind == "await" and not copies.isdisjoint(map(viewed, op.args))]


def _only_prepares(op: Op) -> bool:
    """Whether doing the op early would take registers and save next to no time."""
    if fetches(op) or op.kind in ("transpose", "reshape", "unpack") or "ahead" in op.attrs:
        return True
    if op.kind == "read":
        return registers_of(op.result) > _FEW_REGISTERS
    if op.kind == "convert" and op.result.shape:
        return op.result.dtype.itemsize > op.args[0].dtype.itemsize
    return False


def _with_predecessors(before: _Graph, op: Op, done: Container[Op] = ()) -> set[Op]:
    """The op and all that must come before it, less those that are done."""
    found = set()
    work = [op]
    while work:
        each = work.pop()
        if each not in done and each not in found:
            found.add(each)
            work += before[each]
    return found


def _can_run(before: _Graph, op: Op, done: Container[Op]) -> bool:
    """Whether all that must come before the op is done."""
    return all(map(done.__contains__, before[op]))


class _RegisterLimit(NamedTuple):
    """What one role may use."""

    pressure: Pressure | ProductPressure
    ops: set[Op]  # whose order matters to it
    most: int


def _register_limits(body: Block, allowed: Mapping[Role, Allowance]) -> list[_RegisterLimit]:
    """The limits of the roles that have whole warp groups. Each may use at least what it does in the written order."""
    limits = []
    for role, (in_all, for_products) in allowed.items():
        if not role.is_less_than_a_group:
            pressure = Pressure(body, role)
            ops = {op for op in body.ops if pressure.concerns(op)}
            limits.append(_RegisterLimit(pressure, ops, max(in_all, pressure.need(body))))
            of_products = ProductPressure(body, role)
            limits.append(_RegisterLimit(of_products, ops, max(for_products, of_products.need(body))))
    return limits


def _list_schedule(body: Block, machine: GpuFigures, allowed: Mapping[Role, Allowance]) -> list[Op]:
    """The body's ops in a new order. A long body is ordered a stretch at a time, from its end."""
    before = _dependences_in_registers(body)
    uses = users(body)
    recomputed = index_tiles(body)
    lazy = {op for op in body.ops if _only_prepares(op) or not recomputed.isdisjoint(op.results)}
    limits = _register_limits(body, allowed)

    ordered: list[Op] = []
    live = set(body.yields)  # after the stretch at hand
    for start in reversed(range(0, len(body.ops), _STRETCH)):
        stretch = body.ops[start : start + _STRETCH]
        members = set(stretch)
        within = {op: [need for need in before[op] if need in members] for op in stretch}
        _scale_late(within, uses)
        ordered = _ListScheduler(within, list(live), lazy, limits, machine).run() + ordered
        if start > 0:
            for op in reversed(stretch):
                live.difference_update(op.results)
                live.update(op.reads())
    return ordered


def _cycles_to_end(before: _Graph, machine: GpuFigures) -> dict[Op, float]:
    """For each op, the time of the longest chain of ops that must follow it."""
    remaining = dict.fromkeys(before, 0.0)
    for op in reversed(before):
        from_its_start = remaining[op] + cycles(op, machine)
        for need in before[op]:
            remaining[need] = max(remaining[need], from_its_start)
    return remaining


class _ListScheduler:
    """Orders one stretch of ops. It does all that it can without waiting, then awaits one product, and so on."""

    def __init__(
        self, before: _Graph, live_after: list[Value], lazy: set[Op], limits: list[_RegisterLimit], machine: GpuFigures
    ) -> None:
        self._before = before
        self._live_after = live_after
        self._lazy = lazy
        self._limits = limits
        self._position = {op: index for index, op in enumerate(before)}
        self._cycles_to_end = _cycles_to_end(before, machine)
        self._releases = [op for op in before if op.kind == "release"]
        self._issues = [op for op in before if op.kind == "issue"]
        self._done: dict[Op, None] = {}  # in the new order
        self._left = before.copy()  # in the written order
        self._refused: set[Op] = set()  # for want of registers, since the last wait

    def run(self) -> list[Op]:
        """The ops in their new order."""
        while self._left:
            is_stuck = self._take_ready_ops()
            if is_stuck and self._left:
                self._wait()
        return list(self._done)

    def _take_ready_ops(self) -> bool:
        """Does ops that need no wait, and returns whether it ran out of them.

        It stops early if the set of blocked ops has changed, and has to be found again.
        """
        left = self._left
        blocked = descendants(left, [op for op in left if op.kind == "await" or op in self._refused])
        ready = {op: None for op in left if op not in blocked and op not in self._lazy}
        while chosen := self._most_urgent(ready):
            taken = self._take(chosen)
            if not taken or not blocked.isdisjoint(taken):
                return False
            for op in taken:
                ready.pop(op, None)
        return True

    def _most_urgent(self, ready: dict[Op, None]) -> Op | None:
        """A release that is due; or else the product that most work follows; or else the first op as written."""
        for release in self._releases:
            if release in ready and _can_run(self._before, release, self._done):
                return release
        issues = [op for op in self._issues if op in ready]
        if issues:
            return max(issues, key=self._cycles_to_end.__getitem__)
        return next((op for op in ready if op.kind != "release"), None)

    def _wait(self) -> None:
        """Awaits the oldest product in flight. If there is none, or that is refused, it does the next op as written."""
        next_written = next(iter(self._left))
        issued_at = {ticket: index for index, op in enumerate(self._done) for ticket in op.results}
        in_flight = [op for op in self._left if op.kind == "await" and op.args[0].op not in self._left]
        # A ticket from an earlier stretch, or from the step before, is the oldest of all.
        oldest = min(in_flight, key=lambda op: issued_at.get(op.args[0], -1), default=next_written)
        if not self._take(oldest):
            self._take(next_written)
        self._refused.clear()

    def _take(self, op: Op) -> list[Op]:
        """Does the op and all that it needs, and returns those. It returns none if it refuses, for want of registers.

        The next op as written is never refused.
        """
        missing = _with_predecessors(self._before, op, self._done)
        taken = sorted(missing, key=self._position.__getitem__)
        if self._limits and op is not next(iter(self._left)) and not self._registers_allow(taken):
            self._refused.add(op)
            return []
        for each in taken:
            self._done[each] = None
            del self._left[each]
        return taken

    def _registers_allow(self, taken: list[Op]) -> bool:
        """Whether the registers would do if these ops went next, and all the others then followed as written."""
        moved = set(taken)
        for pressure, concerned, most in self._limits:
            if concerned.isdisjoint(moved):
                continue
            rest = itertools.filterfalse(moved.__contains__, self._left)
            order = [op for op in itertools.chain(self._done, taken, rest) if op in concerned]
            if pressure.need(Block([], order, self._live_after)) > most:
                return False
        return True
