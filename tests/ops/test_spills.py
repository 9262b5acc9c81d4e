"""On Hopper, no shipped kernel spills at head sizes up to 128, with any one variant."""

import pytest

import raddle as rd
from raddle.ops._attention import attention_backward, attention_term_backward
from raddle.ops._delta import gated_delta_rule_backward

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")]
BATCH, LENGTH, HEADS = 4, 4096, 32


def fp32(*shape):
    return rd.spec(shape, rd.float32)


def int32(*shape):
    return rd.spec(shape, rd.int32)


def spills(op, *arguments, **options):
    """The bytes that each of the call's kernels spills, for those that spill any."""
    found = {}
    for kernel, given, constants in op._recipe(arguments, options, "h100").recipe.launches:
        if count := kernel.compile(*given, **constants, machine="h100").report()["spilled_bytes"]:
            found[kernel.__name__] = count
    return found


def by_distance(s, b, h, i, j, table):
    return s + table[abs(i - j)]


def same_document(b, h, i, j, documents):
    return documents[b, i] == documents[b, j]


ATTENTION = {
    "plain": {},
    "float16": {},
    "grouped": {},
    "packed": {"offsets": int32(BATCH + 1), "key_offsets": int32(BATCH + 1)},
    "lengths": {"lengths": int32(BATCH)},
    "window": {"window": (1023, 0)},
    "softcap": {"softcap": 30.0},
    "alibi": {"alibi": fp32(HEADS)},
    "sinks": {"sinks": fp32(HEADS)},
    "bias": {"bias": rd.spec((LENGTH, LENGTH), rd.bfloat16)},
    "mask": {"mask": rd.spec((LENGTH, LENGTH), bool)},
    "tables": {"score_mod": by_distance, "tables": (fp32(LENGTH),)},
    "documents": {"mask_mod": same_document, "tables": (int32(BATCH, LENGTH),)},
    "dropout": {"dropout": 0.1, "seed": rd.spec(1, rd.int64)},
    "deterministic": {"deterministic": True},
    "any_order": {"any_order": True},
}


@pytest.mark.parametrize("variant", ATTENTION)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [32, 64, 96, 128])
def test_attention_and_its_gradients(dim, causal, variant):
    tokens = (BATCH * LENGTH,) if variant == "packed" else (BATCH, LENGTH)
    dtype = rd.float16 if variant == "float16" else rd.bfloat16
    q, k = (rd.spec((*tokens, heads, dim), dtype) for heads in (HEADS, HEADS // 4 if variant == "grouped" else HEADS))
    given, options = (q, k, k, causal), ATTENTION[variant]
    results = {"out": q, "d_out": q, "lse": fp32(*tokens[:-1], HEADS, tokens[-1])}
    found = spills(rd.ops.attention, *given, **options, return_lse=True)
    if variant != "lengths":  # a cache has no gradients
        found |= spills(attention_backward, *given, **options, **results)
    if variant in ("bias", "alibi", "tables"):
        found |= spills(attention_term_backward, *given, **options, **results, term=variant)
    assert found == {}


DELTA = ["plain", "grouped", "float16", "float32", "long", "packed", "state", "normalising", "activated"]


@pytest.mark.parametrize("variant", DELTA)
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
@pytest.mark.parametrize("dim", [64, 128])
def test_the_delta_rule_and_its_gradients(dim, kda, variant):
    tokens = (1, BATCH * LENGTH) if variant in ("long", "packed") else (BATCH, LENGTH)
    dtype = {"float16": rd.float16, "float32": rd.float32}.get(variant, rd.bfloat16)
    k, v = (rd.spec((*tokens, heads, dim), dtype) for heads in (HEADS // 2 if variant == "grouped" else HEADS, HEADS))
    beta = fp32(*tokens, HEADS)
    g = fp32(*v.shape) if kda else beta
    options = {
        "packed": {"offsets": int32(BATCH + 1)},
        "state": {"state": fp32(BATCH, HEADS, dim, dim)},
        "normalising": {"normalize_qk": True},
        "activated": {"a_log": fp32(HEADS), "dt_bias": fp32(*g.shape[2:])},
    }.get(variant, {})
    found = spills(rd.ops.gated_delta_rule, k, k, v, g, beta, **options)
    found |= spills(gated_delta_rule_backward, k, k, v, g, beta, **options, d_out=v)
    assert found == {}


@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
@pytest.mark.parametrize("dim", [32, 48, 80, 96, 112])
def test_the_delta_rule_at_other_head_sizes(dim, kda):
    test_the_delta_rule_and_its_gradients(dim, kda, "plain")
