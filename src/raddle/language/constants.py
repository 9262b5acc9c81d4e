"""Keys for a kernel's compile-time constants. Two constants share a plan only if no code can tell them apart."""

import dataclasses
import functools
import numbers
from collections.abc import Collection, Hashable, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from raddle.language.names import is_library
from raddle.language.places import places_in

_EXACTLY_EQUAL = {int, bool, str, type(None), FunctionType}  # for these, `==` overlooks nothing


class Keyed:
    """A constant that has worked out its own key."""

    key: Hashable


def frozen(x: Any, within: tuple[int, ...] = ()) -> Hashable:
    """The key of a constant. Unlike `==`, it tells 1 from 1.0 and True, and 0.0 from -0.0, at any depth.

    `within` has the identities of the objects whose attributes it is among.
    """
    kind: Any = type(x)
    if kind in _EXACTLY_EQUAL:
        return kind, x
    if isinstance(x, Keyed):
        return x.key
    if isinstance(x, np.generic):
        return x.dtype, x.tobytes()
    if isinstance(x, numbers.Number | range | slice):
        return kind, repr(x), _attributes(x, within)
    if isinstance(x, Mapping):
        return kind, *[frozen(pair, within) for pair in x.items()]
    if isinstance(x, tuple | list | frozenset):
        return kind, _attributes(x, within), *[frozen(item, within) for item in x]
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}
        return kind, *[frozen(value, within) for value in fields.values()], _attributes(x, within, fields)
    return _key_of_object(x, within)


def _key_of_object(x: Any, within: tuple[int, ...]) -> Hashable:
    """The key of a constant that is no number, container or dataclass."""
    kind: Any = type(x)
    try:
        hash(x)
    except TypeError:
        if within:
            return _Identity(x)
        raise TypeError(f"a compile-time constant must be hashable; pass a {kind.__name__} positionally") from None
    if kind.__eq__ is object.__eq__ or is_library(kind.__module__) or id(x) in within:
        return kind, x
    # Its own `==` may overlook something that the kernel reads.
    attributes = [list(place.read().items()) for place in places_in(x)]
    return kind, x, frozen(attributes, (*within, id(x)))


def _attributes(x: Any, within: tuple[int, ...], known: Collection[str] = ()) -> Hashable:
    """The key of the object's attributes, but for those `known`, and cached properties, which repeat the rest."""
    if not type(x).__dictoffset__ or id(x) in within:
        return None
    others = [
        (name, value)
        for name, value in vars(x).items()
        if name not in known and not isinstance(getattr(type(x), name, None), functools.cached_property)
    ]
    return frozen(others, (*within, id(x)))


class _Strict:
    """Stands for a constant in a table. It equals only what has the same key."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __eq__(self, other: object) -> bool:
        other = other.x if isinstance(other, _Strict) else other
        return other is self.x or (type(other) is type(self.x) and frozen(other) == frozen(self.x))

    def __hash__(self) -> int:
        return hash(self.x)


def strict_function(x: Any) -> Any:
    """What to keep in a table in place of `x`, to compare later arguments with.

    Callable objects may be equal and yet compute different things, so those are compared by their keys.
    """
    kind: Any = type(x)
    is_exact = kind.__eq__ is object.__eq__ or kind is MethodType
    return _Strict(x) if callable(x) and not is_exact else x


class _Identity:
    """A key for an object that cannot be hashed. It equals only the key of that very object."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.x is self.x

    def __hash__(self) -> int:
        return id(self.x)
