"""What servers and FlashAttention's own tests ask of the drop-ins, beyond the three plain functions."""

import numpy as np
import pytest
import torch
from rotary import tables, turned
from softmax import exact
from support import error

from raddle.api.arguments import on_host
from raddle.compat import fla, flash_attn, flash_attn_3

each_version = pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["2", "3"])


def normal(*shape):
    return torch.randn(shape).half()


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def agrees(results, *arrays, limit=1e-3, **options):
    out, lse = exact(*map(on_host, arrays), **{name: on_host(x) for name, x in options.items()})
    assert results[0].shape == out.shape and error(on_host(results[0]), out) < limit
    np.testing.assert_allclose(on_host(results[1]), lse, atol=5e-3)


# Tensors that hold several of q, k and v.


@pytest.mark.parametrize("form", ["qkv", "kv", "varlen-qkv", "varlen-kv", "version-3", "version-3-heads"])
@pytest.mark.sampled(5)
def test_the_packed_functions(where, form):
    qkv, ends, options = normal(2, 20, 3, 2, 32), integers(0, 20, 40), {"causal": True, "return_attn_probs": True}
    flat = qkv.flatten(0, 1)
    results = {
        "qkv": lambda: flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, 0.3, **options),
        "kv": lambda: flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], 0.0, 0.3, **options),
        "varlen-qkv": lambda: flash_attn.flash_attn_varlen_qkvpacked_func(flat, ends, 20, 0.0, 0.3, **options),
        "varlen-kv": lambda: flash_attn.flash_attn_varlen_kvpacked_func(
            flat[:, 0], flat[:, 1:], ends, ends, 20, 20, 0.0, 0.3, **options
        ),
        "version-3": lambda: flash_attn_3.flash_attn_qkvpacked_func(qkv, 0.3, **options),
        "version-3-heads": lambda: flash_attn_3.flash_attn_qkvpacked_func(
            qkv.flatten(2, 3), 0.3, num_heads_q=2, **options
        ),
    }[form]()
    assert len(results) == (2 if "version-3" in form else 3)
    if "varlen" in form:
        agrees(results, *flat.unbind(1), scale=0.3, causal=True, offsets=ends, key_offsets=ends)
    else:
        agrees(results, *qkv.unbind(2), scale=0.3, causal=True)


def plain(q, k, v):
    """Attention of one sequence in torch's float64, for its gradients."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(0, 1)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
def test_the_gradient_of_a_packed_tensor_with_an_odd_head_size(where):
    qkv, d_out = normal(1, 30, 3, 2, 59).requires_grad_(), normal(1, 30, 2, 59)
    (got,) = torch.autograd.grad(flash_attn.flash_attn_qkvpacked_func(qkv), qkv, d_out)
    (want,) = torch.autograd.grad(plain(*qkv[0].unbind(1)), qkv, d_out[0].double())
    assert error(got.cpu(), want.cpu()) < 2e-3


# Windows, and the servers' keywords.


@pytest.mark.long
def test_a_window_may_be_none_or_a_tensor(where):
    q, k, v = normal(3, 1, 40, 2, 32)
    sides = torch.tensor([9, 2], device="cpu")
    for size, window in (None, (None, None)), (sides, (9, 2)), (tuple(sides), (9, 2)), ([None, -1], (None, None)):
        agrees(flash_attn_3.flash_attn_func(q, k, v, window_size=size, return_attn_probs=True), q, k, v, window=window)
    if where == "cuda":
        with pytest.raises(ValueError, match="window_size must be on the CPU"):
            flash_attn.flash_attn_func(q, k, v, window_size=sides.cuda())


def paged_batch():
    """Packed queries with two spare rows, the caches, and the op's options for them."""
    options = {"offsets": integers(0, 1, 1, 4), "lengths": integers(20, 0, 7), "sinks": normal(4)}
    return normal(6, 4, 32), *normal(2, 4, 16, 2, 32), options | {"pages": integers([3, 1], [0, 0], [2, 0])}


