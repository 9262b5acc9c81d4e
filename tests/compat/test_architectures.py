"""Every architecture in transformers, tiny and random, under Raddle and under its own eager attention.

Each one must be right, on every input that it runs on under eager. Plain torch stands in for the ops, in float32, so
that the tolerance can be tight. With `--junitxml`, each case's `outcome` property says how its architecture ran.
"""

import functools
import inspect
import math
import warnings

import pytest
import torch

import raddle as rd

auto = pytest.importorskip("transformers.models.auto.modeling_auto")
StaticCache = pytest.importorskip("transformers").StaticCache
pytestmark = pytest.mark.long
CLASSES = dict(auto.MODEL_MAPPING_NAMES)
for table in sorted(name for name in vars(auto) if name.endswith("_MAPPING_NAMES") and name.startswith("MODEL")):
    CLASSES = dict(getattr(auto, table)) | CLASSES
LARGEST = 20_000_000  # weights
LARGEST_INPUT = 700_000  # numbers
TOLERANCE = 1e-3
LENGTH, CUTS = 12, [5, 1, 6]


def text_cases(model):
    """Yields a name, and a function from a model to its outputs."""
    tokens = torch.randint(3, 64, (2, LENGTH))
    left = torch.arange(LENGTH) >= torch.tensor([[0], [5]])
    takes = inspect.signature(model.forward).parameters
    target = {"decoder_input_ids": tokens[:, :7].flip(1)} if "decoder_input_ids" in takes else {}
    yield "plain", functools.partial(called, inputs={"input_ids": tokens, **target})
    for name, real in ("left", left), ("right", left.flip(1)):
        yield name, functools.partial(padded, tokens=tokens, real=real, **target)
    for name, real in ("cached", torch.ones_like(left)), ("cached left", left):
        yield name, functools.partial(decoded, tokens=tokens, real=real)
    yield "static", functools.partial(decoded, tokens=tokens, real=left, capacity=LENGTH + 5)


def padded(model, tokens, real, **others):
    found = outputs(model(input_ids=tokens, attention_mask=real.long(), **others))
    return [x[real] if x.shape[:2] == real.shape else x for x in found]


