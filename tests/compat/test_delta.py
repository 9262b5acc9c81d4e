import numpy as np
import pytest
import torch
from delta_rule import inputs, recurrence
from support import error

import raddle as rd
from raddle.compat import fla, ggml

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
FLA = [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule, fla.chunk_kda, fla.fused_recurrent_kda]


def keywords(function, length=5, batch=2):
    given = inputs(length, rd.float32, batch=batch, kda="kda" in function.__name__)
    return dict(zip(["q", "k", "v", "g", "beta", "initial_state"], map(torch.from_numpy, given)))


@pytest.mark.parametrize("function", FLA)
def test_fla_with_its_activations(function):
    given, a_log = keywords(function), torch.tensor([-1.0, 0.5])
    bias = torch.linspace(-1, 1, given["g"][0, 0].numel())
    options = {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": bias, "output_final_state": True}
    options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    raw, rate = given["g"] + bias.view(given["g"].shape[2:]), a_log.exp().view(2, *[1] * (given["g"].ndim - 3))
    gates = [({}, -rate * torch.nn.functional.softplus(raw))]
    gates += [({"lower_bound": -5.0}, -5 * torch.sigmoid(rate * raw))] * ("kda" in function.__name__)
    for extra, gate in gates:
        out, state = function(**given, **options, **extra)
        want, states = recurrence(*(given | {"g": gate, "beta": 2 * given["beta"].sigmoid()}).values())
        assert max(error(out, want), error(state, states[-1])) < 3.2e-4


@pytest.mark.parametrize("function", FLA)
def test_fla_with_packed_sequences(function):
    given = keywords(function, 6) | {"initial_state": None}
    packed = {name: x if x is None else x.flatten(0, 1)[None] for name, x in given.items()}
    out, state = function(**packed, cu_seqlens=torch.tensor([0, 6, 12]))
    assert state is None
    assert torch.equal(out.view(given["v"].shape), function(**given)[0])


def test_fla_without_a_gate_or_a_beta():
    given = keywords(FLA[1])
    out, _ = FLA[1](given["q"], given["k"], given["v"], initial_state=given["initial_state"])
    assert error(out, recurrence(*(given | {"g": 0 * given["g"], "beta": 0 * given["g"] + 1}).values())[0]) < 3.2e-4


@pytest.mark.parametrize(
    ("function", "option"),
    [(FLA[0], "head_first"), (FLA[0], "cp_context"), (FLA[1], "gv"), (FLA[2], "return_intermediate_states")],
)
def test_an_option_that_is_not_supported_raises(function, option):
    with pytest.raises((NotImplementedError, TypeError), match=f"does not support {option}"):
        function(**keywords(function), **{option: True})


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"cu_seqlens": torch.tensor([0, 2.7, 5])}, "cu_seqlens must hold integers"),
        ({"use_gate_in_kernel": True, "A_log": torch.zeros(2), "dt_bias": torch.zeros(3)}, "dt_bias must have shape"),
    ],
)
def test_fla_names_a_bad_argument(options, saying):
    with pytest.raises((TypeError, ValueError), match=saying):
        FLA[0](**keywords(FLA[0], batch=1), **options)


@pytest.mark.parametrize(("kda", "snapshots"), [(False, 1), (True, 3)])
def test_ggml(kda, snapshots):
    q, k, v, g, beta, state = inputs(4, rd.float32, batch=4, heads=(2, 2, 4), dims=(16, 16), kda=kda)
    given = q[:2], k[:1], v, g if kda else g[..., None], beta[..., None], state.swapaxes(2, 3)
    out, taken = ggml.gated_delta_net(*given, snapshots)
    want, states = recurrence(q[[0, 0, 1, 1]], k[[0] * 4], v, g, beta, state, tiled=True)
    assert max(error(out, want), error(taken.swapaxes(3, 4), np.array(states[::-1][:snapshots]))) < 3.2e-4
