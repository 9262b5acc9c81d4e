"""Ops on scalars and on tiles in registers."""

from raddle.ir.chains import memoised
from raddle.ir.core import Op, Value
from raddle.ir.layouts import AxisLayout
from raddle.ir.ops import KINDS, REDUCTIONS, identity_of
from raddle.ir.types import FLOATS, HALVES, QUARTERS, DType, boolean, int8, uint8
from raddle.targets.emit.text import c_literal
from raddle.targets.nvidia.emit.writer import Writer, all_of, c_type, spread_arguments

_SPELLINGS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "fma": "fmaf({0}, {1}, {2})",
    "div": "divide({0}, {1})",
    "floordiv": "floor_div({0}, {1})",
    "mod": "floor_mod({0}, {1})",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "shift_left({0}, {1})",
    "shr": "shift_right({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "select({0}, {1}, {2})",
    "exp": "fast_exp({0})",
    "exp2": "fast_exp2({0})",
    "log": "__logf({0})",
    "log2": "__log2f({0})",
    "log1p": "log1pf({0})",
    "tanh": "tanhf({0})",
    "rough_tanh": "rough_tanh({0})",
    "sigmoid": "divide(1.f, 1.f + fast_exp(-{0}))",
    "rsqrt": "rsqrtf({0})",
}
_ON_INTEGERS = {
    "add": "add({0}, {1})",
    "sub": "sub({0}, {1})",
    "mul": "mul({0}, {1})",
    "neg": "sub(0, {0})",
    "abs": "max({0}, sub(0, {0}))",
}
# Roles recompute scalars and must agree on them, so the CUDA compiler may not fuse these in one role and not another.
_ON_FLOAT_SCALARS = {"add": "__fadd_rn({0}, {1})", "sub": "__fsub_rn({0}, {1})", "mul": "__fmul_rn({0}, {1})"}
_CHAINS = 2  # a reduction within a thread runs as this many independent chains


def _spelling(kind: str, dtype: DType) -> str:
    if kind == "not" and dtype == boolean:
        return "!{0}"
    return _wrapped(_SPELLINGS[kind] if dtype in FLOATS else _ON_INTEGERS.get(kind, _SPELLINGS[kind]), dtype)


def _wrapped(text: str, dtype: DType) -> str:
    return f"(int)({'i8' if dtype == int8 else 'u8'})({text})" if dtype in (int8, uint8) else text


def elementwise(w: Writer, op: Op) -> None:
    spelling, divisor = _spelling(op.kind, op.result.dtype), op.args[-1].literal
    if not op.result.shape and op.result.dtype in FLOATS:
        spelling = _ON_FLOAT_SCALARS.get(op.kind, spelling)
    if op.kind in ("floordiv", "mod") and divisor is not None and divisor > 0 and int(divisor).bit_count() == 1:
        spelling = f"{{0}} >> {int(divisor).bit_length() - 1}" if op.kind == "floordiv" else f"{{0}} & {divisor - 1}"

    def element(r: str, c: str) -> str:
        return spelling.format(*(_against_coordinates(w, op, r, c) or (w.element(arg, r, c) for arg in op.args)))

    if spread := _numbers_blocks(op):
        size, across = op.result.size, spread is op.args[0].registers.across
        w.define(
            op.result,
            lambda r, c: spelling.format(w.coordinate(spread, size, c if across else r, "at(warp, 0, "), divisor),
        )
        return
    if op.kind in ("where", "mul") and _in_pairs(op):
        _pairwise(w, op)
        return
    if not op.attrs.get("skip_ones"):
        w.define(op.result, element)
        return
    tile, factors = op.args
    rows = factors.registers.counts(factors.shape)[0] if factors.shape else 1
    differs = " | ".join(f"({w.element(factors, str(r), '0')} != 1.f)" for r in range(rows))
    w.line(f"{w.declaration(op.result)}; assign({w.name(op.result)}, {w.name(tile)});")
    w.line(f"if (__any_sync(~0u, {differs})) {{ {w.filling(op.result, element)} }}")


