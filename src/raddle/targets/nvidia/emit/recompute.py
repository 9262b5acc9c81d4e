"""How often the code works out what it could hold in registers. The plan raises this level if ptxas spills."""

from enum import IntEnum


class Recompute(IntEnum):
    """What threads work out anew, and how often. Each level does what those below it do."""

    NOTHING = 0  # the compiler holds whatever it likes
    RECIPROCALS = 1  # the thread that issues TMA copies finds those of its divisors anew, in each division
    EACH_ITEM = 2  # so no work item holds registers for the next
    EACH_STEP = 3  # of a loop with products; each product also makes its descriptors anew
    EACH_STORE = 4  # or write to shared memory, so that none holds its addresses for a later one
