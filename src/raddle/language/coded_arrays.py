"""Arrays whose elements are codes, such as torch's `float8_e8m0fnu`. The program sees them as bytes."""

from typing import Any, NoReturn

from raddle.ir.arrays import Array as ProgramArray
from raddle.ir.types import DType
from raddle.language.arrays import Array
from raddle.language.context import refuse


class CodedArray(Array):
    """An array with a code in each byte. A load gives the numbers that they stand for, as `Tile.view` does."""

    __slots__ = ("_format",)

    def __init__(self, array: ProgramArray, dtype: DType) -> None:
        super().__init__(array)
        self._format = dtype

    @property
    def dtype(self) -> DType:
        """The type of the codes."""
        return self._format

    def __getitem__(self, index: Any) -> Any:
        """Loads some codes, and decodes them. Outside the array the code is 0."""
        return Array(self._array)[index].view(self._format)

    def __setitem__(self, index: Any, tile: Any) -> NoReturn:
        """Refuses a store."""
        refuse(f"an array of {self._format} can only be read; pass {self._array.name} as uint8, and store the codes")
