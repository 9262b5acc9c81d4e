"""Recursion along chains of values, which may be far longer than Python's stack is deep."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_DEEPEST = 32  # calls of one function, one inside another


def memoised(function: Callable[..., T]) -> Callable[..., T]:
    """Makes a recursive function remember its results, as `functools.cache` does, and keeps its recursion shallow.

    A call that lies too deep is made from the top instead, and those around it then start again. So whatever the
    function does before its last recursive call must bear repeating.
    """
    return _Memo(function).result


class _TooDeep(Exception):
    """Abandons the calls in progress. Its arguments are those of the call that they need to be made first."""


class _Memo(Generic[T]):
    """The results of one function so far."""

    def __init__(self, function: Callable[..., T]) -> None:
        self.function = function
        self.known: dict[tuple[Any, ...], T] = {}
        self.depth = 0  # calls in progress

    def result(self, *args: Any) -> T:
        """The function's result for these arguments."""
        if args not in self.known:
            if self.depth:
                self._call(args)
            else:
                self._call_from_the_top(args)
        return self.known[args]

    def _call_from_the_top(self, args: tuple[Any, ...]) -> None:
        """Makes an outermost call, and before it any call that turns out to lie too deep within it."""
        pending = [args]
        while args not in self.known:
            try:
                self._call(pending[-1])
                pending.pop()
            except _TooDeep as deeper:
                pending.append(deeper.args)

    def _call(self, args: tuple[Any, ...]) -> None:
        """Calls the function and notes its result, unless the call would lie too deep."""
        if self.depth == _DEEPEST:
            raise _TooDeep(*args)
        self.depth += 1
        try:
            self.known[args] = self.function(*args)
        finally:
            self.depth -= 1
