"""Writes a kernel as a folder that builds with clang and make alone.

kernel.c, kernel.h      the kernel, with its chip's own instructions if its machine is such a chip
Makefile                builds kernel.o, and the port's files
for Virgo               start.c, its headers and link.ld, which make a whole program of it
for Hexagon             dma.c and its headers, for a host that has no queue of copies
for any other machine   port.h, which its host implements
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from raddle.files import write_whole
from raddle.ir.core import Program
from raddle.machines.figures import ChipFigures
from raddle.targets.chips import clang
from raddle.targets.chips.emit.kernel import Source
from raddle.targets.chips.emit.writer import INCLUDES
from raddle.targets.chips.hexagon import port as hexagon
from raddle.targets.chips.instructions import HEXAGON, VIRGO, chip_of
from raddle.targets.chips.virgo import port as virgo

_MAKEFILE = """\
# `make` builds this for the chip. `make CC=... TARGET=...` takes another clang, or builds for another processor.
CC = clang-19
TARGET = {target}
CFLAGS = {options}

all: {products}

%.o: %.c
\t$(CC) $(TARGET) $(CFLAGS) -c $< -o $@
{more}"""
_PROGRAM = """
program.elf: kernel.o start.c link.ld
\t$(CC) $(TARGET) $(CFLAGS) {options} -T link.ld start.c kernel.o -o $@
"""


class _Contents(NamedTuple):
    """What a folder has for one kind of machine."""

    files: list[Path]  # of its port
    target: list[str]  # clang's options
    products: str
    more: str = ""  # rules


def write_folder(folder: Path, program: Program, source: Source, machine: ChipFigures, count: int) -> None:
    """Writes the files of a kernel with `count` arguments. The folder may be new, and its other files stay."""
    contents = _contents(program, source, machine, count)
    files = clang.kernel_files(source) | {path.name: path.read_bytes() for path in contents.files}
    files["Makefile"] = _MAKEFILE.format(
        target=_for_make(contents.target),
        options=_for_make([*clang.OPTIONS, "-ffreestanding"]),
        products=contents.products,
        more=contents.more,
    ).encode()
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        write_whole(folder / name, data)


def _contents(program: Program, source: Source, machine: ChipFigures, count: int) -> _Contents:
    """What the folder has beside the kernel."""
    chip = chip_of(machine)
    if chip is VIRGO:
        headers = [clang.PORTS_FOLDER / name for name in ("request.h", "freestanding.h")]
        files = [virgo.FOLDER / "start.c", virgo.FOLDER / "link.ld", *headers]
        options = _for_make([*clang.BARE_OPTIONS, *clang.request_macros(program, source, count)])
        return _Contents(files, virgo.TARGET, "program.elf", _PROGRAM.format(options=options))
    if chip is HEXAGON:
        files = [INCLUDES / "port.h", *(hexagon.FOLDER / name for name in ("host.h", "dma.h", "dma.c"))]
        return _Contents(files, [*hexagon.TARGET, *hexagon.descriptor_options(machine)], "kernel.o dma.o")
    if not re.fullmatch(r"[\w.+-]*", machine.target):
        raise ValueError(f"a Makefile cannot have {machine.target!r} as a target; that is no triple of clang's")
    triple = [f"--target={machine.target}"] if machine.target else []
    return _Contents([INCLUDES / "port.h"], [*triple, *machine.features], "kernel.o")


def _for_make(words: list[str]) -> str:
    """Options as text that make and then the shell leave as it is, in a line of a rule."""
    return shlex.join(words).replace("$", "$$")
