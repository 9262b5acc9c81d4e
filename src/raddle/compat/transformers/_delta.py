"""Stands in for the delta rule in transformers' model files, and for the short convolution before it."""

import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from raddle import ops
from raddle.compat import fla
from raddle.compat.transformers import _layout, _packing
from raddle.compat.transformers._devices import is_readable, is_served, is_trained, warn_of_torch
from raddle.errors import PerformanceWarning
from raddle.ops.limits import CONVOLUTION_WIDTHS, DELTA_HEAD_SIZES

# Keywords that are added to a model's own, which it hands down to every layer, also when that is recomputed.
SIMULATE, SEQUENCES = "raddle_simulate", "raddle_sequences"
_BOUNDARIES = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")  # the keywords that mark packed sequences
_OPTIONS = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel")  # the options that Raddle takes
_PARAMETERS = ["query", "key", "value", "g", "beta"]
# The source of a function whose first parameters are those. The group is its name.
_DEFINITION = re.compile(r"\ndef (\w+)\(\s*" + r"\b[^,()]*,\s*".join(_PARAMETERS) + r"\b")
_FORGET = -40.0  # a gate that leaves nothing of the state, yet does not swamp the sum of a chunk's gates

_files: set[str] = set()  # those that are taken over
_names: set[str] = set()  # of the functions in them
_known_offsets = WeakTensorKeyDictionary()  # for the sequences of each call that is still under way


def is_in(kind: type) -> bool:
    """Whether a class of model comes from a file whose delta rule is taken over."""
    return any(base.__module__ in _files for base in kind.__mro__)


def keeps_apart(words: frozenset[str]) -> bool:
    """Whether code with these words is a delta-rule layer whose convolution is taken over too."""
    return not words.isdisjoint(_names) and any(word.startswith("causal_conv1d") for word in words)


def replacements() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """Yields a model file, the name of a function in it, and what makes a stand-in from that function."""
    for file, names in _definitions():
        try:
            module = importlib.import_module(file)
        except ImportError:  # it needs a package that is missing, so nobody can load its models either
            continue
        functions = {name: _as_written(getattr(module, name)) for name in names}
        if others := [name for name, function in functions.items() if not _is_delta_rule(function)]:
            message = f"{file}.{others[0]} is not the delta rule that Raddle knows, so that file is left as it is"
            warnings.warn(message, PerformanceWarning, stacklevel=1)
            continue
        _files.add(file)
        _names.update(names)
        for name, function in functions.items():
            yield module, name, functools.partial(_delta_rule, tuple(inspect.signature(function).parameters))
        if hasattr(module, "causal_conv1d_fn"):
            yield module, "causal_conv1d_fn", _convolution


@functools.cache
def _definitions() -> list[tuple[str, list[str]]]:
    """Returns the model files that define functions of a delta rule's arguments. To import all would take a minute."""
    root = Path(str(importlib.import_module("transformers").__file__)).parent
    found = []
    for path in sorted(root.glob("models/*/modeling_*.py")):
        if names := _DEFINITION.findall(path.read_text(encoding="utf-8")):
            found.append((f"transformers.models.{path.parent.name}.{path.stem}", names))
    return found


def _as_written(function: Any) -> Any:
    """Returns the torch code behind the wrappers that pick other packages' kernels."""
    if isinstance(function, torch.nn.Module):  # the `kernels` package makes one of it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _is_delta_rule(function: Any) -> bool:
    """Whether a function has no options but those of Raddle, and gives the recurrence on a small example."""
    if not set(inspect.signature(function).parameters) <= {*_PARAMETERS, *_OPTIONS, "chunk_size", "kwargs"}:
        return False
    length, heads, dim = 3, 2, 4
    # These look random, but leave torch's generator as it is.
    numbers = torch.arange(4 * length * heads * dim, dtype=torch.float32, device="cpu").square().sin()
    q, k, v, raw = numbers.view(4, 1, length, heads, dim)
    beta = raw[..., 1].sigmoid()
    state = numbers[: heads * dim * dim].view(1, heads, dim, dim)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    for g in -raw[..., 0].abs(), -raw.abs():  # a gate for each head, or for each channel as in KDA
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                results = zip(function(q, k, v, g=g, beta=beta, **options), _recurrence(q, k, v, g, beta, state))
                if all(torch.allclose(got, want, atol=1e-4) for got, want in results):
                    return True
        except (IndexError, RuntimeError, ValueError):
            continue
    return False


