import random
import re

import numpy as np
import pytest
import random_loops
from generator import draw
from support import Emulator, Gpu, Simulator, kernel_from
from wordy_generator import WordyWriter

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
ON_GPU = pytest.mark.gpu, pytest.mark.long
# A few kernels are too large for the scratchpad or the registers. Sometimes only ptxas finds that out.
TOO_LARGE = re.compile("[Uu]se smaller tiles|the roles need at least")

ONLY_ON_HOPPER = "cluster", "registers", "dynamic", "turns", "hold"


def on_another_gpu(options, name):
    """The same options for a GPU that multiplies by mma.sync, less the choices that it lacks."""
    schedule = {key: choice for key, choice in (options.get("schedule") or {}).items() if key not in ONLY_ON_HOPPER}
    count = rd.machine(options.get("machine") or "h100").multiprocessors
    return options | {"schedule": schedule, "machine": rd.machine(name).replace(multiprocessors=count)}


def check_batch(device, batch, count, machine=None, **kind):
    chance, checked = random.Random(batch), 0
    for _ in range(2 * count):
        source, arguments, options = draw(chance, adds=True, **kind)
        if machine:
            options = on_another_gpu(options, machine)
        print(source)
        try:
            device.check(kernel_from(source), *arguments, **options)
        except rd.CompileError as error:
            if not TOO_LARGE.search(str(error)):
                raise
            continue
        if (checked := checked + 1) == count:
            break
    assert checked == count


@pytest.mark.parametrize(
    ("device", "batch", "count"),
    [
        *(pytest.param(Simulator(), batch, 25, id=f"simulator-{batch}") for batch in range(6)),
        *(pytest.param(Emulator(recompute=batch % 4), batch, 8, id=f"emulator-{batch}") for batch in range(6, 12)),
        *(pytest.param(Gpu(), batch, 10, id=f"gpu-{batch}", marks=ON_GPU[: 1 + (batch >= 40)]) for batch in range(200)),
    ],
)
@pytest.mark.sampled(6)
def test_a_random_kernel_means_what_its_plain_loop_means(device, batch, count):
    check_batch(device, batch, count, wide=False)


@pytest.mark.parametrize(
    ("device", "batch", "count"),
    [
        *(pytest.param(Simulator(), batch, 20, id=f"simulator-{batch}") for batch in range(10)),
        *(pytest.param(Emulator(recompute=batch % 4), batch, 8, id=f"emulator-{batch}") for batch in range(10, 20)),
        *(pytest.param(Gpu(), batch, 10, id=f"gpu-{batch}", marks=ON_GPU[: 1 + (batch >= 10)]) for batch in range(50)),
    ],
)
@pytest.mark.sampled(21)
def test_with_odd_extents_repeated_stores_and_atomic_adds(device, batch, count):
    check_batch(device, batch, count, wide=True)


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.long
def test_with_transposed_products(batch):
    """The simulator knows no layouts, so only the generated CUDA can show these faults."""
    check_batch(Emulator(recompute=batch % 4), batch, 8, transposed=True)


@pytest.mark.parametrize(
    ("device", "batch"),
    [
        *(pytest.param(Emulator(recompute=batch % 4), batch, id=f"emulator-{batch}") for batch in range(5)),
        *(pytest.param(Simulator(), batch, id=f"simulator-{batch}") for batch in range(5, 10)),
        *(pytest.param(Gpu(), batch, id=f"gpu-{batch}", marks=ON_GPU[: 1 + (batch >= 4)]) for batch in range(30)),
    ],
)
@pytest.mark.sampled(10)
def test_with_gathered_rows(device, batch):
    check_batch(device, batch, 4, gathering=True)


@pytest.mark.parametrize(
    ("device", "batch"),
    [
        *(pytest.param(Simulator(), batch, id=f"simulator-{batch}") for batch in range(8)),
        *(pytest.param(Emulator(recompute=batch % 4), batch, id=f"emulator-{batch}") for batch in range(8, 16)),
        *(pytest.param(Gpu(), batch, id=f"gpu-{batch}", marks=ON_GPU[: 1 + (batch >= 2)]) for batch in range(8)),
    ],
)
@pytest.mark.sampled(16)
def test_with_reshapes_scans_and_scatters(device, batch):
    check_batch(device, batch, 3, written_by=WordyWriter)


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        *(pytest.param(Simulator(), seed, id=f"simulator-{seed}") for seed in range(40)),
        *(pytest.param(Emulator(recompute=seed % 4), seed, id=f"emulator-{seed}") for seed in range(40, 52)),
        *(pytest.param(Gpu(), seed, id=f"gpu-{seed}", marks=ON_GPU[: 1 + (seed >= 50)]) for seed in range(400)),
    ],
)
@pytest.mark.sampled(26)
def test_the_loops_that_the_passes_rewrite(device, seed):
    source, arguments, schedule = random_loops.draw(random.Random(seed))
    print(source, schedule)
    kernel, machine = kernel_from(source), rd.machine("h100").replace(multiprocessors=[2, 132][seed % 2])
    try:
        kernel.compile(*arguments, schedule=schedule, machine=machine)
    except rd.CompileError:  # only some kernels allow these choices
        schedule = {name: choice for name, choice in schedule.items() if name not in random_loops.REFUSABLE}
    with np.errstate(all="ignore"):
        device.check(kernel, *arguments, schedule=schedule, machine=machine, tolerance=1e-4)


KINDS = [{"wide": False}, {"wide": True}, {"transposed": True}, {"gathering": True}, {"written_by": WordyWriter}]


@pytest.mark.parametrize(
    ("device", "batch", "count"),
    [
        *(pytest.param(Emulator(recompute=batch % 4), batch, 4, id=f"emulator-{batch}") for batch in range(10)),
        *(pytest.param(Simulator(), batch, 8, id=f"simulator-{batch}") for batch in range(10, 15)),
        *(pytest.param(Gpu(), batch, 10, id=f"gpu-{batch}", marks=ON_GPU[: 1 + (batch >= 5)]) for batch in range(100)),
    ],
)
@pytest.mark.parametrize("machine", ["a100", "rtx4090"])
@pytest.mark.sampled(30)
def test_on_gpus_that_multiply_by_mma_sync(device, batch, count, machine):
    seed = batch + (1000 if machine == "a100" else 2000)
    check_batch(device, seed, count, machine, **KINDS[batch % len(KINDS)])
