"""The CUDA of every shipped kernel: emulated, on the GPU, under compute-sanitizer, and for 100,000 launches."""

import importlib
import pkgutil
import random
import subprocess
import sys

import numpy as np
import pytest
import real_sizes
from emulator import driver
from shipped import CALLS, listed
from support import Emulator, Gpu, copies, error, forget_calls, multiplying_loops, sass

import raddle as rd
import raddle.kernels
from raddle.analysis.nesting import in_loops
from raddle.api.arguments import as_numpy
from raddle.api.kernel import Kernel
from raddle.targets.nvidia.runtime import launch

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
# These are slow to build or to run.
LONG = "kda-gradients", "half-delta-gradients", "delta-segments-gradients"
LONG += "delta-checkpoints", "delta-segments", "copying", "uneven", "slicing"
LONG += "gradients-512", "gradients-in-any-order", "dropout-gradients", "slopes-gradient", "table-gradient"
ROUNDING = 6e-3  # where a sum's last bit decides how a state is rounded to 16 bits, or a weight to 8
SHARES = 8  # into which the tests that make every call are cut, since each test builds on one core
each_architecture = pytest.mark.parametrize("machine", ["a100", "rtx3090", "rtx4090", "b200", "rtx5090"])


def agree(got, want, limit):
    """Checks that each of an op's results is within this relative error of the one that is wanted."""
    errors = [error(*pair) for pair in zip(listed(got), listed(want), strict=True)]
    assert np.max(errors) <= limit


def shipped_kernels():
    """Every kernel that the package `raddle.kernels` defines."""
    for module in pkgutil.walk_packages(raddle.kernels.__path__, "raddle.kernels."):
        members = vars(importlib.import_module(module.name)).values()
        yield from (member for member in members if isinstance(member, Kernel))


def test_the_calls_launch_every_kernel(monkeypatch):
    launched = set()
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **__: launched.add(kernel.__wrapped__))
    for name in CALLS:
        op, arguments, options = CALLS[name](150, 1)
        op(*arguments, **options)
    assert launched == {kernel.__wrapped__ for kernel in shipped_kernels()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) if name in LONG else name for name in CALLS]
)
def test_emulated_it_gives_what_the_simulator_gives(name):
    op, arguments, options = CALLS[name](150, 1)
    emulator = Emulator()
    emulated = emulator.call(op, *arguments, **options)
    agree(emulated, op(*copies(arguments), **options), ROUNDING)
    assert emulator.launched


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("gpu", [driver.A100, driver.RTX4090], ids=["a100", "rtx4090"])
@pytest.mark.sampled(len(CALLS) + 6)
def test_so_does_the_code_for_other_gpus(name, gpu):
    op, arguments, options = CALLS[name](150, 1)
    emulated = Emulator(gpu).call(op, *arguments, **options)
    if (name, gpu) == ("fp8-attention", driver.A100):  # it has no reason to round the weights to 8 bits
        options = options | {"machine": "a100"}
    agree(emulated, op(*copies(arguments), **options), 2 * ROUNDING)  # the tiles differ too


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.long
def test_ptxas_knows_that_the_lanes_run_together(name, monkeypatch):
    op, arguments, options = CALLS[name](150, 1)
    plans = []
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *given, **more: plans.append(kernel.compile(*given, **more)))
    op(*arguments, **options)
    assert plans and not any("WARPSYNC" in sass(plan) for plan in plans)


@pytest.mark.parametrize("name", CALLS)
@each_architecture
@pytest.mark.long
def test_it_builds_for_other_gpus(name, machine, monkeypatch):
    op, arguments, options = CALLS[name](150, 1)
    plans = []
    monkeypatch.setenv("RADDLE_MACHINE", machine)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *given, **more: plans.append(kernel.compile(*given, **more)))
    op(*arguments, **options)
    assert plans and all(f"'sm_{rd.machine(machine).capability}'" in plan.log for plan in plans)


