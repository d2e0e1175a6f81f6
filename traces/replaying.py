"""Emitting a trace's lines again as events."""

import warnings
from collections import Counter
from typing import Any

import attrs
import numpy as np

from rlbus.events import (
    AlgorithmEnd,
    Bus,
    Clock,
    Episode,
    EpisodeAborted,
    EpisodeEnd,
    EpisodeEvent,
    EpisodesEnded,
    EpisodeStep,
    Event,
    HandlerFailed,
    LearningEvent,
    StepEvent,
    Stop,
    event_classes,
)
from rlbus.traces.analysis.runs import lines_by_run, read_runs
from rlbus.traces.format.encoding import decoded_data, is_branch
from rlbus.traces.format.lines import fields_of
from rlbus.traces.format.reading import Line, Reader, TraceWarning
from rlbus.utils.trees import as_tuples, map_leaves
from rlbus.utils.types import StrPath

_ARRAYS = frozenset(
    {"obs", "raw_obs", "action", "policy_action", "extras", "postprocessed_batch", "train_batch"}
)


class RecordedError(Exception):
    """Stands for an exception in a replayed event. The recorded traceback is its note."""


def replay(
    path: StrPath,
    bus: Bus,
    *,
    run: int | None = None,
    undone: bool = False,
    skip_bad: bool = False,
) -> int:
    """Emit a trace's lines on `bus` with the clock as recorded, and return how many were emitted.

    The whole file is checked before anything is emitted, and the replay ends as soon as a handler
    requests a stop. A handler of `EpisodeEnd`, or of `EpisodesEnded`, hears either kind of trace.

    Args:
        path: A plain or `.gz` trace, or `"-"` for standard input.
        bus: The bus whose handlers hear it.
        run: One run of the file, by its index. By default, all.
        undone: Whether to include work that a resume undid, which the live handlers lost too.
        skip_bad: Skip damaged lines, and count them in one `TraceWarning`.

    Raises:
        TraceError: The file is missing, damaged, empty or not a trace.
        IndexError: It has no such run.
    """
    reader = Reader(path, skip_bad=skip_bad)
    reader.keep()
    runs = read_runs(reader)
    if run is not None and not -len(runs) <= run < len(runs):
        raise IndexError(f"{path} holds {len(runs)} run(s), so there is no run {run}")
    builder, endings = _Builder(), _Endings(bus)
    skipped: Counter[str] = Counter()
    count = cut = 0
    outer_name = bus.run_name
    if outer_name is None:
        bus.current_run.take_stops()  # as a new run does
    try:
        for index, is_undone, line in lines_by_run(reader, runs):
            if bus.stop_requested:
                break
            if (is_undone and not undone) or (run is not None and index != run % len(runs)):
                continue
            _set_clock(bus.clock, line, jumped=not count)
            try:
                event = builder.event(line["event"], decoded_data(line), line)
            except _Unfit as why:
                skipped[f"{line['event']!r:.60} ({why})"] += 1
                continue
            bus.current_run.name = line["run"]
            endings.relay(event, line["data"])
            count += 1
            cut += "cut" in line
        endings.flush()
    finally:
        bus.current_run.name = outer_name
        bus.clock.hold(None)
    notes = [f"skipped {n:,} of {what}" for what, n in skipped.most_common(10)]
    if len(skipped) > 10:
        notes.append(f"{skipped.total():,} lines were skipped in all")
    if cut:
        notes.append(f"{cut:,} event(s) had values that were cut when they were recorded")
    if notes:
        warnings.warn(f"{path}: {'; '.join(notes)}", TraceWarning, stacklevel=2)
    return count


def _set_clock(clock: Clock, line: Line, *, jumped: bool) -> None:
    counts, seconds = (line["step"], line["episodes"], line["iteration"]), line.get("seconds", 0.0)
    if jumped or "format" in line or "restored" in line:
        # This tells `Every` that the clock was set, and has not run.
        clock.steps, clock.episodes, clock.iterations = line.get("restored", counts)
        clock.load_state_dict({**clock.state_dict(), "seconds": seconds})
    clock.steps, clock.episodes, clock.iterations = counts
    clock.agent_steps = line["agent_steps" if "agent_steps" in line else "step"]
    clock.hold(seconds)


