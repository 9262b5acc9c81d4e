"""An op knows the line that made it, and the lines of the kernel and its helpers that led there."""

import functools
import pickle

import pytest
from support import blank, kernel_from, small

import raddle as rd

HELPERS = """
import functools

def inner(x):
    return rd.exp2(x)  # inner

def outer(x):
    return inner(x)  # outer

def yielding(x):
    yield inner(x)  # yielding

def recursive(x, n):
    return recursive(x, n - 1) if n else rd.exp2(x)  # recursive

class Scaler:
    def __call__(self, x):
        return inner(x)  # method
"""


def position_of_exp2(plan):
    (op,) = plan._program.find("exp2")
    return op.position


@pytest.mark.parametrize(
    ("body", "chain"),
    [
        ("y = rd.exp2(y)  # kernel", "kernel"),
        ("y = outer(y)  # kernel", "kernel outer inner"),
        ("for i in range(n):\n        if i > 2:\n            y = outer(y)  # kernel", "kernel outer inner"),
        ("y = [inner(z) for z in [y]][0]  # kernel", "kernel inner"),
        ("y = functools.partial(lambda z: inner(z), y)()  # kernel", "kernel inner"),
        ("for z in yielding(y):  # kernel\n        y = z", "kernel yielding inner"),
        ("y = recursive(y, 3)  # kernel", "kernel recursive"),
        ("y = Scaler()(y)  # kernel", "kernel method inner"),
    ],
)
def test_the_chain_leads_from_the_kernel_to_the_op(body, chain):
    kernel = kernel_from(f"{HELPERS}\ndef f(x, out, n):\n    y = x[:].astype(rd.float32)\n    {body}\n    out[:] = y\n")
    position = position_of_exp2(kernel.compile(small(64), blank(64), 5))
    assert [line.text.rpartition("# ")[2] for line in position.chain] == chain.split()


def test_a_position_is_still_a_pair():
    def helper(x):
        return rd.exp2(x)

    @rd.kernel
    def kernel(x, out):
        out[:] = functools.reduce(lambda y, f: f(y), [helper], x[:])

    position = position_of_exp2(kernel.compile(small(64), blank(64)))
    file, line = position
    assert position == (file, line) == (__file__, helper.__code__.co_firstlineno + 1)
    assert hash(position) == hash((file, line))
    assert len(position.chain) == 2
    assert pickle.loads(pickle.dumps(position)).chain == position.chain
