"""Fills a slot a slice at a time, if the tile for it is large and only passes through registers.

It assumes that channels exist, and that loops are not yet cut into stages.
It guarantees the same results. A slot that the tile is made from is released once the new one is full.

    x = read a;  release a                  t = transfer
    y = convert x                   =>          write t[:16], convert (read a[:16])
    t = transfer                                write t[16:32], convert (read a[16:32]);  ..
        write t, y                          release a
"""

import dataclasses
import math
from typing import NamedTuple

from raddle.analysis.passing import passing_through
from raddle.analysis.values import viewed
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.facts import Fact
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.registers import SLICE_ELEMENTS, elements_per_thread
from raddle.targets.target import Target

_BLOCK = 16  # rows and columns that ldmatrix and stmatrix move at a time


@compiler_pass(needs=[Fact.CHANNELS], before=[Fact.PIPELINED], gives=[])
def fill_in_slices(program: Program, schedule: Schedule, target: Target) -> None:
    """Moves the work that makes each such tile into its transfer, and cuts it into slices there."""
    body = program.items.body
    for write, makers in list(passing_through(body)):
        transfer = write.args[0].source
        block = next(block for block in body.blocks() if transfer in block.ops)
        releases = _releases_of_sources(block, transfer, makers)
        if any(release.attrs["channel"] is transfer.attrs["channel"] for release in releases):
            continue  # the tile is to take the very slot that it comes from

        scalars = Builder([], write.position)
        slices = Builder([], write.position, write.role)
        for cut in _cuts(write.args[1]):
            _Slicer(cut, scalars, slices).fill(write, makers)
        at = transfer.body.ops.index(write)
        transfer.body.ops[at : at + 1] = slices.ops

        block.ops = [op for op in block.ops if op not in makers and op not in releases]
        at = block.ops.index(transfer)
        block.ops[at : at + 1] = [*scalars.ops, transfer, *releases]


def _releases_of_sources(block: Block, transfer: Op, makers: list[Op]) -> list[Op]:
    """The releases before the transfer by which its producer gives up a tile that these ops read."""
    sources = {viewed(op.args[0]) for op in makers if op.kind == "read"}
    earlier = block.ops[: block.ops.index(transfer)]
    releases = [op for op in earlier if op.kind == "release" and op.role is transfer.attrs["channel"].producer]
    return [op for op in releases if not sources.isdisjoint(op.args)]


class _Cut(NamedTuple):
    """Where one slice lies in a tile."""

    axis: int
    start: int
    extent: int


def _cuts(tile: Value) -> list[_Cut]:
    """The tile's slices, along the axis that allows the thinner ones. Each starts where the layout repeats."""
    steps = [math.lcm(tile.registers.along(tile.shape, axis).period, _BLOCK) for axis in (0, 1)]
    axis = min((0, 1), key=lambda axis: steps[axis] / tile.shape[axis])
    extent, step = tile.shape[axis], steps[axis]
    width = step * max(1, SLICE_ELEMENTS * extent // (step * elements_per_thread(tile)))
    return [_Cut(axis, start, min(width, extent - start)) for start in range(0, extent, width)]


class _Slicer:
    """Builds the ops for one slice: those on scalars, which every role may do, and those on tiles."""

    def __init__(self, cut: _Cut, scalars: Builder, tiles: Builder) -> None:
        self._cut = cut
        self._scalars = scalars
        self._build = tiles
        self._slices: dict[Value, Value] = {}

    def fill(self, write: Op, makers: list[Op]) -> None:
        """Makes the slice of the written tile, and writes it."""
        for op in makers:
            self._build.position = op.position
            if op.kind == "load":
                self._load(op)
            else:
                args = [self._slice_of(arg) for arg in op.args]
                self._build.op(op.kind, args, [self._new_slice(op.result)], **op.attrs)
        self._build.position = write.position
        self._build.op("write", [self._slice_of(arg) for arg in write.args])

    def _new_slice(self, whole: Value) -> Value:
        """A value for the slice of a tile, which no op defines yet."""
        axis, start, extent = self._cut
        shape = (extent, whole.shape[1]) if axis == 0 else (whole.shape[0], extent)
        place = whole.scratch.sliced(whole.shape, axis, start) if whole.in_scratchpad else whole.place
        self._slices[whole] = Value(whole.dtype, shape, whole.name, place)
        return self._slices[whole]

    def _slice_of(self, value: Value) -> Value:
        """The slice of an operand. One that is broadcast along the axis serves every slice as it is."""
        axis, start, _ = self._cut
        if not value.shape or value.shape[axis] == 1:
            return value
        if value not in self._slices:
            self._build.op("slice", [value], [self._new_slice(value)], axis=axis, start=start)
        return self._slices[value]

    def _load(self, load: Op) -> None:
        """Loads the slice from its array."""
        axis, start, extent = self._cut
        window = load.attrs["window"]
        along = window.axes[axis]
        starts, extents = window.starts(load), list(window.extents)
        starts[along], extents[along] = self._scalars("add", starts[along], start), extent
        indices = [*starts, *window.stops(load).values()]
        narrower = dataclasses.replace(window, extents=tuple(extents))
        self._build.op("load", indices, [self._new_slice(load.result)], window=narrower)
