"""The files beside this one are version 1 of each format. Every release must open them, so never edit them."""

import json
import tomllib
from pathlib import Path

import pytest

import raddle as rd
from raddle.kernels.matmul import matmul
from raddle.tuning.results import Results

HERE = Path(__file__).parent


@pytest.fixture(params=[{"encoding": "utf-8"}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["clean", "windows"])
def saved(request, tmp_path):
    def save(name, old="", new=""):
        (tmp_path / name).write_text((HERE / name).read_text("utf-8").replace(old, new), **request.param)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "array", "options"),
    [
        ("schedule.json", rd.spec((512, 512), rd.bfloat16), {}),
        ("chip_schedule.json", rd.spec((64, 64), rd.float32), {"machine": "virgo", "BM": 32, "BN": 32, "BK": 32}),
    ],
)
def test_a_schedule(name, array, options):
    stored = json.loads((HERE / name).read_bytes())
    chosen = matmul.compile(array, array, array, schedule=stored, **options).schedule
    assert {key: chosen[key] for key in stored} == stored
    with pytest.raises(rd.CompileError, match="has version 2, and this release reads version 1"):
        matmul.compile(array, array, array, schedule=stored | {"version": 2, "novelty": 1}, **options)


@pytest.mark.parametrize("name", ["gpu.toml", "chip.toml", "like.toml"])
def test_a_machine(saved, name):
    stored, fields = tomllib.loads((HERE / name).read_text("utf-8")), json.dumps(vars(rd.machine(saved(name))))
    assert [key for key, x in stored.items() if json.loads(fields).get(key) != x and key != "like"] == ["version"]
    with pytest.raises(ValueError, match="has version 2, and this release reads version 1"):
        rd.machine(saved(name, "version = 1", "version = 2\nnovelty = 1"))


def test_tuning_results(saved):
    stored, path = json.loads((HERE / "tuning.json").read_bytes()), saved("tuning.json")
    for key, search in stored["searches"].items():
        about = {name: search[name] for name in ("kernel", "arguments", "device")}
        assert Results(path, key, about).outcomes == search["candidates"]
    assert json.loads(path.read_bytes()) == stored


def test_newer_tuning_results_are_left_alone(saved):
    before = (path := saved("tuning.json", '"version": 1', '"version": 2')).read_bytes()
    with pytest.raises(ValueError, match="has version 2, and this release reads version 1"):
        Results(path, "key", {})
    assert path.read_bytes() == before


def test_each_version_has_its_own_tuning_results_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RADDLE_CACHE", str(tmp_path))
    for version in 2, 1:
        monkeypatch.setattr("raddle.tuning.results.VERSION", version)
        Results(None, "key", {})
    assert {path.name for path in tmp_path.iterdir()} == {"tuning-1.json", "tuning-2.json"}
