"""The table of ops. A row gives a kind's hardware unit, its type rule, its meaning on numpy and its attributes.

`rules.py` has the type rules, which say what each kind takes and gives, and `meanings.py` has the longer meanings.
Kinds with no meaning here are control flow, memory or synchronisation, and the simulator gives them theirs.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from raddle.ir import exponents, meanings, offsets, philox, products, rules
from raddle.ir.core import Op, Value
from raddle.ir.rules import Elementwise, Rule
from raddle.ir.types import FLOATS, INTEGERS, DType, Shape, boolean, float32, int32, int64, uint32

# The part of the hardware that an op keeps busy. "special" is the unit for functions such as `exp`.
Unit = Literal["none", "vector", "special", "matrix", "memory", "sync"]

# The element types on which elementwise ops are defined.
_FP32 = frozenset({float32})
_FLOATS = frozenset(FLOATS)
_INTEGERS = frozenset(INTEGERS)
_NUMBERS = _FLOATS | _INTEGERS
_BITS = _INTEGERS | {boolean}
_ANY = _NUMBERS | {boolean}
_INT32 = frozenset({int32})
_COUNTERS = frozenset({int32, int64})
_WORDS = _COUNTERS | {uint32}

FROM_BITS = {dtype: f"bits_to_{dtype}" for dtype in FLOATS}  # the kind of op that makes each type of float of its bits
ROUNDINGS = ("floor", "ceil", "round")

# Attributes that several kinds allow.
_TIMING = {"stage", "ahead"}  # every kind allows these, since they only say when in its loop an op runs
_OF_COMPARISONS = {"axis", "slope"}
_OF_LOADS = {"multicast", "ordered", "abreast", "entry", "evict_first"}
_OF_STORES = {"atomic", "ordered", "bulk", "guarded", "staging", "padding", "evict_first"}
_OF_ISSUES = {"swapped", "truncates", "lags", "defers"}


@dataclass
class Kind:
    """One row of the table."""

    unit: Unit
    rule: Rule
    meaning: Callable[..., Any] | None = None  # of the operands if elementwise, otherwise of the op and its operands
    needs: Set[str] = frozenset()  # the attributes that it must have
    allows: Set[str] = frozenset()  # the others that it may have
    blocks: int = 0  # how many it has
    effect: bool = False  # it runs even if its results are unused

    # These follow from the above.
    attributes: Set[str] = field(init=False)  # all that it may have
    elementwise: bool = field(init=False)
    takes: Set[DType] = field(init=False)  # the element types on which it is defined, if it is elementwise

    def __post_init__(self) -> None:
        """Fills in the fields that follow from the others."""
        self.attributes = {*self.needs, *self.allows, *_TIMING}
        self.elementwise = isinstance(self.rule, Elementwise)
        self.takes = self.rule.takes if isinstance(self.rule, Elementwise) else frozenset()


KINDS: dict[str, Kind] = {
    # Elementwise ops: how many operands, their types, and the result's type where that differs.
    "add": Kind("vector", Elementwise(2, _NUMBERS), np.add),
    "sub": Kind("vector", Elementwise(2, _NUMBERS), np.subtract, allows={"from_top"}),
    "mul": Kind("vector", Elementwise(2, _NUMBERS), np.multiply, allows={"skip_ones", "unfused"}),
    "fma": Kind("vector", Elementwise(3, _FP32), meanings.fma),
    "div": Kind("special", Elementwise(2, _FLOATS), np.divide),
    "exact_div": Kind("special", Elementwise(2, _FLOATS), np.divide),  # an exact quotient is not an ulp off
    "mulhi": Kind("vector", Elementwise(2, _WORDS), meanings.high_product),
    "integer_pow": Kind("vector", Elementwise(2, _INTEGERS), meanings.integer_power),
    "floordiv": Kind("vector", Elementwise(2, _INTEGERS), np.floor_divide),
    "mod": Kind("vector", Elementwise(2, _INTEGERS), np.mod),
    "neg": Kind("vector", Elementwise(1, _NUMBERS), np.negative),
    "abs": Kind("vector", Elementwise(1, _NUMBERS), np.abs),
    "maximum": Kind("vector", Elementwise(2, _NUMBERS), np.maximum),
    "minimum": Kind("vector", Elementwise(2, _NUMBERS), np.minimum),
    "and": Kind("vector", Elementwise(2, _BITS), np.bitwise_and),
    "or": Kind("vector", Elementwise(2, _BITS), np.bitwise_or),
    "xor": Kind("vector", Elementwise(2, _BITS), np.bitwise_xor),
    "not": Kind("vector", Elementwise(1, _BITS), np.invert),
    "shl": Kind("vector", Elementwise(2, _INTEGERS), np.left_shift),
    "shr": Kind("vector", Elementwise(2, _INTEGERS), np.right_shift),
    "lt": Kind("vector", Elementwise(2, _NUMBERS, boolean), np.less, allows=_OF_COMPARISONS),
    "le": Kind("vector", Elementwise(2, _NUMBERS, boolean), np.less_equal, allows=_OF_COMPARISONS),
    "eq": Kind("vector", Elementwise(2, _ANY, boolean), np.equal),
    "ne": Kind("vector", Elementwise(2, _ANY, boolean), np.not_equal),
    "where": Kind("vector", Elementwise(3, _ANY, has_condition=True), np.where),
    "exp": Kind("special", Elementwise(1, _FP32), np.exp),
    "exp2": Kind("special", Elementwise(1, _FP32), np.exp2),
    "log": Kind("special", Elementwise(1, _FP32), np.log),
    "log2": Kind("special", Elementwise(1, _FP32), np.log2),
    "log1p": Kind("special", Elementwise(1, _FP32), np.log1p),
    "tanh": Kind("special", Elementwise(1, _FP32), np.tanh),
    "rough_tanh": Kind("special", Elementwise(1, _FP32), np.tanh),
    "sigmoid": Kind("special", Elementwise(1, _FP32), lambda x: 1 / (1 + np.exp(-x))),
    "rsqrt": Kind("special", Elementwise(1, _FP32), lambda x: 1 / np.sqrt(x)),
    "sqrt": Kind("special", Elementwise(1, _FP32), np.sqrt),
    "exact_sqrt": Kind("special", Elementwise(1, _FP32), np.sqrt),
    "pow": Kind("special", Elementwise(2, _FP32), np.power),
    "sin": Kind("special", Elementwise(1, _FP32), np.sin),
    "cos": Kind("special", Elementwise(1, _FP32), np.cos),
    "erf": Kind("special", Elementwise(1, _FP32), meanings.erf),
    "floor": Kind("vector", Elementwise(1, _FLOATS), np.floor),
    "ceil": Kind("vector", Elementwise(1, _FLOATS), np.ceil),
    "round": Kind("vector", Elementwise(1, _FLOATS), np.rint),
    "random": Kind("special", Elementwise(3, _COUNTERS, float32), philox.uniform),  # of a counter and a key's two words
    "to_bits": Kind("vector", Elementwise(1, _FLOATS, int32), meanings.to_bits),
    **{kind: Kind("vector", Elementwise(1, _INT32, to), meanings.from_bits(to)) for to, kind in FROM_BITS.items()},
    "to_tfloat32": Kind("vector", Elementwise(1, _FP32), products.to_tfloat32),
    #
    # Other ops on tiles.
    "convert": Kind("vector", rules.convert, meanings.convert),
    "make_operand": Kind("vector", products.make_operand, meanings.convert),  # a left operand of 8 bits, in registers
    "unpack": Kind("vector", rules.unpack, meanings.unpack, needs={"field"}),  # some bits of integers, as floats
    "look_up": Kind("vector", rules.look_up, meanings.look_up, needs={"start"}),  # a vector's element for each code
    "arange": Kind("none", rules.arange, lambda op: np.arange(op.result.size)),
    "broadcast": Kind("none", rules.broadcast, lambda op, x: np.broadcast_to(x, op.result.shape)),
    "reshape": Kind("none", rules.reshape, lambda op, x: x.reshape(op.result.shape)),
    "transpose": Kind("none", rules.transpose, lambda op, x: x.T),
    "slice": Kind("none", rules.slice_, meanings.slice_, needs={"axis", "start"}),
    "pick": Kind("vector", rules.slice_, meanings.slice_, needs={"axis", "start"}),  # a slice of 1, among lanes
    "repeat": Kind("vector", rules.repeat, meanings.repeat, needs={"repeat"}),  # until a `read` takes its place
    "stripes": Kind("vector", rules.stripes, meanings.stripes, needs={"repeat"}),  # vectors abreast, each repeated
    "take": Kind("vector", offsets.rule, offsets.meaning, needs={"offsets"}),  # any fixed move of elements
    "pad": Kind("vector", rules.pad, meanings.pad),
    "sum": Kind("vector", rules.reduction, meanings.reduction(np.add), needs={"axis"}),
    "max": Kind("vector", rules.reduction, meanings.reduction(np.maximum), needs={"axis"}),
    "min": Kind("vector", rules.reduction, meanings.reduction(np.minimum), needs={"axis"}),
    "extreme": Kind("vector", exponents.extreme_rule, exponents.extreme, needs={"axis"}),
    "exponent": Kind("vector", exponents.exponent_rule, exponents.exponent, needs={"scalings"}),
    "cumsum": Kind("vector", rules.running_sum, lambda op, x: x.cumsum(op.attrs["axis"], x.dtype), needs={"axis"}),
    "inverse_lower": Kind("vector", rules.inverse, meanings.inverse_lower),
    "invert_blocks": Kind("vector", rules.inverse, meanings.invert_blocks, needs={"block_size"}),
    "dot": Kind("matrix", rules.dot, products.dot, allows={"swapped", "truncates"}),
    #
    # Arrays. The meaning of a gather takes the array before the operands. A record shows a value to the host.
    "load": Kind("memory", rules.load, needs={"window"}, allows=_OF_LOADS),
    "gather": Kind("memory", rules.gather, meanings.gather, needs={"array"}),
    "store": Kind("memory", rules.store, needs={"window"}, allows=_OF_STORES, effect=True),
    "record": Kind("memory", rules.record, needs={"note"}, effect=True),
    #
    # Control flow. A `while` goes on for as long as its first carried value is true.
    "for": Kind("none", rules.for_, needs={"step"}, allows={"site", "leads"}, blocks=1),
    "while": Kind("none", rules.while_, allows={"site", "once"}, blocks=1),
    "if": Kind("none", rules.if_, allows={"site"}, blocks=2),
    "parallel": Kind("none", rules.parallel, allows={"axis", "step", "channel", "site"}, blocks=1),
    "role": Kind("none", rules.role, blocks=1, effect=True),
    #
    # Into and out of the scratchpad.
    "stash": Kind("memory", rules.stash, lambda op, x: x),  # until a channel takes its place
    "read": Kind("memory", rules.read, allows={"repeat", "offsets"}),
    "write": Kind("memory", rules.write, effect=True),
    "copy": Kind("memory", rules.copy, needs={"window", "channel"}, allows=_OF_LOADS, effect=True),  # by a copy method
    "put": Kind("memory", rules.put, effect=True),  # scalars, for another role
    "get": Kind("memory", rules.get),
    #
    # Channels. A transfer is one use of a slot, and its body is the producer's part. When the roles are split, it
    # becomes the producer's reserve, acquire and publish, and each consumer's receive and wait.
    "transfer": Kind("sync", rules.transfer, needs={"channel"}, blocks=1, effect=True),
    "reserve": Kind("sync", rules.next_slot, needs={"channel"}, effect=True),  # names the producer's next slot
    "acquire": Kind("sync", rules.on_slot, needs={"channel"}, effect=True),  # waits until it is empty
    "publish": Kind("sync", rules.on_slot, needs={"channel"}, effect=True),  # signals that it is full
    "receive": Kind("sync", rules.next_slot, needs={"channel"}, effect=True),  # names a consumer's next slot
    "wait": Kind("sync", rules.on_slot, needs={"channel"}, allows={"pending"}, effect=True),  # until it is full
    "release": Kind("sync", rules.release, needs={"channel"}, allows={"fenced"}, effect=True),  # is done with it
    #
    # Other synchronisation.
    "barrier": Kind("sync", rules.nothing, needs={"roles"}, allows={"site"}, effect=True),  # orders accesses to arrays
    "fence": Kind("sync", rules.nothing, effect=True),  # between ordinary and asynchronous accesses to the scratchpad
    "drain": Kind("sync", rules.nothing, effect=True),  # waits until staged stores have left the scratchpad
    #
    # Asynchronous products. An accumulator in flight may only be carried, accumulated onto or collected.
    "issue": Kind("matrix", rules.issue, allows=_OF_ISSUES, effect=True),  # starts a `dot`
    "await": Kind("sync", rules.await_, allows={"pending"}, effect=True),  # waits until it has finished
    "collect": Kind("none", rules.collect),  # makes an ordinary tile of an accumulator that has been awaited
    #
    # Synchronisation that only steers timing.
    "take_turn": Kind("sync", rules.nothing, effect=True),  # waits for this warp group's turn at the matrix unit
    "pass_turn": Kind("sync", rules.nothing, effect=True),  # gives the next warp group its turn
    "hold": Kind("sync", rules.hold, effect=True),  # its operands are to be computed before what follows
    #
    # Work distribution, in clusters of blocks.
    "cluster_id": Kind("none", rules.gives_integer),  # which cluster this block belongs to
    "clusters": Kind("none", rules.gives_integer),  # how many the launch has
    "rank": Kind("none", rules.gives_integer),  # of this block in its cluster
    "clip_items": Kind("none", rules.maps_integer, lambda op, count: count),  # less, if the launch covers only some
    "draw": Kind("memory", rules.maps_integer, effect=True),  # of n, gives 0, 1, ... n - 1 in turn, over the launch
}

REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}  # each with the op that combines two elements
VIEWS = ("broadcast", "reshape", "transpose")  # they give their operand's elements in another shape


def elementwise_type(kind: str, args: Sequence[Value]) -> tuple[DType, Shape]:
    """The type of the result of an elementwise op. A TypeError or ValueError says what is wrong with the operands."""
    rule = KINDS[kind].rule
    assert isinstance(rule, Elementwise)
    return rule.result_type(kind, args)


def evaluate(op: Op, operands: Sequence[Any]) -> Any:
    """The result of an op that has a meaning on numpy. Call it with numpy's floating-point warnings off."""
    row = KINDS[op.kind]
    assert row.meaning is not None
    result = row.meaning(*operands) if row.elementwise else row.meaning(op, *map(np.asarray, operands))
    return np.asarray(result).astype(op.result.dtype, copy=False)[()]  # an array with no axes becomes a scalar


def has_effect(op: Op) -> bool:
    """Whether the op, or one nested in it, must run even if its results are unused."""
    return any(KINDS[inner.kind].effect for inner in op.walk())
