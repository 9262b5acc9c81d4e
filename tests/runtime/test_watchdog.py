"""What the host makes of the watchdog's flags. A real hang is in test_launch.py."""

import ctypes

import pytest
from cuda.bindings import driver as cuda
from emulator import driver
from support import Emulator, blank, small

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.targets.nvidia.runtime.device import device


@pytest.mark.parametrize(("recovers", "saying"), [(False, "matmul hung"), (True, "CUDA_ERROR_LAUNCH_FAILED")])
def test_a_fault_is_a_hang_only_if_its_own_launch_was_stuck(recovers, saying):
    arrays, _ = Emulator().tensors([small(64, 64), small(64, 64), blank(64, 64)])
    with driver.installed(recompute=0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(device(100), "flags", {})
        kernel = rd.kernel(matmul.__wrapped__)
        kernel(*arrays, watchdog=True)
        ctypes.memset(*device(100).flags.values(), 1, 1)
        if recovers:
            kernel(*arrays, watchdog=True)
        patch.setattr(cuda, "cuStreamSynchronize", lambda _: (cuda.CUresult.CUDA_ERROR_LAUNCH_FAILED,))
        with pytest.raises(rd.DeviceError, match=saying):
            kernel(*arrays, watchdog=True)
