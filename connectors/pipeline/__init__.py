"""Connectors in a row: running, editing, serving and saving them."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Version 0.1 pickled the class under this package's name."""
    if name != "Pipeline":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("rlbus.connectors").Pipeline
