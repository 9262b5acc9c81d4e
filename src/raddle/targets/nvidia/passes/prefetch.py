"""Slices a product whose left operand passes through registers, so that one slice is prepared under another's product.

It assumes that tiles have their places, and that products are still single ops.

It guarantees that each slice has its own copy of the vector ops between shared memory and the product, whatever else
uses their results. Those copies are marked `ahead`. `pipeline` then carries the overlap from one step to the next.

Each slice costs a wait and a trip to shared memory, which only a long product hides. So a short product, such as one
with 16 columns, gets fewer slices. Its small sum also leaves registers in which to keep what several slices read.

    w = mul (read x), s                 w0 = mul (read x[:, 0:16]), s;   y0 = dot w0, b[0:16], acc
    y = dot w, b, acc       =>          w1 = mul (read x[:, 16:32]), s;  y = dot w1, b[16:32], y0
"""

from collections.abc import Mapping
from typing import NamedTuple

from raddle.analysis.flow import dependents
from raddle.analysis.nesting import in_loops
from raddle.analysis.values import viewed
from raddle.ir.build import Builder
from raddle.ir.chains import memoised
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import remove_dead, substitute, users
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.roles import Role
from raddle.ir.types import cdiv
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.target import Target

_MOST_SLICES = 4  # of one product, and in flight at once
_SHORTEST_SLICE = 32 * 32  # columns times bytes of depth; a product of less is over before it pays


@compiler_pass(needs=[Fact.PLACES], before=[Fact.ASYNCHRONOUS_PRODUCTS], gives=[Fact.SLICED], decides=["prefetch"])
def prefetch(program: Program, schedule: Schedule, target: Target) -> None:
    """Slices the products of 16 or 32 bits in loops that gain from it, unless the schedule forbids that."""
    looped = in_loops(program.body)
    is_allowed = schedule.prefetch is not False
    found = False
    for block in program.body.blocks():
        products = [op for op in block.ops if op.kind == "dot"]
        candidates = [op for op in products if op in looped and op.args[0].dtype.itemsize > 1]
        if not is_allowed or not candidates:
            continue
        members = set(block.ops)
        late = dependents(block, [*block.params[1:], *(op.result for op in products)])
        if len(products) > 1:  # the matrix unit has other work, and registers are the greater worry
            uses = users(block)
            candidates = [op for op in candidates if not _is_needed_whole(op, uses)]
        chosen = [product for product in candidates if _can_prepare_ahead(members, product, late)]
        reads_for_short: list[Op] = []
        for product in chosen:
            found = True
            count = _slice_count(product, is_alone=len(chosen) == 1)
            ops = _sliced(members, product, count, target.matrix)
            at = block.ops.index(product)
            block.ops[at : at + 1] = ops
            if _is_short(product):
                reads_for_short += [op for op in ops if op.kind == "read"]
        _read_once(block, reads_for_short)
    if found or not target.defers_slices:  # otherwise `defer_slices` has the last word
        schedule.prefetch = found
    remove_dead(program.body)


def slices_in_flight(body: Block, role: Role | None) -> tuple[list[Op], int]:
    """The issues of the role's slices in a loop's body, in order, and how many of those may be in flight at once.

    A wait for a slot is a branch. ptxas loses count of products that stay in flight across two branches, and then
    serialises them all (C7513). So no more may be in flight than are issued between any two such waits.
    """
    stretches: list[list[Op]] = [[]]
    for op in body.ops:
        if op.kind == "issue" and op.role is role and _is_prepared_ahead(op.args[op.left]):
            stretches[-1].append(op)
        elif op.blocks and (op.kind != "transfer" or role in op.attrs["channel"].consumers):
            stretches.append([])
    most = min([_MOST_SLICES, *(len(stretch) for stretch in stretches if stretch)])
    return [op for stretch in stretches for op in stretch], most


def _is_prepared_ahead(operand: Value) -> bool:
    """Whether it is a slice that this pass has made."""
    return operand.op is not None and "ahead" in operand.op.attrs


def _length(product: Op) -> int:
    """A measure of a product's time: its columns as the matrix unit computes it, times its depth in bytes."""
    left = product.args[0]
    return product.result.shape[1 - product.left] * left.shape[1] * left.dtype.itemsize


def _is_short(product: Op) -> bool:
    """Whether the product is too short for the most slices."""
    return _length(product) < _MOST_SLICES * _SHORTEST_SLICE


def _slice_count(product: Op, *, is_alone: bool) -> int:
    """How many slices to make. A step needs two in all, so that there is a product to prepare each under."""
    worthwhile = _length(product) // _SHORTEST_SLICE
    return max(2 if is_alone else 1, min(worthwhile, _MOST_SLICES))


