"""Random loops of the kinds that the rewriting passes look for, each with some choices of the schedule forced.

`generator.py` mixes any statements, and so seldom writes a softmax, a sum of scaled products or a mask that follows the
step. Here each loop is one of those, in some spelling, with other statements in its way. Its values are small integers
and its weights are powers of 2, so only a softmax's sums are rounded at all.
"""

import numpy as np
from support import blank, small

import raddle as rd

HEAD = """
def clip(x, most=2.0):
    return rd.minimum(rd.maximum(x, -most), most)

def f(a, b, bytes_, eighths, scales, table, out, side, log, sums, n, m, c, *, R={R}, C={C}, K={K}, N={N}):
    for item in rd.parallel(out.shape[0]):
        def tile(array, row, column, rows, columns):
            return array[rd.span(row, rows), rd.span(column, columns)]
        inf, half, first = float("inf"), a.dtype, item * R
        i, is_on = first + rd.arange(R)[:, None], {is_on}
        acc, total, other = {acc}, rd.full((R, 1), {total}), rd.zeros((R, 1))
        top, across, count, last = rd.full((R, 1), {top}), rd.zeros((1, C)), 0, 1.0
"""
ROWS = 200  # of the arrays that a loop runs down
REFUSABLE = "columns", "common_role", "pieces", "transposed", "residents"  # choices that a kernel may not allow


def indented(lines):
    return [f"    {line}" for line in lines]


