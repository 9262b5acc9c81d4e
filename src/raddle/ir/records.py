"""Values that a running kernel shows to the host: for `rd.print`, `rd.check` and `kernel.compare`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raddle.errors import CheckError
from raddle.ir.core import Op
from raddle.ir.types import Data


@dataclass
class Record:
    op: Op
    indices: tuple[int, ...]
    data: Data

    @property
    def key(self) -> tuple[int, ...]:
        """Sorts records as the plain loop would give them."""
        note = self.op.attrs["note"]
        return (*(x for (_, loop, sign), i in zip(note.loops, self.indices) for x in (loop, sign * i)), note.number)

    @property
    def iteration(self) -> dict[str, int]:
        return {name: index for (name, _, _), index in zip(self.op.attrs["note"].loops, self.indices)}

    @property
    def where(self) -> str:
        indices = ", ".join(f"{name}={index}" for name, index in self.iteration.items())
        return f"{self.op.position}{f' ({indices})' if indices else ''}"


def in_order(records: Iterable[Record]) -> list[Record]:
    """Each once: several blocks may run one statement."""
    return [record for _, record in sorted({record.key: record for record in records}.items())]


def announce(records: Iterable[Record]) -> None:
    """Prints what the kernel printed, up to the first check that failed."""
    for record in in_order(records):
        note, data = record.op.attrs["note"], record.data
        if note.purpose == "check":
            element = f", first at element {tuple(map(int, np.argwhere(~data)[0]))}" if data.shape else ""
            raise CheckError(f"{record.where}: {note.text or 'a check failed'}{element}\n    {record.op.position.text}")
        if note.purpose == "print":
            shown = np.array2string(data.astype(np.float32) if data.dtype.kind in "fV" else data, precision=5)
            print(f"{record.where}: {note.text}{' = ' * bool(note.text)}{chr(10) * (data.ndim > 1)}{shown}")
