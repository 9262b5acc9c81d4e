"""Where the delta rule cuts packed sequences into segments, and that no result shows it."""

import itertools

import numpy as np
import pytest
from delta_rule import inputs, recurrence
from support import Emulator, error

import raddle as rd
from raddle.kernels.delta.cuts import COLUMNS, END, SEQUENCE, START, plan_cuts
from raddle.kernels.delta.head import Form
from raddle.ops._delta import gated_delta_rule_backward

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
SMALL = {"batch": 1, "heads": (1, 1, 1), "dims": (32, 32)}


def ends_of(lengths):
    return np.int32(np.cumsum([0, *lengths]))


def planned(device, gates, offsets, cuts, out=None):
    """The table of segments and the erasures, for so many cuts."""
    heads = gates.shape[2]
    plain = {"tiled": False, "v_first": False, "normalize": False, "beta_sigmoid": 0, "lower_bound": None}
    form = Form(heads=(heads,) * 3, values=16, sharers=(1, 1), half=rd.bfloat16, **plain)
    sequences = len(gates) if offsets is None else len(offsets) - 1
    table, erasures = np.full((cuts + sequences, COLUMNS), 77, np.int32), np.zeros((cuts, heads), np.int32)
    device.run(plan_cuts, gates, gates, offsets, None, None, table, erasures, out, form=form)
    return table, erasures


def segments(device, lengths, lanes):
    """The sequence, the start and the end of each segment, in the order in which they run."""
    ends = ends_of(lengths)
    table, _ = planned(device, np.zeros((1, ends[-1] + 100, 1), np.float32), ends, lanes - 1)
    return [(n, start, end) for n, start, end in table[:, [SEQUENCE, START, END]].tolist() if end >= 0]


def kernels(*given, **options):
    return [launch.kernel.__name__ for launch in rd.ops.gated_delta_rule._recipe(given, options).recipe.launches]


def test_a_batch_that_is_too_short_to_gain_is_not_cut(monkeypatch):
    monkeypatch.undo()
    for tokens, launched in (1500, ["chunked", "clear_spare"]), (1700, ["plan_cuts", "summarise", "chain", "chunked"]):
        *given, _ = inputs(tokens, **SMALL)
        assert kernels(*given, None, ends_of([30, tokens - 30])) == launched


@pytest.mark.parametrize("tokens", [40, 1099, 1100])
def test_the_kernel_that_plans_the_cuts_clears_just_the_spare_rows(device, tokens):
    gates, out = np.zeros((1, 1100, 5), np.float32), np.full((1, 1100, 5, 16), 77, rd.bfloat16)
    planned(device, gates, ends_of([30, tokens - 30]), cuts=1, out=out)
    assert (out[0, :tokens] == 77).all() and not out[0, tokens:].any()


def test_even_sequences_that_fill_the_lanes_are_not_cut(device):
    assert segments(device, [4096] * 4, lanes=4) == [(n, 4096 * n, 4096 * (n + 1)) for n in range(4)]


SPREADS = {
    "long first": [16384] + [128] * 31,
    "long last": [128] * 31 + [16384],
    "one more than the lanes": [3000] * 5,
    "halving": [100, 0, 250, 500, 1000, 2000, 4001, 8000, 0],
    "many": [*np.random.default_rng(0).integers(0, 40, 140), 9000],
}


@pytest.mark.parametrize("name", SPREADS)
@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.sampled(3)
def test_the_segments_cover_each_sequence_and_share_the_work_evenly(device, name, lanes):
    found = segments(device, SPREADS[name], lanes)
    for n, (start, end) in enumerate(itertools.pairwise(ends_of(SPREADS[name]))):
        starts, ends = zip(*sorted((first, last) for owner, first, last in found if owner == n))
        assert (*starts, end) == (start, *ends)
        assert all((first - start) % 64 == 0 for first in starts)

    busy = np.zeros(lanes)  # in chunks; each segment goes to the lane that is free first
    for _, start, end in found:
        busy[busy.argmin()] += max(rd.cdiv(end - start, 64), 1)
    assert busy.max() <= 1.25 * busy.mean() + 8