def decoded(model, tokens, real, capacity=None):
    """A prompt, then three tokens at once, and then one. With a `capacity`, the cache is static."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, found = None if capacity is None else StaticCache(model.config, max_cache_len=capacity), []
    for start, end in (0, 8), (8, 11), (11, 12):
        inputs = {"input_ids": tokens[:, start:end], "attention_mask": real[:, :end].long()}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": tokens, "attention_mask": real.long(), "decoder_input_ids": tokens[:, start:end]}
        results = model(**inputs, **{name: cache}, use_cache=True)
        cache = getattr(results, name)
        assert cache is not None
        found.append(outputs(results)[0][:, -1])
    return found


def other_cases(model):
    """The same for images and sound. Most guesses at their shapes do not fit a given model."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    others = {"decoder_input_ids": torch.randint(3, 64, (2, 7))} if "decoder_input_ids" in takes else {}
    size = getattr(config, "image_size", 64)
    size = (size, size) if isinstance(size, int) else (64, 64)
    bins = getattr(config, "num_mel_bins", getattr(config, "feature_size", 80))
    frames = 2 * getattr(config, "max_source_positions", 32)
    video = (1, getattr(config, "num_frames", 2), 3, *size)
    shapes = {
        "pixel_values": [(2, 3, *size), video],
        "input_values": [(2, 4000), (2, 1, 4000), (2, getattr(config, "max_length", 64), bins)],
        "input_features": [(2, bins, frames), (2, 64, bins)],
        "pixel_values_videos": [video],
    }
    for name in shapes.keys() & takes.keys():
        for shape in shapes[name]:
            if math.prod(shape) > LARGEST_INPUT:
                continue
            inputs = {name: torch.randn(shape), **others}
            yield f"{name} {shape}", functools.partial(called, inputs=inputs)
            if not name.startswith("pixel") and "attention_mask" in takes:
                length = frames if shape[1:] == (bins, frames) else max(shape[1:]) if name == "input_values" else 64
                real = torch.arange(length) < torch.tensor([[length], [length // 2]])
                yield (
                    f"{name} {shape} padded",
                    functools.partial(called, inputs=inputs | {"attention_mask": real.long()}),
                )
    if "grid_thw" in takes and isinstance(patch := getattr(config, "patch_size", None), int):
        width = 3 * getattr(config, "temporal_patch_size", 1) * patch**2
        inputs = {next(iter(takes)): torch.randn(24, width), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
        yield "patches", functools.partial(called, inputs=inputs)


def called(model, inputs):
    floats = {name: x.to(model.dtype) for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    return outputs(model(**inputs | floats))


def outputs(results):
    results = [results] if torch.is_tensor(results) else results.values() if hasattr(results, "values") else results
    return [x.float() for x in results if torch.is_tensor(x) and x.is_floating_point()][:2]


def attempt(case, model):
    """Returns a case's outputs, or None if the model does not take it."""
    try:
        found = run(case, model)
    except Exception:
        return None
    return found if found and all(x.isfinite().all() for x in found) else None


def run(case, model):
    torch.manual_seed(0)  # some models drop patches at random
    with torch.no_grad():
        return case(model)


def distance(got, want):
    return max(float((a - b).norm() / b.norm().clamp(min=1e-9)) for a, b in zip(got, want, strict=True))


def without_padding(case, eager, got, want):
    """Leaves out the numbers that, under eager, change with the tokens in the padding.

    `padded` cannot tell all of them by their place: a model may add a token, pool from one that is padding, or take
    padding on one side only.
    """
    tokens, real = case.keywords["tokens"], case.keywords["real"]
    changed = run(functools.partial(case, tokens=torch.where(real, tokens, tokens + 1)), eager)
    meant = [torch.isclose(a, b, atol=1e-5) for a, b in zip(want, changed)]
    assert all(x.float().mean() >= 0.5 for x in meant)
    return [[x[where] for x, where in zip(found, meant)] for found in (got, want)]


def check_packing(transformers, eager, ours):
    """Each form of boundaries gives what the sequences give alone, or is refused. Returns which it was."""
    pieces = torch.randint(3, 64, (1, LENGTH)).split(CUTS, 1)
    features = [{"input_ids": piece[0]} for piece in pieces]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(features)
    places = batch["position_ids"].split(CUTS, 1)

    def alone(model):
        return [torch.cat([outputs(model(input_ids=x, position_ids=p))[0] for x, p in zip(pieces, places)], 1)]

    want = attempt(alone, eager) if "position_ids" in inspect.signature(eager.forward).parameters else None
    if want is None or want[0].shape[:2] != (1, LENGTH):
        return "not tried"
    outcome, offsets = "honoured", ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
    forms = [(["position_ids", *names], want) for names in ([], ["seq_idx"], offsets)]
    if unplaced := attempt(lambda model: [torch.cat([outputs(model(input_ids=x))[0] for x in pieces], 1)], eager):
        forms.append((offsets, unplaced))  # each sequence must get the positions that the model would give it
    for names, want in forms:
        inputs = {name: batch[name] for name in ["input_ids", *names]}
        try:
            got = run(functools.partial(called, inputs=inputs), ours)
        except (NotImplementedError, ValueError) as reason:
            assert "packed sequences" in str(reason)
            outcome = f"refused: {reason}"
        else:
            gap = distance(got[:1], want)
            assert gap < TOLERANCE, f"packed, with {names}"
    return outcome


def small_eager_model(transformers, tiny, architecture):
    """Returns its class, its config and the model, or skips the test."""
    try:
        kind = class_of(transformers, architecture)
        default = transformers.AutoConfig.for_model(architecture)
        config = type(default)(**tiny.shrunk(default))
        with torch.device("meta"):
            weights = kind._from_config(config, attn_implementation="eager").num_parameters()
        assert weights < LARGEST, f"it has {weights} weights"
        return kind, config, tiny.build(kind, config, "eager")
    except Exception as reason:
        check_loading(transformers, architecture)
        pytest.skip(f"no tiny {architecture} can be built: {reason!r:.150}")


def check_loading(transformers, architecture):
    """If a model of full size can be built, with no weights, then it can be with Raddle too."""

    def build(implementation):
        config = transformers.AutoConfig.for_model(architecture)
        with torch.device("meta"):
            return class_of(transformers, architecture)._from_config(config, attn_implementation=implementation)

    try:
        build("eager")
    except Exception:
        return
    build("raddle")


def class_of(transformers, architecture):
    name = CLASSES[architecture]
    return getattr(transformers, name if isinstance(name, str) else name[0])


def compare(transformers, eager, ours):
    """Compares a model, and its towers on their own. Returns a case that ran for each, by its path in the model."""
    passed = {}
    for path, part in eager.named_modules():
        if not isinstance(part, transformers.PreTrainedModel):
            continue
        for name, case in [*other_cases(part), *(text_cases(part) if part is eager or not passed else [])]:
            if (want := attempt(case, part)) is None:
                continue
            got = run(case, ours.get_submodule(path))
            if name in ("left", "right") and distance(got, want) >= TOLERANCE:  # a padded query may see no key
                got, want = without_padding(case, part, got, want)
            if name == "plain" and distance(got, want) >= TOLERANCE:  # some eager decoders are causal only with a mask
                inputs = case.keywords["inputs"] | {"attention_mask": torch.ones(2, LENGTH, dtype=torch.long)}
                want = run(functools.partial(called, inputs=inputs), part)
            gap = distance(got, want)
            assert gap < TOLERANCE, f"{path} {name}"
            passed.setdefault(path, case)
    return passed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", sorted(CLASSES))
def test_an_architecture_is_right(transformers, tiny, stand_ins, record_property, architecture):
    kind, config, eager = small_eager_model(transformers, tiny, architecture)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rd.PerformanceWarning)
        ours = tiny.build(kind, config, "raddle")
        passed = compare(transformers, eager, ours)
    reasons = [str(x.message) for x in caught if x.category is rd.PerformanceWarning]
    if not passed:
        pytest.skip(f"none of the inputs fits {architecture}")
    if not stand_ins.attention and not stand_ins.delta_rule:
        record_property("outcome", f"left in torch: {reasons[0]}" if reasons else "no attention")
        return
    record_property("outcome", "runs on Raddle")
    is_dense = ours.config._attn_implementation != "raddle" or any("reads its attention mask" in x for x in reasons)
    record_property("masks", f"dense, under {ours.config._attn_implementation}" if is_dense else "lazy")
    if ours.config._attn_implementation != "eager":
        record_property("packing", check_packing(transformers, eager, ours))
    ours = ours.bfloat16()
    for path, case in passed.items():  # no layer may hand the op types that it refuses
        try:
            run(case, ours.get_submodule(path))
        except Exception:
            if attempt(case, eager.bfloat16().get_submodule(path)) is not None:
                raise
