"""The Python values that tile code may read, to tell later whether its trace still stands.

From some functions and constants it follows the globals and closed-over variables that their code names, the items of
containers, and those attributes of any object on the way whose names occur in any of that code.
"""

import array
import contextlib
import dataclasses
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from raddle.language.names import ALL_FIELDS, MODULE_PARTS, WHOLE_DICT, captured, imported_by, is_library, names_in
from raddle.language.places import same_value

Place = tuple[Any, ...]  # a function that reads a value, and its arguments
_ABSENT = object()
_OPERATORS = {name for name in {*dir(int), *dir(list)} - {*dir(object)} if name.startswith("__")}
_COMPARISONS = {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}
_CALLED = {"__call__", "forward", "__getattr__", "__wrapped__", "__matmul__", "__rmatmul__"}
_UNNAMED = _OPERATORS | _COMPARISONS | _CALLED  # attributes that code uses without naming them
_HOLDERS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Reads(dict[Any, tuple[Callable[[], Any], Any]]):
    """For each place, how to read it and what it held."""

    def unchanged(self) -> bool:
        """It is on the hot path."""
        try:
            for read, value in self.values():
                if (now := read()) is not value and not same_value(now, value):
                    return False
        except ValueError:  # a closed-over variable has been deleted
            return False
        return True


def reads_of(roots: Iterable[Any]) -> Reads:
    reads, reached, count = Reads(), {id(x): x for x in roots}, 0
    while count < (count := len(reached)):
        codes = [x.__code__ for x in reached.values() if isinstance(x, FunctionType) and _is_users(x)]
        names = {name for code in codes if not _compares_fields(code) for name in names_in(code)}
        for x in [*reached.values()]:
            reached |= {id(part): part for part in _parts(x)}
            for function, owner, *rest in _places(x, names):
                if (key := (function, id(owner), *rest)) not in reads:
                    with contextlib.suppress(ValueError):  # a closed-over variable is not assigned yet
                        reads[key] = (read := functools.partial(function, owner, *rest)), (value := read())
                        reached[id(value)] = value
    return reads


def _is_users(x: FunctionType | ModuleType | type) -> bool:
    """The shipped kernels are not, so that calls of the ops have nothing to check but the user's functions."""
    name = x.__module__ if isinstance(x, type) else getattr(x, "__globals__", vars(x)).get("__name__", "")
    return not is_library(name) and not name.startswith("raddle.")


def _compares_fields(code: CodeType) -> bool:
    """Nearly every dataclass is given such a method. Following it would watch the fields that tile code never reads."""
    return code.co_filename == "<string>" and code.co_name in _COMPARISONS


def _parts(x: Any) -> Iterable[Any]:
    """What it holds for good. A library's function, such as a decorator's wrapper, may hold the user's."""
    if isinstance(x, FunctionType) and not _is_users(x):
        return filter(callable, captured(x).values())
    return x if isinstance(x, tuple | frozenset) else [getattr(x, name) for name in _HOLDERS.get(type(x), ())]


def _places(x: Any, names: set[tuple[str, str]]) -> Iterator[Place]:
    if isinstance(x, FunctionType | ModuleType | type) and not _is_users(x):
        return
    if isinstance(x, FunctionType):
        yield from ((getattr, x, name) for name in ("__code__", "__defaults__", "__kwdefaults__") if getattr(x, name))
        yield from ((getattr, cell, "cell_contents") for cell in x.__closure__ or ())
        yield from ((dict.get, x.__globals__, name, _ABSENT) for kind, name in names_in(x.__code__) if kind == "global")
        yield from ((dict.get, sys.modules, name, _ABSENT) for name in imported_by(x.__code__, x.__globals__))
    elif isinstance(x, dict | MappingProxyType):
        yield tuple, x
        yield from ((dict.get if isinstance(x, dict) else MappingProxyType.get, x, key, _ABSENT) for key in x)
    elif isinstance(x, list):
        yield from [(len, x), *((operator.getitem, x, index) for index in range(len(x)))]
    elif isinstance(x, set | deque):
        yield tuple, x
    elif isinstance(x, bytearray | array.array):
        yield bytes, x
    elif isinstance(x, np.ndarray):
        yield np.ndarray.tobytes, x
    elif "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor) and not x.is_inference():
        yield getattr, x, "_version"  # torch counts the changes in place
    yield from _attributes(x, names)


def _attributes(x: Any, names: set[tuple[str, str]]) -> Iterator[Place]:
    classes = [*filter(_is_users, x.__mro__ if isinstance(x, type) else type(x).__mro__)]
    own = hasattr(x, "__dict__") and not type(x).__module__.startswith("raddle.")
    if not (own or classes):
        return
    if own and isinstance(item := getattr(type(x), "__getitem__", None), FunctionType) and not _is_users(item):
        yield getattr, x, "__dict__"  # a library's container, such as a UserDict or a ModuleList
    if own and names & WHOLE_DICT and not isinstance(x, FunctionType | ModuleType | type):
        yield getattr, x, "__dict__"
    wanted = {name for kind, name in names if kind in ("attribute", "text")} | _UNNAMED
    if isinstance(x, type):
        wanted |= {"__init__", "__post_init__"}
    elif dataclasses.is_dataclass(x) and any(name in ALL_FIELDS for _, name in names):
        wanted |= {field.name for field in dataclasses.fields(x)}
    for name in wanted:
        owners = [owner for owner in classes if name in vars(owner)]
        yield from ((_member, owner, name) for owner in owners)
        if any(isinstance(vars(owner)[name], MemberDescriptorType) for owner in owners):  # a slot
            yield getattr, x, name, _ABSENT
        elif own and (owners or name in vars(x) or ("text", name) in names):
            yield _member, x, name
        elif own and any(name in vars(x).get(part, ()) for part in MODULE_PARTS):
            yield getattr, x, name, _ABSENT


def _member(owner: Any, name: str) -> Any:
    """Unlike `getattr`, it runs no property."""
    return owner.__dict__.get(name, _ABSENT)
