"""The ops, and a user's kernel, as torch's custom ops."""

import functools
import subprocess
import sys

import pytest
import torch

import raddle as rd
from raddle.ops import library


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    torch.compiler.reset()
    return request.param


@rd.kernel
def shifted(x, out, by, absent, *, N):
    for i in rd.parallel(rd.cdiv(x.shape[0], N)):
        out[rd.span(i * N, N)] = x[rd.span(i * N, N)] + by


SHIFTED = rd.custom_op("tests::shifted", shifted, rd.spec(8, rd.float32), rd.spec(8, rd.float32), 1.0, None, N=64)


def near(b, h, i, j, reach):
    return i - j < reach[h]


def doubled(x, i, j):
    return 2 * x


def calls(where, length=20, seed=0):
    """For each custom op, a function that uses it, and arguments."""
    chance = torch.Generator().manual_seed(seed)

    def normal(*shape, dtype=torch.bfloat16):
        return (torch.randn(shape, generator=chance) / 4).to(where, dtype)

    def integers(*numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=where)

    def by_hand(x):
        SHIFTED(x, out := torch.empty_like(x), 2.5, None)
        return out

    def variant(q, k, v, reach, scale):
        options = {"window": (30, None), "mask_mod": near, "tables": (reach,), "k_scale": scale, "v_scale": 0.5}
        return rd.ops.attention(q, k, v, causal=True, return_lse=True, **options)

    def pooled(q, g, pool, slots):
        return rd.ops.gated_delta_rule(q, q, q, -g.abs(), g.sigmoid(), pool, slots=slots)

    q, gate, f = normal(2, length, 2, 32), normal(2, length, 2), torch.float32
    cache = [normal(2, 64, 2, 32), normal(2, 64, 2, 32), q, -q, integers(3, 0)]
    return {
        "matmul": (
            lambda a, b: rd.ops.matmul(a, b, epilogue=doubled, out_dtype=f),
            [normal(length, 16), normal(16, 8)],
        ),
        "attention": (variant, [q, -q, normal(2, length, 2, 16), integers(5, 9), normal(2, dtype=f).abs()]),
        "append_to_cache": (lambda *given: rd.ops.append_to_cache(*given), cache),
        "gated_delta_rule": (lambda q, g: rd.ops.gated_delta_rule(q, q, q, -g.abs(), g, snapshots=2), [q, gate]),
        "gated_delta_rule_": (pooled, [q[:, :3], gate[:, :3], normal(4, 2, 32, 32, dtype=f), integers(3, 1)]),
        "causal_conv": (lambda *given: rd.ops.causal_conv(*given, silu=True), [q[:, :, 0], normal(32, 4)]),
        "causal_conv_": (
            lambda x, weight, pool, slots: rd.ops.causal_conv(x, weight, state=pool, slots=slots),
            [q[:, :, 0], normal(32, 4), normal(4, 3, 32), integers(3, 1)],
        ),
        "shifted": (by_hand, [normal(length, dtype=f)]),
    }


def agrees(function, other, given):
    """In results, and in what becomes of the arguments."""
    first, second = ([x.clone() for x in given] for _ in range(2))
    torch.testing.assert_close((function(*first), first), (other(*second), second), rtol=0, atol=0)


def custom_calls(function, *given):
    """The custom ops that it runs when compiled, each with its arguments."""
    seen = []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            seen.extend([(op, arguments)] * (op.namespace != "aten"))
            return op(*arguments, **keywords or {})

    def watched(graph, _):
        def run(*inputs):
            with Watching():
                return graph(*inputs)

        return run

    torch.compile(function, backend=watched, fullgraph=True)(*given)
    return seen


