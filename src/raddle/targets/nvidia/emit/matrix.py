"""Products, by wgmma.

An accumulator in flight lives in PTX registers that are named here, out of the C++ compiler's sight. That compiler
copies values at the edges of loops and branches, and ptxas would have to wait for the product before each copy.
"""

from collections.abc import Iterator

from raddle.ir.core import Block, Op, Value
from raddle.ir.edit import accumulator_chains
from raddle.ir.layouts import BESIDE_PRODUCT, WARP_ROWS
from raddle.ir.types import HALVES, DType, round_up
from raddle.targets.nvidia.emit.writer import Writer

_TYPES = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def _pieces(w: Writer, flight: Value) -> Iterator[tuple[str, int, int, int]]:
    """What one instruction covers: its registers' name, a thread's first row, the first column, and the columns."""
    columns = round_up(flight.registers.extents(flight.shape)[1], 8)
    # ptxas measures an instruction against the launch's registers, whatever the role has by then.
    widest = next(n for n in (256, 128, 64) if n // 2 + BESIDE_PRODUCT <= w.program.registers)
    for row in range(0, flight.registers.counts(flight.shape)[0], 2):
        for column in range(0, columns, widest):
            yield f'"{w.name(flight)}_{row}_{column}_"', row, column, min(widest, columns - column)


def declare(w: Writer, body: Block) -> None:
    """Values that pass one accumulator on share its registers."""
    for web in accumulator_chains(body):
        w.in_flight.update(web)
        w.names.update(dict.fromkeys(web, w.name(web[0])))
        w.line(" ".join(f"SUMS({name}, {columns // 2});" for name, _, _, columns in _pieces(w, web[0])))


def homes(w: Writer, loop: Op) -> dict[Value, Value]:
    """The carried tiles that can stay in the accumulator that makes them. ptxas would copy them out and in again."""
    found: dict[Value, Value] = {}
    for param, passed in zip(loop.body.params[1:], loop.body.yields) if loop.kind == "for" else ():
        if passed.kind == "collect" and (flight := passed.source.args[0]).kind == "issue":
            alone = sum(w.name(x) == w.name(flight) for x in w.in_flight) == 1
            if alone and flight not in found.values() and flight.op in loop.body.ops and flight.source.args[2:]:
                found[param] = flight
    return found


def move(w: Writer, flight: Value, tile: Value, inwards: bool) -> str:
    """Statements that copy a tile into an accumulator's registers, or out of them."""
    statements = []
    for name, row, column, columns in _pieces(w, flight):
        macro, indices = f"{'SET' if inwards else 'GET'}_SUMS_{columns // 2}", range(columns // 2)
        text = " ".join(f'mov.f32 " D "{i}, %{i};' if inwards else f'mov.f32 %{i}, " D "{i};' for i in indices)
        constraint = '"f"' if inwards else '"=f"'
        operands = ", ".join(f"{constraint}(x[r + {i % 4 // 2}][c + {i // 4 * 2 + i % 2}])" for i in indices)
        w.helpers[macro] = f'#define {macro}(D, x, r, c) asm volatile("{text}" {":" * (1 + inwards)} {operands})'
        statements.append(f"{macro}({name}, {w.name(tile)}, {row}, {column // 4});")
    return " ".join(statements)


def _instruction(w: Writer, dtype: DType, columns: int, in_registers: bool) -> str:
    """64 rows by 32 bytes of the contracted axis. A left operand in registers is a thread's two rows.

    Whether it adds to the accumulator is an immediate. ptxas 13.5 does not see that a register holds 0 there, and so
    keeps an accumulator that is about to be overwritten alive round the whole loop.
    """
    kind, turnable = _TYPES[dtype.name], dtype in HALVES
    macro = f"MMA_{kind.upper()}_N{columns}{'_REGISTERS' * in_registers}"
    sums = ", ".join(f'" D "{i}' for i in range(columns // 2))
    if in_registers:
        left, operands = "a0, a1", "{%3, %4, %5, %6}, %0, p, 1, 1"
        inputs = '"r"((a0)[0]), "r"((a1)[0]), "r"((a0)[1]), "r"((a1)[1])'
    else:
        left, operands, inputs = "a, A_BY_ROWS", "%3, %0, p, 1, 1" + ", %4" * turnable, '"l"(a), "n"(A_BY_ROWS)'
    w.helpers[macro] = f"""#define {macro}(D, {left}, b, B_BY_ROWS, ADD) \\
  asm volatile("{{.reg .pred p; setp.ne.u32 p, %1, 0;" \\
               "wgmma.mma_async.sync.aligned.m64n{columns}k{32 // dtype.itemsize}.f32.{kind}.{kind}" \\
               "{{{sums}}}, {operands}{", %2" * turnable};}}" \\
               :: "l"(b), "n"(ADD), "n"(B_BY_ROWS), {inputs})"""
    return macro


class _Operand:
    """An operand in the scratchpad, which is contracted along its panels' rows or across them."""

    def __init__(self, product: Op, index: int) -> None:
        self.layout = product.args[index].scratch
        self.by_rows = self.layout.flipped == (index == 0)
        self.descriptor = f"descriptor<{self.layout.row_bytes}, {self.layout.panel_bytes if self.by_rows else 16}>"
        self.per_element = self.layout.panel_bytes / self.layout.width if self.by_rows else self.layout.row_bytes

    def offset(self, elements: int) -> int:
        """Bytes to a multiple of 64 along the axis that is not contracted."""
        return int(elements * self.per_element)

    def at(self, name: str, elements: int) -> str:
        """The descriptor that far along, at slice k of the contracted axis."""
        per_panel = self.layout.row_bytes // 32
        k = f"(k + {skipped // 16})" if (skipped := sum(self.layout.origin)) else "k"
        across = f"{k} / {per_panel} * {self.layout.panel_bytes} + {k} % {per_panel} * 32"
        step = f"{k} * {16 * self.layout.row_bytes}" if self.by_rows else across
        return f"stepped({name}, {self.offset(elements)} + {step}), {int(self.by_rows)}"


def issue(w: Writer, op: Op) -> None:
    a, b, onto = op.args[op.left], op.args[1 - op.left], op.args[2:]
    left, right = _Operand(op, op.left) if a.in_scratchpad else None, _Operand(op, 1 - op.left)
    if onto and onto[0] not in w.in_flight:
        w.line(move(w, op.result, onto[0], inwards=True))
    anew = "anew" * (w.recompute > 1)
    with w.block(""):
        if left:
            w.line(f"const u64 a = {anew}({left.descriptor}({w.name(a)} + warp / 4 * {left.offset(64)}));")
        else:
            w.line(f"pin({w.name(a)});" + f" hold_packed({w.name(a)});" * w.steady.get(op, False))
        w.line(f"const u64 b = {anew}({right.descriptor}({w.name(b)}));")
        w.line("mma_fence();")
        with w.block(f"EACH(k, {op.args[0].shape[1] * a.dtype.itemsize // 32})"):
            for name, row, column, columns in _pieces(w, op.result):
                if left:
                    first = left.at("a", row // 2 * op.result.registers.down.period)
                else:
                    first = f"{w.name(a)}[{row}] + 2 * k, {w.name(a)}[{row + 1}] + 2 * k"
                macro = _instruction(w, a.dtype, columns, left is None)
                overwrite, add = (f"{macro}({name}, {first}, {right.at('b', column)}, {flag});" for flag in (0, 1))
                if not onto:
                    w.line(f"if (k == 0) {overwrite}")
                w.line(add if onto else f"else {add}")
        w.line("mma_commit();")


def pack(w: Writer, op: Op) -> None:
    down, across = op.result.registers.counts(op.result.shape)
    name, element = w.name(op.result), w.element(op.args[0], "2 * r + i", "4 * j + c")
    w.line(f"{w.declaration(op.result)};")
    with w.block(f"EACH(j, {across // 4}) EACH(r, {down // 2})"):
        w.line(f"float x[2][4]; EACH(i, 2) EACH(c, 4) x[i][c] = {element};")
        w.line(f"pack_quarters<{op.result.dtype}>({name}[2 * r][j], {name}[2 * r + 1][j], x, lane);")


def _pins(w: Writer, op: Op) -> str:
    return "".join(f"pin({w.name(tile)}); " for tile in op.args)


def wait(w: Writer, op: Op) -> None:
    w.line(f"mma_wait<{op.attrs['pending']}>(); {_pins(w, op)}".rstrip())


def collect(w: Writer, op: Op) -> None:
    if op.args[0] in w.in_flight:
        w.line(f"{w.declaration(op.result)}; {move(w, op.args[0], op.result, inwards=False)}")
    else:
        w.names[op.result] = w.name(op.args[0])


def hold(w: Writer, op: Op) -> None:
    packed = [w.name(tile) for tile in op.args if tile.dtype in HALVES]
    w.line(_pins(w, op) + (f"hold_packed({', '.join(packed)});" if packed else "hold();"))


def invert_blocks(w: Writer, op: Op) -> None:
    """A thread has three words of the lower triangle of each of its warp's blocks."""
    (tile,), layout = op.args, op.result.registers
    source, result, blocks = w.name(tile), w.name(op.result), tile.shape[0] // WARP_ROWS
    words = ["[2 * r][2 * j]", "[2 * r + 1][2 * j]", "[2 * r + 1][2 * j + 1]"]
    w.line(f"{w.declaration(op.result)} = {{}};")
    with w.block(f"EACH(r, {layout.counts(tile.shape)[0] // 2})"):
        each = f"EACH(j, {blocks}) {{ const bool mine = r * {layout.down.warps} + warp == j;"
        taking = " ".join(f"x[{i}] = select(mine, {source}{word}, x[{i}]);" for i, word in enumerate(words))
        giving = " ".join(f"{result}{word} = select(mine, x[{i}], 0u);" for i, word in enumerate(words))
        w.line(f"u32 x[3] = {{}}; {each} {taking} }}")
        w.line("invert_block(x, lane);")
        w.line(f"{each} {giving} }}")
