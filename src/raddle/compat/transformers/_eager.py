"""Finds out whether Raddle computes what a layer's eager attention function does, by reading it and trying it."""

import dis
import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch

from raddle.compat.transformers._attention import UNSUPPORTED, in_torch
from raddle.compat.transformers._devices import is_readable

SHARED_PARAMETERS = 5  # that every attention function begins with: the module, the queries, keys and values, and a mask
# Those that may follow.
_KEYWORDS = {"scaling", "dropout", "softcap", "position_bias", "s_aux", "sinks", "sliding_window", *UNSUPPORTED}
_HEADS, _LENGTH, _DIM = 2, 6, 8  # of the example


def first_obstacle(eager_functions: Sequence[FunctionType], words: frozenset[str]) -> str | None:
    """Returns what a layer's eager functions do that Raddle would not, if anything. `words` are the layer's."""
    for eager in eager_functions:
        if obstacle := _unknown_keyword(eager) or _other_result(eager, words):
            return obstacle
    return None


def _unknown_keyword(eager: FunctionType) -> str | None:
    """Returns a remark on a keyword that the function takes and Raddle may not know, if it has one."""
    for parameter in list(inspect.signature(eager).parameters.values())[SHARED_PARAMETERS:]:
        if parameter.kind == parameter.VAR_KEYWORD:
            if _is_read(inspect.unwrap(eager), parameter.name):
                return f"{eager.__name__} reads keywords that Raddle may not know"
        elif parameter.name not in _KEYWORDS:
            return f"{eager.__name__} takes {parameter.name}, which Raddle does not know"
    return None


def _is_read(function: Any, variable: str) -> bool:
    """Whether a function uses one of its variables. One instruction can name two."""
    for instruction in dis.get_instructions(function):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if variable in names:
            return True
    return False


def _other_result(eager: FunctionType, words: frozenset[str]) -> str | None:
    """Returns a remark on how the function fails the example, if it does."""
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            agrees = _agrees(eager, words)
    except Exception as reason:  # it is not our code
        return f"{eager.__name__} cannot be compared with Raddle: {reason}"
    return None if agrees else f"{eager.__name__} computes something else than Raddle"


class _PlainModule:
    """Stands in for a layer, with only those attributes that Raddle accounts for."""

    num_key_value_groups = 1
    head_dim = _DIM
    training = False
    sinks = None

    def __getattr__(self, name: str) -> Any:
        raise LookupError(f"it reads the layer's {name}")  # an AttributeError could be caught


def _agrees(eager: FunctionType, words: frozenset[str]) -> bool:
    """Whether an eager function gives Raddle's result for a small example, with the keywords that its layer names."""
    # These look random, but leave torch's generator as it is.
    numbers = torch.arange(3 * _HEADS * _LENGTH * _DIM, dtype=torch.float32).square().sin()
    query, key, value = 3 * numbers.view(3, 1, _HEADS, _LENGTH, _DIM)
    mask = torch.zeros(1, 1, _LENGTH, _LENGTH, dtype=torch.float32)
    mask[..., 1] = torch.finfo(mask.dtype).min  # hides one key
    scale = _DIM**-0.5

    parameters = inspect.signature(eager).parameters
    module: Any = _PlainModule()
    keywords: dict[str, Any] = {"scaling": scale, "dropout": 0.0}  # for the eager function
    terms: dict[str, Any] = {}  # the same, as `in_torch` spells them
    if "sliding_window" in words:  # the mask has the window, so this must do nothing
        keywords["sliding_window"] = 2
    if "softcap" in words and "softcap" in parameters:
        keywords["softcap"] = terms["softcap"] = 2.0
    if "position_bias" in words and "position_bias" in parameters:
        keywords["position_bias"] = terms["bias"] = query[..., :_LENGTH]
    if "s_aux" in words:
        keywords["s_aux"] = module.sinks = terms["sinks"] = query[0, :, 0, 0]
    if not any(x.kind == x.VAR_KEYWORD for x in parameters.values()):
        keywords = {name: x for name, x in keywords.items() if name in parameters}

    out, _ = eager(module, query, key, value, mask, **keywords)
    want = in_torch(query, key, value, mask, dropout=0.0, causal=False, scale=scale, **terms)
    return not is_readable(out) or bool(out.shape == want.shape and torch.allclose(out, want, atol=1e-4))
