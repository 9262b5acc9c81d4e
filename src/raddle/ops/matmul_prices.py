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

from raddle.ir.types import cdiv, round_up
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

_DIVISIONS = [Division(tile, parts) for tile in TILES for parts in PARTS]

# Every tile's rows and columns are multiples of these. So sizes that round up to the same have the same items.
_ROW_STEP, _COLUMN_STEP = 64, 32
_REMEMBERED = 4096  # choices, for each machine

_GROUP_ROWS = 64  # of one wgmma
_STAGED_COLUMNS = 64  # a tile's store goes through TMA if its columns are a multiple of this
_OPERAND_BYTES, _SUM_BYTES = 2, 4

_STEP_GAP = 10
_ITEM_GAP = 300
_STAGED_STORE, _PLAIN_STORE, _SUMS_STORE = 0.045, 0.09, 0.12
_LAUNCH_US = 2.5
_SUMS_BYTES_PER_US = 4e6
_SHARPNESS = 8


def cheapest(machine: GpuFigures, batch: int, m: int, n: int, k: int) -> Division:
    """Returns the division with the lowest price, for `batch` products of [m, k] by [k, n]. The sizes may vary."""
    rounded = round_up(m, _ROW_STEP), round_up(n, _COLUMN_STEP), round_up(k, DEPTH)
    return _DIVISIONS[chosen_by(prices_on(machine).choose, batch, *rounded)]


class Prices:
    """The prices on one machine, in microseconds."""

    def __init__(self, machine: GpuFigures) -> None:
        self._machine = machine
        self._step_cycles = {tile: _step_cycles(machine, tile) for tile in TILES}
        self.choose = functools.lru_cache(_REMEMBERED)(self._choose)

    def _choose(self, batch: int, m: int, n: int, k: int) -> int:
        """Returns the number of the cheapest division."""
        return _DIVISIONS.index(min(_DIVISIONS, key=lambda division: self.of(division, batch, m, n, k)))

    def of(self, division: Division, batch: int, m: int, n: int, k: int) -> float:
        """Returns the time that the product would take."""
        machine, (tile, parts) = self._machine, division
        rows, columns = tile
        items = batch * parts * cdiv(m, rows) * cdiv(n, columns)
        steps = cdiv(k, DEPTH * parts)
        store = _SUMS_STORE if parts > 1 else _PLAIN_STORE if columns % _STAGED_COLUMNS else _STAGED_STORE
        item_cycles = steps * self._step_cycles[tile] + rows * columns * store + _ITEM_GAP
        cycles = max(1, cdiv(items, machine.multiprocessors)) * item_cycles
        busy = items * steps * _matrix_cycles(machine, tile) / machine.multiprocessors / cycles
        computing = cycles / (machine.clock_mhz - busy * (machine.clock_mhz - machine.busy_clock_mhz))
        fetching = batch * (m + n) * k * _OPERAND_BYTES / machine.memory_gigabytes_per_second / 1e3
        time: float = _LAUNCH_US + (computing**_SHARPNESS + fetching**_SHARPNESS) ** (1 / _SHARPNESS)
        if parts > 1:
            time += _LAUNCH_US + parts * batch * m * n * _SUM_BYTES / _SUMS_BYTES_PER_US
        return time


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
