"""Windows, padding, packing and static caches reach the op with no dense mask, and give what eager attention gives."""

import contextlib
import itertools
import warnings

import pytest
import torch
from support import error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raddle as rd
from raddle.compat.transformers import _masks
from raddle.compat.transformers._layout import Layout, dense

hf = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")
pytestmark = pytest.mark.filterwarnings("error:the model reads its attention mask")
LENGTH = 23
PLACES = torch.arange(LENGTH)
PADDINGS = {
    "none": None,
    "ones": torch.ones(3, LENGTH, dtype=torch.bool),
    "left": torch.tensor([[0], [7], [18]]) <= PLACES,
    "right": torch.tensor([[15], [LENGTH], [2]]) > PLACES,
    "both": (torch.tensor([[3], [0], [9]]) <= PLACES) & (torch.tensor([[20], [0], [LENGTH]]) > PLACES),
    "holes": PLACES % torch.tensor([[3], [5], [LENGTH]]) != 1,
}
POSITIONS = torch.cat([torch.arange(count) for count in (9, 1, 2, 11)])[None]
OPTIONS = {"llama4_text": {"attention_chunk_size": 5, "moe_layers": [], "no_rope_layers": [1, 0]}}
OPTIONS["llama4_text"]["layer_types"] = ["chunked_attention", "full_attention"]


