"""Finds the syntax tree of a function, in the text that its file had when it was imported."""

import ast
import linecache
import os
import time
from collections.abc import Iterator
from types import CodeType, FunctionType

from raddle.errors import CompileError, Position

_STARTED = time.time()  # a file that is older has not been edited under this process
_sources: dict[str, str] = {}  # of the files that define kernels


def remember_source(function: FunctionType) -> None:
    """Reads the function's file at once, since it may be edited before the first call."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    _sources[file] = "".join(linecache.getlines(file, function.__globals__))


def definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    """A fresh tree of the function that has this code, or None if its source cannot be found.

    Refuses a function that has been edited since it was imported.
    """
    file = code.co_filename
    linecache.checkcache(file)
    try:
        tree = ast.parse(_sources.get(file) or "".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    is_edited = os.path.isfile(file) and os.path.getmtime(file) > _STARTED
    if is_edited and not _contains(compile(tree, file, "exec", dont_inherit=True), code):
        reason = f"this file has changed since {code.co_name} was imported; import it again"
        raise CompileError(reason, Position(file, code.co_firstlineno))
    innermost = None
    for node in _nodes_around(tree, code.co_firstlineno):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and _defines(node, code):
            innermost = node
    return innermost


def _contains(outer: CodeType, code: CodeType) -> bool:
    """Whether this code is `outer`, or is defined anywhere inside it."""
    return outer == code or any(_contains(inner, code) for inner in outer.co_consts if isinstance(inner, CodeType))


def _defines(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    """Whether the code can have come from this node. Lambdas on one line are told apart by their columns."""
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name and _first_line(node) == code.co_firstlineno
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    start = node.body.lineno, node.body.col_offset
    end = node.end_lineno, node.end_col_offset
    return all(
        start <= (line, column) < end
        for line, _, column, end_column in code.co_positions()
        if line and column is not None and end_column  # some instructions have no place of their own
    )


def _first_line(statement: ast.stmt) -> int:
    """The line on which a statement starts, counting its decorators."""
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def _nodes_around(root: ast.AST, line: int) -> Iterator[ast.AST]:
    """All the nodes, outermost first, but for the statements that do not have this line."""
    pending = [root]
    for node in pending:
        if isinstance(node, ast.stmt) and not _first_line(node) <= line <= (node.end_lineno or line):
            continue
        yield node
        pending += ast.iter_child_nodes(node)
