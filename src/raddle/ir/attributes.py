"""What an op knows at compile time. The table in `ops.py` says which kinds of op may have which attributes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypedDict

from raddle.ir.arrays import Array, Window
from raddle.ir.channels import Buffer, Channel
from raddle.ir.fields import Field, Table
from raddle.ir.roles import Role
from raddle.ir.types import DType

Offsets: TypeAlias = tuple[tuple[int, ...], ...]  # a table for each axis; `takes.py` explains them


@dataclass(frozen=True)
class Note:
    """What a `record` op is for. The op takes a value, and then the index of each loop around it."""

    purpose: Literal["print", "check", "capture"]
    text: str
    loops: tuple[tuple[str, int, int], ...]  # for each index: its name, its loop's number, and 1 or -1 as it rises
    number: int  # these numbers, and those of the loops, follow the order of the source


class Repeat(NamedTuple):
    """Along an axis, element `i` of a result is element `(skipped + i) // times` of the operand.

    If it `splits`, each integer is cut into `times` fields, and each copy has the next in its lowest bits. The rest of
    that field's byte stays above it: 4 copies of the uint16 0x4321 are 0x21, 0x2, 0x43 and 0x4.
    """

    axis: int
    times: int
    skipped: int = 0
    splits: bool = False

    def bits_each(self, dtype: DType) -> int:
        """The width of the fields into which it would split an integer of this type."""
        return 8 * dtype.itemsize // self.times


class Attributes(TypedDict, total=False):
    """Every attribute that any op can have, with its type."""

    # Of ops on tiles.
    axis: int  # along which it reduces, sums or slices; or along which work items follow each other
    start: int  # of a slice, along `axis`; or the lowest bit of a `look_up`'s codes
    block_size: int  # of the blocks that `invert_blocks` inverts: the rows of an accumulator that one warp holds
    skip_ones: bool  # a multiplication that a warp skips when its factors are all 1
    slope: int  # of a comparison: how much its left side gains on its right with each element along `axis`
    field: Field | Table  # of the integers that an `unpack` takes
    unfused: bool  # a multiplication whose result is rounded before anything is added to it
    from_top: bool  # a subtraction of a maximum, which must give exactly 0 at that maximum
    scalings: str  # of an `exponent`: "mul" or "div" for each of its scales, with commas between
    offsets: Offsets  # of a `take`
    note: Note
    repeat: Repeat  # of a `repeat`, of the `read` that one becomes, or of `stripes`

    # Of products.
    swapped: bool  # the matrix unit computes the transpose of this product, so `b` is its left operand
    truncates: bool  # it ignores the last 13 bits of its float32 operands, as if they came from `to_tfloat32`
    lags: bool  # it runs a step late, so that its warp groups need not wait for each other
    defers: bool  # it reads all its operands, but the loop's next product multiplies its last slice
    pending: int  # products that may still be in flight after an `await`; or a role's own fills, after a `wait`

    # Of accesses to arrays.
    window: Window
    array: Array  # of a gather
    multicast: bool  # one load fills a slot in every block of the cluster
    evict_first: bool  # if the copy engine moves it, it is the first to leave L2
    abreast: bool  # a load of one of some neighbouring lines, whose addresses should differ by constants
    entry: int  # a scalar's address is best counted from the element so far before it, along the last axis
    ordered: bool  # the work item may touch these elements again
    atomic: Literal["add", "max"]  # how a store combines its elements with those in the array
    bulk: bool  # the copy engine could do this store
    guarded: bool  # but only if its starts are not negative and no `stop` cuts it
    staging: Buffer  # a store leaves through these bytes, by the copy engine
    padding: int  # unused columns after each row of an atomic add in those bytes

    # Of control flow.
    step: int  # of a loop, or of work items along `axis`
    site: int  # the same for every role's copy of one loop, branch or barrier
    leads: int  # so many of the loops that follow this one have steps only if it has
    once: bool  # a loop over items, in a launch that has a block for each

    # Of synchronisation.
    channel: Channel
    roles: tuple[Role, ...]  # who meet at a barrier
    fenced: bool  # a release that needs a proxy fence

    # Of any op in a loop, on when it runs.
    stage: int  # how many iterations late the op runs
    ahead: bool  # it prepares a slice of an operand

    # Within one pass. No row of the table allows these, so the pass must remove them.
    due: int  # the stage that the op is to have
