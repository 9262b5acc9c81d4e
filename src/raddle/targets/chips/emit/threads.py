"""How a launch's threads come by their roles, and the state that they share.

through a port      the port starts a thread for each worker, and one for each commanding role of each resident
on Virgo            every warp of the cluster calls the launch, and takes the part of one of those threads
on Hexagon          the host's pool runs the workers, and the thread that holds HMX runs all the commanding roles
"""

from raddle.errors import CompileError
from raddle.ir.roles import Role
from raddle.targets.chips.emit.sync import count_counters
from raddle.targets.chips.emit.writer import Writer
from raddle.targets.chips.instructions import HEXAGON, VIRGO

_VIRGO_COUNTERS = 256  # that warps.h has room for
_VIRGO_BARRIERS = 7  # of its 8; the last is for all the warps


def shared_state(w: Writer, prefix: str) -> None:
    """Writes the struct that all threads of a launch share, and the function that says how large each team is."""
    counters = count_counters(w.program)
    with w.block("typedef struct", tail=" shared_state;"):
        w.line(f"const {prefix}_launch* launch; const raddle_array* arrays; char* scratchpad;")
        if w.chip is HEXAGON:
            w.line("const raddle_host* host;")
        if w.chip is VIRGO:
            _check_virgo_has_room(w, counters)
            w.line(f"port_counter (*counters)[{counters}];")
        else:
            w.line(
                f"port_counter counters[RESIDENTS][{counters}]; port_barrier meetings[RESIDENTS][{len(w.meetings)}];"
            )
    w.line(
        "INLINE int team_size(int number) { return (uint32_t)(WORKERS / CORES - number + TEAMS - 1) / TEAMS * CORES; }"
    )


def _check_virgo_has_room(w: Writer, counters: int) -> None:
    """Refuses a kernel that needs more counters or barriers than Virgo has."""
    needs = ("counters", counters, _VIRGO_COUNTERS), ("barriers", len(w.meetings), _VIRGO_BARRIERS)
    for what, needed, most in needs:
        if needed > most:
            reason = f"this kernel's roles need {needed} {what}, and {w.machine.name} has {most} for them"
            raise CompileError(reason, w.program.position)


def start_thread(w: Writer, functions: dict[Role, str]) -> None:
    """Writes the function that gives a thread its role and its resident.

    The workers are dealt out to the teams in turn, one from each core at a time. Each commanding role then has a thread
    for each resident, unless the matrix unit's thread runs them.
    """
    teams = w.program.computing_roles
    commanding = {role: name for role, name in functions.items() if role.commands_units}
    with w.block("\nstatic void start_thread(int thread, void* state)"):
        w.line("const uint32_t turn = (uint32_t)thread / CORES, team = turn % TEAMS;")
        w.line("const uint32_t me = turn / TEAMS * CORES + (uint32_t)thread % CORES;")
        for index, role in enumerate(teams):
            call = f"{functions[role]}(state, thread, team / {len(teams)}, me, team_size(team));"
            w.line(f"if (thread < WORKERS && team % {len(teams)} == {index}) {call}")
        if w.chip is not HEXAGON:
            for index, name in enumerate(commanding.values()):
                call = f"{name}(state, thread, (uint32_t)(thread - WORKERS) % RESIDENTS, 0, 1);"
                w.line(f"if (thread >= WORKERS && (uint32_t)(thread - WORKERS) / RESIDENTS == {index}) {call}")
    if w.chip is HEXAGON and commanding:
        _matrix_job(w, list(commanding.values()))


def _matrix_job(w: Writer, functions: list[str]) -> None:
    """Writes the job that resumes each commanding role of each resident in turn, until all have ended."""
    with w.block("\nstatic void matrix_job(void* shared)"):
        w.line("shared_state* const state = shared;")
        w.line("matrix_thread thread = {state->host};")
        for name in functions:
            w.line(f"{name}_frame {name}_frames[RESIDENTS];")
            w.line(f"EACH_LANE(i, 0, RESIDENTS) {name}_frames[i] = ({name}_frame){{.queue = {{&thread}}}};")
        if w.program.find("dot"):
            w.line(f"prepare_matrix_unit(state->scratchpad + RESIDENTS * {w.program.scratchpad_bytes});")
        with w.block("for (int running = 1; running;)"):
            w.line("running = 0;")
            with w.block("for (int i = 0; i < RESIDENTS; ++i)"):
                for name in functions:
                    w.line(f"{name}(state, &{name}_frames[i], i); running |= {name}_frames[i].at != ENDED;")
            w.line("between_rounds(&thread);")
        w.line("while (finish_oldest_copy(&thread, 1)) {}")


def run_head(w: Writer, prefix: str) -> str:
    """The head of the function that runs a launch."""
    host = ", const raddle_host* host" if w.chip is HEXAGON else ""
    return f"void {prefix}_run(const {prefix}_launch* launch, const raddle_array* arrays, char* scratchpad{host})"


def run_body(w: Writer, prefix: str) -> None:
    """Writes that function's statements."""
    if w.chip is VIRGO:
        w.line("shared_state state = {launch, arrays, SCRATCHPAD, (void*)COUNTERS};")
        w.line("const int thread = own_hart() / LANES % 8 * CORES + own_hart() / LANES / 8;")
        w.line(f"if (thread == 0) EACH_LANE(i, 0, {count_counters(w.program)}) *(volatile uint32_t*)&COUNTERS[i] = 0;")
        all_warps = f"chip_meet({_VIRGO_BARRIERS}, 8 * CORES);"
        w.line(f"{all_warps} start_thread(thread, &state); {all_warps}")
    elif w.chip is HEXAGON:
        has_job = any(role.commands_units for role in w.program.roles)
        w.line("shared_state state = {launch, arrays, scratchpad, host};")
        if has_job:
            w.line("host->start_matrix_job(host->context, matrix_job, &state);")
        w.line("host->run_workers(host->context, WORKERS, start_thread, &state);")
        if has_job:
            w.line("host->await_matrix_job(host->context);")
    else:
        w.line("shared_state state = {launch, arrays, scratchpad};")
        w.line(f"port_run_threads({prefix.upper()}_THREADS, start_thread, &state);")