class LoopWriter:
    """What all the kinds share. The loop's index is `t`, and `j` has the positions that a step covers."""

    EXTENTS = [64, 64, 64, 128, 16, 40], [64, 64, 128, 128, 256, 40], [16, 32, 64], [64, 64, 64, 32, 128, 24]
    CHOICES = "split_masks", "bypass_masks", "park", "tighten", "overlap", "shuffle", "gather", "early_scales", "narrow"

    def __init__(self, chance):
        self.chance, self.pick = chance, chance.choice
        self.sizes = {name: self.pick(extents) for name, extents in zip("RCKN", self.EXTENTS)}
        self.before = []  # the lines that the steps need before the loop

    def often(self, share):
        return self.chance.random() < share

    def usual(self, first, *others):
        """The first, half the time."""
        return first if self.often(0.5) else self.pick(others)

    # Masks and branches.

    def comparison(self):
        return self.usual(
            "(j <= i + m)",
            "(j < n)",
            "(j < n)",
            "(i - j < m)",
            "(abs(i - j) <= m + 64)",
            "(j // 48 <= i // 16)",
            "(j + count * N <= 2 * i + m)",
            "(j >= table[item] * 40)",
            "(j.astype(rd.float32) < 130)",
            "(j < int(tile(scales, item, 0, 1, 8).sum()) + 130)",
        )

    def mask(self):
        first, second = self.comparison(), self.comparison()
        return self.usual(
            first,
            f"({first} & {second})",
            f"({first} | {second})",
            f"({first} & is_on)",
            f"({first} | ~rd.full((1, 1), is_on, bool))",
            f"({first} & (scales[rd.span(t, N), 0] != 0))",
            f"~({first} ^ True)",
        )

    def condition(self):
        return self.pick(
            [
                "t < first + R",
                "t + N > m",
                "is_on and t <= first + m",
                "t >= N and t < n - N",
                "t > first + R or is_on",
                "not is_on or t * 2 < n",
                "table[t // N] > 0",
                "last > 0",
            ]
        )

    # Operands.

    def gathered(self, array, rows, start, columns):
        numbers = self.pick(
            [
                f"table[rd.arange({rows}) % 8] * 50 + t // N",
                f"(t + rd.arange({rows})) * 3 // 2 - 2",
                f"bytes_[3, rd.span(t, {rows})].astype(rd.int32)",
            ]
        )
        return f"{array}[{numbers}, rd.span({start}, {columns})]"

    def weights(self, rows, columns):
        """A tile of 16-bit floats that is made from a few bits of each byte."""
        packed = self.usual(
            f"tile(bytes_, t, 0, {rows}, {columns})",
            f"tile(bytes_, 0, t, {columns}, {rows}).T",
            f"bytes_[t + rd.arange({rows})[:, None], rd.arange({columns}) // 2]",
            f"bytes_[(t + rd.arange({rows})[:, None]) // 2, rd.arange({columns})]",
            f"bytes_[rd.arange({columns})[:, None], (t // N * 128 + rd.arange({rows})) // 2].T",
        )
        field = self.pick(["({} & 3)", "({} >> 6)", "(({} >> 2 & 3) ^ 2)", "({}.astype(rd.int32) % 4 - 1)"]).format(
            packed
        )
        zero = self.pick(["1", f"(bytes_[t, rd.span(0, {columns})] & 1)", f"(tile(bytes_, t, 1, {rows}, 1) & 1)"])
        scale = self.pick([f"b[t, rd.span(0, {columns})]", f"scales[t // N, rd.span(0, {columns})]", "-2"])
        groups = f"scales[(t + rd.arange({rows})[:, None]) // 32, rd.arange({columns})]"
        return self.pick(
            [
                f"{field}.astype(half)",
                f"(table[{field}] - 1).astype(half)",
                f"(rd.where({field} > 1, -0.5, {field} * 1.0) * {groups}).astype(half)",
                f"(({field}.astype(half) - {zero}.astype(half)) * {scale}).astype(half)".replace("1.astype(half)", "1"),
                f"(({field}.astype(rd.int32) - {zero}) * 1.0 * {scale}).astype(half)",
            ]
        )

    def right(self, rows, columns):
        """A right operand that changes with the step."""
        return self.usual(
            f"tile(b, t, 8, {rows}, {columns})",
            f"tile(b, 8, t, {columns}, {rows}).T",
            f"tile(b, t, 0, {rows}, {columns} + 64)[:, 64:]",
            f"b[rd.span(max(t, 0), {rows}, n), rd.span(0, {columns})]",
            f"rd.where(t + rd.arange({rows})[:, None] < n, tile(b, t, 0, {rows}, {columns}), 0)",
            self.gathered("b", rows, 8, columns),
            self.weights(rows, columns),
        )

    def queries(self):
        """A left operand that no step changes. It is made before the loop, or in each step."""
        made = self.usual(
            "tile(a, first, 0, R, K)",
            "tile(a, first, 0, R, K) * -1",
            "(tile(a, first, 0, R, K) * tile(scales, first, 0, R, 1) * 0.5).astype(half)",
            "a[i, rd.arange(K) ^ 1]",
            "clip(tile(a, first, 0, R, 16) @ tile(b, 0, 0, 16, K), 1.0).astype(half)",
        )
        if self.often(0.3):
            return f"({made})"
        self.before.append(f"Q = {made}")
        return "Q"

    def scores(self):
        keys = self.usual("tile(a, t, 8, N, K).T", "tile(b, t, 8, N, K).T", self.right("K", "N"), self.right("K", "N"))
        return f"{self.queries()} @ {keys}"

    # The statements round the main ones.

    def aside(self):
        """A statement that uses what the step has made, which includes the tile `s`, and changes none of it."""
        return self.pick(
            [
                "count += 1",
                "count += 1",
                "other += clip(s).sum(axis=1, keepdims=True)",
                "other = other * clip(tile(scales, t, 0, R, 1), 1.0) + clip(s).sum(axis=1, keepdims=True)",
                "other = rd.maximum(other, s.max(axis=1, keepdims=True))",
                "other = clip(s)[:, 3:4] - other",
                "other += rd.where(s == s.max(axis=1, keepdims=True), 1.0, 0.0).sum(axis=1, keepdims=True)",
                "across += tile(b, t, 0, N, C).astype(rd.float32).sum(axis=0, keepdims=True)",
                "last = scales[rd.span(t, N), 1].cumsum(0)[-1]",
                "last = clip(s).sum()",
                "rd.atomic_add(sums, (rd.span(t, R), rd.span(8, s.shape[1])), clip(s))",
                "rd.atomic_add(sums, (item, 0), 1.0)",
                "log[item, t // N, :, rd.span(0, s.shape[1])] = s",
                "log[item, 0, :, 0] = total[:, 0]",
                "rd.check((s == s) | (s != s))",
            ]
        )

    def loop(self):
        steps = self.step()
        steps += [self.aside() for _ in range(self.pick([0, 0, 1, 1, 2]))]
        if self.often(0.1):
            steps[0] = f"with rd.role('scorer'): {steps[0]}"
        if self.often(0.25):
            steps = [f"if {self.condition()}:", *indented(steps)]
        steps = ["j = t + rd.arange(N)", *steps]
        bounds = self.usual(
            "0, n, N", "0, first + R, N", "m, n, N", "(n - 1) // N * N, -1, -N", "-N, n, N", "table[item] * N, n, N"
        )
        lines = [f"for t in range({bounds}):", *indented(steps)]
        if self.often(0.1):
            return lines + lines
        if self.often(0.15):
            return [self.pick(["for _ in range(table[item]):", "if is_on:"]), *indented(lines)]
        return lines

    def result(self):
        return self.usual("acc", "acc * last + count", "acc + total", "acc - acc.max(axis=1, keepdims=True) + across")

    def source(self):
        firsts = {
            "is_on": self.pick(["m > 0", "m > 0 and n > 64", "m > 64 or item == 1"]),
            "acc": self.usual("rd.zeros((R, C))", "rd.zeros((R, C))", "tile(b, first, 0, R, C).astype(rd.float32)"),
            "total": self.pick(["0.0", "0.0", "1.0"]),
            "top": self.pick(["-inf", "-inf", "-1e30", "-3.0"]),
        }
        loop = self.loop()
        ends = [
            "side[item, 0, :] = total[:, 0]",
            "side[item, 1, :] = top[:, 0]",
            "side[item, 2, :] = (other + last)[:, 0]",
        ]
        store = self.usual("out[item, :, :] = {}", "out[item, :, :] = {}", "out[item, :, :] += {}").format(
            self.result()
        )
        lines = [*self.before, *loop, store, *(line for line in ends if self.often(0.7))]
        return HEAD.format(**self.sizes, **firsts) + "".join(f"        {line}\n" for line in lines)

    def schedule(self):
        """Some choices, to force on the kernel."""
        forced = {name: self.often(0.75) for name in self.CHOICES if self.often(0.3)}
        if self.often(0.4):
            forced["transposed"] = self.pick([[], [], [0], [0, 1], [1]])
        if self.sizes["C"] >= 128 and self.often(0.4):
            forced |= {"columns": 2, "common_role": self.often(0.3)}
        if max(self.sizes["C"], self.sizes["R"]) >= 128 and self.often(0.25):
            forced["pieces"] = 2
        if self.often(0.1):
            forced["residents"] = 2
        return forced


