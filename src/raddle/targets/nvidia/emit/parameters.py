"""What a generated kernel takes. The emitter lists these and the runtime fills them in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from raddle.errors import CompileError, Position
from raddle.ir.core import Op, Role
from raddle.ir.limits import MAX_PARAMETER_BYTES
from raddle.ir.types import round_up

LOG_WORDS = 1 << 26  # of records, the first two of which count the words asked for
FAR = 1 << 30
STAMP_LANES, STAMPS = 16, 8192  # the stamps of each lane; a stamp is a number and a clock reading, of 4 bytes each
_BYTES, _MAP_ALIGNMENT = {"map": 128, "units": 4, "size": 4, "scalar": 4}, 64  # other parameters take 8


@dataclass(frozen=True)
class Box:
    """How the copy engine sees an array: its axes, innermost first, and how much of each it moves at a time.

    It clips only at the end of an axis. So a clipped axis is `FAR` long, and a window is put at its end. Of two more
    axes, one goes back as far, by wrapping the address around, and the other slides that end to the `stop`. The
    map's own address has to stay in the array, since elements that are clipped touch it. Where that would make more
    than five axes, those with integer indices are `folded` into one, in units of their strides' greatest common
    divisor.
    """

    axes: tuple[int, ...]
    extents: tuple[int, ...]
    swizzle: int
    written: bool
    clipped: int | None = None  # an axis
    folded: tuple[int, ...] = ()
    summed: bool = False  # the copy engine adds, so it must know the elements to be fp32


@dataclass(frozen=True)
class Parameter:
    kind: Literal["map", "pointer", "stride", "units", "size", "scalar", "counter", "stuck", "log", "stamps"]
    argument: int = 0
    axis: int = 0
    box: Box | None = None


@dataclass(frozen=True)
class Source:
    text: str
    entry: str
    parameters: list[Parameter]
    watched: list[tuple[Role, Op]]  # with the watchdog on, the wait behind each flag of the `stuck` parameter
    recorded: list[tuple[Op, int]]  # the `record` ops by number, each with the elements that a warp writes
    stamped: list[Op]  # stamp 2n + 2 follows op n; stamp 2n + 1 may come before it
    recompute: int = 0


def check_size(parameters: Iterable[Parameter], position: Position) -> None:
    end = 0
    for parameter in parameters:
        size = _BYTES.get(parameter.kind, 8)
        end = round_up(end, min(size, _MAP_ALIGNMENT)) + size
    if end > MAX_PARAMETER_BYTES:
        raise CompileError(
            f"this kernel takes {end:,} bytes of parameters and CUDA allows {MAX_PARAMETER_BYTES:,}; an operand's "
            f"array takes {_BYTES['map']}, so pass many small arrays as one with another axis",
            position,
        )
