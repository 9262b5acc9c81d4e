"""Each row of the table of ops accepts a right op, and refuses wrong ones."""

import pytest

from raddle.errors import Position
from raddle.ir.arrays import Array, Storage, Window
from raddle.ir.attributes import Attributes, Note, Repeat
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Block, Op, Value
from raddle.ir.fields import Field
from raddle.ir.layouts import Fused, Scratch
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role
from raddle.ir.types import DTYPES, boolean, float8_e4m3, float16, float32, int32
from raddle.ir.verify import InvalidProgram, check_op

HERE = Position("kernel.py", 1)
ROLE = Role("math")
ARRAY = Array("x", 0, float32, [Value(int32), Value(int32)], Storage(inner=1, aligned=True))
WINDOW = Window(ARRAY, (8, 4))
CHANNEL = Channel("x", ROLE, [ROLE], [Buffer("x", 128, 128)], HERE)
NOTE = Note("print", "", loops=(("i", 0, 1),), number=1)
ELEMENTWISE = [kind for kind, row in KINDS.items() if row.elementwise]


def tile(*shape, dtype=float32, place=None):
    return Value(dtype, shape, place=place)


def shared(*shape, dtype=float32):
    """A tile in the scratchpad. No rule looks at its layout."""
    return tile(*shape, dtype=dtype, place=Scratch(8, 4, 1, dtype.itemsize, swizzled=False))


def half(*shape):
    return tile(*shape, dtype=float16)


def integer():
    return Value(int32)


def integers(count):
    return [integer() for _ in range(count)]


def truth():
    return Value(boolean)


def op(kind, args=(), results=(), blocks=(), **attrs):
    return Op(kind, list(args), list(results), HERE, attrs, list(blocks), ROLE)


def in_flight():
    return op("issue", [half(8, 2), half(2, 4)], [tile(8, 4)]).result


def right_ops():
    """A right op of each kind."""
    ops = [
        op("convert", [tile(8, 4)], [half(8, 4)]),
        op("make_operand", [tile(8, 4)], [tile(8, 4, dtype=float8_e4m3)]),
        op("unpack", [tile(8, 4, dtype=int32)], [half(8, 4)], field=Field(4, 4, False, -8)),
        op("arange", [], [tile(8, dtype=int32)]),
        op("broadcast", [tile(8, 1)], [tile(8, 4)]),
        op("reshape", [tile(8)], [tile(8, 1)]),
        op("transpose", [tile(8, 4)], [tile(4, 8)]),
        op("slice", [tile(8, 4)], [tile(2, 4)], axis=0, start=6),
        op("pick", [tile(8, 4)], [tile(1, 4)], axis=0, start=7),
        op("look_up", [tile(8, 4, dtype=int32), half(32)], [half(8, 4)], start=4),
        op("stripes", [tile(8, 1), tile(8, 1)], [tile(8, 3)], repeat=Repeat(axis=1, times=2, skipped=1)),
        op("repeat", [tile(8, 4)], [tile(8, 6)], repeat=Repeat(axis=1, times=2, skipped=2)),
        op("take", [tile(8)], [tile(2, 3)], offsets=((0, 4), (3, 2, 0))),
        op("pad", [tile(8, 4)], [tile(8, 16)]),
        *[op(kind, [tile(8, 4)], [tile(8, 1)], axis=1) for kind in ("sum", "max", "min")],
        op("extreme", [tile(8, 4), tile()], [tile(8, 1)], axis=1),
        op("exponent", [tile(8, 4), tile(8, 1), tile(), tile(), tile(), tile()], [tile(8, 4)], scalings="mul"),
        op("cumsum", [tile(8, 4)], [tile(8, 4)], axis=1),
        op("inverse_lower", [tile(8, 8)], [tile(8, 8)]),
        op("invert_blocks", [half(8, 8)], [half(8, 8)], block_size=4),
        op("dot", [half(8, 2), half(2, 4), tile(8, 4)], [tile(8, 4)]),
        op("load", integers(2), [tile(8, 4)], window=WINDOW),
        op("gather", [tile(8, 1, dtype=int32), integer()], [tile(8, 4)], array=ARRAY),
        op("store", [tile(8, 4), *integers(2)], window=WINDOW),
        op("record", [tile(8), integer()], note=NOTE),
        op("for", [*integers(2), tile(8)], [tile(8)], [Block([integer(), tile(8)], [], [tile(8)])], step=1),
        op("while", [truth()], [truth()], [Block([truth()], [], [truth()])]),
        op("if", [truth()], [tile(8)], [Block(yields=[tile(8)]), Block(yields=[tile(8)])]),
        op("parallel", integers(2), [], [Block(integers(2))]),
        op("role", blocks=[Block()]),
        op("stash", [tile(8, 4)], [shared(8, 4)]),
        op("read", [shared(8, 4)], [tile(8, 4)]),
        op("write", [shared(8, 4), tile(8, 4)]),
        op("copy", [integer(), shared(8, 4), *integers(2)], window=WINDOW, channel=CHANNEL),
        op("put", [shared(2, dtype=int32), truth(), integer()]),
        op("get", [shared(2, dtype=int32)], [truth(), integer()]),
        op("transfer", [], [integer(), shared(8, 4)], [Block([integer(), shared(8, 4)])], channel=CHANNEL),
        *[op(kind, [], [integer(), shared(8, 4)], channel=CHANNEL) for kind in ("reserve", "receive")],
        *[op(kind, [integer()], channel=CHANNEL) for kind in ("acquire", "publish", "wait")],
        op("release", [integer(), shared(8, 4)], channel=CHANNEL),
        op("barrier", roles=(ROLE,)),
        *[op(kind) for kind in ("fence", "drain", "take_turn", "pass_turn")],
        op("issue", [half(8, 2), half(2, 4)], [tile(8, 4), integer()]),
        op("await", [integer(), half(8, 2), half(2, 4)]),
        op("collect", [in_flight(), integer()], [tile(8, 4)]),
        op("hold", [tile(8, 4)]),
        *[op(kind, [], [integer()]) for kind in ("cluster_id", "clusters", "rank")],
        *[op(kind, [integer()], [integer()]) for kind in ("clip_items", "draw")],
        *map(elementwise, ELEMENTWISE),
    ]
    return {each.kind: each for each in ops}


