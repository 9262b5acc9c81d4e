"""Attention on the batches that servers bring: uneven, mixed, paged, latent and sparse."""

import os
import random
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from softmax import exact
from support import Simulator, error, normal

import raddle as rd
from raddle.kernels.attention.copies import Copies, plan_copies
from raddle.kernels.attention.item import Batch
from raddle.kernels.attention.slices import Slice, most_slices, plan_slices

pytestmark = pytest.mark.filterwarnings("error::raddle.PerformanceWarning")
BOUND = 5e-3  # of the relative error in bfloat16


def off_hopper_ignore(words):
    """For the rest of a test, lets other GPUs than Hopper take a slow path whose warning has these words."""
    if small_machine().capability != 90:
        warnings.filterwarnings("ignore", f".*{words}", rd.PerformanceWarning)


def small_machine(multiprocessors=4):
    """The default machine with few multiprocessors, on which small batches are cut as large ones would be."""
    return rd.machine(os.environ.get("RADDLE_MACHINE", "h100")).replace(multiprocessors=multiprocessors)


def paged(lengths, page, heads=2, dim=64, room=0, seed=0):
    """A cache with shuffled pages, and its table. All that lies past a sequence's end is NaN."""
    each = rd.cdiv(max(lengths) + room, page) + 1
    pages = np.int32(np.random.default_rng(seed).permutation(len(lengths) * each).reshape(-1, each))
    cache = np.full((pages.size, page, heads, dim), np.nan, rd.bfloat16)
    for b, length in enumerate(lengths):
        keys = np.arange(length)
        cache[pages[b, keys // page], keys % page] = normal(length, heads, dim, seed=seed + b)
    return cache, pages


def batch_of(queries, lengths, page=16, heads=(4, 2), dim=64, spare=0):
    """The arguments and the options of causal attention on so many packed queries of each sequence."""
    k, pages = paged(lengths, page, heads[1], dim)
    v = np.where(np.isnan(np.float32(k)), k, normal(*k.shape, seed=1))
    q = normal(sum(queries) + spare, heads[0], dim)
    offsets = np.int32(np.cumsum([0, *queries]))
    return (q, k, v), {"causal": True, "offsets": offsets, "lengths": np.int32(lengths), "pages": pages}


def with_room(options):
    """The options with room for 40 more pages in each row of the table."""
    return options | {"pages": np.pad(options["pages"], [(0, 0), (0, 40)], constant_values=-1)}


def check(device, arguments, options, want=None, **ours):
    """Checks the op's output and log-sum-exp against the exact ones. Only the op is given the options `ours`."""
    out, lse = device.call(rd.ops.attention, *arguments, return_lse=True, **options, **ours)
    want_out, want_lse = want or exact(*arguments, **options)
    assert error(out, want_out) <= BOUND
    np.testing.assert_allclose(lse, want_lse, rtol=1e-4, atol=3e-3)


def launched(*arguments, machine=None, **options):
    """The names of the kernels that a call launches."""
    recipe = rd.ops.attention._recipe(arguments, options, machine).recipe
    return [launch.kernel.__name__ for launch in recipe.launches]


# Pages.


@pytest.mark.parametrize("page", [1, 5, 16, 48])
@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.sampled(7)
def test_pages_of_any_size(device, page, queries):
    check(device, *batch_of([queries], [333], page))


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("queries", [2, 140])
@pytest.mark.sampled(5)
def test_a_page_behind_the_window_may_hold_nan_though_its_tile_is_read(device, page, queries):
    (q, k, v), options = batch_of([queries], [queries + 200], page)
    options["window"] = (39, None)  # so the first key that is seen is 161
    want = exact(q, k, v, **options)
    options["pages"][0, : 161 // page] = options["pages"][0, -1]
    check(device, (q, k, v), options, want)


# Balance.


def test_one_long_sequence_among_short_ones_is_shared_out(device):
    arguments, options = batch_of([1] * 9, [70, 2100, 0, 1, 130, 64, 65, 3, 9], page=64)
    check(device, arguments, options, machine=small_machine())
    assert launched(*arguments, **options) == ["plan_shares", "attention_in_shares", "join_pieces"]


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.sampled(2)
def test_the_short_ones_of_a_few_sequences_leave_parts_empty(device, dim):
    arguments, options = batch_of([1] * 3, [70, 2100, 600], page=64, dim=dim)
    check(device, arguments, options, machine=small_machine(8))
    assert launched(*arguments, **options, machine=small_machine(8)) == ["attention", "merge"]


@pytest.mark.parametrize(("queries", "causal"), [(4, True), (1, True), (1, False)])
@pytest.mark.sampled(3)
def test_the_first_parts_of_all_sequences_start_first(queries, causal):
    """Later parts may be empty. A causal mask must not make the tiles of queries the axis along which items run."""
    q, cache = rd.spec((8, queries, 32, 128), rd.bfloat16), rd.spec((8, 32768, 8, 128), rd.bfloat16)
    plan = rd.ops.attention.plan(q, cache, cache, causal, lengths=rd.spec((8,), rd.int32), machine="h100")
    assert plan._program.minor_axis == 1


def test_decodes_and_prefills_in_one_call(device):
    arguments, options = batch_of([1, 150, 0, 64, 65, 3], [700, 400, 9, 300, 65, 3], page=128, spare=2)
    check(device, arguments, options | {"sinks": normal(4, dtype=rd.float32)}, machine=small_machine())
    assert launched(*arguments, **options) == ["attention", "plan_shares", "attention_in_shares", "join_pieces"]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.long
def test_any_mix_of_sequences(device, seed):
    chance = random.Random(seed)
    count = chance.choice([2, 11, 140])
    queries = [chance.choice([0, 1, 1, 1, 3, 20, 90][: 7 if count < 100 else 5]) for _ in range(count)]
    lengths = [chance.choice([0, 1, 63, 64, 200, 1100][: 6 if count < 100 else 5]) for _ in range(count)]
    arguments, options = batch_of(queries, lengths, chance.choice([64, 256]), (6, 2), spare=chance.choice([0, 5, 70]))
    options = with_room(options)
    options |= chance.choice([{}, {"window": (100, 0)}, {"causal": False, "sinks": normal(6, dtype=rd.float32)}])
    check(device, arguments, options, machine=small_machine(chance.choice([1, 3, 40])))


@pytest.mark.parametrize(("queries", "heads"), [(4, (48, 1)), (40, (2, 1)), (130, (1, 1))])
@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.sampled(11)
def test_few_queries_split_their_keys(device, queries, heads, has_lengths):
    count = 9 if has_lengths else 2
    arguments = normal(count, queries, heads[0], 64), *(normal(count, 2100, heads[1], 64, seed=seed) for seed in (0, 1))
    options = {"causal": True, "lengths": np.int32([2100, 777, *range(7)])} if has_lengths else {"causal": True}
    check(device, arguments, options, machine=small_machine(40))
    assert launched(*arguments, **options)[-1] == ("join_pieces" if has_lengths else "merge")


SLICING = ["plan_slices", "attention_in_slices", "join_slices"]


@pytest.mark.parametrize(
    ("page", "more"),
    [
        (64, {"sinks": normal(4, dtype=rd.float32)}),
        (16, {}),
        (128, {"window": (2000, 0)}),
        (1, {"causal": False, "softcap": 20.0}),
    ],
)
@pytest.mark.sampled(12)
def test_a_short_chunk_on_a_long_prefix_splits_its_keys(device, page, more):
    if page == 1:
        warnings.filterwarnings("ignore", ".*registers spill", rd.PerformanceWarning)
    arguments, options = batch_of([1, 70, 0, 65], [300, 2400, 9, 40], page, spare=2)
    check(device, arguments, options | more, machine=small_machine(40))
    assert launched(*arguments, **options)[:3] == SLICING


def test_the_few_keys_of_a_window_are_not_split():
    (q, k, v), options = batch_of([1, 70], [300, 2400], page=64)
    assert launched(q, k, v, **options, window=(127, 0))[0] == "attention"
    dense = q[None], normal(1, 2400, 2, 64), normal(1, 2400, 2, 64)
    assert (launched(*dense, window=(127, 0)), launched(*dense)) == (["attention"], ["attention", "merge"])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long
def test_any_mix_of_short_chunks(device, seed):
    chance = random.Random(seed)
    count, heads = chance.choice([3, 135]), chance.choice([(6, 2), (2, 2), (16, 1)])
    queries = [chance.choice([0, 1, 2]) for _ in range(count - 2)] + [chance.randrange(129, 200), chance.randrange(99)]
    lengths = [chance.choice([0, 1, 64]) for _ in range(count - 2)] + [chance.randrange(4000), chance.randrange(4000)]
    arguments, options = batch_of(
        queries, lengths, 64, heads, dim=chance.choice([40, 64]), spare=chance.choice([0, 70])
    )
    check(device, arguments, with_room(options), machine=small_machine(80))
    assert launched(*arguments, **with_room(options), machine=small_machine(80))[:3] == SLICING


@pytest.mark.parametrize("seed", range(4))
def test_slices_are_even_and_have_each_tile_of_keys_once(seed):
    chance = np.random.default_rng(seed)
    queries, wanted = chance.choice([1, 32, 33, 100], 150, p=[0.9, 0.04, 0.03, 0.03]), int(chance.integers(1, 60))
    lengths = chance.choice([0, 1, 1000, 5000, 70_000], 150)
    plan = np.full((most_slices(queries.sum() // 32 + queries.sum() // 33, wanted), len(Slice._fields)), -1, np.int32)
    batch = Batch(offsets=np.int32(np.cumsum([0, *queries])), lengths=np.int32(lengths))
    k = np.broadcast_to(normal(1, 1, 1, 8), (150, 70_000, 1, 8))
    plan_slices(normal(queries.sum(), 1, 8), k, batch, plan, wanted, group=4, few=32, BM=128, BN=128)

    slices = [Slice(*row) for row in plan if Slice(*row).of]
    found = [(each.b, each.unit, tile) for each in slices for tile in range(each.low, each.high)]
    units = [(b, unit) for b in np.flatnonzero(queries > 32) for unit in range(rd.cdiv(queries[b], 32))]
    assert [(each.b, each.unit) for each in slices if each.place == 0] == units
    assert found == [(b, unit, tile) for b, unit in units for tile in range(rd.cdiv(lengths[b], 128))]
    assert max(each.high - each.low for each in slices) <= max(16, 2 * (len(found) + 2 * len(units)) / wanted)


@pytest.mark.parametrize("is_sliced", [False, True])
@pytest.mark.sampled(6)
def test_unchecked_nonsense_touches_nothing_outside_the_output(device, is_sliced):
    arguments, options = batch_of([1, 80, 1], [70, 500, 9], page=64)
    options = with_room(options) if is_sliced else options
    options |= {"offsets": np.int32([-5, 2**31 - 1, 1, -(2**31)]), "lengths": np.int32([2**31 - 1, -3, 600])}
    options["pages"][0] = 2**31 - 1
    whole = np.full((84, 4, 64), 7, rd.bfloat16)

    def into(whole, out, *arguments, **options):
        rd.ops.attention(*arguments, **options, out=out, check=False, machine=small_machine(8))
        return whole

    assert (device.call(into, whole, whole[1:-1], *arguments, **options)[[0, -1]] == 7).all()


# Copies of keys that are slow to read.


def on_fp8(queries, lengths, page=64, dtype=rd.float8_e4m3, dim=128, spare=0):
    """A batch on a roomy cache of 8 bits, in which the keys of a sequence with 64 queries are worth a copy."""
    (q, k, v), options = batch_of(queries, lengths, page, heads=(16, 1), dim=dim, spare=spare)
    options["pages"] = np.pad(options["pages"], [(0, 0), (0, 1024 // page)], constant_values=-1)
    return (q, k.astype(dtype), v.astype(dtype)), options | {"k_scale": 0.5, "v_scale": 3.0}


@pytest.mark.parametrize("more", [{}, {"window": (70, 0)}, {"causal": False, "sinks": normal(16, dtype=rd.float32)}])
@pytest.mark.parametrize("room", [2000, 340, 1])
@pytest.mark.long
def test_long_prompts_on_an_fp8_cache_read_copies_as_far_as_there_is_room(device, monkeypatch, more, room):
    monkeypatch.setattr("raddle.ops.launching.attention_copies._MOST_BYTES", room * 512)
    arguments, options = on_fp8([64, 1, 30, 70, 0, 65], [333, 200, 100, 50, 9, 0], spare=room % 7)
    check(device, arguments, options | more, machine=small_machine())
    assert launched(*arguments, **options, machine="h100")[:4] == ["plan_copies", "copy_keys", "attention", "attention"]


@pytest.mark.parametrize(("page", "dtype"), [(16, rd.float8_e5m2), (5, rd.float8_e4m3), (1, rd.bfloat16)])
@pytest.mark.parametrize("dim", [72, 128])
@pytest.mark.long
def test_a_batch_that_surely_has_room_reads_only_copies(device, page, dtype, dim):
    off_hopper_ignore("ordinary loads")  # they make no copies, and 72 bytes are no multiple of 16
    (q, k, v), options = on_fp8([192, 192], [200, 333], page, dtype, dim=dim)
    arguments, options = (q.reshape(2, 192, 16, dim), k, v), options | {"offsets": None}
    check(device, arguments, options)
    assert launched(*arguments, **options, machine="h100") == ["plan_copies", "copy_keys", "attention"]


@pytest.mark.long
def test_packed_keys_of_8_bits_are_copied_too(device):
    q, k, v = normal(150, 16, 128), *(normal(1100, 1, 128, dtype=rd.float8_e4m3, seed=seed) for seed in (0, 1))
    options = {"offsets": np.int32([0, 20, 150]), "key_offsets": np.int32([0, 700, 1090]), "window": (100, 5)}
    check(device, (q, k, v), options)
    assert launched(q, k, v, **options, machine="h100")[1] == "copy_keys"


def test_copies_are_planned_for_more_sequences_than_one_step_has(device):
    chance = np.random.default_rng(0)
    queries, lengths, room = chance.choice([1, 64], 300), chance.integers(0, 50, 300), 3000
    batch = Batch(offsets=np.int32(np.cumsum([0, *queries])), lengths=np.int32(lengths))

    def planned(offsets, lengths, q, k, copy, starts, is_copied):
        copies = Copies(copy, copy, starts, is_copied)
        plan_copies(q, k, Batch(offsets, lengths=lengths), copies, least=64)
        return starts, is_copied

    arrays = normal(queries.sum(), 1, 8), normal(300, 50, 1, 8), normal(room, 1, 8)
    arrays += tuple(np.full((2, 301), -1, np.int32))
    starts, is_copied = device.call(planned, batch.offsets, batch.lengths, *arrays)
    fits = (queries == 64) & (np.cumsum(lengths * (queries == 64)) <= room)
    assert 128 < np.flatnonzero(fits)[-1] < np.flatnonzero(queries == 64)[-1]
    assert list(is_copied) == [*fits, 0] and list(starts) == list(np.cumsum([0, *(lengths * fits)]))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.long
def test_no_kernel_of_a_mixed_batch_on_an_fp8_cache_spills(dim):
    arguments, options = on_fp8([64, 1, 30], [333, 200, 100], dim=dim)
    call = rd.ops.attention._recipe(arguments, options | {"return_lse": True}, "h100")
    for kernel, given, constants in call.recipe.launches:
        assert kernel.compile(*given, **constants, machine="h100").report()["spilled_bytes"] == 0


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("window", [(None, None), (4095, 0)])
@pytest.mark.long
def test_slices_on_small_pages_do_not_spill(dim, window):
    arguments, options = batch_of([1, 100], [9, 5000], page=16, heads=(32, 8), dim=dim)
    call = rd.ops.attention._recipe(arguments, options | {"window": window}, "h100")
    assert [launch.kernel.__name__ for launch in call.recipe.launches[:3]] == SLICING
    for kernel, given, constants in call.recipe.launches[:3]:
        assert kernel.compile(*given, **constants, machine="h100").report()["spilled_bytes"] == 0


def test_a_batch_whose_average_is_that_of_speculation_may_still_hold_a_long_prompt():
    arguments, options = on_fp8([129] + [1] * 127, [1] * 128)
    assert "copy_keys" in launched(*arguments, **options, machine="h100")


# Empty batches.


@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float8_e4m3])
@pytest.mark.sampled(2)
def test_rows_that_are_all_spare_on_many_keys(device, dtype):
    k, none = normal(2048, 1, 64, dtype=dtype), np.int32([0])
    assert not np.float32(device.call(rd.ops.attention, normal(70, 16, 64), k, k, offsets=none, key_offsets=none)).any()


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"chosen": np.zeros((1, 2, 3), np.int32)}, {}])
@pytest.mark.sampled(3)
def test_no_query_heads(options):
    k = normal(1, 1100, 1, 96, dtype=rd.float8_e4m3)
    for v in k, k[..., :64]:
        assert rd.ops.attention(normal(1, 2, 0, 96), k, v, **options).shape == (1, 2, 0, v.shape[3])


# Invariance.


@pytest.mark.parametrize("more", [{}, {"window": (150, 0)}], ids=["causal", "window"])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.sampled(12)
def test_an_invariant_result_has_the_same_bits_in_any_batch_and_any_chunks(device, more, dim):
    length = 400
    (q, k, v), options = batch_of([length], [length], page=32, dim=dim)
    table = options["pages"]

    def run(chunks, pages):
        """Each chunk of the one prompt is a sequence of its own."""
        offsets, lengths = np.int32(np.cumsum([0, *(b - a for a, b in chunks)])), np.int32([b for _, b in chunks])
        queries = np.concatenate([q[a:b] for a, b in chunks])
        given = {"offsets": offsets, "lengths": lengths, "pages": np.repeat(pages, len(chunks), 0)}
        return device.call(rd.ops.attention, queries, k, v, True, **given, **more, batch_invariant=True)

    whole = run([(0, length)], table)
    assert error(whole, exact(q, k, v, **options, **more)[0]) <= BOUND
    roomy = np.pad(table, [(0, 0), (0, 300)], constant_values=-1)
    chunks = [(399, 400), (0, 131), (131, 132), (132, 399)]
    order = np.concatenate([np.arange(*chunk) for chunk in chunks])
    if not isinstance(device, Simulator):  # numpy's products add in an order that depends on a row's place
        np.testing.assert_array_equal(np.float32(run(chunks, roomy)), np.float32(whole[order]))
        np.testing.assert_array_equal(np.float32(run([(399, 400)], table)), np.float32(whole[399:]))
    assert error(run(chunks, roomy), whole[order]) < 1e-4


def test_an_invariant_plan_does_not_depend_on_the_sizes():
    def plan(tokens, sequences):
        q, cache = rd.spec((tokens, 8, 64), rd.bfloat16), rd.spec((900, 128, 2, 64), rd.bfloat16)
        tables = {"offsets": (sequences + 1,), "lengths": (sequences,), "pages": (sequences, 4 * sequences)}
        specs = {name: rd.spec(shape, rd.int32) for name, shape in tables.items()}
        return rd.ops.attention.plan(q, cache, cache, True, **specs, batch_invariant=True)

    assert plan(2, 2).ir() == plan(50_000, 300).ir()


# Wide heads.


@pytest.mark.parametrize(("queries", "heads"), [([1, 1, 1], 16), ([2, 1, 2], 128), ([1, 30, 1], 16), ([3], 16)])
@pytest.mark.sampled(12)
def test_latent_attention(device, queries, heads):
    off_hopper_ignore("registers spill")
    (q, k, _), options = batch_of(queries, [300, 64, 5][: len(queries)], page=64, heads=(heads, 1), dim=576)
    check(device, (q, k, k[..., :512]), options, machine=small_machine())


def test_latent_values_are_read_with_their_keys_only_if_they_are_the_same_memory(device):
    off_hopper_ignore("registers spill")
    q, both = normal(1, 3, 2, 96), normal(2, 1, 200, 1, 96)
    for _ in range(2):  # the second time round, each call follows one of the other kind that has its shapes and strides
        for v in both[0, ..., :64], both[1, ..., :64]:
            check(device, (q, both[0], v), {})
    assert "v" not in "+".join(rd.ops.attention.plan(q, both[0], both[0, ..., :64]).schedule["depths"]).split("+")


@pytest.mark.parametrize("dims", [(512, 512), (576, 576), (320, 264), (300, 100)])
@pytest.mark.parametrize("queries", [2, 80])
@pytest.mark.long
def test_heads_of_over_256(device, dims, queries):
    off_hopper_ignore("registers spill")
    arguments = normal(2, queries, 4, dims[0]), normal(2, 150, 2, dims[0]), normal(2, 150, 2, dims[1], seed=1)
    is_too_wide = max(dims) > 512 and small_machine().scratchpad_bytes < 100 << 10
    with pytest.raises(rd.CompileError) if is_too_wide else nullcontext():
        check(device, arguments, {"causal": True})


@pytest.mark.parametrize("queries", [1, 80])
def test_a_small_scratchpad_takes_heads_of_over_512_only_if_they_are_latent(queries):
    q, k = normal(1, queries, 2, 576), normal(1, 150, 1, 576)
    assert "attention" in launched(q, k, k[..., :512], machine="rtx4090")
    with pytest.raises(rd.CompileError, match="rtx4090 has room for a head size of up to 512, not 576"):
        rd.ops.attention(q, k, k[..., :512].copy(), machine="rtx4090")


def test_the_widest_heads_have_no_gradients():
    import torch

    x = torch.ones(1, 1, 1, 520, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="heads of up to 512, not 520"):
        rd.ops.attention(x, x, x).sum().backward()


# Short sequences.


@pytest.mark.parametrize(("length", "dim"), [(197, 64), (257, 80), (256, 72), (210, 128), (280, 128), (577, 64)])
@pytest.mark.parametrize("more", [{}, {"sinks": normal(2, dtype=rd.float32), "scale": -0.1}], ids=["plain", "sinks"])
@pytest.mark.sampled(24)
def test_short_sequences_get_tiles_with_little_padding(device, length, dim, more):
    arguments = [normal(2, length, 2, dim, seed=seed) for seed in range(3)]
    check(device, arguments, more)
    tiles = rd.ops.attention._recipe(arguments, {}, "h100").recipe.main.constants
    assert -length % tiles["BN"] < 64 and -length % tiles["BM"] < 128


# Chosen keys.


def chosen_lists(tokens, key_heads, blocks, entries):
    """Distinct entries for each token and key head. Some stand for none, and so does all of the first token's list."""
    chance = np.random.default_rng(0)
    candidates = np.broadcast_to(np.arange(-2, blocks + 2), (*tokens, key_heads, blocks + 4))
    lists = np.int32(chance.permuted(candidates, axis=-1)[..., :entries])
    lists.reshape(-1, key_heads, entries)[0] = -1
    return lists


def as_mask(lists, block, group, starts=None):
    """The `mask_mod` that says the same, for the exact formula."""

    def mask_mod(b, h, i, j):
        own = lists[b, i, h // group] if starts is None else lists[starts[b] + i, h // group]
        return (own == (j // block)[..., None]).any(-1)

    return mask_mod


@pytest.mark.parametrize(("block", "entries"), [(1, 100), (8, 9), (32, 5), (128, 3)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.sampled(23)
def test_chosen_keys(device, block, entries, causal):
    arguments = normal(2, 3, 6, 64), normal(2, 300, 2, 64), normal(2, 300, 2, 64, seed=1)
    lists = chosen_lists((2, 3), 2, rd.cdiv(300, block), entries)
    options = {"causal": causal, "alibi": np.float32([0.01] * 6)}
    want = exact(*arguments, **options, mask_mod=as_mask(lists, block, 3))
    check(device, arguments, options, want, chosen=lists, chosen_block=block)


@pytest.mark.parametrize(("block", "entries", "page"), [(1, 600, 64), (64, 9, 16)])
@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.sampled(11)
def test_chosen_keys_of_a_cache_for_packed_queries(device, block, entries, page, multiprocessors):
    arguments, options = batch_of([2, 0, 3], [700, 5, 90], page, spare=1)
    lists = chosen_lists((6,), 1, rd.cdiv(700, block), entries)
    options["window"] = (600, 0)
    want = exact(*arguments, **options, mask_mod=as_mask(lists, block, 4, options["offsets"]))
    ours = {"chosen": np.int64(lists[:, 0]), "chosen_block": block, "machine": small_machine(multiprocessors)}
    check(device, arguments, options, want, **ours)


@pytest.mark.long
def test_chosen_keys_in_latent_attention(device):
    off_hopper_ignore("registers spill")
    q, k, lists = normal(1, 2, 128, 576), normal(1, 300, 1, 576), chosen_lists((1, 2), 1, 300, 130)
    want = exact(q, k, k[..., :512], mask_mod=as_mask(lists, 1, 128))
    check(device, (q, k, k[..., :512]), {}, want, chosen=lists)


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"chosen": np.zeros((1, 3, 5), np.int32)}, r"a list for each query, and so be \[1, 2, 'entries'\]"),
        ({"chosen": np.zeros((1, 2, 5), np.float32)}, "chosen must be int32 or int64"),
        ({"chosen": np.zeros((1, 2, 5), np.int32), "chosen_block": 0}, "chosen_block must be a number of keys"),
        ({"chosen_block": 64}, "there are none"),
        ({"batch_invariant": True, "machine": "virgo"}, "on GPUs, not on virgo"),
    ],
)
def test_bad_options(options, saying):
    x = normal(1, 2, 2, 64)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=saying):
        rd.ops.attention(x, x, x, **options)


def test_chosen_keys_have_no_gradients():
    import torch

    x = torch.ones(1, 1, 1, 32, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no gradients with chosen keys"):
        rd.ops.attention(x, x, x, chosen=torch.zeros(1, 1, 1, dtype=torch.int32)).sum().backward()
