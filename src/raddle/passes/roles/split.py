"""Gives each role its own program: the one sequence, less what the others do. Each recomputes the scalars it needs.

All roles follow that one order, and each ring is at least as deep as it needs there, so they cannot deadlock.

    slot, x = transfer              loader:  slot, x = reserve          math:  slot, x = receive
        copy@loader a[..]   =>               acquire slot                      wait slot
    issue@math x, ..                         copy a[..]                        issue x, ..
    release@math slot                        publish slot                      release slot
"""

from raddle.analysis.values import viewed
from raddle.ir.core import Block, Op, Program, Role
from raddle.ir.edit import clone, rebuild, remove_dead
from raddle.ir.facts import Fact
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.target import Target


@compiler_pass(needs=[Fact.OFFSETS], gives=[Fact.SPLIT])
def split_roles(program: Program, schedule: Schedule, target: Target) -> None:
    for site, op in enumerate(program.find("parallel", "for", "while", "if", "barrier")):
        op.attrs["site"] = site
    items = program.body.ops.pop()
    for role in program.roles:
        body = Block(ops=clone([items], {}))
        _keep_share(body, role)
        for block in body.blocks():
            _wait_late(block)
        program.body.ops.append(Op("role", [], [], items.position, {}, [body], role))


def _keep_share(body: Block, role: Role) -> None:
    for op, build in rebuild(body):
        build.role = role
        if op.kind == "transfer":
            channel = op.attrs["channel"]
            if role is channel.producer:
                build.op("reserve", [], op.body.params, **op.attrs)
                build.op("acquire", op.body.params[:1], **op.attrs)
                build.ops += op.body.ops
                build.op("publish", op.body.params[:1], channel=channel)
            if role in channel.consumers:
                build.op("receive", [], op.results, **op.attrs)
                build.op("wait", op.results[:1], **op.attrs)
        elif op.role in (None, role) and role in op.attrs.get("roles", (role,)):
            if op.attrs.pop("fenced", False) and _unfenced(build.ops):
                build.op("fence")
            build.ops.append(op)
    kept = body.ops[0]
    remove_dead(body)
    body.ops = [kept]


def _unfenced(ops: list[Op]) -> bool:
    """Whether the scratchpad may have been read since the last fence."""
    return next((op.kind != "fence" for op in reversed(ops) if op.blocks or op.kind in ("read", "fence")), True)


def _wait_late(block: Block) -> None:
    """A wait moves down to the slot's first use. Those for loads that one role takes are in place already."""
    for wait in [op for op in block.ops if op.kind == "wait"]:
        channel = wait.attrs["channel"]
        if channel.producer.fetches and len(channel.consumers) == 1 and not channel.producer.lockstep:
            continue
        at, held = block.ops.index(wait), set(wait.args[0].source.results)
        del block.ops[at]
        uses = (i for i, op in enumerate(block.ops[at:], at) if not held.isdisjoint(map(viewed, op.reads())))
        block.ops.insert(next(uses, len(block.ops)), wait)
