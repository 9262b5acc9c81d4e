"""Builds a kernel's C, and runs it through a port: natively, or under QEMU."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raddle.api.arguments import View, describe
from raddle.errors import CompileError, DeviceError
from raddle.ir.core import Program
from raddle.ir.types import float32, int32, round_up
from raddle.machines import PORTS, Machine
from raddle.targets.chips.emit.kernel import AXES, Source

_HERE = Path(__file__).parent / "ports"
_OPTIONS = ["-std=gnu11", "-O2", "-fno-strict-aliasing", "-Wno-psabi"]
_BARE = ["-ffreestanding", "-nostdlib", "-static", "-fuse-ld=lld"]
_LARGEST_IMAGE = 1 << 30  # bytes


class _Port(NamedTuple):
    options: list[str]
    emulator: str | None = None


# QEMU has none of Hexagon's vector floats, so there vectors become v67's scalar code, and short ones build faster.
_PORTS = {
    "host": _Port(["-pthread"]),
    "hexagon": _Port(["--target=hexagon-unknown-linux-musl", "-mv67", "-DLANES=4", *_BARE], "qemu-hexagon"),
    "rv32": _Port(["--target=riscv32-unknown-elf", "-march=rv32imaf", "-mabi=ilp32f", *_BARE], "qemu-riscv32"),
}


def _tool(name: str, package: str) -> str:
    if found := shutil.which(name):
        return found
    raise DeviceError(f"{name} is not installed; on Debian or Ubuntu, run: sudo apt-get install {package}")


def _clang(arguments: Sequence[object], source: Source, linked: bool = False) -> bytes:
    clang = _tool(os.environ.get("RADDLE_CLANG") or "clang-19", "clang-19 lld-19")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in ("kernel.c", source.text), ("kernel.h", source.header):
            Path(folder, name).write_text(text, encoding="utf-8")
        command = [clang, *_OPTIONS, *map(str, arguments), "kernel.c", "-o", "built"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode and linked and ("linker" in done.stderr and "invalid" in done.stderr):
            raise DeviceError("clang has no ld.lld; on Debian or Ubuntu, run: sudo apt-get install lld-19")
        if done.returncode:
            raise CompileError(f"clang refused the code that Raddle generated, or its options:\n{done.stderr}")
        return Path(folder, "built").read_bytes()


def build_object(source: Source, machine: Machine, assembly: bool = False) -> bytes:
    """For the chip itself."""
    target = [f"--target={machine.target}"] * bool(machine.target)
    return _clang([*target, *machine.features, "-ffreestanding", "-S" if assembly else "-c"], source)


def build_runner(program: Program, source: Source, port: str, count: int, extra: Sequence[str] = ()) -> bytes:
    """An executable, for a kernel with `count` arguments."""
    if port not in PORTS:
        raise ValueError(f"the ports are {', '.join(PORTS)}, not {port!r}")
    upper = source.prefix.upper()
    macros = {"ARGUMENTS": count, "SCALARS": len(program.scalars), "NAMED(x)": f"{source.prefix}_##x"}
    macros |= {"BYTES": f"{upper}_SCRATCHPAD_BYTES", "ALIGNMENT": f"{upper}_SCRATCHPAD_ALIGNMENT"}
    files = [_HERE / f"{name}.c" for name in (port, "software", "runner")]
    folders = ["-I.", f"-I{Path(__file__).parent / 'emit'}"]
    defines = [f"-D{name}={text}" for name, text in macros.items()]
    return _clang([*_PORTS[port].options, *extra, *folders, *defines, *files], source, linked=True)


def run(program: Program, runner: bytes, port: str, arguments: Sequence[Any], items: range) -> None:
    """Each array is copied to an image with the strides that it has, and those that are written are copied back."""
    table, size, views = np.zeros((len(arguments), 1 + 2 * AXES), int32), 0, {}
    for array in program.arrays:
        view = describe(array.name, x := arguments[array.index])
        assert isinstance(view, View)
        low, high = view.reach
        views[array] = size - low, x
        if (size := size + round_up(high - low, 128)) > _LARGEST_IMAGE:
            raise ValueError(f"the arrays of a run may span {_LARGEST_IMAGE:,} bytes in all")
        strides = [stride * (n > 1) for stride, n in zip(x.strides, x.shape)] if x.size else [0] * x.ndim
        table[array.index, 0], table[array.index, 1:][: x.ndim] = views[array][0], x.shape
        table[array.index, 1 + AXES :][: x.ndim] = strides
    scalars, image = np.zeros(len(arguments), int32), np.zeros(size, np.uint8)
    for place, (index, scalar) in enumerate(program.scalars.items()):
        scalars.view(float32 if scalar.dtype == float32 else int32)[place] = arguments[index]
    copies = {
        array: np.ndarray(x.shape, x.dtype, image, offset, x.strides) for array, (offset, x) in views.items() if x.size
    }
    for array, copy in copies.items():
        copy[...] = arguments[array.index]
    request = [np.array([size, items.start, items.stop], int32), table, scalars, image]
    emulator = _PORTS[port].emulator
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "runner")).write_bytes(runner)
        path.chmod(0o700)
        command = [*([_tool(emulator, "qemu-user")] if emulator else []), str(path)]
        done = subprocess.run(command, input=b"".join(part.tobytes() for part in request), capture_output=True)
    if done.returncode or len(done.stdout) != size:
        said = done.stderr.decode(errors="replace")
        raise DeviceError(f"{program.name} failed in the {port} port, with status {done.returncode}\n{said}".strip())
    image[:] = np.frombuffer(done.stdout, np.uint8)
    for array in program.written & copies.keys():
        arguments[array.index][...] = copies[array]
