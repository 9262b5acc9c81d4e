"""Every kind of file that Raddle keeps, through kills, full disks, protected folders and other processes."""

import json
import multiprocessing
import os
import pickle
import re
import resource
import signal
import tempfile
import warnings
from pathlib import Path

import pytest
from support import ROOT

import raddle as rd
from raddle.files import write_whole
from raddle.kernels.matmul import matmul
from raddle.targets.nvidia.runtime import nvrtc
from raddle.tuning.results import Results

FORK = multiprocessing.get_context("fork")
SOURCE = 'extern "C" __global__ void one(int* x) { *x = 1; }'
OUTCOME = {"options": "BM=64", "modelled_ms": 1.0}
NOBODY = 65534


def chip_plan():
    return matmul.compile(*[rd.spec((32, 32), rd.float32)] * 3, machine="virgo", BM=32, BN=32, BK=32)


CACHED = {
    "binary": lambda folder, n: nvrtc.build(f"{SOURCE} // {n}"),
    "the cache's results": lambda folder, n: Results(None, "key", {}).add(str(n), OUTCOME),
}
NAMED = {
    "results.json": lambda folder, n: Results(folder / "results.json", "key", {}).add(str(n), OUTCOME),
    "page.html": lambda folder, n: chip_plan().timeline(folder / "page.html"),
    "trace.json": lambda folder, n: chip_plan().timeline(folder / "trace.json"),
}
WRITERS = CACHED | NAMED


