"""The package's folders import in one direction, and its modules form no circle."""

import ast
import graphlib
from pathlib import Path

import shmstream

PACKAGE = Path(shmstream.__file__).parent
# Each imports only those before it.
LAYERS = ["_text", "errors", "_native", "_util", "_cluster", "_storage", "_columns", "_reader"]
LAYERS += ["_order", "_integrations", "_epochs", "_writing", "_dataset", "_loader", "_convert"]
LAYERS += ["_trainer", "cleanup", "__init__", "base", "cli", "__main__"]
# `dataset.subset()` makes an instance of a subclass of its own class.
EXCEPTION = ("_dataset._dataset", "_dataset._subset")


def imports():
    """Each module's imports of the others, also those inside functions."""
    paths = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in nodes for alias in node.names]
        own = [name.removeprefix("shmstream.") for name in names if name.startswith("shmstream.")]
        found = {n if n in {*paths, "_native"} else n.rpartition(".")[0] or "__init__" for n in own}
        graph[module] = {other for other in found if (module, other) != EXCEPTION}
    return graph


def test_a_folder_imports_only_those_before_it():
    def layer(module):
        return LAYERS.index(module.partition(".")[0])

    graph = imports()
    assert [(a, b) for a in graph for b in graph[a] if layer(b) > layer(a)] == []


def test_no_modules_form_a_circle():
    graph = imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()
