"""The short causal convolution that comes before a delta rule. Each channel has a few weights of its own.

    out[t] = bias + weight[0] x[t - width + 1] + ... + weight[width - 1] x[t]

Before a sequence's first token, x comes from its state, whose rows are the `width - 1` inputs before, oldest first.

    x, out              [batch, length, channels]
    weight, bias        [channels, width] and [channels]
    initial, final      [sequences or slots, rows, channels]
    offsets             [sequences + 1]; with them there is one batch, which they cut into sequences

With draft tokens, the next call may go on after any of them. So the state then keeps them all, after the `width - 2`
inputs before the first. If `accepted` of them turn out right, the rows that count start at `accepted - 1`.
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.indices import narrowed
from raddle.kernels.slots import NOWHERE, Slots, last_accepted, slot_of
from raddle.kernels.types import Span

AT_ONCE = 4  # tokens that are loaded together, so that their waits for memory overlap


class Stretch(NamedTuple):
    """Sequence n, whose tokens lie in `batch` from `start` up to `end`, and the first of a work item's."""

    n: rd.Scalar
    batch: rd.Scalar
    start: rd.Scalar
    end: rd.Scalar
    first: rd.Scalar


@rd.kernel
def convolve(
    x: rd.Array, weight: rd.Array, bias: rd.Array | None,
    initial: rd.Array | None, offsets: rd.Array | None, slots: Slots[rd.Array], out: rd.Array, final: rd.Array,
    *, width: int, silu: bool, BT: int = 64, BC: int = 512,
) -> None:  # fmt: skip
    """Sets `out`, with zeros in any spare rows, and takes each sequence's state from `initial` to `final`.

    A work item has BC channels of up to BT tokens, which must be at least `width`. So only a sequence's first item
    reads the state, and that item can update it too.
    """
    for i, j in rd.parallel(count_stretches(x, offsets, BT), rd.cdiv(x.shape[2], BC)):
        n, batch, start, end, first = stretch_of(x, offsets, i, BT)
        channels = rd.span(j * BC, BC)
        last = rd.minimum(first + BT, end)
        is_spare = offsets is not None and n == offsets.shape[0] - 1
        slot = NOWHERE if is_spare else slot_of(slots, n)
        history = History(x, batch, start, initial, slot, last_accepted(slots, n) + width - 1, channels)
        taps = [weight[channels, tap].astype(rd.float32) for tap in tuple(range(width))]
        shift = rd.zeros(BC) if bias is None else bias[channels].astype(rd.float32)

        earlier = [history.at(first - back) for back in tuple(range(width - 1, 0, -1))]
        for t in range(first, last, AT_ONCE):
            loaded = [x[batch, t + step, channels] for step in tuple(range(AT_ONCE))]
            inputs = earlier + [token.astype(rd.float32) for token in loaded]
            for step in tuple(range(AT_ONCE)):
                if t + step < last:
                    total = sum((tap * token for tap, token in zip(taps, inputs[step:])), shift)
                    activated = total * rd.sigmoid(total) if silu else total
                    out[batch, t + step, channels] = rd.where(is_spare, 0.0, activated)
            earlier = inputs[AT_ONCE:]

        # A row comes from x, or from a row that is no earlier, so a pool can be updated in this order.
        if first == start and (slots.accepted is None or start < end):
            rows = width - 1 if slots.accepted is None else min(width - 2 + end - start, final.shape[1])
            oldest = end - (width - 1) if slots.accepted is None else start - (width - 2)
            for row in range(rows):
                final[slot, row, channels] = history.at(oldest + row)


class History(NamedTuple):
    """Some channels of a sequence's inputs, those that its state has too."""

    x: rd.Array
    batch: rd.Scalar
    start: rd.Scalar
    states: rd.Array | None
    slot: rd.Scalar
    rows: rd.Scalar  # of the state, which come before token `start`
    channels: Span

    def at(self, t: rd.Scalar) -> rd.Tile:
        """The input of token t, in fp32."""
        if t >= self.start:
            token = self.x[self.batch, t, self.channels].astype(rd.float32)
        elif self.states is None:
            token = rd.zeros(self.channels.size)
        else:
            token = self.states[self.slot, self.rows + t - self.start, self.channels].astype(rd.float32)
        return token


def count_stretches(x: rd.Array, offsets: rd.Array | None, BT: int) -> rd.Scalar:
    """How many stretches of BT tokens are enough. Even an empty sequence has one, for its state."""
    if offsets is None:
        return x.shape[0] * rd.maximum(rd.cdiv(x.shape[1], BT), 1)
    return x.shape[1] // BT + offsets.shape[0]


def stretch_of(x: rd.Array, offsets: rd.Array | None, i: rd.Scalar, BT: int) -> Stretch:
    """Stretch i. The spare rows of a packed batch count as one more sequence.

    Those of packed sequence n start at number `offsets[n] // BT + n`. That may leave one with no tokens between two.
    """
    length = x.shape[1]
    if offsets is None:
        each = rd.maximum(rd.cdiv(length, BT), 1)
        return Stretch(i // each, i // each, 0, length, i % each * BT)

    def start_of(n: rd.Scalar) -> rd.Scalar:
        return rd.minimum(rd.maximum(narrowed(offsets[n]), 0), length)

    n, after = 0, offsets.shape[0]
    while after - n > 1:  # the sequence is from n up to `after`
        middle = (n + after) // 2
        if start_of(middle) // BT + middle <= i:
            n = middle
        else:
            after = middle
    start = start_of(n)
    end = length if after == offsets.shape[0] else start_of(after)
    return Stretch(n, 0, start, end, start + (i - start // BT - n) * BT)
