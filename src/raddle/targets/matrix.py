"""How a target describes the instruction, or the command, with which its matrix unit multiplies tiles."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from raddle.ir.layouts import AxisLayout, Digit, Registers
from raddle.ir.types import DType


class Memory(Enum):
    """Where an operand or a result can lie."""

    REGISTERS = auto()
    SCRATCHPAD = auto()


@dataclass(frozen=True)
class MatrixInstruction:
    """One instruction computes `result += left @ right`, for a result of `rows` x one of `columns`."""

    name: str
    rows: int
    columns: range
    depth_bytes: int  # of the axis that it sums over
    operand_types: tuple[DType, ...]  # the floats that it multiplies with all their bits
    left: frozenset[Memory]
    right: frozenset[Memory]
    result: Memory
    warps: int = 1  # that issue it together, and share the rows of a result in registers
    multiplies_bytes: bool = False  # it takes int8 and uint8, and sums them in int32
    multiplies_tfloat32: bool = False  # it takes float32, and ignores all but 10 bits of each fraction
    rounds_results: bool = False  # to the operands' type, where others keep float32
    # A fragment is the layout of one warp's part of a tile in registers.
    result_fragment: Registers | None = None
    left_fragments: tuple[tuple[DType, Registers], ...] = ()  # for each type of operand
    reads_swizzled: bool = False  # operands in the scratchpad have a swizzled layout
    staged_columns: int = 0  # of a result in registers, that a warp hands to the copy engine at a time

    def stages_halves(self, columns: int) -> bool:
        """Whether the copy engine can be handed a result of 16 bits with so many columns.

        After one whole piece or more, it takes a half and a quarter of one too.
        """
        return 0 < self.staged_columns <= columns and columns % (self.staged_columns // 4) == 0

    def depth(self, dtype: DType) -> int:
        """How many elements of this type one instruction sums over."""
        return self.depth_bytes // dtype.itemsize

    @property
    def rows_per_warp(self) -> int | None:
        """The neighbouring rows of a result that one warp holds, or None if no warp holds any."""
        return self.rows // self.warps if self.result is Memory.REGISTERS else None

    def result_layout(self, warps: int) -> Registers:
        """Returns the layout of a result in the registers of a role of so many warps."""
        assert self.result_fragment is not None
        return _stacked(self.result_fragment, warps)

    def left_layout(self, dtype: DType, warps: int) -> Registers:
        """Returns the layout in which a role of so many warps must hold a left operand of this type."""
        return _stacked(dict(self.left_fragments)[dtype], warps)


def _stacked(fragment: Registers, warps: int) -> Registers:
    """Returns the layout in which each warp's fragment lies below that of the warp before."""
    rows, columns = fragment.axes
    rows = AxisLayout.of(*rows.digits, Digit(warps, "warp"))
    return replace(fragment, axes=(rows, columns), of_matrix_unit=True)
