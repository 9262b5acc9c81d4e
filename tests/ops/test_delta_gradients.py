"""The delta rule's gradients, against float64 autograd of its recurrence."""

import itertools

import pytest
import torch
from torch.nn.functional import logsigmoid, normalize, softplus
from torch.utils._pytree import tree_map_only

import raddle as rd
from raddle.ops._delta import gated_delta_rule_backward
from raddle.ops.launching import delta_backward
from raddle.ops.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
FORMS = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])


def activated(q, k, g, beta, a_log=None, dt_bias=None, normalize_qk=False, beta_sigmoid=0, lower_bound=None):
    """q, k, g and beta as the recurrence uses them. Any gate gets an axis for the channels."""
    if normalize_qk:
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if dt_bias is not None:
        g = g + dt_bias
    if g.ndim == 3:
        g = g[..., None]
    rate = 1 if a_log is None else a_log.exp()[:, None]
    if lower_bound is not None:
        g = lower_bound * (rate * g).sigmoid()
    elif a_log is not None:
        g = -rate * softplus(g)
    if beta_sigmoid:
        beta = beta_sigmoid * beta.sigmoid()
    return q, k, g, beta


def for_each_value_head(x, v, pairing):
    """q or k, with its heads and its batches repeated to match those of v."""
    each, heads = torch.arange(v.shape[2]), x.shape[2]
    shared = each % heads if pairing == "tiled" else each // (len(each) // heads)
    return x[:, :, shared].repeat_interleave(len(v) // len(x), 0)


def split(x, offsets):
    """The sequences of an array, which is packed if it has offsets."""
    return x if offsets is None else x[0].split(offsets.diff().tolist())


def recurrence(q, k, v, g, beta, state=None, offsets=None, scale=None, heads="grouped", state_v_first=False, **options):
    """The output and the final states, token by token, in the inputs' type."""
    keys, (count, values) = k.shape[3], v.shape[2:]
    q, k, g, beta = activated(q, k, g, beta, **options)
    q, k = for_each_value_head(q, v, heads), for_each_value_head(k, v, heads)

    def turned(S):
        return S.mT if state_v_first else S

    outs, finals = [], []
    for n, sequence in enumerate(zip(*[split(x, offsets) for x in (q, k, v, g, beta)])):
        S = v.new_zeros(count, keys, values) if state is None else turned(state[n])
        for query, key, value, gate, weight in zip(*sequence):
            S = S * gate.exp()[..., None]
            u = weight[:, None] * (value - (key[..., None] * S).sum(1))
            S = S + key[..., None] * u[:, None]
            outs.append((query[..., None] * S).sum(1) * (scale or keys**-0.5))
        finals.append(turned(S))
    return torch.stack(outs).view(v.shape), torch.stack(finals)


def inputs(length, kda, batch=2, heads=(1, 1, 2), dims=(64, 64), dtype=torch.bfloat16, fade=1.0, sequences=None):
    """The op's arrays, by name. `heads` are those of q, k and v, and `dims` the head sizes of k and of v."""
    q, k = (normalize(torch.randn(batch, length, n, dims[0]), dim=3).to(dtype) for n in heads[:2])
    v = torch.randn(batch, length, heads[2], dims[1]).to(dtype)
    gate_shape = (*v.shape[:3], dims[0]) if kda else v.shape[:3]
    g = fade * logsigmoid(torch.randn(gate_shape) + 3)
    return {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": torch.rand(v.shape[:3]),
        "state": torch.randn(sequences or batch, heads[2], *dims),
    }


def agrees(given, results=2, limits=None, size=1.0, **options):
    """Checks the op's gradients, and returns them by name. With one of the `results`, only the output counts.

    `limits` are bounds on the errors of some, and `size` is that of the results' gradients.
    """
    leaves = {name: x.detach().requires_grad_() for name, x in given.items()}
    made = rd.ops.gated_delta_rule(**leaves, **options)[:results]
    weights = [torch.randn_like(x) * size for x in made]
    got = torch.autograd.grad(made, list(leaves.values()), weights)
    with torch.device("cpu"):
        leaves = {name: x.detach().cpu().double().requires_grad_() for name, x in given.items()}
        made = recurrence(**leaves, **tree_map_only(torch.Tensor, torch.Tensor.cpu, options))[:results]
        want = torch.autograd.grad(made, list(leaves.values()), [x.cpu().double() for x in weights])
    errors = {name: float((mine.cpu() - exact).norm() / exact.norm()) for name, mine, exact in zip(given, got, want)}
    assert all(x < (limits or {}).get(name, 0.02) for name, x in errors.items()), errors
    return dict(zip(given, got))


@FORMS
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (48, 80), (256, 256), (128, 192)], ids=str)
@pytest.mark.long
def test_head_sizes(where, kda, dims):
    agrees(inputs(150, kda, batch=1, dims=dims))


