"""The C text of a kernel, and what its parts must agree on as they write it."""

from pathlib import Path

from raddle.ir.arrays import Array
from raddle.ir.core import Program, Value
from raddle.ir.roles import Role
from raddle.ir.types import FLOATS, DType, boolean
from raddle.machines.figures import ChipFigures
from raddle.targets.chips.instructions import Chip
from raddle.targets.emit.text import Text

INCLUDES = Path(__file__).parent  # the folder of port.h, lanes.h and the other headers
HELD_BYTES = 4  # of a scalar or a lane, which is a `float` or an `int` whatever its type


def included(name: str) -> str:
    """The text of one of the header files that a kernel contains."""
    return (INCLUDES / name).read_text(encoding="utf-8")


def scalar_type(dtype: DType) -> str:
    """The C type that holds a scalar of this type."""
    return "float" if dtype in FLOATS else "int"


def vector_type(dtype: DType) -> str:
    """The type, from lanes.h, that holds a vector of this type."""
    return "floats" if dtype in FLOATS else "ints"


def descriptor(array: Array) -> str:
    """The `raddle_array` in which the host gives an array's address, sizes and strides."""
    return f"arrays[{array.index}]"


class Writer(Text):
    """The text so far, with the launch record's fields and the barriers that it refers to."""

    def __init__(self, program: Program, machine: ChipFigures, chip: Chip | None) -> None:
        super().__init__()
        self.depth = 0
        self.program = program
        self.machine = machine
        self.chip = chip  # whose own instructions the text has; or None for portable C
        self.calls = "chip" if chip else "port"  # the start of the names of the functions for counters and barriers
        self.lanes_are_threads = chip is not None and chip.lanes_are_threads
        self.meetings = _meetings(program)
        self.on_host = False  # the function being written runs once, before the launch
        # The divisors that the host inverts: an expression for each, and its place in the launch record.
        self.divisors: dict[str, int] = {}
        # For the scalars looked at so far, an expression that the host can evaluate, or None if there is none.
        self.host_expressions: dict[Value, str | None] = {}

        # The kernel's scalar arguments are fields of the launch record.
        self.fields = {scalar: self.fresh(scalar.name) for scalar in program.scalars.values()}
        self.inputs = {scalar: f"launch->{field}" for scalar, field in self.fields.items()}
        for array in program.arrays:
            for axis, size in enumerate(array.sizes):
                if size.literal is None:
                    self.inputs[size] = f"{descriptor(array)}.size[{axis}]"
        self.names.update(self.inputs)

    def name(self, value: Value) -> str:
        """The expression that stands for a value. A truth is an `int`."""
        if value.literal is not None and value.dtype == boolean:
            return "1" if value.literal else "0"
        return super().name(value)


def _meetings(program: Program) -> list[tuple[Role, ...]]:
    """Who meets at each of a resident's barriers: first each team by itself, then the roles of each `barrier` op."""
    within_teams = [(role,) for role in program.computing_roles]
    between_roles = [op.attrs["roles"] for op in program.find("barrier")]
    return list(dict.fromkeys([*within_teams, *between_roles]))
