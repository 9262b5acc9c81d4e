"""Random kernels. Their values are small integers, so any order of summation gives the same bits."""

import numpy as np
from support import blank, small

import raddle as rd

TILES = ["x", "y", "acc"]
HEAD = """
def clip(x):
    return rd.minimum(rd.maximum(x, -4.0), 4.0)

def f(a, b, narrow, table, memory, out, edges, sums, log, n, *, R={0}, C={1}, K={2}):
    for item in rd.parallel(out.shape[0]):
        def tile(array, row, column, rows, columns):
            return array[rd.span(row, rows), rd.span(column, columns)]
        x, y, acc = rd.zeros((R, C)), rd.full((R, C), 1.0), rd.zeros((R, C))
        row, column, s = rd.zeros((R, 1)), rd.full((1, C), 2.0), item
        fixed, held = tile(a, item * 8, 0, R, K), tile(b, 0, item * 8, K, C)
"""


class Writer:
    EXTENTS = [64, 64, 128, 16, 40], [64, 64, 16, 24], [16, 32, 64, 24]  # of R, C and K
    ROLES = [], [], ["p"], ["p", "q"], ["p", "q", "math"]

    def __init__(self, chance, adds):
        self.chance, self.pick, self.adds = chance, chance.choice, adds
        self.sizes = [self.pick(extents) for extents in self.EXTENTS]
        self.roles = self.pick(self.ROLES)
        self.indices, self.budget = [], chance.randint(2, 10)

    def scalar(self):
        return self.pick(
            [*self.indices, *self.indices, "item", "s", "1", f"table[{self.pick(['item', *self.indices])}]"]
        )

    def load(self, rows, columns):
        array, step = self.pick(["a", "b"]), self.pick([8, 8, 8, 16, 1])
        at = f"{self.scalar()} * 5 - 3, {self.scalar()} * {step}"
        if self.chance.random() < 0.3:
            return f"tile({array}, {at}, {columns}, {rows}).T"
        return f"tile({array}, {at}, {rows}, {columns})"

    def widened(self, rows, columns):
        scale = self.pick(["1", f"b[{self.scalar()}, rd.span(8, {columns})]", f"tile(a, 3, 0, {rows}, 1)"])
        return f"(tile(narrow, {self.scalar()}, {self.scalar()} * 16, {rows}, {columns}) * {scale}).astype(rd.bfloat16)"

    def gathered(self, rows, columns):
        return f"a[table[rd.arange({rows})[:, None] % 9] * 60 - 1, rd.arange({columns}) + {self.scalar()}]"

    def stored(self):
        return f"memory[item, rd.span({self.scalar()} % 2 * 8, R), :]"

    def blocks(self):
        down, across = (self.pick([1, 3, 8, 16, 24]) for _ in range(2))
        return f"rd.arange(R)[:, None] // {down} <= rd.arange(C) // {across}"

    def clipped(self, rows, columns):
        return f"a[rd.span(max({self.scalar()}, 0) * 7, {rows}, {self.scalar()} * 19), rd.span(8, {columns})]"

    def product(self):
        half = f"clip({self.pick(TILES)}).astype(rd.bfloat16)"
        return self.pick(
            [
                f"{self.load('R', 'K')} @ {self.load('K', 'C')}",
                f"{self.load('R', 'K')} @ {self.load('K', 'C')}",
                f"fixed @ {self.load('K', 'C')}",
                f"{self.clipped('R', 'K')} @ {self.clipped('K', 'C')}",
                f"{self.load('R', 'K')} @ held",
                f"{half} @ {self.load('C', 'C')}",
                f"{self.load('R', 'R')} @ {half}",
                f"({self.load('R', 'K')} * 2) @ {self.load('K', 'C')}",
                f"({self.load('R', 'K')} * clip(row).astype(rd.bfloat16)) @ -{self.load('K', 'C')}",
                f"{self.load('R', 'R')} @ {self.stored()}",
                f"{self.load('R', 'K')} @ {self.widened('K', 'C')}",
                f"{self.widened('R', 'K')} @ {self.load('K', 'C')}",
                f"{self.gathered('R', 'K')} @ {self.load('K', 'C')}",
            ]
        )

    def simple(self):
        t, u, v = (self.pick(TILES) for _ in range(3))
        other = self.pick([v, v, "row", "column", self.scalar(), self.load("R", "C")])
        return self.pick(
            [
                f"acc += {self.product()}",
                f"acc += {self.product()}",
                f"acc += {self.product()} + {self.product()}",
                f"{t} = {u} + {self.product()} + {self.product()}",
                f"acc = clip(acc) * clip(row) + {self.product()}",
                f"{t} = {self.product()}",
                f"{t} = clip({u} + {self.product()})",
                f"{t} = clip({u}) {self.pick('+-*')} clip({other} * 1.0)",
                f"{t} = rd.where(rd.arange(C) < {self.scalar()} * 9, {u}, {other})",
                f"{t} = {self.load('R', 'C')}.astype(rd.float32)",
                f"{t} = {u}.T" if self.sizes[0] == self.sizes[1] else f"{t} = -{u}",
                "x, y = y, x",
                "fixed = -fixed",
                f"held = {self.load('K', 'C')}",
                f"x, y = {self.product()}, x",
                f"row = row + clip({u}).sum(axis=1, keepdims=True)",
                f"row = {u}.max(axis=1, keepdims=True)",
                f"column = clip({u}).{self.pick(['sum', 'min'])}(axis=0, keepdims=True)",
                f"s = int(clip({u}).sum()) % 4",
                f"row, column = {u}[:, 3:4], clip({v})[-1:].cumsum(axis=1)",
                f"{t} = clip({u}).cumsum(axis={self.pick('01')})",
                f"column = clip(b[{self.scalar()}, rd.span(8, C)].cumsum())[None, :]",
                f"{t} = ({self.load('R', 'C')} * clip({u}).astype(rd.bfloat16)).astype(rd.float32)",
                f"{t} = rd.where({self.blocks()}, clip({u}).astype(rd.bfloat16), 1.0).astype(rd.float32)",
                f"s = (s + {self.scalar()}) % 3",
                f"{self.stored()} = clip({u})",
                f"{t} = {self.stored()}.astype(rd.float32)",
                *[f"rd.atomic_add(sums, (rd.span({self.scalar()} * 5 - 3, R), rd.span(8, C)), clip({u}))"] * self.adds,
                f"{t} = {self.gathered('R', 'C')} * 1.0 + clip({u})",
                f"row = row + table[int({self.scalar()}) + clip(row).astype(rd.int32)]",
            ]
        )

    def block(self, depth, length):
        lines = []
        for _ in range(length):
            self.budget -= 1
            kind = self.chance.random() if depth < 3 and self.budget > 0 else 1
            if kind < (0.6 if depth == 0 else 0.15):
                index, stop = f"i{len(self.indices)}", self.pick(["n", "n", f"{self.scalar()} + 1", self.scalar(), "3"])
                lines += [f"for {index} in range({self.pick([stop, stop, f'{stop}, 0, -1', f'0, {stop}, 2'])}):"]
                self.indices.append(index)
                lines += self.indented(depth + 1)
                self.indices.pop()
            elif kind < (0.7 if depth == 0 else 0.3):
                lines += [f"if {self.scalar()} {self.pick(['> 1', '% 2 == 0'])}:", *self.indented(depth + 1)]
                lines += ["else:", *self.indented(depth + 1)] if self.chance.random() < 0.4 else []
            elif kind < 0.8 and self.roles:
                lines += [f"with rd.role({self.pick(self.roles)!r}):", *self.indented(depth)]
            elif self.roles and self.chance.random() < 0.5:
                lines.append(f"with rd.role({self.pick(self.roles)!r}): {self.simple()}")
            else:
                lines.append(self.simple())
        return lines

    def indented(self, depth):
        return [f"    {line}" for line in self.block(depth, self.chance.randint(1, 3))]

    def source(self):
        ends = ["out[item, 0, :, :] = acc + x", "out[item, 1, :, :] = y * column", "edges[item, :] = (row + s)[:, 0]"]
        lines = self.block(0, self.chance.randint(1, 3)) + [
            x for x in ends if x is ends[0] or self.chance.random() < 0.6
        ]
        lines = ["fixed = fixed * 2"] * (self.chance.random() < 0.3) + lines
        return HEAD.format(*self.sizes) + "".join(f"        {line}\n" for line in lines)


