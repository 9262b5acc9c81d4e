"""The ops on DTensors. The ranks are CPU processes, and each runs a whole group of the cases in sharded_cases.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("sharded_cases.py")
LONG = [("more", 2), ("compiled", 2), ("four ranks", 4)]


@pytest.mark.parametrize(("group", "ranks"), [("quick", 2), *[pytest.param(*x, marks=pytest.mark.long) for x in LONG]])
def test_ops_on_dtensors_agree_with_ops_on_whole_tensors(group, ranks, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    commands = [[sys.executable, CASES, group, tmp_path, str(rank), str(ranks)] for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        statuses = [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"{name}, on rank {rank}: {outcome}" for name, outcome in outcomes.items() if outcome != "passed"]
        assert outcomes and not failures, "\n".join(failures)
    assert statuses == [0] * ranks


@pytest.mark.long
def test_plain_tensors_import_nothing_for_dtensors():
    script = """
import sys, raddle as rd
assert "torch.distributed" not in sys.modules
import torch
a = torch.ones(8, 8, requires_grad=True)
assert rd.ops.matmul(a, a).requires_grad
assert "raddle.ops.sharded" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)
