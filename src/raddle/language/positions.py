"""Finds the line of the user's source that the trace has reached."""

import inspect
from pathlib import Path
from types import FrameType

from raddle.errors import Position

_INTERNAL = tuple(str(Path(__file__).parents[1] / name / "_")[:-1] for name in ("language", "ir"))


def is_internal(file: str) -> bool:
    return file.startswith(_INTERNAL)


def user_frame() -> FrameType:
    frame = inspect.currentframe()
    while frame is not None and is_internal(frame.f_code.co_filename):
        frame = frame.f_back
    assert frame is not None
    return frame


def user_position() -> Position:
    frame = user_frame()
    return Position(frame.f_code.co_filename, frame.f_lineno)
