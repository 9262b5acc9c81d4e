"""Every way in which a value can pass between roles. Each reader sees what the plain loop would show it."""

import textwrap

import numpy as np
import pytest
from support import blank, kernel_from, refused, small

import raddle as rd

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
HEAD = """
def f(data, out0, out1, out2, out3, n):
    def pinned(role, function):
        def call(*args):
            with rd.role(role):
                return function(*args)
        return call
    def keeper(out):
        def keep(item, i, x):
            out[item, i, :, :] = x
        return keep
    make = pinned("p0", lambda item, i: data[item + i, :, :] + 1)
    step = [pinned(f"p{k}", lambda x: x * 2 - 1) for k in range(4)]
    keep = [pinned(f"p{k}", keeper(out)) for k, out in enumerate([out0, out1, out2, out3])]
    for item in rd.parallel(3):
        t0, t1, t2 = (rd.full((16, 32), k + 5.0) for k in range(3))
"""
# Each shape, with the (producer, consumers) of the channels that it needs.
SHAPES = {
    "two consumers": (
        """
        for i in range(n):
            x = make(item, i)
            keep[1](item, i, x)
            keep[2](item, i, step[2](x))
        """,
        ["p0>p1,p2"],
    ),
    "distance one": (
        """
        prev = t0
        for i in range(n):
            x = make(item, i)
            keep[1](item, i, prev)
            prev = x
        """,
        ["p0>p1"],
    ),
    "distance two": (
        """
        prev, older = t0, t1
        for i in range(n):
            x = make(item, i)
            keep[1](item, i, older), keep[2](item, i, older)
            prev, older = x, prev
        """,
        ["p0>p1,p2"],
    ),
    "distances one and two": (
        """
        prev = older = t0
        for i in range(n):
            x = make(item, i)
            with rd.role("p1"):
                out1[item, i, :, :] = prev * 8 + older
            with rd.role("p2"):
                out2[item, i, :, :] = prev * prev - older
            prev, older = x, prev
        """,
        ["p0>p1,p2"],
    ),
    "computed initial values": (
        """
        prev, older = make(item, 8), make(item, 9)
        for i in range(n):
            keep[1](item, i, older)
            prev, older = make(item, i), prev
        """,
        ["p0>p1", "p0>p1"],
    ),
    "fork": (
        """
        a, b, c = t0, t1, t2
        for i in range(n):
            x = make(item, i)
            keep[1](item, i, a), keep[2](item, i, b), keep[3](item, i, c)
            a, b, c = x, a, a
        """,
        ["p0>p1,p2,p3"],
    ),
    "relay": (
        """
        a, b, c = t0, t1, t2
        for i in range(n):
            keep[3](item, i, c)
            a, b, c = make(item, i), step[1](a), step[2](b)
        """,
        ["p0>p1", "p1>p2", "p2>p3"],
    ),
    "self recursion": (
        """
        s = t0
        for i in range(n):
            s = step[0](s)
        keep[0](item, 0, s)
        """,
        [],
    ),
    "self recursion with an outside reader": (
        """
        s = t0
        for i in range(n):
            s = step[0](s)
            keep[1](item, i, s)
        """,
        ["p0>p1"],
    ),
    "an outside reader of the old state": (
        """
        s = t0
        for i in range(n):
            keep[1](item, i, s)
            s = step[0](s)
        """,
        ["p0>p1"],
    ),
    "conditional consumer": (
        """
        for i in range(n):
            x = make(item, i)
            keep[1](item, i, x if (i + item) % 3 == 0 else t1)
            if i % 2:
                keep[2](item, i, x)
        """,
        ["p0>p1", "p0>p2"],
    ),
    "round trip": (
        """
        for i in range(n):
            keep[0](item, i, step[1](make(item, i)))
        """,
        ["p0>p1", "p1>p0"],
    ),
    "round trip of three": (
        """
        s = t0
        for i in range(n):
            s = step[2](step[1](step[0](s)))
            keep[0](item, i, s)
        """,
        ["p0>p1", "p1>p2", "p2>p0"],
    ),
    "scalars": (
        """
        for i in range(n):
            with rd.role("p0"):
                x = data[item + i, 0, 0:2].sum()
            with rd.role("p1"):
                for j in range(int(x) % 3):
                    out1[item, i * 2 + j, :, :] = t0 * x
        """,
        ["p0>p0", "p0>p1"],  # the first joins the warps' parts of the sum
    ),
    "a carried value that nothing redefines": (
        """
        k = t0
        for i in range(n):
            unused = k + k
            keep[1](item, i, k)
        """,
        [],
    ),
    "read only after the loop": (
        """
        s = t0
        for i in range(n):
            s = step[0](s)
        keep[1](item, 0, s)
        """,
        ["p0>p1"],
    ),
    "an unpinned reader": (
        """
        prev = t0
        for i in range(n):
            x = make(item, i)
            out1[item, i, :, :] = x * prev
            prev = x
        """,
        ["p0>math"],
    ),
    "a reader that comes first": (
        """
        prev = t0
        for i in range(n):
            keep[0](item, i, prev)
            prev = step[1](data[item + i, :, :])
        """,
        ["p1>p0"],
    ),
}


