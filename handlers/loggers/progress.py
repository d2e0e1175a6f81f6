"""The handler that shows how far a run has come."""

import sys
import threading
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TextIO

from rlbus.events import (
    FILTERS,
    AlgorithmEnd,
    AlgorithmEvent,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    EpisodesAborted,
    EpisodesEnded,
    Event,
    Priority,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.episode_window import Ended, EpisodeWindow
from rlbus.handlers.metrics import Metrics
from rlbus.utils.checks import check_number
from rlbus.utils.text import number, printable

if TYPE_CHECKING:
    import rich.progress

_REDRAW_SECONDS = 0.2


class Progress(Callback):
    """Shows the steps, their rate, the time left and the mean return.

    That is the one of `Metrics` or, without one, that of the last 100 episodes since it was added.
    In a terminal it is a bar; otherwise, a plain line every `interval` seconds and at the end.
    Among ranks, only rank 0 shows it.

    Args:
        total_steps: The steps that the run will take, for the bar and the time left.
        interval: The seconds between plain lines.
        file: Where to write. By default, standard error.
    """

    priority = Priority.LOG
    hears_source = {EpisodesEnded: "train", EpisodesAborted: "train"}
    hears_relayed = {AlgorithmEvent: False}
    rank_zero_only = True
    refuses_filters = FILTERS

    def __init__(
        self,
        total_steps: float | None = None,
        *,
        interval: float = 30.0,
        file: TextIO | None = None,
    ) -> None:
        if total_steps is not None:
            check_number("total_steps", total_steps, above=0, finite=True)
        self.total_steps, self.interval, self._file = total_steps, interval, file
        self._episodes = EpisodeWindow(100)
        self._lock = threading.RLock()  # rollouts end in many threads
        self._bar: rich.progress.Progress | None = None
        self._start = (0, 0.0)
        self._next = 0.0

    def attach(self, bus: Bus) -> None:
        """Begin to time the steps."""
        super().attach(bus)
        self._restart()

    def on_algorithm_init(self, event: AlgorithmInit | CheckpointLoaded) -> None:
        """Begin the timing again."""
        self._restart()

    on_checkpoint_loaded = on_algorithm_init

    def on_episodes_ended(self, event: EpisodesEnded) -> None:
        """Note the returns."""
        with self._lock:
            self._episodes.add(Ended.of(event), event.tick)

    def on_episodes_aborted(self, event: EpisodesAborted) -> None:
        """Note them, since too many would make the mean return wrong."""
        with self._lock:
            if event.reason is None and (count := self._episodes.count_cut(event)):
                self._episodes.add_cut(count)

    def _show_if_due(self, event: Event) -> None:
        """Show the figures, if it is time."""
        if self.bus.clock.seconds >= self._next:
            with self._lock:
                if self.bus.clock.seconds >= self._next:  # or another thread has just shown them
                    self._show()

    on_env_step = on_rollout_end = on_train_result = _show_if_due

    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        """Show the last figures, with the status and its reason."""
        with self._lock:
            self._show(event.status + (f": {event.reason}" if event.reason else ""))
        self.close()

    def close(self) -> None:
        """Give the terminal back."""
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()

    def detach(self, bus: Bus) -> None:
        """As `close`."""
        self.close()

    def _restart(self) -> None:
        """Restored steps took none of this run's time, so the rate leaves them out."""
        clock = self.bus.clock
        self._start = (clock.steps, clock.seconds)
        self._next = clock.seconds + (0 if (self._file or sys.stderr).isatty() else self.interval)

    def _describe(self, ending: str | None) -> str:
        clock, total = self.bus.clock, self.total_steps
        parts = [f"{clock.steps:,}" + (f"/{total:,.0f}" if total else "") + " steps"]
        steps, seconds = clock.steps - self._start[0], clock.seconds - self._start[1]
        if steps > 0 and seconds > 0:
            parts.append(f"{number(steps / seconds)}/s")
            if total and not ending:
                left = max(total - clock.steps, 0) * seconds / steps
                parts.append(f"{timedelta(seconds=round(min(left, 1e10)))} left")
        if (mean := self._mean_return()) is not None:
            parts.append(f"return {number(mean)}")
        return printable(", ".join([*parts, ending] if ending else parts))

    def _mean_return(self) -> Any:
        """That of `Metrics` reaches back before a resume, and over all ranks."""
        for handler in self.bus.handlers:
            if isinstance(handler, Metrics) and handler.source == "train":
                return handler.mean_return()
        return self._episodes.figures().get("episode_return_mean")

    def _show(self, ending: str | None = None) -> None:
        file, clock = self._file or sys.stderr, self.bus.clock
        name, text = printable(self.bus.run_name or "run"), self._describe(ending)
        if not file.isatty():
            self._next = clock.seconds + self.interval
            print(f"{name}: {text}", file=file, flush=True)
            return
        self._next = clock.seconds + _REDRAW_SECONDS
        bar = self._bar = self._bar or self._open_bar(file)
        bar.update(bar.task_ids[0], completed=clock.steps, description=name, text=text)
        bar.refresh()

    def _open_bar(self, file: TextIO) -> "rich.progress.Progress":
        from rich import console, progress, table  # slow to import

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.TextColumn("{task.fields[text]}", markup=False, table_column=table.Column()),
            console=console.Console(file=file),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),  # or piped output would go to the terminal
        )
        bar.add_task("", total=self.total_steps, text="")
        bar.start()
        return bar
