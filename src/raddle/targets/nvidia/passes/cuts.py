"""Chooses where `pipeline` cuts a loop's body into an early stage and a late one.

Each product suggests a cut: it and all that depends on it are late. Each cut is list-scheduled and timed, and the
fastest that fits the registers wins. In attention, for example, the second product suggests this one:

    s = q @ k.T;  p = softmax(s);  |  out += p @ v

The late product of one step then runs under the softmax of the next.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from raddle.analysis.dependences import dependences, descendants, fetches
from raddle.analysis.lagging import lag_leads
from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Value
from raddle.ir.roles import Role
from raddle.ir.types import FLOATS
from raddle.machines.figures import GpuFigures
from raddle.passes.loops.rotate import Cut
from raddle.passes.roles.accesses import has_ordered_access
from raddle.targets.nvidia.costs import step_cycles
from raddle.targets.nvidia.passes.early import with_early_products
from raddle.targets.nvidia.passes.lagging import order_with_lead
from raddle.targets.nvidia.passes.order import Allowance, fits, reorder, sink_waits
from raddle.targets.nvidia.passes.prefetch import slices_in_flight
from raddle.targets.nvidia.passes.scaled_sums import only_sums
from raddle.targets.nvidia.register_shares import SNUG_EXCESS
from raddle.targets.nvidia.registers import product_need, register_need

_WORTH_REORDERING = 0.97  # of the time of a step as it is written
_WORTH_CUTTING = 0.96  # of the best time so far; a cut also costs a prologue and a drain
_WORTH_A_TIGHT_CUT = 0.92  # the same, if it leaves so few registers that its own slots and indices may spill
_FOR_A_CUT = 16  # registers of a thread that those may take
_SAFE_MARGIN = 32  # spare registers; with fewer, ptxas serialises products that move about beside several running sums
_SAFE_ACROSS_STEPS = 40  # the same, if a cut leaves a product and its operand in flight from one step into the next
_EFFORT = 2400  # ops, over all the cuts that are tried for a role


@dataclass
class Ways:
    """Whether loops may be treated in each of some special ways, or whether any has been."""

    lag: bool = False  # products that need the rows of all warp groups run a step late
    lead: bool | None = False  # such a product goes before the step's last; None while that is open
    keep_order: bool = False  # a loop whose running sums leave few registers free only has its waits put off


class Room(NamedTuple):
    """The registers of a thread of one role."""

    share: int
    spare: int  # that its loops may use beyond their need; negative if it is short

    def allowance(self, body: Block, role: Role) -> Allowance:
        """What the role may need in any other order of this loop. That is never less than it needs in this one."""
        return Allowance(register_need(body, role) + max(self.spare, 0), max(self.share, product_need(body, role)))


def cut_or_reorder(loop: Op, machine: GpuFigures, rooms: Mapping[Role, Room], allowed: Ways, used: Ways) -> Cut | None:
    """The best cut of the loop. If none pays, it returns None, and reorders the loop's body in place if that does.

    If it treats the loop in one of the special ways, it notes that in `used`.
    """
    body = loop.body
    before = dependences(body)

    lagging = _lagging_stage(body, before)
    if lagging and allowed.lag:
        used.lag = True
        for op in lagging:
            if op.kind == "issue":
                op.attrs["lags"] = True
        snug = {role: Allowance(int(SNUG_EXCESS * room.share), room.share) for role, room in rooms.items()}
        cut = Cut(loop, lagging, behind=True, reorder=sink_waits)
        _issue_early_if_faster(cut, machine, snug)
        _lead(cut, rooms, snug, allowed, used)
        return cut

    with_sums = [role for role in rooms if allowed.keep_order and _has_products_beside_running_sums(body, role)]
    if all(rooms[role].spare >= _SAFE_MARGIN for role in with_sums):
        best = _CutSearch(loop, before, machine, rooms).run()
        tight = [role for role in with_sums if rooms[role].spare < _SAFE_ACROSS_STEPS]
        if best is None or all(_has_late_product(best, role) for role in tight):
            return best
    used.keep_order = True
    sink_waits(body)
    return None


def _has_late_product(cut: Cut | None, role: Role) -> bool:
    """Whether the role issues a product a step late. Otherwise a cut only puts off its waits."""
    return cut is not None and any(op.kind == "issue" and op.role is role for op in cut.late)


def _issue_early_if_faster(cut: Cut, machine: GpuFigures, allowed: Mapping[Role, Allowance]) -> None:
    """Moves up the loop's products that wait for no other, if that is clearly faster and the registers allow it."""
    body = cut.loop.body
    written, early = body.ops, with_early_products(body)
    if early == written:
        return
    as_written = cut.steady_body()
    body.ops = early
    steady = cut.steady_body()
    if not fits(steady, allowed) or step_cycles(steady, machine) > _WORTH_REORDERING * step_cycles(as_written, machine):
        body.ops = written


