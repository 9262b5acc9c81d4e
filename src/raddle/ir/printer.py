"""Programs as text, as `plan.ir()` shows them.

    kernel f(x: float32[4], %n: int32)
      %t: float32[4] = load x[4] 0
      %t.1: float32[4] = for step=1 0, %n, %t
      with %i: int32, %t.2: float32[4]
        %t.3: float32[4] = mul %t.2, %t.2
        yield %t.3
      store x[4] %t.1, 0

A line has an op's results, its kind, `@` and its role if it has one, its attributes, and then its operands.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from raddle.ir.arrays import Array, Window
from raddle.ir.attributes import Note, Repeat
from raddle.ir.channels import Buffer, Channel
from raddle.ir.core import Block, Op, Program, Value
from raddle.ir.roles import Role

_SHOWN_OFFSETS = 4  # of each table of a `take`
_INDENT = "  "
_UNSHOWN = ("site", "block_size")  # attributes that follow from the program's structure or from the target


def show(program: Program) -> str:
    """The text of a program."""
    printer = _Printer()
    return "\n".join([printer.heading(program), *printer.block(program.body, _INDENT)])


class _Printer:
    """Makes the lines of one program, and gives each of its values a name of its own."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()  # for each of the user's names, how many values have had it

    def heading(self, program: Program) -> str:
        """The line with the kernel's name and parameters."""
        parameters = {array.index: f"{array.name}: {array.dtype}[{self.used(array.sizes)}]" for array in program.arrays}
        for index, scalar in program.scalars.items():
            parameters[index] = self.declared([scalar])
        return f"kernel {program.name}({', '.join(parameters[index] for index in sorted(parameters))})"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        """The lines of a block's ops, and one for what it yields."""
        for op in block.ops:
            yield from self.op(op, indent)
        if block.yields:
            yield f"{indent}yield {self.used(block.yields)}"

    def op(self, op: Op, indent: str) -> Iterator[str]:
        """The line of an op, and those of its blocks."""
        words = [f"{op.kind}@{op.role.name}" if op.role else op.kind]
        words += [_attribute(key, item) for key, item in op.attrs.items() if key not in _UNSHOWN]
        if op.args:
            words.append(self.used(op.args))
        if op.results:
            words.insert(0, f"{self.declared(op.results)} =")
        yield indent + " ".join(words)
        rows = op.attrs["window"].rows if "window" in op.attrs else None
        if rows and rows.block.ops:
            yield f"{indent}with {self.declared(rows.block.params)}"
            yield from self.block(rows.block, indent + _INDENT)
        for index, block in enumerate(op.blocks):
            if index > 0:
                yield f"{indent}else"
            elif block.params:
                yield f"{indent}with {self.declared(block.params)}"
            yield from self.block(block, indent + _INDENT)

    def used(self, values: Iterable[Value]) -> str:
        """A list of the values' names."""
        return ", ".join(map(self.name, values))

    def declared(self, values: Iterable[Value]) -> str:
        """A list of the values' names, each with its type."""
        return ", ".join(f"{self.name(value)}: {_type(value)}" for value in values)

    def name(self, value: Value) -> str:
        """A literal's number, or else a name such as %x, %x.1 or, for a value that the user did not name, %7."""
        if value.literal is not None:
            return str(value.literal)
        if value not in self.names:
            earlier = self.taken[value.name]
            self.taken[value.name] += 1
            if not value.name:
                self.names[value] = f"%{earlier}"
            elif earlier:
                self.names[value] = f"%{value.name}.{earlier}"
            else:
                self.names[value] = f"%{value.name}"
        return self.names[value]


def _type(value: Value) -> str:
    """The value's element type, and its shape and place if it has them."""
    text = str(value.dtype)
    if value.shape:
        text += str(list(value.shape))
    if value.place:
        text += f" {value.place}"
    return text


def _attribute(key: str, item: object) -> str:
    """The text of one attribute. A window shows its extents, and a dot for each integer index."""
    if key == "offsets" and isinstance(item, tuple):
        return "offsets=" + "x".join(map(_table, item))
    if isinstance(item, Window):
        extents = ", ".join(str(extent or ".") for extent in item.extents)
        rows = f"{item.rows.count} rows of " if item.rows else ""
        segments = f"{item.segments} segments of " if item.is_joined else ""
        return f"{rows}{segments}{item.array.name}[{extents}]"
    if isinstance(item, Note):
        return f"{item.purpose} {item.text!r}"
    if isinstance(item, Repeat):
        return f"axis={item.axis} times={item.times} skipped={item.skipped}{' splits' if item.splits else ''}"
    if isinstance(item, tuple):
        return f"{key}={'+'.join(role.name for role in item)}"
    if isinstance(item, Array | Channel | Role | Buffer):
        return f"{key}={item.name}"
    return f"{key}={item}"


def _table(offsets: tuple[int, ...]) -> str:
    """The first entries of a table of offsets."""
    more = ",.." if len(offsets) > _SHOWN_OFFSETS else ""
    return f"[{','.join(map(str, offsets[:_SHOWN_OFFSETS]))}{more}]"
