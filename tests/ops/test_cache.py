"""`append_to_cache` with packed tokens, slots and rotary tables."""

import numpy as np
import pytest
import torch
from rotary import tables, turned
from support import copies, normal, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("error::raddle.PerformanceWarning")
PAGE = 16


def caches(dtype=rd.float16, pages=6, size=PAGE, heads=9):
    """Caches of keys and of values. Each is the middle of a larger array, in which stray writes would show."""
    return [small(pages + 2, size, heads, dim, dtype=dtype, seed=dim) for dim in (32, 16)]


def tokens(*shape, heads=9):
    return [normal(*shape, heads, dim, dtype=rd.float16) for dim in (32, 16)]


def appended(device, whole, *arguments, **options):
    """Returns the new lengths if there are any, and then what the larger arrays hold afterwards."""

    def append(k_whole, v_whole, k_cache, v_cache, *rest, **options):
        lengths = rd.ops.append_to_cache(k_cache, v_cache, *rest, **options)
        return (k_whole, v_whole) if lengths is None else (lengths, k_whole, v_whole)

    return device.call(append, *copies([*whole, *(x[1:-1] for x in whole)]), *arguments, **options)


def agree(got, whole, new, slots):
    """Token i must be at `slots[i]` unless that is None, and all else as it was."""
    for mine, before, values in zip(got, whole, new, strict=True):
        want = before.copy()
        for token, slot in zip(values, slots, strict=True):
            if slot is not None:
                want[1 + slot // want.shape[1], slot % want.shape[1]] = token
        np.testing.assert_allclose(np.float32(mine), np.float32(want), rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.sampled(3)
def test_packed_tokens_follow_their_sequences_keys(device, index, paged):
    whole, new = caches(pages=6 if paged else 4), tokens(8)
    offsets, lengths = index([0, 3, 3, 4, 6]), index([15 if paged else 13, 16, 0, 7])
    pages = index([[5, 2], [-1, -1], [0, 99], [3, -1]]) if paged else None
    grown, *got = appended(device, whole, *new, lengths, pages, offsets=offsets)
    assert grown.dtype == index and grown.tolist() == (lengths + np.diff(offsets)).tolist()
    agree(got, whole, new, [95, 32, 33, 0, 55, 56, None, None] if paged else [13, 14, 15, 32, 55, 56, None, None])


@pytest.mark.parametrize("count", [0, 1])
def test_there_may_be_fewer_tokens_than_sequences(device, count):
    whole, new = caches(pages=3), tokens(count)
    grown, *got = appended(device, whole, *new, np.int32([4, 5, 6]), offsets=np.int32([0, 0, 0, count]))
    assert grown.tolist() == [4, 5, 6 + count]
    agree(got, whole, new, [38] * count)


@pytest.mark.parametrize(("size", "index"), [(1, np.int64), (5, np.int32)])
def test_slot_0_is_real_unless_it_is_named_as_padding(device, size, index):
    whole, new = caches(size=size), tokens(5)
    last = 6 * size - 1
    agree(appended(device, whole, *new, slots=index([last, -1, 0, 3, -7])), whole, new, [last, None, 0, 3, None])
    got = appended(device, whole, *new, slots=index([0, 2, 0, -1, 1]), padding_slot=0)
    agree(got, whole, new, [None, 2, None, None, 1])


def test_the_count_of_tokens_may_differ_in_each_call(device):
    whole = caches()
    for count in range(2, 7):
        new, slots = tokens(count), np.int32(range(count)) * 9
        agree(appended(device, whole, *new, slots=slots, check=False), whole, new, slots)


def test_an_e5m2_cache_with_scales_for_each_token(device):
    whole, new, scale = caches(rd.float8_e5m2), tokens(2), np.float32(2 ** small(2, 9, dtype=np.float32))
    got = appended(device, whole, *new, slots=np.int32([40, 7]), k_scale=scale, v_scale=0.25)
    agree(got, whole, [new[0] / scale[..., None], new[1] / 0.25], [40, 7])


@pytest.mark.parametrize("way", ["batch", "packed", "slots"])
@pytest.mark.parametrize(("pairs", "interleaved"), [(16, False), (8, True), (16, True), (5, False)])
@pytest.mark.sampled(5)
def test_keys_are_rotated_and_values_are_not(device, way, pairs, interleaved):
    whole, (k, v), (cos, sin) = caches(pages=2), tokens(4), tables(40, pairs)
    options, lengths, slots = {"cos": cos, "sin": sin, "interleaved": interleaved}, np.int32([14, 3]), [14, 15, 19, 20]
    positions = np.int32([14, 15, 3, 4])
    if way == "batch":
        _, *got = appended(device, whole, k.reshape(2, 2, 9, -1), v.reshape(2, 2, 9, -1), lengths, **options)
    elif way == "packed":
        positions = np.int32([38, 39, 0, 1])
        _, *got = appended(
            device, whole, k, v, lengths, offsets=np.int32([0, 2, 4]), positions=positions[::2], **options
        )
    else:
        got = appended(device, whole, k, v, slots=np.int32(slots), positions=positions, **options)
    agree(got, whole, [turned(k, cos, sin, positions, interleaved), v], slots)


def test_unchecked_slots_outside_the_cache_are_dropped(device):
    whole, new = caches(), tokens(5)
    slots = np.int64([96, 2**32 + 1, -(2**32) + 2, 2**31 - 1, 9])
    agree(appended(device, whole, *new, slots=slots, check=False), whole, new, [None, None, None, None, 9])


@pytest.mark.parametrize("offsets", [[-5, 2, 900], [3, 1, 2], [2**40, 0, -(2**40)], [0, 2, 4]], ids=str)
def test_unchecked_offsets_lengths_and_pages_touch_nothing_outside(device, offsets):
    whole = caches()
    _, *got = appended(
        device,
        whole,
        *tokens(4),
        np.int64([-1, 31]),
        np.int64([[-1, 6], [6, 5]]),
        offsets=np.int64(offsets),
        check=False,
    )
    for mine, before in zip(got, whole):  # only page 5 is both listed and real
        np.testing.assert_array_equal(np.delete(mine, 6, 0), np.delete(before, 6, 0))


ROTARY = dict(zip(("cos", "sin"), tables(8, 4)))
PACKED = {"lengths": np.int32([0, 7]), "offsets": np.int32([0, 1, 3])}
SLOTS = {"slots": np.int32([0, 1, 2])}


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({}, "needs lengths or slots"),
        ({"slots": np.int32([1, 32, 2])}, r"slots\[1\] is 32, but the cache has 32 slots"),
        ({"slots": np.int32([0, 5, 0])}, "slot 0 would be written twice"),
        ({"slots": np.int32([0, 5])}, r"slots must have shape \(3,\)"),
        ({"slots": np.float32([0, 1, 2])}, "slots must be int32 or int64"),
        (SLOTS | {"padding_slot": True}, "padding_slot must be None or the number of a slot"),
        (SLOTS | {"lengths": np.int32([0, 0])}, "drop lengths"),
        (SLOTS | ROTARY, "need positions"),
        (SLOTS | ROTARY | {"positions": np.int32([0, 8, 1])}, "position 8, but the rotary tables have 8 rows"),
        (SLOTS | {"positions": np.int32([0, 1, 2])}, "positions are for the rotary tables"),
        (PACKED | {"padding_slot": 0}, "padding_slot is for slots"),
        (PACKED | {"offsets": np.int32([0, 2, 4])}, "offsets must rise from 0 to the 3 tokens"),
        (PACKED | {"lengths": np.int32([0, 15])}, "sequence 1 has 15 keys and gets 2 more"),
        (PACKED | {"pages": np.int32([[0], [2]])}, r"pages\[1, 0\] is 2"),
        (PACKED | {"offsets": None}, "k and v have no batch axis"),
        (PACKED | ROTARY, "position 8, but"),
        (PACKED | ROTARY | {"positions": np.int32([-1, 0])}, "position -1, but"),
        (PACKED | {"cos": ROTARY["cos"]}, "needs both tables"),
        (PACKED | dict(zip(("cos", "sin"), tables(16, 17))), "1 to 16 pairs"),
    ],
)
def test_a_refused_call_writes_nothing(options, saying):
    given = [np.zeros((2, PAGE, 9, dim), rd.float16) for dim in (32, 16)]
    with pytest.raises((TypeError, ValueError), match=saying):
        rd.ops.append_to_cache(*given, *tokens(3), **options)
    assert not any(cache.any() for cache in given)


