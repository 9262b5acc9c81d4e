"""Which products are transposed, and that any choice of them gives the plain loop's result."""

import random

import numpy as np
import pytest
from generator import draw
from support import Emulator, blank, kernel_from, normal, refused, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def half(tile):
    return tile.astype(rd.bfloat16)


@rd.kernel
def corrected_state(q, k, v, gates, out, *, C=64):
    """A recurrence whose state is a right operand. Products 0 and 1 do not depend on the state."""
    for h in rd.parallel(q.shape[0]):
        state = rd.zeros((k.shape[2], v.shape[2]))
        for t in range(0, q.shape[1], C):
            rows = rd.span(t, C)
            Q, K, fade = q[h, rows, :], k[h, rows, :], rd.exp2(gates[h, rows].cumsum())[:, None]
            keys, scores = half(K @ K.T * fade), half(Q @ K.T * fade.T)
            updates = half(keys @ half(v[h, rows, :] - fade * (K @ half(state))))
            out[h, rows, :] = fade * (Q @ half(state)) + scores @ updates
            state = state * 0.5 + K.T @ updates


@rd.kernel
def few_queries(q, k, v, out, *, BN=64):
    for h in rd.parallel(q.shape[0]):
        queries = q[h, :, :]
        top, total, acc = rd.full((q.shape[1], 1), -np.inf), rd.zeros((q.shape[1],)), rd.zeros(queries.shape)
        for n in range(0, k.shape[1], BN):
            s = queries @ k[h, rd.span(n, BN), :].T * 0.125
            new = rd.maximum(top, s.max(axis=1, keepdims=True))
            p, shrink = rd.exp2(s - new), rd.exp2(top - new)
            top, total = new, total * shrink[:, 0] + p.sum(axis=1)
            acc = shrink * acc + half(p) @ v[h, rd.span(n, BN), :]
        out[h, :, :] = acc / total[:, None]


@rd.kernel
def product(a, b, c, *, BM, BN):
    for j in rd.parallel(rd.cdiv(b.shape[1], BN)):
        acc = rd.zeros((BM, BN))
        for k in range(0, b.shape[0], 64):
            acc += a[rd.span(0, BM), rd.span(k, 64)] @ b[rd.span(k, 64), rd.span(j * BN, BN)]
        c[rd.span(0, BM), rd.span(j * BN, BN)] = acc


def state_arguments(values=128):
    q, k = ((normal(1, 128, 128, seed=seed) / 16).astype(rd.bfloat16) for seed in range(2))
    return q, k, normal(1, 128, values), -abs(normal(1, 128, dtype=rd.float32)) / 64, blank(1, 128, values)


def query_arguments(rows=16):
    return normal(2, rows, 128), normal(2, 192, 128), normal(2, 192, 128, seed=1), blank(2, rows, 128)


def test_a_state_and_what_it_feeds_are_transposed_and_the_rest_is_not(device):
    schedule = {"roles": {"math": 2, "ahead": 1, "vectors": 1}, "transpose": True}
    plan = device.check(corrected_state, *state_arguments(), tolerance=0.02, schedule=schedule)
    assert plan.schedule["transposed"] == [2, 3, 4, 5, 6]
    assert "stash@math" not in plan.ir(after="place")


def test_a_vector_that_is_wanted_both_ways_is_copied_and_no_matrix_is():
    schedule = {"roles": {"math": 2}, "transposed": [2, 3, 4, 5, 6]}
    text = corrected_state.compile(*state_arguments(), schedule=schedule).ir(after="place")
    assert not [line for line in text.splitlines() if "stash" in line and "float32[64, 128]" in line]


@pytest.mark.parametrize("rows", [16, 5, 24])
@pytest.mark.sampled(5)
def test_a_few_rows_are_transposed_through_their_reductions(device, rows):
    plan = device.check(few_queries, *query_arguments(rows), tolerance=0.02, schedule={"transpose": True})
    assert plan.schedule["transposed"] == [0, 1]


