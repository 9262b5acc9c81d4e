"""Runs the roles of a scheduled program concurrently, in an interleaving drawn from a seed.

Copies, products and staged stores take effect at some later time, and bytes that a copy is bound for hold NaN until
then. So a missing wait, an early release or an overlap of buffers gives a wrong result, and a lost signal a deadlock.
"""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raddle.errors import SimulationError
from raddle.ir.core import Block, Op, Program
from raddle.ir.records import Record
from raddle.simulate.counting import count_items
from raddle.simulate.hardware import Launch, make_cluster
from raddle.simulate.role import RoleThread
from raddle.simulate.sequential import Steps

_MOST_CLUSTERS = 3  # few run, so that each takes several items even of a small problem
_PACES = (1, 4, 16)  # how much likelier a role is to move than a copy or product is to end; some race ahead, some lag


def run_concurrently(program: Program, arguments: Sequence[Any], seed: int) -> list[Record]:
    """Runs a scheduled program, which changes the arrays among the arguments, and returns its records.

    It raises `SimulationError` if the roles deadlock or misuse a barrier or a product.
    """
    chance = random.Random(seed)
    clusters = min(count_items(program, arguments), chance.randint(1, _MOST_CLUSTERS))
    interleaving = _Interleaving(Launch(program, arguments, clusters), chance)
    with np.errstate(all="ignore"):
        interleaving.run()
    if interleaving.waiting:
        stuck = dict.fromkeys(f"  {thread.role.waiting(op)}" for thread, (_, op) in interleaving.waiting.items())
        raise SimulationError("\n".join([f"{program.name} deadlocked with seed {seed}:", *stuck]))
    return [record for thread in interleaving.threads for record in thread.records]


class _Interleaving:
    """Moves the threads, the matrix units and the copies of a launch, one at a time, in a random order."""

    def __init__(self, launch: Launch, chance: random.Random) -> None:
        self.launch = launch
        self.chance = chance
        self.threads = _start_threads(launch)
        self.paces = {thread: chance.choice(_PACES) for thread in self.threads}
        # Each thread that has not ended, with the condition for it to go on and the op at which it stands.
        self.waiting: dict[RoleThread, tuple[Callable[[], bool], Op]] = {}

    def run(self) -> None:
        """Goes on until nothing can move. Any thread that is then still waiting is deadlocked."""
        for thread in self.threads:
            self._advance(thread)
        while True:
            ready = [thread for thread, (condition, _) in self.waiting.items() if condition()]
            moves = [functools.partial(self._advance, thread) for thread in ready]
            moves += [functools.partial(self._multiply, thread) for thread in self.threads if thread.queue]
            moves += [functools.partial(self._land, index) for index in range(len(self.launch.copies))]
            if not moves:
                return
            weights = [self.paces[thread] for thread in ready]
            weights += [1] * (len(moves) - len(ready))
            (move,) = self.chance.choices(moves, weights)
            move()

    def _advance(self, thread: RoleThread) -> None:
        """Runs a thread until it next lets others run, or ends."""
        step = next(self.threads[thread], None)
        if step:
            self.waiting[thread] = step
        else:
            self.waiting.pop(thread, None)

    def _multiply(self, thread: RoleThread) -> None:
        """Does the oldest product that the thread has queued."""
        multiply = thread.queue.popleft()
        multiply()

    def _land(self, index: int) -> None:
        """Ends one of the copies in flight."""
        land = self.launch.copies.pop(index)
        land()


def _start_threads(launch: Launch) -> dict[RoleThread, Steps]:
    """A thread for each role of each block, with its steps, none of which has been taken."""
    program = launch.program
    threads = {}
    for cluster_id in range(launch.clusters):
        for block in make_cluster(program, cluster_id):
            for role, body in program.bodies.items():
                thread = RoleThread(launch, block, role, body)
                threads[thread] = thread.block(Block(ops=program.setup + body.ops))
    return threads
