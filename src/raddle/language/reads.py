"""The Python values that tile code may read, to tell at a later call whether its trace still stands.

The search starts from some functions and constants. It follows the globals and closed-over variables that their code
names, and the items of containers. Of any object on the way, it follows the attributes whose names occur in that code.

A snapshot asks a like question, but once for each trace, and it must miss nothing. Reads are checked on every call, so
they are fewer, and each is quick to repeat.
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
from typing import Any, TypeAlias

import numpy as np

from raddle.language.names import (
    ALL_FIELDS,
    MODULE_PARTS,
    WHOLE_DICT,
    Mention,
    captured,
    imported_by,
    is_library,
    names_in,
)
from raddle.language.places import same_value

_Reading: TypeAlias = tuple[Any, ...]  # a function that reads a value, the object that it reads, and further arguments
_ABSENT = object()  # what is read where there is nothing, so that its arrival is a change

# Attributes that code uses without naming them.
_OPERATORS = {name for name in {*dir(int), *dir(list)} - {*dir(object)} if name.startswith("__")}
_COMPARISONS = {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}
_CALLED = {"__call__", "forward", "__getattr__", "__wrapped__", "__matmul__", "__rmatmul__"}
_UNNAMED = _OPERATORS | _COMPARISONS | _CALLED

# Wrappers, each with the attributes in which it holds what it wraps.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Reads(dict[Any, tuple[Callable[[], Any], Any]]):
    """For each place that tile code may read, a function that reads it, and what it held."""

    def unchanged(self) -> bool:
        """Whether every place still holds what it did. Every call of a kernel asks this, so it has to be quick."""
        try:
            for read, value in self.values():
                now = read()
                if now is not value and not same_value(now, value):
                    return False
        except ValueError:  # a closed-over variable has been deleted
            return False
        return True


def reads_of(roots: Iterable[Any]) -> Reads:
    """What tile code may read, starting from these functions and constants.

    A function that is reached late may name an attribute of an object that was reached early. So the search goes over
    all the objects again, until it reaches no more.
    """
    reads = Reads()
    reached = {id(x): x for x in roots}
    searched = 0
    while searched < len(reached):
        objects = list(reached.values())
        searched = len(objects)
        mentions = _mentions_in(objects)
        for x in objects:
            reached |= {id(part): part for part in _fixed_parts(x)}
            for function, owner, *arguments in _readings(x, mentions):
                key = (function, id(owner), *arguments)
                if key in reads:
                    continue
                read = functools.partial(function, owner, *arguments)
                with contextlib.suppress(ValueError):  # a closed-over variable is not assigned yet
                    value = read()
                    reads[key] = read, value
                    reached[id(value)] = value
    return reads


def _mentions_in(objects: list[Any]) -> set[Mention]:
    """The names in the code of the user's functions among these objects."""
    mentions: set[Mention] = set()
    for x in objects:
        if isinstance(x, FunctionType) and _is_users(x) and not _compares_fields(x.__code__):
            mentions |= names_in(x.__code__)
    return mentions


def _is_users(x: FunctionType | ModuleType | type) -> bool:
    """Whether the user wrote this. The shipped kernels do not count, so an op checks only the user's functions."""
    module = x.__module__ if isinstance(x, type) else getattr(x, "__globals__", vars(x)).get("__name__", "")
    return not is_library(module) and not module.startswith("raddle.")


def _compares_fields(code: CodeType) -> bool:
    """Whether this is a comparison that `dataclass` wrote.

    Nearly every dataclass is given one. Following it would watch the fields that tile code never reads.
    """
    return code.co_filename == "<string>" and code.co_name in _COMPARISONS


def _fixed_parts(x: Any) -> Iterable[Any]:
    """What an object holds for good, which is followed but needs no check."""
    if isinstance(x, FunctionType) and not _is_users(x):
        return filter(callable, captured(x).values())  # a decorator's wrapper, say, may hold the user's function
    if isinstance(x, tuple | frozenset):
        return x
    return [getattr(x, name) for name in _WRAPPERS.get(type(x), ())]


