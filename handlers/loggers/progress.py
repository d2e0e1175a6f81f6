"""The handler that shows how far a run has come."""

import sys
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

from rlbus.events import (
    AlgorithmEnd,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    EpisodeEnd,
    Event,
    Priority,
)
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.callback import Callback
from rlbus.utils.checks import check_number
from rlbus.utils.text import number, printable

if TYPE_CHECKING:
    import rich.progress

_REDRAW_SECONDS = 0.2


class Progress(Callback):
    """Shows the steps, their rate, the time left and the mean return of the last 100 episodes.

    In a terminal it is a bar; otherwise, a plain line every `interval` seconds and at the end.
    `file` defaults to standard error.
    """

    priority = Priority.LOG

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
        self._returns: deque[float] = deque(maxlen=100)
        self._bar: rich.progress.Progress | None = None
        self._start = (0, 0.0)
        self._next = 0.0

    def attach(self, bus: Bus) -> None:
        super().attach(bus)
        self._restart()

    @local_only
    def on_algorithm_init(self, event: AlgorithmInit | CheckpointLoaded) -> None:
        self._restart()

    on_checkpoint_loaded = on_algorithm_init

    def on_episode_end(self, event: EpisodeEnd) -> None:
        if event.source != "train":
            return
        if event.game_return is not None:
            self._returns.append(event.game_return)
        elif event.episode.agent_id is None:
            self._returns.append(event.episode.get_return())

    def _show_if_due(self, event: Event) -> None:
        if self.bus.clock.seconds >= self._next:
            self._show()

    on_env_step = on_train_result = _show_if_due

    @local_only
    def on_algorithm_end(self, event: AlgorithmEnd) -> None:
        self._show(event.status + (f": {event.reason}" if event.reason else ""))
        self.close()

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()

    def detach(self, bus: Bus) -> None:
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
        if self._returns:
            parts.append(f"return {number(sum(self._returns) / len(self._returns))}")
        return printable(", ".join([*parts, ending] if ending else parts))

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
