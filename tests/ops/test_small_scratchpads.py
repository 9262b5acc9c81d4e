"""The ops' widest heads fit the 99 KB of shared memory that most cards have."""

import pytest

import raddle as rd
from raddle.ops._delta import gated_delta_rule_backward

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")]


def check_fit(op, *arguments, machine="rtx4090", **options):
    """Each kernel that the call launches must compile, within the machine's scratchpad."""
    for kernel, given, constants in op._recipe(arguments, options, machine).recipe.launches:
        plan = kernel.compile(*given, **constants, machine=machine)
        assert plan._program.scratchpad_bytes <= rd.machine(machine).scratchpad_bytes


@pytest.mark.parametrize("dims", [(256, 256), (256, 128), (256, 192)], ids=str)
@pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float32], ids=str)
def test_the_delta_rules_gradients(dims, kda, dtype):
    keys, v = (rd.spec((1, 150, 2, dim), dtype) for dim in dims)
    g, beta = rd.spec(keys.shape if kda else keys.shape[:3], rd.float32), rd.spec(keys.shape[:3], rd.float32)
    check_fit(gated_delta_rule_backward, keys, keys, v, g, beta, d_out=v)


@pytest.mark.parametrize("machine", ["rtx4090", "h100"])
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("is_biased", [False, True])
def test_attention_with_heads_of_512(machine, queries, is_biased):
    q, k = rd.spec((2, queries, 4, 512), rd.bfloat16), rd.spec((2, 300, 2, 512), rd.bfloat16)
    scores = 2, 1, queries, 300
    options = {"bias": rd.spec(scores, rd.bfloat16), "mask": rd.spec(scores, bool)} if is_biased else {}
    check_fit(rd.ops.attention, q, k, k, **options, machine=machine)
