"""The table of ops: each one's type rule, numpy meaning and hardware unit.

Operands of an elementwise op have one element type and are scalars or tiles of one rank, which broadcast.
Ops with no meaning here are control flow, memory or synchronisation, which the simulator gives theirs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from raddle.ir.core import Op, Value
from raddle.ir.layouts import WARP_ROWS
from raddle.ir.types import FLOATS, INTEGERS, QUARTERS, Data, DType, Shape, boolean, float32, int32

Unit = Literal["none", "vector", "special", "matrix", "memory", "sync"]
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, boolean)
ANY = (*NUMBERS, boolean)


@dataclass(frozen=True)
class Kind:
    unit: Unit
    meaning: Callable[..., Any] | None = None  # of the operands if elementwise, otherwise of the op and its operands
    takes: tuple[DType, ...] = ()  # an elementwise op's operand types
    gives: DType | None = None  # its result's type, where that is not theirs
    effect: bool = False  # it runs even if its results are unused

    @property
    def elementwise(self) -> bool:
        return bool(self.takes)


def identity_of(kind: str, dtype: DType) -> Any:
    """The element that leaves a reduction unchanged."""
    if kind == "sum":
        return dtype.type(0)
    least, most = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(least if kind == "max" else most)


def _reduction(function: np.ufunc) -> Callable[[Op, Data], Data]:
    def reduce(op: Op, x: Data) -> Data:
        axis, start = op.attrs["axis"], identity_of(op.kind, x.dtype)
        parts = op.result.shape[axis]  # more than one if lanes or warps have yet to combine theirs
        pieces = (x.take(range(part, x.shape[axis], parts), axis) for part in range(parts))
        return np.stack([function.reduce(piece, axis, x.dtype, initial=start) for piece in pieces], axis)

    return reduce


def _convert(op: Op, x: Data) -> Data:
    dtype = op.result.dtype
    if x.dtype in FLOATS and dtype in INTEGERS:  # truncates, saturates at 32 bits, and takes NaN to 0
        x = np.nan_to_num(x.astype(np.float64)).clip(-(2**31), 2**31 - 1).astype(int32)
    if dtype in QUARTERS:  # saturates
        x = x.astype(float32).clip(-QUARTERS[dtype], QUARTERS[dtype])
    return (x.astype(float32) if dtype in FLOATS else x).astype(dtype)


def sliced(op: Op) -> tuple[slice, ...]:
    axis, start = op.attrs["axis"], op.attrs["start"]
    return (*[slice(None)] * axis, slice(start, start + op.result.shape[axis]))


def _inverse_lower(op: Op, x: Data) -> Data:
    inverse = np.eye(len(x))
    for row in range(1, len(x)):
        inverse[row, :row] = -x[row, :row].astype(np.float64) @ inverse[:row, :row]
    return inverse


def _invert_blocks(op: Op, x: Data) -> Data:
    inverse = np.zeros(x.shape)
    for start in range(0, len(x), WARP_ROWS):
        block = (slice(start, start + WARP_ROWS),) * 2
        inverse[block] = _inverse_lower(op, -x[block])
    return inverse


def _gather(op: Op, array: Data, *indices: Data) -> Data:
    places, tile = np.broadcast_arrays(*indices), np.zeros(op.result.shape, array.dtype)
    inside = np.logical_and.reduce([(at >= 0) & (at < size) for at, size in zip(places, array.shape)])
    tile[inside] = array[tuple(at[inside] for at in places)]
    return tile


def _dot(op: Op, a: Data, b: Data, onto: Data | float = 0.0) -> Data:
    product: Data = a.astype(float32) @ b.astype(float32) + onto
    return product


KINDS: dict[str, Kind] = {
    "add": Kind("vector", np.add, NUMBERS),
    "sub": Kind("vector", np.subtract, NUMBERS),
    "mul": Kind("vector", np.multiply, NUMBERS),
    "fma": Kind("vector", lambda a, b, c: a.astype(np.float64) * b + c, (float32,)),
    "div": Kind("special", np.divide, FLOATS),
    "floordiv": Kind("vector", np.floor_divide, INTEGERS),
    "mod": Kind("vector", np.mod, INTEGERS),
    "neg": Kind("vector", np.negative, NUMBERS),
    "abs": Kind("vector", np.abs, NUMBERS),
    "maximum": Kind("vector", np.maximum, NUMBERS),
    "minimum": Kind("vector", np.minimum, NUMBERS),
    "and": Kind("vector", np.bitwise_and, BITS),
    "or": Kind("vector", np.bitwise_or, BITS),
    "xor": Kind("vector", np.bitwise_xor, BITS),
    "not": Kind("vector", np.invert, BITS),
    "shl": Kind("vector", np.left_shift, INTEGERS),
    "shr": Kind("vector", np.right_shift, INTEGERS),
    "lt": Kind("vector", np.less, NUMBERS, boolean),
    "le": Kind("vector", np.less_equal, NUMBERS, boolean),
    "eq": Kind("vector", np.equal, ANY, boolean),
    "ne": Kind("vector", np.not_equal, ANY, boolean),
    "where": Kind("vector", np.where, ANY),  # the first operand is the condition
    "exp": Kind("special", np.exp, (float32,)),
    "exp2": Kind("special", np.exp2, (float32,)),
    "log": Kind("special", np.log, (float32,)),
    "log2": Kind("special", np.log2, (float32,)),
    "log1p": Kind("special", np.log1p, (float32,)),
    "tanh": Kind("special", np.tanh, (float32,)),
    "rough_tanh": Kind("special", np.tanh, (float32,)),
    "sigmoid": Kind("special", lambda x: 1 / (1 + np.exp(-x)), (float32,)),
    "rsqrt": Kind("special", lambda x: 1 / np.sqrt(x), (float32,)),
    # Tiles. A reshape only adds or drops axes of extent 1, and a reduction keeps its axis.
    "convert": Kind("vector", _convert),
    "make_operand": Kind("vector", _convert),  # to 8 bits, as the matrix unit takes a left operand from registers
    "arange": Kind("none", lambda op: np.arange(op.result.size)),
    "broadcast": Kind("none", lambda op, x: np.broadcast_to(x, op.result.shape)),
    "reshape": Kind("none", lambda op, x: x.reshape(op.result.shape)),
    "transpose": Kind("none", lambda op, x: x.T),
    "slice": Kind("none", lambda op, x: x[sliced(op)]),
    "pad": Kind("vector", lambda op, x: np.pad(x, [(0, n - m) for n, m in zip(op.result.shape, x.shape)])),
    "sum": Kind("vector", _reduction(np.add)),
    "max": Kind("vector", _reduction(np.maximum)),
    "min": Kind("vector", _reduction(np.minimum)),
    "cumsum": Kind("vector", lambda op, x: x.cumsum(op.attrs["axis"], x.dtype)),
    "inverse_lower": Kind("vector", _inverse_lower),
    "invert_blocks": Kind("vector", _invert_blocks),  # of one warp's rows each, on the diagonal of identity less tile
    "dot": Kind("matrix", _dot),  # a, b, [accumulator]
    # Arrays and control flow.
    "load": Kind("memory"),  # indices -> tile
    "gather": Kind("memory", _gather),  # indices, some of them tiles -> tile; its meaning takes the array first
    "store": Kind("memory", effect=True),  # tile, indices
    "record": Kind("memory", effect=True),  # tile or scalar, indices; shows it to the host
    "for": Kind("none"),  # start, stop, initial values -> final values; the body takes the index and the values
    "while": Kind("none"),  # as `for`, for as long as the first carried value is true
    "if": Kind("none"),  # condition -> what the branch taken yields
    "parallel": Kind("none"),  # extents, [band]; the body takes an index for each extent
    "role": Kind("none", effect=True),
    # The scratchpad. A slot is an integer, and a tile there is a reference to its bytes.
    "stash": Kind("memory", lambda op, x: x),  # tile in registers -> the same in the scratchpad
    "read": Kind("memory"),  # the reverse
    "transfer": Kind("sync", effect=True),  # -> slot, tiles; its body, which takes the same, is the producer's part
    "reserve": Kind("sync", effect=True),  # -> the producer's next slot, tiles
    "acquire": Kind("sync", effect=True),  # slot; waits until it is empty
    "copy": Kind("memory", effect=True),  # slot, tile, indices; done by the role's copy method
    "write": Kind("memory", effect=True),  # tile in the scratchpad, tile in registers
    "put": Kind("memory", effect=True),  # tile, scalars
    "get": Kind("memory"),  # tile -> scalars
    "publish": Kind("sync", effect=True),  # slot
    "receive": Kind("sync", effect=True),  # -> a consumer's next slot, tiles
    "wait": Kind("sync", effect=True),  # slot; waits until it is full
    "release": Kind("sync", effect=True),  # slot, tiles
    "barrier": Kind("sync", effect=True),  # orders the array accesses of some roles' threads
    "fence": Kind("sync", effect=True),  # between ordinary accesses to the scratchpad and asynchronous ones
    "drain": Kind("sync", effect=True),  # waits until staged stores have left the scratchpad
    # Asynchronous products. An accumulator in flight may only be yielded, accumulated onto or collected.
    "issue": Kind("matrix", effect=True),  # a, b, [accumulator] -> accumulator in flight, ticket
    "await": Kind("sync", effect=True),  # ticket, a, b
    "collect": Kind("none"),  # accumulator whose product has been awaited, [ticket] -> tile
    # Synchronisation that only steers timing.
    "take_turn": Kind("sync", effect=True),
    "pass_turn": Kind("sync", effect=True),
    "hold": Kind("sync", effect=True),  # tiles that are to be computed before what follows
    # Work distribution, in clusters of blocks.
    "cluster_id": Kind("none"),
    "clusters": Kind("none"),
    "clip_items": Kind("none", lambda op, count: count),  # less, if the launch covers only some
    "rank": Kind("none"),  # of this block in its cluster
    "draw": Kind("memory", effect=True),  # n -> 0, 1, ... n - 1 in turn, over the whole launch
}
REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}
VIEWS = ("broadcast", "reshape", "transpose")
_broadcast = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)


def elementwise_type(kind: str, args: Sequence[Value]) -> tuple[DType, Shape]:
    """The result's type; a TypeError or ValueError says what is wrong with the operands."""
    row, operands = KINDS[kind], args[kind == "where" :]
    dtype = operands[0].dtype
    if dtype not in row.takes or any(operand.dtype != dtype for operand in operands):
        raise TypeError(f"{kind} is not defined on {' and '.join(dict.fromkeys(str(x.dtype) for x in operands))}")
    if len({len(arg.shape) for arg in args if arg.shape}) > 1:
        raise ValueError(f"the operands of {kind} differ in rank")
    return (dtype if row.gives is None else row.gives), _broadcast(*[arg.shape for arg in args])


def evaluate(op: Op, operands: Sequence[Any]) -> Any:
    """The result of an op that has a numpy meaning. Call it with numpy's floating-point warnings off."""
    row = KINDS[op.kind]
    assert row.meaning is not None
    result = row.meaning(*operands) if row.elementwise else row.meaning(op, *map(np.asarray, operands))
    return np.asarray(result).astype(op.result.dtype, copy=False)[()]


def has_effect(op: Op) -> bool:
    return any(KINDS[inner.kind].effect for inner in op.walk())