@FORMS
def test_two_chunks_of_head_size_64(where, kda):
    """The case of fla's report 640."""
    given = inputs(128, kda, heads=(2, 2, 2))
    del given["state"]
    agrees(given, results=1)


@FORMS
@pytest.mark.parametrize("fade", [0.0, 1e-3, 60.0])
@pytest.mark.long
def test_gates_from_none_to_steep(where, kda, fade):
    agrees(inputs(200, kda, fade=fade))


@FORMS
@pytest.mark.parametrize("bound", [{}, {"lower_bound": -5.0}], ids=["softplus", "bounded"])
@pytest.mark.long
def test_through_the_norms_and_activations(where, kda, bound):
    given = inputs(100, kda)
    given |= {
        "q": given["q"] * 30,
        "k": given["k"] / 20,
        "g": torch.randn_like(given["g"]),
        "beta": given["beta"] * 4 - 3,
    }
    given |= {"a_log": torch.randn(2) / 4 - 1, "dt_bias": -torch.rand(given["g"].shape[2:])}
    given["g"][:, ::5] = -given["dt_bias"]  # where softplus is written with a corner
    agrees(given, normalize_qk=True, beta_sigmoid=2, scale=0.3, **bound)


@FORMS
@pytest.mark.long
def test_a_beta_of_zero_has_its_gradient(where, kda):
    given = inputs(100, kda)
    given["beta"] *= torch.tensor([0, 1e-7, 1, 1]).repeat(25)[:, None]
    assert agrees(given)["v"][:, ::4].abs().max() < 1e-7


@FORMS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.long
def test_packed_sequences(where, kda, dtype):
    lengths = [70, 0, 1, 128, 65]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    given = inputs(sum(lengths), kda, batch=1, dtype=dtype, sequences=5) | {"a_log": torch.randn(2) - 2}
    agrees(given, offsets=offsets)


@pytest.mark.parametrize("heads", ["grouped", "tiled"])
@pytest.mark.long
def test_shared_heads_and_batches_and_turned_states(where, heads):
    given = inputs(70, False, heads=(1, 2, 4), dims=(64, 32))
    agrees(given | {"q": given["q"][:1], "state": given["state"].mT}, heads=heads, state_v_first=True)


@pytest.mark.parametrize(("length", "dtype"), [(90, torch.float16), (90, torch.float32), (3, torch.bfloat16)], ids=str)
@pytest.mark.sampled(3)
def test_other_types_and_few_tokens(where, length, dtype):
    agrees(inputs(length, False, dtype=dtype))


# The tightest that FLA's own tests have.
FLA_LIMITS = {"q": 0.007, "k": 0.007, "v": 0.007, "state": 0.005, "dt_bias": 0.005}


def similar_keys(length, kda, dim, dtype, fade):
    """Inputs like those of FLA's tests, whose queries, keys and values are all positive."""
    shape = 1, length, 2, dim
    q, k = (normalize(torch.rand(shape), dim=3).to(dtype) for _ in range(2))
    g = fade * logsigmoid(torch.rand(shape if kda else shape[:3]))
    beta, state = torch.rand(shape[:3]).sigmoid(), torch.randn(1, 2, dim, dim)
    return {"q": q, "k": k, "v": torch.rand(shape).to(dtype), "g": g, "beta": beta, "state": state}


