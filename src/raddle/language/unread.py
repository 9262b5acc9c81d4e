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

from raddle.language.names import captured, cells_of, is_library, names_in
from raddle.language.places import same_value
from raddle.language.snapshot import Change, Snapshot
from raddle.language.source import definition

_ADDING = ("add", "append", "appendleft", "extend", "update")
_CONTAINERS = {list, set, dict, collections.Counter, collections.defaultdict, collections.deque}
_NUMBERS_AND_TEXT = {type(None), bool, int, float, str}
_PASSIVE = _CONTAINERS | _NUMBERS_AND_TEXT  # writing to one of these runs none of the user's code


def those_that_matter(changes: list[Change], kernel: Snapshot) -> list[Change]:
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
        self._written: set[str] = set()
        self._read: set[str] = set()

    def leaves_out(self, change: Change, kernel: Snapshot) -> bool:
        if self._reflects:
            return False
        if not change.place.by_name:  # what was made during the trace may have names that no snapshot knows
            is_passive = type(change.owner) in _CONTAINERS or type(change.owner) is CellType
            return is_passive and kernel.reaches(change.owner) and not self.reaches(change.owner)
        pairs = {name: (change.before.get(name), change.after.get(name)) for name in {*change.before, *change.after}}
        changed = {name: pair for name, pair in pairs.items() if not same_value(*pair)}
        kinds = {type(x) for pair in changed.values() for x in pair}
        unread = self._written - self._read - self._mentioned
        return bool(changed) and changed.keys() <= unread and kinds <= _NUMBERS_AND_TEXT

    def _cells_used_by(self, function: FunctionType) -> dict[str, CellType]:
        cells, values = cells_of(function), captured(function)
        if is_library(function.__globals__.get("__name__")):
            return cells
        written = _only_written(function.__code__, function.__code__.co_filename)
        return {name: x for name, x in cells.items() if name not in written or type(values.get(name)) not in _PASSIVE}

    def _names_used_by(self, code: CodeType, scope: dict[str, Any]) -> set[tuple[str, str]]:
        written = _only_written(code, code.co_filename)
        used = {
            (kind, name)
            for kind, name in names_in(code)
            if name not in written or (kind == "global" and type(scope.get(name)) not in _PASSIVE)
        }
        self._written |= written
        self._read |= {name for _, name in used}
        return used

    def _follow_mentioned(self) -> None:
        """Writing to a property, or to a container of the user's own, runs code that may read."""
        for variables in *self._namespaces, *(variables for _, variables in self._attributes):
            active = {name for name in variables.keys() & self._written if type(variables[name]) not in _PASSIVE}
            self._mentioned |= active
            self._loaded |= active
        super()._follow_mentioned()


@functools.lru_cache(maxsize=1024)
def _only_written(code: CodeType, file: str) -> frozenset[str]:
    """The variables and attributes that this code only writes to. `file` tells apart code that compares equal."""
    if (tree := definition(code)) is None:
        return frozenset()
    targets = {target for node in ast.walk(tree) for target in _targets(node)}
    written, read = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            (written if node in targets else read).add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            read.add(node.value)
    return frozenset(written - read)


def _targets(node: ast.AST) -> Iterator[ast.expr]:
    """What a statement or a lambda writes to, without learning anything from it."""
    if isinstance(node, ast.Assign | ast.AugAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                yield part.value if isinstance(part, ast.Subscript) else part
    match node:
        case ast.Expr(value=ast.Call(func=method)) | ast.Lambda(body=ast.Call(func=method)):
            if isinstance(method, ast.Attribute) and method.attr in _ADDING:
                yield method.value
