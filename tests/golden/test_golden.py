"""A few short kernels still compile to the schedule and the code in `expected/`.

After a change that is meant to alter them, run `pytest tests/golden --update-golden` and read the diff.
"""

from math import inf
from pathlib import Path

import pytest
from golden.cases import QUICK, all_cases, bf16, fp16, fp32
from golden.texts import Launch, text_of

import raddle as rd

EXPECTED = Path(__file__).parent / "expected"


@rd.kernel
def gemm(a, b, c, *, BM, BN, BK):
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        c[rows, columns] = acc


@rd.kernel
def attention(q, k, v, out, *, BM=128, BN=128):
    for i in rd.parallel(rd.cdiv(q.shape[0], BM)):
        rows = rd.span(i * BM, BM)
        queries = q[rows, :]
        top, total, acc = rd.full((BM, 1), -inf), rd.zeros((BM, 1)), rd.zeros((BM, v.shape[1]))
        for n in range(0, k.shape[0], BN):
            scores = queries @ k[rd.span(n, BN), :].T
            new_top = rd.maximum(top, scores.max(axis=1, keepdims=True))
            weights, shrink = rd.exp2(scores - new_top), rd.exp2(top - new_top)
            top = new_top
            total = total * shrink + weights.sum(axis=1, keepdims=True)
            acc = acc * shrink + weights.astype(v.dtype) @ v[rd.span(n, BN), :]
        out[rows, :] = acc / total


@rd.kernel
def scaled_sum(x, y, out, scale):
    for i in rd.parallel(rd.cdiv(x.shape[0], 1024)):
        at = rd.span(i * 1024, 1024)
        out[at] = x[at] * scale + y[at]


@rd.kernel
def softmax(x, out, *, ROWS=16):
    for i in rd.parallel(rd.cdiv(x.shape[0], ROWS)):
        rows = rd.span(i * ROWS, ROWS)
        tile = x[rows, :]
        weights = rd.exp(tile - tile.max(axis=1, keepdims=True))
        out[rows, :] = weights / weights.sum(axis=1, keepdims=True)


LAUNCHES = {
    "gemm": Launch(gemm, [bf16(4096, 4096)] * 3, {"BM": 128, "BN": 256, "BK": 64}),
    "attention": Launch(attention, [bf16(4096, 64)] * 4, {}),
    "scaled_sum": Launch(scaled_sum, [fp32(65536), fp32(65536), fp32(65536), 0.5], {}),
    "softmax": Launch(softmax, [fp32(4096, 128)] * 2, {}),
    "virgo_gemm": Launch(gemm, [fp32(512, 512)] * 3, {"BM": 64, "BN": 64, "BK": 64, "machine": "virgo"}),
    "hexagon_gemm": Launch(gemm, [fp16(512, 512)] * 3, {"BM": 64, "BN": 64, "BK": 64, "machine": "hexagon"}),
    "hexagon_softmax": Launch(softmax, [fp32(4096, 128)] * 2, {"machine": "hexagon"}),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_kernel_compiles_to_its_golden_file(name, pytestconfig):
    path, text = EXPECTED / f"{name}.txt", text_of(LAUNCHES[name], with_report=False)
    if pytestconfig.getoption("update_golden"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), "if this change is meant, run pytest tests/golden --update-golden"


def test_the_quick_selection_names_only_cases_that_exist():
    assert QUICK.issubset(all_cases())