def small(tiny, architecture, implementation, **options):
    default = hf.AutoConfig.for_model(architecture)
    config = type(default)(**tiny.shrunk(default) | OPTIONS.get(architecture, {}) | options)
    is_encoder = "bert" in architecture
    kind = (hf.MODEL_MAPPING if is_encoder else hf.MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
    return tiny.build(kind, config, implementation)


def real_of(padding):
    real = PADDINGS[padding]
    return None if real is None else real.to(torch.get_default_device())


def used(calls):
    """Returns the names of the options that hide keys in any of the op's calls."""
    names = "mask", "bias", "mask_mod", "window", "lengths", "offsets"
    given = [(name, options.get(name)) for options in calls.options for name in names]
    return {name for name, x in given if x is not None and not (name == "window" and x == (None, None))}


class Watch(TorchDispatchMode):
    """Notes the largest storage that torch's functions return, and those functions that would wait for a GPU."""

    WAITING = "_local_scalar_dense", "nonzero", "equal", "is_nonzero", "item"

    def __init__(self):
        super().__init__()
        self.largest, self.waits = 0, []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        tensors = [x for x in tree_leaves(results) if torch.is_tensor(x)]
        self.largest = max([self.largest, *(x.untyped_storage().nbytes() for x in tensors)])
        self.waits += [name for name in self.WAITING if function.__name__.split(".")[0] == name]
        return results


# The masks alone.


def mask_functions():
    first_chunks = torch.tensor([0, 2, 3])
    return [
        masking.causal_mask_function,
        masking.bidirectional_mask_function,
        *[masking.sliding_window_causal_mask_function(size) for size in (1, 4, LENGTH - 1, LENGTH)],
        *[masking.sliding_window_bidirectional_mask_function(size) for size in (0, 3, LENGTH - 2)],
        masking.chunked_causal_mask_function(5, first_chunks),
    ]


# The queries, the keys, and the places of the first of each.
EXTENTS = [(23, 23, 0, 0), (20, 40, 0, 0), (18, 23, 5, 0), (18, 21, 5, 2), (18, 40, 3, 0), (3, 40, 9, 0)]
EXTENTS += [(1, 40, 12, 0), (1, 4, 22, 19), (1, 1, 0, 0), (23, 7, 0, 0)]


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.sampled(3)
def test_a_lazy_mask_does_what_the_dense_one_does(transformers, stand_ins, padding):
    """At padded queries too, and for a static cache's tensor in place of the first query's number."""
    attend, make_mask = hf.AttentionInterface()["raddle"], hf.AttentionMaskInterface()["raddle"]
    for function, extent, kind in itertools.product(mask_functions(), EXTENTS, (int, torch.tensor)):
        queries, keys, first_query, first_key = extent
        asked = {"batch_size": 3, "q_length": queries, "kv_length": keys, "allow_is_causal_skip": False}
        asked |= {"q_offset": kind(first_query), "kv_offset": first_key}
        asked |= {"mask_function": function, "attention_mask": PADDINGS[padding]}
        lazy, plain = make_mask(**asked), masking.sdpa_mask(**asked)
        q, k = torch.randn(3, 1, queries, 8), torch.randn(3, 1, keys, 8)
        assert torch.allclose(attend(None, q, k, k, lazy)[0], attend(None, q, k, k, plain)[0], atol=1e-5), asked
        with warnings.catch_warnings(action="ignore"):
            assert torch.equal(lazy, plain), asked


def test_a_mask_that_is_read_and_changed_counts_as_it_then_is(transformers, tiny, stand_ins):
    config = small(tiny, "mistral", "raddle").config
    mask = masking.create_sliding_window_causal_mask(config, torch.zeros(1, 9, 0), None, None)
    moved = mask.contiguous().detach().to("cpu", non_blocking=True)
    assert (moved.shape, moved.dtype, moved.size(2), moved.dim()) == ((1, 1, 9, 9), torch.bool, 9, 4)
    assert mask.elements is None and moved.elements is None
    with pytest.warns(rd.PerformanceWarning, match="the model reads its attention mask"):
        mask[..., 0] = True
    seen = torch.ones(9, 9).tril().triu(-3).bool() | (torch.arange(9) == 0)
    q = torch.randn(1, 2, 9, 8)
    want = torch.nn.functional.scaled_dot_product_attention(q, q, q, seen).transpose(1, 2)
    assert error(hf.AttentionInterface()["raddle"](None, q, q, q, mask)[0], want) < 1e-5
    assert torch.equal(torch.cat([mask, mask])[1, 0], seen) and torch.equal(mask.to(torch.float32)[0, 0], seen.float())


@pytest.mark.parametrize("case", ["window", "left", "right", "holes", "packed"])
def test_a_long_batch_gets_no_dense_mask(transformers, tiny, case):
    config, length = small(tiny, "mistral", "raddle").config, 32768
    places = torch.arange(length)[None]
    real = {"left": places > 99, "right": places < 9999, "holes": places % 7 > 0}.get(case)
    positions = places % 1000 if case == "packed" else places
    with Watch() as watch:
        mask = masking.create_sliding_window_causal_mask(config, torch.zeros(1, length, 0), real, None, positions)
    assert mask.shape == (1, 1, length, length)
    assert watch.largest <= 16 * length


# Models, with plain torch for the op.


def gradients(model, inputs, weights):
    """Returns the outputs, and the gradient of all the parameters as one tensor."""
    out = model(**inputs)[0]
    found = torch.autograd.grad((out * weights).square().sum(), list(model.parameters()), allow_unused=True)
    return (out * weights).detach().float().cpu(), torch.cat(
        [x.flatten().float().cpu() for x in found if x is not None]
    )


@pytest.mark.parametrize(
    ("architecture", "padding", "options"),
    [
        ("llama", "ones", set()),
        ("llama", "left", {"offsets"}),
        ("llama", "right", {"mask_mod"}),
        ("llama", "holes", {"mask_mod"}),
        ("mistral", "none", {"window"}),
        ("gemma2", "left", {"window", "offsets"}),
        ("gpt_oss", "right", {"window", "mask_mod"}),
        ("llama4_text", "none", {"offsets"}),
        ("llama4_text", "left", {"offsets", "mask_mod"}),
        ("bert", "right", {"offsets"}),
        ("bert", "both", {"offsets"}),
        ("modernbert", "right", {"window", "offsets", "mask_mod"}),
    ],
)
@pytest.mark.sampled(2)
def test_padding_and_windows(transformers, tiny, stand_ins, architecture, padding, options):
    real = real_of(padding)
    inputs = {"input_ids": torch.randint(3, 64, (3, LENGTH)), "attention_mask": real}
    weights = 1 if real is None else real[..., None]
    got, want = (gradients(small(tiny, architecture, name), inputs, weights) for name in ("raddle", "eager"))
    assert max(map(error, got, want)) < 1e-4
    assert used(stand_ins) == options


@pytest.mark.parametrize("architecture", ["mistral", "llama4_text", "bert"])
@pytest.mark.parametrize("form", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.sampled(2)
def test_packed_sequences_are_offsets(transformers, tiny, stand_ins, architecture, form, rows):
    if architecture == "llama4_text" and not hasattr(masking, "remap_positions_for_packed_sequence"):
        pytest.skip(f"transformers {hf.__version__} does not start the chunks anew with each sequence")
    tokens, cuts = torch.randint(3, 64, (rows, LENGTH)), [9, 1, 2, 11]
    inputs = {"input_ids": tokens, "position_ids": POSITIONS.expand(rows, -1), "use_cache": False}
    if form == "cu_seq_lens_q":
        inputs[form] = torch.tensor([0, *cuts * rows]).cumsum(0)
    eager = small(tiny, architecture, "eager")
    want = torch.cat([eager(piece)[0] for piece in tokens.split(cuts, 1)], 1).detach()
    assert error(small(tiny, architecture, "raddle")(**inputs)[0].detach(), want) < 1e-4
    assert used(stand_ins) - {"window"} == {"offsets"}


@torch.no_grad()
def in_steps(tiny, model, tokens, real, cache, watch=None):
    """Returns the logits of a prompt, of three tokens at once, and then of single tokens, which are watched."""
    found = []
    for start, end in itertools.pairwise([0, 18, 21, 22, 23]):
        mask = None if real is None else real[:, :end]
        with watch if watch and end == start + 1 else contextlib.nullcontext():
            found.append(model(tokens[:, start:end], attention_mask=mask, **{tiny.cache_name(model): cache}).logits)
    logits = torch.cat(found, 1).float()
    return (logits if real is None else logits[real]).cpu()


def new_cache(kind, model):
    return hf.StaticCache(model.config, max_cache_len=40) if kind == "static" else hf.DynamicCache(config=model.config)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "llama4_text"])
