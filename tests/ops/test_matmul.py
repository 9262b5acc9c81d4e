"""The op `matmul`: its results, mostly on small integers so that they are exact, and its machine code."""

import numpy as np
import pytest
from support import error, loops, normal, opcodes, sass, small

import raddle as rd

SHAPES = [(1, 1, 1), (128, 256, 64), (200, 264, 136), (129, 255, 65), (384, 520, 320), (7, 300, 1), (300, 1, 70)]


def exact(a, b):
    """The product in float64."""
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_any_size_and_either_operand_transposed(device, m, n, k, transposed):
    a = small(k, m).T if "a" in transposed else small(m, k)
    b = small(n, k, seed=1).T if "b" in transposed else small(k, n, seed=1)
    np.testing.assert_array_equal(device.call(rd.ops.matmul, a, b), exact(a, b).astype(rd.bfloat16))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty(device, m, n, k):
    np.testing.assert_array_equal(device.call(rd.ops.matmul, small(m, k), small(k, n)), np.zeros((m, n)))


def test_a_padded_copy_has_room_for_the_16_bytes_that_end_its_last_row():
    recipe = rd.ops.matmul._recipe((small(150, 75), small(75, 64)), {}, "a100").recipe
    padded = recipe.launches[0].arguments[1]
    assert padded.shape == (150, 75) and recipe.bases[padded].reach == (0, 150 * 128 * 2)


def test_float16(device):
    a, b = normal(200, 328, dtype=rd.float16), normal(328, 136, dtype=rd.float16)
    c = device.call(rd.ops.matmul, a, b)
    assert c.dtype == rd.float16
    assert error(c, exact(a, b)) < 3e-4


def test_views_that_the_copy_engine_cannot_address(device):
    a, b = small(100, 200)[:, 3:75], small(144, 300)[::2, ::3]
    np.testing.assert_array_equal(device.call(rd.ops.matmul, a, b), exact(a, b).astype(rd.bfloat16))


def test_a_broadcast_operand(device):
    a, b = np.broadcast_to(small(1, 72), (130, 72)), small(72, 64)
    np.testing.assert_array_equal(device.call(rd.ops.matmul, a, b), exact(a, b).astype(rd.bfloat16))


@pytest.mark.parametrize(("first", "second"), [((3,), (3,)), ((2, 1), (3,)), ((), (2,)), ((2, 1, 2), ()), ((0,), ())])
def test_batches_broadcast(device, first, second):
    a, b = small(*first, 130, 75), small(*second, 90, 75, seed=1).swapaxes(-1, -2)
    np.testing.assert_array_equal(device.call(rd.ops.matmul, a, b), exact(a, b).astype(rd.bfloat16))


def biased_relu(x, i, j, bias):
    """An epilogue that uses both indices and a table."""
    return rd.maximum(x + bias[j] + i, 0.0)


@pytest.mark.parametrize(("m", "k"), [(1, 4200), (33, 2100), (128, 3000), (300, 72)])
def test_an_epilogue_sees_the_whole_sum_though_k_is_split(device, m, k):
    a, b, bias = small(m, k), small(k, 264, seed=1), small(264, dtype=rd.float32, most=50)
    kernels = launched(a, b)
    copying = ["copy"] if k % 8 else []  # the rows of a are not aligned then
    assert kernels == copying + (["fused_matmul", "add_parts"] if k > 2048 else ["matmul"])
    c = device.call(rd.ops.matmul, a, b, epilogue=biased_relu, tables=(bias,), out_dtype=rd.float32)
    np.testing.assert_array_equal(c, np.maximum(exact(a, b) + bias + np.arange(m)[:, None], 0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(200, 264, 400), (5, 130, 4099)])
