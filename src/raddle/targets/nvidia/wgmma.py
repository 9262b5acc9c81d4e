"""Hopper's matrix instruction. The figures are from the PTX ISA, on `wgmma.mma_async`."""

from raddle.ir.types import bfloat16, float8_e4m3, float8_e5m2, float16
from raddle.targets.matrix import MatrixInstruction, Memory, ProductCompletion

WGMMA = MatrixInstruction(
    name="wgmma",
    rows=64,
    columns=range(8, 257, 8),
    depth_bytes=32,
    operand_types=(bfloat16, float16, float8_e4m3, float8_e5m2),
    left=frozenset({Memory.REGISTERS, Memory.SCRATCHPAD}),
    right=frozenset({Memory.SCRATCHPAD}),
    result=Memory.REGISTERS,
    completion=ProductCompletion.BY_COUNT,
    warps=4,
)
