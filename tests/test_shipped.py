"""The CUDA of every shipped kernel: emulated, on the GPU, under compute-sanitizer, and for 100,000 launches."""

import importlib
import pkgutil
import random
import subprocess
import sys

import numpy as np
import pytest
from shipped import CALLS, listed
from support import Emulator, Gpu, copies, error, sass

import raddle.kernels
from raddle.api.arguments import as_numpy
from raddle.api.kernel import Kernel
from raddle.targets.nvidia.runtime import launch

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
SLOW = "kda-gradients"  # to build; its kernels are in other calls too
ROUNDING = 6e-3  # where a sum's last bit decides how a state is rounded to 16 bits, or a weight to 8


def agree(got, want, limit):
    errors = [error(*pair) for pair in zip(listed(got), listed(want), strict=True)]
    assert np.max(errors) <= limit


def test_the_calls_launch_every_kernel(monkeypatch):
    launched, modules = set(), pkgutil.walk_packages(raddle.kernels.__path__, "raddle.kernels.")
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **__: launched.add(kernel.__wrapped__))
    for op, arguments, options in (make(150, 1) for name, make in CALLS.items() if name != SLOW):
        op(*arguments, **options)
    defined = [x for module in modules for x in vars(importlib.import_module(module.name)).values()]
    assert launched == {x.__wrapped__ for x in defined if isinstance(x, Kernel)}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.long] * (x == SLOW)) for x in CALLS])
def test_emulated_it_gives_what_the_simulator_gives(name):
    op, arguments, options = CALLS[name](150, 1)
    agree((emulator := Emulator()).call(op, *arguments, **options), op(*copies(arguments), **options), ROUNDING)
    assert emulator.launched


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.long
def test_ptxas_knows_that_the_lanes_run_together(name, monkeypatch):
    plans, (op, arguments, options) = [], CALLS[name](150, 1)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *given, **more: plans.append(kernel.compile(*given, **more)))
    op(*arguments, **options)
    assert plans and not any("WARPSYNC" in sass(plan) for plan in plans)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.gpu
def test_the_emulator_agrees_with_the_gpu(name):
    op, arguments, options = CALLS[name](150, 1)
    limit = ROUNDING if name in ("delta-segments", "fp8-attention") else 2e-3
    agree(*(device.call(op, *arguments, **options) for device in (Emulator(), Gpu())), limit)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, monkeypatch):
    """Without torch's cache, each array is an allocation of its own. Loading cuda-bindings causes API errors."""
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", sys.executable, __file__]
    output = subprocess.check_output(command, text=True)
    assert output.split()[-4:] == ["ERROR", "SUMMARY:", "0", "errors"]
    assert all(name in output.split() for name in CALLS)


@pytest.mark.gpu
@pytest.mark.long
def test_100_000_launches_on_two_streams(monkeypatch):
    """The first result of a small call is checked by the simulator, and every later one against the first."""
    import torch

    calls, count, original = [], [0], launch._launch
    for name, make in CALLS.items():
        for size in (1, 1), (150, 1), (333, 1), (1000, 4), (3001, 8):
            op, arguments, options = make(*size)
            tensors, placed = Gpu().placed(arguments, options)
            first = [x.clone() for x in listed(op(*tensors, **placed))]
            assert all(x.float().isfinite().all() for x in first)
            if size[1] == 1:
                agree(tuple(as_numpy(x.cpu()) for x in first), op(*arguments, **options), ROUNDING)
            calls.append((name, op, tensors, placed, first))

    def counted(*arguments):
        count[0] += 1
        return original(*arguments)

    monkeypatch.setattr(launch, "_launch", counted)
    chance, streams = random.Random(0), [torch.cuda.Stream() for _ in range(2)]
    wrong = torch.zeros(2, len(calls), dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    while count[0] < 100_000:
        side, index = chance.randrange(2), chance.randrange(len(calls))
        name, op, tensors, placed, first = calls[index]
        with torch.cuda.stream(streams[side]):
            for i, (got, want) in enumerate(zip(listed(op(*tensors, **placed)), first)):
                unordered = (name, i) == ("gradients-128", 0)  # a sum by atomic adds
                same = torch.isclose(got, want, rtol=2**-7, atol=1e-4) if unordered else got == want
                wrong[side, index] += (~same).sum()
    torch.cuda.synchronize()
    assert [calls[index][0] for index in np.flatnonzero(wrong.sum(0).cpu())] == []


if __name__ == "__main__":
    for name, make in CALLS.items():
        for op, arguments, options in make(150, 1), make(1000, 4):
            Gpu().call(op, *arguments, **options)
        print(name, flush=True)
