"""The model's figures follow from the machine's, so these tests time nothing."""

import json
import linecache

import numpy as np
import pytest
from support import example

import raddle as rd
from raddle.kernels.matmul import matmul


def half(*shape):
    return rd.spec(shape, rd.bfloat16)


def product(m, n, k, **options):
    return matmul.compile(half(m, k), half(k, n), half(m, n), **options).report()


def test_a_large_product_is_bound_by_the_matrix_unit():
    report = json.loads(json.dumps(product(4096, 4096, 4096)))
    ideal = 4096**3 / 2048 / 132
    assert report["matrix_utilization"] == pytest.approx(ideal / report["modelled_cycles"], rel=1e-3)
    assert 0.9 < report["matrix_utilization"] < 1
    assert report["limit"].startswith("the matrix unit")


def test_one_plan_is_modelled_for_the_sizes_of_each_compile():
    short, long = product(4096, 4096, 1024), product(4096, 4096, 16384)
    assert 14 < long["modelled_cycles"] / short["modelled_cycles"] < 16
    assert product(0, 256, 64)["modelled_cycles"] == 0


def test_a_last_wave_that_is_nearly_empty_costs_a_whole_one():
    one, two = (product(128 * rows, 256, 4096, schedule={"cluster": 1})["modelled_cycles"] for rows in (132, 133))
    assert two / one == pytest.approx(2, rel=0.25)


def test_small_tiles_that_share_no_loads_are_bound_by_l2():
    report = product(8192, 8192, 4096, BM=64, BN=128, schedule={"cluster": 1})
    assert report["utilization"]["L2 cache"] == max(report["utilization"].values())


def test_a_shallow_ring_shows_as_a_wait():
    report = product(4096, 4096, 4096, schedule={"depths": {"a+b": 2}, "cluster": 2})
    assert "math role" in report["limit"]
    assert report["stalls"]["math 0"]["a full slot of a+b"] > 0.3


def test_causal_attention_takes_about_half_the_cycles():
    full, causal = (rd.ops.attention.plan(*[half(1, 16384, 16, 128)] * 3, x).report() for x in (False, True))
    assert causal["modelled_cycles"] / full["modelled_cycles"] == pytest.approx(0.51, abs=0.02)


def test_a_kernel_without_products_is_bound_by_memory():
    x = half(16384, 8192)
    report = example("rms_norm").rms_norm.compile(x, half(8192), x, 1e-6).report()
    assert report["limit"].startswith("memory")
    assert report["modelled_seconds"] == pytest.approx(4 * 16384 * 8192 / 3e12, rel=0.05)


def test_tables_on_the_cpu_decide_the_loops():
    kernel, x = example("block_sparse_matmul").block_sparse_matmul, half(8192, 8192)
    masks = (np.arange(64 * 128).reshape(64, 128) % every == 0 for every in (1, 4))
    dense, sparse = (kernel.compile(x, x, mask, x).report()["modelled_cycles"] for mask in masks)
    assert 0.25 < sparse / dense < 0.45
    guessed = kernel.compile(x, x, rd.spec((64, 128), bool), x).report()["guessed"]
    file, _, line = guessed[0].rpartition(":")
    assert "mask[" in linecache.getline(file, int(line))


def test_a_triangle_of_steps_takes_half_as_long_as_its_square():
    @rd.kernel
    def nest(x, out, *, square):
        total = rd.zeros(64)
        for a in range(1024):
            for b in range(1024 if square else a):
                total += x[b, :]
        out[:] = total

    triangle, square = (nest.compile(half(1024, 64), half(64), square=x).report() for x in (False, True))
    assert triangle["modelled_cycles"] / square["modelled_cycles"] == pytest.approx(0.5, abs=0.02)
