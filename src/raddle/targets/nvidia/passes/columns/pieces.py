"""Cuts each work item into several, which have a piece each of its widest tiles.

A sum of 128 x 512 is as large as all of a multiprocessor's registers, so no roles can hold it. But if its columns are
independent, or its rows, each piece of them can be a work item of its own. All the pieces repeat the common work.

It assumes a simplified program.
It guarantees the same results. The products keep their order, and the pieces of an item are neighbouring items.

    parallel m, n  with i, j                parallel m, 2 * n  with i, number
                                              j = number // 2;  first = number % 2 * 256
      y = dot a, (load b[.., 512] j)    =>    y = dot a, (load b[.., 256] j + first)
"""

from collections.abc import Iterator

from raddle.analysis.nesting import nesting
from raddle.analysis.typical import TYPICAL_TRIPS
from raddle.ir.build import Builder
from raddle.ir.core import Block, Program, Value
from raddle.ir.edit import rebuild, substitute
from raddle.ir.facts import Fact
from raddle.ir.limits import MAX_ITEMS
from raddle.ir.types import int32
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.accesses import revisited_arrays
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.passes.columns.cutting import Part, cut
from raddle.targets.nvidia.passes.columns.group import Group, Uncuttable, widest_group
from raddle.targets.nvidia.wgmma import WGMMA
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.SIMPLE], before=[Fact.ORIENTED], gives=[], decides=["pieces"])
def split_items(program: Program, schedule: Schedule, target: Target) -> None:
    """Cuts each work item into as many pieces as the schedule asks for."""
    schedule.pieces = schedule.pieces or 1
    if schedule.pieces == 1:
        return
    group = group_for_pieces(program, schedule.pieces)
    width = group.width // schedule.pieces
    piece = _number_pieces(program, schedule.pieces)
    _store_once(program, group, piece)

    build = Builder([], program.items.position)
    first = build("mul", piece, width)
    after_piece = program.items.body.ops.index(piece.source) + 1
    program.items.body.ops[after_piece:after_piece] = build.ops
    cut(program, group, [Part(None, first, width)])


def group_for_pieces(program: Program, count: int) -> Group:
    """Returns the tiles to cut into so many pieces: by their columns or their rows, whichever repeats less work.

    It raises `Uncuttable` if neither are independent.
    """
    _check_order_is_free(program)
    groups, errors = [], []
    for by_rows in False, True:
        try:
            group = widest_group(program, by_rows=by_rows, shares_loads=False)
            _check_independent(group, count)
            groups.append(group)
        except Uncuttable as error:
            errors.append(error)
    if not groups:
        raise errors[0]
    return min(groups, key=lambda group: (sum(_repeated_work(program, group)), -group.width))


def _check_order_is_free(program: Program) -> None:
    """Refuses a work item that prints, or that touches an element twice. Its pieces may run in any order."""
    revisited = revisited_arrays(program)
    for op in program.find("store", "record"):
        if op.kind == "record" or op.attrs["window"].array in revisited:
            raise Uncuttable("a work item cannot be cut into pieces, since this must keep its order", op.position)


def _check_independent(group: Group, count: int) -> None:
    """Refuses a group whose pieces would differ in size, or would need something of each other."""
    needing_all = [*group.joins, *(tile.source for tile, _ in group.sliced)]
    if needing_all:
        op = min(needing_all, key=lambda op: (op.position.line, op.kind))
        raise Uncuttable(f"a work item cannot be cut into pieces, since this {op.kind} needs them all", op.position)
    step = WGMMA.rows * count
    if group.width % step:
        reason = f"a tile is cut into {count} pieces only along a multiple of {step}, and this has {group.width}"
        raise Uncuttable(reason, group.position)


def _repeated_work(program: Program, group: Group) -> Iterator[int]:
    """Yields the multiply-adds, in a typical item, of each product that every piece would compute whole."""
    for op, around in nesting(program.body):
        if op.kind == "dot" and not group.cuts(op):
            loops = sum(1 for outer in around if outer.kind == "for")
            yield op.result.size * op.args[0].shape[1] * TYPICAL_TRIPS**loops


def _number_pieces(program: Program, count: int) -> Value:
    """Makes the last axis of the work items count their pieces, and returns the number of a piece in its item."""
    items = program.items
    build = Builder([], items.position)
    # The launch refuses more than its limit, and this keeps such a number from overflowing first.
    extent = build("minimum", build("maximum", items.args[-1], 0), MAX_ITEMS // count + 1)
    items.args[-1] = build("mul", extent, count)
    program.body.ops[-1:-1] = build.ops

    build = Builder([], items.position)
    number = Value(int32, name="piece", op=items)
    index = build("floordiv", number, count)
    index.name = items.body.params[-1].name
    substitute(items.body, {items.body.params[-1]: index})
    items.body.params[-1] = number
    piece = build("mod", number, count)
    items.body.ops[:0] = build.ops
    return piece


def _store_once(program: Program, group: Group, piece: Value) -> None:
    """Leaves the stores of the common work to each item's first piece."""
    for op, build in rebuild(program.body):
        if op.kind == "store" and op not in group.stores:
            build.role = None  # the store keeps its pin
            build.op("if", [build("eq", piece, 0)], [], [Block(ops=[op]), Block()])
        else:
            build.ops.append(op)
