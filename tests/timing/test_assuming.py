"""What the timed model takes for granted where it cannot read an array, and what it learns from a build."""

import random

import numpy as np
import pytest

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.targets.nvidia.runtime.nvrtc import Binary
from raddle.targets.nvidia.timing import estimate

ROWS = 8


def single(*shape):
    return rd.spec(shape, rd.float32)


def table(*shape):
    return rd.spec(shape, rd.int32)


def modelled(kernel, *arguments, **constants):
    return kernel.compile(*arguments, **constants)._estimate


@rd.kernel
def paged(cache, pages, lengths, out, *, step=16):
    for b in rd.parallel(out.shape[0]):
        total = rd.zeros(128)
        for n in range(0, lengths[b], step):
            total += cache[pages[b, n // 16], n % 16, :]
        out[b, :] = total


@rd.kernel
def packed(x, ends, out):
    for b in rd.parallel(out.shape[0]):
        total = rd.zeros(128)
        for n in range(ends[b], ends[b + 1]):
            total += x[n, :]
        out[b, :] = total


@rd.kernel
def repeated(x, counts, out, *, bounds):
    for b in rd.parallel(out.shape[0]):
        total = x[b, :]
        for _ in range(*bounds(counts[b])):
            total = total * total
        out[b, :] = total


@pytest.mark.parametrize("seed", range(4))
def test_lengths_are_taken_to_fill_their_page_table(seed):
    draw = random.Random(seed)
    columns, step = draw.randint(2, 300), draw.choice([1, 4, 16])
    arrays = single(1000, 16, 128), table(ROWS, columns)
    assumed = modelled(paged, *arrays, table(ROWS), single(ROWS, 128), step=step)
    given = modelled(paged, *arrays, np.full(ROWS, 16 * columns, np.int32), single(ROWS, 128), step=step)
    assert assumed.assumed == [f"each element of lengths is {16 * columns:,}"]
    assert assumed.cycles == given.cycles
    assert assumed.guessed
    assert not given.guessed
    assert not given.assumed


def test_a_table_that_is_gathered_from_bounds_the_lengths_too():
    @rd.kernel
    def by_token(cache, pages, lengths, out):
        for b in rd.parallel(out.shape[0]):
            total = rd.zeros(64)
            for n in range(0, lengths[b], 64):
                tokens = n + rd.arange(64)
                total += cache[pages[b, tokens // 16], tokens % 16]
            out[b, :] = total

    found = modelled(by_token, single(1000, 16), table(ROWS, 40), table(ROWS), single(ROWS, 64))
    assert found.assumed == ["each element of lengths is 640"]


def test_offsets_are_taken_to_share_out_their_axis():
    report = packed.compile(single(4000, 128), table(ROWS + 1), single(ROWS, 128)).report()
    assert report["assumed"] == ["ends rises from 0 in steps of 500"]


@pytest.mark.parametrize(
    ("bounds", "number"),
    [(lambda count: (0, count), 16), (lambda count: (0, min(count, 77)), 77), (lambda first: (first, 90), 0)],
    ids=["unbounded", "clipped", "start"],
)
def test_a_count_that_indexes_nothing_is_typical_or_the_worst_that_the_kernel_allows(bounds, number):
    found = modelled(repeated, single(ROWS, 128), table(ROWS), single(ROWS, 128), bounds=bounds)
    assert found.assumed == [f"each element of counts is {number}"]


def test_the_model_heeds_what_ptxas_said():
    plan = matmul.compile(*[rd.spec((2048, 2048), rd.bfloat16)] * 3)

    def cycles(log):
        return estimate(plan._program, plan._schedule, plan._machine, plan._model_arguments, Binary(b"", log)).cycles

    clean = cycles("0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
    assert cycles("800 bytes stack frame, 1600 bytes spill stores, 1600 bytes spill loads") > 1.2 * clean
    assert cycles("(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized") > clean
