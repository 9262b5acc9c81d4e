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
from raddle.simulate.sequential import items_along_axes

_WORTH_OF_SHARING = 1.0625  # the most by which shared loads are taken to speed up a work item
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
    drops_cluster = has_open_cluster and rounds > 0 and not _cluster_pays(program, counts, machine)
    if (residents := min(rounds, program.most_residents)) > 1:
        return wanted.but(most_residents=residents, cluster=1 if drops_cluster else wanted.cluster)
    if drops_cluster:  # the search need not be repeated
        return chosen.but(cluster=1, **{name: getattr(wanted, name) for name in _AFTER_CLUSTER})
    return None


def _cluster_pays(program: Program, counts: list[int], machine: GpuFigures) -> bool:
    """Whether blocks have neighbours to share their loads with. One that has none keeps a multiprocessor idle."""
    neighbours, items = counts[program.cluster_axis], math.prod(counts)
    blocks = items // neighbours * round_up(neighbours, program.cluster)
    at_once = machine.multiprocessors * program.residents
    return neighbours > 1 and cdiv(blocks, at_once) <= _WORTH_OF_SHARING * cdiv(items, at_once)
