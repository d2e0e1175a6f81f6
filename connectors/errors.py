"""The connectors' error."""

from rlbus.events import EnvAction, EnvStep


class ConnectorError(ValueError):
    """A connector or a pipeline file was given something that it cannot use."""


def name_row(event: EnvStep | EnvAction, row: int) -> str:
    """Name a row by its slot, and by its agent if it has one."""
    slot = f"slot {row if event.slots is None else event.slots[row]}"
    return slot if event.agent_ids is None else f"{slot} (agent {event.agent_ids[row]!r})"
