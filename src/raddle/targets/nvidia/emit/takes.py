"""Moves of a tile's elements to other positions: by shuffles within each warp, or as shared memory is read."""

from collections import defaultdict
from collections.abc import Sequence

from raddle.analysis.tables import by_axis, formula_of
from raddle.ir.attributes import Offsets
from raddle.ir.core import Op
from raddle.targets.emit.text import c_literal
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.runs import decoded, stored_type
from raddle.targets.nvidia.emit.writer import Writer, all_of, c_type
from raddle.targets.nvidia.shuffling import Fetch, LaneBit, moves_of, shuffles_in


def take(w: Writer, op: Op) -> None:
    """Writes a take between two tiles in registers. Each shuffle is done once, however many registers it fills."""
    (source,), tile = op.args, op.result
    moves, array, declared = moves_of(op), ThreadArray(tile), c_type(tile.dtype)
    assert moves is not None, "`place` leaves only the takes that warps can do"

    def held(fetch: Fetch) -> str:
        return w.element(source, *map(str, fetch.register))

    shuffles = {fetch: number for number, fetch in enumerate(shuffles_in(moves))}
    shuffled, taken = w.fresh("shuffled"), w.fresh("taken")
    if shuffles:
        calls = [f"({declared})__shfl_sync(~0u, {held(fetch)}, {_lane(fetch.lane)})" for fetch in shuffles]
        w.line(f"const {declared} {shuffled}[] = {{{', '.join(calls)}}};")

    elements = []
    for choices in moves.values():
        text = c_literal(0, tile.dtype)
        for number, (lanes, fetch) in enumerate(choices):
            fetched = f"{shuffled}[{shuffles[fetch]}]" if fetch in shuffles else held(fetch)
            text = f"select({lanes:#x}u >> lane & 1, {fetched}, {text})" if number else fetched
        elements.append(text)
    w.line(f"const {declared} {taken}[] = {{{', '.join(elements)}}};")
    w.define(tile, lambda *index: f"{taken}[({array.row_of(index[:-1])}) * {array.columns} + {index[-1]}]")


def _lane(bits: Sequence[LaneBit]) -> str:
    """Returns the number of the lane to read from."""
    masks: defaultdict[int, int] = defaultdict(int)  # of the result's bits, by how far they move up
    for bit, (own, _) in enumerate(bits):
        if own is not None:
            masks[bit - own] |= 1 << bit
    parts = [f"(lane {'<<' if shift >= 0 else '>>'} {abs(shift)} & {mask})" for shift, mask in masks.items()]
    flips = sum(1 << bit for bit, (_, is_flipped) in enumerate(bits) if is_flipped)
    return " ^ ".join([*parts, str(flips)])


def read(w: Writer, op: Op) -> None:
    """Writes a read of shared memory that takes each element from the place that the op's offsets give."""
    (shared,), tile, offsets = op.args, op.result, op.attrs["offsets"]
    tables = by_axis(offsets, shared.shape)

    def element(*index: str) -> str:
        place = w.coordinates(tile, *index)
        if tables is None:
            number, columns = f"(u32){_sum(w, offsets, place)}", shared.shape[1]
            coordinates = [f"{number} / {columns}", f"{number} % {columns}"]
        else:
            coordinates = [_sum(w, each, place) for each in tables]
        reference = w.shared_reference(shared, stored_type(tile.dtype), coordinates)
        return f"({all_of(w.inside(tile, *index))} ? {decoded(reference, tile.dtype)} : {c_literal(0, tile.dtype)})"

    w.define(tile, element)


def _sum(w: Writer, tables: Offsets, place: Sequence[str]) -> str:
    """Returns the sum of each table's entry for the coordinate along its axis."""
    return f"({' + '.join(_entry(w, table, at) for table, at in zip(tables, place))})"


def _entry(w: Writer, table: tuple[int, ...], at: str) -> str:
    """Returns an entry of a table: by a formula if there is one, and otherwise from an array of constants."""
    formula = formula_of(table)
    if formula is None:
        entries = f"[] = {{{', '.join(str(max(entry, 0)) for entry in table)}}};"
        name = next((name for name, text in w.helpers.items() if text.endswith(entries)), None) or w.fresh("offsets")
        w.helpers[name] = f"__device__ const int {name}{entries}"
        return f"{name}[{at}]"
    terms = [str(formula.first)]
    for unit, size, stride in formula.terms:
        digit = f"(u32){at} / {unit}" + (f" % {size}" if size else "")
        terms.append(f"(int)({digit}) * {stride}")
    return " + ".join(terms)
