"""Finds the form of a kernel's CUDA in which ptxas spills least, and serialises no products.

Only ptxas knows how many registers some code needs. So a scheduled program is emitted in several forms, which differ
in how the roles split the registers and in how much the code recomputes, until one of them does not spill.
Where roles cannot trade registers, ptxas is at last asked to optimise less.

ptxas also makes every wgmma wait for its result, if it cannot follow which products are in flight. The passes avoid
the known causes of that. For any other, the waits are made to leave fewer products in flight, until ptxas can follow.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from raddle.analysis.nesting import in_loops
from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.roles import Role
from raddle.machines.capabilities import HOPPER
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.emit.parameters import Source
from raddle.targets.nvidia.emit.recompute import Recompute
from raddle.targets.nvidia.register_shares import other_splits, register_splits
from raddle.targets.nvidia.runtime import nvrtc

HOPELESS_BYTES = 512  # of spills, with which it is not worth the time to try less optimised code, or other schedules
_FEWER_PENDING = (1, 0)  # the most products that a wait may leave in flight, in the order in which they are tried


class Form(NamedTuple):
    """One way to emit a scheduled program."""

    registers: Mapping[Role, int]  # of each thread
    recompute: Recompute
    is_less_optimised: bool = False  # ptxas then moves little work ahead of its use


class Build(NamedTuple):
    """A form, and what ptxas made of it."""

    form: Form
    binary: nvrtc.Binary


class _Trials:
    """The texts that have been given to ptxas for one program."""

    def __init__(self, emit: Callable[[Form], Source]) -> None:
        self.emit = emit
        self.builds: dict[str, Build] = {}
        self.failures: dict[str, str] = {}  # why ptxas gave up on a text

    def fits(self, form: Form) -> bool:
        """Builds this form, unless another had the same text, and says whether its registers were enough."""
        text = self.emit(form).text
        if text not in self.builds and text not in self.failures:
            try:
                self.builds[text] = Build(form, nvrtc.build(text))
            except nvrtc.GaveUp as error:
                self.failures[text] = error.reason
        return text in self.builds and not _lacks_registers(self.builds[text].binary)

    def closest(self, latest: list[Form]) -> Mapping[Role, int]:
        """The split that has come closest to fitting without recomputing in each step; or if none built, the latest."""
        builds = [build for build in self.builds.values() if build.form.recompute < Recompute.EACH_STEP]
        return min(builds, key=_faults).form.registers if builds else latest[0].registers

    def best(self) -> Build:
        """The build with the fewest serialised products, and among those the one that spills least."""
        return min(self.builds.values(), key=_faults)


def _faults(build: Build) -> tuple[int, int]:
    """What ptxas has complained of, and the bytes that spill."""
    return len(build.binary.complaints), build.binary.spilled_bytes


def _lacks_registers(binary: nvrtc.Binary) -> bool:
    """Whether ptxas spilled registers, or serialised products to save some."""
    return bool(binary.spilled_bytes) or any("insufficient register" in each for each in binary.complaints)


def least_spilling(program: Program, schedule: Schedule, emit: Callable[[Form], Source]) -> Build:
    """Builds forms of the program in turn until one does not spill, and gives the best that it has seen."""
    trials = _Trials(emit)
    for forms in _rounds(program, schedule):
        if any(map(trials.fits, forms)) or trials.fits(Form(trials.closest(forms), Recompute.EACH_STEP)):
            break
    else:
        any(map(trials.fits, _last_resorts(program, schedule, trials)))
    if not trials.builds:
        first_reason = next(iter(trials.failures.values()))
        raise CompileError(f"{first_reason}; use smaller tiles", program.position)
    best = trials.best()
    if best.binary.is_serialised and not _lacks_registers(best.binary):
        return _with_stricter_waits(program, best, emit)
    return best


def _with_stricter_waits(program: Program, serialised: Build, emit: Callable[[Form], Source]) -> Build:
    """A build of the same form that is not serialised, whose waits the program then keeps; or else this build.

    A wait that leaves fewer products in flight is always safe.
    """
    written = {op: op.attrs["pending"] for op in program.find("await")}
    for most in _FEWER_PENDING:
        if most >= max(written.values()):
            continue
        for op, pending in written.items():
            op.attrs["pending"] = min(pending, most)
        trials = _Trials(emit)
        if trials.fits(serialised.form) and not trials.best().binary.is_serialised:
            program.notes.append(f"more than {most} products in flight at a wait, since ptxas would serialise them")
            return trials.best()
    for op, pending in written.items():
        op.attrs["pending"] = pending
    return serialised


def _rounds(program: Program, schedule: Schedule) -> list[list[Form]]:
    """The forms to try, fastest first: those that are likely to help, and then the rest.

    Each round ends with its closest split in a form that recomputes in each step, which helps more often than the rest.
    """
    likely, unlikely = list(register_splits(program, schedule.registers)), other_splits(program, schedule.registers)
    recompute = Recompute.EACH_ITEM if schedule.persistent else Recompute.RECIPROCALS
    first = [Form(registers, recompute) for registers in likely]
    if not _is_one_long_run(program):
        first = [Form(likely[0], Recompute.NOTHING), Form(likely[0], Recompute.RECIPROCALS), *first]
    return [first, [Form(registers, recompute) for registers in unlikely]]


def _last_resorts(program: Program, schedule: Schedule, trials: _Trials) -> list[Form]:
    """The last forms to try, if they stand a chance. Only where roles cannot trade registers is ptxas to do less."""
    if not trials.builds or trials.best().binary.spilled_bytes > HOPELESS_BYTES:
        return []
    best = trials.best().form.registers
    if program.capability == HOPPER:
        splits = best, *register_splits(program, schedule.registers)
        return [Form(registers, Recompute.EACH_STORE) for registers in splits]
    levels = [level for level in Recompute if level != Recompute.EACH_ITEM or schedule.persistent]
    return [Form(best, level, is_less_optimised=True) for level in levels]


def _is_one_long_run(program: Program) -> bool:
    """Whether it has products, but none in a loop. Such a work item always has too many constants to hold."""
    return bool(program.find("issue")) and not any(op.kind == "issue" for op in in_loops(program.body))
