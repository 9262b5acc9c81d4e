"""How often the code works out what it could hold in registers. The plan raises this level if ptxas spills."""

from enum import IntEnum


class Recompute(IntEnum):
    """How often threads work out their coordinates anew. Each level does what those below it do."""

    NOTHING = 0  # the compiler holds whatever it likes
    EACH_ITEM = 1  # so no work item holds registers for the next; nor does the TMA thread hold reciprocals
    EACH_STEP = 2  # of a loop with products; each product also makes its descriptors anew
