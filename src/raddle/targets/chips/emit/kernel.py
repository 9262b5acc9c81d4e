"""The kernel as a whole: its header, a function for each role, and the two functions that a host calls.

For a kernel named `f`, `f_kernel_prepare` completes a launch record, and `f_kernel_run` runs the launch. Each of its
threads calls the function of its role, as `threads.py` explains.
"""

from typing import NamedTuple

from raddle.errors import CompileError
from raddle.ir.core import Block, Op, Program
from raddle.ir.roles import Role
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.emit import threads
from raddle.targets.chips.emit.header import header
from raddle.targets.chips.emit.prelude import prelude
from raddle.targets.chips.emit.resumable import ResumableWriter
from raddle.targets.chips.emit.roles import RoleWriter
from raddle.targets.chips.emit.writer import Writer
from raddle.targets.chips.instructions import VIRGO, Chip
from raddle.targets.emit.text import c_name

AXES = 8  # the most that an array may have, which is RADDLE_AXES in port.h


class Source(NamedTuple):
    """The C of a kernel."""

    text: str  # which starts with the header
    header: str
    prefix: str  # of the names that it exports


def emit(program: Program, machine: ChipFigures, chip: Chip | None = None) -> Source:
    """The C for a program whose roles have been split: with this chip's own instructions, or else portable."""
    _check_axes(program)
    w = Writer(program, machine, chip)
    prefix = f"{c_name(program.name)}_kernel"
    setup = [op for op in program.body.ops if op.kind != "role"]  # scalar code, which each role and the host repeat

    threads.shared_state(w, prefix)
    functions = {role: w.fresh(f"{role.name}_role") for role in program.roles}
    for role, name in functions.items():
        _role_function(w, role, name, prefix, setup)
    w.position = program.position
    threads.start_thread(w, functions)

    run = threads.run_head(w, prefix)
    with w.block(f"\n{run}"):
        threads.run_body(w, prefix)

    # These two come last, since the roles' code decides which divisors the launch record has.
    prepare = f"void {prefix}_prepare({prefix}_launch* launch, const raddle_array* arrays)"
    with w.block(f"\n{prepare}"):
        _prepare_launch(w, setup)
    header_text = header(w, prefix, [prepare, run])

    text = "\n".join([header_text, *prelude(w, prefix), *w.lines, ""])
    return Source(text, header_text, prefix)


def _check_axes(program: Program) -> None:
    """Refuses an array that a `raddle_array` cannot describe."""
    for array in program.arrays:
        if len(array.sizes) > AXES:
            raise CompileError(f"in C an array has at most {AXES} axes, and {array.name} has more", program.position)


def _role_function(w: Writer, role: Role, name: str, prefix: str, setup: list[Op]) -> None:
    """Writes the function that a role's threads run. The caller is worker `me` of a `team` of them."""
    body = Block(ops=setup + w.program.bodies[role].ops)
    if role.commands_units and w.chip and w.chip.has_matrix_thread:
        start, writer = len(w.lines), ResumableWriter(w, role)
        with w.block(f"static void {name}(shared_state* state, {name}_frame* my, int resident)"):
            _common_variables(w, prefix)
            w.line("const int me = 0;")
            writer.body(body)
        w.lines.insert(start, f"\ntypedef struct {{ {' '.join(writer.fields)} }} {name}_frame;")
        return

    with w.block(f"\nstatic void {name}(shared_state* state, int thread, int resident, int me, int team)"):
        _common_variables(w, prefix)
        if role.commands_units:
            w.line(f"commands queue = {{{0 if w.chip else 'thread'}}};")
        RoleWriter(w, role).body(body)


def _common_variables(w: Writer, prefix: str) -> None:
    """Writes the variables that every role's code uses."""
    first_byte = "SCRATCHPAD" if w.chip is VIRGO else "state->scratchpad"
    w.line(f"const {prefix}_launch* const launch = state->launch;")
    w.line("const raddle_array* const arrays = state->arrays;")
    w.line(f"char* const scratchpad = {first_byte} + resident * {prefix.upper()}_RESIDENT_BYTES;")
    w.line("port_counter* const counters = state->counters[resident];")


def _prepare_launch(w: Writer, setup: list[Op]) -> None:
    """Writes the host's part of a launch: it counts the work items, and inverts the divisors."""
    w.on_host = True
    RoleWriter(w, w.program.computing_roles[0]).block(Block(ops=setup))
    w.line("launch->first = 0; launch->end = 1;")
    for extent in w.program.body.yields:
        w.line(f"launch->end = mul(launch->end, {w.name(extent)});")
    for divisor, number in w.divisors.items():
        w.line(f"invert({divisor}, &launch->multipliers[{number}], &launch->shifts[{number}]);")
