"""Programs as text."""

from collections import Counter
from collections.abc import Iterator

from raddle.ir.core import Array, Block, Buffer, Channel, Note, Op, Program, Role, Value, Window


def show(program: Program) -> str:
    names: dict[Value, str] = {}
    taken: Counter[str] = Counter()

    def name(value: Value) -> str:
        if value.literal is not None:
            return str(value.literal)
        if value not in names:
            count = taken[value.name]
            taken[value.name] += 1
            names[value] = f"%{value.name}.{count}" if value.name and count else f"%{value.name or count}"
        return names[value]

    def declared(values: list[Value]) -> str:
        def kind(value: Value) -> str:
            return f"{value.dtype}{list(value.shape) if value.shape else ''}{f' {value.place}' if value.place else ''}"

        return ", ".join(f"{name(value)}: {kind(value)}" for value in values)

    def attribute(key: str, item: object) -> str:
        if isinstance(item, Window):
            return f"{item.array.name}[{', '.join(str(extent or '.') for extent in item.extents)}]"
        if isinstance(item, Note):
            return f"{item.purpose} {item.text!r}"
        if isinstance(item, tuple):
            return f"{key}={'+'.join(role.name for role in item)}"
        return f"{key}={item.name if isinstance(item, Array | Channel | Role | Buffer) else item}"

    def lines(op: Op, indent: str) -> Iterator[str]:
        words = [
            op.kind + (f"@{op.role.name}" if op.role else ""),
            *(attribute(*pair) for pair in op.attrs.items() if pair[0] != "site"),
            ", ".join(map(name, op.args)),
        ]
        yield f"{indent}{declared(op.results) + ' = ' if op.results else ''}{' '.join(words)}".rstrip()
        for index, block in enumerate(op.blocks):
            if index or block.params:
                yield f"{indent}else" if index else f"{indent}with {declared(block.params)}"
            yield from body(block, indent + "  ")

    def body(block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            yield from lines(op, indent)
        if block.yields:
            yield f"{indent}yield {', '.join(map(name, block.yields))}"

    inputs = {a.index: f"{a.name}: {a.dtype}[{', '.join(map(name, a.sizes))}]" for a in program.arrays}
    inputs |= {index: declared([scalar]) for index, scalar in program.scalars.items()}
    head = f"kernel {program.name}({', '.join(inputs[index] for index in sorted(inputs))})"
    return "\n".join([head, *body(program.body, "  ")])
