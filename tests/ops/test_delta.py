"""The delta rule's forward pass, against its recurrence in float64."""

import itertools
import shutil

import numpy as np
import pytest
from delta_rule import inputs, recurrence, unit
from support import Gpu, Simulator, error

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
NEEDS_CLANG = pytest.mark.skipif(not shutil.which("clang-19"), reason="needs clang-19")
LIMITS = {rd.bfloat16: 6e-3, rd.float16: 1.5e-3, rd.float32: 3.2e-4}


def check(device, given, plain=None, limit=None, **options):
    """Checks the op on the `given` arrays against the recurrence, which takes the `plain` ones if they differ."""
    out, final = device.call(rd.ops.gated_delta_rule, *given, **options)
    want, states = recurrence(*(plain or given), tiled=options.get("heads") == "tiled")
    assert (out.dtype, final.dtype) == (given[2].dtype, rd.float32)
    assert max(error(out, want), error(final, states[-1])) <= (limit or LIMITS[out.dtype])


def five_tokens():
    """The arrays that the op cannot do without, by name."""
    return dict(zip(["q", "k", "v", "g", "beta"], inputs(5, batch=1)))


def launches(*given, **options):
    """What the op launches for these arguments."""
    return rd.ops.gated_delta_rule._recipe(given, options).recipe.launches


def kernels(*given, **options):
    """The names of the kernels that it launches."""
    return [launch.kernel.__name__ for launch in launches(*given, **options)]


# Shapes.


@pytest.mark.parametrize("length", [0, 1, 2, 4, 16, 17, 33, 64, 65, 100, 127, 200, 256, 513])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float32], ids=str)
@pytest.mark.parametrize("kda", [False, True])
def test_lengths(device, length, dtype, kda):
    check(device, inputs(length, dtype, batch=1, heads=(1, 1, 1), dims=(64, 32), kda=kda))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [16, 64, 128])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float32], ids=str)
@pytest.mark.parametrize("kda", [False, True])
def test_the_longest_of_llama_cpps_shapes(dim, dtype, kda):
    check(Gpu(), inputs(2047, dtype, batch=1, heads=(1, 1, 4), dims=(dim, dim), kda=kda), heads="tiled")


@pytest.mark.parametrize("length", [3, 70])
@pytest.mark.parametrize("kda", [False, True])
def test_permuted_strides(device, length, kda):
    given = inputs(length, heads=(2, 2, 2), kda=kda)
    check(device, [x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in given], given)


@pytest.mark.parametrize("dims", [(16, 16), (32, 96), (128, 128), (96, 40), (256, 64), (64, 256)], ids=str)
@pytest.mark.parametrize("length", [3, 70])
@pytest.mark.sampled(3)
def test_head_sizes(device, dims, length):
    check(device, inputs(length, rd.float16, dims=dims))


@pytest.mark.parametrize("dims", [(16, 16), (128, 128), (100, 36), (256, 72)], ids=str)
@pytest.mark.sampled(3)
def test_head_sizes_of_kda(device, dims):
    check(device, inputs(70, rd.float16, batch=1, dims=dims, kda=True), limit=LIMITS[rd.bfloat16])


@pytest.mark.parametrize("pairing", ["grouped", "tiled"])
@pytest.mark.parametrize("length", [3, 70])
def test_head_pairings(device, pairing, length):
    check(device, inputs(length, batch=1, heads=(3, 2, 6)), heads=pairing)


# Hard numbers.


@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.parametrize("steepest", [0, -1e-3, -2.8, -40, -316, -np.inf])
def test_gates_of_any_steepness(device, kda, steepest):
    check(device, inputs(130, batch=1, kda=kda, steepest=steepest))


def test_each_channel_has_its_own_steepness(device):
    given = inputs(130, batch=1, kda=True)
    given[3] *= np.float32(np.logspace(-3, 3.5, 64))
    check(device, given)


@pytest.mark.parametrize("kda", [False, True])
def test_one_huge_gate_does_not_swallow_the_others(device, kda):
    given = inputs(64, kda=kda)
    given[3][:, 0], given[3][:, 1:] = -1e7, -0.01
    check(device, given)


@pytest.mark.parametrize("alike", [0.3, 1, 10])
@pytest.mark.parametrize("kda", [False, True])
def test_correlated_keys(device, alike, kda):
    check(device, inputs(200, batch=1, alike=alike, steepest=-1e-3, kda=kda))