class WideWriter(Writer):
    """Also writes tiles of odd extents, stores that touch an element again, and more forms of atomic add."""

    EXTENTS = [128, 128, 128, 64, 64, 192, 100, 72, 65, 33, 7], [64, 64, 64, 128, 72, 33, 8, 5], [64, 16, 72, 72, 33, 7]
    ROLES = [], [], [], ["p"], ["p", "q"], ["p", "storer", "math"], ["ahead", "converter"]

    def result(self):
        """An R x C tile of fp32. A product's result can leave by TMA."""
        return self.pick([self.product(), self.product(), self.pick(TILES), f"clip({self.pick(TILES)})"])

    def store(self):
        step, half = self.pick(self.indices[-1:] or ["0", "1"]), self.pick("01")
        shifted = f"rd.span({self.scalar()} - 1, R), rd.span({self.scalar()} * {self.pick('18')}, C)"
        return self.pick(
            [
                f"out[item, {half}, :, :] = {self.result()}",
                f"out[item, {half}, :, :] = {self.result()}",
                f"out[item, {self.scalar()} % 2, {shifted}] = {self.result()}",
                f"out[item, {half}, rd.span(0, C), rd.span(0, R)] = ({self.result()}).T",
                f"out[item, {half}, :, :] = clip(out[item, {self.pick('01')}, :, :] * 1.0) + {self.result()}",
                f"log[item, {step}, :, :] = {self.result()}",
                f"log[item, {step}, :, :] = {self.result()}",
                f"log[item, {step}, rd.span(0, R, {self.scalar()} * 19), :] = {self.result()}",
                f"log[item, 0, rd.span({step} * {self.pick(['R', '8'])}, R), :] = {self.result()}",
                f"{self.stored()} = clip({self.result()})",
                "edges[item, :] = row[:, 0]",
                f"edges[item, {self.scalar()}] = {self.scalar()}",
                f"s = int(edges[item, {self.scalar()}]) % 4",
            ]
        )

    def add(self):
        """What it adds is small, so the sums are exact in any order."""
        down, across = f"{self.scalar()} * {self.pick(['5 - 3', '8'])}", self.pick(["0", "8", self.scalar()])
        tile = self.pick([self.product(), self.product(), f"clip({self.pick(TILES)})"])
        index, added = self.pick(
            [
                (f"rd.span({down}, R), rd.span({across}, C)", tile),
                (f"rd.span({down}, R), rd.span({across}, C)", tile),
                (f"rd.span({down}, R, {self.scalar()} * 19), rd.span({across}, C)", tile),
                (f"rd.span({down}, C), rd.span({across}, R)", f"({tile}).T"),
                (f"rd.span({down}, R), {across}", "clip(row)[:, 0]"),
                (f"rd.span({down}, 1), rd.span({across}, C)", "clip(column)"),
                (f"{down}, {across}", "1.0"),
            ]
        )
        return f"rd.atomic_add(sums, ({index}), {added})"

    def simple(self):
        kind = self.chance.random()
        if kind < 0.3:
            return self.store()
        return self.add() if kind < 0.45 and self.adds else super().simple()

    def nest(self):
        """Two loops with only scalars between them, which can become one. The inner may carry an index of its own."""
        outer, inner, own = (f"i{len(self.indices) + i}" for i in range(3))
        lines = [f"for {outer} in range({self.pick(['n', '3'])}):"]
        self.indices.append(outer)
        lines += [f"    {own} = {self.scalar()}", f"    for {inner} in range({self.pick(['n', self.scalar()])}):"]
        self.indices += [inner, own]
        steps = [f"acc += {self.product()}", self.simple(), f"{own} = ({own} + 1) % 3"]
        del self.indices[-3:]
        return lines + [f"        {line}" for line in steps]

    def block(self, depth, length):
        lines = super().block(depth, length + (self.chance.random() < 0.3))
        if depth == 0 and self.chance.random() < 0.15:
            lines += [f"s = int(clip({self.pick(TILES)}).sum()) % 4"] * self.pick([0, 1]) + self.nest()
        return lines


