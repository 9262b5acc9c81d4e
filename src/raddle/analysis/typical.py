"""How often the parts of a program run in a typical launch, for those who must price it without knowing the sizes.

A plan serves calls of every size, so the sizes here are made up. They are the same for every form of one kernel. So a
loop that has been split in two, flattened or pipelined comes to the same number of steps in all.

    for n in range(0, L, 128)       =>      16 steps, since L is taken to be 2,048
    for n in range(128, L, 128)     =>      15

Each scalar that decides a loop or a branch is computed for a few dozen *draws* at once. A draw is one work item, and
one step of each loop. Items that the made-up numbers leave without any product are not typical, and do not count.
"""

from typing import Any

import numpy as np

from raddle.analysis.flow import ancestors
from raddle.ir.arrays import Array
from raddle.ir.carrying import condition_place, is_endless
from raddle.ir.chains import memoised
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.ops import KINDS, evaluate
from raddle.ir.types import INTEGERS, Data

TYPICAL_TRIPS = 16  # of a loop whose bounds cannot be computed

_DRAWS = 64
_SHORT_AXIS = 16  # elements along an axis that is only indexed by scalars, such as a row of a table
_FEW_ITEMS = 4  # along such an axis if it counts work items, which may share out a long one
_LONG_AXIS = 2048  # along any other
_LENGTH = 2000  # an integer that the kernel is given, or loads; it is no multiple of a tile's size
_MOST_RUNS = 1e100  # of a block, so that no nest overflows a float
_PRODUCTS = ("dot", "issue")
_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)  # the multiples of their roots, less the whole parts, spread evenly


class Typical:
    """The steps of each `for`, and the odds of each `if`, in a program that has one loop over work items."""

    def __init__(self, program: Program) -> None:
        self.trips: dict[Op, float] = {}  # each time that the loop is reached
        self.odds: dict[Op, float] = {}  # that the first side runs; a branch on something unknown has none
        self._sizes = _made_up_sizes(program)
        self._sent = _sent_scalars(program)
        self._offsets = _arrays_of_offsets(program)
        self._spreads: dict[Value, Data] = {}  # of each index: how far through its range each draw lies
        self._draws = memoised(self._compute)
        with np.errstate(all="ignore"):
            products = self._count(program.items.body, np.ones(_DRAWS))
            if not products.all() and program.find(*_PRODUCTS):
                self._count_without_empty_items(program, products > 0)

    def _count_without_empty_items(self, program: Program, has_work: Data) -> None:
        """Counts again for only these draws. If there are none, the made-up numbers do not suit the kernel at all."""
        if not has_work.any():
            self.odds.clear()
            self._draws = lambda value: value.literal
        self._count(program.items.body, has_work.astype(float))

    def _count(self, block: Block, runs: Data) -> Data:
        """Notes the trips and odds within a block that runs so often for each draw. Gives each draw's products."""
        weights = runs if runs.any() else np.ones(_DRAWS)
        products = np.zeros(_DRAWS)
        for op in block.ops:
            if op.kind == "for":
                trips = self._trips(op)
                self.trips[op] = float((weights * trips).sum() / weights.sum())
                products += self._count(op.body, np.minimum(weights * trips, _MOST_RUNS))
            elif op.kind == "if" and (holds := self._draws(op.args[0])) is not None:
                self.odds[op] = float((weights * holds).sum() / weights.sum())
                products += self._count(op.blocks[0], weights * holds)
                products += self._count(op.blocks[1], weights * np.logical_not(holds))
            elif op.kind in _PRODUCTS:
                products += weights
            else:
                for inner in op.blocks:
                    products += self._count(inner, weights)
        return products if runs.any() else np.zeros(_DRAWS)

    def _trips(self, loop: Op) -> Any:
        """The steps of a `for`, in each draw."""
        start, stop = map(self._draws, loop.args[:2])
        if start is None or stop is None or is_endless(loop):
            return TYPICAL_TRIPS
        return np.maximum(0, np.ceil((np.float64(stop) - start) / loop.attrs["step"]))

    def _compute(self, value: Value) -> Any:
        """A scalar's number in each draw, or None if that is unknown."""
        op = value.op
        if value.literal is not None:
            return value.literal
        if value in self._sent:
            return self._draws(self._sent[value])
        if op is None:
            return value.dtype.type(self._sizes.get(value, _made_up_scalar(value)))
        if op.kind == "load":
            return self._loaded(op)
        if op.blocks:
            return self._of_control(op, value)
        operands = [None if arg.shape else self._draws(arg) for arg in op.args]
        if KINDS[op.kind].meaning is None or any(operand is None for operand in operands):
            return None
        return evaluate(op, operands)

    def _loaded(self, load: Op) -> Any:
        """A made-up element of an array. Of two neighbouring offsets the first is 0, so that a length lies between."""
        is_start = load.attrs["window"].array in self._offsets and not _is_at_next(load)
        return load.result.dtype.type(0 if is_start else _made_up_scalar(load.result))

    def _of_control(self, op: Op, value: Value) -> Any:
        """The draws of an index, of a branch's result, or of a sum that a loop carries."""
        if op.kind == "parallel":
            count = self._draws(op.args[op.body.params.index(value)])
            return self._spread(value, _SHORT_AXIS if count is None else np.maximum(count, 1))
        if op.kind == "if":
            place = op.results.index(value)
            parts = [self._draws(each) for each in (op.args[0], *(side.yields[place] for side in op.blocks))]
            return None if any(part is None for part in parts) else np.where(*parts)
        if op.kind == "for" and value is op.body.params[0]:
            start = self._draws(op.args[0])
            return None if start is None else start + self._spread(value, self._trips(op)) * op.attrs["step"]
        if (condition := condition_place(op)) is not None and value is op.body.params[1 + condition]:
            return np.True_  # in every step that runs
        if op.kind == "for" and value in op.results:
            return self._sum(op, op.results.index(value))
        return None

    def _sum(self, loop: Op, place: int) -> Any:
        """The draws of a loop's result, if each step adds something to it."""
        param, passed = loop.body.params[1 + place], loop.body.yields[place]
        if passed.kind != "add" or passed.source.args[0] is not param:
            return None
        initial, term = self._draws(loop.args[2 + place]), self._draws(passed.source.args[1])
        if initial is None or term is None:
            return None
        return np.asarray(initial + self._trips(loop) * term).astype(param.dtype)

    def _spread(self, index: Value, count: Any) -> Data:
        """Whole numbers below `count`, which are spread evenly, and unlike those of the other indices."""
        if index not in self._spreads:
            root = _PRIMES[len(self._spreads) % len(_PRIMES)] ** 0.5
            ranks = np.argsort(np.argsort(np.arange(1, _DRAWS + 1) * root % 1))
            self._spreads[index] = (ranks + 0.5) / _DRAWS
        return np.asarray(self._spreads[index] * count).astype(np.int32)


