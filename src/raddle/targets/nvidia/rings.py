"""Suggests giving up the overlap between steps, where that costs a ring its last spare slot.

A pipelined loop holds a slot from one step into the next. If shared memory has no room for another, no load can start
until a slot is released, and every step waits for memory:

    with overlap, 2 slots       both are held           load   step   load   step
    without, 2 slots            one is being filled     step   step   step   step
"""

from collections.abc import Iterator

from raddle.ir.channels import Channel
from raddle.targets.nvidia.search import Choices, Situation


def without_overlap(situation: Situation) -> Iterator[Choices]:
    """Suggests `overlap=False` if the best candidate so far holds all the slots of a ring of loads at once."""
    if situation.best is None:
        return
    program, schedule = situation.best
    if schedule.overlap and any(map(_is_starved, program.channels)):
        yield {"overlap": False}


def _is_starved(channel: Channel) -> bool:
    """Whether loads fill the ring in a loop, and it has several slots but none to spare."""
    return channel.fetched and channel.step_cycles > 0 and 1 < channel.depth == channel.least_depth
