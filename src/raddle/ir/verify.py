"""The rules that every program obeys, checked after every pass. A breach is a fault in Raddle, not in the kernel."""

from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.edit import carried
from raddle.ir.ops import KINDS, elementwise_type
from raddle.ir.types import boolean, float32, int32


class InvalidProgram(AssertionError):
    pass


def verify(program: Program) -> None:
    visible = {size for array in program.arrays for size in array.sizes} | set(program.scalars.values())
    defined: set[Value] = set()

    def check_visible(values: list[Value], user: Op | None) -> None:
        for value in values:
            if value not in visible and value.literal is None:
                where = f"{user.position}: {user.kind}" if user else program.name
                raise InvalidProgram(f"{where} uses {value.name or 'a value'} where it is not defined")

    def check(block: Block, owner: Op | None) -> None:
        visible.update(block.params)
        for op in block.ops:
            check_visible(op.args, op)
            for value in op.defined():
                if value in defined or value.op is not op:
                    raise InvalidProgram(f"{op.position}: {op.kind} defines a value that another op defines")
                defined.add(value)
            for inner in op.blocks:
                check(inner, op)
            if not _well_typed(op):
                reason = "has operands and results whose types or places do not agree"
                raise InvalidProgram(f"{op.position}: {op.kind} {reason}")
            visible.update(op.results)
        check_visible(block.yields, owner)
        visible.difference_update(block.params, *[op.results for op in block.ops])

    check(program.body, None)


def _well_typed(op: Op) -> bool:
    if KINDS[op.kind].elementwise:
        try:
            expected = elementwise_type(op.kind, op.args)
        except (TypeError, ValueError):
            return False
        return expected == (op.result.dtype, op.result.shape) and not any(arg.in_scratchpad for arg in op.args)
    if op.kind in ("for", "while", "if"):
        controls = {"for": [int32, int32], "while": [boolean], "if": [boolean]}[op.kind]
        return (
            [(arg.dtype, arg.shape) for arg in op.args[: len(controls)]] == [(dtype, ()) for dtype in controls]
            and all(len(block.yields) == len(op.results) for block in op.blocks)
            and (op.kind == "if" or len(op.body.params) - len(op.results) == (op.kind == "for"))
            and all(
                len({(v.dtype, v.shape, v.place if v.size > 1 else None) for v in (*same, *sources)}) == 1
                for same, sources in carried(op)
            )
        )
    if op.kind in ("dot", "issue"):
        a, b, *onto = op.args
        sums = {(value.dtype, value.shape) for value in (op.result, *onto)}
        return a.dtype == b.dtype and a.shape[1] == b.shape[0] and sums == {(float32, (a.shape[0], b.shape[1]))}
    if op.kind in ("load", "store", "copy"):
        window = op.attrs["window"]
        tile = op.result if op.kind == "load" else op.args[op.kind == "copy"]
        indices = [*window.starts(op), *window.stops(op).values()]
        matches = (tile.dtype, tile.shape) == (window.array.dtype, window.shape)
        return matches and all((index.dtype, index.shape) == (int32, ()) for index in indices)
    return True
