"""Hopper's matrix instruction. The figures are from the PTX ISA, on `wgmma.mma_async`."""

import dataclasses

from raddle.ir.layouts import AxisLayout, Digit, Registers
from raddle.ir.products import BYTES
from raddle.ir.types import QUARTERS, as_dtype, bfloat16, float8_e4m3, float8_e5m2, float16, float32
from raddle.machines import Machine
from raddle.machines.hopper import WARP_GROUP
from raddle.targets.matrix import MatrixInstruction, Memory

BESIDE_PRODUCT = 32  # registers that ptxas needs beside the accumulator of one instruction

# In every fragment, four neighbouring lanes share a row, and have the row 8 further down too.
_ROWS = AxisLayout.of(Digit(8, "lane", stride=4), Digit(2, "register"))
# Each of the four has 2 neighbouring columns of an accumulator, or of a 16-bit operand, and 4 of an 8-bit operand.
_COLUMNS = AxisLayout.of(Digit(2, "register"), Digit(4, "lane"))
_PAIRS = Registers((_ROWS, _COLUMNS))
_FOURS = Registers((_ROWS, AxisLayout.of(Digit(4, "register"), Digit(4, "lane"))), packing=4)
_SINGLES = Registers((_ROWS, AxisLayout.of(Digit(4, "lane"))))  # of a 32-bit operand, they take the columns in turn

WGMMA = MatrixInstruction(
    name="wgmma",
    rows=64,
    columns=range(8, 257, 8),
    depth_bytes=32,
    operand_types=(bfloat16, float16, float8_e4m3, float8_e5m2),
    left=frozenset({Memory.REGISTERS, Memory.SCRATCHPAD}),
    right=frozenset({Memory.SCRATCHPAD}),
    result=Memory.REGISTERS,
    warps=WARP_GROUP,
    multiplies_bytes=True,
    multiplies_tfloat32=True,
    result_fragment=_PAIRS,
    left_fragments=(
        (float32, _SINGLES),
        (bfloat16, _PAIRS),
        (float16, _PAIRS),
        *((dtype, _FOURS) for dtype in (*QUARTERS, *BYTES)),
    ),
    reads_swizzled=True,
    staged_columns=64,
)

INTEGER_COLUMNS = (8, 16, 24, *range(32, 257, 16))  # that an instruction on integers may have

WARP_ROWS = _ROWS.period  # neighbouring rows of an accumulator that one warp holds
THREAD_ROWS = _ROWS.registers_per_period  # those of them that one thread has a part of
ROW_LANES = _COLUMNS.lanes  # the lanes that share one row


def is_accumulator(layout: Registers) -> bool:
    """Whether it is the layout of wgmma's result, for some number of warps, or the transpose of that."""
    return layout.axes == WGMMA.result_layout(layout.outermost.warps).axes


def wgmma_of(machine: Machine) -> MatrixInstruction:
    """The instruction, with the types of operand that this machine multiplies."""
    types = [as_dtype(name) for name in machine.operand_types]
    if machine.multiplies_fp8:
        types += QUARTERS
    return dataclasses.replace(WGMMA, operand_types=tuple(types))