@pytest.mark.parametrize("padding", ["none", "left", "holes"])
@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.sampled(5)
def test_a_decoding_step_has_no_mask_and_does_not_wait(transformers, tiny, stand_ins, architecture, padding, kind):
    tokens, watch = torch.randint(3, 64, (3, LENGTH)), Watch()
    ours, eager = (small(tiny, architecture, name) for name in ("raddle", "eager"))
    got = in_steps(tiny, ours, tokens, real_of(padding), new_cache(kind, ours), watch)
    assert error(got, in_steps(tiny, eager, tokens, real_of(padding), new_cache(kind, eager))) < 1e-4
    assert not watch.waits and not used(stand_ins) & {"mask", "bias"}
    last = stand_ins.options[-1]  # a layer of full attention
    assert last.get("check") is False or "lengths" not in last
    if kind == "static":
        assert last["lengths"].tolist() == [LENGTH] * 3


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_generate_with_a_static_cache(transformers, tiny, stand_ins, architecture):
    """It makes the masks itself, before it calls the model."""
    inputs = {"input_ids": torch.randint(3, 64, (3, LENGTH)), "attention_mask": real_of("left").long()}
    inputs |= {"max_new_tokens": 3, "cache_implementation": "static", "do_sample": False, "eos_token_id": None}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    got, want = (small(tiny, architecture, name).generate(**inputs).logits for name in ("raddle", "eager"))
    assert error(torch.stack(got), torch.stack(want)) < 1e-4
    assert used(stand_ins) - {"window"} == {"offsets", "lengths", "mask_mod"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_are_recomputed_keep_their_layout(transformers, tiny, stand_ins, reentrant):
    tokens, real = torch.randint(3, 64, (3, LENGTH)), real_of("left")
    ours, eager = (small(tiny, "mistral", name).train() for name in ("raddle", "eager"))
    ours.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    for model in ours, eager:
        model(tokens, real, use_cache=False).logits[real].square().sum().backward()
    assert max(error(got.grad, want.grad) for got, want in zip(ours.parameters(), eager.parameters())) < 1e-4
    assert used(stand_ins) == {"window", "offsets"} and stand_ins.attention == 4


def test_checkpointing_may_ask_a_mask_for_its_gpu():
    """It does so only for tensors that are not on the CPU."""
    mask = _masks.lazy_mask(_masks.Layout(causal=True), (2, 1, 5, 5), "cpu")
    assert mask.get_device() == -1 and not mask.has_elements()


@torch.no_grad()
def test_arbitrary_masks_stay_dense(transformers, tiny, stand_ins):
    tokens = torch.randint(3, 64, (2, 9))
    seen = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    ours, eager = (small(tiny, "mistral", name) for name in ("raddle", "eager"))
    assert error(ours(tokens, seen).logits, eager(tokens, torch.where(seen, 0.0, -torch.inf)).logits) < 1e-5
    assert used(stand_ins) == {"mask"}

    image = torch.tensor([[-1, -1, 0, 0, 0, -1, -1, -1, -1]] * 2)
    in_image = (image[:, None, :, None] == 0) & (image[:, None, None, :] == 0)
    overlay = {"or_mask_function": lambda b, h, i, j: (image[b, i] == 0) & (image[b, j] == 0)}
    mask = masking.create_causal_mask(ours.config, torch.zeros(2, 9, 0), None, None, **overlay)
    assert not isinstance(mask, _masks.LazyMask) and torch.equal(mask, torch.ones(9, 9).tril().bool() | in_image)


# The real op.


@pytest.mark.filterwarnings("ignore:.*spill")
@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        *[("mistral", case) for case in ("left", "right", "packed")],
        *[("gpt_oss", "left"), ("bert", "both"), ("modernbert", "holes"), ("llama4_text", "left")],
    ],
)
@pytest.mark.long
def test_gradients_on_the_real_op(transformers, tiny, where, architecture, case):
    inputs, weights = {"input_ids": torch.randint(3, 64, (3, LENGTH)), "use_cache": False}, 1
    if case == "packed":
        inputs["position_ids"] = POSITIONS.to(where)
    else:
        inputs["attention_mask"], weights = real_of(case), real_of(case)[..., None]
    every_expert = {"num_experts_per_tok": 4} if architecture == "gpt_oss" else {}  # so that rounding picks no others
    ours, eager = (small(tiny, architecture, name, **every_expert) for name in ("raddle", "eager"))
    assert max(map(error, gradients(ours.half(), inputs, weights / 8), gradients(eager, inputs, weights / 8))) < 0.02


