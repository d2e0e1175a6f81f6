"""What a saved pipeline or a checkpoint holds, as lines of text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlbus.checkpoints.directory import describe_checkpoint
from rlbus.cli.text import date
from rlbus.connectors import Pipeline
from rlbus.utils.text import number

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
    return list(_pipeline(Pipeline.load(path, training=True)))


def _pipeline(pipeline: Pipeline) -> Iterator[str]:
    yield from str(pipeline).split("\n")
    for name, moments in pipeline.get_statistics().items():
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
