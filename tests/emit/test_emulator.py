"""The emulator notices faults that are planted in the generated text."""

import re

import pytest
from support import Emulator, blank, small

import raddle as rd


def chained(a, b, c, out):
    for i in rd.parallel(3):
        acc = rd.zeros((64, 64))
        for k in range(0, a.shape[1], 64):
            acc += a[rd.span(64 * i, 64), rd.span(k, 64)] @ b[rd.span(k, 64), :]
        out[rd.span(64 * i, 64), :] = rd.minimum(abs(acc), 3.0).astype(c.dtype) @ c[:, :]


def check(edit):
    given = small(170, 1024), small(1024, 64), small(64, 64), blank(170, 64, dtype=rd.bfloat16)
    Emulator(recompute=0, edit=edit).check(rd.kernel(chained), *given)


def test_the_text_as_it_is_passes():
    check(str)


WRONG = "Not equal to tolerance"
FAULTS = {
    "a descriptor's stride": (r"\(8 \* ROW >> 4\)", "(4 * ROW >> 4)", WRONG),
    "a descriptor's swizzle": (r"ROW == 128 \? 1", "ROW == 128 ? 2", WRONG),
    "a descriptor's step": (r"% 4 \* 32", "% 4 * 16", WRONG),
    "a store's swizzle": (r"\^ lane % 8\) \* 16", "^ lane % 4) * 16", WRONG),
    "an operand's fragment": (r'"r"\(\(a1\)\[0\]\), "r"\(\(a0\)\[1\]\)', '"r"((a0)[1]), "r"((a1)[0])', WRONG),
    "an accumulator's fragment": (r'("=f"\(x\[r \+ 0\]\[c \+ 0\]\)), ([^,]+)', r"\2, \1", WRONG),
    "no wait for a product": (r"mma_wait<0>\(\);", "", f"{WRONG}|in flight"),
    "no wait for an empty slot": (r"mbar_wait\(\w+_empty.*", "", f"{WRONG}|more arrivals|for ever"),
    "too many bytes expected": (r"(mbar_expect\(.*, )16384", r"\g<1>16400", "waits for ever at an mbarrier"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    pattern, replacement, saying = FAULTS[fault]
    with pytest.raises(AssertionError, match=saying):
        check(lambda text: re.sub(pattern, replacement, text))
