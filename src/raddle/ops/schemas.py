"""How each parameter of an op appears in the schema of its custom op, and how an argument gets there and back.

A schema has no unions or functions. So a scale is a tensor and a number, a window is two numbers, and a function, a
type or a machine is the text that it is known by here. torch.compile traces each `encode`, so those keep to plain
Python.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import torch

from raddle.api.arguments import View
from raddle.api.kernel import MAX_REMEMBERED
from raddle.language.reads import Reads, reads_of
from raddle.machines import Machine, machine

_SIMPLE_TYPES = {View: "Tensor", float: "float", bool: "bool", int: "int", str: "str"}

_known: dict[str, Any] = {}  # each function, type or machine that has been passed to a custom op, by its name here
_reads: dict[str, Reads] = {}  # the Python values that each of those reads, by the same name


class Form(NamedTuple):
    """One parameter of an op, as one or two of its custom op."""

    declarations: list[str]  # in the schema
    encode: Callable[[Any], list[Any]]  # from the op's argument, one for each declaration
    decode: Callable[..., Any]  # from those, the op's argument
    is_named: bool = False  # whether the argument travels by its name


def form_of(parameter: inspect.Parameter, is_written: bool) -> Form:
    """Returns the form that suits a parameter's annotation. `is_written` says that the op updates it in place."""
    name, default = parameter.name, parameter.default
    kinds = get_args(parameter.annotation) or (parameter.annotation,)
    if Machine in kinds:
        return Form([f"str? {name}=None"], _encode_machine, _decode_by_name)
    if ... in kinds:
        return Form([f"Tensor[]? {name}=None"], _encode_arrays, _decode_arrays)
    if View in kinds and float in kinds:
        return Form([f"Tensor? {name}=None", f"float? {name}_number=None"], _encode_scale, _decode_scale)
    if isinstance(default, tuple):
        return Form([f"SymInt? {name}_left=None", f"SymInt? {name}_right=None"], list, _decode_pair)
    if kinds[0] not in _SIMPLE_TYPES:
        return Form([f"str? {name}=None"], _encode_by_name, _decode_by_name, is_named=True)

    alias = f"({name[0]}!)" if is_written else ""
    optional = "?" if default is None else ""
    assignment = "" if default is parameter.empty else f"={default!r}"
    return Form([f"{_SIMPLE_TYPES[kinds[0]]}{alias}{optional} {name}{assignment}"], _encode_simple, _decode_simple)


def _encode_simple(x: Any) -> list[Any]:
    """Passes a tensor, a number, a flag or a string as it is."""
    return [x]


def _decode_simple(x: Any) -> Any:
    """Undoes `_encode_simple`."""
    return x


def _encode_arrays(arrays: Any) -> list[Any]:
    """Passes a tuple of tensors as a list."""
    return [list(arrays)]


def _decode_arrays(arrays: Any) -> tuple[Any, ...]:
    """Undoes `_encode_arrays`. The schema's default of None stands for no arrays."""
    return tuple(arrays or ())


def _encode_scale(scale: Any) -> list[Any]:
    """Passes a scale as a tensor and a number, of which one at least is None."""
    return [scale, None] if torch.is_tensor(scale) else [None, scale]


def _decode_scale(tensor: Any, number: Any) -> Any:
    """Undoes `_encode_scale`."""
    return number if tensor is None else tensor


def _decode_pair(*pair: Any) -> tuple[Any, ...]:
    """Returns the two sides of a window as one tuple."""
    return pair


def _encode_machine(which: Any) -> list[Any]:
    """Passes a machine's name as it is, and any other machine as a name that is made for it."""
    return [which if which is None or isinstance(which, str) else _name_of_machine(which)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of_machine(which: Any) -> str:
    """Returns a name that only machines with these figures have, and keeps the machine under it."""
    found = machine(which)
    name = repr(found)
    _known[name] = found
    return name


def _encode_by_name(x: Any) -> list[Any]:
    """Passes a function or a type as its name."""
    return [guarded_name(x)]


def _decode_by_name(name: str | None) -> Any:
    """Undoes `_encode_by_name`. Other text, such as "float32" from a direct call of the custom op, stays as it is."""
    return None if name is None else _known.get(name, name)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(x: Any) -> str:
    """Returns a name that only this object has, and keeps the object under it. A function is marked with it too."""
    name = f"{getattr(x, '__name__', x)} at {id(x):x}"
    _known[name] = x
    if inspect.isfunction(x):
        vars(x)["raddle_name"] = name
    return name


def guarded_name(x: Any) -> Any:
    """Returns the name of a function or a type, or None for None, in a way that compiled code checks on each call.

    Compiled code checks only a function's code, which those from one factory share, and the attributes that it reads.
    So the name is read from an attribute.
    """
    name = None if x is None else _name_of(x)
    if inspect.isfunction(x) and hasattr(x, "__wrapped__") and inspect.isfunction(x.__wrapped__):
        guarded_name(x.__wrapped__)  # functools.wraps copies the name, so that alone does not tell wrappers apart
    return x.raddle_name if inspect.isfunction(x) else name  # type: ignore[attr-defined]


def reads_by_name(name: str | None) -> Reads | None:
    """Returns the Python values that the function of this name reads, as they are now; or None if there is none."""
    if name is None or name not in _known:
        return None
    reads = _reads.get(name)
    if reads is None or not reads.unchanged():
        if len(_reads) >= MAX_REMEMBERED:
            _reads.clear()
        reads = _reads[name] = reads_of([_known[name]])
    return reads
