"""Builds a kernel as a whole Virgo program, and runs that in the emulator."""

import functools
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from raddle.errors import CompileError
from raddle.files import write_whole
from raddle.ir.core import Program
from raddle.machines.figures import ChipFigures
from raddle.targets.chips import clang
from raddle.targets.chips.emit.kernel import Source
from raddle.targets.chips.instructions import VIRGO
from raddle.targets.chips.request import Request

FOLDER = Path(__file__).parent
TARGET = ["--target=riscv32-unknown-elf", "-march=rv32imf", "-mabi=ilp32f"]
_ARGUMENTS_AT, _IMAGE_AT = 0x9FFF0000, 0xA0000000  # as start.c has them
_MOST_ARGUMENTS = 64  # each lane describes them all on its stack of 8 KiB


def build(program: Program, source: Source, machine: ChipFigures, count: int) -> bytes:
    """The ELF program for a kernel with `count` arguments."""
    if count > _MOST_ARGUMENTS:
        raise CompileError(f"on {machine.name} a kernel has at most {_MOST_ARGUMENTS} arguments", program.position)
    folders = ["-I.", f"-I{clang.PORTS_FOLDER}"]
    files = ["-T", str(FOLDER / "link.ld"), str(FOLDER / "start.c"), "kernel.c"]
    arguments = [*TARGET, *clang.BARE_OPTIONS, *folders, *clang.request_macros(program, source, count), *files]
    return clang.clang(arguments, clang.kernel_files(source), linked=True)


def run(request: Request, image: bytes) -> None:
    """Has the emulator run a program from `build`, and updates the arrays that the kernel writes."""
    done = emulate(image, {_ARGUMENTS_AT: request.head(), _IMAGE_AT: request.image.tobytes()})
    clang.take_answer(request, VIRGO.port, done)


def emulate(
    image: bytes, memory: Mapping[int, bytes], minds_overlap: bool = True
) -> subprocess.CompletedProcess[bytes]:
    """Runs any program, with these bytes at these addresses. emulator/main.c says what the process gives.

    If it `minds_overlap`, it also stops at a product that is sent while one of its operands may still be loading.
    """
    pieces = [str(number) for address, held in memory.items() for number in (address, len(held))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program")
        write_whole(path, image)
        arguments = [str(path), str(int(minds_overlap)), *pieces]
        return clang.execute(_emulator(), b"".join(memory.values()), arguments=arguments)


@functools.cache
def _emulator() -> bytes:
    """The emulator's executable, for the machine that Raddle runs on."""
    sources = sorted(map(str, (FOLDER / "emulator").glob("*.c")))
    return clang.clang(["-ffp-contract=off", *sources, "-lm"], files={})
