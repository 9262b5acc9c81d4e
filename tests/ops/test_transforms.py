"""The ops and plain kernels under `torch.vmap`, under the transforms of `torch.func`, and in forward mode."""

from typing import NamedTuple

import pytest
import torch
from torch.autograd import forward_ad

import raddle as rd
from raddle.api.arguments import fingerprint
from raddle.api.kernel import Kernel
from raddle.language.reads import Reads
from raddle.ops import library, likeness

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
NO_FORWARD_MODE = "no forward-mode derivative"


@rd.kernel
def double(x, out):
    for i in rd.parallel(rd.cdiv(x.shape[0], 64)):
        out[rd.span(i * 64, 64)] = 2 * x[rd.span(i * 64, 64)]


DOUBLE = rd.custom_op("tests::double", double, rd.spec(8, rd.float32), rd.spec(8, rd.float32))


def doubled(x, by=double):
    by(x, out := torch.empty_like(x))
    return out


def normal(*shape):
    return (torch.randn(shape) / 4).bfloat16()


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def plus_row(x, b, i, j, table):
    return x + table[j] * b


def after_own_sequence(b, h, i, j):
    return j >= b


def delta_rule(x, y, **options):
    return rd.ops.gated_delta_rule(x, y, x, -y[..., 0].abs(), x[..., 1].sigmoid(), **options)


def packed(x, y):
    ends = torch.tensor([0, 5, 20], dtype=torch.int32, device=x.device)
    return rd.ops.attention(*(each.flatten(0, 1) for each in (x, y, y)), offsets=ends, key_offsets=ends)


# Each takes two arrays of SHAPE, and returns one.
SHAPE = 2, 12, 2, 32
OPS = {
    "matmul": lambda x, y: rd.ops.matmul(x.flatten(2), y[0].flatten(1).T),
    "attention": lambda x, y: rd.ops.attention(x, y, y, causal=True),
    "gated_delta_rule": lambda x, y: delta_rule(x, y)[0],
}
VARIANTS = {
    "epilogue": lambda x, y: rd.ops.matmul(x[:, :, 0], y[0, :, 0].T, epilogue=plus_row, tables=(y[1, 0, 0].detach(),)),
    "mask_mod": lambda x, y: rd.ops.attention(x, y, y, mask_mod=after_own_sequence),
    "sinks": lambda x, y: rd.ops.attention(x, y, y, sinks=x[0, 0, :, 0], return_lse=True)[1],
    "packed": packed,
    "final state": lambda x, y: delta_rule(x, y, state=x[:, 0, :, :, None] * y[:, 0, :, None])[1],
    "a_log": lambda x, y: delta_rule(x, y, a_log=y[0, 0, :, 0])[0],
    "shared keys": lambda x, y: rd.ops.gated_delta_rule(y[:1], y[:1], x, -x[..., 0].abs(), x[..., 1].sigmoid())[0],
}
ALL = OPS | VARIANTS


def cases(*quick):
    """Each compiles several kernels, so most are long: on the CPU all but these, and on a GPU the other variants."""
    on_cpu = [pytest.param("cpu", name, marks=() if name in quick else pytest.mark.long) for name in ALL]
    gpu, gpu_and_long = [pytest.mark.gpu], [pytest.mark.gpu, pytest.mark.long]
    on_gpu = [pytest.param("cuda", name, marks=gpu if name in (*OPS, *quick) else gpu_and_long) for name in ALL]
    return pytest.mark.parametrize(("where", "name"), on_cpu + on_gpu, indirect=["where"])


