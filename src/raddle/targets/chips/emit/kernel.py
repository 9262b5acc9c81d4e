"""The kernel as a whole: its header, a function for each role, and those that a host calls."""

from pathlib import Path
from typing import NamedTuple

from raddle.errors import CompileError
from raddle.ir.core import Block, Op, Program, Role
from raddle.ir.types import round_up
from raddle.machines import Machine
from raddle.targets.chips.emit.roles import RoleWriter
from raddle.targets.chips.emit.writer import Writer, c_type
from raddle.targets.emit.text import Text, c_name

RECORD_BYTES, AXES = 128, 8
_OWED = 16  # signals that a role can put off
_HERE = Path(__file__).parent


class Source(NamedTuple):
    text: str  # which starts with the header
    header: str
    prefix: str  # of the names that it exports


def _included(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def emit(program: Program, machine: Machine) -> Source:
    if long := [array.name for array in program.arrays if len(array.sizes) > AXES]:
        raise CompileError(f"in C an array has at most {AXES} axes, and {long[0]} has more", program.position)
    w, prefix = Writer(program, machine), f"{c_name(program.name)}_kernel"
    setup = [op for op in program.body.ops if op.kind != "role"]
    prepare = f"void {prefix}_prepare({prefix}_launch* launch, const raddle_array* arrays)"
    run = f"void {prefix}_run(const {prefix}_launch* launch, const raddle_array* arrays, char* scratchpad)"
    _start_thread(w, _roles(w, prefix, setup))
    with w.block(f"\n{run}"):
        w.line("shared_state state = {launch, arrays, scratchpad};")
        w.line(f"port_run_threads({prefix.upper()}_THREADS, start_thread, &state);")
    with w.block(f"\n{prepare}"):
        _prepare(w, setup)
    header = _header(w, prefix, [prepare, run])
    counts = {"WORKERS": machine.workers, "RESIDENTS": program.residents}
    counts |= {"TEAMS": program.residents * len(program.math_roles), "QUEUE": program.queue, "OWED": _OWED}
    constants = f"enum {{ {', '.join(f'{name} = {count}' for name, count in counts.items())} }};"
    offsets = [f"#define {w.label(x)} {prefix.upper()}_OFFSET_{w.label(x)}" for x in program.buffers]
    exact = "#pragma STDC FP_CONTRACT OFF  // roles recompute scalars, and must agree on them"
    lanes = f"#ifndef LANES  // a build may choose a smaller power of 2, from 4\n#define LANES {machine.lanes}\n#endif"
    parts = [header, exact, lanes, constants, _included("lanes.h"), _included("channels.h"), *offsets, *w.lines, ""]
    return Source("\n".join(parts), header, prefix)


def _roles(w: Writer, prefix: str, setup: list[Op]) -> dict[Role, str]:
    """Returns the name of each one's function."""
    program, slots = w.program, sum(channel.depth for channel in w.program.channels)
    with w.block("typedef struct"):
        w.line(f"const {prefix}_launch* launch; const raddle_array* arrays; char* scratchpad; port_counter drawn;")
        w.line(f"slot_state slots[RESIDENTS][{max(1, slots)}]; port_barrier meetings[RESIDENTS][{len(w.meetings)}];")
    w.lines[-1] += " shared_state;"
    w.line("INLINE int team_size(int number) { return (uint32_t)(WORKERS - number + TEAMS - 1) / TEAMS; }")
    functions = {role: w.fresh(f"{role.name}_role") for role in program.roles}
    for role, name in functions.items():
        with w.block(f"\nstatic void {name}(shared_state* state, int thread, int resident, int me, int team)"):
            w.line(f"const {prefix}_launch* const launch = state->launch;")
            w.line("const raddle_array* const arrays = state->arrays;")
            w.line(f"char* const scratchpad = state->scratchpad + resident * {prefix.upper()}_RESIDENT_BYTES;")
            w.line(
                "slot_state* const slots = state->slots[resident];"
                + " commands queue = {thread};" * role.commands_units
            )
            RoleWriter(w, role).body(Block(ops=setup + program.bodies[role].ops))
    w.position = program.position
    return functions


def _start_thread(w: Writer, functions: dict[Role, str]) -> None:
    """The workers are dealt out to the teams in turn. Each commanding role then has a thread for each resident."""
    teams = w.program.math_roles
    with w.block("\nstatic void start_thread(int thread, void* state)"):
        w.line(
            "const uint32_t team = (uint32_t)thread % TEAMS, me = (uint32_t)thread / TEAMS, solo = thread - WORKERS;"
        )
        for index, role in enumerate(teams):
            call = f"{functions[role]}(state, thread, team / {len(teams)}, me, team_size(team));"
            w.line(f"if (thread < WORKERS && team % {len(teams)} == {index}) {call}")
        for index, role in enumerate(role for role in functions if role.commands_units):
            call = f"{functions[role]}(state, thread, solo % RESIDENTS, 0, 1);"
            w.line(f"if (thread >= WORKERS && solo / RESIDENTS == {index}) {call}")


def _prepare(w: Writer, setup: list[Op]) -> None:
    w.on_host = True
    RoleWriter(w, w.program.math_roles[0]).block(Block(ops=setup))
    w.line("launch->first = 0; launch->end = 1;")
    for extent in w.program.body.yields:
        w.line(f"launch->end = mul(launch->end, {w.name(extent)});")
    for divisor, number in w.divisors.items():
        w.line(f"invert({divisor}, &launch->multipliers[{number}], &launch->shifts[{number}]);")


def _header(w: Writer, prefix: str, functions: list[str]) -> str:
    program, upper, divisors = w.program, prefix.upper(), len(w.divisors)
    if (size := round_up(8 + 4 * len(program.scalars) + 5 * divisors, 4)) > RECORD_BYTES:
        bill = f"{len(program.scalars)} scalars and {divisors} divisors"
        raise CompileError(f"a launch record has {RECORD_BYTES} bytes, and {bill} need {size}", program.position)
    alignment = max((buffer.alignment for buffer in program.buffers), default=1)
    threads = w.machine.workers + sum(role.commands_units for role in program.roles) * program.residents
    constants = {"THREADS": threads, "RESIDENT_BYTES": program.scratchpad_bytes, "SCRATCHPAD_ALIGNMENT": alignment}
    constants["SCRATCHPAD_BYTES"] = program.scratchpad_bytes * program.residents
    lines = [_included("port.h"), f"#ifndef {upper}_H", f"#define {upper}_H"]
    lines += [f"#define {upper}_{name} {number}" for name, number in constants.items()]
    lines.append("// Within each resident's bytes:")
    for x in program.buffers:
        lines.append(f"#define {upper}_OFFSET_{w.label(x)} {x.offset}  // {x.slots} x {x.slot_bytes} bytes")
    lines.append("// The index of each array, which is its place among the arguments:")
    names = Text()  # of their own, so that they do not change with the code
    lines += [f"#define {upper}_ARRAY_{names.fresh(array.name)} {array.index}" for array in program.arrays]
    lines += [
        "",
        "// Set the scalars, then prepare it. The work items from `first` up to `end` run; narrow them if you like.",
    ]
    lines += ["typedef struct {", "  int32_t first, end;"]
    lines += [f"  {c_type(x.dtype)} {w.name(x).removeprefix('launch->')};" for x in program.scalars.values()]
    lines += [f"  uint32_t multipliers[{divisors}];", f"  uint8_t shifts[{divisors}];"] * (divisors > 0)
    lines += [f"}} {prefix}_launch;", f'_Static_assert(sizeof({prefix}_launch) == {size}, "");']
    return "\n".join([*lines, *(f"{function};" for function in functions), "#endif", ""])
