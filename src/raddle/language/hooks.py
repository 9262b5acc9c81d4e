"""What rewritten code calls, and `callee`, which has each of the user's helpers rewritten as it is called."""

import functools
import inspect
import linecache
import sys
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from raddle.errors import CompileError, Position
from raddle.language import branches
from raddle.language.breaks import BreakingLoop
from raddle.language.builtins import REPLACEMENTS, compare, making_text
from raddle.language.caches import call_cached, watch
from raddle.language.context import current, refuse
from raddle.language.loops import Loop
from raddle.language.names import cells_of, is_library
from raddle.language.operands import as_value
from raddle.language.pins import pinned
from raddle.language.regions import Statement, delegated
from raddle.language.rewrite import HOOKS, rewritten_code
from raddle.language.snapshot import CachedFunction
from raddle.language.text import marked
from raddle.language.tiles import Tile
from raddle.language.variables import available
from raddle.language.whiles import While

called: ContextVar[set[FunctionType]] = ContextVar("called")  # the user's functions, by the trace in progress
_LAUNCHING_MODULES = ("raddle.api.kernel", "raddle.ops.operation")  # a `__call__` in one of these launches a kernel


def rewritten(function: FunctionType) -> FunctionType | None:
    """The function with its control flow rewritten, or None if its source cannot be found.

    It shares the original's globals, closed-over variables and defaults.
    """
    called.get(set()).add(function)
    original = function.__code__
    linecache.lazycache(original.co_filename, function.__globals__)  # for a module in a zip file
    code = rewritten_code(original, original.co_filename)
    if code is None:
        return None
    cells = cells_of(function) | {HOOKS: CellType(_HOOKS)}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def rewritten_kernel(function: FunctionType) -> FunctionType:
    """The kernel's own function, rewritten. Unlike a helper, it is refused if its source cannot be found."""
    result = rewritten(function)
    if result is None:
        position = Position(function.__code__.co_filename, function.__code__.co_firstlineno)
        raise CompileError("the kernel's source cannot be read; define it in a file or a notebook cell", position)
    return result


def callee(function: Any) -> Any:
    """What to call in place of `function`: a built-in's replacement, a user's function rewritten, or else itself."""
    if replacement := REPLACEMENTS.get(id(function)):
        return replacement
    if isinstance(function, MethodType):
        return MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, CachedFunction):
        return functools.partial(call_cached, function)
    if isinstance(function, BuiltinFunctionType) and isinstance(function.__self__, str):
        return making_text(function)
    _watch_what_torch_uses(function)
    if not isinstance(function, FunctionType):
        method = inspect.getattr_static(type(function), "__call__", None)
        return MethodType(callee(method), function) if isinstance(method, FunctionType) else function

    module = function.__globals__.get("__name__", "")
    if module in _LAUNCHING_MODULES and function.__name__ == "__call__":
        refuse("a kernel cannot launch a kernel or an op; share tile code through a plain Python function")
    is_rewritten = HOOKS in function.__code__.co_freevars  # it was defined inside a function that is
    if is_library(module) or is_rewritten:
        return function
    return rewritten(function) or function


def _watch_what_torch_uses(function: Any) -> None:
    """If this is one of torch's functions or modules, watches what a call of it uses though no code mentions that."""
    if isinstance(function, BuiltinFunctionType) and function.__module__ == "torch":
        watch("torch's random numbers", sys.modules["torch"].default_generator)
    if "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module):
        for module in function.modules():
            watch(type(module).__name__, type(module).forward)


def _label(names: list[str], items: list[Any]) -> None:
    """Names the values that were just assigned to these variables, and records them if the trace captures them."""
    for name, item in zip(names, items):
        if isinstance(item, Tile):
            item._value.name = item._value.name or name
    _capture(names, items)


def _capture(names: list[str], items: list[Any]) -> None:
    """Records the values that were just assigned to these variables, if the trace captures them."""
    trace = current()
    for name, item in zip(names, items):
        if isinstance(item, Tile) and trace.captures(name, item._value):
            trace.record("capture", name, as_value(item))


class _Hooks(SimpleNamespace):
    """What rewritten code calls. It has a class of Raddle's own so that snapshots leave it out."""


_HOOKS = _Hooks(
    Branch=branches.Branch,
    BreakingLoop=BreakingLoop,
    Loop=Loop,
    Statement=Statement,
    While=While,
    available=available,
    both=branches.both,
    callee=callee,
    capture=_capture,
    choose=branches.choose,
    compare=compare,
    delegated=delegated,
    either=branches.either,
    label=_label,
    leaving=branches.leaving,
    marked=marked,
    negate=branches.negate,
    pinned=pinned,
    refuse=refuse,
)