@each_version
def test_vllms_call(where, module):
    q, k, v, options = paged_batch()
    out = torch.empty_like(q)
    metadata = flash_attn_3.get_scheduler_metadata(3, 3, 20, 4, 2, 32, options["lengths"], page_size=16, causal=True)
    assert (metadata.ndim, metadata.dtype, metadata.device) == (1, torch.int32, q.device)
    results = module.flash_attn_varlen_func(
        **{"q": q, "k": k, "v": v, "out": out, "cu_seqlens_q": options["offsets"], "seqused_k": options["lengths"]},
        **{"max_seqlen_q": 3, "max_seqlen_k": 20, "softmax_scale": 0.2, "causal": True, "alibi_slopes": None},
        **{"window_size": None, "block_table": options["pages"], "softcap": 0, "scheduler_metadata": metadata},
        **{"fa_version": 3, "q_descale": None, "num_splits": 0, "s_aux": options["sinks"], "return_softmax_lse": True},
        **{"q_v": None, "dynamic_causal": None, "mask_mod": None, "aux_tensors": None, "cp_world_size": 1},
    )
    assert len(results) == 2 and results[0] is out
    agrees(results, q, k, v, scale=0.2, causal=True, **options)


@each_version
def test_sglangs_call(where, module):
    q, k, v, options = paged_batch()
    out, before = torch.empty_like(q), k.clone()
    results = module.flash_attn_with_kvcache(
        **{"q": q, "k_cache": k, "v_cache": v, "page_table": options["pages"], "cache_seqlens": options["lengths"]},
        **{"cu_seqlens_q": options["offsets"], "cu_seqlens_k_new": integers(0, 20, 20, 27), "max_seqlen_q": 3},
        **{"softmax_scale": 0.2, "causal": True, "window_size": (-1, -1), "softcap": 0.0, "return_softmax_lse": True},
        **{"num_splits": 0, "out": out, "sinks": options["sinks"], "ver": 3, "only_qv": False, "max_seqlen_k": 20},
    )
    assert results[0] is out and torch.equal(k, before)
    agrees(results, q, k, v, scale=0.2, causal=True, **options)


@pytest.mark.filterwarnings("error::raddle.PerformanceWarning")
def test_the_servers_latent_calls_read_one_cache_in_place(where):
    q, cache = normal(3, 4, 96), normal(4, 16, 1, 96)
    qv, rotated = q.split([64, 32], -1)
    v, k = (x.unsqueeze(2) for x in cache[:, :, 0].split([64, 32], -1))  # their heads' strides differ
    options = {"offsets": integers(0, 2, 3), "lengths": integers(20, 7), "pages": integers([3, 1], [0, 2])}
    common = {"cu_seqlens_q": options["offsets"], "page_table": options["pages"], "return_softmax_lse": True}
    results = flash_attn.flash_attn_varlen_func(rotated, k, v, q_v=qv, seqused_k=options["lengths"], **common)
    agrees(results, q, cache, v, **options)

    new = normal(2, 1, 1, 96)
    appended = {"k": new[..., 64:], "v": new[..., :64], "cache_seqlens": options["lengths"] - 1}
    results = flash_attn_3.flash_attn_with_kvcache(rotated, k, v, qv=qv, **appended, **common)
    assert torch.equal(cache[0, 6], new[1, 0])
    agrees(results, q, cache, v, **options)