def agree(got, want):
    """A batch may be tiled otherwise than one sample, and so be rounded otherwise."""
    for mine, theirs in zip(*(x if isinstance(x, tuple) else [x] for x in (got, want)), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert (mine.double() - theirs.double()).norm() <= 1e-2 * theirs.double().norm()


def loss_of(function):
    return lambda *given: function(*given).float().square().sum()


def by_autograd(loss, *given):
    leaves = [x.detach().requires_grad_() for x in given]
    return torch.autograd.grad(loss(*leaves), leaves)


@cases(*OPS, "epilogue")
def test_vmap_gives_what_a_loop_gives(where, name):
    function, xs, ys = ALL[name], normal(3, *SHAPE), normal(3, *SHAPE)
    want = torch.stack([function(x, y) for x, y in zip(xs, ys)])
    agree(torch.vmap(function)(xs, ys), want)
    want = torch.stack([function(xs[0], y) for y in ys])
    agree(torch.vmap(function, in_dims=(None, 2))(xs[0], ys.movedim(0, 2)), want)


@cases("matmul", "attention")
def test_grad_gives_what_autograd_gives_and_composes_with_vmap(where, name):
    loss, xs, y = loss_of(ALL[name]), normal(2, *SHAPE), normal(*SHAPE)
    each = [by_autograd(loss, x, y) for x in xs]
    d_xs, d_ys = map(torch.stack, zip(*each))
    agree(torch.func.grad(loss, (0, 1))(xs[0], y), each[0])
    agree(torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(xs, y), (d_xs, d_ys))

    def total(xs, y):
        return torch.vmap(loss, (0, None))(xs, y).sum()

    agree(torch.func.grad(total, (0, 1))(xs, y), (d_xs, d_ys.sum(0)))
    agree(by_autograd(total, xs, y), (d_xs, d_ys.sum(0)))


@pytest.mark.parametrize("name", OPS)
def test_the_samples_of_a_plain_call_share_its_launches(name, monkeypatch):
    launched, xs = [], normal(5, *SHAPE)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_, **__: launched.append(kernel))
    torch.vmap(OPS[name])(xs, xs)
    assert len(launched) == 1


def test_vmap_within_vmap_and_over_no_samples(where):
    a, b = normal(3, 8, 16), normal(2, 16, 8)
    agree(torch.vmap(lambda a: torch.vmap(lambda b: rd.ops.matmul(a, b))(b))(a), a[:, None] @ b)
    assert torch.vmap(rd.ops.matmul, (0, None))(a[:0], b).shape == (0, 2, 8, 8)
    with pytest.raises(ValueError, match="must have shapes"):
        torch.vmap(rd.ops.matmul, (0, None))(a[0], b[0])


def test_jacrev_second_derivatives_and_functionalize(where):
    a, b = normal(8, 16), normal(16, 8)

    def curvature(function):
        return torch.func.grad(loss_of(torch.func.grad(loss_of(function))))

    for transform in torch.func.jacrev, curvature, torch.func.functionalize:
        agree(transform(rd.ops.matmul)(a, b), transform(torch.matmul)(a, b))
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        curvature(OPS["attention"])(normal(*SHAPE), normal(*SHAPE))


def test_transforms_inside_torch_compile_and_of_torch_ops(where):
    torch.compiler.reset()
    a, b = normal(3, 8, 16), normal(16, 8)

    def per_sample(function):
        return torch.vmap(torch.func.grad(loss_of(function), 1), (0, None))

    want = per_sample(torch.matmul)(a, b)
    agree(torch.compile(per_sample(rd.ops.matmul), fullgraph=True, backend="aot_eager")(a, b), want)
    agree(per_sample(library.OPS["matmul"].custom)(a, b), want)


def test_in_place_under_vmap(where):
    caches, new = torch.zeros(2, 3, 1, 16, 1, 8).bfloat16(), normal(3, 1, 1, 1, 8)
    lengths, want = integers(0, 7, 15)[:, None], torch.zeros_like(caches)
    assert torch.vmap(rd.ops.append_to_cache)(*caches, new, new, lengths).tolist() == [[1], [8], [16]]
    want[:, [0, 1, 2], 0, [0, 7, 15]] = new[:, 0, 0]
    assert torch.equal(caches, want)
    with pytest.raises(ValueError, match=r"writes k_cache and v_cache, so torch\.vmap must map"):
        torch.vmap(rd.ops.append_to_cache, (None, None, 0, 0, 0))(*caches[:, 0], new, new, lengths)
    with pytest.raises(NotImplementedError, match="in place"):
        torch.vmap(rd.ops.append_to_cache)(*caches, new.requires_grad_(), new, lengths)


def test_a_pool_of_states_under_vmap(where):
    def step(x, pool):
        return delta_rule(x, x, state=pool, slots=integers(2, 0))

    xs, pools = normal(2, *SHAPE), torch.randn(2, 3, 2, 32, 32)
    want = tuple(map(torch.stack, zip(*map(step, xs, pools.clone()))))
    agree((torch.vmap(step)(xs, pools)[0], pools), want)


