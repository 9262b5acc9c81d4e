import pytest
from support import blank, small

import raddle as rd
from raddle import passes
from raddle.ir.core import Block
from raddle.ir.edit import copy_program
from raddle.passes.schedule import Schedule
from raddle.passes.work import order_work
from raddle.simulate.sequential import Interpreter


@rd.kernel
def summing(x, sums, *, shared=True):
    for i, j in rd.parallel(x.shape[0], x.shape[1]):
        for t in range(x.shape[2]):
            rd.atomic_add(sums, (i, t if shared else j), x[i, j, t, :])


@pytest.mark.parametrize(
    ("shared", "items", "rows"), [(True, 0, 8), (True, 3, 8), (True, 32, 4), (True, 200, 1), (False, 32, 1)]
)
def test_items_that_add_to_the_same_sums_run_at_once(shared, items, rows):
    arguments = blank(3, items, 3, 32), blank(3, 32, 32)
    program = copy_program(summing.compile(*arguments, shared=shared)._traced)
    every = passes.PREPARING + passes.PLACING + passes.SCHEDULING
    schedule = Schedule(roles={"math": 1}, overlap=True)
    passes.run(every[: every.index(order_work) + 1], program, schedule, rd.machine("h100"))
    list((host := Interpreter(program, arguments)).block(Block(ops=program.body.ops[:-1])))
    assert host.get(program.items.args[-1]) == rows


def test_a_last_band_may_be_short(device):
    device.check(summing, small(11, 5, 3, 32, dtype=rd.float32), blank(11, 3, 32))
