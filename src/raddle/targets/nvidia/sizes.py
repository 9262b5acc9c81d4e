"""The choices that depend on the sizes of a call, which the passes do not know.

A plan serves arrays of any size, and is first compiled for no size in particular. The number of work items can then
show that another plan would be better. There are only a few such plans for each kernel, and each is compiled once.
"""

import math
from collections.abc import Sequence
from typing import Any

from raddle.ir.core import Program
from raddle.ir.types import cdiv, round_up
from raddle.machines.figures import GpuFigures
from raddle.passes.schedule import Schedule
from raddle.simulate.counting import items_along_axes

_WORTH_OF_SHARING = 1.0625  # the most by which shared loads are taken to speed up a work item
_SERVED_BY_L2 = 1.28  # times its size: bands work through the matrices a part at a time
# With so many small items for each multiprocessor, one row keeps them all busy. More at once would only crowd L2.
_LONG_ROW = 64
# The choices that are made after the cluster, or that it may have cost. Without it, they are made afresh.
_AFTER_CLUSTER = ("stream", "overlap", "dynamic", "band", "staging", "depths")


def for_sizes(
    program: Program, wanted: Schedule, chosen: Schedule, arguments: Sequence[Any], machine: GpuFigures
) -> Schedule | None:
    """What to ask for in place of `wanted`, which gave this program and `chosen`; or None if those suit the call."""
    has_open_cluster = wanted.cluster is None and program.cluster > 1
    if program.most_residents == 1 and not has_open_cluster:
        return None
    counts = items_along_axes(program, arguments)
    rounds = cdiv(math.prod(counts), machine.multiprocessors)
    drops_cluster = False
    if has_open_cluster and rounds > 0:
        is_needless = len(counts) > 1 and _l2_keeps_up(program, arguments, machine)
        drops_cluster = is_needless or not _have_neighbours(program, counts, machine)
    if (residents := min(rounds, program.most_residents)) > 1:
        better = wanted.but(most_residents=int(residents), cluster=1 if drops_cluster else wanted.cluster)
        has_long_rows = counts[program.minor_axis] >= _LONG_ROW * machine.multiprocessors
        if has_long_rows and wanted.band is None and chosen.band == 0:
            better.band = 1
        return better
    if drops_cluster:  # the search need not be repeated
        return chosen.but(cluster=1, **{name: getattr(wanted, name) for name in _AFTER_CLUSTER})
    return None


def _l2_keeps_up(program: Program, arguments: Sequence[Any], machine: GpuFigures) -> bool:
    """Whether blocks that share only some of their matrices do as well without, as those of a small product do.

    So it is if all the matrices stay in L2. It is also so if a shared one is a single tile wide. Each tile of the
    others is then loaded just once, and memory is the limit.
    """
    looped = [op for op in program.find("copy") if op.attrs["channel"].step_cycles]
    all_copies = [op for op in looped if len(op.attrs["window"].axes) > 1]
    copies = [op for op in all_copies if op.role is program.roles[0]]
    if all(op.attrs.get("multicast") for op in all_copies):
        return False
    matrix_bytes = {}
    for op in copies:
        window = op.attrs["window"]
        sizes = [arguments[window.array.index].shape[axis] for axis in window.axes]
        tiles = map(cdiv, sizes, window.shape)
        if op.attrs.get("multicast") and min(tiles) == 1:
            return True
        matrix_bytes[window.array] = math.prod(sizes) * window.array.dtype.itemsize
    if all(op.attrs.get("multicast") for op in copies):  # the rest are gathered, and may be of any size
        return False
    return sum(matrix_bytes.values()) <= _SERVED_BY_L2 * machine.l2_bytes


def _have_neighbours(program: Program, counts: list[int], machine: GpuFigures) -> bool:
    """Whether blocks have neighbours to share their loads with. One that has none keeps a multiprocessor idle."""
    neighbours, items = counts[program.cluster_axis], math.prod(counts)
    blocks = items // neighbours * round_up(neighbours, program.cluster)
    at_once = machine.multiprocessors * program.residents
    return neighbours > 1 and cdiv(blocks, at_once) <= _WORTH_OF_SHARING * cdiv(items, at_once)
