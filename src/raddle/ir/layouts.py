"""Where a tile lives: dealt out to the registers of a role's threads, in a loop's vectors, or in the scratchpad."""

from dataclasses import dataclass, replace

from raddle.ir.types import Shape, cdiv, round_up
from raddle.locks import cached_property

BESIDE_PRODUCT = 32  # registers that ptxas needs beside the accumulator of one instruction
WARP_ROWS = 16  # neighbouring rows of an accumulator that one warp holds
STAGED_COLUMNS = 64  # of those, that it hands to the copy engine at a time


@dataclass(frozen=True)
class Spread:
    """How one axis of a tile is dealt out.

    A thread takes `run` neighbours, then the next of `lanes` lanes does. A warp does that `repeat` times, then the
    next of `warps` warps does, and then the pattern starts again. The strides say which lanes and warps count as next.
    """

    run: int = 1
    lanes: int = 1
    lane_stride: int = 1
    repeat: int = 1
    warps: int = 1
    warp_stride: int = 1

    @property
    def per_warp(self) -> int:
        return self.run * self.lanes * self.repeat

    @property
    def period(self) -> int:
        return self.per_warp * self.warps

    def registers(self, extent: int) -> int:
        """Elements in each thread. An axis of extent 1 is held by every thread."""
        return 1 if extent == 1 else cdiv(extent, self.period) * self.run * self.repeat

    def is_padded(self, extent: int) -> bool:
        return extent > 1 and extent % self.period != 0


@dataclass(frozen=True)
class Registers:
    """Each thread holds a small matrix of elements, indexed [down][across].

    A tile's last axis goes across, unless it is `flipped`. So a transpose moves no data.
    """

    down: Spread
    across: Spread
    flipped: bool = False
    packed: bool = False  # four 8-bit floats to a register, in the matrix unit's order; only it can use them

    @staticmethod
    def accumulator(warps: int) -> "Registers":
        """What the matrix unit writes. Packed in pairs, it is also what it reads as the left operand."""
        return Registers(Spread(lanes=8, lane_stride=4, repeat=2, warps=warps), Spread(run=2, lanes=4))

    @cached_property
    def is_accumulator(self) -> bool:
        return replace(self, flipped=False, packed=False) == Registers.accumulator(self.down.warps)

    def goes_across(self, shape: Shape, axis: int) -> bool:
        return (axis == len(shape) - 1) != self.flipped

    def spread(self, shape: Shape, axis: int) -> Spread:
        return self.across if self.goes_across(shape, axis) else self.down

    def extents(self, shape: Shape) -> tuple[int, int]:
        """The tile's extents, down and across."""
        first, last = (1, 1, *shape)[-2:]
        return (last, first) if self.flipped else (first, last)

    def counts(self, shape: Shape) -> tuple[int, int]:
        """The size of each thread's matrix."""
        down, across = self.extents(shape)
        return self.down.registers(down), self.across.registers(across)

    def __str__(self) -> str:
        return ("accumulator" if self.is_accumulator else "registers") + ".T" * self.flipped


@dataclass(frozen=True)
class Fused:
    """It exists a vector at a time, within one statement."""

    def __str__(self) -> str:
        return "fused"


@dataclass(frozen=True)
class Scratch:
    """A row of `panels`, each of `rows` x `width` elements. The tile's last axis runs along a row unless `flipped`.

    In a `swizzled` panel the 16-byte pieces of a row are permuted as the copy engine and the matrix unit expect.
    """

    rows: int
    width: int
    panels: int
    itemsize: int
    swizzled: bool
    flipped: bool
    origin: tuple[int, int] = (0, 0)  # the row and column at which a slice starts
    aligned: int = 128  # bytes, unless it is swizzled
    half: int | None = None  # of the scratchpad, in which it must lie
    spare_rows: int = 0  # at the end, which a copy leaves as they are: rows outside an array slow the copy engine

    @staticmethod
    def holding(shape: Shape, itemsize: int, *, flipped: bool, swizzled: bool) -> "Scratch":
        rows, columns = (1, *shape)[-2:][:: -1 if flipped else 1]
        if not swizzled:  # the padding puts neighbouring rows in different banks
            return Scratch(
                rows, round_up(columns, 16) + 8 * (rows > 1 and columns % 32 == 0), 1, itemsize, False, flipped
            )
        row_bytes = round_up(columns * itemsize, 32)
        swizzle = next(size for size in (128, 64, 32) if row_bytes % size == 0)
        return Scratch(round_up(rows, 8), swizzle // itemsize, row_bytes // swizzle, itemsize, True, flipped)

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def alignment(self) -> int:
        return 8 * self.row_bytes if self.swizzled else self.aligned

    def from_(self, axis: int, start: int) -> "Scratch":
        """The layout of a slice that starts there. Axis -1 is the tile's last."""
        row, column = self.origin
        return replace(self, origin=(row, column + start) if (axis == -1) != self.flipped else (row + start, column))

    def pieces(self, blocks: int = 1) -> list[tuple[int, range]]:
        """The (panel, rows) that the copy engine fills at a time, if they can be shared evenly among `blocks`."""
        if not self.swizzled:
            return [(0, range(self.rows))] * (blocks == 1)
        filled = self.rows - self.spare_rows
        for cuts in range(cdiv(filled, 256), filled // 8 + 1):
            if filled % (8 * cuts) == 0 and cuts * self.panels % blocks == 0:
                rows = filled // cuts
                return [(panel, range(i * rows, (i + 1) * rows)) for panel in range(self.panels) for i in range(cuts)]
        return []

    def __str__(self) -> str:
        return "scratchpad" + ".T" * self.flipped
