"""The steps that one role takes when a script decides its loops and branches, and the faults in them alone.

A path follows no numbers. It follows only which slot, which tile in a slot or which product each value stands for.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from raddle.ir.carrying import first_of_chains
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Block, Op, Value
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role
from raddle.verifier.findings import Fault, Finding, Party
from raddle.verifier.script import Script


@dataclass(eq=False)
class Slot:
    """One use of a slot, by the producer or by a consumer."""

    taken: Op  # the `reserve` or `receive`
    channel: Channel
    lap: int  # how many times the role had been round the ring
    index: int  # in the ring
    waited: bool = False  # the role has acquired it, or waited for it


class Tile(NamedTuple):
    """A tile in a slot, or a view of one."""

    slot: Slot
    buffer: Buffer


class Step(NamedTuple):
    """One run of an op that other roles could notice."""

    op: Op
    slot: Slot | None  # that it waits for or signals
    tiles: list[Tile]  # that it reads or writes
    products: int  # issued so far, or for an await those known to be done


@dataclass(eq=False)
class _Product:
    """One run of an `issue`."""

    op: Op
    number: int  # among the role's products, from 1


class Path:
    """One role's `steps`, and the `findings` that need no other role to be seen."""

    def __init__(self, role: Role, body: Block, script: Script) -> None:
        self.role = role
        self.steps: list[Step] = []
        self.findings: list[Finding] = []
        self._decisions = {site: iter(decisions) for site, decisions in script.items()}
        self._relevant = {block: [op for op in block.ops if _matters(op)] for block in body.blocks()}
        # What values stand for: a `Slot`, a `Tile`, or a `_Product` for an accumulator in flight. A left operand in
        # registers stands for a list of the products that read it.
        self._meaning: dict[Value, Any] = {}

        self._taken: Counter[tuple[str, Channel]] = Counter()  # slots so far, by `reserve` and by `receive`
        self._open: dict[Slot, None] = {}  # taken, and not yet published or released
        self._unfenced: dict[Slot, Op] = {}  # the reads of copied tiles since the last fence

        self._issued: list[_Product] = []
        self._done = 0  # how many of those have been awaited
        self._reading: dict[_Product, None] = {}  # products whose operand no wait has kept in its registers yet
        self._registers = first_of_chains(body)  # the values of an accumulator chain share registers
        self._latest: dict[Value, _Product] = {}  # the last product into each of those

        self._run(body)
        self._check_end(body)

    def _report(self, fault: Fault, first: Op, second: Op) -> None:
        """Notes a fault between two of the role's own ops."""
        self.findings.append(Finding(fault, Party.of(self.role, first), Party.of(self.role, second)))

    def _check_end(self, body: Block) -> None:
        """Reports the slots that the role still holds when it ends, and the products that it never waited for."""
        for slot in self._open:
            self._report("deadlock", slot.taken, slot.taken)
        for product in [*self._reading, *self._issued[self._done :]]:
            self._report("missing wait for a product", product.op, body.ops[-1])

    # Control flow.

    def _run(self, block: Block) -> None:
        """Goes through a block."""
        for op in self._relevant[block]:
            if not op.blocks:
                self._run_op(op)
            elif op.kind == "if":
                side = op.blocks[self._decision(op)]
                self._run(side)
                self._hand_on(op.results, side.yields)
            else:
                self._run_loop(op)

    def _decision(self, op: Op) -> int:
        """The script's next decision for a loop or branch. A branch that only this role has takes its first side."""
        return next(self._decisions[op.attrs["site"]]) if "site" in op.attrs else 0

    def _run_loop(self, loop: Op) -> None:
        """Goes through a `for` or `while` as many times as the script says."""
        params, initial = loop.body.params, loop.args
        if loop.kind == "for":
            params, initial = params[1:], initial[2:]
        self._hand_on(params, initial)
        for _ in range(self._decision(loop)):
            self._run(loop.body)
            self._hand_on(params, loop.body.yields)
        self._hand_on(loop.results, params)

    def _hand_on(self, targets: list[Value], sources: list[Value]) -> None:
        """Makes each target stand for what its source does. That is all at once, since a value may be both."""
        meanings = [self._meaning.get(source) for source in sources]
        self._meaning.update(zip(targets, meanings))

    def _run_op(self, op: Op) -> None:
        """Follows an op that has no blocks."""
        if op.kind in ("reserve", "receive"):
            self._take_slot(op)
        elif op.kind in ("transpose", "slice"):
            self._meaning[op.result] = self._meaning.get(op.args[0])
        elif op.kind == "collect":
            self._check_collect(op)
        else:
            self._take_step(op)

    def _take_step(self, op: Op) -> None:
        """Follows an op that other roles could notice, and adds it to the steps."""
        args = [self._meaning.get(arg) for arg in op.args]
        slot = args[0] if args and isinstance(args[0], Slot) else None
        # A release names the slot's tiles, but does not touch them.
        tiles = [] if op.kind == "release" else [arg for arg in args if isinstance(arg, Tile)]
        self._check_slots(op, slot, tiles)
        self._check_fences(op, slot, tiles)
        if op.kind == "issue":
            self._issue(op)
        elif op.kind == "await":
            self._await(op)
        products = self._done if op.kind == "await" else len(self._issued)
        self.steps.append(Step(op, slot, tiles, products))

    # Slots.

    def _take_slot(self, op: Op) -> None:
        """Makes the results of a `reserve` or `receive` stand for the role's next slot, and the tiles in it."""
        channel = op.attrs["channel"]
        lap, index = divmod(self._taken[op.kind, channel], channel.depth)
        self._taken[op.kind, channel] += 1
        slot = Slot(op, channel, lap, index)
        self._open[slot] = None
        tiles = [Tile(slot, buffer) for buffer in channel.buffers]
        self._meaning.update(zip(op.results, [slot, *tiles]))

    def _check_slots(self, op: Op, slot: Slot | None, tiles: list[Tile]) -> None:
        """Checks that the op uses slots only between the role's wait for them and its signal."""
        if slot:
            if op.kind in ("acquire", "wait"):
                slot.waited = True
            self._check_held(slot, op)
        for tile in tiles:
            self._check_held(tile.slot, op)
        if slot and op.kind in ("publish", "release"):
            self._open.pop(slot, None)

    def _check_held(self, slot: Slot, user: Op) -> None:
        """Reports the use of a slot that the role has not waited for yet, or has given up."""
        if not slot.waited and slot.taken.kind == "receive":
            self._report("read before landing", slot.taken, user)
        elif not slot.waited or slot not in self._open:
            self._report("overwrite before release", slot.taken, user)

    def _check_fences(self, op: Op, slot: Slot | None, tiles: list[Tile]) -> None:
        """Checks that a fence comes between the read of a slot and its release, where the next copy needs one.

        Each release answers for its own slot, even where another ring's fence happens to cover it.
        """
        if op.kind == "read" and tiles[0].slot.channel.producer.copies_need_fence:
            self._unfenced[tiles[0].slot] = op
        elif op.kind == "fence":
            self._unfenced.clear()
        elif slot and slot in self._unfenced:
            self._report("missing proxy fence", self._unfenced[slot], op)

    # Products.

    def _issue(self, op: Op) -> None:
        """Notes a new product, and that it reads its left operand's registers, if it has that there."""
        product = _Product(op, len(self._issued) + 1)
        self._issued.append(product)
        self._meaning[op.result] = product
        self._latest[self._registers[op.result]] = product
        left = op.args[op.left]
        if not left.in_scratchpad:
            earlier = [reader for reader in self._readers(left) if reader in self._reading]
            self._meaning[left] = [*earlier, product]
            self._reading[product] = None

    def _await(self, op: Op) -> None:
        """Notes the products that a wait covers. It keeps its operands in their registers until those have ended."""
        self._done = max(self._done, len(self._issued) - op.attrs["pending"])
        for operand in op.args:
            for product in self._readers(operand):
                if product.number <= self._done:
                    self._reading.pop(product, None)

    def _readers(self, operand: Value) -> list[_Product]:
        """The products that have taken this tile from its registers."""
        return self._meaning.get(operand) or []

    def _check_collect(self, op: Op) -> None:
        """Reports a `collect` of registers into which a product may still be in flight."""
        product = self._meaning.get(op.args[0])
        if isinstance(product, _Product):
            latest = self._latest[self._registers[op.args[0]]]
            if latest is not product or latest.number > self._done:
                self._report("missing wait for a product", latest.op, op)


def _matters(op: Op) -> bool:
    """Whether the op steers the path, or touches something that another role or a unit could touch."""
    if op.kind in ("load", "store"):
        return "ordered" in op.attrs or "staging" in op.attrs
    if op.kind in ("transpose", "slice"):
        return op.result.in_scratchpad
    return bool(op.blocks) or op.kind in ("read", "get", "collect") or KINDS[op.kind].effect