@pytest.mark.parametrize(("architecture", "padding"), [("llama", "left"), ("llama", "none"), ("gemma2", "holes")])
@pytest.mark.long
def test_a_static_cache_on_the_real_op(transformers, tiny, where, architecture, padding):
    tokens, real = torch.randint(3, 64, (3, LENGTH)), real_of(padding)
    ours, eager = small(tiny, architecture, "raddle").half(), small(tiny, architecture, "eager")
    got, want = (in_steps(tiny, model, tokens, real, new_cache("static", model)) for model in (ours, eager))
    assert error(got, want) < 0.01


@pytest.mark.long
def test_gradients_of_a_step_on_a_static_cache(transformers, tiny, where):
    tokens = torch.randint(3, 64, (2, 9))

    def of_last_token(model):
        cache = {tiny.cache_name(model): new_cache("static", model)}
        with torch.no_grad():
            model(tokens[:, :8], **cache)
        return gradients(model, {"input_ids": tokens[:, 8:], **cache}, 0.1)

    got, want = of_last_token(small(tiny, "llama", "raddle").half()), of_last_token(small(tiny, "llama", "eager"))
    assert max(map(error, got, want)) < 0.02


@pytest.mark.long
def test_gradients_of_each_sample_with_its_own_padding(transformers, tiny):
    model = small(tiny, "mistral", "raddle", num_hidden_layers=1).half()
    tokens, real = torch.randint(3, 64, (2, 1, LENGTH)), real_of("left")[:2, None]
    name = "model.layers.0.self_attn.k_proj.weight"

    @torch.func.grad
    def gradient(weight, tokens, real):
        return torch.func.functional_call(model, {name: weight}, (tokens, real)).logits[0, -1].float().square().sum()

    weight = model.get_parameter(name)
    got = torch.vmap(gradient, (None, 0, 0))(weight, tokens, real)[1]
    assert error(got.detach(), gradient(weight, tokens[1], real[1]).detach()) < 0.01


