import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import blank, error, normal, small

import raddle as rd
from raddle.kernels.copy import copy
from raddle.kernels.matmul import matmul

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def inputs(seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(3, 2, 1500, 16, 128, device="cuda", generator=generator).bfloat16()


def attend(qkv):
    return rd.ops.attention(*qkv, causal=True)


def test_a_graph_captured_on_a_side_stream_replays_with_fresh_inputs():
    held, graph = inputs(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = attend(held)
    for seed in 1, 2:
        held.copy_(inputs(seed))
        graph.replay()
        assert torch.equal(out, attend(inputs(seed)))


def test_threads_on_their_own_streams():
    data = [inputs(seed) for seed in range(4)]
    want = [attend(qkv) for qkv in data]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all([torch.equal(out, want[index]) for out in [attend(data[index]) for _ in range(20)]])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_launch_follows_earlier_work_on_the_current_stream():
    source, target = torch.zeros(2, 64, 256, device="cuda")
    copy(source, target, BM=16, BN=256)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        source.fill_(3)
        copy(source, target, BM=16, BN=256)
        assert bool((target == 3).all())


def test_cupy_arrays_on_a_cupy_stream():
    cupy = pytest.importorskip("cupy")
    a, b = normal(200, 136, dtype=rd.float16), normal(136, 264, dtype=rd.float16)
    with cupy.cuda.Stream(non_blocking=True):
        c = rd.ops.matmul(cupy.asarray(a), cupy.asarray(b))
        assert error(c.get(), a.astype(np.float64) @ b) < 3e-4


def test_offsets_past_32_bits():
    memory = torch.zeros(3, 2**30 + 64, device="cuda", dtype=torch.bfloat16)
    a, c, b = memory[:, :64], memory[:, 64:128], torch.eye(64, device="cuda").bfloat16()
    a.copy_(torch.arange(192).reshape(3, 64))
    matmul(a, b, c)
    copy(c, memory[:, 129:193], BM=16, BN=256)
    assert torch.equal(memory[:, 129:193], a)


def test_arrays_on_different_devices_are_refused():
    a = torch.zeros(8, 8, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"a is on GPU 0 \(torch\), b is on the CPU"):
        rd.ops.matmul(a, a.cpu())
    with pytest.raises(ValueError, match="must be together"):
        matmul(a, small(8, 8), blank(8, 8))


def test_overlap_is_refused_on_a_warm_call_too():
    memory = torch.zeros(64, 256, device="cuda")
    copy(memory[:16], memory[16:32], BM=16, BN=256)
    with pytest.raises(ValueError, match="must not overlap"):
        copy(memory[:16], memory[8:24], BM=16, BN=256)


def test_the_watchdog_turns_a_hang_into_an_error():
    program = """
import torch
from raddle.kernels.matmul import matmul
a, b, c = torch.zeros(3, 1024, 1024, device="cuda", dtype=torch.bfloat16)
options = dict(BN=128, watchdog=True, schedule={"own_loads": False})
for block in matmul.compile(a, b, c, **options)._program.body.blocks():
    block.ops = [op for op in block.ops if op.kind != "release"]
matmul(a, b, c, **options)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert "DeviceError: matmul hung" in result.stderr
    assert "the loader role waits for an empty slot of channel a+b" in result.stderr


@pytest.mark.parametrize("first", ["green", "primary"])
def test_a_launch_follows_earlier_work_in_a_green_context(first):
    """It is in a process of its own, since a green context outlives its use."""
    program = f"""
import torch, raddle as rd
from raddle.kernels.copy import copy
from torch.cuda.green_contexts import GreenContext
a, eye = torch.zeros(512, 512, device="cuda", dtype=torch.bfloat16), torch.eye(512, device="cuda").bfloat16()
copied, qkv = torch.zeros_like(a), torch.randn(3, 2, 1500, 16, 128, device="cuda").bfloat16()
green, attended = GreenContext.create(num_sms=32, device_id=0), []
for value, inside in enumerate([{first == "green"}, True, True, False, True, False], 1):
    torch.cuda.synchronize()
    if inside:
        green.set_context()
    torch.cuda._sleep(100_000_000)
    a.fill_(value)
    product = rd.ops.matmul(a, eye)
    copy(a, copied, BM=16, BN=256)
    attended.append(rd.ops.attention(*qkv, causal=True))
    assert bool((product == value).all() and (copied == value).all() and torch.equal(attended[0], attended[-1]))
    if inside:
        green.pop_context()
"""
    pytest.importorskip("torch.cuda.green_contexts")
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