@pytest.mark.parametrize("kda", [False, True])
def test_small_heads_that_forget_little_and_write_much(device, kda):
    q, k, v, g, beta, state = inputs(1000, batch=1, heads=(1, 1, 1), dims=(16, 16), kda=kda, steepest=-1e-3)
    check(device, [q, k, v, g, (beta + 1) / 2, state])


@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float16], ids=str)
@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.sampled(3)
def test_keys_of_any_length_are_normalised(device, dtype, kda):
    q, k, v, *rest = inputs(70, dtype, batch=1, kda=kda)
    k = (np.float32(k) * np.resize([0, 1e-3, 1, 3000], 70)[:, None, None]).astype(dtype)
    v = (np.float32(v) * 200).astype(dtype)
    plain = [unit(np.float64(q)), unit(np.float64(k)), v, *rest]
    check(device, [q, k, v, *rest], plain, limit=LIMITS[rd.bfloat16], normalize_qk=True)


def test_a_plan_can_be_asked_for_with_real_offsets():
    assert "kernel recurrent(" in rd.ops.gated_delta_rule.plan(*inputs(5, batch=1), np.int32([0, 5])).ir()


def test_a_slow_decay_is_not_rounded_away(device):
    q, k, v, g, beta, state = inputs(512, batch=1, heads=(1, 1, 1), dims=(64, 32))
    check(device, [q, k, v, 0 * g - 2e-5, 0 * beta, state], limit=3e-3)


# Segments.


@pytest.mark.parametrize(("kda", "length"), [(False, 2047), (True, 2600)])
@pytest.mark.parametrize("dims", [(32, 32), (64, 40)], ids=str)
@pytest.mark.sampled(7)
def test_a_long_sequence_is_cut_whatever_its_gates(device, kda, length, dims):
    """One head forgets nothing, one forgets all within a piece, and one is reset at a single token."""
    given = inputs(length, batch=1, heads=(1, 1, 3), dims=dims, kda=kda, steepest=-1)
    given[3][:, :, 0::2] *= 1e-4
    given[3][:, 900, 2], given[4][:, :, 0::2] = -np.inf, 0.02
    assert "summarise" in kernels(*given)
    check(device, given)


# States, activations and packed sequences.


@pytest.mark.parametrize("length", [3, 70])
def test_a_transposed_state_or_none(device, length):
    *given, state = inputs(length, dims=(32, 48))
    out, final = device.call(rd.ops.gated_delta_rule, *given, state.swapaxes(2, 3).copy(), state_v_first=True)
    want, states = recurrence(*given, state)
    assert max(error(out, want), error(final.swapaxes(2, 3), states[-1])) < 6e-3
    check(device, given, [*given, 0 * state])


@pytest.mark.parametrize("length", [3, 70])
def test_a_request_after_another_is_as_if_alone(device, length):
    other, mine = inputs(length, dims=(32, 48), alike=1), inputs(length, dims=(32, 48))
    mine[5][:] = 0
    alone, _, after = (device.call(rd.ops.gated_delta_rule, *given) for given in (mine, other, mine))
    np.testing.assert_equal(after, alone)


def test_kda_with_a_gate_of_minus_6_over_17_tokens(device):
    given = inputs(17, batch=1, dims=(128, 128), kda=True)
    given[3][:] = -6
    check(device, given)


@pytest.mark.parametrize(("length", "kda"), [(3, False), (3, True), (70, False), (70, True)])
def test_fused_activations(device, length, kda):
    q, k, v, g, beta, state = inputs(length, kda=kda)
    raw = 40 * g + 2
    a_log = np.float32([-2, -1])
    dt_bias = np.float32(np.linspace(-1, 1, g[0, 0].size)).reshape(g.shape[2:])
    q, k = ((10 * np.float32(x)).astype(rd.bfloat16) for x in (q, k))
    rate = np.exp(a_log[:, None] if kda else a_log)
    gate = -rate * np.logaddexp(0, raw + dt_bias)
    plain = [unit(np.float64(q)), unit(np.float64(k)), v, gate, 1 / (1 + np.exp(-beta)), state]
    check(device, [q, k, v, raw, beta, state, None, a_log, dt_bias], plain, normalize_qk=True, beta_sigmoid=True)