def elementwise(kind, dtype=None):
    """An op of this kind on tiles of this type, or else of a type that it takes."""
    rule = KINDS[kind].rule
    if dtype is None:
        dtype = float32 if float32 in rule.takes else int32
    args = [tile(8, 4, dtype=dtype) for _ in range(rule.operands)]
    if rule.has_condition:
        args[0].dtype = boolean
    return op(kind, args, [tile(8, 4, dtype=dtype if rule.gives is None else rule.gives)])


# Each differs in one way from a right op.
WRONG = {
    "operands of two types": op("add", [tile(8), half(8)], [tile(8)]),
    "operands of two ranks": op("add", [tile(8, 4), tile(4)], [tile(8, 4)]),
    "operands that do not broadcast": op("add", [tile(8), tile(4)], [tile(8)]),
    "a result of another shape": op("add", [tile(8, 1), tile(1, 4)], [tile(8, 1)]),
    "an operand in the scratchpad": op("add", [shared(8, 4), tile(8, 4)], [tile(8, 4)]),
    "a comparison that gives floats": op("lt", [tile(8), tile(8)], [tile(8)]),
    "a condition of floats": op("where", [tile(8), tile(8), tile(8)], [tile(8)]),
    "a conversion that changes the shape": op("convert", [tile(8, 4)], [half(4, 8)]),
    "a conversion in the scratchpad": op("convert", [shared(8, 4)], [half(8, 4)]),
    "an operand of 16 bits": op("make_operand", [tile(8, 4)], [half(8, 4)]),
    "a field of floats": op("unpack", [tile(8, 4)], [half(8, 4)], field=Field(0, 4, False, 0)),
    "a table of three": op("look_up", [tile(8, dtype=int32), tile(3)], [tile(8)], start=0),
    "too few stripes": op("stripes", [tile(8, 1), tile(8, 1)], [tile(8, 5)], repeat=Repeat(axis=1, times=2)),
    "a range of floats": op("arange", [], [tile(8)]),
    "a range with two axes": op("arange", [], [tile(8, 4, dtype=int32)]),
    "a broadcast of a long axis": op("broadcast", [tile(8, 2)], [tile(8, 4)]),
    "a broadcast that adds an axis": op("broadcast", [tile(4)], [tile(8, 4)]),
    "a reshape that merges axes": op("reshape", [tile(8, 4)], [tile(32)]),
    "a reshape that converts": op("reshape", [tile(8)], [half(8, 1)]),
    "a transpose that keeps the shape": op("transpose", [tile(8, 4)], [tile(8, 4)]),
    "a transpose out of the scratchpad": op("transpose", [shared(8, 4)], [tile(4, 8)]),
    "a slice past the end": op("slice", [tile(8, 4)], [tile(2, 4)], axis=0, start=7),
    "a slice along the other axis": op("slice", [tile(8, 4)], [tile(2, 4)], axis=1, start=0),
    "a repeat past the end": op("repeat", [tile(8, 4)], [tile(8, 9)], repeat=Repeat(axis=1, times=2)),
    "a take past the end": op("take", [tile(8)], [tile(2, 3)], offsets=((0, 5), (3, 2, 0))),
    "padding that shortens": op("pad", [tile(8, 4)], [tile(4, 16)]),
    "a sum along the other axis": op("sum", [tile(8, 4)], [tile(8, 1)], axis=0),
    "a maximum that drops its axis": op("max", [tile(8, 4)], [tile(8)], axis=1),
    "an extreme for a tile of scales": op("extreme", [tile(8, 4), tile(8, 1)], [tile(8, 1)], axis=1),
    "an exponent that lacks its scale": op("exponent", [tile(8, 4), *[tile()] * 4], [tile(8, 4)], scalings="mul"),
    "a minimum along no axis": op("min", [tile(8, 4)], [tile(8, 4)], axis=2),
    "a running sum that reduces": op("cumsum", [tile(8, 4)], [tile(8, 1)], axis=1),
    "an inverse of an oblong": op("inverse_lower", [tile(8, 4)], [tile(8, 4)]),
    "an inverse that converts": op("invert_blocks", [half(8, 8)], [tile(8, 8)], block_size=4),
    "a product of two depths": op("dot", [half(8, 2), half(4, 4)], [tile(8, 4)]),
    "a product of two types": op("dot", [half(8, 2), tile(2, 4)], [tile(8, 4)]),
    "a product of vectors": op("dot", [half(8), half(8)], [tile(8, 8)]),
    "an accumulator of 16 bits": op("dot", [half(8, 2), half(2, 4), half(8, 4)], [tile(8, 4)]),
    "a load of another shape": op("load", integers(2), [tile(4, 8)], window=WINDOW),
    "a load with an index too few": op("load", integers(1), [tile(8, 4)], window=WINDOW),
    "a gather by floats": op("gather", [tile(8, 4), integer()], [tile(8, 4)], array=ARRAY),
    "a store of another type": op("store", [half(8, 4), *integers(2)], window=WINDOW),
    "a store from the scratchpad": op("store", [shared(8, 4), *integers(2)], window=WINDOW),
    "a record without its loop's index": op("record", [tile(8)], note=NOTE),
    "a loop to a float": op("for", [integer(), tile()], [], [Block([integer()])], step=1),
    "a loop that yields too little": op("for", integers(3), [integer()], [Block(integers(2))], step=1),
    "a loop on an integer condition": op("while", [integer()], [integer()], [Block([integer()], [], [integer()])]),
    "sides of two types": op("if", [truth()], [tile(8)], [Block(yields=[tile(8)]), Block(yields=[half(8)])]),
    "sides in two places": op(
        "if", [truth()], [tile(8)], [Block(yields=[tile(8)]), Block(yields=[tile(8, place=Fused())])]
    ),
    "work items with an extent too few": op("parallel", integers(1), [], [Block(integers(2))]),
    "a role that yields": op("role", blocks=[Block(yields=[integer()])]),
    "a stash that stays outside": op("stash", [tile(8, 4)], [tile(8, 4, place=Fused())]),
    "a read from registers": op("read", [tile(8, 4)], [tile(8, 4)]),
    "a write the wrong way round": op("write", [tile(8, 4), shared(8, 4)]),
    "a copy to registers": op("copy", [integer(), tile(8, 4), *integers(2)], window=WINDOW, channel=CHANNEL),
    "more scalars than fit": op("put", [shared(1, dtype=int32), *integers(2)]),
    "a tile among the scalars": op("get", [shared(1, dtype=int32)], [tile(8)]),
    "a transfer whose body takes other tiles": op(
        "transfer", [], [integer(), shared(8, 4)], [Block([integer(), shared(4, 8)])], channel=CHANNEL
    ),
    "a slot with a tile too few": op("reserve", [], [integer()], channel=CHANNEL),
    "a slot with a tile in registers": op("receive", [], [integer(), tile(8, 4)], channel=CHANNEL),
    "an acquire of a tile": op("acquire", [shared(8, 4)], channel=CHANNEL),
    "a publish of two slots": op("publish", integers(2), channel=CHANNEL),
    "a wait for nothing": op("wait", channel=CHANNEL),
    "a release without its slot": op("release", [shared(8, 4)], channel=CHANNEL),
    "a barrier with an operand": op("barrier", [integer()], roles=(ROLE,)),
    "an issue of another shape": op("issue", [half(8, 2), half(2, 4)], [tile(4, 8), integer()]),
    "a ticket that is a tile": op("issue", [half(8, 2), half(2, 4)], [tile(8, 4), tile(8)]),
    "a wait with no ticket and no count": op("await", [half(8, 2), half(2, 4)]),
    "a wait with a ticket and a count": op("await", [integer()], pending=0),
    "a collect of an ordinary tile": op("collect", [tile(8, 4)], [tile(8, 4)]),
    "a collect that converts": op("collect", [in_flight()], [half(8, 4)]),
    "a hold of the scratchpad": op("hold", [shared(8, 4)]),
    "a rank that is a float": op("rank", [], [tile()]),
    "a draw without a count": op("draw", [], [integer()]),
}


