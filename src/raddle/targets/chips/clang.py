"""Builds a kernel's C with clang, and runs it through a port: natively, or under QEMU.

`machines.PORTS` lists the ports. Each has two files in `ports/`: NAME.c, and NAME.toml, which says how to build it.
"""

import os
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raddle.errors import CompileError, DeviceError
from raddle.ir.core import Program
from raddle.machines import PORTS
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.emit.kernel import Source
from raddle.targets.chips.emit.writer import INCLUDES
from raddle.targets.chips.request import Request

_PORTS_FOLDER = Path(__file__).parent / "ports"
_SHARED_SOURCES = ("software", "runner")  # which are built with every port
_OPTIONS = ["-std=gnu11", "-O2", "-fno-strict-aliasing", "-Wno-psabi"]
_BARE_OPTIONS = ["-ffreestanding", "-nostdlib", "-static", "-fuse-ld=lld"]


class _Port(NamedTuple):
    """How to build a port and run it. These are the keys of its TOML file."""

    options: list[str]  # for clang
    bare: bool = False  # it has no C library
    emulator: str | None = None  # the QEMU that runs it


def _port(name: str) -> _Port:
    """The port with this name."""
    if name not in PORTS:
        raise ValueError(f"the ports are {', '.join(PORTS)}, not {name!r}")
    return _Port(**tomllib.loads((_PORTS_FOLDER / f"{name}.toml").read_text(encoding="utf-8")))


def _tool(name: str, package: str) -> str:
    """The path of a program. If it is missing, the error names the package to install."""
    if found := shutil.which(name):
        return found
    raise DeviceError(f"{name} is not installed; on Debian or Ubuntu, run: sudo apt-get install {package}")


def _clang(arguments: Sequence[str], source: Source, linked: bool = False) -> bytes:
    """What clang builds from the kernel with these arguments. Other files may include the header as kernel.h."""
    clang = _tool(os.environ.get("RADDLE_CLANG") or "clang-19", "clang-19 lld-19")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.c").write_text(source.text, encoding="utf-8")
        Path(folder, "kernel.h").write_text(source.header, encoding="utf-8")
        command = [clang, *_OPTIONS, *arguments, "kernel.c", "-o", "built"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode == 0:
            return Path(folder, "built").read_bytes()

    if linked and "linker" in done.stderr and "invalid" in done.stderr:
        raise DeviceError("clang has no ld.lld; on Debian or Ubuntu, run: sudo apt-get install lld-19")
    raise CompileError(f"clang refused the code that Raddle generated, or its options:\n{done.stderr}")


def build_object(source: Source, machine: ChipFigures, assembly: bool = False) -> bytes:
    """An ELF object of the kernel for the chip itself, or its assembly text."""
    target = [f"--target={machine.target}"] if machine.target else []
    return _clang([*target, *machine.features, "-ffreestanding", "-S" if assembly else "-c"], source)


def build_runner(program: Program, source: Source, port: str, count: int, extra: Sequence[str] = ()) -> bytes:
    """An executable that runs one launch of a kernel with `count` arguments. `extra` are more options for clang."""
    described = _port(port)
    options = [*described.options, *_BARE_OPTIONS] if described.bare else described.options
    macros = {  # ports/runner.c explains these
        "ARGUMENTS": count,
        "SCALARS": len(program.scalars),
        "NAMED(x)": f"{source.prefix}_##x",
        "BYTES": f"{source.prefix.upper()}_SCRATCHPAD_BYTES",
        "ALIGNMENT": f"{source.prefix.upper()}_SCRATCHPAD_ALIGNMENT",
    }
    defines = [f"-D{name}={text}" for name, text in macros.items()]
    files = [str(_PORTS_FOLDER / f"{name}.c") for name in (port, *_SHARED_SOURCES)]
    return _clang([*options, *extra, "-I.", f"-I{INCLUDES}", *defines, *files], source, linked=True)


def run(program: Program, runner: bytes, port: str, arguments: Sequence[Any], items: range) -> None:
    """Has an executable from `build_runner` do these work items, and updates the arrays that the kernel writes."""
    request = Request(program, arguments, items)
    done = _execute(runner, _port(port).emulator, request.encoded())
    if done.returncode or len(done.stdout) != request.image_bytes:
        said = done.stderr.decode(errors="replace")
        raise DeviceError(f"{program.name} failed in the {port} port, with status {done.returncode}\n{said}".strip())
    request.copy_back(done.stdout)


def _execute(executable: bytes, emulator: str | None, given: bytes) -> subprocess.CompletedProcess[bytes]:
    """Runs an executable to its end, with these bytes as its input."""
    launcher = [_tool(emulator, "qemu-user")] if emulator else []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runner")
        path.write_bytes(executable)
        path.chmod(0o700)
        return subprocess.run([*launcher, str(path)], input=given, capture_output=True)
