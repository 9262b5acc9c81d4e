"""Which slots of a pool of states a sequence starts from, and writes."""

from typing import Generic, NamedTuple

import raddle as rd
from raddle.kernels.indices import narrowed
from raddle.kernels.types import ArrayT

NOWHERE = -1  # as any index outside an array, it reads as 0, and what is written there is lost


class Slots(NamedTuple, Generic[ArrayT]):
    """With no `own`, there is no pool, and sequence n has state n."""

    own: ArrayT | None = None  # [sequences]; or [sequences, drafts], with a slot for the state after each token
    accepted: ArrayT | None = None  # [sequences]: how many of the last call's tokens count
    checkpoints: ArrayT | None = None  # [sequences, count]: for the states after equal numbers of tokens
    padding: int | None = None  # a slot that stands for none, as the negative ones do


def has_drafts(slots: Slots[rd.Array]) -> bool:
    """Whether each token has a slot, so that a sequence's last state needs no other."""
    return slots.own is not None and slots.own.ndim == 2


def last_accepted(slots: Slots[rd.Array], n: rd.Scalar) -> rd.Scalar:
    """The number of the last call's token after which sequence n goes on."""
    return 0 if slots.accepted is None else narrowed(slots.accepted[n]) - 1


def slot_of(slots: Slots[rd.Array], n: rd.Scalar) -> rd.Scalar:
    """The index of the state that sequence n starts from. Unless there are drafts, it ends there too."""
    if slots.own is None:
        return n
    if has_drafts(slots):
        return slot_in(slots, slots.own, n, last_accepted(slots, n))
    return _unless_padding(slots, narrowed(slots.own[n]))


def slot_in(slots: Slots[rd.Array], table: rd.Array, n: rd.Scalar, column: rd.Scalar) -> rd.Scalar:
    """Sequence n's slot in this column of a table. A column outside the table must not read as slot 0."""
    is_inside = (column >= 0) & (column < table.shape[1])
    return rd.where(is_inside, _unless_padding(slots, narrowed(table[n, column])), NOWHERE)


def _unless_padding(slots: Slots[rd.Array], slot: rd.Scalar) -> rd.Scalar:
    """The slot, or NOWHERE if it is the one that marks padding."""
    return slot if slots.padding is None else rd.where(slot == slots.padding, NOWHERE, slot)
