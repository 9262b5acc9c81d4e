"""What becomes of Python variables at the edges of a run-time loop or branch."""

import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from raddle.language.arrays import ArrayArgument, Span
from raddle.language.context import refuse
from raddle.language.positions import user_frame
from raddle.language.tiles import Tile, is_operand

_LIBRARIES = ("raddle", "numpy", "torch")


class Unavailable:
    """Stands in for a variable that has no one value here. Any use of it is refused."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def explain(self, *_: Any, **__: Any) -> NoReturn:
        refuse(self.reason)

    __getattr__ = __call__ = __bool__ = __iter__ = __index__ = __getitem__ = __setitem__ = __eq__ = __ne__ = explain


def available(x: Any) -> Any:
    """Every read of a variable that control flow assigns goes through here."""
    return x.explain() if isinstance(x, Unavailable) else x


def leaves(tree: Any) -> list[Any]:
    """The items of nested tuples and lists."""
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple | list) else [tree]


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, tuple | list):
        return function(tree)
    items = [mapped(item, function) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)


def refilled(tree: Any, items: Iterable[Any]) -> Any:
    iterator = iter(items)
    return mapped(tree, lambda _: next(iterator))


def can_carry(*trees: Any) -> bool:
    """Whether these are all tiles and numbers, nested alike."""
    outlines = [mapped(tree, lambda _: None) for tree in trees]
    return all(map(is_operand, leaves(trees))) and all(outline == outlines[0] for outline in outlines)


class Snapshot:
    """Everything that some variables reach. A body is traced once, so a change to any of it would happen only once."""

    def __init__(self, variables: Mapping[str, Any], assigned: Iterable[str]) -> None:
        frame, self.assigned = user_frame(), set(assigned)
        self.globals = _named_globals(frame.f_code, frame.f_globals)
        self.variables = {
            name: x for name, x in {**self.globals, **variables}.items() if not name.startswith("__raddle")
        }
        self.contents = {name: list(self._reach(x, set())) for name, x in self.variables.items()}

    def check(self, variables: Mapping[str, Any]) -> None:
        current = {**self.globals, **variables}
        for name, before in self.contents.items():
            now = list(self._reach(self.variables[name] if name in self.assigned else current.get(name), set()))
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before)):
                refuse(
                    f"`{name}`, or something that it holds, is changed in place inside this run-time loop or branch; "
                    "assign to a plain variable in the body itself"
                )

    def _reach(self, x: Any, seen: set[int]) -> Iterator[Any]:
        yield x
        if id(x) not in seen:
            seen.add(id(x))
            for part in self._parts(x):
                yield from self._reach(part, seen)

    def _parts(self, x: Any) -> Iterable[Any]:
        """State that is no object of its own is given as interned text."""
        if isinstance(x, FunctionType):
            scope = {} if is_library(x.__module__) else _named_globals(x.__code__, x.__globals__) | captured(x)
            return [part for name, part in scope.items() if name not in self.assigned and "__raddle" not in name]
        if isinstance(x, type):
            return () if is_library(x.__module__) else vars(x).values()
        if isinstance(x, dict):
            return [*x, *x.values()]
        if isinstance(x, tuple | list | set | deque):
            return x
        if isinstance(x, np.ndarray | bytearray):
            return [sys.intern(str(hash(np.asarray(x).tobytes())))]
        if isinstance(x, Tile | ArrayArgument | Span | Unavailable):
            return ()
        if isinstance(x, Iterator):
            return [sys.intern(f"{x!r} {operator.length_hint(x)}"), *gc.get_referents(x)]
        if is_library(type(x).__module__) and not isinstance(x, SimpleNamespace):
            return ()
        slots = [getattr(x, name, None) for name in getattr(type(x), "__slots__", ())]
        return [*slots, *getattr(x, "__dict__", {}).values()]


def is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in (*_LIBRARIES, *sys.stdlib_module_names) and not str(module).startswith("raddle.kernels.")


def _named_globals(code: CodeType, scope: Mapping[str, Any]) -> dict[str, Any]:
    return {name: scope[name] for name in code.co_names if name in scope}


def captured(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found