def _readings(x: Any, mentions: set[Mention]) -> Iterator[_Reading]:
    """All that may change about one object, as far as code with these names can tell."""
    if isinstance(x, FunctionType | ModuleType | type) and not _is_users(x):
        return
    if isinstance(x, FunctionType):
        yield from _readings_of_function(x)
    else:
        yield from _readings_of_contents(x)
    yield from _readings_of_attributes(x, mentions)


def _readings_of_function(function: FunctionType) -> Iterator[_Reading]:
    """A function's code and defaults, and the variables and modules that it uses."""
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield getattr, function, name
    for cell in function.__closure__ or ():
        yield getattr, cell, "cell_contents"
    for kind, name in names_in(function.__code__):
        if kind == "global":
            yield dict.get, function.__globals__, name, _ABSENT
    for name in imported_by(function.__code__, function.__globals__):
        yield dict.get, sys.modules, name, _ABSENT


def _readings_of_contents(x: Any) -> Iterator[_Reading]:
    """All that a container or an array holds. There is nothing for any other object."""
    if isinstance(x, dict | MappingProxyType):
        yield tuple, x  # its keys
        get = dict.get if isinstance(x, dict) else MappingProxyType.get
        for key in x:
            yield get, x, key, _ABSENT
    elif isinstance(x, list):
        yield len, x  # this comes first, so that no item is read past the end
        for index in range(len(x)):
            yield operator.getitem, x, index
    elif isinstance(x, set | deque):
        yield tuple, x
    elif isinstance(x, bytearray | array.array):
        yield bytes, x
    elif isinstance(x, np.ndarray):
        yield np.ndarray.tobytes, x
    elif "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor) and not x.is_inference():
        yield getattr, x, "_version"  # torch counts the changes in place


def _readings_of_attributes(x: Any, mentions: set[Mention]) -> Iterator[_Reading]:
    """The attributes that code with these names may use, on the object itself and on the user's classes of it."""
    lineage = x.__mro__ if isinstance(x, type) else type(x).__mro__
    classes = list(filter(_is_users, lineage))
    has_dict = hasattr(x, "__dict__") and not type(x).__module__.startswith("raddle.")
    if not (has_dict or classes):
        return
    if has_dict and _may_use_whole_dict(x, mentions):
        yield getattr, x, "__dict__"
    for name in _wanted_attributes(x, mentions):
        owners = [owner for owner in classes if name in vars(owner)]
        for owner in owners:
            yield _member, owner, name
        is_slot = any(isinstance(vars(owner)[name], MemberDescriptorType) for owner in owners)
        if is_slot:
            yield getattr, x, name, _ABSENT
        elif has_dict and (owners or name in vars(x) or ("text", name) in mentions):
            yield _member, x, name
        elif has_dict and any(name in vars(x).get(part, ()) for part in MODULE_PARTS):
            yield getattr, x, name, _ABSENT


def _may_use_whole_dict(x: Any, mentions: set[Mention]) -> bool:
    """Whether code may get at any of the object's attributes: by `vars`, or through a library's container class."""
    get_item = getattr(type(x), "__getitem__", None)
    if isinstance(get_item, FunctionType) and not _is_users(get_item):  # as of a UserDict or a ModuleList
        return True
    return bool(mentions & WHOLE_DICT) and not isinstance(x, FunctionType | ModuleType | type)


def _wanted_attributes(x: Any, mentions: set[Mention]) -> set[str]:
    """The names that code may look up on this object."""
    wanted = {name for kind, name in mentions if kind in ("attribute", "text")} | _UNNAMED
    if isinstance(x, type):
        wanted |= {"__init__", "__post_init__"}
    elif dataclasses.is_dataclass(x) and any(name in ALL_FIELDS for _, name in mentions):
        wanted |= {field.name for field in dataclasses.fields(x)}
    return wanted


def _member(owner: Any, name: str) -> Any:
    """An object's own attribute. Unlike `getattr`, it runs no property."""
    return owner.__dict__.get(name, _ABSENT)
