"""Finds synchronisation that some of its parties could skip.

Scalars are the same in all of a role's threads, so only roles, or the blocks of a cluster, can part ways.
"""

from collections.abc import Iterator
from typing import NamedTuple

from raddle.analysis.flow import dependents, sent_scalars
from raddle.analysis.nesting import controls, nesting
from raddle.ir.core import Op, Program, Value
from raddle.verifier.findings import Finding, Party


class _Arrival(NamedTuple):
    """One role's copy of a barrier."""

    party: Party
    sites_around: list[int | None]  # of the loops and branches that it lies in


def divergent_barriers(program: Program) -> Iterator[Finding]:
    """Each barrier that roles reach under different control, and each use of a shared ring that one block may skip."""
    first_arrivals: dict[int | None, _Arrival] = {}  # by the barrier's site
    differing = _differing_between_blocks(program)
    for role, body in program.bodies.items():
        for op, around in nesting(body):
            if op.kind == "barrier":
                arrival = _Arrival(Party.of(role, op), [outer.attrs.get("site") for outer in around])
                first = first_arrivals.setdefault(op.attrs.get("site"), arrival)
                if arrival.sites_around != first.sites_around:
                    yield Finding("barrier under divergence", first.party, arrival.party)
            elif _uses_shared_ring(op):
                for outer in around:
                    if not differing.isdisjoint(controls(outer)):
                        yield Finding("barrier under divergence", Party.of(role, outer), Party.of(role, op))


def _uses_shared_ring(op: Op) -> bool:
    """Whether the op is on a channel whose slots the blocks of a cluster fill for each other."""
    return "channel" in op.attrs and op.attrs["channel"].multicast


def _differing_between_blocks(program: Program) -> set[Value]:
    """The values that follow from a block's rank, through the scalars that roles send each other too."""
    if program.cluster == 1:
        return set()
    messages = list(sent_scalars(program))
    found = dependents(program.body, [op.result for op in program.find("rank")])
    while True:
        more = [received for sent, received in messages if sent in found and received not in found]
        if not more:
            return found
        found = dependents(program.body, [*found, *more])
