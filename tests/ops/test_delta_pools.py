"""What servers ask of the delta rule's pool: padding, 16 bits, slots for draft tokens, and checkpoints."""

import itertools

import numpy as np
import pytest
from delta_rule import inputs, recurrence
from support import error

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
SMALL = {"heads": (1, 1, 1), "dims": (32, 32), "steepest": -1e-2}


def pool_of(count):
    return inputs(1, batch=count, **SMALL)[5]


def states_of(given, start, end, state):
    """The outputs of these packed tokens, and the state before each and after the last."""
    out, states = recurrence(*(x[:, start:end] for x in given), state[None])
    return out, [each[0] for each in states]


def agree(pool, before, written, limit):
    """Checks that these slots have these states, and that no other has changed."""
    for slot in range(len(pool)):
        if slot in written:
            assert error(pool[slot], written[slot]) < limit, slot
        else:
            np.testing.assert_array_equal(pool[slot], before[slot])


@pytest.mark.parametrize("length", [2, 70])
@pytest.mark.sampled(2)
def test_a_pool_of_bfloat16_in_which_slot_0_is_padding(device, length):
    *given, _ = inputs(length, batch=3, **SMALL)
    before = pool_of(3).astype(rd.bfloat16)
    options = {"slots": np.int32([0, 2, 0]), "padding_slot": 0, "round_state": True}
    out, pool = device.call(rd.ops.gated_delta_rule, *given, before.copy(), **options)
    want, states = recurrence(*given, np.float32(before[[0, 2, 0]]) * np.float32([0, 1, 0])[:, None, None, None])
    assert pool.dtype == rd.bfloat16 and error(out, want) < 6e-3
    agree(pool, before, {2: states[-1][1]}, 6e-3)


def test_drafts_go_on_from_the_last_token_that_was_accepted(device):
    """The third sequence is empty, and the fourth is padding."""
    ends, accepted = np.int32([0, 3, 5, 5, 6]), np.int64([2, 3, 1, 1])
    slots = np.int32([[4, 0, 2], [1, 6, 5], [3, 7, 8], [-1, -1, -1]])
    *given, _ = inputs(6, rd.float32, batch=1, **SMALL)
    before = pool_of(9)
    out, pool = device.call(rd.ops.gated_delta_rule, *given, before.copy(), ends, slots=slots, accepted=accepted)
    first, after_first = states_of(given, 0, 3, before[0])
    second, after_second = states_of(given, 3, 5, before[5])
    padded, _ = states_of(given, 5, 6, 0 * before[0])
    assert error(out, np.concatenate([first, second, padded], axis=1)) < 3.2e-4
    agree(pool, before, dict(zip([4, 0, 2, 1, 6], after_first[1:] + after_second[1:])), 3.2e-4)


def test_unchecked_drafts_without_slots_do_not_reach_slot_0(device):
    *given, _ = inputs(3, rd.float32, batch=2, **SMALL)
    before = pool_of(4)
    options = {"slots": np.int32([[1, 99], [2, 3]]), "accepted": np.int64([0, 2**32 + 1]), "check": False}
    _, pool = device.call(rd.ops.gated_delta_rule, *given, before.copy(), **options)
    states = recurrence(*given, 0 * before[:2])[1]
    agree(pool, before, {1: states[1][0], 2: states[1][1], 3: states[2][1]}, 3.2e-4)


@pytest.mark.parametrize(
    ("lengths", "every", "dtype", "kda"),
    [
        ([130, 63, 200], 64, rd.float32, False),
        ([130, 63, 200], 64, rd.bfloat16, False),
        ([130, 63, 200], 64, rd.bfloat16, True),
        ([1024, 3, 1700], 512, rd.bfloat16, False),
        ([1024, 3, 1700], 512, rd.float16, False),
    ],
    ids=["tokens", "chunks", "kda", "cut", "overflow"],
)
@pytest.mark.sampled(5)
def test_checkpoints(device, lengths, every, dtype, kda):
    """The second sequence is too short for any, and the third has more than the table has room for."""
    ends = np.int32(np.cumsum([0, *lengths]))
    *given, _ = inputs(ends[-1], dtype, batch=1, kda=kda, **SMALL)
    before = pool_of(9)
    if dtype == rd.float16:
        before[3] = np.sign(before[3]) * 65536
    slots, table = np.int32([1, 2, 3]), np.int64([[-1, 4], [5, 5], [7, 6]])
    options = {"slots": slots, "checkpoint_slots": table, "checkpoint_every": every}
    _, pool = device.call(rd.ops.gated_delta_rule, *given, before.copy(), ends, **options)
    first, second, third = (
        states_of(given, *both, before[n + 1])[1] for n, both in enumerate(itertools.pairwise(ends))
    )
    finals = {1: first[-1], 2: second[-1], 3: third[-1]}
    agree(pool, before, finals | {4: first[2 * every], 7: third[every], 6: third[2 * every]}, 6e-3)


DRAFTS = np.int32([[0] * 64 + [-1], [1] + [-1] * 64])


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"slots": np.int32([[0, 1], [2, 3]])}, "has 64 tokens, but there are slots for only 2"),
        ({"slots": DRAFTS}, "slots has 0 twice"),
        ({"slots": DRAFTS, "accepted": np.int32([1, 66])}, "accepted has 66, but must be from 1 to 65"),
        ({"slots": DRAFTS, "accepted": np.int32([0, 1])}, "accepted has 0"),
        ({"slots": DRAFTS, "accepted": np.int32([1])}, "accepted must have shape"),
        ({"slots": DRAFTS, "checkpoint_slots": DRAFTS}, "no checkpoint_slots"),
        ({"accepted": np.int32([1, 1])}, r"slots must be \[sequences, drafts\]"),
        ({"checkpoint_slots": np.int32([[1], [2]])}, "checkpoint_slots, with slots, has 1 twice"),
        ({"checkpoint_slots": np.int32([[4], [2]])}, "has 4, but the state has only 4"),
        ({"checkpoint_slots": np.int32([2, 3])}, r"must be \[2 sequences, checkpoints\]"),
        ({"checkpoint_every": 96}, "multiple of 64"),
        ({"padding_slot": -1}, "the number of a slot"),
        ({"slots": None, "padding_slot": 0}, "needs slots too"),
    ],
)
def test_a_refused_call_leaves_the_pool_alone(change, saying):
    *given, _ = inputs(65, batch=1, **SMALL)
    pool = pool_of(4)
    with pytest.raises(ValueError, match=saying):
        rd.ops.gated_delta_rule(*given, pool, np.int32([0, 64, 65]), **{"slots": np.int32([0, 1])} | change)
    np.testing.assert_array_equal(pool, pool_of(4))
