"""Makes the masks that are left in loops with products cheap, given the layouts.

It assumes that every tile has its layout, and that the items' order is settled, so that a branch cannot sway it.
It guarantees the same results, but that a mask's 0 may not be added to a -0. There are two rewrites.

1. A branch goes round the masking, in the steps where scalars show that it hides nothing. That serves where a loop
   cannot be split, as when it loads the number of each block.

    s = where (le j, t - start), x, -inf        =>      s = if t - start >= 63: x
                                                            else: where (le j, t - start), x, -inf

2. A comparison of indices learns its `slope`. A thread then works out one limit for each of its rows, and compares each
   element's place in the row, which is a constant, with that.

    le (add n, j), (add first, i)               =>      le axis=1 slope=1 (add n, j), (add first, i)
"""

from collections.abc import Iterator, Mapping

from raddle.analysis.indices import IndexReader
from raddle.analysis.masks import when_all
from raddle.analysis.nesting import nesting
from raddle.analysis.ranges import Ranges
from raddle.analysis.sampling import Samples
from raddle.analysis.values import index_tiles, literal_of
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import copy_program, users
from raddle.ir.facts import Fact
from raddle.ir.layouts import Registers
from raddle.ir.types import boolean, int32
from raddle.passes.manager import compiler_pass
from raddle.passes.masks.finding import Mask, find_masks, without_work
from raddle.passes.masks.solve import Tester
from raddle.passes.masks.split import split_loops
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.registers import registers_of
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.target import Target

_WORTH_A_BRANCH = 32  # registers that the masked tile takes in each thread
_CLEAR_RUNS = 0.1  # of the made-up runs, in which the mask must hide nothing
_WORTH_A_LIMIT = 8  # elements of one row in each thread
_STEEPEST = 1 << 10  # slope, times which any place in a row is far from wrapping

_Users = Mapping[Value, list[Op]]


@compiler_pass(needs=[Fact.ITEM_ORDER], before=[Fact.FLAT], gives=[], decides=["bypass_masks"])
def cheapen_masks(program: Program, schedule: Schedule, target: Target) -> None:
    """Makes the two rewrites."""
    loops = [loop for loop in program.find("for") if any(op.kind == "dot" for op in loop.walk())]
    looped = dict.fromkeys(op for loop in loops for op in loop.body.walk())
    ranges = Ranges(program)
    for op in looped:
        if op.kind in ("lt", "le"):
            _note_slope(op, ranges)

    if schedule.bypass_masks is not False:
        masks = [mask for mask in find_masks(program.items.body) if mask.user in looped and not mask.user.blocks]
        schedule.bypass_masks = bool(masks) and _bypass_all(program, masks)


def suggest_whole_loops(situation: Situation) -> Iterator[Choices]:
    """Suggests splitting no loop, if nothing else has compiled. The pieces of a loop may need different buffers."""
    prepared, wanted, best, target = situation
    if best is None and wanted.split_masks is None and split_loops(copy_program(prepared), target) is not False:
        yield {"split_masks": False}


def _note_slope(comparison: Op, ranges: Ranges) -> None:
    """Marks a comparison of int32 whose two sides move evenly along the axis on which a thread has most elements."""
    tile = comparison.result
    if comparison.args[0].dtype != int32 or not isinstance(tile.place, Registers):
        return
    counts = tile.place.counts(tile.shape)
    count, axis = max((counts[tile.place.position(tile.shape, axis)], axis) for axis in range(len(tile.shape)))
    left, right = (ranges.slope(comparison, arg, axis) for arg in comparison.args)
    if count < _WORTH_A_LIMIT or left is None or right is None or not 0 < abs(left - right) <= _STEEPEST:
        return
    if not (_is_bare_counter(comparison.args[0 if left else 1]) and left * right == 0):
        comparison.attrs["axis"], comparison.attrs["slope"] = axis, left - right


def _is_bare_counter(tile: Value) -> bool:
    """Whether it is an `arange`, or a row or a column made of one. The emitter compares those with a limit anyway."""
    return (tile.source.args[0] if tile.kind == "reshape" else tile).kind == "arange"


def _bypass_all(program: Program, masks: list[Mask]) -> bool:
    """Puts a branch round each of these masks that gains by one. Returns whether any did."""
    body = program.items.body
    uses, cheap, samples = users(body), index_tiles(body), Samples(program)
    block_of = {op: block for block in body.blocks() for op in block.ops}
    around, pieces = dict(nesting(body)), _pieces_of_loops(program)
    bypassed = False
    for mask in masks:
        block = block_of[mask.user]
        merge = _merge_of(mask, uses)
        if merge is None or merge[0] not in block.ops:
            continue
        op, data = merge
        if not pieces.isdisjoint(around[op]):
            continue
        build = Builder([], op.position)
        cases = when_all(mask.value, mask.clear, IndexReader(is_given=lambda scalar: True))
        is_clear = Tester(build).any_holds(cases)
        reached = samples.reach(loop for loop in around[op] if loop.kind == "for")
        if is_clear.literal is None and samples.of(is_clear)[reached].sum() > _CLEAR_RUNS * reached.sum():
            _bypass(block, _only_for(op, data, block, uses, cheap), data, is_clear, build)
            bypassed = True
    return bypassed


def _pieces_of_loops(program: Program) -> set[Op]:
    """The loops that hand all their results to another, and those that take them.

    They are one loop that has been split, by the compiler or by hand, so the clear steps are elsewhere.
    """
    found = set()
    for loop in program.find("for"):
        earlier = {value.op for value in loop.args[2:]}
        for op in earlier:
            if op and op.kind == "for" and op.results and set(op.results) <= set(loop.args[2:]):
                found |= {op, loop}
    return found


def _merge_of(mask: Mask, uses: _Users) -> tuple[Op, Value] | None:
    """The op at which a clear mask meets the data, with the tile that it then leaves as it is, if that is large."""
    op, known = mask.user, {mask.value: literal(mask.clear, boolean)}
    while result := without_work(op, [known.get(arg, arg) for arg in op.args]):
        if literal_of(result) is None:
            is_alike = (result.shape, result.place, result.role) == (op.result.shape, op.result.place, op.role)
            return (op, result) if is_alike and registers_of(result) >= _WORTH_A_BRANCH else None
        if len(uses[op.result]) != 1:
            return None
        known = {op.result: literal(literal_of(result), result.dtype)}
        (op,) = uses[op.result]
    return None


def _only_for(merge: Op, data: Value, block: Block, uses: _Users, cheap: set[Value]) -> list[Op]:
    """The op, after those of its block that make index tiles for it alone."""
    found = {merge}
    for op in reversed(block.ops[: block.ops.index(merge)]):
        if not cheap.isdisjoint(op.results) and op.result is not data and found.issuperset(uses[op.result]):
            found.add(op)
    return [op for op in block.ops if op in found]


def _bypass(block: Block, masking: list[Op], data: Value, is_clear: Value, build: Builder) -> None:
    """Replaces these ops with those that have been built, and a branch that runs them unless the mask is clear."""
    merge = masking[-1]
    result, masked = merge.result, merge.result.like()
    merge.results, masked.op, result.keeper = [masked], merge, merge.role
    build.op("if", [is_clear], [result], [Block(yields=[data]), Block(ops=masking, yields=[masked])])
    at = block.ops.index(merge)
    block.ops[at : at + 1] = build.ops
    block.ops = [op for op in block.ops if op not in masking]
