"""Rewrites a function's control flow into calls of the hooks in `hooks.py`, keeping its scopes and line numbers.

Python gives an object no say in what `for`, `if`, `and` or `is` do with it. The hooks have that say:

    for k in range(n):          loop = Loop(callee(range)(n), Statement([lambda: [acc, f, k]], ["k", "acc"], ["k"]))
        acc += f(k)             for k in loop:
                                    acc += callee(available(f))(available(k))

The lambda is never called. It puts the variables in cells, through which a run-time loop reads and sets them. A `while`
becomes such a `for` too. `jumps.py` first takes `break` and `continue` out of a loop.
"""

import __future__

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from raddle.language.jumps import Flags, if_set, jumps_in, without_jumps
from raddle.language.source import definition

HOOKS = "__raddle__"  # the free variable through which rewritten code reaches the hooks
_MADE_UP = "__raddle_"  # the start of the name of each variable that the rewriter adds
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)  # a tile's own operators are enough for these

# Statements that are refused, if the trace comes to them.
_ADVICE = {
    ast.Try: "`try` is not supported in a kernel; catch errors around the call",
    ast.TryStar: "`try` is not supported in a kernel; catch errors around the call",
    ast.AsyncFunctionDef: "`async` is not supported in a kernel",
    ast.Global: "`global` is not supported in a kernel; pass values in and return them",
    ast.Match: "`match` is not supported in a kernel; use `if`",
}

_FOR = """
{loop} = HOOKS.{kind}(ITERABLE, STATEMENT)
for TARGET in {loop}:
    BODY
"""
_WHILE = """
{loop} = HOOKS.While(lambda: TEST, STATEMENT)
for {step} in {loop}:
    BODY
"""
_IF = """
{branch} = HOOKS.Branch(TEST, STATEMENT)
if {branch}.runs(True):
    FIRST
{branch}.switch()
if {branch}.runs(False):
    pass
    SECOND
{branch}.merge()
"""
_AUGMENTED = """
HOOKS.available({name})
UPDATE
HOOKS.label([{name!r}], [{name}])
"""
# It never runs. It makes the names that the original function closes over free variables of the rewritten one too.
_OUTER = """
def outer({free_variables}):
    {declaration}
    DEFINITION
"""


@functools.lru_cache(maxsize=1024)
def rewritten_code(code: CodeType, file: str) -> CodeType | None:
    """A function's code with its control flow rewritten, or None if its source cannot be found.

    The result has one more free variable, `HOOKS`. `file` is there because code from different files can compare equal.
    """
    node = definition(code)
    if node is None:
        return None
    # The original's decorators and defaults have been evaluated already.
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.returns = [], None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    result = _Rewriter(code.co_qualname).visit(node)
    if isinstance(node, ast.Lambda):
        result = ast.copy_location(ast.Expr(result), node)

    # A function that calls itself finds its name where the original does, and not among `outer`'s variables.
    has_global_name = code.co_name not in (*code.co_freevars, "<lambda>")
    text = _OUTER.format(
        free_variables=", ".join((HOOKS, *code.co_freevars)),
        declaration=f"global {code.co_name}" if has_global_name else "pass",
    )
    tree = ast.Module(_template(text, node, DEFINITION=result), [])
    lazy_annotations = code.co_flags & __future__.annotations.compiler_flag
    (outer,) = _code_inside(compile(tree, file, "exec", lazy_annotations, dont_inherit=True))
    return next(inner for inner in _code_inside(outer) if inner.co_name == code.co_name)


def shown_name(variable: str) -> str:
    """What plans and generated code call a variable. Of the rewriter's own, they see only those of `jumps.py`."""
    return "flag" if variable.startswith(_MADE_UP) else variable


