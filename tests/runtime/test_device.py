from types import SimpleNamespace

import pytest
from cuda.bindings import driver

import raddle as rd
from raddle.runtime import device


def test_a_gpu_that_is_not_hopper_is_refused(monkeypatch):
    answers = iter([8, 0, 108])
    ampere = SimpleNamespace(
        cuInit=lambda flags: (0,),
        cuDeviceGet=lambda index: (0, index),
        cuDeviceGetName=lambda length, handle: (0, b"NVIDIA A100\0\0"),
        cuDeviceGetAttribute=lambda attribute, handle: (0, next(answers)),
        CUdevice_attribute=driver.CUdevice_attribute,
    )
    monkeypatch.setattr(device, "driver", ampere)
    with pytest.raises(rd.DeviceError, match=r"NVIDIA A100\) has compute capability 8\.0.*Hopper"):
        device.Device(0)
