"""The kernel as a whole: its header, a function for each role, and the two functions that a host calls.

For a kernel named `f`, `f_kernel_prepare` completes a launch record, and `f_kernel_run` runs the launch. That has the
port start the threads, and each thread calls the function of its role.
"""

from typing import NamedTuple

from raddle.errors import CompileError
from raddle.ir.core import Block, Op, Program
from raddle.ir.roles import Role
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.emit.header import header
from raddle.targets.chips.emit.roles import RoleWriter
from raddle.targets.chips.emit.writer import Writer, included
from raddle.targets.emit.text import c_name

AXES = 8  # the most that an array may have, which is RADDLE_AXES in port.h
_OWED_SIGNALS = 16  # that a commanding role can put off


class Source(NamedTuple):
    """The C of a kernel."""

    text: str  # which starts with the header
    header: str
    prefix: str  # of the names that it exports


def emit(program: Program, machine: ChipFigures) -> Source:
    """The C for a program whose roles have been split."""
    _check_axes(program)
    w = Writer(program, machine)
    prefix = f"{c_name(program.name)}_kernel"
    setup = [op for op in program.body.ops if op.kind != "role"]  # scalar code, which each role and the host repeat

    _shared_state(w, prefix)
    functions = {role: w.fresh(f"{role.name}_role") for role in program.roles}
    for role, name in functions.items():
        _role_function(w, role, name, prefix, setup)
    w.position = program.position
    _start_thread(w, functions)

    run = f"void {prefix}_run(const {prefix}_launch* launch, const raddle_array* arrays, char* scratchpad)"
    with w.block(f"\n{run}"):
        w.line("shared_state state = {launch, arrays, scratchpad};")
        w.line(f"port_run_threads({prefix.upper()}_THREADS, start_thread, &state);")

    # These two come last, since the roles' code decides which divisors the launch record has.
    prepare = f"void {prefix}_prepare({prefix}_launch* launch, const raddle_array* arrays)"
    with w.block(f"\n{prepare}"):
        _prepare_launch(w, setup)
    header_text = header(w, prefix, [prepare, run])

    text = "\n".join([header_text, *_prelude(w, prefix), *w.lines, ""])
    return Source(text, header_text, prefix)


def _check_axes(program: Program) -> None:
    """Refuses an array that a `raddle_array` cannot describe."""
    for array in program.arrays:
        if len(array.sizes) > AXES:
            raise CompileError(f"in C an array has at most {AXES} axes, and {array.name} has more", program.position)


def _prelude(w: Writer, prefix: str) -> list[str]:
    """What comes between the header and the kernel's own code: constants, and the functions that the code calls."""
    program = w.program
    counts = {
        "WORKERS": w.machine.workers,
        "RESIDENTS": program.residents,
        "TEAMS": program.residents * len(program.computing_roles),
        "QUEUE": program.queue,
        "OWED": _OWED_SIGNALS,
    }
    enumerators = ", ".join(f"{name} = {count}" for name, count in counts.items())
    labels = [w.label(buffer) for buffer in program.buffers]
    return [
        "#pragma STDC FP_CONTRACT OFF  // roles recompute scalars, and must agree on them",
        "#ifndef LANES  // a build may choose a smaller power of 2, from 4",
        f"#define LANES {w.machine.lanes}",
        "#endif",
        f"enum {{ {enumerators} }};",
        included("lanes.h"),
        included("channels.h"),
        *(f"#define {label} {prefix.upper()}_OFFSET_{label}" for label in labels),
    ]


def _shared_state(w: Writer, prefix: str) -> None:
    """Writes the struct that all threads of a launch share, and the function that says how large each team is."""
    slots = max(1, sum(channel.depth for channel in w.program.channels))  # C has no empty arrays
    with w.block("typedef struct", tail=" shared_state;"):
        w.line(f"const {prefix}_launch* launch; const raddle_array* arrays; char* scratchpad; port_counter drawn;")
        w.line(f"slot_state slots[RESIDENTS][{slots}]; port_barrier meetings[RESIDENTS][{len(w.meetings)}];")
    w.line("INLINE int team_size(int number) { return (uint32_t)(WORKERS - number + TEAMS - 1) / TEAMS; }")


def _role_function(w: Writer, role: Role, name: str, prefix: str, setup: list[Op]) -> None:
    """Writes the function that a role's threads run. The caller is worker `me` of a `team` of them."""
    with w.block(f"\nstatic void {name}(shared_state* state, int thread, int resident, int me, int team)"):
        w.line(f"const {prefix}_launch* const launch = state->launch;")
        w.line("const raddle_array* const arrays = state->arrays;")
        w.line(f"char* const scratchpad = state->scratchpad + resident * {prefix.upper()}_RESIDENT_BYTES;")
        variables = ["slot_state* const slots = state->slots[resident];"]
        if role.commands_units:
            variables.append("commands queue = {thread};")
        w.statements(variables)
        RoleWriter(w, role).body(Block(ops=setup + w.program.bodies[role].ops))


def _start_thread(w: Writer, functions: dict[Role, str]) -> None:
    """Writes the function that gives a thread its role and its resident.

    The workers are dealt out to the teams in turn. Each commanding role then has a thread for each resident.
    """
    teams = w.program.computing_roles
    commanding_roles = [role for role in functions if role.commands_units]
    with w.block("\nstatic void start_thread(int thread, void* state)"):
        w.line(
            "const uint32_t team = (uint32_t)thread % TEAMS, me = (uint32_t)thread / TEAMS, solo = thread - WORKERS;"
        )
        for index, role in enumerate(teams):
            call = f"{functions[role]}(state, thread, team / {len(teams)}, me, team_size(team));"
            w.line(f"if (thread < WORKERS && team % {len(teams)} == {index}) {call}")
        for index, role in enumerate(commanding_roles):
            call = f"{functions[role]}(state, thread, solo % RESIDENTS, 0, 1);"
            w.line(f"if (thread >= WORKERS && solo / RESIDENTS == {index}) {call}")


def _prepare_launch(w: Writer, setup: list[Op]) -> None:
    """Writes the host's part of a launch: it counts the work items, and inverts the divisors."""
    w.on_host = True
    RoleWriter(w, w.program.computing_roles[0]).block(Block(ops=setup))
    w.line("launch->first = 0; launch->end = 1;")
    for extent in w.program.body.yields:
        w.line(f"launch->end = mul(launch->end, {w.name(extent)});")
    for divisor, number in w.divisors.items():
        w.line(f"invert({divisor}, &launch->multipliers[{number}], &launch->shifts[{number}]);")
