"""Finds the tiles that must be cut together with the columns of a product.

The search follows one axis from tile to tile. It goes back to whatever a part is made from, and on to whatever uses a
tile that will no longer exist as a whole. A tile that comes from loads and coordinates alone can be made both whole
and in parts, so its other users do not matter.

    acc = dot p, v, (mul acc, shrink)       cuts acc and v along axis 1, and neither p nor shrink
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.analysis.flow import dependents
from raddle.analysis.values import viewed
from raddle.errors import CompileError, Position
from raddle.ir.carrying import carried_in
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import users
from raddle.ir.ops import KINDS, REDUCTIONS
from raddle.ir.types import HALVES

_POINTWISE = ("convert", "broadcast", "gather")  # as in elementwise ops, a part of the result needs only that of each
_ALONG_AN_AXIS = (*REDUCTIONS, "cumsum", "slice")  # these keep the elements along their other axis apart


class Axis(NamedTuple):
    """One axis of a tile."""

    tile: Value
    number: int

    @property
    def extent(self) -> int:
        """How many elements lie along it."""
        return self.tile.shape[self.number]


class Uncuttable(CompileError):
    """Some op needs the whole of a tile that was to be cut."""


@dataclass
class Group:
    """The tiles that are cut along one axis, which has the same extent in all."""

    seeds: list[Axis]  # of products' results, from which it was found
    made: set[Axis] = field(default_factory=set)  # each part makes its share of these, by the same kind of op
    sliced: set[Axis] = field(default_factory=set)  # each takes its share of these from the whole
    stores: dict[Op, int] = field(default_factory=dict)  # each with the axis of its tile that is cut
    joins: dict[Op, list[Axis]] = field(default_factory=dict)  # ops that combine all the parts, and their cut operands

    @property
    def width(self) -> int:
        """The extent of the axis."""
        return self.seeds[0].extent

    @property
    def position(self) -> Position:
        """The line of the product from which it was found, for messages."""
        return self.seeds[0].tile.source.position

    def cuts(self, op: Op) -> bool:
        """Whether the parts do this op's work, each its own share."""
        is_made = any(Axis(tile, number) in self.made for tile in op.results for number in range(len(tile.shape)))
        return is_made or op in self.joins or op in self.stores


def widest_group(program: Program, *, by_rows: bool = False, shares_loads: bool = True) -> Group:
    """Returns the group of the products with the largest results, or of as many of them as can be cut together.

    Rows and columns are the matrix unit's. With `shares_loads`, the parts slice an operand that is in shared memory as
    a whole. It raises `Uncuttable` if no product can be cut.
    """
    seeds = [Axis(op.result, op.left if by_rows else 1 - op.left) for op in program.find("dot")]
    if not seeds:
        raise Uncuttable("only a kernel with products can be cut into parts", program.position)
    largest = max((seed.tile.size, seed.extent) for seed in seeds)
    finder = _Finder(program, shares_loads)
    group: Group | None = None
    errors = []
    for seed in reversed(seeds):  # a loop's running sum tends to come last
        if (seed.tile.size, seed.extent) != largest or (group and seed in group.made):
            continue
        try:
            group = finder.find([*group.seeds, seed] if group else [seed])
        except Uncuttable as error:
            errors.append(error)
    if group is None:
        raise errors[0]
    return group


def operand_axes(op: Op, axis: int) -> list[int | None] | None:
    """For each operand, the axis that becomes this one of the result, or None if a part needs the whole operand.

    It returns None itself if the op cannot make a part of its result.
    """
    if op.kind == "dot":
        factors = [0, None] if axis == 0 else [None, 1]
        return [*factors, *(axis for _ in op.args[2:])]
    if op.kind == "transpose":
        return [len(op.result.shape) - 1 - axis]
    if op.kind == "reshape":
        (tile,) = op.args
        return [axis if tile.shape == op.result.shape else tile.shape.index(op.result.shape[axis])]
    if op.kind in _ALONG_AN_AXIS:
        return None if op.attrs["axis"] == axis else [axis]
    if KINDS[op.kind].elementwise or op.kind in _POINTWISE:
        return [axis if varies_along(arg, axis) else None for arg in op.args]
    if op.kind in ("load", "arange"):
        return [None for _ in op.args]
    return None


def varies_along(operand: Value, axis: int) -> bool:
    """Whether an operand that broadcasts has elements of its own along this axis."""
    return bool(operand.shape) and operand.shape[axis] > 1


