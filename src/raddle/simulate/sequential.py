"""One thread of control on numpy. It runs a program after any pass up to the split into roles."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from raddle.errors import Position
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.limits import MAX_ITEMS
from raddle.ir.ops import KINDS, evaluate
from raddle.ir.records import Record
from raddle.ir.types import Data

# A thread yields whenever others may run: a condition that must hold for it to go on, and the op that waits for it.
Steps: TypeAlias = Iterator[tuple[Callable[[], bool], Op]]


class Interpreter:
    def __init__(self, program: Program, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        self.records: list[Record] = []
        self.aliases: dict[Value, Value] = {}
        self.values: dict[Value, Any] = {x: x.dtype.type(arguments[i]) for i, x in program.scalars.items()}
        for array in program.arrays:
            self.values.update(zip(array.sizes, map(np.int32, arguments[array.index].shape)))

    def get(self, value: Value) -> Any:
        return self.values[self.aliases.get(value, value)] if value.literal is None else value.literal

    def all(self, values: Sequence[Value]) -> list[Any]:
        return [self.get(value) for value in values]

    def set(self, values: Sequence[Value], data: Sequence[Any]) -> None:
        self.values.update(zip(map(self.aliases.get, values, values), data))

    def block(self, block: Block, params: Sequence[Any] = ()) -> Steps:
        self.set(block.params, params)
        for op in block.ops:
            yield from self.op(op)

    def op(self, op: Op) -> Steps:
        args = self.all(op.args)
        match op.kind:
            case "for":
                carried = args[2:]
                for index in range(args[0], args[1], op.attrs["step"]):
                    yield from self.block(op.body, [np.int32(index), *carried])
                    carried = self.all(op.body.yields)
                self.set(op.results, carried)
            case "while":
                while args[0]:
                    yield from self.block(op.body, args)
                    args = self.all(op.body.yields)
                self.set(op.results, args)
            case "if":
                side = op.blocks[0 if args[0] else 1]
                yield from self.block(side)
                self.set(op.results, self.all(side.yields))
            case "parallel":
                extents = [max(0, int(extent)) for extent in args[: len(op.body.params)]]
                for item in range(_checked_items(math.prod(extents), op.position)):
                    yield from self.block(op.body, list(map(np.int32, np.unravel_index(item, extents))))
            case "transfer":
                yield from self.block(op.body, [0] * len(op.results))
                self.set(op.results, self.all(op.body.params))
            case _:
                self.set(op.results, self.compute(op, args))

    def compute(self, op: Op, args: list[Any]) -> list[Any]:
        """The results of an op that never waits."""
        match op.kind:
            case "load":
                return [self.load(op)]
            case "gather":
                return [evaluate(op, [self.arguments[op.attrs["array"].index], *args])]
            case "store":
                self.store(op, args[0])()
            case "copy" | "write":
                self.values[op.args[op.kind == "copy"]] = self.load(op) if op.kind == "copy" else args[1]
            case "record":
                self.records.append(Record(op, tuple(map(int, args[1:])), np.array(args[0], op.args[0].dtype)))
            case "put":
                self.values[op.args[0]] = args[1:]
            case "get":
                return list(args[0])
            case "read" | "collect":
                return args[:1]
            case "issue":
                return [KINDS["dot"].meaning(op, *args), 0]  # type: ignore[misc]
            case _ if KINDS[op.kind].unit != "sync":
                return [evaluate(op, args)]
        return []

    def _overlap(self, op: Op) -> tuple[Data, Any, Any]:
        """The array, and the part of it and of the window that they have in common."""
        window = op.attrs["window"]
        array, stops = self.arguments[window.array.index], window.stops(op)
        in_array, in_window = [], []
        for axis, (start, extent) in enumerate(zip(map(int, self.all(window.starts(op))), window.extents)):
            end = min(array.shape[axis], int(self.get(stops[axis]))) if axis in stops else array.shape[axis]
            first = max(start, 0)
            last = max(first, min(start + (extent or 1), end))
            in_array.append(slice(first, last))
            in_window.append(slice(first - start, last - start))
        return array, (*in_array, ...), (*in_window, ...)

    def load(self, op: Op) -> Any:
        window, (array, in_array, in_window) = op.attrs["window"], self._overlap(op)
        tile = np.zeros([extent or 1 for extent in window.extents], array.dtype)
        tile[in_window] = array[in_array]
        return tile.reshape(window.shape)[()]

    def store(self, op: Op, tile: Any) -> Callable[[], None]:
        """A function that does the store, at the indices of this moment."""
        array, in_array, in_window = self._overlap(op)
        tile = np.reshape(tile, [extent or 1 for extent in op.attrs["window"].extents])
        if "adds" in op.attrs:
            return lambda: array.__setitem__(in_array, array[in_array] + tile[in_window])
        return lambda: array.__setitem__(in_array, tile[in_window])


def run_in_sequence(program: Program, arguments: Sequence[Any]) -> list[Record]:
    interpreter = Interpreter(program, arguments)
    with np.errstate(all="ignore"):
        list(interpreter.block(program.body))
    return interpreter.records


def count_items(program: Program, arguments: Sequence[Any]) -> int:
    """How many work items the clusters of a scheduled program share. Arrays need only have a shape."""
    host = Interpreter(program, arguments)
    with np.errstate(all="ignore"):
        list(host.block(Block(ops=[op for op in program.body.ops if op.kind != "role"])))
    count = math.prod(map(int, host.all(program.body.yields)))
    _checked_items(count * program.cluster, program.body.ops[-1].position)
    return count


def _checked_items(count: int, position: Position) -> int:
    if count > MAX_ITEMS:
        raise ValueError(f"{position}: this call would have {count:,} work items; the limit is {MAX_ITEMS:,}")
    return count
