"""What simulated roles share: the bytes and barriers of their block's scratchpad, and the state of the launch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raddle.errors import SimulationError
from raddle.ir import meanings
from raddle.ir.channels import Channel
from raddle.ir.core import Op, Program, Value
from raddle.ir.types import Data

GARBAGE = 0xFF  # a byte that holds no data yet; it makes NaN in every float type


class Launch:
    """What all the blocks of one launch share."""

    def __init__(self, program: Program, arguments: Sequence[Any], clusters: int) -> None:
        self.program = program
        self.arguments = arguments
        self.clusters = clusters  # how many it has
        self.draws = itertools.count()  # the results of `draw`
        self.copies: list[Callable[[], None]] = []  # in flight; calling one lands it, and they land in any order


@dataclass
class Barrier:
    """A barrier in the scratchpad. Its phase ends when `count` parties have arrived and their copies have landed."""

    count: int
    arrived: int = 0
    copies: int = 0  # started less landed; another block's may land before this one has started its own
    phase: int = 0  # as on the chip, a waiter sees only the parity of the phase

    def update(self, arrivals: int = 0, copies: int = 0) -> None:
        """Counts more arrivals, and copies that start (positive) or land (negative). That may end the phase."""
        self.arrived += arrivals
        self.copies += copies
        if self.arrived > self.count:
            raise SimulationError("a barrier had more arrivals in one phase than it counts")
        if self.arrived == self.count and self.copies == 0:
            self.arrived = 0
            self.phase ^= 1


@dataclass(frozen=True)
class Reference:
    """What a tile in the scratchpad holds while it is simulated: where its bytes are."""

    offset: int
    tile: Value  # the whole one that starts there
    views: tuple[Op, ...] = ()  # the transposes and slices taken of it


class ThreadBlock:
    """One block's scratchpad. A tile lies there row by row, whatever its layout."""

    def __init__(self, program: Program, cluster_id: int, rank: int, cluster: list[ThreadBlock]) -> None:
        self.cluster_id = cluster_id
        self.rank = rank
        self.cluster = cluster  # this block and its neighbours, by rank
        self.memory = np.full(program.scratchpad_bytes, GARBAGE, np.uint8)
        # The two barriers of each slot, and one for each set of roles that meet at a `barrier` op.
        self.full: dict[Channel, list[Barrier]] = {}
        self.empty: dict[Channel, list[Barrier]] = {}
        for channel in program.channels:
            blocks = program.cluster if channel.multicast else 1
            self.full[channel] = [Barrier(1) for _ in range(channel.depth)]
            self.empty[channel] = [Barrier(len(channel.consumers) * blocks) for _ in range(channel.depth)]
        self.meetings = {op.attrs["roles"]: Barrier(len(op.attrs["roles"])) for op in program.find("barrier")}

    def sharing(self, channel: Channel) -> list[ThreadBlock]:
        """The blocks that must learn of this one's releases of the channel's slots."""
        return self.cluster if channel.multicast else [self]

    def bytes(self, offset: int, count: int) -> Data:
        """A view of so many of the scratchpad's bytes."""
        return self.memory[offset : offset + count]

    def tile(self, reference: Reference) -> Data:
        """A view of the elements of a tile in the scratchpad."""
        whole = reference.tile
        view = self.bytes(reference.offset, whole.size * whole.dtype.itemsize).view(whole.dtype).reshape(whole.shape)
        for op in reference.views:
            view = view.T if op.kind == "transpose" else meanings.slice_(op, view)
        return view


def make_cluster(program: Program, cluster_id: int) -> list[ThreadBlock]:
    """The blocks of one cluster, by rank."""
    cluster: list[ThreadBlock] = []
    for rank in range(program.cluster):
        cluster.append(ThreadBlock(program, cluster_id, rank, cluster))
    return cluster