@pytest.mark.parametrize("name", [name for name in real_sizes.CALLS if not name.endswith("-256")])
@each_architecture
@pytest.mark.long
def test_no_loop_of_products_spills_on_other_gpus(name, machine):
    op, arguments, options = real_sizes.CALLS[name]
    for kernel, given, constants in op._recipe(arguments, options, machine).recipe.launches:
        plan = kernel.compile(*given, **constants, machine=machine)
        if not plan.report()["spilled_bytes"]:
            continue
        if any(op.kind == "issue" for op in in_loops(plan._program.body)):
            steps = multiplying_loops(sass(plan))
            assert steps and not any(step["LDL"] or step["STL"] for step in steps), kernel.__name__
        else:  # KDA solves each chunk in one long run, with no loop
            assert "kda" in name and kernel.__name__ == "prepare" and plan.report()["spilled_bytes"] <= 168


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.gpu
def test_the_emulator_agrees_with_the_gpu(name):
    op, arguments, options = CALLS[name](150, 1)
    rough = "delta-segments", "delta-checkpoints", "fp8-attention", "slopes-gradient", "table-gradient"
    limit = ROUNDING if name.startswith(rough) else 2e-3
    agree(Emulator().call(op, *arguments, **options), Gpu().call(op, *arguments, **options), limit)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, share, monkeypatch):
    """Runs this file under the sanitizer, on a share of the calls.

    Without torch's cache, each array is an allocation of its own. API errors are left out, since loading cuda-bindings
    causes some.
    """
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    names = list(CALLS)[share::SHARES]
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", sys.executable, __file__, *names]
    output = subprocess.run(command, text=True, stdout=subprocess.PIPE).stdout
    assert output.split()[-4:] == ["ERROR", "SUMMARY:", "0", "errors"], output[:2000]
    assert all(name in output.split() for name in names)


def first_calls(names):
    """Makes each call at several sizes on the GPU, and yields its name, its op, its arguments there and its results.

    The results of the small ones are checked by the simulator.
    """
    for name in names:
        for length, heads in (1, 1), (150, 1), (333, 1), (1000, 4), (3001, 8):
            op, arguments, options = CALLS[name](length, heads)
            tensors, placed = Gpu().placed(arguments, options)
            first = [x.clone() for x in listed(op(*tensors, **placed))]
            assert all(x.float().isfinite().all() for x in first)
            if heads == 1:
                agree(tuple(as_numpy(x.cpu()) for x in first), op(*arguments, **options), ROUNDING)
            yield name, op, tensors, placed, first


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("share", range(SHARES))
def test_100_000_launches_on_two_streams(share, monkeypatch):
    """Every later result of a call must be the same as its first."""
    import torch

    count, original = 0, launch.Launcher.launch

    def counted(*arguments):
        nonlocal count
        count += 1
        return original(*arguments)

    monkeypatch.setattr(launch.Launcher, "launch", counted)
    forget_calls(monkeypatch)
    calls = list(first_calls(list(CALLS)[share::SHARES]))
    chance, streams = random.Random(0), [torch.cuda.Stream() for _ in range(2)]
    wrong = torch.zeros(2, len(calls), dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    while count < 100_000 // SHARES:
        side, index = chance.randrange(2), chance.randrange(len(calls))
        name, op, tensors, placed, first = calls[index]
        with torch.cuda.stream(streams[side]):
            for i, (got, want) in enumerate(zip(listed(op(*tensors, **placed)), first)):
                unordered = (name, i) == ("gradients-128", 0) or "any-order" in name  # sums by atomic adds
                same = torch.isclose(got, want, rtol=2**-7, atol=1e-4) if unordered else got == want
                if name == "table-gradient":  # so is this, of far more terms
                    same = (got - want).abs() <= 2**-7 * want.abs().max() + 1e-4
                wrong[side, index] += (~same).sum()
    torch.cuda.synchronize()
    assert [calls[index][0] for index in np.flatnonzero(wrong.sum(0).cpu())] == []


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for op, arguments, options in CALLS[name](150, 1), CALLS[name](1000, 4):
            Gpu().call(op, *arguments, **options)
        print(name, flush=True)
