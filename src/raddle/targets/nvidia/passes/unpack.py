"""Turns small integers into floats by bit tricks, and keeps arithmetic on them in 16 bits where that is exact.

The hardware converts one integer at a time, and slowly. But a few bits that are put into the fraction of a float are
converted already, and a 32-bit register holds two 16-bit floats. `emit/pairs.py` has those tricks.

It assumes that every tile has its layout.

It guarantees the same results, to the last bit. There are three rewrites, in this order.

1. An operation in fp32 whose result is rounded to 16 bits is done in 16, if those hold its operands exactly.
2. A row or a column of small integers, such as zero points, is added or subtracted after the conversion.
3. Any ops that only take a float from a few bits of an integer become one `unpack`.

    n = shr x, 4
    d = sub (convert n to int32), z     =>      d = sub (unpack x field=bits[4:8]), (convert z)
    w = convert (mul (convert d), s)            w = mul d, s
"""

from raddle.analysis.fields import Integers, as_field
from raddle.analysis.values import index_tiles
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import rebuild, remove_dead
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import HALVES, INTEGERS, DType, float32
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

_FLOATS = (float32, *HALVES)


@compiler_pass(needs=[Fact.PLACES], before=[Fact.ECONOMISED, Fact.SLICED], gives=[Fact.UNPACKED])
def unpack(program: Program, schedule: Schedule, target: Target) -> None:
    """Makes the three rewrites."""
    body = program.items.body
    if not _made_from_integers(body):
        return
    for rewrite in _narrow, _convert_first:
        tiles, integers = _made_from_integers(body), Integers()
        for op, build in rebuild(body):
            if op.kind == "convert" and op.result in tiles:
                rewrite(op, build, integers)
            build.ops.append(op)
    _unpack_fields(body)
    remove_dead(body)


def _made_from_integers(body: Block) -> set[Value]:
    """The tiles of floats that are converted from tiles of integers, and those made from them element by element.

    Coordinates do not count, since the CUDA compiler works out much of those by itself.
    """
    found: set[Value] = set()
    coordinates = index_tiles(body)
    for op in body.walk():
        if op.kind != "convert" and not KINDS[op.kind].elementwise:
            continue
        is_of_floats = op.result.shape and op.result.dtype in _FLOATS and op.result not in coordinates
        if is_of_floats and (op.args[0].dtype in INTEGERS or not found.isdisjoint(op.args)):
            found.add(op.result)
    return found


def _converted(build: Builder, value: Value, dtype: DType) -> Value:
    """The value in this type, and in the same layout."""
    converted = build.convert(value, dtype)
    converted.place = value.place
    return converted


def _narrow(rounding: Op, build: Builder, integers: Integers) -> None:
    """Turns the rounding of an fp32 sum or product into one in 16 bits, if a small integer meets a 16-bit float there.

    An op on 16-bit floats means just that: it is done in fp32, and then rounded.
    """
    (wide,), half = rounding.args, rounding.result.dtype
    if half not in HALVES or wide.dtype != float32 or wide.kind not in ("add", "sub", "mul"):
        return
    operands = wide.source.args
    others = [operand for operand in operands if not integers.fit(operand, half)]
    if len(others) == 1 and _holds_exactly(half, others[0]):
        rounding.kind, rounding.args = wide.kind, [_narrowed(build, operand, half) for operand in operands]


def _holds_exactly(half: DType, value: Value) -> bool:
    """Whether an fp32 value is a literal that this type holds, or has been widened from this type."""
    while value.kind in VIEWS:
        value = value.source.args[0]
    if value.literal is not None:
        return float(literal(value.literal, half).literal) == float(value.literal)
    return value.kind == "convert" and value.source.args[0].dtype == half


def _narrowed(build: Builder, value: Value, half: DType) -> Value:
    """An fp32 value in a 16-bit type that holds it exactly. If it was widened from that, this is what it was before."""
    if value.kind == "convert" and value.source.args[0].dtype == half:
        return value.source.args[0]
    if value.kind in VIEWS:
        view = build.value(value.kind, [_narrowed(build, value.source.args[0], half)], half, value.shape)
        view.place = value.place
        return view
    return _converted(build, value, half)


def _convert_first(conversion: Op, build: Builder, integers: Integers) -> None:
    """Turns the conversion of `tile - row`, or of such a sum, into the difference of the two conversions.

    The row is then converted once for all the rows of the tile, and the tile's own bits can be unpacked.
    """
    exact, dtype = conversion.args[0], conversion.result.dtype
    while exact.kind == "convert" and integers.fit(exact.source.args[0], exact.dtype):
        exact = exact.source.args[0]
    if exact.kind not in ("add", "sub"):
        return
    operands, bounds = exact.source.args, integers.unwrapped(exact.source)
    is_repeated = any(operand.size < exact.size and operand.literal is None for operand in operands)
    if is_repeated and bounds and bounds.fit(exact.dtype) and all(integers.fit(each, dtype) for each in operands):
        conversion.kind, conversion.args = exact.kind, [_converted(build, operand, dtype) for operand in operands]


def _unpack_fields(body: Block) -> None:
    """Makes an `unpack` of each op that gives a field of some integers. The last go first, to take in the most ops."""
    tiles, integers = _made_from_integers(body), Integers()
    for block in body.blocks():
        positions = {op: index for index, op in enumerate(block.ops)}
        for op in reversed(block.ops):
            if not tiles.isdisjoint(op.results) and (found := as_field(op.result, positions, integers)):
                op.kind, op.args, op.attrs = "unpack", [found.packed], {"field": found.field}
