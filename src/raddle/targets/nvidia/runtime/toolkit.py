"""Which NVIDIA driver this machine has, and which NVRTC to use with it.

A driver runs the binaries of any NVRTC of its own major version or an earlier one. Several NVRTCs may be installed, and
torch may have loaded one already, so the library is chosen here and loaded by its path.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import driver

from raddle.errors import CompileError, DeviceError
from raddle.targets.nvidia.runtime import nvrtc_call

Version = tuple[int, int]
DRIVER_LIBRARY = "libcuda.so.1"
_OLDEST_DRIVER, _OLDEST_NVRTC = (12, 0), (12, 8)
_DRIVER_RELEASES = {12: 525, 13: 580}  # the first for each major version of CUDA
_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}  # where pip puts NVRTC, with the preferred one first
_PACKAGES = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12>=12.8"}


class Nvrtc(NamedTuple):
    library: ctypes.CDLL
    path: str
    version: Version


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@functools.cache
def driver_version() -> Version | None:
    """The latest CUDA that the driver supports, or None if there is no driver. Asking does not initialise CUDA."""
    try:
        number = driver.cuDriverGetVersion()[1]
    except RuntimeError:  # there is no driver, or one so old that cuda-bindings cannot ask it
        try:
            ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(answer := ctypes.c_int()))
        except OSError:
            return None
        number = answer.value
    return (number // 1000, number % 1000 // 10) if number else None


def check_driver() -> None:
    """Refuses a driver that is too old for Raddle."""
    if (found := driver_version()) and found < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {dotted(found)}, and Raddle needs {dotted(_OLDEST_DRIVER)} or later; "
            f"install driver {_DRIVER_RELEASES[_OLDEST_DRIVER[0]]} or a newer one"
        )


def check_nvrtc() -> None:
    """Refuses a driver for which there is no NVRTC."""
    if (found := driver_version()) is None:
        return
    try:
        compiler = nvrtc()
    except CompileError as error:
        raise DeviceError(str(error)) from None
    if (major := compiler.version[0]) > found[0]:
        older = [f"NVRTC {dotted(x.version)} is too old" for x in _installed() if x.version < _OLDEST_NVRTC]
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {dotted(found)}, so it cannot run what NVRTC {dotted(compiler.version)} "
            f"builds{''.join(f', and {words}' for words in older[:1])}; run `pip install '{_PACKAGES[found[0]]}'`, "
            f"or install driver {_DRIVER_RELEASES.get(major, f'for CUDA {major}')} or a newer one"
        )


@functools.cache
def nvrtc() -> Nvrtc:
    """The first NVRTC whose binaries the driver can run; or else, since building needs no driver, the first of all."""
    driver_major = (driver_version() or (max(_FOLDERS), 0))[0]
    too_new, too_old = [], []
    for found in _installed():
        if found.version < _OLDEST_NVRTC:
            too_old.append(found)
        elif found.version[0] > driver_major:
            too_new.append(found)
        else:
            return found
    if too_new:
        return too_new[0]
    what = f"NVRTC {dotted(too_old[0].version)} ({too_old[0].path}) is too old" if too_old else "no NVRTC was found"
    package = _PACKAGES.get(driver_major, _PACKAGES[max(_PACKAGES)])
    remedy = "unset RADDLE_NVRTC" if os.environ.get("RADDLE_NVRTC") else f"run `pip install '{package}'`"
    raise CompileError(f"{what}, and Raddle needs {dotted(_OLDEST_NVRTC)} or later; {remedy}")


def _installed() -> Iterator[Nvrtc]:
    """The one that `$RADDLE_NVRTC` names; or for each major version pip's, this environment's and the system's."""
    if chosen := os.environ.get("RADDLE_NVRTC"):
        try:
            yield _loaded(os.path.abspath(chosen))
        except (OSError, AttributeError) as error:
            raise CompileError(f"RADDLE_NVRTC must be the path of a libnvrtc.so: {error}") from None
        return
    for major, folder in _FOLDERS.items():
        name = f"libnvrtc.so.{major}"
        paths = [*(Path(entry, folder, name).absolute() for entry in sys.path), Path(sys.prefix, "lib", name)]
        for path in *map(str, paths), name:
            try:
                yield _loaded(path)
            except OSError:
                continue


def _loaded(path: str) -> Nvrtc:
    library, version = nvrtc_call.load(path)
    return Nvrtc(library, path, version)
