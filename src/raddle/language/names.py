"""The names that a piece of code mentions, and whose code it is: the user's or a library's."""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple


class Mention(NamedTuple):
    """A name in some code, and how the code uses it. The kinds are:

    global      a global variable, or a built-in
    attribute   an attribute that is read
    assigned    an attribute that is written to, or deleted
    module      a module that is imported
    text        a string, which may be a name for `getattr`
    """

    kind: str
    name: str


MODULE_PARTS = ("_modules", "_parameters", "_buffers")  # where a torch.nn.Module keeps some of its attributes

# Code that mentions one of these may get at attributes that it does not name.
WHOLE_DICT = {Mention("global", "vars"), Mention("attribute", "__dict__")}  # at all of any object's
_WHOLE_OBJECT = {"asdict", "astuple", "vars", "__dict__"}
ALL_FIELDS = _WHOLE_OBJECT | {"replace"}  # at all of a dataclass's
REFLECTION = _WHOLE_OBJECT | {"__getattribute__", "__setattr__", "attrgetter", "methodcaller"}  # at any
REFLECTION |= {"delattr", "getattr", "getattr_static", "getmembers", "globals", "setattr"}
EVALUATION = {Mention("global", "eval"), Mention("global", "exec")}  # at anything; a model's method `eval` does not

_LIBRARIES = ("raddle", "numpy", "torch", "pytest", "_pytest")  # pytest rewrites an `assert` to call its own functions
_KIND_OF_INSTRUCTION = {
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"], "attribute"),
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"], "global"),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "assigned"),
}


@functools.lru_cache(maxsize=1024)
def is_library(module: object) -> bool:
    """Whether the module of this name is part of Raddle, numpy, torch, pytest or the standard library.

    The shipped kernels do not count, since they are traced as a user's are.
    """
    package = str(module).partition(".")[0]
    if package not in _LIBRARIES and package not in sys.stdlib_module_names:
        return False
    return not str(module).startswith("raddle.kernels.")


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> set[Mention]:
    """The names in this code, and in the code of the functions inside it."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    found = set()
    for index, instruction in enumerate(instructions):
        if instruction.opname in _KIND_OF_INSTRUCTION:
            found.add(Mention(_KIND_OF_INSTRUCTION[instruction.opname], instruction.argval))
        elif instruction.opname == "IMPORT_NAME":
            dots = instructions[index - 2].argval  # a relative import's level is loaded two instructions before it
            found.add(Mention("module", "." * dots + instruction.argval))
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            found.add(Mention("text", constant))
        elif isinstance(constant, CodeType):
            found |= names_in(constant)
    return found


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
    """The values of those of the function's closed-over variables that are assigned."""
    found = {}
    for name, cell in cells_of(function).items():
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found
