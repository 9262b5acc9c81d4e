"""What a user sees of the ops: their types, their help, and the schedules of their plans."""

import inspect
import os
import pydoc
import re
import subprocess
import sys
import typing

import numpy as np
import pytest
from support import ROOT

import raddle as rd
from raddle.cli.subject import subject
from raddle.ops import interfaces
from raddle.ops.operation import Operation

INTERFACES = {
    "append_to_cache": interfaces.AppendToCache,
    "attention": interfaces.Attention,
    "causal_conv": interfaces.CausalConv,
    "gated_delta_rule": interfaces.GatedDeltaRule,
    "matmul": interfaces.Matmul,
}


def declared(method):
    """Returns the op's parameters that a method declares, with each key of its TypedDict as a keyword."""
    parameters = {}
    for name, parameter in inspect.signature(method).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            (options,) = typing.get_args(parameter.annotation)
            parameters |= {key: inspect.Parameter(key, parameter.KEYWORD_ONLY) for key in options.__annotations__}
        elif name not in ("self", "port", "schedule"):
            parameters[name] = parameter
    return parameters


def positional(parameters):
    return [(x.name, x.default) for x in parameters.values() if x.kind == x.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", rd.ops.__all__)
def test_an_interface_declares_the_parameters_of_its_op(name):
    op, interface = getattr(rd.ops, name), INTERFACES[name]
    actual = inspect.signature(op).parameters
    assert type(op) is Operation
    for method in *(typing.get_overloads(interface.__call__) or [interface.__call__]), interface.plan, interface.run:
        assert declared(method).keys() == actual.keys()
        assert positional(declared(method)) == positional(actual)


@pytest.mark.parametrize("name", rd.ops.__all__)
def test_help_shows_the_signature_and_explains_each_parameter(name):
    op = getattr(rd.ops, name)
    text = pydoc.render_doc(op, renderer=pydoc.plaintext)
    assert f"{name}{inspect.signature(op)}" in " ".join(text.split())
    assert re.findall(r"^ {8}(\w+): ", text, re.MULTILINE) == list(inspect.signature(op).parameters)


USER_CODE = """
from typing import Any, assert_type
import numpy as np
import raddle as rd
from raddle.api.plan import Plan

Numbers = np.typing.NDArray[Any]

def use(x: Numbers, flag: bool) -> None:
    assert_type(rd.ops.attention(x, x, x, True, window=(3, None), k_scale=0.5), Numbers)
    assert_type(rd.ops.attention(x, x, x, return_lse=True), tuple[Numbers, Numbers])
    assert_type(rd.ops.matmul(x, x, tables=(x,)), Numbers)
    assert_type(rd.ops.matmul.plan(rd.spec((8, 8), rd.float16), x, schedule={"cluster": 1}), Plan)
    out, state = rd.ops.gated_delta_rule(x, x, x, x, x, heads="tiled", beta_sigmoid=True)
    rd.ops.attention(x, x, x, return_lse=flag)
    rd.ops.attention(x, x, x, casual=True)  # wrong
    rd.ops.attention(x, x, x, window=3)  # wrong
    rd.ops.attention.plan(x, x, x, casual=True)  # wrong
    rd.ops.matmul(x, [1.0])  # wrong
    rd.ops.matmul.run(x, x)  # wrong
    rd.ops.gated_delta_rule(x, x, x, x, x, heads="shared")  # wrong
"""


@pytest.mark.long
def test_mypy_finds_exactly_the_wrong_calls():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", "-c", USER_CODE]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    output = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stdout
    found = {int(number) for number in re.findall(r"<string>:(\d+): error", output)}
    assert found == {number for number, line in enumerate(USER_CODE.splitlines(), 1) if "# wrong" in line}, output


def one_token():
    q, gate = rd.spec((1, 1, 1, 16), rd.bfloat16), rd.spec((1, 1, 1), rd.float32)
    return q, q, q, gate, gate


def test_a_schedule_is_for_the_main_kernel_as_on_the_command_line():
    usual = rd.ops.gated_delta_rule.plan(*one_token()).schedule
    changed = rd.ops.gated_delta_rule.plan(*one_token(), schedule={"persistent": not usual["persistent"]}).schedule
    assert changed["persistent"] != usual["persistent"]

    words = [*["bf16[1,1,1,16]"] * 3, *["fp32[1,1,1]"] * 2, f"schedule.persistent={changed['persistent']}"]
    kernel, arguments, constants, _ = subject("gated_delta_rule", words)
    assert kernel.compile(*arguments, **constants).schedule == changed


def test_a_whole_schedule_gives_the_same_plan():
    first = rd.ops.gated_delta_rule.plan(*one_token())
    second = rd.ops.gated_delta_rule.plan(*one_token(), schedule=first.schedule)
    assert (second.schedule, second.source) == (first.schedule, first.source)


def test_a_schedule_must_be_a_dict():
    with pytest.raises(TypeError, match="a schedule is a dict"):
        rd.ops.gated_delta_rule.plan(*one_token(), schedule=["residents"])


def test_run_takes_a_schedule_too(monkeypatch):
    asked = []

    def compile_nothing(kernel, *arguments, schedule, **constants):
        asked.append(schedule)
        raise InterruptedError

    monkeypatch.setattr("raddle.api.kernel.Kernel.compile", compile_nothing)
    a = np.ones((16, 16), np.float32)
    with pytest.raises(InterruptedError):
        rd.ops.matmul.run(a, a, machine="virgo", schedule={"residents": 2})
    assert asked == [{"residents": 2}]
