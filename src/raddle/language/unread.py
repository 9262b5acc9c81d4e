"""Python state that a kernel's code writes and never reads, such as a count of a cache's hits or a list of messages.

A change to that cannot reach the arrays, so a run-time loop or branch may make it.

    self.hits += 1          log.append(key)          counts[key] += 1

Each of these only writes `hits`, `log` or `counts`. That name is unread if all the code that the kernel can reach uses
it only so, and if what it holds cannot be reached in another way.
"""

import ast
import collections
import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from raddle.language.names import Mention, captured, cells_of, is_library, names_in
from raddle.language.places import same_value
from raddle.language.snapshot import Change, Snapshot
from raddle.language.source import definition

_ADDING = ("add", "append", "appendleft", "extend", "update")  # methods that write to a container, and tell nothing
_CONTAINERS = {list, set, dict, collections.Counter, collections.defaultdict, collections.deque}
_NUMBERS_AND_TEXT = {type(None), bool, int, float, str}
_PASSIVE = _CONTAINERS | _NUMBERS_AND_TEXT  # writing to one of these runs none of the user's code


def changes_to_read_state(changes: list[Change], kernel: Snapshot) -> list[Change]:
    """The changes that are not to unread state. `kernel` is the snapshot from the start of the trace."""
    if not changes:
        return changes
    read = _WhatIsRead()
    read.add(kernel.roots.values())
    return [change for change in changes if not read.leaves_out(change, kernel)]


class _WhatIsRead(Snapshot):
    """A snapshot that does not follow the names that some code only writes."""

    def __init__(self) -> None:
        super().__init__()
        self._written: set[str] = set()  # names that some function only writes
        self._read: set[str] = set()  # names that some function reads

    def leaves_out(self, change: Change, kernel: Snapshot) -> bool:
        """Whether the change is to unread state."""
        if self._reflects:
            return False
        if change.place.by_name:
            return self._changes_only_unread_names(change)
        owner = change.owner
        is_passive = type(owner) in _CONTAINERS or type(owner) is CellType
        # The kernel's snapshot must have it. What was made during the trace may have names that no snapshot knows.
        return is_passive and kernel.reaches(owner) and not self.reaches(owner)

    def _changes_only_unread_names(self, change: Change) -> bool:
        """Whether all the variables that differ are unread, and held only numbers or text, both before and after."""
        unread = self._written - self._read - self._mentioned
        differs = False
        for name in {*change.before, *change.after}:
            before, after = change.before.get(name), change.after.get(name)
            if not same_value(before, after):
                if name not in unread or not {type(before), type(after)} <= _NUMBERS_AND_TEXT:
                    return False
                differs = True
        return differs

    def _cells_used_by(self, function: FunctionType) -> dict[str, CellType]:
        """The closed-over variables to follow: all but the passive ones that the function only writes."""
        cells, values = cells_of(function), captured(function)
        if is_library(function.__globals__.get("__name__")):
            return cells
        written = _only_written(function.__code__, function.__code__.co_filename)
        return {name: x for name, x in cells.items() if name not in written or type(values.get(name)) not in _PASSIVE}

    def _names_used_by(self, code: CodeType, scope: dict[str, Any]) -> set[Mention]:
        """The names to follow: all but those that the code only writes. It notes which are which."""
        written = _only_written(code, code.co_filename)
        used = set()
        for mention in names_in(code):
            is_active_global = mention.kind == "global" and type(scope.get(mention.name)) not in _PASSIVE
            if mention.name not in written or is_active_global:
                used.add(mention)
        self._written |= written
        self._read |= {mention.name for mention in used}
        return used

    def _follow_mentioned(self) -> None:
        """Also follows a written attribute that is a property or the user's own container, whose code may read."""
        of_objects = [variables for _, variables in self._attributes]
        for variables in [*self._namespaces, *of_objects]:
            active = {name for name in variables.keys() & self._written if type(variables[name]) not in _PASSIVE}
            self._mentioned |= active
            self._loaded |= active
        super()._follow_mentioned()


@functools.lru_cache(maxsize=1024)
def _only_written(code: CodeType, file: str) -> frozenset[str]:
    """The variables and attributes that this code only writes to. `file` tells apart code that compares equal."""
    tree = definition(code)
    if tree is None:
        return frozenset()
    targets = {target for node in ast.walk(tree) for target in _targets(node)}
    written, read = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            name = node.id if isinstance(node, ast.Name) else node.attr
            if node in targets:
                written.add(name)
            else:
                read.add(name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # it may be a name for `getattr`
            read.add(node.value)
    return frozenset(written - read)


def _targets(node: ast.AST) -> Iterator[ast.expr]:
    """What a statement or a lambda writes to, without learning anything from it."""
    match node:
        case ast.Assign(targets=targets):
            for target in targets:
                yield from _written_by(target)
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
            yield from _written_by(target)
        case ast.Expr(value=ast.Call(func=method)) | ast.Lambda(body=ast.Call(func=method)):
            if isinstance(method, ast.Attribute) and method.attr in _ADDING:
                yield method.value


def _written_by(target: ast.expr) -> list[ast.expr]:
    """What an assignment to this target writes to. For `counts[key]`, that is `counts`."""
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    return [part.value if isinstance(part, ast.Subscript) else part for part in parts]
