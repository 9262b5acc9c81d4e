"""What the roles of one block share: the scratchpad's bytes and its barriers."""

from dataclasses import dataclass, field

import numpy as np

from raddle.errors import SimulationError
from raddle.ir.core import Channel, Op, Program, Value
from raddle.ir.ops import sliced
from raddle.ir.types import Data


@dataclass
class Barrier:
    """As on the chip, a waiter sees only the parity of the phase."""

    count: int
    arrived: int = 0
    copies: int = 0  # started less landed; another block's may land before this one has started its own
    phase: int = 0

    def update(self, arrivals: int = 0, copies: int = 0) -> None:
        self.arrived += arrivals
        self.copies += copies
        if self.arrived > self.count:
            raise SimulationError("a barrier had more arrivals in one phase than it counts")
        if self.arrived == self.count and self.copies == 0:
            self.arrived, self.phase = 0, self.phase ^ 1


@dataclass(frozen=True)
class Reference:
    """A tile in the scratchpad."""

    offset: int
    tile: Value
    views: tuple[Op, ...] = ()  # the transposes and slices taken of it


@dataclass
class ThreadBlock:
    program: Program
    rank: int
    cluster: list["ThreadBlock"] = field(repr=False)

    def __post_init__(self) -> None:
        self.memory = np.full(self.program.scratchpad_bytes, 0xFF, np.uint8)  # NaN in every float type
        channels = self.program.channels
        self.full = {channel: [Barrier(1) for _ in range(channel.depth)] for channel in channels}
        self.meetings = {op.attrs["roles"]: Barrier(len(op.attrs["roles"])) for op in self.program.find("barrier")}
        self.empty = {
            channel: [Barrier(len(channel.consumers) * len(self.sharing(channel))) for _ in range(channel.depth)]
            for channel in channels
        }

    def sharing(self, channel: Channel) -> list["ThreadBlock"]:
        return self.cluster if channel.multicast else [self]

    def bytes(self, offset: int, count: int) -> Data:
        return self.memory[offset : offset + count]

    def tile(self, reference: Reference) -> Data:
        """A view of the bytes."""
        tile = reference.tile
        view = self.bytes(reference.offset, tile.size * tile.dtype.itemsize).view(tile.dtype).reshape(tile.shape)
        for op in reference.views:
            view = view.T if op.kind == "transpose" else view[sliced(op)]
        return view
