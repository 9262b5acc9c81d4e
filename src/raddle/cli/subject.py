"""What a command works on: an op or `file.py:kernel`, with arguments and constants given as words."""

import ast
import importlib
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raddle import ops
from raddle.api.arguments import spec
from raddle.api.kernel import Kernel
from raddle.errors import CompileError

_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_USUAL = {
    "matmul": ["bf16[4096,4096]"] * 2,
    "attention": ["bf16[4,4096,16,128]"] * 3,
    "gated_delta_rule": [*["bf16[4,4096,16,128]"] * 2, "bf16[4,4096,32,128]", *["fp32[4,4096,32]"] * 2],
}


class Subject(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Any]
    constants: dict[str, Any]
    space: dict[str, list[Any]]  # the constants that were given several values


def _value(word: str) -> Any:
    if array := re.fullmatch(r"(\w+)\[(.*)\]", word.strip()):
        sizes = array[2].strip().removesuffix(",").split(",") if array[2].strip() else []
        if wrong := [size for size in sizes if not re.fullmatch(r"\s*\d+(_\d+)*\s*", size)]:
            raise ValueError(f"{wrong[0].strip()!r} in {word!r} is not a size; write whole numbers with commas between")
        return spec([int(size) for size in sizes], _TYPES.get(array[1], array[1]))
    try:
        value = ast.literal_eval({"true": "True", "false": "False", "inf": "1e999", "-inf": "-1e999"}.get(word, word))
        return np.array(value, np.int32) if isinstance(value, list) else value
    except (SyntaxError, ValueError):
        raise ValueError(f"{word!r} is neither an array such as bf16[128,64] nor a Python literal") from None


def _variables_of(file: Path) -> dict[str, Any]:
    """Runs a Python file, as part of its package if it imports relatively. An error in it is put at its line."""
    sys.path.insert(0, str(file.parent))  # as when Python runs it
    try:
        imports = [x for x in ast.walk(ast.parse(file.read_bytes(), str(file))) if isinstance(x, ast.ImportFrom)]
        if dots := max((x.level for x in imports), default=0):
            return vars(importlib.import_module(_name_in_package(file.resolve(), dots)))
        return runpy.run_path(str(file))
    except (CompileError, SyntaxError):
        raise
    except Exception as error:
        lines = [x for x in traceback.extract_tb(error.__traceback__) if Path(x.filename).resolve() == file.resolve()]
        where = f"{file}:{lines[-1].lineno}" if lines else file
        raise ValueError(f"{where}: {type(error).__name__}: {error}") from error


def _name_in_package(file: Path, dots: int) -> str:
    """The module's full name, whose top folder it makes importable. That is at least as far up as its imports reach."""
    parts = [] if file.name == "__init__.py" else [file.stem]
    for level, folder in enumerate(file.parents):
        if level >= dots and not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    if unfit := [part for part in parts if "." in part] or sys.stdlib_module_names.intersection(parts[:1]):
        raise ImportError(f"a relative import needs a package, and Python cannot import one named {min(unfit)!r}")
    sys.path.insert(0, str(folder))
    return ".".join(parts)


def _kernel_in(name: str) -> Kernel:
    file, _, function = name.rpartition(":")
    if not file:
        raise ValueError(f"{name!r} is neither an op ({', '.join(ops.__all__)}) nor of the form file.py:kernel")
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file}")
    kernels = {key: x for key, x in _variables_of(Path(file)).items() if isinstance(x, Kernel)}
    if function not in kernels:
        raise ValueError(f"{file} has no kernel {function}; it has {', '.join(kernels) or 'none'}")
    return kernels[function]


def subject(name: str, words: Sequence[str]) -> Subject:
    """A word is an argument, `NAME=value`, `NAME=value,value` or `schedule.choice=value`."""
    arrays = [word for word in words if "=" not in word] or _USUAL.get(name, [])
    arguments: Sequence[Any] = list(map(_value, arrays))
    given = {
        key: text if key == "machine" else _value(text)
        for key, _, text in (word.partition("=") for word in words if "=" in word)
    }
    choices = {key.partition(".")[2]: given.pop(key) for key in list(given) if key.startswith("schedule.")}
    constants: dict[str, Any] = {}
    if name in ops.__all__:
        op = getattr(ops, name)
        options = {key: given.pop(key) for key in list(given) if key in op.__signature__.parameters}
        kernel, arguments, constants = op._recipe(arguments, options, given.get("machine", "h100"))[0].main
    else:
        kernel = _kernel_in(name)
    space = {key: list(given.pop(key)) for key in list(given) if isinstance(given[key], tuple)}
    constants = constants | given
    if choices:
        constants["schedule"] = constants.get("schedule", {}) | choices
    return Subject(kernel, arguments, constants, space)