@pytest.mark.parametrize(
    ("kda", "length", "dim", "dtype"),
    [(False, 1500, 128, torch.float16), (False, 300, 64, torch.float32), (True, 300, 64, torch.float32)],
    ids=str,
)
@pytest.mark.long
def test_wider_types_with_weak_gates_are_within_flas_bounds(where, kda, length, dim, dtype):
    agrees(similar_keys(length, kda, dim, dtype, fade=0.1), limits=FLA_LIMITS)


@pytest.mark.long
def test_the_bias_of_kdas_gates_is_within_flas_bound(where):
    given = similar_keys(500, True, 60, torch.float16, fade=1)
    given |= {"g": torch.randn_like(given["g"]), "a_log": torch.randn(2), "dt_bias": torch.randn(2, 60)}
    agrees(given, limits=FLA_LIMITS, scale=1.0)


@FORMS
@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.long
def test_values_and_gradients_beyond_the_range_of_float16(where, kda, size):
    given = similar_keys(300, kda, 64, torch.float32, fade=0.1)
    agrees(given | {"v": given["v"] * size, "state": given["state"] * size}, limits=FLA_LIMITS, size=size)


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that are launched by calls which the ops have not seen before."""
    names, launch = [], Recipe.launch

    def noted(recipe, kernel, *arguments, **constants):
        names.append(kernel.__name__)
        launch(recipe, kernel, *arguments, **constants)

    monkeypatch.setattr(Recipe, "launch", noted)
    return names


@pytest.mark.parametrize(("kda", "length"), [(False, 1601), (True, 2570)], ids=["gdn", "kda"])
@pytest.mark.long
def test_sequences_that_are_cut_into_segments(where, kernels, kda, length):
    """The first head's gates erase the state within a segment. The second's let it through them all."""
    given = inputs(length, kda, batch=1 if kda else 2, dims=(32, 32), fade=3.0)
    given["g"][:, :, 1] /= 3000
    given["beta"][:, :, 1] /= 50
    agrees(given)
    assert "chain_backwards" in kernels


@pytest.mark.long
def test_packed_sequences_that_are_cut_into_segments(where, kernels):
    offsets = torch.tensor([0, 30, 30, 1730, 1800], dtype=torch.int32)
    given = inputs(1800, False, batch=1, heads=(1, 1, 1), dims=(32, 48), fade=1e-3, sequences=4)
    agrees(given | {"beta": given["beta"] / 50}, offsets=offsets)
    assert "chain_backwards" in kernels


def test_the_backward_sweep_may_solve_the_chunks_again(where, monkeypatch):
    monkeypatch.setattr(delta_backward, "_SOLVING_NS", 0)
    agrees(inputs(131, False, batch=1, dims=(128, 128)))


@pytest.mark.parametrize(
    ("batch", "size", "machine", "again"),
    [(4, 128, "h100", True), (3, 128, "h100", False), (4, 64, "h100", False), (4, 128, "a100", False)],
)
@pytest.mark.sampled(4)
def test_it_does_so_only_where_memory_sets_its_pace(batch, size, machine, again):
    x, g = rd.spec((batch, 4096, 32, size), rd.bfloat16), rd.spec((batch, 4096, 32), rd.float32)
    recipe = gated_delta_rule_backward._recipe((x, x, x, g, g), {"d_out": x}, machine).recipe
    (sweep,) = (launch for launch in recipe.launches if launch.kernel.__name__ == "backwards")
    plan = sweep.kernel.compile(*sweep.arguments, **sweep.constants, machine=machine)
    assert ("inverse_lower" in plan.ir("trace")) == again


def test_more_heads_than_an_item_finishes(where):
    given = inputs(20, False, batch=1, heads=(1, 1, 19), dims=(16, 16))
    agrees(given | {"a_log": torch.randn(19) - 2, "dt_bias": torch.randn(19)})


def test_what_has_no_gradient_says_so():
    given = {name: x.requires_grad_() for name, x in inputs(4, False).items()}
    with pytest.raises(NotImplementedError, match="no gradients with snapshots"):
        rd.ops.gated_delta_rule(**given, snapshots=2)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="works in place here"):
        rd.ops.gated_delta_rule(**given, slots=torch.arange(2, dtype=torch.int32))
