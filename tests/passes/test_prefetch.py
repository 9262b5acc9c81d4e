"""Operands that pass through registers are prepared slice by slice, under the products of earlier slices."""

import pytest
from support import blank, example, kernel_from, loops, sass, small

import raddle as rd

LOOP = """
def f(narrow, a, b, scale, out, extra, n):
    acc, seen, fixed = rd.zeros((128, 128)), rd.zeros(a.shape[1:]), b[0, :, :]
    for i in range(n):
        {}
    out[:, :] = acc
    extra[:, :] = seen
"""
# Each body, its depth, and the products that a step then issues.
SHAPES = {
    "mixed types": ("acc += narrow[i, :, :].astype(b.dtype) @ b[i, :, :]", 32, 2),
    "one slice": ("acc += narrow[i, :, :].astype(b.dtype) @ b[i, :, :]", 16, 1),
    "four slices": ("acc += narrow[i, :, :].astype(b.dtype) @ b[i, :, :]", 64, 4),
    "wider slices": ("acc += narrow[i, :, :].astype(b.dtype) @ b[i, :, :]", 128, 4),
    "a shorter last slice": ("acc += narrow[i, :, :].astype(b.dtype) @ b[i, :, :]", 80, 3),
    "the right operand": ("acc += a[i, :, :] @ narrow[i, :, :].T.astype(b.dtype)", 64, 4),
    "nothing to prepare": ("c = a[i, :, :] @ b[i, :, :]; acc = a[i, :, :] @ b[i, :, :] + c if i % 2 else c", 32, 1),
    "one-input chain": ("acc += abs(-a[i, :, :]) @ b[i, :, :]", 32, 2),
    "two-input chain": ("acc += (a[i, :, :] * scale[i, :][:, None]) @ b[i, :, :]", 32, 2),
    "a scale along the depth": ("acc += (a[i, :, :] * scale[i, 0:32] - a[i + 1, :, :]) @ b[i, :, :]", 32, 2),
    "a mask": ("acc += rd.where(rd.arange(32) < 9 * i, a[i, :, :], 0) @ b[i, :, :]", 32, 2),
    "an operand used twice": ("x = -a[i, :, :]; acc += x @ b[i, :, :]; seen += x", 32, 2),
    "one tile is fixed": ("acc += -a[i, :, :] @ fixed", 32, 2),
    "two products": ("acc += -a[i, :, :] @ b[i, :, :]; acc += abs(a[i + 1, :, :]) @ fixed", 32, 4),
}


def arguments(depth, steps):
    """Those of the kernel in `LOOP`."""
    narrow = small(8, 128, depth, dtype=rd.float8_e5m2)
    a, b = small(8, 128, depth, dtype=rd.float16), small(8, depth, 128, dtype=rd.float16)
    scale = small(8, 128, dtype=rd.float16)
    return narrow, a, b, scale, blank(128, 128), blank(128, depth), steps


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.sampled(3)
def test_each_shape(device, name):
    body, depth, products = SHAPES[name]
    kernel = kernel_from(LOOP.format(body))
    for steps in 0, 1, 2, 7:
        plan = device.check(kernel, *arguments(depth, steps), schedule={"roles": {"math": 2}, "split_masks": False})
    program = plan._program
    (loop,) = (op for op in program.bodies[program.computing_roles[0]].walk() if op.kind == "for")
    assert sum(op.kind == "issue" for op in loop.body.ops) == products
    assert "C75" not in plan.log


def test_prefetch_can_be_turned_off(device):
    plan = device.check(
        kernel_from(LOOP.format(SHAPES["four slices"][0])), *arguments(64, 3), schedule={"prefetch": False}
    )
    assert "slice" not in str(plan)


@pytest.mark.parametrize("dtype", [rd.int8, rd.float8_e4m3])
@pytest.mark.parametrize(
    "schedule", [{}, {"transpose": False}, {"transpose": False, "roles": {"converter": 1}}], ids=str
)
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_dequantising(device, dtype, schedule):
    given = small(300, 400), small(200, 400, dtype=dtype), small(4, 200), blank(300, 200, dtype=rd.bfloat16)
    device.check(example("dequant_matmul").dequant_matmul, *given, schedule=schedule)


def test_the_next_slice_is_widened_while_three_products_are_in_flight():
    half = rd.spec((4096, 4096), rd.bfloat16)
    given = half, rd.spec((4096, 4096), rd.int8), rd.spec((32, 4096), rd.float32), half
    plan = example("dequant_matmul").dequant_matmul.compile(*given)
    step = min((loop for loop in loops(sass(plan)) if loop["HGMMA"]), key=lambda loop: loop.total())
    assert (step["HGMMA"], step["STS"], step["LDG"]) == (4, 0, 0)
    assert str(plan).count("pending=3") == 4
    assert plan.report()["spilled_bytes"] == 0


def test_tiles_that_the_source_carries_are_fetched_like_any_others(device):
    @rd.kernel
    def by_hand(narrow, b, out):
        acc, x, y, later = rd.zeros((64, 64)), narrow[:, 0:32], b[0:32, :], b[32:64, :]
        for k in range(32, narrow.shape[1] + 32, 32):
            acc += x.astype(b.dtype) @ y
            x, y, later = narrow[:, rd.span(k, 32)], later, b[rd.span(k + 32, 32), :]
        out[:, :] = acc + x.sum()

    for depth in 0, 32, 208:
        given = small(64, 208, dtype=rd.float8_e5m2)[:, :depth], small(208, 64)[:depth], blank(64, 64)
        report = device.check(by_hand, *given, schedule={"roles": {"math": 1}}).report()
    assert ("b+narrow", "loader") in [(channel["name"], channel["producer"]) for channel in report["channels"]]
    assert report["schedule"]["prefetch"]
    assert not report["slow_paths"]
