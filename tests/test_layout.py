"""The shape of the source tree."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for marker in ROOT.glob("*/py.typed") for path in marker.parent.rglob("*.py")]


def module_of(path):
    return ".".join(("rlbus", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    )


def imported(node):
    """Yield each name that running this code may import, as its module and the name in it."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((node.module, alias.name) for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from () if isinstance(child, ast.expr) else imported(child)


def test_no_files_import_each_other_in_a_circle():
    trees = {module_of(path): ast.parse(path.read_text()) for path in SOURCES}
    graph = {
        module: {
            f"{origin}.{name}" if f"{origin}.{name}" in trees else origin
            for origin, name in imported(tree)
        }
        & trees.keys()
        for module, tree in trees.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises on a circle
    assert order.index("rlbus.events.bus.bus") < order.index("rlbus.handlers")


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_few_places_reach_into_private_attributes():
    text = "".join(path.read_text() for path in SOURCES)
    assert text.count("SLF001") <= 40
    assert "ruff: noqa" not in text  # which would exempt a whole file
