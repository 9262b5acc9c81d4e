"""Plain attention: its results against float64, and its machine code. test_variants.py has the options."""

import numpy as np
import pytest
from softmax import exact
from support import error, loops, normal, opcodes, sass

import raddle as rd


def check(device, q, k, v, tolerance=4e-3, **options):
    """Checks the output and the log-sum-exp against the exact ones."""
    out, lse = device.call(rd.ops.attention, q, k, v, return_lse=True, **options)
    want, want_lse = exact(q, k, v, **options)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert error(out, want) < tolerance
    np.testing.assert_allclose(lse, want_lse, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.sampled(6)
def test_any_lengths(device, dim, causal):
    for queries, keys in (1, 1), (63, 63), (129, 129), (256, 256), (1, 500), (300, 70), (200, 450), (5, 0), (0, 5):
        check(device, normal(2, queries, 2, dim), *normal(2, 2, keys, 2, dim), causal=causal)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_grouped_heads_in_float16(device, key_heads):
    q, (k, v) = normal(1, 200, 6, 128, dtype=rd.float16), normal(2, 1, 260, key_heads, 128, dtype=rd.float16)
    check(device, q, k, v, tolerance=6e-4, causal=True)


@pytest.mark.parametrize("length", [1, 63, 129, 1000])
def test_slices_of_a_packed_tensor(device, length):
    packed = normal(1, length, 3, 2, 128)
    check(device, packed[:, :, 0], packed[:, :, 1], packed[:, :, 2], causal=True)


def test_heads_before_length_and_a_broadcast_batch(device):
    q, k, v = normal(3, 2, 3, 140, 128).swapaxes(2, 3)
    check(device, q, np.broadcast_to(k[:1], k.shape), v)


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("odd", range(3))
@pytest.mark.sampled(3)
def test_an_array_that_the_copy_engine_cannot_address(device, odd):
    inputs = list(normal(3, 1, 200, 2, 128))
    inputs[odd] = normal(1, 200, 2, 131)[..., 1:129]
    check(device, *inputs, causal=True)
    assert "ordinary loads" in rd.ops.attention.plan(*inputs, True, return_lse=True).report()["slow_paths"][0]


@pytest.mark.parametrize("scale", [0.0, -0.2, 3.0])
def test_any_scale(device, scale):
    check(device, *normal(3, 1, 300, 1, 128), scale=scale, causal=True)


def test_scores_that_keep_growing(device):
    q, k, v = normal(3, 1, 600, 1, 128)
    k = (k * np.linspace(30, 0.1, 600)[:, None, None]).astype(rd.bfloat16)
    check(device, q, k, v)


@pytest.mark.parametrize(
    ("shapes", "options", "saying"),
    [
        ([(1, 8, 3, 64), (1, 8, 2, 64), (1, 8, 2, 64)], {}, "3 query heads must be a multiple of the 2"),
        ([(1, 8, 2, 1024)] * 3, {}, "from 1 to 576, not 1024"),
        ([(8, 2, 64)] * 3, {}, r"\[batch, length, heads, dim\]"),
        ([(1, 8, 2, 64), (1, 8, 2, 64), (1, 9, 2, 64)], {}, "k and v must have one shape"),
        ([(1, 8, 2, 64)] * 3, {"scale": np.inf}, "finite"),
    ],
)
def test_bad_arguments(shapes, options, saying):
    with pytest.raises(ValueError, match=saying):
        rd.ops.attention(*(normal(*shape) for shape in shapes), **options)


# The plan and the machine code.


def plan_for(dim, causal, length=4096):
    """The main kernel's plan for 4 sequences of 16 heads."""
    return rd.ops.attention.plan(*[rd.spec((4, length, 16, dim), rd.bfloat16)] * 3, causal)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.sampled(3)
def test_machine_code(dim, causal):
    plan = plan_for(dim, causal)
    assert {"HGMMA", "UTMALDG", "USETMAXREG"} <= set(opcodes(sass(plan)))
    assert "C75" not in plan.log
    assert "0 bytes spill stores" in plan.log


def test_the_inner_loop_has_no_spare_arithmetic():
    with_products = [loop for loop in loops(sass(plan_for(128, True))) if loop["HGMMA"]]
    step = min(with_products, key=lambda loop: loop.total())
    most = {"HGMMA": 16, "MUFU": 66, "FFMA": 68, "FMNMX": 68, "FADD": 66, "F2FP": 32, "FMUL": 70}
    assert {name: step[name] for name in most if not 0 < step[name] <= most[name]} == {}


def test_the_next_scores_are_issued_with_this_steps_values():
    rows = [row for row in plan_for(128, True).report()["stages"] if row["role"] == "math"]
    actions = [(row["stage"], row["action"].split()[0]) for row in rows]
    of_products = [(stage, verb) for stage, verb in actions if verb in ("issue", "await")]
    assert of_products == [(0, "issue"), (1, "issue"), (0, "await"), (1, "await")]


def test_a_new_length_compiles_nothing():
    assert len({id(plan_for(128, True, length).binary) for length in (4096, 777, 1)}) == 1


# On a GPU.


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_error_is_within_half_again_of_cudnn(dim, causal, record_property):
    import torch

    from raddle.cli import bench

    for length in 63, 1000, 4096:
        inputs = [bench.normal(2, length, 4, dim) * scale for scale in (4, 1, 1)]
        theirs = [x.transpose(1, 2) for x in inputs]
        want = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in theirs), is_causal=causal)
        ours = float((rd.ops.attention(*inputs, causal).transpose(1, 2) - want).norm())
        peers = float((bench.cudnn_attention(*theirs, causal) - want).norm())
        record_property("error_ratio", ours / peers)
        assert ours <= 1.5 * peers


@pytest.mark.gpu
def test_repeats_give_the_same_bits():
    import torch

    q, k, v = torch.randn(3, 4, 2000, 16, 128, device="cuda").bfloat16()
    first = rd.ops.attention(q, k, v, True)
    assert all(torch.equal(rd.ops.attention(q, k, v, True), first) for _ in range(200))


def test_an_unknown_keyword_is_refused_in_the_ops_name():
    x = rd.spec((1, 128, 2, 64), rd.bfloat16)
    with pytest.raises(TypeError, match="attention: got an unexpected keyword argument 'casual'"):
        rd.ops.attention.plan(x, x, x, casual=True)
