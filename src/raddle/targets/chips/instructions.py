"""The chips whose own instructions Raddle emits, and the rules that those instructions set.

Any other machine gets portable C, which reaches its units through the functions of `port.h`.
"""

from typing import NamedTuple

from raddle.machines import Machine
from raddle.machines.figures import ChipFigures


class Chip(NamedTuple):
    """What the compiler must know of a chip's instructions, beyond its machine's figures."""

    port: str  # that runs them
    software_port: str  # that runs the portable C on the same architecture
    figures: dict[str, object]  # which a machine must have, to be this chip
    reserved_bytes: int  # at the end of the scratchpad

    # Its workers.
    lanes_are_threads: bool  # each lane has its own registers, and a warp's lanes must take the same branches
    cores: int  # a team has equally many workers on each

    # Its units. Their tiles are blocks of `matrix_tile` rows and columns.
    rounds_products: bool  # a product's result has its operands' type, and not float32
    accumulator_elements: int  # of a sum that can stay in the matrix unit from one product to the next
    transposes: bool  # a product can read one of its operands transposed
    copies_blocks: bool  # the DMA moves nothing but the matrix unit's tiles; otherwise it cannot make those
    has_matrix_thread: bool  # one thread runs all the commanding roles, and waits for each product


VIRGO = Chip(
    port="virgo",
    software_port="rv32",
    figures={
        "workers": 28,
        "vector_bytes": 32,
        "matrix_tile": 8,
        "tile_alignment": 32,
        "operand_types": ("float32",),
        "scratchpad_bytes": 256 << 10,
        "shared_queue": True,
        "queue_depth": 4,
        "most_residents": 1,
    },
    reserved_bytes=2048,  # a word for each lane, and the counters
    lanes_are_threads=True,
    cores=4,
    rounds_products=False,
    accumulator_elements=64 * 64,
    transposes=True,
    copies_blocks=True,
    has_matrix_thread=False,
)
HEXAGON = Chip(
    port="hmx",
    software_port="hexagon",
    figures={"vector_bytes": 128, "matrix_tile": 32, "tile_alignment": 2048, "operand_types": ("float16",)},
    reserved_bytes=256,  # for HMX's bias
    lanes_are_threads=False,
    cores=1,
    rounds_products=True,
    accumulator_elements=0,
    transposes=False,
    copies_blocks=False,
    has_matrix_thread=True,
)
CHIPS = {chip.port: chip for chip in (VIRGO, HEXAGON)}


def unlike(machine: ChipFigures, chip: Chip) -> list[str]:
    """The fields in which the machine is not that chip."""
    return [name for name, value in chip.figures.items() if getattr(machine, name) != value]


def chip_of(machine: ChipFigures) -> Chip | None:
    """The chip whose instructions the machine's port runs, unless its figures have been changed to another's."""
    chip = CHIPS.get(machine.port)
    return None if chip is None or unlike(machine, chip) else chip


def default_port(machine: ChipFigures) -> str:
    """The port that runs a plan unless another is named."""
    is_changed_chip = machine.port in CHIPS and chip_of(machine) is None
    return CHIPS[machine.port].software_port if is_changed_chip else machine.port


def in_software(machine: Machine) -> Machine:
    """The same machine with a port that does the units' work in software, and so with none of a chip's own rules."""
    return machine.replace(port=CHIPS[machine.port].software_port) if machine.port in CHIPS else machine


def cores_of(machine: ChipFigures) -> int:
    """The cores on each of which a team must have equally many workers."""
    chip = chip_of(machine)
    return chip.cores if chip else 1


def most_teams(machine: ChipFigures) -> int:
    """How many teams the machine has workers for."""
    return machine.workers // cores_of(machine)


def takes_whole_rows(rows: int, chip: Chip | None, machine: ChipFigures) -> bool:
    """Whether each worker takes whole rows of a statement with so many. With few lanes, that saves much indexing."""
    return chip is not None and chip.lanes_are_threads and rows >= machine.workers
