"""The names that a piece of code mentions, and whose code it is: the user's or a library's."""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType
from typing import Any

MODULE_PARTS = ("_modules", "_parameters", "_buffers")  # where a torch.nn.Module keeps some of its attributes

# Code that mentions one of these may get at attributes that it does not name.
WHOLE_DICT = {("global", "vars"), ("attribute", "__dict__")}  # at all of any object's; each is after its kind
_WHOLE_OBJECT = {"asdict", "astuple", *(name for _, name in WHOLE_DICT)}
ALL_FIELDS = _WHOLE_OBJECT | {"replace"}  # at all of a dataclass's
REFLECTION = _WHOLE_OBJECT | {"__getattribute__", "__setattr__", "attrgetter", "methodcaller"}  # at any
REFLECTION |= {"delattr", "getattr", "getattr_static", "getmembers", "globals", "setattr"}
EVALUATION = {("global", "eval"), ("global", "exec")}  # at anything; a model's `.eval()` is not among them

_LIBRARIES = ("raddle", "numpy", "torch")
_KINDS = {
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"], "attribute"),
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"], "global"),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "assigned"),
}


@functools.lru_cache(maxsize=1024)
def is_library(module: object) -> bool:
    """Whether the module is part of Raddle, numpy, torch or the standard library. The shipped kernels are not."""
    package = str(module).partition(".")[0]
    if package not in _LIBRARIES and package not in sys.stdlib_module_names:
        return False
    return not str(module).startswith("raddle.kernels.")


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> set[tuple[str, str]]:
    """The names in this code and in the code inside it, each after its kind.

    The kinds are "global", "attribute", "assigned" (an attribute that is written to), "module" (imported), and "text"
    for a string that may be a name for `getattr`.
    """
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    found = {(_KINDS[x.opname], x.argval) for x in steps if x.opname in _KINDS}
    for dots, step in zip(steps, steps[2:]):  # an import's level is loaded two instructions before it
        if step.opname == "IMPORT_NAME":
            found.add(("module", "." * dots.argval + step.argval))
    found |= {("text", x) for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
    return found.union(*(names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def imported_by(code: CodeType, scope: Mapping[str, Any]) -> Iterator[str]:
    """The full names of the modules that this code imports, given its globals."""
    for kind, name in names_in(code):
        if kind == "module":
            with contextlib.suppress(ImportError):  # a relative import that cannot work has not run
                yield resolve_name(name, scope.get("__package__"))


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """The variables that the function closes over, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def captured(function: FunctionType) -> dict[str, Any]:
    """The values of those of its closed-over variables that are assigned."""
    found = {}
    for name, cell in cells_of(function).items():
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found
