"""Runs the roles of a scheduled program concurrently, in an interleaving drawn from a seed.

Copies, products and staged stores take effect at some later time, and bytes that a copy is bound for hold NaN until
then. So a missing wait, an early release or an overlap of buffers gives a wrong result, and a lost signal a deadlock.
The warp groups of a role move together, and synchronisation that only steers timing does nothing.
"""

import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raddle.errors import SimulationError
from raddle.ir.core import Block, Channel, Op, Program, Role
from raddle.ir.edit import accumulator_chains
from raddle.ir.records import Record
from raddle.ir.types import Data
from raddle.simulate.hardware import Reference, ThreadBlock
from raddle.simulate.sequential import Interpreter, Steps, count_items


@dataclass
class _Product:
    result: Data | None = None
    awaited: bool = False


class _Launch:
    def __init__(self, program: Program, arguments: Sequence[Any], clusters: int) -> None:
        self.program, self.arguments, self.clusters = program, arguments, clusters
        self.draws = itertools.count()
        self.copies: list[Callable[[], None]] = []  # in flight, and they land in any order


class _Thread(Interpreter):
    """One role of one block."""

    def __init__(self, launch: _Launch, block: ThreadBlock, cluster_id: int, role: Role, body: Block) -> None:
        super().__init__(launch.program, launch.arguments)
        self.launch, self.home, self.role = launch, block, role
        self.identity = {"cluster_id": cluster_id, "clusters": launch.clusters, "rank": block.rank}
        self.aliases = {value: web[0] for web in accumulator_chains(body) for value in web}  # they share registers
        self.uses: Counter[tuple[str, Channel]] = Counter()
        self.products: deque[_Product] = deque()  # not yet awaited
        self.queue: deque[Callable[[], None]] = deque()  # of the matrix unit, which works in order

    def op(self, op: Op) -> Steps:
        if op.kind in ("acquire", "wait"):
            lap, slot = self.get(op.args[0])
            barrier = (self.home.full if op.kind == "wait" else self.home.empty)[op.attrs["channel"]][slot]
            yield lambda: barrier.phase != (lap + (op.kind == "acquire")) % 2, op
        elif op.kind == "barrier":
            meeting = self.home.meetings[op.attrs["roles"]]
            phase = meeting.phase
            meeting.update(arrivals=1)
            yield lambda: meeting.phase != phase, op
        elif op.kind == "await":
            while len(self.products) > op.attrs["pending"]:
                yield lambda: self.products[0].result is not None, op
                self.products.popleft().awaited = True
        else:
            yield from super().op(op)
            if op.kind in ("publish", "release", "issue"):
                yield lambda: True, op

    def compute(self, op: Op, args: list[Any]) -> list[Any]:
        home = self.home
        match op.kind:
            case "cluster_id" | "clusters" | "rank":
                return [np.int32(self.identity[op.kind])]
            case "draw":
                return [np.int32(next(self.launch.draws))]
            case "reserve" | "receive":
                channel = op.attrs["channel"]
                lap, slot = divmod(self.uses[op.kind, channel], channel.depth)
                self.uses[op.kind, channel] += 1
                offsets = [buffer.offset + slot * buffer.slot_bytes for buffer in channel.buffers]
                return [(lap, slot), *map(Reference, offsets, op.results[1:])]
            case "copy":
                self._copy(op, args[0][1], args[1])
            case "write":
                home.tile(args[0])[...] = args[1]
            case "put":
                for index, scalar in enumerate(op.args[1:]):
                    home.tile(args[0])[index:].view(scalar.dtype)[0] = args[1 + index]
            case "read":
                return [home.tile(args[0]).copy()]
            case "get":
                return [home.tile(args[0])[index:].view(x.dtype)[0] for index, x in enumerate(op.results)]
            case "transpose" | "slice" if op.result.in_scratchpad:
                return [replace(args[0], views=(*args[0].views, op))]
            case "publish":
                home.full[op.attrs["channel"]][args[0][1]].update(arrivals=1)
            case "release":
                for block in home.sharing(op.attrs["channel"]):
                    block.empty[op.attrs["channel"]][args[0][1]].update(arrivals=1)
            case "issue":
                return [self._issue(op, args)]
            case "collect":
                if isinstance(args[0], _Product) and not args[0].awaited:
                    raise SimulationError(f"{op.position}: a product is used before it is awaited")
                return [args[0].result if isinstance(args[0], _Product) else args[0]]
            case "store" if "staging" in op.attrs:
                home.bytes(op.attrs["staging"].offset, op.attrs["staging"].bytes)[:] = 0xFF
                self.launch.copies.append(self.store(op, args[0]))
            case _:
                return super().compute(op, args)
        return []

    def _copy(self, op: Op, slot: int, target: Reference) -> None:
        channel, data = op.attrs["channel"], self.load(op)
        if not self.role.copies_asynchronously:
            self.home.tile(target)[...] = data
            return
        blocks = self.home.cluster if op.attrs.get("multicast") else [self.home]
        share = slice(self.home.rank, None, len(blocks)) if len(blocks) > 1 else slice(None)
        self.home.full[channel][slot].update(copies=len(blocks))
        for block in blocks:
            block.tile(target)[share].view(np.uint8)[...] = 0xFF

            def land(block: ThreadBlock = block) -> None:
                block.tile(target)[share] = data[share]
                block.full[channel][slot].update(copies=-1)

            self.launch.copies.append(land)

    def _issue(self, op: Op, args: list[Any]) -> _Product:
        product = _Product()

        def multiply() -> None:
            operands = [self.home.tile(x) if isinstance(x, Reference) else getattr(x, "result", x) for x in args]
            product.result = Interpreter.compute(self, op, operands)[0]

        self.products.append(product)
        self.queue.append(multiply)
        return product


