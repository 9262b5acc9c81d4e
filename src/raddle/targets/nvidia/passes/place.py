"""Gives every tile a place: a layout in its role's registers, or one in the scratchpad.

Tiles that meet in an op must agree on which of their axes goes across. Those connected to a product take the
accumulator's layout, and any other connected set a plain one that suits its loads and stores. A tile that cannot
agree, or that the matrix unit must read from the scratchpad, is stashed there.

    w = convert x               w = convert x           (registers)
    y = dot a, w        =>      t = stash w             (scratchpad)
                                y = dot a, t            (accumulator)
"""

from collections import defaultdict
from dataclasses import replace

from raddle.analysis.integers import never_negative
from raddle.analysis.values import viewed
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Program, Role, Value
from raddle.ir.edit import rebuild, remove_dead, substitute, users
from raddle.ir.facts import Fact
from raddle.ir.layouts import BY_COLUMNS, BY_ROWS, STAGED_COLUMNS, WARP_ROWS, AxisLayout, Digit, Registers, Scratch
from raddle.ir.ops import KINDS, REDUCTIONS, VIEWS
from raddle.ir.types import FLOATS, HALVES, QUARTERS, cdiv, float32, round_up
from raddle.passes.manager import compiler_pass
from raddle.passes.roles.cross import uses_by
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import clipping_obstacle, copy_engine_obstacle
from raddle.targets.nvidia.wgmma import WGMMA
from raddle.targets.target import Target

DEPTH_STEP = 16  # the matrix unit contracts this many elements at a time
_WORTH_TURNING = 8192  # elements
_WIDEST_SUMS = 128  # columns that a warp stages at once


@compiler_pass(needs=[Fact.WARPS, Fact.CROSSINGS], gives=[Fact.PLACES])
def place(program: Program, schedule: Schedule, target: Target) -> None:
    body = program.items.body
    _cross_memories(body)
    axes = _Axes()
    axes.connect(body)
    axes.turn_stores(body)
    axes.assign(body)
    _reduce_across_warps(body)
    _scan_within_warps(body)
    _pack_operands(body)
    _share_stashes(body)
    _hoist_stashes(body)
    _stash_at_once(body)
    _lay_out_scratchpad(body)
    for op in program.find("store"):
        starts = op.attrs["window"].starts(op)
        op.attrs["bulk"] = _can_stage(op, program)
        op.attrs["guarded"] = bool(clipping_obstacle(op, program)) or not all(
            never_negative(x, program) for x in starts
        )


def _in_scratchpad(value: Value) -> bool:
    origin = viewed(value)
    return origin.kind == "stash" or bool(origin.role and origin.role.fetches)


def _stash(build: Builder, value: Value) -> Value:
    stashed = build.value("stash", [value], value.dtype, value.shape)
    stashed.name = value.name
    return stashed


def _read(build: Builder, value: Value) -> Value:
    return build.value("read", [value], value.dtype, value.shape)


def _cross_memories(block: Block) -> None:
    """Only a product's operands are used in the scratchpad, and the matrix unit's right one must be there."""

    def in_registers(build: Builder, value: Value) -> Value:
        return _read(build, value) if _in_scratchpad(value) else value

    old, block.ops = block.ops, []
    for op in old:
        build = Builder(block.ops, op.position, op.role)
        for inner in op.blocks:
            _cross_memories(inner)
        if op.kind == "dot":
            (rows, depth), columns = op.args[0].shape, op.result.shape[1]
            if depth % DEPTH_STEP:
                depth = round_up(depth, DEPTH_STEP)
                for i, shape in enumerate([(rows, depth), (depth, columns)]):
                    op.args[i] = build.value("pad", [in_registers(build, op.args[i])], op.args[i].dtype, shape)
            if not _in_scratchpad(op.args[1 - op.left]):
                op.args[1 - op.left] = _stash(build, op.args[1 - op.left])
            if op.args[0].dtype in QUARTERS and viewed(op.args[0]).kind == "stash":  # it may lie either way
                op.args[0] = _read(build, op.args[0])
            op.args[2:] = [in_registers(build, onto) for onto in op.args[2:]]
        elif op.kind == "slice":  # its elements change threads
            whole = op.args[0] if _in_scratchpad(op.args[0]) else _stash(build, op.args[0])
            part = build.value("slice", [whole], op.result.dtype, op.result.shape, **op.attrs)
            op.kind, op.args, op.attrs = "read", [part], {}
        elif op.kind != "transpose":
            fetched: dict[object, Value] = {}
            for values, i, role in uses_by(op):
                ops = next((inner.ops for inner in op.blocks if inner.yields is values), block.ops)
                if (key := (id(values), values[i], role)) not in fetched:
                    fetched[key] = in_registers(Builder(ops, op.position, role), values[i])
                values[i] = fetched[key]
        block.ops.append(op)


