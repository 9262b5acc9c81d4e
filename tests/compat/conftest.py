"""Tiny models of any architecture, and plain torch in place of the ops where only the way to them is tested."""

import copy
import inspect
import itertools
import math
import re
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import raddle as rd
from raddle.compat.transformers import disable, enable

# The first pattern that matches the name of a whole number in a config gives its largest value.
LIMITS = {
    r"feat_extract_layers$": math.inf,
    r"^image_size$": 224,
    r"^num_frames$": 2,
    r"^max_source_positions$": 64,
    r"(vocab|codebook)_size$|^vocab_size|num_embeddings$": 128,
    r"^linear_(key_|value_)?head_dim$": 16,
    r"(qk_rope|qk_nope)_head_dim$|rotary_dim$": 8,
    r"head_(dim|size)$|^d_(kv|head)$|kv_channels$|dim_head$|lora_rank$": 16,
    r"(key_value|kv|key)_heads$|query_groups$": 2,
    r"heads?$": 4,
    r"layers?$|depth$|num_blocks$|n_blocks$": 2,
    r"experts_per_tok|top_?k$|moe_k$": 2,
    r"(^|_)(n|num|topk)_groups?$|shared_experts?$": 1,
    r"experts$": 4,
    r"sliding_window(_size)?$|^local_attention$": 4,
    r"chunk_size$|state_size$|d_state$": 16,
    r"(hidden|intermediate|embed|embedding|ffn|ff|mlp|model|inner|proj|projection)_(size|dim)|^(d_model|d_ff|d_inner)$"
    r"|^(n_embd|dim|dff|width|emb_dim|hidden_size.*)$|_width$": 64,
}
FULL_VOCABULARY = 128
# Where a config has no default for one of these, it gets this.
MISSING = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": 128, "num_experts_per_tok": 2}
MISSING |= {"n_routed_experts": 4, "n_shared_experts": 1}
# These are set whatever their default, to fit the sizes above.
FIXED = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "upsample_groups": 64, "index_topk": 8}
FIXED |= {"num_kv_shared_layers": 0, "first_k_dense_replace": 1, "index_kpool": 2}
FIXED |= {"attn_layer_indices": [1], "attn_layer_period": 2, "attn_layer_offset": 1, "full_attn_idxs": [1]}
# What single architectures need beyond that.
SPECIAL = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "deepseek_v4": {"head_dim": 16},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "esm": {"pad_token_id": 0},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {"index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"head_dim": 8},
    "mobilebert": {"intra_bottleneck_size": 64},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_hidden_size": 128},
}


def shrunk(config):
    """Returns the keywords that make a config, and its sub-configs, small."""
    options = {}
    for name, x in vars(config).items():
        if hasattr(x, "to_dict") and hasattr(x, "sub_configs"):
            options[name] = type(x)(**shrunk(x))
        elif re.search(r"token_(id|index)$", name) and type(x) is int and x >= FULL_VOCABULARY:
            options[name] = 0 if "pad" in name else 100 + len(options) % 28
        elif name in FIXED:
            options[name] = FIXED[name]
        elif x is None and name in MISSING:
            options[name] = MISSING[name]
        elif type(x) is int and not name.startswith("_"):
            limit = next((limit for pattern, limit in LIMITS.items() if re.search(pattern, name)), x)
            if x > limit:
                options[name] = limit
    if vars(config).get("num_key_value_heads", 0) == vars(config).get("num_attention_heads"):
        options["num_key_value_heads"] = options.get("num_attention_heads", config.num_attention_heads)
    if "qk_rope_head_dim" in options:  # the config works out the other sizes of a head from this
        options = {name: x for name, x in options.items() if name not in ("head_dim", "qk_head_dim")}
    has_video_axes = re.fullmatch(r"(glm4v|glm_ocr|glm_image|qwen2.*_(vl|omni)|paddleocr).*text", config.model_type)
    depth = next((vars(config)[name] for name in options if re.fullmatch(r"(num|n)_(hidden_)?layers?", name)), None)
    for name, x in vars(config).items():
        if (
            isinstance(x, list) and len(x) == depth and name not in FIXED
        ):  # an entry for each layer, of which two kinds stay
            options[name] = [x[0], next((other for other in x if other != x[0]), x[0])]
        elif name == "rope_parameters" and isinstance(x, dict) and ("mrope_section" in x or has_video_axes):
            options[name] = x | {"mrope_section": [1, 1, int(8 * x.get("partial_rotary_factor", 1)) - 2]}
    return options | SPECIAL.get(config.model_type, {})


def build(kind, config, implementation):
    """Returns a model whose weights are the same each time, and large enough for every layer to matter."""
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.ndim > 1:
                weight.normal_(std=max(weight.shape[-1], weight[0].numel() if weight.ndim == 4 else 1) ** -0.5)
            elif weight.is_floating_point():
                weight.add_(0.2 * torch.randn_like(weight))
    return model


