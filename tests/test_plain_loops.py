"""The first drafts in examples/plain_loops are right, build cleanly, and obey the schedules of a release."""

import json
import warnings

import pytest
from support import ROOT

import raddle as rd

STORED = json.loads((ROOT / "tests" / "stored" / "loop_schedules.json").read_bytes())
each_loop = pytest.mark.parametrize("name", STORED)


def case_of(name, device, **options):
    import torch
    from loop_cases import CASES
    from loop_inputs import Inputs

    assert CASES.keys() == STORED.keys()
    torch.manual_seed(0)
    return CASES[name][0](Inputs(device, **options))


def is_right(case):
    from loop_cases import TOLERANCE

    return case.error() <= TOLERANCE


@each_loop
@pytest.mark.sampled(6)
def test_it_is_right_in_the_simulator(name):
    case = case_of(name, "cpu", tiny=True)
    case.run()
    assert is_right(case)


@each_loop
@pytest.mark.parametrize("tiny", [True, False], ids=["tiny", "real"])
@pytest.mark.gpu
def test_it_is_right_on_the_gpu(name, tiny):
    case = case_of(name, "cuda", tiny=tiny)
    case.run(watchdog=True)
    assert is_right(case)


@each_loop
@pytest.mark.long
def test_it_builds_with_no_spill_and_no_slow_path(name):
    for kernel, arguments, constants in case_of(name, "cpu", filled=False).launches:
        with warnings.catch_warnings(action="error", category=rd.PerformanceWarning):
            plan = kernel.compile(*arguments, **constants)
            assert plan.report()["spilled_bytes"] == 0 and "(C75" not in plan.log


@each_loop
@pytest.mark.long
def test_its_own_schedule_gives_the_same_plan(name):
    for kernel, arguments, constants in case_of(name, "cpu", filled=False).launches:
        plan = kernel.compile(*arguments, **constants)
        assert kernel.compile(*arguments, **constants, schedule=plan.schedule).ir() == plan.ir()


@each_loop
@pytest.mark.long
def test_a_stored_schedule_is_still_obeyed(name):
    launches = case_of(name, "cpu", filled=False).launches
    for (kernel, arguments, constants), stored in zip(launches, STORED[name], strict=True):
        chosen = kernel.compile(*arguments, **constants, schedule=stored).schedule
        for choice in "roles", "transpose", "residents":
            assert chosen[choice] == stored[choice]
