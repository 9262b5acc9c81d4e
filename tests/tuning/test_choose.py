"""`rd.choose`: the model picks a constant's value, once for each class of sizes."""

import gc
import json
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from emulator import driver
from support import Emulator, Simulator, blank, example, small
from typer.testing import CliRunner

import raddle as rd
from raddle.api.plan import Plan
from raddle.api.size_classes import rounded
from raddle.cli.commands import app
from raddle.targets.nvidia.plan import CudaPlan
from raddle.targets.nvidia.runtime import nvrtc
from raddle.tuning.search import Search

TILES = rd.choose(64, 128)
LEAST = 0  # that `fill` accepts


def product(a, b, c, *, BM=TILES, BN=rd.choose(64, 256), BK=64):
    for i, j in rd.parallel(rd.cdiv(a.shape[0], BM), rd.cdiv(b.shape[1], BN)):
        rows, columns = rd.span(i * BM, BM), rd.span(j * BN, BN)
        acc = rd.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += a[rows, rd.span(k, BK)] @ b[rd.span(k, BK), columns]
        c[rows, columns] = acc


def fill(out, n, seed, *, B=rd.choose(128, 4096)):
    """Shows the tile's size in the first n elements."""
    if B < LEAST:
        raise ValueError("too small")
    for i in rd.parallel(rd.cdiv(n, B)):
        out[rd.span(i * B, B, stop=n)] = rd.exp2(rd.zeros(B) * seed) * B


matmul = rd.kernel(product)


def specs(m, n=4096, k=4096):
    return [rd.spec(shape, rd.bfloat16) for shape in [(m, k), (k, n), (m, n)]]


def given():
    return small(100, 128), small(128, 72), blank(100, 72)


@pytest.fixture
def work(monkeypatch):
    """A list that gains a word for each plan that is scheduled or modelled."""
    done = []

    def counted(word, method):
        return lambda *arguments: done.append(word) or method(*arguments)

    monkeypatch.setattr(Plan, "__init__", counted("schedule", Plan.__init__))
    monkeypatch.setattr(CudaPlan, "_model", counted("model", CudaPlan._model))
    return done


def test_a_kernel_with_choices_gives_what_its_loop_does(device):
    assert set(device.check(matmul, *given()).chosen) == {"BM", "BN"}


def test_large_products_get_large_tiles_and_thin_ones_small():
    assert matmul.compile(*specs(4096)).chosen == {"BM": 128, "BN": 256}
    assert matmul.compile(*specs(16)).chosen == {"BM": 64, "BN": 64}


def test_the_plan_is_that_of_the_chosen_values():
    plan = matmul.compile(*specs(4096))
    plain = matmul.compile(*specs(4096), **plan.chosen)
    assert plan.source == plain.source
    assert plain.chosen == {} and "chosen" not in plain.report()
    report = json.loads(json.dumps(plan.report()))
    assert report["chosen"] == report["considered"][0]["constants"] == plan.chosen
    times = [row["modelled_seconds"] for row in report["considered"]]
    assert len(times) == 4 and times == sorted(times)


def test_what_a_call_gives_wins():
    assert matmul.compile(*specs(4096), BM=64).chosen == {"BN": 256}
    assert matmul.compile(*specs(4096), BM=128, BN=256, BK=rd.choose(64)).chosen == {"BK": 64}


