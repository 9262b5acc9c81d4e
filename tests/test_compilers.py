"""The shipped kernels under the oldest and the newest NVRTC that people have. They were tuned under the pinned one."""

import pytest
import real_sizes
import shipped
import toolkits
from delta_rule import inputs

import raddle as rd
from raddle.api.kernel import Kernel
from raddle.targets.nvidia.runtime import nvrtc, toolkit

pytestmark = [pytest.mark.compilers, pytest.mark.long, pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")]
LEEWAY = 1.1  # for a kernel that spills already; for any other, a byte is too many


def _forget_the_compiler():
    toolkit.nvrtc.cache_clear()
    nvrtc.version.cache_clear()


def _built_by(path, launches):
    """The version of the NVRTC at this path, or of the pinned one for None, and its binary for each launch."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RADDLE_NVRTC", path or "")
            _forget_the_compiler()
            binaries = []
            for kernel, arguments, constants in launches:
                patch.setattr(kernel, "_plans", type(kernel._plans)())  # a plan keeps its binary
                binaries.append(kernel.compile(*arguments, **constants)._build()[1])
            return tuple(map(int, nvrtc.version().split("."))), binaries
    finally:
        _forget_the_compiler()


def _assert_no_worse_than_pinned(launches):
    pinned, wanted = _built_by(None, launches)
    oldest, newest = (_built_by(toolkits.nvrtc(name), launches) for name in ("nvrtc-12.8", "nvrtc-newest"))
    assert launches and oldest[0] < pinned < newest[0]
    worse = [
        (kernel.__name__, version, got.spilled_bytes, got.complaints)
        for version, binaries in (oldest, newest)
        for (kernel, _, _), got, want in zip(launches, binaries, wanted, strict=True)
        if got.spilled_bytes > LEEWAY * want.spilled_bytes or len(got.complaints) > len(want.complaints)
    ]
    assert worse == []


@pytest.mark.parametrize("name", real_sizes.CALLS)
def test_no_new_spill_or_serialised_product_at_real_sizes(name):
    _assert_no_worse_than_pinned(real_sizes.launches(name))


@pytest.mark.parametrize("name", shipped.CALLS)
def test_no_new_spill_or_serialised_product_in_any_kernel(name, monkeypatch):
    launches, (op, arguments, options) = [], shipped.CALLS[name](150, 1)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *given, **more: launches.append(kernel._flat(given, more)))
    op(*arguments, **options)
    _assert_no_worse_than_pinned(launches)


def test_a_crash_of_the_oldest_costs_only_that_attempt():
    """Its ptxas crashes on six of the eight texts that are tried for this kernel."""
    launch = rd.ops.gated_delta_rule._recipe(inputs(70, rd.float16, dims=(256, 64)), {})[0].main
    assert _built_by(toolkits.nvrtc("nvrtc-12.8"), [launch])[1][0].cubin.startswith(b"\x7fELF")
