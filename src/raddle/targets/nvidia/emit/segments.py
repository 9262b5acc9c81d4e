"""The choice of one of a joined copy's segments as the kernel runs."""

import dataclasses

from raddle.ir.core import Op, Value
from raddle.ir.types import int32
from raddle.targets.nvidia.emit.writer import Writer


def chosen_segment(w: Writer, segments: list[Op], number: str) -> Op:
    """Defines the indices of the segment that has this number, and returns an op that takes those."""
    indices = []
    for first, *others in zip(*(segment.args for segment in segments)):
        if all(other.identity == first.identity for other in others):
            indices.append(first)
            continue
        chosen = w.name(first)
        for place, other in enumerate(others, 1):
            chosen = f"select<int>({number} == {place}, {w.name(other)}, {chosen})"
        indices.append(Value(int32, name="chosen"))
        w.define_scalar(indices[-1], chosen)
    return dataclasses.replace(segments[0], args=indices)
