"""Values, ops, blocks and programs. `ops.py` says what each kind of op means.

A program's body is a block, a block is a list of ops, and an op takes values and defines new ones. A loop or a branch
is an op that has blocks of its own. Each value is defined once, and all four are compared by identity.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raddle.errors import Position
from raddle.ir.arrays import Array
from raddle.ir.attributes import Attributes
from raddle.ir.channels import Buffer, Channel
from raddle.ir.facts import Fact
from raddle.ir.layouts import Fused, Registers, Scratch
from raddle.ir.roles import Role
from raddle.ir.types import DType, Shape, int32


@dataclass(eq=False)
class Value:
    """A scalar or a tile. `op` defines it, as a result or a block's parameter, unless it is an input or a literal."""

    dtype: DType
    shape: Shape = ()  # a scalar has no axes
    name: str = ""  # of the user's variable, for messages and generated text
    place: Registers | Fused | Scratch | None = None  # where a tile lies and in what layout, once a pass has decided
    literal: Any = None  # its number, if that is known at compile time
    op: Op | None = field(default=None, repr=False)
    keeper: Role | None = None  # the role that holds a tile which a loop or branch carries

    def like(self) -> Value:
        """A new value with this one's type, name, place and role, which no op defines yet."""
        return Value(self.dtype, self.shape, self.name, self.place, keeper=self.role)

    @property
    def role(self) -> Role | None:
        """The role that has this value, or None if every role can compute it."""
        op = self.op
        if op is None:
            return self.keeper
        if op.role is None and op.blocks:
            return self.keeper
        return op.role

    @property
    def size(self) -> int:
        """How many elements it has."""
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """The kind of the op that defines it, or "input" if none does."""
        return self.op.kind if self.op else "input"

    @property
    def source(self) -> Op:
        """The op that defines it, where one is known to."""
        assert self.op is not None
        return self.op

    @property
    def registers(self) -> Registers:
        """The layout of a tile that is known to be in registers."""
        assert isinstance(self.place, Registers)
        return self.place

    @property
    def scratch(self) -> Scratch:
        """The layout of a tile that is known to be in the scratchpad."""
        assert isinstance(self.place, Scratch)
        return self.place

    @property
    def in_scratchpad(self) -> bool:
        """Whether it is a tile that has been placed in the scratchpad."""
        return isinstance(self.place, Scratch)

    @property
    def identity(self) -> object:
        """A key that is equal for two values exactly when they are one value or equal literals."""
        return self if self.literal is None else (self.dtype, self.literal.tobytes())


def literal(number: Any, dtype: DType = int32) -> Value:
    """A scalar that holds this number, rounded to the type. A float that is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return Value(dtype, literal=dtype.type(number))


@dataclass(eq=False)
class Block:
    """Ops that run in order. The op that owns the block gives it `params`, and gets its `yields` back."""

    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op in program order, each before those nested in it."""
        return _walk(self.ops)

    def blocks(self) -> Iterator[Block]:
        """This block and all within it, innermost first."""
        for op in list(self.ops):
            for block in op.blocks:
                yield from block.blocks()
        yield self


@dataclass(eq=False)
class Op:
    """One operation, with the line of the user's source that it comes from."""

    kind: str  # the name of a row of the table in `ops.py`
    args: list[Value]
    results: list[Value]
    position: Position
    attrs: Attributes = field(default_factory=Attributes)
    blocks: list[Block] = field(default_factory=list)
    role: Role | None = None  # who runs it; None for whoever needs it

    def __post_init__(self) -> None:
        """Makes this op the source of the values that it defines."""
        for value in self.defined():
            value.op = self

    def defined(self) -> list[Value]:
        """Its results, and the parameters of its blocks."""
        values = self.results[:]
        for block in self.blocks:
            values += block.params
        return values

    @property
    def result(self) -> Value:
        """Its first result, which for most kinds is the only one."""
        return self.results[0]

    @property
    def body(self) -> Block:
        """Its first block: a loop's body, or the side that a branch takes if its condition is true."""
        return self.blocks[0]

    @property
    def left(self) -> int:
        """The index of the operand of a product that the matrix unit takes as its left one."""
        return 1 if self.attrs.get("swapped") else 0

    def walk(self) -> Iterator[Op]:
        """This op, and then all those nested in it, in program order."""
        return _walk((self,))

    def reads(self) -> list[Value]:
        """The values from outside that this op, or anything nested in it, uses."""
        if not self.blocks:
            return self.args
        inside: set[Op] = set()
        used: list[Value] = []
        for op in self.walk():
            inside.add(op)
            used += op.args
            for block in op.blocks:
                used += block.yields
        return [value for value in dict.fromkeys(used) if value.op not in inside]


