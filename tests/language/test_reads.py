"""A change to a Python value that tile code reads never runs the old code."""

import array
import collections
import dataclasses
import functools
import gc
import importlib
import itertools
import operator
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import blank

import raddle as rd
from raddle.language.reads import reads_of
from raddle.targets.nvidia.plan import CudaPlan

FACTOR, TABLE, ARRAY = 2, {"factors": [2]}, np.full(2000, 2)
OPTIONS, MAPPING = SimpleNamespace(factor=2, step=0), collections.UserDict(factor=2)
HERE = sys.modules[__name__]


def helper(x):
    return x * FACTOR


def tripled(x):
    return x * 3


def by_default(x, factor=2):
    return x * factor


@dataclasses.dataclass(eq=False)
class Scaler:
    own: int = 1
    shared = 2

    @property
    def factor(self):
        return self.own * self.shared

    def __call__(self, x):
        return x * self.factor


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.tensor(2))

    def scale(self, x):
        return x * self.factor.item()

    def forward(self, x):
        return x * FACTOR


SCALER, LAYER = Scaler(), Layer()


@rd.kernel
def apply(x, out, *, f):
    for i in rd.parallel(1):
        out[rd.span(i, 8)] = f(x[rd.span(i, 8)])


@pytest.fixture
def warm(monkeypatch):
    """Calls take the GPU's path, but a launch only notes its plan's traced program."""
    launched = []

    class Launcher:
        set_varying_scalars = take_pointers_from = chain = lambda *_, **__: None

        def __init__(self, plan, *_):
            self.program = plan._traced

        def launch(self, *_):
            launched.append(self.program)

        call = launch

    monkeypatch.setattr(CudaPlan, "_launcher", lambda plan, *_: Launcher(plan))
    for module in "raddle.api.kernel", "raddle.ops.operation":
        monkeypatch.setattr(f"{module}.device_of", lambda *_: 0)
        monkeypatch.setattr(f"{module}.in_each_context", lambda gpu, prepare: prepare())
    for op in rd.ops.matmul, rd.ops.attention:
        for name, empty in ("_prepared", {}), ("_recent", []):
            monkeypatch.setattr(op, name, empty)
    return launched


def factor_of(f, device):
    device.run(apply, np.ones(8, np.float32), out := blank(8), f=f)
    return out[0]


CHANGES = {
    "a global": (lambda x: x * FACTOR, lambda m: m.setattr(HERE, "FACTOR", 3)),
    "a helper's global": (lambda x: helper(x), lambda m: m.setattr(HERE, "FACTOR", 3)),
    "a module's attribute": (lambda x: x * HERE.FACTOR, lambda m: m.setattr(HERE, "FACTOR", 3)),
    "a helper": (lambda x: helper(x), lambda m: m.setattr(HERE, "helper", tripled)),
    "a helper's code": (lambda x: helper(x), lambda m: m.setattr(helper, "__code__", tripled.__code__)),
    "a default": (by_default, lambda m: m.setattr(by_default, "__defaults__", (3,))),
    "a builtin": (lambda x: abs(x * 2), lambda m: m.setattr(HERE, "abs", lambda x: x + 1, raising=False)),
    "a partial": (functools.partial(helper), lambda m: m.setattr(HERE, "FACTOR", 3)),
    "an item": (lambda x: x * TABLE["factors"][0], lambda m: m.setitem(TABLE, "factors", [3])),
    "an attribute": (lambda x: x * OPTIONS.factor, lambda m: m.setattr(OPTIONS, "factor", 3)),
    "an object's own": (lambda x: SCALER(x), lambda m: m.setattr(SCALER, "own", 1.5)),
    "a class's": (SCALER, lambda m: m.setattr(Scaler, "shared", 3)),
    "a library's item": (lambda x: x * MAPPING["factor"], lambda m: m.setitem(MAPPING, "factor", 3)),
    "an array": (lambda x: x * int(ARRAY[-1]), lambda m: ARRAY.fill(3)),
    "a module's buffer": (LAYER.scale, lambda m: LAYER.factor.fill_(3)),
    "a module's forward": (LAYER, lambda m: m.setattr(HERE, "FACTOR", 3)),
    "all attributes": (lambda x: (lambda **k: x * len(k))(**vars(OPTIONS)), lambda m: m.setitem(vars(OPTIONS), "a", 0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(device, monkeypatch, name):
    f, change = CHANGES[name]
    ARRAY[:] = LAYER.factor[...] = 2
    assert factor_of(f, device) == 2
    change(monkeypatch)
    assert factor_of(f, device) == 3


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", "matmul", "rmatmul"])
def test_what_an_operator_reads_is_watched(name):
    x = type("Operand", (), {f"__{name}__": lambda self, other: self.value})()
    x.value = 2
    reads, x.value = reads_of([x]), 3
    assert not reads.unchanged()


@pytest.mark.parametrize(
    ("x", "change"),
    [
        ({"a": 2, "b": 3}, lambda x: x.update(a=x.pop("a"))),
        (bytearray([2]), lambda x: operator.setitem(x, 0, 3)),
        (array.array("f", [2]), lambda x: operator.setitem(x, 0, 3)),
        (SimpleNamespace(gain=2), lambda x: setattr(x, "gain", 3)),
    ],
)
def test_a_container_is_watched_whole(x, change):
    reads = reads_of([lambda: helper(**vars(x))])
    assert reads.unchanged()
    change(x)
    assert not reads.unchanged()


def test_a_field_that_is_not_read_is_not_watched():
    options = dataclasses.make_dataclass("Options", ["gain", "step"], namespace={"__module__": __name__})(2, 0)
    reads, options.step = reads_of([lambda: options.gain]), 1
    assert reads.unchanged()
    options.gain = 3
    assert not reads.unchanged()


@pytest.mark.parametrize("line", ["from .config import S", "from . import config; S = config.S"])
def test_a_relative_import(device, tmp_path, monkeypatch, request, line):
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "relative").mkdir()
    (folder / "config.py").write_text("S = 2\n")
    (folder / "helper.py").write_text(f"def scale(x):\n    {line}\n    return x * S\n")
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("relative", "relative.config", "relative.helper")])
    scale = importlib.import_module("relative.helper").scale
    assert factor_of(scale, device) == 2
    sys.modules["relative.config"].S = 3
    assert factor_of(scale, device) == 3


