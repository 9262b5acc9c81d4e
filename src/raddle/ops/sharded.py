"""An op's call on DTensors: each rank runs the op on its own part, and the results become DTensors again.

The operands' placements say which axis of the work each dimension of the mesh splits. `splits` says where the other
arrays have those axes, so each rank can take its part of them. On a mesh of two ranks:

    q      Shard(2)      the mesh splits the heads, so a rank has 4 of the 8
    sinks  plain         a rank takes its 4
    bias   [1, 1, n, n]  both ranks use all of it, so its gradient is the sum of theirs
    out    Shard(2)

DTensor does all the communication, and autograd follows it. Refusals depend on whole shapes and on placements, so all
ranks raise them together, and none is left waiting. torch.compile traces all of this.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from raddle.api.kernel import MAX_REMEMBERED
from raddle.language.constants import strict_function
from raddle.ops.limits import DROPOUT_SEEDS
from raddle.ops.registry import OPERATIONS
from raddle.ops.schemas import guarded_name
from raddle.ops.splits import HEADS, SPLITS, SUMMED, Axes, Axis, Given, Splits

Span = tuple[int, int]  # the start and the end of a rank's part of an axis

_SEED_STEP = 0x1E3779B97F4A7C15  # between two parts' seeds. It is odd and large, so that near seeds share none

_for_compiled_code = SimpleNamespace()  # has the functions that `_keep_shifted` makes


class _Division(NamedTuple):
    """How the work of one call is divided over a mesh."""

    op: str
    mesh: Any
    names: list[str | None]  # for each dimension of the mesh, the axis that it splits, or None for replicas
    sizes: dict[str, int]  # of those axes


def call(name: str, given: Given) -> Any:
    """Returns what the op of this name returns, as DTensors. `given` has all of its arguments."""
    if name not in SPLITS:
        raise NotImplementedError(f"{name} takes no DTensors; call it on each rank's to_local() tensors")
    operands, splits_of = SPLITS[name]
    for operand in operands:
        if not isinstance(given[operand], DTensor):  # it might be meant as the whole, or as this rank's part
            raise TypeError(f"{name} is given a DTensor, so {operand} must be one too; use DTensor.from_local")
    splits = splits_of(given)
    division = _divide(name, {operand: given[operand] for operand in operands}, splits)

    local = {option: _local_argument(division, splits, option, x) for option, x in given.items()}
    if given.get("dropout"):
        local["seed"] = _own_seed(division, local["seed"], local[operands[0]].device)
    returned = OPERATIONS[name](**local)
    parts = returned if isinstance(returned, tuple) else (returned,)
    if SUMMED in division.sizes:
        _check_summable(parts[0].dtype, given["out_dtype"])

    in_place = [given["out"], given[splits.pool] if splits.pool else None, None]
    results = []
    for part, axes, written in zip(parts, splits.results, in_place):
        if written is not None and not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(written)  # it counts its changes apart from its local tensor's
        results.append(_joined(division, part, axes) if written is None else written)
    return tuple(results) if isinstance(returned, tuple) else results[0]


# Dividing the work.


def _divide(op: str, operands: Given, splits: Splits) -> _Division:
    """Returns the division that the operands' placements ask for. It refuses one that the op cannot follow."""
    mesh = next(iter(operands.values())).device_mesh
    if mesh.get_coordinate() is None:
        raise ValueError(f"{op} is called on a rank that is not in its DTensors' mesh")
    names: list[str | None] = [None] * mesh.ndim
    for operand, x in operands.items():
        _check_mesh(op, operand, x, mesh)
        axes = _placed(splits.arrays[operand], x.ndim, splits.sizes)
        for dimension, placement in enumerate(x.placements):
            if placement.is_replicate() or placement.is_partial():
                continue
            if not placement.is_shard() or isinstance(placement, _StridedShard):
                raise NotImplementedError(f"{op}: the shards of {operand} are not contiguous; redistribute it to Shard")
            if placement.dim not in axes:
                raise NotImplementedError(
                    f"{op}: {operand} is sharded over axis {placement.dim}, but {splits.rule}; redistribute it"
                )
            name = axes[placement.dim].name
            if names[dimension] not in (None, name):
                raise ValueError(
                    f"{op}: dimension {dimension} of the mesh shards {operand} over {name}, but an earlier operand "
                    f"over {names[dimension]}; redistribute one of them"
                )
            names[dimension] = name

    division = _Division(op, mesh, names, {name: splits.sizes[name] for name in names if name is not None})
    if HEADS in division.sizes and any(start == end for start, end in _spans(division, HEADS, splits.sizes[HEADS])):
        raise ValueError(f"{op}: sharding {splits.sizes[HEADS]} heads leaves a rank with none; replicate them")
    return division


