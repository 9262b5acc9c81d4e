"""The body of one role's function.

A role is either a team of workers, or one thread that commands the units. Every worker of a team runs all of its
scalar code and its control flow. They share out only the statements, and meet after each.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from raddle.analysis.statements import is_fused, sunk
from raddle.errors import CompileError
from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op, Value
from raddle.ir.roles import Role
from raddle.targets.chips.emit import commands, loops, sync
from raddle.targets.chips.emit.addresses import Access
from raddle.targets.chips.emit.arithmetic import computed, decoded, encoded, is_arithmetic
from raddle.targets.chips.emit.writer import HELD_BYTES, Writer, scalar_type
from raddle.targets.emit.control import ControlFlow, carried_params

# What each op of the work items' order gives. A resident plays the part of a cluster.
_WORK_ITEM_OPS = {
    "cluster_id": "launch->first + resident",
    "clusters": "RESIDENTS",
}


class RoleWriter(ControlFlow):
    """Writes one role's ops. A variable is a scalar, a `slot`, or the address of a tile in the scratchpad."""

    w: Writer
    queue = "&queue"  # of a role that commands the units

    def __init__(self, w: Writer, role: Role) -> None:
        super().__init__(w, w.program)
        self.role = role
        self.slots: set[Value] = set()  # the IR has them as integers
        # The variable with the next slot that the role will "reserve" or "receive" in each channel.
        self.rings: dict[tuple[str, Channel], str] = {}

    def body(self, block: Block) -> None:
        """Writes the role's whole program, after the variables that keep its place in each ring."""
        for op in block.walk():
            if op.kind in ("reserve", "receive"):
                self._declare_ring(op.kind, op.attrs["channel"])
        self.block(block)

    def _declare_ring(self, kind: str, channel: Channel) -> None:
        """Declares the variable from which ops of this kind take a channel's slots, unless it exists."""
        if (kind, channel) not in self.rings:
            self.rings[kind, channel] = self._new_ring(f"{channel.name}_ring")

    def _new_ring(self, name: str) -> str:
        """Declares a variable that starts at a ring's first slot, and returns the expression for it."""
        ring = self.w.fresh(name)
        self.w.line(f"slot {ring} = {{0}};")
        return ring

    # Variables.

    def _type(self, value: Value) -> str:
        """The C type of a value's variable."""
        if value.shape:
            return "char*"
        return "slot" if value in self.slots else scalar_type(value.dtype)

    def _define(self, value: Value, expression: str) -> None:
        """Declares a value as a constant."""
        self.w.line(f"{self._type(value)} const {self.w.name(value)} = {expression};")

    def _pass_slots_on(self, targets: list[Value], sources: list[Value]) -> None:
        """Notes that a value which comes from a slot is a slot too."""
        for target, source in zip(targets, sources):
            if source in self.slots:
                self.slots.add(target)

    def declarations(self, variables: list[Value], examples: list[Value]) -> list[str]:
        self._pass_slots_on(variables, examples)
        return [f"{self._type(variable)} {self.w.name(variable)};" for variable in variables]

    def assignments(self, targets: list[Value], sources: list[Value]) -> list[str]:
        """The moves, from copies of all their sources if any source is a target too."""
        w = self.w
        new_values = {move.target: w.name(move.source) for move in self.moves(targets, sources)}
        if len(new_values) > 1 and not set(targets).isdisjoint(sources):
            copies = {target: w.fresh("next") for target in new_values}
            w.statements([f"{self._type(x)} const {copies[x]} = {new_values[x]};" for x in new_values])
            new_values = copies
        return [f"{w.name(target)} = {new_value};" for target, new_value in new_values.items()]

    @contextmanager
    def loop_body(self, loop: Op, head: str) -> Iterator[list[Value]]:
        with super().loop_body(loop, head) as passed_on:
            yield passed_on
        self._pass_slots_on(loop.results, carried_params(loop))

    # Ops.

    def plain_op(self, op: Op) -> None:
        if op.kind == "record":
            reason = "rd.print and rd.check do not compile to C; run this kernel in the simulator"
            raise CompileError(reason, op.position)
        if any(map(is_fused, op.results)):
            return  # it is part of a statement, which is written at its sink

        if tile := sunk(op):
            self._statement(op, tile)
        else:
            self._unfused_op(op)

    def _statement(self, sink: Op, tile: Value) -> None:
        """Has the matrix unit or the team make a fused tile for its sink."""
        if self.role.commands_units:
            commands.start_product(self.w, sink, tile, self.queue)
        else:
            loops.statement(self.w, sink, tile)
            self._meet_as_team()

    def _unfused_op(self, op: Op) -> None:
        """Writes an op that is part of no statement."""
        w = self.w
        match op.kind:
            case "reserve" | "receive":
                self._next_slot(op)
            case "acquire" | "wait":
                self._wait(op)
            case "publish" | "release":
                sync.signal(w, self.role, op, self.queue)
            case "barrier":
                sync.meet(w, self.role, op.attrs["roles"])
            case "copy":
                commands.start_copy(w, op, self.queue)
            case "drain":
                self._drain()
            case "draw":
                self._define(op.result, f"launch->first + {w.calls}_signal({sync.DRAWN})")
            case "load":
                self._define(op.result, decoded(Access(w, op).load(), op.result.dtype))
            case "store":
                self._store_scalar(op)
            case "put":
                self._put_scalars(op)
            case "get":
                self._get_scalars(op)
            case "clip_items":
                self._define(op.result, f"minimum({w.name(op.args[0])}, launch->end)")
            case kind if kind in _WORK_ITEM_OPS:
                self._define(op.result, _WORK_ITEM_OPS[kind])
            case _:
                assert is_arithmetic(op.kind)
                self._define(op.result, computed(w, op, [w.name(arg) for arg in op.args]))

    def _wait(self, op: Op) -> None:
        """Waits for a slot. A commanding role gives the signals that it owes meanwhile."""
        for counter, count in sync.awaited(self.w, op):
            if self.role.commands_units:
                self.w.line(f"finish_and_await({self.queue}, {counter}, {count});")
            else:
                self.w.line(f"{self.w.calls}_await({counter}, {count});")

    def _drain(self) -> None:
        """Waits for the role's commands."""
        self.w.line(f"finish({self.queue});")

    def _meet_as_team(self) -> None:
        """Has a team's workers wait for each other. A role that commands the units is one thread."""
        if not self.role.commands_units:
            sync.meet(self.w, self.role, (self.role,))

    def _next_slot(self, op: Op) -> None:
        """Takes the next slot of a channel's ring, and the address of each tile in it."""
        w = self.w
        channel = op.attrs["channel"]
        slot, *tiles = op.results
        self.slots.add(slot)
        self._define(slot, f"advance(&{self.rings[op.kind, channel]}, {channel.depth})")
        for tile, buffer in zip(tiles, channel.buffers):
            address = f"scratchpad + {w.label(buffer)}"
            if channel.depth > 1:
                address += f" + {w.name(slot)}.index * {buffer.slot_bytes}"
            self._define(tile, address)

    def _store_scalar(self, op: Op) -> None:
        """The first worker stores a scalar in an array, and the others wait for it."""
        scalar = op.args[0]
        bits = encoded(self.w.name(scalar), scalar.dtype)
        self.w.line(f"if (me == 0) {Access(self.w, op).store(bits)}")
        self._meet_as_team()

    def _put_scalars(self, op: Op) -> None:
        """The first worker writes scalars to a slot, for another role."""
        w = self.w
        tile, *scalars = op.args
        for index, scalar in enumerate(scalars):
            bits = encoded(w.name(scalar), scalar.dtype)
            w.line(f"if (me == 0) put({w.name(tile)} + {HELD_BYTES * index}, {scalar.dtype.itemsize}, {bits});")

    def _get_scalars(self, op: Op) -> None:
        """Every worker reads the scalars in a slot. They then meet, so that none releases it too soon."""
        tile = self.w.name(op.args[0])
        for index, scalar in enumerate(op.results):
            bits = f"get({tile} + {HELD_BYTES * index}, {scalar.dtype.itemsize})"
            self._define(scalar, decoded(bits, scalar.dtype))
        self._meet_as_team()
