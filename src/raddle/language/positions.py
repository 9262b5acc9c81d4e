"""Finds the line of the user's source that the trace has reached, and the lines that called it."""

import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from raddle.errors import Position
from raddle.language.names import is_library

_PACKAGE = Path(__file__).parents[1]
_INTERNAL_FOLDERS = (f"{_PACKAGE / 'language'}{os.sep}", f"{_PACKAGE / 'ir'}{os.sep}")
_TRACER = "raddle.language.trace"  # the module that calls the kernel's function


def is_internal(file: str) -> bool:
    """Whether this file is part of the tracer or the IR, whose lines are never shown as a kernel's."""
    return file.startswith(_INTERNAL_FOLDERS)


def user_frame() -> FrameType:
    """The innermost frame on the stack that is not internal."""
    frame = inspect.currentframe()
    while frame is not None and is_internal(frame.f_code.co_filename):
        frame = frame.f_back
    assert frame is not None
    return frame


def user_position() -> Position:
    """The line that the user's code is running. In a helper, it knows the lines that called it."""
    frame = user_frame()
    position = Position(frame.f_code.co_filename, frame.f_lineno)
    callers = tuple(Position(*line) for line in _calling_lines(frame) if line != position)
    if callers:
        position.callers = callers
    return position


def _calling_lines(frame: FrameType) -> Iterable[tuple[str, int]]:
    """The user's lines that led to this frame, from the kernel's own inwards. There are none outside a trace.

    A line comes once, though a lambda, a comprehension or recursion may give it several frames.
    """
    lines: list[tuple[str, int]] = []
    caller = frame.f_back
    while caller is not None:
        module = str(caller.f_globals.get("__name__"))
        if module == _TRACER:
            return dict.fromkeys(reversed(lines))
        if not is_library(module):
            lines.append((caller.f_code.co_filename, caller.f_lineno))
        caller = caller.f_back
    return ()
