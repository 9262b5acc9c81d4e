"""How ops lie inside loops and branches."""

from collections.abc import Iterator

from raddle.ir.core import Block, Op, Value


def nesting(block: Block, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Every op, with the loops and branches around it inside `block`."""
    for op in block.ops:
        yield op, around
        for inner in op.blocks:
            yield from nesting(inner, (*around, op))


def in_loops(block: Block) -> dict[Op, None]:
    """The ops inside a `for`, in order."""
    return {op: None for op, around in nesting(block) if any(outer.kind == "for" for outer in around)}


def is_innermost(loop: Op) -> bool:
    """Loops inside it that hold only scalars do not count."""
    return not any(op.kind == "for" and any(inner.role for inner in op.walk()) for op in loop.body.walk())


def controls(op: Op) -> list[Value]:
    """The values that decide how often a loop or branch runs."""
    return {"for": op.args[:2], "if": op.args, "while": op.results[:1]}.get(op.kind, [])