def cache_name(model):
    """Returns the keyword for a model's cache, which differs between versions of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@torch.no_grad()
def decode(model, tokens, prompt, real=None):
    """Returns the logits of the first `prompt` tokens, and then those of each later token, from the cache."""
    name, cache, logits = cache_name(model), None, []
    for start, end in itertools.pairwise([0, *range(prompt, tokens.shape[1] + 1)]):
        mask = None if real is None else real[:, :end]
        step = model(tokens[:, start:end], attention_mask=mask, use_cache=True, **{name: cache})
        cache = step[name]
        logits.append(step.logits.float())
    return logits


@pytest.fixture(scope="session")
def tiny():
    return SimpleNamespace(shrunk=shrunk, build=build, cache_name=cache_name, decode=decode)


@pytest.fixture
def transformers():
    """The package, with Raddle enabled."""
    package = pytest.importorskip("transformers")
    enable()
    yield package
    disable()


@pytest.fixture
def stand_ins(monkeypatch):
    """Puts plain torch behind the two ops, and returns their counts of calls, and attention's options in each.

    It refuses what they do, but float32.
    """
    calls, attention = SimpleNamespace(attention=0, delta_rule=0, options=[]), rd.ops.attention

    def check(op, *arguments, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rd.PerformanceWarning)
            op._recipe(arguments, options)

    def plain_attention(q, k, v, causal, scale, **options):
        all_wide = q.dtype == k.dtype == v.dtype == torch.float32
        check(attention, *[x.half() if all_wide else x for x in (q, k, v)], causal, scale, **options)
        calls.attention += 1
        calls.options.append(options)
        options = {name: x for name, x in options.items() if name != "check"}
        return (attend if options.get("offsets") is None else attend_packed)(q, k, v, causal, scale, **options)

    def plain_delta_rule(q, k, v, g, beta, state, offsets, *activation, **options):
        calls.delta_rule += 1
        assert activation == (None, None) and options["scale"] is None
        return recur(q, k, v, g, beta, state, offsets, options["normalize_qk"])

    monkeypatch.setattr(rd.ops, "attention", plain_attention)
    monkeypatch.setattr(rd.ops, "gated_delta_rule", plain_delta_rule)
    return calls


def attend_packed(q, k, v, causal, scale, *, offsets, key_offsets, **options):
    spans = [[slice(*ends) for ends in itertools.pairwise(x.tolist())] for x in (offsets, key_offsets)]
    outs = [attend(q[None, i], k[None, j], v[None, j], causal, scale, **options)[0] for i, j in zip(*spans)]
    return torch.cat([*outs, q.new_zeros(len(q) - offsets[-1], q.shape[1], v.shape[2])])


def seen_keys(q, k, causal, window=(None, None), lengths=None, mask=None, mask_mod=None, tables=()):
    b, i, j = torch.arange(len(q))[:, None, None, None], torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
    length = k.shape[1] if lengths is None else lengths[b]
    ahead = j - i - (length - q.shape[1])
    left, right = (math.inf if side is None else side for side in window)
    seen = (j < length) & (ahead >= -left) & (ahead <= (0 if causal else right))
    seen = seen if mask is None else seen & mask
    return seen if mask_mod is None else seen & mask_mod(b, None, i, j, *tables)


def attend(q, k, v, causal, scale, *, softcap, bias=None, sinks=None, return_lse=False, pages=None, **hiding):
    if pages is not None:
        k, v = (x[pages].flatten(1, 2) for x in (k, v))
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).float() for x in (k, v))
    scores = scale * torch.einsum("bqhd,bkhd->bhqk", q.float(), k)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores if bias is None else scores + bias
    scores = scores.masked_fill(~seen_keys(q, k, causal, **hiding), -math.inf)
    lse = scores.logsumexp(3) if sinks is None else scores.logsumexp(3).logaddexp(sinks[:, None])
    weights = (scores - lse[..., None].clamp(min=-1e38)).exp()
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v).to(q.dtype).contiguous()
    return (out, lse) if return_lse else out


def recur(q, k, v, g, beta, state, offsets, normalize):
    dtype, (batch, length, heads, values) = v.dtype, v.shape
    q, k = (x.repeat_interleave(heads // x.shape[2], 2).float() for x in (q, k))
    if normalize:
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = torch.zeros(batch, heads, k.shape[3], values) if state is None else state.float()
    outs, finals = [], []
    for t in range(length):
        if offsets is not None and t in offsets[1:]:
            finals.append(state)
            state = torch.zeros_like(state)
        state = state * g[:, t].float().exp().view(batch, heads, -1, 1)
        update = beta[:, t, :, None] * (v[:, t] - (state * k[:, t, :, :, None]).sum(2))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        outs.append((state * q[:, t, :, :, None]).sum(2) * k.shape[3] ** -0.5)
    out = torch.stack(outs, 1) if outs else v
    return out.to(dtype), torch.cat([*finals, state])


@pytest.fixture(autouse=True)
def _nothing_compiled():
    """Torch limits the recompilations of a function, and every model's call begins in the same one."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()
