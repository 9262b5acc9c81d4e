"""Runs one test in the simulator and on the GPU."""

import functools
import importlib.util
import linecache
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from emulator import cupy, driver

import raddle as rd
from raddle.api.resizing import Resizer
from raddle.language.variables import mapped
from raddle.ops.registry import OPERATIONS
from raddle.targets.nvidia.runtime.device import device

ROOT = Path(__file__).parents[1]


@functools.cache
def has_gpu():
    try:
        device(0)
    except rd.DeviceError:
        return False
    return importlib.import_module("torch").cuda.is_available()


def small(*shape, dtype=rd.bfloat16, seed=0, most=2):
    """Small integers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-most, most + 1, shape).astype(dtype)


def normal(*shape, dtype=rd.bfloat16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def random_bits(*shape, dtype):
    """Integers of random bits, in which every byte occurs."""
    count = np.prod(shape) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).permutation(count).astype(np.uint8).view(dtype).reshape(shape)


def blank(*shape, dtype=rd.float32):
    return np.full(shape, 77, dtype)


def error(got, want):
    got, want = (np.asarray(x, np.float64) for x in (got, want))
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


def _owner(x):
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x


def _bytes(x):
    return _owner(x).ravel("K").view(np.uint8)


def _laid_over(arguments, copy, view):
    """The same views of copies of the same memory."""
    memories = {id(_owner(x)): copy(_bytes(x)) for x in arguments if isinstance(x, np.ndarray)}
    return [
        view(memories[id(_owner(x))], x, x.ctypes.data - _owner(x).ctypes.data if x.size else 0)
        if isinstance(x, np.ndarray)
        else x
        for x in arguments
    ], memories


def copies(arguments):
    return _laid_over(arguments, np.copy, lambda memory, x, at: np.ndarray(x.shape, x.dtype, memory, at, x.strides))[0]


class Device:
    def check(self, kernel, *arguments, tolerance=0, schedule=None, machine=None, **constants):
        """The scheduled kernel leaves in all its arrays' memory, and around the views, what the plain loop leaves.

        It runs the code of the default machine, which `$RADDLE_MACHINE` may name. But the plan that it returns is then
        the H100's, since those are the choices that tests look at.
        """
        want, options = copies(arguments), {"schedule": schedule, "machine": machine}
        kernel.reference(*want, **constants)
        for seed in self.seeds:
            got = copies(arguments)
            self.run(kernel, *got, seed=seed, **options, **constants)
            for mine, theirs in zip(got, want):
                if isinstance(mine, np.ndarray):
                    mine, theirs = (_bytes(x).view(x.dtype).astype(np.float64) for x in (mine, theirs))
                    np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance)
        return kernel.compile(*got, schedule=schedule, machine=machine or "h100", **constants)

    def placed(self, arguments, options):
        options = {name: mapped(x, lambda x: self.tensors([x])[0][0]) for name, x in options.items()}
        return self.tensors(arguments)[0], options


class Simulator(Device):
    seeds = (0, 1)

    def run(self, kernel, *arguments, seed=0, **keywords):
        kernel.compile(*arguments, **keywords).simulate(*arguments, seed=seed)

    def call(self, op, *arguments, **options):
        return op(*arguments, **options)


class Gpu(Device):
    seeds = (0,)

    def tensors(self, arguments):
        import torch

        def view(memory, x, at):
            strides, dtype = [step // x.itemsize for step in x.strides], getattr(torch, x.dtype.name)
            typed = memory.view(dtype) if x.size else torch.empty(0, dtype=dtype, device="cuda")
            return typed.as_strided(x.shape, strides, at // x.itemsize)

        return _laid_over(arguments, lambda data: torch.from_numpy(data.copy()).cuda(), view)

    def run(self, kernel, *arguments, seed=0, **keywords):
        tensors, memories = self.tensors(arguments)
        kernel(*tensors, watchdog=True, **keywords)
        for x in arguments:
            if isinstance(x, np.ndarray):
                _bytes(x)[:] = memories[id(_owner(x))].cpu().numpy()

    def call(self, op, *arguments, **options):
        from raddle.api.arguments import as_numpy

        arguments, options = self.placed(arguments, options)
        results = op(*arguments, **options)
        return tuple(as_numpy(x.cpu()) for x in results) if isinstance(results, tuple) else as_numpy(results.cpu())


class Emulator(Device):
    """Runs the generated CUDA on the host, launched by the runtime itself. See `driver.installed` for the options."""

    seeds = (0,)

    def __init__(self, gpu=100, **options):
        self.gpu, self.options, self.launched = gpu, options, []

    def tensors(self, arguments, gpu=None):
        gpu = gpu or self.gpu

        def copy(data):
            (memory := cupy.alloc(data.size))[:] = data
            return memory

        return _laid_over(
            arguments, copy, lambda memory, x, at: cupy.ndarray(x.shape, x.dtype, memory, x.strides, at, gpu)
        )

    def run(self, kernel, *arguments, seed=0, **keywords):
        arrays, memories = self.tensors(arguments)
        with driver.installed(seed, **self.options) as self.launched:
            kernel(*arrays, **keywords)
        for x in arguments:
            if isinstance(x, np.ndarray):
                _bytes(x)[:] = memories[id(_owner(x))]

    def call(self, op, *arguments, **options):
        arguments, options = self.placed(arguments, options)
        with driver.installed(**self.options) as self.launched:
            results = op(*arguments, **options)
        return tuple(x.get() for x in results) if isinstance(results, tuple) else results.get()


def forget_calls(patch):
    """Has the ops prepare each call anew, for as long as the patch lasts."""
    for op in OPERATIONS.values():
        patch.setattr(op, "_resizer", Resizer())
        patch.setattr(op, "_prepared", {})
        patch.setattr(op, "_recent", [])


def refused(kernel, *arguments, saying, at, **keywords):
    """The kernel is refused with these words, at the line that holds the text `at`."""
    with pytest.raises(rd.CompileError, match=saying) as caught:
        kernel.compile(*arguments, **keywords)
    assert at in caught.value.position.text
    assert str(caught.value.position) in str(caught.value)


def kernel_from(source):
    """The kernel `f` that this text defines."""
    name, scope = f"<kernel {zlib.crc32(source.encode())}>", {"rd": rd}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return rd.kernel(scope["f"])


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(f"examples_{name}", ROOT / "examples" / f"{name}.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def sass(plan):
    """The binary's instructions and labels."""
    return _disassembled(plan.binary)


