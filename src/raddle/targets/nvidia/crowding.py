"""Explains a spill: which tiles fill the registers, and what change would make room.

ptxas says only how many bytes spill. The rest comes from the model in `registers.py`, at the point of the tightest
role's program where most is alive. A remedy is offered only if the model then leaves a margin.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from raddle.ir.carrying import carried
from raddle.ir.core import Program, Value
from raddle.ir.ops import KINDS
from raddle.ir.roles import Role
from raddle.machines.figures import GpuFigures
from raddle.machines.hopper import REGISTER_COUNTS, THREAD_REGISTERS, WARP_GROUP, WARP_LANES
from raddle.passes.schedule import Schedule
from raddle.targets.nvidia.registers import Pressure, registers_of
from raddle.targets.nvidia.wgmma import WGMMA

_REGISTER_BYTES = 4
_MOST_NAMED = 6  # tiles
_LEAST_SHARE = 0.04  # of the registers in use, for a tile to be named
_MARGIN = 8  # registers that a remedy must leave free
_MOST_DISTRUST = 0.25  # of a role's need, that a remedy must save where ptxas spills more than the model explains
_DIVISORS = (2, 4, 8, 16)  # of an extent
_LEAST_EXTENT = 8


class _Crowd(NamedTuple):
    """The tiles of a role that are alive at its fullest point, the largest first."""

    role: Role
    tiles: list[Value]
    need: int  # with the registers for addresses


class _Axis(NamedTuple):
    """An extent that some tiles share, along an axis that lies the same way in their registers."""

    position: int  # in the layout's order
    extent: int


def explain_spill(program: Program, schedule: Schedule, machine: GpuFigures, spilled_bytes: int) -> str:
    """The warning for a program, split into roles, that spills so many bytes."""
    crowd = max((_crowd(program, role) for role in program.computing_roles), key=_shortfall)
    role = crowd.role
    to_save = max(_shortfall(crowd), min(spilled_bytes // _REGISTER_BYTES, int(crowd.need * _MOST_DISTRUST))) + _MARGIN
    sentences = [f"{program.position}: {spilled_bytes} bytes of registers spill"]
    if crowd.tiles:
        held = ", ".join(_entries(crowd))
        sentences.append(f"A thread of the {role.name} role has {role.registers}, and at one time holds {held}")
    if (schedule.pieces or 1) > 1:
        sentences.append(
            f"These extents are a piece's: each work item is already cut into {schedule.pieces} pieces, "
            "and a smaller tile may only be cut into fewer"
        )
    remedy = _more_registers(program, schedule, machine, role, to_save)
    remedy = remedy or _fewer_groups(program, machine, crowd, to_save) or _smaller_tiles(crowd, to_save)
    sentences.append(remedy or "No one smaller extent would be enough: use smaller tiles, or keep fewer of them alive")
    return ". ".join(sentences)


def _crowd(program: Program, role: Role) -> _Crowd:
    """Finds the point of a role's program at which its tiles take the most registers."""
    body = program.bodies[role]
    need, tiles = Pressure(body, role).fullest(body)
    values = [value for op in body.walk() for value in op.defined()]
    order = {value: number for number, value in enumerate(values)}
    return _Crowd(role, sorted(tiles, key=lambda tile: (-registers_of(tile), order.get(tile, 0))), need)


def _shortfall(crowd: _Crowd) -> int:
    """How many more registers the role needs than it has, by the model. It may be negative."""
    return crowd.need - crowd.role.registers


# Naming tiles.


def _entries(crowd: _Crowd) -> Iterator[str]:
    """Describes each of the larger tiles, and then all the rest together."""
    total = sum(map(registers_of, crowd.tiles))
    named = [tile for tile in crowd.tiles[:_MOST_NAMED] if registers_of(tile) >= _LEAST_SHARE * total]
    named = named or crowd.tiles[:_MOST_NAMED]
    for tile in named:
        position = _maker(tile).source.position
        place = f"{os.path.basename(position.file)}:{position.line}"
        shape = " x ".join(map(str, tile.shape))
        yield f"{_name(tile)} ({place}, {shape} of {tile.dtype}) in {registers_of(tile)}"
    if rest := total - sum(map(registers_of, named)):
        yield f"other tiles in {rest}"


def _maker(tile: Value) -> Value:
    """The tile itself, or if it is only carried or collected, the one whose elements it last took on."""
    seen = set()
    while tile not in seen:
        seen.add(tile)
        if tile.kind == "collect":
            tile = tile.source.args[0]
        for same, (first, second) in carried(tile.source):
            if tile in same:
                tile = second if tile.kind == "for" else first
                break
    return tile


