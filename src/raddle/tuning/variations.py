"""What a search tries: combinations of constants, and schedules that differ in one choice."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from raddle.api.kernel import OPTIONS
from raddle.language.choices import each_combination, open_choices
from raddle.passes.roles.parts import PARTS

Options = dict[str, Any]  # the keywords of a kernel: its constants, and perhaps a schedule
Space = Mapping[str, Sequence[Any]]  # values to try, for each of some constants

MAX_CANDIDATES = 1000
_TILE_STEP = 16  # a constant that is a multiple of this is taken for the size of a tile
_FLIPPED = ("turns", "hold", "overlap", "persistent", "dynamic")  # choices that are tried the other way
_SWITCHED_OFF = ("prefetch", "transpose", "lead")  # those that are tried the other way only if they are on
_FIRST_BAND = 8  # to try, if the schedule has no bands


def combinations(kernel_name: str, constants: Options, space: Space | None) -> list[Options]:
    """Returns the constants with each combination of the space's values.

    A constant that is left to `rd.choose` is in the space too. If there is none, the default has other tile sizes.
    """
    if choices := open_choices(constants):
        space = {**choices, **(space or {})}
    elif space is None:
        space = {name: _sizes_near(x) for name, x in constants.items() if _is_tile_size(x)}
    for name, values in space.items():
        if name not in constants or name in OPTIONS:
            raise TypeError(f"{kernel_name} has no constant {name}")
        if not isinstance(values, Collection) or isinstance(values, str):
            raise TypeError(f"the space needs a list of values for {name}, not {values!r}")
    count = math.prod(len(values) for values in space.values())
    if count > MAX_CANDIDATES:
        raise ValueError(f"the space has {count:,} combinations and the limit is {MAX_CANDIDATES:,}; narrow it")
    return [constants | values for values in each_combination(space)]


def _is_tile_size(x: Any) -> bool:
    """Whether a constant looks like the size of a tile."""
    return type(x) is int and x > 0 and x % _TILE_STEP == 0


def _sizes_near(size: int) -> list[int]:
    """Returns the size itself, and those from half to twice as large that are worth trying."""
    return [near for near in (size, size // 2, size * 3 // 2, size * 2) if near % _TILE_STEP == 0]


def changes(schedule: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields changes to a plan's schedule, of one choice each."""
    for name in _FLIPPED:
        yield {name: not schedule[name]}
    for name in _SWITCHED_OFF:
        if schedule[name]:
            yield {name: False}
    yield {"cluster": 2 if schedule["cluster"] == 1 else 1}
    for fewer_slots in range(schedule["staging"]):
        yield {"staging": fewer_slots}

    band = schedule["band"]
    wider = 2 * band if band else _FIRST_BAND
    for other in sorted({1, band // 2, wider} - {band}):
        yield {"band": other}

    roles = schedule["roles"]
    for part in PARTS:  # it loses its role if it has one, and otherwise gets one, of one warp group
        if part in roles:
            yield {"roles": {name: groups for name, groups in roles.items() if name != part}}
        else:
            yield {"roles": roles | {part: 1}}
