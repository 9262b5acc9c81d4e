"""Every elementwise row of the table of ops has what the rest of the compiler needs of it."""

import functools
import re

import pytest
from golden.texts import Launch, fixed_headers, text_of

import raddle as rd
from raddle.ir.ops import KINDS
from raddle.language.tiles import apply
from raddle.targets.chips.target import MISSING_FUNCTIONS

ELEMENTWISE = [kind for kind, row in KINDS.items() if row.elementwise]
TRACED = [kind for kind in ELEMENTWISE if kind not in ("fma", "exact_div", "exact_sqrt")]  # only passes make those
FLOAT_FUNCTIONS = [kind for kind in TRACED if rd.float32 in KINDS[kind].takes and KINDS[kind].rule.gives is None]
SPECIAL = [kind for kind in FLOAT_FUNCTIONS if KINDS[kind].unit == "special"]


def applied(kind, x, other):
    """An op of this kind on `x`, with `other` for any further operands."""
    rule = KINDS[kind].rule
    if rule.has_condition:
        return apply(kind, x < other, x, other)
    return apply(kind, x, *[other] * (rule.operands - 1))


@rd.kernel
def one_op(x, y, out, *, kind):
    out[:] = applied(kind, x[:], y[:])


@rd.kernel
def one_derivative(x, y, out, *, kind):
    other = y[:]
    out[:] = rd.derivative(lambda t: applied(kind, t, other), x[:])[1]


def code(kernel, kind, machine):
    """The generated code, without the fixed headers. Nothing is built."""
    array = rd.spec((128,), rd.float32 if rd.float32 in KINDS[kind].takes else rd.int32)
    return text_of(Launch(kernel, [array] * 3, {"kind": kind, "machine": machine}), with_report=False)


def called(text):
    return set(re.findall(r"\b([A-Za-z_]\w*)\(", text))


@functools.cache
def known_to_c():
    """The functions that the C headers define, directly or by a macro, and those that any kernel's own text has."""
    c_headers = "\n".join(header for header in fixed_headers() if "__device__" not in header)
    by_macros = re.findall(r"\b[A-Z_]+\((\w+)[,)]", c_headers)
    return called(c_headers) | set(by_macros) | called(code(one_op, "add", "virgo"))


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_it_has_a_spelling_in_cuda(kind):
    try:
        assert "==== code" in code(one_op, kind, "h100")
    except KeyError:
        pytest.fail(f"`{kind}` has no spelling in CUDA; add it to the table in targets/nvidia/emit/vector.py")


@pytest.mark.parametrize("kind", TRACED)
def test_it_has_a_spelling_in_c(kind):
    text = code(one_op, kind, "virgo")
    if kind in MISSING_FUNCTIONS:
        assert "does not compile for virgo" in text
        return
    assert "==== code" in text
    missing = sorted(called(text) - known_to_c())
    assert not missing, (
        f"`{kind}` has no spelling in C; define {', '.join(missing)} in targets/chips/emit/lanes.h, "
        "or give it the name of a function there in targets/chips/emit/arithmetic.py"
    )


@pytest.mark.parametrize("kind", [kind for kind in SPECIAL if kind not in MISSING_FUNCTIONS])
def test_its_c_takes_scalars_too(kind):
    on_scalars = re.findall(r"ON_SCALARS\((\w+)\)|INLINE float (\w+)\(float ", "\n".join(fixed_headers()))
    functions = called(code(one_op, kind, "virgo")) - called(code(one_op, "add", "virgo"))
    missing = sorted(functions - {name for names in on_scalars for name in names})
    assert functions
    assert not missing, f"add ON_SCALARS({missing[0]}) to targets/chips/emit/lanes.h"


@pytest.mark.parametrize("kind", FLOAT_FUNCTIONS)
def test_it_has_a_derivative(kind):
    text = code(one_derivative, kind, "h100")
    assert "cannot go through" not in text, f"`{kind}` has no derivative; add it to language/derivative.py"
