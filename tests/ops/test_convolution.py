"""The short causal convolution, against its sum in float64."""

import itertools

import numpy as np
import pytest
from support import Emulator, error, normal

import raddle as rd

LIMITS = {rd.bfloat16: 3e-3, rd.float16: 4e-4, rd.float32: 1e-6}
CHANNELS = 24


def convolved(before, x, weight, bias=0, silu=False):
    """The outputs for the tokens x, of [length, channels], which follow those `before`."""
    joined = np.float64(np.concatenate([before, x]))
    out = np.float64(bias) + sum(
        joined[tap : tap + len(x)] * np.float64(weight[:, tap]) for tap in range(len(before) + 1)
    )
    return out / (1 + np.exp(-out)) if silu else out


@pytest.mark.parametrize(
    ("width", "dtype", "channels"), [(4, rd.bfloat16, CHANNELS), (2, rd.float32, 515), (8, rd.float16, 1)], ids=str
)
@pytest.mark.sampled(3)
def test_a_batch(device, width, dtype, channels):
    weight, bias = normal(channels, width, dtype=dtype), normal(channels, dtype=rd.float32)
    state = normal(2, width - 1, channels, dtype=dtype, seed=1)
    for length in 0, 2, 67:
        x = normal(2, length, channels, dtype=dtype)
        out, final = device.call(rd.ops.causal_conv, x, weight, bias, state, silu=True)
        assert error(out, [convolved(*each, weight, bias, True) for each in zip(state, x)]) < LIMITS[dtype]
        np.testing.assert_array_equal(final, np.concatenate([state, x], axis=1)[:, length:])


@pytest.mark.long
def test_channels_first_with_no_state_into_the_callers_array(device):
    x, weight = normal(2, CHANNELS, 70).mT, normal(4, CHANNELS).T
    zeros = np.zeros((3, CHANNELS))
    out, _ = device.call(rd.ops.causal_conv, x, weight, out=np.ones((2, 70, 2 * CHANNELS), rd.bfloat16)[..., ::2])
    assert error(out, [convolved(zeros, each, weight) for each in x]) < 3e-3


def test_packed_sequences_update_their_slots_and_do_not_see_each_other(device):
    """Sequence 3 is padding and has NaN, as the spare rows do."""
    ends, slots = np.int64([0, 1, 1, 131, 136, 138]), np.int32([4, 1, 3, 0, 5])
    x, weight, before = normal(1, 210, CHANNELS), normal(CHANNELS, 4), normal(6, 4, CHANNELS)
    x[:, 131:136] = x[:, 138:] = np.nan
    out, pool = device.call(rd.ops.causal_conv, x, weight, None, before.copy(), ends, slots, padding_slot=0)
    want = before.copy()
    for slot, (start, end) in zip(slots, itertools.pairwise(ends)):
        if slot:
            assert error(out[0, start:end], convolved(before[slot, :3], x[0, start:end], weight)) < 3e-3
            want[slot, :3] = np.concatenate([before[slot, :3], x[0, start:end]])[-3:]
    np.testing.assert_array_equal(pool, want)
    assert not out[:, 138:].any()


def test_drafts_that_were_not_accepted_leave_no_trace(device):
    weight, pool = normal(CHANNELS, 4), np.zeros((2, 6, CHANNELS), rd.bfloat16)
    kept, accepted = np.zeros((3, CHANNELS)), 1
    for seed, (length, to_accept) in enumerate([(4, 4), (4, 1), (2, 2), (0, 2), (3, 2), (1, 1)]):
        x = normal(1, length, CHANNELS, seed=seed)
        tables = {"slots": np.int32([1]), "accepted": np.int32([accepted])}
        out, pool = device.call(rd.ops.causal_conv, x, weight, None, pool, **tables)
        assert error(out[0], convolved(kept[-3:], x[0], weight)) < 3e-3
        kept, accepted = np.concatenate([kept, x[0, :to_accept]]), to_accept
    assert not pool[0].any()


@pytest.mark.parametrize("ends", [[0, 2**40, -5, 90], [90, 0, 100, 0]], ids=str)
@pytest.mark.long
def test_unchecked_tables_touch_nothing_outside_the_arrays(ends):
    """The emulator stops at any access outside an array."""
    before = normal(3, 5, CHANNELS)
    tables = {"offsets": np.int64(ends), "slots": np.int64([1, 2**32, 3]), "accepted": np.int64([-7, 2**40, 9])}
    given = normal(1, 100, CHANNELS), normal(CHANNELS, 4), None, before.copy()
    _, pool = Emulator().call(rd.ops.causal_conv, *given, **tables, check=False)
    np.testing.assert_array_equal(pool[::2], before[::2])


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"x": normal(5, CHANNELS)}, r"x must be \[batch, length, channels\]"),
        ({"x": normal(2, 5, CHANNELS)}, "packed in one batch"),
        ({"weight": normal(CHANNELS, 9)}, "a width from 2 to 8"),
        ({"weight": normal(CHANNELS, 6)}, "5 rows or more"),
        ({"bias": normal(3)}, "bias must have shape"),
        ({"x": normal(1, 5, CHANNELS, dtype=rd.float16)}, "state must be float16 or float32"),
        ({"slots": None}, "state must have shape"),
        ({"offsets": np.int32([0, 6, 5])}, "never fall"),
        ({"slots": np.int32([0, 3])}, "has 3, but the state has only 3"),
        ({"slots": np.int32([1, 1])}, "has 1 twice"),
        ({"accepted": np.int32([1, 1])}, "has 3 tokens, but there are rows in the state for only 2"),
        ({"offsets": np.int32([0, 2, 4]), "accepted": np.int32([1, 3])}, "accepted has 3, but must be from 1 to 2"),
    ],
)
def test_a_refused_call_leaves_the_pool_alone(change, saying):
    pool = normal(3, 4, CHANNELS)
    given = {"x": normal(1, 5, CHANNELS), "weight": normal(CHANNELS, 4), "state": pool}
    tables = {"offsets": np.int32([0, 2, 5]), "slots": np.int32([2, 0])}
    with pytest.raises((TypeError, ValueError), match=saying):
        rd.ops.causal_conv(**given | tables | change)
    np.testing.assert_array_equal(pool, normal(3, 4, CHANNELS))


def test_it_is_torchs_convolution(where):
    import torch

    x, weight, bias = torch.randn(2, 9, CHANNELS), torch.randn(CHANNELS, 4), torch.randn(CHANNELS)
    padded = torch.nn.functional.pad(x.mT, (3, 0)).double()
    want = torch.nn.functional.conv1d(padded, weight[:, None].double(), bias.double(), groups=CHANNELS).mT
    torch.testing.assert_close(rd.ops.causal_conv(x, weight, bias)[0], want.float())
