"""Has the computing role do the loader's work, on GPUs where a loader's warps would cost a full share of registers.

The earlier passes see a loader as usual, but one that has no warps of its own. `check_own_loads` refuses a kernel whose
loops could not then load ahead. `take_over_loads` assumes that each ring has its depth. It guarantees that there is
one role left, which fills each slot some steps before it needs it. With a ring of three slots:

                                        fill(a);  fill(a + 1)
    for k in range(a, b):               for k in range(a, b):
        transfer@loader(k)      =>          receive;  wait;  fill(k + 2)
        use;  release                       use;  release
                                        twice: receive;  wait;  release

The role's warps meet at each wait, and so know that all have released their earlier slots. So a slot is filled again
just after the next wait, be that for another ring. A `fill` for a step that does not exist takes its slot and publishes
it, but reads nothing. So every lap of the ring is the same, whatever the loop's bounds.

`count_copies` assumes that the ops have their final order. It tells each wait how many later fills may be in flight.
"""

from collections.abc import Iterator

from raddle.analysis.nesting import is_innermost, nesting
from raddle.errors import CompileError
from raddle.ir.build import Builder
from raddle.ir.carrying import condition_place
from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import clone, rebuild
from raddle.ir.facts import Fact
from raddle.ir.ops import has_effect
from raddle.ir.segments import segments_of
from raddle.ir.types import int64
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.search import Choices, Situation
from raddle.targets.target import Target

# The warp groups and the residents to try. A thread has 255 registers with the first three, and 128 with the last.
_SHAPES = ((1, 2), (2, 1), (1, 1), (1, 4))
_OUTSIDE = -(1 << 30)  # an index from which no window reaches its array


def suggest_own_loads(situation: Situation) -> Iterator[Choices]:
    """Suggests doing without a loader, for a few sizes of block, if the kernel has products.

    Its registers may spare a work item from being cut, so any cuts that have won so far are also tried undone.
    """
    prepared, wanted, best, _ = situation
    if prepared.find("dot") and (best is None or best[0].roles[0].fetches):
        for groups, residents in _SHAPES:
            choices = {"own_loads": True, "roles": {"math": groups}, "residents": residents}
            yield choices
            if wanted.pieces or wanted.columns:
                yield choices | {"pieces": 1, "columns": 1, "common_role": False}


@compiler_pass(needs=[Fact.OFFSETS], before=[Fact.SPLIT], gives=[])
def check_own_loads(program: Program, schedule: Schedule, target: Target) -> None:
    """Refuses a candidate in which an innermost loop would have to wait for a load that it has only just started."""
    for op, around in nesting(program.items.body):
        loop = next((outer for outer in reversed(around) if outer.kind == "for"), None)
        if _is_hosted(op) and loop and is_innermost(loop) and _addressing(op, loop) is None:
            raise CompileError("own_loads cannot fetch this tile ahead of its step", op.position)


@compiler_pass(needs=[Fact.OFFSETS], before=[Fact.SPLIT], gives=[])
def take_over_loads(program: Program, schedule: Schedule, target: Target) -> None:
    """Moves the work of a loader that has no warps of its own into its host."""
    loader = program.roles[0]
    host = loader.host
    if host is None:
        return
    for op, build in rebuild(program.items.body):
        after = Builder([], op.position, host)
        if op.kind == "for":
            build.role = host
            _fetch_ahead(op, build, after)
        build.ops += [op, *after.ops]

    for op in program.body.walk():
        if op.role is loader:
            op.role = host
    for channel in program.channels:
        channel.is_own = channel.producer is loader and channel.fetched
        channel.producer, channel.consumers = host, [host]
    program.roles = [host]


def _is_hosted(op: Op) -> bool:
    """Whether it is a transfer of loaded tiles, by a loader that has no warps of its own."""
    return op.kind == "transfer" and op.attrs["channel"].fetched and op.attrs["channel"].producer.host is not None


def _addressing(transfer: Op, loop: Op) -> list[Op] | None:
    """The loop's ops that say where the transfer's tiles lie, in order; or None if it cannot run some steps early."""
    body, channel = loop.body, transfer.attrs["channel"]
    on_ring = [op for op in body.walk() if op.kind in ("transfer", "release") and op.attrs["channel"] is channel]
    is_one_lap = len(on_ring) == 2 and on_ring[0] is transfer and all(op in body.ops for op in on_ring)
    hands_over = any(op.kind == "transfer" and not op.attrs["channel"].buffers for op in body.walk())
    if not is_one_lap or on_ring[1].args != transfer.results or hands_over or condition_place(loop) is not None:
        return None
    needed = set(transfer.reads())
    found = []
    for op in reversed(body.ops[: body.ops.index(transfer)]):
        if not needed.isdisjoint(op.results):
            if op.role or has_effect(op):
                return None
            found.append(op)
            needed.update(op.reads())
    return found[::-1] if needed.isdisjoint(body.params[1:]) else None


def _fetch_ahead(loop: Op, before: Builder, after: Builder) -> None:
    """Rewrites the transfers of a loop that allow it. It builds the first fills before it, and the last waits after."""
    ops = loop.body.ops
    transfers = [op for op in ops if _is_hosted(op) and _addressing(op, loop) is not None]
    rings = [_Ring(transfer, loop, transfers) for transfer in transfers]
    for steps in range(max((ring.lead for ring in rings), default=0)):
        for ring in rings:
            if steps < ring.lead:
                ring.fill(before, loop.args[0], steps)
                ring.drain(after)

    rewritten = Builder([], loop.position, before.role)
    for op in ops:
        if op in transfers:
            _receive(rewritten, op, op.results)
        else:
            rewritten.ops.append(op)
        for ring in rings:
            if ring.filled_after is op:
                ring.fill(rewritten, loop.body.params[0], ring.lead)
    loop.body.ops = rewritten.ops


