"""The example for llama.cpp, and the delta rule under QEMU, against ggml's own op."""

import ctypes
import functools
import runpy
import shutil
import subprocess
from pathlib import Path

import ggml_cpu as ggml
import numpy as np
import pytest
from support import error

import raddle as rd

pytestmark = pytest.mark.skipif(not (ggml.LIBRARIES.is_dir() and shutil.which("clang-19")), reason="needs `make ggml`")
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "llama_cpp" / "export.py"))
GGML_BOUND = 1e-7**0.5  # llama.cpp's tests allow a mean square error of 1e-7, relative to the mean square
HMX_BOUND = 1e-3
OK, NO_SUPPORT, VTCM_TOO_SMALL = range(3)


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("ne", ctypes.c_uint32 * 4), ("nb", ctypes.c_uint32 * 4))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives the example's folder for a model, once `make` has built this target in it."""

    @functools.cache
    def folder(target, *model):
        made = tmp_path_factory.mktemp("exported")
        EXAMPLE["export"](made, *model)
        subprocess.run(["make", "-s", "-C", made, target], check=True)
        return made

    return folder


def inputs(key_heads, size, tokens, sequences, repeat=1, permuted=False, kda=False, steepest=-20):
    """Arrays of the kind that llama.cpp's tests draw. Permuted ones have the tokens of each head together."""
    chance, heads = np.random.default_rng(0), key_heads * repeat

    def uniform(low, high, *shape):
        return np.float32(chance.uniform(low, high, shape))

    q, k, v = (uniform(-1, 1, sequences, tokens, count, size) for count in (key_heads, key_heads, heads))
    q, k = (x / np.linalg.norm(x, axis=3, keepdims=True) for x in (q, k))
    if permuted:
        q, k, v = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (q, k, v))
    g = uniform(steepest, -1e-4, sequences, tokens, heads, size if kda else 1)
    return q, k, v, g, uniform(0, 1, sequences, tokens, heads, 1), uniform(-1, 1, sequences, heads, size, size)


def call(folder, given, snapshots=1, vtcm_bytes=8 << 20):
    """The entry function's status, its output and its states."""
    library = ctypes.CDLL(str(folder / "library.so"))
    tensors = (Tensor * 6)(*(Tensor(x.ctypes.data, x.shape[::-1], x.strides[::-1]) for x in given))
    v, state = given[2], given[5]
    dst, vtcm = np.full(v.size + snapshots * state.size, np.nan, np.float32), np.full(vtcm_bytes + 2048, 255, np.uint8)
    pointers = map(ctypes.c_void_p, (dst.ctypes.data, rd.cdiv(vtcm.ctypes.data, 2048) * 2048))
    host = ctypes.byref(ctypes.c_char.in_dll(library, "thread_host"))
    status = library.gated_delta_net(
        host, tensors, next(pointers), snapshots, next(pointers), ctypes.c_size_t(vtcm_bytes)
    )
    return status, dst[: v.size].reshape(v.shape), dst[v.size :].reshape(snapshots, *state.shape)


def error_of_library(exported, given, snapshots=1):
    q, _, v, g, _, _ = given
    folder = exported("library.so", q.shape[3], q.shape[2], v.shape[2], g.shape[3] > 1)
    status, out, states = call(folder, given, snapshots)
    want_out, want_states = ggml.gated_delta_net(*given, snapshots)
    written = v.shape[1]  # ggml leaves the other snapshots as they were
    assert status == OK
    return max(error(out, want_out), error(states[:written], want_states[:written]))


