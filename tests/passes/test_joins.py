"""Windows that are joined along their rows are fetched into one slot, as one window is. Other joins stay right."""

import operator
import random

import numpy as np
import pytest
from support import Simulator, blank, kernel_from, refused, sass, small

import raddle as rd
from raddle.analysis.integers import constant_difference
from raddle.errors import Position
from raddle.ir.build import Builder
from raddle.ir.core import Value

pytestmark = pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")


def segments(plan):
    """The most segments that any copy has."""
    return max(op.attrs["window"].segments for op in plan._program.find("copy"))


def slow_paths(plan):
    return plan._program.slow_paths


def producers(plan):
    return {channel.name: channel.producer.name for channel in plan._program.channels}


def page_table(*shape, pages, dtype=np.int32, seed=0):
    """Mostly pages of a cache that has so many, but some that lie before it or after it."""
    return np.random.default_rng(seed).integers(-1, pages + 1, shape).astype(dtype)


def tile_of(cache, table, b, n, head, BN, length=None, width=None):
    """Tile n of sequence b's keys. Those from `length` on are 0. With no table, the cache has a page a sequence."""
    columns = slice(0, width)
    if table is None:
        return cache[b, rd.span(n * BN, BN, length), head, columns]
    size = operator.index(cache.shape[1])
    tiles = []
    for i in list(range(BN // size)):
        page = rd.clip(table[b, n * (BN // size) + i], -1, 1 << 30).astype(rd.int32)
        stop = None if length is None else length - n * BN - i * size
        tiles.append(cache[page, rd.span(0, size, stop), head, columns])
    return rd.concatenate(tiles, axis=0)


@rd.kernel
def attend(q, k, v, table, lengths, out, *, BN=64):
    """Attention with no softmax, so that its results are exact."""
    for b, h in rd.parallel(q.shape[0], q.shape[2]):
        queries, acc = q[b, :, h, :], rd.zeros((q.shape[1], v.shape[3]))
        for n in range(rd.cdiv(lengths[b], BN)):
            s = queries @ tile_of(k, table, b, n, h, BN).astype(q.dtype).T
            acc += rd.clip(s, -2, 2).astype(q.dtype) @ tile_of(v, table, b, n, h, BN, lengths[b]).astype(q.dtype)
        out[b, :, h, :] = acc


def attend_arguments(size, dtype=rd.bfloat16, entries=np.int32, rows=64, dim=64):
    """The lengths end within a page, and leave whole pages unused. The table ends before the longer one's last tile."""
    k, v = (small(7, size, 2, dim, dtype=dtype, seed=seed) for seed in (1, 2))
    table = page_table(2, 160 // size, pages=7, dtype=entries)
    return small(2, rows, 2, dim), k, v, table, np.int32([150, 5]), blank(2, rows, 2, dim)


def test_pages_come_by_the_loader_into_one_slot(device):
    plan = device.check(attend, *attend_arguments(16))
    assert segments(plan) == 4 and not slow_paths(plan)
    assert set(producers(plan).values()) == {"loader"}


@pytest.mark.long
@pytest.mark.parametrize("machine", ["h100", "a100"])
@pytest.mark.parametrize(
    ("size", "BN", "dtype", "entries"),
    [(16, 128, rd.bfloat16, np.int64), (64, 128, rd.bfloat16, np.int32), (8, 48, rd.float8_e4m3, np.int32)],
)
def test_pages_of_any_size_and_type(device, machine, size, BN, dtype, entries):
    arguments = attend_arguments(size, dtype, entries, rows=128, dim=128)
    plan = device.check(attend, *arguments, BN=BN, machine=machine)
    assert segments(plan) == BN // size and not slow_paths(plan)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("own_loads", [True, False])
def test_threads_share_the_pages_where_there_is_no_tma(device, own_loads):
    schedule = {"own_loads": own_loads, "roles": {"math": 1}, "residents": 1}
    plan = device.check(attend, *attend_arguments(16), machine="a100", schedule=schedule)
    assert segments(plan) == 4 and not slow_paths(plan)


@pytest.mark.long
@pytest.mark.parametrize("machine", ["h100", "a100"])
@pytest.mark.parametrize(("tile", "dtype"), [(128, rd.bfloat16), (64, rd.bfloat16), (64, rd.float8_e4m3)])
def test_pages_get_the_schedule_of_a_plain_cache_and_do_not_spill(machine, tile, dtype):
    def compiled(cache, table):
        q, lengths = rd.spec((64, tile, 16, 128), rd.bfloat16), rd.spec((64,), rd.int32)
        return attend.compile(q, cache, cache, table, lengths, q, BN=tile, machine=machine)

    plain = compiled(rd.spec((64, 4096, 16, 128), dtype), None)
    paged = compiled(rd.spec((64 * 256, 16, 16, 128), dtype), rd.spec((64, 256), rd.int32))
    assert paged.schedule == plain.schedule | {"gather": True}
    assert " 0 bytes spill stores" in paged.log and not slow_paths(paged)


@rd.kernel
def product(a, cache, table, out, *, BN=128):
    """Items of one column load the same pages."""
    for i, j in rd.parallel(rd.cdiv(a.shape[0], 64), cache.shape[2]):
        rows, acc = rd.span(i * 64, 64), rd.zeros((64, cache.shape[3]))
        for n in range(rd.cdiv(a.shape[1], BN)):
            acc += a[rows, rd.span(n * BN, BN)] @ tile_of(cache, table, 0, n, j, BN, a.shape[1] - 21)
        out[rows, j, :] = acc


def product_arguments(cache):
    return small(128, 256), cache, page_table(1, 32, pages=len(cache)), blank(128, *cache.shape[2:])


@pytest.mark.long
def test_a_page_takes_one_instruction_for_each_panel():
    plan = product.compile(*product_arguments(small(5, 16, 2, 128)), machine="h100", schedule={"cluster": 1})
    copies = [op for op in plan._program.find("copy") if op.attrs["window"].is_joined]
    pages, panels = 2, 2  # a loop takes the eight pages two at a time
    assert sass(plan).count("UTMALDG.4D") == len(copies) * pages * panels  # those that clip have five axes


@pytest.mark.long
@pytest.mark.parametrize(("size", "BN", "width"), [(16, 48, 192), (32, 64, 128)])
def test_a_cluster_shares_the_pages(device, size, BN, width):
    arguments = product_arguments(small(5, size, 1, width))
    plan = device.check(product, *arguments, BN=BN, machine="h100", schedule={"cluster": 2})
    assert any("multicast" in op.attrs and op.attrs["window"].is_joined for op in plan._program.find("copy"))


@pytest.mark.sampled(3)
def test_pages_that_are_not_aligned_are_copied_by_plain_loads_with_a_warning(device):
    plan = device.check(product, *product_arguments(small(5, 16, 1, 65)[..., 1:]), BN=32)
    assert segments(plan) == 2 and producers(plan)["cache"] == "copier"
    assert "do not all start on 16-byte boundaries" in slow_paths(plan)[0]


@rd.kernel
def latent(q, cache, table, out, *, loads_twice):
    """The values are the first columns of the keys."""
    queries, acc = q[:, :], rd.zeros((64, 512))
    for n in range(rd.cdiv(table.shape[1], 4)):
        keys = tile_of(cache, table, 0, n, 0, 64)
        values = tile_of(cache, table, 0, n, 0, 64, width=512) if loads_twice else keys[:, :512]
        acc += rd.clip(queries @ keys.T, -2, 2).astype(q.dtype) @ values
    out[:, :] = acc


@pytest.mark.long
@pytest.mark.parametrize("loads_twice", [False, True])
def test_a_slice_of_joined_pages_is_read_where_it_lies(device, loads_twice):
    arguments = small(64, 576), small(5, 16, 1, 576), page_table(1, 10, pages=5), blank(64, 512)
    plan = device.check(latent, *arguments, loads_twice=loads_twice, machine="h100")
    joined = {op.attrs["window"].shape for op in plan._program.find("copy") if op.attrs["window"].is_joined}
    assert joined == {(64, 576)} and not slow_paths(plan)


@pytest.mark.long
@pytest.mark.parametrize("cut", ["columns", "pieces"])
@pytest.mark.parametrize("dtype", [rd.bfloat16, rd.float8_e4m3])
def test_joined_pages_can_be_cut_by_columns(device, cut, dtype):
    kernel = multiplying("rd.concatenate([x[p, :16, :], x[q, :16, :]]).astype(a.dtype)")
    arguments = small(64, 32), small(3, 16, 256, dtype=dtype), small(3, 16, 256), 2, 0, blank(64, 256)
    assert segments(device.check(kernel, *arguments, schedule={cut: 2})) == 2


AROUND_JOINS = """
def f(a, x, table, out):
    def joined(p, q):
        return rd.concatenate([x[p, :16, :], x[q, :16, :]])

    acc, t = rd.zeros((64, 64)), joined(0, 1)
    for n in range(table.shape[0]):
        {}
    out[:, :] = acc
"""


@pytest.mark.long
@pytest.mark.parametrize("machine", ["h100", "a100"])
@pytest.mark.parametrize(
    "step",
    [
        "acc += a[:, :] @ t",
        "acc += a[:, :] @ t; t = joined(table[n], table[n + 1])",
        "if table[n] > 0: acc += a[:, :] @ joined(table[n], n)",
        "acc += a[:, :] @ joined(acc.max().astype(rd.int32) % 3, table[n])",
        "t = joined(table[n], n); acc += a[:, :] @ t + t.astype(rd.float32).sum(axis=0, keepdims=True)",
        "acc += a[:, :16] @ joined(table[n], n)[8:24]",
        "acc += a[:, :].astype(rd.float32) @ joined(table[n], n).astype(rd.float32)",
        "with rd.role('scaler'): t = joined(table[n], n) * 2\n        acc += a[:, :] @ t",
    ],
)
def test_a_join_goes_wherever_a_load_does(device, machine, step):
    arguments = small(64, 32), small(3, 16, 64), page_table(5, pages=3), blank(64, 64)
    assert segments(device.check(kernel_from(AROUND_JOINS.format(step)), *arguments, machine=machine)) == 2


def multiplying(operand):
    return kernel_from(f"def f(a, x, y, p, q, out):\n    out[:, :] = a[:, :] @ {operand}\n")


def check_operand(device, operand, x=None, **options):
    x = small(3, 32, 64, seed=1) if x is None else x
    return device.check(multiplying(operand), small(64, 32), x, small(3, 32, 64), 2, 0, blank(64, 64), **options)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("operand", "count"),
    [
        ("rd.concatenate([x[p, rd.span(8, 16, 13), :], x[q, :16, :]])", 2),
        ("rd.concatenate([rd.concatenate([x[p, :8, :], x[q, 8:16, :]]), x[1, :8, :], x[p + 1, :8, :]])", 4),
        ("rd.concatenate([x[p, rd.span(q - 3, 16), :]] * 2)", 2),
        ("rd.concatenate([x[p, :16, :], x[q, :16, :]])[::-1]", 2),
    ],
)
def test_joins_in_other_spellings(device, operand, count):
    assert segments(check_operand(device, operand)) == count


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("operand", "warning"),
    [
        ("rd.concatenate([x[p, :8, :], x[q, :24, :]])", "the windows differ"),
        ("rd.concatenate([x[p + i - 7, :4, :] for i in range(8)])", "4 rows, which is no multiple of 8"),
        ("rd.concatenate([x[p, :16, :], y[q, :16, :]])", None),
        ("rd.concatenate([x[p, :, :32], x[q, :, 32:]], axis=1)", None),
        ("rd.concatenate([x[p, :16, :], x[q, :16, :] * 2])", None),
    ],
)
def test_other_joins_are_made_in_registers(device, operand, warning):
    plan = check_operand(device, operand)
    assert segments(plan) == 1
    assert [warning in note for note in slow_paths(plan)] == [True] if warning else not slow_paths(plan)


@pytest.mark.long
def test_a_join_along_the_contiguous_axis_is_made_in_registers(device):
    plan = check_operand(device, "rd.concatenate([x[p, :16, :], x[q, :16, :]])", small(3, 64, 32).transpose(0, 2, 1))
    assert segments(plan) == 1 and "along the contiguous axis of x" in slow_paths(plan)[0]


def test_a_schedule_can_forbid_it():
    plan = check_operand(Simulator(), "rd.concatenate([x[p, :16, :], x[q, :16, :]])", schedule={"gather": False})
    assert segments(plan) == 1


def test_a_join_of_a_written_array_sees_the_stores_between_its_loads():
    @rd.kernel
    def f(a, x, out):
        first = x[:16, :]
        x[:16, :] = first * 2
        out[:, :] = a[:, :] @ rd.concatenate([first, x[:16, :]])

    assert segments(Simulator().check(f, small(64, 32), small(16, 64), blank(64, 64))) == 1


@pytest.mark.parametrize("machine", ["virgo", "hexagon"])
def test_the_chips_refuse_a_join(machine):
    a, x = small(64, 32, dtype=rd.float16), small(3, 32, 64, dtype=rd.float16)
    kernel = multiplying("rd.concatenate([x[p, :16, :], x[q, :16, :]])")
    refused(kernel, a, x, x, 2, 0, blank(64, 64), machine=machine, saying="a join", at="rd.concatenate")


def test_indices_that_differ_by_a_constant_are_found():
    build, n, length = Builder([], Position("", 0)), Value(rd.int32), Value(rd.int32)
    left = build("sub", length, build("mul", n, 128))
    assert constant_difference(build("sub", length, build("mul", 16, build("add", build("mul", n, 8), 3))), left) == -48
    assert constant_difference(build("add", build("add", left, 2**31 - 1), 2), left) == 1 - 2**31
    assert constant_difference(build("sub", length, build("mul", n, 64)), left) is None
    assert constant_difference(build("mul", n, length), length) is None


def random_join(seed):
    """A kernel that multiplies by a join of random windows, its arguments, its machine and the number of windows."""
    draw = random.Random(seed)
    count, height = draw.choice([(2, 8), (2, 24), (2, 64), (3, 16), (4, 8), (5, 16), (6, 8), (8, 16)])
    rows, width = count * height, draw.choice([16, 32, 64, 96, 128])
    starts = ["0", "8", "max(stops[n] % 7, 0)"]
    stops = ["stops[n] - {i} * " + str(height), "stops[n + {i}]"] if draw.random() < 0.7 else []
    start, stop, head = draw.choice(starts), draw.choice(stops or ["None"]), draw.choice(["h", "0", "h + {i} % 2"])
    windows = []
    for i in range(count):
        own_stop = stop if draw.random() < 0.9 else "None"
        window = f"x[table[n * {count} + {i}], rd.span({start}, {height}, {own_stop}), {head}, :{width}]"
        windows.append(window.format(i=i))
    m = draw.choice([64, 128])
    term, shape = draw.choice(
        [
            (f"a[:{m}, :{rows}] @ t", (m, width)),
            (f"a[:{m}, :{width}] @ t.T", (m, rows)),
            (f"t @ a[:{width}, :{m}]", (rows, m)),
        ]
    )
    kernel = kernel_from(
        "def f(a, x, table, stops, out):\n"
        "    for h in rd.parallel(out.shape[0]):\n"
        f"        acc = rd.zeros({shape})\n"
        "        for n in range(stops.shape[0]):\n"
        f"            t = rd.concatenate([{', '.join(windows)}]).astype(a.dtype)\n"
        f"            acc += {term}\n"
        "        out[h, :, :] = acc\n"
    )
    dtype, steps = draw.choice([rd.bfloat16, rd.bfloat16, rd.float8_e4m3]), draw.randint(1, 6)
    x = small(6, height + draw.choice([0, 0, 5]), 2, width - draw.choice([0, 16]) or 16, dtype=dtype, seed=seed)
    ends = np.int32([draw.choice([draw.randint(-8, rows + 16), 1000, -(2**31) + 8]) for _ in range(steps)])
    arguments = small(128, 128), x, page_table(steps * count - 1, pages=6, seed=seed), ends, blank(2, *shape)
    return kernel, arguments, draw.choice(["h100", "h100", "a100"]), count


@pytest.mark.sampled(60)
@pytest.mark.parametrize("seed", range(40))
def test_random_joins(device, seed):
    kernel, arguments, machine, count = random_join(seed)
    plan = device.check(kernel, *arguments, machine=machine)
    assert segments(plan) == count and not slow_paths(plan)
