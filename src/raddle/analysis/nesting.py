"""How ops lie inside loops and branches."""

from collections.abc import Iterator

from raddle.ir.carrying import condition_place
from raddle.ir.core import Block, Op, Value


def nesting(block: Block, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Every op in program order, with the ops around it inside `block`, outermost first."""
    for op in block.ops:
        yield op, around
        for inner in op.blocks:
            yield from nesting(inner, (*around, op))


def in_loops(block: Block) -> dict[Op, None]:
    """The ops inside a `for`, as the keys of a dict, in program order."""
    found: dict[Op, None] = {}
    for op in block.walk():
        if op.kind == "for" and op not in found:
            found.update(dict.fromkeys(op.body.walk()))
    return found


def is_innermost(loop: Op) -> bool:
    """Whether the loop has no other inside it. Loops that hold only scalars do not count."""
    return not any(op.kind == "for" and _holds_work_of_a_role(op) for op in loop.body.walk())


def _holds_work_of_a_role(loop: Op) -> bool:
    """Whether some op in it belongs to a role, as every op on tiles does."""
    return any(op.role for op in loop.walk())


def controls(op: Op) -> list[Value]:
    """The values that decide how often a loop runs, or which side a branch takes. Any other op has none."""
    match op.kind:
        case "for":
            place = condition_place(op)
            return op.args[:2] if place is None else [*op.args[:2], op.results[place]]
        case "if":
            return op.args
        case "while":
            return op.results[:1]
    return []
