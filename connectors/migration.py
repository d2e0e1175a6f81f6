"""The classes that version 0.1's pickles name. `rlbus.utils.moved` sends its module paths here."""

from types import SimpleNamespace
from typing import Any

import rlbus.connectors
from rlbus.connectors.spaces.layout import Layout
from rlbus.connectors.stock.lambdas import Lambda


class _Attributes(SimpleNamespace):
    """An object of a class that is gone."""


_PRIVATE = {
    "Layout": Layout,
    "_Lambda": Lambda,
    **dict.fromkeys(("Encoder", "Server", "_Track"), _Attributes),
}


def __getattr__(name: str) -> Any:
    return _PRIVATE[name] if name in _PRIVATE else getattr(rlbus.connectors, name)
