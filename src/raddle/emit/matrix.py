"""Products, by wgmma."""

from raddle.emit.writer import Writer
from raddle.ir.core import Op, Value
from raddle.ir.types import HALVES, DType, bfloat16, float32, round_up

_WIDEST = 256


def _instruction(w: Writer, dtype: DType, columns: int, in_registers: bool) -> str:
    """m64 x columns x k16. It takes a thread's two rows of the accumulator, and of the left operand if in registers."""
    kind, count = "bf16" if dtype == bfloat16 else "f16", columns // 2
    name = f"mma_{kind}_n{columns}{'_registers' * in_registers}"
    sums = ", ".join(f'"+f"({"upper" if i % 4 < 2 else "lower"}[{i // 4 * 2 + i % 2}])' for i in range(count))
    left = "const u32* a0, const u32* a1" if in_registers else "u64 a"
    inputs = '"r"(a0[0]), "r"(a1[0]), "r"(a0[1]), "r"(a1[1])' if in_registers else '"l"(a), "n"(A_BY_ROWS)'
    b, add, b_by_rows, *a = (f"%{count + i}" for i in range(7))
    operands = f"{{{', '.join(a)}}}, {b}, p, 1, 1" if in_registers else f"{a[0]}, {b}, p, 1, 1, {a[1]}"
    w.helpers[name] = f"""template <int A_BY_ROWS, int B_BY_ROWS> INLINE void {name}(float* upper, float* lower, {left}, u64 b, bool add) {{
  asm volatile("{{.reg .pred p; setp.ne.u32 p, {add}, 0; wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
               "{{{", ".join(f"%{i}" for i in range(count))}}}, {operands}, {b_by_rows};}}"
               : {sums}
               : "l"(b), "r"((u32)add), "n"(B_BY_ROWS), {inputs});
}}"""
    return name


class _Operand:
    """An operand in the scratchpad, which is contracted along its panels' rows or across them."""

    def __init__(self, tile: Value, left: bool) -> None:
        self.layout = tile.scratch
        self.by_rows = self.layout.flipped == left
        self.descriptor = f"descriptor<{self.layout.row_bytes}, {self.layout.panel_bytes if self.by_rows else 16}>"
        self.per_element = self.layout.panel_bytes / self.layout.width if self.by_rows else self.layout.row_bytes

    def offset(self, elements: int) -> int:
        """Bytes to a multiple of 64 along the axis that is not contracted."""
        return int(elements * self.per_element)

    def step(self) -> str:
        """Bytes to slice k of the contracted axis."""
        if self.by_rows:
            return f"k * {16 * self.layout.row_bytes}"
        per_panel = self.layout.width // 16
        return f"k / {per_panel} * {self.layout.panel_bytes} + k % {per_panel} * 32"


def issue(w: Writer, op: Op) -> None:
    a, b, *onto = op.args
    result, layout, right = w.name(op.result), op.result.registers, _Operand(b, left=False)
    left = _Operand(a, left=True) if a.in_scratchpad else None
    w.line(f"{w.declaration(op.result)};" + "".join(f" assign({result}, {w.name(x)}); pin({result});" for x in onto))
    with w.block(""):
        if left:
            w.line(f"const u64 a = {left.descriptor}({w.name(a)} + warp / 4 * {left.offset(64)});")
        else:
            w.line(f"pin({w.name(a)});")
        w.line(f"const u64 b = {right.descriptor}({w.name(b)});")
        w.line("mma_fence();")
        with w.block(f"EACH(k, {a.shape[1] // 16})"):
            for row in range(0, layout.counts(op.result.shape)[0], 2):
                if left:
                    first = f"stepped(a, {left.offset(row // 2 * layout.down.period)} + {left.step()})"
                else:
                    first = f"{w.name(a)}[{row}] + 2 * k, {w.name(a)}[{row + 1}] + 2 * k"
                for column in range(0, b.shape[1], _WIDEST):
                    name = _instruction(w, a.dtype, min(_WIDEST, round_up(b.shape[1], 8) - column), left is None)
                    sums = f"{result}[{row}] + {column // 4}, {result}[{row + 1}] + {column // 4}"
                    second = f"stepped(b, {right.offset(column)} + {right.step()})"
                    majors = f"{int(bool(left and left.by_rows))}, {int(right.by_rows)}"
                    w.line(f"{name}<{majors}>({sums}, {first}, {second}, {'true' if onto else 'k > 0'});")
        w.line("mma_commit();")


def _pins(w: Writer, op: Op) -> str:
    return "".join(f"pin({w.name(x)}); " for x in op.args if x.shape and x.dtype in (float32, *HALVES) and not x.in_scratchpad)


def wait(w: Writer, op: Op) -> None:
    w.line(f"mma_wait<{op.attrs['pending']}>(); {_pins(w, op)}".rstrip())


def collect(w: Writer, op: Op) -> None:
    w.line(_pins(w, op).rstrip())
    w.names[op.result] = w.name(op.args[0])


def hold(w: Writer, op: Op) -> None:
    w.line(f"{_pins(w, op)}hold();")
