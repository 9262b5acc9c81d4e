"""Values, ops, blocks and programs. `ops.py` says what each kind of op means."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np

from raddle.errors import Position
from raddle.ir.copying import Completion, CopyMethod, Issuer
from raddle.ir.facts import Fact
from raddle.ir.layouts import Fused, Registers, Scratch
from raddle.ir.types import DType, Shape, int32


@dataclass(eq=False)
class Value:
    """A scalar or a tile. `op` defines it, as a result or a block's parameter, unless it is an input or a literal."""

    dtype: DType
    shape: Shape = ()
    name: str = ""
    place: Registers | Fused | Scratch | None = None
    literal: Any = None
    op: Op | None = field(default=None, repr=False)
    keeper: Role | None = None  # of a tile that a loop or branch carries

    def like(self) -> Value:
        return Value(self.dtype, self.shape, self.name, self.place, keeper=self.role)

    @property
    def role(self) -> Role | None:
        """Who has it; None if every role can compute it."""
        return (self.op.role if self.op else None) or (self.keeper if not self.op or self.op.blocks else None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        return self.op.kind if self.op else "input"

    @property
    def source(self) -> Op:
        assert self.op is not None
        return self.op

    @property
    def registers(self) -> Registers:
        assert isinstance(self.place, Registers)
        return self.place

    @property
    def scratch(self) -> Scratch:
        assert isinstance(self.place, Scratch)
        return self.place

    @property
    def in_scratchpad(self) -> bool:
        return isinstance(self.place, Scratch)

    @property
    def identity(self) -> object:
        """Equal for two values exactly when they are one value or equal literals."""
        return self if self.literal is None else (self.dtype, self.literal.tobytes())


def literal(number: Any, dtype: DType = int32) -> Value:
    with np.errstate(over="ignore"):
        return Value(dtype, literal=dtype.type(number))


@dataclass(frozen=True)
class Storage:
    """How an array lies in memory: the axis of stride 1, and whether all its rows start on 16-byte boundaries."""

    inner: int | None
    aligned: bool
    ends_aligned: bool = False  # they end on such boundaries too


@dataclass(eq=False)
class Array:
    """An array argument. A plan serves every array with the sizes and storage that the compiler asked about."""

    name: str
    index: int
    dtype: DType
    sizes: list[Value]
    example: Storage
    asked: set[str] = field(default_factory=set)
    told_apart: bool = False  # the kernel asked whether this array `is` another

    def storage(self, *others: str) -> Storage:
        """The plan now depends on `inner`, `aligned` and these other fields."""
        self.asked |= {"inner", "aligned", *others}
        return self.example

    def mismatch(self, shape: Shape, storage: Storage) -> str | None:
        for axis, (size, given) in enumerate(zip(self.sizes, shape)):
            if size.literal not in (None, given):
                return f"axis {axis} of {self.name} had size {size.literal}, not {given}"
        if any(getattr(storage, key) != getattr(self.example, key) for key in self.asked):
            return f"{self.name} had another contiguous axis or alignment"
        return None


@dataclass(frozen=True)
class Window:
    """The part of an array that a load or store covers. Its op takes a start per axis, then a stop per clipped axis."""

    array: Array
    extents: tuple[int | None, ...]  # None for an integer index
    clipped: tuple[int, ...] = ()

    @property
    def axes(self) -> tuple[int, ...]:
        """The array's axis behind each of the tile's."""
        return tuple(axis for axis, extent in enumerate(self.extents) if extent is not None)

    @property
    def shape(self) -> Shape:
        return tuple(extent for extent in self.extents if extent is not None)

    def starts(self, op: Op) -> list[Value]:
        return op.args[len(op.args) - len(self.extents) - len(self.clipped) :][: len(self.extents)]

    def moving_axes(self, op: Op) -> list[int]:
        """All but those that have the constant index 0."""
        return [axis for axis, x in enumerate(self.starts(op)) if self.extents[axis] or x.literal != 0]

    def stops(self, op: Op) -> dict[int, Value]:
        return dict(zip(self.clipped, op.args[len(op.args) - len(self.clipped) :]))


@dataclass(eq=False)
class Role:
    """Warps with one program. A role with a `copy_method` fills the scratchpad by it, and does no vector work.

    Where the matrix unit works in the scratchpad, roles are in `lockstep`: a worker counts as a warp, a team's workers
    meet after each statement, and a commanding role's signals wait for its commands. So each acts as one party.
    """

    name: str
    warps: int = 0
    copy_method: CopyMethod | None = None
    lockstep: bool = False
    first_warp: int = 0
    need: int = 0  # modelled registers
    registers: int = 0

    @property
    def fetches(self) -> bool:
        """Whether its job is to fill the scratchpad."""
        return self.copy_method is not None

    @property
    def is_one_thread(self) -> bool:
        """Whether a single thread runs its program, so that it needs no synchronisation within itself."""
        return self.copy_method is not None and self.copy_method.issuer is Issuer.ONE_THREAD

    @property
    def copies_asynchronously(self) -> bool:
        """Whether it goes on before the bytes of its copies have arrived, and so can run far ahead."""
        return self.copy_method is not None and self.copy_method.is_asynchronous

    @property
    def copies_need_fence(self) -> bool:
        """Whether a thread that has read some bytes must fence before this role may copy over them."""
        return self.copy_method is not None and self.copy_method.needs_fence

    @property
    def commands_units(self) -> bool:
        """Whether it puts copies and products in a queue, in which its signals wait their turn too."""
        return self.copy_method is not None and self.copy_method.completion is Completion.BY_QUEUE

    @property
    def groups(self) -> int:
        """Of 4 warps, or a part of one."""
        return 1 if self.lockstep else max(1, self.warps // 4)

    @property
    def minor(self) -> bool:
        """Whether it is one of those that share the last warp group, and its count of registers."""
        return self.warps < 4 and not self.lockstep

    def waiting(self, op: Op) -> str:
        """Says where this role is stuck."""
        if "channel" not in op.attrs:
            return f"{op.position}: the {self.name} role waits at a barrier"
        slot = "a full" if op.kind == "wait" else "an empty"
        return f"{op.position}: the {self.name} role waits for {slot} slot of channel {op.attrs['channel'].name}"


@dataclass(eq=False)
class Buffer:
    """`slots` equal pieces of the scratchpad."""

    name: str
    slot_bytes: int
    alignment: int
    slots: int = 1
    offset: int = 0
    half: int | None = None  # of the scratchpad, in which it must lie

    @property
    def bytes(self) -> int:
        return self.slots * self.slot_bytes

    def overlaps(self, other: Buffer) -> bool:
        return max(self.offset, other.offset) < min(self.offset + self.bytes, other.offset + other.bytes)


@dataclass(eq=False)
class Channel:
    """A ring of slots with a full and an empty barrier each. A slot holds one tile in each of the buffers, if any."""

    name: str
    producer: Role
    consumers: list[Role]
    buffers: list[Buffer]
    position: Position
    multicast: bool = False  # the blocks of a cluster fill each other's slots, so both must release them
    fetched: bool = False  # loads fill it
    least_depth: int = 1
    step_cycles: int = 0  # modelled time between uses; 0 if it is used once per work item
    barriers: int = 0  # offset of the full barriers, which the empty ones follow
    depth: int = 1

    def resize(self, depth: int) -> None:
        self.depth = depth
        for buffer in self.buffers:
            buffer.slots = depth

    @property
    def bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.buffers)


@dataclass(frozen=True)
class Note:
    """What a `record` op is. It takes a value, and then the index of each loop around it."""

    purpose: Literal["print", "check", "capture"]
    text: str
    loops: tuple[tuple[str, int, int], ...]  # for each index: its name, its loop's number, and 1 or -1 as it rises
    number: int  # these numbers follow the order of the source


class Attributes(TypedDict, total=False):
    axis: int
    step: int  # of a loop, or of work items along `axis`
    note: Note
    window: Window
    array: Array  # of a gather
    channel: Channel
    roles: tuple[Role, ...]  # who meet at a barrier
    site: int  # the same for every role's copy of one loop, branch or barrier
    start: int  # of a slice, along `axis`
    swapped: bool  # the matrix unit computes the transpose of this product, so `b` is its left operand
    ahead: bool  # it prepares a slice of an operand
    fenced: bool  # a release that needs a proxy fence
    stage: int  # how many iterations late the op runs
    due: int  # the stage that it is to have
    lags: bool  # a product that runs a step late, so that its warp groups need not wait for each other
    pending: int  # products that may still be in flight after a wait
    multicast: bool
    ordered: bool  # the work item may touch these elements again
    adds: bool  # a store that adds to the array, atomically
    bulk: bool  # the copy engine could do this store
    guarded: bool  # but only if its starts are not negative and no `stop` cuts it
    staging: Buffer  # a store leaves through these bytes, by the copy engine
    once: bool  # a loop over items, in a launch that has a block for each
    skip_ones: bool  # a multiplication that a warp skips when its factors are all 1


@dataclass(eq=False)
class Block:
    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op in program order, each before those nested in it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def blocks(self) -> Iterator[Block]:
        """This block and all within it, innermost first."""
        for op in list(self.ops):
            for block in op.blocks:
                yield from block.blocks()
        yield self


@dataclass(eq=False)
class Op:
    kind: str
    args: list[Value]
    results: list[Value]
    position: Position
    attrs: Attributes = field(default_factory=Attributes)
    blocks: list[Block] = field(default_factory=list)
    role: Role | None = None  # who runs it; None for whoever needs it

    def __post_init__(self) -> None:
        for value in self.defined():
            value.op = self

    def defined(self) -> list[Value]:
        values = self.results[:]
        for block in self.blocks:
            values += block.params
        return values

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def body(self) -> Block:
        return self.blocks[0]

    @property
    def left(self) -> int:
        """Which of a product's operands the matrix unit takes as its left one."""
        return int(self.attrs.get("swapped", False))

    def walk(self) -> Iterator[Op]:
        yield self
        for block in self.blocks:
            yield from block.walk()

    def reads(self) -> list[Value]:
        """The values from outside that this op, or anything nested in it, uses."""
        if not self.blocks:
            return self.args
        inner, used = set(ops := list(self.walk())), list[Value]()
        for op in ops:
            used += op.args
            for block in op.blocks:
                used += block.yields
        return [value for value in dict.fromkeys(used) if value.op not in inner]


@dataclass(eq=False)
class Program:
    """A kernel. Once it is split, the body is one `role` op per role."""

    name: str
    position: Position
    arrays: list[Array]
    scalars: dict[int, Value]  # by position among the arguments
    body: Block
    roles: list[Role] = field(default_factory=list)
    channels: list[Channel] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    cluster: int = 1  # blocks that run side by side and share loads
    cluster_axis: int = 0  # the parallel axis along which they are neighbours
    uneven: bool = False  # work items differ in length
    residents: int = 1  # blocks that fit a multiprocessor together, at least
    warps: int = 0
    registers: int = 0  # of each thread, at launch
    scratchpad_bytes: int = 0  # of each resident
    most_residents: int = 1  # that would fit
    port_bytes: int = 0  # more, that the residents share
    queue: int = 0  # commands that a role that commands the units may have in flight
    notes: list[str] = field(default_factory=list)  # what was given up
    slow_paths: list[str] = field(default_factory=list)  # what the user is warned of
    facts: set[Fact] = field(default_factory=set)  # what the passes so far have established
    history: dict[str, str] | None = None  # if it is wanted: the program's text after each pass

    def find(self, *kinds: str) -> list[Op]:
        return [op for op in self.body.walk() if op.kind in kinds]

    @property
    def bodies(self) -> dict[Role, Block]:
        """Each role's own program, once they are split."""
        return {op.role: op.body for op in self.body.ops if op.kind == "role" and op.role}

    @property
    def math_roles(self) -> list[Role]:
        return [role for role in self.roles if not role.fetches]

    @property
    def items(self) -> Op:
        """The one `parallel` op of a simplified program."""
        return self.body.ops[-1]

    @property
    def written(self) -> set[Array]:
        return {op.attrs["window"].array for op in self.find("store")}
