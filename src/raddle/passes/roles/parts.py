"""Which ops could be a role of their own, and which role each op is to have.

A loop's recurrence is the work that leads from the tiles that it carries to their next values. That cannot run ahead
of itself, so it stays with the `math` role. A part is work that can run beside it:

    for t:  (carries state)
        g = cumsum (load gates[t])      vectors     short vectors, for which one warp is enough
        w = convert (load w[t])         converter   prepares an operand from loads
        s = dot q, w                    ahead       anything else in the loop that no recurrence feeds
        state = f(state, s, g)          (math)
        store o[t], h(state)            storer      is fed by a recurrence, and feeds none

`halves.py` has two more. The schedule says which parts are split off. An op that the source pins, with
`rd.role`, is in no part.

What passes from one role to another goes through the scratchpad. With the choice `narrow`, the borders between the
parts move so that less does: a matrix is narrowed before it is sent, and a wide one is made by the role that needs it.
"""

from collections import defaultdict
from collections.abc import Container, Mapping

from raddle.analysis.flow import ancestors, dependents, operand_chains
from raddle.analysis.nesting import in_loops
from raddle.analysis.values import index_tiles, viewed
from raddle.ir.arrays import Array
from raddle.ir.carrying import carried
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import users
from raddle.ir.ops import KINDS, REDUCTIONS, VIEWS
from raddle.ir.types import float16
from raddle.passes.roles.halves import OTHER_PARTS, halves
from raddle.passes.roles.strands import spare_strands, tail

PARTS = ("vectors", "converter", "ahead", "storer")
ALL_PARTS = (*PARTS, *OTHER_PARTS)
_EARLY = ("converter", "ahead")  # the parts that work on matrices ahead of the recurrence
WORTH_STREAMING = 2048  # elements, from which a tile for vector work is worth fetching ahead into the scratchpad
_LONGEST_VECTOR = 128  # elements that one warp can work on with the few registers that it has


def assignment(program: Program, split: list[str], narrow: bool = False, handed_back: int = 0) -> dict[str, list[Op]]:
    """Each computing role's ops, by the role's name, if the parts named in `split` are split off.

    The role `ahead` leaves the first `handed_back` of its spare strands to `math`. Its tail counts as the last.
    """
    available = parts(program, narrow) if split else {}
    if not set(split).isdisjoint(OTHER_PARTS):
        available |= other_parts(program)
    role_names = {op: name for name in reversed(split) for op in available.get(name, ())}
    if "ahead" in split:  # it also takes the parts that run ahead and have no role of their own
        for name in ("vectors", "converter"):
            role_names = dict.fromkeys(available.get(name, ()), "ahead") | role_names
    if handed_back:
        ahead = [op for op in _owned_ops(program) if role_names.get(op) == "ahead"]
        for strand in [*spare_strands(program, ahead), tail(program, ahead)][:handed_back]:
            role_names.update(dict.fromkeys(strand, "math"))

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


def parts(program: Program, narrow: bool = False) -> dict[str, list[Op]]:
    """The ops of each part that this kernel has. A part is left out if the source pins a role of the same name."""
    body = program.body
    owned = _owned_ops(program)
    uses = users(body)
    too_wide = _beyond_one_warp(program)
    recurring = _carried_tiles(program)
    if narrow and too_wide.intersection(recurring):  # a recurrence of short vectors alone can run ahead of the others
        recurring = [tile for tile in recurring if tile in too_wide]
    fed = dependents(body, recurring)  # the values that a recurrence feeds
    feeding = ancestors(body, recurring)  # the values that feed one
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
        elif op in looped:
            # It needs no earlier step, so it can run ahead. Operands that come from loads alone are the converter's.
            part_of[op] = "ahead" if for_operands.isdisjoint(op.results) else "converter"

    if narrow:
        _leave_epilogue(part_of, looped)
        _make_wide_tiles_where_used(part_of, uses)

    # A tile is narrowed by the role that makes it, since the narrower one is the one to send.
    for op in owned:
        if not op.role and _narrows(op) and _is_only_use_in_part(op, part_of if narrow else {}, uses):
            maker = viewed(op.args[0]).op
            if maker and maker.kind != "load":
                part_of[op] = part_of.get(maker, "math")

    not_fed = [op for op in part_of if fed.isdisjoint(op.args)]
    for op in _vector_work(program, not_fed, too_wide):
        part_of[op] = "vectors"

    pinned = {op.role.name for op in owned if op.role}
    found = {}
    for name in PARTS:
        ops = [op for op, part in part_of.items() if part == name]
        if ops and name not in pinned:
            found[name] = ops
    return found


def other_parts(program: Program) -> dict[str, list[Op]]:
    """The ops of each part of `halves.py` that this kernel has. These overlap the usual parts, which come first."""
    owned = _owned_ops(program)
    pinned = {op.role.name for op in owned if op.role}
    found = halves(program, [op for op in owned if not op.role and op.kind != "load"])
    return {name: ops for name, ops in found.items() if name not in pinned}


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


# Narrow borders.


def _leave_epilogue(part_of: dict[Op, str], looped: Container[Op]) -> None:
    """Takes the work that follows the loops from a storer that works in them. It would be sent a whole recurrence."""
    storers = [op for op, part in part_of.items() if part == "storer"]
    if any(op in looped for op in storers):
        for op in storers:
            if op not in looped:
                del part_of[op]


def _make_wide_tiles_where_used(part_of: dict[Op, str], uses: Mapping[Value, list[Op]]) -> None:
    """Gives each early op that makes a wide matrix to the later part that uses it, if no other part does."""
    for op in reversed(list(part_of)):
        if part_of[op] in _EARLY and op.results and _is_wide_matrix(op.result):
            using = {part_of.get(user, "math") for user in _users_past_views(op.result, uses)}
            if len(using) == 1 and using.isdisjoint(_EARLY):
                part_of[op] = using.pop()


def _is_wide_matrix(tile: Value) -> bool:
    """Whether it has several rows and columns, of a wider type than a product's operands have."""
    return tile.size > max(tile.shape, default=1) and tile.dtype.itemsize > float16.itemsize


def _users_past_views(tile: Value, uses: Mapping[Value, list[Op]]) -> list[Op]:
    """The ops that use the tile or a view of it, other than the views."""
    found = []
    for user in uses.get(tile, ()):
        found += _users_past_views(user.result, uses) if user.kind in VIEWS else [user]
    return found


def _narrows(op: Op) -> bool:
    """Whether the op converts a tile to a narrower type."""
    return op.kind == "convert" and op.result.dtype.itemsize < op.args[0].dtype.itemsize


def _is_only_use_in_part(op: Op, part_of: Mapping[Op, str], uses: Mapping[Value, list[Op]]) -> bool:
    """Whether no other op of the same part uses this op's operand."""
    return all(user is op or part_of.get(user) != part_of.get(op) for user in uses[op.args[0]])


# Short vectors.


def _beyond_one_warp(program: Program) -> set[Value]:
    """The values that depend on something other than scalars and short vectors."""
    written = program.written
    unsuited = [value for op in program.body.walk() for value in op.results if not _suits_one_warp(value, op, written)]
    return dependents(program.body, unsuited)


def _vector_work(program: Program, candidates: list[Op], out_of_reach: set[Value]) -> list[Op]:
    """The ops for the `vectors` role: loads and candidates that depend only on short vectors, in a loop with products.

    Among products many threads hold each element of a vector, and each would repeat the work. Plain arithmetic is too
    cheap for that to matter, so if that is all there is, none is returned.
    """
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