@pytest.mark.long
def test_qv_on_keys_and_values_that_lie_apart(where):
    q, qv, k, v = normal(2, 3, 2, 32), normal(2, 3, 2, 64), normal(2, 40, 1, 32), normal(2, 40, 1, 64)
    with pytest.warns(UserWarning, match="copies the whole cache"):
        results = flash_attn_3.flash_attn_with_kvcache(q, k, v, qv=qv, return_softmax_lse=True)
    agrees(results, torch.cat([q, qv], -1), torch.cat([k, v], -1), v)

    def plain(q, qv, k, v):
        scores = torch.einsum("bihd,bjd->bhij", q, k[:, :, 0]) + torch.einsum("bihd,bjd->bhij", qv, v[:, :, 0])
        return torch.einsum("bhij,bjd->bihd", (scores * 96**-0.5).softmax(-1), v[:, :, 0])

    both = torch.cat([v, k], -1)
    mapped = torch.vmap(lambda x: flash_attn_3.flash_attn_func(q, x[..., 64:], x[..., :64], qv=qv))(both[None])
    assert error(on_host(mapped[0]), on_host(results[0])) < 1e-3

    given = [x.requires_grad_() for x in (q, qv, k, v)]
    got = torch.autograd.grad(flash_attn_3.flash_attn_func(q, k, v, qv=qv).square().sum(), given)
    want = torch.autograd.grad(plain(*[x.float() for x in given]).square().sum(), given)
    assert max(error(on_host(a), on_host(b)) for a, b in zip(got, want)) < 5e-3


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"q_v": torch.ones(1)}, "qv must be a tensor of shape"),
        ({"q_v": torch.ones(1), "k_descale": 2.0}, "does not support qv together with descales"),
        ({"cp_world_size": 2}, "does not support cp_world_size"),
        ({"mask_mod": max}, "does not support mask_mod"),
        ({"cache_leftpad": integers(1)}, "does not support cache_leftpad"),
        ({"casual": True}, "does not support casual"),
        ({"s_aux": torch.ones(1), "sinks": torch.ones(1)}, "sinks is given twice"),
        ({"cu_seqlens_k": None, "seqused_k": integers(4)}, "packed keys need cu_seqlens_k"),
        ({"seqused_q": integers(5)}, "seqused_q must be from 0 to the sequence's length"),
        ({"seqused_k": integers(1, 1)}, "seqused_k must have an int32 or int64 for each of the 1 sequences"),
    ],
)
@each_version
def test_what_is_refused(module, options, saying):
    q, ends = normal(4, 1, 8), integers(0, 4)
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=saying):
        module.flash_attn_varlen_func(q, q, q, ends, **{"cu_seqlens_k": ends} | options)


# Tokens that do not count.

STARTS, USED_QUERIES, USED_KEYS = [0, 20, 25], [17, 0, 9], [11, 5, 15]


def with_unused_tokens():
    """Packed q, k and v, with NaN in the tokens that do not count."""
    q, k, v = normal(3, 40, 2, 32)
    for x, counts in (q, USED_QUERIES), (k, USED_KEYS), (v, USED_KEYS):
        for start, end, count in zip(STARTS, [*STARTS[1:], 40], counts):
            x[start + count : end] = torch.nan
    return q, k, v


@pytest.mark.parametrize("keys", ["packed", "cache", "pages"])
@pytest.mark.sampled(3)
def test_seqused(where, keys):
    (q, k, v), ends, slopes = with_unused_tokens(), integers(*STARTS, 40), torch.rand(3, 2)
    given, options = (k, v, ends, ends), {}
    if keys != "packed":
        caches = [torch.stack([x[start : start + 15] for start in STARTS]) for x in (k, v)]
        if keys == "pages":
            caches, options = [x.flip(0) for x in caches], {"page_table": integers([2], [1], [0])}
        given = *caches, ends
    options |= {"seqused_q": integers(*USED_QUERIES), "seqused_k": integers(*USED_KEYS), "alibi_slopes": slopes}
    out, lse = flash_attn_3.flash_attn_varlen_func(q, *given, causal=True, return_attn_probs=True, **options)
    for b in 0, 2:
        rows, seen = (slice(STARTS[b], STARTS[b] + counts[b]) for counts in (USED_QUERIES, USED_KEYS))
        own = out[None, rows], lse[None, :, rows]
        agrees(own, q[None, rows], k[None, seen], v[None, seen], causal=True, alibi=slopes[b])
    assert not out[q.isnan()].any()


@pytest.mark.long
def test_unused_tokens_have_gradients_of_0(where):
    leaves, ends, d_out = (
        [x.clone().requires_grad_() for x in with_unused_tokens()],
        integers(*STARTS, 40),
        normal(40, 2, 32),
    )
    out = flash_attn_3.flash_attn_varlen_func(
        *leaves, ends, ends, 20, 20, integers(*USED_QUERIES), integers(*USED_KEYS)
    )
    q, k, v = leaves
    loss = 0
    for start, queries, keys in zip(STARTS, USED_QUERIES, USED_KEYS):
        rows, seen = slice(start, start + queries), slice(start, start + keys)
        loss += (plain(q[rows], k[seen], v[seen]) * d_out[rows]).sum()
    for mine, theirs in zip(torch.autograd.grad(out, leaves, d_out), torch.autograd.grad(loss, leaves)):
        assert error(mine.cpu(), theirs.cpu()) < 2e-3