def _lead(cut: Cut, rooms: Mapping[Role, Room], snug: Mapping[Role, Allowance], allowed: Ways, used: Ways) -> None:
    """Has the lagging product lead, if it can. If that choice is open, the first such loop settles it for all.

    Where the registers are all but used up, ptxas often spills in that order and not in the written one.
    """
    if allowed.lead is None:
        shares = {role: Allowance(room.share, room.share) for role, room in rooms.items()}
        allowed.lead = fits(cut.steady_body(), shares)
    if allowed.lead:
        cut.reorder = partial(order_with_lead, allowed=snug)
        used.lead = used.lead or lag_leads(cut.steady_body())


def _has_products_beside_running_sums(body: Block, role: Role) -> bool:
    """Whether the role keeps several accumulators in flight around the loop, and has other products too."""
    issues = [op for op in body.ops if op.kind == "issue" and op.role is role]
    running_sums = [op for op in issues if op.result in body.yields]
    continued = {onto for op in slices_in_flight(body, role)[0] for onto in op.args[2:]}
    products = [op for op in issues if op.result not in continued]  # a product's slices count as one
    return 1 < len(running_sums) < len(products)


def _lagging_stage(body: Block, before: dict[Op, list[Op]]) -> set[Op]:
    """The products that need rows from all the warp groups of their role, and all that follows from them.

    Such a product makes the groups wait for each other. Done a step late, it lets them drift apart, so that one's
    vector work falls under another's products. It then runs after the next step's early stage, so the set is empty if
    the next step needs any of it.
    """
    pooled = _tiles_pooled_by_groups(body)
    issues = [op for op in body.ops if op.kind == "issue" and op.role and op.role.groups > 1]
    late = descendants(before, [op for op in issues if not pooled.isdisjoint(map(viewed, op.args))])
    while stranded := _stranded_products(late, before):
        late |= descendants(before, stranded)
    if any(value.op in late for value in body.yields):
        return set()

    # The loads and stores that must keep their order have to be all late or all early.
    accesses = {op for op in body.ops if has_ordered_access(op)}
    if accesses.isdisjoint(late):
        return late
    if not accesses <= late:
        return set()
    barriers = {need for access in accesses for need in before[access] if need.kind == "barrier"}
    return late | barriers


def _stranded_products(late: set[Op], before: dict[Op, list[Op]]) -> list[Op]:
    """The early products to which a late one adds while they are in flight. The next step's would overwrite them."""
    accumulators = [onto for op in before if op in late and op.kind == "issue" for onto in op.args[2:]]
    makers = [onto.source for onto in accumulators if onto.kind == "issue"]
    return [op for op in makers if op in before and op not in late]


def _tiles_pooled_by_groups(body: Block) -> set[Value]:
    """The tiles that a role sends to itself through shared memory, so that each warp group can read all the rows."""
    pooled = set()
    for op in body.ops:
        if op.kind == "transfer":
            channel = op.attrs["channel"]
            if channel.stays_in_role:
                pooled.update(op.results)
    return pooled


class _Order(NamedTuple):
    """One way to run a loop."""

    cut: Cut | None
    body: Block  # of a steady step
    cycles: float


