"""From a traced program to scheduled roles, by the passes of a target."""

import contextlib
from collections.abc import Iterator

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.edit import copy_program
from raddle.passes.manager import run
from raddle.passes.memory.depths import NoSuchChannel
from raddle.passes.memory.scratchpad import OverBudget
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target

Candidate = tuple[Program, Schedule]

# What may be given up so that a kernel fits the scratchpad, cheapest first: the choice, its lesser value, and a note.
_SACRIFICES = (
    ("stream", False, "loading tiles ahead for vector work"),
    ("overlap", False, "overlap between steps"),
    ("cluster", 1, "loads shared between blocks"),
)


def lower(traced: Program, wanted: Schedule, target: Target, history: dict[str, str] | None = None) -> Candidate:
    """The best schedule that agrees with `wanted` and fits the machine. `history` receives the text after each pass.

    Rows that are fetched ahead need slots, and take the place of some roles and channels. So if the kernel does not fit
    with them, or its schedule names those, the computing roles do its gathers.
    """
    prepared, settled = copy_program(traced), wanted.but()
    prepared.history = history
    run(target.preparing, prepared, settled, target)
    try:
        return _first_that_fits(prepared, settled, target)
    except CompileError:
        if wanted.gather is None and settled.gather:
            with contextlib.suppress(CompileError):
                program, schedule = lower(traced, wanted.but(gather=False), target, history)
                program.notes.append("fetching gathered rows ahead")
                return program, schedule
        raise


def _first_that_fits(prepared: Program, wanted: Schedule, target: Target) -> Candidate:
    """Schedules and finishes a prepared program. It gives up more and more, until that fits the scratchpad."""
    misfits: list[OverBudget | NoSuchChannel] = []
    for attempt, given_up in _attempts(wanted):
        try:
            program, schedule = target.schedule(prepared, attempt)
        except (OverBudget, NoSuchChannel) as error:
            misfits.append(error)
            continue
        program.notes = given_up + program.notes
        program.slow_paths = prepared.slow_paths + program.slow_paths
        run(target.finishing, program, schedule, target)
        return program, schedule
    # Of the errors that list what does not fit, the last is for the attempt that gave up most.
    bills = [error for error in misfits if isinstance(error, OverBudget)]
    raise bills[-1] if bills else misfits[0]


def with_defaults(wanted: Schedule) -> Schedule:
    """A copy in which `stream` and `overlap` are on unless they are given up. A target's passes start from this."""
    return wanted.but(stream=wanted.stream is not False, overlap=wanted.overlap is not False)


def _attempts(wanted: Schedule) -> Iterator[tuple[Schedule, list[str]]]:
    """Schedules that need less and less of the scratchpad, each with notes on what it gives up.

    Only choices that the user left open are given up. A costly one goes only after every set of the cheaper ones.
    """
    possible = [(choice, less, note) for choice, less, note in _SACRIFICES if getattr(wanted, choice) is None]
    for subset in range(2 ** len(possible)):  # counting in binary gives that order
        made = [sacrifice for bit, sacrifice in enumerate(possible) if subset & (1 << bit)]
        yield wanted.but(**{choice: less for choice, less, _ in made}), [note for _, _, note in made]
