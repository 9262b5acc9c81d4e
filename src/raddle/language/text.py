"""Text that is made from run-time values. It may be shown, but nothing may depend on it.

In plain Python, `f"row {i}"` has the digits of `i`. In a trace it has "a run-time int32 scalar". Comparing or measuring
such a text would give a wrong answer, so it is marked, and a marked text refuses to be examined.
"""

import traceback
from collections.abc import Callable
from typing import Any

from raddle.language.context import active, refuse

# The methods of `str` that only make a longer text, and those that tell something about one.
_JOINING = ("__add__", "__mod__", "__mul__", "__rmul__", "__format__", "__str__", "format", "join")
_EXAMINING = (
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("__hash__", "__len__", "__iter__", "__getitem__", "__contains__"),
    *(name for name in vars(str) if not name.startswith("_") and name not in _JOINING),
)


class _Description(str):
    """A marked text. It gets the methods of `_JOINING` and `_EXAMINING` at the end of this file."""

    def __bool__(self) -> bool:
        return True

    def __radd__(self, other: str) -> Any:
        return marked(str.__add__(other, self))


def marked(text: Any) -> Any:
    """The text, marked if a run-time value has described itself in it. Anything else is returned as it is."""
    trace = active.get(None)
    if type(text) is str and trace and any(words in text for words in trace.descriptions):
        return _Description(text)
    return text


def unmarked(x: Any) -> str:
    """The text of anything, as a plain string."""
    return str.__str__(str(x))


def _is_being_logged() -> bool:
    """Whether `logging` is among the callers. It examines a text only to show it."""
    return any(frame.f_globals.get("__name__") == "logging" for frame, _ in traceback.walk_stack(None))


def _joining(name: str) -> Callable[..., Any]:
    """This method of `str`, with its result marked."""
    return lambda *args, **options: marked(getattr(str, name)(*args, **options))


def _examining(name: str) -> Callable[..., Any]:
    """This method of `str`, refused during a trace."""

    def method(*args: Any, **options: Any) -> Any:
        if active.get(None) and not _is_being_logged():
            refuse("this text is made from a run-time value, whose digits are not known yet; it can only be shown")
        return getattr(str, name)(*args, **options)

    return method


for _name in _EXAMINING:
    setattr(_Description, _name, _examining(_name))
for _name in _JOINING:
    setattr(_Description, _name, _joining(_name))
