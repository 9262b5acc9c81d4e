"""One thread of control on numpy. It runs a program after any pass up to the split into roles."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from raddle.errors import Position
from raddle.ir import meanings, offsets, products
from raddle.ir.arrays import Rows, Window
from raddle.ir.carrying import condition_place
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.limits import MAX_ITEMS
from raddle.ir.ops import KINDS, evaluate
from raddle.ir.records import Record
from raddle.ir.segments import segments_of
from raddle.ir.types import Data

# A thread yields whenever others may run: a condition that must hold for it to go on, and the op that waits for it.
Steps: TypeAlias = Iterator[tuple[Callable[[], bool], Op]]

_ATOMICS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum}
_NO_SLOT = _NO_TICKET = 0  # in sequence, nothing asks which slot or which product is meant


class CommonPart(NamedTuple):
    """The elements that an array and a window on it have in common."""

    array: Data
    in_array: tuple[Any, ...]  # an index into the array
    in_window: tuple[Any, ...]  # one into a scatter's tile, or one with all the array's axes


class Interpreter:
    """Runs ops one after another, on these arguments.

    `block` and `op` are generators, so that a subclass can wait for other threads within them. This class never waits.
    Here a tile in the scratchpad simply holds its elements.
    """

    def __init__(self, program: Program, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        self.records: list[Record] = []
        self.aliases: dict[Value, Value] = {}  # values that keep their data under another's name
        self.values: dict[Value, Any] = {}
        for index, scalar in program.scalars.items():
            self.values[scalar] = scalar.dtype.type(arguments[index])
        for array in program.arrays:
            self.values.update(zip(array.sizes, map(np.int32, arguments[array.index].shape)))

    def get(self, value: Value) -> Any:
        """What the value holds at this moment."""
        if value.literal is not None:
            return value.literal
        return self.values[self.aliases.get(value, value)]

    def all(self, values: Sequence[Value]) -> list[Any]:
        """What each of the values holds at this moment."""
        return [self.get(value) for value in values]

    def set(self, values: Sequence[Value], data: Sequence[Any]) -> None:
        """Gives each of the values its data."""
        for value, held in zip(values, data):
            self.values[self.aliases.get(value, value)] = held

    def block(self, block: Block, params: Sequence[Any] = ()) -> Steps:
        """Runs a block, with this data for its parameters."""
        self.set(block.params, params)
        for op in block.ops:
            yield from self.op(op)

    def op(self, op: Op) -> Steps:
        """Runs an op and its blocks, and sets its results."""
        args = self.all(op.args)
        match op.kind:
            case "for":
                start, stop, *carried = args
                condition = condition_place(op)
                for index in range(start, stop, op.attrs["step"]):
                    if condition is not None and not carried[condition]:
                        break
                    yield from self.block(op.body, [np.int32(index), *carried])
                    carried = self.all(op.body.yields)
                self.set(op.results, carried)
            case "while":
                carried = args
                while carried[0]:
                    yield from self.block(op.body, carried)
                    carried = self.all(op.body.yields)
                self.set(op.results, carried)
            case "if":
                then, otherwise = op.blocks
                side = then if args[0] else otherwise
                yield from self.block(side)
                self.set(op.results, self.all(side.yields))
            case "parallel":
                for indices in _work_items(op, args):
                    yield from self.block(op.body, indices)
            case "transfer":  # its body fills the tiles that it takes, and the consumers get those
                yield from self.block(op.body, [_NO_SLOT] * len(op.results))
                self.set(op.results, self.all(op.body.params))
            case _:
                self.set(op.results, self.compute(op, args))

    def compute(self, op: Op, args: list[Any]) -> list[Any]:
        """Does an op that has no blocks and never waits, and returns its results."""
        match op.kind:
            case "load":
                return [self.load(op)]
            case "gather":
                array = self.arguments[op.attrs["array"].index]
                return [evaluate(op, [array, *args])]
            case "store":
                do_store = self.store(op, args[0])
                do_store()
            case "record":
                shown, *indices = args
                self.records.append(Record(op, tuple(map(int, indices)), np.array(shown, op.args[0].dtype)))
            case "copy":
                self.values[op.args[1]] = self.load(op)
            case "write":
                self.values[op.args[0]] = args[1]
            case "put":
                self.values[op.args[0]] = args[1:]
            case "get":
                return list(args[0])
            case "read":
                return [offsets.as_read(op, args[0])]
            case "collect":
                return [args[0]]
            case "issue":
                return [products.dot(op, *args), _NO_TICKET]
            case _ if KINDS[op.kind].unit != "sync":
                return [evaluate(op, args)]
        return []

    def load(self, op: Op) -> Any:
        """The tile or scalar in the op's window. Elements outside the array are 0."""
        window = op.attrs["window"]
        if window.rows:
            return self._load_rows(op, window.rows)
        if window.is_joined:
            return np.concatenate([self.load(segment) for segment in segments_of(op)])
        array, in_array, in_window = self.common_part(op)
        tile = np.zeros(_shape_with_every_axis(window), array.dtype)
        tile[in_window] = array[in_array]
        return tile.reshape(window.shape)[()]  # an array with no axes becomes a scalar

    def _load_rows(self, op: Op, rows: Rows) -> Data:
        """The tile in a window whose rows are gathered."""
        window = op.attrs["window"]
        self.set(rows.block.params, self.all(window.row_inputs(op)))
        for inner in rows.block.ops:
            self.set(inner.results, self.compute(inner, self.all(inner.args)))

        indices = [np.full(window.shape, start, np.int32) for start in self.all(window.starts(op))]
        columns = np.arange(window.shape[1], dtype=np.int32)
        chunks, within_chunks = np.divmod(columns, rows.chunk or len(columns))
        for axis, firsts in zip(rows.axes, self.all(rows.block.yields)):
            indices[axis] += firsts.reshape(len(firsts), -1).take(chunks, axis=1, mode="clip")
        indices[window.axes[1]] += within_chunks

        array = self.arguments[window.array.index]
        for axis, stop in window.stops(op).items():
            array = array[(slice(None),) * axis + (slice(max(0, self.get(stop))),)]
        return meanings.elements_at(array, indices)

    def store(self, op: Op, tile: Any) -> Callable[[], None]:
        """A function that does the store, at the indices of this moment. It drops elements outside the array."""
        window = op.attrs["window"]
        array, in_array, in_window = self.common_part(op)
        stored = np.reshape(tile, window.scattered or _shape_with_every_axis(window))[in_window]
        combine = _ATOMICS.get(op.attrs.get("atomic", ""))

        def do_store() -> None:
            if combine is None:
                array[in_array] = stored
            elif window.scattered:  # it may name an element several times
                combine.at(array, in_array, stored)
            else:
                array[in_array] = combine(array[in_array], stored)

        return do_store

    def common_part(self, op: Op) -> CommonPart:
        """The part of the op's window that lies inside its array and before its stops."""
        window = op.attrs["window"]
        array = self.arguments[window.array.index]
        if window.scattered:
            indices = [np.broadcast_to(index, window.shape) for index in self.all(window.starts(op))]
            inside = np.logical_and.reduce([(at >= 0) & (at < size) for at, size in zip(indices, array.shape)])
            return CommonPart(array, tuple(at[inside] for at in indices), (inside,))
        starts = map(int, self.all(window.starts(op)))
        ends = list(array.shape)
        for axis, stop in window.stops(op).items():
            ends[axis] = min(ends[axis], int(self.get(stop)))
        in_array, in_window = [], []
        for start, extent, end in zip(starts, _shape_with_every_axis(window), ends):
            first = max(start, 0)
            last = max(first, min(start + extent, end))
            in_array.append(slice(first, last))
            in_window.append(slice(first - start, last - start))
        # With the ellipsis, even an array that has no axes gives a view.
        return CommonPart(array, (*in_array, ...), (*in_window, ...))