def test_fp8_with_scales(device, m, n, k, by_columns):
    a, b = small(m, k, dtype=rd.float8_e4m3), small(k, n, dtype=rd.float8_e4m3, seed=1)
    rows = np.float32(2.0 ** small(m, 1, dtype=np.int32))
    columns = np.float32(2.0 ** small(n, dtype=np.int32))
    if by_columns:
        b = np.asfortranarray(b)
    for a_scale, b_scale in (rows, columns), (0.25, None):
        c = device.call(rd.ops.matmul, a, b, a_scale=a_scale, b_scale=b_scale)
        want = exact(a, b) * a_scale * (1 if b_scale is None else b_scale)
        np.testing.assert_array_equal(c, want.astype(rd.bfloat16))


def test_a_long_sum_in_fp8_keeps_its_small_terms(device):
    a = abs(normal(256, 16384, dtype=rd.float32)).astype(rd.float8_e4m3)
    assert error(device.call(rd.ops.matmul, a, a[:128].T, out_dtype=rd.float32), exact(a, a[:128].T)) < 1e-3


def launched(*arguments, **options):
    """The names of the kernels that a call launches."""
    return [launch.kernel.__name__ for launch in rd.ops.matmul._recipe(arguments, options).recipe.launches]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(5, 70, 4099, rd.uint8), (200, 264, 400, rd.int8)], ids=str)
@pytest.mark.sampled(6)
def test_integers_give_int32_or_with_scales_floats(device, m, n, k, dtype):
    a, b = small(m, k, dtype=rd.int8, most=127), abs(small(k, n, dtype=dtype, most=127))
    a[0] = b[:, 0] = 127  # the longer sum then has more bits than float32
    c = device.call(rd.ops.matmul, a, b)
    assert c.dtype == rd.int32
    np.testing.assert_array_equal(c, exact(a, b))
    rows = np.float32(2.0 ** small(m, 1, dtype=np.int32))
    scaled = device.call(rd.ops.matmul, a, b, a_scale=rows, b_scale=0.5)
    assert scaled.dtype == rd.bfloat16
    assert error(scaled, exact(a, b) * rows * 0.5) < 3e-3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("m", "n", "k", "transposed"), [(3, 70, 2100, "a"), (260, 136, 100, ""), (130, 65, 33, "ab")])
@pytest.mark.sampled(9)
def test_float32_is_accurate_unless_tf32_is_asked_for(device, m, n, k, transposed):
    a = normal(k, m, dtype=rd.float32).T if "a" in transposed else normal(m, k, dtype=rd.float32)
    b = normal(n, k, dtype=rd.float32).T if "b" in transposed else normal(k, n, dtype=rd.float32)
    c = device.call(rd.ops.matmul, a, b)
    assert c.dtype == rd.float32
    assert error(c, exact(a, b)) < 5e-7
    cut_a, cut_b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    assert error(device.call(rd.ops.matmul, a, b, tf32=True), exact(cut_a, cut_b)) < 2e-5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("batch", "m", "n", "k"), [((), 5, 200, 2100), ((2,), 130, 300, 300), ((), 140, 256, 128)])
@pytest.mark.sampled(9)
def test_mixed_fp8_with_block_scales(device, batch, m, n, k):
    a, b = small(*batch, m, k, dtype=rd.float8_e4m3), small(k, n, dtype=rd.float8_e5m2, seed=1)
    a_scale = np.float32(2.0 ** small(*batch, m, rd.cdiv(k, 128), dtype=np.int32))
    b_scale = np.float32(2.0 ** small(rd.cdiv(k, 128), rd.cdiv(n, 128), dtype=np.int32))
    c = device.call(rd.ops.matmul, a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=rd.float32)
    of_a, of_b = a_scale.repeat(128, -1)[..., :k], b_scale.repeat(128, 0).repeat(128, 1)[:k, :n]
    np.testing.assert_array_equal(c, exact(a.astype(np.float32) * of_a, b.astype(np.float32) * of_b))


