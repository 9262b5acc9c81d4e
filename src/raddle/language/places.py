"""Reads the state of any one Python object, and puts it back where that can be done.

The built-in containers are read item by item. Any other object that is written in C is read as the bytes of its
struct and the objects that it points to, so iterators, generators and random number generators need no code here.
"""

import contextlib
import ctypes
import functools
import gc
import numbers
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

Contents = dict[Any, Any]  # what a place holds: values by key, index or name
_IMMUTABLE_TYPE = 1 << 8  # a flag that classes written in Python lack
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class Place(NamedTuple):
    """One piece of mutable state, such as a list's items or an object's attributes."""

    read: Callable[[], Contents]
    write: Callable[[Contents], None] | None = None  # None if a change cannot be undone
    by_name: bool = False  # code gets at what it holds only by mentioning the keys


def same_value(a: Any, b: Any) -> bool:
    """Whether these are one object, or numbers, texts or tuples that no code can tell apart."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b) or not issubclass(kind, tuple | numbers.Number | str | bytes):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if isinstance(a, int | str | bytes):
        return bool(a == b)
    return repr(a) == repr(b)  # `==` would be wrong for NaN and -0.0


def same_contents(a: Contents, b: Contents) -> bool:
    """Whether two readings of a place have the same keys and values, in the same order."""
    return len(a) == len(b) and all(map(same_value, a, b)) and all(map(same_value, a.values(), b.values()))


def places_in(x: Any) -> Iterator[Place]:
    """Where an instance keeps its state: its attributes, its slots, and whatever its built-in base class holds."""
    kind: Any = type(x)
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):
            yield _items(object.__getattribute__(x, "__dict__"), dict)
    slots = _slots_of(kind)
    if slots:
        yield _slots(x, slots)
    native = _native_place(x)
    if native is not None:
        yield native


def namespace(variables: dict[str, Any], names: Collection[str], is_module: bool) -> Place:
    """The place of some variables of a module or an object. Submodules are left out, as any import may add one."""
    left_out = ModuleType if is_module else ()

    def read() -> Contents:
        present = sorted(variables.keys() & names)
        return {name: variables[name] for name in present if not issubclass(type(variables[name]), left_out)}

    def write(contents: Contents) -> None:
        for name in read().keys() - contents.keys():
            del variables[name]
        variables.update(contents)

    return Place(read, write, by_name=True)


def class_attributes(kind: type) -> Place:
    """The place of a class's own members."""

    def write(contents: Contents) -> None:
        for name in vars(kind).keys() - contents.keys():
            type.__delattr__(kind, name)
        for name, value in contents.items():
            if name not in vars(kind) or vars(kind)[name] is not value:
                type.__setattr__(kind, name, value)

    return Place(lambda: dict(vars(kind)), write, by_name=True)


def is_written_in_python(kind: type) -> bool:
    """Whether a `class` statement made this class, rather than code in C."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    return not isinstance(vars(kind).get("__new__"), BuiltinFunctionType)


def is_plain_class(kind: type) -> bool:
    """Whether the class's instances keep all their state in their `__dict__`."""
    return _native_base(kind) is object and not _slots_of(kind)


@functools.lru_cache(maxsize=1024)
def _native_base(kind: type) -> Any:
    """The nearest base class that is written in C."""
    for base in kind.__mro__:
        if not is_written_in_python(base):
            return base


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    """The descriptors of all the slots that the class and its bases declare."""
    slots = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            slots += [member for member in vars(base).values() if isinstance(member, MemberDescriptorType)]
    return slots


def _native_place(x: Any) -> Place | None:
    """The place of what an object's built-in base class holds, or None if that class is only `object`."""
    kind: Any = type(x)
    base = _native_base(kind)
    torch = sys.modules.get("torch")
    if base is object:
        return None
    if issubclass(base, dict):
        return _items(x, base)
    if base in (list, deque):
        return _collection(x, base, lambda: dict(enumerate(base.__iter__(x))), base.extend)
    if base is set:
        return _collection(x, set, lambda: {id(item): item for item in set.copy(x)}, set.update)
    if base is CellType:
        return _cell(x)
    if base is ContextVar:
        return Place(lambda: {"value": x.get(None)})
    if issubclass(base, np.ndarray):
        return Place(lambda: _elements(x))
    if torch and issubclass(kind, torch.Tensor):
        return Place(lambda: {"version": 0 if x.is_inference() else x._version})  # torch counts the changes in place
    if torch and issubclass(kind, torch.Generator):
        return Place(lambda: {"state": x.get_state().numpy().tobytes()})
    if base.__hash__ not in (None, object.__hash__):  # what is hashed by its value cannot change
        parts = dict(enumerate(gc.get_referents(x)))
        return Place(lambda: parts)
    return Place(lambda: _struct(x, base))


def _items(x: Any, base: Any) -> Place:
    """The place of a dict's items. It uses the methods of `base`, so that no override of the user's runs."""

    def write(contents: Contents) -> None:
        base.clear(x)
        base.update(x, contents)

    return Place(lambda: dict(base.items(x)), write)


def _collection(x: Any, base: Any, read: Callable[[], Contents], add: Callable[[Any, Any], None]) -> Place:
    """The place of the items of a list, a deque or a set. `add` puts items into an empty one."""

    def write(contents: Contents) -> None:
        base.clear(x)
        add(x, contents.values())

    return Place(read, write)


def _cell(cell: CellType) -> Place:
    """The place of a closed-over variable."""

    def read() -> Contents:
        try:
            return {"value": cell.cell_contents}
        except ValueError:  # it is not assigned
            return {}

    def write(contents: Contents) -> None:
        if contents:
            cell.cell_contents = contents["value"]
        else:
            del cell.cell_contents

    return Place(read, write)


def _slots(x: Any, slots: list[MemberDescriptorType]) -> Place:
    """The place of an object's slots."""

    def read() -> Contents:
        contents = {}
        for slot in slots:
            with contextlib.suppress(AttributeError):  # it is not assigned
                contents[slot] = slot.__get__(x)
        return contents

    def write(contents: Contents) -> None:
        for slot in read().keys() - contents.keys():
            slot.__delete__(x)
        for slot, value in contents.items():
            slot.__set__(x, value)

    return Place(read, write)


def _elements(array: Any) -> Contents:
    """The contents of a numpy array: the objects that it holds, or else a hash of its numbers."""
    if array.dtype == object:
        return dict(enumerate(array.flat))
    return {"shape": array.shape, "bytes": hash(np.ndarray.tobytes(array))}


def _struct(x: Any, base: type) -> Contents:
    """The bytes of an object after its reference count and type, what it points to, and any buffer that it offers."""
    contents: Contents = {}
    if base is GeneratorType and x.gi_frame:  # its frame lies past the end of the struct
        contents["instruction"] = x.gi_frame.f_lasti
    data = bytearray(ctypes.string_at(id(x), base.__basicsize__))
    for offset in (base.__weakrefoffset__, base.__dictoffset__):  # blanked, as they are filled in when first needed
        if offset > 0:
            data[offset : offset + _POINTER_BYTES] = bytes(_POINTER_BYTES)
    contents["struct"] = bytes(data[object.__basicsize__ :])
    contents.update(enumerate(gc.get_referents(x)))
    with contextlib.suppress(TypeError, ValueError), memoryview(x) as view:
        contents["buffer"] = hash(view.tobytes())
    return contents
