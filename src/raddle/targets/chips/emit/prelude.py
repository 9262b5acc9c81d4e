"""What comes between a kernel's header and its own code: constants, and the functions that the code calls."""

from raddle.targets.chips.emit.writer import Writer, included
from raddle.targets.chips.instructions import HEXAGON, VIRGO

_OWED_SIGNALS = 16  # that a commanding thread can put off
_HARMLESS = ("unused-variable", "unused-but-set-variable")  # warnings, which a host may build with as errors
# The names of lanes.h that a second copy of it, for vectors of one lane, must change. The rest are overloaded.
_OF_ONE_LANE = ("floats", "ints", "words", "spread")


def prelude(w: Writer, prefix: str) -> list[str]:
    """The lines of the prelude."""
    program = w.program
    counts = {
        "WORKERS": w.machine.workers,
        "CORES": w.chip.cores if w.chip else 1,
        "RESIDENTS": program.residents,
        "TEAMS": program.residents * len(program.computing_roles),
        "QUEUE": program.queue,
        "OWED": _OWED_SIGNALS,
    }
    enumerators = ", ".join(f"{name} = {count}" for name, count in counts.items())
    labels = [w.label(buffer) for buffer in program.buffers]
    return [
        "#pragma STDC FP_CONTRACT OFF  // roles recompute scalars, and must agree on them",
        *(f'#pragma clang diagnostic ignored "-W{warning}"' for warning in _HARMLESS),
        f"enum {{ {enumerators} }};",
        *(_for_virgo() if w.chip is VIRGO else _for_hexagon() if w.chip is HEXAGON else _for_a_port(w)),
        *(f"#define {label} {prefix.upper()}_OFFSET_{label}" for label in labels),
    ]


def _for_a_port(w: Writer) -> list[str]:
    """A thread holds whole vectors, and a port does the rest."""
    return [
        "#ifndef LANES  // a build may choose a smaller power of 2, from 4",
        f"#define LANES {w.machine.lanes}",
        "#endif",
        "#define HELD LANES",
        "#define ALONE spread",
        *map(included, ["scalars.h", "lanes.h", "on_scalars.h", "moves.h", "port_queue.h"]),
    ]


def _for_virgo() -> list[str]:
    """Each lane is a thread."""
    return [
        "#define LANES 8",
        "#define HELD 1",
        "#define LANES_ARE_THREADS",
        "#define ALONE spread",
        *map(included, ["scalars.h", "lanes.h", "on_scalars.h", "owed.h", "../virgo/warps.h", "../virgo/gemmini.h"]),
    ]


def _for_hexagon() -> list[str]:
    """Scalars have a copy of the functions with one lane, since the matrix unit's thread has no vector unit."""
    return [
        "#define LANES 32",
        included("scalars.h"),
        "#define HELD 1",
        *(f"#define {name} one_of_{name}" for name in _OF_ONE_LANE),
        included("lanes.h"),
        *(f"#undef {name}" for name in ("HELD", *_OF_ONE_LANE)),
        "#define HELD LANES",
        "#define ALONE one_of_spread",
        *map(included, ["lanes.h", "on_scalars.h", "moves.h", "owed.h", "../hexagon/workers.h"]),
        "#ifndef __hexagon__",
        included("../hexagon/hmx_model.h"),
        "#endif",
        *map(included, ["../hexagon/hmx.h", "../hexagon/matrix_thread.h"]),
    ]
