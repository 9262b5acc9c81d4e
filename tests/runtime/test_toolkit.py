"""Raddle beside each driver, NVRTC and cuda-bindings. The drivers are stubs, which run nothing."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import toolkits
from packaging.requirements import Requirement
from support import ROOT

# It loads an NVRTC as importing torch does, launches a product by TMA, and times it.
PROGRAM = """
import ctypes, sys
for path in sys.argv[1:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
import raddle as rd
from raddle.cli import app
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import device
from raddle.targets.nvidia.runtime.timer import race

app(["version"], standalone_mode=False)
print("available:", rd.is_available())
x = rd.spec((64, 64), rd.bfloat16)
plan, copies = rd.ops.matmul.plan(x, x), Copies([rd.spec((64, 64), rd.bfloat16) for _ in range(3)])
print("built:", plan.binary[1:4].decode())
with copies.on(gpu := device(0)):
    plan._run_on_copies(copies, gpu)
print("timed:", race({"nothing": lambda: None})["nothing"] > 0)
"""

# It launches a kernel for the card's own machine, and then the A100's code.
ON_ANY_CARD = """
import raddle as rd
from raddle.api.hardware import where_to_try
from raddle.cli import app
from raddle.kernels.copy import copy
from raddle.targets.nvidia.runtime.copies import Copies

app(["version"], standalone_mode=False)
print("available:", rd.is_available())
arrays = [rd.spec((64, 64), rd.float32) for _ in range(2)]
for given in None, "a100":
    machine, gpu = where_to_try(given)
    if gpu:
        with (copies := Copies(arrays)).on(gpu):
            copy.compile(*arrays, BM=16, BN=64, machine=machine)._run_on_copies(copies, gpu)
"""


def run_beside(tmp_path, cuda, *packages, init_status=0, capability=90, program=PROGRAM):
    """What the program prints under a driver for this CUDA, with these packages installed and their NVRTCs loaded."""
    options = [f"-DVERSION={cuda}", f"-DINIT_STATUS={init_status}", f"-DCAPABILITY={capability}"]
    options.append("-Wl,-soname,libcuda.so.1")
    source = Path(__file__).with_name("stub_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", *options, "-o", tmp_path / "libcuda.so.1", source], check=True)
    folders = [*(str(toolkits.folder(name)) for name in packages), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = toolkits.environment(LD_LIBRARY_PATH=str(tmp_path), PYTHONPATH=os.pathsep.join(folders))
    loaded = [toolkits.nvrtc(name) for name in packages if name.startswith("nvrtc")]
    result = subprocess.run([sys.executable, "-c", program, *loaded], env=environment, capture_output=True, text=True)
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    ("cuda", "packages", "used"),
    [
        (12080, ["nvrtc-12.8"], "12.8"),
        (12020, ["nvrtc-12.8"], "12.8"),
        (12080, ["nvrtc-12.8", "bindings-12.9"], "12.8"),
        (13000, ["nvrtc-12.4"], "13"),
        (13000, ["nvrtc-12.8", "bindings-12.9"], "13"),
        (13000, ["nvrtc-newest"], "13"),
    ],
)
@pytest.mark.sampled(7)
def test_it_launches_what_an_nvrtc_that_suits_the_driver_builds(tmp_path, cuda, packages, used):
    output = run_beside(tmp_path, cuda, *packages)
    for words in f"NVRTC: {used}.", "Stub GPU, which can run", "available: True", "launched", "timed: True":
        assert words in output


@pytest.mark.parametrize(
    ("cuda", "packages", "init_status", "saying"),
    [
        (11080, [], 0, r"supports CUDA 11\.8, and Raddle needs 12\.0 or later; install driver 525"),
        (12040, ["nvrtc-12.4"], 0, r"CUDA 12\.4.*NVRTC 12\.4 is too old; run `pip install 'nvidia-cuda-nvrtc-cu12>="),
        (13000, [], 100, r"CUDA 13\.0 reported CUDA_ERROR_NO_DEVICE: it finds no GPU"),
        (13000, [], 803, r"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: its library and its kernel module differ"),
        (13000, [], 999, r"CUDA 13\.0 reported CUDA_ERROR_UNKNOWN"),
    ],
)
@pytest.mark.sampled(3)
def test_it_says_what_it_found_and_what_to_do(tmp_path, cuda, packages, init_status, saying):
    output = run_beside(tmp_path, cuda, *packages, init_status=init_status)
    assert re.search(f"GPU.*: .*{saying}", output)  # from `raddle version`
    assert re.search(f"DeviceError: .*{saying}", output)
    assert "available: False\nbuilt: ELF\n" in output


@pytest.mark.parametrize("capability", [87, 80, 90, 100, 121])
@pytest.mark.sampled(7)
def test_a_card_gets_binaries_for_its_own_architecture(tmp_path, capability):
    output = run_beside(tmp_path, 13000, capability=capability, program=ON_ANY_CARD)
    assert f"which can run kernels; its machine is {'h100' if capability == 90 else 'Stub GPU'}" in output
    assert output.endswith("available: True\nlaunched\nlaunched\n")


@pytest.mark.parametrize(
    ("cuda", "packages", "capability", "saying"),
    [
        (13000, [], 75, "has compute capability 7.5, and Raddle's kernels need 8.0 or later"),
        (12080, ["nvrtc-12.8"], 121, "12.1, and NVRTC 12.8 is too old to build for sm_121; try `pip install -U"),
    ],
)
def test_a_card_that_is_too_old_or_too_new_is_refused(tmp_path, cuda, packages, capability, saying):
    output = run_beside(tmp_path, cuda, *packages, capability=capability, program=ON_ANY_CARD)
    assert saying in output
    assert output.endswith("available: False\n")


@pytest.mark.parametrize(("name", "saying"), [("nvrtc-12.4", "NVRTC 12.4 ("), (None, "must be the path of")])
def test_a_chosen_nvrtc_that_cannot_be_used_is_refused(name, saying):
    environment = toolkits.environment(RADDLE_NVRTC=toolkits.nvrtc(name) if name else "missing.so")
    assert saying in subprocess.check_output([sys.executable, "-m", "raddle", "version"], env=environment, text=True)


@pytest.mark.parametrize(
    "pins",
    [
        {"cuda-bindings": "12.9.4"},  # torch 2.10, for CUDA 12.8
        {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.48"},
        {"cuda-bindings": "13.2.0", "nvidia-cuda-nvrtc": "13.2.78"},
    ],
)
def test_the_requirements_admit_what_torch_pins(pins):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = {x.name: x.specifier for x in map(Requirement, project["dependencies"])}
    assert all(version in ours[name] for name, version in pins.items())
    assert "nvidia-cuda-nvrtc-cu12" not in ours  # every build for CUDA 12 pins its own
