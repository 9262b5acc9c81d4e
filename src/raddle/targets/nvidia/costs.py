"""The questions about time that Hopper's passes ask: of one op, of a step of a loop, and of a whole candidate.

Every answer comes from the prices in `demands.py`, as does the time that `timing.py` puts in a report.
"""

from raddle.ir.core import Block, Op, Program
from raddle.ir.ops import KINDS
from raddle.machines.capabilities import HOPPER
from raddle.machines.figures import GpuFigures
from raddle.machines.hopper import THREAD_REGISTERS
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.clocks import item_pace, role_paces
from raddle.targets.nvidia.demands import INSTRUCTIONS, MATRIX_UNIT, SPECIAL_UNIT, demands, unplaced_cycles
from raddle.targets.nvidia.register_shares import SNUG_EXCESS, register_shares
from raddle.targets.nvidia.sharing import resident_blocks
from raddle.timing.scaling import overlapped

_SERIALISED = 1.5  # times a block's modelled time, if ptxas has too few registers to keep its products in flight
# Where roles cannot trade registers, nothing mends a role that is short of them. Other blocks do not hide its spills
# either, since they go by the same unit as every operand.
_SPILLING = 1.5  # times the modelled time
_EXCESS_AT_MOST_REGISTERS = 1.08  # that ptxas often finds a way round, and that fewer warps could not help


def cycles(op: Op, machine: GpuFigures) -> float:
    """How long the op keeps the matrix unit or the schedulers busy, over all the warps of its role.

    A branch counts as its longer side, and a loop as one step. Scalars, signals and the fetching roles' ops count none.
    """
    if op.blocks:
        return max(sum(cycles(inner, machine) for inner in block.ops) for block in op.blocks)
    if KINDS[op.kind].unit in ("none", "sync"):
        return 0
    if any(value.shape and value.place is None for value in (*op.args, *op.results)):
        return unplaced_cycles(op, machine)
    if op.role is None or op.role.fetches:
        return 0
    needs = demands(op, op.role, machine)
    return op.role.groups * (needs[MATRIX_UNIT] or max(needs[INSTRUCTIONS], needs[SPECIAL_UNIT]))


def step_cycles(body: Block, machine: GpuFigures) -> float:
    """The time of one step of a loop in its steady state, in this order, summed over the roles."""
    return sum(role_paces(body, machine).values())


def price(program: Program, schedule: Schedule, machine: GpuFigures) -> float:
    """The cycles of a multiprocessor that a work item takes, for a program that is scheduled but not yet split."""
    alone, busiest = item_pace(program, schedule, machine)
    residents = program.residents if schedule.persistent else resident_blocks(program, machine)
    shares = register_shares(program, schedule.registers)
    if any(role.product_need > shares[role] for role in program.computing_roles):
        alone *= _SERIALISED
    cycles = max(alone, busiest) if residents == 1 else overlapped(alone / residents, busiest)
    is_short = any(role.need > shares[role] * _allowance(shares[role]) for role in program.computing_roles)
    return cycles * _SPILLING if is_short and machine.capability != HOPPER else cycles


def _allowance(share: int) -> float:
    """How many times this share a role may need, before it is taken to spill."""
    return _EXCESS_AT_MOST_REGISTERS if share == THREAD_REGISTERS else SNUG_EXCESS
