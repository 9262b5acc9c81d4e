"""A program is printed, and a breach of the rules that span several ops is caught."""

import pytest
from support import blank, kernel_from

from raddle.ir.edit import copy_program, substitute
from raddle.ir.printer import show
from raddle.ir.types import bfloat16, int32
from raddle.ir.verify import InvalidProgram, verify


@pytest.fixture
def program():
    kernel = kernel_from("def f(x, n):\n t = x[:]\n for i in range(n):\n  t = t * t\n x[:] = t\n")
    return copy_program(kernel.compile(blank(4), 2)._traced)


def test_printing(program):
    assert show(program).splitlines() == [
        "kernel f(x: float32[4], %n: int32)",
        "  %t: float32[4] = load x[4] 0",
        "  %t.1: float32[4] = for step=1 0, %n, %t",
        "  with %i: int32, %t.2: float32[4]",
        "    %t.3: float32[4] = mul %t.2, %t.2",
        "    yield %t.3",
        "  store x[4] %t.1, 0",
    ]


def test_a_use_before_its_definition_is_caught(program):
    program.body.ops.reverse()
    with pytest.raises(InvalidProgram, match="uses t where it is not defined"):
        verify(program)


def test_a_wrong_type_is_caught(program):
    program.find("mul")[0].result.dtype = int32
    with pytest.raises(InvalidProgram, match="do not agree"):
        verify(program)


def test_a_value_that_two_ops_define_is_caught(program):
    program.find("for")[0].results = program.find("load")[0].results
    with pytest.raises(InvalidProgram, match="for defines a value that another op defines"):
        verify(program)


def test_a_value_is_out_of_scope_after_its_block(program):
    program.find("store")[0].args[0] = program.find("mul")[0].result
    with pytest.raises(InvalidProgram, match="store uses t where it is not defined"):
        verify(program)


def test_an_accumulator_in_flight_is_no_ordinary_tile():
    square = blank(64, 64, dtype=bfloat16)
    kernel = kernel_from("def f(a, b, c):\n c[:, :] = a[:, :] @ b[:, :]\n")
    program = kernel.compile(square, square.copy(), blank(64, 64))._program
    verify(program)
    (collect,) = program.find("collect")
    substitute(program.body, {collect.result: collect.args[0]})
    with pytest.raises(InvalidProgram, match=r"store uses .* while its product is in flight"):
        verify(program)