@functools.cache
def _disassembled(binary):
    folders = importlib.import_module("nvidia").__path__
    found = [path for folder in folders for path in Path(folder).glob("*/bin/nvdisasm")]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernel.cubin").write_bytes(binary)
        return subprocess.check_output([[*found, "nvdisasm"][0], "-c", f"{folder}/kernel.cubin"], text=True)


def opcodes(text):
    return Counter(re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Z0-9]*)", text))


def loops(text):
    """The opcodes of each stretch of SASS that ends in a branch back to its start."""
    return [opcodes(text[start:end]) for start, end in _loop_spans(text)]


def multiplying_loops(text):
    """The opcodes of the innermost loops that have an mma.sync. Branches after the last exit only resume waits."""
    spans = [span for span in _loop_spans(text[: text.rindex("EXIT")]) if "MMA." in text[slice(*span)]]
    innermost = [(a, b) for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]
    return [opcodes(text[start:end]) for start, end in innermost]


def _loop_spans(text):
    starts = {match[1]: match.end() for match in re.finditer(r"^(\.L_x_\d+):", text, re.MULTILINE)}
    # A branch has a predicate before it or after it. For sm_80, a long loop is instead left by a call before its end.
    forms = r"@!?U?P\d+ BRA|BRA\.U !?UP\d+,|CALL\.REL\.NOINC[^;]*;[^;]* BRA"
    branches = re.finditer(rf"(?:{forms}) `\((\.L_x_\d+)\)", text)
    return [(starts[match[1]], match.end()) for match in branches if starts.get(match[1], len(text)) < match.start()]
