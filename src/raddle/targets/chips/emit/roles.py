"""The function of one role: its control flow, its channels and its commands."""

from raddle.analysis.integers import may_wrap
from raddle.analysis.statements import is_fused, sunk
from raddle.analysis.values import is_zero
from raddle.errors import CompileError
from raddle.ir.core import Block, Channel, Op, Role, Value
from raddle.ir.ops import KINDS
from raddle.targets.chips.emit.loops import Access, statement, steps
from raddle.targets.chips.emit.writer import Writer, c_type, decoded, encoded
from raddle.targets.emit.text import for_head


class RoleWriter:
    def __init__(self, w: Writer, role: Role) -> None:
        self.w, self.role = w, role
        self.slots: set[Value] = set()
        self.rings: dict[tuple[str, Channel], str] = {}

    def body(self, block: Block) -> None:
        w = self.w
        for op in block.walk():
            if op.kind in ("reserve", "receive") and (key := (op.kind, op.attrs["channel"])) not in self.rings:
                self.rings[key] = w.fresh(f"{key[1].name}_ring")
                w.line(f"slot {self.rings[key]} = {{0}};")
        self.block(block)

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.w.position = op.position
            if tile := sunk(op):
                self.statement(op, tile)
            elif op.blocks:
                (self.branch if op.kind == "if" else self.loop)(op)
            elif "channel" in op.attrs and op.kind != "copy":
                self.channel(op, op.attrs["channel"])
            elif not any(map(is_fused, op.results)):
                self.other(op)

    def declare(self, values: list[Value], sources: list[Value]) -> None:
        self.slots.update(value for value, source in zip(values, sources) if source in self.slots)
        if values:
            self.w.line(" ".join(f"{self.type_of(value)} {self.w.name(value)};" for value in values))

    def type_of(self, value: Value) -> str:
        return "char*" if value.shape else "slot" if value in self.slots else c_type(value.dtype)

    def define(self, value: Value, text: str) -> None:
        self.w.line(f"{self.type_of(value)} const {self.w.name(value)} = {text};")

    def assign(self, targets: list[Value], sources: list[Value]) -> None:
        """All at once."""
        w = self.w
        moves = [(target, w.name(source)) for target, source in zip(targets, sources) if target is not source]
        if len(moves) > 1 and not set(targets).isdisjoint(sources):
            saved = [(target, w.fresh("next"), text) for target, text in moves]
            w.line(" ".join(f"{self.type_of(target)} const {name} = {text};" for target, name, text in saved))
            moves = [(target, name) for target, name, _ in saved]
        if moves:
            w.line(" ".join(f"{w.name(target)} = {text};" for target, text in moves))

    def loop(self, op: Op) -> None:
        w, params = self.w, op.body.params[op.kind == "for" :]
        initial = op.args[len(op.args) - len(params) :]
        self.declare(params, initial)
        self.assign(params, initial)
        head = for_head(op, w.name, may_wrap(op, w.program)) if op.kind == "for" else f"while ({w.name(params[0])})"
        with w.block(head):
            self.block(op.body)
            self.assign(params, op.body.yields)
        w.names.update(zip(op.results, map(w.name, params)))
        self.slots.update(result for result, param in zip(op.results, params) if param in self.slots)

    def branch(self, op: Op) -> None:
        w = self.w
        self.declare(op.results, op.blocks[1].yields)
        for head, side in zip((f"if ({w.name(op.args[0])})", "else"), op.blocks):
            if side.ops or side.yields or side is op.body:
                with w.block(head):
                    self.block(side)
                    self.assign(op.results, side.yields)

    def meet(self, roles: tuple[Role, ...]) -> None:
        number, teams = self.w.meetings.index(roles), self.w.program.math_roles
        parties = " + ".join(f"team_size(resident * {len(teams)} + {teams.index(role)})" for role in roles)
        call = f"port_meet(&state->meetings[resident][{number}], {'team' if roles == (self.role,) else parties});"
        self.w.line(f"if (team > 1) {call}" if len(roles) == 1 else call)

    def statement(self, sink: Op, tile: Value) -> None:
        if sink.kind == "record":
            reason = "rd.print and rd.check do not compile to C; run this kernel in the simulator"
            raise CompileError(reason, sink.position)
        if not self.role.commands_units:
            statement(self.w, sink, tile)
            return self.meet((self.role,))
        product = tile.kind == "dot"
        a, b, *onto = tile.source.args if product else (None, None, *([] if is_zero(tile) else [tile]))
        tiles = {"a": a, "b": b, "onto": onto[0] if onto else None, "c": sink.args[0]}
        fields = [f".{name} = {self.port_tile(x)}" for name, x in tiles.items() if x]
        fields += [f".rows = {tile.shape[0]}", f".columns = {tile.shape[1]}"]
        fields += [f".depth = {a.shape[1]}", f".type = PORT_{a.dtype.name.upper()}"] if a else []
        return self.w.line(f"start_product(&queue, (port_product){{{', '.join(fields)}}});")

    def port_tile(self, tile: Value) -> str:
        order = 1
        while not tile.in_scratchpad:
            order, tile = -order if tile.kind == "transpose" else order, tile.source.args[0]
        return "{{{}, {}, {}}}".format(self.w.name(tile), *steps(tile)[::order])

    def channel(self, op: Op, channel: Channel) -> None:
        w, channels = self.w, self.w.program.channels
        if op.kind in ("reserve", "receive"):
            self.slots.add(op.result)
            self.define(op.result, f"advance(&{self.rings[op.kind, channel]}, {channel.depth})")
            for tile, buffer in zip(op.results[1:], channel.buffers):
                index = f" + {w.name(op.result)}.index * {buffer.slot_bytes}" * (channel.depth > 1)
                self.define(tile, f"scratchpad + {w.label(buffer)}{index}")
        elif self.role.commands_units or channel.consumers != [
            channel.producer
        ]:  # or else the team's meetings order it all
            slot, first = w.name(op.args[0]), sum(x.depth for x in channels[: channels.index(channel)])
            counter = f"&slots[{first} + {slot}.index].{'full' if op.kind in ('wait', 'publish') else 'empty'}"
            if op.kind in ("publish", "release"):
                w.line(
                    f"signal_when_done(&queue, {counter});"
                    if self.role.commands_units
                    else f"if (me == 0) port_signal({counter});"
                )
            else:
                count = f"{slot}.lap + 1" if op.kind == "wait" else f"{slot}.lap * {len(channel.consumers)}"
                w.line(
                    f"{'finish_and_await(&queue, ' if self.role.commands_units else 'port_await('}{counter}, {count});"
                )

    def other(self, op: Op) -> None:
        w, args = self.w, [self.w.name(arg) for arg in op.args]
        match op.kind:
            case "copy":
                self.copy(op)
            case "load":
                self.define(op.result, decoded(Access(w, op).load(()), op.result.dtype))
            case "store":
                w.line(f"if (me == 0) {Access(w, op).store((), encoded(args[0], op.args[0].dtype))}")
            case "put":
                for i, scalar in enumerate(op.args[1:]):
                    bits = encoded(w.name(scalar), scalar.dtype)
                    w.line(f"if (me == 0) put({args[0]} + {4 * i}, {scalar.dtype.itemsize}, {bits});")
            case "get":
                for i, scalar in enumerate(op.results):
                    self.define(scalar, decoded(f"get({args[0]} + {4 * i}, {scalar.dtype.itemsize})", scalar.dtype))
            case "barrier":
                self.meet(op.attrs["roles"])
            case "drain":
                w.line("finish(&queue);")
            case "cluster_id":
                self.define(op.result, "launch->first + resident")
            case "clusters":
                self.define(op.result, "RESIDENTS")
            case "draw":
                self.define(op.result, "launch->first + port_signal(&state->drawn)")
            case "clip_items":
                self.define(op.result, f"minimum({args[0]}, launch->end)")
            case "record":
                self.statement(op, op.args[0])
            case _:
                assert KINDS[op.kind].elementwise or op.kind == "convert"
                self.define(op.result, w.spelled(op, args))
        if op.kind in ("get", "store") and not self.role.commands_units:
            self.meet((self.role,))

    def copy(self, op: Op) -> None:
        tile, access = op.args[1], Access(self.w, op)
        layout, starts, axes = tile.scratch, access.starts, access.window.axes
        extents = dict(zip(axes, tile.shape))
        inner, *outer = axes if layout.flipped else axes[::-1]
        rows, stride = (extents[outer[0]], access.stride(outer[0])) if outer else (1, "0")
        kept = access.part(starts, outer[0], rows, axes) if outer else "(range){0, 1}"
        fields = [
            self.w.name(tile),
            access.address(starts),
            layout.row_bytes,
            stride,
            rows,
            extents[inner] * access.size,
        ]
        copy = f"(port_copy){{{', '.join(map(str, fields))}}}"
        self.w.line(
            f"start_copy(&queue, {copy}, {access.size}, {kept}, {access.part(starts, inner, extents[inner], axes)});"
        )