class _CutSearch:
    """Tries cuts of one loop, and remembers the best. Each role in turn may add to the late stage."""

    def __init__(self, loop: Op, before: dict[Op, list[Op]], machine: GpuFigures, rooms: Mapping[Role, Room]) -> None:
        self._loop = loop
        self._before = before
        self._machine = machine
        body = loop.body
        self._allowed = {role: room.allowance(body, role) for role, room in rooms.items()}
        self._reorder = partial(reorder, machine=machine, allowed=self._allowed)
        self._users_of_fetches = _users_of_fetches(body, before)
        self._best = self._timed(None, body)

    def run(self) -> Cut | None:
        """The best cut. If there is none, the loop's body takes the best order that was found for it."""
        body = self._loop.body
        collects = [op for op in body.ops if op.kind == "collect"]
        if len(collects) > 1 and only_sums(body, collects):  # `unroll` has put such products in a good order
            as_written = Block(body.params, list(body.ops), body.yields)
            sink_waits(as_written)
            self._consider(self._timed(None, as_written))
        uncut = Block(body.params, list(body.ops), body.yields)
        self._reorder(uncut)
        self._consider(self._timed(None, uncut))
        if self._best.body is body and self._hides_more_fetches(uncut):
            self._best = self._best._replace(body=uncut)

        for role in self._allowed:
            self._try_cuts_for(role)

        if self._best.cut is None:
            body.ops = self._best.body.ops
        return self._best.cut

    def _try_cuts_for(self, role: Role) -> None:
        """Tries to add some of the role's ops to the best late stage so far."""
        earlier = self._best
        settled = list(earlier.cut.late) if earlier.cut else []
        tried = []
        for seeds in _suggested_seeds(self._loop.body, role):
            late = self._late_stage(settled + seeds)
            if not _stranded_products(late, self._before) and not self._overwrites_an_operand(late):
                cut = Cut(self._loop, late, reorder=self._reorder)
                tried.append(self._timed(cut, cut.steady_body()))
                self._consider(tried[-1])
        only_waits_late = self._best is not earlier and not _has_late_product(self._best.cut, role)
        if only_waits_late and all(op.role is role for op in self._loop.body.ops if op.kind == "issue"):
            self._prefer_a_late_product([order for order in tried if _has_late_product(order.cut, role)])

    def _prefer_a_late_product(self, rivals: list[_Order]) -> None:
        """Lets the fastest of these win a tie with the best cut, which only puts off waits.

        That cut leaves the end of a step's vector work with no product to run under. Unless another role has products
        to fill the gap, this costs more than the model finds. But a rival whose time is just the same does not count:
        it shows that the step waits for something other than its products.
        """
        cycles = self._best.cycles
        close = [order for order in rivals if _WORTH_CUTTING * order.cycles <= cycles]
        ties = [order for order in close if not math.isclose(order.cycles, cycles)]
        safe = [order for order in ties if fits(order.body, self._allowed) and not self._is_tight(order.body)]
        self._best = min(safe, key=lambda order: order.cycles, default=self._best)

    def _timed(self, cut: Cut | None, body: Block) -> _Order:
        """The order that the cut, if any, gives the loop, with its time."""
        return _Order(cut, body, step_cycles(body, self._machine))

    def _consider(self, order: _Order) -> None:
        """Keeps the order if it is clearly the fastest so far, and fits the registers."""
        cut, body, cycles = order
        if cycles > (_WORTH_CUTTING if cut else _WORTH_REORDERING) * self._best.cycles:
            return
        if cut and cycles > _WORTH_A_TIGHT_CUT * self._best.cycles and self._is_tight(body):
            return
        if fits(body, self._allowed):
            self._best = order

    def _is_tight(self, body: Block) -> bool:
        """Whether several roles would have hardly any registers to spare between them, however those are dealt."""
        large = [role for role in self._allowed if not role.is_less_than_a_group]
        spare = sum(role.warps * (self._allowed[role].in_all - register_need(body, role)) for role in large)
        return len(large) > 1 and spare < _FOR_A_CUT * sum(role.warps for role in large)

    def _hides_more_fetches(self, reordered: Block) -> bool:
        """Whether this order is clearly faster than the written one, once waits for memory are counted too."""
        written = _cycles_with_fetches(self._loop.body, self._machine)
        is_faster = _cycles_with_fetches(reordered, self._machine) <= _WORTH_REORDERING * written
        return is_faster and fits(reordered, self._allowed)

    def _late_stage(self, seeds: list[Op]) -> set[Op]:
        """The seeds and all that follows from them. A tile that only those need is waited for there too."""
        late = descendants(self._before, seeds)
        for fetch, its_users in self._users_of_fetches.items():
            if late.issuperset(its_users):
                late.add(fetch)
        return late

    def _overwrites_an_operand(self, late: set[Op]) -> bool:
        """Whether a product would be in flight while the loop hands on the tile in registers that it reads."""
        carried = {param for param in self._loop.body.params if param.shape and not param.in_scratchpad}
        awaits = [op for op in late if op.kind == "await" and op.args[0].op not in late]
        return any(viewed(operand) in carried for op in awaits for operand in op.args[1:])


