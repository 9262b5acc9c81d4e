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
from raddle.targets.nvidia.residents import has_small_items

_MOST_RESIDENTS = 4  # more would launch with too few registers for products
_WORTH_OF_SHARING = 1.0625  # the most by which shared loads are taken to speed up a work item


def for_sizes(program: Program, wanted: Schedule, arguments: Sequence[Any], machine: GpuFigures) -> Schedule | None:
    """What to ask for in place of `wanted`, which gave this program, or None if that suits these arguments."""
    changes: dict[str, int] = {}
    may_add_residents = wanted.residents is None and wanted.most_residents is None and has_small_items(program, machine)
    may_drop_cluster = wanted.cluster is None and program.cluster > 1
    if not (may_add_residents or may_drop_cluster):
        return None
    counts = items_along_axes(program, arguments)
    rounds = cdiv(math.prod(counts), machine.multiprocessors)
    if may_add_residents and rounds > 1:
        changes["most_residents"] = min(rounds, _MOST_RESIDENTS)
    if may_drop_cluster and rounds and not _cluster_pays(program, counts, machine):
        changes["cluster"] = 1
    return wanted.but(**changes) if changes else None


def _cluster_pays(program: Program, counts: list[int], machine: GpuFigures) -> bool:
    """Whether blocks have neighbours to share their loads with. One that has none keeps a multiprocessor idle."""
    neighbours, items = counts[program.cluster_axis], math.prod(counts)
    blocks = items // neighbours * round_up(neighbours, program.cluster)
    at_once = machine.multiprocessors * program.residents
    return neighbours > 1 and cdiv(blocks, at_once) <= _WORTH_OF_SHARING * cdiv(items, at_once)
