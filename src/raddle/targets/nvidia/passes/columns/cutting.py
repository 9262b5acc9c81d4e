"""Rewrites a program so that each part of a group's tiles is made and used in its own role.

Each op on the group's tiles gets a copy for each part. The whole ones are then dead, unless something else uses them.
An op that combines all the columns does so within each part, and the common work joins what those give.

    top = max axis=1 y      =>      top0 = max@math axis=1 y0;  top1 = max@columns1 axis=1 y1
                                    top = maximum top0, top1
"""

import dataclasses
import functools

from raddle.ir.build import Builder
from raddle.ir.carrying import add_carried, carried, source_lists
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead, substitute
from raddle.ir.ops import REDUCTIONS
from raddle.ir.roles import Role
from raddle.ir.segments import segments_of
from raddle.passes.roles.accesses import revisited_arrays
from raddle.targets.nvidia.passes.columns.group import Axis, Group, operand_axes, varies_along

_KEEPS_ITS_PLACE = ("dot", "load", "store")  # the parts' other ops wait until one of these needs them


class Part:
    """Some neighbouring columns, with the role to which their ops are pinned, and their share of each tile."""

    def __init__(self, role: Role | None, start: Value, width: int) -> None:
        self.role = role
        self.start = start  # it must be a literal if a share is to be sliced from a whole tile
        self.width = width
        self.shares: dict[Axis, Value] = {}
        self.waiting: list[Op] = []  # its ops that are yet to be put in their block

    def builder(self, op: Op) -> Builder:
        """Returns a builder for the part's version of this op."""
        return Builder(self.waiting, op.position, self.role)

    def new_share(self, axis: Axis) -> Value:
        """Returns a new value for its share of a tile, which no op defines yet."""
        tile, number = axis
        shape = (*tile.shape[:number], self.width, *tile.shape[number + 1 :])
        self.shares[axis] = Value(tile.dtype, shape, tile.name)
        return self.shares[axis]

    def operand(self, value: Value, number: int | None) -> Value:
        """Returns its share of a value that is cut along this axis; or with None, the whole."""
        return value if number is None else self.shares[Axis(value, number)]

    def slice(self, op: Op, axis: Axis) -> None:
        """Takes its share of the op's result from the whole. A slice of a slice becomes one."""
        whole, start = axis.tile, int(self.start.literal)
        if op.kind == "slice" and op.attrs["axis"] == axis.number:
            whole, start = op.args[0], op.attrs["start"] + start
        self.builder(op).op("slice", [whole], [self.new_share(axis)], axis=axis.number, start=start)

    def count(self, op: Op, axis: Axis) -> None:
        """Makes its share of an `arange`."""
        build = self.builder(op)
        from_zero = build.op("arange", [], [self.new_share(axis)]).result
        if self.start.literal != 0:
            self.shares[axis] = build("add", from_zero, self.start)

    def access(self, op: Op, number: int, is_apart: bool) -> None:
        """Makes its share of a load or a store whose tile is cut along this axis."""
        window = op.attrs["window"]
        if window.scattered:
            self._scatter(op, number, is_apart)
            return
        along = window.axes[number]
        extents = list(window.extents)
        extents[along] = self.width
        indices = []
        for segment in segments_of(op):
            starts, stops = segment.attrs["window"].starts(segment), segment.attrs["window"].stops(segment)
            if self.start.literal != 0:
                starts[along] = Builder(self.waiting, op.position)("add", starts[along], self.start)
            indices += [*starts, *stops.values()]
        attrs = op.attrs.copy()
        attrs["window"] = dataclasses.replace(window, extents=tuple(extents), is_apart=is_apart)
        if op.kind == "store":
            self.builder(op).op("store", [self.operand(op.args[0], number), *indices], **attrs)
        else:
            self.builder(op).op("load", indices, [self.new_share(Axis(op.result, number))], **attrs)

    def _scatter(self, op: Op, number: int, is_apart: bool) -> None:
        """Makes its share of a store at tiles of indices."""
        args = [self.operand(arg, number if varies_along(arg, number) else None) for arg in op.args]
        attrs = op.attrs.copy()
        attrs["window"] = dataclasses.replace(attrs["window"], scattered=args[0].shape, is_apart=is_apart)
        self.builder(op).op("store", args, **attrs)

    def compute(self, op: Op, axis: Axis) -> None:
        """Makes its share of the op's result from its shares of the operands."""
        axes = operand_axes(op, axis.number)
        assert axes is not None
        args = [self.operand(arg, number) for arg, number in zip(op.args, axes)]
        self.builder(op).op(op.kind, args, [self.new_share(axis)], **op.attrs)