class TransposedWriter(WideWriter):
    """Writes products that the source or the compiler transposes, so that a tile's rows go across a thread's array."""

    EXTENTS = [64, 64, 128, 16, 40, 33], [64, 64, 64, 128], [32, 64, 64, 16, 24]

    def __init__(self, chance, adds):
        super().__init__(chance, adds)
        self.transposes_in_source = chance.random() < 0.4

    def product(self):
        half = f"clip({self.pick(TILES)}).astype(rd.bfloat16)"
        if self.transposes_in_source:
            return self.pick(
                [
                    f"({self.load('C', 'K')} @ {self.load('K', 'R')}).T",
                    f"({self.widened('C', 'K')} @ {self.load('K', 'R')}).T",
                    f"({half}.T @ {self.load('R', 'R')}).T",
                ]
            )
        return self.pick(  # only the right operand is computed, so the compiler swaps the two
            [
                f"{self.load('R', 'K')} @ {self.widened('K', 'C')}",
                f"{self.load('R', 'K')} @ {self.widened('C', 'K')}.T",
                f"{self.clipped('R', 'K')} @ {self.gathered('K', 'C')}",
                f"{self.load('R', 'R')} @ {half}",
            ]
        )

    def scaled_sum(self):
        """A loop that scales its sum by factors which are all 1, but for those of one row or one column."""
        index = f"i{len(self.indices)}"
        counter = self.pick(["rd.arange(R)[:, None]", "rd.arange(R)[:, None]", "rd.arange(C)"])
        factors = f"rd.where({counter} == {index} * 9, -1.0, 1.0)"
        return [f"for {index} in range(3):", f"    acc = acc * {factors} + {self.product()}"]

    def block(self, depth, length):
        lines = super().block(depth, length)
        if depth == 0 and self.chance.random() < 0.5:
            lines += self.scaled_sum()
        return lines


