"""The kernel as a whole: its parameters, a branch for each role, and control flow."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path

from raddle.analysis.integers import may_wrap
from raddle.ir.core import Block, Op, Program, Role, Value
from raddle.ir.layouts import Registers
from raddle.ir.ops import KINDS, REDUCTIONS
from raddle.targets.emit.text import c_name, for_head
from raddle.targets.nvidia.copying import TMA
from raddle.targets.nvidia.emit import bulk, matrix, memory, probes, sync, vector
from raddle.targets.nvidia.emit.parameters import Parameter, Source, check_size
from raddle.targets.nvidia.emit.steady import keep_operands
from raddle.targets.nvidia.emit.writer import Writer


def emit(program: Program, watchdog: bool, limited: bool, recompute: int, stamping: Mapping[Op, bool]) -> Source:
    """The launch's registers follow from its threads unless they are `limited`.

    With `recompute`, each work item works out the threads' coordinates anew, so none holds registers for the next.
    At 2, so does each step of a loop with products.
    """
    w = Writer(program, watchdog, recompute, stamping)
    w.line("const u32 block_warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;")
    sync.set_up(w)
    _block(w, Block(ops=program.body.ops[: -len(program.roles)]))
    ordered = sorted(program.roles, key=lambda role: role.first_warp)
    groups = [list(roles) for _, roles in itertools.groupby(ordered, lambda role: role.first_warp // 4)]
    for roles in groups:  # a warp group changes its register count as one, in a branch of its own
        test = "" if roles is groups[-1] else f"if (block_warp < {roles[0].first_warp + roles[0].warps})"
        with w.block(f"{'else ' * (roles is not groups[0])}{test}".strip()):
            if (count := roles[0].registers) != program.registers:
                w.line(f"registers_{'grow' if count > program.registers else 'shrink'}<{count}>();")
            for role in roles:
                with contextlib.ExitStack() as branches:
                    if role.minor:  # as one choice by the warp, so that ptxas knows its lanes to run together
                        test = f"if (block_warp - {role.first_warp} < {role.warps})"
                        branches.enter_context(w.block("else " * (role is not roles[0]) + test))
                    if role.is_one_thread:
                        branches.enter_context(w.block("if (elect_one())"))
                    _role(w, role, program.bodies[role])
    if program.cluster > 1:
        w.line("cluster_sync();  // a block must outlive its neighbour's signals")
    check_size(w.parameters, program.position)
    entry = f"{c_name(program.name)}_kernel"
    bounds = f"__launch_bounds__({32 * program.warps}, {program.residents})"
    bounds = f"__maxnreg__({program.registers})" if limited else bounds
    bounds += f" __cluster_dims__({program.cluster}, 1, 1)" * (program.cluster > 1)
    parameters = ",\n    ".join(" ".join(pair) for pair in w.parameters.values())
    prelude = Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8")
    head = f'\nextern "C" __global__ {bounds} void {entry}(\n    {parameters}) {{'
    text = "\n".join([prelude, *w.helpers.values(), head, *w.lines, "}\n"])
    return Source(text, entry, list(w.parameters), w.watched or [], w.recorded, w.stamped, recompute)


def _role(w: Writer, role: Role, body: Block) -> None:
    w.role = role
    w.line(f"const u32 warp = block_warp - {role.first_warp};  // the {role.name} role")
    sync.begin_role(w, body)
    matrix.declare(w, body)
    if any("staging" in op.attrs for op in body.walk()):
        w.line("u32 staged = 0;")
    if w.stamping:
        probes.begin_stamps(w)
    _block(w, body)


def _block(w: Writer, block: Block) -> None:
    w.settled = set()
    worked = True  # since the last stamp
    for op in block.ops:
        w.position = op.position
        if worked and w.stamping.get(op):
            probes.stamp(w, 2 * len(w.stamped) + 1)
        (vector.elementwise if KINDS[op.kind].elementwise else _EMITTERS[op.kind])(w, op)
        worked |= bool(op.blocks) or KINDS[op.kind].unit not in ("none", "sync")
        if op in w.stamping:
            worked = False
            w.stamped.append(op)
            probes.stamp(w, 2 * len(w.stamped))
    w.settled = set()


def _assign(w: Writer, targets: list[Value], sources: list[Value]) -> None:
    """All at once: a source that is another of the targets is read before it changes."""
    moves = [(target, source) for target, source in zip(targets, sources) if w.name(target) != w.name(source)]
    statements = [matrix.move(w, target, source, inwards=True) for target, source in moves if target in w.in_flight]
    pairs = [(target, w.name(source)) for target, source in moves if target not in w.in_flight]
    changing = {w.name(target) for target, _ in pairs}
    for target, source in pairs:
        if source in changing:
            saved = w.fresh(target.name)
            w.line(f"{w.declaration(target, saved)}; assign({saved}, {source});")
            source = saved
        statements.append(
            f"assign({w.name(target)}, {source});"
            if isinstance(target.place, Registers)
            else f"{w.name(target)} = {source};"
        )
    if statements:
        w.line(" ".join(statements))


def _declare(w: Writer, values: list[Value]) -> None:
    if declarations := [f"{w.declaration(value)};" for value in values if value not in w.in_flight]:
        w.line(" ".join(declarations))


def _for_head(w: Writer, loop: Op) -> str:
    """A computed stop is pinned, or NVRTC may work it out anew at the end of each step.

    If that ends in a negation, as `rd.cdiv` does, ptxas 13.0 moves the comparison above the making of its operand.
    """
    stop, pinned = loop.args[1], {}
    if stop.op and stop.literal is None:
        pinned[stop] = w.fresh("stop")
        w.line(f"int {pinned[stop]} = {w.name(stop)}; pin({pinned[stop]});")
    return for_head(loop, lambda value: pinned.get(value) or w.name(value), may_wrap(loop, w.program))


def _loop(w: Writer, op: Op) -> None:
    keep_operands(w, op)
    params = op.body.params[op.kind == "for" :]
    _declare(w, params)
    _assign(w, params, op.args[len(op.args) - len(params) :])
    head = _for_head(w, op) if op.kind == "for" else f"while ({w.name(params[0])})"
    homes = matrix.homes(w, op)

    def move(inwards: bool) -> None:
        for param, home in homes.items():
            w.line(matrix.move(w, home, param, inwards))

    move(inwards=True)
    with w.block(f'_Pragma("unroll 1") {head}'):
        item = op in w.program.bodies[w.role].ops and not w.role.is_one_thread
        if (item and w.recompute) or (w.recompute > 1 and any(inner.kind == "issue" for inner in op.body.ops)):
            w.line(f"u32 place[2] = {{warp, lane}}; {'pin(place[0]); ' * item}pin(place[1]);")
            w.line(f"const u32 warp = place[0] % {w.role.warps}, lane = place[1] % 32;")
        move(inwards=False)
        _block(w, op.body)
        _assign(w, params, [param if param in homes else x for param, x in zip(params, op.body.yields)])
        if "once" in op.attrs:
            w.line("break;")
    move(inwards=False)
    w.names.update(zip(op.results, map(w.name, params)))


def _branch(w: Writer, op: Op) -> None:
    _declare(w, op.results)
    for head, side in zip((f"if ({w.name(op.args[0])})", "else"), op.blocks):
        if side.ops or side.yields or side is op.body:
            with w.block(head):
                _block(w, side)
                _assign(w, op.results, side.yields)


def _store(w: Writer, op: Op) -> None:
    """Only some lanes may store. Unless the warp meets straight after, ptxas can take a loop around it for one in which
    the lanes part, and then keeps its descriptors out of uniform registers."""
    (bulk.store if "staging" in op.attrs else memory.store)(w, op)
    if not w.role.is_one_thread:
        w.line("__syncwarp();")


def _position_in_grid(w: Writer, op: Op) -> None:
    text = {"cluster_id": "blockIdx.x /", "clusters": "gridDim.x /", "rank": "blockIdx.x %"}[op.kind]
    w.define(op.result, lambda r, c: f"{text} {w.program.cluster}")


def _draw(w: Writer, op: Op) -> None:
    """A launch draws once per item, so the counter wraps back to 0 by itself."""
    counter = w.parameter(Parameter("counter"), "u32*", "counter")
    w.define(op.result, lambda r, c: f"atomicInc({counter}, {w.name(op.args[0])} - 1)")


_EMITTERS: dict[str, Callable[[Writer, Op], None]] = {
    "for": _loop,
    "while": _loop,
    "if": _branch,
    "convert": vector.convert,
    "arange": vector.arange,
    "broadcast": vector.broadcast,
    "reshape": vector.view,
    "transpose": vector.view,
    "slice": vector.part,
    "pad": vector.pad,
    "cumsum": vector.cumsum,
    "invert_blocks": matrix.invert_blocks,
    **dict.fromkeys(REDUCTIONS, vector.reduce),
    "load": memory.load,
    "gather": memory.gather,
    "store": _store,
    "copy": lambda w, op: (bulk.load if w.role.copy_method is TMA else memory.copy)(w, op),
    "record": probes.record,
    "read": memory.read,
    "write": memory.write,
    "put": memory.put,
    "get": memory.get,
    "make_operand": matrix.pack,
    "issue": matrix.issue,
    "await": matrix.wait,
    "collect": matrix.collect,
    "hold": matrix.hold,
    "reserve": sync.next_slot,
    "receive": sync.next_slot,
    "acquire": sync.wait,
    "wait": sync.wait,
    "fence": lambda w, op: w.line("async_fence();"),
    "drain": lambda w, op: w.line("if (lane == 0) tma_store_wait<0>();"),
    "publish": sync.publish,
    "release": sync.release,
    "barrier": sync.role_barrier,
    "take_turn": sync.take_turn,
    "pass_turn": sync.pass_turn,
    **dict.fromkeys(("cluster_id", "clusters", "rank"), _position_in_grid),
    "draw": _draw,
}
