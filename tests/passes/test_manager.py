"""A pass that is out of place, or that does more than it declares, is refused with the reason."""

import itertools

import pytest

import raddle as rd
from raddle.ir.edit import copy_program
from raddle.ir.facts import Fact
from raddle.ir.printer import show
from raddle.ir.verify import InvalidProgram
from raddle.passes.manager import MisplacedPass, compiler_pass, run
from raddle.passes.prepare.expand import expand
from raddle.passes.prepare.simplify import simplify
from raddle.passes.schedule import Schedule
from raddle.targets.chips.target import ChipTarget
from raddle.targets.nvidia.target import HopperTarget

HOPPER = HopperTarget(rd.machine("h100"))
VIRGO = ChipTarget(rd.machine("virgo"))
PASSES = {
    HOPPER: (*HOPPER.preparing, *HOPPER.arranging, *HOPPER.placing, *HOPPER.scheduling, *HOPPER.finishing),
    VIRGO: (*VIRGO.preparing, *VIRGO.scheduling, *VIRGO.finishing),
}


@rd.kernel
def scaled_products(a, b, out, n):
    """It gives most passes something to do: two roles, a tile that crosses them, and a loop of products."""
    for item in rd.parallel(out.shape[0]):
        acc = rd.zeros((64, 64))
        for k in range(n):
            with rd.role("scaler"):
                scaled = b[k, :, :] * 2
            acc += a[item + k, :, :] @ scaled
        out[item, :, :] = acc


def traced():
    """A copy of the kernel that no pass has seen."""
    tiles = rd.spec((8, 64, 64), rd.bfloat16)
    return copy_program(scaled_products.compile(tiles, tiles, rd.spec((4, 64, 64), rd.float32), 4)._traced)


def outcome(passes, target):
    """The text of the program after these passes, and the schedule."""
    roles = {"math": 1, "scaler": 1} if target is HOPPER else {}
    program, schedule = traced(), Schedule(roles=roles, stream=True, overlap=True)
    run(passes, program, schedule, target)
    return show(program), schedule


def neighbours():
    """Each target with each two of its passes that run one after the other."""
    for target, passes in PASSES.items():
        for first, second in itertools.pairwise(passes):
            yield pytest.param(target, first, second, id=f"{target.machine.name}-{first.name}-{second.name}")


@pytest.mark.parametrize(("target", "first", "second"), list(neighbours()))
def test_swapping_two_neighbours_is_refused_or_changes_nothing(target, first, second):
    passes = list(PASSES[target])
    at = passes.index(first)
    passes[at : at + 2] = second, first
    try:
        swapped = outcome(passes, target)
    except MisplacedPass as error:
        reasons = (f"{second.name} comes too early: ", f"{first.name} comes too late: ")
        assert str(error).startswith(reasons)
    else:
        assert swapped == outcome(PASSES[target], target)


@pytest.mark.parametrize("target", PASSES, ids=lambda target: target.machine.name)
def test_the_passes_run_in_their_own_order(target):
    text, _ = outcome(PASSES[target], target)
    assert "parallel" not in text


def test_a_pass_that_comes_too_early_says_what_it_needs():
    with pytest.raises(MisplacedPass, match=f"simplify comes too early: it needs .* {Fact.EXPANDED.value}"):
        run([simplify], traced(), Schedule(), HOPPER)


def test_a_pass_that_comes_too_late_says_what_it_cannot_take():
    @compiler_pass(before=[Fact.SIMPLE], gives=[])
    def straggler(program, schedule, target):
        pytest.fail("it is refused before it runs")

    with pytest.raises(MisplacedPass, match=f"straggler comes too late: it cannot take .* {Fact.SIMPLE.value}"):
        run([expand, simplify, straggler], traced(), Schedule(), HOPPER)


def test_a_pass_cannot_run_twice():
    with pytest.raises(MisplacedPass, match="expand comes too late"):
        run([expand, expand], traced(), Schedule(), HOPPER)


def test_a_pass_may_change_only_the_choices_that_it_declares():
    @compiler_pass(gives=[], decides=["band"])
    def honest(program, schedule, target):
        schedule.band = 4

    @compiler_pass(gives=[], decides=["band"])
    def meddler(program, schedule, target):
        schedule.cluster = 2

    schedule = Schedule()
    run([honest], traced(), schedule, HOPPER)
    assert schedule.band == 4
    with pytest.raises(MisplacedPass, match="meddler changed the schedule's cluster, which it does not declare"):
        run([meddler], traced(), schedule, HOPPER)


def test_a_change_inside_a_table_of_the_schedule_counts():
    @compiler_pass(gives=[])
    def meddler(program, schedule, target):
        schedule.depths["a"] = 3

    with pytest.raises(MisplacedPass, match="meddler changed the schedule's depths"):
        run([meddler], traced(), Schedule(), HOPPER)


def test_a_pass_that_leaves_a_malformed_program_is_caught():
    @compiler_pass(needs=[Fact.SIMPLE], gives=[])
    def scrambler(program, schedule, target):
        program.items.body.ops.reverse()

    with pytest.raises(InvalidProgram, match="where it is not defined"):
        run([expand, simplify, scrambler], traced(), Schedule(), HOPPER)
