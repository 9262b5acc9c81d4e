"""The short causal convolution's gradients, against float64 autograd of torch's own."""

import itertools

import numpy as np
import pytest
import torch
from support import error, normal

import raddle as rd
from raddle.ops._convolution import causal_conv_backward

LIMITS = {rd.bfloat16: 3e-3, rd.float16: 4e-4, rd.float32: 2e-6}
CHANNELS = 24


def convolved(x, weight, bias, state, offsets=None, silu=False):
    """The output, without any spare rows, and the final states."""
    sequences = x if offsets is None else [x[0, start:end] for start, end in itertools.pairwise(offsets)]
    rows, outs, finals = weight.shape[1] - 1, [], []
    for n, tokens in enumerate(sequences):
        joined = torch.cat([x.new_zeros(rows, x.shape[2]) if state is None else state[n], tokens])
        finals.append(joined[-rows:])
        padded = torch.nn.functional.pad(joined.T, (0, 1))  # torch refuses a result with no tokens
        outs.append(torch.nn.functional.conv1d(padded, weight[:, None], bias, groups=len(weight)).T[:-1])
    out = torch.cat(outs)
    return torch.nn.functional.silu(out) if silu else out, torch.stack(finals)


def check(device, given, d_out, d_final, offsets=None, silu=False):
    """Checks the gradients of `given`, which are x, the weight, the bias and the state, and returns them."""
    got = device.call(causal_conv_backward, *given, offsets, silu=silu, d_out=d_out, d_final=d_final)
    with torch.device("cpu"):
        leaves = [None if x is None else torch.tensor(np.float64(x), requires_grad=True) for x in given]
        out, final = convolved(*leaves, offsets, silu)
        loss = (out * torch.tensor(np.float64(d_out)).flatten(0, 1)[: len(out)]).sum()
        (loss if d_final is None else loss + (final * torch.tensor(np.float64(d_final))).sum()).backward()
    for x, mine, leaf in zip(given, got, leaves):
        if x is not None:
            assert mine.dtype == x.dtype
            assert error(mine, leaf.grad.numpy()) < LIMITS[x.dtype]
    return got


@pytest.mark.parametrize(
    ("width", "dtype", "channels"), [(4, rd.bfloat16, CHANNELS), (2, rd.float32, 515), (8, rd.float16, 3)], ids=str
)
@pytest.mark.sampled(3)
def test_a_batch(device, width, dtype, channels):
    weight, bias = normal(channels, width, dtype=dtype), normal(channels, dtype=rd.float32)
    state, d_final = [normal(2, width - 1, channels, dtype=dtype, seed=seed) for seed in (1, 2)]
    for length in 0, 2, 65:
        x, d_out = [normal(2, length, channels, dtype=dtype, seed=seed) for seed in (3, 4)]
        check(device, (x, weight, bias, state), d_out, d_final, silu=True)


@pytest.mark.long
def test_channels_first_with_nothing_but_weights(device):
    check(device, (normal(2, CHANNELS, 128).mT, normal(4, CHANNELS).T, None, None), normal(2, 128, CHANNELS), None)


def test_packed_sequences_see_neither_each_other_nor_the_spare_rows(device):
    offsets = np.int64([0, 1, 1, 131, 133, 138])
    x, d_out = normal(1, 210, CHANNELS), normal(1, 210, CHANNELS, seed=1)
    x[:, 138:] = d_out[:, 138:] = np.nan
    given = x, normal(CHANNELS, 4), normal(CHANNELS), normal(5, 3, CHANNELS)
    dx, *_ = check(device, given, d_out, normal(5, 3, CHANNELS, seed=2), offsets, silu=True)
    assert not dx[:, 138:].any()


@pytest.mark.parametrize("results", [(0,), (1,), (0, 1)], ids=["out", "final", "both"])
def test_autograd_repeats_every_bit(where, results):
    shapes = (1, 9, CHANNELS), (CHANNELS, 4), (CHANNELS,), (1, 3, CHANNELS)
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def gradients(function, given):
        made = function(*given, silu=True)
        loss = sum(made[i].square().sum() for i in results)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    got = gradients(rd.ops.causal_conv, leaves)
    torch.testing.assert_close(got, gradients(convolved, [x.double() for x in leaves]), rtol=1e-4, atol=1e-4)
    assert all(map(torch.equal, got, gradients(rd.ops.causal_conv, leaves)))


def test_a_pool_has_no_gradients():
    x, weight = torch.randn(1, 9, CHANNELS), torch.randn(CHANNELS, 4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="works in place here"):
        rd.ops.causal_conv(x, weight, state=torch.zeros(2, 3, CHANNELS), slots=torch.tensor([1]))
