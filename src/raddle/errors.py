"""What Raddle raises and warns of."""

import linecache
from typing import NamedTuple


class _Line(NamedTuple):
    """The part of a `Position` that comparisons see."""

    file: str
    line: int


class Position(_Line):
    """A line of the user's source, as the pair `(file, line)`.

    A line in a helper also knows the lines that called it. They are no part of the pair, so comparisons ignore them.
    """

    callers: tuple["Position", ...] = ()  # from the kernel's own line inwards

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        """What the line says."""
        return linecache.getline(self.file, self.line).strip()

    @property
    def chain(self) -> tuple["Position", ...]:
        """The lines from the kernel's own to this one, each of which called the next."""
        return (*self.callers, self)


class CompileError(Exception):
    """A kernel that Raddle refuses, with the line at fault and what to do instead."""

    def __init__(self, reason: str, position: Position | None = None) -> None:
        super().__init__(reason, position)
        self.reason, self.position = reason, position

    def __str__(self) -> str:
        if self.position is None:
            return self.reason
        return f"{self.position}: {self.reason}\n    {self.position.text}".rstrip()


class DeviceError(RuntimeError):
    """The GPU cannot run the kernel, or the driver reported a fault."""


class SimulationError(RuntimeError):
    """A schedule deadlocked or raced in the simulator."""


class CheckError(AssertionError):
    """A condition given to `rd.check` was false."""


class PerformanceWarning(UserWarning):
    """The kernel is right, but takes a slow path. The message says where and why."""
