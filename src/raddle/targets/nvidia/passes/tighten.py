"""Reorders a loop's body so that fewer tiles are alive at once.

It assumes that each tile has its role and its layout, and that products are still single ops.
It guarantees an order that keeps every dependence, so no result changes. `pipeline` starts from this order, and departs
from it only as far as the registers allow.

A paper's formulas come in the order that reads best. That may keep a tile alive across work that has no use for it:

    decay = exp(..)                             decay = exp(..)
    x = invert(k @ k.T * decay)         =>      l = k @ k.T * decay
    p = q @ k.T * decay                         p = q @ k.T * decay
                                                x = invert(l)
"""

import heapq
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from raddle.analysis.dependences import dependences
from raddle.analysis.values import index_tiles, is_read
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import users
from raddle.ir.facts import Fact
from raddle.ir.ops import VIEWS
from raddle.ir.roles import Role
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.groups import count_needs
from raddle.targets.nvidia.register_shares import register_shares
from raddle.targets.nvidia.registers import NOT_FOR_PRODUCTS, registers_of
from raddle.targets.target import Target

_COMFORT = 32  # spare registers, with which a role may as well keep the written order
_WORTH_SAVING = 8  # registers; a thread is given them in steps of this many
_MOST_STEPS = 120  # of one role in one loop; a longer body keeps its order
_EFFORT = 1000  # partial orders that one search may look at

_Graph = dict[Op, list[Op]]  # for each op, in the block's order, those that must come before it


@compiler_pass(needs=[Fact.PLACES], before=[Fact.ECONOMISED], gives=[], decides=["tighten"])
def tighten(program: Program, schedule: Schedule, target: Target) -> None:
    """Reorders each role's work in the loops that have products. By default it does so only if registers are short."""
    bodies = [loop.body for loop in program.find("for") if _is_free_to_reorder(loop.body)]
    roles = [role for role in program.computing_roles if not role.is_less_than_a_group]
    changed = False
    if bodies and (schedule.tighten or (schedule.tighten is None and _are_short(program, roles, schedule))):
        for body, role in itertools.product(bodies, roles):
            changed |= _reorder(body, role, _fewest_in_all)
        shares = _shares(program, schedule)
        margin = _WORTH_SAVING if len(roles) > 1 else 0  # the other roles' needs have yet to grow
        for body, role in itertools.product(bodies, roles):
            room = shares[role] - NOT_FOR_PRODUCTS - margin
            changed |= _reorder(body, role, partial(_fitting_products, room=room))
    if schedule.tighten is None:
        schedule.tighten = changed


def _are_short(program: Program, roles: list[Role], schedule: Schedule) -> bool:
    """Whether some role would have too few spare registers to overlap its products with other work."""
    shares = _shares(program, schedule)
    return any(role.need + _COMFORT > shares[role] for role in roles)


def _shares(program: Program, schedule: Schedule) -> dict[Role, int]:
    """Counts each role's need anew, and returns the registers that it would get."""
    count_needs(program)
    return register_shares(program, schedule.registers)


def _is_free_to_reorder(body: Block) -> bool:
    """Whether a loop's body has several products, and neither control flow nor anything that the host sees in order."""
    products = [op for op in body.ops if op.kind == "dot"]
    return len(products) > 1 and not any(op.blocks or op.kind == "record" for op in body.ops)


class _Step(NamedTuple):
    """One of a role's ops, with the reads, views and index tiles that only prepare its operands."""

    ops: list[Op]  # in order, and so with that op last
    after: int  # the set of the steps that must come first. Sets of steps are integers, with a bit for each
    operands: list[Value]  # the tiles in registers that earlier steps made, or that the loop carries
    made: int  # the registers of its result
    passing: int  # those of what it reads from shared memory


def _fewest_in_all(search: "_OrderSearch") -> list[int]:
    """The order of the steps that takes fewest registers."""
    best = search.written
    while better := search.within(search.peak(best) - _WORTH_SAVING):
        best = better
    return best


def _fitting_products(search: "_OrderSearch", room: int) -> list[int]:
    """An order that takes no more registers than this one, and at most `room` during any product, if there is one.

    ptxas can spill other tiles for a moment, but it serialises every product if those of one do not fit.
    """
    return search.within(search.peak(search.written), during_products=room) or search.written


def _reorder(body: Block, role: Role, choose: Callable[["_OrderSearch"], list[int]]) -> bool:
    """Gives the role's ops the order that is chosen, and says whether that is a new one."""
    before = dependences(body)
    _keep_order_of_others(before, role)
    steps = _steps(body, role, before)
    if not steps or len(steps) > _MOST_STEPS:
        return False

    search = _OrderSearch(steps, body)
    best = choose(search)
    if best == search.written:
        return False
    for first, second in itertools.pairwise(op for number in best for op in steps[number].ops):
        before[second].append(first)
    body.ops = _nearest_order(before)
    return True


def _keep_order_of_others(before: _Graph, role: Role) -> None:
    """Adds dependences that keep each other computing role's ops in their order."""
    latest: dict[Role, Op] = {}
    for op in before:
        if op.role and op.role is not role and not op.role.fetches:
            if op.role in latest:
                before[op].append(latest[op.role])
            latest[op.role] = op


