"""Every public name is documented, and docs/api.md says what the docstrings do."""

import api_reference
import numpy as np
from support import ROOT

import raddle as rd


def entries():
    return [entry for section in api_reference.sections().values() for entry in section]


def test_every_public_name_has_a_docstring():
    assert [entry.name for entry in entries() if not api_reference.docstring(entry)] == []
    assert rd.__doc__ and rd.ops.__doc__


def test_the_reference_leaves_no_name_out():
    listed = {entry.name for entry in entries()}
    for name in set(rd.__all__) - {"ops"}:
        if isinstance(getattr(rd, name), np.dtype) or name == "tfloat32":
            assert f"`rd.{name}`" in api_reference.INTRODUCTION
        else:
            assert f"rd.{name}" in listed
    assert {"Array.shape", "Tile.dtype", "Tile.sum", "Plan.log", "Kernel.compile", "attention.plan"} <= listed


def test_the_reference_is_current(pytestconfig):
    path, text = ROOT / "docs" / "api.md", api_reference.page()
    if pytestconfig.getoption("update_golden"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), "run pytest tests/test_api.py --update-golden"
