"""Ops on scalars and on tiles in registers.

Each public function writes one kind of op. No element leaves its warp: `place` has seen to that.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from raddle.ir.chains import memoised
from raddle.ir.core import Op, Value
from raddle.ir.layouts import AxisLayout
from raddle.ir.meanings import identity_of
from raddle.ir.ops import FROM_BITS, KINDS, REDUCTIONS
from raddle.ir.types import (
    FLOATS,
    HALVES,
    QUARTERS,
    WIDE_INTEGERS,
    DType,
    boolean,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
)
from raddle.targets.emit.text import c_literal
from raddle.targets.nvidia.demands import counters_at_once
from raddle.targets.nvidia.emit import bits, pairs, randomness
from raddle.targets.nvidia.emit.layouts import ThreadArray, as_spread, loop_variables, loops, shuffle_masks
from raddle.targets.nvidia.emit.limits import compared_with_limit, tests_signs
from raddle.targets.nvidia.emit.recompute import Recompute
from raddle.targets.nvidia.emit.writer import Element, Writer, all_of, c_type

# The functions are CUDA's or the prelude's.
_SPELLINGS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "fma": "fmaf({0}, {1}, {2})",
    "div": "divide({0}, {1})",
    "exact_div": "__fdiv_rn({0}, {1})",
    "mulhi": "high_product({0}, {1})",
    "integer_pow": "integer_power({0}, {1})",
    "floordiv": "floor_div({0}, {1})",
    "mod": "floor_mod({0}, {1})",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "shift_left({0}, {1})",
    "shr": "shift_right({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "select({0}, {1}, {2})",
    "exp": "fast_exp({0})",
    "exp2": "fast_exp2({0})",
    "log": "__logf({0})",
    "log2": "__log2f({0})",
    "log1p": "log1pf({0})",
    "tanh": "tanhf({0})",
    "rough_tanh": "rough_tanh({0})",
    "sigmoid": "divide(1.f, 1.f + fast_exp(-{0}))",
    "rsqrt": "rsqrtf({0})",
    "sqrt": "fast_sqrt({0})",
    "exact_sqrt": "__fsqrt_rn({0})",
    "pow": "powf({0}, {1})",
    "sin": "sine<0>({0})",
    "cos": "sine<1>({0})",
    "erf": "erff({0})",
    "floor": "floorf({0})",
    "ceil": "ceilf({0})",
    "round": "rintf({0})",
    "random": "random_number({0}, {1}, {2})",
    "to_tfloat32": "__uint_as_float(__float_as_uint({0}) & 0xffffe000)",
}
# These wrap, where an overflow of the plain operators would be undefined.
_ON_INTEGERS = {
    "add": "add({0}, {1})",
    "sub": "sub({0}, {1})",
    "mul": "mul({0}, {1})",
    "neg": "sub(0, {0})",
    "abs": "max({0}, sub(0, {0}))",
}
_ON_WIDE_INTEGERS = {"neg": "negative({0})", "abs": "magnitude({0})"}
_NARROW_INTEGERS = {int8: "i8", uint8: "u8", int16: "i16", uint16: "u16"}
_TRUNCATIONS = {int64: "truncated_to_i64({0})", uint32: "__float2uint_rz({0})"}
# Roles recompute scalars and must agree on them, so the CUDA compiler may not fuse these in one role and not another.
_ON_FLOAT_SCALARS = {"add": "__fadd_rn({0}, {1})", "sub": "__fsub_rn({0}, {1})", "mul": "__fmul_rn({0}, {1})"}
# With `&` or `|`, NVRTC takes a test of signs for arithmetic on sign bits, and keeps each bool in a register.
_LOGICAL = {"and": "{0} && {1}", "or": "{0} || {1}"}
_WITHOUT_BRANCHES = {"floordiv": "straight_div({0}, {1})", "mod": "straight_mod({0}, {1})"}
_CHAINS = 2  # a reduction within a thread runs as this many independent chains


def _spelling(kind: str, dtype: DType) -> str:
    """Returns the format of an elementwise op whose result has this type."""
    if kind == "not" and dtype == boolean:
        return "!{0}"
    if dtype in WIDE_INTEGERS and kind in _ON_WIDE_INTEGERS:
        return _ON_WIDE_INTEGERS[kind]
    if dtype not in FLOATS and kind in _ON_INTEGERS:
        return _wrapped(_ON_INTEGERS[kind], dtype)
    return _wrapped(_SPELLINGS[kind], dtype)


def _wrapped(text: str, dtype: DType) -> str:
    """Cuts an expression down to 8 or 16 bits, if the type is an integer of so few. Registers hold those as `int`."""
    if dtype in _NARROW_INTEGERS:
        return f"(int)({_NARROW_INTEGERS[dtype]})({text})"
    return text


def _best_spelling(w: Writer, op: Op) -> str:
    """Returns the format of an elementwise op, given what is known of its operands."""
    result, divisor = op.result, op.args[-1].literal
    if op.kind in _ON_FLOAT_SCALARS and not result.shape and result.dtype in FLOATS:
        return _ON_FLOAT_SCALARS[op.kind]
    if op.kind in _LOGICAL and any(map(tests_signs, op.args)):
        return _LOGICAL[op.kind]
    if op.kind in ("floordiv", "mod") and divisor is not None and _is_power_of_two(int(divisor)):
        if op.kind == "floordiv":
            return f"{{0}} >> {int(divisor).bit_length() - 1}"
        return f"{{0}} & {divisor - 1}"
    if op.kind in _WITHOUT_BRANCHES and divisor is None and result.dtype == int32 and _overlaps_divisions(w):
        return _WITHOUT_BRANCHES[op.kind]
    return _spelling(op.kind, result.dtype)


def _overlaps_divisions(w: Writer) -> bool:
    """Whether the role is to divide integers with no branch.

    All roles wait for the first indices of the thread that issues TMA copies, and divisions are most of that time.
    But ptxas then holds each divisor's reciprocal from one work item to the next, for which there must be registers.
    """
    return w.role.is_one_thread and w.recompute < Recompute.RECIPROCALS


def _is_power_of_two(number: int) -> bool:
    """Whether it is 1, 2, 4 and so on."""
    return number > 0 and number.bit_count() == 1


def elementwise(w: Writer, op: Op) -> None:
    """Writes arithmetic, a comparison or a choice, on scalars or on tiles."""
    if op.kind == "to_bits":
        bits.to_bits(w, op)
    elif op.kind in FROM_BITS.values():
        bits.from_bits(w, op)
    elif op.kind == "random" and counters_at_once(op) > 1:
        randomness.runs_of_random(w, op)
    else:
        _by_spelling(w, op)


def _by_spelling(w: Writer, op: Op) -> None:
    """Writes an elementwise op that has a format in the tables above."""
    spelling = _best_spelling(w, op)

    def element(*index: str) -> str:
        operands = _compared_from_first(w, op, index) or [w.element(arg, *index) for arg in op.args]
        return spelling.format(*operands)

    if counter := _divided_alike_in_all_lanes(op):
        _divide_for_first_lane(w, op, counter, spelling)
    elif pairs.is_arithmetic_on_pairs(op):
        pairs.arithmetic(w, op)
    elif _chooses_pairs(op):
        _choose_pairs(w, op)
    elif op.attrs.get("skip_ones"):
        _scale_unless_by_ones(w, op, element)
    else:
        w.define(op.result, element)


def _scale_unless_by_ones(w: Writer, op: Op, product: Element) -> None:
    """Writes a multiplication that a warp skips if its factors are all 1. Those are a scalar, or one for each row."""
    tile, factors = op.args
    counts = factors.registers.counts(factors.shape) if factors.shape else ()
    indices = itertools.product(*(map(str, range(count)) for count in counts))
    differs = " | ".join(f"({w.element(factors, *index)} != 1.f)" for index in indices)
    w.line(f"{w.declaration(op.result)}; assign({w.name(op.result)}, {w.name(tile)});")
    w.line(f"if (__any_sync(~0u, {differs})) {{ {w.filling(op.result, product)} }}")


# Arithmetic on coordinates.


class _Counter(NamedTuple):
    """A tile that counts 0, 1, 2 ... along one axis, so that its elements are their own coordinates."""

    extent: int
    layout: AxisLayout
    position: int  # of that axis, in an index


def _as_counter(tile: Value) -> _Counter | None:
    """Describes the tile if it is an `arange`, or a row or a column made of one."""
    if not tile.shape:
        return None
    origin = tile.source.args[0] if tile.kind == "reshape" else tile
    if origin.kind != "arange":
        return None
    position = tile.registers.position(tile.shape, tile.shape.index(tile.size))
    return _Counter(tile.size, tile.registers.axes[position], position)


def _divided_alike_in_all_lanes(op: Op) -> _Counter | None:
    """Returns the counter that the op divides, if it divides by so much that all lanes get the same quotient."""
    if op.kind != "floordiv":
        return None
    counter, divisor = _as_counter(op.args[0]), op.args[1].literal
    if counter is None or divisor is None or divisor <= 0:
        return None
    return counter if divisor % counter.layout.lane_span == 0 else None


def _divide_for_first_lane(w: Writer, op: Op, counter: _Counter, spelling: str) -> None:
    """Writes such a division with lane 0's coordinates. NVRTC would not see that the lanes agree."""

    def quotient(*index: str) -> str:
        dividend = "0" if counter.extent == 1 else w.coordinate(counter.layout, index[counter.position], lane="0")
        return spelling.format(dividend, op.args[1].literal)

    w.define(op.result, quotient)


