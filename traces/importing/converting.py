"""Writing a trace for each run in other tools' logs."""

import hashlib
import heapq
import os
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlbus.events import (
    AlgorithmEnd,
    AlgorithmInit,
    Bus,
    EpisodesEnded,
    EvaluateEnd,
    Event,
    TrainResult,
)
from rlbus.events.types.endings import custom_column
from rlbus.traces.analysis.summary import RECENT
from rlbus.traces.format.lines import Lines
from rlbus.traces.format.reading import TraceError
from rlbus.traces.format.writing import Marks
from rlbus.traces.importing.configs import config_by_pattern
from rlbus.traces.importing.logs import EVALUATION_MEAN, MEAN, Ending, Log, warn
from rlbus.traces.importing.sources import Source, find_sources

_NAME_KEYS = ("algo", "exp_name", "experiment_name")

Timed = tuple[int, float | None, Event]


def import_logs(
    paths: Iterable[Path],
    folder: Path,
    pattern: str | None,
    config: Mapping[str, Any],
    columns: Sequence[str],
) -> dict[Path, str]:
    """Write all the traces or none, and return each with a few words on what it holds.

    A trace is named after where its logs are, so importing them again replaces it.
    """
    sources = find_sources(paths, bool(columns))
    folder.mkdir(parents=True, exist_ok=True)
    written = {}
    with tempfile.TemporaryDirectory(prefix=".import-", dir=folder) as staging:
        for source in sources:
            given = {} if pattern is None else config_by_pattern(pattern, _names_of(source))
            for log in source.read(columns):
                if not (log.results or log.episodes):
                    warn(f"{source.path} is left out, since its logs hold no result or episode")
                    continue
                key = f"{source.path}{'' if source.files else log.config}"
                run_id = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
                log.config |= {**given, **config}
                _name(log, source, has_pattern=pattern is not None)
                stem = re.sub(r"[^\w.=-]+", "-", _label(source))[-50:].strip(".-")
                name = f"{stem}-{run_id[:8]}"
                with open(Path(staging, name), "wb") as file:
                    file.writelines(_lines(log, run_id, source.path.stat().st_mtime))
                written[name] = _described(log)
        if not written:
            raise TraceError("the logs hold no result and no episode")
        for name in written:
            os.replace(Path(staging, name), folder / f"{name}.jsonl")
    return {folder / f"{name}.jsonl": text for name, text in written.items()}


def _names_of(source: Source) -> list[Path]:
    return [source.path] if source.files else [source.path.parent, source.path.with_suffix("")]


def _label(source: Source) -> str:
    return "/".join(_names_of(source)[-1].parts[-2:])


def _name(log: Log, source: Source, *, has_pattern: bool) -> None:
    """A name is part of a configuration, so runs share one only if something says that they do."""
    names = (str(log.config[key]) for key in _NAME_KEYS if log.config.get(key))
    log.name = next(names, log.name or ("imported" if has_pattern else _label(source)))


def _described(log: Log) -> str:
    steps = max(points[-1].step for points in (log.results, log.episodes) if points)
    text = f"{steps:,} steps, {len(log.episodes):,} episodes, {len(log.results):,} results"
    has_mean = any(MEAN in values or EVALUATION_MEAN in values for *_, values in log.results)
    return text if log.episodes or has_mean else f"{text}; no return, so compare it with --metric"


def _lines(log: Log, run_id: str, changed: float) -> Iterator[bytes]:
    """Yield the trace that the run would have written. `changed` is its time, if none is known."""
    # Where there are episodes, they alone tell the time: some tools' results have only a guess.
    timed = log.episodes or log.results
    now = log.began or next((point.time for point in timed if point.time), changed)
    with Bus() as bus:
        lines, marks, clock = Lines(bus), Marks(), bus.clock
        for step, time, event in _events(log):
            clock.advance(steps=max(step - clock.steps, 0))
            if isinstance(event, TrainResult):
                clock.iterations += 1
            elif isinstance(event, EpisodesEnded) and event.source == "train":
                clock.advance(episodes=len(event.slots))
            if time is not None and not (log.episodes and isinstance(event, TrainResult)):
                now = max(now, time)
            for line in lines.of(event):
                yield marks.add(lines.encode(line | {"time": now, "seconds": 0.0}), (run_id, None))
                marks.written((run_id, None))


def _events(log: Log) -> Iterator[Timed]:
    yield 0, None, AlgorithmInit(name=str(log.name), config=log.config)
    recent: deque[float] = deque(maxlen=RECENT)
    has_mean = any(MEAN in result.values for result in log.results)
    results = ((step, time, TrainResult(result=values)) for step, time, values in log.results)
    parts = _batches(log.episodes, "train"), _batches(log.evaluated, "eval"), results
    for step, time, event in heapq.merge(*parts, key=lambda timed: timed[0]):
        if isinstance(event, EpisodesEnded) and event.source == "train":
            recent.extend(event.returns.tolist())
        elif isinstance(event, TrainResult):
            if recent and not has_mean:
                event.result[MEAN] = sum(recent) / len(recent)
            if EVALUATION_MEAN in event.result:
                metrics = {MEAN: event.result[EVALUATION_MEAN]}
                yield step, None, EvaluateEnd(evaluation_metrics=metrics)
        yield step, time, event
    yield 0, None, AlgorithmEnd(status="completed")


def _batches(endings: list[Ending], source: str) -> Iterator[Timed]:
    """No tool says whether an episode terminated or was truncated, so neither flag is set."""
    for step, group in groupby(endings, lambda ending: ending.step):
        _, times, totals, lengths, customs = zip(*group, strict=True)
        keys = dict.fromkeys(key for custom in customs for key in custom or ())
        event = EpisodesEnded(
            slots=np.arange(len(totals)),
            returns=np.array(totals),
            lengths=np.array(lengths),
            terminated=np.zeros(len(totals), bool),
            truncated=np.zeros(len(totals), bool),
            custom={key: custom_column([one.get(key) for one in customs]) for key in keys},
            source=source,
        )
        yield step, times[-1], event
