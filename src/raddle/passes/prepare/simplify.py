"""Puts a traced program into the form that the other passes expect, and refuses what they cannot compile.

Afterwards the body is some scalar ops and one `parallel` op. Nothing is dead or computed twice, tiles have at most two
axes, and a sum of a product and a tile is one op:

    t = dot a, b            =>      y = dot a, b, x
    y = add x, t
"""

import functools
from collections import ChainMap
from collections.abc import Iterator

from raddle.analysis.flow import computed_by_math
from raddle.analysis.values import is_zero
from raddle.errors import CompileError
from raddle.ir.build import Builder, folded
from raddle.ir.core import Block, Op, Program, Value, literal
from raddle.ir.edit import add_carried, carried, clone, rebuild, remove_dead, substitute, users
from raddle.ir.facts import Fact
from raddle.ir.ops import KINDS
from raddle.ir.types import HALVES, QUARTERS, float16, float32, int32
from raddle.machines import Machine
from raddle.passes.manager import compiler_pass
from raddle.passes.schedule import Schedule
from raddle.targets.matrix import Memory
from raddle.targets.target import Target

_NEUTRAL = {"add": 0, "sub": 0, "floordiv": 1}


@compiler_pass(needs=[Fact.EXPANDED], gives=[Fact.SIMPLE])
def simplify(program: Program, schedule: Schedule, target: Target) -> None:
    remove_dead(program.body)
    for op in (op for op in program.find("gather") if op.attrs["array"] in program.written):
        raise CompileError("an array that the kernel writes cannot be indexed by a tile; use rd.span", op.position)
    _check_adds(program, target)
    _one_work_loop(program)
    _expand_thin_products(program.body)
    _widen_operands(program, target.machine)
    _carry_addresses(program)
    _share_common(program)
    _accumulate(program.body, target)
    for op in program.body.walk():
        if any(len(value.shape) > 2 for value in op.results):
            raise CompileError("a tile has at most two axes; index the others with integers", op.position)


def _check_adds(program: Program, target: Target) -> None:
    summed = {op.attrs["window"].array for op in program.find("store") if "adds" in op.attrs}
    for op in (op for op in program.find("load", "store") if op.attrs["window"].array in summed):
        if "adds" not in op.attrs:
            raise CompileError("an array that rd.atomic_add adds to cannot be read or assigned to", op.position)
        if not target.adds_atomically:
            raise CompileError(f"{target.machine.name} has no rd.atomic_add", op.position)


def _widen_operands(program: Program, machine: Machine) -> None:
    """That changes no result."""
    for op, build in rebuild(program.body):
        if op.kind == "dot":
            dtype = op.args[0].dtype
            taken = [x for x in (dtype, *[float16] * (dtype in QUARTERS), float32) if x.name in machine.operand_types]
            taken[:0] = [dtype] * (dtype in QUARTERS and machine.multiplies_fp8)
            if not taken:
                types = " and ".join([*machine.operand_types, *["floats of 8 bits"] * machine.multiplies_fp8])
                raise CompileError(f"@ compiles for {types}; convert the operands with .astype", op.position)
            if taken[0] in QUARTERS and (obstacle := _narrow_obstacle(op, program)):
                program.slow_paths.append(f"{op.position}: a product of 8-bit floats is done in 16 bits: {obstacle}")
                del taken[0]
            op.args = [build.convert(arg, taken[0]) for arg in op.args]
        build.ops.append(op)


def _narrow_obstacle(product: Op, program: Program) -> str | None:
    """The matrix unit cannot transpose operands of 8 bits."""
    if product.args[0].shape[1] % 32:
        return "the axis that it sums over is no multiple of 32"
    for side, tile in enumerate(product.args):
        along_rows = side == 0
        while tile.kind == "transpose":
            tile, along_rows = tile.source.args[0], not along_rows
        window = tile.source.attrs["window"] if tile.kind == "load" else None
        if window is None or window.array in program.written:
            if side:
                return "its right operand does not come straight from an array that is only read"
        elif (window.array.storage().inner == window.axes[0]) == along_rows:
            return f"the axis that it sums over is not the contiguous one of {window.array.name}"
    return None


