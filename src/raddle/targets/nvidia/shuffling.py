"""Works out whether a `take` can be done in registers, and how.

It follows every element: where each thread is to have it, and which thread has it now. If that is always one of the
same warp, and all the warps agree, then each register of the result is filled by moves and shuffles.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from raddle.ir.attributes import Offsets
from raddle.ir.core import Op
from raddle.ir.layouts import AxisLayout, Registers
from raddle.ir.offsets import ANY
from raddle.ir.types import Data, Shape
from raddle.machines.hopper import WARP_LANES

_LANE_BITS = WARP_LANES.bit_length() - 1
_MOST_SHUFFLES = 4  # for each element; with more, shared memory is cheaper
_IGNORED = -1


class LaneBit(NamedTuple):
    """One bit of the number of the lane to read from: a bit of the reader's own number or else 0, perhaps flipped."""

    own: int | None
    is_flipped: bool


OWN_LANE = tuple(LaneBit(bit, False) for bit in range(_LANE_BITS))


class Fetch(NamedTuple):
    """An element of the operand: which lane has it, and at what index of its array."""

    lane: tuple[LaneBit, ...]
    register: tuple[int, ...]


class Choice(NamedTuple):
    """Some lanes, as a mask, and what they take."""

    lanes: int
    fetch: Fetch


# For each index of a thread's array of the result, what the lanes take. It is nothing if they all ignore that element.
Moves = dict[tuple[int, ...], list[Choice]]


def moves_of(take: Op) -> Moves | None:
    """How the warps do this take between two tiles in registers, or None if it has to go through shared memory."""
    (source,), result = take.args, take.result
    assert take.role is not None
    return _moves(source.registers, source.shape, result.registers, take.attrs["offsets"], take.role.warps)


def shuffles_in(moves: Moves) -> list[Fetch]:
    """The distinct fetches that come from other lanes."""
    fetches = dict.fromkeys(choice.fetch for choices in moves.values() for choice in choices)
    return [fetch for fetch in fetches if fetch.lane != OWN_LANE]


@functools.lru_cache(maxsize=512)
def _moves(source: Registers, shape: Shape, target: Registers, offsets: Offsets, warps: int) -> Moves | None:
    """Does `moves_of`. The arrays here have an axis for the target's registers, one for warps, and one for lanes."""
    new_shape = tuple(map(len, offsets))
    indices = list(np.ndindex(target.counts(new_shape)))
    warp, lane = np.arange(warps)[:, None], np.arange(WARP_LANES)

    # The element of the operand that each register is to have.
    number, matters = np.zeros((len(indices), warps, WARP_LANES), int), np.ones((len(indices), warps, WARP_LANES), bool)
    for axis, table in enumerate(offsets):
        position = target.position(new_shape, axis)
        registers = np.array([index[position] for index in indices])[:, None, None]
        at = _coordinate(target.axes[position], registers, warp, lane) if len(table) > 1 else registers
        offset = np.append(table, ANY).take(at, mode="clip")  # padding is ignored too
        number, matters = number + np.maximum(offset, 0), matters & (offset != ANY)

    # Who has it. Where several lanes do, it is the one that is most like the reader.
    counts = source.counts(shape)
    from_lane, from_index = np.broadcast_to(lane, number.shape), [0 * number] * len(counts)
    for axis, at in enumerate(np.unravel_index(number, shape)):
        if shape[axis] == 1:
            continue
        position = source.position(shape, axis)
        layout = source.axes[position]
        from_index[position] = at // layout.period * layout.registers_per_period
        for digit, weight in layout.weighted():
            wanted = at // weight % digit.size
            if digit.level == "register":
                from_index[position] = from_index[position] + wanted * digit.stride
            elif digit.level == "lane":
                from_lane = from_lane + (wanted - lane // digit.stride % digit.size) * digit.stride
            elif (matters & (wanted != warp // digit.stride % digit.size)).any():
                return None

    holders = np.where(matters, np.ravel_multi_index(from_index, counts) * WARP_LANES + from_lane, _IGNORED)
    of_any_warp = holders.max(axis=1)
    if (matters & (holders != of_any_warp[:, None])).any():
        return None
    moves = {}
    for index, holder in zip(indices, of_any_warp):
        choices = _choices(holder, counts)
        if choices is None:
            return None
        moves[index] = choices
    return moves if len(shuffles_in(moves)) <= _MOST_SHUFFLES * max(len(indices), math.prod(counts)) else None


def _coordinate(layout: AxisLayout, register: Data, warp: Data, lane: Data) -> Data:
    """Where along an axis these registers of these threads lie."""
    numbers = {"register": register, "warp": warp, "lane": lane}
    at: Data = register // layout.registers_per_period * layout.period
    for digit, weight in layout.weighted():
        at = at + numbers[digit.level] // digit.stride % digit.size * weight
    return at


def _choices(holders: Data, counts: Shape) -> list[Choice] | None:
    """What fills one register, given for each lane its holder: a register's number times the lanes, plus a lane."""
    choices = []
    for register in np.unique(holders[holders != _IGNORED] // WARP_LANES):
        readers = np.flatnonzero(holders // WARP_LANES == register)
        lane = _lane_formula(tuple(readers.tolist()), tuple((holders[readers] % WARP_LANES).tolist()))
        if lane is None:
            return None
        index = tuple(map(int, np.unravel_index(register, counts)))
        choices.append(Choice(sum(1 << int(reader) for reader in readers), Fetch(lane, index)))
    return choices


@functools.lru_cache(maxsize=1024)
def _lane_formula(readers: tuple[int, ...], holders: tuple[int, ...]) -> tuple[LaneBit, ...] | None:
    """How each of these lanes finds its holder, if it takes only a few operations on bits."""
    formula = []
    for bit in range(_LANE_BITS):
        for own in (bit, None, *range(_LANE_BITS)):
            flips = {
                holder >> bit & 1 ^ (0 if own is None else reader >> own & 1)
                for reader, holder in zip(readers, holders)
            }
            if len(flips) == 1:
                formula.append(LaneBit(own, bool(flips.pop())))
                break
        else:
            return None
    return tuple(formula)
