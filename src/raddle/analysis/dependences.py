"""The dependence graph: which ops of a block must come before which, and why.

An edge `(first, second)` says that `second` may not run before `first`. Each edge has a kind, and each user of the
graph takes the kinds that bind it:

- A list scheduler moves ops within one step. It takes `WITHIN_A_STEP`, whose edges all follow the block's order.
- A pass that puts ops off to later steps takes `BETWEEN_STAGES`. Some of those edges point backwards, because an op
  must also precede the next step's run of an earlier op. Ops on a cycle have to stay in one stage.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

from raddle.analysis.statements import is_fused
from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Value
from raddle.locks import cached_property

Edge = tuple[Op, Op]


class Dependence(Enum):
    """Why the second op of an edge must follow the first."""

    VALUE = auto()  # it uses a result of the first
    PRODUCT = auto()  # it collects the product that the first awaits
    RELEASE = auto()  # it releases a slot from which its role reads, in the first
    POSSIBLE_RELEASE = auto()  # it releases a slot from which the first may read on its role's behalf
    ACCESS = auto()  # they are neighbours among the stores, the barriers and the ordered loads
    # These may point backwards.
    NEXT_ACCESS = auto()  # as ACCESS, from one step to the next
    STATEMENT = auto()  # it makes a fused tile for the first, and such a tile cannot be kept for a later step
    IN_PLACE = auto()  # both use a tile that each step overwrites
    CARRIED = auto()  # both use, or make, a value that the loop carries


WITHIN_A_STEP = (
    Dependence.VALUE,
    Dependence.PRODUCT,
    Dependence.RELEASE,
    Dependence.POSSIBLE_RELEASE,
    Dependence.ACCESS,
)
BETWEEN_STAGES = (
    Dependence.VALUE,
    Dependence.RELEASE,
    Dependence.ACCESS,
    Dependence.NEXT_ACCESS,
    Dependence.STATEMENT,
    Dependence.IN_PLACE,
    Dependence.CARRIED,
)


class DependenceGraph:
    """The graph of a block as it stands. A loop, a branch or a transfer is one node, with all that it holds.

    The edges of a kind are found only when they are asked for.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self._reads = {op: op.reads() for op in block.ops}

    def edges(self, kinds: Iterable[Dependence]) -> Iterator[Edge]:
        """Every edge of these kinds. A pair of ops may come more than once."""
        finders: dict[Dependence, Callable[[], Iterable[Edge]]] = {
            Dependence.VALUE: self._value_edges,
            Dependence.PRODUCT: self._product_edges,
            Dependence.RELEASE: self._release_edges,
            Dependence.POSSIBLE_RELEASE: self._possible_release_edges,
            Dependence.ACCESS: self._access_edges,
            Dependence.NEXT_ACCESS: self._next_access_edges,
            Dependence.STATEMENT: self._statement_edges,
            Dependence.IN_PLACE: self._in_place_edges,
            Dependence.CARRIED: self._carried_edges,
        }
        return itertools.chain.from_iterable(finders[kind]() for kind in kinds)

    def predecessors(self, kinds: Iterable[Dependence]) -> dict[Op, list[Op]]:
        """For each op, in the block's order, those that it must follow."""
        before: dict[Op, list[Op]] = {op: [] for op in self.block.ops}
        for first, second in self.edges(kinds):
            before[second].append(first)
        return before

    def successors(self, kinds: Iterable[Dependence]) -> dict[Op, set[Op]]:
        """For each op, in the block's order, those that must follow it."""
        after: dict[Op, set[Op]] = {op: set() for op in self.block.ops}
        for first, second in self.edges(kinds):
            after[first].add(second)
        return after

    def _value_edges(self) -> Iterator[Edge]:
        """From the op that makes a value to each that uses it."""
        for op, values in self._reads.items():
            for value in values:
                if value.op in self._reads:
                    yield value.op, op

    def _product_edges(self) -> Iterator[Edge]:
        """From the await of a ticket to the collect of the same ticket."""
        awaits = {op.args[0]: op for op in self.block.ops if op.kind == "await"}
        for op in self.block.ops:
            if op.kind == "collect" and op.args[-1] in awaits:
                yield awaits[op.args[-1]], op

    def _release_edges(self) -> Iterator[Edge]:
        """To a release, from each op in which the releasing role reads one of the slot's tiles."""
        for reader, release, holder in self._reads_before_releases:
            if _involves_role_of(reader, release):
                yield reader, holder

    def _possible_release_edges(self) -> Iterator[Edge]:
        """To a release, from the readers that have no role, and from those whose tile cannot be told."""
        for reader, release, holder in self._reads_before_releases:
            if reader.role is None and not _involves_role_of(reader, release):
                yield reader, holder
        # A tile carried over from the step before may be read through a view that was carried beside it.
        carried_tiles = {param for param in self.block.params if param.in_scratchpad}
        carried_readers: list[Op] = []
        for op, values in self._reads.items():
            for release in _releases_in(op):
                if release.args[0] in self.block.params:
                    yield from ((reader, op) for reader in carried_readers if reader.role in (None, release.role))
            if not carried_tiles.isdisjoint(values):
                carried_readers.append(op)

    def _access_edges(self) -> Iterator[Edge]:
        """From each access that must keep its place to the next."""
        return itertools.pairwise(self._accesses)

    def _next_access_edges(self) -> Iterator[Edge]:
        """From each access that must keep its place back to the one before."""
        return itertools.pairwise(reversed(self._accesses))

    def _statement_edges(self) -> Iterator[Edge]:
        """From each user of a fused tile back to the op that makes it."""
        for op, values in self._reads.items():
            for value in values:
                if is_fused(value) and value.op in self._reads:
                    yield op, value.op

    def _in_place_edges(self) -> Iterator[Edge]:
        """Both ways between the ops that read or write a tile that is updated in place."""
        overwritten = dict.fromkeys(op.args[0] for op in self.block.walk() if op.kind == "write")
        for tile in overwritten:
            yield from _both_ways(self._users[tile])

    def _carried_edges(self) -> Iterator[Edge]:
        """Both ways between the users of a carried value and the op that makes its next value."""
        for param, passed in zip(self.block.params[1:], self.block.yields):
            ops = list(self._users[param])
            if passed.op in self._reads:
                ops.append(passed.op)
            yield from _both_ways(ops)

    @cached_property
    def _reads_before_releases(self) -> list[tuple[Op, Op, Op]]:
        """Each op that reads a tile or a view of one, in any role, with each later release of that tile.

        The third of each is the block's own op that does the release: the release itself, or a branch around it.
        """
        readers: defaultdict[Value, list[Op]] = defaultdict(list)
        found: list[tuple[Op, Op, Op]] = []
        for op, values in self._reads.items():
            for release in _releases_in(op):
                found += [(reader, release, op) for tile in release.args[1:] for reader in readers[tile]]
            if op.kind == "release":
                continue
            for value in values:
                if value.in_scratchpad:
                    readers[viewed(value)].append(op)
        return found

    @cached_property
    def _accesses(self) -> list[Op]:
        """The ops that are, or hold, a store, a barrier or an ordered load."""
        return [op for op in self.block.ops if any(map(_keeps_its_place, op.walk()))]

    @cached_property
    def _users(self) -> defaultdict[Value, list[Op]]:
        """The ops that use each value, in order. A release does not count."""
        users: defaultdict[Value, list[Op]] = defaultdict(list)
        for op, values in self._reads.items():
            if op.kind != "release":
                for value in values:
                    users[value].append(op)
        return users


