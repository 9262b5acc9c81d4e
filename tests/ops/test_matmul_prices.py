"""The division of a product that its price picks: every candidate is right, and the choice is sensible and cheap."""

import random

import numpy as np
import pytest
from support import opcodes, sass, small

import raddle as rd
from raddle.ops import _matmul
from raddle.ops.matmul_prices import DIVISIONS, Division, Ending, Tile, cheapest
from raddle.varying import Miss, Trace

H100 = rd.machine("h100")
TRIED = [division for division in reversed(DIVISIONS) if division.parts in (1, 3) or division.is_transposed]
each_division = pytest.mark.parametrize("division", TRIED, ids=lambda x: f"{x.tile.rows}x{x.tile.columns}/{x.parts}")
each_layout = pytest.mark.parametrize("by_columns", [True, False], ids=["NK", "KN"])


@pytest.fixture
def force(monkeypatch):
    """Gives a function that makes the op take a division, whatever its price."""

    def forced(division):
        monkeypatch.setattr(_matmul, "cheapest", lambda *sizes: division)
        monkeypatch.setattr(rd.ops.matmul, "_resizer", type(rd.ops.matmul._resizer)())
        monkeypatch.setattr(rd.ops.matmul, "_prepared", {})
        monkeypatch.setattr(rd.ops.matmul, "_recent", [])

    return forced


def with_residual(x, *indices_and_table):
    *indices, table = indices_and_table
    return rd.maximum(x, 0.0) + table[*indices]


def gelu_with_residual(x, i, j, bias, residual):
    x += bias[j]
    return x * 0.5 * (1 + rd.erf(x * 0.7071)) + residual[i, j]


@each_division
@each_layout
@pytest.mark.sampled(43)
def test_each_division_is_exact_at_ragged_sizes(device, force, division, by_columns):
    force(division)
    rows, columns = division.tile
    m, n, k = (2 if rows >= 64 else 3) * rows + 5, 2 * columns + 24, 200  # the last of three parts is empty
    a, b = small(m, k), small(n, k, seed=1).T if by_columns else small(k, n, seed=1)
    assert rd.ops.matmul._recipe((a, b), {}, "h100").recipe.main.constants["BM"] == rows
    np.testing.assert_array_equal(device.call(rd.ops.matmul, a, b), (np.float32(a) @ np.float32(b)).astype(a.dtype))


@each_division
@pytest.mark.long
def test_each_division_is_exact_for_a_batch_with_scales_and_an_epilogue(device, force, division):
    force(division)
    m, n, k = division.tile.rows + 21, division.tile.columns + 8, 136
    a, b, table = small(2, m, k, dtype=rd.float16), small(k, n, dtype=rd.float16, seed=1), small(2, m, n, seed=2)
    scale = np.float32(2.0 ** small(m, 1, dtype=np.int32))
    c = device.call(rd.ops.matmul, a, b, a_scale=scale, epilogue=with_residual, tables=(table,))
    want = np.maximum(np.float32(a) @ np.float32(b) * scale, 0) + np.float32(table)
    np.testing.assert_array_equal(c, want.astype(a.dtype))


# What a call may have, with the ending that it then has.
FORMS = {"bare": Ending.BARE, "epilogue": Ending.BY_TMA, "float32": Ending.ANY, "odd": Ending.ANY}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("division", "form"), [(x, form) for x in TRIED for form, ending in FORMS.items() if DIVISIONS[x] <= ending]
)
@each_layout
@pytest.mark.sampled(200)
def test_no_division_spills_with_an_ending_that_allows_it(force, division, form, by_columns):
    force(division)
    m, n, k = 4096, 8191 if form == "odd" else 8192, 8192
    b = np.empty((n, k), rd.bfloat16).T if by_columns else np.empty((k, n), rd.bfloat16)
    tables = rd.spec((n,), rd.bfloat16), rd.spec((m, n), rd.bfloat16)
    options = {"epilogue": {"epilogue": gelu_with_residual, "tables": tables}, "float32": {"out_dtype": rd.float32}}
    plan = rd.ops.matmul.plan(rd.spec((m, k), rd.bfloat16), b, machine="h100", **options.get(form, {}))
    assert plan.report()["spilled_bytes"] == 0
    assert "C75" not in plan.log
    if form == "bare" and division.parts == 1 and division.tile.rows >= 64:
        assert {"UTMASTG", "STG"} & set(opcodes(sass(plan))) == {"UTMASTG"}


@pytest.mark.parametrize(
    ("n", "options", "ending"),
    [
        (1280, {}, Ending.BARE),
        (1280, {"a_scale": 0.5}, Ending.BY_TMA),
        (1280, {"out_dtype": rd.float32}, Ending.ANY),
        (1279, {}, Ending.ANY),
    ],
)
def test_the_ending_limits_the_tiles(n, options, ending):
    a, b = rd.spec((4096, 5120), rd.bfloat16), rd.spec((5120, n), rd.bfloat16)
    constants = rd.ops.matmul._recipe((a, b), options, "h100").recipe.main.constants
    is_transposed = "transposed" in constants.get("schedule", {})
    assert DIVISIONS[Division(Tile(constants["BM"], constants["BN"]), 1, is_transposed)] == ending


def test_a_single_round_of_items_has_no_cluster():
    a, b = rd.spec((1500, 9728), rd.bfloat16), rd.spec((9728, 2560), rd.bfloat16)  # more than L2 holds
    assert rd.ops.matmul.plan(a, b, machine="h100").schedule["cluster"] == 1


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 8192, 1024), (8192, 14336, 4096)])
def test_large_products_take_the_widest_tile_whole(shape):
    assert cheapest(H100, 1, *shape) == Division(Tile(128, 256))


@pytest.mark.parametrize("shape", [(512, 6144, 4096), (256, 4096, 14336), (2048, 1536, 8960), (1000, 2880, 2880)])
def test_middling_products_keep_nine_tenths_of_the_multiprocessors_busy(shape):
    m, n, _ = shape
    tile, parts, _ = cheapest(H100, 1, *shape)
    items = parts * rd.cdiv(m, tile.rows) * rd.cdiv(n, tile.columns)
    assert 0.9 * H100.multiprocessors <= items <= H100.multiprocessors


def test_only_a_long_sum_with_few_tiles_is_split():
    assert cheapest(H100, 1, 256, 256, 16384).parts > 1
    assert cheapest(H100, 1, 256, 256, 256).parts == 1
    assert cheapest(H100, 64, 256, 256, 16384).parts == 1


@pytest.mark.parametrize("shape", [(130, 7168, 2048), (136, 8192, 8192), (267, 3584, 3584), (277, 3584, 18944)])
def test_small_tiles_reach_few_rows_past_the_end(shape):
    assert -shape[0] % cheapest(H100, 1, *shape).tile.rows < 32


def test_nor_does_a_long_sum_reach_far_past_the_last_column():
    assert 2560 % cheapest(H100, 1, 553, 2560, 9728).tile.columns == 0


def test_one_trace_serves_just_the_sizes_that_get_its_division():
    trace, chance = Trace(), random.Random(0)
    traced = cheapest(H100, 1, trace.size("n[0]", 512), trace.size("n[1]", 6144), 4096)
    function = trace.function(())
    sizes = [[chance.randrange(129, 4096), chance.randrange(8192)] for _ in range(300)]
    served = [not isinstance(function(each), Miss) for each in sizes]
    assert served == [cheapest(H100, 1, *each, 4096) == traced for each in sizes]
    assert 10 < sum(served) < 290
