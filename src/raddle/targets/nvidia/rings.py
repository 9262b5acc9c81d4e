"""Suggests giving up the overlap between steps, or a lagging product, where that costs a ring its last spare slot.

A pipelined loop holds a slot from one step into the next. If shared memory has no room for another, no load can start
until a slot is released, and every step waits for memory:

    with overlap, 2 slots       both are held           load   step   load   step
    without, 2 slots            one is being filled     step   step   step   step
"""

from collections.abc import Iterator

from raddle.ir.channels import Channel
from raddle.targets.nvidia.register_shares import register_shares
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.nvidia.sharing import expected_spills


def without_overlap(situation: Situation) -> Iterator[Choices]:
    """Suggests `overlap=False` if the best candidate so far holds all the slots of a ring of loads at once."""
    if situation.best is None:
        return
    program, schedule = situation.best
    if schedule.overlap and any(map(_is_starved, program.channels)):
        yield {"overlap": False}


def without_lag(situation: Situation) -> Iterator[Choices]:
    """Suggests `lag=False` if a lagging product may be what leaves a ring with no spare slot, or a role short.

    Such a product holds its operands for a step longer. Where that costs nothing, it is never the slower way.
    """
    if situation.best is None:
        return
    program, schedule = situation.best
    if schedule.lag:
        spills = expected_spills(program, register_shares(program, schedule.registers), situation.target.machine)
        if any(spills.values()) or any(map(_is_starved, program.channels)):
            yield {"lag": False}


def _is_starved(channel: Channel) -> bool:
    """Whether loads fill the ring in a loop, and it has several slots but none to spare."""
    return channel.fetched and channel.step_cycles > 0 and 1 < channel.depth == channel.least_depth