class _Axes:
    """Sets of connected tiles, each tile flipped or not relative to its set's first."""

    def __init__(self) -> None:
        self.accumulators: defaultdict[Role | None, Value] = defaultdict(lambda: Value(float32, (2, 2)))
        self.links: dict[Value, tuple[Value, bool]] = {}

    def find(self, value: Value) -> tuple[Value, bool]:
        root, flipped = value, False
        while root in self.links:
            root, step = self.links[root]
            flipped ^= step
        if root is not value:
            self.links[value] = root, flipped
        return root, flipped

    def tie(self, a: Value, b: Value, flipped: bool = False) -> bool:
        """Connects two tiles, unless they are connected already, the other way round."""
        if a.size == 1 or b.size == 1:
            return True
        (first, first_flipped), (second, second_flipped) = self.find(a), self.find(b)
        flipped ^= first_flipped ^ second_flipped
        if first is second:
            return not flipped
        if second in self.accumulators.values():
            first, second = second, first
        self.links[second] = first, flipped
        return True

    def fit(self, build: Builder, value: Value, to: Value, flipped: bool = False) -> Value:
        if not self.tie(value, to, flipped):
            value = _read(build, _stash(build, value))
            self.tie(value, to, flipped)
        return value

    def connect(self, block: Block) -> None:
        old, block.ops = block.ops, []
        for op in old:
            build = Builder(block.ops, op.position, op.role)
            if op.blocks:
                for initial, param, result in zip(op.args[2:], op.body.params[1:], op.results):
                    self.tie(initial, param)
                    self.tie(param, result)
                for inner in op.blocks:
                    self.connect(inner)
                    inner.yields = [
                        self.fit(Builder(inner.ops, op.position, result.role), value, result)
                        for value, result in zip(inner.yields, op.results)
                    ]
            elif op.kind == "dot":
                self.tie(self.accumulators[op.role], op.result, bool(op.left))
                op.args[2:] = [self.fit(build, onto, op.result) for onto in op.args[2:]]
                if not _in_scratchpad(left := op.args[op.left]) and not self.tie(left, op.result):
                    op.args[op.left] = (
                        self.fit(build, left, op.result) if left.dtype in QUARTERS else _stash(build, left)
                    )
            elif KINDS[op.kind].meaning and not _in_scratchpad(op.result):
                if op.kind == "invert_blocks":
                    self.tie(self.accumulators[op.role], op.result)
                op.args = [self.fit(build, arg, op.result, _turns(op)) for arg in op.args]
            block.ops.append(op)

    def turn_stores(self, body: Block) -> None:
        """A tile that is loaded along one axis and stored along the other goes by way of the scratchpad."""
        loaded = defaultdict(set)
        for op in body.walk():
            if op.kind == "load" and min((1, 1, *op.result.shape)[-2:]) > 1 and not _in_scratchpad(op.result):
                root, flipped = self.find(op.result)
                loaded[root, op.result.size].add(flipped ^ bool(_lies_by_columns(op)))
        for op, build in rebuild(body):
            if op.kind == "store" and op.args[0].size >= _WORTH_TURNING:
                root, flipped = self.find(tile := op.args[0])
                opposite = loaded[root, tile.size] == {not flipped ^ bool(_lies_by_columns(op))}
                if opposite and root not in self.accumulators.values():
                    op.args[0] = _read(build, _stash(build, tile))
            build.ops.append(op)

    def assign(self, body: Block) -> None:
        members: defaultdict[Value, list[Value]] = defaultdict(list)
        accesses: defaultdict[Value, list[tuple[Value, bool]]] = defaultdict(list)
        for op in body.walk():
            for value in op.defined():
                if value.shape and not _in_scratchpad(value):
                    members[self.find(value)[0]].append(value)
            if op.kind in ("load", "store", "read"):
                tile = op.args[0] if op.kind == "store" else op.result
                if (by_columns := _lies_by_columns(op)) is not None:
                    accesses[self.find(tile)[0]].append((tile, by_columns))
        for root, tiles in members.items():
            role = tiles[0].role
            assert role is not None
            multiplied = root is self.accumulators[role]
            layout = WGMMA.result_layout(role.warps) if multiplied else self._plain(tiles, accesses[root], role.warps)
            for tile in tiles:
                tile.place = layout.transposed() if self.find(tile)[1] else layout

    def _plain(self, tiles: list[Value], accesses: list[tuple[Value, bool]], warps: int) -> Registers:
        """Neighbouring lanes take neighbouring 16-byte runs of the largest tile that is loaded or stored."""
        largest = max(tiles, key=lambda tile: tile.size)
        main, by_columns = max(accesses, key=lambda pair: pair[0].size, default=(largest, False))
        axis = 0 if by_columns else max(range(len(main.shape)), key=lambda axis: (main.shape[axis] > 1, axis))
        flipped = (axis != len(main.shape) - 1) ^ self.find(main)[1]
        sizes = [
            Registers((), order=BY_COLUMNS if flipped ^ self.find(tile)[1] else BY_ROWS).extents(tile.shape)
            for tile in tiles
        ]
        down, across = map(max, zip(*sizes))
        run = min(8, 16 // min((tile.dtype.itemsize for tile, _ in accesses if tile.size == main.size), default=4))
        while run > 1 and (across % run or down * across < run * 32 * warps):
            run //= 2
        lanes = min(32, 1 << (cdiv(across, run) - 1).bit_length())
        stacked = max(n for n in range(1, warps + 1) if warps % n == 0 and n <= cdiv(down, 32 // lanes))
        return Registers(
            (
                AxisLayout.of(Digit(32 // lanes, "lane", lanes), Digit(stacked, "warp", warps // stacked)),
                AxisLayout.of(Digit(run, "register"), Digit(lanes, "lane"), Digit(warps // stacked, "warp")),
            ),
            order=BY_COLUMNS if flipped else BY_ROWS,
        )


def _lies_by_columns(op: Op) -> bool | None:
    """Whether the first axis of the tile that this op moves is the contiguous one; None if it came from no array."""
    if op.kind in ("read", "transpose"):
        found = _lies_by_columns(op.args[0].source)
        return found if found is None else found ^ (op.kind == "transpose")
    if (window := op.attrs.get("window")) is None:
        return None
    return min((1, 1, *window.shape)[-2:]) > 1 and window.array.storage().inner == window.axes[0]


def _turns(op: Op) -> bool:
    """Whether the op moves the last axis of its operand to another position."""
    if op.kind == "reshape":
        return op.result.size > 1 and (op.args[0].shape[-1] > 1) != (op.result.shape[-1] > 1)
    return op.kind == "transpose"


def with_spread(like: Value, axis: int, extent: int, spread: AxisLayout) -> Value:
    """A tile like this one but for the extent and the layout of one axis."""
    layout = like.registers
    layout = layout.with_axis(like.shape, axis, spread)
    return Value(like.dtype, (*like.shape[:axis], extent, *like.shape[axis + 1 :]), like.name, layout)


def _reduce_across_warps(body: Block) -> None:
    """Each warp reduces its part; the parts meet in the scratchpad, and every thread reads them all."""
    for op, build in rebuild(body):
        if op.kind in REDUCTIONS:
            (tile,), axis = op.args, op.attrs["axis"]
            spread = tile.registers.spread(tile.shape, axis)
            if spread.warps > 1:
                parts = with_spread(tile, axis, spread.warps, AxisLayout.of(*spread.digits_at("warp")))
                build.op(op.kind, [tile], [parts], axis=axis)
                op.args = build.op(
                    "read", [_stash(build, parts)], [with_spread(tile, axis, spread.warps, AxisLayout())]
                ).results[:]
        build.ops.append(op)


def _scan_within_warps(body: Block) -> None:
    """If warps share the axis of a running sum, each takes the whole of it, by way of the scratchpad."""
    for op, build in rebuild(body):
        if op.kind == "cumsum":
            (tile,), axis = op.args, op.attrs["axis"]
            spread = tile.registers.spread(tile.shape, axis)
            if spread.warps > 1 and tile.shape[axis] > 1:
                whole = with_spread(tile, axis, tile.shape[axis], spread.within_a_warp())
                whole.place = replace(whole.registers, of_matrix_unit=tile.registers.of_matrix_unit)
                build.op("read", [_stash(build, tile)], [whole])
                sums = build.op("cumsum", [whole], [whole.like()], axis=axis).result
                op.kind, op.args, op.attrs = "read", [_stash(build, sums)], {}
        build.ops.append(op)


def _pack_operands(body: Block) -> None:
    for op, build in rebuild(body):
        if op.kind == "dot" and (left := op.args[0]).dtype in QUARTERS and not _in_scratchpad(left):
            packed = Value(
                left.dtype,
                left.shape,
                left.name,
                replace(WGMMA.left_layout(left.dtype, left.registers.outermost.warps), order=left.registers.order),
            )
            floats = left.kind == "convert" and left.source.args[0].dtype in FLOATS
            op.args[0] = build.op("make_operand", left.source.args if floats else [left], [packed]).result
        build.ops.append(op)


def _share_stashes(body: Block) -> None:
    """A block stashes a tile once, for it and its transposes."""
    replaced: dict[Value, Value] = {}
    for block in body.blocks():
        stashes: dict[tuple[Value, Role | None], tuple[Value, bool]] = {}
        for op in [op for op in block.ops if op.kind == "stash"]:
            tile, turned = op.args[0], False
            while tile.kind == "transpose":
                tile, turned = tile.source.args[0], not turned
            first, first_turned = stashes.setdefault((tile, op.role), (op.result, turned))
            if first_turned != turned:
                op.kind, op.args = "transpose", [first]
            elif first is not op.result:
                replaced[op.result] = first
    substitute(body, replaced)
    remove_dead(body)


def _hoist_stashes(body: Block) -> None:
    """A tile from outside a loop is stashed once."""
    for op, build in rebuild(body):
        if op.kind == "for":
            inside = {value for inner in op.walk() for value in inner.defined()}
            for inner in list(op.body.ops):
                free = inner.kind in (*VIEWS, "pad", "make_operand", "stash") and inside.isdisjoint(inner.args)
                if free and inner.result.shape and not _in_scratchpad(inner.args[0]):
                    op.body.ops.remove(inner)
                    build.ops.append(inner)
                    inside.remove(inner.result)
        build.ops.append(op)


def _stash_at_once(body: Block) -> None:
    """That frees the registers, and the other warps have written their parts by the time that they are needed."""
    for block in body.blocks():
        for stash in [op for op in block.ops if op.kind == "stash"]:
            chain = [stash]
            while (source := chain[0].args[0].op) in block.ops and source.kind == "transpose":
                chain.insert(0, source)
            if source in block.ops:
                block.ops = [op for op in block.ops if op not in chain]
                at = block.ops.index(source) + 1
                block.ops[at:at] = chain


def _lay_out_scratchpad(body: Block) -> None:
    uses = users(body)

    def padded(tile: Value) -> list[int]:
        """The matrix unit reads whole strips of a left operand. What it makes of the padding is never used."""
        shape = list(tile.shape)
        for user in uses[tile]:
            if user.kind == "transpose":
                shape = list(map(max, shape, padded(user.result)[::-1]))
            elif user.kind == "dot" and user.args[user.left] is tile:
                shape[user.left] = round_up(shape[user.left], user.result.registers.down.period)
        return shape

    operands = {viewed(arg) for op in body.walk() if op.kind == "dot" for arg in op.args[:2]}

    for op in body.walk():
        if op.kind == "transpose" and op.args[0].in_scratchpad:
            op.result.place = op.args[0].scratch.transposed()
        elif op.kind == "slice":
            op.result.place = op.args[0].scratch.sliced(op.result.shape, op.attrs["axis"], op.attrs["start"])
        elif op.kind in ("load", "stash") and _in_scratchpad(op.result):
            if op.kind == "load":
                window = op.attrs["window"]
                swizzled = len(window.axes) == 2
                flipped = swizzled and window.array.storage().inner == window.axes[0]
            else:
                swizzled = op.result in operands
                flipped = op.args[0].registers.flipped and len(op.result.shape) == 2
            layout, bare = (
                Scratch.holding(
                    tuple(shape), op.result.dtype.itemsize, order=BY_COLUMNS if flipped else BY_ROWS, swizzled=swizzled
                )
                for shape in (padded(op.result), op.result.shape)
            )
            op.result.place = replace(layout, spare_rows=layout.rows - bare.rows)


def _can_stage(op: Op, program: Program) -> bool:
    tile = op.args[0]
    if len(tile.shape) != 2 or "ordered" in op.attrs or not tile.registers.is_accumulator:
        return False
    rows, columns = tile.registers.extents(tile.shape)
    if "adds" in op.attrs:
        fits = columns % 8 == 0 and columns <= _WIDEST_SUMS and _lies_by_columns(op) == tile.registers.flipped
    else:
        fits = tile.dtype in HALVES and columns % STAGED_COLUMNS == 0
    return fits and rows % WARP_ROWS == 0 and copy_engine_obstacle(op, program) is None
