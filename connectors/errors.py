"""The connectors' error, and the checks that their settings share."""

import math
import numbers
from typing import Any

from rlbus.events import EnvAction, EnvStep


class ConnectorError(ValueError):
    """A connector or a pipeline file was given something that it cannot use."""


def name_row(event: EnvStep | EnvAction, row: int) -> str:
    """Name a row by its slot, and by its agent if it has one."""
    slot = f"slot {row if event.slots is None else event.slots[row]}"
    return slot if event.agent_ids is None else f"{slot} (agent {event.agent_ids[row]!r})"


def checked_count(setting: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ConnectorError(f"{setting} must be an integer of at least {least}, found {value!r}")
    return int(value)


def checked_fraction(setting: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ConnectorError(f"{setting} must be a number from 0 to 1, found {value!r}")
    return float(value)


def checked_limit(setting: str, value: Any) -> float | None:
    """Return a positive limit, or `None` for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConnectorError(f"{setting} must be a positive number or None, found {value!r}")
    return float(value) if math.isfinite(value) else None


def checked_flag(setting: str, value: Any) -> bool:
    if value not in (True, False):
        raise ConnectorError(f"{setting} must be True or False, found {value!r}")
    return bool(value)


def checked_keys(setting: str, keys: Any) -> list[Any]:
    if not isinstance(keys, list | tuple):
        raise ConnectorError(f"{setting} must be a list of keys, found {keys!r}")
    return list(keys)
