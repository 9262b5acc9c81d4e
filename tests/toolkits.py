"""The other NVRTCs and cuda-bindings that people have. `make test` puts each in a folder of the environment."""

import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(sys.prefix) / "toolkits"


def folder(name):
    """One of those that the Makefile lists."""
    if not (FOLDER / name).is_dir():
        pytest.skip(f"needs {FOLDER / name}, which `make test` installs")
    return FOLDER / name


def nvrtc(name):
    return str(next(folder(name).glob("nvidia/*/lib/libnvrtc.so.1?")))


def environment(**changes):
    """That of this process, but with no choice of NVRTC."""
    return {name: text for name, text in os.environ.items() if name != "RADDLE_NVRTC"} | changes
