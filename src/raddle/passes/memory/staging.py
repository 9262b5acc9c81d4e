"""The buffers through which a role's stores leave, so that the copy engine can write them to their arrays.

Each warp has its own part of such a buffer, for its own rows of a tile. So warps need not wait for each other.
"""

from collections.abc import Container
from dataclasses import dataclass

from raddle.analysis.nesting import in_loops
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
    unpadded_bytes: int = 0  # of a slot for atomic adds

    def lifetime(self) -> Lifetime:
        """When the buffer is in use."""
        return Lifetime(self.buffer.name, [self.buffer], self.stores, writer=self.role, readers=[self.role])

    def turns_tiles(self, looped: Container[Op]) -> bool:
        """Whether a store in a loop transposes its tile on the way. From registers, that would move single elements."""
        return any(store in looped and _transposes(store) for store in self.stores)

    def turns_every_tile(self) -> bool:
        """Whether each of its stores transposes its tile on the way."""
        return all(map(_transposes, self.stores))

    def unpad(self) -> bool:
        """Takes the padding from the rows of its atomic adds, and returns whether that frees any bytes."""
        if self.buffer.slot_bytes == self.unpadded_bytes:
            return False
        self.buffer.slot_bytes = self.unpadded_bytes
        for store in self.stores:
            store.attrs.pop("padding", None)
        return True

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
    """Adds a buffer for each role's atomic adds. Each warp has room for its rows of the widest.

    But an add that comes once an item goes from registers, if it would take more room than those in loops do.
    """
    looped = in_loops(program.body)
    stagings = []
    for role in program.computing_roles:
        adds = [op for op in _bulk_stores(program, role) if "atomic" in op.attrs]
        if looped_widths := [_columns(add) for add in adds if add in looped]:
            adds = [add for add in adds if _columns(add) <= max(looped_widths)]
        if adds:
            for add in adds:
                if _gains_by_padding(add):
                    add.attrs["padding"] = SUMS_STEP
            column_bytes = _rows(role, matrix) * float32.itemsize
            widest = max(_columns(add) + add.attrs.get("padding", 0) for add in adds)
            buffer = add_buffer(program, "sums", widest * column_bytes, _SUMS_ALIGNMENT)
            stagings.append(Staging(role, buffer, adds, unpadded_bytes=max(map(_columns, adds)) * column_bytes))
    return stagings


def _gains_by_padding(add: Op) -> bool:
    """Whether an atomic add's rows need padding to spread over the banks, and that would lie past their array's end.

    The copy engine then takes each row whole, and drops the padding. Otherwise the rows go in two pieces of odd widths,
    which end within lines of L2 and so take half as many requests again.
    """
    array, columns = add.attrs["window"].array, _columns(add)
    if _transposes(add) or columns % (2 * SUMS_STEP):
        return False
    inner = array.storage().inner
    size = None if inner is None else array.sizes[inner].literal
    return size is not None and size <= columns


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
