"""Products, by `mma.sync`. It has the same functions as `matrix.py`, which writes wgmma.

A product is over by the next instruction that uses its result. So an accumulator in flight is an ordinary array, and a
wait is nothing. For each slice of the depth, a warp reads the fragments of its rows. It then goes along the columns:

    for each slice: read a[0], a[1]
                    for each 16 columns:  read b;  d[0] += a[0] b;  d[1] += a[1] b

A product that `defers` reads a whole slice's fragments before it multiplies those of the slice before.
"""

from dataclasses import replace

from raddle.ir.carrying import accumulator_chains
from raddle.ir.core import Block, Op, Value
from raddle.ir.types import HALVES, QUARTERS, DType, float16, float32
from raddle.machines.capabilities import MULTIPLIES_FP8
from raddle.targets.nvidia.emit.layouts import ThreadArray
from raddle.targets.nvidia.emit.matrix import PTX_TYPES
from raddle.targets.nvidia.emit.writer import Writer
from raddle.targets.nvidia.mma import BLOCK_COLUMNS, MMA, READ_LINES, slices_of, strips_and_reads
from raddle.targets.nvidia.wgmma import ROW_LANES, WARP_ROWS

_EXCHANGE = "INLINE void exchange(u32& a, u32& b) { const u32 old = a; a = b, b = old; }"


# Accumulators in flight.


def declare(w: Writer, body: Block) -> None:
    """Declares a role's accumulators. The values of an accumulator chain share one array."""
    for chain in accumulator_chains(body):
        w.in_flight.update(chain)
        w.names.update(dict.fromkeys(chain, w.name(chain[0])))
        w.line(f"{w.declaration(chain[0])};")


def carried_in_accumulators(w: Writer, loop: Op) -> dict[Value, Value]:
    """Returns no tiles: the CUDA compiler sees every accumulator, and spares the copies by itself."""
    return {}


def move(w: Writer, accumulator: Value, tile: Value, inwards: bool) -> str:
    """Returns a statement that copies a tile into an accumulator in flight, or out of it."""
    target, source = (accumulator, tile) if inwards else (tile, accumulator)
    array = ThreadArray(accumulator)
    if ThreadArray(tile).columns == array.columns and ThreadArray(tile).rows == array.rows:
        return f"assign({w.name(target)}, {w.name(source)});"
    return w.filling(target, lambda *index: w.element(source, *index))


def before_loop(w: Writer, loop: Op) -> None:
    """Declares the fragments of each slice that a product of the loop leaves to the next. They start as zeros."""
    products = _deferring(loop)
    for number, product in enumerate(products):
        w.product_before[product] = products[number - 1]  # the first follows the last of the step before
        w.owed[product] = w.fresh("slice")
        w.line(_Product(w, product).declaring_owed())


def after_loop(w: Writer, loop: Op) -> None:
    """Multiplies the slice that the last step has left, if there was a step."""
    if products := _deferring(loop):
        last = products[-1]
        w.line(f"if ({w.owed[last]}_is_owed) {_Product(w, last).multiplying_owed()}")


def _deferring(loop: Op) -> list[Op]:
    """Returns the loop's products that defer."""
    return [op for op in loop.body.ops if "defers" in op.attrs]


def wait(w: Writer, op: Op) -> None:
    """Writes nothing, since the hardware waits for a result where it is used."""


def hold(w: Writer, op: Op) -> None:
    """Writes nothing, since there is no wait for ptxas to move."""


# The instruction.


