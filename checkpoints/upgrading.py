"""From each older format of a checkpoint to today's. Versions 0.1 and 0.2.0 both wrote format 1."""

from collections import Counter
from typing import Any

from rlbus.checkpoints.wrappers import upgrade_wrapper

FORMAT = 2


def upgrade(kind: str, data: Any, number: int) -> Any:
    """Return the data of one of a checkpoint's files, which has this format, in today's."""
    if number == 1 and kind == "checkpoint":
        return _manifest_from_1(data)
    if number == 1 and kind == "checkpoint state":
        _fill_in_metrics(data["handlers"])
    if number == 1 and kind == "checkpoint slots":
        return {source: list(map(_stream_from_1, states)) for source, states in data.items()}
    return data


def _manifest_from_1(manifest: dict[str, Any]) -> dict[str, Any]:
    pipelines = Counter(manifest["pipelines"])
    # Version 0.1 wrote none of these, and kept every pipeline that a source had had.
    lacked: dict[str, Any] = {
        "run_id": manifest["lineage"],
        "objects": [],
        "broken": None,
        "turns": {source: count - 1 for source, count in pipelines.items()},
        "has_replaced_pipelines": "turns" not in manifest,
    }
    retired = [source for source in pipelines if source != "train"]  # or they may have been
    new = {"retired": retired, "other_ranks": [], "masks": {}, "checksum": "crc32"}
    return lacked | manifest | new


def _stream_from_1(state: Any) -> Any:
    slots = state.get("slots")
    if isinstance(slots, dict) and "episodes" in slots:  # a tracker's
        return {
            "slots": {"totals": None, "pieces": (), "between_lives": (), "reporter": {}} | slots
        }
    if isinstance(slots, dict) and slots.keys() == {"num_envs", "memory"}:
        return upgrade_wrapper(state)
    return state


def _fill_in_metrics(node: Any) -> None:
    """Find the states of `Metrics` by their shape, since a subclass has another name."""
    if isinstance(node, list):
        for item in node:
            _fill_in_metrics(item)
    elif isinstance(node, dict):
        window = node.get("episodes")
        if "logged" not in node or not isinstance(window, dict) or "policies" not in window:
            return _fill_in_metrics(list(node.values()))
        apart = {  # version 0.1 did not note which episodes had ended on one step
            "games": [1] * len(window["games"]),
            "policies": {name: [1] * len(rows) for name, rows in window["policies"].items()},
            "custom": [1] * len(window["custom"]),
        }
        window.setdefault("together", apart)
        node.setdefault("aborted", 0)
