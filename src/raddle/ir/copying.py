"""The ways in which hardware brings a tile from an array into the scratchpad. Each target lists its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raddle.ir.core import Op, Program


class Issuer(Enum):
    """Who starts a copy."""

    ONE_THREAD = auto()  # it describes the whole tile to a unit, which then moves it
    EVERY_THREAD = auto()  # each of the role's threads moves its share of the elements


class Completion(Enum):
    """How a consumer learns that the bytes have arrived."""

    IN_ORDER = auto()  # they have arrived before the issuer's next op
    BY_BARRIER = auto()  # the slot's barrier is told as they arrive, so the issuer never waits
    BY_QUEUE = auto()  # the issuer's signals take effect once its earlier commands have finished


def _addresses_anything(op: Op, program: Program) -> None:
    """The `obstacle` of a method that can do every load and store."""
    return None


@dataclass(frozen=True)
class CopyMethod:
    """One way to fill the scratchpad: who issues a copy, what it can address, and how it completes."""

    name: str
    issuer: Issuer
    completion: Completion
    # Says why this method cannot do a load or a store, or gives None if it can.
    obstacle: Callable[[Op, Program], str | None] = _addresses_anything
    # Whether its writes can overtake a thread's earlier reads of the same bytes, unless a fence comes between.
    needs_fence: bool = False

    @property
    def is_asynchronous(self) -> bool:
        """Whether the issuer goes on before the bytes have arrived."""
        return self.completion is not Completion.IN_ORDER
