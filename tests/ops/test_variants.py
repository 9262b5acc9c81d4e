"""Attention's options, alone and together. The bound is twice the error of the plain formula in 16 bits."""

import random

import numpy as np
import pytest
from softmax import exact
from support import error, normal, sass, small

import raddle as rd

AT_FULL_SPEED = pytest.mark.filterwarnings("error::raddle.PerformanceWarning")


def check(device, q, k, v, **options):
    """Returns the op's output, once that and the log-sum-exp are checked against the exact ones."""
    out, lse = device.call(rd.ops.attention, q, k, v, return_lse=True, **options)
    want, want_lse = exact(q, k, v, **options)
    plain, _ = exact(q, k, v, dtype=out.dtype, **options)
    assert out.shape == want.shape
    assert error(out, want) <= (0.04 if q.dtype == rd.float8_e4m3 else 2 * error(plain, want) + 1e-6)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-4, atol=2e-2 if "softcap" in options else 2e-3)
    return out


def inputs(queries, keys, batch=2, heads=(4, 2), dims=(128, 128), dtype=rd.bfloat16):
    """Random q, k and v. `heads` are those of q and of k, and `dims` the head sizes of k and of v."""
    shapes = (queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])
    return [normal(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def floats(*shape, seed=0):
    """A random array of float32."""
    return normal(*shape, dtype=rd.float32, seed=seed)


# Windows, masks and scores.


@pytest.mark.parametrize("causal", [False, True])
@AT_FULL_SPEED
@pytest.mark.sampled(3)
def test_windows(device, causal):
    for queries, keys, *window in (600, 600, 200, 30), (130, 700, 0, 0), (500, 140, 128, 127), (70, 70, 2**40, 2**40):
        check(device, *inputs(queries, keys, batch=1), causal=causal, window=tuple(window))
    check(device, *inputs(300, 400, batch=1), causal=causal, window=(None, 5))


@pytest.mark.parametrize("how", ["window", "mask", "mask_mod"])
def test_tiles_that_no_query_sees_are_not_read(device, how):
    q, k, v = inputs(128, 1024, batch=1)
    band = {
        "window": {"window": (128, None)},
        "mask": {"mask": np.arange(1024) >= np.arange(768, 896)[:, None]},
        "mask_mod": {"mask_mod": lambda b, h, i, j: j >= i + 768},
    }[how]
    want = exact(q, k, v, window=(128, None))[0]
    k[:, :768], v[:, :768] = np.nan, np.nan
    assert error(device.call(rd.ops.attention, q, k, v, **band), want) < 4e-3


def relative(s, b, h, i, j, table):
    """A score function that adds a bias for each head and distance."""
    return s + table[h, (i - j) % 37]


def same_document(b, h, i, j, documents):
    """A mask that keeps each query within its own document."""
    return documents[b, i] == documents[b, j]


def by_head(b, h, i, j):
    """A mask that hides whole tiles of keys, and differs from head to head."""
    return (j // 128 + h) % 3 != 0


def features(queries, keys):
    """The options that turn on each feature, by its name, for two sequences of 4 heads."""
    padding = np.arange(keys) >= np.array([0, keys // 2])[:, None, None, None]
    return {
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi": np.float32([0.5, 0.1, 0.01, 0])},
        "alibi for each sequence": {"alibi": abs(floats(2, 4)) / 20, "causal": True},
        "sinks": {"sinks": np.float32([-np.inf, 0, 6, 200]), "window": (20, 0)},
        "bias": {"bias": normal(2, 4, queries, keys)},
        "bias of -inf": {"bias": np.where(small(queries, keys) < 0, -np.inf, floats(queries, keys)), "causal": True},
        "bias of the least float": {"bias": np.where(padding, 0, np.finfo(np.float32).min / 2).astype(rd.bfloat16)},
        "mask": {"mask": small(1, 4, queries, keys) > 0},
        "padding": {"mask": padding, "causal": True},
        "score_mod": {"score_mod": relative, "tables": (floats(4, 37),)},
        "documents": {"mask_mod": same_document, "tables": (np.int32(np.arange(1024) // [[300], [77]]),)},
        "mask_mod by head": {"mask_mod": by_head, "causal": True},
    }


@pytest.mark.parametrize(("queries", "keys"), [(270, 528), (3, 531)], ids=["prefill", "decoding"])
@pytest.mark.parametrize("name", features(1, 1))
@pytest.mark.filterwarnings("ignore:.*test_variants.py.*gathered an element at a time")  # as `relative` asks for
@AT_FULL_SPEED
@pytest.mark.sampled(5)
def test_a_feature(device, name, queries, keys):
    check(device, *inputs(queries, keys), **features(queries, keys)[name])


@pytest.mark.parametrize(
    "dims", [(8, 8), (40, 72), (96, 96), (160, 160), (192, 128), (192, 192), (64, 256), (248, 8)], ids=str
)
@AT_FULL_SPEED
@pytest.mark.sampled(5)
def test_head_sizes(device, dims):
    check(device, *inputs(200, 300, batch=1, dims=dims), causal=True)
    check(device, *inputs(1, 300, batch=1, dims=dims))


# Packed sequences.


def packed(query_lengths, key_lengths, **sizes):
    """Random q, k and v for packed sequences of these lengths, and the options that give their offsets."""
    offsets = np.cumsum([0, *query_lengths], dtype=np.int32)
    key_offsets = np.cumsum([0, *key_lengths], dtype=np.int32)
    arrays = [x[0] for x in inputs(offsets[-1], key_offsets[-1], batch=1, **sizes)]
    return arrays, {"offsets": offsets, "key_offsets": key_offsets}


@pytest.mark.parametrize("causal", [False, True])
@AT_FULL_SPEED
@pytest.mark.long
def test_packed_sequences(device, causal):
    for lengths in ([0, 0, 1023], [0, 1, 2045]), ([128, 1, 300, 0, 77], [128, 200, 130, 9, 0]), ([0], [0]):
        arrays, offsets = packed(*lengths, heads=(2, 1))
        check(device, *arrays, causal=causal, **offsets)


def test_a_packed_sequence_is_not_spoilt_by_its_neighbours(device):
    (q, k, v), offsets = packed([100, 150, 90], [100, 150, 90])
    want = exact(q, k, v, **offsets)[0][100:250]
    for x in q, k, v:
        x[:100], x[250:] = np.nan, np.nan
    assert error(device.call(rd.ops.attention, q, k, v, **offsets)[100:250], want) < 4e-3


# Caches.


def cached(k, v, lengths, page=None):
    """Caches that hold so many keys and values of each sequence, and the options that describe them.

    With a `page` size, the pages are shuffled. What no sequence has is NaN, and the entry for a page that it does not
    need is -1.
    """
    lengths = np.int32(lengths)
    is_held = np.arange(k.shape[1])[:, None, None] < lengths[:, None, None, None]
    k, v = (np.where(is_held, x, np.nan).astype(x.dtype) for x in (k, v))
    if page is None:
        return [k, v], {"lengths": lengths}
    order = np.random.default_rng(0).permutation(k.shape[0] * k.shape[1] // page)
    pages = np.argsort(order).reshape(len(k), -1).astype(np.int32)
    pages[np.arange(pages.shape[1]) * page >= lengths[:, None]] = -1
    caches = [x.reshape(-1, page, *x.shape[2:])[order] for x in (k, v)]
    return caches, {"lengths": lengths, "pages": pages}


@pytest.mark.parametrize("queries", [1, 5, 150])
@pytest.mark.parametrize("page", [None, 16, 96, 256])
@AT_FULL_SPEED
@pytest.mark.sampled(5)
def test_a_cache(device, page, queries):
    q, k, v = inputs(queries, 768, batch=4, heads=(6, 2))
    arrays, cache = cached(k, v, [768, 0, 3, 531], page)
    check(device, q, *arrays, causal=True, **cache)


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("page", [16, 96, 256])
@pytest.mark.sampled(6)
def test_pages_behind_the_window_may_be_anything(device, page, queries):
    q, k, v = inputs(queries, 768, batch=4, heads=(6, 2))
    (k, v), cache = cached(k, v, [768, 0, 3, 531], page)
    options = {"causal": True, "window": (106, 0), **cache}
    pages = cache["pages"]
    want = exact(q, k, v, **options)[0]
    behind = (np.arange(pages.shape[1]) + 1) * page <= cache["lengths"][:, None] - queries - 106
    k[pages[behind]], v[pages[behind]] = np.nan, np.nan
    for entries in pages[behind], -1, 2**31 - 1:
        pages[behind] = entries
        assert error(device.call(rd.ops.attention, q, k, v, **options), want) < 4e-3
    pages[0, behind[0].sum()] = -1
    with pytest.raises(ValueError, match=rf"pages\[0, {behind[0].sum()}\] is -1"):
        device.call(rd.ops.attention, q, k, v, **options)


def test_the_pages_that_packed_queries_need_follow_from_their_count(device):
    """The second sequence asks nothing. The first query of the third sees one key of its second page."""
    q, offsets = inputs(8, 1, batch=1)[0][0], np.int32([0, 1, 1, 6])
    arrays, cache = cached(*inputs(1, 64, batch=3)[1:], [53, 64, 56], 16)
    options = {"window": (20, 0), "offsets": offsets, **cache}
    pages = cache["pages"]
    want = exact(q, *arrays, **options)[0]
    pages[0, :2], pages[1], pages[2, 0] = -1, -1, -1
    assert error(device.call(rd.ops.attention, q, *arrays, **options), want) < 4e-3
    pages[2, 1] = -1
    with pytest.raises(ValueError, match=r"pages\[2, 1\] is -1"):
        device.call(rd.ops.attention, q, *arrays, **options)


def test_appending_needs_only_the_pages_that_it_writes():
    cache, new = np.zeros((2, 16, 1, 8), rd.float16), np.ones((1, 2, 1, 8), rd.float16)
    arguments = cache, cache.copy(), new, new, np.int32([47])
    with pytest.raises(ValueError, match=r"pages\[0, 2\] is -1"):
        rd.ops.append_to_cache(*arguments, np.int32([[0, 0, -1, 1]]))
    assert rd.ops.append_to_cache(*arguments, np.int32([[-1, 99, 1, 0]])).tolist() == [49]
    assert np.argwhere(cache[..., 0, 0]).tolist() == [[0, 0], [1, 15]]


@pytest.mark.long
def test_a_cache_with_heads_first_and_many_parts(device):
    q, k, v = inputs(1, 4000, heads=(71, 1), dims=(64, 64))
    check(device, q, k, v, lengths=np.int32([4000, 1111]))
    q, k, v = inputs(1, 300, heads=(3, 3))
    (k, v), cache = cached(k, v, [290, 65])
    check(device, q, *(x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (k, v)), **cache)


@pytest.mark.parametrize("queries", [[1, 1, 0, 4], [1, 200, 0, 30]], ids=str)
@AT_FULL_SPEED
@pytest.mark.sampled(3)
def test_packed_queries_on_pages(device, queries):
    (q, _, _), offsets = packed(queries, queries)
    arrays, cache = cached(*inputs(1, 512, batch=4)[1:], [500, 333, 7, 30], 128)
    check(device, q, *arrays, causal=True, offsets=offsets["offsets"], **cache)


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float8_e4m3], ids=str)
def test_appending(device, page, dtype):
    _, k, v = inputs(1, 64, batch=3, heads=(1, 9), dims=(64, 40), dtype=dtype)
    (want_k, want_v), after = cached(k, v, [20, 35, 64], page)
    before = after["lengths"] - 20
    caches, _ = cached(k, v, before, page)

    def last_20(x, scale):
        tokens = np.stack([x[b, start : start + 20] for b, start in enumerate(before)])
        return (tokens.astype(rd.float32) * scale).astype(rd.bfloat16)

    def append(*arrays, **options):
        return rd.ops.append_to_cache(*arrays, **options), *arrays[:2]

    k_scale, v_scale = np.float32(2 ** small(3, 9, dtype=np.float32)), 0.5
    new = last_20(k, k_scale[:, None, :, None]), last_20(v, v_scale)
    got = device.call(append, *caches, *new, before, after.get("pages"), k_scale=k_scale, v_scale=v_scale)
    for mine, theirs in zip(got, (after["lengths"], want_k, want_v)):
        np.testing.assert_array_equal(np.float32(mine), np.float32(theirs))


def test_appends_that_would_lose_keys_are_refused():
    cache, new = np.zeros((2, 16, 1, 8), rd.float16), np.ones((2, 1, 1, 8), rd.float16)
    arguments = cache, cache.copy(), new, new, np.int32([3, 5])
    with pytest.raises(ValueError, match="page 1 would be appended to twice"):
        rd.ops.append_to_cache(*arguments, np.int32([[1], [1]]))
    with pytest.raises(ValueError, match="neither can be 0"):
        rd.ops.append_to_cache(*arguments, v_scale=0.0)
    assert not cache.any()


@pytest.mark.parametrize("check", [True, False])
def test_appending_past_the_end_changes_no_other_page(check):
    cache, new = np.zeros((2, 16, 1, 8), rd.float16), np.ones((1, 3, 1, 8), rd.float16)
    arguments = cache, cache.copy(), new, new, np.int32([15]), np.int32([[1]])
    if check:
        with pytest.raises(ValueError, match="sequence 0 has 15 keys and gets 3 more, but the cache holds 0 to 16"):
            rd.ops.append_to_cache(*arguments)
    else:
        rd.ops.append_to_cache(*arguments, check=False)
    assert np.argwhere(cache[..., 0, 0]).tolist() == ([] if check else [[1, 15]])


# 8-bit floats.


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.sampled(3)
def test_fp8(device, dim):
    scales = {"q_scale": abs(floats(2, 2)), "k_scale": 0.7, "v_scale": np.float32(3)[None]}
    for queries, keys, causal in (300, 300, True), (130, 1001, False), (2, 700, True):
        out = check(device, *inputs(queries, keys, dims=(dim, dim), dtype=rd.float8_e4m3), causal=causal, **scales)
        assert out.dtype == rd.bfloat16


@pytest.mark.parametrize("queries", [1, 140])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float8_e4m3], ids=str)
@AT_FULL_SPEED
@pytest.mark.sampled(3)
def test_a_cache_in_fp8(device, queries, dtype):
    q, k, v = inputs(queries, 512, dtype=rd.float8_e4m3)
    arrays, cache = cached(k, v, [512, 201], 128)
    check(device, q.astype(dtype), *arrays, causal=True, k_scale=0.5, v_scale=abs(floats(2)), **cache)


@pytest.mark.parametrize("name", ["bias", "mask", "padding"])
@pytest.mark.sampled(3)
@AT_FULL_SPEED
def test_decoding_with_terms_of_any_length_builds_without_a_warning(name):
    assert rd.ops.attention.plan(*inputs(3, 531), **features(3, 531)[name]).binary


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float8_e4m3], ids=str)
@pytest.mark.long
def test_a_prefill_from_a_cache_in_fp8_does_not_spill(dim, dtype):
    q, cache = rd.spec((8, 2048, 32, dim), dtype), rd.spec((512, 128, 8, dim), rd.float8_e4m3)
    tables = {"lengths": rd.spec((8,), rd.int32), "pages": rd.spec((8, 64), rd.int32)}
    assert rd.ops.attention.plan(q, cache, cache, causal=True, **tables).report()["spilled_bytes"] == 0


def test_fp8_runs_on_the_matrix_unit_as_it_is():
    q = rd.spec((1, 4096, 16, 128), rd.float8_e4m3)
    text = sass(rd.ops.attention.plan(q, q, q))
    assert "QGMMA" in text
    assert "HGMMA" not in text


# Options together, bad options, and the rest.


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(5)
def test_features_together(device, seed):
    chance = random.Random(seed)
    queries, keys = chance.choice([1, 7, 65, 200]), chance.choice([96, 384])
    sizes = {
        "dims": chance.choice([(64, 64), (80, 128), (128, 128)]),
        "dtype": chance.choice([rd.float16, rd.bfloat16]),
    }
    q, k, v = inputs(queries, keys, **sizes)
    options = {"window": chance.choice([(None, None), (50, 9)]), "scale": chance.choice([None, -0.1])}
    choices = features(queries, keys)
    del choices["bias of the least float"], choices["score_mod"]
    for name in chance.sample(sorted(choices), 3):
        options |= choices[name]
    if options.get("mask_mod") is by_head:
        options.pop("tables", None)
    check(device, q, k, v, **options)
    if "bias" not in options and "mask" not in options:
        arrays, cache = cached(k, v, [keys - 5, 40], chance.choice([None, 32]))
        offsets = np.int32([0, queries - 1, 2 * queries])
        check(device, q.reshape(-1, *q.shape[2:]), *arrays, offsets=offsets, **cache, **options)


def test_one_block_mask_serves_all_that_share_the_mask():
    def block_mask_shape(**options):
        classifying = rd.ops.attention._recipe(inputs(256, 256), options).recipe.launches[0]
        _, _, kinds, *_ = classifying.arguments
        return kinds.shape

    assert block_mask_shape(mask_mod=by_head) == (1, 4, 2, 2)
    for name in "documents", "padding":
        assert block_mask_shape(**features(256, 256)[name]) == (2, 1, 2, 2)


ONE, TWO = np.int32([0, 8]), np.int32([8, 8])


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"window": (-1, 0)}, "each None or a count of keys"),
        ({"window": [3, 0]}, "must be a tuple"),
        ({"softcap": 0}, "softcap must be None or a number"),
        ({"alibi": floats(3)}, r"alibi has shape \(3,\), which does not broadcast to \(2, 4\)"),
        ({"alibi": 0.5}, "alibi must be an array, not float"),
        ({"sinks": [0.0] * 4}, "sinks: expected a numpy, torch or CuPy array"),
        ({"mask": floats(8, 8)}, "mask must be bool, not float32"),
        ({"bias": (floats(8, 8),)}, "bias must be an array, not tuple"),
        ({"score_mod": 3}, "score_mod must be a function"),
        ({"mask_mod": by_head, "tables": floats(3)}, "tables must be a tuple of arrays"),
        ({"score_mod": lambda b, h, i, j: i > j}, "score_mod must take s, b, h, i, j and 0 tables: too many"),
        ({"tables": (floats(3),)}, "tables are for score_mod or mask_mod, and there is none"),
        ({"offsets": ONE}, "with no batch if they have offsets"),
        ({"lengths": np.int32([8, 9])}, "sequence 1 has 9 keys, but the cache holds 0 to 8"),
        ({"lengths": np.int16([8, 8])}, "lengths must be int32 or int64, not int16"),
        ({"pages": TWO[:, None]}, "needs lengths too"),
        ({"lengths": TWO, "pages": np.int32([[0], [2]])}, r"pages\[1, 0\] is 2, but the cache has 2 pages"),
        ({"k_scale": -1.0}, "k_scale must be finite and not negative"),
    ],
)
def test_bad_options(options, saying):
    with pytest.raises((TypeError, ValueError), match=saying):
        rd.ops.attention(*inputs(8, 8), **options)


