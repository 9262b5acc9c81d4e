"""Arrays that are laid out oddly, empty, huge or not finite. Around each lie bytes that must not matter or change."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from delta_rule import inputs, recurrence
from emulator import cupy, driver
from shipped import CALLS, listed
from softmax import exact
from support import Emulator, Gpu, blank, copies, error, normal, small

import raddle as rd
from raddle.ir.types import FLOATS
from raddle.kernels.copy import copy
from raddle.kernels.matmul import matmul

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def inside(x, pick):
    """The same values, in a view of a larger array of NaN."""
    view = pick(np.full([2 * n + 16 for n in x.shape], np.nan, x.dtype))[tuple(map(slice, x.shape))]
    view[...] = x
    return view


LAYOUTS = {
    "misaligned": lambda x: inside(x, lambda room: room[..., 1:]),
    "strided": lambda x: inside(x, lambda room: room[..., ::2]),
    "reversed": lambda x: inside(x, lambda room: np.flip(room)),
    "reversed-outside": lambda x: inside(x, lambda room: np.flip(room, range(x.ndim - 1))),
    "turned": lambda x: x.T.copy().T,
    "broadcast": lambda x: np.broadcast_to(x.take([0], np.argmax(x.shape)), x.shape),
    "broadcast-inside": lambda x: np.broadcast_to(x[..., :1].copy(), x.shape),
}
QUICK = {("matmul", 0), ("matmul", 2), ("matmul", 5), ("attention", 1), ("decoding", 3), ("delta-steps", 0)}


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        pytest.param(name, turn, marks=[] if (name, turn) in QUICK else pytest.mark.long)
        for name in [name for name in CALLS if not name.startswith(("appending", "packed-delta"))]
        for turn in range(len(LAYOUTS))
        if name != "delta-checkpoints" or turn > 1  # in the first two, elements of the pool would share memory
    ],
)
def test_the_ops_take_any_layout(name, turn):
    (op, arguments, options), layouts = CALLS[name](70, 1), [*LAYOUTS.values()] * 3
    odd = [lay(x) if getattr(x, "dtype", None) in FLOATS else x for lay, x in zip(layouts[turn:], arguments)]
    plain = [x.copy() if isinstance(x, np.ndarray) else x for x in odd]
    got, want = (listed(Emulator(recompute=0).call(op, *given, **options)) for given in (odd, plain))
    assert all(error(*pair) < 2e-3 for pair in zip(got, want, strict=True))


@pytest.mark.parametrize("layout", list(LAYOUTS)[:5])
def test_a_kernel_writes_any_layout(device, layout):
    if isinstance(device, Gpu) and "reversed" in layout:
        pytest.skip("torch has no negative strides")
    given = small(70, 40), small(40, 72), blank(70, 72, dtype=rd.bfloat16)
    device.check(matmul, *map(LAYOUTS[layout], given), BM=64, BN=64)


def test_an_output_may_be_an_input_but_not_broadcast(device):
    @rd.kernel
    def doubled(x, out):
        for i in rd.parallel(rd.cdiv(x.shape[0], 64)):
            out[rd.span(64 * i, 64)] = 2 * x[rd.span(64 * i, 64)]

    x = small(200)
    for out in x, small(200, seed=1), x:
        device.check(doubled, x, out)
    with pytest.raises(ValueError, match="must not overlap"):
        device.run(doubled, x[1:], x[:-1])
    with pytest.raises(ValueError, match="must not share memory"):
        device.run(doubled, x, np.ndarray(200, x.dtype, small(1), strides=(0,)))


def test_what_an_op_updates_must_not_overlap_its_other_arrays(device):
    """The arrays of each call have the same strides, so only the first is prepared."""
    memory, new, lengths = small(2, 16, 3, 2, 64), small(2, 1, 2, 64, seed=1), np.int32([3, 4])
    k, v, _ = np.moveaxis(memory, 2, 0)
    for given in (k, k), (k, v), (v, v), (k, v):
        with pytest.raises(ValueError, match="k_cache is written, so it") if given[0] is given[1] else nullcontext():
            assert device.call(rd.ops.append_to_cache, *given, new, new, lengths).tolist() == [4, 5]
    *given, pool = inputs(1, rd.float32)
    given[2] = pool[:, :, 0][:, None]
    with pytest.raises(ValueError, match="state is written, so it must not overlap v"):
        device.call(rd.ops.gated_delta_rule, *given, pool, slots=np.int32([0, 1]))


def test_infinities_and_nan_reach_just_what_they_should(device):
    a, b = small(70, 72), small(72, 72, seed=1)
    a[3, 71], a[69, 0], b[5, 70], b[71, 1] = np.inf, np.nan, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        want = (np.float64(a)[:, :, None] * np.float64(b)).sum(1)
        np.testing.assert_array_equal(np.float64(device.call(rd.ops.matmul, a, b)), want)


def spoilt(given, index, value):
    """Copies, with one such number at token 20 of the first sequence's last head."""
    given = copies(given)
    given[index][0, 20, -1:].flat[0] = value
    return given