def _instruction(w: Writer, left: DType, right: DType) -> str:
    """Defines a function that adds one product of fragments to two rows of 2 sums, and returns its name."""
    name = f"mma_{PTX_TYPES[left.name]}_{PTX_TYPES[right.name]}"
    sum_type, sum_ptx, constraint = ("int", "s32", "r") if left.kind in "iu" else ("float", "f32", "f")
    head = f"INLINE void {name}({sum_type}* upper, {sum_type}* lower, const u32 (&a)[2][2], const u32 (&b)[2])"
    if left in QUARTERS and w.program.capability < MULTIPLIES_FP8:
        # A word has 4 neighbours along the depth. Both operands put them in the same order, and any order will do.
        w.helpers[name] = f"""{head} {{
  EACH(i, 2) {{
    const u32 wide_a[2][2] = {{{{{left}::widen(a[0][i]), {left}::widen(a[0][i] >> 16)}},
                              {{{left}::widen(a[1][i]), {left}::widen(a[1][i] >> 16)}}}};
    const u32 wide_b[2] = {{{right}::widen(b[i]), {right}::widen(b[i] >> 16)}};
    {_instruction(w, float16, float16)}(upper, lower, wide_a, wide_b);
  }}
}}"""
        return name
    types = f"{sum_ptx}.{PTX_TYPES[left.name]}.{PTX_TYPES[right.name]}.{sum_ptx}"
    sums = ", ".join(f'"+{constraint}"({each})' for each in ("upper[0]", "upper[1]", "lower[0]", "lower[1]"))
    # It is volatile so that it never sinks into a branch that only some lanes take, such as that round a store.
    w.helpers[name] = f"""{head} {{
  asm volatile("mma.sync.aligned.m{WARP_ROWS}n{BLOCK_COLUMNS}k{MMA.depth(left)}.row.col.{types}"
      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : {sums}
      : "r"(a[0][0]), "r"(a[1][0]), "r"(a[0][1]), "r"(a[1][1]), "r"(b[0]), "r"(b[1]));
}}"""
    return name


class _SharedOperand:
    """An operand in shared memory. Its *lines* are its rows if it is on the left, and otherwise its columns."""

    def __init__(self, w: Writer, product: Op, which: int) -> None:
        self.w, self.tile = w, product.args[which]
        self.summed_axis, self.is_left = 1 - which, which == product.left
        self.is_turned = not self.tile.scratch.is_innermost(self.tile.shape, self.summed_axis)
        # A constant address joins the instruction, so that all such tiles share the registers for the lanes' offsets.
        self._is_fixed = w.name(self.tile) in w.fixed
        assert self.tile.dtype in HALVES or not self.is_turned, "ldmatrix can transpose only operands of 16 bits"

    def _coordinates(self, line: str, depth: str) -> list[str]:
        """Returns the two in the order of the tile's axes."""
        return [line, depth] if self.summed_axis == 1 else [depth, line]

    def first_address(self, first_line: str, lines: int) -> str:
        """Returns where a lane points to read so many lines from this one on, in the first slice of a whole tile."""
        w, tile = self.w, self.tile
        whole = Value(tile.dtype, tile.shape, tile.name, replace(tile.scratch, origin=(0, 0)))
        w.names[whole] = "0" if self._is_fixed else w.name(tile)
        # Eight lanes point at each of four matrices. An instruction takes its registers in that order.
        later_lines, later_depth = ("lane / 8 % 2", "lane / 16") if self.is_left else ("lane / 16", "lane / 8 % 2")
        line = f"{later_lines} * 8" if lines == READ_LINES else "0"
        depth = f"{later_depth} * {MMA.depth(tile.dtype) // 2}"
        if self.is_turned:
            depth += " + lane % 8"
        else:
            line += " + lane % 8"
        return w.shared_address(whole, self._coordinates(f"{first_line} + {line}", depth))

    def reading(self, fragment: str, first_address: str, line: str, slices: str) -> str:
        """Returns a statement that reads the fragment which lies so many lines and slices further on.

        Such a distance flips the same bits under the swizzle for every lane, so a few addresses serve for all.
        """
        offset = self.w.shared_offset(self.tile, self._coordinates(line, f"({slices}) * {MMA.depth(self.tile.dtype)}"))
        address = f"further({first_address}, {offset}, {self.w.swizzle_mask(self.tile)})"
        if self._is_fixed:
            address = f"{self.w.name(self.tile)} + {address}"
        reading = f"read_matrices<{int(self.is_turned)}>({address}, {fragment}[0], {fragment}[1]);"
        return reading if self.is_left else f"{reading} exchange({fragment}[0][1], {fragment}[1][0]);"


def issue(w: Writer, op: Op) -> None:
    """Writes the instructions of one product."""
    result, onto = op.result, op.args[2:]
    if not onto:
        w.line(w.filling_words(result, "0"))
    elif onto[0] not in w.in_flight:
        w.line(move(w, result, onto[0], inwards=True))
    with w.block(""):
        _Product(w, op).write()


