"""TensorBoard's event files, and what CleanRL, rsl_rl and RLlib mean by theirs."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlbus.traces.format.reading import TraceError
from rlbus.traces.importing import rllib
from rlbus.traces.importing.logs import Ending, Log, Result, last_attempt, renamed, setting
from rlbus.traces.importing.records import warn_of_cut
from rlbus.utils.extras import needs_extra

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that
_CHECKED = 2**16  # bytes. A longer record is a picture, and the checksum is computed in Python
_RETURN, _LENGTH = "charts/episodic_return", "charts/episodic_length"
_RAY = "ray/tune/"
_RSL_RL_SPEED = ("Performance/steps_per_second", "Perf/total_fps")
_RSL_RL_TIME = re.compile(r"Perf(ormance)?/(collection|learning)[ _]time")
_RSL_RL_BY_SECONDS = re.compile(r"Train(ing)?/.*/time")

Scalar = tuple[int, float, float]
"""A step, a time and a value."""


def read_events(paths: list[Path], log: Log) -> None:
    found: dict[str, list[Scalar]] = defaultdict(list)
    for path in paths:  # their names begin with the time at which they were made
        for event, tag, value in _values(path):
            if isinstance(value, float) and not _RSL_RL_BY_SECONDS.fullmatch(tag):
                found[tag].append((max(event.step, 0), event.wall_time, value))
            elif isinstance(value, str) and tag.startswith("hyperparameters"):
                log.config |= _hyperparameters(value)
    tags = {tag: last_attempt(points, paths[0].parent) for tag, points in found.items()}
    if not log.episodes:
        log.began = min((points[0][1] for points in tags.values()), default=None)
        log.episodes = _episodes(tags.pop(_RETURN, []), tags.pop(_LENGTH, []))
    rows: dict[int, Result] = {}
    for tag, points in tags.items():
        for step, time, value in points:
            rows.setdefault(step, Result(step, time, {})).values[tag] = value
    results = [rows[step] for step in sorted(rows)]
    if any(tag.startswith(_RAY) for tag in tags):
        rllib.add_results(paths[0], [*map(_ray_result, results)], log)
        return
    if size := _rsl_rl_batch(results):  # its steps are iterations, from 0
        results = [result._replace(step=(result.step + 1) * size) for result in results]
    log.results = [result._replace(values=renamed(result.values)) for result in results]


def _values(path: Path) -> Iterator[tuple[Any, str, float | str]]:
    """Yield each number and each text, after its event and its tag."""
    with needs_extra("import"):
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.util.tensor_util import make_ndarray  # type: ignore[import-untyped]

    for event in map(Event.FromString, _records(path)):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield event, value.tag, value.simple_value
            elif value.metadata.plugin_data.plugin_name == "text":
                yield event, value.tag, b"".join(value.tensor.string_val).decode(errors="replace")
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                array = make_ndarray(value.tensor)
                if array.dtype.kind in "fiu" and not value.tag.startswith("_hparams_"):
                    yield event, value.tag, float(array)


def _records(path: Path) -> Iterator[bytes]:
    """TensorBoard's own loader takes damage for the end of the file, and says nothing."""
    from tensorboard.summary.writer.record_writer import (  # type: ignore[import-untyped]
        masked_crc32c,
    )

    with open(path, "rb") as file:
        while head := file.read(_HEADER.size):
            place = file.tell() - len(head)
            size, checksum = _HEADER.unpack(head.ljust(_HEADER.size))
            if len(head) == _HEADER.size and checksum != masked_crc32c(head[:8]):
                raise TraceError(f"{path} is no event file, or is damaged at byte {place:,}")
            record = file.read(size) if len(head) == _HEADER.size else b""
            if len(tail := file.read(4)) < 4:
                warn_of_cut(path)
            elif size <= _CHECKED:
                if int.from_bytes(tail, "little") != masked_crc32c(record):
                    raise TraceError(f"{path} is damaged at byte {place:,}")
                yield record


def _hyperparameters(text: str) -> dict[str, Any]:
    r"""Read the table in which CleanRL keeps its arguments.

    >>> _hyperparameters("|param|value|\n|-|-|\n|seed|1|\n|env_id|Pong|")
    {'seed': 1, 'env_id': 'Pong'}
    """
    return {key: setting(v) for key, v in re.findall(r"^\|(.*?)\|(.*)\|$", text, re.M)[2:]}


def _episodes(totals: list[Scalar], lengths: list[Scalar]) -> list[Ending]:
    if len(lengths) != len(totals):
        lengths = [(0, 0, 0)] * len(totals)
    pairs = zip(totals, lengths, strict=True)
    return [Ending(step, time, total, int(length)) for (step, time, total), (*_, length) in pairs]


def _ray_result(result: Result) -> dict[str, float]:
    values = {tag.removeprefix(_RAY): value for tag, value in result.values.items()}
    if "timesteps_total" in values:
        values["timesteps_total"] = result.step  # which float32 has not rounded
    return {rllib.ITERATION: result.step, "timestamp": result.time or 0} | values


def _rsl_rl_batch(results: list[Result]) -> int | None:
    """Return the steps in an iteration. rsl_rl logs their whole number per second, and the time."""
    bounds = []
    for _, _, values in results:
        speed = next((values[tag] for tag in _RSL_RL_SPEED if tag in values), None)
        seconds = [value for tag, value in values.items() if _RSL_RL_TIME.fullmatch(tag)]
        if speed is not None and len(seconds) == 2:
            bounds.append((speed * sum(seconds), (speed + 1) * sum(seconds)))
    if not bounds:
        return None
    return round((max(low for low, _ in bounds) + min(high for _, high in bounds)) / 2)