def _check_mesh(op: str, option: str, x: Any, mesh: Any) -> None:
    """Refuses a DTensor that is on another mesh."""
    if x.device_mesh != mesh:
        raise ValueError(f"{op}: all DTensors must be on one mesh, but {option} is not on the first operand's")


def _placed(axes: Axes, rank: int, names: dict[str, int]) -> Axes:
    """Returns the axes with these names that an array of this rank has, with their places counted from its first."""
    return {place % rank: axis for place, axis in axes.items() if axis.name in names and -rank <= place < rank}


def _spans(division: _Division, name: str, size: int) -> list[Span]:
    """Returns every rank's part of an axis of this size, if it is sharded as the work's axis of this name is."""
    spans = [(0, size)]
    for dimension, split in enumerate(division.names):
        if split == name:
            count = division.mesh.size(dimension)
            spans = [_chunk(span, count, index) for span in spans for index in range(count)]
    return spans


def _own_span(division: _Division, name: str) -> Span:
    """Returns this rank's part of one of the work's axes."""
    span = 0, division.sizes[name]
    for dimension, index in enumerate(division.mesh.get_coordinate()):
        if division.names[dimension] == name:
            span = _chunk(span, division.mesh.size(dimension), index)
    return span


def _chunk(span: Span, count: int, index: int) -> Span:
    """Returns one of so many parts of a span. As with `Shard`, the last parts may be short or empty."""
    start, end = span
    length = (end - start + count - 1) // count
    return min(start + index * length, end), min(start + (index + 1) * length, end)


