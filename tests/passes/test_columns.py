"""Wide tiles that roles share by columns, and slices that products read where they lie."""

import random
import re
from unittest import mock

import numpy as np
import pytest
from generator import Writer, draw
from support import blank, kernel_from, normal, refused, small

import raddle as rd
from raddle.kernels.matmul import matmul

HALVES = {"columns": 2, "common_role": False}
APART = {"columns": 2, "common_role": True}


def roles(plan):
    """The names of the roles that compute."""
    return set(plan.schedule["roles"])


@rd.kernel
def latent(q, cache, out, length, *, V=512, SPELLING="whole"):
    """Attention whose values are the first columns of its keys."""
    for b in rd.parallel(q.shape[0]):
        queries = q[b, :, :]
        top, total, acc = rd.full((64, 1), -np.inf), rd.zeros((64, 1)), rd.zeros((64, V))
        for n in range(0, length, 64):
            keys = rd.span(n, 64)
            kv = cache[b, keys, :]
            values = kv[:, :V]
            if SPELLING == "whole":
                s = queries @ kv.T
            elif SPELLING == "sliced":
                s = queries[:, :V] @ values.T + queries[:, V:] @ kv.T[V:, :]
            else:
                values = cache[b, keys, :V]
                s = q[b, :, :V] @ values.T + q[b, :, V:] @ cache[b, keys, V:].T
            s = rd.where(rd.arange(64) < length - n, s * 0.1, -np.inf)
            new = rd.maximum(top, s.max(axis=1, keepdims=True))
            p, shrink = rd.exp2(s - new), rd.exp2(top - new)
            top, total = new, total * shrink + p.sum(axis=1, keepdims=True)
            acc = acc * shrink + p.astype(q.dtype) @ values
        out[b, :, :] = acc / total


def latent_arguments(width):
    return normal(2, 64, width + 64), normal(2, 192, width + 64), blank(2, 64, width, dtype=rd.bfloat16), 150


@pytest.mark.parametrize("schedule", [HALVES, APART])
@pytest.mark.parametrize("spelling", ["whole", "sliced", "loaded apart"])
@pytest.mark.sampled(12)
def test_the_parts_share_the_scores(device, spelling, schedule):
    plan = device.check(latent, *latent_arguments(128), V=128, SPELLING=spelling, schedule=schedule, tolerance=2e-2)
    assert roles(plan) >= ({"math", "columns0", "columns1"} if schedule["common_role"] else {"math", "columns1"})


@pytest.mark.parametrize("spelling", ["whole", "sliced"])
@pytest.mark.long
def test_a_sum_too_wide_for_a_warp_group_is_cut_unasked(spelling):
    arguments = latent_arguments(512)
    plan = latent.compile(*arguments, SPELLING=spelling)
    assert plan.schedule["columns"] == 2
    assert plan.report()["spilled_bytes"] == 0
    assert "C75" not in plan.log
    assert str(latent.compile(*arguments, SPELLING=spelling, schedule=plan.schedule)) == str(plan)


def test_a_small_slot_goes_before_that_of_a_large_load():
    plan = latent.compile(*latent_arguments(512))
    assert plan.schedule["columns"] == 2
    assert plan.schedule["depths"]["cache"] == 2


def test_a_schedule_that_names_its_roles_keeps_them():
    assert roles(latent.compile(*latent_arguments(256), V=256, schedule={"roles": {"math": 1}})) == {"math"}


@rd.kernel
def linear(a, b, bias, c, *, BN):
    for i, j in rd.parallel(rd.cdiv(a.shape[0], 64), rd.cdiv(b.shape[1], BN)):
        rows, columns = rd.span(i * 64, 64), rd.span(j * BN, BN)
        acc = rd.zeros((64, BN))
        for k in range(0, a.shape[1], 32):
            acc += a[rows, rd.span(k, 32)] @ b[rd.span(k, 32), columns]
        c[rows, columns] = rd.where(rd.arange(BN) % 3 > 0, acc + bias[columns], 0.0)


