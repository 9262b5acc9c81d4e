"""The kernel as a whole: its parameters, what all threads do first, and a branch for each role.

extern "C" __global__ void f_kernel(...) {
  ...                                   // the mbarriers are set up
  if (block_warp < 4) {                 // a branch for each warp group, or each role of several
    registers_grow<232>();
    ...                                 // the math role
  }
  else {
    registers_shrink<40>();
    if (block_warp - 4 < 1) {           // roles of less than a warp group share one
      if (elect_one()) { ... }          // the role that issues TMA copies
    }
  }
}
"""

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path

from raddle.ir.core import Block, Op, Program
from raddle.ir.roles import Role
from raddle.machines.capabilities import HOPPER
from raddle.machines.hopper import WARP_GROUP, WARP_LANES
from raddle.targets.emit.text import c_name
from raddle.targets.nvidia.emit import chaining, sync
from raddle.targets.nvidia.emit.parameters import Source, check_size
from raddle.targets.nvidia.emit.recompute import Recompute
from raddle.targets.nvidia.emit.roles import RoleWriter
from raddle.targets.nvidia.emit.writer import Writer

_PRELUDE = Path(__file__).with_name("prelude.cuh")
_PREFETCH_MAP = (
    'INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }'
)


def emit(program: Program, watchdog: bool, limited: bool, recompute: int, stamping: Mapping[Op, bool]) -> Source:
    """The CUDA for a program whose roles have been split.

    With the `watchdog`, a wait at an mbarrier gives up after some seconds, and says which it was.
    The launch's registers follow from its threads unless they are `limited`.
    `recompute` is a level of `Recompute`.
    `stamping` has the ops to stamp the clock after, and for each whether to do so before it too.
    """
    level = Recompute(recompute)
    w = Writer(program, watchdog, level, stamping)
    _body(w)
    if chaining.LEADS in w.parameters:  # at the end, it moves no other parameter
        w.parameters[chaining.LEADS] = w.parameters.pop(chaining.LEADS)
    check_size(w.parameters, program.position)

    entry = f"{c_name(program.name)}_kernel"
    parameters = ",\n    ".join(f"{declared} {name}" for declared, name in w.parameters.values())
    head = f'\nextern "C" __global__ {_attributes(program, limited)} void {entry}(\n    {parameters}) {{'
    prelude = f"#define CAPABILITY {program.capability}\n{_PRELUDE.read_text(encoding='utf-8')}"
    text = "\n".join([prelude, *w.helpers.values(), head, *w.lines, "}\n"])
    return Source(text, entry, list(w.parameters), w.watched or [], w.recorded, w.stamped, level)


def _attributes(program: Program, limited: bool) -> str:
    """What the function's head tells the compiler about the launch: its registers and its cluster."""
    if limited:
        attributes = f"__maxnreg__({program.registers})"
    else:
        attributes = f"__launch_bounds__({WARP_LANES * program.warps}, {program.residents})"
    if program.cluster > 1:
        attributes += f" __cluster_dims__({program.cluster}, 1, 1)"
    return attributes


def _body(w: Writer) -> None:
    """Writes what is between the function's braces."""
    program = w.program
    w.line(f"const u32 block_warp = uniform(threadIdx.x / {WARP_LANES}), lane = threadIdx.x % {WARP_LANES};")
    start = len(w.lines)
    sync.set_up(w)
    if program.capability == HOPPER:
        w.first_access = None if w.stamping else chaining.first_access(program)
        if not w.first_access:
            chaining.wait(w)
    before_roles = program.body.ops[: -len(program.roles)]
    RoleWriter(w).block(Block(ops=before_roles))

    # A warp group changes its register count as one, in a branch of its own.
    groups = _by_first_warp_group(program.roles)
    for roles in groups:
        head = []
        if roles is not groups[0]:
            head.append("else")
        if roles is not groups[-1]:
            head.append(f"if (block_warp < {roles[0].first_warp + roles[0].warps})")
        with w.block(" ".join(head)):
            _change_registers(w, roles[0].registers)
            for role in roles:
                _role(w, role, is_first=role is roles[0])

    if w.first_access:  # a block with no work item must not end first either
        chaining.wait(w)
    if program.cluster > 1:
        w.line("cluster_sync();  // a block must outlive its neighbour's signals")
    _prefetch_maps(w, at=start)


def _prefetch_maps(w: Writer, at: int) -> None:
    """Puts in a line, at this place among those written, that starts to fetch the tensor maps which they use.

    Otherwise the first copy with each would wait for it to come from memory. The last warp has time for this while the
    first sets up the mbarriers.
    """
    maps = [name for parameter, (_, name) in w.parameters.items() if parameter.kind == "map"]
    if maps:
        w.helpers["prefetch_map"] = _PREFETCH_MAP
        calls = " ".join(f"prefetch_map({name});" for name in maps)
        w.lines.insert(at, f"  if (block_warp == {w.program.warps - 1}) {{ {calls} }}")


def _by_first_warp_group(roles: list[Role]) -> list[list[Role]]:
    """The roles in the order of their warps. Those that share a warp group are in one list, and each other is alone."""
    ordered = sorted(roles, key=lambda role: role.first_warp)
    return [list(sharing) for _, sharing in itertools.groupby(ordered, lambda role: role.first_warp // WARP_GROUP)]


def _change_registers(w: Writer, count: int) -> None:
    """Gives each thread this many registers, in place of those that it was launched with."""
    if count > w.program.registers:
        w.line(f"registers_grow<{count}>();")
    elif count < w.program.registers:
        w.line(f"registers_shrink<{count}>();")


def _role(w: Writer, role: Role, is_first: bool) -> None:
    """Writes a role's program, inside the branches that keep out the other threads of its warp group."""
    with contextlib.ExitStack() as branches:
        if role.is_less_than_a_group:
            # The roles are the sides of one choice by the warp, so that ptxas knows its lanes to run together.
            test = f"if (block_warp - {role.first_warp} < {role.warps})"
            branches.enter_context(w.block(test if is_first else f"else {test}"))
        if role.is_one_thread:
            branches.enter_context(w.block("if (elect_one())"))
        RoleWriter(w).body(role)
