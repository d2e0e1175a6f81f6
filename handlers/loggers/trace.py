"""The handler that records a run, one line of JSON per event."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from rlbus.events import (
    FILTERS,
    AlgorithmEnd,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    CheckpointSaved,
    EnvAction,
    EnvironmentCreated,
    EnvReset,
    EnvStep,
    Episode,
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodesAborted,
    EpisodesEnded,
    EpisodeStart,
    EpisodeStep,
    Event,
    Priority,
    RolloutEvent,
    StepRecorded,
    Subscription,
    TrainResult,
)
from rlbus.traces import TraceWriter, trace_path
from rlbus.utils.checks import check_choice
from rlbus.utils.types import StrPath

_FEW_SLOTS = 256
_STEPS = (EnvReset, EnvAction, EnvStep, EpisodeStep, StepRecorded)
_SINGLES = (EpisodeCreated, EpisodeStart, EpisodeEnd, EpisodeAborted)
_COUNTED = (
    *(AlgorithmInit, AlgorithmEnd, CheckpointSaved, CheckpointLoaded, EnvironmentCreated),
    *(TrainResult, EpisodeEnd, EpisodesEnded),
)


class Trace:
    """Appends a line to `path` for each event, or sends it to your structlog `logger`.

    A line is with the operating system before `emit` returns. A config's secrets are left out. A
    file takes one writer, and a second gets a `RuntimeError` at its first event. Among ranks, rank
    0 writes, and adds every rank's training episodes when they are pooled for a result.

    Args:
        path: The file. Its folder is made if it is missing.
        steps: Whether to record step events and `EpisodeStep` too.
        logger: A structlog logger, in place of `path`.
        episodes: `"each"` gives an episode three lines. `"batched"` gives one line to all that end
            on one step, with their returns, lengths, flags and custom numbers, and without their
            ids and durations. `"auto"` is `"each"` until it meets more than 256 slots.
        exclude: More classes of event to leave out, such as `LearnOnBatch`.

    Attributes:
        path: As given, or `None`.

    Raises:
        TypeError: Both or neither of `path` and `logger` are given.
        ValueError: `path` ends in `.gz`, `episodes` is none of the three, or `exclude` covers an
            event from which a run's figures are read.
    """

    priority = Priority.LOG
    rank_zero_only = True
    reads_steps = False
    refuses_filters = FILTERS

    def __init__(
        self,
        path: StrPath | None = None,
        steps: bool = False,
        *,
        logger: Any = None,
        episodes: Literal["auto", "each", "batched"] = "auto",
        exclude: type[Event] | Iterable[type[Event]] = (),
    ) -> None:
        if (path is None) == (logger is None):
            raise TypeError("Trace takes either a path or a logger")
        self.path = None if path is None else trace_path(path)
        self._episodes = check_choice("episodes", episodes, ("auto", "each", "batched"))
        given = tuple(exclude) if isinstance(exclude, Iterable) else (exclude,)
        if needed := [cls.__name__ for cls in _COUNTED if issubclass(cls, given)]:
            raise ValueError(f"a trace's figures would be wrong without {', '.join(needed)}")
        self._unwanted = given + (() if steps else _STEPS)
        self.exclude = (*self._unwanted, *_SINGLES, RolloutEvent)
        self._logger = logger
        self._writer: TraceWriter | None = None
        self._singles: list[Subscription] = []
        self._pooled: Sequence[tuple[int, EpisodesEnded]] = ()

    def attach(self, bus: Bus) -> None:
        """Open the file. Raises `ValueError` if this trace is on a bus already."""
        if self._writer is not None:
            raise ValueError("this Trace is on a bus already; give each bus its own")
        self._bus = bus
        self._writer = TraceWriter(bus, None if bus.rank else self.path, logger=self._logger)
        self._pooled = () if bus.ranks is None else bus.ranks.endings
        if self._episodes != "batched" and not bus.rank:
            # Apart from the rest, since episodes are built for as long as anyone hears of them.
            self._singles = [
                bus.subscribe(cls, self._write_single, Priority.LOG, name="Trace.on_event")
                for cls in _SINGLES
                if not issubclass(cls, self._unwanted)
            ]

    def on_event(self, event: Event) -> None:
        """Record the event."""
        writer, ranks = self._writer, self._bus.ranks
        if writer is None:
            return
        if ranks is not None and ranks.endings is not self._pooled:
            self._pooled = ranks.endings
            for rank, ended in self._pooled:
                writer.write(ended, singly=bool(self._singles), rank=rank)
        if isinstance(event, EpisodesEnded):
            self._meet(len(event.slots))
            if ranks is None or event.source != "train":
                writer.write(event, singly=bool(self._singles))
            return
        if isinstance(event, EnvironmentCreated):
            self._meet(event.num_envs)
        if not (self._singles and isinstance(event, EpisodesAborted)):
            writer.write(event)

    def detach(self, bus: Bus) -> None:
        """As `close`."""
        self.close()

    def close(self) -> None:
        """Close the file."""
        self._drop_singles()
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _write_single(self, event: EpisodeEvent) -> None:
        if self._bus.rank:
            self._drop_singles()
        elif isinstance(event, EpisodeStart) and isinstance(event.env_index, int):
            self._meet(event.env_index + 1)  # the environment may be older than this trace
        comes_in_a_batch = isinstance(event, EpisodeEnd) and isinstance(event.episode, Episode)
        if self._singles and self._writer is not None and not comes_in_a_batch:
            try:
                self._writer.write(event)
            except OSError:
                return  # the next event meets it too, under the `on_error` that the user chose

    def _meet(self, slots: int) -> None:
        if slots > _FEW_SLOTS and self._episodes == "auto":
            self._drop_singles()

    def _drop_singles(self) -> None:
        while self._singles:
            self._singles.pop().cancel()