@pytest.mark.parametrize(
    ("dtype", "b_scale", "saying"),
    [
        (rd.float8_e4m3, None, r"blocks of 128 must have shapes that end in \(8, 2\) and \(2, 3\)"),
        (rd.float8_e4m3, rd.spec((3, 2), rd.float32), r"and b_scale \(3, 2\)"),
        (rd.bfloat16, rd.spec((2, 3), rd.float32), "does not broadcast"),
    ],
)
def test_block_scales_come_in_pairs_and_are_for_fp8(dtype, b_scale, saying):
    a, b, a_scale = rd.spec((8, 256), dtype), rd.spec((256, 300), dtype), rd.spec((8, 2), rd.float32)
    with pytest.raises(ValueError, match=saying):
        rd.ops.matmul.plan(a, b, a_scale=a_scale, b_scale=b_scale)


def test_tf32_copies_an_operand_only_if_k_is_contiguous_in_neither():
    x = np.empty((256, 256), np.float32)
    copies = [launched(a, b, tf32=True).count("copy") for a in (x, x.T) for b in (x, x.T)]
    assert copies == [0, 0, 1, 0]


@pytest.mark.long
def test_torch_knows_the_type_of_each_result():
    import torch

    from raddle.ops.library import OPS

    ones, scale = torch.ones(8, 32), torch.ones(8, 1)
    integers = ones.to(torch.int8)
    calls = [
        (integers, integers, {}),
        (integers, integers, {"a_scale": scale}),
        (integers, integers, {"b_scale_number": 0.5}),
        (ones, ones, {"tf32": True}),
        (ones.to(torch.float8_e4m3fn), ones.to(torch.float8_e5m2), {}),
    ]
    for a, b, options in calls:
        checked = torch.library.opcheck(OPS["matmul"].definition, (a, b.T), options, test_utils="test_faketensor")
        assert checked == {"test_faketensor": "SUCCESS"}


@pytest.mark.parametrize(("tf32", "least", "most"), [(False, 0, 5e-7), (True, 1e-5, 2e-3)])
@pytest.mark.long
def test_the_gradients_of_float32_are_as_accurate_as_its_product(where, tf32, least, most):
    import torch

    a, b, d_c = torch.randn(24, 40, requires_grad=True), torch.randn(40, 32, requires_grad=True), torch.randn(24, 32)
    got = torch.autograd.grad(rd.ops.matmul(a, b, tf32=tf32), (a, b), d_c)
    want = d_c.double() @ b.double().T, a.double().T @ d_c.double()
    for mine, theirs in zip(got, want):
        assert least <= error(mine.cpu(), theirs.detach().cpu()) < most


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "by_columns", "opcode", "most"),
    [(rd.float32, False, "HGMMA", 110), (rd.float32, True, "HGMMA", 60), (rd.int8, True, "IGMMA", 60)],
    ids=str,
)
@pytest.mark.sampled(3)
def test_machine_code_for_tf32_and_int8(dtype, by_columns, opcode, most):
    a = np.empty((4096, 4096), dtype)
    plan = rd.ops.matmul.plan(a, a.T if by_columns else a, tf32=True)
    assert "C75" not in plan.log
    assert "0 bytes spill stores" in plan.log
    assert "UTMASTG" in opcodes(sass(plan))
    step = min((loop for loop in loops(sass(plan)) if loop[opcode]), key=lambda loop: loop.total())
    assert step[opcode] == 4
    assert step.total() < most


def test_torch_tensors_come_back_as_torch_tensors():
    import torch

    a, b = torch.ones(3, 16, dtype=torch.bfloat16), torch.ones(16, 8, dtype=torch.bfloat16)
    assert torch.equal(rd.ops.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    ("a", "b", "kind", "saying"),
    [
        (small(4, 8), small(9, 4), ValueError, r"\(4, 8\) and \(9, 4\)"),
        (small(8), small(8, 4), ValueError, "shapes"),
        (small(2, 4, 8), small(3, 8, 4), ValueError, "shape mismatch"),
        (small(4, 8), small(8, 4, dtype=rd.float16), TypeError, "a is bfloat16, b is float16"),
        (small(4, 8, dtype=rd.int8), small(8, 4), TypeError, "or 8-bit integers, but a is int8, b is bfloat16"),
        (small(4, 8, dtype=np.float64), small(8, 4), TypeError, "a: element type float64"),
        ([[1.0]], small(1, 1), TypeError, "not list"),
        (rd.spec((4, 8), rd.bfloat16), small(8, 4), TypeError, "not run"),
    ],
)
def test_bad_arguments(a, b, kind, saying):
    with pytest.raises(kind, match=saying):
        rd.ops.matmul(a, b)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [640, 1536, 4096])
