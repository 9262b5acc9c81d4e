"""Builds, checks and times the first drafts in examples/plain_loops, each beside its peer.

    python benchmarks/plain_loops/measure.py [WORD ...]           on a Hopper GPU; the cases with one of these words
    python benchmarks/plain_loops/measure.py --plans [WORD ...]   with no GPU: only what compiling shows

`ratio` is the peer's time over ours. `compile_s` is CPU time with an empty cache, and includes ptxas.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from loop_cases import CASES, TOLERANCE
from loop_inputs import Inputs

from raddle.targets.nvidia.runtime.timer import race


def made(name, make):
    """The case of this name, with the same inputs in every process."""
    torch.manual_seed(0)
    return CASES[name][0](make)


def build(name, make):
    """What compiling a case shows. On a GPU it also runs it, so that the caches spare the timing process that work."""
    case = made(name, make)
    start = time.process_time()
    plans = [kernel.compile(*arguments, **constants) for kernel, arguments, constants in case.launches]
    logs = [plan.log for plan in plans]
    seconds = time.process_time() - start
    reports = [plan.report() for plan in plans]
    if make.filled:
        case.run()
        case.peer()()
    return {
        "modelled_us": round(sum(report["modelled_seconds"] for report in reports) * 1e6),
        "compile_s": round(seconds, 1),
        "spilled_bytes": sum(report["spilled_bytes"] for report in reports),
        "serialised": any("(C75" in log for log in logs),
        "roles": " ".join(f"{role['name']}:{role['warps']}" for role in reports[0]["roles"]),
    }


def timed(name, make):
    """A case's error, and its time beside its peer's."""
    case = made(name, make)
    case.run()
    error = case.error()
    ms = race({"ours": case.run, "peer": case.peer()})
    return {
        "ratio": round(ms["peer"] / ms["ours"], 3),
        "us": round(ms["ours"] * 1e3),
        "peer": CASES[name][1],
        "error": float(f"{error:.1e}"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--plans", action="store_true")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args()
    names = [name for name in CASES if not options.words or any(word in name for word in options.words)]
    if not names:
        parser.error(f"no case has one of those words; the cases are {', '.join(CASES)}")
    make = Inputs("cpu", filled=False) if options.plans else Inputs("cuda")

    rows = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(RADDLE_CACHE=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            builds = list(pool.map(build, names, [make] * len(names)))
        for name, built in zip(names, builds):
            rows[name] = built if options.plans else timed(name, make) | built
            print(f"{name:22}", ", ".join(f"{key} {value}" for key, value in rows[name].items()), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if wrong := [name for name, row in rows.items() if not row.get("error", 0) <= TOLERANCE]:
        sys.exit(f"wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
