"""Autograd: matmul's gradients, and all the ops' under autocast, compilation, checkpointing and several processes."""

import os
import re
import runpy
import socket
import subprocess
import sys

import pytest
import torch
from support import ROOT
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import raddle as rd
from raddle.compat import fla, flash_attn, sdpa

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    weights = torch.arange(out.numel()).view(out.shape) % 5 - 2
    return torch.autograd.grad(out, leaves, weights.to(out.dtype))


def apart(got, want):
    return max(float((a.double() - b).norm() / b.double().norm()) for a, b in zip(got, want, strict=True))


def silu(x, i, j, bias):
    x = x + bias[j]
    return x * rd.sigmoid(x)


@pytest.mark.parametrize(
    "shapes",
    [((70, 40), (40, 33)), ((3, 20, 40), (40, 24)), ((2, 1, 20, 40), (3, 40, 24)), ((20, 40), (2, 40, 8))],
    ids=str,
)
def test_matmul(where, shapes):
    a, b = (torch.randn(shape).bfloat16() for shape in shapes)
    assert apart(gradients(rd.ops.matmul, a, b), gradients(torch.matmul, a.double(), b.double())) < 4e-3


def test_matmul_through_its_scales_and_epilogue(where):
    a, b, rows, bias = torch.randn(70, 40).half(), torch.randn(40, 33).half(), torch.rand(70, 1), torch.randn(33)
    options = {"a_scale": rows, "b_scale": 0.25, "epilogue": silu, "tables": (bias,), "out_dtype": torch.float32}
    want = gradients(lambda a, b: functional.silu(a @ b * rows / 4 + bias), a.double(), b.double())
    assert apart(gradients(lambda a, b: rd.ops.matmul(a, b, **options), a, b), want) < 1e-3
    with pytest.raises(NotImplementedError, match="no gradient for tables"):
        bias.requires_grad_()
        rd.ops.matmul(a, b, **options).sum().backward()


@pytest.mark.parametrize(("size", "scale", "weight"), [(100, 1e-3, 1e-2), (1e-2, 10.0, 1e3)])
def test_scales_do_not_take_a_gradient_out_of_float16s_range(where, size, scale, weight):
    a, b = (torch.randn(32, 64) * size).half(), (torch.randn(64, 32) * size).half()
    got = gradients(lambda a, b: rd.ops.matmul(a, b, a_scale=scale, b_scale=scale) * weight, a, b)
    assert apart(got, gradients(lambda a, b: a @ b * scale**2 * weight, a.double(), b.double())) < 5e-3


def test_autocast_leaves_integers_to_be_refused():
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(TypeError, match="int64"):
        rd.ops.matmul(torch.full((8, 8), 1001), torch.ones(8, 8, dtype=torch.int64))


def block(x, weights, g):
    """All three ops, with views between them."""
    q, k, v = rd.ops.matmul(x, weights).view(2, -1, 3, 2, 32).unbind(2)
    mixed = rd.ops.gated_delta_rule(q, k, v, -g.abs(), g, normalize_qk=True, beta_sigmoid=1)[0]
    return rd.ops.attention(q, k, mixed, causal=True, softcap=9.0, deterministic=True).flatten(2)


def given(length=40, dtype=torch.bfloat16):
    return torch.randn(2, length, 16).to(dtype), (torch.randn(16, 192) / 4).to(dtype), torch.randn(2, length, 2)


@pytest.mark.long
def test_under_torch_compile_with_sizes_that_change(where):
    torch.compiler.reset()
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="inductor" if where == "cuda" else "aot_eager"
    )
    for inputs in given(), given(72):
        assert apart(gradients(compiled, *inputs), gradients(block, *inputs)) < 5e-3


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.long
def test_under_checkpointing(where, reentrant):
    inputs = [x.requires_grad_() for x in given()]
    checkpoint(block, *inputs, use_reentrant=reentrant).sum().backward()
    assert apart([x.grad for x in inputs], torch.autograd.grad(block(*inputs).sum(), inputs)) == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.long
def test_under_autocast(where, compiled):
    def mixed(*inputs):
        with torch.autocast(where, torch.bfloat16):
            return block(*inputs)

    torch.compiler.reset()
    x, weights, g = given(dtype=torch.float32)
    got = gradients(torch.compile(mixed, fullgraph=True, backend="aot_eager") if compiled else mixed, x, weights, g)
    assert {each.dtype for each in got} == {torch.float32}
    assert apart(got, gradients(block, x.bfloat16(), weights.bfloat16(), g)) < 5e-3


@pytest.mark.long
def test_the_drop_ins(where):
    q, k, v = torch.randn(3, 2, 50, 2, 64).half()
    ends, g, beta = torch.tensor([0, 50, 100], dtype=torch.int32), -torch.rand(2, 50, 2), torch.rand(2, 50, 2)

    def through(function):
        return lambda *given: function(*(x.transpose(1, 2) for x in given), is_causal=True).transpose(1, 2)

    def packed(*given):
        return flash_attn.flash_attn_varlen_func(*(x.flatten(0, 1) for x in given), ends, ends, causal=True).view(
            q.shape
        )

    want = gradients(through(functional.scaled_dot_product_attention), q.double(), k.double(), v.double())
    dense = through(sdpa.scaled_dot_product_attention), lambda *given: flash_attn.flash_attn_func(*given, causal=True)
    assert max(apart(gradients(function, q, k, v), want) for function in (*dense, packed)) < 1e-3
    want = gradients(lambda *given: rd.ops.gated_delta_rule(*given, normalize_qk=True)[0], q, k, v, g, beta)
    got = gradients(
        lambda *given: fla.chunk_gated_delta_rule(*given, use_qk_l2norm_in_kernel=True)[0], q, k, v, g, beta
    )
    assert apart(got, want) == 0


@pytest.mark.long
def test_a_hybrid_model_learns_as_with_torchs_own_code(where):
    script = runpy.run_path(str(ROOT / "benchmarks" / "training.py"))
    sizes = {"steps": 6, "batch": 1, "length": 128, "heads": 1, "kinds": "DA", "device": where}
    ours, theirs = (
        script["train"](script[f"{x}_attention"], script[f"{x}_delta_rule"], **sizes)[0] for x in ("raddle", "torch")
    )
    assert ours == pytest.approx(theirs, rel=5e-3)
    assert ours[-1] < ours[0] - 0.5


@pytest.mark.long
def test_a_sequence_split_over_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    script = ROOT / "examples" / "distributed" / "split_sequence.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    differences = re.findall(r"\d\.\de-\d\d", subprocess.check_output(command, text=True, env=environment, timeout=200))
    assert len(differences) == 4 and max(map(float, differences)) < 0.01
