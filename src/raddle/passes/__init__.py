"""From a traced program to scheduled roles. Each pass changes the program in place, and fills in its choices."""

from collections.abc import Callable, Iterator

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.edit import copy_program
from raddle.ir.verify import verify
from raddle.machines import Machine
from raddle.passes.allocate import OverBudget, allocate
from raddle.passes.channels import add_channels
from raddle.passes.cost import register_limit, register_need, registers_of
from raddle.passes.distribute import distribute
from raddle.passes.economise import economise
from raddle.passes.partition import group_counts, partition
from raddle.passes.pipeline import pipeline
from raddle.passes.place import place
from raddle.passes.products import count_pending, split_products
from raddle.passes.schedule import Schedule
from raddle.passes.simplify import simplify
from raddle.passes.split import split_roles
from raddle.passes.steer import steer
from raddle.passes.work import order_work

Pass = Callable[[Program, Schedule, Machine], None]

PLACING: list[Pass] = [partition, place]
SCHEDULING: list[Pass] = [
    economise,
    order_work,
    split_products,
    add_channels,
    pipeline,
    steer,
    count_pending,
    split_roles,
    distribute,
    allocate,
]
_HOPELESS = 3  # times the registers that a thread can have


def lower(traced: Program, wanted: Schedule, machine: Machine) -> tuple[Program, Schedule]:
    """The best schedule that agrees with `wanted` and fits the machine."""
    simple = copy_program(traced)
    simplify(simple)
    verify(simple)
    *attempts, last = _attempts(wanted)
    for attempt in attempts:
        try:
            return _lower(simple, *attempt, machine)
        except OverBudget:
            continue
    return _lower(simple, *last, machine)


def _attempts(wanted: Schedule) -> Iterator[tuple[Schedule, list[str]]]:
    """Schedules that need less and less of the scratchpad, each with what it gives up."""
    schedule, notes = wanted.but(stream=wanted.stream is not False, overlap=wanted.overlap is not False), []
    yield schedule, []
    for choice, note in ("stream", "loading tiles ahead for vector work"), ("overlap", "overlap between steps"):
        if getattr(wanted, choice) is None:
            schedule = schedule.but(**{choice: False})
            notes.append(note)
            yield schedule, list(notes)


def _lower(simple: Program, wanted: Schedule, notes: list[str], machine: Machine) -> tuple[Program, Schedule]:
    candidates = []
    for groups in [wanted.groups] if wanted.groups else group_counts(simple):
        program, schedule = copy_program(simple), wanted.but(groups=groups)
        run(PLACING, program, schedule, machine)
        candidates.append((max(1, register_need(program.body) / register_limit(program, machine)), program, schedule))
        if candidates[-1][0] == 1:
            break
    excess, program, schedule = min(candidates, key=lambda candidate: candidate[0])
    if excess > _HOPELESS:
        largest = max((value for op in program.body.walk() for value in op.results), key=registers_of)
        raise CompileError(
            f"this kernel needs about {register_need(program.body)} registers a thread and can have "
            f"{register_limit(program, machine)}; this tile of shape {largest.shape} alone takes "
            f"{registers_of(largest)}. Use smaller tiles",
            largest.source.position,
        )
    program.notes += notes
    run(SCHEDULING, program, schedule, machine)
    return program, schedule


def run(passes: list[Pass], program: Program, schedule: Schedule, machine: Machine) -> None:
    for each in passes:
        each(program, schedule, machine)
        verify(program)
