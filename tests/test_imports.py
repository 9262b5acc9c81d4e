"""The layers of the package, and what the rest of it may know of the targets."""

import ast
import re

from support import ROOT

SOURCE = ROOT / "src" / "raddle"

# A module imports only from its own layer and those before it. It is in the layer whose name fits it most closely.
LAYERS = """
    errors locks files varying machines ir analysis language
    passes.schedule targets.matrix targets.target passes simulate verifier
    api.arguments timing view api.signature api.plan
    targets.emit targets.nvidia targets.chips targets.registry
    api tuning kernels ops compat cli __main__ __init__
""".split()  # noqa: SIM905
INTERFACES = "targets.target", "targets.matrix", "targets.registry"
HANDLE_CUDA_ARRAYS = "api", "tuning", "ops", "compat", "cli", "__init__"  # so they may use NVIDIA's runtime


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def layer(module):
    return LAYERS.index(max((name for name in LAYERS if within(module, name)), key=len))


def statements(node):
    """All but those that only a type checker reads."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from statements(child)


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{name.name}" for name in node.names]
    return [name.name for name in node.names] if isinstance(node, ast.Import) else []


TEXTS = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path.read_text() for path in SOURCE.rglob("*.py")}
NAMES = [(own, name) for own, text in TEXTS.items() for node in statements(ast.parse(text)) for name in imported(node)]
IMPORTS = [(own, name.removeprefix("raddle.")) for own, name in NAMES if name.startswith("raddle.")]


def test_imports_point_one_way():
    assert [(own, name) for own, name in IMPORTS if layer(name) > layer(own)] == []


def test_only_tile_code_imports_raddle_as_a_user_does():
    assert [own for own, name in NAMES if name == "raddle" and not within(own, "kernels", "ops")] == []


def test_the_targets_are_reached_through_their_interfaces():
    def is_allowed(own, name):
        if within(name, "targets.nvidia.runtime"):
            return within(own, *HANDLE_CUDA_ARRAYS)
        return within(name, *INTERFACES)

    reaching = [(own, name) for own, name in IMPORTS if within(name, "targets") and not within(own, "targets")]
    assert reaching
    assert [pair for pair in reaching if not is_allowed(*pair)] == []


def test_no_target_imports_another():
    assert [own for own, name in IMPORTS if within(own, "targets.chips") and within(name, "targets.nvidia")] == []
    assert [own for own, name in IMPORTS if within(own, "targets.nvidia") and within(name, "targets.chips")] == []


def test_only_nvidias_runtime_calls_the_driver():
    assert [own for own, name in NAMES if within(name, "cuda") and not within(own, "targets.nvidia.runtime")] == []


def test_nothing_else_asks_which_kind_of_machine_it_has():
    kinds = re.compile(r"\b(works_in_scratchpad|HopperTarget|ChipTarget|CudaPlan|CPlan)\b|machine\.name (==|!=|in )")
    assert [own for own, text in TEXTS.items() if kinds.search(text) and not within(own, "targets", "machines")] == []
