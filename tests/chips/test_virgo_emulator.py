"""The emulator of Virgo, on programs that Raddle did not make."""

from pathlib import Path

import numpy as np
import pytest
from chips_in_c import needs_tools

from raddle.targets.chips import clang
from raddle.targets.chips.virgo import port

pytestmark = needs_tools
SAMPLE = Path(__file__).with_name("virgo_sample")
RECORDED = np.load(SAMPLE / "sample.npz")


def emulated(*options, old="", new="", minds_overlap=False):
    """The process that has run the sample, in whose text `old` is replaced."""
    text = (SAMPLE / "sample.c").read_text(encoding="utf-8")
    assert old in text
    arguments = [*port.TARGET, *clang.BARE_OPTIONS, *options, "-T", str(SAMPLE / "sample.ld"), "sample.c"]
    image = clang.clang(arguments, {"sample.c": text.replace(old, new).encode()})
    memory = {0x80100000: RECORDED["inputs"].tobytes(), 0x80200000: bytes(RECORDED["output"].nbytes)}
    return port.emulate(image, memory, minds_overlap)


def test_it_gives_the_bits_that_the_authors_simulator_gave():
    assert emulated().stdout == RECORDED["output"].tobytes()


def test_it_stops_on_the_naive_form():
    assert b"the lanes disagree at a branch" in emulated("-DNAIVE").stderr


START = "  for (int t = 0; t < 2; t++) {\n"
LOADS = "loop(V, K, 0, 0x2f0);"


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        (START, f"__atomic_fetch_add((int*)0xff000000, 1, 0);{START}", "Virgo has no atomics"),
        (START, f'__asm__("lw x0, 2(%0)" :: "r"(0xff000000));{START}', "4 bytes at 0xff000002 is misaligned"),
        (START, f"*(volatile int*)0x10 = 1;{START}", "no memory at 0x00000010"),
        (START, f"((void (*)(int))(lane ? scores : store))(0);{START}", "the lanes disagree"),
        (START, f"if (warp == 5) return;{START}", "barrier 0 never opens"),
        (START, f"while (!*(volatile int*)0x80200000) {{}}{START}", "wait for something that never happens"),
        (LOADS, LOADS * 3, "queue of 4 overflows"),
        (LOADS, LOADS + '__asm__("csrwi 0xacc, 2");' * 2, "queue of 4 overflows"),
        (LOADS, "UNIT(0x28);", "sent without being counted"),
        ("ALONE(store, 0)", "store(0)", "several lanes send one command"),
        ("0x78), await_unit();", "0x78);", "ended without waiting for the matrix unit"),
        ("8 | 8 << 16 | 8ull << 32", "9 | 8 << 16 | 8ull << 32", "9 x 8 blocks overflow the accumulator"),
    ],
    ids=lambda x: x if " " in x and "(" not in x else "",
)
def test_it_stops_where_the_chip_would_go_wrong(old, new, saying):
    done = emulated("-march=rv32imaf", old=old, new=new)
    assert done.returncode == 1 and saying in done.stderr.decode()


def test_it_can_mind_a_product_that_does_not_wait_for_its_loads():
    assert b"may still be loading" in emulated(minds_overlap=True).stderr


def test_a_command_is_not_done_until_it_is_waited_for():
    """Here the wait comes only after the workers have read the scores."""
    done = emulated(
        old=f"{LOADS}\n  await_unit();\n}}\n\nvoid accumulate(int t) {{",
        new=f"{LOADS}}}\nvoid accumulate(int t) {{ await_unit();",
    )
    assert done.returncode == 0 and np.isnan(np.frombuffer(done.stdout, np.float32)).all()
