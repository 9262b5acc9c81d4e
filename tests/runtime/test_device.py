import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from emulator import driver as emulated
from support import Emulator, blank, small

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.ops.allocation import makers


def test_a_call_runs_in_the_context_that_is_current_on_its_gpu(monkeypatch):
    """Context 1100 is on GPU 100, as a green one would be. It is destroyed, and a new one gets its number."""
    a, b, c = Emulator().tensors([small(40, 64), small(64, 64), blank(40, 64)])[0]
    steps = [(1100, 1, 1), (100, 1, 100), (1100, 1, 1), (1100, 2, 2), (1101, 2, 100), (101, 2, 100), (0, 2, 100)]
    with emulated.installed(recompute=0):
        for context, identity, want in steps:
            monkeypatch.setitem(emulated.DRIVER.identities, 1100, identity)
            monkeypatch.setattr(emulated.DRIVER.contexts, "stack", (context,))
            product = rd.ops.matmul(a, b)
            assert emulated.DRIVER.last_context == want
            matmul(a, b, c, BM=64, BN=64, schedule={"dynamic": True})
            assert (emulated.DRIVER.last_context, emulated.DRIVER.contexts.stack) == (want, (context,))
            np.testing.assert_array_equal([product.get(), c.get()], [np.float32(a.get()) @ np.float32(b.get())] * 2)


@pytest.mark.parametrize("current", [0, 1])
def test_results_are_allocated_on_the_inputs_gpu_whichever_torch_has_current(monkeypatch, current):
    """Torch's current device is its own, and stays 0 if a process has only used tensors on cuda:1."""
    import torch

    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda *_: torch.device("cuda", current))
    monkeypatch.setattr(torch, "empty_strided", lambda *_, dtype, device: device)
    view = rd.spec((4, 4), rd.float32)
    (make,) = makers([view], replace(view, library="torch", gpu=1))()
    assert make(view.shape, view.strides) == torch.device("cuda:1")


FORKING = """
import os, signal, sys, threading, time
import numpy as np, raddle as rd
from raddle.targets.nvidia.runtime import nvrtc

inside, go_on = threading.Event(), threading.Event()
parent = os.getpid()

def pause():
    if os.getpid() == parent:
        inside.set()
        go_on.wait()

@rd.kernel
def doubled(x, out):
    for i in rd.parallel(1):
        pause()
        out[:] = x[:] * 2

def build_many():
    for number in range(8):
        inside.set()
        nvrtc.build(f'extern "C" __global__ void k(int* x) {{ *x = {number}; }}')

x, out = np.ones(8, np.float32), np.zeros(8, np.float32)
thread = threading.Thread(target=build_many if sys.argv[1] == "building" else lambda: doubled(x, out.copy()))
thread.start()
inside.wait()
time.sleep(0.02)
if not (child := os.fork()):
    signal.alarm(60)
    doubled(x, out)
    os._exit(0 if out[0] == 2 and doubled.compile(x, out).binary else 1)
status = os.waitpid(child, 0)[1]
go_on.set()
thread.join()
sys.exit(status and 1)
"""


@pytest.mark.parametrize("doing", ["tracing", "building"])
def test_a_child_that_is_forked_while_another_thread_compiles(tmp_path, monkeypatch, doing):
    monkeypatch.setenv("RADDLE_CACHE", str(tmp_path))
    (tmp_path / "forking.py").write_text(FORKING)
    subprocess.run([sys.executable, tmp_path / "forking.py", doing], check=True, timeout=120)