# Graphs.


def compiled_and_watched(function, graphs):
    """Compiles a function as one graph, and adds to `graphs` the shapes of all the values in each that it takes."""

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        graphs.append(
            {tuple(map(str, x.shape)) for x in values if type(x).__name__ == "FakeTensor" and any(x.stride())}
        )
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["gemma2", "llama4_text", "modernbert"])
@pytest.mark.parametrize("form", ["attention_mask", "position_ids", "cu_seq_lens_q"])
def test_one_graph_with_no_dense_mask(transformers, tiny, where, architecture, form):
    model, graphs = small(tiny, architecture, "raddle").half(), []
    inputs = {"input_ids": torch.randint(3, 64, (1, LENGTH)), "use_cache": False}
    inputs |= {"attention_mask": real_of("holes")[:1]} if form == "attention_mask" else {}
    inputs |= {"position_ids": POSITIONS.to(where)} if form != "attention_mask" else {}
    inputs |= {"cu_seq_lens_q": torch.tensor([0, 9, 10, 12, LENGTH])} if form == "cu_seq_lens_q" else {}
    got, want = gradients(compiled_and_watched(model, graphs), inputs, 0.1), gradients(model, inputs, 0.1)
    assert max(map(error, got, want)) < 0.01
    assert len(graphs) == 1 and not any(shape[-2:] == (str(LENGTH),) * 2 for shape in graphs[0])


@pytest.mark.long
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@torch.no_grad()
def test_generate_compiles_its_steps_as_one_graph(transformers, tiny, where, architecture):
    """The masks are then inputs of the graph. On a GPU, it is a CUDA graph too."""
    inputs = {"input_ids": torch.randint(3, 64, (3, LENGTH)), "attention_mask": real_of("left").long()}
    inputs |= {"max_new_tokens": 6, "cache_implementation": "static", "do_sample": False, "eos_token_id": None}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    model = small(tiny, architecture, "raddle").half()
    compiling = hf.CompileConfig(fullgraph=True, **{"backend": "aot_eager", "mode": None} if where == "cpu" else {})
    compiling._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    with torch.device("cpu"):  # as transformers expects, wherever the model is
        got = model.generate(**inputs, compile_config=compiling)
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2  # a sliding cache counts in Python

    real = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    want = small(tiny, architecture, "eager")(got.sequences[:, :-1], real, positions).logits[:, -6:]
    assert error(torch.stack(got.logits, 1).cpu(), want.cpu()) < 0.01


@pytest.mark.long
def test_a_compiled_step_on_a_static_cache_needs_no_no_grad(transformers, tiny, where):
    model, tokens = small(tiny, "llama", "raddle", num_hidden_layers=1).half(), torch.randint(3, 64, (2, 9))
    cache = {tiny.cache_name(model): new_cache("static", model)}
    with torch.no_grad():
        want = model(tokens).logits[:, 8:]
        model(tokens[:, :8], **cache)
    got = torch.compile(model, fullgraph=True, backend="aot_eager")(tokens[:, 8:], **cache).logits
    assert error(got.detach().float().cpu(), want.float().cpu()) < 0.01


@pytest.mark.gpu
@torch.no_grad()
def test_a_step_on_a_static_cache_replays_as_a_cuda_graph(transformers, tiny):
    with torch.device("cuda"):
        model, eager = small(tiny, "llama", "raddle").half(), small(tiny, "llama", "eager")
        tokens, real = torch.randint(3, 64, (3, LENGTH)), real_of("left")
        cache = {tiny.cache_name(model): new_cache("static", model)}
        want = eager(tokens, real).logits
    model(tokens[:, :19], real[:, :19], **cache)
    newest = tokens[:, 19:20].clone()
    model(newest, real, **cache)  # which builds the step's kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(newest, real, **cache).logits
    for place in range(20, LENGTH):
        newest.copy_(tokens[:, place, None])
        graph.replay()
        assert error(logits[:, 0].float().cpu(), want[:, place].cpu()) < 0.01


