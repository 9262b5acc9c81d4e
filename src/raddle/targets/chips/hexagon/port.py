"""Builds a kernel with Hexagon's own instructions as a Linux program, and runs that under QEMU."""

import functools
from collections.abc import Sequence
from pathlib import Path

from raddle.ir.core import Program
from raddle.machines.figures import ChipFigures
from raddle.targets.chips import clang
from raddle.targets.chips.emit.kernel import Source
from raddle.targets.chips.emit.writer import INCLUDES
from raddle.targets.chips.hexagon import rewriting
from raddle.targets.chips.instructions import HEXAGON
from raddle.targets.chips.request import Request

FOLDER = Path(__file__).parent
_V73 = ["--target=hexagon-unknown-linux-musl", "-mv73"]  # the newest that clang 19 knows
_SCALAR = [*_V73, "-mno-packets"]  # ports/hexagon.toml says why
TARGET = [*_V73, "-mhvx", "-mhvx-length=128b", "-mhvx-qfloat"]
_FOLDERS = [f"-I{folder}" for folder in (".", INCLUDES, clang.PORTS_FOLDER, FOLDER)]
# Debian's QEMU refuses a program that says it is for a later version than 67.
_VERSION_AT, _KNOWN_VERSION = 36, 0x67


def descriptor_options(machine: ChipFigures) -> list[str]:
    """The options with which dma.c makes this machine's descriptors."""
    return ["-DWIDE_DESCRIPTORS"] if machine.wide_descriptors else []


def build(program: Program, source: Source, machine: ChipFigures, count: int) -> bytes:
    """The ELF program for a kernel with `count` arguments."""
    options = descriptor_options(machine)
    objects = {"kernel.o": _rebuilt(source.text, []), "dma.o": _dma(*options), **_same_for_all(*options)}
    macros = clang.request_macros(program, source, count)
    arguments = [*_SCALAR, *clang.BARE_OPTIONS, *_FOLDERS, *macros, str(clang.PORTS_FOLDER / "runner.c"), *objects]
    image = bytearray(clang.clang(arguments, clang.kernel_files(source) | objects, linked=True))
    image[_VERSION_AT] = _KNOWN_VERSION
    return bytes(image)


@functools.cache
def _dma(*options: str) -> bytes:
    """The object file of the queue of copies."""
    return _rebuilt((FOLDER / "dma.c").read_text(encoding="utf-8"), options)


@functools.cache
def _same_for_all(*options: str) -> dict[str, bytes]:
    """The objects that stand in for the chip and its host. Their C has no HVX, so it leaves those registers alone."""
    objects = {"entry.o": clang.clang([*TARGET, "-c", str(FOLDER / "qemu" / "missing_entry.s")], files={})}
    in_ports = [clang.PORTS_FOLDER / f"{name}.c" for name in ("hexagon", "software")]
    for path in *in_ports, *sorted((FOLDER / "qemu").glob("*.c")):
        objects[f"{path.stem}.o"] = clang.clang([*_SCALAR, "-ffreestanding", *_FOLDERS, *options, "-c", str(path)], {})
    return objects


def _rebuilt(text: str, options: Sequence[str]) -> bytes:
    """The object file of this C for the chip, with its assembly rewritten for QEMU."""
    arguments = [*TARGET, "-ffreestanding", *rewriting.OPTIONS, *_FOLDERS, *options, "code.c"]
    assembly = clang.clang(arguments, {"code.c": text.encode()}).decode()
    return clang.clang([*TARGET, "-c", "code.s"], {"code.s": rewriting.rewritten(assembly).encode()})


def run(request: Request, image: bytes) -> None:
    """Has QEMU run a program from `build`, and updates the arrays that the kernel writes."""
    done = clang.execute(image, request.encoded(), emulator="qemu-hexagon")
    clang.take_answer(request, HEXAGON.port, done)