@pytest.mark.parametrize(("rows", "transposed"), [(8, [0, 1]), (16, [0, 1]), (64, []), (128, [])])
def test_products_are_transposed_if_that_spares_padding(rows, transposed):
    plan = few_queries.compile(*query_arguments(rows))
    assert plan.schedule["transposed"] == transposed
    assert plan.schedule["transpose"] == bool(transposed)


@pytest.mark.parametrize("rows", [8, 16, 128])
def test_a_product_that_only_waits_for_its_loads_stays_as_it_is_written(rows):
    plan = product.compile(small(rows, 256), small(256, 128), blank(rows, 128), BM=rows, BN=64)
    assert plan.schedule["transposed"] == []


def test_the_choice_is_replayed_and_can_be_forbidden():
    plan = few_queries.compile(*query_arguments(), schedule={"transposed": [1]})
    assert few_queries.compile(*query_arguments(), schedule=plan.schedule).ir() == plan.ir()
    forbidden = few_queries.compile(*query_arguments(), schedule={"transposed": [1], "transpose": False})
    assert forbidden.schedule["transposed"] == []


def test_a_list_that_cannot_be_obeyed_is_refused():
    a, b, c = small(64, 256), small(128, 256).T, blank(64, 128)
    sizes = {"BM": 64, "BN": 64}
    with pytest.raises(rd.CompileError, match="transposes product 1, but the kernel has 1"):
        product.compile(a, b, c, **sizes, schedule={"transposed": [1]})
    with pytest.raises(rd.CompileError, match="transposed is a list of integers"):
        product.compile(a, b, c, **sizes, schedule={"transposed": True})
    eight_bits = a.astype(rd.float8_e4m3), b.astype(rd.float8_e4m3), c
    refused(product, *eight_bits, **sizes, schedule={"transposed": [0]}, saying="8-bit floats", at="acc +=")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.long
def test_any_products_of_a_recurrence_may_be_transposed(seed):
    chance = random.Random(seed)
    schedule = {"transposed": [n for n in range(7) if chance.random() < 0.5], "roles": {"math": chance.choice([1, 2])}}
    Emulator().check(corrected_state, *state_arguments(values=64), tolerance=0.02, schedule=schedule)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(30)
def test_any_products_of_a_random_kernel_may_be_transposed(seed):
    chance = random.Random(seed)
    source, arguments, options = draw(chance, adds=True, wide=seed % 2 == 0)
    kernel = kernel_from(source)
    print(source)
    try:
        count = kernel.compile(*arguments, **options).ir(after="simplify").count(" = dot")
        schedule = {"transposed": [n for n in range(count) if chance.random() < 0.7]}
        Emulator(recompute=seed % 4).check(kernel, *arguments, **options, schedule=schedule)
    except rd.CompileError as error:
        assert any(words in str(error) for words in ("smaller tiles", "the roles need at least", "8-bit floats"))


@rd.kernel
def fading_sums(q, k, out, *, KEEPDIMS):
    for h in rd.parallel(q.shape[0]):
        rows = q.shape[1]
        total = rd.zeros((rows, 1) if KEEPDIMS else (rows,))
        signs = 1 - rd.arange(rows) % 2 * 2  # integers, so no factor is infinite
        for n in range(0, k.shape[1], 48):
            if n != 48:
                terms = (q[h, :, :] @ k[h, rd.span(n, 48), :].T + 1).sum(axis=1, keepdims=KEEPDIMS)
                total = (signs[:, None] if KEEPDIMS else signs) * total * 2 + terms
        out[h, :] = total[:, 0] if KEEPDIMS else total


@pytest.mark.parametrize("transposed", [[0], []], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.sampled(3)
def test_a_carried_sum_crosses_threads_only_after_its_loop(device, keepdims, transposed):
    arguments = small(2, 12, 32), small(2, 192, 32), blank(2, 12)
    plan = device.check(fading_sums, *arguments, KEEPDIMS=keepdims, schedule={"transposed": transposed})
    in_loop, after = plan.ir(after="economise").rsplit("yield", 1)
    assert "stash" not in in_loop
    assert " sum@" in after


def test_a_narrow_state_is_not_transposed_into_padding():
    assert corrected_state.compile(*state_arguments(values=32)).schedule["transposed"] == []