@pytest.fixture
def folder(monkeypatch):
    """Other users can reach it, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setenv("RADDLE_CACHE", name)
        yield Path(name)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_a_child(*steps):
    """Its exit status, and the warning or OSError that it met."""
    said = FORK.SimpleQueue()

    def run():
        warnings.showwarning = lambda message, *_: said.put(f"warning: {message}")
        warnings.simplefilter("always")
        try:
            for step in steps:
                step()
        except OSError as error:
            said.put(f"error: {error}")

    (child := FORK.Process(target=run)).start()
    child.join()
    return child.exitcode, "" if said.empty() else said.get()


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))


def die_when_it_is_full():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


def stop_being_root():
    if os.getuid() == 0:
        os.setuid(NOBODY)


@pytest.mark.parametrize("name", WRITERS)
def test_a_kill_in_mid_write_harms_nothing(folder, name):
    WRITERS[name](folder, 0)
    before = contents(folder)
    assert in_a_child(die_when_it_is_full, fill_the_disk, lambda: WRITERS[name](folder, 1))[0] == -signal.SIGXFSZ
    (draft,) = folder.glob(".raddle-*.draft")
    assert contents(folder) == before | {draft.name: draft.read_bytes()[:40]}
    WRITERS[name](folder, 1)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("trouble", "why"), [(fill_the_disk, "File too large"), (stop_being_root, "Permission denied")]
)
def test_a_failed_write_loses_nothing_and_says_why(folder, name, trouble, why):
    WRITERS[name](folder, 0)
    before = contents(folder)
    folder.chmod(0o555 if trouble is stop_being_root else 0o700)
    status, said = in_a_child(trouble, lambda: WRITERS[name](folder, 1))
    expected = f"warning: .*{folder} .{why}.*RADDLE_CACHE" if name in CACHED else f"error: .*{why}: '{folder / name}'"
    assert (status, bool(re.fullmatch(expected, said))) == (0, True), said
    assert contents(folder) == before


def test_tuning_goes_on_without_a_cache(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("RADDLE_CACHE", str(folder / "file" / "cache"))
    with pytest.warns(RuntimeWarning, match="RADDLE_CACHE"):
        results = Results(None, "key", {})
    results.add("0", OUTCOME)
    assert (results.outcomes, results.saved) == ({"0": OUTCOME}, False)


def test_a_clang_build_on_a_full_disk_is_an_error(folder, monkeypatch):
    monkeypatch.setenv("RADDLE_CLANG", "true")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    plan = chip_plan()
    assert "File too large" in in_a_child(fill_the_disk, lambda: plan.binary)[1]
    assert not contents(folder)


@pytest.mark.parametrize("keep", [1, 60, -3])
def test_truncated_results_are_left_alone_unless_they_are_the_caches(folder, keep):
    Results(None, "key", {}).add("0", OUTCOME)
    (path := folder / "tuning-1.json").write_bytes(cut := path.read_bytes()[:keep])
    with pytest.raises(ValueError, match="not a file of tuning results"):
        Results(path, "key", {})
    assert path.read_bytes() == cut
    Results(None, "key", {}).add("1", OUTCOME)
    assert Results(path, "key", {}).outcomes == {"1": OUTCOME}


def test_sixteen_processes_at_once(folder):
    barrier, binary, page = FORK.Barrier(16), nvrtc._compile(SOURCE), folder / "page"

    def work(n):
        barrier.wait(60)
        assert nvrtc.build(SOURCE).cubin == binary.cubin
        results = Results(None, f"search {n % 2}", {})
        for step in range(3):
            results.add(f"{n} {step}", OUTCOME)
            write_whole(page, bytes([n]) * 50_000)
            assert (seen := page.read_bytes()) == seen[:1] * 50_000

    children = [FORK.Process(target=work, args=(n,)) for n in range(16)]
    for child in children:
        child.start()
    assert [child.join() or child.exitcode for child in children] == [0] * 16
    searches = json.loads((folder / "tuning-1.json").read_bytes())["searches"]
    assert [len(search["candidates"]) for search in searches.values()] == [24, 24]
    (entry,) = set(folder.iterdir()) - {page, folder / "tuning-1.json"}
    assert nvrtc._read(entry).cubin == binary.cubin


def test_a_link_a_mode_and_a_pipe_stay_what_they_are(folder):
    (real := folder / "real").touch(0o600)
    (link := folder / "link").symlink_to(real)
    write_whole(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)
    real.chmod(0o444)
    folder.chmod(0o777)
    assert "Permission denied" in in_a_child(stop_being_root, lambda: write_whole(real, b"newer"))[1]
    os.mkfifo(pipe := folder / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"through")
        assert reader.read() == b"through"


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_a_log_that_output_goes_to_is_added_to(folder, name):
    (log := folder / "log").write_bytes(b"old ")
    with log.open("ab") as stream:
        in_a_child(lambda: os.dup2(stream.fileno(), 1), lambda: write_whole(Path(name), b"new"))
    assert log.read_bytes() == b"old new"


@pytest.mark.parametrize("form", ["pickle", "python"])
def test_no_stored_file_is_unpickled_or_run(folder, form):
    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    code = pickle.dumps(Marking()) if form == "pickle" else f"__import__('os').mkdir('{folder}/ran')".encode()
    binary = nvrtc.build(SOURCE)
    for path in *folder.iterdir(), folder / "tuning-1.json", folder / "machine.toml":
        path.write_bytes(code)
    assert nvrtc.build(SOURCE).cubin == binary.cubin
    assert Results(None, "key", {}).outcomes == {}
    with pytest.raises(ValueError, match="not a machine description"):
        rd.machine(folder / "machine.toml")
    assert not (folder / "ran").exists()


def test_only_these_modules_write_files_and_none_unpickles():
    def modules(pattern):
        return {x.name for x in (ROOT / "src").rglob("*.py") if re.search(pattern, x.read_text("utf-8"))}

    assert modules(r"\.write_(text|bytes)\(|\bopen\(.*\"[wax]b?\"|json\.dump\(") == {"files.py", "clang.py"}
    assert not modules(r"\b(pickle|marshal|shelve)\b|\b(eval|np\.load|torch\.load)\(")
    assert modules(r"\bexec\(") == {"varying.py"}  # it runs only arithmetic that it has itself written from numbers
