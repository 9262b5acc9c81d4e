"""Lines of C or C++ that point at the user's source, and literals and names that are safe in them."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from raddle.errors import Position
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Value
from raddle.ir.types import FLOATS, DType, boolean, int64, uint32

_INDENT = "  "
_SUFFIXES = {int64: "ll", uint32: "u"}  # of literals; any other integer is held as an `int`
# The bytes that stand for themselves in a string: printable ASCII, less what ends it or starts an escape or a trigraph.
_PLAIN_BYTES = frozenset(range(ord(" "), ord("~") + 1)) - frozenset(b'"\\?')


def c_literal(number: float, dtype: DType) -> str:
    """A number as a literal of this type. A negative one is in parentheses, so that it can follow any operator."""
    if dtype == boolean:
        return "true" if number else "false"
    text = _float_literal(number) if dtype in FLOATS else _integer_literal(int(number), dtype)
    return f"({text})" if text.startswith("-") else text


def _integer_literal(number: int, dtype: DType) -> str:
    """A literal of an integer. C reads a minus sign as an operator, so the least of a type has to be a difference."""
    suffix = _SUFFIXES.get(dtype, "")
    least = -(2**63) if dtype == int64 else -(2**31)
    return f"{number + 1}{suffix} - 1" if number == least else f"{number}{suffix}"


def _float_literal(number: float) -> str:
    """A literal of type `float`, with enough digits to be exact. Each target defines `INF` and `NOT_A_NUMBER`."""
    if math.isnan(number):
        return "NOT_A_NUMBER"
    if math.isinf(number):
        return "INF" if number > 0 else "-INF"
    digits = f"{float(number):.9g}"
    looks_like_a_float = "." in digits or "e" in digits
    return f"{digits}f" if looks_like_a_float else f"{digits}.f"


def c_string(text: str) -> str:
    """A string literal of any text, in ASCII."""
    characters = [chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:03o}" for byte in text.encode(errors="replace")]
    return '"' + "".join(characters) + '"'


def c_name(name: str) -> str:
    """An identifier that resembles a user's name. It starts with a letter, and may be a keyword."""
    in_ascii = re.sub(r"[^A-Za-z0-9]+", "_", name)
    return in_ascii.lstrip("_0123456789").rstrip("_") or "t"


class Text:
    """The lines that have been written so far, and the names that they use.

    Set `position` before writing an op's lines. The C compiler's messages and line tables then name the user's line.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1  # of indentation
        self.position: Position | None = None
        self.names: dict[Value, str] = {}  # values that share a variable have the same name
        self._announced: Position | None = None  # by the latest `#line`
        self._labels: dict[Buffer | Channel, str] = {}
        self._uses: Counter[str] = Counter()  # of each stem, by `fresh`

    def line(self, text: str) -> None:
        """Writes one line, after a `#line` directive if the position has changed."""
        if self.position and self.position != self._announced:
            self._announce(self.position)
        self.lines.append(_INDENT * self.depth + text)

    def _announce(self, position: Position) -> None:
        """Writes a `#line` directive. It names the file only if that has changed."""
        directive = f"#line {position.line}"
        if self._announced is None or self._announced.file != position.file:
            directive += f" {c_string(position.file)}"
        self.lines.append(directive)
        self._announced = position

    def statements(self, statements: list[str]) -> None:
        """Writes these statements on one line, or nothing if there are none."""
        if statements:
            self.line(" ".join(statements))

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        """Puts what is written meanwhile in braces, between a head and a tail. Either may be empty."""
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.lines.append(_INDENT * self.depth + "}" + tail)

    def fresh(self, name: str) -> str:
        """A new identifier: the name and a number.

        The number keeps users' names apart from each other, from keywords and from the prelude's.
        """
        stem = c_name(name)
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem]}"

    def name(self, value: Value) -> str:
        """The expression that stands for a value: its literal, or its variable, which is named when first asked for."""
        if value.literal is not None:
            return c_literal(value.literal, value.dtype)
        if value not in self.names:
            self.names[value] = self.fresh(value.name)
        return self.names[value]

    def label(self, thing: Buffer | Channel) -> str:
        """The identifier of a buffer or a channel, from which the names of its variables are made."""
        if thing not in self._labels:
            self._labels[thing] = self.fresh(thing.name)
        return self._labels[thing]
