"""Finds the first captured tile at which a compiled kernel departs from its reference."""

from dataclasses import dataclass

import numpy as np

from raddle.api.plan import Plan
from raddle.errors import Position
from raddle.ir.types import FLOATS, Data
from raddle.simulate.sequential import run_in_sequence
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import hopper


@dataclass
class Departure:
    name: str  # of the variable, or of an array that ends up wrong although every captured tile is right
    position: Position
    iteration: dict[str, int]  # the indices of the loops around it
    detail: str

    def __str__(self) -> str:
        indices = ", ".join(f"{name}={index}" for name, index in self.iteration.items())
        head = f"{self.position}: {self.name} departs from the reference{f' at {indices}' if indices else ''}"
        return f"{head}: {self.detail}\n    {self.position.text}"


def difference(got: Data, want: Data, tolerance: float) -> str | None:
    """Floats may be off by this fraction of the largest finite one that is wanted."""
    wrong = np.asarray(got != want)
    if want.dtype in FLOATS and wrong.any():
        got, want = got.astype(np.float32), want.astype(np.float32)
        allowed = tolerance * np.abs(want).max(initial=0, where=np.isfinite(want))
        with np.errstate(all="ignore"):
            wrong &= ~(np.abs(got - want) <= allowed) & ~(np.isnan(got) & np.isnan(want))
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0])) if wrong.shape else ()
    values = f"is {float(got[first]):.9g}, not {float(want[first]):.9g}"
    return f"element {first} {values}; {wrong.sum():,} of {wrong.size:,} differ" if first else f"it {values}"


def first_departure(plan: Plan, copies: Copies, tolerance: float) -> Departure | None:
    program, gpu = plan._traced, None if plan._machine.works_in_scratchpad else hopper()
    expected = copies.on_host([array.index for array in program.written])
    wanted = {x.key: x for x in run_in_sequence(program, plan._accept(expected).on_cpu(program))}
    with copies.on(gpu):
        arrays, records = plan._run_on_copies(copies, gpu)
    found = {record.key: record for record in records}
    for key in sorted(wanted.keys() | found.keys()):
        record = wanted.get(key) or found[key]
        if key not in found or key not in wanted:
            detail: str | None = f"only the {'reference' if key in wanted else 'kernel'} gets here"
        else:
            detail = difference(found[key].data, record.data, tolerance)
        if detail and (note := record.op.attrs["note"]).purpose == "capture":
            return Departure(note.text, record.op.position, record.iteration, detail)
    for array, store in {op.attrs["window"].array: op for op in program.find("store")}.items():
        if detail := difference(arrays[array.index], expected[array.index], tolerance):
            return Departure(array.name, store.position, {}, detail)
    return None
