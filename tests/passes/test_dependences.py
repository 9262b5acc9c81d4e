"""The dependence graph has an edge of the right kind wherever two ops must keep their order."""

import pytest

import raddle as rd
from raddle.analysis.dependences import BETWEEN_STAGES, WITHIN_A_STEP, Dependence, DependenceGraph, reachable
from raddle.ir.edit import copy_program
from raddle.passes.manager import run
from raddle.passes.memory.channels import add_channels
from raddle.passes.schedule import Schedule
from raddle.targets.chips.target import ChipTarget
from raddle.targets.nvidia.target import HopperTarget


@rd.kernel
def decaying(a, b, out, n):
    state = rd.zeros((64, 64))
    for k in range(n):
        state = rd.exp2(state * (a[k, :, :] @ b[k, :, :]))
        out[k, :, :] = state


def loop_body(machine):
    """The body of the kernel's loop, once it has channels."""
    if machine == "h100":
        target, roles = HopperTarget(rd.machine(machine)), {"math": 1}
        passes = target.preparing + target.arranging + target.placing + target.scheduling
    else:
        target, roles = ChipTarget(rd.machine(machine)), {}
        passes = target.preparing + target.scheduling
    tiles = rd.spec((4, 64, 64), rd.bfloat16)
    program = copy_program(decaying.compile(tiles, tiles, rd.spec((4, 64, 64), rd.float32), 4)._traced)
    run(passes[: passes.index(add_channels) + 1], program, Schedule(roles=roles), target)
    (loop,) = program.find("for")
    return loop.body


def joined_kinds(body, kind):
    """The kinds of the ops that edges of this kind join."""
    return {(first.kind, second.kind) for first, second in DependenceGraph(body).edges([kind])}


@pytest.mark.parametrize("machine", ["h100", "virgo"])
def test_within_a_step_every_edge_follows_the_order_of_the_block(machine):
    body = loop_body(machine)
    edges = list(DependenceGraph(body).edges(WITHIN_A_STEP))
    assert edges
    assert all(body.ops.index(first) < body.ops.index(second) for first, second in edges)


def test_a_product_is_awaited_before_it_is_collected_and_before_its_slot_is_released():
    body = loop_body("h100")
    assert joined_kinds(body, Dependence.PRODUCT) == {("await", "collect")}
    assert joined_kinds(body, Dependence.RELEASE) == {("issue", "release"), ("await", "release")}


def test_a_recurrence_is_a_cycle_and_the_product_that_feeds_it_is_outside():
    body = loop_body("virgo")
    after = DependenceGraph(body).successors(BETWEEN_STAGES)
    product, power, write = (next(op for op in body.ops if op.kind == kind) for kind in ("dot", "exp2", "write"))
    assert write in reachable(after, power)
    assert power in reachable(after, write)
    assert power in reachable(after, product)
    assert product not in reachable(after, power)
