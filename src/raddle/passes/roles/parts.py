"""Which ops could be a role of their own, and which role each op is to have."""

from collections import defaultdict
from collections.abc import Mapping

from raddle.analysis.flow import ancestors, dependents, operand_chains
from raddle.analysis.nesting import in_loops
from raddle.analysis.values import index_tiles, viewed
from raddle.ir.core import Op, Program, Value
from raddle.ir.edit import carried, users
from raddle.ir.ops import KINDS, REDUCTIONS, VIEWS

PARTS = ("vectors", "converter", "ahead", "storer")
_LONGEST_VECTOR = 128  # that one warp can work on with the few registers that it has
WORTH_STREAMING = 2048  # elements


def _owned(program: Program) -> list[Op]:
    """The ops that exactly one role runs. Views, and most loads, go with their users and are left out."""
    cheap, written = index_tiles(program.body), program.written

    def is_owned(op: Op) -> bool:
        if op.kind == "load":
            return op.attrs["window"].array in written or bool(op.role and op.result.shape)
        tile = not op.blocks and op.kind not in VIEWS and any(x.shape and x not in cheap for x in op.results)
        return tile or op.kind in ("store", "record")

    return list(filter(is_owned, program.body.walk()))


def parts(program: Program) -> dict[str, list[Op]]:
    """The unpinned ops that could be a role of their own. Each part works beside the loops' recurrences.

    Of what is in a loop and is fed by no recurrence, one warp can take the work on short vectors, a converter prepares
    operands from loads, and the rest is the part ahead. A storer has what is fed by a recurrence and feeds none.
    """
    body = program.body
    states = [same[1] for op in program.find("for") for same, _ in carried(op) if same[0].shape]
    fed, feeding, chains = dependents(body, states), ancestors(body, states), operand_chains(body)
    looped = in_loops(body)
    owned, uses = _owned(program), users(body)
    part_of: dict[Op, str] = {}
    for op in owned:
        if op.role or op.kind == "load":
            continue
        if fed.isdisjoint(op.args) and op in looped and not (op.kind == "convert" and _widens_a_load(op, uses, fed)):
            part_of[op] = "converter" if chains.intersection(op.results) else "ahead"
        elif not fed.isdisjoint(op.args) and feeding.isdisjoint(op.results):
            part_of[op] = "storer"
    for op in program.find("convert"):  # the narrower tile is the one to send
        source = viewed(op.args[0]).op
        narrows = op.result.dtype.itemsize < op.args[0].dtype.itemsize and len(uses[op.args[0]]) == 1
        if narrows and not op.role and source and source.kind != "load" and op in owned:
            part_of[op] = part_of.get(source, "math")
    part_of |= dict.fromkeys(_on_vectors(program, [op for op in part_of if fed.isdisjoint(op.args)]), "vectors")
    pinned = {op.role.name for op in owned if op.role}
    found = {name: [op for op in part_of if part_of[op] == name] for name in PARTS if name not in pinned}
    return {name: ops for name, ops in found.items() if ops}


def _on_vectors(program: Program, ops: list[Op]) -> list[Op]:
    """Those that make short vectors from nothing else, beside products, unless it is all plain arithmetic.

    Among products many threads hold each element of a vector, and each would repeat the work.
    """
    body, written = program.body, program.written
    others = [
        x
        for op in body.walk()
        for x in op.results
        if x.size > min(_LONGEST_VECTOR, max(x.shape, default=1))
        or (op.role and x.shape)
        or (op.kind == "load" and op.attrs["window"].array in written)
    ]
    late = dependents(body, others)
    beside = {inner for op in program.find("for") if any(x.kind == "dot" for x in op.body.ops) for inner in op.walk()}
    loads = [op for op in program.find("load") if op.result.shape]
    found = [op for op in (*loads, *ops) if op in beside and op.results and op.result not in late]
    heavy = any(op.kind in ("cumsum", *REDUCTIONS) or KINDS[op.kind].unit == "special" for op in found)
    return found if heavy else []


def _widens_a_load(op: Op, uses: Mapping[Value, list[Op]], fed: set[Value]) -> bool:
    """If that is all there is to do ahead, the recurrence had better read the loaded tile itself."""
    loaded = viewed(op.args[0]).kind == "load" and op.result.dtype.itemsize > op.args[0].dtype.itemsize
    return loaded and all(user.kind != "dot" and not fed.isdisjoint(user.args) for user in uses[op.result])


def assignment(program: Program, split: list[str]) -> dict[str, list[Op]]:
    """Each math role's ops, if these parts are split off."""
    available = parts(program) if split else {}
    names = {op: name for name in split for op in available.get(name, ())}
    for name in ("vectors", "converter") if "ahead" in split else ():
        names = dict.fromkeys(available.get(name, ()), "ahead") | names
    found = defaultdict(list)
    for op in (*_owned(program), *(op for op in names if op.kind == "load" and names[op] == "vectors")):
        found[op.role.name if op.role else names.get(op, "math")].append(op)
    return dict(found)


def clear_pins(program: Program) -> None:
    """Once `assignment` has read them, the roles that the source names give way to the real ones."""
    for op in program.body.walk():
        op.role = None
        for value in op.defined():
            value.keeper = None
