"""Copying and rewriting programs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from raddle.ir.build import Builder
from raddle.ir.carrying import carried, condition_place, select_carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.ops import KINDS


def clone(ops: Iterable[Op], renamed: dict[Value, Value]) -> list[Op]:
    """Copies of `ops` that read through `renamed`, to which the values that they define are added."""
    copies = []
    for op in ops:
        blocks = [_clone_block(block, renamed) for block in op.blocks]
        args = [renamed.get(value, value) for value in op.args]
        results = _redefine(op.results, renamed)
        copies.append(Op(op.kind, args, results, op.position, op.attrs.copy(), blocks, op.role))
    return copies


def _clone_block(block: Block, renamed: dict[Value, Value]) -> Block:
    """A copy of the block, made as `clone` makes those of ops."""
    params = _redefine(block.params, renamed)
    ops = clone(block.ops, renamed)
    return Block(params, ops, [renamed.get(value, value) for value in block.yields])


def _redefine(values: list[Value], renamed: dict[Value, Value]) -> list[Value]:
    """A new value like each of these, which takes its place in `renamed`."""
    fresh = [value.like() for value in values]
    renamed.update(zip(values, fresh))
    return fresh


def copy_program(program: Program) -> Program:
    """A copy of a program that has no roles yet. The two share their arguments and their history."""
    return Program(
        program.name,
        program.position,
        program.arrays,
        program.scalars,
        Block(ops=clone(program.body.ops, {})),
        facts=set(program.facts),
        history=program.history,
    )


def substitute(block: Block, replacements: Mapping[Value, Value]) -> None:
    """Replaces every use of these values in the block. A replacement may itself have one."""
    if not replacements:
        return
    for inner in block.blocks():
        _substitute_in(inner.yields, replacements)
        for op in inner.ops:
            _substitute_in(op.args, replacements)


def _substitute_in(values: list[Value], replacements: Mapping[Value, Value]) -> None:
    """Replaces values in this list, in place."""
    for index, value in enumerate(values):
        while value in replacements:
            value = replacements[value]
            values[index] = value


def rebuild(block: Block) -> Iterator[tuple[Op, Builder]]:
    """Empties each block, innermost first, and yields each of its old ops with a builder that appends to it.

    The caller puts back the ops that stay, by `build.ops.append(op)`, and may build others around them. Meanwhile
    the block lacks its later ops, so ask what the whole program has, such as `Program.written`, beforehand.
    """
    for inner in block.blocks():
        old_ops = inner.ops
        inner.ops = []
        for op in old_ops:
            yield op, Builder(inner.ops, op.position, op.role)


def users(block: Block) -> defaultdict[Value, list[Op]]:
    """The ops that use each value, once per use. A yield counts as a use by the op that owns the block."""
    found = defaultdict(list)
    for op in block.walk():
        for value in op.args:
            found[value].append(op)
        for inner in op.blocks:
            for value in inner.yields:
                found[value].append(op)
    return found


def remove_dead(block: Block) -> None:
    """Drops the ops and the carried values that no effect depends on, and that the block does not yield."""
    liveness = _Liveness(block)
    for inner in block.blocks():
        inner.ops = [op for op in inner.ops if op in liveness.ops]
        for op in inner.ops:
            if op.kind in ("for", "if"):
                select_carried(op, [i for i, result in enumerate(op.results) if result in liveness.values])


class _Liveness:
    """The ops and values in a block that its effects and its yields depend on."""

    def __init__(self, block: Block) -> None:
        self.ops: set[Op] = set()
        self.values: set[Value] = set()
        self._owners: dict[Op, Op] = {}  # for each nested op, the one whose block holds it
        self._flows: dict[Value, list[Value]] = {}  # for each carried value, those that live or die with it
        self._work = list(block.yields)  # values that are live, and whose sources may not be marked yet
        for op in self._index(block):
            self._mark_op(op)
        while self._work:
            value = self._work.pop()
            if value.op and value not in self.values:
                self.values.add(value)
                self._work += self._flows.get(value, ())
                self._mark_op(value.op)

    def _index(self, block: Block) -> list[Op]:
        """Notes how the ops nest and what they carry, and returns those that have an effect."""
        effects = []
        for op in block.walk():
            if KINDS[op.kind].effect:
                effects.append(op)
            if op.blocks:
                for inner in op.blocks:
                    self._owners.update(dict.fromkeys(inner.ops, op))
                for same, sources in carried(op):
                    self._flows.update(dict.fromkeys(same, same + sources))
        return effects

    def _mark_op(self, op: Op | None) -> None:
        """Marks the op and those around it as live, and queues the values that they need in order to run."""
        while op and op not in self.ops:
            self.ops.add(op)
            if op.kind == "for":  # it needs an initial value only if the carried value is live
                self._work += op.args[:2]
                if (place := condition_place(op)) is not None:
                    self._work.append(op.results[place])
            else:
                self._work += op.args
            if op.kind == "while":  # it keeps all that it carries
                self._work += op.results
            op = self._owners.get(op)
