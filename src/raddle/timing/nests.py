"""What the timed simulator must know of a program's loops to run only a part of them.

Each role has its own copy of a loop, and all the copies have one `site`. The roles signal to each other, so they must
leave out the same steps. Every fact that decides this is therefore kept by site, and covers all the roles.
"""

from collections import defaultdict
from collections.abc import Iterator

from raddle.analysis.flow import ancestors, sent_scalars
from raddle.analysis.nesting import controls, nesting
from raddle.ir.carrying import carried_in
from raddle.ir.chains import memoised
from raddle.ir.core import Block, Op, Program, Value


class Nests:
    """The loops of a program that is split into roles, and the scalars that decide how they run."""

    def __init__(self, program: Program) -> None:
        self.item_loops = {op for body in program.bodies.values() for op in body.ops if op.kind == "while"}
        self.depths: dict[Op, int] = {}  # of every other loop: 1 if it lies in no such loop
        self._copies: defaultdict[int, list[Op]] = defaultdict(list)  # of the loop at each site
        self._sites_with_tiles: set[int] = set()
        self._find_loops(program.body)

        self._senders: defaultdict[Value, list[Value]] = defaultdict(list)  # of each scalar that a role is sent
        for sent, received in sent_scalars(program):
            self._senders[received].append(sent)
        self._sources = _sources_of_carried(program.body)
        self.needed = self._find_needed(program.body)  # the values that decide loops and branches, however indirectly

        # These are found when they are first asked for.
        self._sums: dict[Op, list[int]] = {}
        self._deciders: dict[int, set[int]] = {}

    def _find_loops(self, body: Block) -> None:
        """Notes the depth and the site of each loop, and which of them have tiles."""
        for op, around in nesting(body):
            outer_loops = [outer for outer in around if outer in self.depths]
            if op.kind in ("for", "while") and op not in self.item_loops:
                self.depths[op] = len(outer_loops) + 1
                self._copies[op.attrs["site"]].append(op)
            if op.role:  # ops on scalars have none
                self._sites_with_tiles.update(loop.attrs["site"] for loop in outer_loops)

    def _find_needed(self, body: Block) -> set[Value]:
        """The values from which bounds and conditions come, in their own role or in one that sends them."""
        needed = ancestors(body, _controls_within(body))
        while True:
            sent = {value for received in needed for value in self._senders.get(received, ())}
            if sent <= needed:
                return needed
            needed |= ancestors(body, sent - needed)

    def has_tiles(self, loop: Op) -> bool:
        """Whether any role does more in this loop than compute scalars."""
        return loop.attrs["site"] in self._sites_with_tiles

    def needed_results(self, loop: Op) -> list[int]:
        """The indices, among the values that this `for` carries, of the scalars that the simulator needs."""
        return [index for index, result in enumerate(loop.results) if result in self.needed and not result.shape]

    def sums(self, loop: Op) -> list[int]:
        """The indices of the needed results that each step only adds to, so that a few steps tell their totals."""
        if loop not in self._sums:
            params, yields = loop.body.params[1:], loop.body.yields
            self._sums[loop] = [index for index in self.needed_results(loop) if _adds_to(params[index], yields[index])]
        return self._sums[loop]

    def deciders(self, loop: Op) -> set[int]:
        """The sites of the loops whose indices may change what happens within a step of this one. It may be among them.

        for i in range(n):
            for j in range(n):          # `i` decides its steps, and `j` does not
                for k in range(i): ..   # nothing decides its steps, only how many there are
        """
        site = loop.attrs["site"]
        if site not in self._deciders:
            self._deciders[site] = {decider for copy in self._copies[site] for decider in self._deciders_of(copy)}
        return self._deciders[site]

    def _deciders_of(self, loop: Op) -> Iterator[int]:
        """The deciders of one role's copy of a loop.

        It follows the loop's inner conditions, bounds and needed results back to the indices that they come from.
        """
        work = _controls_within(loop.body)
        work += [loop.body.yields[index] for index in self.needed_results(loop)]
        seen = {loop.body.params[1 + index] for index in self.sums(loop)}  # where a sum starts changes no step
        while work:
            value = work.pop()
            if value in seen or value.op is None or value.shape:
                continue
            seen.add(value)
            op = value.op
            if not op.blocks:
                work += self._senders.get(value, op.args)
                continue
            if value not in op.results:  # it is an index, or it is carried from step to step
                yield op.attrs["site"]
            if value in self._sources:
                work += self._sources[value]
                work += controls(op)


def _controls_within(block: Block) -> list[Value]:
    """The bounds and conditions of all the loops and branches in the block."""
    return [value for op in block.walk() for value in controls(op)]


def _sources_of_carried(block: Block) -> dict[Value, list[Value]]:
    """For each value that a loop or a branch carries, those that flow into it."""
    found = {}
    for same, sources in carried_in(block):
        found.update(dict.fromkeys(same, sources))
    return found


def _adds_to(total: Value, result: Value) -> bool:
    """Whether the result is the total plus or minus something, whichever way the branches between them go."""

    @memoised
    def adds(total: Value, value: Value) -> bool:
        if value is total:
            return True
        op = value.op
        if op is None or value not in op.results:  # an input, a literal, or another value that a loop carries
            return False
        if op.kind == "add":
            return any(adds(total, term) for term in op.args)
        if op.kind == "sub":
            return adds(total, op.args[0])
        if op.kind == "where":
            return all(adds(total, choice) for choice in op.args[1:])
        index = op.results.index(value)
        if op.kind == "if":
            return all(adds(total, side.yields[index]) for side in op.blocks)
        if op.kind == "for":
            initial, param, passed = op.args[2 + index], op.body.params[1 + index], op.body.yields[index]
            return adds(total, initial) and adds(param, passed)
        return False

    return adds(total, result)
