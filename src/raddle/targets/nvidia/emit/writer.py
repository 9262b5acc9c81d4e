"""C++ text, and how values, their elements and their coordinates are spelled in it.

An *index* picks an element of a thread's array (see `ThreadArray`), and is in the layout's stored order.
*Coordinates* say where that element lies in the tile, and are in the order of the tile's axes.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from raddle.ir.channels import Channel
from raddle.ir.core import Op, Program, Value
from raddle.ir.layouts import AxisLayout
from raddle.ir.roles import Role
from raddle.ir.types import FLOATS, HALVES, DType, boolean, int64, uint32
from raddle.targets.emit.text import Text
from raddle.targets.nvidia.emit.layouts import ThreadArray, as_spread, axis_members, flat_index
from raddle.targets.nvidia.emit.parameters import Parameter
from raddle.targets.nvidia.emit.recompute import Recompute

Element = Callable[..., str]  # takes the parts of an index, and returns an expression for that element

_SWIZZLED_BYTES = 16  # that a swizzle moves together
_C_TYPES = {boolean: "bool", int64: "i64", uint32: "u32"}


def c_type(dtype: DType) -> str:
    """Returns the C++ type in which a number of this type is computed."""
    if dtype in FLOATS:
        return "float"
    return _C_TYPES.get(dtype, "int")


def all_of(conditions: list[str]) -> str:
    """Returns the condition that all of these hold."""
    return " && ".join(conditions) or "true"


class Writer(Text):
    """The text of one kernel as it is written, and all that the emitters must remember from one op to the next."""

    def __init__(self, program: Program, watchdog: bool, recompute: Recompute, stamping: Mapping[Op, bool]) -> None:
        super().__init__()
        self.program = program
        self.role = program.roles[-1]  # whose program is being written
        self.recompute = recompute

        # Names and declarations.
        self.helpers: dict[str, str] = {}  # definitions that go before the kernel, by name
        self.parameters: dict[Parameter, tuple[str, str]] = {}  # their types and names
        self._inputs = _input_parameters(program)
        self._type_names: dict[str, str] = {}  # of the types among the helpers, by what defines them

        # For the name of a tile of bytes that was read in words: the name of those words, and the bytes in each.
        self.byte_words: dict[str, tuple[str, int]] = {}
        self.fixed: set[str] = set()  # the tiles in shared memory whose rings have one slot
        self.doubled: set[str] = set()  # the tiles of 16-bit floats with one element in each word, which has it twice

        # Products.
        self._has_products = bool(program.find("issue"))
        self.in_flight: set[Value] = set()  # accumulators in named registers
        self.product_before: dict[Op, Op] = {}  # for each that defers, the one whose last slice it multiplies
        self.owed: dict[Op, str] = {}  # and the stem of the names of the fragments that it leaves
        self.steady: dict[Op, bool] = {}  # products whose operand may not vary, and whether it is held at the product

        # Synchronisation.
        self.copied: Counter[Value] = Counter()  # bytes on their way to each slot
        self.prepared: dict[Op, list[str]] = {}  # the TMA instructions of copies whose indices are already written
        self.first_access: Op | None = None  # before which the kernel waits for the one before it, if not at its start
        self.named: dict[object, range] = {}  # the numbers of named barriers, by purpose
        # Channels, each with whether its empty side is meant, that have had no signal since the role's warps last met.
        self.settled: set[tuple[Channel, bool]] = set()

        # What the host is to look at; `Source` says what each is.
        self.watched: list[tuple[Role, Op]] | None = [] if watchdog else None
        self.stamping = stamping  # the ops to stamp the clock after, and whether before too
        self.stamped: list[Op] = []
        self.recorded: list[tuple[Op, int]] = []

    # Names. Each is made when it is first asked for.

    def parameter(self, parameter: Parameter, declared: str, name: str) -> str:
        """Returns the name of a parameter of the kernel, which has the type `declared`."""
        if parameter not in self.parameters:
            self.parameters[parameter] = declared, self.fresh(name)
        return self.parameters[parameter][1]

    def name(self, value: Value) -> str:
        """Returns the name of a value's variable, or its text if it is a literal."""
        if value.literal is None and value in self._inputs:
            return self.parameter(self._inputs[value], c_type(value.dtype), value.name)
        return super().name(value)

    def _alias(self, stem: str, template: str, *arguments: int) -> str:
        """Returns a short name for an instance of one of the prelude's templates."""
        instance = f"{template}<{', '.join(map(str, arguments))}>"
        if instance not in self._type_names:
            name = self._type_names[instance] = self.fresh(stem)
            self.helpers[name] = f"using {name} = {instance};"
        return self._type_names[instance]

    def _axis_type(self, axis: AxisLayout) -> str:
        """Returns the name of a type whose functions `at` and `step` give coordinates along this axis."""
        if spread := as_spread(axis):
            return self._alias("Axis", "Spread", *spread)
        members = axis_members(axis)
        if members not in self._type_names:
            name = self._type_names[members] = self.fresh("Axis")
            self.helpers[name] = f"struct {name} {{\n{members}}};"
        return self._type_names[members]

    # Values and their elements.

    def declaration(self, value: Value, name: str | None = None) -> str:
        """Returns the declaration of a variable for the value. That of a tile in shared memory holds its address."""
        name = name or self.name(value)
        if not value.shape:
            return f"{c_type(value.dtype)} {name}"
        if value.in_scratchpad:
            return f"u32 {name}"
        array = ThreadArray(value)
        word_type = "u32" if value.registers.per_register(value.dtype) > 1 else c_type(value.dtype)
        return f"{word_type} {name}[{array.rows}][{array.words}]"

    def element(self, value: Value, *index: str) -> str:
        """Returns an expression for one of a thread's elements.

        It broadcasts: an axis of extent 1 ignores its part of the index, and a scalar ignores all of it.
        """
        if not value.shape:
            return self.name(value)
        extents = value.registers.extents(value.shape)
        *outer, column = [index[position] if extent > 1 else "0" for position, extent in enumerate(extents)]
        row = f"{self.name(value)}[{ThreadArray(value).row_of(outer)}]"
        if value.dtype in HALVES:
            return f"{value.dtype}::unpack({row}[({column}) / 2], ({column}) % 2)"
        return f"{row}[{column}]"

    def first_element(self, value: Value) -> str:
        """Returns an expression for a thread's first element of a tile."""
        return self.element(value, *_first_index(value))

    def define(self, value: Value, element: Element) -> None:
        """Writes the declaration of a tile or a scalar, and gives each element a value. A scalar has no index."""
        if value.shape:
            self.line(f"{self.declaration(value)}; {self.filling(value, element)}")
        else:
            self.define_scalar(value, element())

    def define_scalar(self, scalar: Value, text: str) -> None:
        """Writes the definition of a scalar."""
        if scalar.dtype in HALVES:
            text = f"rounded<{scalar.dtype}>({text})"
        self.line(f"const {self.declaration(scalar)} = {text};")

    def as_uniform(self, text: str, dtype: DType) -> str:
        """Tells ptxas that a scalar from memory is the same in every lane, where that is worth it.

        Only products gain from it, and it waits for the load.
        """
        if self._has_products and not self.role.is_one_thread:
            return f"uniform<{c_type(dtype)}>({text})"
        return text

    def filling(self, tile: Value, element: Element) -> str:
        """Returns a statement that gives each element of a tile a value."""
        array = ThreadArray(tile)
        if tile.dtype not in HALVES:
            return self.filling_words(tile, element(*array.outer, "c"))
        # The last pair of an odd number of elements holds one of them twice.
        second = "(2 * c + 1)" if array.columns % 2 == 0 else f"min(2 * c + 1, {array.columns - 1})"
        low, high = element(*array.outer, "(2 * c)"), element(*array.outer, second)
        return self.filling_words(tile, f"{tile.dtype}::pack({low}, {high})")

    def filling_words(self, tile: Value, word: str) -> str:
        """Returns a statement that sets word `c` of each row of a thread's array to this expression."""
        array = ThreadArray(tile)
        return f"EACH(c, {array.words}) {array.each_row} {self.name(tile)}[{array.row}][c] = {word};"

    # Coordinates.

    def coordinate(self, axis: AxisLayout, index: str, lane: str = "lane") -> str:
        """Returns where along an axis the element with this index lies, for this lane of the thread's warp."""
        return f"{self._axis_type(axis)}::at(warp, {lane}, {index})"

    def step(self, axis: AxisLayout, index: str) -> str:
        """Returns how far along an axis an element lies beyond the thread's first. All threads agree on that."""
        return f"{self._axis_type(axis)}::step({index})"

    def coordinates(self, tile: Value, *index: str) -> list[str]:
        """Returns where one of a thread's elements lies, along each axis of the tile."""
        return _along_each_axis(self.coordinate, tile, index)

    def first_coordinates(self, tile: Value) -> list[str]:
        """Returns the coordinates of a thread's first element."""
        return self.coordinates(tile, *_first_index(tile))

    def steps(self, tile: Value, *index: str) -> list[str]:
        """Returns how far an element lies beyond the thread's first, along each axis of the tile."""
        return _along_each_axis(self.step, tile, index)

    def inside(self, tile: Value, *index: str) -> list[str]:
        """Returns the conditions for an element not to be padding."""
        conditions = []
        for axis, coordinate in enumerate(self.coordinates(tile, *index)):
            if tile.registers.along(tile.shape, axis).is_padded(tile.shape[axis]):
                conditions.append(f"{coordinate} < {tile.shape[axis]}")
        return conditions

    # Shared memory.

    def shared_reference(self, tile: Value, declared: str, coordinates: list[str]) -> str:
        """Returns a reference, of the type `declared`, to the bytes at these coordinates of a tile in shared memory."""
        return self._in_panels(f"at<{declared}>", tile, coordinates, self.name(tile))

    def shared_address(self, tile: Value, coordinates: list[str]) -> str:
        """Returns the address of the element at these coordinates of a tile in shared memory."""
        return self._in_panels("address", tile, coordinates, self.name(tile))

    def shared_offset(self, tile: Value, coordinates: list[str]) -> str:
        """Returns how many bytes that element lies beyond the tile's start."""
        return self._in_panels("address", tile, coordinates, "0")

    def swizzle_mask(self, tile: Value) -> int:
        """Returns the bits of an address that the tile's swizzle may flip."""
        return tile.scratch.row_bytes - _SWIZZLED_BYTES if tile.scratch.swizzled else 0

    def _in_panels(self, function: str, tile: Value, coordinates: list[str], start: str) -> str:
        """Returns a call of one of the functions of the prelude's `Panels`, for a tile at the address `start`."""
        layout = tile.scratch
        swizzle_mask = self.swizzle_mask(tile)
        panels = self._alias("Tile", "Panels", layout.rows, layout.width, layout.itemsize, swizzle_mask)
        *outer, column = layout.in_stored_order(coordinates, "0")
        row = flat_index(outer, layout.row_strides)
        first_row, first_column = layout.origin
        if first_row:
            row += f" + {first_row}"
        if first_column:
            column += f" + {first_column}"
        return f"{panels}::{function}({start}, {row}, {column})"


def _input_parameters(program: Program) -> dict[Value, Parameter]:
    """Returns the parameter behind each scalar argument, and behind each size of an array."""
    inputs = {scalar: Parameter("scalar", index) for index, scalar in program.scalars.items()}
    for array in program.arrays:
        for axis, size in enumerate(array.sizes):
            inputs[size] = Parameter("size", array.index, axis)
    return inputs


def _first_index(tile: Value) -> list[str]:
    """Returns the index of a thread's first element."""
    return ["0"] * tile.registers.rank


def _along_each_axis(spell: Callable[[AxisLayout, str], str], tile: Value, index: Sequence[str]) -> list[str]:
    """Spells a distance along each axis of the tile. Along an axis of extent 1, that is always 0."""
    layout = tile.registers
    distances = []
    for axis, extent in enumerate(tile.shape):
        position = layout.position(tile.shape, axis)
        distances.append("0" if extent == 1 else spell(layout.axes[position], index[position]))
    return distances
