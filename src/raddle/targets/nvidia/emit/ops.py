"""Which function writes each kind of op, other than loops and branches. Those that take a line or two are here."""

from collections.abc import Callable

from raddle.ir.core import Op
from raddle.ir.fields import Table
from raddle.ir.ops import KINDS, REDUCTIONS
from raddle.machines.capabilities import HOPPER
from raddle.targets.nvidia.copying import TMA
from raddle.targets.nvidia.emit import (
    bulk,
    exponents,
    matrix,
    memory,
    operands,
    pairs,
    probes,
    rows,
    shared,
    stores,
    sync,
    tables,
    takes,
    vector,
    windows,
)
from raddle.targets.nvidia.emit.parameters import Parameter
from raddle.targets.nvidia.emit.picks import pick
from raddle.targets.nvidia.emit.products import products_of
from raddle.targets.nvidia.emit.scatter import scatter
from raddle.targets.nvidia.emit.writer import Writer

# Each of these, followed by the number of blocks in a cluster, is the op's result.
_PLACE_IN_GRID = {"cluster_id": "blockIdx.x /", "clusters": "gridDim.x /", "rank": "blockIdx.x %"}


def write_op(w: Writer, op: Op) -> None:
    """Writes an op that is neither a loop nor a branch."""
    if w.role.threads_report_copies and rows.divides_by_a_scalar(op):
        rows.divide(w, op)
    elif exponents.must_not_be_fused(op):
        exponents.unfused(w, op)
    elif KINDS[op.kind].elementwise:
        vector.elementwise(w, op)
    else:
        _WRITERS[op.kind](w, op)


def _unpack(w: Writer, op: Op) -> None:
    """Makes floats of some bits of integers, by a table or as the numbers that they are."""
    field = op.attrs["field"]
    if isinstance(field, Table):
        tables.unpack(w, op, field)
    else:
        pairs.unpack(w, op, field)


def _read(w: Writer, op: Op) -> None:
    """Moves a tile from shared memory to registers, with its elements in their order or at some offsets."""
    if "offsets" in op.attrs:
        takes.read(w, op)
    else:
        shared.read(w, op)


def _copy(w: Writer, op: Op) -> None:
    """Fills a tile in shared memory, by the role's copy method."""
    if w.role.copy_method is TMA:
        bulk.load(w, op)
    elif op.attrs["window"].rows:
        rows.copy(w, op)
    elif op.attrs["channel"].threads_report_copies:
        windows.copy(w, op)
    else:
        memory.copy(w, op)


def _store(w: Writer, op: Op) -> None:
    """Stores to an array: by TMA if the op has bytes to stage the tile in, and otherwise from the threads.

    Only some lanes may store. Unless the warp meets straight after, ptxas can take a loop around the store for one in
    which the lanes part, and then keeps its descriptors out of uniform registers.
    """
    if "staging" in op.attrs:
        bulk.store(w, op)
    elif op.attrs["window"].scattered:
        scatter(w, op)
    else:
        stores.store(w, op)
    if not w.role.is_one_thread:
        w.line("__syncwarp();")


def _collect(w: Writer, op: Op) -> None:
    """Writes the copy of a finished accumulator into an ordinary tile, unless it is in one already."""
    accumulator = op.args[0]
    if accumulator in w.in_flight:
        w.line(f"{w.declaration(op.result)}; {products_of(w).move(w, accumulator, op.result, inwards=False)}")
    else:
        w.names[op.result] = w.name(accumulator)


def _fence(w: Writer, op: Op) -> None:
    """Orders the thread's own accesses with those that TMA and wgmma make. Other GPUs have no such units."""
    if w.program.capability == HOPPER:
        w.line("async_fence();")


def _drain(w: Writer, op: Op) -> None:
    """Waits until the TMA stores that the first lane has started have left shared memory, or for its copies."""
    if w.role.threads_report_copies or w.program.capability != HOPPER:
        rows.drain(w)
    else:
        w.line("if (lane == 0) tma_store_wait<0>();")


def _place_in_grid(w: Writer, op: Op) -> None:
    """Defines the number of this cluster, the count of clusters, or the rank of this block in its cluster."""
    w.define_scalar(op.result, f"{_PLACE_IN_GRID[op.kind]} {w.program.cluster}")


def _draw(w: Writer, op: Op) -> None:
    """Takes the next number from the launch's counter. It is drawn once per item, so it wraps back to 0 by itself."""
    counter = w.parameter(Parameter("counter"), "u32*", "counter")
    items = w.name(op.args[0])
    w.define_scalar(op.result, f"atomicInc({counter}, {items} - 1)")


_WRITERS: dict[str, Callable[[Writer, Op], None]] = {
    # Tiles in registers.
    "convert": vector.convert,
    "unpack": _unpack,
    "look_up": tables.look_up,
    "arange": vector.arange,
    "broadcast": vector.broadcast,
    "reshape": vector.view,
    "transpose": vector.view,
    "slice": vector.part,
    "pick": pick,
    "stripes": vector.stripes,
    "take": takes.take,
    "pad": vector.pad,
    "cumsum": vector.cumsum,
    "extreme": exponents.extreme,
    "exponent": exponents.exponent,
    **dict.fromkeys(REDUCTIONS, vector.reduce),
    # Arrays.
    "load": memory.load,
    "gather": memory.gather,
    "store": _store,
    "copy": _copy,
    "drain": _drain,
    # Shared memory.
    "read": _read,
    "write": shared.write,
    "put": shared.put,
    "get": shared.get,
    "fence": _fence,
    # Products.
    "make_operand": operands.make_operand,
    "issue": lambda w, op: products_of(w).issue(w, op),
    "await": lambda w, op: products_of(w).wait(w, op),
    "collect": _collect,
    "hold": lambda w, op: products_of(w).hold(w, op),
    "invert_blocks": matrix.invert_blocks,
    # Channels and barriers.
    "reserve": sync.next_slot,
    "receive": sync.next_slot,
    "acquire": sync.wait,
    "wait": sync.wait,
    "publish": sync.publish,
    "release": sync.release,
    "barrier": sync.role_barrier,
    "take_turn": sync.take_turn,
    "pass_turn": sync.pass_turn,
    # Work items.
    **dict.fromkeys(_PLACE_IN_GRID, _place_in_grid),
    "draw": _draw,
    # What the host looks at.
    "record": probes.record,
}
