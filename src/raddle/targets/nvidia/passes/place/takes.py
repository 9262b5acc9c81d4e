"""The steps of `place` that send a `take` by way of shared memory, where threads cannot hand the elements over.

y = take x, offsets     =>      t = stash x
                                y = read t, offsets
"""

import itertools

from raddle.ir.core import Block, Op
from raddle.ir.edit import rebuild, users
from raddle.ir.takes import in_order
from raddle.targets.nvidia.passes.place.stashes import is_shared, stash
from raddle.targets.nvidia.shuffling import moves_of


def read_reshaping_takes(body: Block) -> None:
    """Makes a read of each take that changes both axes, since one layout would not suit its two tiles."""
    for op, build in rebuild(body):
        if op.kind == "take" and not is_shared(op.args[0]) and not _keeps_an_axis(op):
            op.args = [stash(build, op.args[0])]
        build.ops.append(op)


def _keeps_an_axis(take: Op) -> bool:
    """Whether each element stays in its row, or each in its column."""
    return any(old == new for old, new in zip(in_order(take.args[0].shape), take.attrs["offsets"]))


def take_from_shared_memory(body: Block) -> None:
    """Joins each take to the `read` that brings only its operand, which can take the elements in any order."""
    uses = users(body)
    for block in body.blocks():
        for before, op in itertools.pairwise(list(block.ops)):
            if op.kind == "take" and before.kind == "read" and not before.attrs and uses[before.result] == [op]:
                op.kind, op.args = "read", before.args
                block.ops.remove(before)


def take_across_warps(body: Block) -> None:
    """Makes a read of each take that the warps cannot do by themselves, now that the layouts are known."""
    for op, build in rebuild(body):
        if op.kind == "take" and moves_of(op) is None:
            op.kind, op.args = "read", [stash(build, op.args[0])]
        build.ops.append(op)
