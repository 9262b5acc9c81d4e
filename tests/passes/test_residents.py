"""The choices that follow a call's sizes: how many blocks share a multiprocessor, and whether they form clusters."""

import pytest
import real_sizes
from support import blank, small

import raddle as rd

SMALL = rd.machine("h100").replace(multiprocessors=2)


@rd.kernel
def few_rows(q, k, v, out):
    """Each step is a short chain of products and of reductions across warps."""
    for h in rd.parallel(q.shape[0]):
        queries = q[h, :, :]
        acc = rd.zeros(queries.shape)
        for n in range(0, k.shape[1], 64):
            s = queries @ k[h, rd.span(n, 64), :].T
            acc += (s == s.max(axis=1, keepdims=True)).astype(v.dtype) @ v[h, rd.span(n, 64), :]
        out[h, :, :] = acc


@rd.kernel
def product(a, b, c, *, BM=128, BN=256):
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns, acc = rd.span(i * BM, BM), rd.span(j * BN, BN), rd.zeros((BM, BN))
        for k in range(0, b.shape[0], 64):
            acc += a[rows, rd.span(k, 64)] @ b[rd.span(k, 64), columns]
        c[rows, columns] = acc


def heads(count):
    return small(count, 16, 128), small(count, 192, 128), small(count, 192, 128, seed=1), blank(count, 16, 128)


def matrices(m, n):
    return [rd.spec(shape, rd.bfloat16) for shape in ((m, 16384), (16384, n), (m, n))]


def test_small_items_share_a_multiprocessor(device):
    plan = device.check(few_rows, *heads(9), machine=SMALL)
    assert plan.schedule["residents"] > 1
    assert few_rows.compile(*heads(9), machine=SMALL, schedule=plan.schedule).ir() == plan.ir()


@pytest.mark.parametrize(("items", "residents"), [(0, 1), (2, 1), (3, 2)])
def test_there_are_no_more_residents_than_the_call_has_items_for(items, residents):
    assert few_rows.compile(*heads(items), machine=SMALL).schedule["residents"] == residents


@pytest.mark.parametrize("choice", ["residents", "most_residents"])
def test_a_schedule_can_forbid_residents(choice):
    assert few_rows.compile(*heads(9), machine=SMALL, schedule={choice: 1}).schedule["residents"] == 1


def test_items_that_keep_a_unit_busy_have_the_multiprocessor_to_themselves():
    assert product.compile(*matrices(8192, 8192), BN=128).schedule["residents"] == 1


@pytest.mark.parametrize(("tiles_down", "cluster"), [(1, 1), (3, 1), (4, 2), (65, 2)])
def test_there_is_no_cluster_if_many_blocks_would_lack_a_neighbour(tiles_down, cluster):
    arguments = matrices(128 * tiles_down, 256 * 132)
    assert product.compile(*arguments).schedule["cluster"] == cluster
    assert product.compile(*arguments, schedule={"cluster": 2}).schedule["cluster"] == 2


@pytest.mark.parametrize(
    ("m", "n", "k", "cluster"), [(1024, 1024, 4096, 1), (8192, 256, 8192, 1), (8192, 8192, 8192, 2)]
)
def test_a_product_shares_loads_only_if_l2_could_not_keep_up(m, n, k, cluster):
    arguments = [rd.spec(shape, rd.bfloat16) for shape in ((m, k), (k, n), (m, n))]
    assert product.compile(*arguments).schedule["cluster"] == cluster


def test_a_kernel_with_no_loader_gives_up_registers_for_another_block():
    ((kernel, arguments, constants),) = real_sizes.launches("delta-steps")
    plan = kernel.compile(*arguments, **constants)
    assert "__launch_bounds__(128, 5)" in plan.source
    assert " 0 bytes spill stores" in plan.log


@pytest.mark.long
@pytest.mark.parametrize(
    ("call", "choice", "value"),
    [
        ("pages-of-256", "residents", 2),
        ("kda", "residents", 2),
        ("thin-128", "cluster", 1),
        ("gradients-64", "turns", False),
        ("gradients-128", "turns", True),
    ],
)
def test_the_ops_get_their_choices_from_the_compiler(call, choice, value):
    launches = real_sizes.launches(call)
    assert not any("schedule" in constants for _, _, constants in launches)
    kernel, arguments, constants = launches[1 if call.startswith(("gradients", "pages")) else 0]
    assert kernel.compile(*arguments, **constants).schedule[choice] == value


@rd.kernel
def chosen_blocks(q, k, counts, out):
    for h, t in rd.parallel(*counts.shape):
        acc = rd.zeros((16, 64))
        for n in range(counts[h, t]):
            acc = rd.maximum(acc, (q[h, t, :, :] @ k[h, rd.span(n * t, 64), :].T).max(axis=1, keepdims=True))
        out[h, t, :, :] = acc


@pytest.mark.parametrize(("length", "band"), [(16, 0), (256, 1)])
def test_long_rows_of_small_items_are_finished_one_at_a_time(length, band):
    q, k, out = (rd.spec(shape, rd.bfloat16) for shape in ((4, length, 16, 64), (4, 512, 64), (4, length, 16, 64)))
    assert chosen_blocks.compile(q, k, rd.spec((4, length), rd.int32), out, machine=SMALL).schedule["band"] == band