def _compared_from_first(w: Writer, op: Op, index: Sequence[str]) -> list[str] | None:
    """If the op compares a counter with a bound, returns its operands less the thread's first coordinate.

    The counter's elements are then constants, and take no registers.
    """
    if op.kind not in ("lt", "le"):
        return None
    if "slope" in op.attrs:
        return compared_with_limit(w, op, index)
    for side, tile in enumerate(op.args):
        if counter := _as_counter(tile):
            first = w.first_element(tile)
            bound = f"max({w.element(op.args[1 - side], *index)}, -1) - {first}"  # the `max` keeps it from wrapping
            step = "0" if counter.extent == 1 else w.step(counter.layout, index[counter.position])
            return [step, bound] if side == 0 else [bound, step]
    return None


# Pairs of 16-bit floats.


def _chooses_pairs(op: Op) -> bool:
    """Whether it chooses between 16-bit tiles, and can take two elements at a time."""
    tile = op.result
    if op.kind != "where" or not tile.shape or tile.dtype not in HALVES:
        return False
    return ThreadArray(tile).columns % 2 == 0 and all(arg.shape in ((), tile.shape) for arg in op.args[-2:])


def _is_same_in_pairs(condition: Value) -> bool:
    """Whether a condition is sure to be the same for the two elements that share a register."""

    @memoised
    def same(tile: Value) -> bool:
        if not tile.shape or tile.registers.extents(tile.shape)[-1] == 1:
            return True
        if not KINDS[tile.kind].elementwise:
            return False
        if counter := _divided_alike_in_all_lanes(tile.source):
            return counter.layout.run % 2 == 0
        return all(same(arg) for arg in tile.source.args)

    return same(condition)


