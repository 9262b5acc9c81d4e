"""Cases whose arrays are out of L2, as they are in a model, where the other layers run between two calls."""

import itertools
from collections.abc import Callable
from typing import Any

from raddle.cli.bench import Call, Case
from raddle.ir.types import cdiv, round_up

ROTATED_BYTES = 150 << 20  # that are read before the same array comes again: three times an H100's L2
_MOST_COPIES = 64
_FEWEST_CALLS = 10  # in a graph


class Cold:
    """A function, and arguments for it of which each call gets the next copy.

    `read_bytes` is how much of them a call reads. By default it is all.
    """

    def __init__(self, function: Callable[..., Any], *arrays: Any, read_bytes: int = 0) -> None:
        self.function, self.arrays = function, arrays
        self.copies = min(_MOST_COPIES, cdiv(ROTATED_BYTES, read_bytes or sum(x.nbytes for x in arrays)))

    def rotating(self, copies: int) -> Call:
        """Returns a call that goes round so many copies. They are equal, so every call has the same result."""
        clones = [[x.clone() for x in self.arrays] for _ in range(copies - 1)]
        turns = itertools.cycle([[*self.arrays], *clones])
        return lambda: self.function(*next(turns))


def cold_case(name: str, ours: Cold, peer: str, theirs: Cold, flops: float = 0) -> Case:
    """Returns a case for CUDA graphs that each go round the copies a whole number of times."""
    copies = max(ours.copies, theirs.copies)
    calls = round_up(_FEWEST_CALLS, copies)
    return Case(name, ours.rotating(copies), peer, theirs.rotating(copies), flops, graph=True, graph_calls=calls)
