"""The measured timeline: block 0 stamps the clock at the places that `stamps.py` picks."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver

from raddle.ir.core import Op, Program
from raddle.ir.types import Data
from raddle.targets.nvidia.emit.parameters import STAMP_LANES, STAMPS
from raddle.targets.nvidia.runtime.copies import Copies
from raddle.targets.nvidia.runtime.device import Device, checked
from raddle.targets.nvidia.runtime.launch import Launcher
from raddle.targets.nvidia.runtime.timer import race
from raddle.timing.stamps import Place, is_timed, places
from raddle.timing.timeline import MARKED, WAITS, Mark, Timeline, Track, Work, tracks

_BYTES = 8 * STAMP_LANES * STAMPS


class _Stamp(NamedTuple):
    op: Op
    follows: bool  # it comes after the op, and not before
    time: int


def measure(plain: Launcher, stamped: Launcher, copies: Copies, gpu: Device) -> Timeline:
    with copies.on(gpu), gpu.allocated(_BYTES) as stamps:
        if "stamps" in stamped.probes:
            stamped.probes["stamps"].value = stamps
        pointers = copies.pointers

        def call(launcher: Launcher) -> Callable[[], None]:
            return lambda: launcher(pointers, copies.arguments)

        times = race({"plain": call(plain), "stamped": call(stamped)})
        copies.upload([array.index for array in plain.program.written])
        checked(driver.cuMemsetD8(stamps, 0, _BYTES))
        call(stamped)()
        table = gpu.read(stamps, _BYTES).view(np.uint32).reshape(STAMPS, STAMP_LANES, 2)
    marks, work = read_stamps(plain.program, stamped.source.stamped, table)
    overhead = times["stamped"] / times["plain"] - 1
    return Timeline(plain.program, marks, _units(marks), times["plain"] / 1e3, overhead, work)


def read_stamps(
    program: Program, ops: Sequence[Op], table: Data
) -> tuple[dict[Track, list[Mark]], dict[Track, list[Work]]]:
    """Each lane's marks and work, timed from the first stamp. If a lane ran out of room, all end where it does."""
    used = table[..., 0] > 0
    times = (table[..., 1] - table[0, used[0].argmax(), 1]).view(np.int32).astype(np.int64)  # the clock wraps
    times -= times[used].min(initial=0)
    end = times[-1][used[-1]].min(initial=np.iinfo(np.int64).max)
    marks, work, around = {}, {}, places(program)
    for column, lane in enumerate(tracks(program)):
        rows = used[:, column] & (times[:, column] <= end)
        numbers, own_times = table[rows, column, 0].tolist(), times[rows, column].tolist()
        stamps = [_Stamp(ops[(number - 1) // 2], number % 2 == 0, time) for number, time in zip(numbers, own_times)]
        marks[lane], work[lane] = list(_marks(stamps)), list(_work(stamps, around))
    return marks, work


def _marks(stamps: list[_Stamp]) -> Iterator[Mark]:
    for before, (op, follows, time) in zip([0, *(stamp.time for stamp in stamps)], stamps):
        if follows and op.kind in MARKED:
            yield Mark(op, before if is_timed(op) else time, time)


def _work(stamps: list[_Stamp], around: dict[Op, Place]) -> Iterator[Work]:
    """What ran between each two stamps, unless it was a wait."""
    for last, stamp in itertools.pairwise(stamps):
        if stamp.follows and stamp.op.kind in WAITS:
            continue
        leading = [*around[last.op].after, *around[stamp.op].before] if last.follows else []
        own = list(stamp.op.walk()) if stamp.follows else []
        yield Work([*leading, *own], last.time, stamp.time)


def _units(marks: dict[Track, list[Mark]]) -> dict[str, list[Mark]]:
    """Stamps cannot see inside a unit, so a product or a copy is taken to last until the first wait for it ends."""
    products, published, landed = [], defaultdict(list), defaultdict(list)
    for lane, own in marks.items():
        flying, waits = list[Mark](), defaultdict(list)
        for mark in own:
            if mark.op.kind == "issue":
                flying.append(mark)
            elif mark.op.kind == "await":
                while len(flying) > mark.op.attrs["pending"]:
                    products.append(flying.pop(0)._replace(end=mark.end))
            elif (
                mark.op.kind == "publish"
                and lane.role.copies_asynchronously
                and mark.op.attrs["channel"].name != "item"
            ):
                published[mark.op.attrs["channel"]].append(mark)
            elif mark.op.kind == "wait":
                waits[mark.op.attrs["channel"]].append(mark.end)
        for channel, ends in waits.items():
            landed[channel].append(ends)
    copies = [
        mark._replace(end=min(ends)) for ring, own in published.items() for mark, ends in zip(own, zip(*landed[ring]))
    ]
    return {"matrix unit": _in_turn(products), "L2": _in_turn(copies)}


def _in_turn(marks: list[Mark]) -> list[Mark]:
    ordered = sorted(marks, key=lambda mark: mark.end)
    return [mark._replace(start=max(mark.start, end)) for mark, end in zip(ordered, [0, *(x.end for x in ordered)])]
