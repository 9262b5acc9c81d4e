import itertools

import numpy as np
import pytest
from delta_rule import inputs, recurrence, unit
from support import error

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
LIMITS = {rd.bfloat16: 6e-3, rd.float16: 1.5e-3, rd.float32: 3.2e-4}


def check(device, given, plain=None, **options):
    out, final = device.call(rd.ops.gated_delta_rule, *given, **options)
    want, states = recurrence(*plain or given, tiled=options.get("heads") == "tiled")
    assert (out.dtype, final.dtype) == (given[2].dtype, rd.float32)
    assert max(error(out, want), error(final, states[-1])) <= LIMITS[out.dtype]


@pytest.mark.parametrize("length", [0, 1, 2, 4, 33, 64, 65, 127, 200, 513])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float32], ids=str)
def test_lengths(device, length, dtype):
    check(device, inputs(length, dtype, batch=1))


@pytest.mark.parametrize("dims", [(16, 16), (32, 96), (128, 128), (96, 40), (256, 64), (64, 256)], ids=str)
@pytest.mark.parametrize("length", [3, 70])
def test_head_sizes(device, dims, length):
    check(device, inputs(length, rd.float16, dims=dims))


@pytest.mark.parametrize("pairing", ["grouped", "tiled"])
@pytest.mark.parametrize("length", [3, 70])
def test_head_pairings(device, pairing, length):
    check(device, inputs(length, batch=1, heads=(3, 2, 6)), heads=pairing)


@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.parametrize("steepest", [0, -1e-3, -6, -316, -np.inf])
def test_gates_of_any_steepness(device, kda, steepest):
    check(device, inputs(17 if kda else 130, batch=1, kda=kda, steepest=steepest))


def test_one_huge_gate_does_not_swallow_the_others(device):
    given = inputs(64)
    given[3][:, 0], given[3][:, 1:] = -1e7, -0.01
    check(device, given)


@pytest.mark.parametrize("alike", [0.3, 1, 10])
def test_correlated_keys(device, alike):
    check(device, inputs(200, batch=1, alike=alike, steepest=-1e-3))


@pytest.mark.parametrize("length", [3, 70])
def test_a_transposed_state_or_none(device, length):
    *given, state = inputs(length, dims=(32, 48))
    out, final = device.call(rd.ops.gated_delta_rule, *given, state.swapaxes(2, 3).copy(), state_v_first=True)
    want, states = recurrence(*given, state)
    assert max(error(out, want), error(final.swapaxes(2, 3), states[-1])) < 6e-3
    check(device, given, [*given, 0 * state])  # after another request, it is as if alone


@pytest.mark.parametrize(("length", "kda"), [(3, False), (3, True), (70, False)])
def test_fused_activations(device, length, kda):
    q, k, v, g, beta, state = inputs(length, kda=kda)
    raw, a_log, dt_bias = (
        40 * g + 2,
        np.float32([-2, -1]),
        np.float32(np.linspace(-1, 1, g[0, 0].size)).reshape(g.shape[2:]),
    )
    q, k = ((10 * np.float32(x)).astype(rd.bfloat16) for x in (q, k))
    gate = -np.exp(a_log).reshape(2, *[1] * kda) * np.logaddexp(0, raw + dt_bias)
    plain = [unit(np.float64(q)), unit(np.float64(k)), v, gate, 1 / (1 + np.exp(-beta)), state]
    check(device, [q, k, v, raw, beta, state, None, a_log, dt_bias], plain, normalize_qk=True, beta_sigmoid=True)


@pytest.mark.parametrize("ends", [[0, 0, 1, 1, 5], [0, 0, 70, 71, 200]], ids=str)
def test_packed_sequences_do_not_see_each_other(device, ends):
    *given, _ = inputs(ends[-1], batch=1)
    state, poisoned = inputs(1, batch=4)[5], ends[2]
    for x in given:
        x[:, poisoned : ends[3]] = np.nan
    out, final = device.call(rd.ops.gated_delta_rule, *given, state, np.int32(ends))
    for n, (start, end) in enumerate(itertools.pairwise(ends)):
        if n != 2:
            want, states = recurrence(*(x[:, start:end] for x in given), state[n : n + 1])
            assert max(error(out[:, start:end], want), error(final[n], states[-1][0])) < 6e-3


@pytest.mark.parametrize("length", [0, 2, 33])
def test_snapshots(device, length):
    given = inputs(length, rd.float32)
    snapshots = device.call(rd.ops.gated_delta_rule, *given, snapshots=4)[2]
    states = recurrence(*given)[1]
    assert error(snapshots, [states[max(0, length - s)] for s in range(4)]) < 3.2e-4


@pytest.mark.parametrize("length", [1, 4096])
@pytest.mark.parametrize("packed", [False, True])
def test_both_kernels_build(length, packed):
    q, v, g = (rd.spec((1, length, *rest), rd.bfloat16) for rest in [(16, 128), (32, 128), (32,)])
    plan = rd.ops.gated_delta_rule.plan(q, q, v, g, g, offsets=rd.spec(2, rd.int32) if packed else None)
    assert plan.report()["kernel"] == ("recurrent" if length == 1 else "chunked")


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
        ({"offsets": np.int32([0, 4])}, r"from 0 to the 5 tokens.*\[0, 4\]"),
        ({"offsets": np.int32([0, 4, 3, 5])}, "never fall"),
        ({"offsets": np.float32([0, 5])}, "int32"),
        ({"dt_bias": np.zeros(2, np.float32)}, "needs a_log"),
        ({"heads": "interleaved"}, "'grouped' or 'tiled'"),
        ({"snapshots": -1}, "a count"),
    ],
)
def test_bad_arguments(change, saying):
    with pytest.raises((TypeError, ValueError), match=saying):
        rd.ops.gated_delta_rule(**dict(zip(["q", "k", "v", "g", "beta"], inputs(5, batch=1))) | change)