@pytest.mark.parametrize("ends", [[0, 0, 1, 1, 5], [0, 0, 70, 71, 200], [0, 63, 65, 128, 128]], ids=str)
@pytest.mark.parametrize("kda", [False, True])
def test_packed_sequences_do_not_see_each_other(device, ends, kda):
    *given, _ = inputs(ends[-1], batch=1, kda=kda)
    state = inputs(1, batch=4)[5]
    for x in given:
        x[:, ends[2] : ends[3]] = np.nan  # sequence 2
    out, final = device.call(rd.ops.gated_delta_rule, *given, state, np.int32(ends))
    for n, (start, end) in enumerate(itertools.pairwise(ends)):
        if n != 2:
            want, states = recurrence(*(x[:, start:end] for x in given), state[n : n + 1])
            assert max(error(out[:, start:end], want), error(final[n], states[-1][0])) < 6e-3


def test_packed_sequences_are_cut_each_by_its_own_length(device):
    *given, state = inputs(3100, batch=1, heads=(1, 1, 1), dims=(32, 32), steepest=-1e-3)
    ends = np.int32([0, 3033, 3033, 3100])
    state = np.concatenate([state, 2 * state, 3 * state])
    assert "summarise" in kernels(*given, state, ends)
    out, final = device.call(rd.ops.gated_delta_rule, *given, state, ends)
    for n, (start, end) in enumerate(itertools.pairwise(ends)):
        want, states = recurrence(*(x[:, start:end] for x in given), state[n : n + 1])
        assert max(error(out[:, start:end], want), error(final[n], states[-1][0])) < 6e-3


@pytest.mark.parametrize("length", [1, 70, 1030])
def test_a_pool_is_updated_in_place_and_a_padded_row_is_skipped(device, length):
    *given, _ = inputs(length, batch=3, heads=(1, 1, 1), dims=(32, 32), steepest=-1e-3)
    before = inputs(1, batch=4, heads=(1, 1, 1), dims=(32, 32))[5]
    mine = before.copy()
    out, pool = device.call(rd.ops.gated_delta_rule, *given, mine, None, None, None, np.int32([0, -1, 2]))
    want, states = recurrence(*(x[::2] for x in given), before[::2])
    assert max(error(out[::2], want), error(pool[::2], states[-1])) < 6e-3
    assert error(out[1:2], recurrence(*(x[1:2] for x in given), 0 * before[:1])[0]) < 6e-3
    np.testing.assert_array_equal(pool[1::2], before[1::2])
    assert pool is mine or not isinstance(device, Simulator)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 70])
def test_a_slot_may_start_past_element_2_to_the_31(length):
    import torch

    *given, state = inputs(length, batch=1, heads=(16, 16, 32), dims=(128, 128))
    pool = torch.zeros(4097, 32, 128, 128, device="cuda")
    pool[4096] = torch.from_numpy(state[0])
    *tensors, slots = Gpu().tensors([*given, np.int32([4096])])[0]
    assert rd.ops.gated_delta_rule(*tensors, pool, slots=slots)[1] is pool
    assert error(pool[4096:].cpu(), recurrence(*given, state)[1][-1]) < 6e-3
    assert not pool[:4096].any()


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"slots": np.int32([0, 3])}, "has 3, but the state has only 3"),
        ({"slots": np.int32([1, 1])}, "has 1 twice"),
        ({"slots": np.int32([0])}, "for each of 2 sequences"),
        ({"offsets": np.int32([0, 6, 5])}, "never fall"),
        ({"beta": np.zeros((1, 5, 3), np.float32)}, "beta must have shape"),
    ],
)
def test_a_refused_call_leaves_the_pool_alone(change, saying):
    pool = inputs(1, batch=3)[5]
    given = five_tokens() | {"state": pool, "offsets": np.int32([0, 2, 5]), "slots": np.int32([2, 0])}
    with pytest.raises(ValueError, match=saying):
        rd.ops.gated_delta_rule(**given | change)
    np.testing.assert_array_equal(pool, inputs(1, batch=3)[5])


@pytest.mark.parametrize("length", [0, 2, 33])
def test_snapshots(device, length):
    given = inputs(length, rd.float32)
    snapshots = device.call(rd.ops.gated_delta_rule, *given, snapshots=4)[2]
    states = recurrence(*given)[1]
    assert error(snapshots, [states[max(0, length - s)] for s in range(4)]) < 3.2e-4


