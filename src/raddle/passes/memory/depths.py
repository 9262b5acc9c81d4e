"""The fewest slots that each ring must have, so that the one sequence never waits for a slot that it holds itself.

Slots are filled in turn. So at each transfer, a ring must reach from the oldest slot that is still held to the new one.

    s1 = transfer k;  s2 = transfer k;  release s1;  s3 = transfer k;  ..       =>      k needs 2 slots
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle.errors import CompileError
from raddle.ir.carrying import carried
from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.roles import Role
from raddle.passes.schedule import Schedule


class NoSuchChannel(CompileError):
    """The schedule names a channel that this program lacks. An attempt with other choices may have it."""


def settle_least_depths(program: Program, schedule: Schedule) -> None:
    """Sets each channel's `least_depth`, and refuses a schedule that asks for less or names no such channel."""
    _Rings().run(program.body)
    channels = {channel.name: channel for channel in program.channels}
    for name, depth in schedule.depths.items():
        if name not in channels:
            raise NoSuchChannel(f"the schedule has a depth for {name!r}, but the channels are {', '.join(channels)}")
        channel = channels[name]
        if depth < channel.least_depth:
            reason = f"channel {name} holds {channel.least_depth} slots at once, so {depth} would deadlock"
            raise CompileError(reason, channel.position)


class _Fill(NamedTuple):
    """One filling of a slot."""

    channel: Channel
    number: int  # it is the channel's first, second, ...


@dataclass
class _Rings:
    """The state of all the rings at some point of the sequence."""

    fill_counts: Counter[Channel] = field(default_factory=Counter)
    fills: dict[Value, _Fill] = field(default_factory=dict)  # what each value that names a slot stands for
    held: set[tuple[_Fill, Role | None]] = field(default_factory=set)  # each with a consumer that has yet to release it

    def run(self, block: Block) -> None:
        """Goes through the block, and raises each channel's `least_depth` to what it needs there."""
        for op in block.ops:
            if op.kind == "transfer":
                self._fill(op)
            elif op.kind == "release":
                self.held.remove((self.fills[op.args[0]], op.role))
            elif op.kind == "if":
                self._run_branch(op)
            elif op.kind in ("for", "parallel"):
                self._run_loop(op)

    def _fill(self, transfer: Op) -> None:
        """Fills the channel's next slot, which all its consumers then hold."""
        channel = transfer.attrs["channel"]
        self.fill_counts[channel] += 1
        newest = _Fill(channel, self.fill_counts[channel])
        self.fills[transfer.result] = newest
        self.held.update((newest, role) for role in channel.consumers)
        oldest = min(fill.number for fill, _ in self.held if fill.channel is channel)
        channel.least_depth = max(channel.least_depth, newest.number - oldest + 1)

    def _run_branch(self, branch: Op) -> None:
        """Goes through both sides from the same state, and goes on from the first, with the larger counts."""
        otherwise = _Rings(self.fill_counts.copy(), self.fills.copy(), self.held.copy())
        otherwise.run(branch.blocks[1])
        self.run(branch.body)
        self._hand_on(branch.body.yields, to=branch.results)
        self.fill_counts |= otherwise.fill_counts

    def _run_loop(self, loop: Op) -> None:
        """Goes through one step, or through two if a slot is held from one step into the next."""
        params = [param for (_, param), _ in carried(loop)]
        self._hand_on(loop.args[2:], to=params)
        carries_a_slot = any(param in self.fills for param in params)
        for _ in range(2 if carries_a_slot else 1):
            self.run(loop.body)
            self._hand_on(loop.body.yields, to=params)
        self._hand_on(params, to=loop.results)

    def _hand_on(self, sources: list[Value], to: list[Value]) -> None:
        """Makes each of some values stand for the slot that its source stands for, if any, all at once."""
        self.fills.update({value: self.fills[source] for value, source in zip(to, sources) if source in self.fills})