def _releases_in(op: Op) -> list[Op]:
    """The op itself if it is a release, or the releases within it if it is a branch."""
    if op.kind == "if":
        return [inner for inner in op.walk() if inner.kind == "release"]
    return [op] if op.kind == "release" else []


def _involves_role_of(op: Op, release: Op) -> bool:
    """Whether the releasing role runs the op, or anything in it."""
    if not op.blocks:
        return op.role is release.role
    return any(inner.role is release.role for inner in op.walk())


def _keeps_its_place(op: Op) -> bool:
    """Whether the op must stay in order with the others that touch arrays."""
    return op.kind in ("barrier", "store") or "ordered" in op.attrs


def _both_ways(ops: list[Op]) -> Iterator[Edge]:
    """Edges that put all these ops on one cycle."""
    for first, second in itertools.pairwise(ops):
        yield first, second
        yield second, first


def dependences(block: Block) -> dict[Op, list[Op]]:
    """For each op, in the block's order, those that must come before it within one step."""
    return DependenceGraph(block).predecessors(WITHIN_A_STEP)


def descendants(before: dict[Op, list[Op]], seeds: list[Op]) -> set[Op]:
    """The seeds, and every op that must follow one of them. `before` is as `dependences` gives it."""
    found = set(seeds)
    for op, needs in before.items():
        if not found.isdisjoint(needs):
            found.add(op)
    return found


def reachable(after: dict[Op, set[Op]], start: Op) -> set[Op]:
    """The ops to which a path leads from `start`. That includes `start` only if it is on a cycle."""
    found: set[Op] = set()
    work = [start]
    while work:
        new = after[work.pop()] - found
        found |= new
        work += new
    return found


def fetches(op: Op) -> bool:
    """Whether it only makes a tile in the scratchpad available, at no cost to a computing role."""
    if op.kind == "transfer":
        return op.attrs["channel"].producer.fetches
    return op.kind in ("transpose", "slice") and op.result.in_scratchpad
