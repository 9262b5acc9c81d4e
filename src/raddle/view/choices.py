"""What a report says of the values that were picked for `rd.choose`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Contender(NamedTuple):
    """One combination of values that the compiler considered."""

    values: Mapping[str, Any]
    seconds: float | None  # by the model, for the sizes that stand for the class; None if it was not modelled
    fault: str | None  # why it was refused, or what was wrong with its build


def choices_report(contenders: Sequence[Contender]) -> dict[str, Any]:
    """A report's entries for these contenders, of which the first won. There are none if nothing was chosen."""
    rows = [
        {"constants": _plain(each.values), "modelled_seconds": each.seconds, "fault": each.fault} for each in contenders
    ]
    return {"chosen": _plain(contenders[0].values), "considered": rows} if rows else {}


def as_keywords(values: Mapping[str, Any]) -> str:
    """The values as they are written in a call."""
    return ", ".join(f"{name}={_text(value)}" for name, value in values.items())


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, with text in place of any that JSON cannot hold."""
    return {name: x if isinstance(x, int | float | str | None) else _text(x) for name, x in values.items()}


def _text(value: Any) -> str:
    """A function's name, or any other value as Python writes it."""
    return getattr(value, "__name__", None) or repr(value)
