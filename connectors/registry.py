"""The names under which connectors are saved. A file can name only what is registered here."""

from collections.abc import Mapping
from typing import Any, TypeVar

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.utils.text import nearest

C = TypeVar("C", bound=type[Connector])

_REGISTRY: dict[str, type[Connector]] = {}


def register_connector(name: str, cls: C, *, replace: bool = False) -> C:
    """Make a connector class loadable under `name`, and return it.

    Defining a class again, as a notebook cell does, replaces it. Another class under a name that
    is taken is an error, unless `replace` is set.
    """
    if not (isinstance(cls, type) and issubclass(cls, Connector)):
        raise TypeError(f"expected a subclass of Connector, found {cls!r}")
    if not isinstance(name, str) or not name:
        raise TypeError(f"a connector's name must be a non-empty string, found {name!r}")
    taken = _REGISTRY.get(name)
    if taken is not None and not replace and _definition(taken) != _definition(cls):
        raise ConnectorError(
            f"the name {name!r} belongs to a different connector, and its saved files would load "
            "as this one; choose another name, or pass replace=True"
        )
    _REGISTRY[name] = cls
    if "_registered_as" not in vars(cls):  # a second name is an alias, for loading only
        setattr(cls, "_registered_as", name)  # noqa: B010
    return cls


def get_connector(name: str, /, **params: Any) -> Connector:
    """Build the connector that is registered under `name`.

    >>> get_connector("ClipReward", limit=2)
    ClipReward(sign=False, limit=2.0)
    """
    if name not in _REGISTRY:
        match = nearest(str(name), _REGISTRY, 0.6)
        raise ConnectorError(
            f"no connector is registered as {name!r}; first call register_connector({name!r}, "
            f"its class), or lambda_connector({name!r}, its function)"
            + (f"; the nearest name is {match!r}" if match else "")
        )
    try:
        return _REGISTRY[name].from_config(params)
    except TypeError as error:
        raise ConnectorError(f"{name}: cannot be built from {params!r:.200}: {error}") from error


def is_registered(name: str) -> bool:
    return name in _REGISTRY


def stock(cls: C) -> C:
    """Register one of the library's connectors under its own name."""
    return register_connector(cls.__name__, cls)


def is_stock(connector: Connector) -> bool:
    """Tell whether it is the library's own, and so needs no check of its outputs."""
    cls = type(connector)
    return cls.__module__.startswith("rlbus.") and "_definition" not in vars(cls)


def describe(connector: Connector) -> dict[str, Any]:
    """Return the data from which `build` makes a connector like this one."""
    if "_registered_as" not in vars(type(connector)):
        name = connector.name
        raise ConnectorError(
            f"{name} could not be rebuilt, as it is not registered: "
            f"call register_connector({name!r}, {name})"
        )
    return {"name": connector.name, "params": connector.config()}


def build(entry: Any) -> Connector:
    params = entry.get("params", {}) if isinstance(entry, Mapping) else None
    if not isinstance(params, Mapping) or set(entry) - {"params"} != {"name"}:
        raise ConnectorError(f"expected {{'name': ..., 'params': {{...}}}}, found {entry!r:.200}")
    return get_connector(entry["name"], **params)


def _definition(cls: type[Connector]) -> Any:
    return vars(cls).get("_definition", (cls.__module__, cls.__qualname__))