def _serving(span: Span, group: int) -> Span:
    """Returns the elements that serve a span of the work, if each serves a group of this size."""
    start, end = span
    last = (end + group - 1) // group
    return (last if start == end else start // group), last


# From the caller's arguments to this rank's.


def _local_argument(division: _Division, splits: Splits, option: str, x: Any) -> Any:
    """Returns what this rank passes to the op for one argument."""
    if option in splits.functions and callable(x):
        firsts = [_own_span(division, name)[0] if name in division.sizes else 0 for name in splits.functions[option]]
        if not any(firsts):
            return x
        if torch.compiler.is_compiling():
            return getattr(_for_compiled_code, _keep_shifted(x, guarded_name(x), *map(operator.index, firsts)))
        return _shifted(x, tuple(firsts), strict_function(x))
    if isinstance(x, tuple):
        return tuple([_local_argument(division, splits, option, each) for each in x])
    if not torch.is_tensor(x):
        return x
    if isinstance(x, DTensor):
        _check_mesh(division.op, option, x, division.mesh)
    if option == "out":
        return _written_part(division, option, x, splits.results[0])
    if option not in splits.arrays:
        raise NotImplementedError(f"{division.op} takes no tensor as {option} in a call with DTensors")
    if option == splits.pool:
        return _written_part(division, option, x, splits.arrays[option])
    return _read_part(division, option, x, _placed(splits.arrays[option], x.ndim, division.sizes))


def _read_part(division: _Division, option: str, x: Any, axes: Axes) -> Any:
    """Returns the part of an array that this rank reads. A plain tensor stands for a replicated one."""
    axes = {place: axis for place, axis in axes.items() if not (axis.broadcasts and x.shape[place] == 1)}
    for place, axis in axes.items():
        _check_size(division, option, x, place, axis)
    is_trained = x.requires_grad and torch.is_grad_enabled()
    if is_trained and not isinstance(x, DTensor):
        if x.device.type != division.mesh.device_type:  # `from_local` would move it
            raise ValueError(f"{division.op}: {option} is on {x.device}, and the mesh on {division.mesh.device_type}")
        x = DTensor.from_local(x, division.mesh, [Replicate()] * len(division.names))

    # An axis either comes as a shard, or comes whole and is then narrowed. Narrowing copies nothing, so it is the way
    # for a replicated array, unless that has a gradient: shards of that are gathered, where wholes must be summed.
    shards: Axes = {}
    if isinstance(x, DTensor):
        for place, axis in axes.items():
            is_whole = all(each.is_replicate() for each, name in zip(x.placements, division.names) if name == axis.name)
            if (is_trained or not is_whole) and _lines_up(division, axis, x.shape[place]):
                shards[place] = axis
        x = _to_local(division, option, x, shards)
    for place, axis in axes.items():
        if place not in shards:
            start, end = _serving(_own_span(division, axis.name), axis.group)
            x = x.narrow(place, start, end - start)
    return x


def _check_size(division: _Division, option: str, x: Any, place: int, axis: Axis) -> None:
    """Refuses an array whose axis has not the whole size, or whose groups some rank would use unequally."""
    whole, group = division.sizes[axis.name], axis.group
    size = (whole + group - 1) // group
    if x.shape[place] != size:
        raise ValueError(
            f"{division.op}: {option} has {x.shape[place]} along axis {place}, which does not suit the {whole} of "
            f"{axis.name}; in a call with DTensors, every array has its whole shape"
        )
    if group == 1:
        return
    for start, end in _spans(division, axis.name, whole):
        has_whole_groups = start % group == 0 and (end % group == 0 or end == whole)
        if start != end and not has_whole_groups and start // group != (end - 1) // group:
            raise NotImplementedError(
                f"{division.op}: {option} serves {axis.name} in groups of {group}, but one rank has those from {start} "
                f"up to {end}; each rank must have whole groups, or a part of one"
            )


def _lines_up(division: _Division, axis: Axis, size: int) -> bool:
    """Whether sharding an axis of this size gives every rank just the elements that serve its part of the work."""
    if axis.group == 1:
        return True
    needed = [_serving(span, axis.group) for span in _spans(division, axis.name, division.sizes[axis.name])]
    return needed == _spans(division, axis.name, size)


def _to_local(division: _Division, option: str, x: Any, shards: Axes) -> Any:
    """Returns this rank's tensor, once these axes are sharded and all others are whole."""
    # These are two steps, so that the gradient of a Partial tensor is never Partial, which torch 2.6 would not sum.
    x = _reduced(x).redistribute(placements=_placements(division, shards, summed=()))
    # Ranks that use the same elements for different parts of the work each find a part of their gradient.
    local = x.to_local(grad_placements=_placements(division, shards, summed=tuple(division.sizes)))
    _check_shard(division, option, local, shards)
    return local


def _written_part(division: _Division, option: str, x: Any, axes: Axes) -> Any:
    """Returns this rank's part of an array that is written in place. A copy would not do, so it must be there."""
    axes = _placed(axes, x.ndim, division.sizes)
    wanted = _placements(division, axes, summed=(SUMMED,))
    if not isinstance(x, DTensor) or list(x.placements) != wanted:
        raise ValueError(f"{division.op} writes {option} in place, so it must be a DTensor with placements {wanted}")
    for place, axis in axes.items():
        _check_size(division, option, x, place, axis)
    local = x.to_local()
    _check_shard(division, option, local, axes)
    return local


def _check_shard(division: _Division, option: str, local: Any, axes: Axes) -> None:
    """Refuses a local tensor that is not what its placements say, as `from_local` allows. Only its rank can tell."""
    for place, axis in axes.items():
        start, end = _serving(_own_span(division, axis.name), axis.group)
        if local.shape[place] != end - start:
            raise ValueError(
                f"{division.op}: this rank has {local.shape[place]} of {option} along axis {place}, where Shard gives "
                f"it {end - start}; uneven shards must be cut as by torch.chunk"
            )


def _placements(division: _Division, axes: Axes, summed: tuple[str, ...]) -> list[Any]:
    """Returns the placements of an array with these axes. It is Partial over the `summed` axes that it lacks."""
    places = {axis.name: place for place, axis in axes.items()}
    placements = []
    for name in division.names:
        if name in places:
            placements.append(Shard(places[name]))
        else:
            placements.append(Partial() if name in summed else Replicate())
    return placements


def _own_seed(division: _Division, seed: Any, device: Any) -> Any:
    """Returns this rank's seed for dropout. Replicas get the same and all others differ, however torch was seeded."""
    if seed is None:
        seed = torch.randint(DROPOUT_SEEDS, (1,), dtype=torch.int64, device=device)
    mesh, part, placements = division.mesh, 0, []
    for dimension, index in enumerate(mesh.get_coordinate()):
        is_split = division.names[dimension] is not None
        if is_split:
            part = part * mesh.size(dimension) + index
        placements.append(Replicate() if is_split or mesh.size(dimension) == 1 else Partial("max"))
    agreed = _reduced(DTensor.from_local(seed, mesh, placements)).to_local()  # replicas take the highest of theirs
    return agreed ^ (part * _SEED_STEP % DROPOUT_SEEDS)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keep_shifted(function: Callable[..., Any], name: str, *firsts: int) -> str:
    """Keeps what `_shifted` gives, and returns its attribute. Compiled code checks the function by its `name`.

    torch.compile can fetch a function that was made outside its trace, but cannot take one as a constant.
    """
    shifted = _shifted(function, firsts, strict_function(function))
    attribute = f"at_{id(shifted):x}"
    setattr(_for_compiled_code, attribute, shifted)
    return attribute


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def _shifted(function: Callable[..., Any], firsts: tuple[int, ...], key: Any) -> Callable[..., Any]:
    """Returns tile code that calls a user's function with indices into the whole arrays, not into this rank's parts.

    It is made once, since each function object is compiled. `key` tells apart functions that are equal.
    """

    def shifted(*arguments: Any) -> Any:
        indices = [x + first if first else x for x, first in zip(arguments, firsts)]
        return function(*indices, *arguments[len(firsts) :])

    return shifted


# From this rank's results to the caller's.


def _check_summable(dtype: Any, asked_for: Any) -> None:
    """Refuses a type in which the ranks' parts of a product would not add up to it."""
    is_wide_float = dtype.is_floating_point and dtype.itemsize > 1
    if asked_for is not None and not is_wide_float:
        raise NotImplementedError(f"matmul cannot give {dtype} if the summed axis is sharded; leave out out_dtype")


def _joined(division: _Division, part: Any, axes: Axes) -> Any:
    """Returns the DTensor of which this rank has computed this part."""
    axes = _placed(axes, part.ndim, division.sizes)
    placements = _placements(division, axes, summed=(SUMMED,))
    shape = [division.sizes[axes[place].name] if place in axes else size for place, size in enumerate(part.shape)]
    if all(shape[place] % len(_spans(division, axis.name, 0)) == 0 for place, axis in axes.items()):
        whole = DTensor.from_local(part, division.mesh, placements)  # the form in which compiled sizes can vary
    else:
        strides = tuple([math.prod(shape[place + 1 :]) for place in range(len(shape))])
        whole = DTensor.from_local(part, division.mesh, placements, shape=torch.Size(shape), stride=strides)
    return _WithSummedGradient.apply(whole) if SUMMED in division.sizes and part.requires_grad else whole


class _WithSummedGradient(torch.autograd.Function):  # type: ignore[misc]
    """Passes on a Partial tensor, and sums its gradient if that is Partial too.

    Each part of a sum has the whole gradient. The `from_local` of torch 2.6 would give each rank only its own part.
    """

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        return x.detach()  # x itself could not be changed in place afterwards

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _reduced(gradient)


def _reduced(x: Any) -> Any:
    """Returns a DTensor that is replicated wherever this one is Partial."""
    if not any(each.is_partial() for each in x.placements):
        return x
    return x.redistribute(placements=[Replicate() if each.is_partial() else each for each in x.placements])