class _Product:
    """The text of one product. A *strip* is 16 rows of one warp, and a *block* is 8 columns."""

    def __init__(self, w: Writer, op: Op) -> None:
        self.w, self.op, self.layout = w, op, op.result.registers
        self.left, self.right = op.args[op.left], _SharedOperand(w, op, 1 - op.left)
        assert self.left.in_scratchpad or self.layout.innermost.warps == 1, "an operand in registers has whole rows"
        self.slices = slices_of(op)
        self.strips, self.reads = strips_and_reads(op)
        self.blocks = ThreadArray(op.result).columns * ROW_LANES // BLOCK_COLUMNS
        self.function = _instruction(w, self.left.dtype, self.right.tile.dtype)

    def write(self) -> None:
        """Writes the loop over the slices."""
        w = self.w
        w.helpers["exchange"] = _EXCHANGE
        with w.block(f"EACH(k, {self.slices})"):
            w.line(f"u32 a[{self.strips}][2][2], b[{self.reads}][2][2];")
            w.line(f"EACH(r, {self.strips}) {{ {self._left_fragment()} }}")
            if "defers" in self.op.attrs:
                self._read_and_defer()
            else:
                multiplying = f"EACH(i, 2) if (2 * n + i < {self.blocks}) {self._multiplying('a', 'b')}"
                w.line(f"EACH(n, {self.reads}) {{ {self._right_fragment()} {multiplying} }}")

    def _read_and_defer(self) -> None:
        """Writes the rest of a slice's reads, and then the instructions for the slice before. This one is then owed."""
        w, owed = self.w, self.w.owed[self.op]
        w.line(f"EACH(n, {self.reads}) {{ {self._right_fragment()} }}")
        w.line(f"if (k == 0) {_Product(w, w.product_before[self.op]).multiplying_owed()}")
        w.line(f"if (k > 0) {self.multiplying_owed()}")
        w.line(f"EACH(r, {self.strips}) assign({owed}_a[r], a[r]); EACH(n, {self.reads}) assign({owed}_b[n], b[n]);")
        w.line(f"{owed}_is_owed = true;")

    def declaring_owed(self) -> str:
        """Returns the declarations of the fragments that have been read, and not yet multiplied."""
        owed = self.w.owed[self.op]
        fragments = f"{owed}_a[{self.strips}][2][2] = {{}}, {owed}_b[{self.reads}][2][2] = {{}}"
        return f"u32 {fragments}; bool {owed}_is_owed = false;"

    def multiplying_owed(self) -> str:
        """Returns the loops that multiply those."""
        owed = self.w.owed[self.op]
        multiplying = self._multiplying(f"{owed}_a", f"{owed}_b")
        return f"EACH(n, {self.reads}) EACH(i, 2) if (2 * n + i < {self.blocks}) {multiplying}"

    def _left_fragment(self) -> str:
        """Returns statements that fill `a[r]` for slice `k`."""
        if self.left.in_scratchpad:
            rows, operand = self.layout.outermost, _SharedOperand(self.w, self.op, self.op.left)
            first = operand.first_address(self.w.coordinate(rows, "0", lane="0"), READ_LINES)
            return operand.reading("a[r]", first, f"r * {rows.period}", "k")
        word = f"{self.w.name(self.left)}[2 * r + i][2 * k + j]"
        return (
            f"EACH(i, 2) EACH(j, 2) a[r][i][j] = {f'__float_as_uint({word})' if self.left.dtype == float32 else word};"
        )

    def _right_fragment(self) -> str:
        """Returns statements that fill `b[n]` for slice `k`. If the tile ends after a block, that is read twice."""
        w, columns = self.w, self.layout.innermost
        first_line = w.coordinate(columns, "0", lane="0")
        first = self.right.first_address(first_line, READ_LINES)
        if self.blocks % 2:
            first = f"2 * n + 1 < {self.blocks} ? {first} : {self.right.first_address(first_line, BLOCK_COLUMNS)}"
        return self.right.reading("b[n]", first, w.step(columns, f"n * {READ_LINES // ROW_LANES}"), "k")

    def _multiplying(self, a: str, b: str) -> str:
        """Returns the loop that adds to block `2 * n + i` of each strip, from these arrays of fragments."""
        sums = self.w.name(self.op.result)
        rows = f"{sums}[2 * r] + 4 * n + 2 * i, {sums}[2 * r + 1] + 4 * n + 2 * i"
        return f"EACH(r, {self.strips}) {self.function}({rows}, {a}[r], {b}[n][i]);"
