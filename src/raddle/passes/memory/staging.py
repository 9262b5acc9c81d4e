"""The buffers through which a role's stores leave, so that the copy engine can write them to their arrays.

Each warp has its own part of such a buffer, for its own rows of a tile. So warps need not wait for each other.
"""

from collections.abc import Container
from dataclasses import dataclass

from raddle.ir.channels import Buffer
from raddle.ir.core import Op, Program
from raddle.ir.roles import Role
from raddle.ir.types import cdiv, float16, float32
from raddle.passes.memory.channels import add_buffer
from raddle.passes.memory.lifetimes import Lifetime
from raddle.passes.schedule import Schedule
from raddle.targets.matrix import MatrixInstruction

SUMS_STEP = 8  # columns; staged rows of an odd multiple of this many spread over the banks
_MOST_SLOTS = 2  # one is filled while the other is copied out
_STORES_ALIGNMENT = 1024  # bytes, after which a swizzle repeats
_SUMS_ALIGNMENT = 128  # bytes, which the copy engine asks of anything that it reads


@dataclass
class Staging:
    """A role's buffer, and the stores that are to leave through it."""

    role: Role
    buffer: Buffer
    stores: list[Op]

    def lifetime(self) -> Lifetime:
        """When the buffer is in use."""
        return Lifetime(self.buffer.name, [self.buffer], self.stores, writer=self.role, readers=[self.role])

    def turns_tiles(self, looped: Container[Op]) -> bool:
        """Whether a store in a loop transposes its tile on the way. From registers, that would move single elements."""
        return any(store in looped and _transposes(store) for store in self.stores)

    def turns_every_tile(self) -> bool:
        """Whether each of its stores transposes its tile on the way."""
        return all(map(_transposes, self.stores))

    def pad(self, is_padded: bool) -> None:
        """Gives padding to the rows of those atomic adds that gain by it, or takes it away again."""
        before = max(map(_staged_columns, self.stores))
        for add in self.stores:
            add.attrs.pop("padding", None)
            if is_padded and _gains_by_padding(add):
                add.attrs["padding"] = SUMS_STEP
        self.buffer.slot_bytes = self.buffer.slot_bytes // before * max(map(_staged_columns, self.stores))

    def attach(self) -> None:
        """Tells the stores of the buffer, unless all its slots have been given up."""
        if self.buffer.bytes:
            for store in self.stores:
                store.attrs["staging"] = self.buffer


def stage_stores(program: Program, schedule: Schedule, matrix: MatrixInstruction) -> list[Staging]:
    """Adds a buffer for each role's plain stores. In a slot, each warp has room for some 16-bit columns of its rows."""
    stagings = []
    for role in program.computing_roles:
        stores = [op for op in _bulk_stores(program, role) if "atomic" not in op.attrs]
        if stores:
            slot_bytes = _rows(role, matrix) * matrix.staged_columns * float16.itemsize
            buffer = add_buffer(program, "staging", slot_bytes, _STORES_ALIGNMENT)
            pieces = sum(cdiv(_columns(store), matrix.staged_columns) for store in stores)
            buffer.slots = min(_MOST_SLOTS, pieces)
            if schedule.staging is not None:
                buffer.slots = min(buffer.slots, schedule.staging)
            stagings.append(Staging(role, buffer, stores))
    return stagings


def stage_sums(program: Program, matrix: MatrixInstruction) -> list[Staging]:
    """Adds a buffer for each role's atomic adds. Each warp has room for its rows of the widest."""
    stagings = []
    for role in program.computing_roles:
        adds = [op for op in _bulk_stores(program, role) if "atomic" in op.attrs]
        if adds:
            slot_bytes = _rows(role, matrix) * max(map(_columns, adds)) * float32.itemsize
            stagings.append(Staging(role, add_buffer(program, "sums", slot_bytes, _SUMS_ALIGNMENT), adds))
    return stagings


def _gains_by_padding(add: Op) -> bool:
    """Whether an atomic add could be sent in one command, if each staged row had some unused columns after it.

    To spread over the banks, a staged row must be an odd multiple of SUMS_STEP wide. Any other row is sent in two
    pieces, or else padded. Padding must fall outside the array, where the copy engine drops it.
    """
    array, columns = add.attrs["window"].array, _columns(add)
    if _transposes(add) or columns % (2 * SUMS_STEP):
        return False
    inner = array.storage().inner
    size = None if inner is None else array.sizes[inner].literal
    return size is not None and size <= columns


def _staged_columns(add: Op) -> int:
    """The columns that each row of an atomic add takes in its buffer."""
    return _columns(add) + add.attrs.get("padding", 0)


def _transposes(store: Op) -> bool:
    """Whether a thread's neighbouring elements of the tile lie along another axis than the array's do."""
    window = store.attrs["window"]
    by_columns: bool = window.array.storage().inner == window.axes[0]
    return by_columns != store.args[0].registers.is_transposed


def _bulk_stores(program: Program, role: Role) -> list[Op]:
    """The role's stores and atomic adds that the copy engine could do."""
    return [op for op in program.find("store") if op.attrs["bulk"] and op.role is role]


def _rows(role: Role, matrix: MatrixInstruction) -> int:
    """The rows that all of a role's warps stage at a time."""
    assert matrix.rows_per_warp is not None
    return role.warps * matrix.rows_per_warp


def _columns(store: Op) -> int:
    """The stored tile's extent along the axis that lies side by side in registers."""
    tile = store.args[0]
    return tile.registers.extents(tile.shape)[-1]
