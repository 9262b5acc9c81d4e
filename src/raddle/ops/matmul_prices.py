"""Chooses how a product of 16-bit floats is divided among Hopper's multiprocessors: its tile, and the parts of K.

A product of middling size has only a round or two of work items, so a tile that leaves multiprocessors idle is slow.
An H100 has 132 of them:

    a result of 512 x 6144, in tiles of 128 x 256     96 items     41 µs, with K = 4096
                                        128 x 192    128 items     35 µs

Every candidate gets a price, which is its modelled time, and the cheapest wins. The price is a formula, far rougher and
quicker than the timed model, since a server needs it for each new number of tokens.
"""

import enum
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raddle.ir.types import cdiv, round_up
from raddle.machines import Machine
from raddle.varying import chosen_by


class Tile(NamedTuple):
    """The part of the result that one work item computes."""

    rows: int
    columns: int


class Division(NamedTuple):
    """A candidate. Each work item sums one of the parts of K, for one tile."""

    tile: Tile
    parts: int = 1
    # Whether the matrix unit computes the tile's transpose. It takes rows in 64s but columns in 8s, so that frees the
    # tile's height to fit the number of tokens.
    is_transposed: bool = False


class Ending(enum.IntEnum):
    """What a work item does with its sums. A simpler ending allows more tiles, which would otherwise spill."""

    ANY = 0
    BY_TMA = 1  # the result has 16-bit floats, in contiguous rows that start and end on 16-byte boundaries
    BARE = 2  # the same, with no scales and no epilogue


_WIDEST = Tile(128, 256)  # which loads least for its work, of those that leave room for a deep ring
_PLAIN_TILES = [_WIDEST, Tile(128, 192), Tile(128, 128), Tile(64, 256), Tile(64, 192), Tile(64, 128), Tile(64, 64)]
_SPLIT_TILES, _PARTS = [_WIDEST, Tile(128, 128), Tile(64, 128), Tile(64, 64)], (2, 3, 4, 6, 8, 16)
_TRANSPOSED_TILES = [
    *(Tile(rows, 128) for rows in (176, 160, 144, 112, 96, 80)),
    *(Tile(rows, 64) for rows in (144, 96, 80, 48)),
]
_LARGE_TRANSPOSED_TILES = [
    *(Tile(rows, 256) for rows in (176, 160, 144, 112, 96)),
    *(Tile(rows, 128) for rows in (320, 208)),
    Tile(112, 192),
]
_HALVED_TRANSPOSED_TILES = [Tile(160, 128), Tile(144, 128)]  # with K in two parts

# The divisions that each ending allows, beyond those of the endings before it.
_ALLOWED = {
    Ending.ANY: [
        *(Division(tile) for tile in _PLAIN_TILES),
        *(Division(tile, parts) for tile in _SPLIT_TILES for parts in _PARTS),
        *(Division(tile, 2, is_transposed=True) for tile in _HALVED_TRANSPOSED_TILES),
    ],
    Ending.BY_TMA: [Division(Tile(192, 192)), *(Division(tile, is_transposed=True) for tile in _TRANSPOSED_TILES)],
    Ending.BARE: [Division(tile, is_transposed=True) for tile in _LARGE_TRANSPOSED_TILES],
}
DIVISIONS = {division: ending for ending, divisions in _ALLOWED.items() for division in divisions}  # with what it needs
_NUMBERED = list(DIVISIONS)

_DEPTH = 64  # of K, that one step sums
_DEEP_STEPS_UP_TO = 192  # rows plus columns. So small a tile sums twice as much in a step, or its ring would run dry
_SHARING_FROM = 128 * 192  # elements of a tile. Smaller ones are slower in a cluster
_GROUP_ROWS = 64  # of one wgmma
_OPERAND_BYTES, _SUM_BYTES = 2, 4

# Every tile's rows and columns are multiples of these. So sizes that round up to the same have the same items.
_ROW_STEP, _COLUMN_STEP = 16, 64
_HEIGHTS_AT_ONCE = 64  # such values of M that are priced together, so that few new ones need pricing
_REMEMBERED = 4096  # such runs of heights

# Effective values, beside those of the machine's file. They were fitted to measured times, as docs/benchmarks.md says.
_FILL_BYTES_PER_CYCLE = 80  # into one multiprocessor, while others ask L2 for the same tiles
_SCRATCHPAD_BYTES_PER_CYCLE = 163  # written by loads and read by products
_DRIFT = 0.001  # cycles for each byte loaded, if there are several rounds, in which blocks fall out of step
_ITEM_GAP = 550  # cycles between two items, other than for the store
_STORE, _TRANSPOSED_STORE = 0.02, 0.075  # cycles for each element
_LAUNCH_US, _ADDING_US = 2.2, 1.5  # for the first kernel to start and end, and for the second
_SUMS_BYTES_PER_US = 1.7e6  # that the first writes and the second reads
_MISSING_ROW_US = 8e-5  # for each row past an operand's end that any block loads. They hold up all other loads
_SHARPNESS = 3.6  # products and fetches overlap, but not fully: together they take this norm of their two times


def cheapest(machine: Machine, batch: int, m: int, n: int, k: int, ending: Ending = Ending.BARE) -> Division:
    """Returns the division with the lowest price, for `batch` products of [m, k] by [k, n]. The sizes may vary."""
    return _NUMBERED[chosen_by(_prices(machine, ending).choose, batch, m, n, k)]


