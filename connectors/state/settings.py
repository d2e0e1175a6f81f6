"""The settings that a state is saved with, which a pipeline must have to take it back."""

import enum
import hashlib
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlbus.connectors.base import Connector, setting_names
from rlbus.connectors.errors import ConnectorError
from rlbus.utils import arrays
from rlbus.utils.archive import storable
from rlbus.utils.trees import deep_copy

Labelled = Iterable[tuple[str, Connector]]

_LONGEST, _LONGEST_WORD = 200, 7


def fixed_settings(connectors: Labelled) -> dict[str, str]:
    """Return, as text, the settings that the connectors were built with and still have."""
    return {
        f"{path}.{name}": text
        for path, connector in connectors
        for name, text in _texts(connector).items()
        if not connector.changed_settings & {name, f"_{name}"}
    }


def check_settings(connectors: Labelled, saved: Mapping[str, str]) -> None:
    """Raise unless the connectors have the settings that `fixed_settings` gave."""
    for path, connector in connectors:
        for name, text in _texts(connector).items():
            if (expected := saved.get(f"{path}.{name}", text)) != text:
                raise ConnectorError(
                    f"{path}: the state was saved with {name}={expected}, and this connector has "
                    f"{name}={text}; build it as it was saved"
                )


def changed_settings(connectors: Labelled) -> dict[str, dict[str, Any]]:
    """Return the settings that were assigned during the run, as by a schedule. Those are state."""
    found = {}
    for path, connector in connectors:
        values = {name: getattr(connector, name) for name in sorted(connector.changed_settings)}
        if values := {name: value for name, value in values.items() if storable(value)}:
            found[path] = deep_copy(values)
    return found


def assign_settings(connectors: Labelled, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Undo `changed_settings`. Nothing but a setting is assigned, whatever the state names."""
    for path, connector in connectors:
        for name in setting_names(connector) & saved.get(path, {}).keys():
            setattr(connector, name, deep_copy(saved[path][name]))


def _texts(connector: Connector) -> dict[str, str]:
    try:
        values = connector.config()
    except ConnectorError:  # it cannot be rebuilt, but what can be read is still compared
        names = sorted(name for name in setting_names(connector) if hasattr(connector, name))
        values = {name.removeprefix("_"): getattr(connector, name) for name in names}
    binding = {name: binding_text(getattr(connector, name)) for name in connector.binding_settings}
    return {name: _shortened(_as_text(value)) for name, value in values.items()} | binding


def _as_text(value: Any) -> str:
    """Write a setting so that equal ones read the same, in any process."""
    if isinstance(value, Mapping):
        pairs = sorted(f"{key!r}: {_as_text(part)}" for key, part in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_as_text, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    if arrays.is_array(value) or isinstance(value, np.generic):
        array = np.asarray(arrays.to_host(value))
        if array.size > _LONGEST and not array.dtype.hasobject:
            return f"an array of {array.shape} {_digest(array.tobytes())}"
        return _as_text(array.tolist())
    if isinstance(value, str) and len(value) > _LONGEST_WORD:  # it may be a password
        return f"text {_digest(value.encode(errors='replace'))}"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    if value is None or isinstance(
        value, numbers.Number | str | bytes | range | enum.Enum | np.dtype
    ):
        return repr(value)
    # The text of other objects may hold an address, or what they have learnt.
    return value.__name__ if isinstance(value, type) else "an object"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:40]}... {_digest(text.encode())}"


def _digest(data: bytes) -> str:
    return f"(checksum {hashlib.sha256(data).hexdigest()[:12]})"


def binding_text(value: Any) -> str:
    """Write one of the `binding_settings`, as every release has. A list is a set of keys."""
    if isinstance(value, Mapping):
        return repr({key: binding_text(part) for key, part in sorted(value.items(), key=repr)})
    return repr(sorted(value, key=repr) if isinstance(value, list) else value)
