"""The steps that each role takes when its loops and branches are decided by a script rather than by data.

The roles' copies of one loop or branch share a site, and the nth decision at a site is the same for all.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from raddle.ir.core import Block, Buffer, Channel, Op, Program, Role, Value
from raddle.ir.edit import accumulator_chains
from raddle.ir.ops import KINDS
from raddle.verifier.findings import Fault, Finding, Party

Script = Mapping[int, list[int]]  # for each site, in turn: a loop's trips, or the side that a branch takes
_SIDES = [0, 1, 0, 0, 1, 1]


def decisions(program: Program) -> Script:
    """Work items follow until each loop has had its numbers of trips, and each branch has gone both ways."""
    inside: defaultdict[tuple[int, int], dict[int, str]] = defaultdict(dict)

    def survey(block: Block, parent: tuple[int, int]) -> None:
        for op in (op for op in block.ops if "site" in op.attrs and op.blocks):
            inside[parent][op.attrs["site"]] = op.kind
            for side, inner in enumerate(op.blocks):
                survey(inner, (op.attrs["site"], side))

    for body in program.bodies.values():
        survey(body, (-1, 0))

    def two_laps(looped: bool) -> int:
        return 2 * max((x.depth for x in program.channels if bool(x.step_cycles) == looped), default=1) + 1

    long = two_laps(looped=True)
    kinds = {site: kind for children in inside.values() for site, kind in children.items()}
    todo = {site: list(_SIDES) if kind == "if" else [long, 0, 1, 2, long] for site, kind in kinds.items()}
    script: defaultdict[int, list[int]] = defaultdict(list)

    def unfinished(parent: tuple[int, int]) -> bool:
        return any(todo[site] or unfinished((site, 0)) or unfinished((site, 1)) for site in inside[parent])

    def play(parent: tuple[int, int]) -> None:
        for site in inside[parent]:
            if todo[site]:
                choice = todo[site].pop(0)
            elif kinds[site] == "if":
                choice = next((side for side in (0, 1) if unfinished((site, side))), len(script[site]) % 2)
            else:
                choice = 1
            script[site].append(choice)
            for side in [choice] if kinds[site] == "if" else [0] * choice:
                play((site, side))

    (items,), count = inside[-1, 0], 0
    while count < two_laps(looped=False) or unfinished((items, 0)):
        play((items, 0))
        count += 1
    return {**script, items: [count]}


@dataclass(eq=False)
class Slot:
    """One use of a slot, by the producer or by a consumer."""

    taken: Op
    channel: Channel
    lap: int
    index: int
    waited: bool = False


class Tile(NamedTuple):
    slot: Slot
    buffer: Buffer


class Step(NamedTuple):
    op: Op
    slot: Slot | None  # that it waits for or signals
    tiles: list[Tile]  # that it reads or writes
    products: int  # issued so far, or for an await those known to be done


@dataclass(eq=False)
class _Product:
    op: Op
    number: int


class Path:
    """One role's steps, and the faults that need no other role to be seen."""

    def __init__(self, role: Role, body: Block, script: Script) -> None:
        self.role, self.script = role, {site: iter(choices) for site, choices in script.items()}
        self.steps: list[Step] = []
        self.findings: list[Finding] = []
        self._meaning: dict[Value, Any] = {}  # slots, tiles in them, accumulators in flight and their operands
        self._taken: Counter[tuple[str, Channel]] = Counter()
        self._open: dict[Slot, None] = {}
        self._unfenced: dict[Slot | None, Op] = {}  # the reads of copied tiles since the last fence
        self._reading: dict[_Product, None] = {}  # products whose operand no wait has kept in its registers yet
        self._issued: list[_Product] = []
        self._done = 0
        self._webs = {value: web[0] for web in accumulator_chains(body) for value in web}  # they share registers
        self._latest: dict[Value, _Product] = {}
        self._relevant = {block: [op for op in block.ops if _matters(op)] for block in body.blocks()}
        self._run(body)
        for slot in self._open:
            self._find("deadlock", slot.taken, slot.taken)
        for product in [*self._reading, *self._issued[self._done :]]:
            self._find("missing wait for a product", product.op, body.ops[-1])

    def _find(self, fault: Fault, first: Op, second: Op) -> None:
        self.findings.append(Finding(fault, Party.of(self.role, first), Party.of(self.role, second)))

    def _hand_on(self, targets: list[Value], sources: list[Value]) -> None:
        self._meaning.update(list(zip(targets[::-1], map(self._meaning.get, sources[::-1]))))

    def _run(self, block: Block) -> None:
        for op in self._relevant[block]:
            choice = next(self.script[op.attrs["site"]]) if op.blocks and "site" in op.attrs else 0
            if op.kind == "if":
                self._run(op.blocks[choice])
                self._hand_on(op.results, op.blocks[choice].yields)
            elif op.blocks:
                params = op.body.params[op.kind == "for" :]
                self._hand_on(params, op.args)
                for _ in range(choice):
                    self._run(op.body)
                    self._hand_on(params, op.body.yields)
                self._hand_on(op.results, params)
            else:
                self._step(op, [self._meaning.get(arg) for arg in op.args])

    def _step(self, op: Op, args: list[Any]) -> None:
        if op.kind in ("reserve", "receive"):
            channel = op.attrs["channel"]
            taken = Slot(op, channel, *divmod(self._taken[op.kind, channel], channel.depth))
            self._taken[op.kind, channel] += 1
            self._open[taken] = None
            self._meaning.update(zip(op.results, [taken, *(Tile(taken, buffer) for buffer in channel.buffers)]))
        elif op.kind in ("transpose", "slice"):
            self._meaning[op.result] = args[0]
        elif op.kind == "collect":
            if isinstance(args[0], _Product):
                latest = self._latest[self._webs[op.args[0]]]
                if latest is not args[0] or latest.number > self._done:
                    self._find("missing wait for a product", latest.op, op)
        else:
            slot = args[0] if args and isinstance(args[0], Slot) else None
            tiles = [arg for arg in args if isinstance(arg, Tile)] if op.kind != "release" else []
            self._check_slots(op, slot, tiles)
            self._count_products(op, args)
            self.steps.append(Step(op, slot, tiles, self._done if op.kind == "await" else len(self._issued)))

    def _check_slots(self, op: Op, slot: Slot | None, tiles: list[Tile]) -> None:
        if slot and op.kind in ("acquire", "wait"):
            slot.waited = True
        for used in [*filter(None, [slot]), *(tile.slot for tile in tiles)]:
            if not used.waited or used not in self._open:
                early = used.taken.kind == "receive" and not used.waited
                self._find("read before landing" if early else "overwrite before release", used.taken, op)
        if slot and op.kind in ("publish", "release"):
            self._open.pop(slot, None)
        # Each release answers for its own slot, even where another ring's fence happens to cover it.
        if op.kind == "read" and tiles[0].slot.channel.producer.copies_need_fence:
            self._unfenced[tiles[0].slot] = op
        elif op.kind == "fence":
            self._unfenced.clear()
        elif slot in self._unfenced:
            self._find("missing proxy fence", self._unfenced[slot], op)

    def _count_products(self, op: Op, args: list[Any]) -> None:
        if op.kind == "issue":
            self._issued.append(product := _Product(op, len(self._issued) + 1))
            self._meaning[op.result] = self._latest[self._webs[op.result]] = product
            if not op.args[op.left].in_scratchpad:
                earlier = (x for x in args[op.left] or () if x in self._reading)
                self._meaning[op.args[op.left]] = [*earlier, product]
                self._reading[product] = None
        elif op.kind == "await":
            self._done = max(self._done, len(self._issued) - op.attrs["pending"])
            for product in (x for readers in args for x in readers or () if x.number <= self._done):
                self._reading.pop(product, None)


def _matters(op: Op) -> bool:
    if op.kind in ("load", "store"):
        return "ordered" in op.attrs or "staging" in op.attrs
    if op.kind in ("transpose", "slice"):
        return op.result.in_scratchpad
    return bool(op.blocks) or op.kind in ("read", "get", "collect") or KINDS[op.kind].effect
