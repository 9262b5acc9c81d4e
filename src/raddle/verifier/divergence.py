"""Finds synchronisation that some of its parties could skip."""

from collections.abc import Iterator

from raddle.analysis.flow import dependents, sent_scalars
from raddle.analysis.nesting import controls, nesting
from raddle.ir.core import Op, Program, Role, Value
from raddle.verifier.findings import Finding, Party


def divergent_barriers(program: Program) -> Iterator[Finding]:
    """Scalars are the same in all of a role's threads, so only roles, or the blocks of a cluster, can part ways."""
    first: dict[int | None, tuple[Role, Op, list[int | None]]] = {}
    uneven = _differing_between_blocks(program) if program.cluster > 1 else set()
    for role, body in program.bodies.items():
        for op, around in nesting(body):
            if op.kind == "barrier":
                sites = [outer.attrs.get("site") for outer in around]
                other_role, other, theirs = first.setdefault(op.attrs.get("site"), (role, op, sites))
                if sites != theirs:
                    yield Finding("barrier under divergence", Party.of(other_role, other), Party.of(role, op))
            elif "channel" in op.attrs and op.attrs["channel"].multicast:
                for outer in (outer for outer in around if uneven.intersection(controls(outer))):
                    yield Finding("barrier under divergence", Party.of(role, outer), Party.of(role, op))


def _differing_between_blocks(program: Program) -> set[Value]:
    """What follows from a block's rank, through the scalars that roles send each other too."""
    found, pairs = dependents(program.body, (op.result for op in program.find("rank"))), list(sent_scalars(program))
    while received := [value for sent, value in pairs if sent in found and value not in found]:
        found = dependents(program.body, [*found, *received])
    return found