class _Finder:
    """Finds groups in one program."""

    def __init__(self, program: Program, shares_loads: bool) -> None:
        body = program.body
        self._uses = users(body)
        self._carried_with: dict[Value, list[Value]] = {}  # for a carried tile: all that stand for it or flow into it
        self._flows_into: dict[Value, list[Value]] = {}
        for same, sources in carried_in(body):
            if same[0].shape:
                self._carried_with.update(dict.fromkeys(same, same + sources))
                for source in sources:
                    self._flows_into.setdefault(source, []).append(same[0])

        products = program.find("dot")
        written = program.written
        read_back = [op.result for op in program.find("load") if op.attrs["window"].array in written]
        # These are too costly to make both whole and in parts.
        self._made_once = dependents(body, [*(op.result for op in products), *self._carried_with, *read_back])
        self._products = products if shares_loads else []
        self._read_back = read_back

    def find(self, seeds: list[Axis]) -> Group:
        """Returns the group of these axes of products.

        The parts slice the tiles that lie whole in shared memory anyway: those that are fetched for products, and the
        right operands of the products that are not cut.
        """
        operands = {viewed(operand) for op in self._products for operand in op.args[:2] if operand.dtype in HALVES}
        fetched = {tile for tile in operands if tile.kind == "load"}.difference(self._read_back)
        group = self._grow(seeds, fetched)
        whole = {viewed(op.args[1 - op.left]) for op in self._products if not group.cuts(op)}
        stashed = {tile for tile, _ in group.made if tile in whole and tile not in self._made_once}
        return self._grow(seeds, fetched | stashed) if stashed else group

    def _grow(self, seeds: list[Axis], shared: set[Value]) -> Group:
        """Returns the group of these axes, in which the `shared` tiles and their views are sliced."""
        group = Group(seeds)
        work = list(seeds)
        while work:
            axis = work.pop()
            if axis in group.made or axis in group.sliced:
                continue
            sources = None if viewed(axis.tile) in shared else self._sources(axis)
            if sources is None:
                group.sliced.add(axis)
                continue
            group.made.add(axis)
            work += sources
            if axis.tile in self._made_once:
                work += self._followers(axis, group)
        _check_one_way(group, self._made_once)
        return group

    def _sources(self, axis: Axis) -> list[Axis] | None:
        """Returns what the parts of this tile are made from, or None if they are to be sliced from the whole."""
        tile, number = axis
        if tile in self._carried_with:
            return [Axis(other, number) for other in self._carried_with[tile]]
        op = tile.source
        axes = operand_axes(op, number)
        if op.role and op.kind == "dot":
            raise _pinned(op, op.role.name)
        has_gathered_rows = op.kind == "load" and op.attrs["window"].rows is not None
        cuts_segments = op.kind == "load" and op.attrs["window"].is_joined and number == 0
        if axes is None or op.role or has_gathered_rows or cuts_segments:
            return None
        return [Axis(arg, each) for arg, each in zip(op.args, axes) if each is not None]

    def _followers(self, axis: Axis, group: Group) -> list[Axis]:
        """Returns what must be cut because this tile is. It notes the stores and the joins among the tile's users."""
        tile, number = axis
        found = [Axis(other, number) for other in self._flows_into.get(tile, ())]
        for op in self._uses[tile]:
            if op.blocks:
                continue
            if op.role:
                raise _pinned(op, op.role.name)
            if op.kind == "store":
                group.stores[op] = number
                if op.attrs["window"].scattered:  # its tile and its indices are cut together
                    found += [Axis(arg, number) for arg in op.args if varies_along(arg, number)]
                continue
            for place, arg in enumerate(op.args):
                if arg is tile:
                    found += _through(op, place, number, group)
        return found


def _through(op: Op, place: int, number: int, group: Group) -> list[Axis]:
    """Returns what must be cut if the op's operand at this place is cut along this axis. It notes a join."""
    for result in op.results:
        for kept, extent in enumerate(result.shape):
            axes = operand_axes(op, kept) if extent > 1 else None
            if axes and axes[place] == number:
                return [Axis(result, kept)]
    if op.kind == "dot":
        group.joins[op] = [Axis(op.args[0], 1), Axis(op.args[1], 0)]
    elif op.kind in REDUCTIONS:
        group.joins[op] = [Axis(op.args[0], number)]
    else:
        raise Uncuttable(f"the columns cannot be cut into parts, since this {op.kind} needs them all", op.position)
    return group.joins[op]


def _check_one_way(group: Group, made_once: set[Value]) -> None:
    """Refuses a group in which a tile is cut along both its axes, or in which a join's result is cut too."""
    twice = [op.result for op in group.joins if any(Axis(op.result, number) in group.made for number in (0, 1))]
    twice += [tile for tile, number in group.made if tile in made_once and Axis(tile, 1 - number) in group.made]
    if twice:
        reason = "the columns cannot be cut into parts, since they also become another axis"
        raise Uncuttable(reason, group.position)


def _pinned(op: Op, role: str) -> Uncuttable:
    """Returns the error for an op that would have to leave the role to which the user has pinned it."""
    return Uncuttable(f"the columns cannot be cut into parts, since this is pinned to the {role} role", op.position)
