import gc
import os
import re
from collections import defaultdict
from itertools import count

import pytest
from support import Emulator, Gpu, Simulator, has_gpu

import raddle as rd
from raddle.api import resizing
from raddle.ops.launching import delta

os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(100_000)  # compiling makes many small objects, and torch's are all in the way


def pytest_addoption(parser):
    parser.addoption("--share", type=_share, metavar="N/M", help="run only the N-th of M equal parts of the tests")
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in tests/golden/expected")


def _share(text):
    part, parts = map(int, text.split("/"))
    if not 1 <= part <= parts:
        raise ValueError(text)
    return slice(part - 1, None, parts)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    _mark(items)
    yield  # pytest now drops what `-m` and `-k` leave out
    if share := config.getoption("share"):
        items[:] = items[share]


def _mark(items):
    cases = defaultdict(count)
    for item in items:  # a quick run emulates one call of each of the ops' kernels, in test_shipped.py
        emulated = item.path.parent.name == "ops" and "[emulator" in item.name
        sampled = not item.get_closest_marker("gpu") and item.get_closest_marker("sampled")
        if emulated or (sampled and next(cases[item.function]) % sampled.args[0]):
            item.add_marker(pytest.mark.long)
    if not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU and a CUDA build of torch"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test whose own tiles or schedule do not suit `$RADDLE_MACHINE`. The ops must suit every machine."""
    try:
        return (yield)
    except rd.CompileError as error:
        machine = os.environ.get("RADDLE_MACHINE")
        is_of_ops = item.path.parent.name in ("ops", "compat") or item.path.name == "test_shipped.py"
        if machine and not is_of_ops and re.search(rf"{re.escape(machine)} has (\d|no clusters|no such)", error.reason):
            pytest.skip(f"its tiles or its schedule do not suit {machine}")
        raise


@pytest.fixture(autouse=True)
def every_call_can_be_traced(monkeypatch):
    """Fails a test in which a call of a new size could not be traced. A user would only be warned."""
    monkeypatch.setattr(resizing, "_report", lambda error: pytest.fail(f"its sizes could not be traced: {error}"))


@pytest.fixture(autouse=True)
def shorter_sequences_are_cut(monkeypatch):
    """Has the delta rule cut sequences from 1,024 tokens on, which does not pay, so that tests of that stay quick."""
    monkeypatch.setattr(delta, "_LEAST_CUT", 1024)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Torch makes its tensors there."""
    import torch

    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture(
    params=[
        pytest.param(Simulator(), id="simulator"),
        pytest.param(Emulator(recompute=0), id="emulator"),
        pytest.param(Gpu(), id="gpu", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.param
