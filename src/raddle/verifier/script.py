"""Decides the loops and branches of a scheduled program, since the verifier has no data to decide them by.

The roles' copies of one loop or branch share a site, and the nth decision at a site is the same for all of them.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from raddle.ir.core import Block, Program

# For each site, in turn: a loop's number of trips, or the side that a branch takes.
Script: TypeAlias = Mapping[int, list[int]]

_SIDES = (0, 1, 0, 0, 1, 1)  # that each branch takes at first; either side follows both itself and the other


class _Region(NamedTuple):
    """One block of the loop or branch at a site."""

    site: int
    side: int = 0


_TOP = _Region(site=-1)  # stands for a role's whole body


def write_script(program: Program) -> Script:
    """A script in which work items follow until each loop has had its numbers of trips, and each branch its sides."""
    writer = _ScriptWriter(program)
    (item_loop,) = writer.sites_in[_TOP]
    item = _Region(item_loop)
    least_items = _over_two_laps(program, within_items=False)
    items = 0
    while items < least_items or writer.is_unfinished(item):
        writer.play(item)
        items += 1
    return {**writer.script, item_loop: [items]}


def _over_two_laps(program: Program, within_items: bool) -> int:
    """Steps that go more than twice round the deepest ring: of those used in an item's loops, or else once an item."""
    depths = [channel.depth for channel in program.channels if bool(channel.step_cycles) == within_items]
    return 2 * max(depths, default=1) + 1


class _ScriptWriter:
    """Plays the program's control flow, and notes each decision that it makes."""

    def __init__(self, program: Program) -> None:
        self.script: defaultdict[int, list[int]] = defaultdict(list)
        self.sites_in: defaultdict[_Region, list[int]] = defaultdict(list)  # those directly inside, in any role
        self._branches: set[int] = set()  # the other sites are loops
        self._wanted: dict[int, list[int]] = {}  # the decisions that each site has yet to have
        long = _over_two_laps(program, within_items=True)
        self._trips = (long, 0, 1, 2, long)
        for body in program.bodies.values():
            self._add_sites(body, _TOP)

    def _add_sites(self, block: Block, region: _Region) -> None:
        """Notes the loops and branches in one role's copy of a region."""
        for op in block.ops:
            if not op.blocks or "site" not in op.attrs:
                continue
            site = op.attrs["site"]
            if site not in self.sites_in[region]:
                self.sites_in[region].append(site)
            if op.kind == "if":
                self._branches.add(site)
            self._wanted[site] = list(_SIDES if op.kind == "if" else self._trips)
            for side, inner in enumerate(op.blocks):
                self._add_sites(inner, _Region(site, side))

    def is_unfinished(self, region: _Region) -> bool:
        """Whether some site in the region, at any depth, has yet to have one of its decisions."""
        return any(
            self._wanted[site] or self.is_unfinished(_Region(site, 0)) or self.is_unfinished(_Region(site, 1))
            for site in self.sites_in[region]
        )

    def play(self, region: _Region) -> None:
        """Goes once through the region, and decides each loop and branch on the way."""
        for site in self.sites_in[region]:
            decision = self._decide(site)
            self.script[site].append(decision)
            if site in self._branches:
                self.play(_Region(site, decision))
            else:
                for _ in range(decision):
                    self.play(_Region(site))

    def _decide(self, site: int) -> int:
        """The next decision at a site.

        Once a site has had all that it wants, a loop runs once. A branch then takes a side that is unfinished, or else
        takes the two in turn.
        """
        if self._wanted[site]:
            return self._wanted[site].pop(0)
        if site not in self._branches:
            return 1
        for side in (0, 1):
            if self.is_unfinished(_Region(site, side)):
                return side
        return len(self.script[site]) % 2