def _made_up_scalar(value: Value) -> int:
    """A length if the scalar's type could hold one, and otherwise 1."""
    return _LENGTH if value.dtype in INTEGERS and value.dtype.itemsize > 1 else 1


def _is_at_next(load: Op) -> bool:
    """Whether the load's last index is something plus 1."""
    return any(index.kind == "add" and any(term.literal == 1 for term in index.source.args) for index in load.args[-1:])


def _arrays_of_offsets(program: Program) -> set[Array]:
    """The arrays of which scalars are loaded both at some index plus 1, and at another index."""
    kinds = {(op.attrs["window"].array, _is_at_next(op)) for op in program.find("load") if not op.result.shape}
    return {array for array, is_next in kinds if is_next and (array, False) in kinds and len(array.sizes) == 1}


def _made_up_sizes(program: Program) -> dict[Value, int]:
    """A number for each size of each array."""
    counting_items = ancestors(program.body, program.items.args[: len(program.items.body.params)])
    sizes = {size: _FEW_ITEMS if size in counting_items else _SHORT_AXIS for size in program.sizes}
    for op in program.body.walk():
        if "window" in op.attrs:
            window = op.attrs["window"]
            for size, extent in zip(window.array.sizes, window.extents):
                if extent or window.rows:
                    sizes[size] = _LONG_AXIS
        elif "array" in op.attrs:
            sizes.update(dict.fromkeys(op.attrs["array"].sizes, _LONG_AXIS))
    return sizes


def _sent_scalars(program: Program) -> dict[Value, Value]:
    """For each scalar that a role gets from a channel, the one that was put there."""
    sent: dict[Value, Value] = {}
    for get in program.find("get"):
        transfer = get.args[0].source
        puts = [op for op in transfer.walk() if op.kind == "put"]
        if transfer.kind == "transfer" and len(puts) == 1:
            sent.update(zip(get.results, puts[0].args[1:]))
    return sent
