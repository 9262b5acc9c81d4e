"""Values that a running kernel shows to the host: for `rd.print`, `rd.check` and `kernel.compare`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raddle.errors import CheckError
from raddle.ir.core import Op
from raddle.ir.types import Data

_FLOAT_KINDS = "fV"  # numpy's codes for its own floats, and for most of those of ml_dtypes
_DIGITS = 5  # that are printed after the point


@dataclass
class Record:
    """What one run of a `record` op showed."""

    op: Op
    indices: tuple[int, ...]  # of the loops around the op, outermost first
    data: Data

    @property
    def key(self) -> tuple[int, ...]:
        """A key that sorts records as the plain loop would give them."""
        note = self.op.attrs["note"]
        key: list[int] = []
        for (_, loop_number, direction), index in zip(note.loops, self.indices):
            key += [loop_number, direction * index]
        return (*key, note.number)

    @property
    def iteration(self) -> dict[str, int]:
        """The index of each loop around the op, by its name."""
        names = [name for name, _, _ in self.op.attrs["note"].loops]
        return dict(zip(names, self.indices))

    @property
    def where(self) -> str:
        """The source line and the iteration, as in "kernel.py:12 (i=0, k=3)"."""
        indices = ", ".join(f"{name}={index}" for name, index in self.iteration.items())
        return f"{self.op.position} ({indices})" if indices else str(self.op.position)


def in_order(records: Iterable[Record]) -> list[Record]:
    """The records in the plain loop's order. Each comes once, though several blocks may have run its line."""
    by_key = {record.key: record for record in records}
    return [by_key[key] for key in sorted(by_key)]


def announce(records: Iterable[Record]) -> None:
    """Prints what the kernel printed, up to the first check that failed, for which it raises `CheckError`."""
    for record in in_order(records):
        purpose = record.op.attrs["note"].purpose
        if purpose == "check":
            raise CheckError(_failure(record))
        if purpose == "print":
            print(_printed(record))


def _failure(record: Record) -> str:
    """The message for a check that failed."""
    message = record.op.attrs["note"].text or "a check failed"
    if record.data.shape:
        first_false = np.argwhere(~record.data)[0]
        message += f", first at element {tuple(map(int, first_false))}"
    return f"{record.where}: {message}\n    {record.op.position.text}"


def _printed(record: Record) -> str:
    """The text of one `rd.print`. A tile with several rows starts on a line of its own."""
    text, data = record.op.attrs["note"].text, record.data
    if data.dtype.kind in _FLOAT_KINDS:
        data = data.astype(np.float32)
    label = f"{text} = " if text else ""
    if data.ndim > 1:
        label += "\n"
    return f"{record.where}: {label}{np.array2string(data, precision=_DIGITS)}"
