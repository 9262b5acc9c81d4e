"""What the verifier reports."""

from __future__ import annotations

from typing import Literal, NamedTuple

from raddle.errors import Position
from raddle.ir.core import Op
from raddle.ir.roles import Role

# docs/verifier.md says what each of these means.
Fault = Literal[
    "deadlock",
    "read before landing",
    "overwrite before release",
    "phase overrun",
    "missing proxy fence",
    "missing wait for a product",
    "missing wait for a store",
    "two live buffers on the same bytes",
    "unordered accesses to an array",
    "barrier under divergence",
]


class Party(NamedTuple):
    """One side of a fault: a role, what it does, and the source line."""

    role: str
    action: str
    position: Position

    @staticmethod
    def of(role: Role, op: Op) -> Party:
        """The party that is this role doing this op."""
        channel = op.attrs.get("channel")
        action = f"{op.kind} on channel {channel.name}" if channel else op.kind
        return Party(role.name, action, op.position)

    def __str__(self) -> str:
        return f"the {self.role} role's {self.action} at {self.position}"


class Finding(NamedTuple):
    """A fault, and the two actions that make it."""

    fault: Fault
    first: Party
    second: Party

    def __str__(self) -> str:
        return f"{self.fault}: {self.first}, and {self.second}"