class GatheringWriter(WideWriter):
    """Writes products of gathered rows, most of which the gatherer can fetch, and other gathers of neighbours."""

    def row_numbers(self, count):
        ramp = f"rd.arange({count})"
        return self.pick(
            [
                f"table[{ramp} % 9] * 60 - 1",
                f"table[rd.span({self.scalar()}, {count})] * 7 + {ramp}",
                f"({ramp} + {self.scalar()}) // 3 * 5 - 4",
                f"narrow[{self.scalar()}, rd.span(3, {count})].astype(rd.int32) * 9 + {ramp}",
                f"{ramp} * 2 + {self.scalar()}",
            ]
        )

    def gathered(self, rows, columns):
        array, start = self.pick("aab"), f"{self.scalar()} * {self.pick([8, 16, 56, 1])} - {self.pick([0, 8])}"
        numbers, along = f"({self.row_numbers(rows)})", f"({start} + rd.arange({columns}))"
        return self.pick(
            [
                f"{array}[{numbers}, rd.span({start}, {columns})]",
                f"{array}[{numbers}, rd.span({start}, {columns}, {self.scalar()} * 19)]",
                f"{array}[{self.row_numbers(columns)}, rd.span({start}, {rows})].T",
                f"{array}[{numbers}[:, None], {numbers}[:, None] % 3 * 8 + {along}]",
                f"{array}[{numbers}[:, None], {along} {self.pick(['// 2', '^ 1', '% 16', '* 2'])}]",
                f"{array}[{numbers}[:, None] + {along} // 24, {along} % {array}.shape[1]]",
                f"rd.where({numbers}[:, None] % 3 > 0, {array}[{numbers}[:, None], {along}], 0)",
                f"{array}[rd.span({self.scalar()} * 5 - 3, {rows}, 50), rd.span({start}, {columns}, 77)]",
            ]
        )

    def load(self, rows, columns):
        return self.gathered(rows, columns) if self.chance.random() < 0.6 else super().load(rows, columns)


def draw(chance, adds=False, wide=False, transposed=False, gathering=False, written_by=None):
    """The text of a kernel `f`, and arguments and options for it. Only Hopper has atomic `adds`."""
    if written_by:
        writer = written_by(chance, adds)
    elif gathering:
        writer = GatheringWriter(chance, adds)
    elif transposed:
        writer = TransposedWriter(chance, adds)
    elif wide:
        writer = WideWriter(chance, adds)
    else:
        writer = Writer(chance, adds)
    (rows, columns, _), items = writer.sizes, chance.choice([1, 3, 5])
    a, b = small(150, 136, most=1), small(136, chance.choice([152, 152, 149]), seed=1, most=1)
    table = np.array([chance.randrange(4) for _ in range(8)], np.int32)
    out = blank(items, 2, rows, columns, dtype=chance.choice([rd.float32, rd.bfloat16]))
    memory, b = small(items, rows + 8, columns), b.T if chance.random() < 0.3 else b
    narrow = small(140, 192, most=1, dtype=chance.choice([rd.int8, rd.float8_e4m3]))
    edges, sums = blank(items, rows), blank(rows + 3, 64)
    log = blank(items, 5, rows, columns, dtype=rd.bfloat16)
    arguments = [a, b, narrow, table, memory, out, edges, sums, log, chance.choice([0, 1, 2, 3, 5, 7])]
    return writer.source(), arguments, {"machine": rd.machine("h100").replace(multiprocessors=chance.choice([2, 132]))}
