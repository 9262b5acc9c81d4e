"""Facts about values that several passes ask for."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from raddle.ir.chains import memoised
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import carried
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import MAX_SIZE

_CHEAP = {
    "arange",
    "convert",
    *VIEWS,
    *(kind for kind, row in KINDS.items() if row.elementwise and row.unit == "vector"),
}
_LONGEST_CHEAP = 32  # ops in a chain that each user redoes


def nesting(block: Block, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Every op, with the loops and branches around it inside `block`."""
    for op in block.ops:
        yield op, around
        for inner in op.blocks:
            yield from nesting(inner, (*around, op))


def in_loops(block: Block) -> dict[Op, None]:
    """The ops inside a `for`, in order."""
    return {op: None for op, around in nesting(block) if any(outer.kind == "for" for outer in around)}


def is_innermost(loop: Op) -> bool:
    """Loops inside it that hold only scalars do not count."""
    return not any(op.kind == "for" and any(inner.role for inner in op.walk()) for op in loop.body.walk())


def controls(op: Op) -> list[Value]:
    """The values that decide how often a loop or branch runs."""
    return {"for": op.args[:2], "if": op.args, "while": op.results[:1]}.get(op.kind, [])


def dependents(block: Block, seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and every value that may differ when one of them does."""
    found, count = set(seeds), -1
    while count != len(found):
        count = len(found)
        for op in block.walk():
            if not op.blocks and not found.isdisjoint(op.args):
                found.update(op.results)
            if op.kind == "for" and op.args[0] in found:
                found.add(op.body.params[0])
            for same, sources in carried(op):
                if not found.isdisjoint(sources):
                    found.update(same)
                elif not found.isdisjoint(controls(op)):
                    found.add(same[0])
    return found


def connected(links: Iterable[Iterable[Value]]) -> list[set[Value]]:
    """The sets of values that these links join."""
    groups: dict[Value, set[Value]] = {}
    for link in links:
        if parts := sorted((groups.setdefault(value, {value}) for value in link), key=len):
            for part in (part for part in parts if part is not parts[-1]):
                parts[-1].update(part)
                groups.update(dict.fromkeys(part, parts[-1]))
    return list({id(group): group for group in groups.values()}.values())


def computed_by_math(program: Program) -> set[Value]:
    """Tiles, and the scalars that another role could not recompute: those that come from a tile or a written array."""
    written = program.written
    tiles = [value for op in program.body.walk() for value in op.defined() if value.shape]
    fresh = [op.result for op in program.find("load") if op.attrs["window"].array in written]
    return dependents(program.body, tiles + fresh)


def ancestors(block: Block, seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and every value that flows into one of them."""
    flows = {value: sources for op in block.walk() for same, sources in carried(op) for value in same}
    found, work = set(), list(seeds)
    while work:
        if (value := work.pop()) not in found:
            found.add(value)
            work += value.source.args if value.op and not value.source.blocks else flows.get(value, ())
    return found


def sent_scalars(program: Program) -> Iterator[tuple[Value, Value]]:
    """Once the roles are split: each scalar that one puts in a channel, with each that another may get for it."""
    for put, get in itertools.product(program.find("put"), program.find("get")):
        if put.args[0].source.attrs["channel"] is get.args[0].source.attrs["channel"]:
            yield from zip(put.args[1:], get.results)


def operand_chains(block: Block) -> set[Value]:
    """The operands that no other product feeds, and the tiles that they are made from."""
    fed = dependents(block, (op.result for op in block.walk() if op.kind == "dot"))
    operands = [value for op in block.walk() if op.kind == "dot" for value in op.args[:2] if value not in fed]
    return {value for value in ancestors(block, operands) if value.shape}


def index_tiles(block: Block) -> set[Value]:
    """Tiles that are cheap functions of coordinates and scalars, which each user can recompute."""
    depths: dict[Value, int] = {}
    for op in block.walk():
        if op.results and op.results[0].shape and op.kind in _CHEAP:
            depth = 1 + max([depths.get(arg, _LONGEST_CHEAP) for arg in op.args if arg.shape], default=0)
            if depth <= _LONGEST_CHEAP:
                depths[op.result] = depth
    return set(depths)


def literal_of(value: Value) -> Any:
    """The number in every element, if this is a literal or a view of one; or None."""
    while value.kind in VIEWS:
        value = value.source.args[0]
    return value.literal


def is_zero(value: Value) -> bool:
    return bool(literal_of(value) == 0)


def is_read(tile: Value) -> bool:
    """Whether it comes straight from the scratchpad, but for its type."""
    return tile.kind == "read" or (tile.kind == "convert" and tile.source.args[0].kind == "read")


def viewed(value: Value) -> Value:
    """The tile of which this is a transpose or a slice, or itself."""
    while value.kind in ("transpose", "slice"):
        value = value.source.args[0]
    return value


def _is_index(value: Value, kind: str) -> bool:
    return value.kind == kind and value in (value.source.body.params[:1] if kind == "for" else value.source.body.params)


def factor(value: Value) -> int:
    """A number that divides this integer scalar; 0 if the scalar is 0."""
    assumed: dict[Value, int] = {}  # of carried values, lowered until it holds for all that flows into them

    def rule(value: Value) -> int:
        if value.literal is not None:
            return abs(int(value.literal))
        if _is_index(value, "for"):
            return math.gcd(of(value.source.args[0]), value.source.attrs["step"], 1 << 32)
        if value.kind in ("for", "if"):
            return assumed.setdefault(value, 0)
        if value.kind == "mul":
            return math.gcd(math.prod(map(of, value.source.args)), 1 << 32)
        if value.kind in ("add", "sub", "neg", "maximum", "minimum", "mod", "where"):
            return math.gcd(*map(of, value.source.args[-2:]))
        return 1

    while True:
        of = memoised(rule)
        before, result = dict(assumed), of(value)
        for each in list(assumed):
            sources = next(sources for same, sources in carried(each.source) if each in same)
            assumed[each] = math.gcd(assumed[each], *map(of, sources), 1 << 32)
        if assumed == before:
            return result


def never_negative(value: Value, program: Program) -> bool:
    """Whether this integer scalar is at least 0, unless its arithmetic overflows."""
    sizes = {size for array in program.arrays for size in array.sizes}

    @memoised
    def holds(value: Value) -> bool:
        if value.literal is not None:
            return bool(value.literal >= 0)
        if _is_index(value, "for"):
            (start, stop), rising = value.source.args[:2], value.source.attrs["step"] > 0
            return holds(start) if rising else holds(stop) or bool(stop.literal == -1)
        if value.kind in ("add", "mul", "floordiv", "minimum", "where"):
            return all(map(holds, value.source.args[-2:]))
        if value.kind in ("maximum", "mod"):
            return any(map(holds, value.source.args[value.kind == "mod" :]))
        return value in sizes or _is_index(value, "parallel")

    return holds(value)


def may_wrap(loop: Op, program: Program) -> bool:
    """Whether the step that takes its index beyond the end might pass 32 bits."""
    step, sizes = loop.attrs["step"], {size for array in program.arrays for size in array.sizes}

    @memoised
    def is_safe(stop: Value) -> bool:
        if stop.literal is not None:
            return abs(int(stop.literal) + step) < 2**31
        if stop.kind == "minimum" and step > 0:
            return any(map(is_safe, stop.source.args))
        return stop in sizes and step <= 2**31 - MAX_SIZE

    return abs(step) > 1 and not is_safe(loop.args[1])


def advance(value: Value, loop: Op) -> int | None:
    """How much this integer scalar grows with each step of the loop, if by a constant."""
    inside = set(loop.walk())

    @memoised
    def of(value: Value) -> int | None:
        if value.op not in inside:
            return 0
        if value is loop.body.params[0]:
            return loop.attrs["step"]
        if value.kind not in ("add", "sub", "mul", "floordiv", "neg"):
            return None
        a, b = value.source.args[0], value.source.args[-1]
        if (da := of(a)) is None or (db := of(b)) is None:
            return None
        if value.kind == "neg":
            return -da
        if value.kind == "floordiv":
            return 0 if da == db == 0 else da // int(b.literal) if b.literal and da % int(b.literal) == 0 else None
        if value.kind != "mul":
            return da + db if value.kind == "add" else da - db
        if a.literal is not None or b.literal is not None:
            return da * int(b.literal) if a.literal is None else db * int(a.literal)
        return 0 if da == db == 0 else None

    return of(value)


def clipping_obstacle(op: Op, program: Program) -> str | None:
    """Why the copy engine cannot end this load or store at its `stop`, if it has one."""
    window = op.attrs["window"]
    if not window.clipped:
        return None
    if len(window.clipped) > 1 or window.array.storage().inner in window.clipped:
        return "the copy engine clips at one `stop`, and not along the contiguous axis"
    if not never_negative(window.starts(op)[window.clipped[0]], program):
        return "a span with a `stop` may start below 0; write max(start, 0) where the start comes from"
    return None


def copy_engine_obstacle(op: Op, program: Program) -> str | None:
    """Why the copy engine (TMA) cannot do this load or store of a tile, if it cannot."""
    window = op.attrs["window"]
    array, storage = window.array, window.array.storage()
    if op.kind == "load" and (obstacle := clipping_obstacle(op, program)):
        return obstacle
    if len(array.sizes) > 5:
        return f"{array.name} has more than 5 axes"
    if storage.inner is None or storage.inner not in window.axes:
        return f"no axis of the tile is contiguous in {array.name}"
    if len(window.axes) == 1 and window.shape[0] > 256:
        return "the tile has one axis, of more than 256 elements"
    if not storage.aligned:
        return f"the rows of {array.name} do not all start on 16-byte boundaries, in rising order"
    if op.kind == "store" and not array.storage("ends_aligned").ends_aligned:
        return f"the copy engine would write past the ends of the rows of {array.name}, up to a 16-byte boundary"
    if factor(window.starts(op)[storage.inner]) * array.dtype.itemsize % 16:
        return f"the tile may start off a 16-byte boundary along axis {storage.inner} of {array.name}"
    return None