def in_dual_level(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("forward_mode", [in_dual_level, by_jvp])
def test_flash_attention_1672_a_tangent_is_refused_and_not_dropped(where, name, forward_mode):
    x, y = normal(*SHAPE), normal(*SHAPE)

    def residual(x):
        return x + OPS[name](x, y).sum()

    residual(x)  # the next call could take a short cut
    for function, given in (residual, x), (residual, x.clone().requires_grad_()), (torch.vmap(residual), x[None]):
        with pytest.raises(NotImplementedError, match=NO_FORWARD_MODE):
            forward_mode(function, given)


@pytest.mark.parametrize("forward_mode", [in_dual_level, by_jvp])
def test_a_tangent_is_refused_by_whatever_way_it_comes(where, forward_mode):
    a, cache, lengths = normal(8, 8), normal(2, 1, 16, 1, 8), integers(0)
    out = rd.ops.matmul(leaf := a.clone().requires_grad_(), a)
    ways = [
        lambda x: rd.ops.matmul(a[None], a, epilogue=plus_row, tables=(x[0],)),
        lambda x: library.OPS["matmul"].custom(x, a),
        lambda x: rd.ops.append_to_cache(*cache, x[None, :, None], a[None, :, None], lengths),
        lambda x: torch.autograd.grad(out, leaf, x, retain_graph=True),
        torch.func.grad(lambda x: rd.ops.matmul(x, a).sum()),
        lambda x: doubled(x[0].float(), DOUBLE),
    ]
    for way in ways:
        with pytest.raises(NotImplementedError, match=NO_FORWARD_MODE):
            forward_mode(way, a)


def test_a_tangent_made_in_compiled_code_is_refused(where):
    a = normal(8, 8)

    def tangent(function, x):
        return in_dual_level(lambda dual: forward_ad.unpack_dual(function(dual) + dual).tangent, x)

    compiled = torch.compile(tangent, backend="eager")
    whole = torch.compile(tangent, backend="eager", fullgraph=True)
    agree(whole(lambda x: rd.ops.matmul(a, a), a), torch.ones_like(a))
    for function, x in (lambda x: rd.ops.matmul(x, a), a), (lambda x: doubled(x, DOUBLE), torch.ones(8)):
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match=NO_FORWARD_MODE):
            compiled(function, x)


def test_a_batch_of_gradients_through_matmul(where):
    a, b, gradients = normal(2, 4, 8).requires_grad_(), normal(8, 8).requires_grad_(), normal(3, 2, 4, 8)
    products = rd.ops.matmul(a, b), a @ b
    agree(*(torch.autograd.grad(c, (a, b), gradients, is_grads_batched=True) for c in products))


def test_a_scale_that_is_symbolic_in_compiled_code(where):
    def product(a, scale):
        return rd.ops.matmul(a, a, a_scale=scale)

    compiled, a = torch.compile(product, backend="eager", fullgraph=True, dynamic=True), normal(8, 8)
    for scale in 0.3, 0.7:
        agree(compiled(a, scale), product(a, scale))


def test_arguments_without_tangents_are_constants(where):
    a, b = normal(8, 16), normal(16, 8)
    product, x = rd.ops.matmul(a, b), normal(8, 8)
    agree(by_jvp(lambda x: x * rd.ops.matmul(a, b), x)[1], product)
    agree(in_dual_level(lambda x: forward_ad.unpack_dual(x * rd.ops.matmul(a, b)).tangent, x), product)
    ones, out = torch.ones(8), torch.zeros(8)
    with torch.inference_mode():
        frozen = torch.ones(8)
    for constant in ones, frozen:
        assert by_jvp(lambda x, c=constant: x * doubled(c, DOUBLE), ones)[1].tolist() == [2] * 8
        with forward_ad.dual_level(), torch.inference_mode():
            assert doubled(constant).tolist() == [2] * 8
    assert torch.func.grad(lambda x: (double(ones, out), (x * out).sum())[1])(ones).tolist() == [2] * 8


