"""All the Python state that some code can reach, as it was at one moment, to tell later what has changed.

It follows everything that a container or a library's object holds. Modules, classes and the user's own objects may hold
far too much, so of those it follows the names that the user's code on the way mentions.
"""

import abc
import builtins
import functools
import io
import logging
import operator
import sys
import threading
import typing
import weakref
from collections.abc import Iterable, Mapping
from types import CellType, CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from raddle.language.names import (
    EVALUATION,
    MODULE_PARTS,
    REFLECTION,
    Mention,
    cells_of,
    imported_by,
    is_library,
    names_in,
)
from raddle.language.places import (
    Contents,
    Place,
    class_attributes,
    is_plain_class,
    is_written_in_python,
    namespace,
    places_in,
    same_contents,
    same_value,
)

CachedFunction = type(functools.cache(len))  # the class of every function under `functools.cache`
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, CodeType, FrameType}  # nothing in these is followed
_STATELESS = (np.dtype, np.generic, np.ufunc, logging.Logger)  # to tile code, which never reads a log
# Functions that get at attributes by computed names. They count under any other name too.
_REFLECTORS = {id(x) for x in (getattr, hasattr, vars, operator.attrgetter, operator.methodcaller)}


class Change(NamedTuple):
    """A place whose contents have changed since a snapshot read them."""

    name: str  # of the nearest variable through which the place was reached
    owner: Any  # the object, or the dict of variables, that has the place
    place: Place
    before: Contents
    after: Contents

    @property
    def is_fill(self) -> bool:
        """Whether it can be undone, and only adds items or replaces placeholders, as filling a cache does."""
        if self.place.write is None:
            return False
        return all(
            key in self.after and (_is_placeholder(old) or same_value(old, self.after[key]))
            for key, old in self.before.items()
        )

    def undo(self) -> None:
        """Puts the old contents back, if the place can be written."""
        if self.place.write:
            self.place.write(self.before)


def _is_placeholder(x: Any) -> bool:
    """Whether this is a value by which a cache commonly says "not yet"."""
    return x is None or x is False or type(x) is object


class _Variables(NamedTuple):
    """The variables of one of the user's modules or objects. Only the mentioned ones are held."""

    name: str
    variables: dict[str, Any]
    held: set[str]
    is_module: bool


class _Held(NamedTuple):
    """A place that a snapshot has read, with the fields of the `Change` that it may become."""

    name: str
    owner: Any
    place: Place
    contents: Contents


class _Narrowed(NamedTuple):
    """One of the user's objects, of which only the mentioned attributes have been followed so far."""

    name: str
    owner: Any
    methods: frozenset[str]  # of its library's; a use of one of them may reach all of it