def _choose_pairs(w: Writer, op: Op) -> None:
    """Writes a choice between 16-bit tiles that does not unpack them."""
    tile, condition = op.result, op.args[0]
    array = ThreadArray(tile)

    def holds(column: str) -> str:
        return w.element(condition, *array.outer, column)

    sides = ", ".join(pairs.pair(w, value, tile) for value in op.args[-2:])
    if _is_same_in_pairs(condition):
        word = f"select({holds('(2 * c)')}, {sides})"
    else:
        word = f"select_pair({holds('(2 * c)')}, {holds('(2 * c + 1)')}, {sides})"
    w.line(f"{w.declaration(tile)}; {w.filling_words(tile, word)}")


# Conversions and views.


def _conversion(source: DType, target: DType) -> str:
    """Returns the format of a conversion. A 16-bit float is rounded later, as it is put into its variable."""
    if target == boolean:
        return "{0} != 0"
    if target in WIDE_INTEGERS:
        return _TRUNCATIONS[target] if source in FLOATS else f"({c_type(target)}){{0}}"
    if target not in FLOATS:
        return _wrapped("__float2int_rz({0})" if source in FLOATS else "(int){0}", target)
    as_float = "{0}" if source in FLOATS else "(float){0}"
    return f"(float){target}({as_float})" if target in QUARTERS else as_float


