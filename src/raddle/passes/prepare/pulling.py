"""A step of `expand`: loads or computes a tile in the shape in which it is wanted, so that no element has to move.

It assumes that every `take` is from a matrix to a matrix. It applies where elementwise ops make the operand from
coordinates, and from loads that nothing needs as they are.

    w = load w[64, 32] n, k                     w = gather w, n + rows, k + columns // 2
    low = and w, 15                     =>      y = and w, 15
    y = take low, each column twice

The passes for gathers then find the best way to fetch that.

It also applies where a tile is taken apart, worked on, and put together in its old shape. The two takes then become one
within that shape, which often leaves each element in its thread:

    even = take x, columns 0 2 4 ..             even = take x, columns 0 0 2 2 ..
    y = take (neg even), each twice     =>      y = neg even
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from raddle.analysis.tables import by_axis, composed, formula_of
from raddle.ir import takes
from raddle.ir.arrays import Array
from raddle.ir.attributes import Offsets
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead, substitute
from raddle.ir.layouts import dense_strides
from raddle.ir.offsets import ANY
from raddle.ir.ops import KINDS, VIEWS
from raddle.passes.prepare.matrices import gathered

_REDONE = ("arange", "load", "gather", "convert", "take", *VIEWS)  # beside the elementwise ops
_MOST_OPS = 64  # that are done anew for one take
_SHORTEST_RUN = 8  # neighbours that a gather must keep together, to be about as fast as a load


class _Stays(Exception):
    """The take cannot be replaced."""


class _Recipe(NamedTuple):
    """What a take's operand is made from."""

    loads: list[Value]  # that would be done anew
    wholes: set[Value]  # tiles of the take's own shape, of which it has some parts


def pull_takes(program: Program) -> None:
    """Replaces each take that it can."""
    written = program.written
    recipes: dict[Op, _Recipe] = {}
    for block in program.body.blocks():
        for op in block.ops:
            if op.kind == "take" and (recipe := _recipe(op, block, written)) is not None:
                recipes[op] = recipe
    if not recipes:
        return
    needed = _needed_as_they_are(program.body, recipes)

    replaced = {}
    for op, build in rebuild(program.body):
        build.ops.append(op)
        if op not in recipes or not needed.isdisjoint(recipes[op].loads):
            continue
        attempt = Builder([], op.position, op.role)
        try:
            tile = _Puller(attempt, recipes[op].wholes).pull(op.args[0], op.attrs["offsets"])
        except _Stays:
            continue
        if tile.shape != op.result.shape:
            tile = attempt.value("broadcast", [tile], tile.dtype, op.result.shape)
        tile.name = op.result.name
        replaced[op.result] = tile
        build.ops += attempt.ops
    substitute(program.body, replaced)
    remove_dead(program.body)


def _is_load(op: Op) -> bool:
    """Whether the op reads an array."""
    return op.kind in ("load", "gather")


def _recipe(take: Op, block: Block, written: Set[Array]) -> _Recipe | None:
    """What makes the take's operand, if that could be done anew where the take stands."""
    found: dict[Op, None] = {}
    wholes = set()
    work = list(take.args)
    while work:
        tile = work.pop()
        if not tile.shape or tile.source in found:
            continue
        op = tile.source
        if len(found) == _MOST_OPS or not (KINDS[op.kind].elementwise or op.kind in _REDONE):
            return None
        if _is_load(op) and (op not in block.ops or (op.kind == "load" and op.attrs["window"].array in written)):
            return None
        if op.kind == "load" and op.attrs["window"].is_joined:
            return None
        found[op] = None
        if op.kind == "take" and op.args[0].shape == take.result.shape != op.result.shape:
            wholes.add(op.args[0])
        else:
            work += op.args
    loads = [op.result for op in found if _is_load(op)]
    return _Recipe(loads, wholes) if not loads or _keeps_neighbours(take) else None


