"""Quick tests that a call's tensors are like an earlier call's. Torch's own guards do most of the work, in C++."""

import itertools
import math
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from raddle.api.arguments import ALIGNMENT
from raddle.api.resizing import Numbers, Reader
from raddle.language.reads import Reads

Addresses = Callable[[Sequence[Any]], list[int] | None]  # of tensors, if they have a call's shapes, strides and types


def addresses_if_alike(inputs: Sequence[Any], reads: Reads, varying: Collection[int] = ()) -> Addresses:
    """Returns a function that gives the addresses of other tensors, if they are like these and `reads` are unchanged.

    An input may be None. It must then be None among the others too, and its address is 0. One that is given twice must
    be so again. Any numbers at the `varying` places may differ; the places count each tensor's shape, then its strides.
    """
    torch = sys.modules["torch"]
    firsts = [next(place for place, y in enumerate(inputs) if y is x) for x in inputs]
    is_checked = [x is not None and firsts[place] == place for place, x in enumerate(inputs)]
    absent = [place for place, x in enumerate(inputs) if x is None]
    repeats = [(place, first) for place, first in enumerate(firsts) if first != place and place not in absent]
    is_plain = all(is_checked)

    # The shape and then the strides of each tensor that is checked, with None for any number that may differ.
    layouts: dict[int, list[int | None]] = {}
    places = itertools.count()
    for x, first in zip(inputs, firsts):
        if x is not None:
            layout = layouts.setdefault(first, [None] * 2 * x.ndim)
            for at, number in enumerate((*x.shape, *x.stride())):
                if next(places) not in varying:
                    layout[at] = number
    guards = torch._C._dynamo.guards.TensorGuards(
        *itertools.compress(inputs, is_checked),
        dynamic_dims_sizes=[layout[: len(layout) // 2] for layout in layouts.values()],
        dynamic_dims_strides=[layout[len(layout) // 2 :] for layout in layouts.values()],
    )
    are_alike, address_of = guards.check, torch.Tensor.data_ptr

    def addresses(others: Sequence[Any]) -> list[int] | None:
        if not are_alike(*(others if is_plain else itertools.compress(others, is_checked))):
            return None
        if reads and not reads.unchanged():
            return None
        if is_plain:
            return [*map(address_of, others)]
        for place in absent:
            if others[place] is not None:
                return None
        for place, first in repeats:
            if others[place] is not others[first]:
                return None
        return [0 if x is None else address_of(x) for x in others]

    return addresses


def if_shared_alike(addresses: Addresses, first: int, second: int, is_shared: bool) -> Addresses:
    """Returns a function that also wants the tensors at two places to start together, or else not to."""

    def checked(others: Sequence[Any]) -> list[int] | None:
        found = addresses(others)
        return found if found and (found[first] == found[second]) == is_shared else None

    return checked


def reader(inputs: Sequence[Any], addresses: Addresses, varying: Sequence[int]) -> Reader:
    """Returns a reader for a family of calls like this one, given the function that tests their tensors.

    It wants each tensor to have memory, at an aligned address.
    """
    tensor = sys.modules["torch"].Tensor
    count_absent = sum(x is None for x in inputs)
    places = itertools.count()
    sources: list[tuple[Callable[[Any], Sequence[int]], int]] = []  # the shapes and strides in which anything varies
    is_wanted: list[bool] = []  # for each of their numbers
    for place, x in enumerate(inputs):
        for numbers_of in () if x is None else (operator.attrgetter("shape"), tensor.stride):
            varies = [next(places) in varying for _ in x.shape]
            if any(varies):
                sources.append((numbers_of, place))
                is_wanted += varies

    def read(others: Sequence[Any]) -> tuple[Numbers, list[int]] | None:
        found = addresses(others)
        if not found or math.gcd(ALIGNMENT, *found) != ALIGNMENT or found.count(0) != count_absent:
            return None
        numbers: list[int] = []
        for numbers_of, place in sources:
            numbers += numbers_of(others[place])
        return tuple(itertools.compress(numbers, is_wanted)), found

    return read
