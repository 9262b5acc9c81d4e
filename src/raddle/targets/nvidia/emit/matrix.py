"""Products, by wgmma.

An accumulator in flight lives in PTX registers that are named here, out of the C++ compiler's sight. That compiler
copies values at the edges of loops and branches, and ptxas would have to wait for the product before each copy.
"""

from collections.abc import Iterator
from typing import NamedTuple

from raddle.ir.carrying import accumulator_chains
from raddle.ir.core import Block, Op, Value
from raddle.ir.types import HALVES, DType, float32, int32, round_up
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.recompute import Recompute
from raddle.targets.nvidia.emit.steady import keep_operands
from raddle.targets.nvidia.emit.writer import Writer
from raddle.targets.nvidia.wgmma import BESIDE_PRODUCT, INTEGER_COLUMNS, ROW_LANES, THREAD_ROWS, WARP_ROWS, WGMMA

PTX_TYPES = {  # of operands
    "float32": "tf32",
    "bfloat16": "bf16",
    "float16": "f16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
}
_WIDTHS = [max(WGMMA.columns) // parts for parts in (1, 2, 4)]  # in which a wide accumulator may be cut, widest first
_UNUSED_OFFSET = 16  # for a field of a descriptor that wgmma ignores

# The prelude has these for accumulators of floats, and for operands that are packed in words.
_INTEGER_SUMS = '#define INTEGER_SUMS(D, count) asm volatile(".reg .s32 " D "<" #count ">;")'
_HOLD_FLOATS = """template <int R, int C> INLINE void hold_packed(const float (&x)[R][C]) {
  u32 words[R][C];
  EACH(r, R) EACH(c, C) words[r][c] = __float_as_uint(x[r][c]);
  hold_packed(words);
}"""


# Accumulators in flight.


def _registers_for(columns: int) -> int:
    """Returns how many registers of each thread hold the result of an instruction that is so wide."""
    return THREAD_ROWS * columns // ROW_LANES


class _Piece(NamedTuple):
    """The part of an accumulator that one instruction covers."""

    name: str  # a C++ string, with which the names of its PTX registers begin
    row: int  # the first, in each thread's array
    column: int  # the first, in the accumulator
    columns: int

    @property
    def registers(self) -> int:
        """How many it takes, in each thread."""
        return _registers_for(self.columns)


def _pieces(w: Writer, accumulator: Value) -> Iterator[_Piece]:
    """Cuts an accumulator in flight into the pieces that single instructions cover."""
    _, columns = accumulator.registers.extents(accumulator.shape)
    columns = round_up(columns, WGMMA.columns.step)
    # ptxas measures an instruction against the launch's registers, whatever the role has by then.
    widest = next(width for width in _WIDTHS if _registers_for(width) + BESIDE_PRODUCT <= w.program.registers)
    widths = INTEGER_COLUMNS if accumulator.dtype == int32 else WGMMA.columns
    for row in range(0, ThreadArray(accumulator).rows, THREAD_ROWS):
        column = 0
        while column < columns:
            width = max(each for each in widths if each <= min(widest, columns - column))
            yield _Piece(f'"{w.name(accumulator)}_{row}_{column}_"', row, column, width)
            column += width


def declare(w: Writer, body: Block) -> None:
    """Declares the PTX registers of a role's accumulators. The values of an accumulator chain share theirs."""
    for chain in accumulator_chains(body):
        first = chain[0]
        w.in_flight.update(chain)
        w.names.update(dict.fromkeys(chain, w.name(first)))
        macro = "SUMS"
        if first.dtype == int32:
            macro = "INTEGER_SUMS"
            w.helpers[macro] = _INTEGER_SUMS
        w.line(" ".join(f"{macro}({piece.name}, {piece.registers});" for piece in _pieces(w, first)))


def carried_in_accumulators(w: Writer, loop: Op) -> dict[Value, Value]:
    """Returns the tiles that a loop can carry in the registers of the product that makes them, each with that product.

    ptxas would copy them out and in again.
    """
    found: dict[Value, Value] = {}
    if loop.kind != "for":
        return found
    for param, passed in zip(loop.body.params[1:], loop.body.yields):
        if passed.kind == "collect":
            accumulator = passed.source.args[0]
            if _can_carry(w, loop, accumulator) and accumulator not in found.values():
                found[param] = accumulator
    return found


def _can_carry(w: Writer, loop: Op, accumulator: Value) -> bool:
    """Whether it comes from a product that adds to a tile in every step, and that has its registers to itself."""
    if accumulator.kind != "issue":
        return False
    product = accumulator.source
    sharers = [other for other in w.in_flight if w.name(other) == w.name(accumulator)]
    return len(sharers) == 1 and product in loop.body.ops and len(product.args) > 2


def before_loop(w: Writer, loop: Op) -> None:
    """Guards the operands that the loop does not change, as `steady.py` explains."""
    keep_operands(w, loop)


def after_loop(w: Writer, loop: Op) -> None:
    """Writes nothing, since each step issues all its own instructions."""


def move(w: Writer, accumulator: Value, tile: Value, inwards: bool) -> str:
    """Returns statements that copy a tile into the registers of an accumulator in flight, or out of them."""
    run = accumulator.registers.innermost.run
    statements = []
    for piece in _pieces(w, accumulator):
        macro = _moving_macro(w, accumulator.dtype, piece.registers, run, inwards)
        statements.append(f"{macro}({piece.name}, {w.name(tile)}, {piece.row}, {piece.column // ROW_LANES});")
    return " ".join(statements)


def _moving_macro(w: Writer, dtype: DType, registers: int, run: int, inwards: bool) -> str:
    """Defines a macro that copies between the PTX registers `D` and the array `x` from [r][c] on. Returns its name.

    wgmma numbers its registers along a run of a thread's first row, then along that of the second, and so on.
    """
    elements = []
    for column in range(0, registers // THREAD_ROWS, run):
        for row in range(THREAD_ROWS):
            elements += [f"x[r + {row}][c + {column + offset}]" for offset in range(run)]
    sums, ptx_type, constraint = ("INTEGER_SUMS", "s32", "r") if dtype == int32 else ("SUMS", "f32", "f")
    if inwards:
        macro = f"SET_{sums}_{registers}"
        moves = [f'mov.{ptx_type} " D "{number}, %{number};' for number in range(registers)]
        operands = ":: " + ", ".join(f'"{constraint}"({element})' for element in elements)
    else:
        macro = f"GET_{sums}_{registers}"
        moves = [f'mov.{ptx_type} %{number}, " D "{number};' for number in range(registers)]
        operands = ": " + ", ".join(f'"={constraint}"({element})' for element in elements)
    w.helpers[macro] = f'#define {macro}(D, x, r, c) asm volatile("{" ".join(moves)}" {operands})'
    return macro


# The instruction.


def _instruction_macro(w: Writer, product: Op, columns: int) -> str:
    """Defines a macro for one wgmma, and returns its name. A left operand in registers is a thread's two rows.

    Whether it adds to the accumulator is an immediate. ptxas 13.5 does not see that a register holds 0 there, and so
    keeps an accumulator that is about to be overwritten alive round the whole loop.
    """
    left, right = product.args[product.left], product.args[1 - product.left]
    dtype, left_in_registers = left.dtype, not left.in_scratchpad
    ptx_types = [PTX_TYPES[operand.dtype.name] for operand in (left, right)]
    macro = f"MMA_{'_'.join(dict.fromkeys(ptx_types)).upper()}_N{columns}"
    if left_in_registers:
        macro += "_REGISTERS"
        left_parameters, left_operand = "a0, a1", "{%3, %4, %5, %6}"
        words = ["(a0)[0]", "(a1)[0]", "(a0)[1]", "(a1)[1]"]
        if dtype == float32:
            words = [f"__float_as_uint({word})" for word in words]
        left_inputs = ", ".join(f'"r"({word})' for word in words)
    else:
        left_parameters, left_operand = "a, A_BY_ROWS", "%3"
        left_inputs = '"l"(a), "n"(A_BY_ROWS)'

    sums = ", ".join(f'" D "{number}' for number in range(_registers_for(columns)))
    operands = [f"{{{sums}}}", left_operand, "%0", "p"]
    sums_type = "s32" if product.result.dtype == int32 else "f32"
    if sums_type == "f32":
        operands += ["1", "1"]  # neither operand is negated
    if dtype in HALVES:  # only these may lie either way in shared memory, so only they say which
        operands += ["%2"] if left_in_registers else ["%4", "%2"]

    shape = f"m{WGMMA.rows}n{columns}k{WGMMA.depth(dtype)}"
    w.helpers[macro] = f"""#define {macro}(D, {left_parameters}, b, B_BY_ROWS, ADD) \\
  asm volatile("{{.reg .pred p; setp.ne.u32 p, %1, 0;" \\
               "wgmma.mma_async.sync.aligned.{shape}.{sums_type}.{".".join(ptx_types)}" \\
               "{", ".join(operands)};}}" \\
               :: "l"(b), "n"(ADD), "n"(B_BY_ROWS), {left_inputs})"""
    return macro


class _SharedOperand:
    """An operand in shared memory, which wgmma finds through a descriptor.

    It lies `by_rows` if the axis that the product sums over numbers the rows of its panels. Otherwise that axis runs
    along a row.
    """

    def __init__(self, product: Op, which: int) -> None:
        self.tile = product.args[which]
        self.layout = self.tile.scratch
        summed_axis = 1 - which
        self.by_rows = not self.layout.is_innermost(self.tile.shape, summed_axis)
        assert self.tile.dtype in HALVES or not self.by_rows, "wgmma can transpose only operands of 16 bits"

    def descriptor(self, address: str) -> str:
        """Returns the descriptor of the operand, or of a part of it, that begins at this address."""
        next_panel = self.layout.panel_bytes if self.by_rows else _UNUSED_OFFSET
        return f"descriptor<{self.layout.row_bytes}, {next_panel}>({address})"

    def offset(self, elements: int) -> int:
        """Returns the bytes to a multiple of 64 elements, along the axis that is not summed over."""
        if self.by_rows:
            return elements * self.layout.panel_bytes // self.layout.width
        return elements * self.layout.row_bytes

    def arguments(self, descriptor: str, elements: int) -> str:
        """Returns the macro's two arguments for the part that is so far along, at step `k` of the summed axis."""
        layout, depth = self.layout, WGMMA.depth(self.tile.dtype)
        skipped, first = layout.origin if self.by_rows else reversed(layout.origin)  # along the summed axis; the other
        k = f"(k + {skipped // depth})" if skipped else "k"
        if self.by_rows:
            step = f"{k} * {depth * layout.row_bytes}"
        else:
            per_panel = layout.row_bytes // WGMMA.depth_bytes
            step = f"{k} / {per_panel} * {layout.panel_bytes} + {k} % {per_panel} * {WGMMA.depth_bytes}"
        return f"stepped({descriptor}, {self.offset(first + elements)} + {step}), {int(self.by_rows)}"


def issue(w: Writer, op: Op) -> None:
    """Writes the instructions of one product, as one group that a wait can count."""
    onto = op.args[2:]
    if onto and onto[0] not in w.in_flight:
        w.line(move(w, op.result, onto[0], inwards=True))
    steps = op.args[0].shape[1] // WGMMA.depth(op.args[0].dtype)
    with w.block(""):
        _prepare_operands(w, op)
        w.line("mma_fence();")
        with w.block(f"EACH(k, {steps})"):
            for piece in _pieces(w, op.result):
                _issue_piece(w, op, piece)
        w.line("mma_commit();")


def _prepare_operands(w: Writer, product: Op) -> None:
    """Writes the descriptors `a` and `b`. If the left operand is in registers, it pins those instead of making `a`."""
    left, right = product.args[product.left], product.args[1 - product.left]
    if left.dtype == float32 and product in w.steady:
        w.helpers["hold_packed"] = _HOLD_FLOATS
    anew = "anew" if w.recompute >= Recompute.EACH_STEP else ""
    if left.in_scratchpad:
        operand = _SharedOperand(product, product.left)
        own_rows = f"{w.name(left)} + warp / {WGMMA.warps} * {operand.offset(WGMMA.rows)}"  # of this warp group
        w.line(f"const u64 a = {anew}({operand.descriptor(own_rows)});")
    elif w.steady.get(product):
        w.line(f"pin({w.name(left)}); hold_packed({w.name(left)});")
    else:
        w.line(f"pin({w.name(left)});")
    w.line(f"const u64 b = {anew}({_SharedOperand(product, 1 - product.left).descriptor(w.name(right))});")


def _issue_piece(w: Writer, product: Op, piece: _Piece) -> None:
    """Writes the instruction for one piece of the accumulator, at step `k`."""
    left = product.args[product.left]
    if left.in_scratchpad:
        first_row = piece.row // THREAD_ROWS * product.result.registers.outermost.period
        left_arguments = _SharedOperand(product, product.left).arguments("a", first_row)
    else:  # each step takes two words of each of two rows
        left_arguments = f"{w.name(left)}[{piece.row}] + 2 * k, {w.name(left)}[{piece.row + 1}] + 2 * k"
    right_arguments = _SharedOperand(product, 1 - product.left).arguments("b", piece.column)
    macro = _instruction_macro(w, product, piece.columns)

    def call(adds: bool) -> str:
        return f"{macro}({piece.name}, {left_arguments}, {right_arguments}, {int(adds)});"

    if product.args[2:]:
        w.line(call(adds=True))
    else:
        w.line(f"if (k == 0) {call(adds=False)}")
        w.line(f"else {call(adds=True)}")


# After a product.


def _pins(w: Writer, op: Op) -> list[str]:
    """Returns statements that keep the C++ compiler from moving the making or the use of the op's tiles past here."""
    return [f"pin({w.name(tile)});" for tile in op.args]


def wait(w: Writer, op: Op) -> None:
    """Writes a wait for all but the latest products. Until then, their operands in registers stay as they are."""
    w.line(" ".join([f"mma_wait<{op.attrs['pending']}>();", *_pins(w, op)]))


def hold(w: Writer, op: Op) -> None:
    """Writes a point by which the op's tiles are computed, and across which ptxas moves no wait."""
    halves = [w.name(tile) for tile in op.args if tile.dtype in HALVES]
    holding = f"hold_packed({', '.join(halves)});" if halves else "hold();"
    w.line(" ".join([*_pins(w, op), holding]))


def invert_blocks(w: Writer, op: Op) -> None:
    """Writes the inversion of the blocks on a tile's diagonal, each by the warp that holds its rows.

    A thread has three words of the lower triangle of each block. Registers cannot be indexed by the warp's number, so
    every block is looked at, and the warp's own is selected.
    """
    (tile,) = op.args
    source, result = w.name(tile), w.name(op.result)
    warps = op.result.registers.outermost.warps
    words = ["[2 * r][2 * j]", "[2 * r + 1][2 * j]", "[2 * r + 1][2 * j + 1]"]
    taking = " ".join(f"x[{i}] = select(mine, {source}{word}, x[{i}]);" for i, word in enumerate(words))
    giving = " ".join(f"{result}{word} = select(mine, x[{i}], 0u);" for i, word in enumerate(words))

    def for_each_block(statements: str) -> str:
        return f"EACH(j, {tile.shape[0] // WARP_ROWS}) {{ const bool mine = r * {warps} + warp == j; {statements} }}"

    w.line(f"{w.declaration(op.result)} = {{}};")
    with w.block(f"EACH(r, {ThreadArray(op.result).rows // THREAD_ROWS})"):
        w.line(f"u32 x[{len(words)}] = {{}}; {for_each_block(taking)}")
        w.line("invert_block(x, lane);")
        w.line(for_each_block(giving))