def test_sizes_are_rounded_up_to_two_classes_an_octave():
    assert sorted(set(map(rounded, range(33)))) == [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert [rounded(size) for size in (3072, 3073, 4096, -5)] == [3072, 4096, 4096, -6]


def test_new_lengths_of_a_class_are_neither_scheduled_nor_modelled(work):
    matmul.compile(*specs(4096))
    work.clear()
    for length in range(4000, 4020):
        matmul.compile(*specs(length), BM=rd.choose(64, 128))
    assert work == []
    matmul.compile(*specs(8000))
    assert work == ["model"] * 4


@pytest.mark.long
def test_a_choice_does_not_depend_on_earlier_calls():
    fresh, used = rd.kernel(product), rd.kernel(product)
    for bm in 64, 128:
        used.compile(*specs(4096), BM=bm, BN=256).report()
    used.compile(*specs(16))
    used.compile(*specs(385), watchdog=True)
    assert used.compile(*specs(500)).report()["considered"] == fresh.compile(*specs(512)).report()["considered"]


@pytest.mark.long
def test_threads_agree_and_leave_the_filters_of_warnings_alone():
    kernels, filters = [rd.kernel(fill), rd.kernel(fill)] * 3, list(warnings.filters)
    with ThreadPoolExecutor(len(kernels)) as pool:
        chosen = list(pool.map(lambda kernel: kernel.compile(blank(128), 100, 0).chosen, kernels))
    assert chosen == [{"B": 128}] * len(kernels)
    assert warnings.filters == filters


def test_a_size_that_is_compiled_in_counts_exactly():
    @rd.kernel
    def double(x, out, *, B=rd.choose(5, 7)):
        assert x[0, :].shape[0] % B == 0
        out[:B, :] = x[:B, :] * 2

    for width, wanted in (25, 5), (28, 7), (25, 5):
        assert double.compile(blank(8, width), blank(8, width)).chosen == {"B": wanted}


def test_a_scalar_that_counts_work_items_counts_in_warm_calls_and_no_other_does(work):
    kernel, out = rd.kernel(fill), blank(128)
    few, many = (kernel.compile(out, n, 0).chosen["B"] for n in (100, 1 << 24))
    assert (few, many) == (128, 4096)
    work.clear()
    kernel.compile(out, 101, 12345)
    assert work == []
    (array,), _ = Emulator().tensors([out])
    with driver.installed():
        for n in 100, 1 << 19, 101:
            kernel(array, n, 0)
            assert array.get()[0] == kernel.compile(out, n, 0).chosen["B"] == (128 if n < 128 else 4096)


def test_a_change_to_a_global_reopens_the_choice(monkeypatch):
    kernel, out = rd.kernel(fill), blank(128)
    for least, wanted in (0, 128), (200, 4096), (0, 128):
        monkeypatch.setattr(sys.modules[__name__], "LEAST", least)
        for run in kernel, kernel.reference:
            run(out, 100, 0)
            assert out[0] == wanted


def test_what_does_not_fit_loses_and_is_not_tried_again(work):
    options = {"BM": 128, "BN": 256, "BK": rd.choose(1024, 64)}
    plan = matmul.compile(*specs(4096), **options)
    assert plan.chosen == {"BK": 64}
    assert "scratchpad" in plan.report()["considered"][1]["fault"]
    work.clear()
    matmul.compile(*specs(8192), **options)
    assert work == ["model"]


def test_if_all_are_refused_the_error_has_the_users_line(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "LEAST", 5000)
    kernel = rd.kernel(fill)
    for run in kernel, kernel.reference, kernel.compare:
        with pytest.raises(rd.CompileError, match="too small") as caught:
            run(blank(128), 100, 0)
        assert "raise ValueError" in caught.value.position.text


def test_the_reference_needs_no_combination_to_fit():
    a, b, c = given()
    matmul.reference(a, b, c, BM=128, BN=256, BK=rd.choose(1024))
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(("spilling", "wanted"), [([], 128), ([128], 4096), ([128, 4096], 128)])
def test_a_build_that_spills_loses_in_silence(monkeypatch, spilling, wanted):
    built, build = set(), nvrtc.build

    def spilling_build(text):
        size = 4096 if "4096" in text else 128
        built.add(size)
        binary = build(text)
        return nvrtc.Binary(binary.cubin, binary.log + "\n8 bytes stack frame" * (size in spilling))

    monkeypatch.setattr(nvrtc, "build", spilling_build)
    with warnings.catch_warnings(action="error"):
        plan = rd.kernel(fill).compile(blank(128), 100, 0)
    assert plan.chosen == {"B": wanted}
    assert built == ({128, 4096} if spilling else {128})
    if wanted in spilling:
        with pytest.warns(rd.PerformanceWarning, match="spill"):
            assert plan.binary


def test_without_nvrtc_the_models_best_can_be_simulated(monkeypatch):
    def missing(text):
        raise rd.CompileError("no NVRTC was found")

    monkeypatch.setattr(nvrtc, "build", missing)
    rd.kernel(fill)(out := blank(128), 100, 0)
    assert out[0] == 128


def test_only_the_winner_warns():
    @rd.kernel
    def noisy(out, *, B=rd.choose(4096, 128)):
        warnings.warn(f"tile of {B}", stacklevel=1)
        out[rd.span(0, B)] = rd.exp(rd.arange(B) * 0.0)

    with pytest.warns(UserWarning) as caught:
        noisy.compile(blank(128))
    assert {str(each.message) for each in caught} == {"tile of 128"}


def test_no_array_is_kept_alive():
    kernel, out = rd.kernel(fill), blank(128)
    kernel(out, 100, 0, B=rd.choose(128, 1 << 16, -1))
    alive = weakref.ref(out)
    del out
    gc.collect()
    assert alive() is None


def test_functions_can_be_chosen_and_arguments_may_be_tuples():
    @rd.kernel
    def apply(pair, *, f=rd.choose(rd.tanh, rd.exp)):
        pair[1][:] = f(pair[0][:])

    pair = np.zeros(64, np.float32), blank(64)
    plan = Simulator().check(apply, *[pair])
    assert json.loads(json.dumps(plan.report()))["chosen"] == {"f": plan.chosen["f"].__name__}


def test_empty_arrays_get_a_choice():
    assert matmul.compile(*specs(0)).chosen == {"BM": 64, "BN": 64}


def test_compare_takes_choices():
    assert matmul.compare(*given()) is None


@pytest.mark.sampled(2)
@pytest.mark.parametrize("machine", ["virgo", "hexagon"])
def test_other_machines_choose_what_fits_them(machine):
    a, b = small(100, 128, dtype=rd.float16), small(128, 72, dtype=rd.float16)
    plan = Simulator().check(matmul, a, b, blank(100, 72), machine=machine, BM=64, BN=rd.choose(16384, 64))
    assert plan.chosen == {"BN": 64}


@pytest.mark.parametrize(
    ("values", "saying"),
    [((), "at least one"), (([64, 128],), r"rd.choose\(\*\[64, 128\]\)"), ((TILES, 32), "whole value")],
)
def test_bad_values_are_refused(values, saying):
    with pytest.raises(TypeError, match=saying):
        rd.choose(*values)


def test_a_choice_is_refused_anywhere_but_as_a_keyword():
    @rd.kernel
    def inside(out):
        out[0] = rd.choose(1, 2)

    @rd.kernel
    def nested(out, *, FLAGS=(rd.choose(True, False),)):
        out[0] = 1 if FLAGS[0] else 2

    for kernel in inside, nested:
        with pytest.raises(rd.CompileError, match="whole value of a keyword-only parameter"):
            kernel.compile(blank(4))


def test_too_many_combinations_are_refused():
    with pytest.raises(ValueError, match=r"66 combinations of BM, BN.* limit is 64"):
        matmul.compile(*specs(64), BM=rd.choose(*range(1, 34)))


def test_tuning_searches_the_same_values(monkeypatch, tmp_path):
    monkeypatch.setattr("raddle.tuning.search.changes", lambda schedule: iter([]))
    search = Search(matmul, given(), {}, tmp_path / "results.json")
    best = search.run(None, keep=1)
    tried = {(each.options["BM"], each.options["BN"], each.options["BK"]) for each in search.ranking}
    assert tried == {(bm, bn, 64) for bm in (64, 128) for bn in (64, 256)}
    assert (best.options["BM"], best.options["BN"], 64) in tried


@pytest.mark.long
def test_tuning_takes_more_combinations_than_a_call(monkeypatch, tmp_path):
    monkeypatch.setattr("raddle.tuning.search.changes", lambda schedule: iter([]))
    options = {"BM": rd.choose(*range(-64, 0), 64), "BN": 64}
    assert rd.tune(matmul, *given(), results=tmp_path / "results.json", **options)["BM"] == 64


def test_explain_shows_the_choice():
    words = [f"{__file__}:matmul", *["bf16[4096,4096]"] * 3, "BM=128", "BN=choose(64, 256)"]
    result = CliRunner().invoke(app, ["explain", *words], env={"COLUMNS": "200"})
    assert "Chosen: BN=256" in result.output and "BN=64" in result.output


@pytest.mark.long
def test_a_custom_op_chooses_in_each_call():
    torch = pytest.importorskip("torch")
    op = rd.custom_op("choosing::fill", rd.kernel(fill), blank(128), 1, 0, B=rd.choose(-1, 128))
    op(out := torch.zeros(128), 100, 0)
    assert out[0] == 128


@pytest.mark.long
def test_the_plain_loops_get_the_tiles_that_suit_them():
    attention, w4a16 = example("plain_loops/attention").attention, example("plain_loops/products").w4a16
    q = rd.spec((4, 4096, 16, 128), rd.bfloat16)
    plan = attention.compile(q, q, q, q, 0.1, causal=True, BM=rd.choose(64, 128, 192), BN=TILES)
    assert plan.chosen == {"BM": 128, "BN": 128}
    scales, packed = rd.spec((32, 4096), rd.bfloat16), rd.spec((4096, 2048), rd.uint8)
    for rows, wanted in (16, {"BM": 16, "BN": 64}), (4096, {"BM": 256, "BN": 128}):
        x = rd.spec((rows, 4096), rd.bfloat16)
        assert w4a16.compile(x, packed, scales, scales, x, BM=rd.choose(16, 64, 256), BN=TILES).chosen == wanted
