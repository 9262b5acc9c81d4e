"""What the verifier reports."""

from typing import Literal, NamedTuple

from raddle.errors import Position
from raddle.ir.core import Op, Role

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
    role: str
    action: str
    position: Position

    @staticmethod
    def of(role: Role, op: Op) -> "Party":
        channel = op.attrs.get("channel")
        return Party(role.name, f"{op.kind} on channel {channel.name}" if channel else op.kind, op.position)

    def __str__(self) -> str:
        return f"the {self.role} role's {self.action} at {self.position}"


class Finding(NamedTuple):
    fault: Fault
    first: Party
    second: Party

    def __str__(self) -> str:
        return f"{self.fault}: {self.first}, and {self.second}"
