"""Launches a kernel that makes records, and reads them back.

The kernel writes them to a log of 32-bit words. The first two count the words that it has asked for. Then come the
entries, one for each warp's part of a tile: the number of the `record` op, the indices of the loops around it, and for
each element its position in the tile and its bits. A position below 0 is padding. An int64 counts as two elements.
"""

from collections.abc import Callable, Sequence

import numpy as np
from cuda.bindings import driver

from raddle.errors import DeviceError
from raddle.ir.records import Record, announce
from raddle.ir.types import FLOATS, Data, int64
from raddle.targets.nvidia.emit.parameters import LOG_WORDS, Source
from raddle.targets.nvidia.runtime.device import checked
from raddle.targets.nvidia.runtime.launch import Launcher

_WORD_BYTES = 4
_COUNT_WORDS = 2
_COUNT_BYTES = _COUNT_WORDS * _WORD_BYTES
_WORDS_IN_MIB = (1 << 20) // _WORD_BYTES


class RecordingLauncher(Launcher):
    """A launcher whose launches wait for their kernel, and hand its records to `receive`."""

    receive: Callable[[list[Record]], object] = staticmethod(announce)

    def launch(self, pointers: Sequence[int]) -> None:
        if checked(driver.cuStreamIsCapturing(self.stream())):
            raise DeviceError("a kernel with rd.print or rd.check cannot be captured in a CUDA graph")
        with self.lock, self.device.allocated(_WORD_BYTES * LOG_WORDS) as log:
            checked(driver.cuMemsetD32Async(log, 0, _COUNT_WORDS, self.stream()))
            self.probes["log"].value = log
            super().launch(pointers)
            words = int(self.device.read(log, _COUNT_BYTES).view(np.uint64)[0])
            if _COUNT_WORDS + words > LOG_WORDS:
                raise DeviceError(
                    f"{self.program.name} recorded {words // _WORDS_IN_MIB:,} MiB, and the limit is "
                    f"{LOG_WORDS // _WORDS_IN_MIB}; use smaller arrays, or record fewer tiles"
                )
            entries = self.device.read(log + _COUNT_BYTES, _WORD_BYTES * words)
        self.receive(decode(entries.view(np.int32), self.source))


def decode(words: Data, source: Source) -> list[Record]:
    """Puts each recorded tile together from its warps' entries."""
    tiles: dict[tuple[int, ...], Data] = {}  # their bits, by the op's number and the loops' indices
    start = 0
    while start < len(words):
        op, elements = source.recorded[words[start]]
        middle = start + len(op.args)  # it takes the tile and the indices, so that is the length of the entry's head
        end = middle + 2 * elements
        head = tuple(map(int, words[start:middle]))
        positions, bits = words[middle:end].reshape(-1, 2).T
        real = positions >= 0
        words_each = 2 if op.args[0].dtype == int64 else 1
        tile = tiles.setdefault(head, np.zeros(op.args[0].size * words_each, np.int32))
        tile[positions[real]] = bits[real]
        start = end

    records = []
    for (number, *indices), bits in tiles.items():
        op, _ = source.recorded[number]
        value = op.args[0]
        if value.dtype == int64:
            bits = bits.view(int64)
        numbers = bits.view(np.float32) if value.dtype in FLOATS else bits
        records.append(Record(op, tuple(indices), numbers.astype(value.dtype).reshape(value.shape)))
    return records
