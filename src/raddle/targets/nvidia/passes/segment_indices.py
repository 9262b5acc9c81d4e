"""Makes the indices of a joined copy cheap, since the loader has few registers and must keep up with the products.

It assumes that channels exist, and that loops are not yet cut into stages. It guarantees the same results.

An index that differs by a constant from the first segment's is worked out from that, within the transfer. A copy that
runs a step late then has one `stop` carried to it, and not one for each segment. The loads of neighbouring entries of a
table, such as one of pages, are marked so that they share one address, and they start before any of them is used.

    p = load pages[., .] b, n                       p = load pages[., .] b, n        entry=0
    q = load pages[., .] b, n + 1                   q = load pages[., .] b, n + 1    entry=1
    stop = sub length, (add key, 16)        =>      transfer
    transfer                                            stop = add left, -16
        copy x p, 0, 0, left, q, 0, 0, stop             copy x p, 0, 0, left, q, 0, 0, stop
"""

from collections import defaultdict

from raddle.analysis.flow import ancestors
from raddle.analysis.integers import constant_difference
from raddle.ir.arrays import Array
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead
from raddle.ir.facts import Fact
from raddle.ir.segments import segments_of
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_LONGEST_RUN = 1024  # entries of a table that share an address


@compiler_pass(needs=[Fact.CHANNELS], before=[Fact.PIPELINED], gives=[])
def index_segments(program: Program, schedule: Schedule, target: Target) -> None:
    """Rewrites the indices of each joined copy."""
    if not any(map(_is_joined_copy, program.find("copy"))):
        return
    for block in list(program.items.body.blocks()):
        for transfer in [op for op in block.ops if op.kind == "transfer"]:
            for copy in list(filter(_is_joined_copy, transfer.body.ops)):
                _count_from_first_segment(copy, transfer.body)
                _mark_entries(block, copy)
    remove_dead(program.body)


def _is_joined_copy(op: Op) -> bool:
    """Whether it is a copy that has several segments."""
    return op.kind == "copy" and op.attrs["window"].is_joined


def _count_from_first_segment(copy: Op, body: Block) -> None:
    """Replaces the indices that are a constant away from the first segment's with sums, made just before the copy."""
    first, *others = segments_of(copy)
    build = Builder([], copy.position)

    def counted(index: Value, base: Value) -> Value:
        distance = None if index.literal is not None else constant_difference(index, base)
        if distance is None:
            return index
        return build("add", base, distance) if distance else base

    indices = [counted(index, base) for segment in others for index, base in zip(segment.args, first.args)]
    copy.args[-len(indices) :] = indices
    at = body.ops.index(copy)
    body.ops[at:at] = build.ops


def _mark_entries(block: Block, copy: Op) -> None:
    """Numbers the block's loads of scalars that lead to the copy's indices, where they are neighbours in a table."""
    needed = ancestors(block, copy.args[-copy.attrs["window"].index_count :])
    by_table: defaultdict[Array, list[Op]] = defaultdict(list)
    for op in block.ops:
        if op.kind == "load" and op.args and not op.result.shape and op.result in needed:
            by_table[op.attrs["window"].array].append(op)
    for first, *others in by_table.values():
        for load in others:
            distance = constant_difference(load.args[-1], first.args[-1])
            if distance is not None and 0 < distance < _LONGEST_RUN:
                first.attrs["entry"], load.attrs["entry"] = 0, distance
