"""One role's program: its loops and branches, with what they need on Hopper, and the stamps of a profile."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from raddle.ir.core import Block, Op, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role
from raddle.machines.capabilities import HOPPER
from raddle.machines.hopper import WARP_LANES
from raddle.targets.emit.control import ControlFlow, carried_params
from raddle.targets.nvidia.copying import TMA
from raddle.targets.nvidia.emit import bulk, chaining, probes, sync
from raddle.targets.nvidia.emit.ops import write_op
from raddle.targets.nvidia.emit.products import products_of
from raddle.targets.nvidia.emit.recompute import Recompute
from raddle.targets.nvidia.emit.writer import Writer

# Only a shuffle hides the lane from ptxas too, which would keep an address for each fragment.
_SHUFFLED_LANE = "place[1] = __shfl_sync(~0u, lane, lane);"


class RoleWriter(ControlFlow):
    """Writes a role's ops.

    A tile in registers is an array in each thread. An accumulator in flight has no variable: it lies in PTX registers
    that `matrix` names.
    """

    w: Writer

    def __init__(self, w: Writer) -> None:
        super().__init__(w, w.program)
        self.products = products_of(w)

    def body(self, role: Role) -> None:
        """Writes a role's whole program, after the variables that last throughout it."""
        w = self.w
        body = self.program.bodies[role]
        w.role = role
        w.line(f"const u32 warp = block_warp - {role.first_warp};  // the {role.name} role")
        sync.begin_role(w, body)
        self.products.declare(w, body)
        if any("staging" in op.attrs for op in body.walk()):
            w.line("u32 staged = 0;")
        if w.stamping:
            probes.begin_stamps(w)
        self.block(body)

    def block(self, block: Block) -> None:
        """Writes a block's ops, with the stamps that a profile wants around them."""
        w = self.w
        may_signal = w.program.capability == HOPPER or any(KINDS[op.kind].unit == "sync" for op in block.walk())
        if may_signal:
            sync.forget_meetings(w)
        has_worked = True  # since the last stamp; if not, that one serves as the stamp before the next op
        for place, op in enumerate(block.ops):
            if op.kind == "acquire" and w.role.copy_method is TMA:
                self._prepare_copies(block.ops[place + 1 :])
            w.position = op.position
            if op is w.first_access:
                chaining.wait(w, op)
            if has_worked and w.stamping.get(op):
                probes.stamp_before(w)
            self.op(op)
            if op in w.stamping:
                probes.stamp_after(w, op)
                has_worked = False
            elif op.blocks or KINDS[op.kind].unit not in ("none", "sync"):
                has_worked = True
        if may_signal:
            sync.forget_meetings(w)

    def _prepare_copies(self, following: list[Op]) -> None:
        """Writes what the copies among the first of these ops can do before their slot is empty."""
        for copy in takewhile(lambda op: op.kind == "copy", following):
            self.w.position = copy.position
            bulk.prepare_load(self.w, copy)

    def plain_op(self, op: Op) -> None:
        w = self.w
        puts_a_tile = op.kind in ("store", "write") and op.args[0].shape and not w.role.is_one_thread
        if puts_a_tile and w.recompute >= Recompute.EACH_STORE:
            with w.block(""):
                self._own_coordinates(_SHUFFLED_LANE)
                write_op(w, op)
        else:
            write_op(w, op)

    def declarations(self, variables: list[Value], examples: list[Value]) -> list[str]:
        return [f"{self.w.declaration(variable)};" for variable in variables if variable not in self.w.in_flight]

    def assignments(self, targets: list[Value], sources: list[Value]) -> list[str]:
        """The moves into accumulators in flight, and then those into variables."""
        w = self.w
        moves = self.moves(targets, sources)
        statements = [
            self.products.move(w, target, source, inwards=True) for target, source in moves if target in w.in_flight
        ]

        to_variables = [move for move in moves if move.target not in w.in_flight]
        changing = {w.name(move.target) for move in to_variables}
        for target, source in to_variables:
            new_value = w.name(source)
            if new_value in changing:
                new_value = self._saved(new_value, like=target)
            if isinstance(target.place, Registers):
                statements.append(f"assign({w.name(target)}, {new_value});")
            else:
                statements.append(f"{w.name(target)} = {new_value};")
        return statements

    def _saved(self, variable: str, like: Value) -> str:
        """Copies a variable that is about to change, and returns the name of the copy."""
        copy = self.w.fresh(like.name)
        self.w.line(f"{self.w.declaration(like, copy)}; assign({copy}, {variable});")
        return copy

    def before_loop(self, loop: Op) -> None:
        self.products.before_loop(self.w, loop)

    def copy_bounds(self, loop: Op) -> dict[Value, str]:
        """Pins a computed stop, or NVRTC may work it out anew at the end of each step.

        If that ends in a negation, as `rd.cdiv` does, ptxas 13.0 moves the comparison above the making of its operand.
        """
        stop = loop.args[1]
        if not stop.op or stop.literal is not None:
            return {}
        pinned = self.w.fresh("stop")
        self.w.line(f"int {pinned} = {self.w.name(stop)}; pin({pinned});")
        return {stop: pinned}

    @contextmanager
    def loop_body(self, loop: Op, head: str) -> Iterator[list[Value]]:
        """Writes a loop that is never unrolled.

        Between steps, a carried tile stays in the accumulator that makes it, if it can. It is moved in before the
        loop, and out at the start of each step and after the loop. So a step need not pass it on.
        """
        w = self.w
        accumulators = self.products.carried_in_accumulators(w, loop)
        passed_on = [
            param if param in accumulators else yielded
            for param, yielded in zip(carried_params(loop), loop.body.yields)
        ]

        self._move_carried(accumulators, inwards=True)
        with w.block(f'_Pragma("unroll 1") {head}'):
            self._recompute_coordinates(loop)
            self._move_carried(accumulators, inwards=False)
            yield passed_on
            if "once" in loop.attrs:
                w.line("break;")
        self.products.after_loop(w, loop)
        self._move_carried(accumulators, inwards=False)

    def _move_carried(self, accumulators: dict[Value, Value], inwards: bool) -> None:
        """Copies each of these carried tiles into its accumulator, or out of it."""
        for tile, accumulator in accumulators.items():
            self.w.line(self.products.move(self.w, accumulator, tile, inwards))

    def _recompute_coordinates(self, loop: Op) -> None:
        """Gives a step a `warp` and a `lane` of its own, if the level of `Recompute` asks for that.

        They are pinned, so the compiler cannot tell that they never change. It then cannot lift what is computed from
        them out of the loop, where that would hold registers.
        """
        w = self.w
        is_over_items = loop in self.program.bodies[w.role].ops and not w.role.is_one_thread
        if is_over_items and w.recompute >= Recompute.EACH_ITEM:
            pins = "pin(place[0]); pin(place[1]);"
        elif w.recompute >= Recompute.EACH_STEP and any(op.kind == "issue" for op in loop.body.ops):
            pins = "pin(place[1]);" if w.program.capability == HOPPER else _SHUFFLED_LANE
        else:
            return
        self._own_coordinates(pins)

    def _own_coordinates(self, pins: str) -> None:
        """Declares `warp` and `lane` again, from an array `place` that these statements hide from the compiler."""
        w = self.w
        w.line(f"u32 place[2] = {{warp, lane}}; {pins}")
        w.line(f"const u32 warp = place[0] % {w.role.warps}, lane = place[1] % {WARP_LANES};")