@pytest.mark.long
def test_slots_under_torch_compile(where):
    def write(k_cache, v_cache, k, slots):
        return rd.ops.append_to_cache(k_cache, v_cache, k, -k, slots=slots, padding_slot=0)

    k_cache, v_cache, k = torch.zeros(4, 1, 1, 8), torch.zeros(4, 1, 1, 8), torch.randn(2, 1, 8)
    assert torch.compile(write, fullgraph=True, backend="aot_eager")(k_cache, v_cache, k, torch.tensor([0, 2])) is None
    want = torch.zeros_like(k_cache)
    want[2, 0] = k[1]
    assert torch.equal(k_cache, want) and torch.equal(v_cache, -want)


def test_a_latent_cache_is_appended_to_as_its_two_parts():
    cache, k = np.zeros((2, 4, 1, 96), rd.bfloat16), normal(2, 1, 1, 96)
    rd.ops.append_to_cache(cache[..., 64:], cache[..., :64], k[..., 64:], k[..., :64], np.int32([3, 0]))
    np.testing.assert_array_equal(cache[[0, 1], [3, 0]], k[:, 0])
    with pytest.raises(ValueError, match="the heads of v_cache must have at least one channel"):
        rd.ops.append_to_cache(cache, cache[..., :0], k, k[..., :0], np.int32([3, 0]))
