"""The handler that keeps a run's last events, to write them down if it fails."""

from rlbus.events import (
    AlgorithmEnd,
    Bus,
    EpisodesAborted,
    EpisodesEnded,
    EpisodeStep,
    Event,
    Priority,
    StepRecorded,
)
from rlbus.traces import LastEvents, trace_path
from rlbus.utils.checks import check_count
from rlbus.utils.types import StrPath


class FlightRecorder:
    """Keeps the last events, steps included, and writes them if the run fails or stops for a NaN.

    It leaves out `EpisodeStep`, each of which repeats a row of an `EnvStep`. To keep those too,
    add it with `exclude=()`.

    Args:
        path: The trace to append them to. A rank other than 0 adds `-rank<number>` to its stem.
        last: How many events to keep.
    """

    priority = Priority.LOG
    exclude = (EpisodeStep, StepRecorded)
    reads_steps = False
    refuses_filters = ("every", "once")

    def __init__(self, path: StrPath, last: int = 200) -> None:
        self.path, self._count = trace_path(path), check_count("last", last)
        self._last: LastEvents | None = None

    def attach(self, bus: Bus) -> None:
        """Begin to keep events. Raises `ValueError` if it is on a bus already."""
        if self._last is not None:
            raise ValueError("this FlightRecorder is on a bus already; give each bus its own")
        self._bus, self._last = bus, LastEvents(bus, self._count)

    def detach(self, bus: Bus) -> None:
        """Forget the events."""
        self._last = None

    def on_event(self, event: Event) -> None:
        """Keep the event, and write them all if it ends a run that went wrong."""
        # Each episode of a batch has been heard singly.
        if (last := self._last) is None or isinstance(event, EpisodesEnded | EpisodesAborted):
            return
        last.keep(event)
        if isinstance(event, AlgorithmEnd) and (
            event.status == "failed" or any(s.kind == "nan" and not s.undone for s in event.stops)
        ):
            rank, path = self._bus.rank, self.path
            last.write(path.with_stem(f"{path.stem}-rank{rank}") if rank else path)