def _read_once(block: Block, reads: list[Op]) -> None:
    """Drops each of these reads that repeats an earlier one, as that of a byte's second nibble does."""
    first: dict[object, Value] = {}
    repeats = {}
    for op in reads:
        (shared,), tile = op.args, op.result
        elements = viewed(shared), shared.place, op.attrs.get("repeat"), op.attrs.get("offsets")
        earlier = first.setdefault((elements, tile.shape, tile.place, op.role), tile)
        if earlier is not tile:
            repeats[tile] = earlier
    substitute(block, repeats)


class _Input(NamedTuple):
    """A value that a slice is made from, and the axis along which it is sliced too. None means all of it."""

    value: Value
    axis: int | None


def _inputs(members: set[Op], tile: Value, axis: int) -> list[_Input] | None:
    """Returns what a slice of the tile is made from, or None if it can only be cut out of the whole.

    Only ops among `members` are redone.
    """
    op = tile.source
    is_pointwise = KINDS[op.kind].elementwise or op.kind in ("convert", "unpack", "look_up", "read", "stripes", *VIEWS)
    if tile.in_scratchpad or not is_pointwise or op not in members or "offsets" in op.attrs:
        return None
    if op.kind == "transpose":
        return [_Input(op.args[0], 1 - axis)]
    if op.kind == "reshape":
        return [_Input(op.args[0], op.args[0].shape.index(tile.size))]
    if op.kind == "look_up":
        return [_Input(op.args[0], axis), _Input(op.args[1], None)]
    inputs = []
    for arg in op.args:
        is_broadcast = not arg.shape or arg.shape[axis] == 1
        inputs.append(_Input(arg, None if is_broadcast else axis))
    return inputs


def _cut_from(members: set[Op], operand: Value, axis: int) -> set[Value]:
    """Returns the tiles out of which slices must be cut, to make a slice of this operand."""
    found, seen = set(), set()
    pending = [_Input(operand, axis)]
    while pending:
        each = pending.pop()
        if each.axis is None or each in seen:
            continue
        seen.add(each)
        inputs = _inputs(members, each.value, each.axis)
        if inputs is None:
            found.add(each.value)
        else:
            pending += inputs
    return found


def _is_needed_whole(product: Op, uses: Mapping[Value, list[Op]]) -> bool:
    """Whether vector work uses the left operand too. Slices of it would then only be made a second time."""
    return any(KINDS[user.kind].unit == "vector" for user in uses[product.args[product.left]])


def _can_prepare_ahead(members: set[Op], product: Op, late: set[Value]) -> bool:
    """Whether the left operand is made from shared memory, and from no tile in registers that comes `late`.

    A tile is late if it depends on an earlier step, or on a product of this one.
    """
    operand, depth_axis = product.args[product.left], 1 - product.left
    sources = _cut_from(members, operand, depth_axis)
    fetched = {tile for tile in sources if tile.in_scratchpad and tile is not operand}
    return bool(fetched) and late.isdisjoint(sources - fetched)


def _sliced(members: set[Op], product: Op, count: int, matrix: MatrixInstruction) -> list[Op]:
    """Returns the ops that replace a product: for each slice of its depth, the operands' and a product of those."""
    a, b, *onto = product.args
    depth, step = a.shape[1], matrix.depth(a.dtype)
    width = step * cdiv(depth, step * count)
    build = Builder([], product.position, product.role)

    @memoised
    def part(value: Value, axis: int | None, start: int) -> Value:
        """Returns the slice of a value that begins at `start`, after adding the ops that make it."""
        if axis is None:
            return value
        piece = value.like()
        piece.shape = (*value.shape[:axis], min(width, depth - start), *value.shape[axis + 1 :])
        inputs = _inputs(members, value, axis)
        repeat = value.source.attrs.get("repeat")
        if inputs is None:
            op = build.op("slice", [value], [piece], axis=axis, start=start)
            if value.in_scratchpad:
                piece.place = value.scratch.sliced(value.shape, axis, start)
        elif repeat and repeat.axis == axis:
            op = build.op(value.kind, value.source.args, [piece], repeat=repeat._replace(skipped=start))
        else:
            op = build.op(value.kind, [part(each.value, each.axis, start) for each in inputs], [piece])
            op.attrs.update(value.source.attrs)
            op.position = value.source.position
        op.attrs["ahead"] = True
        return piece

    for start in range(0, depth, width):
        is_last = start + width >= depth
        result = product.result if is_last else product.result.like()
        build.op("dot", [part(a, 1, start), part(b, 0, start), *onto], [result], **product.attrs)
        onto = [result]
    return build.ops
