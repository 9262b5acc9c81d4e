"""Finds the syntax tree of a function, in the text that its file had when it was imported."""

import ast
import linecache
import os
import time
from collections.abc import Iterator
from types import CodeType, FunctionType

from raddle.errors import CompileError, Position

_STARTED = time.time()
_sources: dict[str, str] = {}  # of the files that define kernels


def remember_source(function: FunctionType) -> None:
    """Reads the function's file now, since it may be edited before the first call."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    _sources[file] = "".join(linecache.getlines(file, function.__globals__))


def _holds(outer: CodeType, code: CodeType) -> bool:
    return outer == code or any(_holds(const, code) for const in outer.co_consts if isinstance(const, CodeType))


def definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    """A fresh tree of the function that has this code, or None if its source cannot be found."""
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
    for node in _nodes_around(tree, code.co_firstlineno):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            found += [node] * (min([node.lineno, *(x.lineno for x in node.decorator_list)]) == code.co_firstlineno)
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            first, last = (node.body.lineno, node.body.col_offset), (node.end_lineno, node.end_col_offset)
            found += [node] * all(first <= spot < last for spot in spots)
    return found[-1] if found else None


def _nodes_around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """All the nodes, outermost first, but for the statements that do not have this line."""
    pending = [node]
    for node in pending:
        if isinstance(node, ast.stmt):
            first = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
            if not first <= line <= (node.end_lineno or line):
                continue
        yield node
        pending += ast.iter_child_nodes(node)