@pytest.mark.parametrize("name", calls("cpu"))
@pytest.mark.sampled(3)
def test_opcheck(where, name):
    function, given = calls(where)[name]
    ((op, arguments),) = custom_calls(function, *given)
    assert op.name().endswith(f"::{name}")
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("name", library.DIFFERENTIABLE)
@pytest.mark.sampled(3)
def test_opcheck_with_gradients(where, name):
    q, gate = calls(where)["gated_delta_rule"][1]
    given = {"matmul": (q, q.mT), "attention": (q, -q, q * q), "gated_delta_rule": (q, -q, q * q, -gate.abs(), gate)}
    given["causal_conv"] = calls(where)["causal_conv"][1]
    leaves = tuple(x.contiguous().detach().requires_grad_() for x in given[name])
    assert set(torch.library.opcheck(library.OPS[name].custom, leaves).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", calls("cpu"))
@pytest.mark.sampled(3)
def test_under_torch_compile_with_sizes_that_change(where, name):
    function = calls(where)[name][0]
    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, backend="inductor" if where == "cuda" else "aot_eager"
    )
    agrees(compiled, function, calls(where)[name][1])
    with torch.compiler.set_stance("fail_on_recompile"):
        agrees(compiled, function, calls(where, 37)[name][1])


def test_compiled_code_tells_functions_from_one_factory_apart(where):
    def times(factor):
        return lambda x, i, j: x * factor

    compiled = torch.compile(lambda a, f: rd.ops.matmul(a, a.T, epilogue=f), fullgraph=True, backend="aot_eager")
    a = torch.ones(1, 8, dtype=torch.bfloat16, device=where)
    assert [compiled(a, f).item() for f in (times(1.0), times(5.0))] == [8, 40]


def test_compiled_code_tells_a_wrapper_from_what_it_wraps(where):
    def twice(f):
        return functools.wraps(f)(lambda x, i, j: 2 * f(x, i, j))

    compiled = torch.compile(lambda a, f: rd.ops.matmul(a, a.T, epilogue=f), fullgraph=True, backend="eager")
    a, f = torch.ones(1, 8, dtype=torch.bfloat16, device=where), doubled
    assert [compiled(a, f := twice(f)).item() for _ in range(2)] == [32, 64]


@pytest.mark.long
def test_the_first_use_may_be_under_torch_compile(where):
    program = f"""import torch, raddle as rd
a = torch.ones(8, 16, dtype=torch.float16, device="{where}")
print(torch.compile(lambda a: rd.ops.matmul(a, a.T), fullgraph=True, backend="eager")(a).sum().item())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1024.0\n"


def test_torch_ops_have_the_ops_defaults(where):
    q = calls(where)["attention"][1][0]
    out, lse = torch.ops.raddle.attention(q, q, q, True, window_left=3)
    assert torch.equal(out, rd.ops.attention(q, q, q, True, window=(3, None)))
    assert lse.numel() == 0
    assert torch.ops.raddle.matmul(q[0, 0], q[0, 0].T, out_dtype="float32").dtype == torch.float32
    stems = {name.rstrip("_").removesuffix("_backward").removesuffix("_out") for name in library.OPS}
    assert stems == {*rd.ops.__all__, "rotate", "combine", "attention_term"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", calls("cpu"))
def test_a_cuda_graph_replays_on_new_inputs(name):
    function, held = calls("cuda")[name]
    function(*held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        results = function(*held)

    def replayed(*given):
        torch._foreach_copy_(held, given)
        graph.replay()
        torch._foreach_copy_(given, held)
        return results

    for seed in 1, 2:
        agrees(replayed, function, calls("cuda", seed=seed)[name][1])


@pytest.mark.gpu
def test_under_torch_compiles_own_cuda_graphs():
    function = calls("cuda")["attention"][0]
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        agrees(compiled, function, calls("cuda", seed=seed)["attention"][1])


@pytest.mark.parametrize("name", calls("cpu"))
@pytest.mark.sampled(3)
def test_torch_compile_is_not_shown_the_table_of_modules(where, name, monkeypatch):
    """It would go through `sys.modules`, and fail whenever something is imported meanwhile."""
    from torch._dynamo.variables.builder import VariableBuilder

    seen, wrap = [], VariableBuilder.__call__
    monkeypatch.setattr(VariableBuilder, "__call__", lambda builder, x: seen.append(x) or wrap(builder, x))
    function, given = calls(where)[name]
    assert custom_calls(function, *given)
    assert seen and not any(x is sys.modules for x in seen)
