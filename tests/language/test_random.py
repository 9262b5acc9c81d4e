"""`rd.random` is Philox4x32-10, and makes a block once for four neighbours."""

import numpy as np
import pytest
from support import blank, kernel_from, opcodes, sass

import raddle as rd
from raddle.ir.philox import philox

# From Random123's kat_vectors: a counter, a key, and the words that they give.
KNOWN_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


@pytest.mark.parametrize("texts", KNOWN_ANSWERS)
def test_known_answers(texts):
    counter, key, words = ([int(word, 16) for word in text.split()] for text in texts)
    assert philox(counter, key) == words


def expected(seed, counters):
    def one(seed, counter):
        block = int(counter) // 4
        return int(philox([block, block >> 32, 0, 0], [seed, seed >> 32])[counter % 4] >> 8) / 2**24

    return np.vectorize(one)(seed, counters)


@rd.kernel
def draw(places, out, seed, start):
    row, column = rd.arange(3)[:, None], rd.arange(out.shape[2])
    out[0, :, :] = rd.random(seed, start + row * 1001 + column)
    out[1, :, :] = rd.random(seed, places[:, :])
    out[2, :, :] = rd.random(seed + row, column)
    out[3, :, :] = rd.random(column, start)
    out[4, :, :] = rd.random(seed, start)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("seed", "start", "dtype", "columns"),
    [(0, -8, rd.int32, 512), (-(2**62) + 5, 2**34 - 6, rd.int64, 132), (-3, 7, rd.uint32, 37)],
)
def test_each_counter_gets_its_word(device, seed, start, dtype, columns):
    row, column = np.arange(3)[:, None], np.arange(columns)
    places = np.random.default_rng(0).integers(-9, 9, (3, columns)).astype(dtype)
    device.run(draw, places, out := blank(5, 3, columns), seed, start)
    given = (seed, start + row * 1001 + column), (seed, places), (seed + row, column), (column, start), (seed, start)
    some = np.s_[:, :: max(1, columns // 64) | 1]
    for got, pair in zip(out, given):
        np.testing.assert_array_equal(got[some], expected(*(np.broadcast_to(x, got.shape)[some] for x in pair)))


@pytest.mark.long
def test_dropout_makes_a_block_for_four_elements():
    kernel = kernel_from("""def f(x, out, seed):
    for i in rd.parallel(rd.cdiv(x.shape[0], 4096)):
        kept = rd.random(seed, i * 4096 + rd.arange(4096)) >= 0.1
        out[rd.span(i * 4096, 4096)] = rd.where(kept, x[rd.span(i * 4096, 4096)] * 1.11, 0)
    """)
    plan = kernel.compile(*[rd.spec((1 << 24,), rd.bfloat16)] * 2, 2**40)
    counts = opcodes(sass(plan))
    elements = counts["I2FP"]  # of each thread
    assert elements >= 8 and counts["LOP3"] < 8 * elements
