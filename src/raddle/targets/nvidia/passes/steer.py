"""Adds the synchronisation that only steers timing.

It assumes that each role has its own program, with the ops in their final order.
It guarantees the same results: none depends on what it adds.

Warp groups take *turns* at issuing a step's products, so that one's vector work falls under another's products. And
vector work that was scheduled under a product is *held* there, since ptxas would move the wait above it.

    issue; issue; await; vector; await   =>   take_turn; issue; issue; pass_turn; await; vector; hold; await
"""

import itertools

from raddle.analysis.lagging import lag_leads
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import users
from raddle.ir.facts import Fact
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.roles import Role
from raddle.ir.types import HALVES
from raddle.passes.cost import matrix_cycles
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.registers import registers_of
from raddle.targets.target import Target

_LARGE = 64  # registers of one tile
_MOST_TURNS = 2  # in one step
_SUBSTANTIAL = 0.25  # vector time, as a share of matrix time, that is worth steering


@compiler_pass(
    needs=[Fact.DISTRIBUTED, Fact.ASYNCHRONOUS_PRODUCTS],
    before=[Fact.WAITS_COUNTED],
    gives=[Fact.STEERED],
    decides=["turns", "hold"],
)
def steer(program: Program, schedule: Schedule, target: Target) -> None:
    """Adds turns and holds to the loops with products. Left to itself, it does so if they have much vector work."""
    role_of = _loops_with_products(program)
    of_several_groups = [body for body, role in role_of.items() if role and role.warps > target.matrix.warps]
    with_vector_work = {body for body in role_of if _has_substantial_vector_work(body, target)}
    if schedule.turns is None:
        # A loop that keeps its order may have short runs of products, at each of which a group would wait its turn.
        too_many = schedule.keep_order and any(len(_turns(body, target)) > _MOST_TURNS for body in of_several_groups)
        gaining = [
            body for body in of_several_groups if body in with_vector_work and not _mostly_prepares(body, target)
        ]
        schedule.turns = bool(gaining) and not too_many
    elif not of_several_groups:
        schedule.turns = False
    if schedule.hold is None:
        schedule.hold = bool(with_vector_work)

    for block in program.body.blocks():
        _sink_large_terms(block)
        _hold_halves_before_products(block)
    for body in role_of:
        if schedule.hold:
            _hold_work_under_products(body)
        if schedule.turns and body in of_several_groups:
            _take_turns(body, target)


def _loops_with_products(program: Program) -> dict[Block, Role | None]:
    """The bodies of the loops that issue products, each with the role that runs it."""
    found = {}
    for loop in program.find("for"):
        for op in loop.body.ops:
            if op.kind == "issue":
                found[loop.body] = op.role
    return found


def _has_substantial_vector_work(body: Block, target: Target) -> bool:
    """Whether a step has enough work beside its products to be worth steering. Preparing operands does not count."""
    vector_work = [op for op in body.ops if op.kind not in ("issue", "write") and "ahead" not in op.attrs]
    return sum(target.cycles(op) for op in vector_work) > _SUBSTANTIAL * matrix_cycles(body, target)


def _mostly_prepares(body: Block, target: Target) -> bool:
    """Whether a step's slices take longer to prepare than to multiply. A turn would last through that work."""
    return sum(target.cycles(op) for op in body.ops if "ahead" in op.attrs) > matrix_cycles(body, target)


def _makes_a_tile_in_registers(op: Op) -> bool:
    """Whether any of the op's results is a tile in registers."""
    return any(isinstance(value.place, Registers) for value in op.results)


def _insert_hold(block: Block, before: Op, tiles: list[Value]) -> None:
    """Has these tiles computed before the op."""
    block.ops.insert(block.ops.index(before), Op("hold", list(tiles), [], before.position))


def _sink_large_terms(block: Block) -> None:
    """Moves the making of a large tile below the wait for a slot, if it is only to be combined with that slot's tile.

    Above the wait, it would have to exist whole. Below it, each element is used up as it is made.
    """
    if not any(op.kind == "wait" for op in block.ops):
        return
    uses = users(block)
    ops = block.ops
    for at in reversed(range(len(ops))):
        if not _is_large_term(ops[at]):
            continue
        end = at + 1
        while end < len(ops) and _only_gets_an_operand(ops[end]):
            end += 1
        waits = [index for index in range(at, end) if ops[index].kind == "wait"]
        if waits and end < len(ops) and uses[ops[at].result] == [ops[end]] and KINDS[ops[end].kind].elementwise:
            ops.insert(waits[-1], ops.pop(at))


