"""A large tile that only passes through registers goes to the scratchpad a slice at a time."""

import random

import pytest
from generator import draw
from support import blank, kernel_from, small

import raddle as rd
from raddle.analysis import passing

RIGHT_OPERANDS = [
    "w[k, :, :] * 2",
    "narrow[k, :, :].astype(w.dtype) * w[k, 0, :] - w[k, :, 3:4]",
    "rd.where(rd.arange(80)[:, None] < 9 * k + rd.arange(296) % 7, w[k, :, :], 0)",
    "w[k, rd.span(0, 80, 30 * k), :] + w[k + 1, :, :]",
]


def summing(operand):
    """A kernel whose right operand has 80 x 296 elements, for one warp group to prepare."""
    return kernel_from(f"""def f(x, w, narrow, out, n):
        acc = rd.zeros((64, 296))
        for k in range(n):
            acc += x[k, :, :] @ ({operand})
        out[:, :] = acc""")


@pytest.mark.parametrize("roles", [{"math": 1}, {"math": 1, "converter": 1}])
@pytest.mark.parametrize("operand", RIGHT_OPERANDS)
@pytest.mark.sampled(17)
def test_the_slices_make_up_the_tile(device, operand, roles):
    arguments = small(3, 64, 80), small(4, 80, 296), small(3, 80, 304, dtype=rd.int8)[:, :, :296], blank(64, 296), 3
    plan = device.check(summing(operand), *arguments, schedule={"roles": roles, "transposed": []})
    assert plan.ir(after="fill_in_slices").count("write@") > plan.ir(after="add_channels").count("write@")


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.long
def test_random_kernels_in_which_every_tile_counts_as_large(device, seed, monkeypatch):
    monkeypatch.setattr(passing, "LARGE", 1)
    monkeypatch.setattr("raddle.targets.nvidia.passes.fill.SLICE_ELEMENTS", 1)
    chance, checked = random.Random(seed), 0
    while checked < 2:
        source, arguments, options = draw(chance, wide=seed % 2 == 1)
        kernel = kernel_from(source)
        try:
            plan = kernel.compile(*arguments, **options)
        except rd.CompileError as error:
            assert "maller tiles" in str(error) or "the roles need" in str(error)
            continue
        if plan.ir(after="fill_in_slices") != plan.ir(after="add_channels"):
            print(source)
            device.check(kernel, *arguments, **options)
            checked += 1