def check_spoilt(got, want):
    """What should not be finite is not, and the other head and sequence are as they should be."""
    got = np.float64(got)
    assert not np.isfinite(got[~np.isfinite(want)]).any()
    assert max(error(got[1], want[1]), error(got[0, :, 0], want[0, :, 0])) < 6e-3


@pytest.mark.parametrize("queries", [150, 1])
def test_attention_neither_hides_nor_spreads_what_is_not_finite(device, queries):
    for index, value in itertools.product(range(3), [np.nan, np.inf]):
        q, k, v = spoilt([normal(2, 150, 2, 64, seed=seed) for seed in range(3)], index, value)
        with np.errstate(all="ignore"):
            check_spoilt(device.call(rd.ops.attention, q := q[:, 20 : 20 + queries], k, v), exact(q, k, v)[0])


@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.sampled(3)
def test_the_delta_rule_neither_hides_nor_spreads_what_is_not_finite(device, kda):
    for index, value in itertools.product(range(5), [np.nan, np.inf]):
        given = spoilt(inputs(70, heads=(2, 2, 2), dims=(32, 32), kda=kda), index, value)
        with np.errstate(all="ignore"):
            check_spoilt(device.call(rd.ops.gated_delta_rule, *given)[0], recurrence(*given)[0])


@pytest.mark.parametrize("name", ["packed", "decoding", "appending", "packed-delta"])
@pytest.mark.sampled(3)
def test_unchecked_indices_touch_nothing_outside_the_arrays(name):
    """In the emulator, such an access is a fault."""
    op, arguments, options = CALLS[name](150, 1)
    chance, emulator = np.random.default_rng(0), Emulator(recompute=0)
    tables = [x for x in (*arguments, *options.values()) if getattr(x, "dtype", None) == np.int32]
    for _ in range(12):
        for table in tables:
            table[:] = chance.choice([-(2**31), -(2**20), -65, -1, 0, 3, 70, 2**20, 2**30, 2**31 - 1], table.shape)
        emulator.call(op, *arguments, **options)
        assert emulator.launched


def test_offsets_past_32_bits():
    def columns(start):
        return cupy.ndarray((3, 64), rd.bfloat16, memory, (2**32 + 128, 2), 2 * start)

    memory, eye = cupy.alloc(2**33 + 1024, fill=None), Emulator().tensors([np.eye(64, dtype=rd.bfloat16)])[0][0]
    columns(0).host[:] = want = small(3, 64, most=100)
    with driver.installed(recompute=0):
        matmul(columns(0), eye, columns(64))
        copy(columns(64), columns(129), BM=16, BN=256)
    np.testing.assert_array_equal(columns(129).get(), want)


def test_threads_share_an_op_and_a_kernel_on_two_gpus():
    def work(index):
        a, b = small(40, 64, seed=index), small(64, 64)
        given, want = Emulator().tensors([a, b, blank(40, 64)], 100 + index % 2)[0], np.float32(a) @ np.float32(b)
        for _ in range(5):
            c = rd.ops.matmul(*given[:2])
            matmul(*given, BM=64, BN=64, schedule={"dynamic": True})
            assert c.device.id == given[0].device.id
            np.testing.assert_array_equal([np.float32(c.get()), given[2].get()], [want, want])

    with driver.installed(recompute=0), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_arrays_on_two_gpus_are_refused():
    (a,), (b,) = (Emulator().tensors([small(64, 64)], gpu)[0] for gpu in (100, 101))
    with pytest.raises(ValueError, match=r"a is on GPU 100 \(cupy\), b is on GPU 101"), driver.installed(recompute=0):
        rd.ops.matmul(a, b)
