"""The DMA engine and the matrix unit of a chip. One thread commands each, through a queue."""

from raddle.ir.copying import Completion, CopyMethod, Issuer
from raddle.ir.types import as_dtype
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.instructions import chip_of
from raddle.targets.matrix import MatrixInstruction, Memory

DMA = CopyMethod("DMA", Issuer.ONE_THREAD, Completion.BY_QUEUE)


def matrix_command(machine: ChipFigures) -> MatrixInstruction:
    """The product of square tiles that this machine's matrix unit does, from the scratchpad back to it."""
    side, chip = machine.matrix_tile, chip_of(machine)
    types = tuple(as_dtype(name) for name in machine.operand_types)
    return MatrixInstruction(
        name="matrix command",
        rows=side,
        columns=range(side, side + 1),
        depth_bytes=side * types[0].itemsize,
        operand_types=types,
        left=frozenset({Memory.SCRATCHPAD}),
        right=frozenset({Memory.SCRATCHPAD}),
        result=Memory.SCRATCHPAD,
        rounds_results=chip is not None and chip.rounds_products,
    )
