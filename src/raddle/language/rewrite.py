"""Rewrites a function's control flow into calls of `control`, in place, so that scopes and line numbers stay Python's.

for k in range(n):          loop = Loop(range(n), ["k"], ["k", "acc"], locals())
    acc += f(k)             for k in loop:
                                k, acc = loop.enter(locals())
                                acc = available(acc) + callee(f)(k)
                            k, acc = loop.leave(locals())
"""

import ast
import functools
import inspect
import linecache
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from raddle.errors import CompileError, Position
from raddle.language import control
from raddle.language.context import current, refuse
from raddle.language.tiles import Tile
from raddle.language.variables import available, is_library

HOOKS = "__raddle__"
_STARTED = time.time()
_sources: dict[str, str] = {}  # of the files that define kernels
called: ContextVar[set[FunctionType]] = ContextVar("called")  # by the trace in progress
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ADVICE = {
    ast.While: "`while` is not supported; use `for` over a range, with `if` inside",
    ast.Break: "`break` is not supported; shorten the range, or put the rest of the body under `if`",
    ast.Continue: "`continue` is not supported; put the rest of the body under `if`",
    ast.Try: "`try` is not supported in a kernel; catch errors around the call",
    ast.Global: "`global` is not supported in a kernel; pass values in and return them",
    ast.Match: "`match` is not supported in a kernel; use `if`",
}


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            yield from _own_nodes(ast.iter_child_nodes(node))


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    names = []
    for node in _own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
    return list(dict.fromkeys(names))


def _template(text: str, at: ast.AST, **parts: Any) -> Any:
    """Statements from `text`, on the line of `at`. A name among `parts` stands for that expression or block."""
    tree = ast.parse(text.replace("HOOKS", HOOKS))
    for node in ast.walk(tree):
        node.lineno = node.end_lineno = at.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            return self.visit(node.value) if isinstance(node.value, ast.Name) else self.generic_visit(node)

    return Fill().visit(tree).body


def _expression(text: str, at: ast.AST, **parts: Any) -> Any:
    return _template(text, at, **parts)[0].value


