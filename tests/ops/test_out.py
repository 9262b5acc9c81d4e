"""`out=`: the caller's own array for an op's main result."""

import functools

import numpy as np
import pytest
import torch
from delta_rule import inputs, recurrence
from emulator import driver
from softmax import exact
from support import Emulator, blank, error, normal

import raddle as rd
from raddle.ops import library


def product(m, k, n, *batch):
    a, b = normal(*batch, m, k), normal(k, n)
    return rd.ops.matmul, (a, b), {}, np.float64(a) @ np.float64(b)


def attending(queries, keys, **options):
    batch = () if "offsets" in options else (2,)
    given = normal(*batch, queries, 4, 32), normal(2, keys, 2, 32, seed=1), normal(2, keys, 2, 32, seed=2)
    return rd.ops.attention, given, options, exact(*given, **options)[0]


def delta(length, used, dtype=rd.bfloat16):
    *given, state = inputs(length, dtype, batch=1, dims=(32, 32))
    want = np.zeros(given[2].shape)
    want[:, :used] = recurrence(*(x[:, :used] for x in given), state)[0]
    return rd.ops.gated_delta_rule, (*given, state, np.int32([0, used])), {}, want


CASES = {
    "matmul": lambda: product(136, 32, 40),
    "split-matmul": lambda: product(3, 2048, 40),
    "batched-matmul": lambda: product(20, 32, 24, 2),
    "attention": lambda: attending(40, 40, causal=True),
    "decoding": lambda: attending(5, 600, offsets=np.int32([0, 1, 3]), lengths=np.int32([600, 9])),
    "delta-steps": lambda: delta(6, 4),
    "delta-chunks": lambda: delta(50, 30),
    "delta-float16": lambda: delta(50, 30, rd.float16),
}
# Each gives a larger array, and the part of it that has this shape.
LAYOUTS = {
    "every-other-row": lambda shape: ((*shape[:-2], 2 * shape[-2], shape[-1] + 8), np.s_[..., ::2, : shape[-1]]),
    "misaligned": lambda shape: ((*shape[:-1], shape[-1] + 3), np.s_[..., 1:-2]),
    "every-other-column": lambda shape: ((*shape[:-1], 2 * shape[-1]), np.s_[..., ::2]),
}


def main(results):
    return results[0] if isinstance(results, tuple) else results


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(13)
def test_a_strided_out_is_filled_and_nothing_around_it(device, name, layout):
    op, arguments, options, want = CASES[name]()
    shape, part = LAYOUTS[layout](want.shape)

    def into(whole, out, *arguments, **options):
        assert main(op(*arguments, **options, out=out)) is out
        return whole

    whole = blank(*shape, dtype=arguments[0].dtype)
    got = device.call(into, whole, whole[part], *arguments, **options).copy()
    assert error(got[part], want) < 8e-3
    got[part] = 77
    assert (got == 77).all()


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axes", [(-1, -2), (0, -2)], ids=str)
@pytest.mark.long
def test_its_axes_may_lie_in_any_order(device, name, axes):
    op, arguments, options, want = CASES[name]()
    out = blank(*want.swapaxes(*axes).shape, dtype=arguments[0].dtype).swapaxes(*axes)
    assert error(main(device.call(op, *arguments, **options, out=out)), want) < 8e-3


@pytest.mark.parametrize("machine", ["virgo", "hexagon"])
@pytest.mark.long
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_on_other_chips(machine):
    a, whole = np.float16(normal(20, 32)), blank(20, 24, dtype=rd.float16)
    out = whole[:, 2:22]
    assert rd.ops.matmul.run(a, a.T, machine=machine, port="host", out=out) is out
    assert error(out, np.float64(a) @ np.float64(a).T) < 1e-3
    assert (whole[:, :2] == 77).all() and (whole[:, 22:] == 77).all()


@pytest.mark.parametrize("name", CASES)
def test_out_takes_the_place_of_one_array_and_adds_no_launch(name):
    op, arguments, options, want = CASES[name]()
    out = np.empty(want.shape, arguments[0].dtype)
    without, given = (op._recipe(arguments, options | more).recipe for more in ({}, {"out": out}))
    assert [x.kernel for x in given.launches] == [x.kernel for x in without.launches]
    assert len(given.views) == len(without.views)  # `out` is one of the inputs, and one array fewer is made