def _numbers_blocks(op: Op) -> AxisLayout | None:
    """The spread of the coordinates that it divides, if by so much that all lanes agree. NVRTC would not see that."""
    spread, divisor = op.kind == "floordiv" and _coordinates_in(op.args[0]), op.args[-1].literal
    return spread if spread and divisor is not None and divisor > 0 and divisor % spread.lane_span == 0 else None


def _same_in_pairs(condition: Value) -> bool:
    @memoised
    def same(tile: Value) -> bool:
        if not tile.shape or tile.registers.extents(tile.shape)[1] == 1:
            return True
        if KINDS[tile.kind].elementwise:
            spread = _numbers_blocks(tile.source)
            return spread.run % 2 == 0 if spread else all(map(same, tile.source.args))
        return False

    return same(condition)


def _in_pairs(op: Op) -> bool:
    tile = op.result
    paired = tile.shape and tile.dtype in HALVES and tile.registers.counts(tile.shape)[1] % 2 == 0
    return bool(paired) and all(arg.shape in ((), tile.shape) for arg in op.args[-2:])


def _pairwise(w: Writer, op: Op) -> None:
    """Multiplies 16-bit tiles, or chooses between them, without unpacking them."""
    tile, condition = op.result, op.args[0]
    down, across = tile.registers.counts(tile.shape)
    operands = [f"{w.name(x)}[r][c]" if x.shape else f"{x.dtype}::pack({w.name(x)}, {w.name(x)})" for x in op.args[-2:]]
    function = f"{tile.dtype}::multiply"
    if op.kind == "where":
        function, columns = ("select", 1) if _same_in_pairs(condition) else ("select_pair", 2)
        operands[:0] = [w.element(condition, "r", c) for c in ("(2 * c)", "(2 * c + 1)")[:columns]]
    statement = f"{w.name(tile)}[r][c] = {function}({', '.join(operands)});"
    w.line(f"{w.declaration(tile)}; EACH(c, {across // 2}) EACH(r, {down}) {statement}")


def _coordinates_in(tile: Value) -> AxisLayout | None:
    """If the tile is a row or a column of coordinates, how they are dealt out."""
    if tile.shape and (tile.source.args[0] if tile.kind == "reshape" else tile).kind == "arange":
        return tile.registers.spread(tile.shape, tile.shape.index(tile.size))
    return None


def _against_coordinates(w: Writer, op: Op, r: str, c: str) -> list[str] | None:
    """Comparing coordinates with a bound takes no registers for them if both count from the thread's first."""
    for side, tile in enumerate(op.args if op.kind in ("lt", "le") else ()):
        if spread := _coordinates_in(tile):
            first, bound = w.element(tile, "0", "0"), f"max({w.element(op.args[1 - side], r, c)}, -1)"
            step = w.coordinate(spread, tile.size, c if spread is tile.registers.across else r, "step(")
            return [step, f"{bound} - {first}"][:: -1 if side else 1]
    return None


def convert(w: Writer, op: Op) -> None:
    source, target = op.args[0].dtype, op.result.dtype
    if target == boolean:
        spelling = "{0} != 0"
    elif target in FLOATS:
        spelling = "{0}" if source in FLOATS else "(float){0}"
        spelling = f"(float){target}({spelling})" if target in QUARTERS else spelling
    else:
        spelling = _wrapped("__float2int_rz({0})" if source in FLOATS else "(int){0}", target)
    w.define(op.result, lambda r, c: spelling.format(w.element(op.args[0], r, c)))


def arange(w: Writer, op: Op) -> None:
    w.define(op.result, lambda r, c: w.coordinates(op.result, r, c)[0])


def broadcast(w: Writer, op: Op) -> None:
    w.define(op.result, lambda r, c: w.element(op.args[0], r, c))


def view(w: Writer, op: Op) -> None:
    """A transpose or a reshape leaves each element in its register, or at its address."""
    if op.result.shape:
        w.names[op.result] = w.name(op.args[0])
    else:
        w.define(op.result, lambda r, c: f"uniform<{c_type(op.result.dtype)}>({w.element(op.args[0], r, c)})")


