"""How many rows of work items are finished together."""

import pytest
from support import blank, small

import raddle as rd
from raddle.ir.core import Block
from raddle.ir.edit import copy_program
from raddle.passes.loops.items import order_work
from raddle.passes.manager import run
from raddle.passes.schedule import Schedule
from raddle.simulate.sequential import Interpreter
from raddle.targets.nvidia.target import HopperTarget


@rd.kernel
def summing(x, sums, *, shared=True):
    for i, j in rd.parallel(x.shape[0], x.shape[1]):
        for t in range(x.shape[2]):
            rd.atomic_add(sums, (i, t if shared else j), x[i, j, t, :])


@rd.kernel
def products(a, b, sums):
    for i, j in rd.parallel(a.shape[0], b.shape[0]):
        for t in range(a.shape[1]):
            rd.atomic_add(sums, (i, t), a[i, t, :, :] @ b[j, t, :, :])


def band_in_rows(kernel, *arguments, cluster=1, band=None, **constants):
    """The height of the band that a launch with these arguments would have."""
    program = copy_program(kernel.compile(*arguments, **constants)._traced)
    every = HopperTarget.preparing + HopperTarget.arranging + HopperTarget.placing + HopperTarget.scheduling
    schedule = Schedule(roles={"math": 1}, overlap=True, stream=True, cluster=cluster, band=band)
    run(every[: every.index(order_work) + 1], program, schedule, HopperTarget(rd.machine("h100")))

    host = Interpreter(program, arguments)
    before_items = Block(ops=program.body.ops[:-1])
    list(host.block(before_items))  # it runs as it is iterated
    band = host.get(program.items.args[-1])
    return band * cluster if program.cluster_axis == 0 else band  # along that axis it counts rows of clusters


@pytest.mark.parametrize(
    ("shared", "items", "rows"), [(True, 0, 8), (True, 3, 8), (True, 32, 4), (True, 200, 1), (False, 32, 1)]
)
def test_items_that_add_to_the_same_sums_run_at_once(shared, items, rows):
    assert band_in_rows(summing, blank(3, items, 3, 32), blank(3, 32, 32), shared=shared) == rows


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize(("band", "rows"), [(None, 4), (6, 6)])
def test_a_cluster_leaves_the_band_as_tall(cluster, band, rows):
    arguments = small(20, 2, 64, 64), small(32, 2, 64, 128), blank(20, 2, 64, 128)
    assert band_in_rows(products, *arguments, cluster=cluster, band=band) == rows


def test_a_last_band_may_be_short(device):
    device.check(summing, small(11, 5, 3, 32, dtype=rd.float32), blank(11, 3, 32))