def test_the_new_lengths_of_a_cache(device):
    def into(whole, out, *arguments):
        assert rd.ops.append_to_cache(*arguments, out=out) is out
        return whole

    new, whole = normal(2, 3, 1, 8), blank(4, dtype=np.int32)
    got = device.call(into, whole, whole[::2], normal(2, 16, 1, 8), normal(2, 16, 1, 8), new, new, np.int32([5, 0]))
    assert got.tolist() == [8, 77, 3, 77]


@pytest.mark.parametrize("name", ["matmul", "attention", "delta-steps"])
def test_an_out_that_does_not_suit_is_refused(name):
    op, arguments, options, want = CASES[name]()
    for out, saying in [
        (blank(*want.shape[1:], dtype=rd.bfloat16), "out must have the result's shape"),
        (blank(*want.shape), "out must have the result's type bfloat16, not float32"),
        (np.broadcast_to(blank(1, dtype=rd.bfloat16), want.shape), "out is written, so its elements must not share"),
        (Emulator().tensors([blank(*want.shape, dtype=rd.bfloat16)])[0][0], "out is on GPU"),
        ([0.0], "out: expected a numpy, torch or CuPy array"),
        (0, "out must be an array, not int"),
    ]:
        with pytest.raises((TypeError, ValueError), match=saying), driver.installed():
            op(*arguments, **options, out=out)
        assert not isinstance(out, np.ndarray) or (out == 77).all()


def test_an_overlap_is_refused_even_after_a_call_without_one(device):
    def twice(memory, a, b, apart, overlapping):
        rd.ops.matmul(a, b, out=apart)
        with pytest.raises(ValueError, match="out is written, so it must not overlap a"):
            rd.ops.matmul(a, b, out=overlapping)
        return memory

    memory = np.ones((40, 16), rd.bfloat16)
    got = device.call(twice, memory, memory[:16], np.ones((16, 16), rd.bfloat16), memory[24:], memory[8:24])
    assert (got[:24] == 1).all() and (got[24:] == 16).all()


def test_new_sizes_are_filled_and_checked_as_the_first_was(device):
    b = normal(32, 40)
    for rows in range(130, 135):
        a = normal(rows, 32)
        got = device.call(rd.ops.matmul, a, b, out=blank(rows, 40, dtype=rd.bfloat16))
        assert error(got, np.float64(a) @ np.float64(b)) < 4e-3
    with pytest.raises(ValueError, match=r"out must have the result's shape \(136, 40\), not \(135, 40\)"):
        device.call(rd.ops.matmul, normal(136, 32), b, out=blank(135, 40, dtype=rd.bfloat16))


def test_a_refused_out_leaves_what_an_op_updates():
    cache, new, lengths = np.zeros((2, 1, 16, 1, 8), rd.float16), np.ones((1, 1, 1, 8), rd.float16), np.int32([0])
    with pytest.raises(ValueError, match="out is written, so it must not overlap lengths"):
        rd.ops.append_to_cache(*cache, new, new, lengths, out=lengths)
    assert not cache.any()


# Under torch.


def torch_calls():
    """For each custom op that takes `out`: a function of that and more tensors, and those others."""
    q, gate = (torch.randn(2, 3, 2, 32) / 6).bfloat16(), -torch.rand(2, 3, 2)

    def integers(*numbers):
        return torch.tensor(numbers, dtype=torch.int32)

    def pooled(out, q, g, pool, slots):
        return rd.ops.gated_delta_rule(q, q, q, g, -g, pool, slots=slots, out=out)

    return {
        "matmul_out": (lambda out, q: (rd.ops.matmul(q, q.mT, out=out),), [q]),
        "attention_out": (lambda out, q: rd.ops.attention(q, q, q, True, return_lse=True, out=out), [q]),
        "append_to_cache_out": (
            lambda out, *given: (rd.ops.append_to_cache(*given, out=out),),
            [q.repeat(1, 2, 1, 1), q.repeat(1, 2, 1, 1), -q, q * 2, integers(3, 1)],
        ),
        "gated_delta_rule_out": (lambda out, q, g: rd.ops.gated_delta_rule(q, q, q, g, -g, out=out), [q, gate]),
        "gated_delta_rule_out_": (pooled, [q, gate, torch.randn(3, 2, 32, 32), integers(2, 0)]),
    }


each_op = pytest.mark.parametrize("name", torch_calls())
same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def clones(tensors):
    return [x.clone() for x in tensors]


