"""C++ text, and the names of values in it."""

from collections import Counter
from collections.abc import Callable, Mapping

from raddle.ir.core import Channel, Op, Program, Role, Value
from raddle.ir.layouts import AxisLayout, Scratch
from raddle.ir.types import FLOATS, HALVES, DType, boolean, cdiv
from raddle.targets.emit.text import Text, c_literal
from raddle.targets.nvidia.emit.parameters import Parameter

Element = Callable[[str, str], str]  # an expression for a thread's element, given those for its two indices


def c_type(dtype: DType) -> str:
    return "float" if dtype in FLOATS else "bool" if dtype == boolean else "int"


def spread_arguments(axis: AxisLayout) -> list[int]:
    """Returns the arguments of the prelude's `Spread` for this axis."""
    digits, arguments = list(axis.digits), []
    for level in ("register", "lane", "register", "warp"):
        size, _, stride = digits.pop(0) if digits and digits[0].level == level else (1, level, 1)
        arguments += [size] if level == "register" else [size, stride]
    return arguments


class Writer(Text):
    def __init__(self, program: Program, watchdog: bool, recompute: int, stamping: Mapping[Op, bool]) -> None:
        super().__init__()
        self.program, self.role, self.recompute = program, program.roles[-1], recompute
        self.has_products = bool(program.find("issue"))
        self.helpers: dict[str, str] = {}  # definitions that go before the kernel, by name
        self.parameters: dict[Parameter, tuple[str, str]] = {}  # their types and names
        self.names: dict[Value, str] = {}
        self.in_flight: set[Value] = set()  # accumulators in named registers
        self.steady: dict[Op, bool] = {}  # products whose operand may not vary, and whether it is held at the product
        self.copied: Counter[Value] = Counter()  # bytes on their way to each slot
        self.named: dict[object, range] = {}  # the numbers of named barriers, by purpose
        # Channels, each with whether its empty side is meant, that have had no signal since the role's warps last met.
        self.settled: set[tuple[Channel, bool]] = set()
        self.watched: list[tuple[Role, Op]] | None = [] if watchdog else None
        self.stamping = stamping  # the ops to stamp the clock after, and whether before too
        self.stamped: list[Op] = []
        self.recorded: list[tuple[Op, int]] = []
        self.inputs = {scalar: Parameter("scalar", index) for index, scalar in program.scalars.items()}
        for array in program.arrays:
            self.inputs |= {size: Parameter("size", array.index, axis) for axis, size in enumerate(array.sizes)}

    def parameter(self, parameter: Parameter, declared: str, name: str) -> str:
        if parameter not in self.parameters:
            self.parameters[parameter] = declared, self.fresh(name)
        return self.parameters[parameter][1]

    def alias(self, stem: str, template: str, *arguments: int) -> str:
        """A short name for an instance of one of the prelude's templates."""
        instance = f"{template}<{', '.join(map(str, arguments))}>"
        name = next((n for n, text in self.helpers.items() if text.endswith(f" = {instance};")), None) or self.fresh(
            stem
        )
        self.helpers[name] = f"using {name} = {instance};"
        return name

    def name(self, value: Value) -> str:
        if value.literal is not None:
            return c_literal(value.literal, value.dtype)
        if value in self.inputs:
            return self.parameter(self.inputs[value], c_type(value.dtype), value.name)
        if value not in self.names:
            self.names[value] = self.fresh(value.name)
        return self.names[value]

    def declaration(self, value: Value, name: str | None = None) -> str:
        name = name or self.name(value)
        if value.in_scratchpad or not value.shape:
            return f"{'u32' if value.shape else c_type(value.dtype)} {name}"
        down, across = value.registers.counts(value.shape)
        if value.dtype in HALVES or value.registers.packed:
            return f"u32 {name}[{down}][{cdiv(across * value.dtype.itemsize, 4)}]"
        return f"{c_type(value.dtype)} {name}[{down}][{across}]"

    def element(self, value: Value, r: str, c: str) -> str:
        """Broadcasts: an axis of extent 1 ignores its index."""
        if not value.shape:
            return self.name(value)
        r, c = (index if extent > 1 else "0" for index, extent in zip((r, c), value.registers.extents(value.shape)))
        if value.dtype in HALVES:
            return f"{value.dtype}::unpack({self.name(value)}[{r}][({c}) / 2], ({c}) % 2)"
        return f"{self.name(value)}[{r}][{c}]"

    def define(self, value: Value, element: Element) -> None:
        if value.shape:
            self.line(f"{self.declaration(value)}; {self.filling(value, element)}")
        else:
            text = element("0", "0")
            text = f"rounded<{value.dtype}>({text})" if value.dtype in HALVES else text
            self.line(f"const {self.declaration(value)} = {text};")

    def filling(self, value: Value, element: Element) -> str:
        down, across = value.registers.counts(value.shape)
        text = element("r", "c")
        if value.dtype in HALVES:
            second = "(2 * c + 1)" if across % 2 == 0 else f"min(2 * c + 1, {across - 1})"
            text, across = f"{value.dtype}::pack({element('r', '(2 * c)')}, {element('r', second)})", cdiv(across, 2)
        return f"EACH(c, {across}) EACH(r, {down}) {self.name(value)}[r][c] = {text};"

    def coordinate(self, spread: AxisLayout, extent: int, index: str, call: str = "at(warp, lane, ") -> str:
        return "0" if extent == 1 else f"{self.alias('Axis', 'Spread', *spread_arguments(spread))}::{call}{index})"

    def coordinates(self, value: Value, r: str, c: str, *call: str) -> list[str]:
        """Where a thread's element lies along each axis of the tile."""
        layout, shape = value.registers, value.shape
        indices = (c if layout.is_innermost(shape, axis) else r for axis in range(len(shape)))
        return [
            self.coordinate(layout.spread(shape, axis), shape[axis], index, *call) for axis, index in enumerate(indices)
        ]

    def inside(self, value: Value, r: str, c: str) -> list[str]:
        """Conditions for an element not to be padding."""
        shape = value.shape
        padded = (value.registers.spread(shape, axis).is_padded(extent) for axis, extent in enumerate(shape))
        return [f"{at} < {extent}" for at, extent, pad in zip(self.coordinates(value, r, c), shape, padded) if pad]

    def in_panels(self, tile: Value, declared: str | None, coordinates: list[str]) -> str:
        """A reference to the bytes at these coordinates of a tile in the scratchpad; with no type, their address."""
        layout: Scratch = tile.scratch
        mask = layout.row_bytes - 16 if layout.swizzled else 0
        panels = self.alias("Tile", "Panels", layout.rows, layout.width, layout.itemsize, mask)
        row, column = ["0", *coordinates][-2:][:: -1 if layout.flipped else 1]
        row, column = (f"{at} + {start}" if start else at for at, start in zip((row, column), layout.origin))
        return f"{panels}::{f'at<{declared}>' if declared else 'address'}({self.name(tile)}, {row}, {column})"


def all_of(conditions: list[str]) -> str:
    return " && ".join(conditions) or "true"