def _recurrence(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> tuple[Any, Any]:
    """Returns the output and the final state, token by token, with normalised queries and keys."""
    q, k = torch.nn.functional.normalize(q, dim=3), torch.nn.functional.normalize(k, dim=3)
    decay = g.exp().reshape(*beta.shape, -1, 1)
    outs = []
    for t in range(q.shape[1]):
        state = decay[:, t] * state
        update = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], update)
        outs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]) * q.shape[3] ** -0.5)
    return torch.stack(outs, 1), state


def _take_facts(keywords: dict[str, Any], tokens: Any) -> tuple[bool, Any]:
    """Takes two facts out of a layer's keywords: whether Raddle serves it, and its sequences if they are packed."""
    served = is_served(tokens.device, keywords.pop(SIMULATE, False))
    sequences = keywords.pop(SEQUENCES, None)
    if sequences is None and served and tokens.shape[1] > 1:  # the layer is called on its own
        ends = keywords.get("cu_seq_lens_q") if keywords.get("cu_seqlens") is None else keywords["cu_seqlens"]
        sequences = _packing.from_keywords({"cu_seq_lens_q": ends, "seq_idx": keywords.get("seq_idx")}, tokens)
    if sequences is None:
        return served, None
    for name in _BOUNDARIES:
        keywords.pop(name, None)
    return served, sequences.to(tokens.device)