@pytest.mark.parametrize("layout", ["rows", "picked-rows", "pages", "heads-first"])
@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])
@pytest.mark.sampled(16)
def test_cache_leftpad(where, layout, queries, packed):
    pads, lengths, slopes = [37, 0, 5], [50, 9, 5], torch.rand(3, 4) / 4
    q, new, caches = normal(3, queries, 4, 32), normal(2, 3, 2, 2, 32), normal(2, 3, 64, 2, 32)
    want = caches.clone()
    for b, (pad, length) in enumerate(zip(pads, lengths)):
        want[:, b, length : length + 2] = new[:, b]
        if "rows" in layout:
            caches[:, b, :pad] = torch.nan
    options = {"cache_seqlens": integers(*lengths), "cache_leftpad": integers(*pads), "alibi_slopes": slopes}
    if layout == "picked-rows":
        caches, options["cache_batch_idx"] = caches.flip(1), integers(2, 1, 0)
    elif layout == "pages":
        caches, options["page_table"] = caches.view(2, 6, 32, 2, 32).flip(1), integers([5, 4], [3, 2], [1, 0])
    elif layout == "heads-first":
        caches = caches.transpose(2, 3).contiguous().transpose(2, 3)
    out = torch.empty(queries, 3, 4, 32).half().transpose(0, 1) if queries == 2 and not packed else torch.empty_like(q)
    if packed:
        options |= {"cu_seqlens_q": integers(0, 1, 2, 3) * queries, "out": out.flatten(0, 1)}
    results = flash_attn.flash_attn_with_kvcache(
        q.flatten(0, 1) if packed else q, *caches, *new, causal=True, return_softmax_lse=True, **{"out": out} | options
    )
    lse = results[1].unflatten(1, (3, queries)).transpose(0, 1) if packed else results[1]
    assert results[0].data_ptr() == out.data_ptr()
    for b, (pad, length) in enumerate(zip(pads, lengths)):
        keys = want[:, b : b + 1, pad : length + 2]
        agrees((out[b : b + 1], lse[b : b + 1]), q[b : b + 1], *keys, causal=True, alibi=slopes[b])


def test_with_one_split_left_padding_gives_the_same_bits_in_any_cache(where):
    q, caches = normal(2, 1, 2, 64), normal(2, 2, 400, 1, 64)

    def first(k, v, batch=1, **options):
        options |= {"cache_seqlens": integers(300, 5)[:batch], "cache_leftpad": integers(37, 0)[:batch]}
        return flash_attn_3.flash_attn_with_kvcache(q[:batch], k, v, causal=True, num_splits=1, **options)[0]

    assert torch.equal(first(*caches[:, :1, :320]), first(*caches[:, :, :320], batch=2))
    assert torch.equal(first(*caches[:, :1, :320]), first(*caches[:, :1]))


# New keys.


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"page_table": integers([9, 1], [2, 3])}, r"pages\[0, 0\] is 9"),
        ({"sinks": normal(3)}, "sinks must have shape"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"cache_seqlens": integers(32, 4)}, "sequence 0 has 3"),
    ],
)
def test_a_refused_call_appends_nothing(wrong, words):
    caches, options = (
        normal(2, 4, 16, 2, 64),
        {"cache_seqlens": integers(17, 4), "page_table": integers([0, 1], [2, 3])},
    )
    before = caches.clone()
    with pytest.raises(ValueError, match=words):
        flash_attn_3.flash_attn_with_kvcache(normal(2, 1, 4, 64), *caches, *normal(2, 2, 1, 2, 64), **options | wrong)
    assert torch.equal(caches, before)