# A model that drops queries.

GEMMA_4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA_4["layer_types"] = ["sliding_attention", "full_attention"] * 2


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("kept", [3, 0, 1, 40])
@pytest.mark.sampled(5)
@torch.no_grad()
def test_gemma_4_gives_its_last_layers_only_the_last_queries(transformers, tiny, stand_ins, padding, kind, kept):
    tokens, real = torch.randint(3, 64, (3, LENGTH)), real_of(padding)

    def logits(implementation):
        model = small(tiny, "gemma4_text", implementation, **GEMMA_4)
        assert model.config._attn_implementation == implementation
        cache = {tiny.cache_name(model): new_cache(kind, model)}
        found = model(tokens, attention_mask=real, logits_to_keep=kept, **cache).logits
        return found if real is None else found[real[:, -found.shape[1] :]]

    assert error(logits("raddle"), logits("eager")) < 1e-4
    assert "window" in used(stand_ins) and not used(stand_ins) & {"mask", "bias"}


@pytest.mark.long
@torch.no_grad()
def test_gemma_4_compiles_as_one_graph(transformers, tiny):
    tokens, model = torch.randint(3, 64, (3, LENGTH)), small(tiny, "gemma4_text", "raddle", **GEMMA_4).half()
    inputs = {"attention_mask": real_of("left"), "logits_to_keep": 3, "use_cache": False}
    got = torch.compile(model, fullgraph=True, backend="aot_eager")(tokens, **inputs).logits
    assert error(got.float(), model(tokens, **inputs).logits.float()) < 0.01


@pytest.mark.parametrize("rows", [slice(-3, None), slice(20, None), slice(-99, None), slice(0, None)], ids=str)
def test_the_last_rows_of_a_mask_need_no_elements(rows):
    groups = PLACES.expand(3, -1) // 10
    layout = Layout(True, (6, None), real=real_of("holes"), query_groups=groups, key_groups=groups)
    mask = _masks.lazy_mask(layout, (3, 1, LENGTH, LENGTH), "cpu")
    last = mask[:, :, rows, :]
    assert mask.elements is None and last.elements is None
    assert torch.equal(dense(last.described, last.shape, "cpu"), dense(layout, mask.shape, "cpu")[:, :, rows, :])


def test_the_last_rows_of_a_mask_are_a_view_of_it():
    masks = [_masks.lazy_mask(Layout(True), (1, 1, 4, 4), "cpu") for _ in range(2)]
    lasts = [mask[:, :, -2:, :] for mask in masks]
    with pytest.warns(rd.PerformanceWarning, match="built in full"):
        lasts[0][..., 0] = False
        masks[1][..., 0] = False
    assert masks[0][0, 0, :, 0].tolist() == [True, True, False, False]
    q, k = torch.empty(1, 1, 2, 8), torch.empty(1, 1, 4, 8)
    assert not _masks.unwrapped(lasts[1], q, k)[..., 0].any()


@torch.no_grad()
def test_the_draft_model_of_gemma_4_sees_all_its_keys(transformers, tiny, stand_ins):
    default = hf.AutoConfig.for_model("gemma4_text")
    sizes = {"num_kv_shared_layers": 4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text = type(default)(**tiny.shrunk(default) | GEMMA_4 | sizes)
    config = hf.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64, use_ordered_embeddings=False)
    ours, eager = (tiny.build(hf.Gemma4AssistantForCausalLM, config, name) for name in ("raddle", "eager"))
    layers = [layer.self_attn for layer in ours.model.layers]
    shared = {layer.layer_type: tuple(torch.randn(2, 1, 2, LENGTH, layer.head_dim) / 3) for layer in layers}
    inputs = {"inputs_embeds": torch.randn(1, 3, 128), "position_ids": LENGTH + torch.arange(3)[None]}
    got, want = (model(**inputs, shared_kv_states=shared).logits for model in (ours, eager))
    assert error(got, want) < 1e-4 and stand_ins.attention == 4