def _delta_rule(parameters: tuple[str, ...], original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a stand-in for a function with those parameters. It calls the original where Raddle cannot serve."""

    def delta_rule(*arguments: Any, **keywords: Any) -> Any:
        keywords.update(zip(parameters, arguments))
        q, k, v, g, beta = [keywords.pop(name) for name in _PARAMETERS]
        served, sequences = _take_facts(keywords, q)
        if sequences is None and (call := _packing.current.call) is not None:
            _packing.refuse(call.sequences, "the model", "its forward does not hand **kwargs to its layers")
        if served and not _fits_op(k, v):
            warn_of_torch("the delta rule", "Raddle takes heads of 16 to 256, and no float64", q)
            served = False
        options = {name: keywords[name] for name in _OPTIONS if name in keywords}  # the rest is for other layers
        if sequences is not None:
            if sequences.shape != q.shape[:2]:
                raise NotImplementedError("Raddle does not support packed sequences that a layer takes in pieces")
            starts = _layout.starts(sequences)
            can_give_offsets = served and len(q) == 1 and options.get("initial_state") is None and is_readable(starts)
            if can_give_offsets:
                out, states = fla.chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=_offsets(sequences), **options)
                return out, None if states is None else states[-1:]
            g = _forgetting_at(starts, g)
        if served:
            return fla.chunk_gated_delta_rule(q, k, v, g, beta, **options)
        return original(q, k, v, g=g, beta=beta, **keywords)

    return delta_rule


def _fits_op(k: Any, v: Any) -> bool:
    """Whether the op takes keys and values of these head sizes and this type."""
    return k.shape[3] in DELTA_HEAD_SIZES and v.shape[3] in DELTA_HEAD_SIZES and v.dtype != torch.float64


def _forgetting_at(starts: Any, g: Any) -> Any:
    """Returns gates that empty the state at each token that starts a sequence, which keeps packed sequences apart."""
    for_each_gate = starts[..., None] if g.ndim == 3 else starts[..., None, None]
    return g.masked_fill(for_each_gate, _FORGET)


def _offsets(sequences: Any) -> Any:
    """Returns where the sequences start, with the rows laid end to end, and the end. Only the first layer waits."""
    if sequences not in _known_offsets:
        is_first = torch.arange(sequences.shape[1], device=sequences.device) == 0
        starts = (_layout.starts(sequences) | is_first).flatten().nonzero().flatten()
        _known_offsets[sequences] = torch.cat([starts, starts.new_full((1,), sequences.numel())])
    return _known_offsets[sequences]


def _convolution(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a stand-in for `causal_conv1d_fn` that does not reach across the boundaries of packed sequences.

    It runs on Raddle if it needs gradients.
    """
    activations = importlib.import_module("transformers.activations").ACT2FN

    def convolution(hidden_states: Any, weight: Any, bias: Any = None, activation: Any = None, **keywords: Any) -> Any:
        served, sequences = _take_facts(keywords, hidden_states.transpose(1, 2))
        dilation = keywords.get("dilation", 1)
        if served and is_trained(hidden_states, weight, bias):
            if reason := _why_torch_convolves(hidden_states, weight, sequences, dilation):
                warn_of_torch("the delta rule's convolution", reason, hidden_states)
            else:
                silu = activation in ("silu", "swish")
                out = _convolved_by_op(hidden_states, weight, bias, sequences, silu)
                return out if silu or activation is None else activations[activation](out)
        if sequences is None:
            return original(hidden_states, weight, bias, activation=activation, **keywords)
        out = _convolved(hidden_states, weight, sequences, dilation)
        if bias is not None:
            out = out + bias[:, None]
        if activation is not None:
            out = activations[activation](out)
        return out.to(hidden_states.dtype)

    return convolution


def _why_torch_convolves(x: Any, weight: Any, sequences: Any, dilation: int) -> str | None:
    """Returns why the op cannot do this convolution, or None if it can."""
    if dilation != 1 or weight.shape[1] not in CONVOLUTION_WIDTHS or torch.float64 in (x.dtype, weight.dtype):
        least, most = min(CONVOLUTION_WIDTHS), max(CONVOLUTION_WIDTHS)
        return f"Raddle takes widths of {least} to {most}, with no dilation and no float64"
    if sequences is not None and not is_readable(sequences):
        return "the boundaries of packed sequences cannot be read in a graph or under vmap"
    return None


def _convolved_by_op(x: Any, weight: Any, bias: Any, sequences: Any, silu: bool) -> Any:
    """Convolves each channel of [batch, channels, length] with `rd.ops.causal_conv`."""
    tokens = x.mT if x.stride(1) == 1 else x.mT.contiguous()
    if sequences is None:
        return ops.causal_conv(tokens, weight, bias, silu=silu)[0].mT
    # A cache puts its state before the first sequence of each row, which moves all that follows.
    offsets, length = _offsets(sequences), sequences.shape[1]
    rows_begun = (offsets + length - 1) // length
    offsets = offsets + rows_begun * (x.shape[2] - length)
    out, _ = ops.causal_conv(tokens.flatten(0, 1)[None], weight, bias, offsets=offsets, silu=silu, check=False)
    return out.view(tokens.shape).mT


def _convolved(x: Any, weight: Any, sequences: Any, dilation: int) -> Any:
    """Convolves each channel of [batch, channels, length] in fp32, leaving out the tokens of other sequences."""
    pad = torch.nn.functional.pad
    length, taps = x.shape[2], weight.shape[1]
    sequences = pad(sequences, (length - sequences.shape[1], 0))  # a cache puts its state before the first sequence
    out = x * weight[:, -1, None].float()
    for back in range(1, taps):
        distance = back * dilation
        is_own = pad(sequences, (distance, 0), value=-1)[:, :length] == sequences
        earlier = pad(x, (distance, 0))[..., :length].masked_fill(~is_own[:, None], 0)
        out = out + earlier * weight[:, -1 - back, None].float()
    return out
