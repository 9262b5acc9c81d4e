"""Results whose width is no multiple of 64 still leave by TMA, with narrower pieces at the end."""

import pytest
from support import blank, small

import raddle as rd
from raddle.kernels.matmul import matmul


@pytest.mark.parametrize("width", [80, 96, 176])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("slots", [2, 1])
@pytest.mark.sampled(19)
def test_the_last_pieces_are_narrow(device, width, transposed, slots):
    tiles = {"BM": width, "BN": 128} if transposed else {"BM": 128, "BN": width}
    schedule = {"transposed": [0] if transposed else [], "staging": slots, "cluster": 1}
    arguments = small(400, 64), small(64, 392), blank(400, 392, dtype=rd.bfloat16)
    machine = rd.machine("h100").replace(multiprocessors=2)  # so that a block stores several tiles
    plan = device.check(matmul, *arguments, **tiles, schedule=schedule, machine=machine)
    assert "bulk=True" in plan.ir()
