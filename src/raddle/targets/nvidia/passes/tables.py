"""A step of `unpack`: looks up the floats that are decoded from a few bits, where that is cheaper than decoding them.

Constant 16-bit floats, for codes of up to 4 bits, become the table of an `unpack`.

    n = and x, 15
    w = convert (where (lt n, 8), ..)       =>      w = unpack x field=bits[0:4]->(0, 0.5, 1, ..)

Any others, for codes of up to 5 bits, are decoded once in each work item, by the same ops. Each lane of a warp keeps
the value of one code, and a shuffle fetches it. That serves for a table in an array too.

    n = and x, 15                           =>      t = gather table, (and arange, 15)
    w = gather table, n                             w = look_up x, t start=0
"""

from collections.abc import Mapping

from raddle.analysis.codes import Decoding, decodings
from raddle.analysis.fields import Integers
from raddle.analysis.values import literal_of
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import users
from raddle.ir.fields import WIDEST_TABLE, Table
from raddle.ir.layouts import AxisLayout, Digit, Registers
from raddle.ir.types import HALVES, int32
from raddle.machines.hopper import WARP_LANES
from raddle.targets.nvidia.demands import demands
from raddle.targets.target import Target

WIDEST_CODE = 5  # bits, which name a lane

_ONE_FOR_EACH_LANE = Registers((AxisLayout(), AxisLayout.of(Digit(WARP_LANES, "lane"))))


def look_up_codes(body: Block, tiles: set[Value], target: Target) -> None:
    """Rewrites the ops that give these tiles, where that pays. The last go first, to take in the most ops."""
    integers, uses = Integers(), users(body)
    prologue: list[Op] = []
    for block in body.blocks():
        positions = {op: index for index, op in enumerate(block.ops)}
        replaced: set[Op] = set()
        for op in reversed(block.ops):
            if op in replaced or tiles.isdisjoint(op.results):
                continue
            ways = (each for each in decodings(op.result, positions, integers) if each.code.width <= WIDEST_CODE)
            if decoding := next(ways, None):
                spared = _serving_only(decoding.chain, uses)
                if _replace(op, decoding, sum(_cycles(each, target) for each in spared), prologue, target):
                    replaced.update(spared)
    body.ops[:0] = prologue


def _cycles(op: Op, target: Target) -> float:
    """The cycles of the unit that a warp group's share of the op keeps longest. For a shuffle that is shared memory."""
    assert op.role is not None
    return max(demands(op, op.role, target.machine).values())


def _serving_only(chain: list[Op], uses: Mapping[Value, list[Op]]) -> list[Op]:
    """The last op of a chain, and the others that would be dead without it."""
    found = [chain[-1]]
    for op in reversed(chain[:-1]):
        if all(user in found for user in uses[op.result]):
            found.append(op)
    return found


def _replace(op: Op, decoding: Decoding, spared_cycles: float, prologue: list[Op], target: Target) -> bool:
    """Turns the op into a look-up, if that takes fewer cycles, and says whether it did. A gather always takes more."""
    tile, code = op.result, decoding.code
    setup: list[Op] = []
    trial = Op("unpack", [decoding.packed], [tile.like()], op.position, role=op.role)
    if tile.dtype in HALVES and code.width <= WIDEST_TABLE and not decoding.gathers:
        table = Table.of(code.start, decoding.values())
        if len(set(table.entries)) == 1:
            return False
        trial.attrs = {"field": table}
    else:
        trial.kind, trial.attrs = "look_up", {"start": code.start}
        trial.args.append(_decoded_in_lanes(Builder(setup, op.position, op.role), decoding))
    if not decoding.gathers and _cycles(trial, target) >= spared_cycles:
        return False
    op.kind, op.args, op.attrs = trial.kind, trial.args, trial.attrs
    prologue += setup
    return True


def _decoded_in_lanes(build: Builder, decoding: Decoding) -> Value:
    """Builds the vector that has, in each lane, the value of the code in the low bits of that lane's number."""
    code = decoding.code
    numbers = build("and", build.value("arange", [], int32, (WARP_LANES,)), code.mask)
    if code.signed:
        numbers = build("sub", build("xor", numbers, code.flips), code.flips)
    made = {decoding.packed: build.convert(build("shl", numbers, code.start), decoding.packed.dtype)}
    for op in decoding.chain:
        for arg in op.args:
            if arg not in made:  # it is a constant
                made[arg] = build.reshape(literal(literal_of(arg), arg.dtype), (WARP_LANES,) if arg.shape else ())
        args = [made[arg] for arg in op.args]
        made[op.result] = build.value(op.kind, args, op.result.dtype, (WARP_LANES,), **op.attrs)
    for op in build.ops:
        op.result.place = _ONE_FOR_EACH_LANE
    return made[decoding.chain[-1].result]
