"""How a target describes the instruction, or the command, with which its matrix unit multiplies tiles."""

from dataclasses import dataclass
from enum import Enum, auto

from raddle.ir.types import DType


class Memory(Enum):
    """Where an operand or a result can lie."""

    REGISTERS = auto()
    SCRATCHPAD = auto()


class ProductCompletion(Enum):
    """How the issuer learns that a product has finished."""

    BY_COUNT = auto()  # it waits until at most so many of its latest products are still in flight
    BY_QUEUE = auto()  # its signals take effect once its earlier commands have finished


@dataclass(frozen=True)
class MatrixInstruction:
    """One instruction computes `result += left @ right`, for a result of `rows` x one of `columns`."""

    name: str
    rows: int
    columns: range
    depth_bytes: int  # of the axis that it sums over
    operand_types: tuple[DType, ...]
    left: frozenset[Memory]
    right: frozenset[Memory]
    result: Memory
    completion: ProductCompletion
    warps: int = 1  # that issue it together, and share the rows of a result in registers

    def depth(self, dtype: DType) -> int:
        """How many elements of this type one instruction sums over."""
        return self.depth_bytes // dtype.itemsize

    @property
    def rows_per_warp(self) -> int | None:
        """The neighbouring rows of a result that one warp holds, or None if no warp holds any."""
        return self.rows // self.warps if self.result is Memory.REGISTERS else None
