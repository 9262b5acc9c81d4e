"""The steps of `simplify` that fit products to the target's matrix instruction."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from raddle.analysis.values import is_zero
from raddle.errors import CompileError
from raddle.ir.build import Builder
from raddle.ir.carrying import carried
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import rebuild, remove_dead, substitute, users
from raddle.ir.products import BYTES
from raddle.ir.types import QUARTERS, DType, bfloat16, float16, float32, int32
from raddle.passes.prepare.digit_products import product_by_digits
from raddle.passes.prepare.float32_products import (
    fits_bfloat16,
    is_tfloat32,
    is_truncated,
    product_in_parts,
    truncating_product,
)
from raddle.targets.matrix import MatrixInstruction, Memory

_EXACT_IN_FLOAT32 = 2**24  # up to which it has every integer
_CHUNK_STEP = 64  # of the depth, at whose multiples a matrix unit can start to read a tile

_Rewrite = Callable[[Builder, Op], Value]  # builds what takes the place of a product


def expand_thin_products(body: Block) -> None:
    """Replaces each product that has an extent of 1 with vector work: a broadcast multiplication, and a sum."""
    replaced = {}
    for op, build in rebuild(body):
        if op.kind == "dot" and 1 in (*op.args[0].shape, *op.args[1].shape):
            replaced[op.result] = _thin_product(build, op)
        else:
            build.ops.append(op)
    substitute(body, replaced)


def _thin_product(build: Builder, product: Op) -> Value:
    """Builds an outer product, a matrix times a column, or a row times a matrix, in the product's type."""
    dtype = product.result.dtype
    left, right = [build.convert(arg, dtype) for arg in product.args]
    depth, columns = right.shape
    if depth == 1:
        return build("mul", left, right)
    if columns == 1:
        terms, axis = build("mul", left, build.transpose(right)), 1
    else:
        terms, axis = build("mul", build.transpose(left), right), 0
    return build.value("sum", [terms], dtype, product.result.shape, axis=axis)


def widen_operands(program: Program, matrix: MatrixInstruction) -> None:
    """Rewrites each product whose operands the matrix unit cannot take as they are, in types that it can."""
    rewrites = {op: _rewrite_for(op, program, matrix) for op in program.find("dot")}
    replaced = {}
    for op, build in rebuild(program.body):
        if rewrite := rewrites.get(op):
            replaced[op.result] = rewrite(build, op)
            replaced[op.result].name = op.result.name
        else:
            build.ops.append(op)
    substitute(program.body, replaced)


def _rewrite_for(product: Op, program: Program, matrix: MatrixInstruction) -> _Rewrite | None:
    """How to do a product, or None if the matrix unit takes it as it is. It refuses one that cannot be done."""
    dtype, types = product.args[0].dtype, matrix.operand_types
    if dtype.itemsize == 1:
        return _rewrite_for_eight_bits(product, program, matrix)
    if dtype in types:
        return None
    if float32 in types:
        return partial(_widened, dtype=float32)
    if dtype == float32 and bfloat16 in types:
        return _rewrite_for_float32(product, program, matrix)
    raise _refusal(product, matrix)


def _rewrite_for_float32(product: Op, program: Program, matrix: MatrixInstruction) -> _Rewrite:
    """The same for float32 operands. It warns if the user has asked for tfloat32 of only one."""
    if not matrix.multiplies_tfloat32 or all(map(fits_bfloat16, product.args)):
        return product_in_parts
    if all(map(is_tfloat32, product.args)):
        return truncating_product
    if any(map(is_truncated, product.args)):
        program.slow_paths.append(
            f"{product.position}: a product is done in float32: only one operand comes straight from rd.tfloat32"
        )
    return product_in_parts


def _rewrite_for_eight_bits(product: Op, program: Program, matrix: MatrixInstruction) -> _Rewrite | None:
    """The same for 8-bit operands. It warns if the unit has their type, and yet they must be widened."""
    are_integers = product.args[0].dtype in BYTES
    has_type = matrix.multiplies_bytes if are_integers else product.args[0].dtype in matrix.operand_types
    if has_type:
        obstacle = _eight_bit_obstacle(product, program, matrix)
        if obstacle is None:
            return None
        numbers = "integers" if are_integers else "floats"
        program.slow_paths.append(f"{product.position}: a product of 8-bit {numbers} is done in 16 bits: {obstacle}")
    if are_integers and matrix.rounds_results:
        return product_by_digits
    for dtype in float16, bfloat16, float32:  # each has every 8-bit number
        if dtype in matrix.operand_types:
            return partial(_integers_as_floats if are_integers else _widened, dtype=dtype)
    raise _refusal(product, matrix)


def _refusal(product: Op, matrix: MatrixInstruction) -> CompileError:
    """The error for a product whose operands have no type in which the matrix unit could take them."""
    names = " and ".join(dtype.name for dtype in matrix.operand_types if dtype not in QUARTERS)
    reason = f"@ compiles for {names}, and for types of 8 bits; convert the operands with .astype"
    return CompileError(reason, product.position)


