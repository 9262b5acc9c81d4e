"""What a generated kernel takes. The emitter lists these and the runtime fills them in."""

from dataclasses import dataclass
from typing import Literal

from raddle.ir.core import Op, Role


@dataclass(frozen=True)
class Box:
    """How the copy engine sees an array: its axes, innermost first, and how much of each it moves at a time."""

    axes: tuple[int, ...]
    extents: tuple[int, ...]
    swizzle: int
    written: bool


@dataclass(frozen=True)
class Parameter:
    kind: Literal["map", "pointer", "stride", "size", "scalar", "counter", "stuck"]
    argument: int = 0
    axis: int = 0
    box: Box | None = None


@dataclass(frozen=True)
class Source:
    text: str
    entry: str
    parameters: list[Parameter]
    watched: list[tuple[Role, Op]]  # with the watchdog on, the wait behind each flag of the `stuck` parameter