def _receive(build: Builder, transfer: Op, slot_and_tiles: list[Value]) -> None:
    """Builds the wait for the next slot of a transfer's ring."""
    build.position = transfer.position
    build.op("receive", [], slot_and_tiles, **transfer.attrs)
    build.op("wait", slot_and_tiles[:1], **transfer.attrs)


class _Ring:
    """One of a loop's `transfers`: after which op of a step its ring is filled, and for how many steps later."""

    def __init__(self, transfer: Op, loop: Op, transfers: list[Op]) -> None:
        self.transfer, self.loop, self.addressing = transfer, loop, _addressing(transfer, loop) or []
        self.channel, ops = transfer.attrs["channel"], loop.body.ops
        release = next(op for op in ops if op.kind == "release" and op.attrs["channel"] is self.channel)
        later_waits = [op for op in ops[ops.index(release) :] if op in transfers]
        if later_waits:
            self.filled_after, self.lead = later_waits[0], self.channel.depth
        elif self.channel.depth == 1 and transfer is transfers[0]:  # the next wait is for this very slot
            self.filled_after, self.lead = release, 1
        else:
            self.filled_after, self.lead = transfers[0], self.channel.depth - 1

    def drain(self, build: Builder) -> None:
        """Builds the wait for a slot that was filled for no step, and its release."""
        slot_and_tiles = [value.like() for value in self.transfer.results]
        _receive(build, self.transfer, slot_and_tiles)
        build.op("release", slot_and_tiles, channel=self.channel)

    def fill(self, build: Builder, index: Value, steps: int) -> None:
        """Builds the filling of the ring's next slot, for the step that comes so many after the one with this index."""
        transfer, stop, step = self.transfer, self.loop.args[1], self.loop.attrs["step"]
        scalars = Builder(build.ops, transfer.position)
        later = scalars("add", scalars.convert(index, int64), literal(steps * step, int64))  # so that it cannot wrap
        end = scalars.convert(stop, int64)
        exists = scalars("lt", later, end) if step > 0 else scalars("lt", end, later)
        renamed = {self.loop.body.params[0]: scalars.convert(later, index.dtype)}
        slot_and_tiles = [value.like() for value in transfer.body.params]
        renamed.update(zip(transfer.body.params, slot_and_tiles))

        build.position = transfer.position
        build.op("reserve", [], slot_and_tiles, **transfer.attrs)
        build.op("acquire", slot_and_tiles[:1], **transfer.attrs)
        copying = clone([*self.addressing, *transfer.body.ops], renamed)
        # Without a branch, ptxas holds the addresses throughout the loop. One that defers has registers to spare.
        defers = any("defers" in op.attrs for op in self.loop.body.ops)
        if defers and self.channel.threads_report_copies and all(op.kind != "load" for op in copying):
            _add_without_a_branch(scalars, copying, renamed[self.loop.body.params[0]], exists)
        else:
            scalars.op("if", [exists], [], [Block(ops=copying), Block()])
        build.op("publish", slot_and_tiles[:1], channel=self.channel)


def _add_without_a_branch(scalars: Builder, ops: list[Op], index: Value, exists: Value) -> None:
    """Adds the ops of a fill. Unless its step exists, its windows move outside their arrays, and so give zeros.

    ptxas can then spread the copies among a product's instructions. Each window moves along an axis on which it moves
    from step to step anyway, so that the tests for the others stay out of the loop.
    """
    moving = {result for op in ops for result in op.results} | {index}
    for op in ops:
        if op.kind == "copy":
            indices = []
            for segment in segments_of(op):
                window = segment.attrs["window"]
                starts = window.starts(segment)
                axis = next((axis for axis, start in enumerate(starts) if start in moving), 0)
                starts[axis] = scalars("where", exists, starts[axis], _OUTSIDE)
                indices += [*starts, *window.stops(segment).values()]
            op.args[-len(indices) :] = indices
        scalars.ops.append(op)


_Ages = dict[Channel, tuple[int, ...]]  # for each slot that is yet to be waited for, the fewest fills since its own


@compiler_pass(needs=[Fact.DISTRIBUTED], gives=[])
def count_copies(program: Program, schedule: Schedule, target: Target) -> None:
    """Gives each wait for a role's own loads its `pending`. The hardware counts a thread's fills, and not slots."""
    _count_in(program.body, {channel: () for channel in program.channels if channel.is_own})


def _count_in(block: Block, ages: _Ages) -> _Ages:
    """Does that in a block, given the ages at its start. Returns those at its end."""
    for op in block.ops:
        channel = op.attrs.get("channel")
        if op.kind == "if":
            ages = _youngest(*(_count_in(side, ages) for side in op.blocks))
        elif op.blocks:  # a slot may come round a loop younger than it went in
            while (least := _youngest(ages, _count_in(op.body, ages))) != ages:
                ages = least
        elif op.kind == "publish" and channel in ages:
            ages = {ring: tuple(age + 1 for age in slots) for ring, slots in ages.items()}
            ages[channel] += (0,)
        elif op.kind == "wait" and channel in ages:
            op.attrs["pending"] = ages[channel][0]
            ages = ages | {channel: ages[channel][1:]}
    return ages


def _youngest(one: _Ages, other: _Ages) -> _Ages:
    """The least age of each slot on two paths, which leave as many to be waited for."""
    return {ring: tuple(min(pair) for pair in zip(slots, other[ring], strict=True)) for ring, slots in one.items()}