class Snapshot:
    """The contents of all the places that some objects reach.

    To *follow* an object is to queue it for a visit. To *hold* a place is to read it, for comparing later. Each object
    travels with the name of the nearest variable through which it was reached, for use in messages.
    """

    def __init__(self, ignored: Iterable[Any] = ()) -> None:
        """Starts an empty snapshot, which will not look into the `ignored` objects."""
        self.roots: dict[int, tuple[str, Any]] = {}  # what was given to `add`, by identity
        self._reached = {id(x): x for x in ignored}
        self._pending: list[tuple[str, Any]] = []  # followed, and not yet visited
        self._held: list[_Held] = []

        # What the code that has been reached does
        self._mentioned: set[str] = set()  # the attributes that it names
        self._loaded: set[str] = set()  # those that it does more with than assign to
        self._reflects = False  # it may use attributes that it does not name

        # What must be looked at again when more code is reached
        self._namespaces: list[Mapping[str, Any]] = []  # of modules and classes, to follow what is mentioned
        self._attributes: list[tuple[str, Mapping[str, Any]]] = []  # of named objects, to follow what is loaded
        self._variables: list[_Variables] = []  # of the user's modules and objects, to hold what is mentioned
        self._narrowed: list[_Narrowed] = []

    def add(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Takes in these named objects and all that they reach. What it has already stays as it was."""
        for name, x in roots:
            self._pending.append((name, x))
            self.roots[id(x)] = name, x
        while True:
            self._visit_pending()
            self._follow_mentioned()
            if not self._pending:
                break
        self._hold_mentioned()

    def add_frame(self, frame: FrameType) -> None:
        """Takes in what the running function can reach through globals and imports."""
        self._visit_code(frame.f_code, frame.f_globals)
        self.add(())

    def reaches(self, x: Any) -> bool:
        """Whether this very object has been taken in, or is ignored."""
        return id(x) in self._reached

    def changes(self) -> list[Change]:
        """The places whose contents differ from what they were when they were taken in."""
        found = []
        for name, owner, place, before in self._held:
            after = place.read()
            if not same_contents(before, after):
                found.append(Change(name, owner, place, before, after))
        return found

    def restore(self) -> None:
        """Undoes every change that can be undone."""
        for change in self.changes():
            change.undo()

    def retaken(self) -> "Snapshot":
        """A new snapshot of the objects that were given to `add`."""
        later = Snapshot()
        later.add(self.roots.values())
        return later

    def _visit_pending(self) -> None:
        """Visits all that has been followed, and all that those visits follow."""
        while self._pending:
            name, x = self._pending.pop()
            if self._is_new(x):
                self._reached[id(x)] = x
                self._visit(name, x)

    def _hold_mentioned(self) -> None:
        """Holds the mentioned variables of the user's modules and objects, if they are not held yet."""
        for name, variables, held, is_module in self._variables:
            names = self._mentioned - held
            if names:
                held.update(names)
                self._hold(name, variables, namespace(variables, names, is_module))

    def _follow_mentioned(self) -> None:
        """Follows the names that have been mentioned so far, and all of any object that may be used in other ways."""
        for variables in self._namespaces:
            mentioned = sorted(variables.keys() & self._mentioned)
            self._pending += [(name, variables[name]) for name in mentioned if self._is_new(variables[name])]
        for owner, variables in self._attributes:
            loaded = sorted(variables.keys() & self._loaded)
            self._pending += [(owner, variables[name]) for name in loaded if self._is_new(variables[name])]
        narrowed, self._narrowed = self._narrowed, []
        for each in narrowed:
            if self._reflects or each.methods & self._loaded:
                self._visit_whole(each.name, each.owner)
            else:
                self._narrowed.append(each)

    def _is_new(self, x: Any) -> bool:
        """Whether this object is still to be visited."""
        return type(x) not in _PLAIN and id(x) not in self._reached

    def _hold(self, name: str, owner: Any, place: Place) -> Contents:
        """Reads a place, keeps its contents for `changes`, and returns them."""
        contents = place.read()
        self._held.append(_Held(name, owner, place, contents))
        return contents

    def _follow(self, name: str, parts: Iterable[Any]) -> None:
        """Queues these objects for a visit."""
        self._pending += [(name, part) for part in parts if type(part) not in _PLAIN]

    def _visit(self, name: str, x: Any) -> None:
        """Holds one object's places and follows what it has, as suits its kind."""
        kind: Any = type(x)  # `isinstance` would believe a proxy, or a run-time scalar
        if id(x) in _REFLECTORS or id(kind) in _REFLECTORS:  # the second is as for an `attrgetter` made beforehand
            self._reflects = True
        if kind is FunctionType:
            self._visit_function(name, x)
        elif issubclass(kind, ModuleType):
            self._visit_module(x)
        elif issubclass(kind, type):
            self._visit_class(name, x)
        elif kind is CachedFunction:  # its results are taken in as they are returned; its counters mean nothing
            self._follow(name, [x.__wrapped__])
        elif issubclass(kind, weakref.ref):
            self._follow(name, [weakref.ref.__call__(x)])
        elif not _is_stateless(x):
            self._visit_instance(name, x)

    def _visit_module(self, module: ModuleType) -> None:
        """Follows a module's mentioned variables, and holds them too if it is the user's."""
        self._namespaces.append(vars(module))
        if not is_library(vars(module).get("__name__")):
            self._variables.append(_Variables(module.__name__, vars(module), set(), is_module=True))

    def _visit_instance(self, name: str, x: Any) -> None:
        """Takes in an ordinary object and its class. The user's own may even be given another class."""
        kind: Any = type(x)
        self._follow(name, [kind])
        if not _is_from_library(kind):
            self._hold(name, x, Place(lambda: {"class": type(x)}))
        methods = _library_methods(kind)
        if methods is None:
            self._visit_whole(name, x)
        else:
            self._visit_by_name(name, x, methods)

    def _visit_whole(self, name: str, x: Any) -> None:
        """Holds all of an object's places, and follows all that they have."""
        if type(x) is FunctionType:  # all but its attributes has been followed
            self._follow(name, [vars(x)])
            return
        for place in places_in(x):
            contents = self._hold(name, x, place)
            self._follow(name, [*contents, *contents.values()])

    def _visit_by_name(self, name: str, x: Any, methods: frozenset[str]) -> None:
        """Takes in only those of an object's attributes that some code mentions, or comes to mention."""
        own = object.__getattribute__(x, "__dict__")
        torch_parts = [own[part] for part in MODULE_PARTS if isinstance(own.get(part), dict)]
        for variables in [own, *torch_parts]:
            self._attributes.append((name, variables))
            self._variables.append(_Variables(name, variables, set(), is_module=False))
        self._narrowed.append(_Narrowed(name, x, methods))

    def _visit_function(self, name: str, function: FunctionType) -> None:
        """Takes in a function's closed-over variables and, if it is the user's, its defaults and what its code names.

        A library's function, such as a decorator's wrapper, may hold the user's.
        """
        self._pending += self._cells_used_by(function).items()
        if is_library(function.__globals__.get("__name__")):
            self._follow(name, [vars(function)])
        else:
            self._visit_by_name(name, function, frozenset())
            self._follow(name, [vars(function).get("__wrapped__")])
            defaults = Place(lambda: {"positional": function.__defaults__, "keyword": function.__kwdefaults__})
            self._follow(name, self._hold(name, function, defaults).values())
            self._visit_code(function.__code__, function.__globals__)

    def _visit_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Notes the attributes that this code mentions, and takes in its globals and the modules that it imports."""
        for mention in sorted(self._names_used_by(code, scope)):
            kind, name = mention
            if (name in REFLECTION and kind != "text") or mention in EVALUATION:
                self._reflects = True
            if kind != "global":
                self._mentioned.add(name)
                if kind != "assigned":
                    self._loaded.add(name)
            elif name in scope or name not in vars(builtins):  # it is a global, or may become one
                self._hold(name, scope, namespace(scope, {name}, is_module=True))
                self._follow(name, [scope.get(name)])
        calls_globals = ("global", "globals") in names_in(code)  # then its globals are as a module's attributes
        if calls_globals and not any(x is scope for x in self._namespaces):
            self._namespaces.append(scope)
            self._variables.append(_Variables("globals()", scope, set(), is_module=True))
        for module in imported_by(code, scope):  # `import a.b` gives a
            self._follow(module, [sys.modules.get(module), sys.modules.get(module.partition(".")[0])])

    def _cells_used_by(self, function: FunctionType) -> dict[str, CellType]:
        """The closed-over variables to follow, which here are all of them."""
        return cells_of(function)

    def _names_used_by(self, code: CodeType, scope: dict[str, Any]) -> set[Mention]:
        """The names to follow, which here are all that the code has."""
        return names_in(code)

    def _visit_class(self, name: str, kind: type) -> None:
        """Holds the members of one of the user's classes, and follows its special methods, bases and metaclass."""
        if not _is_from_library(kind):
            members = self._hold(kind.__name__, kind, class_attributes(kind))
            self._namespaces.append(members)
            self._follow(name, [x for key, x in members.items() if _is_called_unnamed(key, x)])
            self._follow(name, [*kind.__bases__, type(kind)])


@functools.lru_cache(maxsize=1024)
def _library_methods(kind: type) -> frozenset[str] | None:
    """The methods by which a library's code may get at the attributes of the user's object, if it has only attributes.

    It is None for any other kind of object, all of which has to be followed.
    """
    if kind is SimpleNamespace:
        return frozenset()
    torch = sys.modules.get("torch")
    users_bases = [base for base in kind.__mro__ if not _is_from_library(base)]
    library_bases = {base for base in kind.__mro__ if _is_from_library(base)} - {object, abc.ABC, typing.Generic}
    if not users_bases or not kind.__dictoffset__ or not all(map(is_plain_class, users_bases)):
        return None
    if torch and library_bases == {torch.nn.Module}:
        return frozenset(name for name in vars(torch.nn.Module) if not name.startswith("__") and name != "forward")
    return None if library_bases else frozenset()


def _is_from_library(kind: type) -> bool:
    """Whether a library defines this class. One that `exec` made in a nameless scope only claims to be built in."""
    return is_library(kind.__module__) and not (kind.__module__ == "builtins" and is_written_in_python(kind))


def _is_called_unnamed(name: str, member: Any) -> bool:
    """Whether Python may call this member of a class although no code mentions it."""
    is_method = type(member) in (FunctionType, CachedFunction, staticmethod, classmethod)
    return is_method and name.startswith("__")


def _is_stateless(x: Any) -> bool:
    """Whether tile code can learn nothing from a change to it: Raddle's own objects, logs, locks and output streams."""
    kind, module = type(x), str(type(x).__module__)
    if issubclass(kind, _STATELESS) or x is sys.stdout or x is sys.stderr:
        return True
    if module in ("threading", "_thread") and kind is not threading.local:  # other threads change these at any time
        return True
    if issubclass(kind, io.TextIOWrapper | io.BufferedWriter):
        return bool(x.closed or not x.readable())
    return module.startswith("raddle.") and is_library(module)
