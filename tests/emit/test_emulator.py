"""The emulator notices faults that are planted in the generated text."""

import re
from typing import NamedTuple

import pytest
from support import Emulator, blank, small

import raddle as rd
from raddle.targets.nvidia.emit.recompute import Recompute


def chained(a, b, c, out):
    """Products with a left operand in shared memory, then one with it in registers, and a store by TMA."""
    for i in rd.parallel(3):
        acc = rd.zeros((64, 64))
        for k in range(0, a.shape[1], 64):
            acc += a[rd.span(64 * i, 64), rd.span(k, 64)] @ b[rd.span(k, 64), :]
        out[rd.span(64 * i, 64), :] = rd.minimum(abs(acc), 3.0).astype(c.dtype) @ c[:, :]


def check(edit):
    """Emulates the kernel's text as `edit` leaves it, and compares the result with the plain loop's."""
    given = small(170, 1024), small(1024, 64), small(64, 64), blank(170, 64, dtype=rd.bfloat16)
    Emulator(recompute=Recompute.NOTHING, edit=edit).check(rd.kernel(chained), *given)


def test_the_text_as_it_is_passes():
    check(lambda text: text)


WRONG = "Not equal to tolerance"


class Fault(NamedTuple):
    """A substitution in the text, and a pattern for the failure that it must lead to."""

    pattern: str
    replacement: str
    saying: str = WRONG


FAULTS = {
    "a descriptor's stride": Fault(r"\(8 \* ROW >> 4\)", "(4 * ROW >> 4)"),
    "a descriptor's swizzle": Fault(r"ROW == 128 \? 1", "ROW == 128 ? 2"),
    "a descriptor's step": Fault(r"% 4 \* 32", "% 4 * 16"),
    "a store's swizzle": Fault(r"\^ lane % 8\) \* 16", "^ lane % 4) * 16"),
    "an operand's fragment": Fault(r'"r"\(\(a1\)\[0\]\), "r"\(\(a0\)\[1\]\)', '"r"((a0)[1]), "r"((a1)[0])'),
    "an accumulator's fragment": Fault(r'("=f"\(x\[r \+ 0\]\[c \+ 0\]\)), ([^,]+)', r"\2, \1"),
    "no wait for a product": Fault(r"mma_wait<0>\(\);", "", f"{WRONG}|in flight"),
    "no wait for an empty slot": Fault(r"mbar_wait\(\w+_empty.*", "", f"{WRONG}|more arrivals|for ever"),
    "too many bytes expected": Fault(r"(mbar_expect\(.*, )16384", r"\g<1>16400", "waits for ever at an mbarrier"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    fault = FAULTS[name]
    with pytest.raises(AssertionError, match=fault.saying):
        check(lambda text: re.sub(fault.pattern, fault.replacement, text))
