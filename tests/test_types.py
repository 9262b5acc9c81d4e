"""The public types: what a type checker makes of them, and that they change nothing at run time."""

import os
import re
import subprocess
import sys

from support import ROOT, blank, kernel_from, normal

import raddle as rd

USERS_FILE = """
from typing import assert_type

import numpy as np

import raddle as rd


def clamp(x: rd.Scalar, most: rd.Scalar = 1.0) -> rd.Scalar:
    return min(max(x, 0), most)


@rd.kernel
def product(a: rd.Array, b: rd.Array, out: rd.Array, scale: rd.Array | rd.Scalar, *, BM: int = 128) -> None:
    *batch, M, K = a.shape
    for *at, i in rd.parallel(*batch, rd.cdiv(M, BM)):
        rows, acc = rd.span(i * BM, BM), rd.zeros((BM, b.shape[1]))
        total, count, seen = 0.0, 0, False
        for k in range(0, K, 64):
            acc = acc + a[*at, rows, rd.span(k, 64)] @ b[rd.span(k, 64), :]
            total = total + clamp(b[k, 0]) + clamp(k, 3)
            count += (acc > 0).sum()
            seen = b[k, 1] > 0
        factor = scale[i] if isinstance(scale, rd.Array) else scale
        assert_type(rd.exp(acc).max(axis=1, keepdims=True), rd.Tile)
        assert_type(rd.exp(total), rd.Scalar)
        assert_type(acc.sum() * 2, rd.Scalar)
        out[*at, rows, :] = rd.where(seen, acc * factor, 0.0).astype(out.dtype)


def mistakes(a: rd.Array, tile: rd.Tile, n: rd.Scalar) -> None:
    a + tile  # refused
    a[0.5]  # refused
    tile[0] = 1.0  # refused
    tile.median()  # refused
    n.size  # refused
    rd.span(tile, 4)  # refused
    rd.exp(a)  # refused


plan: rd.Plan = product.compile()
print(plan.log, plan.header)

q = k = v = np.zeros((1, 128, 2, 64), np.float16)
rd.ops.attention(q, k, v, causal=True)
rd.ops.attention(q, k, v, casual=True)  # refused
"""

TYPED = """
def f(x: rd.Array, out: rd.Array, scale: rd.Scalar, *, BM: int = 8) -> None:
    def halved(tile: rd.Tile, by: rd.Scalar | None = None) -> rd.Tile:
        half: rd.Tile
        half = tile * 0.5
        return half

    for i in rd.parallel(rd.cdiv(x.shape[0], BM)):
        acc = rd.zeros((BM, 32))
        for k in range(0, x.shape[1], 32):
            loaded = x[rd.span(i * BM, BM), rd.span(k, 32)]
            acc = acc + halved(loaded) * scale
        out[rd.span(i * BM, BM), :] = acc
"""


def test_mypy_accepts_typed_kernels_and_finds_mistakes(tmp_path):
    """The examples are checked in the same run. It shares the project's cache, so it is quick after `mypy` itself."""
    path = tmp_path / "users_file.py"
    path.write_text(USERS_FILE)
    examples = [*ROOT.glob("examples/*.py"), *ROOT.glob("examples/tutorial/*.py")]
    command = [sys.executable, "-m", "mypy", "--strict", "--no-pretty", path, *examples]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    found = set(re.findall(r"(\w+)\.py:(\d+): error:", result.stdout))
    lines = enumerate(USERS_FILE.splitlines(), start=1)
    wanted = {("users_file", str(number)) for number, line in lines if line.endswith("# refused")}
    assert found == wanted, result.stdout + result.stderr


def test_annotations_change_nothing_that_is_compiled():
    plain = TYPED.replace("half: rd.Tile\n", "pass\n")
    plain = re.sub(r": (rd\.\w+( \| None)?|int)| -> [\w.]+", "", plain)
    arguments = normal(16, 64), blank(16, 32), 2.0
    texts = [kernel_from(source).compile(*arguments).source for source in (TYPED, plain)]
    typed_code, plain_code = (re.sub(r"//.*|<kernel \d+>", "", text) for text in texts)  # comments, file names
    assert typed_code == plain_code


def test_an_annotation_that_python_does_not_evaluate_may_name_anything():
    source = """
from __future__ import annotations

def f(x: Unknown, out: Unknown) -> None:
    def doubled(value: Unknown) -> Unknown:
        return value * 2

    total: Unknown = 0.0
    for i in range(x.shape[0]):
        out: Unknown  # this assigns nothing, so the loop does not carry it
        total += doubled(x[i])
    out[0] = total
"""
    out = blank(1)
    kernel_from(source).reference(blank(3), out)
    assert out[0] == 2 * blank(3).sum()


def test_isinstance_tells_arrays_tiles_and_scalars_apart():
    @rd.kernel
    def kinds(x, out, number):
        for row, value in enumerate((x, x[:], x[0], x.shape[0], number, 1.5)):
            for column, kind in enumerate((rd.Array, rd.Tile, rd.Scalar)):
                out[row, column] = isinstance(value, kind)

    out = blank(6, 3)
    kinds.reference(blank(4), out, 2)
    assert out.tolist() == [[1, 0, 0], [0, 1, 0]] + [[0, 0, 1]] * 4


@rd.kernel
def with_an_annotated_operand(a, b, out):
    doubled: rd.Tile = (b[:, :] * 2).astype(a.dtype)
    out[:, :] = (a[:, :] * 3).astype(a.dtype) @ doubled


def test_an_annotated_assignment_keeps_its_channels_name_and_is_compared():
    arguments = normal(64, 64, dtype=rd.bfloat16), normal(64, 64, dtype=rd.float32), blank(64, 64)
    stored = {"transpose": False, "depths": {"tile": 1}}
    assert with_an_annotated_operand.compile(*arguments, schedule=stored).schedule["depths"]["tile"] == 1
    assert with_an_annotated_operand.compare(*arguments, names="doubled") is None
