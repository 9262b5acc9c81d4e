"""What becomes of Python variables at the edges of a run-time loop or branch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from raddle.language.arrays import ArrayArgument, Span
from raddle.language.context import refuse
from raddle.language.tiles import Tile, is_operand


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
        self.assigned = set(assigned)
        self.variables = {name: x for name, x in variables.items() if not name.startswith("__raddle")}
        self.contents = {name: list(self._reach(x, set())) for name, x in self.variables.items()}

    def check(self, variables: Mapping[str, Any]) -> None:
        for name, before in self.contents.items():
            now = list(self._reach(self.variables[name] if name in self.assigned else variables.get(name), set()))
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before)):
                refuse(
                    f"`{name}`, or something that it holds, is changed in place inside this run-time loop or branch; "
                    "assign to a plain variable in the body itself"
                )

    def _reach(self, x: Any, seen: set[int]) -> Iterator[Any]:
        yield x
        if id(x) in seen or isinstance(x, Tile | ArrayArgument | Span | Unavailable | ModuleType | type):
            return
        seen.add(id(x))
        parts: Iterable[Any]
        if isinstance(x, FunctionType):
            parts = [
                part for name, part in _captured(x) if name not in self.assigned and not name.startswith("__raddle")
            ]
        elif isinstance(x, dict):
            parts = [*x, *x.values()]
        elif isinstance(x, tuple | list | set):
            parts = x
        else:
            slots = [getattr(x, name, None) for name in getattr(type(x), "__slots__", ())]
            parts = [*slots, *getattr(x, "__dict__", {}).values()]
        for part in parts:
            yield from self._reach(part, seen)


def _captured(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