class SoftmaxWriter(LoopWriter):
    CHOICES = *LoopWriter.CHOICES, "rebase"

    def masked(self, scores):
        mask, fill = self.mask(), self.pick(["-inf", "-inf", "-1e30", "-4096.0"])
        return self.usual(
            f"rd.where({mask}, {scores}, {fill})",
            scores,
            f"rd.where(~{mask}, {fill}, {scores})",
            f"({scores} + rd.where({mask}, 0.0, {fill}))",
            f"rd.where({self.mask()}, rd.where({mask}, {scores}, {fill}), {fill})",
        )

    def step(self):
        scaled = self.usual("{} * c", "{}", "{} * 2.0", "-({}) / 0.5", "{} * c * -1.0", "clip({}, 5.0) * c")
        high = self.usual("s.max(axis=1, keepdims=True)", "s.max(axis=1)[:, None]", "s.T.max(axis=0)[:, None]")
        safe = self.usual("new", "rd.where(new == -inf, 0.0, new)", "rd.maximum(new, -1e20)")
        power = self.usual("rd.exp2({} - safe)", "rd.exp2(({} - safe) * 2.0)", "rd.exp2({} * 2.0 - safe * 2.0)")
        summed = self.usual("p", "p", "p.astype(half).astype(rd.float32)")
        kept = self.usual("p", "p", f"rd.where({self.mask()}, p, 0.0)")
        scores = f"s = {self.masked(scaled.format(self.scores()))}"
        if self.often(0.15):  # each step's weights come from its own maximum
            return [
                scores,
                f"high = {high}",
                "p, new = rd.exp2(s - high), rd.maximum(top, high)",
                "shrink, share = rd.exp2(top - new), rd.exp2(high - new)",
                "total = total * shrink + share * p.sum(axis=1, keepdims=True)",
                f"acc = acc * shrink + share * ({kept}.astype(half) @ {self.right('N', 'C')})",
                "top = new",
            ]
        return [
            scores,
            f"new = rd.maximum(top, {high})",
            f"safe = {safe}",
            f"p, shrink = {power.format('s')}, {power.format('top')}",
            f"total = total * shrink + {summed}.sum(axis=1, keepdims=True)",
            f"acc = acc * shrink + {kept}.astype(half) @ {self.right('N', 'C')}",
            "top = new",
        ]

    def result(self):
        return self.usual("acc / total", "acc * (1 / total)", "(acc.T / total.T).T", super().result())