def refused(wrong, saying="types or places do not agree"):
    with pytest.raises(InvalidProgram, match=rf"kernel\.py:1: {wrong.kind} .*{saying}"):
        check_op(wrong)


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_op_is_accepted(kind):
    ops = right_ops()
    assert kind in ops, f"add a right `{kind}` to right_ops, and some wrong ones to WRONG"
    check_op(ops[kind])


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_op_is_refused(fault):
    refused(WRONG[fault])


def test_every_rule_has_a_wrong_op():
    tried = {KINDS[wrong.kind].rule for wrong in WRONG.values()}
    assert [kind for kind, row in KINDS.items() if not row.elementwise and row.rule not in tried] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_or_a_block_too_many_is_refused(kind):
    extra_result, extra_block = right_ops()[kind], right_ops()[kind]
    extra_result.results.append(tile(3))
    refused(extra_result)
    extra_block.blocks.append(Block())
    refused(extra_block)


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_an_elementwise_op_takes_its_own_types_and_number_of_operands(kind):
    for dtype in DTYPES.values():
        if dtype in KINDS[kind].takes:
            check_op(elementwise(kind, dtype))
        else:
            refused(elementwise(kind, dtype))
    extra_operand = elementwise(kind)
    extra_operand.args.append(extra_operand.args[-1])
    refused(extra_operand)


@pytest.mark.parametrize("kind", KINDS)
def test_attributes_are_those_of_the_row(kind):
    row = KINDS[kind]
    for key in row.needs:
        lacking = right_ops()[kind]
        del lacking.attrs[key]
        refused(lacking, f"lacks the attribute {key}")
    right = right_ops()[kind]
    for key in Attributes.__optional_keys__ - row.attributes:
        refused(op(kind, right.args, right.results, right.blocks, **right.attrs, **{key: 0}), f"not have .* {key}$")


def test_the_table_and_the_declared_attributes_agree():
    in_rows = {key for row in KINDS.values() for key in row.attributes}
    assert Attributes.__optional_keys__ == in_rows | {"due"}  # that one never outlasts its pass


def test_a_refusal_states_the_rule():
    with pytest.raises(InvalidProgram, match="The result has the operand's axes in reverse"):
        check_op(WRONG["a transpose that keeps the shape"])