def _one_work_loop(program: Program) -> None:
    if not program.body.ops:
        raise CompileError("this kernel stores nothing", program.position)
    loops = program.find("parallel")
    if not loops:
        body = Block([Value(int32)], program.body.ops)
        program.body.ops = [Op("parallel", [literal(1)], [], program.position, blocks=[body])]
        return
    items, written = loops[0], program.written
    outside = [op for op in program.body.ops if op is not items]
    for op in outside:
        if op.kind == "parallel":
            raise CompileError("a kernel has one rd.parallel loop; move this one to a kernel of its own", op.position)
        if any(x.kind in ("load", "store") and x.attrs["window"].array in written for x in op.walk()):
            raise CompileError("an array that the kernel writes can be used only inside rd.parallel", op.position)
    renamed: dict[Value, Value] = {}
    setup = clone(outside, renamed)
    substitute(items.body, renamed)
    if any(op.kind == "record" for outer in outside for op in outer.walk()):
        _at_least_one_item(program, items)
    items.body.ops[:0] = setup
    del program.body.ops[program.body.ops.index(items) + 1 :]
    for block in [program.body, *(block for op in outside for inner in op.blocks for block in inner.blocks())]:
        block.ops = [op for op in block.ops if op.kind != "record"]
    remove_dead(program.body)
    needed = [op for outer in program.body.ops[:-1] for op in outer.walk()]
    if any(op.kind == "load" for op in needed) or not computed_by_math(program).isdisjoint(items.args):
        raise CompileError("the extents of rd.parallel must come from sizes and scalar arguments", items.position)


def _at_least_one_item(program: Program, items: Op) -> None:
    """The statements outside the loop move into each item, and must run even if it has none."""
    build = Builder([], items.position)
    some = build("lt", 0, functools.reduce(functools.partial(build, "minimum"), items.args))
    items.args = [build("where", some, extent, 1) for extent in items.args]
    items.body.ops = [Op("if", [some], [], items.position, blocks=[Block(ops=items.body.ops), Block()])]
    at = program.body.ops.index(items)
    program.body.ops[at:at] = build.ops


def _expand_thin_products(body: Block) -> None:
    """A product with an extent of 1 is a broadcast multiplication and a sum."""
    replaced = {}
    for op, build in rebuild(body):
        if op.kind != "dot" or 1 not in (*op.args[0].shape, *op.args[1].shape):
            build.ops.append(op)
            continue
        a, b = (build.convert(arg, float32) for arg in op.args)
        if a.shape[1] == 1:
            replaced[op.result] = build("mul", a, b)
        else:
            axis = int(b.shape[1] == 1)
            terms = build("mul", a, build.transpose(b)) if axis else build("mul", build.transpose(a), b)
            replaced[op.result] = build.value("sum", [terms], float32, op.result.shape, axis=axis)
    substitute(body, replaced)


def _carry_addresses(program: Program) -> None:
    """A loop or branch that hands on a loaded tile hands on its indices instead, and the load follows."""
    written, body = program.written, program.body

    def reloadable() -> Iterator[tuple[Block, Op, list[Value], list[Op]]]:
        for block in body.blocks():
            for op in block.ops:
                for same, sources in carried(op):
                    windows = {x.source.attrs["window"] if x.kind == "load" else None for x in sources}
                    if same[0].shape and len(windows) == 1 and (x := windows.pop()) and x.array not in written:
                        yield block, op, same, [source.source for source in sources]

    while found := next(reloadable(), None):
        block, op, same, loads = found
        indices = [add_carried(op, Value(int32), list(pair)) for pair in zip(*(load.args for load in loads))]
        for value, args in zip(same, zip(*indices)):
            load = Op("load", list(args), [value.like()], loads[-1].position, loads[-1].attrs.copy())
            ops, at = (block.ops, block.ops.index(op) + 1) if value in op.results else (op.body.ops, 0)
            ops.insert(at, load)
            substitute(body, {value: load.result})
        remove_dead(body)


