"""The gradients of the short causal convolution. convolution.py describes the arrays.

With dy for the gradient of an output before its activation:

    dx[t]         = weight[0] dy[t + width - 1] + ... + weight[width - 1] dy[t]
    d_weight[tap] = the sum over all t of dy[t] x[t - width + 1 + tap]
    d_bias        = the sum over all t of dy[t]

The initial state holds the inputs before a sequence's first token, so its gradient is the dx of those. The final state
is a copy of the last inputs, so its gradient is added to their dx.

Each stretch of tokens leaves its share of the two sums in `shares`, of [stretches, width + 1, channels], with that of
the bias last. A second kernel adds those up in a fixed order, so that every bit repeats.
"""

from typing import NamedTuple

import raddle as rd
from raddle.kernels.convolution import AT_ONCE, History, Stretch, count_stretches, stretch_of
from raddle.kernels.types import Span


class _InputGradients(NamedTuple):
    """Where a work item's dx goes: to the tokens of its stretch up to `last`, and before those to the state."""

    dx: rd.Array
    d_initial: rd.Array | None
    d_final: rd.Array | None
    stretch: Stretch
    last: rd.Scalar
    channels: Span
    rows: int  # of a state

    def store(self, t: rd.Scalar, gradient: rd.Tile) -> None:
        """Stores what the outputs give to the input of token t, unless that is another work item's."""
        n, batch, start, end, first = self.stretch
        if self.d_final is not None and t >= end - self.rows:
            gradient += self.d_final[n, t - (end - self.rows), self.channels]
        if first <= t and t < self.last:
            self.dx[batch, t, self.channels] = gradient
        if self.d_initial is not None and first == start and t < start:
            self.d_initial[n, t - (start - self.rows), self.channels] = gradient


@rd.kernel
def convolve_backwards(
    x: rd.Array, weight: rd.Array, bias: rd.Array | None, initial: rd.Array | None, offsets: rd.Array | None,
    d_out: rd.Array, d_final: rd.Array | None, dx: rd.Array, d_initial: rd.Array | None, shares: rd.Array,
    *, width: int, silu: bool, BT: int = 64, BC: int = 512,
) -> None:  # fmt: skip
    """Sets `dx`, with zeros in any spare rows, and `d_initial`, and fills `shares`.

    A work item has BC channels of up to BT tokens. It goes on for `width - 1` more, whose outputs read its inputs too.
    """
    for i, j in rd.parallel(count_stretches(x, offsets, BT), rd.cdiv(x.shape[2], BC)):
        stretch = n, batch, start, end, first = stretch_of(x, offsets, i, BT)
        channels = rd.span(j * BC, BC)
        last = rd.minimum(first + BT, end)
        d_taps, d_shift = [rd.zeros(BC)] * width, rd.zeros(BC)

        if offsets is not None and n == offsets.shape[0] - 1:  # the spare rows
            for t in range(first, last):
                dx[batch, t, channels] = 0.0
        else:
            history = History(x, batch, start, initial, n, width - 1, channels)
            results = _InputGradients(dx, d_initial, d_final, stretch, last, channels, width - 1)
            taps = [weight[channels, tap].astype(rd.float32) for tap in tuple(range(width))]
            shift = rd.zeros(BC) if bias is None else bias[channels].astype(rd.float32)

            earlier = [history.at(first - back) for back in tuple(range(width - 1, 0, -1))]
            pending = [rd.zeros(BC)] * (width - 1)  # the dx of those inputs so far
            for t in range(first, last + width - 1, AT_ONCE):
                # Past the sequence's end, the index is outside the arrays, which then read as 0.
                tokens = [rd.where(t + step < end, t + step, -1) for step in tuple(range(AT_ONCE))]
                loaded = [(x[batch, token, channels], d_out[batch, token, channels]) for token in tokens]
                for step, (token, gradient) in enumerate(loaded):
                    inputs = [*earlier, token.astype(rd.float32)]
                    dy = gradient.astype(rd.float32)
                    if silu:
                        dy *= _slope_of_silu(sum((tap * each for tap, each in zip(taps, inputs)), shift))
                    if t + step < last:
                        d_taps, d_shift = [d_tap + dy * each for d_tap, each in zip(d_taps, inputs)], d_shift + dy

                    oldest, *pending = [so_far + tap * dy for tap, so_far in zip(taps, [*pending, rd.zeros(BC)])]
                    results.store(t + step - (width - 1), oldest)
                    earlier = inputs[1:]

        for row, share in enumerate([*d_taps, d_shift]):
            shares[i, row, channels] = share


def _slope_of_silu(y: rd.Tile) -> rd.Tile:
    """The derivative of y sigmoid(y)."""
    sigmoid = rd.sigmoid(y)
    return sigmoid * (1 + y * (1 - sigmoid))


@rd.kernel
def sum_shares(shares: rd.Array, d_weight: rd.Array, d_bias: rd.Array | None, *, BM: int = 32, BC: int = 64) -> None:
    """Sets `d_weight` and `d_bias`. A work item has BC channels of one tap or of the bias."""
    width = d_weight.shape[1]
    for row, j in rd.parallel(width if d_bias is None else width + 1, rd.cdiv(shares.shape[2], BC)):
        channels = rd.span(j * BC, BC)
        sums = rd.zeros((BM, BC))
        for first in range(0, shares.shape[0], BM):
            sums += shares[rd.span(first, BM), row, channels]
        total = sums.sum(axis=0)
        if row < width:
            d_weight[channels, row] = total
        elif d_bias is not None:
            d_bias[channels] = total