def _code_inside(code: CodeType) -> list[CodeType]:
    """The code of the functions that are defined directly in this code."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


class _Rewriter(ast.NodeTransformer):
    """Rewrites one function, with the functions that are defined inside it."""

    def __init__(self, qualified_name: str) -> None:
        classes = re.findall(r"_*(\w+)\.(?!<locals>)", qualified_name)
        self.owner = classes[-1] if classes else ""  # the class around the function, without leading underscores
        self.regions: list[str] = []  # the variables that hold the loops and branches around this point
        self.count = 0  # of the names that have been made up

    def fresh_name(self) -> str:
        """A name for a variable, which the user's code does not use."""
        self.count += 1
        return f"{_MADE_UP}{self.count}__"

    def rewrite_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Rewrites some statements, each of which may become several."""
        module = ast.Module(list(statements), [])
        self.generic_visit(module)
        return module.body

    def visit(self, node: ast.AST) -> Any:
        """Rewrites a node. One that is not supported becomes a refusal, so it does no harm where it does not run."""
        if type(node) in _ADVICE:
            return _template(f"HOOKS.refuse({_ADVICE[type(node)]!r})", node)
        return super().visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        """Rewrites an inner function, whose `return` leaves none of the loops and branches around its definition."""
        outer, self.regions = self.regions, []
        self.generic_visit(node)
        self.regions = outer
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        """Rewrites only a class's methods, since a lambda cannot see a class's variables."""
        node.body = [self.visit(x) if isinstance(x, ast.FunctionDef) else x for x in node.body]
        return node

    def visit_For(self, node: ast.For) -> Any:
        """Makes the statement iterate over a `Loop`."""
        loop = self.fresh_name()
        before, going = self._remove_jumps(node)
        # After a run-time `break`, taking an item is part of a step, and must not use up what others can see.
        watched = [node.iter] if going else []
        statement = _statement(node, [node.target, *node.body], _assigned([node.target]), going, watched)
        body, after = self._rewrite_loop(node, loop)
        parts = {"ITERABLE": self.visit(node.iter), "STATEMENT": statement, "TARGET": node.target, "BODY": body}
        text = _FOR.format(loop=loop, kind="BreakingLoop" if going else "Loop")
        return before + _template(text, node, **parts) + after

    def visit_While(self, node: ast.While) -> Any:
        """Makes the statement a `for` over a `While`, which evaluates the condition."""
        if _yields([node.test]):
            return _template("HOOKS.refuse('the condition of a `while` cannot yield; yield in its body')", node)
        loop = self.fresh_name()
        before, going = self._remove_jumps(node)
        statement = _statement(node, node.body, going=going, watched=[node.test])
        body, after = self._rewrite_loop(node, loop)
        parts = {"TEST": self.visit(node.test), "STATEMENT": statement, "BODY": body}
        return before + _template(_WHILE.format(loop=loop, step=self.fresh_name()), node, **parts) + after

    def _remove_jumps(self, node: ast.For | ast.While) -> tuple[list[ast.stmt], str]:
        """Puts flags in place of a loop's `break` and `continue`.

        Returns the statements that must come before the loop, and the flag that a `break` clears, if it has one.
        """
        kinds = {type(jump) for jump in jumps_in(node.body)}
        if not kinds:
            return [], ""
        flags = Flags(going=self.fresh_name(), skipping=self.fresh_name())
        node.body = without_jumps(node.body, flags)
        before = _template(f"{flags.going}, {flags.skipping} = True, False", node)
        if ast.Break not in kinds:
            return before, ""
        if node.orelse:
            node.orelse = [if_set(flags.going, node.orelse)]
        return before, flags.going

    def _rewrite_loop(self, node: ast.For | ast.While, loop: str) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """Rewrites the body of a loop that has no jumps left, and its `else` part, which is simply to follow it."""
        self.regions.append(loop)
        body = self.rewrite_block(node.body)
        self.regions.pop()
        return body, self.rewrite_block(node.orelse)

    def visit_If(self, node: ast.If) -> Any:
        """Lets a `Branch` choose which sides run, which may be both."""
        branch = self.fresh_name()
        statement = _statement(node, [*node.body, *node.orelse])
        self.regions.append(branch)
        first, second = self.rewrite_block(node.body), self.rewrite_block(node.orelse)
        self.regions.pop()
        parts = {"TEST": self.visit(node.test), "STATEMENT": statement, "FIRST": first, "SECOND": second}
        return _template(_IF.format(branch=branch), node, **parts)

    def visit_Return(self, node: ast.Return | ast.Raise) -> Any:
        """Puts before the statement a check that it leaves no run-time loop or branch."""
        keyword = type(node).__name__.lower()
        check = _template(f"HOOKS.leaving([{', '.join(self.regions)}], {keyword!r})", node)
        return [*check, self.generic_visit(node)]

    visit_Raise = visit_Return

    def visit_YieldFrom(self, node: ast.YieldFrom) -> Any:
        """Notes who takes a generator's items."""
        node.value = _hook("delegated", node, self.visit(node.value))
        return node

    def visit_With(self, node: ast.With) -> Any:
        """Checks that each manager is an `rd.role`."""
        self.generic_visit(node)
        for item in node.items:
            item.context_expr = _hook("pinned", node, item.context_expr)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        """Follows an assignment with a call that names the values after their variables."""
        names = _assigned(node.targets)
        label = _template(f"HOOKS.label({names}, [{', '.join(names)}])", node)
        return [self.generic_visit(node), *label]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        """Drops an assignment's annotation, and lets `kernel.compare` see its value.

        The value is not named after the variable. That would rename its channel, by which stored schedules know it.
        """
        if node.value is None:
            return node
        names = _assigned([node.target])
        capture = _template(f"HOOKS.capture({names}, [{', '.join(names)}])", node)
        return [self.generic_visit(ast.copy_location(ast.Assign([node.target], node.value), node)), *capture]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """Treats `x += y` as a read of `x` and an assignment to it."""
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        return _template(_AUGMENTED.format(name=node.target.id), node, UPDATE=node)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        """Refuses `:=`, which would assign to the wrong scope if it moved into a lambda."""
        return _expression("HOOKS.refuse('`:=` is not supported in a kernel; assign in a statement')", node)

    def visit_Name(self, node: ast.Name) -> Any:
        """Checks that a variable has a value wherever it is read."""
        return _hook("available", node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        """Mangles a private name as Python does inside a class, since a method is compiled here without its class."""
        if self.owner and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{self.owner}{node.attr}"
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        """Lets `callee` choose what is really called."""
        self.generic_visit(node)
        node.func = _hook("callee", node, node.func)
        return node

    # The next few put their lazy operands in lambdas. A `yield` cannot move into one, so there Python decides.

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        """Turns a conditional expression into `choose`."""
        self.generic_visit(node)
        if _yields([node.body, node.orelse]):
            return node
        return _expression("HOOKS.choose(TEST, lambda: A, lambda: B)", node, TEST=node.test, A=node.body, B=node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        """Turns `and` into `both`, and `or` into `either`."""
        if _yields(node.values[1:]):
            return self.generic_visit(node)
        hook = "both" if isinstance(node.op, ast.And) else "either"
        *firsts, result = map(self.visit, node.values)
        for first in reversed(firsts):
            result = _expression(f"HOOKS.{hook}(A, lambda: B)", node, A=first, B=result)
        return result

    def visit_Compare(self, node: ast.Compare) -> Any:
        """Turns `==`, `is`, `in` and their opposites into `compare`, and takes a chain of comparisons apart."""
        is_chain = len(node.ops) > 1
        if is_chain and not _yields(node.comparators):
            return self._unchained(node)
        self.generic_visit(node)
        if is_chain or isinstance(node.ops[0], _ORDERINGS):
            return node
        kind = type(node.ops[0]).__name__
        return _expression(f"HOOKS.compare({kind!r}, A, B)", node, A=node.left, B=node.comparators[0])

    def _unchained(self, node: ast.Compare) -> Any:
        """Turns `a < b < c` into `a < b and b < c`, but evaluates `a` and then `b` once each."""
        names = [self.fresh_name(), self.fresh_name()]
        left, middle = (ast.copy_location(ast.Name(name, ast.Load()), node) for name in names)
        first = ast.copy_location(ast.Compare(left, node.ops[:1], [middle]), node)
        rest = ast.copy_location(ast.Compare(middle, node.ops[1:], node.comparators[1:]), node)
        parts = {"A": first, "B": rest, "LEFT": node.left, "MIDDLE": node.comparators[0]}
        text = f"(lambda {', '.join(names)}: HOOKS.both(A, lambda: B))(LEFT, MIDDLE)"
        return _expression(text, node, **{name: self.visit(part) for name, part in parts.items()})

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        """Turns `not` into `negate`."""
        self.generic_visit(node)
        return _hook("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        """Marks an f-string, which may have a run-time value in it."""
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                part.value = self.visit(part.value)
        return _hook("marked", node, node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        """Marks the result of `%`, which may be a text with a run-time value in it."""
        self.generic_visit(node)
        return _hook("marked", node, node) if isinstance(node.op, ast.Mod) else node


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all inside them that run in the same scope. An annotation with no assignment does not run."""
    for node in nodes:
        if isinstance(node, ast.AnnAssign) and node.value is None:
            continue
        yield node
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            yield from _own_nodes(ast.iter_child_nodes(node))


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    """The variables that these nodes assign or delete, in order, each once."""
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
    """Whether these nodes make the function that they are in a generator."""
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(nodes))


def _statement(
    at: ast.AST, nodes: list[Any], targets: Sequence[str] = (), going: str = "", watched: Sequence[ast.AST] = ()
) -> Any:
    """An expression that makes the `Statement` for these parts of a loop or an `if`. It mentions the `watched` too."""
    assigned = _assigned(nodes)
    names = {inner.id for node in (*nodes, *watched) for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    mentions = f"[lambda: [{', '.join(sorted({*assigned, *names}))}]]"
    return _expression(f"HOOKS.Statement({mentions}, {assigned}, {list(targets)}, {_yields(nodes)}, {going!r})", at)


class _Filler(ast.NodeTransformer):
    """Replaces the placeholders in a template."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> Any:
        """Replaces a name by its part, if it is a placeholder."""
        return self.parts.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        """Replaces a line that has only a placeholder by its statements."""
        return self.visit(node.value) if isinstance(node.value, ast.Name) else self.generic_visit(node)


def _template(text: str, at: Any, **parts: Any) -> Any:
    """The statements of `text`, on the line of the node `at`. A name among `parts` stands for that node or block."""
    tree = ast.parse(text.replace("HOOKS.", f"{HOOKS}."))
    location = _on_line_of(at)
    for node in ast.walk(tree):
        vars(node).update(location)
    return _Filler(parts).visit(tree).body


def _expression(text: str, at: ast.AST, **parts: Any) -> Any:
    """As `_template`, for a text that is one expression."""
    return _template(text, at, **parts)[0].value


def _hook(name: str, at: ast.AST, *arguments: ast.expr) -> ast.Call:
    """A call of the hook with this name, on the line of the node `at`."""
    location = _on_line_of(at)
    function = ast.Attribute(ast.Name(HOOKS, ast.Load(), **location), name, ast.Load(), **location)
    return ast.Call(function, list(arguments), [], **location)


def _on_line_of(node: Any) -> dict[str, Any]:
    """The attributes that put a new node on the line where this one starts."""
    return {"lineno": node.lineno, "end_lineno": node.lineno, "col_offset": 0, "end_col_offset": 0}
