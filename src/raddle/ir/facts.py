"""What the passes establish about a program. Each pass says which of these it needs, and which it gives."""

from enum import Enum


class Fact(Enum):
    """Each value finishes the sentence "it is known that ...", for messages."""

    EXPANDED = "every op is one that the target can compute"
    ROWS_FOUND = "the gathers of rows that are to be fetched ahead are loads"
    SIMPLE = "the body is one loop over work items, with nothing dead or computed twice"
    STEADY_MAXIMA = "each softmax takes away a number that is safe and seldom moves"
    ORIENTED = "each product knows which of its operands is the left one"
    ROLES = "each op on tiles has a role"
    WARPS = "each role has its warps"
    CROSSINGS = "tiles pass between roles only through the scratchpad"
    PARKED = "operands that wait in the scratchpad through a loop are there"
    PLACES = "each tile has a place and a layout"
    UNPACKED = "small integers become floats by bit tricks"
    ECONOMISED = "vector work has been rewritten to suit the layouts"
    ITEM_ORDER = "the order of the work items is settled"
    FLAT = "nests of loops have been flattened"
    SLICED = "operands that pass through registers have been sliced"
    ASYNCHRONOUS_PRODUCTS = "each product is an issue and a wait"
    CHANNELS = "each tile in the scratchpad has a channel"
    PIPELINED = "loops have been cut into stages"
    SCALARS_SENT = "each role can get every scalar that it needs"
    OFFSETS = "each ring has a depth, and each buffer an offset"
    SPLIT = "each role has its own program"
    DISTRIBUTED = "each role loops over the work items of its block"
    STEERED = "the synchronisation that steers timing is in place"
    ROWS_INDEXED = "the role that gathers rows has the ops that make their indices"
    WAITS_COUNTED = "each wait knows how many products it leaves in flight"