def _widened(build: Builder, product: Op, dtype: DType) -> Value:
    """Builds the product in a type that has every value of its operands."""
    return build.value("dot", [build.convert(arg, dtype) for arg in product.args], float32, product.result.shape)


def _integers_as_floats(build: Builder, product: Op, dtype: DType) -> Value:
    """Builds a product of 8-bit integers from products of floats, each so short that its sums are exact."""
    largest_term = math.prod(max(-np.iinfo(arg.dtype).min, np.iinfo(arg.dtype).max) for arg in product.args)
    longest = _EXACT_IN_FLOAT32 // largest_term // _CHUNK_STEP * _CHUNK_STEP
    left, right = product.args
    (rows, depth), columns = left.shape, right.shape[1]
    total = None
    for start in range(0, depth, longest):
        a, b, length = left, right, min(longest, depth - start)
        if length < depth:
            a = build.value("slice", [left], left.dtype, (rows, length), axis=1, start=start)
            b = build.value("slice", [right], right.dtype, (length, columns), axis=0, start=start)
        if length == 1:
            term = build("mul", build.convert(a, int32), build.convert(b, int32))
        else:
            sums = build.value("dot", [build.convert(a, dtype), build.convert(b, dtype)], float32, (rows, columns))
            term = build.convert(sums, int32)
        total = term if total is None else build("add", total, term)
    assert total is not None
    return total


def _eight_bit_obstacle(product: Op, program: Program, matrix: MatrixInstruction) -> str | None:
    """Says why the matrix unit cannot do this product in 8 bits, or returns None if it can.

    The unit cannot transpose operands of 8 bits. So one that it takes from the scratchpad must be copied there from an
    array that is contiguous along the axis of the sum. Any other must be an operand that it can take from registers.
    """
    left, right = product.args
    depth = matrix.depth(left.dtype)
    if left.shape[1] % depth:
        return f"the axis that it sums over is no multiple of {depth}"
    written = program.written
    for side, operand, summed_axis, memories in ("left", left, 1, matrix.left), ("right", right, 0, matrix.right):
        tile, summed_axis = _before_transposes(operand, summed_axis)
        window = tile.source.attrs["window"] if tile.kind == "load" else None
        if window is None or window.array in written:
            if Memory.REGISTERS not in memories:
                return f"its {side} operand does not come straight from an array that is only read"
            continue
        # In the scratchpad, a tile runs along its last axis unless the array is contiguous along its first.
        contiguous_axis = 0 if window.array.storage().inner == window.axes[0] else 1
        if contiguous_axis != summed_axis:
            return f"the axis that it sums over is not the contiguous one of {window.array.name}"
    return None


def _before_transposes(tile: Value, axis: int) -> tuple[Value, int]:
    """The tile from which this one comes by transposes alone, and which of its two axes becomes `axis`."""
    while tile.kind == "transpose":
        tile, axis = tile.source.args[0], 1 - axis
    return tile, axis


def scale_after_adding(body: Block, matrix: MatrixInstruction) -> None:
    """Turns `x * s + a @ b * s` into `(x + a @ b) * s`, for a scalar `s`. One accumulator then holds both terms."""
    if matrix.result is not Memory.REGISTERS:
        return
    uses = users(body)
    shared = {}
    for block in body.blocks():
        for op in block.ops:
            if op.kind == "add" and (found := _terms_and_common_scalar(op, block, uses)):
                shared[op] = found
    for op, build in rebuild(body):
        if op in shared:
            first, second, scalar = shared[op]
            op.kind, op.args = "mul", [build("add", first, second), scalar]
        build.ops.append(op)
    remove_dead(body)


def _terms_and_common_scalar(
    addition: Op, block: Block, uses: Mapping[Value, list[Op]]
) -> tuple[Value, Value, Value] | None:
    """`x`, `y` and `s`, if the addition is `x * s + y * s` and one of those tiles is a product that could take it."""
    tiles, scalars = [], []
    for term in addition.args:
        if term.kind != "mul" or uses[term] != [addition] or _pinned_role(term.source) != _pinned_role(addition):
            return None
        scalar, tile = sorted(term.source.args, key=lambda factor: len(factor.shape))
        if scalar.shape or tile.shape != addition.result.shape:
            return None
        tiles.append(tile)
        scalars.append(scalar)
    if scalars[0].identity != scalars[1].identity or not any(_can_take_sum(x, addition, block, uses) for x in tiles):
        return None
    return tiles[0], tiles[1], scalars[0]


