"""Recursion along chains of values, which may be far longer than Python's stack is deep."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_DEEPEST = 32  # calls


class _TooDeep(Exception):
    pass


def memoised(function: Callable[..., T]) -> Callable[..., T]:
    """As `functools.cache`, but a call that lies too deep is made from the top, and those around it then start again.

    So whatever the function does before its last recursive call must bear repeating.
    """
    known: dict[tuple[Any, ...], T] = {}
    depth = 0

    def call(args: tuple[Any, ...]) -> T:
        nonlocal depth
        if depth == _DEEPEST:
            raise _TooDeep(*args)
        depth += 1
        try:
            known[args] = function(*args)
        finally:
            depth -= 1
        return known[args]

    def wrapper(*args: Any) -> T:
        if args not in known and depth:
            return call(args)
        pending = [args]
        while args not in known:
            try:
                call(pending[-1])
                pending.pop()
            except _TooDeep as deeper:
                pending.append(deeper.args)
        return known[args]

    return wrapper