class _Rewriter(ast.NodeTransformer):
    def __init__(self, qualified_name: str) -> None:
        *_, self.owner = "", *re.findall(r"_*(\w+)\.(?!<locals>)", qualified_name)  # the class around the function
        self.regions: list[str] = []  # the loops and branches around this point, in this function
        self.count = 0

    def statements(self, nodes: list[ast.stmt], region: str) -> list[ast.stmt]:
        self.regions.append(region)
        module = ast.Module(list(nodes), [])
        self.generic_visit(module)
        self.regions.pop()
        return module.body

    def region(self) -> str:
        self.count += 1
        return f"__raddle_{self.count}__"

    def visit(self, node: ast.AST) -> Any:
        if type(node) in _ADVICE:
            return _template(f"HOOKS.refuse({_ADVICE[type(node)]!r})", node)
        return super().visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        outer, self.regions = self.regions, []
        self.generic_visit(node)
        self.regions = outer
        return node

    def visit_For(self, node: ast.For) -> Any:
        loop, targets, names = self.region(), _assigned([node.target]), _assigned([node.target, *node.body])
        text = f"""
{loop} = HOOKS.Loop(ITERABLE, {targets}, {names}, HOOKS.locals())
for TARGET in {loop}:
    [{", ".join(names)}] = {loop}.enter(HOOKS.locals())
    BODY
[{", ".join(names)}] = {loop}.leave(HOOKS.locals())"""
        body = self.statements(node.body, loop)
        after = [new for old in node.orelse for new in self.statements([old], "None")]
        return _template(text, node, ITERABLE=self.visit(node.iter), TARGET=node.target, BODY=body) + after

    def visit_If(self, node: ast.If) -> Any:
        branch, names = self.region(), _assigned([*node.body, *node.orelse])
        text = f"""
{branch} = HOOKS.Branch(TEST, {names}, HOOKS.locals())
if {branch}.runs(True):
    FIRST
[{", ".join(names)}] = {branch}.switch(HOOKS.locals())
if {branch}.runs(False):
    pass
    SECOND
[{", ".join(names)}] = {branch}.merge(HOOKS.locals())"""
        first, second = self.statements(node.body, branch), self.statements(node.orelse, branch)
        return _template(text, node, TEST=self.visit(node.test), FIRST=first, SECOND=second)

    def visit_Return(self, node: ast.Return | ast.Raise) -> Any:
        regions = ", ".join(region for region in self.regions if region != "None")
        check = _template(f"HOOKS.leaving([{regions}], {type(node).__name__.lower()!r})", node)
        return [*check, self.generic_visit(node)]

    visit_Raise = visit_Return

    def visit_With(self, node: ast.With) -> Any:
        self.generic_visit(node)
        for item in node.items:
            item.context_expr = _expression("HOOKS.pinned(MANAGER)", node, MANAGER=item.context_expr)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if self.owner and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{self.owner}{node.attr}"  # as Python does inside a class
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        names = _assigned(node.targets)
        return [self.generic_visit(node), *_template(f"HOOKS.label({names}, [{', '.join(names)}])", node)]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        name = node.target.id
        return _template(f"HOOKS.available({name})\nUPDATE\nHOOKS.label([{name!r}], [{name}])", node, UPDATE=node)

    def visit_Name(self, node: ast.Name) -> Any:
        return _expression("HOOKS.available(NAME)", node, NAME=node) if isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        node.func = _expression("HOOKS.callee(FUNCTION)", node, FUNCTION=node.func)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        return _expression("HOOKS.choose(TEST, lambda: A, lambda: B)", node, TEST=node.test, A=node.body, B=node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        hook = "both" if isinstance(node.op, ast.And) else "either"
        *firsts, result = map(self.visit, node.values)
        for first in reversed(firsts):
            result = _expression(f"HOOKS.{hook}(A, lambda: B)", node, A=first, B=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return _expression("HOOKS.negate(A)", node, A=node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        middle = self.region()  # a < b < c evaluates b once
        name = ast.copy_location(ast.Name(middle, ast.Load()), node)
        first = ast.copy_location(ast.Compare(node.left, node.ops[:1], [name]), node)
        rest = ast.copy_location(ast.Compare(name, node.ops[1:], node.comparators[1:]), node)
        parts = {"A": self.visit(first), "B": self.visit(rest), "MIDDLE": self.visit(node.comparators[0])}
        return _expression(f"(lambda {middle}: HOOKS.both(A, lambda: B))(MIDDLE)", node, **parts)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        return _expression("HOOKS.refuse('`:=` is not supported in a kernel; assign in a statement')", node)


def remember_source(function: FunctionType) -> None:
    """Reads the function's file now, since it may be edited before the first call."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    _sources[file] = "".join(linecache.getlines(file, function.__globals__))


def _holds(outer: CodeType, code: CodeType) -> bool:
    return outer == code or any(_holds(const, code) for const in outer.co_consts if isinstance(const, CodeType))


def _definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    linecache.checkcache(file := code.co_filename)
    try:
        tree = ast.parse(_sources.get(file) or "".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    edited = os.path.isfile(file) and os.path.getmtime(file) > _STARTED
    if edited and not _holds(compile(tree, file, "exec", dont_inherit=True), code):
        reason = f"this file has changed since {code.co_name} was imported; import it again"
        raise CompileError(reason, Position(file, code.co_firstlineno))
    spots = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            found += [node] * (min([node.lineno, *(x.lineno for x in node.decorator_list)]) == code.co_firstlineno)
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            first, last = (node.body.lineno, node.body.col_offset), (node.end_lineno, node.end_col_offset)
            found += [node] * all(first <= spot < last for spot in spots)
    return found[-1] if found else None


@functools.lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str) -> CodeType | None:
    """`file` is there because code objects from different files can compare equal."""
    if (node := _definition(code)) is None:
        return None
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.returns = [], None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    definition = _Rewriter(code.co_qualname).visit(node)
    if isinstance(node, ast.Lambda):
        definition = ast.copy_location(ast.Expr(definition), node)
    # The outer function never runs. It makes the names that the original closes over free variables here too.
    scope = "pass" if code.co_name in (*code.co_freevars, "<lambda>") else f"global {code.co_name}"
    text = f"def outer({', '.join((HOOKS, *code.co_freevars))}):\n {scope}\n DEFINITION"
    module = compile(ast.Module(_template(text, node, DEFINITION=definition), []), file, "exec", dont_inherit=True)
    (outer,) = (const for const in module.co_consts if isinstance(const, CodeType))
    return next(const for const in outer.co_consts if isinstance(const, CodeType) and const.co_name == code.co_name)


def rewritten(function: FunctionType) -> FunctionType | None:
    """The function with its control flow rewritten, or None if its source cannot be found."""
    called.get(set()).add(function)
    original = function.__code__
    linecache.lazycache(original.co_filename, function.__globals__)  # for a module in a zip file
    if (code := _rewritten_code(original, original.co_filename)) is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or ())) | {HOOKS: CellType(_HOOKS)}
    result = FunctionType(
        code, function.__globals__, None, function.__defaults__, tuple(map(cells.__getitem__, code.co_freevars))
    )
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def rewritten_kernel(function: FunctionType) -> FunctionType:
    if (result := rewritten(function)) is None:
        position = Position(function.__code__.co_filename, function.__code__.co_firstlineno)
        raise CompileError("the kernel's source cannot be read; define it in a file or a notebook cell", position)
    return result


_BUILTINS: dict[Any, Callable[..., Any]] = {
    range: control.make_range,
    min: control.extreme(min, "minimum"),
    max: control.extreme(max, "maximum"),
    **{builtin: control.cast(builtin) for builtin in (int, float, bool)},
}


def callee(function: Any) -> Any:
    """What to call in place of `function`: users' helpers are rewritten too."""
    for builtin, replacement in _BUILTINS.items():
        if function is builtin:
            return replacement
    if isinstance(function, MethodType):
        return MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if not isinstance(function, FunctionType):
        method = inspect.getattr_static(type(function), "__call__", None)
        return MethodType(callee(method), function) if isinstance(method, FunctionType) else function
    module = function.__globals__.get("__name__", "")
    if module in ("raddle.compiled", "raddle.ops.operation") and function.__name__ == "__call__":
        refuse("a kernel cannot launch a kernel or an op; share tile code through a plain Python function")
    return function if is_library(module) or HOOKS in function.__code__.co_freevars else rewritten(function) or function


def _label(names: list[str], items: list[Any]) -> None:
    for name, item in zip(names, items):
        if isinstance(item, Tile) and not item.unchecked.name:
            item.unchecked.name = name
        if (
            isinstance(item, Tile)
            and item.unchecked not in current().closed
            and current().captures(name, item.unchecked)
        ):
            current().record("capture", name, item.unchecked)


_HOOKS = SimpleNamespace(
    **{name: getattr(control, name) for name in ("Loop", "Branch", "choose", "both", "either", "negate", "leaving")},
    available=available,
    callee=callee,
    label=_label,
    pinned=control.pinned,
    locals=locals,
    refuse=refuse,
)
