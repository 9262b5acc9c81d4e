"""The cases that `record.py` records. A case is a function that returns launches, and its name is `group/name`."""

import random
from functools import partial
from unittest import mock

import numpy as np
import real_sizes
import shipped
from generator import draw
from golden.texts import Launch
from support import example, kernel_from

import raddle as rd

CHIPS = ["virgo", "hexagon", "hexagon-v73", "hexagon-v75", "hexagon-v79", "hexagon-v81"]
RANDOM_KERNELS = 300

QUICK = {
    "shipped/real-matmul",
    "shipped/real-thin-1",
    "shipped/real-causal-128",
    "shipped/real-fp8-attention",
    "shipped/real-pages-of-16",
    "shipped/real-causal-gradients-128",
    "shipped/real-delta",
    "shipped/small-misaligned-batch",
    "shipped/small-fp8-matmul",
    "shipped/small-delta-steps",
    "examples/block_sparse_matmul",
    "examples/dequant_matmul",
    "examples/grouped_matmul",
    "examples/rms_norm",
    "chips/virgo-matmul",
    "chips/virgo-attention",
    "chips/hexagon-matmul",
    "chips/hexagon-delta",
    "chips/hexagon-v73-delta-step",
    *(f"random/{seed:03}" for seed in range(30)),
}


def bf16(*shape):
    return rd.spec(shape, rd.bfloat16)


def fp16(*shape):
    return rd.spec(shape, rd.float16)


def fp32(*shape):
    return rd.spec(shape, rd.float32)


def _launches_of_op(op, arguments, options, machine="h100"):
    recipe = op._recipe(arguments, options, machine)[0]
    return [Launch(kernel, given, {**constants, "machine": machine}) for kernel, given, constants in recipe.launches]


def _small_call(name):
    """Makes a call of `shipped.py`, and collects its launches instead of running them."""
    function, arguments, options = shipped.CALLS[name](150, 1)
    launches = []

    def collect(kernel, *given, **constants):
        launches.append(Launch(kernel, given, constants))

    kernel_class = type(example("rms_norm").rms_norm)
    # No launch fills the op's own arrays here, and the model reads their trip counts, so they must start alike.
    with mock.patch.object(kernel_class, "__call__", collect), mock.patch.object(np, "empty", np.zeros):
        function(*arguments, **options)
    return launches


def _shipped_cases():
    cases = {f"real-{name}": partial(_launches_of_op, *call) for name, call in real_sizes.CALLS.items()}
    return cases | {f"small-{name}": partial(_small_call, name) for name in shipped.CALLS}


def _example_arguments(dtype, n):
    """For each example, arguments whose long axes have `n` elements."""

    def array(*shape):
        return rd.spec(shape, dtype)

    square, heads = array(n, n), array(2, n, 4, 128)
    return {
        "block_sparse_matmul": [square, square, rd.spec((n // 128, n // 64), np.bool_), square],
        "capped_attention": [heads, heads, heads, array(4, n, n), heads, 0.5, 5.0],
        "chained_products": [array(n, 128), array(128, n), array(n, 128), array(n, 128)],
        "dequant_matmul": [square, rd.spec((n, n), rd.int8), fp32(n // 128, n), square],
        "gated_mlp": [square, square, square, square],
        "grouped_matmul": [square, array(4, n, n), np.full(4, n // 4, np.int32), square],
        "rms_norm": [square, array(n), square, 1e-6],
    }


def _example(name, arguments, **keywords):
    return [Launch(getattr(example(name), name), arguments, keywords)]


def _example_cases():
    cases = {}
    for name, arguments in _example_arguments(rd.bfloat16, 4096).items():
        cases[name] = partial(_example, name, arguments)
        cases[f"{name}-watchdog"] = partial(_example, name, arguments, watchdog=True)
    return cases


def _calls_for_chips(machine):
    operand = fp32 if machine == "virgo" else fp16

    def delta(length, kda=False, **options):
        x, beta = fp32(1, length, 8, 128), fp32(1, length, 8)
        return shipped.call(rd.ops.gated_delta_rule, x, x, x, x if kda else beta, beta, fp32(1, 8, 128, 128), **options)

    q, half_q, cache, new = operand(1, 1024, 1, 64), fp16(1, 512, 2, 64), fp32(2, 64, 1, 32), fp32(2, 3, 1, 32)
    return {
        "matmul": shipped.call(rd.ops.matmul, fp16(512, 512), fp16(512, 512)),
        "odd-matmul": shipped.call(rd.ops.matmul, operand(100, 330), operand(330, 70)),
        "attention": shipped.call(rd.ops.attention, q, q, q),
        "causal": shipped.call(rd.ops.attention, half_q, half_q, half_q, True),
        "window": shipped.call(rd.ops.attention, q, q, q, window=(70, 0), alibi=fp32(1)),
        "appending": shipped.call(rd.ops.append_to_cache, cache, fp32(*cache.shape), new, new, np.int32([0, 5])),
        "delta": delta(512),
        "delta-normalising": delta(512, normalize_qk=True),
        "delta-step": delta(1),
        "kda": delta(512, kda=True),
        "kda-step": delta(1, kda=True),
    }


def _chip_cases():
    cases = {}
    for machine in CHIPS[:2]:
        for name, call in _calls_for_chips(machine).items():
            cases[f"{machine}-{name}"] = partial(_launches_of_op, *call, machine)
        for name, arguments in _example_arguments(rd.float16, 256).items():
            tiles = {} if name == "rms_norm" else {"BM": 32}
            if name in ("block_sparse_matmul", "capped_attention", "dequant_matmul", "gated_mlp", "grouped_matmul"):
                tiles["BN"] = 32
            cases[f"{machine}-{name}"] = partial(_example, name, arguments, machine=machine, **tiles)
        too_large = _example_arguments(rd.float16, 4096)["gated_mlp"]
        cases[f"{machine}-too-large"] = partial(_example, "gated_mlp", too_large, machine=machine, BM=1024, BN=1024)
    for machine in CHIPS[2:]:
        calls = _calls_for_chips(machine)
        for name in "matmul", "delta", "delta-step":
            cases[f"{machine}-{name}"] = partial(_launches_of_op, *calls[name], machine)
    return cases


def _random_kernel(seed):
    """Odd seeds give wide kernels. Of each 15 seeds, 3 are for the chips and 4 have a special form of the CUDA."""
    form = seed % 15
    chips = {
        0: rd.machine("virgo").replace(scratchpad_bytes=1 << 22, workers=5),
        5: rd.machine("hexagon").replace(operand_types=["bfloat16"], workers=7),
        10: rd.machine("hexagon-v73").replace(operand_types=["bfloat16"]),
    }
    source, arguments, keywords = draw(random.Random(seed), adds=form not in chips, wide=seed % 2 == 1)
    if form in chips:
        keywords["machine"] = chips[form]
    if form == 1:
        keywords["watchdog"] = True
    if form == 2:
        source += "        rd.print(acc)\n        rd.check(row >= s, 'large enough')\n"
    return [Launch(kernel_from(source), arguments, keywords, spilling=form == 3, profiled=form == 4)]


def all_cases():
    groups = {
        "shipped": _shipped_cases(),
        "examples": _example_cases(),
        "chips": _chip_cases(),
        "random": {f"{seed:03}": partial(_random_kernel, seed) for seed in range(RANDOM_KERNELS)},
    }
    return {f"{group}/{name}": case for group, cases in groups.items() for name, case in cases.items()}
