"""The bus, its subscriptions and its clock."""

import sys


def __getattr__(name: str) -> object:
    if name != "Bus":  # version 0.1 defined it in a module of this name, and pickles say so
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return sys.modules["rlbus.events"].Bus