def _is_large_term(op: Op) -> bool:
    """Whether the op is elementwise, and its result takes many registers."""
    return KINDS[op.kind].elementwise and registers_of(op.result) >= _LARGE


def _only_gets_an_operand(op: Op) -> bool:
    """Whether the op waits for a slot, reads from one, or converts or views a tile."""
    return op.kind in ("receive", "wait", "read", "convert", *VIEWS)


def _hold_halves_before_products(block: Block) -> None:
    """Has each tile of 16-bit floats that must outlast a product made before it, so that it waits two to a register."""
    unused: list[Value] = []  # such tiles that were made since the last product, and that nothing has read yet
    for op in list(block.ops):
        if unused:
            reads = op.reads()
            unused = [tile for tile in unused if tile not in reads]
        if op.kind == "issue" and unused:
            read_in_flight = _reads_until_next_await(block, op)
            outlasting = [tile for tile in unused if tile not in read_in_flight]
            if outlasting:
                _insert_hold(block, op, outlasting)
            unused = []
        elif op.kind in ("convert", "where") and op.result.shape and op.result.dtype in HALVES:
            unused.append(op.result)


def _reads_until_next_await(block: Block, start: Op) -> set[Value]:
    """The values that are read from this op on, up to the next await or the end of the block."""
    following = block.ops[block.ops.index(start) :]
    ops = itertools.takewhile(lambda op: op.kind != "await", following)
    return {value for op in ops for value in op.reads()}


def _hold_work_under_products(body: Block) -> None:
    """Before each await, holds the tiles that were made since the last issue or await and are needed later.

    A tile that is loaded for the next step is left out, since a hold would wait for it.
    """
    work: list[Op] = []
    for op in list(body.ops):
        if op.kind == "await" and work:
            needed = {value for value in body.yields if value.kind != "load"}
            for later in body.ops[body.ops.index(op) :]:
                needed.update(later.reads())
            _insert_hold(body, op, [value for done in work for value in done.results if value in needed])
        if op.kind in ("issue", "await"):
            work = []
        elif op.kind != "collect" and _makes_a_tile_in_registers(op):
            work.append(op)


def _take_turns(body: Block, target: Target) -> None:
    """Adds the turns of a loop's body."""
    for issues in _turns(body, target):
        position = issues[0].position
        body.ops.insert(body.ops.index(issues[0]), Op("take_turn", [], [], position))
        body.ops.insert(body.ops.index(issues[-1]) + 1, Op("pass_turn", [], [], position))


def _turns(body: Block, target: Target) -> list[list[Op]]:
    """The products of each turn in a loop's body. Each run of products has one.

    Where a product lags, the groups may settle in step or apart, by luck. One turn keeps them apart. It lasts over
    half the step's products, unless a slot changes hands before that. Slices get one turn too, since a turn for each
    would keep the groups in step. But if the lagging product leads another, a lone product needs no turn, and the
    longer runs have one each.
    """
    leads = lag_leads(body)
    is_one_turn = any("ahead" in op.attrs or ("lags" in op.attrs and not leads) for op in body.ops)
    turns = []
    for _, run in itertools.groupby(body.ops, lambda op: _may_be_in_turn(op, is_one_turn)):
        issues = [op for op in run if op.kind == "issue"]
        if issues:
            turns.append(issues)
    if is_one_turn:
        return [_until_past(turns[0], matrix_cycles(body, target) / 2, target)]
    return [issues for issues in turns if len(issues) > 1 or not leads]


def _may_be_in_turn(op: Op, is_one_turn: bool) -> bool:
    """Whether a turn can go on over the op. Vector work ends a turn, unless it is the step's only one.

    A turn holds nothing that another warp group could be waiting for, so it cannot deadlock.
    """
    if op.kind == "issue":
        return True
    if op.kind == "wait":  # only for a slot that another role fills
        channel = op.attrs["channel"]
        return channel.producer not in channel.consumers
    if op.blocks:
        return False
    if op.kind in ("hold", "await") or _makes_a_tile_in_registers(op):
        return is_one_turn
    return bool(op.results)  # scalars and views may, but signals and stores may not


def _until_past(issues: list[Op], limit: float, target: Target) -> list[Op]:
    """The first of these products, up to and with the one that takes their cycles past the limit."""
    total = 0.0
    for count, op in enumerate(issues, start=1):
        total += target.cycles(op)
        if total > limit:
            return issues[:count]
    return issues