def _name(tile: Value) -> str:
    """The user's name for a tile, or that of the tile which it converts or scales in place; or else what it is."""
    maker = _maker(tile)
    source = maker
    while not (tile.name or source.name) and (alike := _predecessor(source)):
        source = _maker(alike)
    if name := tile.name or source.name:
        return f"`{name}`"
    if maker.kind == "issue":
        return "a product"
    return "a loaded tile" if KINDS[maker.kind].unit == "memory" else "an unnamed tile"


def _predecessor(tile: Value) -> Value | None:
    """The tile of which this one is only a conversion or a rescaling, if there is one."""
    op = tile.source
    return op.args[0] if op.kind in ("convert", "make_operand") or op.attrs.get("skip_ones") else None


# Remedies.


def _more_registers(program: Program, schedule: Schedule, machine: GpuFigures, role: Role, to_save: int) -> str | None:
    """Names the choices that limit the role's registers, if it would have enough without them."""
    changes = [f"no `{choice}`" for choice in ("registers", "register_limit") if getattr(schedule, choice)]
    if program.residents > 1:
        changes.append("`residents` of 1")
    if changes and _possible_share(program, machine, role, role.warps) - role.registers >= to_save:
        return f"Pass a schedule with {' and '.join(changes)}, so that it gets more"
    return None


def _possible_share(program: Program, machine: GpuFigures, role: Role, warps: int) -> int:
    """The most registers that a thread of the role could have, if the role had so many warps and the block no limit."""
    others = [other for other in program.computing_roles if other is not role]
    taken = sum(other.need * other.warps for other in others) + REGISTER_COUNTS.start * WARP_GROUP
    return min(THREAD_REGISTERS, (machine.registers // WARP_LANES - taken) // warps)


def _fewer_groups(program: Program, machine: GpuFigures, crowd: _Crowd, to_save: int) -> str | None:
    """Asks for the rows of fewer warp groups, if each has the fewest rows already and the rest would get enough."""
    role = crowd.role
    rows = role.groups * WGMMA.rows
    tiles = [
        (tile, axis)
        for tile in crowd.tiles
        for axis, extent in enumerate(tile.shape)
        if tile.registers.of_matrix_unit and extent == rows and tile.registers.position(tile.shape, axis) == 0
    ]
    for groups in reversed(range(1, role.groups)):
        if tiles and _possible_share(program, machine, role, groups * WARP_GROUP) - role.registers >= to_save:
            return f"{_advice(tiles, groups * WGMMA.rows)}, so that fewer warps share the registers"
    return None


def _smaller_tiles(crowd: _Crowd, to_save: int) -> str | None:
    """Says which extent to divide, and by as little as saves so many registers.

    Fewer rows save nothing once each warp group has the fewest that the matrix unit takes. The layouts show that.
    """
    sharers: defaultdict[_Axis, list[tuple[Value, int]]] = defaultdict(list)  # each tile with its own axis
    for tile in crowd.tiles:
        for axis, extent in enumerate(tile.shape):
            sharers[_Axis(tile.registers.position(tile.shape, axis), extent)].append((tile, axis))

    for divisor in _DIVISORS:
        savings = {
            shared: sum(_saving(tile, axis, shared.extent // divisor) for tile, axis in tiles)
            for shared, tiles in sharers.items()
            if shared.extent // divisor >= _LEAST_EXTENT
        }
        best = max(savings, key=savings.__getitem__, default=None)
        if best is not None and savings[best] >= to_save:
            return _advice(sharers[best], best.extent // divisor)
    return None


def _saving(tile: Value, axis: int, extent: int) -> int:
    """The registers that a tile would give back, if it had this extent along an axis."""
    shape = (*tile.shape[:axis], extent, *tile.shape[axis + 1 :])
    return registers_of(tile) - registers_of(Value(tile.dtype, shape, place=tile.place))


def _advice(tiles: list[tuple[Value, int]], extent: int) -> str:
    """Tells the user to give some tiles, of which the first is the largest, this extent along an axis."""
    first, axis = tiles[0]
    unit = "elements" if len(first.shape) == 1 else ("rows", "columns")[axis]
    advice = f"Give {_name(first)} at most {extent} {unit} in place of {first.shape[axis]}"
    larger = [tile for tile, _ in tiles if registers_of(tile) >= _LEAST_SHARE * registers_of(first)]
    names = dict.fromkeys(name for tile in larger if (name := _name(tile)).startswith("`") and name != _name(first))
    return f"{advice}, and shrink {', '.join(list(names)[:_MOST_NAMED])} likewise" if names else advice