@pytest.mark.parametrize("kda", [False, True])
def test_only_what_every_channel_has_forgotten_is_skipped(device, kda):
    gates = np.full((1, 768, 3, 16) if kda else (1, 768, 3), -0.25, np.float32)
    gates[:, :, 1] = -0.1
    if kda:
        gates[:, :, 2, 5] = -0.01
    else:
        gates[:, :, 2] = -0.01
    assert planned(device, gates, None, cuts=2)[1].tolist() == [[128, -1, -1], [384, -1, -1]]


@pytest.mark.parametrize(
    ("lengths", "steepest", "kda"),
    [
        ([5, 0, 1700, 70, 1300], -1e-3, False),
        ([5, 0, 1700, 70, 1300], -1, False),
        ([1] * 60 + [900], -0.1, False),
        ([70, 2600, 0, 3], -1e-3, True),
    ],
    ids=["weak", "steep", "hidden", "kda"],
)
@pytest.mark.long
def test_cut_sequences_update_their_slots(device, lengths, steepest, kda):
    ends = ends_of(lengths)
    *given, _ = inputs(ends[-1] + 9, steepest=steepest, kda=kda, **SMALL)
    before = inputs(1, **SMALL | {"batch": len(lengths)})[5]
    slots = np.int32(np.arange(len(lengths))[::-1])
    assert "chunked" in kernels(*given, before, ends)
    out, pool = device.call(rd.ops.gated_delta_rule, *given, before.copy(), ends, slots=slots)
    for slot, (start, end) in zip(slots, itertools.pairwise(ends)):
        want, states = recurrence(*(x[:, start:end] for x in given), before[slot : slot + 1])
        assert max(error(out[:, start:end], want), error(pool[slot], states[-1][0])) < 6e-3
    assert not out[:, ends[-1] :].any()


@pytest.mark.long
def test_the_gradients_of_a_cut_sequence_are_those_that_it_has_alone(device):
    *given, _ = inputs(1700, steepest=-1e-2, **SMALL)
    d_out = given[2][:, ::-1].copy()
    packed = device.call(gated_delta_rule_backward, *given, None, ends_of([30, 1670]), d_out=d_out)
    alone = device.call(gated_delta_rule_backward, *(x[:, 30:] for x in given), d_out=d_out[:, 30:])
    for got, want in zip(packed[:5], alone):
        assert error(got[:, 30:], want) < 1e-2


@pytest.mark.parametrize("ends", [[0, 2**31 - 1, -5, 900], [1500, 0, 1500, 0], [-(2**31), 3, 2000, 7]], ids=str)
@pytest.mark.long
def test_unchecked_offsets_touch_nothing_outside_the_arrays(ends):
    """The emulator stops at any access outside an array."""
    *given, _ = inputs(1600, **SMALL)
    assert "plan_cuts" in kernels(*given, None, np.int32(ends))
    before = inputs(1, **SMALL | {"batch": 5})[5]
    tables = {"offsets": np.int32(ends), "slots": np.int32([1, 2, 3])}
    _, pool = Emulator().call(rd.ops.gated_delta_rule, *given, before.copy(), **tables, check=False)
    np.testing.assert_array_equal(pool[::4], before[::4])


@pytest.mark.gpu
def test_one_graph_serves_any_spread_of_lengths():
    import torch
    from support import Gpu

    *given, _ = inputs(6000, batch=1, heads=(4, 4, 8), dims=(128, 128), steepest=-1e-2)
    tensors, offsets = Gpu().tensors(given)[0], torch.zeros(5, dtype=torch.int32, device="cuda")
    rd.ops.gated_delta_rule(*tensors, offsets=offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, final = rd.ops.gated_delta_rule(*tensors, offsets=offsets)
    for lengths in [1500] * 4, [3, 5800, 0, 100], [2900, 64, 2000, 1]:
        offsets.copy_(torch.from_numpy(ends_of(lengths)))
        graph.replay()
        want = rd.ops.gated_delta_rule(*(x.float() for x in tensors), offsets=offsets)  # token by token
        assert max(error(x.float().cpu(), y.cpu()) for x, y in zip((out, final), want)) < 6e-3
