"""Finds a kernel in a user's Python file, by running that."""

import ast
import importlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from raddle.api.kernel import Kernel
from raddle.errors import CompileError


def kernel_in(file: str, name: str) -> Kernel:
    """Returns the file's kernel of this name."""
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file}")
    kernels = {key: x for key, x in _variables_of(Path(file)).items() if isinstance(x, Kernel)}
    if name not in kernels:
        raise ValueError(f"{file} has no kernel {name}; it has {', '.join(kernels) or 'none'}")
    return kernels[name]


def _variables_of(file: Path) -> dict[str, Any]:
    """Runs a Python file, as part of its package if it imports relatively, and returns its variables.

    An error in it becomes a ValueError that names its line.
    """
    sys.path.insert(0, str(file.parent))  # as when Python runs it
    try:
        dots = _most_dots(file)
        if dots == 0:
            return runpy.run_path(str(file))
        return vars(importlib.import_module(_name_in_package(file.resolve(), dots)))
    except (CompileError, SyntaxError):  # these say where they are
        raise
    except Exception as error:
        raise ValueError(f"{_place_of(error, file)}: {type(error).__name__}: {error}") from error


def _most_dots(file: Path) -> int:
    """Returns how many folders up the file's relative imports reach, or 0 if it has none."""
    tree = ast.parse(file.read_bytes(), str(file))
    return max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)


def _place_of(error: Exception, file: Path) -> str:
    """Returns the file's name, with the last of its lines that the error passed through, if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == file.resolve()]
    return f"{file}:{lines[-1]}" if lines else str(file)


def _name_in_package(file: Path, dots: int) -> str:
    """Returns the module's full name, and makes its top package importable.

    That is the highest folder with an `__init__.py`, but at least as far up as imports with so many dots reach.
    """
    parts = [] if file.name == "__init__.py" else [file.stem]
    for level, folder in enumerate(file.parents):
        if level >= dots and not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    with_dots = [part for part in parts if "." in part]
    hidden_by_pythons_own = sys.stdlib_module_names.intersection(parts[:1])
    if unfit := with_dots or hidden_by_pythons_own:
        raise ImportError(f"a relative import needs a package, and Python cannot import one named {min(unfit)!r}")
    sys.path.insert(0, str(folder))
    return ".".join(parts)
