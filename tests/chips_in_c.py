"""What the tests of the chips' C share."""

import re
import shutil

import pytest
from support import Device

from raddle.targets.chips import clang

TOOLS = ("clang-19", "ld.lld-19", "qemu-riscv32", "qemu-hexagon", "make")
needs_tools = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {', '.join(TOOLS)}")


class Port(Device):
    """Runs a kernel's C through this port, or else through its machine's own."""

    seeds = (0,)

    def __init__(self, port=None):
        self.port = port

    def run(self, kernel, *arguments, seed=0, **keywords):
        kernel.compile(*arguments, **keywords).run(*arguments, port=self.port)


def plant(monkeypatch, old, new):
    """Has clang build C in which the pattern `old` is replaced. Returns a list of the files in which it was."""
    build, found = clang.clang, []

    def changed(arguments, files, **options):
        texts = {name: re.sub(old.encode(), new.encode(), x) for name, x in files.items() if name.endswith(".c")}
        found.extend(name for name in texts if texts[name] != files[name])
        return build(arguments, files | texts, **options)

    monkeypatch.setattr(clang, "clang", changed)
    return found