def test_a_plain_kernel_refuses_what_it_would_lose(where):
    x = torch.ones(8)
    doubled(x)  # the next call could take a short cut
    for transformed, given in (torch.vmap(doubled), x[None]), (torch.func.functionalize(doubled), x):
        with pytest.raises(TypeError, match=r"x: it belongs to torch\.vmap"):
            transformed(given)
    with pytest.raises(TypeError, match=r"x: it belongs to torch\.vmap"):
        torch.func.grad(loss_of(doubled))(x)
    for forward_mode in in_dual_level, by_jvp:
        with pytest.raises(TypeError, match="x: it has a forward-mode tangent"):
            forward_mode(doubled, x)


def test_a_kernel_inside_an_autograd_function_or_a_custom_op(where):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda x: doubled(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = jvp = staticmethod(lambda ctx, change: Doubled.apply(change))

    x = torch.randn(3, 8)
    assert torch.func.grad(lambda x: Doubled.apply(x).sum())(x[0]).tolist() == [2] * 8
    assert in_dual_level(lambda x: forward_ad.unpack_dual(Doubled.apply(x)).tangent, x[0]).tolist() == [2] * 8
    assert torch.equal(torch.vmap(doubled)(x, by=DOUBLE), 2 * x)
    with pytest.raises(NotImplementedError, match="in place"):
        torch.func.grad(lambda x: doubled(x, DOUBLE).sum())(x[0])


def test_no_remembered_call_fits_under_a_transform():
    """An op on a GPU tries these guards first, and only then asks whether a transform is active."""
    addresses, seen = likeness.addresses_if_alike([x := torch.ones(2)], Reads()), []
    for transform in torch.vmap, torch.func.grad, torch.func.functionalize:
        transform(lambda y: (seen.extend([addresses([x]), addresses([y])]), y.sum())[1])(x)
    assert addresses([x]) and seen == [None] * 6


def test_a_remembered_call_fits_only_like_tensors_in_the_same_places():
    x, y, state = torch.ones(2), torch.ones(3), {"scale": 1}
    reads = Reads(scale=(lambda: state["scale"], 1))
    addresses = likeness.addresses_if_alike([None, x.clone(), None, None, y.clone(), None], reads)
    assert addresses((None, x, None, None, y, None)) == [0, x.data_ptr(), 0, 0, y.data_ptr(), 0]
    for second, third, fifth in (y, None, x), (x, y, None), (x, y, y.clone()), (None, None, y), (x.half(), None, y):
        assert addresses((None, second, third, None, fifth, None)) is None
    state["scale"] = 2
    assert addresses((None, x, None, None, y, None)) is None


class Times(NamedTuple):
    number: float

    def __call__(self, x, i, j):
        return x * self.number


class Plus(NamedTuple):
    number: float

    def __call__(self, x, i, j):
        return x + self.number


def test_a_remembered_call_does_not_fit_an_epilogue_that_is_merely_equal():
    expected = rd.ops.matmul._strict((("epilogue", Times(0.0)),))
    for other, fits in (Times(0.0), True), (Plus(0.0), False), (Times(-0.0), False), (None, False):
        rest = (("epilogue", other),)
        assert (expected == rest) is fits
        assert (rest in {expected: 1}) is fits


def test_epilogues_that_are_merely_equal_have_gradients_of_their_own():
    a, b = torch.ones(16, 16, dtype=torch.bfloat16, requires_grad=True), torch.ones(16, 16, dtype=torch.bfloat16)
    for epilogue, slope in (Times(2.0), 2), (Plus(2.0), 1):
        (gradient,) = torch.autograd.grad(rd.ops.matmul(a, b, epilogue=epilogue).sum(), a)
        assert gradient.unique().tolist() == [16 * slope]


def test_no_remembered_launch_fits_a_tensor_that_is_refused(monkeypatch):
    """A kernel on a GPU looks at its arguments only if their fingerprint is new."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    x, keys = torch.ones(8), []

    def note(y):
        keys.append(fingerprint([y])[0])
        return y.sum()

    torch.vmap(note)(x[None]), torch.func.grad(note)(x), torch.func.functionalize(note)(x)
    in_dual_level(note, x), by_jvp(note, x)
    assert len(keys) == 5 and fingerprint([x])[0] not in keys
