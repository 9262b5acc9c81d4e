"""A name that Raddle lacks gets advice."""

import re

import pytest
from support import blank, kernel_from, refused

import raddle as rd
from raddle.language.suggestions import missing_attribute


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("load", "index the array"),
        ("program_id", "rd.parallel"),
        ("sum", "x.sum(...)"),
        ("exp10", "10.0 ** x"),
        ("maximun", "did you mean rd.maximum?"),
        ("float8_e4m3fn", "did you mean rd.float8_e4m3?"),
        ("tile", "did you mean rd.Tile?"),
    ],
)
def test_advice(name, advice):
    assert not hasattr(rd, name)
    with pytest.raises(AttributeError, match=re.escape(advice)):
        getattr(rd, name)


def test_a_name_like_none_gets_no_advice():
    assert str(missing_attribute("Tile", "zebra", dir(rd.Tile))) == "a tile has no attribute 'zebra'"


def test_a_kernel_is_refused_with_the_advice():
    kernel = kernel_from("def f(x):\n    x[:, :] = rd.dot(x[:, :], x[:, :])\n")
    refused(kernel, blank(8, 8), saying="write a @ b", at="rd.dot")
