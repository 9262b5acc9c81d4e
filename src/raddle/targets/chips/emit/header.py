"""What a host includes: the port's interface, the kernel's sizes and offsets, its launch record and its functions."""

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.ir.types import round_up
from raddle.targets.chips.emit.writer import HELD_BYTES, Writer, included, scalar_type
from raddle.targets.chips.instructions import HEXAGON
from raddle.targets.emit.text import Text

RECORD_BYTES = 128  # the most that a launch record may take
_ITEMS_BYTES = 8  # of its fields `first` and `end`
_INVERSE_BYTES = 5  # of a divisor's multiplier and shift


def header(w: Writer, prefix: str, functions: list[str]) -> str:
    """The header of a kernel whose code has been written, and which exports functions with these heads."""
    macro = prefix.upper()
    lines = [
        included("port.h"),
        *([included("../hexagon/host.h")] if w.chip is HEXAGON else []),
        f"#ifndef {macro}_H",
        f"#define {macro}_H",
        *_sizes(w, macro),
        *_offsets(w, macro),
        *_array_indices(w.program, macro),
        "",
        *_launch_record(w, prefix),
        *(f"{function};" for function in functions),
        "#endif",
        "",
    ]
    return "\n".join(lines)


def _sizes(w: Writer, macro: str) -> list[str]:
    """Macros for the threads and the scratchpad that a launch needs."""
    program = w.program
    commanding_roles = [role for role in program.roles if role.commands_units]
    commanders = len(commanding_roles) * program.residents
    sizes = {
        "THREADS": w.machine.workers + (min(commanders, 1) if w.chip is HEXAGON else commanders),
        "RESIDENT_BYTES": program.scratchpad_bytes,
        "SCRATCHPAD_ALIGNMENT": max((buffer.alignment for buffer in program.buffers), default=1),
        "SCRATCHPAD_BYTES": program.scratchpad_bytes * program.residents + (program.port_bytes if w.chip else 0),
    }
    return [f"#define {macro}_{name} {size}" for name, size in sizes.items()]


def _offsets(w: Writer, macro: str) -> list[str]:
    """A macro for where each buffer lies in the scratchpad."""
    lines = ["// Within each resident's bytes:"]
    for buffer in w.program.buffers:
        size = f"{buffer.slots} x {buffer.slot_bytes} bytes"
        lines.append(f"#define {macro}_OFFSET_{w.label(buffer)} {buffer.offset}  // {size}")
    return lines


def _array_indices(program: Program, macro: str) -> list[str]:
    """A macro for where the host describes each array."""
    names = Text()  # apart from the code's, so that they do not change with it
    lines = ["// The index of each array, which is its place among the arguments:"]
    for array in program.arrays:
        lines.append(f"#define {macro}_ARRAY_{names.fresh(array.name)} {array.index}")
    return lines


def _launch_record(w: Writer, prefix: str) -> list[str]:
    """The struct with a launch's work items, its scalars and the inverses of its divisors."""
    lines = [
        "// Set the scalars, then prepare it. The work items from `first` up to `end` run; narrow them if you like.",
        "typedef struct {",
        "  int32_t first, end;",
    ]
    for scalar in w.program.scalars.values():
        lines.append(f"  {scalar_type(scalar.dtype)} {w.fields[scalar]};")
    if w.divisors:
        lines.append(f"  uint32_t multipliers[{len(w.divisors)}];")
        lines.append(f"  uint8_t shifts[{len(w.divisors)}];")
    lines.append(f"}} {prefix}_launch;")
    lines.append(f'_Static_assert(sizeof({prefix}_launch) == {_checked_record_bytes(w)}, "");')
    return lines


def _checked_record_bytes(w: Writer) -> int:
    """The size of the launch record. One that is too large is refused."""
    scalars = len(w.program.scalars)
    divisors = len(w.divisors)
    size = round_up(_ITEMS_BYTES + HELD_BYTES * scalars + _INVERSE_BYTES * divisors, HELD_BYTES)
    if size > RECORD_BYTES:
        reason = f"a launch record has {RECORD_BYTES} bytes, and {scalars} scalars and {divisors} divisors need {size}"
        raise CompileError(reason, w.program.position)
    return size