@each_op
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.sampled(10)
def test_under_torch_compile(where, name, backend):
    torch.compiler.reset()
    function, given = torch_calls()[name]
    want = function(None, *(after := clones(given)))
    out = torch.zeros_like(want[0].repeat_interleave(2, 0))[::2]
    got = torch.compile(function, fullgraph=True, backend=backend)(out, *given)
    assert got[0] is out
    same((got, given), (want, after))


@each_op
@pytest.mark.long
def test_inductor_hands_over_the_callers_own_memory(where, name, monkeypatch):
    torch.compiler.reset()
    function, given = torch_calls()[name]
    out, op, seen = torch.zeros_like(function(None, *clones(given))[0]), library.OPS[name].op, []
    original = op._eagerly

    def watched(arguments, options):
        seen.append(options["out"].data_ptr())
        return original(arguments, options)

    monkeypatch.setattr(op, "_eagerly", watched)
    torch.compile(function, fullgraph=True)(out, *given)
    assert seen == [out.data_ptr()]


@each_op
@pytest.mark.sampled(4)
def test_under_vmap(where, name):
    function, given = torch_calls()[name]
    samples = [torch.stack([x, x.flip(0)]) for x in given]
    want = torch.stack([function(None, *clones(sample))[0] for sample in zip(*samples)])
    out = torch.zeros_like(want.transpose(0, 1), memory_format=torch.contiguous_format)  # its samples are not first
    got = torch.vmap(function, in_dims=(1, *[0] * len(given)))(out, *samples)
    same((got[0], out.transpose(0, 1)), (want, want))
    with pytest.raises(ValueError, match=r"writes out, so torch\.vmap must map that too"):
        torch.vmap(functools.partial(function, out[:, 0]))(*samples)


def test_it_is_refused_while_autograd_records(where):
    a, out = torch.ones(8, 8).half(), torch.zeros(8, 8).half()
    trained = a.clone().requires_grad_()
    for operand, result in (trained, out), (a, out.clone().requires_grad_()):
        with pytest.raises(RuntimeError, match="matmul has no gradients with out="):
            rd.ops.matmul(operand, a, out=result)
        assert not result.any()
    with pytest.raises(RuntimeError, match="matmul has no gradients with out="):
        torch.func.grad(lambda x: rd.ops.matmul(x, a, out=out).sum())(a)
    with torch.no_grad():
        assert rd.ops.matmul(trained, a, out=out) is out
    assert (out == 8).all()
    assert rd.ops.matmul(trained, a, out=None).requires_grad


def test_autograd_notices_that_a_saved_tensor_was_overwritten(where):
    for rows in 8, 7, 6, 5:  # on a GPU, a template serves the last sizes
        a, b = torch.ones(rows, 8).half(), torch.ones(8, 8).half()
        out = rd.ops.matmul(a, b, out=torch.empty_like(a))
        loss = (a.clone().requires_grad_() * out).sum()
        rd.ops.matmul(a, -b, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.long
def test_autocast_leaves_a_call_with_out_alone(where):
    a = torch.full((8, 8), 1 + 2**-10)
    with torch.autocast(where, torch.bfloat16):
        out = rd.ops.matmul(a, torch.eye(8), out=torch.empty(8, 8))
    assert torch.equal(out, a)


RELEASED = {
    "matmul": "a b a_scale a_scale_number b_scale b_scale_number epilogue tables out_dtype tf32 machine",
    "append_to_cache": "k_cache v_cache k v lengths pages k_scale k_scale_number v_scale v_scale_number check machine",
}


def test_released_custom_ops_keep_the_places_of_their_arguments():
    for name, op in library.OPS.items():
        names = [argument.name for argument in op.custom._schema.arguments]
        released = RELEASED.get(name, "").split()
        assert names[: len(released)] == released
        assert ("out" in names) == ("_out" in name or name in ("attention_backward", "attention_term_backward"))


@pytest.mark.gpu
@each_op
def test_a_cuda_graph_writes_it_on_each_replay(name):
    with torch.device("cuda"):
        (function, held), (_, fresh) = torch_calls()[name], torch_calls()[name]
    out = function(None, *held)[0]
    function(out, *held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        function(out, *held)
    torch._foreach_copy_(held, fresh)
    out.zero_()
    graph.replay()
    same(out, function(None, *fresh)[0])
