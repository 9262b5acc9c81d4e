"""Launches a kernel that makes records, and reads them back."""

from collections.abc import Callable, Sequence

import numpy as np
from cuda.bindings import driver

from raddle.errors import DeviceError
from raddle.ir.records import Record, announce
from raddle.ir.types import FLOATS, Data
from raddle.targets.nvidia.emit.parameters import LOG_WORDS, Source
from raddle.targets.nvidia.runtime.device import checked
from raddle.targets.nvidia.runtime.launch import Launcher


class RecordingLauncher(Launcher):
    """A launch waits for its kernel, and hands the records to `receive`."""

    receive: Callable[[list[Record]], object] = staticmethod(announce)

    def launch(self, pointers: Sequence[int]) -> None:
        if checked(driver.cuStreamIsCapturing(self.stream())):
            raise DeviceError("a kernel with rd.print or rd.check cannot be captured in a CUDA graph")
        with self.lock, self.device.allocated(4 * LOG_WORDS) as log:
            checked(driver.cuMemsetD32Async(log, 0, 2, self.stream()))
            self.probes["log"].value = log
            super().launch(pointers)
            words = int(self.device.read(log, 8).view(np.uint64)[0])
            if 2 + words > LOG_WORDS:
                limit = f"{self.program.name} recorded {4 * words >> 20:,} MiB, and the limit is {4 * LOG_WORDS >> 20}"
                raise DeviceError(f"{limit}; use smaller arrays, or record fewer tiles")
            data = self.device.read(log + 8, 4 * words)
        self.receive(decode(data.view(np.int32), self.source))


def decode(words: Data, source: Source) -> list[Record]:
    """Puts each tile together from its warps' parts."""
    tiles: dict[tuple[int, ...], Data] = {}
    at = 0
    while at < len(words):
        op, elements = source.recorded[words[at]]
        head, at = tuple(map(int, words[at : at + len(op.args)])), at + len(op.args) + 2 * elements
        positions, bits = words[at - 2 * elements : at].reshape(-1, 2).T
        tiles.setdefault(head, np.zeros(op.args[0].size, np.int32))[positions[positions >= 0]] = bits[positions >= 0]
    records = []
    for (number, *indices), bits in tiles.items():
        op = source.recorded[number][0]
        data = bits.view(np.float32) if op.args[0].dtype in FLOATS else bits
        records.append(Record(op, tuple(indices), data.astype(op.args[0].dtype).reshape(op.args[0].shape)))
    return records