def run_concurrently(program: Program, arguments: Sequence[Any], seed: int) -> list[Record]:
    """Few blocks run, so that each takes several items even of a small problem."""
    chance = random.Random(seed)
    launch = _Launch(program, arguments, min(count_items(program, arguments), chance.randint(1, 3)))
    setup = [op for op in program.body.ops if op.kind != "role"]
    threads: dict[_Thread, Steps] = {}
    for cluster_id in range(launch.clusters):
        cluster: list[ThreadBlock] = [None] * program.cluster  # type: ignore[list-item]
        cluster[:] = [ThreadBlock(program, rank, cluster) for rank in range(program.cluster)]
        for block, (role, body) in itertools.product(cluster, program.bodies.items()):
            thread = _Thread(launch, block, cluster_id, role, body)
            threads[thread] = thread.block(Block(ops=setup + body.ops))
    pace = {thread: chance.choice((1, 4, 16)) for thread in threads}  # some roles race ahead and some lag
    with np.errstate(all="ignore"):
        waiting = {thread: step for thread, steps in threads.items() if (step := next(steps, None))}
        while True:
            ready = [thread for thread, (condition, _) in waiting.items() if condition()]
            busy = [thread.queue for thread in threads if thread.queue]
            weights = [*map(pace.__getitem__, ready), *[1] * (len(busy) + len(launch.copies))]
            if not weights:
                break
            (pick,) = chance.choices(range(len(weights)), weights)
            if pick >= len(ready) + len(busy):
                launch.copies.pop(pick - len(ready) - len(busy))()
            elif pick >= len(ready):
                busy[pick - len(ready)].popleft()()
            elif step := next(threads[ready[pick]], None):
                waiting[ready[pick]] = step
            else:
                del waiting[ready[pick]]
    if waiting:
        stuck = dict.fromkeys(f"  {thread.role.waiting(op)}" for thread, (_, op) in waiting.items())
        raise SimulationError("\n".join([f"{program.name} deadlocked with seed {seed}:", *stuck]))
    return [record for thread in threads for record in thread.records]