def _steps(body: Block, role: Role, before: _Graph) -> list[_Step]:
    """The role's work, in the written order."""
    uses = users(body)
    recomputed = index_tiles(body)

    def only_prepares(op: Op) -> bool:
        if len(op.results) != 1 or op.result in body.yields:
            return False
        is_cheap = op.kind in VIEWS or op.result in recomputed or is_read(op.result)
        return is_cheap and len(uses[op.result]) == 1 and uses[op.result][0].role is role

    steps: list[_Step] = []
    waiting: dict[Op, list[Op]] = {}  # each op that only prepares an operand, after those that prepare its own
    follows: dict[Op, int] = {}  # the steps that each op is, or must follow
    for op, needs in before.items():
        follows[op] = 0
        for need in needs:
            follows[op] |= follows[need]
        if op.role is not role:
            continue
        ops = [each for arg in op.args if arg.op in waiting for each in waiting.pop(arg.source)] + [op]
        if only_prepares(op):
            waiting[op] = ops
            continue
        operands = {arg: None for each in ops for arg in each.args if arg.op not in ops and arg.role is role}
        made = sum(registers_of(result) for result in op.results if result not in recomputed)
        passing = sum(registers_of(each.result) for each in ops[:-1] if each.kind == "read")
        steps.append(_Step(ops, follows[op], [tile for tile in operands if tile not in recomputed], made, passing))
        follows[op] |= 1 << (len(steps) - 1)
    return steps


class _OrderSearch:
    """Looks for orders of a role's steps that keep within some number of registers.

    It leaves out the tiles that stay alive throughout, since no order changes those.
    """

    def __init__(self, steps: list[_Step], body: Block) -> None:
        self._steps = steps
        self.written = list(range(len(steps)))  # the order as it stands
        self._readers: dict[Value, int] = {}  # of each tile that dies in the body
        mortal = {*body.params, *(result for op in body.ops for result in op.results)} - set(body.yields)
        for number, step in enumerate(steps):
            for tile in step.operands:
                if tile in mortal:
                    self._readers[tile] = self._readers.get(tile, 0) | 1 << number
        self._at_start = sum(registers_of(tile) for tile in body.params if tile in self._readers)
        # For each step, the tiles that may die in it: who reads each, its registers, and `_outlives_start`.
        self._operands = [
            [
                (self._readers[tile], registers_of(tile), _outlives_start(tile, step.ops[-1]))
                for tile in step.operands
                if tile in self._readers
            ]
            for step in steps
        ]
        self._seen: set[int] = set()

    def peak(self, order: list[int]) -> int:
        """The most registers that are in use at once, if the steps run in this order."""
        done, alive, most = 0, self._at_start, 0
        for number in order:
            done |= 1 << number
            during, alive = self._run(number, done, alive)
            most = max(most, during)
        return most

    def within(self, limit: int, during_products: int | None = None) -> list[int] | None:
        """The order that departs latest from the written one and never takes more than `limit`, if it finds one."""
        self._seen.clear()
        for_products = limit if during_products is None else min(limit, during_products)
        limits = [for_products if step.ops[-1].kind == "dot" else limit for step in self._steps]
        return self._complete(0, self._at_start, limits)

    def _complete(self, done: int, alive: int, limits: list[int]) -> list[int] | None:
        """An order of the steps that are not yet done, or None. It tries the earliest that can run first."""
        if done.bit_count() == len(self._steps):
            return []
        for number, step in enumerate(self._steps):
            then = done | 1 << number
            if then == done or step.after & ~done or then in self._seen or len(self._seen) > _EFFORT:
                continue
            during, afterwards = self._run(number, then, alive)
            if during <= limits[number]:
                self._seen.add(then)
                rest = self._complete(then, afterwards, limits)
                if rest is not None:
                    return [number, *rest]
        return None

    def _run(self, number: int, done: int, alive: int) -> tuple[int, int]:
        """The registers in use during a step and after it. `done` includes it, and `alive` were in use before it."""
        step = self._steps[number]
        afterwards, lingering = alive + step.made, 0
        for readers, registers, outlives_start in self._operands[number]:
            if not readers & ~done:
                afterwards -= registers
                lingering += registers if outlives_start else 0
        return max(alive + step.passing, afterwards + lingering), afterwards


def _outlives_start(tile: Value, op: Op) -> bool:
    """Whether the op needs this operand beside its whole result, as a product needs its left one.

    Otherwise each element of the result takes the place of those that it is made from.
    """
    return op.kind == "dot" and tile not in op.args[2:]


def _nearest_order(before: Mapping[Op, list[Op]]) -> list[Op]:
    """The ops in an order that keeps these dependences, and otherwise always takes the first as written."""
    ops = list(before)
    missing = [len(needs) for needs in before.values()]
    followers: dict[Op, list[int]] = {op: [] for op in ops}
    for position, needs in enumerate(before.values()):
        for need in needs:
            followers[need].append(position)

    ready = [position for position, count in enumerate(missing) if count == 0]
    ordered = []
    while ready:
        op = ops[heapq.heappop(ready)]
        ordered.append(op)
        for position in followers[op]:
            missing[position] -= 1
            if missing[position] == 0:
                heapq.heappush(ready, position)
    assert len(ordered) == len(ops)
    return ordered
