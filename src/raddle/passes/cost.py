"""What the passes that all targets share ask of a target's prices. `Target.cycles` gives the price of one op."""

from raddle.ir.core import Block
from raddle.ir.ops import KINDS
from raddle.targets.target import Target


def matrix_cycles(block: Block, target: Target) -> float:
    """How long the block's products keep the matrix unit busy, if each runs once."""
    return sum(target.cycles(op) for op in block.walk() if KINDS[op.kind].unit == "matrix")
