"""Text that is made from run-time values. It may be shown, but nothing may depend on it."""

import traceback
from collections.abc import Callable
from typing import Any

from raddle.language.context import active, refuse

_JOINING = ("__add__", "__mod__", "__mul__", "__rmul__", "__format__", "__str__", "format", "join")
_EXAMINING = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__", "__len__", "__iter__")


class _Description(str):
    """It has words such as "a run-time int32 scalar" where plain Python would have digits."""

    def __bool__(self) -> bool:
        return True

    def __radd__(self, other: str) -> Any:
        return marked(str.__add__(other, self))


def marked(text: Any) -> Any:
    """The text, as one that refuses to be examined if a run-time value has been put into it."""
    trace = active.get(None)
    if type(text) is str and trace and any(words in text for words in trace.descriptions):
        return _Description(text)
    return text


def unmarked(x: Any) -> str:
    """The text of anything, as a plain string."""
    return str.__str__(str(x))


def _is_being_logged() -> bool:
    return any(frame.f_globals.get("__name__") == "logging" for frame, _ in traceback.walk_stack(None))


def _joining(name: str) -> Callable[..., Any]:
    return lambda *args, **options: marked(getattr(str, name)(*args, **options))


def _examining(name: str) -> Callable[..., Any]:
    def method(*args: Any, **options: Any) -> Any:
        if active.get(None) and not _is_being_logged():
            refuse("this text is made from a run-time value, whose digits are not known yet; it can only be shown")
        return getattr(str, name)(*args, **options)

    return method


for _name in *_EXAMINING, "__getitem__", "__contains__", *(x for x in vars(str) if not x.startswith("_")):
    setattr(_Description, _name, _examining(_name))
for _name in _JOINING:
    setattr(_Description, _name, _joining(_name))
