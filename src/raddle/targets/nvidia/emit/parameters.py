"""What a generated kernel takes. The emitter lists these and the runtime fills them in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from raddle.errors import CompileError, Position
from raddle.ir.core import Op
from raddle.ir.limits import MAX_PARAMETER_BYTES
from raddle.ir.roles import Role
from raddle.ir.types import round_up
from raddle.targets.nvidia.emit.recompute import Recompute

FAR = 1 << 30  # the length that a tensor map gives a clipped axis; see `Box`

LOG_WORDS = 1 << 26  # in the log of records, the first two of which count the words asked for

# The table of stamps has a column for each track of the timeline.
STAMP_TRACKS = 16
STAMPS = 8192  # of each track
STAMP_BYTES = 8  # a number and a clock reading, of 4 bytes each

_BYTES = {"map": 128, "units": 4, "size": 4, "scalar": 4, "leads": 1}
_OTHER_BYTES = 8  # of a pointer or a stride
_MAP_ALIGNMENT = 64  # every other parameter is aligned to its size


@dataclass(frozen=True)
class Box:
    """How TMA sees an array: its axes, innermost first, and how much of each it moves at a time.

    TMA clips only at the end of an axis. So a clipped axis is `FAR` long, and a window is put at its end. The tensor
    map then has two more axes. One goes back as far, by wrapping the address around, and the other slides that end to
    the `stop`. The map's own address has to stay in the array, since elements that are clipped touch it.

    Where that would make more than five axes, those with integer indices are `folded` into one. It counts in units of
    their strides' greatest common divisor.
    """

    axes: tuple[int, ...]
    extents: tuple[int, ...]
    swizzle: int  # the bytes of a swizzled row, or 0
    written: bool
    clipped: int | None = None  # an axis
    folded: tuple[int, ...] = ()
    summed: bool = False  # TMA adds, so it must know the elements to be fp32


ParameterKind = Literal[
    "map",  # a tensor map of an array, for a `box`
    "pointer",  # to an array's first element
    "stride",  # of an `axis` of an array, in elements
    "units",  # the stride of a folded `axis`, in the units of its `box`
    "size",  # of an `axis` of an array
    "scalar",  # one of the kernel's own arguments
    "counter",  # of the work items that have been drawn
    "leads",  # whether the next launch may start early
    "stuck",  # the watchdog's flags, one for each wait
    "log",  # of the records that `rd.print` and `rd.check` make
    "stamps",  # the table of clock readings, for a profile
]


@dataclass(frozen=True)
class Parameter:
    """One parameter of the CUDA function, by what the runtime is to pass for it."""

    kind: ParameterKind
    argument: int = 0  # the place of the array or the scalar among the kernel's arguments
    axis: int = 0
    box: Box | None = None


@dataclass(frozen=True)
class Source:
    """The CUDA text of a kernel, and what the runtime must know to launch it and to read what it leaves."""

    text: str
    entry: str  # the function's name
    parameters: list[Parameter]
    watched: list[tuple[Role, Op]]  # with the watchdog on, the wait behind each flag of the `stuck` parameter
    recorded: list[tuple[Op, int]]  # the `record` ops by number, each with the elements that a warp writes
    stamped: list[Op]  # stamp 2n + 2 follows op n; stamp 2n + 1 may come before it
    recompute: Recompute = Recompute.NOTHING


def check_size(parameters: Iterable[Parameter], position: Position) -> None:
    """Refuses a kernel whose parameters take more bytes than CUDA allows."""
    end = 0
    for parameter in parameters:
        size = _BYTES.get(parameter.kind, _OTHER_BYTES)
        alignment = _MAP_ALIGNMENT if parameter.kind == "map" else size
        end = round_up(end, alignment) + size
    if end > MAX_PARAMETER_BYTES:
        raise CompileError(
            f"this kernel takes {end:,} bytes of parameters and CUDA allows {MAX_PARAMETER_BYTES:,}; an operand's "
            f"array takes {_BYTES['map']}, so pass many small arrays as one with another axis",
            position,
        )
