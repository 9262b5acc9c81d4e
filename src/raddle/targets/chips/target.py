"""The compiler for Virgo and Hexagon: its passes in order, its units and its limits."""

from raddle.errors import CompileError
from raddle.ir.core import Op, Program
from raddle.ir.edit import copy_program
from raddle.ir.types import WIDE_INTEGERS, float32
from raddle.machines import Machine
from raddle.passes.loops.items import order_work
from raddle.passes.lower import with_defaults
from raddle.passes.manager import run
from raddle.passes.memory.channels import add_channels
from raddle.passes.prepare.exact import keep_exact
from raddle.passes.prepare.expand import expand
from raddle.passes.prepare.simplify import simplify
from raddle.passes.roles.distribute import distribute
from raddle.passes.roles.scalars import send_scalars
from raddle.passes.roles.split import split_roles
from raddle.passes.schedule import Schedule
from raddle.targets.chips.costs import cycles
from raddle.targets.chips.instructions import chip_of, in_software
from raddle.targets.chips.passes.adders import choose_adders
from raddle.targets.chips.passes.delegate import delegate
from raddle.targets.chips.passes.fuse import fuse
from raddle.targets.chips.passes.pack import pack
from raddle.targets.chips.passes.skew import skew
from raddle.targets.chips.plan import CPlan
from raddle.targets.chips.units import DMA, matrix_command
from raddle.targets.target import Target

MISSING_FUNCTIONS = {
    "sin": "rd.sin",
    "cos": "rd.cos",
    "erf": "rd.erf",
    "random": "rd.random",
    "pow": "`**` of floats, but with a base of 2 or a small constant exponent,",
}

_SIDES = (16, 32, 64, 128, 256)  # of the square tiles to choose from
_TILES_AT_ONCE = 16  # of float32, for which each resident should have room


class ChipTarget(Target):
    """Chips whose matrix unit writes its results to the scratchpad, and whose workers hold no tile in registers."""

    preparing = (keep_exact, expand, simplify)
    scheduling = (choose_adders, delegate, fuse, order_work, add_channels, skew, send_scalars, pack)
    finishing = (split_roles, distribute)
    plan_class = CPlan

    copy_methods = (DMA,)

    reserved_bytes = 0
    adds_atomically = False
    scatters = False
    bundles_tiles = False
    copy_alignment = 1
    launches_some_items = True

    splits_sums = False
    prefers_products = True

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.matrix = matrix_command(machine)
        self.square_tile = _square_tile(machine)

    def cycles(self, op: Op) -> float:
        """The op's price, from `costs.py`."""
        return cycles(op, self.machine)

    def schedule(self, prepared: Program, wanted: Schedule) -> tuple[Program, Schedule]:
        """Runs the `scheduling` passes on a copy. There is one set of roles, so there is nothing to search."""
        _refuse_missing_functions(prepared, self.machine)
        _refuse_wide_integers(prepared, self.machine)
        try:
            return self._scheduled(prepared, wanted)
        except CompileError:
            if not (wanted.depths and chip_of(self.machine) and self._suits_portable_c(prepared, wanted)):
                raise
        program, schedule = self._scheduled(prepared, wanted.but(depths={}))
        program.notes.append("the schedule's depths, which are for the channels of the portable C")
        return program, schedule

    def _suits_portable_c(self, prepared: Program, wanted: Schedule) -> bool:
        """Whether this is a whole schedule for the machine without its chip's rules, as a stored one may be."""
        try:
            program, _ = ChipTarget(in_software(self.machine))._scheduled(prepared, wanted)
        except CompileError:
            return False
        return wanted.depths.keys() == {channel.name for channel in program.channels}

    def _scheduled(self, prepared: Program, wanted: Schedule) -> tuple[Program, Schedule]:
        """A copy of the program after the passes, and the choices that they have made."""
        program = copy_program(prepared)
        schedule = with_defaults(wanted)  # a copy, in which the passes note what they choose
        run(self.scheduling, program, schedule, self)
        return program, schedule


def _refuse_missing_functions(program: Program, machine: Machine) -> None:
    """Refuses the functions that lanes.h lacks."""
    for op in program.find(*MISSING_FUNCTIONS):
        raise CompileError(f"{MISSING_FUNCTIONS[op.kind]} does not compile for {machine.name}", op.position)


def _refuse_wide_integers(program: Program, machine: Machine) -> None:
    """Refuses the types that do not fit the int32 in which the workers hold every integer."""
    uses = [(value, op.position) for op in program.body.walk() for value in (*op.args, *op.results)]
    uses += [(scalar, program.position) for scalar in program.scalars.values()]
    for value, position in uses:
        if value.dtype in WIDE_INTEGERS:
            raise CompileError(f"{machine.name} has no {value.dtype}; its widest integer is int32", position)


def _square_tile(machine: Machine) -> int:
    """The largest side at which each resident's share of the scratchpad holds enough tiles, or else the smallest."""
    elements = machine.scratchpad_bytes // (machine.most_residents * _TILES_AT_ONCE * float32.itemsize)
    return max((side for side in _SIDES if side * side <= elements), default=_SIDES[0])
