"""Records what the compiler makes of many kernels, to show that a change to it changes no behaviour.

    python tests/golden/record.py save DIR       before the change
    python tests/golden/record.py compare DIR    after it; prints the cases that differ, and exits with 1 if any does

It needs no GPU, NVRTC or clang. Of the CUDA, it records the first text that NVRTC would get.
"""

import argparse
import difflib
import gc
import runpy
import sys
import time
import traceback
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from golden.cases import QUICK, all_cases
from golden.texts import Launch, fixed_headers, text_of

import raddle as rd

HEADERS = "headers/all"  # the case that holds the package's fixed C and CUDA headers


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["save", "compare"])
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--group", nargs="+", action="extend", help="shipped, examples, chips, random or headers")
    parser.add_argument("--case", nargs="+", action="extend", help="only these cases, such as random/007")
    parser.add_argument("--quick", action="store_true", help="only a fixed selection from each group")
    parser.add_argument("--share", default="1/1", metavar="N/M", help="only the N-th of M equal parts of the cases")
    parser.add_argument("--lines", type=int, default=20, help="how many lines of each difference to print")
    parser.add_argument(
        "--more",
        metavar="FILE",
        help="a Python file whose CASES maps 'group/name' to a function that returns [(kernel, arguments, keywords)]",
    )
    return parser.parse_args()


def selected(names, options):
    """The names that the options ask for. A group or case that does not exist ends the program."""
    groups = {name.partition("/")[0] for name in names}
    unknown = (set(options.group or ()) - groups) | (set(options.case or ()) - set(names))
    if unknown:
        sys.exit(f"there is no group or case {', '.join(sorted(unknown))}")
    if options.group:
        names = [name for name in names if name.partition("/")[0] in options.group]
    if options.case:
        names = [name for name in names if name in options.case]
    if options.quick:
        names = [name for name in names if name in QUICK or name == HEADERS]
    part, parts = map(int, options.share.split("/"))
    if not 1 <= part <= parts:
        sys.exit(f"there is no share {options.share}")
    return names[part - 1 :: parts]


def record(case):
    """The text of a case, and the CPU seconds that compiling and modelling its launches took."""
    launches = [Launch(*launch) for launch in case()]
    start = time.process_time()
    texts = [f"======== launch {number}\n{text_of(launch)}" for number, launch in enumerate(launches)]
    return "".join(texts), time.process_time() - start


def difference(path, text):
    """The lines of a unified diff from the saved text to this one."""
    if not path.exists():
        return [f"{path} does not exist"]
    saved = path.read_text(encoding="utf-8")
    if saved == text:
        return []
    return list(difflib.unified_diff(saved.split("\n"), text.split("\n"), "saved", "now", n=1, lineterm=""))


def main():
    options = parse_options()
    gc.set_threshold(100_000)  # compiling makes many small objects
    warnings.simplefilter("ignore", rd.PerformanceWarning)
    cases = all_cases()
    if options.more:
        cases |= runpy.run_path(options.more)["CASES"]
    names = selected([HEADERS, *cases], options)

    failed, total_seconds = [], 0.0
    for name in names:
        try:
            text, seconds = ("\n".join(fixed_headers()), 0.0) if name == HEADERS else record(cases[name])
        except Exception:
            print(f"{name} raises an exception\n{traceback.format_exc(limit=-4)}", flush=True)
            failed.append(name)
            continue
        total_seconds += seconds
        path = options.folder / f"{name}.txt"
        if options.action == "save":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif lines := difference(path, text):
            print(f"{name} differs", *lines[: options.lines], "", sep="\n", flush=True)
            failed.append(name)

    print(f"{len(names)} cases, {len(failed)} failed, {total_seconds:.1f} CPU seconds compiling")
    if failed:
        print("failed:", *failed)
        sys.exit(1)


if __name__ == "__main__":
    main()