def test_bad_offsets_are_refused_and_if_unchecked_touch_nothing_else(device):
    arrays, offsets = packed([40, 60], [40, 60])
    offsets["key_offsets"] = np.int32([0, 2**30, -5])
    with pytest.raises(ValueError, match="key_offsets must rise from 0 to the 100 tokens"):
        device.call(rd.ops.attention, *arrays, **offsets)
    want = exact(*arrays, offsets=offsets["offsets"], key_offsets=np.int32([0, 100, 100]))[0]
    assert error(device.call(rd.ops.attention, *arrays, **offsets, check=False), want) < 4e-3


def test_a_fault_in_a_mod_has_its_line():
    with pytest.raises(rd.CompileError, match=r"test_variants.py:\d+: a condition must be a scalar"):
        rd.ops.attention(*inputs(40, 40), mask_mod=lambda b, h, i, j: i >= j and j > 3)


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_fp8_that_the_copy_engine_cannot_address(device):
    given = inputs(70, 200, heads=(1, 1), dims=(40, 24), dtype=rd.float8_e4m3)
    check(device, *given)
    assert "ordinary loads" in rd.ops.attention.plan(*given).report()["slow_paths"][0]


@pytest.mark.gpu
def test_a_page_past_2_to_the_31_elements():
    import torch

    q, k, v = (torch.from_numpy(x).cuda() for x in inputs(1, 32, batch=1, heads=(8, 8), dtype=rd.float16))
    caches = torch.empty(2, 2**17 + 9, 16, 8, 128, dtype=q.dtype, device="cuda")
    pages, lengths = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([[2**17 + 8, 2**17]], [0]))
    lengths = rd.ops.append_to_cache(*caches, k[:, :30], v[:, :30], lengths, pages)
    want = exact(*(x[:, :30].cpu().numpy() for x in (q, k, v)))[0]
    assert error(rd.ops.attention(q, *caches, lengths=lengths, pages=pages).cpu(), want) < 1e-3


def first_head_sees_all(b, h, i, j):
    """A mask that is causal only for the later heads of the first sequence."""
    return ~(h > 0) | ~(b == 0) | (j <= i)


def later_heads_are_steeper(s, b, h, i, j):
    """A score function that doubles all scores but those of the first sequence's first head."""
    return s * (1 + (~(h == 0) | ~(b == 0)))


@pytest.mark.parametrize("queries", [20, 1])
@pytest.mark.sampled(2)
def test_mods_may_invert_conditions_on_the_sequence_and_the_head(device, queries):
    def with_numpys_b(mod, place):
        """The reference counts sequences with Python's integers, for which `~` of a comparison is no `not`."""
        return lambda *given: mod(*given[:place], np.int32(given[place]), *given[place + 1 :])

    given = inputs(queries, 30, heads=(2, 2), dims=(32, 32))
    out = device.call(rd.ops.attention, *given, mask_mod=first_head_sees_all, score_mod=later_heads_are_steeper)
    mods = {"mask_mod": with_numpys_b(first_head_sees_all, 0), "score_mod": with_numpys_b(later_heads_are_steeper, 1)}
    assert error(out, exact(*given, **mods)[0]) < 4e-3
