"""No module of Raddle imports itself by way of others, even through imports inside functions."""

import ast
import graphlib

from support import ROOT

SOURCE = ROOT / "src"


def module_name(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


def run_time_nodes(node):
    """Yields the nodes of a tree, but for those under `if TYPE_CHECKING:`, which never run."""
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from run_time_nodes(child)


def imports_in(text, modules):
    """Returns those of the modules that some code imports. `from a import b` imports a.b if there is one, or else a."""
    found = set()
    for node in run_time_nodes(ast.parse(text)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Raddle's imports are absolute"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.add(inner if inner in modules else node.module)
    return found & modules


def cycles_in(graph):
    """Returns a cycle for each import that must go before the graph has none."""
    graph, cycles = {module: sorted(imported) for module, imported in graph.items()}, []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return cycles
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]  # in which each module imports the next
            cycles.append(" -> ".join(cycle))
            graph[cycle[0]].remove(cycle[1])


def test_no_modules_import_each_other():
    paths = {module_name(path): path for path in sorted((SOURCE / "raddle").rglob("*.py"))}
    graph = {name: imports_in(path.read_text(), set(paths)) for name, path in paths.items()}
    for name, imported in graph.items():
        if name.startswith("raddle.kernels"):  # tile code imports `raddle` for the language, as a user's does
            imported.discard("raddle")
    cycles = cycles_in(graph)
    assert not cycles, "\n".join(cycles)


def test_a_cycle_is_found_through_a_function_and_a_package():
    texts = {
        "top": "",
        "top.ops": "from top.ops.call import run",
        "top.ops.call": "def run():\n    from top.ops import library",
        "top.ops.library": "from top import ops\nif TYPE_CHECKING:\n    import top.ops.call",
    }
    graph = {name: imports_in(text, set(texts)) for name, text in texts.items()}
    assert graph["top.ops.library"] == {"top.ops"}
    (cycle,) = cycles_in(graph)
    assert set(cycle.split(" -> ")) == {"top.ops", "top.ops.call", "top.ops.library"}