def cut(program: Program, group: Group, parts: list[Part]) -> None:
    """Puts these parts in the place of the group's tiles."""
    cutter = _Cutter(program, group, parts)
    cutter.rewrite(program.body)
    substitute(program.body, cutter.joined)
    remove_dead(program.body)


class _Cutter:
    """Goes through a program in order, and adds the parts' ops."""

    def __init__(self, program: Program, group: Group, parts: list[Part]) -> None:
        self._group = group
        self._parts = parts
        self._visited_once = program.written.difference(revisited_arrays(program))
        self.joined: dict[Value, Value] = {}  # what takes the place of each join's result

    def rewrite(self, block: Block) -> None:
        """Rewrites a block and those in it.

        The parts' vector work comes as late as it can. What they need of the common work then travels in one slot.
        """
        old_ops, block.ops = block.ops, []
        for op in old_ops:
            if op.blocks:
                self._put_waiting_in(block)
                self._carry_parts(op)
            elif op in self._group.joins:
                self._join(op, block)
            elif op in self._group.stores:
                for part in self._parts:
                    self._access(part, op, self._group.stores[op])
                self._put_waiting_in(block)
                continue
            block.ops.append(op)
            if not op.blocks:
                self._make_shares(op, block)
        self._put_waiting_in(block)

    def _put_waiting_in(self, block: Block) -> None:
        """Appends the ops that have been made for the parts so far."""
        for part in self._parts:
            block.ops += part.waiting
            part.waiting.clear()

    def _make_shares(self, op: Op, block: Block) -> None:
        """Gives each part its share of the op's result, if that is in the group."""
        axes = [Axis(tile, number) for tile in op.results for number in range(len(tile.shape))]
        for axis in axes:
            if axis in self._group.sliced:
                for part in self._parts:
                    part.slice(op, axis)
            elif axis in self._group.made:
                for part in self._parts:
                    self._make_share(part, op, axis)
                if op.kind in _KEEPS_ITS_PLACE:
                    self._put_waiting_in(block)

    def _make_share(self, part: Part, op: Op, axis: Axis) -> None:
        """Has one part make its share of the op's result."""
        if op.kind == "arange":
            part.count(op, axis)
        elif op.kind == "load":
            self._access(part, op, axis.number)
        else:
            part.compute(op, axis)

    def _access(self, part: Part, op: Op, number: int) -> None:
        """Has one part do its share of a load or store. The shares are apart, so they need no order if it had none."""
        part.access(op, number, is_apart=op.attrs["window"].array in self._visited_once)

    def _join(self, op: Op, block: Block) -> None:
        """Has each part reduce or multiply its own columns, and combines their results."""
        partial_results = []
        for part in self._parts:
            args = [part.shares[axis] for axis in self._group.joins[op]]
            partial_results.append(part.builder(op).value(op.kind, args, op.result.dtype, op.result.shape, **op.attrs))
        self._put_waiting_in(block)
        combine = functools.partial(Builder(block.ops, op.position), REDUCTIONS.get(op.kind, "add"))
        self.joined[op.result] = functools.reduce(combine, [*op.args[2:], *partial_results])

    def _carry_parts(self, op: Op) -> None:
        """Rewrites the blocks of a loop or a branch, which then carries each part's share of the group's tiles."""
        added = []  # a part, the axis that is cut, the sources of the whole, and the place of the share's result
        for same, sources in carried(op):
            for number in range(len(same[0].shape)):
                if Axis(same[0], number) not in self._group.made:
                    continue
                for part in self._parts:
                    added.append((part, number, sources, len(op.results)))
                    shares = add_carried(op, part.new_share(Axis(same[0], number)), sources)
                    part.shares.update({Axis(whole, number): share for whole, share in zip(same, shares)})
        for block in op.blocks:
            self.rewrite(block)
        for part, number, sources, place in added:  # only now do the shares of what the blocks yield exist
            for values, source in zip(source_lists(op), sources):
                values[place - len(op.results)] = part.operand(source, number)
