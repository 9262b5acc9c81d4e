"""Finds the masks in a loop's body, and which way round each is written.

`where(seen, s, -inf)` hides nothing where its mask is true, and `s + hidden * -1e9` where its mask is false.
"""

from collections.abc import Mapping
from typing import NamedTuple

from raddle.analysis.values import is_zero, literal_of
from raddle.ir.build import Builder
from raddle.ir.core import Block, Op, Value, literal
from raddle.ir.edit import users
from raddle.ir.ops import KINDS, VIEWS
from raddle.ir.types import boolean
from raddle.passes.masks.fold import unchanged_operand


class Mask(NamedTuple):
    """A bool that chooses between tiles, becomes a number, or decides whether some work on tiles is done."""

    value: Value
    clear: bool  # what all its elements are where it hides nothing
    user: Op


def find_masks(body: Block) -> list[Mask]:
    """The masks that the block uses, at any depth, once for each use."""
    uses = users(body)
    found = []
    for op in body.walk():
        if op.kind == "if":
            then, otherwise = map(_elements_made, op.blocks)
            if then != otherwise:  # a branch round a product skips a step, and any other is round a mask
                has_products = any(inner.kind == "dot" for inner in op.walk())
                found.append(Mask(op.args[0], (then > otherwise) == has_products, op))
        elif _makes_numbers_of_bools(op):
            found.append(Mask(op.args[0], _hiding(op, True, uses) <= _hiding(op, False, uses), op))
    return found


def _makes_numbers_of_bools(op: Op) -> bool:
    """Whether the op gives a tile of numbers, which it chooses by bools or converts from them."""
    if op.kind not in ("where", "convert"):
        return False
    return op.args[0].dtype == boolean and op.result.dtype != boolean and bool(op.result.shape)


def _elements_made(block: Block) -> int:
    """The elements of all the tiles that the block computes or stores."""
    return sum(value.size for op in block.walk() for value in (*op.args, *op.results) if value.shape)


def _hiding(op: Op, truth: bool, uses: Mapping[Value, list[Op]]) -> tuple[int, int]:
    """How much a mask seems to hide, if all its elements are `truth`. Less is clearer.

    It counts the places where a fill from the mask goes into the data, and then the constants that the mask gives.
    """
    constants = {op.args[0]: literal(truth, boolean)}
    work, merges = [op], 0
    while work:
        op = work.pop()
        args = [constants.get(arg, arg) for arg in op.args]
        if op.kind == "dot" and args[:2] == op.args[:2] and is_zero(args[2]):
            continue  # adding a product to 0 changes nothing
        result = without_work(op, args)
        if result is None or (literal_of(result) is None and result.size < op.result.size):
            merges += 1
        elif literal_of(result) is not None and op.result not in constants:
            constants[op.result] = literal(literal_of(result), result.dtype)
            work += uses.get(op.result, ())
    return merges, len(constants)


def without_work(op: Op, args: list[Value]) -> Value | None:
    """What an op comes to with these operands, if that is one of them, or a literal in every element."""
    if op.kind in VIEWS:
        return args[0]
    if not (KINDS[op.kind].elementwise or op.kind == "convert"):
        return None
    if any(literal_of(arg) is None for arg in args):
        return unchanged_operand(op, args)
    numbers = [literal(literal_of(arg), arg.dtype) for arg in args]
    return Builder([], op.position).value(op.kind, numbers, op.result.dtype)
