"""The simulator must notice a broken schedule, or its agreement with the reference would mean little."""

import numpy as np
import pytest
from support import blank, small

import raddle as rd
from raddle.kernels.matmul import matmul


def broken(edit):
    """The results of a plan with this edit to the ops of each block, for several interleavings."""
    a, b = small(128, 640), small(640, 256)
    plan = rd.kernel(matmul.__wrapped__).compile(a, b, blank(128, 256))
    for block in plan._program.body.blocks():
        block.ops = edit(block.ops)
    for seed in range(8):
        plan.simulate(a, b, c := blank(128, 256), seed=seed)
        yield np.array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def test_an_unbroken_plan_is_right_in_every_interleaving():
    assert all(broken(lambda ops: ops))


def test_a_lost_release_deadlocks():
    with pytest.raises(rd.SimulationError, match=r"(?s)deadlocked.*matmul\.py:\d+: the loader role waits for an empty"):
        list(broken(lambda ops: [op for op in ops if op.kind != "release"]))


def test_a_release_before_the_product_ends_gives_a_wrong_result():
    assert not all(broken(lambda ops: [op for op in ops if op.attrs.get("pending") != 1]))


def test_a_product_that_is_never_awaited_is_reported():
    with pytest.raises(rd.SimulationError, match="before it is awaited"):
        list(broken(lambda ops: [op for op in ops if op.kind != "await"]))
