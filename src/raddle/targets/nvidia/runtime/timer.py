"""Times work on the default stream of the current GPU."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cuda.bindings import driver

from raddle.targets.nvidia.runtime.device import checked, device
from raddle.targets.nvidia.runtime.toolkit import DRIVER_LIBRARY

_ROUNDS, _BURST_MS, _REST_S, _MOST_CALLS = 5, 20, 0.06, 1000
Name = TypeVar("Name")


def _milliseconds_between(start: Any, stop: Any) -> float:
    """The driver is called directly, since cuda-bindings 13 asks for a form of this call that came with CUDA 12.8."""
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, stop))
    checked((driver.CUresult(ctypes.CDLL(DRIVER_LIBRARY).cuEventElapsedTime(ctypes.byref(elapsed), *events)),))
    return elapsed.value


def race(candidates: Mapping[Name, Callable[[], Any]]) -> dict[Name, float]:
    """Median milliseconds a call. The candidates take turns, with rests between, so all meet the same clock rates."""

    def burst(function: Callable[[], Any], calls: int) -> float:
        function()
        checked(driver.cuEventRecord(start, 0))
        for _ in range(calls):
            function()
        checked(driver.cuEventRecord(stop, 0))
        checked(driver.cuEventSynchronize(stop))
        return _milliseconds_between(start, stop) / calls

    with device(0).current():
        start, stop = (checked(driver.cuEventCreate(0)) for _ in range(2))
        first = {name: max(burst(function, 3), _BURST_MS / _MOST_CALLS) for name, function in candidates.items()}
        samples: dict[Name, list[float]] = {name: [] for name in candidates}
        for _ in range(_ROUNDS):
            for name, function in candidates.items():
                time.sleep(_REST_S)
                samples[name].append(burst(function, max(3, int(_BURST_MS / first[name]))))
        for event in start, stop:
            driver.cuEventDestroy(event)
    return {name: statistics.median(times) for name, times in samples.items()}
