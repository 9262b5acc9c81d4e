"""What becomes of Python variables at the edges of a run-time loop or branch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NoReturn

from raddle.language.context import refuse
from raddle.language.tiles import is_operand


class Unavailable:
    """Stands in for a variable that has no one value here. Any use of it is refused."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def explain(self, *_: Any, **__: Any) -> NoReturn:
        refuse(self.reason)

    __getattr__ = __call__ = __bool__ = __iter__ = __index__ = __getitem__ = __setitem__ = __eq__ = __ne__ = explain


def available(x: Any) -> Any:
    """Every read of a variable goes through here."""
    return x.explain() if isinstance(x, Unavailable) else x


@dataclass(eq=False)
class Variable:
    """A variable that a loop or branch assigns. The rewriter has put it in a cell, so it can be set from outside."""

    name: str
    cell: CellType = field(default_factory=CellType)
    is_target: bool = False  # the `for` statement itself assigns it

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return Unavailable(f"`{self.name}` is used before it is assigned")

    def set(self, value: Any) -> None:
        self.cell.cell_contents = value


def leaves(tree: Any) -> list[Any]:
    """The items of nested tuples and lists."""
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple | list) else [tree]


def branches_of(tree: Any) -> list[Any]:
    """The nested tuples and lists themselves."""
    return [tree, *(x for item in tree for x in branches_of(item))] if isinstance(tree, tuple | list) else []


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples and lists, with the function applied to each of their items."""
    if not isinstance(tree, tuple | list):
        return function(tree)
    items = [mapped(item, function) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)


def refilled(tree: Any, items: Iterable[Any]) -> Any:
    """A copy of nested tuples and lists, with these items in place of theirs."""
    iterator = iter(items)
    return mapped(tree, lambda _: next(iterator))


def can_carry(*trees: Any) -> bool:
    """Whether these are all tiles and numbers, nested alike. A plain tuple may stand for a named one."""
    outlines = [mapped(tree, lambda _: None) for tree in trees]
    if not all(map(is_operand, leaves(trees))) or any(outline != outlines[0] for outline in outlines):
        return False
    for containers in zip(*map(branches_of, trees)):
        if len(set(map(type, containers)) - {tuple}) > 1 or any(getattr(x, "__dict__", None) for x in containers):
            return False
    return True