def constants_for(division: Division, machine: Machine, batch: int, m: int, n: int) -> dict[str, Any]:
    """Returns the main kernel's constants, with the choices of its schedule that the price takes for granted."""
    (rows, columns), parts, is_transposed = division
    depth = 2 * _DEPTH if rows + columns <= _DEEP_STEPS_UP_TO else _DEPTH
    constants: dict[str, Any] = {"BM": rows, "BN": columns, "BK": depth}
    schedule: dict[str, Any] = {}
    if is_transposed:
        schedule["transposed"] = [0]
    # In a single round the blocks keep in step by themselves, and a cluster only starts later.
    if rows * columns < _SHARING_FROM or batch * parts * cdiv(m, rows) * cdiv(n, columns) <= machine.multiprocessors:
        schedule["cluster"] = 1
    return constants | {"schedule": schedule} if schedule else constants


class _Prices:
    """The prices of some divisions on one machine. Its arrays have an entry for each division."""

    def __init__(self, machine: Machine, divisions: list[Division]) -> None:
        self._machine = machine
        self._rows, self._columns, self._parts = np.array([(*x.tile, x.parts) for x in divisions], float).T
        self._matrix_cycles = np.array([_matrix_cycles(machine, x.tile) for x in divisions])
        self._step_cycles = np.array([_step_cycles(machine, x) for x in divisions])
        self._drift_cycles = np.array([_drift_cycles(x.tile) for x in divisions])
        self._ending_cycles = np.array([_ending_cycles(x) for x in divisions])
        self._choices = functools.lru_cache(_REMEMBERED)(self._choices_for)

    def choose(self, batch: int, m: int, n: int, k: int) -> int:
        """Returns the number of the cheapest division. Each call of a new size comes here."""
        run, place = divmod(cdiv(m, _ROW_STEP), _HEIGHTS_AT_ONCE)
        return self._choices(batch, run, round_up(n, _COLUMN_STEP), round_up(k, _DEPTH))[place]

    def _choices_for(self, batch: int, run: int, n: int, k: int) -> list[int]:
        """Returns that number for each height in a run of them."""
        heights = _ROW_STEP * (run * _HEIGHTS_AT_ONCE + np.arange(_HEIGHTS_AT_ONCE, dtype=float))
        return list(self.microseconds(batch, heights[:, None], n, k).argmin(axis=1).tolist())

    def microseconds(self, batch: int, m: NDArray[np.float64], n: int, k: int) -> NDArray[np.float64]:
        """Returns the time that the product would take, for a column of values of M, with each division."""
        machine = self._machine
        down, across = np.ceil(m / self._rows), np.ceil(n / self._columns)
        items = down * across * (self._parts * batch)
        share = items / machine.multiprocessors  # of each, on average
        rounds = np.maximum(1, np.ceil(share))
        steps = np.ceil(k / _DEPTH / self._parts)
        step_cycles = self._step_cycles + np.where(rounds > 1, self._drift_cycles, 0)
        cycles = rounds * (steps * step_cycles + self._ending_cycles)

        busy = share * (steps * self._matrix_cycles) / cycles  # the power limit slows the clock as this nears 1
        computing = cycles / (machine.clock_mhz - busy * (machine.clock_mhz - machine.busy_clock_mhz))
        fetching = (m + n) * (batch * k * _OPERAND_BYTES / machine.memory_gigabytes_per_second / 1e3)
        both = (computing**_SHARPNESS + fetching**_SHARPNESS) ** (1 / _SHARPNESS)
        missing = (down * self._rows - m + _ROW_STEP / 2) * across + (across * self._columns - n) * down  # in each step
        both = np.hypot(both, missing * (batch * k / _DEPTH * _MISSING_ROW_US))

        adding = _ADDING_US + self._parts * m * (batch * n * _SUM_BYTES / _SUMS_BYTES_PER_US)
        return np.asarray(_LAUNCH_US + both + np.where(self._parts > 1, adding, 0))


@functools.cache
def _prices(machine: Machine, ending: Ending) -> _Prices:
    """Returns the prices of the divisions that this ending allows. They come first, so they keep their numbers."""
    return _Prices(machine, [division for division, needed in DIVISIONS.items() if needed <= ending])


def _matrix_cycles(machine: Machine, tile: Tile) -> float:
    """Returns the cycles of one step's products."""
    return tile.rows * tile.columns * _DEPTH / machine.multiply_adds_per_cycle


def _loaded_bytes(tile: Tile) -> int:
    """Returns what one step loads."""
    return (tile.rows + tile.columns) * _DEPTH * _OPERAND_BYTES


def _step_cycles(machine: Machine, division: Division) -> float:
    """Returns the cycles of one step: those of the matrix unit, of the way in from L2, or of the scratchpad."""
    tile = division.tile
    left, right = (tile.columns, tile.rows) if division.is_transposed else tile
    read = left // _GROUP_ROWS * (_GROUP_ROWS + right) * _DEPTH * _OPERAND_BYTES  # each wgmma reads all of the right
    loaded = _loaded_bytes(tile)
    of_scratchpad = (loaded + read) / _SCRATCHPAD_BYTES_PER_CYCLE
    return max(_matrix_cycles(machine, tile), loaded / _FILL_BYTES_PER_CYCLE, of_scratchpad)


def _drift_cycles(tile: Tile) -> float:
    """Returns what a step takes longer if there are several rounds. The widest tile loses nothing."""
    return 0 if tile == _WIDEST else _DRIFT * _loaded_bytes(tile)


def _ending_cycles(division: Division) -> float:
    """Returns the cycles from a work item's last step to the next item's first."""
    rows, columns = division.tile
    return _ITEM_GAP + rows * columns * (_TRANSPOSED_STORE if division.is_transposed else _STORE)