def test_a_reloaded_module(device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (path := tmp_path / "edited.py").write_text("def scale(x):\n    return x * 2\n")
    module = importlib.import_module("edited")
    monkeypatch.setitem(sys.modules, "edited", sys.modules.pop("edited"))
    assert factor_of(f := lambda x: module.scale(x), device) == 2
    path.write_text("def scale(x):\n    return x * 30\n")
    importlib.reload(module)
    assert factor_of(f, device) == 30


def test_a_warm_kernel_compiles_again_only_for_a_new_value(warm, monkeypatch):
    @rd.kernel
    def fill(out):
        for i in rd.parallel(1):
            out[rd.span(i, 8)] = rd.full((8,), value * OPTIONS.factor)

    for step, value in enumerate([0.0, float("0"), -0.0, 5.0, 0.0]):  # noqa: B007
        monkeypatch.setattr(OPTIONS, "step", step)
        fill(blank(8))
    assert [warm.index(program) for program in warm] == [0, 0, 2, 3, 0]


def test_a_kernel_lets_go_of_old_functions(monkeypatch):
    monkeypatch.setattr("raddle.api.kernel.MAX_REMEMBERED", 2)
    functions, x = [lambda x: x for _ in range(4)], rd.spec(8, rd.float32)
    first = weakref.ref(functions[0])
    while functions:
        apply.compile(x, x, f=functions.pop(0))
    gc.collect()
    assert first() is None


def test_a_value_that_keeps_changing_warns(device):
    def f(x):
        return x * factor

    for factor in range(8):
        assert factor_of(f, device) == factor
    factor = 8
    with pytest.warns(rd.PerformanceWarning, match="apply reads Python values that keep changing"):
        assert factor_of(f, device) == 8


@pytest.mark.parametrize("name", ["epilogue", "score_mod", "mask_mod"])
def test_a_warm_op_sees_its_functions_change(warm, name):
    x, seen = torch.ones(1, 32, 1, 32, dtype=torch.bfloat16), []
    op, given, f = {
        "epilogue": (rd.ops.matmul, [x[0, :, 0], x[0, :, 0]], lambda x, i, j: x * value),
        "score_mod": (rd.ops.attention, [x] * 3, lambda s, b, h, i, j: s * value),
        "mask_mod": (rd.ops.attention, [x] * 3, lambda b, h, i, j: i - j < value),
    }[name]
    for value, prepare in itertools.product([2, 3, 2], [torch.clone, torch.as_tensor]):  # noqa: B007
        op(*map(prepare, given), **{name: f})  # a guess for three tensors does not fit one that is repeated
        seen.append(warm[-1])
    assert [seen.index(program) for program in seen] == [0, 0, 2, 2, 0, 0]


def test_an_op_without_functions_has_nothing_to_check(warm):
    rd.ops.matmul(a := torch.ones(8, 8, dtype=torch.bfloat16), a, a_scale=2.0)
    assert [reads for known in rd.ops.matmul._prepared.values() for reads, _ in known] == [{}]


def test_a_custom_op_sees_a_change_and_its_backward_pass_refuses_one(where):
    def epilogue(x, i, j):
        return x * factor

    a, factor = torch.ones(8, 8, dtype=torch.bfloat16, requires_grad=True), 2
    first, factor = rd.ops.matmul(a, a.detach(), epilogue=epilogue), 3
    second = rd.ops.matmul(a, a.detach(), epilogue=epilogue)
    assert (first[0, 0], second[0, 0], torch.autograd.grad(second.sum(), a)[0][0, 0]) == (16, 24, 24)
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        first.sum().backward()
