"""Stores whose indices are tiles. Where a row of the tile goes to one row of the array, it leaves in vectors."""

from collections.abc import Sequence

from raddle.analysis.runs import pattern_of
from raddle.ir.core import Op
from raddle.ir.types import HALVES
from raddle.targets.nvidia.emit.atomics import moves_runs, storing, storing_run
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.memory import place_in_array, pointer_of, stride_of
from raddle.targets.nvidia.emit.runs import Elements, Runs, run_width
from raddle.targets.nvidia.emit.stores import is_first_holder
from raddle.targets.nvidia.emit.trading import trading
from raddle.targets.nvidia.emit.writer import Writer, all_of
from raddle.targets.nvidia.wgmma import ROW_LANES, is_accumulator

_PAIR = 2  # neighbours of 16 bits that a lane of an accumulator has in one word
_VECTOR = _PAIR * ROW_LANES  # those that it has once the lanes of a row have traded


def scatter(w: Writer, op: Op) -> None:
    """Writes a store whose indices are tiles."""
    _Scatter(w, op).write()


class _Scatter:
    """The text of one such store."""

    def __init__(self, w: Writer, op: Op) -> None:
        self.w, self.op = w, op
        self.tile, *self.indices = op.args
        self.array = op.attrs["window"].array
        self.along_rows = self._axis_along_rows()

    def _axis_along_rows(self) -> int | None:
        """The axis of the tile along which a thread has neighbours, if only the contiguous index changes along it."""
        storage = self.array.storage()
        for axis in range(len(self.tile.shape)):
            changing = [number for number, index in enumerate(self.indices) if index.shape and index.shape[axis] > 1]
            if changing == [storage.inner] and run_width(self.tile, axis) > 1:
                return axis if storage.aligned and moves_runs(self.op) else None
        return None

    @property
    def _inner(self) -> int:
        """The array's contiguous axis."""
        inner = self.array.storage().inner
        assert inner is not None
        return inner

    def write(self) -> None:
        """Writes the store, in the widest vectors that may do."""
        if self.along_rows is None:
            self._elements([])
        elif self._can_trade(self.along_rows):
            self._traded(self.along_rows)
            with self.w.block("else"):
                self._elements([])
        else:
            self._runs(run_width(self.tile, self.along_rows))

    def _place(self, index: Sequence[str], further: str = "") -> tuple[list[str], str]:
        """The conditions for a thread to store one of its elements, and the address, or that of one further along."""
        w, array = self.w, self.array
        indices = [w.element(each, *index) for each in self.indices]
        if further:
            indices[self._inner] = f"add({indices[self._inner]}, {further})"
        strides = [stride_of(w, array, axis) for axis in range(len(indices))]
        exists, offset = place_in_array(w, array, indices, strides)
        conditions = [*is_first_holder(w, self.tile), *w.inside(self.tile, *index), exists]
        return conditions, f"{pointer_of(w, array)} + {offset}"

    def _elements(self, only_if: list[str]) -> None:
        """Writes the stores of single elements."""
        w, elements = self.w, Elements(self.tile)
        conditions, address = self._place(elements.index)
        statement = storing(w, self.op, address, elements.encoded(w))
        w.line(f"{elements.loops} if ({all_of([*only_if, *conditions])}) {statement};")

    def _fits(self, first: str, width: int, alignment: int) -> list[str]:
        """The conditions for so many neighbours from this index on to be aligned, and to end within their row."""
        return [f"{first} % {alignment} == 0", f"{first} <= {self.w.name(self.array.sizes[self._inner])} - {width}"]

    def _runs(self, width: int) -> None:
        """Writes the stores of the runs whose indices turn out to be aligned neighbours, and then those of the rest."""
        w, runs = self.w, Runs(self.tile, width)
        *outer, column = runs.index

        def leaves_whole(start: str) -> str:
            first, *others = (w.element(self.indices[self._inner], *outer, f"{start} + {i}") for i in range(width))
            in_step = [f"{other} == add({first}, {i})" for i, other in enumerate(others, start=1)]
            return all_of([*in_step, *self._fits(first, width, width)])

        conditions, address = self._place(runs.index)
        runs.store(w, storing_run(w, self.op, address, width), [leaves_whole(column), *conditions])
        self._elements([f"!({leaves_whole(f'c / {width} * {width}')})"])

    def _can_trade(self, axis: int) -> bool:
        """Whether it is an accumulator of 16-bit floats, all of whose rows go to the same span of the array's rows."""
        tile, index = self.tile, self.indices[self._inner]
        columns = tile.shape[axis]
        if tile.dtype not in HALVES or not is_accumulator(tile.registers) or columns % (_VECTOR * ROW_LANES):
            return False
        pattern = pattern_of(index, axis - len(tile.shape), columns)
        return index.size == columns and pattern is not None and pattern.counts_up

    def _traded(self, axis: int) -> None:
        """Writes the branch in which the lanes of each row first trade words, so that each stores 16 bytes."""
        w, array = self.w, ThreadArray(self.tile)
        place_in_row = f"(int)(lane % {ROW_LANES})"
        start = f"sub({w.first_element(self.indices[self._inner])}, {place_in_row} * {_PAIR})"  # all lanes agree on it
        conditions, address = self._place([*array.outer, f"j * {_VECTOR}"], f"{place_in_row} * {_VECTOR - _PAIR}")
        fits = all_of(self._fits(start, self.tile.shape[axis], _VECTOR))
        with w.block(f"if ({fits})"), w.block(f"{array.each_row} EACH(j, {array.columns // _VECTOR})"):
            word = f"{w.name(self.tile)}[{array.row}][j * {ROW_LANES} + i]"
            w.line(trading(w, "u32", ROW_LANES, word))
            w.line(f"if ({all_of(conditions)}) {storing_run(w, self.op, address, _VECTOR)};")
