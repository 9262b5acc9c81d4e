import ast

from support import ROOT

SOURCE = ROOT / "src" / "raddle"
LAYERS = """
    errors locks machines ir language passes simulate verifier emit runtime timing view signature plan capture c_plan
    cuda_plan compiled tuning kernels ops compat bench demo target cli __main__ __init__
"""


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{name.name}" for name in node.names]
    return [name.name for name in node.names] if isinstance(node, ast.Import) else []


def test_imports_point_one_way():
    """A part imports only from those listed before it. Tile code, as a user's does, may import `raddle` itself."""
    layers, wrong = LAYERS.split(), []
    for path in SOURCE.rglob("*.py"):
        own = layers.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
        names = [name for node in ast.walk(ast.parse(path.read_text())) for name in imported(node)]
        wrong += [(path, x) for x in names if x.startswith("raddle.") and layers.index(x.split(".")[1]) > own]
        wrong += [(path, "raddle")] * ("raddle" in names and layers[own] not in ("kernels", "ops"))
    assert not wrong
