"""Inputs of the kinds that have broken other pipelining compilers."""

import pytest
from support import blank, opcodes, refused, sass, small

import raddle as rd
from raddle.kernels.attention import attention
from raddle.kernels.matmul import matmul

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_few_steps_under_any_depth(device, depth):
    for steps in range(5):
        a, b = small(128, 256)[:, : 64 * steps], small(256, 256)[: 64 * steps]
        device.check(matmul, a, b, blank(128, 256), schedule={"depths": {"a+b": depth}, "overlap": depth > 1})


@pytest.mark.parametrize(
    "schedule", [{"cluster": 1}, {"cluster": 2}, {"dynamic": True}, {"persistent": False}], ids=str
)
def test_phases_carry_over_from_item_to_item(device, schedule):
    arguments = small(5 * 64, 5 * 64), small(5 * 64, 3 * 128), blank(5 * 64, 3 * 128)
    machine = rd.machine("h100").replace(multiprocessors=2)
    device.check(matmul, *arguments, BM=64, BN=128, machine=machine, schedule={"depths": {"a+b": 3}, **schedule})


def test_a_step_loads_what_the_step_before_stored(device):
    @rd.kernel
    def chain(x, w, steps):
        for i in range(steps):
            y = x[i, :, :] @ w[:, :]
            x[i + 1, :, :] = x[i + 1, :, :] + rd.minimum(abs(y), 2.0)

    device.check(chain, small(6, 64, 64), small(64, 64), 5)


def test_one_operand_unaligned_and_a_cast_before_the_product(device):
    @rd.kernel
    def mixed(a, b, w, c):
        acc = rd.zeros((64, 64))
        for k in range(0, a.shape[1], 32):
            inner = rd.span(k, 32)
            acc += a[:, inner] @ b[inner, :] + a[:, inner] @ w[inner, :].astype(a.dtype)
        c[:, :] = acc

    device.check(mixed, small(64, 101)[:, 1:], small(100, 64), small(100, 64, dtype=rd.int8), blank(64, 64))


@pytest.mark.parametrize("rows", [1, 64])
def test_consecutive_loops_share_an_accumulator(device, rows):
    @rd.kernel
    def twice(a, b, c, first, second):
        acc = rd.zeros(c.shape)
        for k in range(first):
            acc += a[k, :, :] @ b[k, :, :]
        for k in range(second):
            acc += a[k + 1, :, :] @ b[k, :, :]
        c[:, :] = acc

    for first, second in (0, 0), (0, 3), (1, 0), (3, 2):
        device.check(twice, small(4, rows, 32), small(4, 32, 64), blank(rows, 64), first, second)


def test_a_product_whose_result_a_later_one_replaces(device):
    @rd.kernel
    def last(a, b, c, steps):
        acc = rd.zeros((64, 64))
        for k in range(steps):
            acc = a[k, :, :] @ b[k, :, :]
            acc = rd.minimum(acc, 1.0).astype(a.dtype) @ b[k + 1, :, :]
        c[:, :] = acc

    device.check(last, small(4, 64, 64), small(5, 64, 64), blank(64, 64), 4)


def test_a_head_size_of_16(device):
    q, k, v = small(3, 1, 200, 2, 16)
    device.check(attention, q, k, v, blank(*q.shape), None, 0.25, causal=True, tolerance=2e-2)


@pytest.mark.long
def test_a_head_size_of_1024_is_refused_with_a_bill():
    qk, v = rd.spec((1, 512, 2, 1024), rd.bfloat16), rd.spec((1, 512, 2, 128), rd.bfloat16)
    bill = r"(?s)needs [\d,]+ bytes of scratchpad.*q: 1 x 262,144.*barriers"
    refused(attention, qk, qk, v, v, None, 0.25, causal=False, saying=bill, at="@rd.kernel")


@pytest.mark.parametrize("columns", [120, 131])
def test_nothing_past_a_ragged_edge_is_read_or_written(device, columns):
    c = blank(104, 136, dtype=rd.bfloat16)[:100, :columns]
    plan = device.check(matmul, small(104, 72)[:100, :67], small(136, 72).T[:67, :columns], c)
    assert bool(plan.schedule["staging"]) == (columns % 8 == 0)


def test_an_operand_in_registers_that_every_step_reads(device):
    @rd.kernel
    def scaled(a, b, c, steps):
        x, acc = a[:, :] * 2, rd.zeros((64, 64))
        for k in range(steps):
            acc += x @ b[k, :, :]
        c[:, :] = acc

    device.check(scaled, small(64, 64), small(4, 64, 64), blank(64, 64), 4)


def test_roles_agree_on_a_bound_that_fusing_would_change(device):
    @rd.kernel
    def rounded(a, c, x, y):
        u, acc = x * 10, rd.zeros((64, 64))
        for k in range(int(u + y)):
            acc += a[k, :, :] @ a[k, :, :]
        c[:, :] = acc * u

    plan = device.check(rounded, small(2, 64, 64), blank(64, 64), 0.7, -6.0)
    assert "FFMA" not in opcodes(sass(plan))


@pytest.mark.parametrize("block", [2**31 - 1, 2**25, 2**25 - 1])
def test_a_start_that_overflows_touches_nothing(device, block):
    @rd.kernel
    def far(a, b, seen, clipped, whole, guarded, block):
        start = max(block, 0) * 64
        y = (a[rd.span(start, 64, 128), :] @ b[:, :] + 1).astype(a.dtype)
        seen[:, :] = clipped[rd.span(start, 64, 128), :] = y
        whole[rd.span(start, 64), :] = guarded[rd.span(block, 64), :] = y

    outs = [blank(256, 64, dtype=rd.bfloat16)[64:192] for _ in range(3)]
    device.check(far, small(256, 64)[64:192], small(64, 64), blank(64, 64), *outs, block)


def test_a_loop_carries_row_sums_of_floats_and_of_integers(device):
    @rd.kernel
    def sums_and_counts(a, sums, counts):
        total, positives = rd.zeros((64, 1)), rd.zeros((64, 1), rd.int32)
        for step in range(a.shape[0]):
            scores = a[step, :, :] @ a[0, :, :]
            total += scores.sum(axis=1, keepdims=True)
            positives += (scores > 0).sum(axis=1, keepdims=True)
        sums[:, :], counts[:, :] = total, positives

    device.check(sums_and_counts, small(3, 64, 64), blank(64, 1), blank(64, 1, dtype=rd.int32))
