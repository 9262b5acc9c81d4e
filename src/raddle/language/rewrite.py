"""Rewrites a function's control flow into calls of `loops` and `branches`, keeping Python's scopes and line numbers.

for k in range(n):          loop = Loop(callee(range)(n), Statement([lambda: (k, acc, f)], ["k", "acc"], ["k"]))
    acc += f(k)             for k in loop:
                                acc += callee(available(f))(available(k))

The lambda is never called. It puts the variables in cells, through which a run-time loop reads and sets them.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from raddle.errors import CompileError, Position
from raddle.language import branches
from raddle.language.builtins import REPLACEMENTS, compare, making_text
from raddle.language.caches import call_cached, watch
from raddle.language.context import current, refuse
from raddle.language.loops import Loop
from raddle.language.names import is_library
from raddle.language.pins import pinned
from raddle.language.regions import Statement, delegated
from raddle.language.snapshot import CachedFunction
from raddle.language.source import definition
from raddle.language.text import marked
from raddle.language.tiles import Tile, as_value
from raddle.language.variables import available

HOOKS = "__raddle__"
called: ContextVar[set[FunctionType]] = ContextVar("called")  # by the trace in progress
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_ADVICE = {
    ast.While: "`while` is not supported; use `for` over a range, with `if` inside",
    ast.Break: "`break` is not supported; shorten the range, or put the rest of the body under `if`",
    ast.Continue: "`continue` is not supported; put the rest of the body under `if`",
    ast.Try: "`try` is not supported in a kernel; catch errors around the call",
    ast.TryStar: "`try` is not supported in a kernel; catch errors around the call",
    ast.AsyncFunctionDef: "`async` is not supported in a kernel",
    ast.Global: "`global` is not supported in a kernel; pass values in and return them",
    ast.Match: "`match` is not supported in a kernel; use `if`",
}


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, ast.AnnAssign) and node.value is None:  # it assigns nothing
            continue
        yield node
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            yield from _own_nodes(ast.iter_child_nodes(node))


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    names = []
    for node in _own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.alias):  # of an import
            names.append(node.asname or node.name.partition(".")[0])
    return list(dict.fromkeys(names))


def _yields(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(nodes))


def _statement(at: ast.AST, nodes: list[Any], targets: Sequence[str] = ()) -> Any:
    """An expression that makes the `Statement` for these parts of a `for` or an `if`."""
    assigned, everything = _assigned(nodes), [inner for node in nodes for inner in ast.walk(node)]
    mentioned = {*assigned, *(node.id for node in everything if isinstance(node, ast.Name))}
    mentions = f"[lambda: [{', '.join(sorted(mentioned))}]]"
    return _expression(f"HOOKS.Statement({mentions}, {assigned}, {list(targets)}, {_yields(nodes)})", at)


def _template(text: str, at: ast.AST, **parts: Any) -> Any:
    """Statements from `text`, on the line of `at`. A name among `parts` stands for that expression or block."""
    tree = ast.parse(text.replace("HOOKS.", f"{HOOKS}."))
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


def _hook(name: str, at: ast.AST, *arguments: ast.expr) -> ast.Call:
    """A call of the hook with this name, on the line of `at`."""
    place = {"lineno": at.lineno, "end_lineno": at.lineno, "col_offset": 0, "end_col_offset": 0}  # type: ignore[attr-defined]
    function = ast.Attribute(ast.Name(HOOKS, ast.Load(), **place), name, ast.Load(), **place)
    return ast.Call(function, list(arguments), [], **place)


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

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        """A lambda cannot see a class's variables, so only the methods are rewritten."""
        node.body = [self.visit(x) if isinstance(x, ast.FunctionDef) else x for x in node.body]
        return node

    def visit_For(self, node: ast.For) -> Any:
        loop, statement = self.region(), _statement(node, [node.target, *node.body], _assigned([node.target]))
        text = f"""
{loop} = HOOKS.Loop(ITERABLE, STATEMENT)
for TARGET in {loop}:
    BODY"""
        body = self.statements(node.body, loop)
        after = [new for old in node.orelse for new in self.statements([old], "None")]
        iterable = self.visit(node.iter)
        return _template(text, node, ITERABLE=iterable, STATEMENT=statement, TARGET=node.target, BODY=body) + after

    def visit_If(self, node: ast.If) -> Any:
        branch, statement = self.region(), _statement(node, [*node.body, *node.orelse])
        text = f"""
{branch} = HOOKS.Branch(TEST, STATEMENT)
if {branch}.runs(True):
    FIRST
{branch}.switch()
if {branch}.runs(False):
    pass
    SECOND
{branch}.merge()"""
        first, second = self.statements(node.body, branch), self.statements(node.orelse, branch)
        return _template(text, node, TEST=self.visit(node.test), STATEMENT=statement, FIRST=first, SECOND=second)

    def visit_YieldFrom(self, node: ast.YieldFrom) -> Any:
        node.value = _hook("delegated", node, self.visit(node.value))
        return node

    def visit_Return(self, node: ast.Return | ast.Raise) -> Any:
        regions = ", ".join(region for region in self.regions if region != "None")
        check = _template(f"HOOKS.leaving([{regions}], {type(node).__name__.lower()!r})", node)
        return [*check, self.generic_visit(node)]

    visit_Raise = visit_Return

    def visit_With(self, node: ast.With) -> Any:
        self.generic_visit(node)
        for item in node.items:
            item.context_expr = _hook("pinned", node, item.context_expr)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if self.owner and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{self.owner}{node.attr}"  # as Python does inside a class
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        names = _assigned(node.targets)
        return [self.generic_visit(node), *_template(f"HOOKS.label({names}, [{', '.join(names)}])", node)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return node
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        name = node.target.id
        return _template(f"HOOKS.available({name})\nUPDATE\nHOOKS.label([{name!r}], [{name}])", node, UPDATE=node)

    def visit_Name(self, node: ast.Name) -> Any:
        return _hook("available", node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        node.func = _hook("callee", node, node.func)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        if _yields([node.body, node.orelse]):  # it cannot move into a lambda, so Python decides
            return node
        return _expression("HOOKS.choose(TEST, lambda: A, lambda: B)", node, TEST=node.test, A=node.body, B=node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if _yields(node.values[1:]):
            return self.generic_visit(node)
        hook = "both" if isinstance(node.op, ast.And) else "either"
        *firsts, result = map(self.visit, node.values)
        for first in reversed(firsts):
            result = _expression(f"HOOKS.{hook}(A, lambda: B)", node, A=first, B=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return _hook("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1 or _yields(node.comparators):
            self.generic_visit(node)
            if len(node.ops) > 1 or isinstance(node.ops[0], _ORDERINGS):
                return node
            kind = type(node.ops[0]).__name__
            return _expression(f"HOOKS.compare({kind!r}, A, B)", node, A=node.left, B=node.comparators[0])
        names = [self.region(), self.region()]  # a < b < c evaluates a, and then b once
        left, middle = (ast.copy_location(ast.Name(name, ast.Load()), node) for name in names)
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [middle]), node)
        rest = ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node)
        parts = {"A": first, "B": rest, "LEFT": node.left, "MIDDLE": node.comparators[0]}
        text = f"(lambda {', '.join(names)}: HOOKS.both(A, lambda: B))(LEFT, MIDDLE)"
        return _expression(text, node, **{name: self.visit(part) for name, part in parts.items()})

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                part.value = self.visit(part.value)
        return _hook("marked", node, node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        return _hook("marked", node, node) if isinstance(node.op, ast.Mod) else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        return _expression("HOOKS.refuse('`:=` is not supported in a kernel; assign in a statement')", node)


@functools.lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str) -> CodeType | None:
    """`file` is there because code objects from different files can compare equal."""
    if (node := definition(code)) is None:
        return None
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.returns = [], None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    result = _Rewriter(code.co_qualname).visit(node)
    if isinstance(node, ast.Lambda):
        result = ast.copy_location(ast.Expr(result), node)
    # The outer function never runs. It makes the names that the original closes over free variables here too.
    scope = "pass" if code.co_name in (*code.co_freevars, "<lambda>") else f"global {code.co_name}"
    text = f"def outer({', '.join((HOOKS, *code.co_freevars))}):\n {scope}\n DEFINITION"
    module = compile(ast.Module(_template(text, node, DEFINITION=result), []), file, "exec", dont_inherit=True)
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


def callee(function: Any) -> Any:
    """What to call in place of `function`: users' helpers are rewritten too."""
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
    if isinstance(function, BuiltinFunctionType) and function.__module__ == "torch":
        watch("torch's random numbers", sys.modules["torch"].default_generator)
    if "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module):
        for module in function.modules():  # torch calls this method, though no code mentions it
            watch(type(module).__name__, type(module).forward)
    if not isinstance(function, FunctionType):
        method = inspect.getattr_static(type(function), "__call__", None)
        return MethodType(callee(method), function) if isinstance(method, FunctionType) else function
    module = function.__globals__.get("__name__", "")
    if module in ("raddle.api.kernel", "raddle.ops.operation") and function.__name__ == "__call__":
        refuse("a kernel cannot launch a kernel or an op; share tile code through a plain Python function")
    return function if is_library(module) or HOOKS in function.__code__.co_freevars else rewritten(function) or function


def _label(names: list[str], items: list[Any]) -> None:
    """Names the values that were just assigned to these variables, and records them if the trace captures them."""
    trace = current()
    for name, item in zip(names, items):
        if isinstance(item, Tile):
            item._value.name = item._value.name or name
            if trace.captures(name, item._value):
                trace.record("capture", name, as_value(item))


class _Hooks(SimpleNamespace):
    """What rewritten code calls. It has a class of Raddle's own so that snapshots leave it out."""


_HOOKS = _Hooks(
    Branch=branches.Branch,
    Loop=Loop,
    Statement=Statement,
    available=available,
    both=branches.both,
    callee=callee,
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
