"""The division of a product that its price picks: every candidate is right, and the choice is sensible and cheap."""

import random

import numpy as np
import pytest
from support import small

import raddle as rd
from raddle.ops import _matmul
from raddle.ops.matmul_prices import TILES, Division, Tile, cheapest
from raddle.varying import Miss, Trace

H100 = rd.machine("h100")
each_tile = pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")


@pytest.fixture
def force(monkeypatch):
    """Gives a function that makes the op take a division, whatever its price."""

    def forced(tile, parts):
        monkeypatch.setattr(_matmul, "cheapest", lambda *sizes: Division(tile, parts))
        monkeypatch.setattr(rd.ops.matmul, "_resizer", type(rd.ops.matmul._resizer)())
        monkeypatch.setattr(rd.ops.matmul, "_prepared", {})
        monkeypatch.setattr(rd.ops.matmul, "_recent", [])

    return forced


def biased(x, i, j, bias):
    return x + bias[j]


@each_tile
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("by_columns", [True, False], ids=["NK", "KN"])
@pytest.mark.sampled(23)
def test_each_division_is_exact_at_ragged_sizes(device, force, tile, parts, by_columns):
    force(tile, parts)
    m, n, k = 2 * tile.rows + 5, 2 * tile.columns + 24, 200  # the last of three parts is empty
    a, b = small(m, k), small(n, k, seed=1).T if by_columns else small(k, n, seed=1)
    assert rd.ops.matmul._recipe((a, b), {}, "h100").recipe.main.constants["BN"] == tile.columns
    np.testing.assert_array_equal(device.call(rd.ops.matmul, a, b), (np.float32(a) @ np.float32(b)).astype(a.dtype))


@pytest.mark.filterwarnings("error")
@each_tile
@pytest.mark.parametrize("form", ["plain", "split", "epilogue", "float32", "odd"])
@pytest.mark.parametrize("by_columns", [True, False], ids=["NK", "KN"])
@pytest.mark.sampled(67)
def test_no_division_spills(force, tile, form, by_columns):
    force(tile, 2 if form == "split" else 1)
    m, n, k = 4096, 8191 if form == "odd" else 8192, 8192
    b = np.empty((n, k), rd.bfloat16).T if by_columns else np.empty((k, n), rd.bfloat16)
    options = {
        "epilogue": {"epilogue": biased, "tables": (rd.spec((n,), rd.bfloat16),)},
        "float32": {"out_dtype": rd.float32},
    }
    plan = rd.ops.matmul.plan(rd.spec((m, k), rd.bfloat16), b, machine="h100", **options.get(form, {}))
    assert plan.report()["spilled_bytes"] == 0
    assert "C75" not in plan.log


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 8192, 1024), (8192, 14336, 4096)])
def test_large_products_take_the_widest_tile_whole(shape):
    assert cheapest(H100, 1, *shape) == Division(Tile(128, 256), parts=1)


@pytest.mark.parametrize("shape", [(512, 6144, 4096), (256, 4096, 14336), (2048, 1536, 8960), (1000, 2880, 2880)])
def test_middling_products_keep_nine_tenths_of_the_multiprocessors_busy(shape):
    m, n, _ = shape
    tile, parts = cheapest(H100, 1, *shape)
    items = parts * rd.cdiv(m, tile.rows) * rd.cdiv(n, tile.columns)
    assert 0.9 * H100.multiprocessors <= items <= H100.multiprocessors


def test_only_a_long_sum_with_few_tiles_is_split():
    assert cheapest(H100, 1, 256, 256, 16384).parts > 1
    assert cheapest(H100, 1, 256, 256, 256).parts == 1
    assert cheapest(H100, 64, 256, 256, 16384).parts == 1


def test_one_trace_serves_just_the_sizes_that_get_its_division():
    trace, chance = Trace(), random.Random(0)
    traced = cheapest(H100, 1, trace.size("n[0]", 512), trace.size("n[1]", 6144), 4096)
    function = trace.function(())
    sizes = [[chance.randrange(129, 4096), chance.randrange(8192)] for _ in range(300)]
    served = [not isinstance(function(each), Miss) for each in sizes]
    assert served == [cheapest(H100, 1, *each, 4096) == traced for each in sizes]
    assert 10 < sum(served) < 290
