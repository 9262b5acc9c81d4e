"""Finds out from a layer's code how it attends, so that no list of models is needed."""

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from raddle.compat.transformers._attention import SPARSE, UNSUPPORTED, in_torch
from raddle.compat.transformers._devices import is_readable

CACHES = ("cache", "past_key_values", "cache_params")  # the names that a cache goes by
_SOFTMAXES = {"softmax", "Softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}
_KEYWORDS = {"scaling", "dropout", "softcap", "position_bias", "s_aux", "sinks", "sliding_window", *UNSUPPORTED}
_HEADS, _LENGTH, _DIM = 2, 6, 8  # of the trial of an eager function


class Layer(NamedTuple):
    """What the code of one kind of module does."""

    words: frozenset[str]  # the names and strings in its `forward`, and in the code of its own that this calls
    calls_interface: bool  # whether it gets its attention function from an `AttentionInterface`
    attends_itself: bool
    parameters: frozenset[str]  # those of its `forward`
    obstacle: str | None  # why Raddle cannot stand in for its eager attention

    @property
    def takes_mask(self) -> bool:
        return any("mask" in name for name in self.parameters)

    @property
    def takes_cache(self) -> bool:
        return not self.parameters.isdisjoint(CACHES)

    @property
    def is_sparse(self) -> bool:
        return self.calls_interface and not self.words.isdisjoint(SPARSE)

    def asks_for(self, implementation: str) -> bool:
        """Whether it does something else under that implementation's name."""
        return {"_attn_implementation", implementation} <= self.words


def is_model(module: Any) -> bool:
    """Whether a module is a `PreTrainedModel`."""
    return hasattr(type(module), "set_attn_implementation")


def layer_of(module: Any) -> Layer:
    """Describes a module's code."""
    kind: type = type(module)
    return _described(kind, forward_of(module))


def forward_of(module: Any) -> Any:
    """Returns a module's `forward` as it was written, with no decorators or hooks."""
    forward = inspect.unwrap(module.forward)
    return inspect.unwrap(getattr(forward, "__func__", forward))


@functools.lru_cache(maxsize=4096)
def _described(kind: type, forward: Any) -> Layer:
    functions = _reached(kind, forward)
    words = frozenset(word for function in functions for word in _words(function.__code__))
    used = [function.__globals__.get(word) for function in functions for word in _words(function.__code__)]
    calls_interface = "ALL_ATTENTION_FUNCTIONS" in words or any(type(x).__name__ == "AttentionInterface" for x in used)
    looks_like_attention = bool(_mask_parameters(forward)) or "attention" in kind.__name__.lower()
    attends_itself = not calls_interface and looks_like_attention and not words.isdisjoint(_SOFTMAXES)
    eager = _eager_functions([*functions[1:], *used]) if calls_interface else []
    obstacle = next(filter(None, (_obstacle(function, words) for function in eager)), None)
    return Layer(words, calls_interface, attends_itself, frozenset(_parameters(forward)), obstacle)


def _reached(kind: type, forward: Any) -> list[FunctionType]:
    """Returns `forward`, and the methods and functions of the same file that it may call."""
    found = [forward] if isinstance(forward, FunctionType) else []
    for function in found:  # which grows
        names = set(_words(function.__code__))
        callees = [function.__globals__.get(name) for name in names]
        callees = [x for x in callees if getattr(x, "__module__", None) == function.__module__]
        for base in kind.__mro__:
            if not base.__module__.startswith(("torch.", "transformers.modeling_utils")):
                callees += [vars(base).get(name) for name in names]
        for callee in callees:
            if isinstance(callee, FunctionType) and (plain := inspect.unwrap(callee)) not in found:
                found += [plain] if isinstance(plain, FunctionType) else []
    return found


def _words(code: CodeType) -> Iterator[str]:
    """Yields the global names, attributes, keywords and strings in a function."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, tuple | frozenset):
            yield from (x for x in constant if isinstance(x, str))
        elif isinstance(constant, str):
            yield constant


def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters) if isinstance(function, FunctionType) else set()


def _mask_parameters(function: Any) -> set[str]:
    return {name for name in _parameters(function) if "mask" in name}


@functools.lru_cache(maxsize=4096)
def only_hands_on_mask(forward: Any) -> bool:
    """Whether a `forward` does nothing with its masks but pass them to the attention function or to its own parts."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, SyntaxError, TypeError):
        return False
    handed_on: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and not ast.unparse(node.func).startswith(("torch.", "F.", "nn.")):
            handed_on += [*node.args, *(keyword.value for keyword in node.keywords)]
    masks = _mask_parameters(forward)
    return all(node in handed_on for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in masks)


def _eager_functions(candidates: list[Any]) -> list[FunctionType]:
    """Picks the functions that Raddle would stand in for.

    Beside a plain function, a method is another path that the layer takes by itself, as GPT-2 does for more precision.
    """
    found = list(dict.fromkeys(filter(_is_attention_function, candidates)))
    return [x for x in found if next(iter(inspect.signature(x).parameters)) != "self"] or found


def _is_attention_function(x: Any) -> bool:
    """Whether `x` takes a module, queries, keys, values and a mask."""
    if not isinstance(x, FunctionType) or x.__module__.startswith("transformers.integrations"):
        return False
    names = list(inspect.signature(x).parameters)
    return len(names) >= 5 and [name[0] for name in names[1:4]] == ["q", "k", "v"]


def _obstacle(eager: FunctionType, words: frozenset[str]) -> str | None:
    """Returns what a layer's eager function does that Raddle would not, if anything. `words` are the layer's."""
    for parameter in list(inspect.signature(eager).parameters.values())[5:]:
        if parameter.kind == parameter.VAR_KEYWORD and _is_read(inspect.unwrap(eager), parameter.name):
            return f"{eager.__name__} reads keywords that Raddle may not know"
        if parameter.kind != parameter.VAR_KEYWORD and parameter.name not in _KEYWORDS:
            return f"{eager.__name__} takes {parameter.name}, which Raddle does not know"
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            agrees = _agrees(eager, words)
    except Exception as reason:  # it is not our code
        return f"{eager.__name__} cannot be compared with Raddle: {reason}"
    return None if agrees else f"{eager.__name__} computes something else than Raddle"


def _is_read(function: Any, variable: str) -> bool:
    """Whether a function uses one of its variables. One instruction can name two."""
    for instruction in dis.get_instructions(function):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if variable in names:
            return True
    return False


class _PlainModule:
    """Stands in for a layer, with only those attributes that Raddle accounts for."""

    num_key_value_groups, head_dim, training, sinks = 1, _DIM, False, None

    def __getattr__(self, name: str) -> Any:
        raise LookupError(f"it reads the layer's {name}")  # an AttributeError could be caught


def _agrees(eager: FunctionType, words: frozenset[str]) -> bool:
    """Tries an eager function on a small example, with those keywords that its layer names."""
    numbers = torch.arange(3 * _HEADS * _LENGTH * _DIM, dtype=torch.float32).square().sin()
    query, key, value = 3 * numbers.view(3, 1, _HEADS, _LENGTH, _DIM)
    mask = torch.zeros(1, 1, _LENGTH, _LENGTH, dtype=torch.float32)
    mask[..., 1] = torch.finfo(mask.dtype).min
    module: Any = _PlainModule()
    keywords: dict[str, Any] = {"scaling": _DIM**-0.5, "dropout": 0.0}
    terms: dict[str, Any] = {}
    if "sliding_window" in words:  # the mask has the window, so this must do nothing
        keywords["sliding_window"] = 2
    if "softcap" in words and "softcap" in inspect.signature(eager).parameters:
        keywords["softcap"] = terms["softcap"] = 2.0
    if "position_bias" in words and "position_bias" in inspect.signature(eager).parameters:
        keywords["position_bias"] = terms["bias"] = query[..., :_LENGTH]
    if "s_aux" in words:
        keywords["s_aux"] = module.sinks = terms["sinks"] = query[0, :, 0, 0]
    parameters = inspect.signature(eager).parameters
    if not any(x.kind == x.VAR_KEYWORD for x in parameters.values()):
        keywords = {name: x for name, x in keywords.items() if name in parameters}
    out, _ = eager(module, query, key, value, mask, **keywords)
    want = in_torch(query, key, value, mask, 0.0, False, _DIM**-0.5, **terms)
    return not is_readable(out) or bool(out.shape == want.shape and torch.allclose(out, want, atol=1e-4))
