"""Checks of the slots with which the delta rule and its convolution update a pool of states."""

import numbers
from typing import Any

import numpy as np

from raddle.api.arguments import View
from raddle.ir.types import MAX_SIZE, Data
from raddle.kernels.slots import Slots
from raddle.ops.checks import INDEX_TYPES, expect


def checked_slots(slots: Slots[View], state: View | None, sequences: int, with_drafts: bool = False) -> Slots[View]:
    """Returns the slots as the kernels take them. It refuses any that do not suit so many sequences.

    If `with_drafts`, they may have a second axis.
    """
    own, accepted, checkpoints, padding = slots
    if own is None:
        for name, x in ("accepted", accepted), ("checkpoint_slots", checkpoints), ("padding_slot", padding):
            if x is not None:
                raise ValueError(f"{name} is for a pool of states, so it needs slots too")
        return slots
    has_shape = own.shape[:1] == (sequences,) and len(own.shape) <= (2 if with_drafts else 1)
    if state is None or not has_shape or own.dtype not in INDEX_TYPES:
        raise ValueError(f"slots must have an int32 or int64 index into the state for each of {sequences} sequences")
    expect("accepted", accepted, (sequences,), dtypes=INDEX_TYPES)
    if checkpoints is not None:
        if len(checkpoints.shape) != 2 or checkpoints.shape[0] != sequences:
            raise ValueError(f"checkpoint_slots must be [{sequences} sequences, checkpoints], not {checkpoints.shape}")
        expect("checkpoint_slots", checkpoints, checkpoints.shape, dtypes=INDEX_TYPES)
    if padding is None:
        return slots
    if isinstance(padding, bool) or not isinstance(padding, numbers.Integral) or not 0 <= int(padding) <= MAX_SIZE:
        raise ValueError(f"padding_slot must be None or the number of a slot, not {padding!r}")
    return slots._replace(padding=int(padding))


# The rest read the caller's own arrays, so they are for `Recipe.check`.


def read(x: Any) -> Data:
    """Returns the contents of an array of integers, of any library."""
    return np.array(x.tolist(), np.int64).reshape(tuple(x.shape))


def lengths_of(sequences: int, length: int, offsets: Any) -> Data:
    """Returns the tokens of each sequence. Without offsets, all have this length."""
    return np.full(sequences, length) if offsets is None else np.diff(read(offsets))


def is_real(slots: Data, padding: int | None) -> Data:
    """Returns whether each slot marks no padding."""
    return np.asarray((slots >= 0) & (slots != padding))


def check_used(name: str, used: Data, pool_size: int, padding: int | None) -> None:
    """Refuses a list of the slots that a call uses, if one is outside the pool or comes twice."""
    slots, uses = np.unique(used[is_real(used, padding)], return_counts=True)
    if len(slots) and slots[-1] >= pool_size:
        raise ValueError(f"{name} has {slots[-1]}, but the state has only {pool_size}")
    if (uses > 1).any():
        raise ValueError(f"{name} has {slots[uses > 1][0]} twice, and a slot can take only one state")


def check_drafts(lengths: Data, accepted: Data, most: int, room: str) -> None:
    """Refuses sequences that bring, or have had accepted, more tokens than the most for which there is `room`."""
    if len(lengths) and lengths.max() > most:
        raise ValueError(f"a sequence has {lengths.max()} tokens, but there are {room} for only {most}")
    wrong = accepted[(accepted < 1) | (accepted > most)]
    if len(wrong):
        raise ValueError(f"accepted has {wrong[0]}, but must be from 1 to {most}, for which there are {room}")
