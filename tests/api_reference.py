"""Makes the text of docs/api.md from the signatures and docstrings of Raddle's public names."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from typing import Any, NamedTuple

import raddle as rd
import raddle.compat
from raddle.api.kernel import Kernel
from raddle.machines import Machine

INTRODUCTION = """\
# API reference

<!-- Made from the docstrings. To change it, edit those and run `pytest tests/test_api.py --update-golden`. -->

This page has every public name, after `import raddle as rd`. [The language](language.md) has the rules of tile code,
and [the ops' page](ops.md) has what all the ready-made ops share.

The element types are `rd.float32`, `rd.bfloat16`, `rd.float16`, `rd.float8_e4m3`, `rd.float8_e5m2`, `rd.int64`,
`rd.int32`, `rd.int16`, `rd.int8`, `rd.uint32`, `rd.uint16` and `rd.uint8`. Each is a numpy dtype.
Where a `dtype` is wanted, torch's types and `bool` work too. `rd.int4`, `rd.uint4`, `rd.float4_e2m1` and
`rd.float8_e8m0` are formats that `Tile.view` decodes. Conversion to `rd.tfloat32` cuts floats down to 10 bits of
fraction, with which `@` takes them at full speed.

The signatures of tile code use these short names:

| Name | Stands for |
| --- | --- |
| `int`, `float` | A Python number, or a run-time `Scalar` unless the text says that it is fixed at compile time |
| `Number` | A Python or numpy number, or a `Scalar` |
| `Operand` | A `Tile` or a `Number` |
| `Axes` | An axis, a tuple of them, or None for all |
| `Index` | What may stand between an array's brackets |
"""
WIDTH = 116  # of a signature's lines


class Entry(NamedTuple):
    """A public name, and what it stands for."""

    name: str
    thing: Any
    is_member: bool = False  # of the class or op before it


def sections():
    """The public names, under the page's headings. The element types are left to the introduction."""
    names = sorted([*rd.__all__, "print", "round"], key=str.lower)
    top = [Entry(f"rd.{name}", getattr(rd, name)) for name in names if callable(getattr(rd, name))]
    errors = [entry for entry in top if inspect.isclass(entry.thing) and issubclass(entry.thing, Exception)]
    tile_code = [entry for entry in top if entry.thing.__module__.startswith("raddle.language.")]
    types = [entry for entry in tile_code if inspect.isclass(entry.thing)]
    running = [entry for entry in top if entry not in errors + tile_code]
    found = {
        "Making and running kernels": [*running, Entry("Kernel", Kernel), Entry("Machine", Machine)],
        "Types in tile code": types,
        "Functions in tile code": [entry for entry in tile_code if entry not in types],
        "Ops": [Entry(f"rd.ops.{name}", getattr(rd.ops, name)) for name in rd.ops.__all__],
        "Errors and warnings": errors,
        "Drop-in functions": list(_drop_ins()),
    }
    return {heading: [each for entry in entries for each in _with_members(entry)] for heading, entries in found.items()}


def _drop_ins():
    """Each public module of `raddle.compat`, followed by its functions."""
    for found in pkgutil.iter_modules(raddle.compat.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"raddle.compat.{found.name}")
            yield Entry(module.__name__, module)
            for name in module.__all__:
                yield Entry(f"{found.name}.{name}", getattr(module, name), is_member=True)


def _with_members(entry):
    """The entry, followed by the public methods and properties that Raddle gives it."""
    yield entry
    owner = entry.thing if inspect.isclass(entry.thing) else type(entry.thing)
    members = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("raddle."):
            members |= vars(base)
    for name, member in sorted(members.items()):
        is_code = inspect.isfunction(member) or inspect.isdatadescriptor(member) or inspect.ismethoddescriptor(member)
        if is_code and not name.startswith("_"):
            yield Entry(f"{entry.name.rpartition('.')[2]}.{name}", getattr(owner, name), is_member=True)


def docstring(entry):
    """The entry's docstring, or None. One that a class only inherits does not count."""
    if inspect.isclass(entry.thing) and not vars(entry.thing).get("__doc__"):
        return None
    return inspect.getdoc(entry.thing)


def _signatures(entry):
    """How a function is called, as its source spells it, with a line for each overload."""
    for function in typing.get_overloads(entry.thing) or [entry.thing]:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        parameters = re.sub(r"^self(, /)?(, )?", "", ast.unparse(node.args)).replace("=", " = ")
        result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        line = f"{node.name}({parameters}){result}"
        unbreakable = re.sub(r"(?<!,) ", "\N{NO-BREAK SPACE}", line)  # so that lines end only at commas
        wrapped = textwrap.fill(unbreakable, WIDTH, subsequent_indent="    ", break_on_hyphens=False)
        yield wrapped.replace("\N{NO-BREAK SPACE}", " ")


def _as_markdown(paragraph):
    """Turns a paragraph such as `Args:`, with an indented line for each item, into a list."""
    heading, _, items = paragraph.partition("\n")
    if not (re.fullmatch(r"[A-Z][\w ]*:", heading) and items.startswith(" ")):
        return paragraph
    items = textwrap.dedent(items)
    if not re.match(r"[\w, *]+: ", items):
        return f"{heading} {items}"
    items = re.sub(r"(?m)^ +", "  ", items)
    return heading + "\n\n" + re.sub(r"(?m)^(\S[^:\n]*): ", r"- `\1`: ", items)


def _described(entry):
    """The paragraphs for one name."""
    paragraphs = (docstring(entry) or "").split("\n\n")
    yield f"{'####' if entry.is_member else '###'} `{entry.name}`"
    if inspect.isfunction(entry.thing):
        yield "\n".join(["```python", *_signatures(entry), "```"])
    elif entry.name.startswith("rd.ops."):  # an op's docstring starts with its signature
        yield f"```python\n{paragraphs.pop(0)}\n```"
    yield from map(_as_markdown, paragraphs)


def page():
    """The whole of docs/api.md."""
    paragraphs = [INTRODUCTION.rstrip()]
    for heading, entries in sections().items():
        paragraphs.append(f"## {heading}")
        for entry in entries:
            paragraphs += _described(entry)
    return "\n\n".join(paragraphs) + "\n"