def convert(w: Writer, op: Op) -> None:
    """Writes a change of the element type."""
    (value,) = op.args
    spelling = _conversion(value.dtype, op.result.dtype)
    w.define(op.result, lambda *index: spelling.format(w.element(value, *index)))


def arange(w: Writer, op: Op) -> None:
    """Writes a vector whose elements are their own coordinates."""
    w.define(op.result, lambda *index: w.coordinates(op.result, *index)[0])


def broadcast(w: Writer, op: Op) -> None:
    """Writes a tile that repeats a scalar, or a smaller tile of which each thread has all that it needs."""
    w.define(op.result, lambda *index: w.element(op.args[0], *index))


def stripes(w: Writer, op: Op) -> None:
    """Writes a tile that repeats each of some lines in turn. The choice is a constant if all threads agree on it."""
    tile, (axis, times, skipped, _) = op.result, op.attrs["repeat"]
    layout, array = tile.registers.along(tile.shape, axis), ThreadArray(tile)
    is_constant = times % layout.period == 0 and skipped % layout.period == 0

    def chosen(index: Sequence[str], of_each: list[str]) -> str:
        place = (w.steps if is_constant else w.coordinates)(tile, *index)[axis]
        text = of_each[0]
        for number, following in enumerate(of_each[1:], start=1):
            text = f"select({place} < {number * times - skipped}, {text}, {following})"
        return text

    has_whole_pairs = tile.registers.innermost.run % 2 == 0 and times % 2 == 0 and skipped % 2 == 0
    if tile.dtype in HALVES and has_whole_pairs and array.columns % 2 == 0:
        word = chosen([*array.outer, "(2 * c)"], [pairs.pair(w, line, tile) for line in op.args])
        w.line(f"{w.declaration(tile)}; {w.filling_words(tile, word)}")
    else:
        w.define(tile, lambda *index: chosen(index, [w.element(line, *index) for line in op.args]))


def view(w: Writer, op: Op) -> None:
    """Names a transpose or a reshape, which leaves each element in its register, or at its address.

    A reshape to a scalar takes the one element from lane 0.
    """
    (tile,), result = op.args, op.result
    if result.shape:
        w.names[result] = w.name(tile)
    else:
        w.define_scalar(result, f"uniform<{c_type(result.dtype)}>({w.element(tile)})")


def part(w: Writer, op: Op) -> None:
    """Writes a slice. One of shared memory differs only in its layout. One of registers starts at a whole period."""
    (tile,) = op.args
    if tile.in_scratchpad:
        view(w, op)
        return
    layout = tile.registers
    position = layout.position(tile.shape, op.attrs["axis"])
    axis = layout.axes[position]
    skipped = [0] * layout.rank
    skipped[position] = op.attrs["start"] // axis.period * axis.registers_per_period

    def element(*index: str) -> str:
        return w.element(tile, *(f"{each} + {registers}" for each, registers in zip(index, skipped)))

    w.define(op.result, element)


