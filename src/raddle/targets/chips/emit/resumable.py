"""A commanding role as a function that returns where it would wait, and goes on from there when it is called again.

Hexagon's matrix unit is held by one thread, which must run such roles for all the residents. Their variables are the
fields of a frame, `my`, and each wait is a case of one `switch`:

    wait slot                       RESUME_WHEN(1, chip_reached(&counters[..], my->slot_1.lap + 1));
    n = add i, 1            =>      my->n_1 = add(my->i_1, 1);
"""

from raddle.ir.core import Block, Op, Value
from raddle.ir.roles import Role
from raddle.targets.chips.emit import sync
from raddle.targets.chips.emit.roles import RoleWriter
from raddle.targets.chips.emit.writer import Writer


class ResumableWriter(RoleWriter):
    """Writes the body of such a function, and gathers the fields of its frame."""

    queue = "&my->queue"

    def __init__(self, w: Writer, role: Role) -> None:
        super().__init__(w, role)
        self.fields = ["int at;", "commands queue;"]
        self._waits = 0

    def body(self, block: Block) -> None:
        w = self.w
        names = w.names.copy()  # other roles know some of these values too, by names of their own
        with w.block("switch (my->at)"):
            w.line("case 0:;")
            super().body(block)
            w.line("my->at = ENDED; my->queue.thread->has_moved = 1;")
        w.names = names

    def _field(self, c_type: str, name: str) -> str:
        """Adds a field to the frame, and returns the expression for it."""
        field = self.w.fresh(name)
        self.fields.append(f"{c_type} {field};")
        return f"my->{field}"

    def _new_ring(self, name: str) -> str:
        return self._field("slot", name)

    def _define(self, value: Value, expression: str) -> None:
        self.w.names[value] = self._field(self._type(value), value.name)
        self.w.line(f"{self.w.name(value)} = {expression};")

    def declarations(self, variables: list[Value], examples: list[Value]) -> list[str]:
        self._pass_slots_on(variables, examples)
        for variable in variables:
            self.w.names[variable] = self._field(self._type(variable), variable.name)
        return []

    def index_declaration(self, index: Value) -> str:
        self.w.names[index] = self._field("int", index.name)
        return self.w.name(index)

    def _wait(self, op: Op) -> None:
        self._waits += 1
        reached = [f"chip_reached({counter}, {count})" for counter, count in sync.awaited(self.w, op)]
        self.w.line(f"RESUME_WHEN({self._waits}, {' && '.join(reached)});")

    def _drain(self) -> None:
        """The thread finishes all copies when every role has ended."""