@pytest.mark.parametrize("kind", ["autocast", "out=q"])
def test_the_checks_before_appending_refuse_no_more_than_attention_does(kind):
    q, caches, new = normal(1, 1, 2, 32), normal(2, 1, 8, 2, 32), normal(2, 1, 1, 2, 32)
    options = {"cache_seqlens": 3}
    if kind == "out=q":  # attention reads a rotated copy of q
        options |= {"rotary_cos": normal(8, 8), "rotary_sin": normal(8, 8)}
    want = flash_attn.flash_attn_with_kvcache(q, *caches, *new, **options)
    with torch.autocast("cpu", torch.float16, enabled=kind == "autocast"):
        given = {"out": q} if kind == "out=q" else {}
        got = flash_attn.flash_attn_with_kvcache(q if given else q.float(), *caches, *new, **options, **given)
    assert torch.equal(got, want)


@pytest.mark.parametrize("options", [{"causal": True}, {}, {"window_size": (5, 1)}], ids=["causal", "all", "window"])
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.sampled(6)
def test_rotary_tables(where, options, interleaved):
    q, new, caches, lengths = normal(2, 3, 4, 32), normal(2, 2, 3, 2, 32), normal(2, 2, 32, 2, 32), [20, 0]
    cos, sin = tables(32, 8, np.float16)
    positions = np.add.outer(lengths, range(3))
    want = on_host(caches).copy()
    for b, rows in enumerate(positions):
        want[:, b, rows] = turned(on_host(new[0, b]), cos, sin, rows, interleaved), on_host(new[1, b])
    want_q = turned(on_host(q), cos, sin, positions if options else positions[:, :1], interleaved)

    given = q, *caches, *new, torch.tensor(cos), torch.tensor(sin), integers(*lengths)
    results = flash_attn.flash_attn_with_kvcache(
        *given, rotary_interleaved=interleaved, return_softmax_lse=True, **options
    )
    np.testing.assert_allclose(on_host(caches), want, rtol=2e-3, atol=1e-6)
    masking = {"causal": "causal" in options, "window": options.get("window_size", (None, None))}
    agrees(results, want_q, *want, lengths=np.add(lengths, 3), **masking)


def everything(q, k_cache, v_cache, k, v, cos, sin, lengths, rows, table, query_ends, key_ends, positions, out):
    """Packed queries and new keys, rotated from positions of their own, on rows that are picked from a page table."""
    options = {"cu_seqlens_q": query_ends, "cu_seqlens_k_new": key_ends, "rotary_seqlens": positions, "out": out}
    given = q, k_cache, v_cache, k, v, None, cos, sin, lengths, rows, None, table
    return flash_attn_3.flash_attn_with_kvcache(*given, causal=True, return_softmax_lse=True, **options)[:2]


def arguments_of_everything():
    q, rotary = normal(4, 4, 32), [torch.tensor(x) for x in tables(64, 16)]
    indices = integers(15, 3), integers(2, 0), integers([1, 0], [9, 9], [3, 2]), integers(0, 1, 4), integers(0, 2, 5)
    return [q, *(normal(4, 16, 2, 32) for _ in "kv"), *normal(2, 5, 2, 32), *rotary, *indices, integers(40, 7), -q]


@pytest.mark.parametrize("how", ["eager", pytest.param("compiled", marks=pytest.mark.long)])
def test_packed_new_keys_on_picked_pages(where, how):
    given = arguments_of_everything()
    q, k_cache, v_cache, k, v, cos, sin = (on_host(x).copy() for x in given[:7])
    places = [3, 2, 1, 1, 1], [15, 0, 3, 4, 5]
    k_cache[places], v_cache[places] = turned(k, cos, sin, [40, 41, 7, 8, 9], True), v
    results = (torch.compile(everything, fullgraph=True, backend="aot_eager") if how == "compiled" else everything)(
        *given
    )
    np.testing.assert_allclose(on_host(torch.stack(given[1:3])), [k_cache, v_cache], rtol=2e-3, atol=1e-6)
    batch = {"offsets": [0, 1, 4], "lengths": [17, 6], "pages": np.array([[3, 2], [1, 0]])}
    agrees((given[-1], results[1]), turned(q, cos, sin, [40, 7, 8, 9], True), k_cache, v_cache, causal=True, **batch)