def _share_common(program: Program) -> None:
    written = program.written
    replaced: dict[Value, Value] = {}

    def visit(block: Block, seen: ChainMap[object, Value]) -> None:
        for op in block.ops:
            op.args = [replaced.get(arg, arg) for arg in op.args]
            for inner in op.blocks:
                visit(inner, seen.new_child())
            for same, (first, second) in carried(op):
                if second in (first, same[-1]):  # nothing changes it
                    replaced.update(dict.fromkeys(same, first))
            if KINDS[op.kind].meaning or (op.kind == "load" and op.attrs["window"].array not in written):
                key = (op.kind, op.result.dtype, op.result.shape, *op.attrs.values(), *(x.identity for x in op.args))
                key += (op.role.name,) if op.role and op.result.shape and op.kind != "load" else ()
                if (equal := _reduced(op) or seen.setdefault(key, op.result)) is not op.result:
                    replaced[op.result] = equal
        block.yields = [replaced.get(value, value) for value in block.yields]

    visit(program.body, ChainMap())
    substitute(program.body, replaced)
    remove_dead(program.body)


def _reduced(op: Op) -> Value | None:
    if op.kind in _NEUTRAL and op.result.dtype == int32 and op.args[1].literal == _NEUTRAL[op.kind]:
        return op.args[0]
    for x, other in (op.args, op.args[::-1]) if op.kind == "mul" else ():
        if other.literal == 1:
            return x
    if op.kind == "convert" and op.args[0].dtype == op.result.dtype:
        return op.args[0]
    if op.kind == "convert" and op.args[0].kind == "convert" and op.args[0].dtype == float32:
        original = op.args[0].source.args[0]
        return original if original.dtype == op.result.dtype in HALVES else None
    if op.kind in ("transpose", "reshape"):
        original, is_vector = op.args[0], op.result.size in op.result.shape
        while original.kind == op.kind or (is_vector and original.kind in ("transpose", "reshape")):
            if (original := original.source.args[0]).shape == op.result.shape:
                return original
            if not is_vector:
                break
    return folded(op)


def _pinned_alike(first: Op, second: Op) -> bool:
    return (first.role and first.role.name) == (second.role and second.role.name)


def _accumulate(body: Block, target: Target) -> None:
    uses = users(body)

    def stays_with_the_unit(value: Value, block: Block, total: Value) -> bool:
        """Or else workers would hand it over only to take it back, and the two would wait for each other."""
        if len(uses[value]) > 1 or value.kind not in ("dot", "for"):
            return False
        if value.kind == "dot":
            return value.op in block.ops
        flows = [sources for same, sources in carried(value.source) if same[1] is value and value in block.params]
        return any(is_zero(first) and passed is total and len(uses[total]) == 1 for first, passed in flows)

    for block in body.blocks():
        for index, op in enumerate(block.ops):
            for product, other in (op.args[::-1], op.args) if op.kind == "add" else ():
                alone = product.kind == "dot" and len(uses[product]) == 1 and len(product.source.args) == 2
                alone = alone and product.source.args[0].dtype not in QUARTERS  # the unit keeps few bits of such sums
                fits = alone and product.source in block.ops and product.shape == other.shape
                fits = fits and (
                    target.matrix.result is Memory.REGISTERS or stays_with_the_unit(other, block, op.result)
                )
                if fits and _pinned_alike(product.source, op):
                    build = Builder([], product.source.position, op.role)
                    block.ops[index] = build.op("dot", [*product.source.args, other], op.results)
                    break
    remove_dead(body)
