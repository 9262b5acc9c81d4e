"""Which ops could be a role of their own, and which role each op is to have.

A loop's recurrence is the work that leads from the tiles that it carries to their next values. That cannot run ahead
of itself, so it stays with the `math` role. A part is work that can run beside it:

    for t:  (carries state)
        g = cumsum (load gates[t])      vectors     short vectors, for which one warp is enough
        w = convert (load w[t])         converter   prepares an operand from loads
        s = dot q, w                    ahead       anything else in the loop that no recurrence feeds
        state = f(state, s, g)          (math)
        store o[t], h(state)            storer      is fed by a recurrence, and feeds none

The schedule says which parts are split off. An op that the source pins, with `rd.role`, is in no part.
"""

from collections import defaultdict
from collections.abc import Mapping

from raddle.analysis.flow import ancestors, dependents, operand_chains
from raddle.analysis.nesting import in_loops
from raddle.analysis.values import index_tiles, viewed
from raddle.ir.arrays import Array
from raddle.ir.carrying import carried
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import users
from raddle.ir.ops import KINDS, REDUCTIONS, VIEWS

PARTS = ("vectors", "converter", "ahead", "storer")
WORTH_STREAMING = 2048  # elements, from which a tile for vector work is worth fetching ahead into the scratchpad
_LONGEST_VECTOR = 128  # elements that one warp can work on with the few registers that it has


def assignment(program: Program, split: list[str]) -> dict[str, list[Op]]:
    """Each computing role's ops, by the role's name, if the parts named in `split` are split off."""
    available = parts(program) if split else {}
    role_names = {op: name for name in split for op in available.get(name, ())}
    if "ahead" in split:  # it also takes the parts that run ahead and have no role of their own
        for name in ("vectors", "converter"):
            role_names = dict.fromkeys(available.get(name, ()), "ahead") | role_names

    vector_loads = [op for op, name in role_names.items() if name == "vectors" and op.kind == "load"]
    shares = defaultdict(list)
    for op in _owned_ops(program) + vector_loads:
        name = op.role.name if op.role else role_names.get(op, "math")
        shares[name].append(op)
    return dict(shares)


def clear_pins(program: Program) -> None:
    """Removes the roles that the source names. Once `assignment` has read them, they give way to the real ones."""
    for op in program.body.walk():
        op.role = None
        for value in op.defined():
            value.keeper = None


def parts(program: Program) -> dict[str, list[Op]]:
    """The ops of each part that this kernel has. A part is left out if the source pins a role of the same name."""
    body = program.body
    owned = _owned_ops(program)
    uses = users(body)
    carried_tiles = _carried_tiles(program)
    fed = dependents(body, carried_tiles)  # the values that a recurrence feeds
    feeding = ancestors(body, carried_tiles)  # the values that feed one
    for_operands = operand_chains(body)
    looped = in_loops(body)

    part_of: dict[Op, str] = {}
    for op in owned:
        if op.role or op.kind == "load":
            continue
        if not fed.isdisjoint(op.args):
            # It needs a recurrence's result. If the next step needs its own, it is in the recurrence, and in no part.
            if feeding.isdisjoint(op.results):
                part_of[op] = "storer"
        elif op in looped and not _only_widens_a_load(op, uses, fed):
            # It needs no earlier step, so it can run ahead. Operands that come from loads alone are the converter's.
            part_of[op] = "ahead" if for_operands.isdisjoint(op.results) else "converter"

    # A tile is narrowed by the role that makes it, since the narrower one is the one to send.
    for op in owned:
        if not op.role and _is_sole_use_and_narrows(op, uses):
            maker = viewed(op.args[0]).op
            if maker and maker.kind != "load":
                part_of[op] = part_of.get(maker, "math")

    not_fed = [op for op in part_of if fed.isdisjoint(op.args)]
    for op in _vector_work(program, not_fed):
        part_of[op] = "vectors"

    pinned = {op.role.name for op in owned if op.role}
    found = {}
    for name in PARTS:
        ops = [op for op, part in part_of.items() if part == name]
        if ops and name not in pinned:
            found[name] = ops
    return found


def _owned_ops(program: Program) -> list[Op]:
    """The ops that exactly one role runs. Views, index tiles and most loads go with their users, and are left out."""
    cheap = index_tiles(program.body)
    written = program.written

    def is_owned(op: Op) -> bool:
        if op.kind == "load":
            is_pinned_tile = bool(op.role and op.result.shape)
            return is_pinned_tile or op.attrs["window"].array in written
        if op.kind in ("store", "record"):
            return True
        if op.blocks or op.kind in VIEWS:
            return False
        return any(result.shape and result not in cheap for result in op.results)

    return [op for op in program.body.walk() if is_owned(op)]


def _carried_tiles(program: Program) -> list[Value]:
    """The tiles that loops carry from step to step, as their bodies see them."""
    tiles = []
    for loop in program.find("for"):
        for (_, param), _ in carried(loop):
            if param.shape:
                tiles.append(param)
    return tiles


def _only_widens_a_load(op: Op, uses: Mapping[Value, list[Op]], fed: set[Value]) -> bool:
    """Whether the op widens a loaded tile, for nothing but vector work that a recurrence feeds.

    If that is all there is to do ahead, the recurrence had better read the loaded tile itself.
    """
    if op.kind != "convert" or viewed(op.args[0]).kind != "load":
        return False
    if op.result.dtype.itemsize <= op.args[0].dtype.itemsize:
        return False
    return all(user.kind != "dot" and not fed.isdisjoint(user.args) for user in uses[op.result])


def _is_sole_use_and_narrows(op: Op, uses: Mapping[Value, list[Op]]) -> bool:
    """Whether the op converts a tile that nothing else uses to a narrower type."""
    if op.kind != "convert":
        return False
    wide = op.args[0]
    return op.result.dtype.itemsize < wide.dtype.itemsize and len(uses[wide]) == 1


def _vector_work(program: Program, candidates: list[Op]) -> list[Op]:
    """The ops for the `vectors` role: loads and candidates that depend only on short vectors, in a loop with products.

    Among products many threads hold each element of a vector, and each would repeat the work. Plain arithmetic is too
    cheap for that to matter, so if that is all there is, none is returned.
    """
    written = program.written
    unsuited = [value for op in program.body.walk() for value in op.results if not _suits_one_warp(value, op, written)]
    out_of_reach = dependents(program.body, unsuited)

    beside_products: set[Op] = set()
    for loop in program.find("for"):
        if any(op.kind == "dot" for op in loop.body.ops):
            beside_products.update(loop.walk())

    loads = [op for op in program.find("load") if op.result.shape]
    found = [op for op in loads + candidates if op in beside_products and op.results and op.result not in out_of_reach]
    return found if any(map(_is_costly, found)) else []


def _suits_one_warp(value: Value, op: Op, written: set[Array]) -> bool:
    """Whether this result of `op` is a scalar or a short vector that the `vectors` role would be free to make."""
    if op.role and value.shape:
        return False
    if op.kind == "load" and op.attrs["window"].array in written:
        return False
    has_one_long_axis = value.size <= max(value.shape, default=1)
    return has_one_long_axis and value.size <= _LONGEST_VECTOR


def _is_costly(op: Op) -> bool:
    """Whether it is more than plain arithmetic: it combines elements, or takes a special function."""
    return op.kind == "cumsum" or op.kind in REDUCTIONS or KINDS[op.kind].unit == "special"