# Key heads, head size, tokens and sequences; then value heads for each key head, permuted, and KDA.
STEPS = [(4, 64, 4, 1), (4, 64, 4, 2), (4, 64, 4, 2, 1, True), (4, 64, 2, 1), (32, 128, 1, 1), (32, 16, 1, 1)]
STEPS += [(16, 64, 1, 2), (8, 32, 4, 2, 2), (32, 16, 1, 1, 1, True, True), (4, 16, 4, 2, 1, True, True)]
STEPS += [(4, 32, 4, 1, 1, False, True), (8, 32, 4, 2, 2, False, True)]
STEPS += [
    (4, 64, tokens, sequences, 1, False, True) for tokens, sequences in [(1, 2), (4, 2), (33, 1), (64, 1), (100, 1)]
]
CHUNKS = [(4, 64, tokens, 1) for tokens in (65, 33, 64, 100, 127, 200, 256)] + [(4, 64, 127, 2, 1, True)]
CHUNKS += [(1, 128, 513, 1, 4), (1, 128, 2047, 1, 4), (1, 16, 65, 2, 3)]


@pytest.mark.parametrize("shape", STEPS, ids=str)
@pytest.mark.sampled(len(STEPS))
def test_token_by_token_it_is_within_ggmls_bound(exported, shape):
    assert error_of_library(exported, inputs(*shape)) < 1e-5 < GGML_BOUND


@pytest.mark.parametrize(("tokens", "snapshots"), [(4, 4), (2, 4), (40, 3)])
@pytest.mark.sampled(3)
def test_snapshots(exported, tokens, snapshots):
    assert error_of_library(exported, inputs(4, 64, tokens, 2), snapshots) < 1e-5


@pytest.mark.parametrize("shape", CHUNKS, ids=str)
@pytest.mark.parametrize("steepest", [-20, -0.01])
@pytest.mark.sampled(len(CHUNKS))
def test_by_chunks_it_has_the_error_of_float16(exported, shape, steepest):
    found = error_of_library(exported, inputs(*shape, steepest=steepest))
    print(f"relative RMS error {found:.1e}")
    assert 1e-4 < found < HMX_BOUND


def test_what_overflows_float16_is_done_again(exported):
    q, k, v, g, beta, state = inputs(4, 64, 40, 1, steepest=-0.01)
    assert error_of_library(exported, (q * 300, k, v, g, beta, state * 3000)) < 1e-5


def test_it_declines_another_model_and_too_little_vtcm(exported):
    folder = exported("library.so", 64, 4, 4, False)
    declined = [call(folder, inputs(2, 64, 4, 1)), call(folder, inputs(4, 64, 40, 1), vtcm_bytes=100_000)]
    assert [status for status, _, _ in declined] == [NO_SUPPORT, VTCM_TOO_SMALL]
    assert all(np.isnan(out).all() for _, out, _ in declined)


@pytest.mark.long
def test_it_builds_for_hexagon_without_a_warning_and_within_llama_cpps_stacks(exported):
    usages = [path.read_text() for path in exported("hexagon", 128, 16, 32, False).glob("*/kernel.su")]
    frames = [[int(line.split("\t")[1]) for line in usage.splitlines()] for usage in usages]
    assert len(frames) == 2 and all(sum(sorted(sizes)[-3:]) < 14 << 10 for sizes in frames)


@pytest.mark.parametrize(
    ("shape", "machine", "bound"),
    [
        ((4, 16, 4, 2, 1, True, True), "hexagon-v73", 1e-5),
        ((8, 32, 4, 2, 2), "hexagon-v75", 1e-5),
        ((4, 64, 65, 1), "hexagon-v75", HMX_BOUND),
        ((4, 64, 33, 1, 1, False, True), "hexagon-v73", HMX_BOUND),
    ],
    ids=str,
)
@pytest.mark.sampled(4)
def test_hexagons_own_instructions_agree_too(shape, machine, bound):
    q, k, v, g, beta, state = given = inputs(*shape)
    arrays = q, k, v, g if g.shape[3] > 1 else g[..., 0], beta[..., 0], state
    out, final = rd.ops.gated_delta_rule.run(*arrays, heads="tiled", state_v_first=True, machine=machine)
    want_out, want_states = ggml.gated_delta_net(*given)
    found = max(error(out, want_out), error(final, want_states[0]))
    print(f"relative RMS error {found:.1e}")
    assert found < bound