def _walk(ops: Iterable[Op]) -> Iterator[Op]:
    """These ops, each followed by those nested in it.

    Every pass walks its program many times. A recursive generator would hand each op up through every level of nesting,
    so this one keeps a stack of its own.
    """
    unfinished = [iter(ops)]
    while unfinished:
        for op in unfinished[-1]:
            yield op
            if op.blocks:
                for block in reversed(op.blocks):
                    unfinished.append(iter(block.ops))
                break
        else:
            unfinished.pop()


@dataclass(eq=False)
class Program:
    """A kernel. Once it is split, the body is some scalar ops and then one `role` op for each role."""

    name: str
    position: Position
    arrays: list[Array]
    scalars: dict[int, Value]  # by position among the arguments
    body: Block

    # How it is divided.
    roles: list[Role] = field(default_factory=list)
    channels: list[Channel] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)

    # How it is launched.
    item_counts: list[Value] = field(default_factory=list)  # along each parallel axis; the setup computes them
    minor_axis: int = 0  # the one along which a row of items runs
    cluster: int = 1  # blocks that run side by side and share loads
    cluster_axis: int = 0  # the parallel axis along which they are neighbours
    uneven: bool = False  # work items differ in length
    sloping: bool = False  # their lengths rise or fall along the minor axis
    shares_sums: bool = False  # the items along that axis add to the same elements
    evicts_first: bool = False  # what the copy engine loads is the first to leave L2
    residents: int = 1  # blocks that fit a multiprocessor together, at least
    capability: int = 0  # of the GPUs that it is for, as a machine has it
    warps: int = 0  # of each block
    registers: int = 0  # of each thread, at launch
    scratchpad_bytes: int = 0  # of each resident
    most_residents: int = 1  # that would fit
    port_bytes: int = 0  # more of the scratchpad, that the residents share
    queue: int = 0  # commands that a role that commands the units may have in flight

    # What compiling it has found.
    notes: list[str] = field(default_factory=list)  # what was given up
    slow_paths: list[str] = field(default_factory=list)  # what the user is warned of
    runner_up: dict[str, Any] | None = None  # another schedule, as data, that is nearly as cheap
    facts: set[Fact] = field(default_factory=set)  # what the passes so far have established
    history: dict[str, str] | None = None  # if it is wanted: the program's text after each pass

    def find(self, *kinds: str) -> list[Op]:
        """The ops of these kinds, at any depth, in program order."""
        return [op for op in self.body.walk() if op.kind in kinds]

    @property
    def bodies(self) -> dict[Role, Block]:
        """Each role's own program, once they are split."""
        return {op.role: op.body for op in self.body.ops if op.kind == "role" and op.role}

    @property
    def setup(self) -> list[Op]:
        """The scalar ops that all the roles start with, once they are split. The host runs them too, to count items."""
        return [op for op in self.body.ops if op.kind != "role"]

    @property
    def computing_roles(self) -> list[Role]:
        """The roles that compute, as opposed to those that fill the scratchpad."""
        return [role for role in self.roles if not role.fetches]

    @property
    def items(self) -> Op:
        """The loop over work items: the one `parallel` op of a simplified program."""
        return self.body.ops[-1]

    @property
    def written(self) -> set[Array]:
        """The arrays that it stores to."""
        return {op.attrs["window"].array for op in self.find("store")}

    @property
    def sizes(self) -> set[Value]:
        """The scalars that hold the sizes of its arrays."""
        return {size for array in self.arrays for size in array.sizes}
