"""All the Python state that some code can reach, as it was at one moment, to tell later what has changed.

It follows everything that an object holds. Of modules and classes, which hold far too much, it follows the names that
the user's code on the way mentions.
"""

import builtins
import functools
import io
import logging
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from raddle.language.names import cells_of, imported_by, is_library, names_in
from raddle.language.places import Contents, Place, class_attributes, namespace, places_in, same_contents, same_value

CachedFunction = type(functools.cache(len))
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, CodeType, FrameType}
_STATELESS = (np.dtype, np.generic, np.ufunc, logging.Logger)  # to tile code, which never reads a log


class Change(NamedTuple):
    name: str  # of the nearest variable through which the place was reached
    place: Place
    before: Contents
    after: Contents

    @property
    def is_fill(self) -> bool:
        """Whether it can be undone, and only adds items or replaces None or False, as filling a cache does."""
        if self.place.write is None:
            return False
        return all(
            key in self.after and (old is None or old is False or same_value(old, self.after[key]))
            for key, old in self.before.items()
        )

    def undo(self) -> None:
        if self.place.write:
            self.place.write(self.before)


class Snapshot:
    """`ignored` are objects that it does not look into."""

    def __init__(self, ignored: Iterable[Any] = ()) -> None:
        self._reached = {id(x): x for x in ignored}
        self._roots: list[tuple[str, Any]] = []
        self._held: list[tuple[str, Place, Contents]] = []
        self._pending: list[tuple[str, Any]] = []
        self._mentioned: set[str] = set()  # attributes, by the code that has been reached
        self._namespaces: list[Mapping[str, Any]] = []  # of the modules and classes that have been reached
        self._modules: list[tuple[ModuleType, set[str]]] = []  # the user's, with the names in each that are held

    def add(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Takes in these named objects and all that they reach. What it has already stays as it was."""
        self._pending += (roots := list(roots))
        self._roots += roots
        while self._pending:
            while self._pending:
                name, x = self._pending.pop()
                if self._is_new(x):
                    self._reached[id(x)] = x
                    self._visit(name, x)
            for variables in self._namespaces:
                mentioned = sorted(variables.keys() & self._mentioned)
                self._pending += [(name, variables[name]) for name in mentioned if self._is_new(variables[name])]
        for module, held in self._modules:
            if names := self._mentioned - held:
                held |= names
                self._hold(module.__name__, namespace(vars(module), names))

    def add_frame(self, frame: FrameType) -> None:
        """Takes in what the running function can reach through globals and imports."""
        self._visit_code(frame.f_code, frame.f_globals)
        self.add(())

    def reaches(self, x: Any) -> bool:
        return id(x) in self._reached

    def changes(self) -> list[Change]:
        found = []
        for name, place, before in self._held:
            if not same_contents(before, now := place.read()):
                found.append(Change(name, place, before, now))
        return found

    def restore(self) -> None:
        """Undoes every change that can be undone."""
        for change in self.changes():
            change.undo()

    def retaken(self) -> "Snapshot":
        """A new snapshot of the objects that were given to `add`."""
        later = Snapshot()
        later.add(self._roots)
        return later

    def _is_new(self, x: Any) -> bool:
        return type(x) not in _PLAIN and id(x) not in self._reached

    def _hold(self, name: str, place: Place) -> Contents:
        self._held.append((name, place, contents := place.read()))
        return contents

    def _follow(self, name: str, parts: Iterable[Any]) -> None:
        self._pending += [(name, part) for part in parts if type(part) not in _PLAIN]

    def _visit(self, name: str, x: Any) -> None:
        kind = type(x)  # `isinstance` would believe a proxy, or a run-time scalar
        if kind is FunctionType:
            self._visit_function(name, x)
        elif issubclass(kind, ModuleType):
            self._namespaces.append(vars(x))
            if not is_library(vars(x).get("__name__")):
                self._modules.append((x, set()))
        elif issubclass(kind, type):
            self._visit_class(name, x)
        elif kind is CachedFunction:  # its results are taken in as they are returned; its counters mean nothing
            self._follow(name, [x.__wrapped__])
        elif issubclass(kind, weakref.ref):
            self._follow(name, [weakref.ref.__call__(x)])
        elif not _is_stateless(x):
            self._follow(name, [kind])
            for place in places_in(x):
                contents = self._hold(name, place)
                self._follow(name, [*contents, *contents.values()])

    def _visit_function(self, name: str, function: FunctionType) -> None:
        """A library's function, such as a decorator's wrapper, may hold the user's."""
        self._pending += cells_of(function).items()
        self._follow(name, [vars(function)])
        if not is_library(function.__globals__.get("__name__")):
            self._follow(name, [function.__defaults__, function.__kwdefaults__])
            self._visit_code(function.__code__, function.__globals__)

    def _visit_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        for kind, name in sorted(names_in(code)):
            if kind != "global":
                self._mentioned.add(name)
            elif name in scope or name not in vars(builtins):
                self._hold(name, namespace(scope, {name}))
                self._follow(name, [scope.get(name)])
        for module in imported_by(code, scope):  # `import a.b` gives a
            self._follow(module, [sys.modules.get(module), sys.modules.get(module.partition(".")[0])])

    def _visit_class(self, name: str, kind: type) -> None:
        if not is_library(kind.__module__):
            members = self._hold(kind.__name__, class_attributes(kind))
            self._namespaces.append(members)
            self._follow(name, [x for key, x in members.items() if _is_called_unnamed(key, x)])
            self._follow(name, [*kind.__bases__, type(kind)])


def _is_called_unnamed(name: str, member: Any) -> bool:
    """Whether Python or torch may call this member of a class although no code mentions it."""
    is_method = type(member) in (FunctionType, CachedFunction, staticmethod, classmethod)
    return is_method and (name.startswith("__") or name == "forward")


def _is_stateless(x: Any) -> bool:
    """Whether tile code can learn nothing from a change to it: Raddle's own objects, logs, locks and output streams."""
    kind, module = type(x), str(type(x).__module__)
    if issubclass(kind, _STATELESS) or x is sys.stdout or x is sys.stderr:
        return True
    if module in ("threading", "_thread") and kind is not threading.local:
        return True
    if issubclass(kind, io.TextIOWrapper | io.BufferedWriter):
        return bool(x.closed or not x.readable())
    return module.startswith("raddle.") and is_library(module)