class MaskedWriter(LoopWriter):
    """Attention without a softmax, where a mask gives zeros."""

    def step(self):
        mask, scores = self.mask(), f"clip({self.scores()})"
        masked = self.pick([f"rd.where({mask}, {scores}, 0.0)", f"{scores} * {mask}", f"rd.where({mask}, {scores}, c)"])
        return [
            f"s = {masked}",
            f"acc {self.pick(['+=', '+=', '-=', '= acc * last +'])} s.astype(half) @ {self.right('N', 'C')}",
            f"total {self.pick(['+=', '= total * c +'])} s.sum(axis=1, keepdims=True)",
        ]

    def aside(self):
        line = super().aside()
        return line.replace("last = ", "last = clip(") + ", 1.0)" if line.startswith("last") else line


class ScaledWriter(LoopWriter):
    """A sum of products, each of which has scales of its own, or operands that need preparing."""

    EXTENTS = *LoopWriter.EXTENTS[:3], [32, 32, 64, 128, 16]

    def product(self):
        if self.often(0.3) and self.sizes["N"] > 16:
            left = self.usual("tile(eighths, first, t, R, N)", "tile(eighths, t, first, N, R).T")
            left = self.usual(left, left, f"rd.where(j < n, {left}, 0).astype(eighths.dtype)")
            return f"{left} @ tile(eighths, 16, t, C, N).T"
        left = self.usual(
            "tile(a, first, t, R, N)",
            f"rd.where({self.mask()}, tile(a, first, t, R, N), 0)",
            self.gathered("a", "R", "t", "N"),
            self.weights("R", "N"),
        )
        return f"{left} @ {self.right('N', 'C')}"

    def step(self):
        scales = [
            "scales[item, t // N]",
            "tile(scales, first, t // N, R, 1)",
            "scales[t // N, rd.span(first, R)][:, None]",
            "scales[t // N, rd.span(0, C)]",
            "scales[t // N, rd.arange(C) // 32]",
            "scales[table[t // N], count]",
        ]
        factors = "".join(f" * {scale}" for scale in self.chance.sample(scales, self.pick([0, 1, 1, 1, 2])))
        return [f"s = {self.product()}", f"acc {self.usual('+=', '-=', '= acc * c +')} s{factors}"]

    def aside(self):
        return "count += 1" if self.often(0.6) else super().aside()

    def schedule(self):
        return super().schedule() | ({"unroll": self.pick([2, 3, 4, 8])} if self.often(0.6) else {})