@pytest.mark.parametrize(("width", "parts"), [(200, 3), (512, 2), (256, 4), (320, 2)])
@pytest.mark.sampled(6)
def test_each_part_loads_and_stores_its_own_columns(device, width, parts):
    arguments = small(70, 64), small(64, 600), small(600), blank(70, 600, dtype=rd.bfloat16)
    plan = device.check(linear, *arguments, BN=width, schedule={"columns": parts})
    assert len(roles(plan)) == parts
    assert "barrier" not in str(plan)


@pytest.mark.parametrize(
    "line",
    [
        "y = y - y.max(axis=1, keepdims=True) + y.sum()",
        "y = y + (y.astype(x.dtype) @ w[:64, :].T).min(axis=1, keepdims=True)",
        "out[:, :] = y; y = y + out[:, :]",
        "y = y.cumsum(0) - y.sum(axis=0) + y[3, :]",
        "y = y + w[rd.arange(64)[:, None] // 2, 127 - rd.arange(128)]",
        "y = y + w[:64, :].astype(rd.float32).cumsum(1)",
    ],
)
@pytest.mark.sampled(4)
def test_other_work_on_the_columns_keeps_its_meaning(device, line):
    kernel = kernel_from(f"""def f(x, w, out, n):
        y = rd.zeros((64, 128))
        for k in range(n):
            if k != 1:
                y = rd.minimum(rd.maximum(y + x[k, :, :] @ w[:32, :], -9.0), 9.0)
            {line}
        out[:, :] = y""")
    plan = device.check(kernel, small(3, 64, 32), small(64, 128), blank(64, 128), 3, schedule=HALVES)
    assert "columns1" in roles(plan)


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ("y = y.cumsum(1)", "this cumsum needs them all"),
        ("y = y[:, 32:96]", "this slice needs them all"),
        ("with rd.role('other'): y = y * 2", "pinned to the other role"),
    ],
)
def test_what_cannot_be_cut_is_refused_at_its_line(line, saying):
    kernel = kernel_from(f"""def f(x, w, out):
        y = x[:, :] @ w[:, :]
        {line}
        out[:, : y.shape[1]] = y""")
    refused(kernel, small(64, 32), small(32, 128), blank(64, 128), schedule=HALVES, saying=saying, at=line)


def test_a_part_has_64_columns_or_more():
    arguments = small(64, 64), small(64, 128), small(128), blank(64, 128)
    refused(linear, *arguments, BN=128, schedule={"columns": 3}, saying="too few for 3 parts", at="acc +=")


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(16)
def test_products_of_slices(device, seed):
    """Either operand is any part of a loaded or a computed tile, which lies either way."""
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.choice([24, 64, 128]), rng.choice([16, 24, 64]), rng.choice([20, 64, 128])

    def operand(name, shape):
        starts = rng.choice([0, 8, 16, 64, 64, 64], 2)
        whole = f"({name}[:, :] * 2)" if rng.random() < 0.25 else f"{name}[:, :]"
        cuts = [f"{start}:{start + extent}" for start, extent in zip(starts, shape)]
        return f"{whole}[{cuts[0]}, {cuts[1]}]" if rng.random() < 0.5 else f"{whole}[{cuts[1]}, {cuts[0]}].T"

    product = f"{operand('a', (rows, depth))} @ {operand('b', (depth, columns))}"
    kernel = kernel_from(f"def f(a, b, out):\n    out[:, :] = {product}")
    a, b = (small(192, 192, seed=number).transpose(rng.permutation(2)) for number in (1, 2))
    device.check(kernel, a, b, blank(rows, columns))


def test_a_slice_of_a_load_is_not_copied():
    plan = latent.compile(*latent_arguments(128), V=128, SPELLING="sliced", schedule={"roles": {"math": 1}})
    assert set(plan.schedule["depths"]) == {"q", "cache", "item"}


@pytest.mark.long
def test_a_slice_is_copied_if_the_schedule_says_so(device):
    schedule = {"roles": {"math": 1}, "compact": False}
    plan = device.check(latent, *latent_arguments(128), V=128, schedule=schedule, tolerance=2e-2)
    assert "values" in plan.schedule["depths"]


