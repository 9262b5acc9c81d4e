"""The matrix instruction of every other GPU since Ampere. The figures are from the PTX ISA, on `mma.sync`.

One warp multiplies 16 rows by 8 columns, with both operands in registers, and waits for no other warp. Its fragments
are those that one warp has of a wgmma. So the passes take four warps together, as they do on Hopper, and let operands
lie in shared memory. `emit/mma.py` reads those with `ldmatrix`, a step of the depth at a time.
"""

import dataclasses
from collections.abc import Iterable

from raddle.ir.core import Op
from raddle.ir.types import QUARTERS, as_dtype, cdiv
from raddle.machines import Machine
from raddle.targets.matrix import MatrixInstruction
from raddle.targets.nvidia.wgmma import ROW_LANES, THREAD_ROWS, WGMMA

BLOCK_COLUMNS = 8  # of the result of one instruction
READ_LINES = 16  # rows of a left operand, or columns of a right one, that one `ldmatrix` reads
WARP_COLUMNS = 32  # neighbours that one warp has, where several warps share the rows
_FRAGMENT_REGISTERS = 4  # that it fills in each lane
_FOR_ADDRESSES = 16  # registers that point at the fragments
_IN_FLIGHT = 2  # fragments of each kind: one is read while the one before is multiplied

MMA = dataclasses.replace(WGMMA, name="mma.sync", staged_columns=0)


def mma_of(machine: Machine) -> MatrixInstruction:
    """The instruction, with this machine's types. If it cannot multiply 8-bit floats, they are widened on the way."""
    return dataclasses.replace(MMA, operand_types=(*map(as_dtype, machine.operand_types), *QUARTERS))


def slices_of(product: Op) -> int:
    """The steps along a product's depth, each of which is as deep as one instruction."""
    return cdiv(product.args[0].shape[1], MMA.depth(product.args[0].dtype))


def strips_and_reads(product: Op) -> tuple[int, int]:
    """A warp's strips of 16 rows, and how many times it reads the right operand for each slice."""
    rows, columns = product.results[0].registers.counts(product.results[0].shape)
    return cdiv(rows, THREAD_ROWS), cdiv(columns * ROW_LANES, READ_LINES)


def fragment_registers(products: Iterable[Op]) -> int:
    """The most registers that one of these products needs for the operands that it reads from shared memory."""

    def need(product: Op) -> int:
        if "defers" in product.attrs:
            return slice_registers([product])
        strips, _ = strips_and_reads(product)
        return _registers_for(1 + (strips if product.args[product.left].in_scratchpad else 0))

    return max(map(need, products), default=0)


def slice_registers(products: Iterable[Op]) -> int:
    """The same, if each reads the whole of a slice ahead."""
    return _registers_for(max(sum(strips_and_reads(product)) for product in products))


def _registers_for(fragments: int) -> int:
    """Those for so many fragments, as many more on their way, and their addresses."""
    return _IN_FLIGHT * _FRAGMENT_REGISTERS * fragments + _FOR_ADDRESSES
