"""Gives each role its own program: the one sequence, less what the others do. Each recomputes the scalars it needs.

It assumes that all that passes between roles has a channel, and that each ring has its depth.
It guarantees that the body ends in one `role` op for each role, and that no `transfer` is left.

All roles follow that one order, and each ring is at least as deep as it needs there, so they cannot deadlock.

    slot, x = transfer              loader:  slot, x = reserve          math:  slot, x = receive
        copy@loader a[..]   =>               acquire slot                      wait slot
    issue@math x, ..                         copy a[..]                        issue x, ..
    release@math slot                        publish slot                      release slot
"""

from raddle.analysis.lagging import lag_leads
from raddle.analysis.values import viewed
from raddle.ir.build import Builder
from raddle.ir.channels import Channel
from raddle.ir.core import Block, Op, Program
from raddle.ir.edit import clone, rebuild, remove_dead
from raddle.ir.facts import Fact
from raddle.ir.roles import Role
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.OFFSETS], gives=[Fact.SPLIT])
def split_roles(program: Program, schedule: Schedule, target: Target) -> None:
    """Replaces the loop over work items with one copy for each role."""
    for site, op in enumerate(program.find("parallel", "for", "while", "if", "barrier")):
        op.attrs["site"] = site  # by this, the roles' copies of one op can be matched
    items = program.body.ops.pop()
    for role in program.roles:
        body = Block(ops=clone([items], {}))
        _keep_share(body, role)
        for block in body.blocks():
            _wait_late(block)
        for channel in program.channels:
            if channel.producer is role and channel.stays_in_role:
                _wait_a_step_later(body, channel)
        program.body.ops.append(Op("role", [], [], items.position, {}, [body], role))


def _keep_share(body: Block, role: Role) -> None:
    """Cuts a copy of the whole sequence down to what this role does, and the scalars that it needs for that."""
    for op, build in rebuild(body):
        build.role = role
        if op.kind == "transfer":
            channel = op.attrs["channel"]
            if role is channel.producer:
                _add_producers_side(build, op)
            if role in channel.consumers:
                _add_consumers_side(build, op)
        elif _takes_part(role, op):
            needs_fence = op.attrs.pop("fenced", False)
            if needs_fence and _may_have_read_since_fence(build.ops):
                build.op("fence")
            build.ops.append(op)
    items = body.ops[0]
    remove_dead(body)
    body.ops = [items]  # it stays even if the role has nothing to do in it


def _takes_part(role: Role, op: Op) -> bool:
    """Whether the op is this role's, or anyone's. A barrier is only for the roles that it names."""
    if op.role not in (None, role):
        return False
    return "roles" not in op.attrs or role in op.attrs["roles"]


def _add_producers_side(build: Builder, transfer: Op) -> None:
    """Takes the ring's next slot, waits until it is empty, fills it, and says that it is full."""
    slot = transfer.body.params[0]
    build.op("reserve", [], transfer.body.params, **transfer.attrs)
    build.op("acquire", [slot], **transfer.attrs)
    build.ops += transfer.body.ops
    build.op("publish", [slot], channel=transfer.attrs["channel"])


def _add_consumers_side(build: Builder, transfer: Op) -> None:
    """Takes the ring's next slot, and waits until it is full. The release is an op of its own already."""
    slot = transfer.results[0]
    build.op("receive", [], transfer.results, **transfer.attrs)
    build.op("wait", [slot], **transfer.attrs)


def _may_have_read_since_fence(ops: list[Op]) -> bool:
    """Whether, at the end of these ops, the scratchpad may have been read since the last fence."""
    for op in reversed(ops):
        if op.kind == "fence":
            return False
        if op.kind == "read" or op.blocks:
            return True
    return True


def _wait_late(block: Block) -> None:
    """Moves each wait down to its slot's first use, so that the role does its other work first."""
    for wait in [op for op in block.ops if op.kind == "wait"]:
        if _stands_at_first_use(wait.attrs["channel"]):
            continue
        slot_and_tiles = set(wait.args[0].source.results)
        at = block.ops.index(wait)
        del block.ops[at]
        while at < len(block.ops) and slot_and_tiles.isdisjoint(map(viewed, block.ops[at].reads())):
            at += 1
        block.ops.insert(at, wait)


def _wait_a_step_later(body: Block, channel: Channel) -> None:
    """Moves the waits of a channel whose tiles only a lagging product reads into the late stage, if that product leads.

    At the end of the step that fills the slot, a wait would keep the warp groups closer together than need be.
    """
    waits, releases = [], []
    for block in body.blocks():
        own = [op for op in block.ops if op.attrs.get("channel") is channel]
        waits += [(block, op) for op in own if op.kind == "wait"]
        releases += [(block, op) for op in own if op.kind == "release"]
    are_handed_on = not any(_is_read_in_its_step(block, wait) for block, wait in waits)
    all_late = all("stage" in op.attrs for _, op in releases)
    if not (are_handed_on and all_late and any(lag_leads(block) for block, _ in releases)):
        return
    for block, wait in waits:
        block.ops.remove(wait)
    for block, release in releases:
        first_use = next(op for op in block.ops if "stage" in op.attrs and _may_read_a_slot(op))
        build = Builder([], first_use.position, release.role)
        build.op("wait", release.args[:1], channel=channel, stage=release.attrs["stage"])
        at = block.ops.index(first_use)
        block.ops[at:at] = build.ops


def _is_read_in_its_step(block: Block, wait: Op) -> bool:
    """Whether a later op of the block uses the slot or its tiles, other than by carrying them into a loop."""
    slot_and_tiles = set(wait.args[0].source.results)
    for op in block.ops[block.ops.index(wait) + 1 :]:
        reads = [value for inner in op.body.ops for value in inner.reads()] if op.kind == "for" else op.reads()
        if op.kind != "transpose" and not slot_and_tiles.isdisjoint(map(viewed, reads)):
            return True
    return False


def _may_read_a_slot(op: Op) -> bool:
    """Whether the op is a release, or takes a tile in the scratchpad."""
    return op.kind == "release" or any(value.in_scratchpad for value in op.reads())


def _stands_at_first_use(channel: Channel) -> bool:
    """Whether the channel's transfers stand where its consumer is to wait, as those of a load for one role do.

    A copy that takes its turn in a queue of commands is the exception. Its transfer stands where it is to start.
    """
    producer = channel.producer
    if channel.is_own:
        return channel.step_cycles > 0
    return producer.fetches and not producer.commands_units and len(channel.consumers) == 1
