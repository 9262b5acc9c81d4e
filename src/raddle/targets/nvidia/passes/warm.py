"""Has the loader ask L2 for a tile before it waits for the tile's slot.

A ring hides the latency of memory with its spare slots. If a slot is so large that the scratchpad has room for no
spare, each load starts only once its slot is released, and the readers then wait for all of it. L2 can serve as the
spare slot: the tile gets that far while the loader waits, and only the short way from there remains.

It marks each `acquire` that is to do so with `warms`. The copies into that slot follow it directly.
"""

import itertools

from raddle.ir.channels import Channel
from raddle.ir.core import Op, Program
from raddle.ir.facts import Fact
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.copying import TMA
from raddle.targets.target import Target

_LARGE = 0.25  # of the scratchpad, from which a slot takes about as long to fill from memory as a step takes


@compiler_pass(needs=[Fact.DISTRIBUTED], gives=[], decides=["warm"])
def warm(program: Program, schedule: Schedule, target: Target) -> None:
    """Marks the acquires of every ring that is filled in a loop. Left to itself, it does so if one has no spare."""
    acquires = [op for op in _before_plain_copies(program) if op.attrs["channel"].step_cycles]
    if schedule.warm is None:
        schedule.warm = any(_is_starved(op.attrs["channel"], target) for op in acquires)
    schedule.warm = schedule.warm and bool(acquires)
    for op in acquires if schedule.warm else ():
        op.attrs["warms"] = True


def _before_plain_copies(program: Program) -> list[Op]:
    """The acquires that are directly followed by all the copies into their slots, each of one window, by TMA."""
    found = []
    for block in program.body.blocks():
        for place, op in enumerate(block.ops):
            if op.kind == "acquire" and op.attrs["channel"].producer.copy_method is TMA:
                copies = [copy for copy in program.find("copy") if copy.args[0] is op.args[0]]
                following = itertools.islice(block.ops, place + 1, place + 1 + len(copies))
                is_plain = not any(copy.attrs.get("multicast") or copy.attrs["window"].is_joined for copy in copies)
                if copies and is_plain and copies == [*following]:
                    found.append(op)
    return found


def _is_starved(channel: Channel, target: Target) -> bool:
    """Whether the slots are large, and the roles that read them one after another can hold them all at once."""
    is_large = channel.bytes >= _LARGE * channel.depth * target.machine.scratchpad_bytes
    return is_large and 1 < channel.depth <= len(channel.consumers)
