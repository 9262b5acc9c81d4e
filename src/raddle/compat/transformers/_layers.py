"""Finds out from a layer's code how it attends, so that no list of models is needed."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from raddle.compat.transformers._attention import SPARSE
from raddle.compat.transformers._eager import SHARED_PARAMETERS, first_obstacle

CACHES = ("cache", "past_key_values", "cache_params")  # the names that a cache goes by
_SOFTMAXES = {"softmax", "Softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


class Layer(NamedTuple):
    """What the code of one kind of module does."""

    words: frozenset[str]  # the names and strings in its `forward`, and in the code of its own that this calls
    calls_interface: bool  # whether it gets its attention function from an `AttentionInterface`
    attends_itself: bool  # whether it computes attention with no such function
    parameters: frozenset[str]  # those of its `forward`
    obstacle: str | None  # why Raddle cannot stand in for its eager attention
    fears_no_mask: bool  # whether it names "sdpa", and only to ask if a mask has been left out

    @property
    def takes_mask(self) -> bool:
        """Whether its `forward` has a parameter for a mask of any kind."""
        return any("mask" in name for name in self.parameters)

    @property
    def takes_cache(self) -> bool:
        """Whether its `forward` has a parameter for the cache."""
        return not self.parameters.isdisjoint(CACHES)

    @property
    def is_sparse(self) -> bool:
        """Whether it may give the attention function indices of the keys to see."""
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
    """Describes a class of module with this `forward`."""
    functions = _reached(kind, forward)
    words: set[str] = set()
    used = []  # what those words mean as global names, or None
    for function in functions:
        for word in _words(function.__code__):
            words.add(word)
            used.append(function.__globals__.get(word))

    calls_interface = "ALL_ATTENTION_FUNCTIONS" in words or any(type(x).__name__ == "AttentionInterface" for x in used)
    looks_like_attention = bool(_mask_parameters(forward)) or "attention" in kind.__name__.lower()
    attends_itself = not calls_interface and looks_like_attention and not words.isdisjoint(_SOFTMAXES)
    obstacle = None
    if calls_interface:
        obstacle = first_obstacle(_eager_functions([*functions[1:], *used]), frozenset(words))
    naming_sdpa = [function for function in functions if "sdpa" in _words(function.__code__)]
    fears_no_mask = bool(naming_sdpa) and all(map(_names_sdpa_only_beside_none, naming_sdpa))
    parameters = frozenset(_parameters(forward))
    return Layer(frozenset(words), calls_interface, attends_itself, parameters, obstacle, fears_no_mask)


def _reached(kind: type, forward: Any) -> list[FunctionType]:
    """Returns `forward`, and the methods and functions of the same file that it may call, directly or not."""
    found = [forward] if isinstance(forward, FunctionType) else []
    for function in found:  # which grows
        for callee in _callees(kind, function):
            plain = inspect.unwrap(callee)
            if isinstance(plain, FunctionType) and plain not in found:
                found.append(plain)
    return found


def _callees(kind: type, function: FunctionType) -> list[FunctionType]:
    """Returns the functions of its own file that a function names, and the methods of this class that it names.

    Methods that come from torch, or from transformers' base classes, are left out.
    """
    names = set(_words(function.__code__))
    named_globals = [function.__globals__.get(name) for name in names]
    named = [x for x in named_globals if getattr(x, "__module__", None) == function.__module__]
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "transformers.modeling_utils")):
            named += [vars(base).get(name) for name in names]
    return [x for x in named if isinstance(x, FunctionType)]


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
    """Returns the names of a function's parameters, or none if it is not written in Python."""
    return set(inspect.signature(function).parameters) if isinstance(function, FunctionType) else set()


def _mask_parameters(function: Any) -> set[str]:
    """Returns the names of those that are masks."""
    return {name for name in _parameters(function) if "mask" in name}


@functools.lru_cache(maxsize=4096)
def only_hands_on_mask(forward: Any) -> bool:
    """Whether a `forward` does nothing with its masks but pass them to the attention function or to its own parts."""
    tree = _tree_of(forward)
    if tree is None:
        return False
    handed_on: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and not ast.unparse(node.func).startswith(("torch.", "F.", "nn.")):
            handed_on += [*node.args, *(keyword.value for keyword in node.keywords)]
    masks = _mask_parameters(forward)
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in masks]
    return all(use in handed_on for use in uses)


def _names_sdpa_only_beside_none(function: FunctionType) -> bool:
    """Whether "sdpa" stands only in conditions such as `name == "sdpa" and mask is None`."""
    tree = _tree_of(function)
    if tree is None:
        return False
    conjunctions = [node for node in ast.walk(tree) if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)]
    excused = {part for node in conjunctions if "mask is None" in ast.unparse(node) for part in ast.walk(node)}
    return all(node in excused for node in ast.walk(tree) if isinstance(node, ast.Constant) and node.value == "sdpa")


def _tree_of(function: Any) -> ast.Module | None:
    """Returns a function's syntax tree, or None if its source cannot be had."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):
        return None


def _eager_functions(candidates: list[Any]) -> list[FunctionType]:
    """Picks the functions that Raddle would stand in for.

    Beside a plain function, a method is another path that the layer takes by itself, as GPT-2 does for more precision.
    """
    found = list(dict.fromkeys(filter(_is_attention_function, candidates)))
    plain = [x for x in found if next(iter(inspect.signature(x).parameters)) != "self"]
    return plain or found


def _is_attention_function(x: Any) -> bool:
    """Whether `x` takes a module, queries, keys, values and a mask."""
    if not isinstance(x, FunctionType) or x.__module__.startswith("transformers.integrations"):
        return False
    names = list(inspect.signature(x).parameters)
    return len(names) >= SHARED_PARAMETERS and [name[0] for name in names[1:4]] == ["q", "k", "v"]
