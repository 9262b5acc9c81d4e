"""What backward kernels need of the language: derivatives, and atomic adds."""

import functools

import numpy as np
import pytest
from support import blank, loops, refused, sass, small

import raddle as rd


@rd.kernel
def sloped(x, out, *, function):
    out[0, :], out[1, :] = rd.derivative(function, x[:])


def branching(x):
    y = x * x
    if rd.arange(4).sum() > 5:
        y = y * x + rd.exp(x)
    return y * 2


FUNCTIONS = {
    "arithmetic": (lambda x: (3 - x) * -x / (x + 4) + 1, lambda x: (3 - x) * -x / (x + 4) + 1),
    "exponentials": (lambda x: rd.exp(x) * rd.exp2(x), lambda x: np.exp(x) * 2**x),
    "logarithms": (
        lambda x: rd.log(x + 3) * rd.log2(x + 3) + rd.log1p(abs(x)),
        lambda x: np.log(x + 3) * np.log2(x + 3) + np.log1p(abs(x)),
    ),
    "squashing": (lambda x: rd.tanh(x) + rd.sigmoid(x), lambda x: np.tanh(x) + 1 / (1 + np.exp(-x))),
    "powers": (lambda x: (x + 3) ** 0.5 + x**2, lambda x: (x + 3) ** 0.5 + x**2),
    "corners": (
        lambda x: rd.maximum(x, 0.0) + rd.minimum(1.0, 2 * x),
        lambda x: np.maximum(x, 0) + np.minimum(1, 2 * x),
    ),
    "unchosen infinity": (
        lambda x: rd.where(x > 0.2, rd.log(x), x),
        lambda x: np.where(x > 0.2, np.log(abs(x) + 1e-9), x),
    ),
    "clamped at a pole": (lambda x: rd.maximum(x - 0.3, 0.0) ** 0.5, lambda x: np.maximum(x - 0.3, 0) ** 0.5),
    "constant": (lambda x: (x > 9).astype(rd.float32), lambda x: 0 * x),
    "branch": (branching, lambda x: 2 * (x**3 + np.exp(x))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_match_central_differences(device, name):
    (function, exact), x, out = FUNCTIONS[name], np.linspace(-2, 2, 33), blank(2, 33)
    device.run(sloped, np.float32(x), out, function=function)
    np.testing.assert_allclose(out, [exact(x), (exact(x + 1e-6) - exact(x - 1e-6)) / 2e-6], rtol=1e-4, atol=1e-4)


def test_only_the_functions_own_argument_varies(device):
    @rd.kernel
    def f(x, out):
        tile = x[:]
        out[:] = rd.derivative(lambda y: y * tile, tile)[1]

    device.run(f, x := small(9, dtype=rd.float32), out := blank(9))
    assert out.tolist() == x.tolist()


def test_what_is_not_elementwise_has_no_derivative():
    def summing(x):
        return x / x.sum()

    refused(sloped, blank(8), blank(2, 8), function=summing, saying="sum, which is not elementwise", at="x.sum()")


@rd.kernel
def split_product(a, b, c, shift, *, BM, BN, turned=False):
    for part in rd.parallel(rd.cdiv(a.shape[1], 32)):
        for i in range(0, a.shape[0], BM):
            share = a[rd.span(i, BM), rd.span(part * 32, 32)] @ b[rd.span(part * 32, 32), :BN]
            index = rd.span(i + shift, BM), slice(BN)
            rd.atomic_add(c, index[:: -1 if turned else 1], share.T if turned else share)


@pytest.mark.parametrize(("BM", "BN"), [(128, 64), (64, 40), (48, 80), (64, 16), (64, 136), (40, 20)])
@pytest.mark.parametrize("lie", ["rows", "turned", "columns", "unaligned"])
@pytest.mark.sampled(5)
def test_items_add_to_the_same_elements(device, BM, BN, lie):
    c = small(150, BN + (lie == "unaligned"), dtype=rd.float32)[:, :BN]
    c = {"turned": c.T, "columns": np.asfortranarray(c)}.get(lie, c)
    for shift in 0, -7:
        device.check(split_product, small(150, 160), small(160, BN), c, shift, BM=BM, BN=BN, turned=lie == "turned")


@pytest.mark.long
@pytest.mark.parametrize(("BM", "BN"), [(64, 128), (40, 80)])
def test_a_transposed_product_is_turned_round_as_it_is_staged(device, BM, BN):
    arguments, schedule = (small(150, 160), small(160, BN), blank(150, BN)), {"transposed": [0]}
    for shift in 0, -7:
        plan = device.check(split_product, *arguments, shift, BM=BM, BN=BN, schedule=schedule)
    assert "stage_turned_sums" in plan.source


@pytest.mark.long
def test_a_transposed_product_is_added_from_registers_if_the_scratchpad_is_short(device):
    arguments, machine = (small(150, 160), small(160, 128), blank(150, 128), 0), rd.machine("h100")
    options = {"schedule": {"transposed": [0]}, "machine": machine.replace(scratchpad_bytes=30_000)}
    plan = device.check(split_product, *arguments, BM=64, BN=128, **options)
    assert "staging: transposed atomic adds go straight from registers" in plan.report()["given_up"]


def test_a_product_is_added_by_the_copy_engine():
    plan = split_product.compile(small(150, 160), small(160, 64), blank(150, 64), 0, BM=128, BN=64)
    assert any(loop["UTMAREDG"] for loop in loops(sass(plan)))


def test_each_element_of_a_vector_or_scalar_is_added_once(device):
    @rd.kernel
    def f(x, columns, rows, count):
        for i in rd.parallel(x.shape[0]):
            rd.atomic_add(columns, slice(None), x[i].sum(axis=0))
            rd.atomic_add(rows, (slice(None), slice(1)), x[i].sum(axis=1, keepdims=True))
            rd.atomic_add(count, 0, 1)

    device.check(f, small(5, 24, 40), blank(40), blank(24, 1), count := blank(1))
    f.reference(small(5, 24, 40), blank(40), blank(24, 1), count)
    assert count[0] == 77 + 5


def test_bad_adds_are_refused():
    @rd.kernel
    def reading(x):
        rd.atomic_add(x, 0, 1.0)
        x[1] = 2.0

    @rd.kernel
    def adding(x):
        rd.atomic_add(x, 0, 1)

    refused(reading, blank(4), saying="cannot be read or assigned to", at="x[1] =")
    refused(adding, blank(4, dtype=rd.int8), saying="float16 or int32, and x is int8", at="atomic_add")
    refused(adding, blank(4), machine="virgo", saying="virgo has no rd.atomic_add", at="atomic_add")


@rd.kernel
def table_gradient(table, weights, sums, *, function):
    for b in rd.parallel(weights.shape[0]):
        of_table = functools.partial(function, b=b, i=rd.arange(8)[:, None], j=rd.arange(16)[None, :])
        rd.add_gradient(sums, of_table, table, weights[b])


def in_branches(table, b, i, j):
    y = table[i + j] * 2
    if b == 1:
        y = y * table[b + 3]
    return y


READS = {
    "gathered": lambda table, b, i, j: table[abs(i - j)] ** 2,
    "a row, a column and a scalar": lambda table, b, i, j: table[j] * table[i + b] - table[5],
    "in branches": in_branches,
    "only compared": lambda table, b, i, j: table[j] * (table[i] > 0.5),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.sampled(5)
def test_the_gradient_of_an_array_is_that_of_autograd(device, name):
    import torch

    table, weights, sums = small(24, dtype=rd.float32), small(3, 8, 16, dtype=rd.float32), blank(24)
    device.run(table_gradient, table, weights, sums, function=READS[name])
    leaf, i, j = torch.tensor(table, requires_grad=True), torch.arange(8)[:, None], torch.arange(16)
    sum((READS[name](leaf, b, i, j) * torch.tensor(weights[b])).sum() for b in range(3)).backward()
    np.testing.assert_allclose(sums - 77, leaf.grad, atol=1e-3)


def test_what_has_no_gradient_by_an_array_is_refused():
    def summing(table, b, i, j):
        return table[j].sum()

    weights = blank(1, 8, 16)
    refused(table_gradient, blank(24), weights, blank(24), function=summing, saying="not elementwise", at=".sum()")
    integers = blank(24, dtype=rd.int32)
    refused(table_gradient, integers, weights, blank(24), function=summing, saying="of floats", at="add_gradient")
