"""What becomes of Python variables at the edges of a run-time loop or branch.

A variable that crosses such an edge holds a tree: a tile or a number, or nested tuples and lists of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NoReturn

from raddle.language.context import refuse
from raddle.language.operands import is_operand


class Unavailable:
    """What a variable holds where it has no one value. Any use of it is refused, for the reason given."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse_use(self, *_: Any, **__: Any) -> NoReturn:
        """Says why the variable has no value."""
        refuse(self.reason)

    __getattr__ = __call__ = __bool__ = __iter__ = __index__ = _refuse_use
    __getitem__ = __setitem__ = __eq__ = __ne__ = _refuse_use


def available(x: Any) -> Any:
    """Returns what a variable holds, or refuses if that is `Unavailable`. Every read of a variable comes here."""
    if isinstance(x, Unavailable):
        x._refuse_use()
    return x


@dataclass(eq=False)
class Variable:
    """A variable that a loop or branch assigns. The rewriter has put it in a cell, so it can be set from outside."""

    name: str
    cell: CellType = field(default_factory=CellType)
    is_target: bool = False  # the `for` statement itself assigns it

    def get(self) -> Any:
        """What the variable holds, which is `Unavailable` if it is not assigned."""
        try:
            return self.cell.cell_contents
        except ValueError:
            return Unavailable(f"`{self.name}` is used before it is assigned")

    def set(self, value: Any) -> None:
        """Assigns to the variable."""
        self.cell.cell_contents = value


def leaves(tree: Any) -> list[Any]:
    """The items of nested tuples and lists, in order."""
    if not isinstance(tree, tuple | list):
        return [tree]
    return [leaf for item in tree for leaf in leaves(item)]


def containers_of(tree: Any) -> list[Any]:
    """The nested tuples and lists themselves, each before those inside it."""
    if not isinstance(tree, tuple | list):
        return []
    inner = [container for item in tree for container in containers_of(item)]
    return [tree, *inner]


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples and lists, with the function applied to each of their items."""
    if not isinstance(tree, tuple | list):
        return function(tree)
    items = [mapped(item, function) for item in tree]
    if hasattr(tree, "_make"):  # a named tuple
        return tree._make(items)
    return type(tree)(items)


def refilled(tree: Any, items: Iterable[Any]) -> Any:
    """A copy of nested tuples and lists, with these items in place of theirs."""
    iterator = iter(items)
    return mapped(tree, lambda _: next(iterator))


def can_carry(*trees: Any) -> bool:
    """Whether one carried variable could stand for all of these: they are tiles and numbers, nested alike."""
    nestings = [mapped(tree, lambda _: None) for tree in trees]
    if not all(map(is_operand, leaves(trees))) or any(nesting != nestings[0] for nesting in nestings):
        return False
    return all(map(_can_copy_as_one, zip(*map(containers_of, trees))))


def _can_copy_as_one(containers: tuple[Any, ...]) -> bool:
    """Whether these have one class, and no attributes that a copy would lose. A plain tuple may stand for any."""
    classes = set(map(type, containers)) - {tuple}
    return len(classes) <= 1 and not any(getattr(x, "__dict__", None) for x in containers)
