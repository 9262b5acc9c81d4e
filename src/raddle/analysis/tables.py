"""Formulas for the tables of a `take`, which are much cheaper than looking each offset up."""

from collections.abc import Sequence
from typing import NamedTuple

from raddle.ir.attributes import Offsets
from raddle.ir.offsets import ANY
from raddle.ir.types import Shape


class Term(NamedTuple):
    """`i // unit % size * stride`. The most significant term has no `size`."""

    unit: int
    size: int | None
    stride: int


class Formula(NamedTuple):
    """Entry `i` of a table is `first` plus the terms."""

    first: int
    terms: list[Term]


def formula_of(table: Sequence[int]) -> Formula | None:
    """The formula that gives the table, if there is one."""
    if ANY in table:
        return None
    terms, unit, rest = [], 1, list(table)
    while len(rest) > 1:
        stride = rest[1] - rest[0]
        size = next((i for i, entry in enumerate(rest) if entry != rest[0] + i * stride), len(rest))
        if any(entry != rest[i - i % size] + i % size * stride for i, entry in enumerate(rest)):
            return None
        if stride:
            terms.append(Term(unit, size if size < len(rest) else None, stride))
        unit, rest = unit * size, rest[::size]
    return Formula(table[0], terms)


def by_axis(offsets: Offsets, shape: Shape) -> list[Offsets] | None:
    """For each axis of an operand of this shape, the tables whose sums are an element's coordinate along that axis.

    It is None if there are no such tables, since the sums carry from one axis to the next.
    """
    found: list[Offsets] = []
    for extent in reversed(shape):
        found.insert(0, tuple(tuple(ANY if at == ANY else at % extent for at in table) for table in offsets))
        offsets = tuple(tuple(ANY if at == ANY else at // extent for at in table) for table in offsets)
        if sum(map(max, found[0])) >= extent:
            return None
    return found


def composed(inner: Offsets, outer: Offsets) -> Offsets | None:
    """The offsets of one take to a matrix that does the work of two in a row, if there are any."""
    coordinates = by_axis(outer, tuple(map(len, inner)))
    if coordinates is None or any(ANY in table for table in (*inner, *outer)):
        return None
    sums = [[0] * len(table) for table in coordinates[0]]
    for table, (down, across) in zip(inner, coordinates):
        # Looking up a sum must be the same as adding what is looked up.
        corner = down[0] + across[0]
        by_row = [table[row + across[0]] - table[corner] for row in down]
        by_column = [table[down[0] + column] for column in across]
        places = {
            (row + column, a + b) for row, a in set(zip(down, by_row)) for column, b in set(zip(across, by_column))
        }
        if any(table[place] != offset for place, offset in places):
            return None
        least = min(by_row)
        sums[0] = [total + offset - least for total, offset in zip(sums[0], by_row)]
        sums[1] = [total + offset + least for total, offset in zip(sums[1], by_column)]
    return tuple(map(tuple, sums))