def _keeps_neighbours(take: Op) -> bool:
    """Whether the take's rows are made of runs of neighbours along either axis, each of which it may repeat."""
    strides = dense_strides(take.args[0].shape)
    distinct = list(dict.fromkeys(take.attrs["offsets"][1]))[:_SHORTEST_RUN]
    return any(distinct == [distinct[0] + i * stride for i in range(len(distinct))] for stride in strides)


def _needed_as_they_are(body: Block, recipes: Mapping[Op, _Recipe]) -> set[Value]:
    """The values that would still be used if the takes that have recipes were gone."""
    needed = {value for block in body.blocks() for value in block.yields}
    needed.update(whole for recipe in recipes.values() for whole in recipe.wholes)
    for op in reversed(list(body.walk())):
        runs = op.blocks or KINDS[op.kind].effect or not needed.isdisjoint(op.results)
        if runs and op not in recipes:
            needed.update(op.args)
    return needed


class _Puller:
    """Builds tiles anew, each with its elements at some offsets."""

    def __init__(self, build: Builder, wholes: Set[Value]) -> None:
        self._build = build
        self._wholes = wholes
        self._built: dict[tuple[Value, Offsets], Value] = {}

    def pull(self, tile: Value, offsets: Offsets) -> Value:
        """A scalar or a matrix that broadcasts to what `take tile, offsets` would give."""
        if not tile.shape:
            return tile
        if any(ANY in table for table in offsets):
            raise _Stays
        offsets = tuple(table if len(set(table)) > 1 else table[:1] for table in offsets)
        if (tile, offsets) not in self._built:
            self._built[tile, offsets] = self._anew(tile, offsets)
        return self._built[tile, offsets]

    def _anew(self, tile: Value, offsets: Offsets) -> Value:
        """Builds it, from the op that makes the tile."""
        build, op, shape = self._build, tile.source, tuple(map(len, offsets))
        if tile in self._wholes:
            return takes.take(build, tile, offsets)
        if op.kind == "reshape":
            return self.pull(op.args[0], offsets)
        if op.kind == "arange":
            return self._sum_of(offsets)
        coordinates = by_axis(offsets, tile.shape)
        if coordinates is None:
            raise _Stays
        if op.kind == "load":
            return gathered(build, op, [self._sum_of(each) for each in coordinates], shape)
        if op.kind == "take":
            if both := composed(op.attrs["offsets"], offsets):
                return self.pull(op.args[0], both)
            raise _Stays
        if op.kind == "transpose":
            return self.pull(op.args[0], _flat(coordinates[::-1], op.args[0]))
        args = [self.pull(arg, _flat(coordinates, arg)) if arg.shape else arg for arg in op.args]
        if op.kind == "broadcast":
            return args[0]
        if op.kind == "convert":
            return build.convert(args[0], tile.dtype)
        if op.kind == "gather":
            return build.value("gather", args, tile.dtype, shape, **op.attrs)
        return build(op.kind, *args)

    def _sum_of(self, tables: Offsets) -> Value:
        """Builds the integers that are the sums of an entry for the row and one for the column."""
        build, shape = self._build, tuple(map(len, tables))
        first, terms = 0, []
        for axis, table in enumerate(tables):
            formula = formula_of(table)
            if formula is None:
                raise _Stays
            first += formula.first
            for unit, size, stride in formula.terms:
                term = takes.coordinates(build, shape, axis)
                term = build("floordiv", term, unit) if unit > 1 else term
                term = build("mod", term, size) if size else term
                terms.append(build("mul", term, stride) if stride != 1 else term)
        if first or not terms:
            terms.append(literal(first))
        total, *others = terms
        for term in others:
            total = build("add", total, term)
        return total


def _flat(coordinates: list[Offsets], tile: Value) -> Offsets:
    """The offsets of the tile's elements at these coordinates. Along an axis of extent 1 it broadcasts."""
    weights = [stride if extent > 1 else 0 for stride, extent in zip(dense_strides(tile.shape), tile.shape)]
    return tuple(
        tuple(sum(at * weight for at, weight in zip(place, weights)) for place in zip(*tables))
        for tables in zip(*coordinates)
    )
