"""Writes random kernels of nested loops, branches and jumps, which also run as plain Python.

Every loop ends, every index is inside its array, and all values are small integers, so results must match exactly.
"""

import random

_DEEPEST = 3
_HEAD = """def f(a, b, digits, out, counts, n):
    for item in rd.parallel(2):
        rows = rd.span(item * 64, 64)
        acc = rd.zeros((64, 64))
        s, t = item, n
"""
_TAIL = """        out[rows, :] = acc
        counts[item, 0], counts[item, 1] = s, t
"""


def random_source(seed, products):
    """The text of a kernel. `a` is 128 by 256, `b` is 256 by 64, `digits` has 8, and `counts` is 2 by 8."""
    lines = _Writer(random.Random(seed), products).block(0, ["n", "item"], in_loop=False)
    return _HEAD + "".join(f"        {line}\n" for line in lines) + _TAIL


def _indented(lines):
    return [f"    {line}" for line in lines]


class _Writer:
    def __init__(self, chance, products):
        self.chance, self.products = chance, products
        self.loops = 0

    def scalar(self, names):
        name = self.chance.choice([*names, "s", "t"])
        return self.chance.choice([name, f"{name} + {self.chance.randrange(4)}", f"digits[{name} % 8]"])

    def condition(self, names):
        x, y = self.scalar(names), self.scalar(names)
        on_tile = f"acc.max() > {self.chance.choice([1, 4, 40, 70])}"
        return self.chance.choice([f"({x}) % 2", f"{x} < {y}", f"{x} > 2 and {y} != 3", f"not ({x}) % 3", on_tile])

    def work(self, names):
        x = self.scalar(names)
        at = f"rd.span(({x}) % 4 * 64, 64)"
        tile = f"a[rows, {at}] @ b[{at}, :]" if self.products else f"a[rows, {at}]"
        choices = [
            f"s = (s * 3 + {x}) % 101",
            f"t = (t + {x}) % 7",
            f"counts[item, 2 + ({x}) % 6] = s",
            f"acc += {tile}",
            f"acc += {tile}",
            f"acc = rd.where(acc > 9, acc - 9, acc) + {tile}",
            "out[rows, :] = out[rows, :] + 1\nacc = acc + (out[rows, :] > 77)",
            "t = int(acc.max()) % 7",
        ]
        return self.chance.choice(choices).splitlines()

    def block(self, depth, names, in_loop):
        lines = [] if depth else self.loop(depth, names, in_loop)
        for _ in range(self.chance.randint(1, 3)):
            roll = self.chance.random()
            if roll < 0.25 and depth < _DEEPEST and self.loops < 4:
                lines += self.loop(depth, names, in_loop)
            elif roll < 0.4 and depth < _DEEPEST:
                lines += [f"if {self.condition(names)}:", *_indented(self.block(depth + 1, names, in_loop))]
                lines += self.otherwise(depth, names, in_loop)
            elif roll < 0.65 and in_loop:
                last_words = self.work(names) if self.chance.random() < 0.3 else []
                jump = self.chance.choice(["break", "continue"])
                lines += [f"if {self.condition(names)}:", *_indented([*last_words, jump]), *self.work(names)]
            else:
                lines += self.work(names)
        return lines

    def otherwise(self, depth, names, in_loop):
        return ["else:", *_indented(self.block(depth + 1, names, in_loop))] if self.chance.random() < 0.3 else []

    def loop(self, depth, names, in_loop):
        self.loops += 1
        k, bound = f"k{self.loops}", self.chance.choice(["n", "digits[item]", "t % 4", "3"])
        heads = [
            f"for {k} in range({bound}):",
            f"for {k} in range({bound}, -1, -2):",
            f"for {k} in range(0, 5, t % 3 + 1):",
            f"for {k} in (2, 5):",
            f"{k} = 0\nwhile {k} < {bound}:\n    {k} += 1",
            f"{k} = {bound}\nwhile {k} >= 0:\n    {k} -= n % 2 + 1",
            f"{k} = 0\nwhile {k} < 3 and ({self.condition(names)}):\n    {k} += 1",
            f"{k} = 0\nwhile True:\n    {k} += 1\n    if {k} > {bound}:\n        break",
        ]
        if depth == _DEEPEST - 1:  # Python runs this one, so it multiplies the code
            heads.append(f"{k} = 0\nwhile {k} < 5:\n    {k} += 1")
        lines = self.chance.choice(heads).splitlines()
        lines += _indented(self.block(depth + 1, [*names, k], in_loop=True))
        return lines + self.otherwise(depth, names, in_loop)
