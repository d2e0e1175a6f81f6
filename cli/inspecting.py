"""What a saved pipeline or a checkpoint holds, as lines of text."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlbus.checkpoints.directory import describe_checkpoint
from rlbus.cli.text import date
from rlbus.connectors import Pipeline, registry
from rlbus.connectors.pipeline import saving
from rlbus.connectors.spaces.derived import brief, space_from_data
from rlbus.traces.format.reading import SEE_IMPORT
from rlbus.utils.text import number
from rlbus.utils.trees import is_container, is_mapping, leaves_with_paths

_SHOWN = 8


def describe(path: Path) -> list[str]:
    """Return the lines, which are not yet `printable`. What cannot be read is a `ValueError`."""
    if path.is_dir():
        found = describe_checkpoint(path)
        found["time"] = date(found["time"])
        found["user_files"] = {
            name: f"{size:,} bytes" for name, size in found["user_files"].items()
        }
        return list(_outline(found, ""))
    if path.name.endswith((".jsonl", ".jsonl.gz")):
        raise ValueError(f"{path} is named as a trace; rlbus summary and rlbus show read those")
    try:
        data = saving.read(path)
    except ValueError as error:
        raise ValueError(f"{error}; {SEE_IMPORT}" if path.is_file() else error) from None
    if unknown := _unregistered(data):
        try:
            return [*_as_written(data), f"to load it, first register {', '.join(unknown)}"]
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read {path}: it is damaged ({error!r:.200})") from None
    pipeline = Pipeline.load(path, training=True)
    return [*str(pipeline).split("\n"), *_statistics(pipeline.get_statistics())]


def _unregistered(data: Any) -> list[str]:
    """Return the names in a file that no class has here, as those of a user's own connectors."""
    entry = data.get("pipeline") if isinstance(data, dict) else None
    names = (
        node["name"] for _, node in leaves_with_paths(entry, _is_above_entry) if _is_entry(node)
    )
    return [name for name in dict.fromkeys(names) if not registry.is_registered(name)]


def _is_entry(node: Any) -> bool:
    is_named = isinstance(node, dict) and isinstance(node.get("name"), str)
    return is_named and node["name"] not in ("Pipeline", "PerAgent") and "params" in node


def _is_above_entry(node: Any) -> bool:
    return is_container(node) and not _is_entry(node)


def _as_written(data: dict[str, Any]) -> Iterator[str]:
    """Describe a pipeline from its file alone, with no connector built."""
    yield str(data["pipeline"]["name"])
    for path, node in leaves_with_paths(data["pipeline"], _is_above_entry):
        if _is_entry(node):
            place = ".".join(str(key) for above, key in pairwise(path) if above == "connectors")
            settings = ", ".join(f"{key}={value!r:.80}" for key, value in node["params"].items())
            yield f"  {place}: {node['name']}({settings})"
    for label, space in zip(("obs", "action"), data["state"]["spaces"] or (), strict=False):
        yield f"{label} of the environment: {brief(space_from_data(space))}"
    parts = leaves_with_paths(
        data["state"], lambda node: is_mapping(node) and "squares" not in node
    )
    found = {"/".join(map(str, path)): part for path, part in parts if is_mapping(part)}
    names = (name.replace("members/", "").replace("/statistics/", ".") for name in found)
    yield from _statistics(dict(zip(names, found.values(), strict=True)))


def _statistics(statistics: dict[str, Any]) -> Iterator[str]:
    for name, moments in statistics.items():
        count = moments["count"]
        yield f"{name}: {count:,} samples"
        if count:
            yield f"  mean  {_vector(moments['mean'])}"
        if count > 1:
            yield f"  std   {_vector(np.sqrt(moments['squares'] / (count - 1)))}"


def _vector(values: Any) -> str:
    text = "  ".join(map(number, values[:_SHOWN].tolist()))
    if len(values) <= _SHOWN:
        return text
    return f"{text}  … {len(values):,} in all, {number(values.min())} to {number(values.max())}"


def _outline(data: dict[Any, Any], indent: str) -> Iterator[str]:
    for key, value in data.items():
        if isinstance(value, list):
            if not any(isinstance(item, dict | list) for item in value):
                yield f"{indent}{key}: {', '.join(map(str, value)) or 'none'}"
                continue
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            yield f"{indent}{key}:"
            yield from _outline(value, f"{indent}  ")
        elif isinstance(value, float):
            yield f"{indent}{key}: {number(value)}"
        else:
            yield f"{indent}{key}: {'none' if value in (None, {}) else value}"