def add_negated_products(body: Block, matrix: MatrixInstruction) -> None:
    """Turns `a @ b - c @ d` into a sum, by negating a factor where it is narrowed. One accumulator then holds both."""
    if matrix.result is not Memory.REGISTERS:
        return
    uses = users(body)
    narrowings = set()
    for block in body.blocks():
        for op in block.ops:
            if op.kind != "sub" or op.args[0].kind != "dot" or not _can_take_sum(op.args[1], op, block, uses):
                continue
            if op.result.dtype != float32:  # an 8-bit integer may have no negative
                continue
            found = [narrowing for factor in op.args[1].source.args if (narrowing := _own_narrowing(factor, uses))]
            found = [narrowing for narrowing in found if narrowing.result.size <= op.result.size]  # it costs no more
            if found and op.args[0].shape == op.args[1].shape:
                op.kind = "add"
                narrowings.add(found[0])
    for op, build in rebuild(body):
        if op in narrowings:
            op.args = [build("neg", op.args[0])]
        build.ops.append(op)


def _own_narrowing(factor: Value, uses: Mapping[Value, list[Op]]) -> Op | None:
    """The conversion from float32 that makes a product's factor, if nothing else uses what it gives."""
    while len(uses[factor]) == 1:
        if factor.kind == "convert":
            return factor.source if factor.source.args[0].dtype == float32 else None
        if factor.kind != "transpose":
            return None
        factor = factor.source.args[0]
    return None


def accumulate_in_products(body: Block, matrix: MatrixInstruction) -> None:
    """Makes a product accumulate onto the tile that its result is added to, in place of the addition."""
    if matrix.result is Memory.REGISTERS:
        _add_products_in_turn(body)
    uses = users(body)
    for block in body.blocks():
        for index, op in enumerate(block.ops):
            if op.kind != "add":
                continue
            first, second = op.args
            for product, onto in (second, first), (first, second):
                if not _can_take_sum(product, op, block, uses) or product.shape != onto.shape:
                    continue
                if matrix.result is Memory.REGISTERS or _stays_with_the_unit(onto, op.result, block, uses):
                    build = Builder([], product.source.position, op.role)
                    block.ops[index] = build.op("dot", [*product.source.args, onto], op.results, **product.source.attrs)
                    break
    remove_dead(body)


def _add_products_in_turn(body: Block) -> None:
    """Turns `acc += a @ b + c @ d` into two additions, if a loop does nothing else with `acc`. Each can then go."""
    uses = users(body)
    for loop in [op for op in body.walk() if op.kind == "for"]:
        block = loop.body
        for running, total in zip(block.params[1:], block.yields):
            if total.kind != "add" or uses[running] != [total.source] or total.source not in block.ops:
                continue
            addition = total.source
            (step,) = [arg for arg in addition.args if arg is not running]
            terms = _terms(step, addition, uses)
            are_products = all(_can_take_sum(term, addition, block, uses) for term in terms)
            if len(terms) > 1 and are_products and all(term.shape == total.shape for term in terms):
                build = Builder([], addition.position, addition.role)
                for term in terms[:-1]:
                    running = build("add", running, term)
                addition.args = [running, terms[-1]]
                at = block.ops.index(addition)
                block.ops[at:at] = build.ops
    remove_dead(body)


def _terms(total: Value, user: Op, uses: Mapping[Value, list[Op]]) -> list[Value]:
    """The terms, in order, of a sum that serves only this op."""
    terms, pending = [], [(total, user)]
    while pending:
        value, reader = pending.pop()
        if value.kind == "add" and uses[value] == [reader]:
            pending += [(arg, value.source) for arg in reversed(value.source.args)]
        else:
            terms.append(value)
    return terms


def _can_take_sum(term: Value, addition: Op, block: Block, uses: Mapping[Value, list[Op]]) -> bool:
    """Whether the term is a product with no accumulator, which serves only this addition and could run in its place."""
    if term.kind != "dot":
        return False
    product = term.source
    if len(product.args) > 2 or len(uses[term]) != 1:
        return False
    if product.args[0].dtype in QUARTERS:  # the unit keeps few bits of such sums
        return False
    return product in block.ops and _pinned_role(product) == _pinned_role(addition)


def _pinned_role(op: Op) -> str | None:
    """The name of the role that the user has given the op, if any."""
    return op.role.name if op.role else None


def _stays_with_the_unit(onto: Value, total: Value, block: Block, uses: Mapping[Value, list[Op]]) -> bool:
    """Whether only a matrix unit that works in the scratchpad need touch `onto`, which `total` adds a product to.

    That holds for another product of this block, and for a sum that the block's loop carries from zero. Otherwise the
    workers would hand the tile over only to take it back, and the two would wait for each other.
    """
    if len(uses[onto]) > 1:
        return False
    if onto.kind == "dot":
        return onto.op in block.ops
    if onto.kind != "for" or onto not in block.params:
        return False
    for (_, param), (initial, passed) in carried(onto.source):
        if param is onto:
            return is_zero(initial) and passed is total and len(uses[total]) == 1
    return False
