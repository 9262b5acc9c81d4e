"""What the timed simulator must know of a program's loops to run only a part of them.

Each role has its own copy of a loop, and all the copies have one `site`. The roles signal to each other, so they must
leave out the same steps. Every fact that decides this is therefore kept by site, and covers all the roles.
"""

from collections import defaultdict
from collections.abc import Iterable

from raddle.analysis.flow import ancestors, sent_scalars
from raddle.analysis.nesting import controls, nesting
from raddle.ir.chains import memoised
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import carried


class Nests:
    def __init__(self, program: Program) -> None:
        self.item_loops = {op for body in program.bodies.values() for op in body.ops if op.kind == "while"}
        self.depths: dict[Op, int] = {}  # of every other loop: 1 if it lies in no such loop
        self._sites_with_tiles: set[int] = set()
        self._copies: defaultdict[int, list[Op]] = defaultdict(list)
        for op, around in nesting(program.body):
            loops = [outer for outer in around if outer in self.depths]
            if op.kind in ("for", "while") and op not in self.item_loops:
                self.depths[op] = len(loops) + 1
                self._copies[op.attrs["site"]].append(op)
            if op.role:
                self._sites_with_tiles.update(loop.attrs["site"] for loop in loops)
        self._senders: defaultdict[Value, list[Value]] = defaultdict(list)
        for sent, received in sent_scalars(program):
            self._senders[received].append(sent)
        self._flows = {x: sources for op in program.body.walk() for same, sources in carried(op) for x in same}
        self.needed = self._needed(program)  # the values that decide loops and branches, however indirectly
        self._sums: dict[Op, list[int]] = {}
        self._deciders: dict[int, set[int]] = {}

    def _needed(self, program: Program) -> set[Value]:
        needed = ancestors(program.body, (value for op in program.body.walk() for value in controls(op)))
        while missing := {sent for received in needed for sent in self._senders.get(received, ())} - needed:
            needed |= ancestors(program.body, missing)
        return needed

    def has_tiles(self, loop: Op) -> bool:
        """Whether any role does more in this loop than compute scalars."""
        return loop.attrs["site"] in self._sites_with_tiles

    def needed_results(self, loop: Op) -> list[int]:
        """The places, among the values that this `for` carries, of the scalars that the simulator needs."""
        return [place for place, x in enumerate(loop.results) if x in self.needed and not x.shape]

    def sums(self, loop: Op) -> list[int]:
        """Those of the needed results that each step only adds to, so that a few steps tell what all would give."""
        if loop not in self._sums:
            params, yields = loop.body.params[1:], loop.body.yields
            self._sums[loop] = [place for place in self.needed_results(loop) if _adds_to(params[place], yields[place])]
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

    def _deciders_of(self, loop: Op) -> Iterable[int]:
        """Follows the loop's inner conditions, bounds and needed results back to the indices that they come from."""
        work = [value for op in loop.body.walk() for value in controls(op)]
        work += [loop.body.yields[place] for place in self.needed_results(loop)]
        seen = {loop.body.params[1 + place] for place in self.sums(loop)}  # where a sum starts changes no step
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
            if value in self._flows:
                work += [*self._flows[value], *controls(op)]


def _adds_to(total: Value, result: Value) -> bool:
    """Whether the result is the total plus or minus something, whichever way the branches between them go."""

    @memoised
    def adds(total: Value, value: Value) -> bool:
        if value is total:
            return True
        if value.op is None or value not in value.op.results:
            return False
        op = value.op
        if op.kind == "add":
            return any(adds(total, term) for term in op.args)
        if op.kind == "sub":
            return adds(total, op.args[0])
        if op.kind == "where":
            return all(adds(total, choice) for choice in op.args[1:])
        place = op.results.index(value)
        if op.kind == "if":
            return all(adds(total, side.yields[place]) for side in op.blocks)
        if op.kind == "for":
            return adds(total, op.args[2 + place]) and adds(op.body.params[1 + place], op.body.yields[place])
        return False

    return adds(total, result)