# Plans and refusals.


@pytest.mark.parametrize(
    ("batch", "length", "kda", "wanted"),
    [
        (64, 1, False, {"recurrent": ["math"]}),
        (4, 4096, False, {"chunked": ["loader", "vectors", "ahead", "math"]}),
        (4, 4096, True, {"prepare": ["loader", "math"], "chunked": ["loader", "math", "vectors"]}),
    ],
)
@pytest.mark.sampled(4)
def test_real_shapes_get_their_roles_and_do_not_spill(batch, length, kda, wanted):
    q, v = (rd.spec((batch, length, heads, 128), rd.bfloat16) for heads in (32 if kda else 16, 32))
    g = rd.spec(v.shape if kda else v.shape[:3], rd.float32)
    beta = rd.spec(v.shape[:3], rd.float32)
    state = rd.spec((batch, 32, 128, 128), rd.float32)
    plans = [kernel.compile(*given, **constants) for kernel, given, constants in launches(q, q, v, g, beta, state)]
    reports = [plan.report() for plan in plans]
    assert {x["kernel"]: [role["name"] for role in x["roles"]] for x in reports} == wanted
    assert [path for x in reports for path in x["slow_paths"]] == []


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"k": inputs(5, batch=1, heads=(1, 3, 2))[1]}, "2 value heads must be a multiple of the 3 heads of k"),
        ({"q": inputs(6, batch=1)[0]}, r"q must have shape \(1, 5, 1, 64\)"),
        ({"g": np.zeros((1, 5, 1), np.float32)}, r"g must have shape \(1, 5, 2\) or"),
        ({"state": np.zeros((1, 2, 64, 32), np.float32)}, "state must have shape"),
        ({"v": inputs(5, rd.float16, batch=1)[2]}, "one type"),
        ({"v": inputs(5, batch=1, dims=(64, 8))[2]}, "from 16 to 256"),
        ({"beta": None}, "beta must be an array"),
        ({"offsets": np.int32([0, 6])}, r"from 0 to the 5 tokens.*\[0, 6\]"),
        ({"offsets": np.int32([0, 4, 3, 5])}, "never fall"),
        ({"offsets": np.float32([0, 5])}, "int32"),
        ({"dt_bias": np.zeros(2, np.float32)}, "needs a_log"),
        ({"heads": "interleaved"}, "'grouped' or 'tiled'"),
        ({"lower_bound": -np.inf}, "a finite number"),
        ({"offsets": np.int32([1, 5])}, "from 0 to the 5 tokens"),
        ({"state": np.zeros((1, 2, 64, 64), rd.bfloat16), "slots": np.int32([0])}, "in place must be float32"),
        ({"snapshots": -1}, "a count"),
    ],
)
def test_bad_arguments(change, saying):
    with pytest.raises((TypeError, ValueError), match=saying):
        rd.ops.gated_delta_rule(**five_tokens() | change)


# Overflow in float16.


def huge_state(length, kda, size=65536.0, **sizes):
    """Inputs in float16. The state of one head is past that type's range, but the outputs are within it."""
    given = inputs(length, rd.float16, kda=kda, **sizes)
    given[5][0, -1] = np.sign(given[5][0, -1]) * size
    return given


def each_head_agrees(got, want, axis):
    """Checks each sequence's heads, which lie along this axis, one by one. A huge one would hide the others' errors."""

    def by_head(x):
        return np.moveaxis(x, axis, 1).reshape(len(x) * x.shape[axis], -1)

    errors = [error(mine, theirs) for mine, theirs in zip(by_head(got), by_head(want))]
    assert np.max(errors) < LIMITS[rd.bfloat16]


def check_each_head(device, given, plain=None, **options):
    """The same as `check`, with the error of each head taken apart."""
    out, final = device.call(rd.ops.gated_delta_rule, *given, **options)
    want, states = recurrence(*(plain or given))
    assert abs(want).max() < 65504
    each_head_agrees(out, want, 2)
    each_head_agrees(final, states[-1], 1)


@pytest.mark.parametrize("kda", [False, True])
def test_a_state_past_float16s_range(device, kda):
    for length, size in (3, 65536.0), (70, 65400.0), (70, 65536.0), (130, 1e5):
        check_each_head(device, huge_state(length, kda, size))


