"""docs/walk.md shows the compiler's real text. Each excerpt's fence names a pass, and may name another plan."""

import re
import runpy

import pytest
from support import ROOT

PAGE = (ROOT / "docs" / "walk.md").read_text(encoding="utf-8")
EXCERPTS = re.findall(r"^```text (\w+) ?(\w*)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
TYPE = re.compile(r": \w+(\[[\d, ]+\])?( accumulator| scratchpad)?")


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """Runs the page's Python, assertions and all."""
    script = tmp_path_factory.mktemp("walk") / "walk.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)))
    return runpy.run_path(str(script))


def unindented(text):
    return "".join(f"{line.strip()}\n" for line in text.splitlines())


@pytest.mark.parametrize(("after", "plan", "excerpt"), EXCERPTS, ids=[after for after, _, _ in EXCERPTS])
def test_an_excerpt_is_what_its_pass_gives(variables, after, plan, excerpt):
    real = unindented(variables[plan or "plan"].ir(after))
    if not TYPE.search(excerpt):
        real = TYPE.sub("", real)
    for lines in unindented(excerpt).split("...\n"):
        assert f"\n{lines}" in real


def test_every_excerpt_is_checked():
    assert 2 * (len(EXCERPTS) + PAGE.count("```python")) == PAGE.count("```")
