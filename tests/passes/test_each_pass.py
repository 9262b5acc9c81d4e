"""The simulator can run a program after any pass, and it then means what it meant before."""

import numpy as np
from support import blank, copies, normal

import raddle as rd
from raddle.ir.edit import copy_program
from raddle.kernels.attention import attention
from raddle.passes.manager import run
from raddle.passes.schedule import Schedule
from raddle.simulate.sequential import run_in_sequence
from raddle.targets.nvidia.target import HopperTarget


def test_each_pass_before_the_split_keeps_the_meaning():
    arguments = [*normal(3, 1, 300, 2, 64), blank(1, 300, 2, 64), blank(1, 2, 300), 0.2]
    want = copies(arguments)
    attention.reference(*want, causal=True)
    program = copy_program(attention.compile(*arguments, causal=True)._traced)
    schedule = Schedule(roles={"math": 2}, overlap=True)
    target = HopperTarget(rd.machine("h100"))
    for each in target.preparing + target.arranging + target.placing + target.scheduling:
        run([each], program, schedule, target)
        got = copies(arguments)
        run_in_sequence(program, got)
        for index in 3, 4:  # the two outputs
            np.testing.assert_allclose(got[index], want[index], atol=5e-3, err_msg=each.name)