@pytest.mark.parametrize("kda", [False, True])
def test_a_huge_state_that_the_first_gate_erases(device, kda):
    given = huge_state(70, kda, 1e30)
    given[3][:, 0] = -np.inf
    check_each_head(device, given)


@pytest.mark.parametrize("kda", [False, True])
def test_a_value_less_its_prediction_past_float16s_range(device, kda):
    _, k, v, g, beta, state = given = inputs(70, rd.float16, kda=kda)
    state[..., 5] = -4e4 * np.float32(k[:, 0])  # so that it predicts -40,000 for the first token
    v[:, 0, :, 5] = 6e4
    g[:, 0], beta[:, 0] = 0, 1
    check_each_head(device, given)


def test_an_overflow_that_only_the_final_state_sees(device):
    """The last two tokens have one key and opposite values, so that the second's u is 120,000."""
    _, k, v, g, beta, _ = given = inputs(70, rd.float16)
    k[:, -1] = k[:, -2]
    g[:, -2:], beta[:, -2:] = 0, 1
    v[:, -2, :, 5], v[:, -1, :, 5] = 6e4, -6e4
    check_each_head(device, given)


@pytest.mark.parametrize(("kda", "length"), [(False, 1100), (True, 2600)])
@pytest.mark.long
def test_an_overflow_that_only_the_first_segment_sees(device, kda, length):
    given = huge_state(length, kda, batch=1, heads=(1, 1, 1), dims=(32, 32), steepest=-1)
    assert "summarise" in kernels(*given)
    check_each_head(device, given)


@pytest.mark.long
def test_an_overflow_in_a_pool_of_turned_states_for_packed_sequences(device):
    q, k, v, g, beta, _ = inputs(150, rd.float16, batch=1, dims=(32, 48))
    before = inputs(1, batch=3, dims=(32, 48))[5] * np.float32([1, 1, 3e4])[:, None, None, None]
    tables = {"offsets": np.int32([0, 70, 140]), "slots": np.int32([2, 0])}
    options = {"state_v_first": True, "normalize_qk": True, **tables}
    out, pool = device.call(rd.ops.gated_delta_rule, 4 * q, 4 * k, v, g, beta, before.mT.copy(), **options)
    want, states = recurrence(*(x[0, :140].reshape(2, 70, *x.shape[2:]) for x in (q, k, v, g, beta)), before[[2, 0]])
    each_head_agrees(out[0, :140].reshape(want.shape), want, 2)
    each_head_agrees(pool.mT, np.stack([states[-1][1], before[1], states[-1][0]]), 1)
    assert not out[:, 140:].any()


@NEEDS_CLANG
@pytest.mark.long
def test_hexagons_float16_products_take_float32_of_any_size():
    given = inputs(70, rd.float32, batch=1, dims=(32, 32))
    given[2][:, :, 0] *= 1e9
    out, final = rd.ops.gated_delta_rule.run(*given, machine="hexagon", port="host")
    want, states = recurrence(*given)
    each_head_agrees(out, want, 2)
    each_head_agrees(final, states[-1], 1)


@pytest.mark.parametrize("dims", [(96, 96), (96, 192), (80, 160)], ids=str)
@pytest.mark.long
def test_heads_whose_roles_fill_the_registers_do_not_spill(dims):
    keys, values = (rd.spec((4, 4096, 16, dim), rd.bfloat16) for dim in dims)
    gates = rd.spec((4, 4096, 16), rd.float32)
    assert rd.ops.gated_delta_rule.plan(keys, keys, values, gates, gates).report()["spilled_bytes"] == 0


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.long
def test_real_shapes_are_normalised_in_the_main_kernel_which_does_not_spill(packed):
    tokens = (1, 16384) if packed else (4, 4096)
    q, v = (rd.spec((*tokens, heads, 128), rd.bfloat16) for heads in (16, 32))
    gates = rd.spec((*tokens, 32), rd.float32)
    given = q, q, v, gates, gates, None, rd.spec((5,), rd.int32) if packed else None
    assert kernels(*given, normalize_qk=True) == kernels(*given)
    assert rd.ops.gated_delta_rule.plan(*given, normalize_qk=True).report()["spilled_bytes"] == 0