def _shape_with_every_axis(window: Window) -> list[int]:
    """The window's shape, with an extent of 1 for each integer index."""
    return [extent or 1 for extent in window.extents]


def _work_items(loop: Op, args: list[Any]) -> Iterator[list[np.int32]]:
    """The indices of each work item of a `parallel` op with these operands. The last index changes fastest."""
    extents = [max(0, int(extent)) for extent in args[: len(loop.body.params)]]
    count = math.prod(extents)
    check_item_count(count, loop.position)
    for item in range(count):
        yield [np.int32(index) for index in np.unravel_index(item, extents)]


def check_item_count(count: int, position: Position) -> None:
    """Refuses a call that has too many work items."""
    if count > MAX_ITEMS:
        raise ValueError(f"{position}: this call would have {count:,} work items; the limit is {MAX_ITEMS:,}")


def _run_alone(interpreter: Interpreter, block: Block) -> None:
    """Runs a block to its end, with no other thread to wait for."""
    with np.errstate(all="ignore"):
        for _ in interpreter.block(block):
            pass


def run_in_sequence(program: Program, arguments: Sequence[Any]) -> list[Record]:
    """Runs a program whose roles are not split, which changes the arrays among the arguments. Returns its records."""
    interpreter = Interpreter(program, arguments)
    _run_alone(interpreter, program.body)
    return interpreter.records


def run_setup(program: Program, arguments: Sequence[Any]) -> Interpreter:
    """Runs what a scheduled program does before its roles part. Arrays need only have a shape."""
    host = Interpreter(program, arguments)
    _run_alone(host, Block(ops=program.setup))
    return host
