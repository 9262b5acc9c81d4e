"""Lines of C or C++ that point at the user's source, and names that are safe in them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raddle.errors import Position
from raddle.ir.core import Buffer, Channel, Op, Value
from raddle.ir.types import FLOATS, DType, boolean


def c_literal(number: float, dtype: DType) -> str:
    if dtype == boolean:
        return "true" if number else "false"
    if dtype not in FLOATS:
        text = "-2147483647 - 1" if int(number) == -(2**31) else str(int(number))
    elif math.isfinite(number):
        text = f"{float(number):.9g}"
        text += "f" if "." in text or "e" in text else ".f"
    else:
        text = "NOT_A_NUMBER" if math.isnan(number) else "INF" if number > 0 else "-INF"
    return f"({text})" if text.startswith("-") else text


def c_string(text: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return f'"{"".join(plain)}"'


def c_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).lstrip("_0123456789").rstrip("_") or "t"


def for_head(loop: Op, name: Callable[[Value], str], may_wrap: bool) -> str:
    """If the index `may_wrap` past 32 bits as it steps beyond the end, the distance to go decides."""
    step, index, (start, stop) = loop.attrs["step"], name(loop.body.params[0]), map(name, loop.args[:2])
    low, high = (index, stop) if step > 0 else (stop, index)
    if not may_wrap:
        return f"for (int {index} = {start}; {index} {'<' if step > 0 else '>'} {stop}; {index} += {step})"
    more = f"(unsigned){high} - (unsigned){low} > {abs(step)}u"
    return f"for (int {index} = {start}; {low} < {high}; {index} = {more} ? {index} + {step} : {stop})"


class Text:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.position: Position | None = None
        self.counted: Position | None = None  # the line that the compiler believes comes next
        self.labels: dict[Buffer | Channel, str] = {}
        self.taken: Counter[str] = Counter()

    def line(self, text: str) -> None:
        if self.position and self.position != self.counted:
            same_file = self.counted and self.counted.file == self.position.file
            self.lines.append(f"#line {self.position.line}" + ("" if same_file else f" {c_string(self.position.file)}"))
            self.counted = self.position
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.lines.append("  " * self.depth + "}")

    def fresh(self, name: str) -> str:
        """The number keeps users' names apart from each other, from keywords and from the prelude's."""
        name = c_name(name)
        self.taken[name] += 1
        return f"{name}_{self.taken[name]}"

    def label(self, thing: Buffer | Channel) -> str:
        if thing not in self.labels:
            self.labels[thing] = self.fresh(thing.name)
        return self.labels[thing]