def part(w: Writer, op: Op) -> None:
    """A slice of the scratchpad differs only in its layout. One of registers starts at a whole period of theirs."""
    (tile,), axis = op.args, op.attrs["axis"]
    if tile.in_scratchpad:
        return view(w, op)
    spread = tile.registers.spread(tile.shape, axis)
    skipped = op.attrs["start"] // spread.period * spread.registers_per_period
    down, across = (0, skipped) if tile.registers.is_innermost(tile.shape, axis) else (skipped, 0)
    return w.define(op.result, lambda r, c: w.element(tile, f"{r} + {down}", f"{c} + {across}"))


def pad(w: Writer, op: Op) -> None:
    (tile,), result = op.args, op.result
    down, across = tile.registers.counts(tile.shape)

    def element(r: str, c: str) -> str:
        real = [f"{at} < {n}" for at, n, m in zip(w.coordinates(result, r, c), tile.shape, result.shape) if n < m]
        return f"select({all_of(real)}, {w.element(tile, f'min({r}, {down - 1})', f'min({c}, {across - 1})')}, 0.f)"

    w.define(result, element)


def reduce(w: Writer, op: Op) -> None:
    """Within each thread, and then over the lanes that do not keep their own parts."""
    (tile,), result, axis = op.args, op.result, op.attrs["axis"]
    layout, combine = tile.registers, _spelling(REDUCTIONS[op.kind], tile.dtype)
    across, spread = layout.is_innermost(tile.shape, axis), layout.spread(tile.shape, axis)
    kept, count = layout.counts(tile.shape)[:: 1 if across else -1]

    def term(index: str) -> str:
        text = w.element(tile, *(("j", index) if across else (index, "j")))
        if not spread.is_padded(tile.shape[axis]):
            return text
        real = f"{w.coordinate(spread, tile.shape[axis], index)} < {tile.shape[axis]}"
        return f"select({real}, {text}, {c_literal(identity_of(op.kind, tile.dtype), tile.dtype)})"

    chains = min(count, _CHAINS)
    keeps_lanes = result.shape[axis] > 1 and result.registers.spread(result.shape, axis).lanes > 1
    w.line(f"{w.declaration(result)};")
    with w.block(f"EACH(j, {kept})"):
        w.line(f"{c_type(tile.dtype)} part[{chains}];")
        part = f"part[i % {chains}]"
        w.line(f"EACH(i, {count}) {part} = i < {chains} ? {term('i')} : {combine.format(part, term('i'))};")
        for chain in range(1, chains):
            w.line(f"part[0] = {combine.format('part[0]', f'part[{chain}]')};")
        for level in range(0 if keeps_lanes else spread.lanes.bit_length() - 1):
            other = f"__shfl_xor_sync(~0u, part[0], {spread_arguments(spread)[2] << level})"
            w.line(f"part[0] = {combine.format('part[0]', other)};")
        w.line(f"{w.name(result)}{'[j][0]' if across else '[0][j]'} = part[0];")


def cumsum(w: Writer, op: Op) -> None:
    (tile,), axis = op.args, op.attrs["axis"]
    layout, spread = tile.registers, tile.registers.spread(tile.shape, axis)
    across = layout.is_innermost(tile.shape, axis)
    kept, count = layout.counts(tile.shape)[:: 1 if across else -1]
    at = "[j][i]" if across else "[i][j]"
    w.line(f"{w.declaration(op.result)};")
    with w.block(f"EACH(j, {kept})"):
        w.line(f"{c_type(tile.dtype)} line[{count}]; EACH(i, {count}) line[i] = {w.name(tile)}{at};")
        if tile.shape[axis] > 1:
            w.line(f"scan<{spread.run}, {spread.lanes}, {spread_arguments(spread)[2]}>(line, lane);")
        w.line(f"EACH(i, {count}) {w.name(op.result)}{at} = line[i];")
