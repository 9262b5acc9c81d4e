"""One pipeline runs through nests and around branches."""

import numpy as np
import pytest
from support import blank, kernel_from, small

import raddle as rd

HEAD = """
def f(a, b, table, out, n, m):
    for item in rd.parallel(3):
        acc, count = rd.zeros((64, 64)), 0
{}
        out[item, :, :] = acc + count
"""
# The lines of each nest. One that ends in a colon holds all that follow.
NESTS = {
    "rectangle": ["for j in range(m):", "acc += a[i, :, :] @ b[j, :, :]"],
    "triangle": ["for j in range(i + item, 0, -2):", "acc += a[i, :, :] @ b[j, :, :]"],
    "loaded bounds": ["for j in range(table[i], table[i + 1]):", "acc += a[table[j], :, :] @ b[i, :, :]"],
    "branch": ["if table[i + item] % 2:", "acc += a[i, :, :] @ b[m, :, :]", "count += i"],
    "three deep": ["for j in range(m):", "if table[i + j] > item:", "acc += a[i, :, :] @ b[j, :, :]"],
    "an inner counter": ["k = i", "for j in range(m):", "acc += a[k, :, :] @ b[j, :, :]", "k = k * 3 % 7"],
}
# These cannot be flattened.
OTHERS = {
    "two sides": ["acc = acc + a[i, :, :] @ b[i, :, :] if table[i] % 2 else acc - 1"],
    "the outer step's value": ["at = count", "for j in range(m):", "acc += a[at, :, :] @ b[j, :, :]", "count += 1"],
    "a carried bound": ["for j in range(count % 3 + 1):", "acc += a[i, :, :] @ b[j, :, :]", "count += 1"],
}


def nested(lines):
    """The kernel that has these lines inside a loop over `i`."""
    indent = " " * 8
    indented = []
    for line in ["for i in range(n):", *lines]:
        indented.append(indent + line)
        if line.endswith(":"):
            indent += " " * 4
    return kernel_from(HEAD.format("\n".join(indented)))


@pytest.mark.parametrize("name", NESTS | OTHERS)
def test_each_nest(device, name):
    kernel = nested((NESTS | OTHERS)[name])
    table = np.array([0, 3, 3, 2, 6, 7, 1, 1, 0, 5], np.int32)
    for n, m in (0, 2), (2, 0), (1, 1), (6, 3):
        plan = device.check(kernel, small(8, 64, 32), small(8, 32, 64), table, blank(3, 64, 64), n, m)
    if name in NESTS:  # the only drain is at the end of an item
        assert str(plan).count("pending=0") == 1
        assert str(plan).count("pending=1") == 1
        with_products = [loop for loop in plan._program.find("for") if any(op.kind == "issue" for op in loop.walk())]
        assert len(with_products) == 1


def test_the_loader_gets_every_scalar_that_seeking_the_next_step_needs(device):
    """Only the math role uses `k`, but the loader seeks too, and that starts `k` from a tile's sum."""

    @rd.kernel
    def counting(a, b, out, n):
        acc, first = rd.zeros((64, 64)), int(a[0, :, :].sum())
        for i in range(n):
            k = first + i
            for j in range(i):
                acc += a[i, :, :] @ b[j, :, :]
                acc += k
                k += 1
        out[:, :] = acc

    device.check(counting, small(4, 64, 32), small(4, 32, 64), blank(64, 64), 4)