class _Endings:
    """Relays events, and the lines of one step's endings as the batch that they were."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._ends: list[EpisodeEnd] = []
        self._tick = 0
        self._last: dict[str, Any] = {}  # the data of the latest ending

    def relay(self, event: Event, data: dict[str, Any]) -> None:
        is_single = isinstance(event, EpisodeEnd)
        if self._ends and not (is_single and event.runner == self._ends[0].runner):
            self.flush()
        if is_single or isinstance(event, EpisodesEnded):
            tick = data.get("tick")
            is_same = self._last.get("more") or (
                tick is not None and tick == self._last.get("tick")
            )
            self._tick, self._last = self._tick + (not is_same), data
        if isinstance(event, EpisodeEnd):
            self._ends.append(event)
            if not data.get("more"):
                self.flush()
            return
        if isinstance(event, EpisodesEnded):
            event.tick = self._tick
        self._bus.relay(event)

    def flush(self) -> None:
        ends, self._ends = self._ends, []
        if ends:
            self._bus.relay(EpisodesEnded.of(ends, self._tick))


class _Unfit(Exception):
    """A line cannot be made into an event."""


class _Builder:
    def __init__(self) -> None:
        self._classes = event_classes()
        self._open: dict[str, Episode] = {}

    def event(self, name: str, data: dict[str, Any], line: Line) -> Event:
        why = "no such class is defined"
        for cls in reversed(self._classes.get(name, [])):
            try:
                return self._build(cls, dict(data), line)
            except Exception as error:  # a user's class may check its fields in any way
                why = f"its recorded fields do not fit {cls.__name__}: {type(error).__name__}"
        raise _Unfit(why)

    def _build(self, cls: type[Event], data: dict[str, Any], line: Line) -> Event:
        written = fields_of(cls)
        for name in written.framework:
            data.pop(name, None)
        if issubclass(cls, StepEvent | EpisodeStep | LearningEvent):
            arrays = data.keys() & _ARRAYS
            data.update({name: map_leaves(_array, data[name], branch=is_branch) for name in arrays})
        if issubclass(cls, AlgorithmEnd | HandlerFailed) and data.get("error") is not None:
            data["error"] = _error(data["error"])
        if issubclass(cls, EpisodeEnd | EpisodesEnded):
            data = {name: value for name, value in data.items() if name not in ("more", "tick")}
        if issubclass(cls, AlgorithmEnd):
            data["stops"] = tuple(Stop(**stop) for stop in data.get("stops", ()))
        if issubclass(cls, HandlerFailed):
            failed = data["failed_event"]
            try:
                data["failed_event"] = self.event(failed["event"], failed["data"], line)
            except _Unfit:
                data["failed_event"] = Event(source=line["source"])
        if "episode" in written.optional:
            summary = data.pop("episode", None)
            if isinstance(summary, dict) or issubclass(cls, EpisodeEvent):
                is_last = issubclass(cls, EpisodeEnd | EpisodeAborted | LearningEvent)
                data["episode"] = self._episode(summary, is_last)
        fields = attrs.fields_dict(cls)
        arguments = {fields[name].alias or name: data[name] for name in data if fields[name].init}
        event = cls(**arguments, source=line["source"], runner=line["runner"])
        for name in data:
            if not fields[name].init:
                object.__setattr__(event, name, data[name])  # a user's event may be frozen
        return event

    def _episode(self, summary: Any, is_last: bool) -> Episode:
        custom = summary["custom_data"]
        episode = Episode.from_summary(
            id_=summary["id"],
            episode_return=summary["return"],
            length=summary["length"],
            terminated=summary["terminated"],
            truncated=summary["truncated"],
            duration_s=summary["duration_s"],
            custom_data=custom if isinstance(custom, dict) else {},
            agent_id=as_tuples(summary.get("agent_id")),
            policy_id=as_tuples(summary.get("policy_id")),
            env_episode_id=summary.get("env_episode_id"),
        )
        # One object from creation to end, as in a live run, so that a handler finds what it stored.
        if (known := self._open.pop(episode.id_, None)) is not None:
            known.custom_data.update(episode.custom_data)
            episode.custom_data = known.custom_data
            known.__setstate__(episode.__getstate__())
            episode = known
        if not is_last:
            self._open[episode.id_] = episode
        return episode


def _array(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    try:
        array = np.array(value)
    except ValueError:  # a tuple of arrays of different shapes
        return tuple(map_leaves(_array, part, branch=is_branch) for part in value)
    return array if array.dtype.kind in "biuf" else value


def _error(recorded: Any) -> RecordedError:
    if not isinstance(recorded, dict):
        return RecordedError(recorded)
    error = RecordedError(f"{recorded.get('type')}: {recorded.get('message')}")
    error.add_note(str(recorded.get("traceback", "")))
    return error