def test_machine_code(size):
    plan = rd.ops.matmul.plan(*[rd.spec((size, size), rd.bfloat16)] * 2)
    text = sass(plan)
    assert {"HGMMA", "UTMALDG", "UTMASTG"} <= set(opcodes(text))
    assert "USETMAXREG" in text or size == 640
    assert "C75" not in plan.log
    assert "0 bytes spill stores" in plan.log
    with_products = [loop for loop in loops(text) if loop["HGMMA"]]
    step = min(with_products, key=lambda loop: loop.total())
    doubled = 2 if size == 640 else 1  # a small tile's step sums twice as much
    assert step["HGMMA"] == 4 * doubled
    assert step.total() < 80 * doubled


def test_large_products_share_loads_across_a_cluster():
    report = rd.ops.matmul.plan(*[rd.spec((8192, 8192), rd.bfloat16)] * 2).report()
    assert ("a+b", 4, True) in [(x["name"], x["depth"], x["multicast"]) for x in report["channels"]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (1000, 1528, 712), (4097, 2049, 1027), (33, 8200, 515)])
def test_error_is_within_half_again_of_cublas(m, n, k, dtype, record_property):
    import torch

    a, b = (torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in ((m, k), (k, n)))
    want = a.double() @ b.double()
    ours, theirs = (float((c - want).norm()) for c in (rd.ops.matmul(a, b), a @ b))
    record_property("error_ratio", ours / theirs)
    assert ours <= 1.5 * theirs


@pytest.mark.gpu
def test_calls_that_differ_only_in_strides_type_or_alignment():
    import torch

    memory = torch.randint(-2, 3, (64 * 64 + 8,), device="cuda").bfloat16()
    plain, shifted = memory[:-8].view(64, 64), memory[1:-7].view(64, 64)
    for a in (plain, plain, plain.T, shifted, plain.half(), plain) * 2:
        assert torch.equal(rd.ops.matmul(a, a), a @ a)


@pytest.mark.parametrize("k", [16, 2048], ids=["whole", "split"])
def test_an_epilogue_may_invert_a_condition_on_the_batch(device, k):
    def first_is_triangular(x, n, i, j):
        return rd.where(~(n == 0) | (j <= i), x, 0.0)

    a, b = small(2, 8, k), small(k, 8, seed=1)
    c = device.call(rd.ops.matmul, a, b, epilogue=first_is_triangular, out_dtype=rd.float32)
    want = exact(a, b)
    np.testing.assert_array_equal(c, [np.tril(want[0]), want[1]])


@pytest.mark.parametrize("out_dtype", [rd.bfloat16, rd.float32], ids=str)
@pytest.mark.parametrize(("m", "n"), [(4096, 4100), (300, 1028), (512, 1024), (4096, 4096)])
@pytest.mark.sampled(8)
def test_block_scales_do_not_spill_whatever_the_result(m, n, out_dtype):
    a, b = np.zeros((m, 1024), rd.float8_e4m3), np.zeros((n, 1024), rd.float8_e4m3).T
    scales = {"a_scale": np.ones((m, 8), np.float32), "b_scale": np.ones((8, rd.cdiv(n, 128)), np.float32)}
    assert rd.ops.matmul.plan(a, b, **scales, out_dtype=out_dtype).report()["spilled_bytes"] == 0