def arguments(steps):
    """The data, an output for each of four roles, and the number of steps."""
    return small(12, 16, 32, dtype=rd.float32), *(blank(3, 16, 16, 32) for _ in range(4)), steps


def shaped(body):
    """The kernel with this body for each work item."""
    return kernel_from(HEAD + textwrap.indent(textwrap.dedent(body), " " * 8))


def route(channel):
    """Who fills the channel and who reads it, as `SHAPES` writes that."""
    consumers = sorted(role.name for role in channel.consumers)
    return f"{channel.producer.name}>{','.join(consumers)}"


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape(device, name):
    body, wanted = SHAPES[name]
    kernel, machine = shaped(body), rd.machine("h100").replace(multiprocessors=1)
    for steps in 0, 1, 2, 7:
        plan = device.check(kernel, *arguments(steps), machine=machine, schedule={"persistent": True})
    assert sorted(route(channel) for channel in plan._program.channels if channel.name != "item") == wanted


@pytest.mark.parametrize("name", ["round trip", "fork"])
def test_a_ring_of_one_slot_is_enough(device, name):
    kernel = shaped(SHAPES[name][0])
    depths = dict.fromkeys(kernel.compile(*arguments(5)).schedule["depths"], 1)
    device.check(kernel, *arguments(5), schedule={"depths": depths})


def test_a_reader_multiplies_the_slot_in_place(device):
    @rd.kernel
    def scaled(a, b, c, n):
        acc = rd.zeros((64, 64))
        for k in range(n):
            with rd.role("scaler"):
                t = b[k, :, :] * 2
            acc += a[k, :, :] @ t
        c[:, :] = acc

    plan = device.check(scaled, small(5, 64, 64), small(5, 64, 64, seed=1), blank(64, 64), 5)
    assert "read@math" not in str(plan)


def test_a_computed_address_goes_to_the_loader(device):
    @rd.kernel
    def hop(a, b, c, n):
        acc, at = rd.zeros((64, 64)), 0
        for _ in range(n):
            acc += a[at, :, :] @ b[:, :]
            at = int(acc.max()) % 5
        c[:, :] = acc

    plan = device.check(hop, small(5, 64, 64), small(64, 64), blank(64, 64), 6)
    assert not plan.report()["slow_paths"]
    assert any(x["consumers"] == ["loader"] for x in plan.report()["channels"])


def test_roles_see_each_others_stores_in_order(device):
    @rd.kernel
    def relay(x, n):
        for i in range(n):
            with rd.role("even"):
                x[2 * i + 1, :, :] = x[2 * i, :, :].T + 1
            with rd.role("odd"):
                x[2 * i + 2, :, :] = x[2 * i + 1, :, :] * 2

    device.check(relay, small(9, 32, 32, dtype=rd.float32), 4)


@pytest.mark.parametrize(
    ("manager", "saying"),
    [
        ("rd.role(-1)", "letters, digits and underscores"),
        ("rd.role('a */ b')", "letters, digits and underscores"),
        ("rd.role('loader')", "the compiler's own role"),
        ("rd.role('vectors')", "the compiler's own role"),
        ("memoryview(b'')", "only rd.role"),
    ],
)
def test_malformed_pins(manager, saying):
    refused(kernel_from(f"def f(x):\n    with {manager}:\n        x[0] = 1\n"), blank(1), saying=saying, at="with")


def test_a_role_that_only_carries_tiles_round_a_loop_learns_its_bounds(device):
    @rd.kernel
    def swap(x, out):
        with rd.role("counter"):
            steps = int(x[0, :].max())
        a, b = x[1, :] * 2, x[2, :] * 3
        for i in range(steps):
            a, b = b, a
            with rd.role("counter"):
                out[1, i] = i
        x[3, :] = a

    for steps in 2, 3:
        x = small(4, 64, dtype=rd.float32)
        x[0, 5] = steps
        device.check(swap, x, blank(2, 64))


@pytest.mark.parametrize("machine", ["h100", "a100"])
@pytest.mark.sampled(5)
def test_a_stash_that_is_viewed_before_the_next_is_made_keeps_its_own_slot(device, machine):
    kernel = kernel_from("""
def f(a, b, table, out, n):
    row = rd.zeros((64, 1))
    for i in range(n):
        left = b[table[rd.span(i, 16)][:, None], rd.arange(64) % 7].T * row.astype(rd.bfloat16)
        out[:, :] = left @ -a[table[rd.span(i, 16)][:, None], rd.arange(64) % 5]
        row = row + 1
""")
    given = small(8, 8), small(8, 8, seed=1), np.int32(np.arange(32) % 8), blank(64, 64), 3
    device.check(kernel, *given, machine=machine, schedule={"roles": {"converter": 1, "math": 1}})