def pad(w: Writer, op: Op) -> None:
    """Writes a tile that has zeros after the elements of a smaller one."""
    (tile,), result = op.args, op.result
    counts = tile.registers.counts(tile.shape)

    def element(*index: str) -> str:
        is_real = []
        for coordinate, extent, padded in zip(w.coordinates(result, *index), tile.shape, result.shape):
            if extent < padded:
                is_real.append(f"{coordinate} < {extent}")
        nearest = [f"min({each}, {count - 1})" for each, count in zip(index, counts)]
        return f"select({all_of(is_real)}, {w.element(tile, *nearest)}, {c_literal(0, tile.dtype)})"

    w.define(result, element)


# Ops along an axis.


class _Lines:
    """A thread's array, seen as lines along one axis of the tile."""

    def __init__(self, tile: Value, axis: int) -> None:
        counts = list(tile.registers.counts(tile.shape))
        self.position = tile.registers.position(tile.shape, axis)
        self.layout = tile.registers.axes[self.position]
        self.length = counts.pop(self.position)
        self.variables = loop_variables("j", len(counts))
        self.each = loops(self.variables, counts)  # the heads of the loops over all lines

    def index(self, along: str) -> list[str]:
        """Returns the index of one element of the line that those loops have reached."""
        return [*self.variables[: self.position], along, *self.variables[self.position :]]


def reduce(w: Writer, op: Op) -> None:
    """Writes a reduction: within each thread, and then over the lanes, unless each of those is to keep its part."""
    (tile,), result, axis = op.args, op.result, op.attrs["axis"]
    lines = _Lines(tile, axis)
    combine = _spelling(REDUCTIONS[op.kind], tile.dtype).format
    chains = min(lines.length, _CHAINS)
    lanes_keep_parts = result.shape[axis] > 1 and result.registers.along(result.shape, axis).lanes > 1

    w.line(f"{w.declaration(result)};")
    with w.block(lines.each):
        w.line(f"{c_type(tile.dtype)} part[{chains}];")
        chain, term = f"part[i % {chains}]", _term(w, op, lines)
        w.line(f"EACH(i, {lines.length}) {chain} = i < {chains} ? {term} : {combine(chain, term)};")

        others = [f"part[{number}]" for number in range(1, chains)]
        if not lanes_keep_parts:
            others += [f"__shfl_xor_sync(~0u, part[0], {mask})" for mask in shuffle_masks(lines.layout)]
        for other in others:
            w.line(f"part[0] = {combine('part[0]', other)};")
        w.line(f"{w.name(result)}{ThreadArray(result).subscripts(lines.index('0'))} = part[0];")


def _term(w: Writer, reduction: Op, lines: _Lines) -> str:
    """Returns element `i` of a line that is being reduced. In place of padding, it has what changes nothing."""
    (tile,) = reduction.args
    extent = tile.shape[reduction.attrs["axis"]]
    element = w.element(tile, *lines.index("i"))
    if not lines.layout.is_padded(extent):
        return element
    identity = c_literal(identity_of(reduction.kind, tile.dtype), tile.dtype)
    return f"select({w.coordinate(lines.layout, 'i')} < {extent}, {element}, {identity})"


def cumsum(w: Writer, op: Op) -> None:
    """Writes running sums, along an axis of which each warp holds the whole."""
    (tile,), axis = op.args, op.attrs["axis"]
    lines = _Lines(tile, axis)
    at = ThreadArray(tile).subscripts(lines.index("i"))
    each_element = f"EACH(i, {lines.length})"

    w.line(f"{w.declaration(op.result)};")
    with w.block(lines.each):
        w.line(f"{c_type(tile.dtype)} line[{lines.length}]; {each_element} line[i] = {w.name(tile)}{at};")
        if tile.shape[axis] > 1:
            spread = as_spread(lines.layout)
            assert spread is not None, "the prelude's scan takes one digit of lanes"
            w.line(f"scan<{spread.run}, {spread.lanes}, {spread.lane_stride}>(line, lane);")
        w.line(f"{each_element} {w.name(op.result)}{at} = line[i];")