def _cycles_with_fetches(body: Block, machine: GpuFigures) -> float:
    """The time of a step of an uncut loop, with a wait for each fetch during which no product is in flight."""
    in_flight: Counter[Role | None] = Counter()
    unhidden = 0
    for op in body.ops:
        if op.kind in ("issue", "await"):
            in_flight[op.role] += 1 if op.kind == "issue" else -1
        elif op.kind == "transfer" and fetches(op):
            unhidden += sum(1 for role in op.attrs["channel"].consumers if not in_flight[role])
        elif op.kind in ("load", "gather") and op.result.dtype in FLOATS:  # an integer may be for the loader alone
            unhidden += 0 if in_flight.total() else 1
    return step_cycles(body, machine) + unhidden * machine.wait_cycles


def _users_of_fetches(body: Block, before: dict[Op, list[Op]]) -> dict[Op, list[Op]]:
    """For each op that only fetches a tile, those that need it. The last is first, so a view precedes its tile."""
    found: dict[Op, list[Op]] = {op: [] for op in reversed(body.ops) if fetches(op)}
    for user, needs in before.items():
        for fetch in found.keys() & needs:
            found[fetch].append(user)
    return found


def _finished_beside_slices(body: Block, role: Role) -> set[Value]:
    """The tickets of the products that must end within their step, for ptxas to follow the role's slices.

    Of those whose operand is in registers, only the last few slices may stay in flight, and only if nothing follows:
    neither another such product, nor a use of their sum.
    """
    slices, most = slices_in_flight(body, role)
    if not slices:
        return set()
    issues = [op for op in body.ops if op.kind == "issue" and op.role is role and not op.args[op.left].in_scratchpad]
    is_collected = any(op.kind == "collect" and op.args[0] is slices[-1].result for op in body.ops)
    unfinished = slices[-most:] if issues[-most:] == slices[-most:] and not is_collected else []
    return {op.results[1] for op in issues if op not in unfinished}


def _suggested_seeds(body: Block, role: Role) -> list[list[Op]]:
    """For each cut to try for the role, the ops with which its late stage starts."""
    own = [op for op in body.ops if op.role is role]
    suggested = []

    # One cut only puts off the waits for the accumulators that stay in flight.
    collected = {op.args[1] for op in body.ops if op.kind == "collect"}
    finished = collected | _finished_beside_slices(body, role)
    uncollected = [op for op in own if op.kind == "await" and op.args[0] not in finished]
    if uncollected:
        suggested.append(uncollected)

    # The others each start at a product: any but the first, the latest first, and as many as the effort allows.
    products = [op for op in own if op.kind == "issue"]
    latest_first = list(reversed(products[1:]))
    affordable = max(1, _EFFORT // len(body.ops))
    return suggested + [[op] for op in latest_first[:affordable]]