def spans(q, k_cache, v_cache, pads, used, ends):
    """Left padding by both of its ways, and then unused tokens."""
    q = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, cache_leftpad=pads)
    q = flash_attn.flash_attn_with_kvcache(q, k_cache[:, :12], v_cache[:, :12], cache_leftpad=pads).flatten(0, 1)
    return (flash_attn_3.flash_attn_varlen_func(q, q, q, ends, ends, seqused_q=used, seqused_k=used),)


def arguments_of_spans():
    return [normal(2, 3, 2, 32), *normal(2, 2, 16, 2, 32), integers(4, 0), integers(2, 3), integers(0, 3, 6)]


@pytest.mark.long
def test_spans_compile_as_one_graph(where):
    given = arguments_of_spans()
    assert torch.equal(torch.compile(spans, fullgraph=True, backend="aot_eager")(*given)[0], spans(*given)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "make"), [(everything, arguments_of_everything), (spans, arguments_of_spans)])
def test_they_never_wait_and_so_can_be_captured(function, make):
    with torch.device("cuda"):
        held, fresh = make(), make()
    function(*held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        results = function(*held)
    for x, new in zip(held, fresh):
        x.copy_(new)
    graph.replay()
    torch.testing.assert_close(results, function(*fresh), rtol=0, atol=0)


# The other functions.


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.sampled(2)
def test_flash_attn_combine(where, dtype):
    parts, lses = torch.randn(5, 2, 3, 9, 59), 100 * torch.randn(5, 2, 9, 3).transpose(2, 3)
    lses[1:3, 0], lses[:, 1, 2] = -torch.inf, -torch.inf
    want_lse = lses.double().logsumexp(0)
    want = (parts * (lses - want_lse).exp().nan_to_num()[..., None]).sum(0)
    parts[lses.isinf()] = torch.nan
    given = None if dtype is None else torch.empty(2, 3, 9, 59, dtype=dtype)
    out, lse = flash_attn_3.flash_attn_combine(parts, lses, given, dtype)
    assert given is None or out is given
    torch.testing.assert_close(out, want.to(dtype or torch.float32), atol=1e-4, rtol=1e-4 if dtype is None else 8e-3)
    torch.testing.assert_close(lse, want_lse.float())
    compiled = torch.compile(flash_attn_3.flash_attn_combine, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(parts, lses, out_dtype=dtype), (out, lse), rtol=0, atol=0)


@pytest.mark.parametrize("name", fla.__all__)
@pytest.mark.sampled(4)
def test_flas_transpose_state_layout(where, name):
    (q, k), v, state = normal(2, 1, 1, 1, 16) / 4, normal(1, 1, 1, 32), torch.randn(1, 1, 32, 16)
    given = {"g": torch.zeros(q.shape if "kda" in name else (1, 1, 1)), "beta": torch.ones(1, 1, 1)}
    given |= {"initial_state": state, "output_final_state": True, "transpose_state_layout": True}
    _, final = getattr(fla, name)(q, k, v, **given)
    key = k.float().flatten()
    torch.testing.assert_close(final, state + (v.flatten() - state @ key)[..., None] * key)
    with pytest.raises(ValueError, match="another name for state_v_first"):
        getattr(fla, name)(q, k, v, **given, state_v_first=True)


@pytest.mark.parametrize(("splits", "is_invariant"), [(0, False), (1, True)])
def test_one_split_on_a_cache_asks_for_invariance(monkeypatch, splits, is_invariant):
    calls = []
    monkeypatch.setattr("raddle.ops.attention", lambda *arguments, **options: calls.append(options))
    x, ends = torch.ones(1, 1, 1, 8), torch.tensor([0, 1], dtype=torch.int32)
    for module in flash_attn, flash_attn_3:
        module.flash_attn_with_kvcache(x, x, x, cache_seqlens=1, num_splits=splits)
        module.flash_attn_varlen_func(x[0], x, x, ends, ends, 1, 1, num_splits=splits)
    assert [options.get("batch_invariant", False) for options in calls] == [is_invariant] * 4
