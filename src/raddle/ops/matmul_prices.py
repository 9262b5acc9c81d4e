"""Chooses how a product of 16-bit floats is divided among Hopper's multiprocessors: its tile, and the parts of K.

A product of middling size has only a round or two of work items, so a tile that leaves multiprocessors idle is slow.
On an H100, which has 132 of them:

    512 x 6144 in tiles of 128 x 256     96 items     each has 1,024 cycles of products a step
                           128 x 192    128 items                768

Every candidate gets a price, which is its modelled time, and the cheapest wins. The price is a formula, far rougher and
quicker than the timed model, since a server asks for it with each new number of tokens.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raddle.ir.types import round_up
from raddle.machines.figures import GpuFigures
from raddle.varying import chosen_by


class Tile(NamedTuple):
    """The part of the result that one work item computes."""

    rows: int
    columns: int


class Division(NamedTuple):
    """A candidate: a work item sums one of the parts of K, for one tile."""

    tile: Tile
    parts: int


TILES = (
    Tile(128, 256),
    Tile(256, 128),
    Tile(192, 192),
    Tile(128, 224),
    Tile(128, 192),
    Tile(192, 128),
    Tile(128, 160),
    Tile(128, 128),
    Tile(128, 96),
    Tile(128, 64),
    Tile(64, 192),
    Tile(64, 128),
    Tile(64, 64),
)
PARTS = (1, 2, 3, 4, 6, 8, 16)
DEPTH = 64  # of K, that one step sums

DIVISIONS = [Division(tile, parts) for tile in TILES for parts in PARTS]

# Every tile's rows and columns are multiples of these. So sizes that round up to the same have the same items.
_ROW_STEP, _COLUMN_STEP = 64, 32
_REMEMBERED = 4096  # choices, for each machine

_GROUP_ROWS = 64  # of one wgmma
_STAGED_COLUMNS = 64  # a tile leaves by TMA if its columns are a multiple of this, and otherwise from registers
_OPERAND_BYTES, _SUM_BYTES = 2, 4

# Effective values for an H100, beside those of its machine file.
_STEP_GAP = 10  # cycles between one step's products and the next's
_ITEM_GAP = 300  # cycles between two items, other than for the store
_STAGED_STORE, _PLAIN_STORE, _SUMS_STORE = 0.045, 0.09, 0.12  # cycles for each element; the last is for a part's sums
_LAUNCH_US = 2.5  # for a kernel to start and to end
_SUMS_BYTES_PER_US = 4e6  # that the second kernel reads, mostly from L2
_SHARPNESS = 8  # products and fetches overlap, but not fully: together they take this norm of their two times


def cheapest(machine: GpuFigures, batch: int, m: int, n: int, k: int) -> Division:
    """Returns the division with the lowest price, for `batch` products of [m, k] by [k, n]. The sizes may vary."""
    rounded = round_up(m, _ROW_STEP), round_up(n, _COLUMN_STEP), round_up(k, DEPTH)
    return DIVISIONS[chosen_by(prices_on(machine).choose, batch, *rounded)]


class Prices:
    """The prices on one machine. Each of its arrays has an entry for each of `DIVISIONS`."""

    def __init__(self, machine: GpuFigures) -> None:
        self._machine = machine
        self._rows, self._columns, self._parts = np.array([(*tile, parts) for tile, parts in DIVISIONS], float).T
        self._matrix_cycles = np.array([_matrix_cycles(machine, tile) for tile, _ in DIVISIONS])
        self._step_cycles = np.array([_step_cycles(machine, tile) for tile, _ in DIVISIONS])
        self._ending_cycles = np.array([_store_cycles(division) + _ITEM_GAP for division in DIVISIONS])
        self._is_split = self._parts > 1
        self.choose = functools.lru_cache(_REMEMBERED)(self._choose)

    def _choose(self, batch: int, m: int, n: int, k: int) -> int:
        """Returns the number of the cheapest division."""
        return int(self.microseconds(batch, m, n, k).argmin())

    def microseconds(self, batch: int, m: int, n: int, k: int) -> NDArray[np.float64]:
        """Returns the time that the product would take with each division."""
        machine = self._machine
        items = batch * self._parts * np.ceil(m / self._rows) * np.ceil(n / self._columns)
        share = items / machine.multiprocessors  # of each, on average
        steps = np.ceil(k / DEPTH / self._parts)
        cycles = np.maximum(1, np.ceil(share)) * (steps * self._step_cycles + self._ending_cycles)

        busy = share * steps * self._matrix_cycles / cycles  # the power limit slows the clock as this nears 1
        computing = cycles / (machine.clock_mhz - busy * (machine.clock_mhz - machine.busy_clock_mhz))
        fetching = batch * (m + n) * k * _OPERAND_BYTES / (machine.memory_gigabytes_per_second * 1e3)
        both = (computing**_SHARPNESS + fetching**_SHARPNESS) ** (1 / _SHARPNESS)

        adding = _LAUNCH_US + self._parts * (batch * m * n * _SUM_BYTES / _SUMS_BYTES_PER_US)
        return np.asarray(_LAUNCH_US + both + np.where(self._is_split, adding, 0))


prices_on = functools.cache(Prices)


def _matrix_cycles(machine: GpuFigures, tile: Tile) -> float:
    """Returns the cycles of one step's products."""
    return tile.rows * tile.columns * DEPTH / machine.multiply_adds_per_cycle


def _step_cycles(machine: GpuFigures, tile: Tile) -> float:
    """Returns the cycles of one step: those of the matrix unit, of the scratchpad, or of the way in from L2."""
    filled = (tile.rows + tile.columns) * DEPTH * _OPERAND_BYTES
    read = tile.rows // _GROUP_ROWS * (_GROUP_ROWS + tile.columns) * DEPTH * _OPERAND_BYTES  # each wgmma reads all of b
    return max(
        _matrix_cycles(machine, tile) + _STEP_GAP,
        (filled + read) / machine.scratchpad_bytes_per_cycle,
        filled / machine.fill_bytes_per_cycle,
    )


def _store_cycles(division: Division) -> float:
    """Returns the cycles that a work item takes to store its tile."""
    (rows, columns), parts = division
    if parts > 1:
        return rows * columns * _SUMS_STORE
    return rows * columns * (_PLAIN_STORE if columns % _STAGED_COLUMNS else _STAGED_STORE)
