"""Turns a launch into text: its schedule, its report and its CUDA or C. Nothing is built, and nothing runs.

The text has no file names and no line numbers, so it stays the same when sources are edited or moved.
"""

import functools
import json
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import raddle as rd

POSITION = re.compile(r"([^\s\"'(]+\.py|<kernel \d+>):\d+")
LINE_DIRECTIVE = re.compile(r"^#line .*\n", re.MULTILINE)


class Launch(NamedTuple):
    """What `kernel.compile` takes, and which further forms of the CUDA to record."""

    kernel: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    spilling: bool = False  # every text that the compiler tries if ptxas always spills
    profiled: bool = False  # the text that `plan.profile` would run


def text_of(launch, with_report=True):
    """Everything that the compiler makes of the launch, or its reason for refusing it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rd.PerformanceWarning)
        try:
            sections = _sections(launch, with_report)
        except rd.CompileError as error:
            sections = {"refused": error.reason}
    return "".join(f"==== {title}\n{_without_positions(text).strip()}\n" for title, text in sections.items())


def _sections(launch, with_report):
    plan = launch.kernel.compile(*launch.arguments, **launch.keywords)
    sections = {"schedule": json.dumps(plan.schedule, indent=1)}
    tried = []

    def pretend_to_build(text):
        tried.append(text)
        spilled_bytes = 8 if launch.spilling else 0
        return _nvrtc_module().Binary(b"", f"{spilled_bytes} bytes stack frame. Used 255 registers")

    with mock.patch.object(_nvrtc_module(), "build", pretend_to_build):
        sections["code"] = _without_fixed_headers(plan.source)
        for number, text in enumerate(tried[1:], start=2):
            sections[f"code of attempt {number}"] = _without_fixed_headers(text)
        if launch.profiled:
            plan._build(stamped=True)
            sections["code when profiled"] = _without_fixed_headers(tried[-1])
        if hasattr(plan, "header"):
            sections["header"] = _without_fixed_headers(plan.header)
        if with_report:
            sections["report"] = _report_text(plan.report())
    return sections


def _nvrtc_module():
    """Finds it by its last name, whichever package holds it."""
    for name, module in sys.modules.items():
        if name.startswith("raddle.") and name.endswith(".nvrtc"):
            return module
    raise LookupError("raddle has imported no module named nvrtc")


@functools.cache
def fixed_headers():
    """The texts of the C and CUDA headers that come with the package, which it pastes into the generated code."""
    package = Path(rd.__file__).parent
    paths = [*package.rglob("*.cuh"), *package.rglob("*.h")]
    return sorted(path.read_text(encoding="utf-8") for path in paths)


def _without_fixed_headers(code):
    """They are recorded once, as a case of their own, so that a change to one does not show in every case."""
    for header in fixed_headers():
        code = code.replace(header, "")
    return code


def _without_positions(text):
    return POSITION.sub("<position>", LINE_DIRECTIVE.sub("", text))


def _report_text(report):
    """One line for each figure or row. Rows that differ only in their position become one."""
    report = {key: value for key, value in report.items() if key not in ("file", "line", "schedule")}
    stages = [(row["role"], row["stage"], row["action"]) for row in report["stages"]]
    report["stages"] = list(dict.fromkeys(stages))
    stages_of_roles = {
        (role, stage) for row in report["lines"] for role, stages in row["roles"].items() for stage in stages
    }
    report["lines"] = sorted(stages_of_roles)
    for key in "guessed", "slow_paths":
        report[key] = sorted({_without_positions(message) for message in report[key]})

    lines = []
    for key, value in report.items():
        rows = value if isinstance(value, list) else [value]
        lines += [f"{key}: {json.dumps(row)}" for row in rows]
    return "\n".join(lines)
