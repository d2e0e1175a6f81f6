"""The shape of the source tree."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [path for marker in ROOT.glob("*/py.typed") for path in marker.parent.rglob("*.py")]


def module_of(path):
    parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
    return ".".join(("rlbus", *parts[parts[0] == "front" :]))


TREES = {module_of(path): ast.parse(path.read_text()) for path in SOURCES}


def imported(tree):
    """Yield each import, in functions and under `TYPE_CHECKING` too, as a module and a name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def in_order(trees):
    graph = {
        module: {
            f"{origin}.{name}" if f"{origin}.{name}" in trees else origin
            for origin, name in imported(tree)
        }
        & trees.keys() - {module}
        for module, tree in trees.items()
    }
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_no_files_import_each_other_in_a_circle():
    order = in_order(TREES)
    assert order.index("rlbus.events.bus.bus") < order.index("rlbus.handlers")


def test_a_circle_under_type_checking_is_found():
    sources = {"a": "import b", "b": "if TYPE_CHECKING:\n    from a import A"}
    with pytest.raises(graphlib.CycleError):
        in_order({name: ast.parse(source) for name, source in sources.items()})


def exported(module):
    assignments = (node for node in TREES[module].body if isinstance(node, ast.Assign))
    lists = (node.value for node in assignments if ast.unparse(node.targets[0]) == "__all__")
    return next(map(ast.literal_eval, lists), [])


def test_the_stock_handlers_use_public_names_only():
    used = {
        (origin, name)
        for module, tree in TREES.items()
        if module.startswith("rlbus.handlers")
        for origin, name in imported(tree)
        if origin in TREES and origin.split(".")[1] not in ("handlers", "utils")
    }
    assert ("rlbus.events", "Bus") in used
    assert [(origin, name) for origin, name in used if name not in exported(origin)] == []


def test_few_places_reach_into_private_attributes():
    text = "".join(path.read_text() for path in SOURCES)
    assert text.count("SLF001") <= 40
    assert "ruff: noqa" not in text  # which would exempt a whole file