class RecurrenceWriter(LoopWriter):
    """A chunked recurrence, whose gates are summed. Its state is `state`, and its chunks have R rows."""

    EXTENTS = [64], [64, 64, 128, 32], [64, 64, 32, 128], [64]

    def step(self):
        self.before.append("state = rd.zeros((K, C))")
        gates = self.usual("scales[rd.span(t, N), item].cumsum(0)", "scales[item, rd.span(t, N)].cumsum(0)")
        end = self.usual("g[-1]", "g[0]", "g.max()", "g.sum()", "g[-1] * last")
        decay = self.usual("clip(last, 1.0)", "clip(tile(scales, t, 0, N, K).cumsum(0)[-1], 1.0)[:, None]")
        keys = self.usual("tile(a, t, 8, N, K)", "(tile(a, t, 8, N, K) * clip(last - g)[:, None]).astype(half)")
        values = self.right("N", "C")
        if self.often(0.4):  # as in the delta rule, work that can run ahead leads to a larger product
            values = f"clip(clip(tile(a, t, 8, N, K) @ tile(a, t, 8, N, K).T).astype(half) @ {values}).astype(half)"
        return [
            f"g = {gates}",
            f"last = clip({end})",
            f"q, k, v = tile(a, t + first, 0, N, K), {keys}, {values}",
            "s = rd.where(rd.arange(N)[:, None] >= rd.arange(N), clip(q @ k.T) * clip(g[:, None] - g), 0.0)",
            "y = s.astype(half) @ v + (q @ clip(state).astype(half)) * clip(g)[:, None]",
            self.usual("log[item, t // N, :, rd.span(0, C)] = y", "acc += y"),
            f"state = state * {decay} + k.T @ v",
        ]


class BackwardWriter(LoopWriter):
    """As attention's backward pass: two running sums, and a product that needs the rows of all the warp groups."""

    EXTENTS = [128, 128, 128, 64], [64], [64, 64, 32], [64, 64, 32]
    CHOICES = *LoopWriter.CHOICES, "lag", "lead", "keep_order"

    def step(self):
        self.before += ["keys, values = tile(a, first, 0, R, K), tile(b, first, 0, R, C)", "second = rd.zeros((R, K))"]
        shares = self.usual(
            "(rd.span(t, N), rd.span(0, K)), ds.T @ keys", "(rd.span(0, K), rd.span(t, N)), keys.T @ ds"
        )
        sums = [f"rd.atomic_add(sums, {shares})", "second += ds @ q", "acc += s.astype(half) @ do"]
        self.chance.shuffle(sums)
        return [
            f"q, do = {self.usual('tile(a, t, 8, N, K)', self.right('N', 'K'))}, {self.right('N', 'C')}",
            f"s = rd.where({self.mask()}, clip(keys @ q.T - scales[item, rd.span(t, N)]), 0.0)",
            "ds = (s * clip(values @ do.T)).astype(half)",
            *sums,
        ]

    def result(self):
        return f"{super().result()} + second.sum(axis=1, keepdims=True)"


def _spoil(chance, array):
    """Makes a few elements infinite or NaN."""
    for _ in range(chance.choice([1, 3])):
        array[chance.randrange(ROWS), chance.randrange(64)] = chance.choice([np.inf, -np.inf, np.nan])


def draw(chance):
    """The text of a kernel `f`, and arguments and a schedule for it."""
    kinds = SoftmaxWriter, SoftmaxWriter, MaskedWriter, ScaledWriter, ScaledWriter, RecurrenceWriter, BackwardWriter
    writer = chance.choice(kinds)(chance)
    rows, columns, items = writer.sizes["R"], writer.sizes["C"], chance.choice([1, 3, 4])
    half = chance.choice([rd.bfloat16, rd.bfloat16, rd.float16])
    a, b = (small(ROWS, 328, dtype=half, seed=seed, most=1) for seed in range(2))
    if chance.random() < 0.2:
        _spoil(chance, chance.choice([a, b]))
    bytes_ = small(ROWS, 272, dtype=np.int32, most=128).astype(chance.choice([rd.int8, rd.uint8]))
    eighths, scales = small(272, 208, dtype=rd.float8_e4m3, most=1), small(ROWS, 264, dtype=rd.float32)
    table = np.array([chance.randrange(4) for _ in range(8)], np.int32)
    outputs = blank(items, rows, columns), blank(items, 3, rows), blank(items, 4, rows, 256), blank(ROWS, 72)
    scalars = chance.choice([0, 50, 128, 200, 200, 330]), chance.choice([-70, 0, 0, 64, 100, 2**31 - 1])
    arguments = [a, b, bytes_, eighths, scales, table, *outputs, *scalars, chance.choice([1.0, 1.0, -1.0, 2.0, 0.0])]
    return writer.source(), arguments, writer.schedule()