@rd.kernel
def retention(q, k, v, out, last, sums, *, C=64):
    """Linear attention, in which only the columns of the state are independent."""
    for b in rd.parallel(q.shape[0]):
        state = rd.zeros((q.shape[2], v.shape[2]))
        for t in range(0, q.shape[1], C):
            rows = rd.span(t, C)
            s = rd.where(rd.arange(C)[:, None] >= rd.arange(C), q[b, rows, :] @ k[b, rows, :].T, 0.0)
            out[b, rows, :] = s.astype(q.dtype) @ v[b, rows, :] + q[b, rows, :] @ state.astype(q.dtype)
            state = state + k[b, rows, :].T @ v[b, rows, :]
            rd.atomic_add(sums, rows, s.sum(axis=1))
        last[b, :, :] = state


def retention_arguments(keys, values):
    q, k = small(2, 3, 128, keys, most=1)
    return q, k, small(3, 128, values, most=1), blank(3, 128, values), blank(3, keys, values), blank(128)


@pytest.mark.parametrize("schedule", [{"pieces": 2}, {"pieces": 4}, {"pieces": 2, **APART}, HALVES])
@pytest.mark.sampled(8)
def test_the_common_work_is_stored_once(device, schedule):
    device.check(retention, *retention_arguments(32, 256), schedule={**schedule, "transposed": []})


@pytest.mark.parametrize("keys", [64, 128])
@pytest.mark.long
def test_a_state_too_large_for_the_registers_is_cut_into_work_items(keys):
    assert retention.compile(*retention_arguments(keys, 512)).schedule["pieces"] > 1


@pytest.mark.parametrize(("rows", "columns"), [(128, 512), (512, 128)])
@pytest.mark.sampled(4)
def test_a_sum_as_large_as_all_the_registers_is_cut_into_work_items(device, rows, columns):
    arguments = small(rows + 8, 64), small(64, 600), blank(rows + 8, 600, dtype=rd.bfloat16)
    plan = device.check(matmul, *arguments, BM=rows, BN=columns, BK=32)
    assert plan.schedule["pieces"] == 2
    again = matmul.compile(*arguments, BM=rows, BN=columns, BK=32, schedule=plan.schedule, machine="h100")
    assert str(again) == str(plan)


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ("y = y - y.sum()", "this sum needs them all"),
        ("out[:, :] = y", "this must keep its order"),
    ],
)
def test_pieces_must_be_independent(line, saying):
    kernel = kernel_from(f"""def f(x, w, out):
        y = x[:, :] @ w[:, :]
        {line}
        out[:, :] = y * 2""")
    refused(kernel, small(128, 32), small(32, 128), blank(128, 128), schedule={"pieces": 2}, saying=saying, at=line)


class BroadWriter(Writer):
    """Writes kernels whose tiles have columns enough for several parts."""

    EXTENTS = [64, 64, 16, 40, 128], [128, 128, 136], [16, 32, 24]
    ROLES = ([],)


@pytest.mark.filterwarnings("ignore::raddle.PerformanceWarning")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.long
def test_random_kernels_keep_their_meaning_when_cut(device, seed):
    chance, checked = random.Random(seed), 0
    while checked < 3:
        with mock.patch("generator.Writer", BroadWriter):
            source, arguments, options = draw(chance, adds=True)
        print(source)
        schedule = {**chance.choice([HALVES, APART, {"pieces": 2}]), "transposed": []}
        try:
            device.check(kernel_from(source), *arguments, **options, schedule=schedule)
            checked += 1
        except rd.CompileError as error:
            if not re.search("cut into|too few for|[Uu]se smaller tiles|the roles need", str(error)):
                raise


@rd.kernel
def scattered(a, b, rows, out, *, BM):
    """A product whose rows go to places from a list, and whose columns are stored in reverse."""
    for i in rd.parallel(a.shape[0] // BM):
        own = rd.span(i * BM, BM)
        out[rows[own][:, None], 511 - rd.arange(512)] = a[own, :] @ b[:, :]


@pytest.mark.parametrize(("height", "choices"), [(64, HALVES), (64, APART), (128, {"pieces": 2})])
@pytest.mark.sampled(4)
def test_a_scatter_is_cut_with_its_indices(device, height, choices):
    rows = np.int32(np.random.default_rng(0).permutation(130)[:128] - 1)
    arguments = small(128, 32), small(32, 512), rows, blank(128, 512)
    plan = device.check(scattered, *arguments, BM=height, schedule=choices)
    assert choices.items() <= plan.schedule.items()
