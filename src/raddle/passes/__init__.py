"""From a traced program to scheduled roles. Each pass changes the program in place, and fills in its choices."""

from collections.abc import Callable
from functools import partial

from raddle.ir.core import Program
from raddle.ir.edit import copy_program
from raddle.ir.printer import show
from raddle.ir.verify import verify
from raddle.machines import Machine
from raddle.passes.allocate import NoSuchChannel, OverBudget, allocate
from raddle.passes.candidates import Candidate, attempts, best_partition
from raddle.passes.channels import add_channels
from raddle.passes.cross import cross_roles
from raddle.passes.delegate import delegate
from raddle.passes.distribute import distribute
from raddle.passes.economise import economise
from raddle.passes.expand import expand
from raddle.passes.flatten import flatten
from raddle.passes.fuse import fuse
from raddle.passes.orient import orient
from raddle.passes.pack import pack
from raddle.passes.partition import partition
from raddle.passes.pipeline import pipeline
from raddle.passes.place import place
from raddle.passes.prefetch import prefetch
from raddle.passes.products import count_pending, split_products
from raddle.passes.scalars import send_scalars
from raddle.passes.schedule import Schedule
from raddle.passes.simplify import simplify
from raddle.passes.skew import skew
from raddle.passes.split import split_roles
from raddle.passes.steer import steer
from raddle.passes.warps import assign_warps
from raddle.passes.work import order_work

Pass = Callable[[Program, Schedule, Machine], None]

PREPARING: list[Pass] = [expand, simplify, orient]
PLACING: list[Pass] = [partition, assign_warps, cross_roles, place]
SCHEDULING: list[Pass] = [
    economise,
    order_work,
    flatten,
    prefetch,
    split_products,
    add_channels,
    pipeline,
    send_scalars,
    allocate,
]
FINISHING: list[Pass] = [split_roles, distribute, steer, count_pending]
# Where the matrix unit works in the scratchpad, these stand for placing and scheduling.
IN_SCRATCHPAD: list[Pass] = [delegate, fuse, order_work, add_channels, skew, send_scalars, pack]


def lower(traced: Program, wanted: Schedule, machine: Machine, history: dict[str, str] | None = None) -> Candidate:
    """The best schedule that agrees with `wanted` and fits the machine. `history` receives the text after each pass."""
    simple, wanted = copy_program(traced), wanted.but()
    simple.history = history
    run(PREPARING, simple, wanted, machine)
    misfits, scheduled = [], _delegated if machine.works_in_scratchpad else _partitioned
    for attempt, notes in attempts(wanted):
        try:
            program, schedule = scheduled(simple, attempt, machine)
        except (OverBudget, NoSuchChannel) as error:
            misfits.append(error)
            continue
        program.notes[:0], program.slow_paths[:0] = notes, simple.slow_paths
        run(FINISHING, program, schedule, machine)
        return program, schedule
    raise next((error for error in reversed(misfits) if isinstance(error, OverBudget)), misfits[0])


def _delegated(simple: Program, wanted: Schedule, machine: Machine) -> Candidate:
    program, schedule = copy_program(simple), wanted.but()
    run(IN_SCRATCHPAD, program, schedule, machine)
    return program, schedule


def _partitioned(simple: Program, wanted: Schedule, machine: Machine) -> Candidate:
    placing, scheduling = (partial(run, passes, machine=machine) for passes in (PLACING, SCHEDULING))
    return best_partition(simple, wanted, machine, placing, scheduling)


def run(passes: list[Pass], program: Program, schedule: Schedule, machine: Machine) -> None:
    for each in passes:
        each(program, schedule, machine)
        verify(program)
        if program.history is not None:
            program.history[each.__name__] = show(program)
