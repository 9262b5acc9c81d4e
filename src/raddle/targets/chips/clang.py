"""Builds a kernel's C with clang, and runs it through a port: natively, or under QEMU.

Each port for portable C has two files in `ports/`: NAME.c, and NAME.toml, which says how to build it. The ports for
the chips' own instructions are in `virgo/` and `hexagon/`.
"""

import os
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raddle.errors import CompileError, DeviceError
from raddle.ir.core import Program
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.emit.kernel import Source
from raddle.targets.chips.emit.writer import INCLUDES
from raddle.targets.chips.request import Request

PORTS_FOLDER = Path(__file__).parent / "ports"
_SHARED_SOURCES = ("software", "runner")  # which are built with every port
OPTIONS = ["-std=gnu11", "-O2", "-fno-strict-aliasing", "-Wno-psabi"]
BARE_OPTIONS = ["-ffreestanding", "-nostdlib", "-static", "-fuse-ld=lld"]


class _Port(NamedTuple):
    """How to build a port and run it. These are the keys of its TOML file."""

    options: list[str]  # for clang
    bare: bool = False  # it has no C library
    emulator: str | None = None  # the QEMU that runs it


def _port(name: str) -> _Port:
    """The port with this name."""
    return _Port(**tomllib.loads((PORTS_FOLDER / f"{name}.toml").read_text(encoding="utf-8")))


def tool(name: str, package: str) -> str:
    """The path of a program. If it is missing, the error names the package to install."""
    if found := shutil.which(name):
        return found
    raise DeviceError(f"{name} is not installed; on Debian or Ubuntu, run: sudo apt-get install {package}")


def clang(arguments: Sequence[str], files: Mapping[str, bytes], linked: bool = False) -> bytes:
    """What clang builds with these arguments, in a folder that has files of these names and contents."""
    path = tool(os.environ.get("RADDLE_CLANG") or "clang-19", "clang-19 lld-19")
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in files.items():
            Path(folder, name).write_bytes(contents)
        done = subprocess.run([path, *OPTIONS, *arguments, "-o", "built"], cwd=folder, capture_output=True, text=True)
        if done.returncode == 0:
            return Path(folder, "built").read_bytes()

    if linked and "linker" in done.stderr and "invalid" in done.stderr:
        raise DeviceError("clang has no ld.lld; on Debian or Ubuntu, run: sudo apt-get install lld-19")
    raise CompileError(f"clang refused the code that Raddle generated, or its options:\n{done.stderr}")


def kernel_files(source: Source) -> dict[str, bytes]:
    """The names and the contents of a kernel's two files."""
    return {"kernel.c": source.text.encode(), "kernel.h": source.header.encode()}


def request_macros(program: Program, source: Source, count: int) -> list[str]:
    """The options that define what ports/request.h needs, for a kernel with `count` arguments."""
    macros = {
        "ARGUMENTS": count,
        "SCALARS": len(program.scalars),
        "NAMED(x)": f"{source.prefix}_##x",
        "BYTES": f"{source.prefix.upper()}_SCRATCHPAD_BYTES",
        "ALIGNMENT": f"{source.prefix.upper()}_SCRATCHPAD_ALIGNMENT",
    }
    return [f"-D{name}={text}" for name, text in macros.items()]


def build_object(source: Source, machine: ChipFigures, assembly: bool = False) -> bytes:
    """An ELF object of the kernel for the chip itself, or its assembly text."""
    target = [f"--target={machine.target}"] if machine.target else []
    return clang(
        [*target, *machine.features, "-ffreestanding", "-S" if assembly else "-c", "kernel.c"], kernel_files(source)
    )


def build_runner(program: Program, source: Source, port: str, count: int, extra: Sequence[str] = ()) -> bytes:
    """An executable that runs one launch of a kernel with `count` arguments. `extra` are more options for clang."""
    described = _port(port)
    options = [*described.options, *BARE_OPTIONS] if described.bare else described.options
    files = [str(PORTS_FOLDER / f"{name}.c") for name in (port, *_SHARED_SOURCES)]
    arguments = [*options, *extra, "-I.", f"-I{INCLUDES}", *request_macros(program, source, count), *files, "kernel.c"]
    return clang(arguments, kernel_files(source), linked=True)


def run(program: Program, runner: bytes, port: str, arguments: Sequence[Any], items: range) -> None:
    """Has an executable from `build_runner` do these work items, and updates the arrays that the kernel writes."""
    request = Request(program, arguments, items)
    take_answer(request, port, execute(runner, request.encoded(), _port(port).emulator))


def take_answer(request: Request, port: str, done: subprocess.CompletedProcess[bytes]) -> None:
    """Updates the arrays from the output of a process that has run a launch. If it failed, the error has its words."""
    if done.returncode or len(done.stdout) != request.image_bytes:
        name, said = request.program.name, done.stderr.decode(errors="replace")
        raise DeviceError(f"{name} failed in the {port} port, with status {done.returncode}\n{said}".strip())
    request.copy_back(done.stdout)


def execute(
    executable: bytes, given: bytes, emulator: str | None = None, arguments: Sequence[str] = ()
) -> subprocess.CompletedProcess[bytes]:
    """Runs an executable to its end with these bytes as its input, perhaps under this QEMU."""
    launcher = [tool(emulator, "qemu-user")] if emulator else []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runner")
        path.write_bytes(executable)
        path.chmod(0o700)
        return subprocess.run([*launcher, str(path), *arguments], input=given, capture_output=True)
