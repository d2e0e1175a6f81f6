"""The handler that measures the policy apart from its training."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlbus.checkpoints import generators_kept
from rlbus.events import (
    Bus,
    EpisodeTracker,
    EvaluateEnd,
    EvaluateOfflineEnd,
    EvaluateOfflineStart,
    EvaluateStart,
    Every,
    Priority,
    TrainResult,
)
from rlbus.handlers.callback import Callback
from rlbus.handlers.playing.video import Video, video_writer
from rlbus.handlers.results import Additions, OnLiveRun, as_every, refuse_twin, result_gate
from rlbus.utils.checks import as_number, check_count, check_function
from rlbus.utils.trees import count_rows, flat_items
from rlbus.utils.types import StrPath, Tree

if TYPE_CHECKING:
    from rlbus.connectors import Pipeline

SOURCE = "eval"


class Evaluate(Callback, OnLiveRun):
    """On every `every`th result, plays `policy(obs)` and adds figures as `<name>/<figure>`.

    It plays under the source `"eval"`, and leaves the clock, the statistics and the global
    generators of `random`, NumPy and torch as it found them.

    Args:
        make_env: Builds a new environment for each evaluation: any that `wrap` takes, or one that
            follows `rlbus.adapters.Simulator`.
        policy: Takes what the environment gives (one observation, a batch, or a dict by agent), and
            returns the action, or a `PolicyOutput`. With `batches`, it takes a batch, and returns a
            number or a dict of them, each a mean over the batch's rows.
        pipeline: What the policy sees through, by way of `frozen()`. By default it is the bus's
            training pipeline. `Pipeline([])` gives the policy raw observations.
        episodes: How many episodes, or games, to count. Each slot plays a fixed share.
        every: How many results, or how much of the clock, lie between two evaluations.
        seed: The seed of each evaluation's first reset.
        max_steps: The length at which an episode is truncated, with a warning.
        batches: Recorded data to score in place of `make_env`: a collection, or a function that
            returns an iterable.
        name: The prefix of the figures. A second `Evaluate` needs its own.
        video: A folder for an MP4 of each evaluation's first episode, named by the step. The
            environment needs `render_mode="rgb_array"`. The path is on `EvaluateEnd.video`.

    Raises:
        TypeError: Both or neither of `make_env` and `batches` are given, or an argument does not
            go with the one that is.
        ImportError: `video` is given, and the extra `video` is not installed.
    """

    priority = Priority.EVALUATE
    hears_source = {TrainResult: "train"}
    hears_relayed = {TrainResult: False}

    def __init__(
        self,
        make_env: Callable[[], Any] | None = None,
        policy: Callable[[Tree], Any] | None = None,
        pipeline: "Pipeline | None" = None,
        *,
        episodes: int = 10,
        every: int | Every = 1,
        seed: int | None = None,
        max_steps: int = 100_000,
        batches: Iterable[Any] | Callable[[], Iterable[Any]] | None = None,
        name: str = "evaluation",
        video: StrPath | None = None,
    ) -> None:
        if (make_env is None) == (batches is None):
            raise TypeError("Evaluate takes either make_env or batches")
        if make_env is not None and not callable(make_env):
            raise TypeError(f"make_env must be a function that builds one, found {make_env!r}")
        if isinstance(batches, Iterator):
            raise TypeError("batches would be used up by one evaluation; pass a list or a function")
        if batches is not None and pipeline is not None:
            raise TypeError("batches go to policy as they are; call pipeline.replay in there")
        if video is not None:
            if batches is not None:
                raise TypeError("a video needs make_env, and batches have no pictures")
            video_writer()  # a missing extra is reported now, and not at the first evaluation
        self.video = None if video is None else Path(video)
        self.make_env, self.pipeline, self.batches = make_env, pipeline, batches
        self.policy: Any = check_function("policy", policy)
        self.episodes = check_count("episodes", episodes)
        self.max_steps = check_count("max_steps", max_steps)
        self.every, self.seed, self.name = as_every(every), seed, name
        self._additions = Additions()

    @property
    def held_pipelines(self) -> dict[str, "Pipeline"]:
        """The pipeline that it was given, which `Checkpoint` saves even if training has none."""
        return {} if self.pipeline is None else {self.name: self.pipeline}

    def attach(self, bus: Bus) -> None:
        """Begin to count results. Raises `ValueError` if another has the same `name`."""
        refuse_twin(self, bus, "name")
        super().attach(bus)
        self._is_due = result_gate("Evaluate", self.every, bus.clock)

    def on_train_result(self, event: TrainResult) -> None:
        """Evaluate if it is time, and add the figures to the result."""
        self._additions.withdraw(event.result)
        if self._is_due():
            figures = {f"{self.name}/{key}": value for key, value in self.evaluate().items()}
            self._additions.add(event.result, figures)

    def evaluate(self) -> dict[str, Any]:
        """Evaluate now, and return the figures. It needs no bus.

        Raises:
            ValueError: `make_env` gave the environment that training uses, or `batches` no rows.
        """
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            bus = self.bus if hasattr(self, "bus") else stack.enter_context(Bus())
            if self.make_env is not None:
                bus.emit(EvaluateStart(source=SOURCE))
                return bus.emit(self._play(self.make_env, bus)).evaluation_metrics
            bus.emit(EvaluateOfflineStart(source=SOURCE))
            end = EvaluateOfflineEnd(evaluation_metrics=self._score(), source=SOURCE)
            return bus.emit(end).evaluation_metrics

    def _play(self, make_env: Callable[[], Any], bus: Bus) -> EvaluateEnd:
        from rlbus.handlers.playing.environments import put_on_bus  # gymnasium is slow to import
        from rlbus.handlers.playing.match import Match

        view, video = _training_view(bus) if self.pipeline is None else self.pipeline.frozen(), None
        with ExitStack() as stack:
            env = stack.enter_context(closing(put_on_bus(make_env(), bus, view, SOURCE)))
            if self.video is not None and not bus.rank:
                stem = f"{self.name.replace('/', '-')}-step-{bus.clock.steps:09d}"
                video = stack.enter_context(Video(self.video, stem, env.fps))
            match = Match(env, self.policy, self.episodes, self.max_steps, video)
            match.play(bus, SOURCE, self.seed)
        if cut := match.cut:
            warnings.warn(
                f"Evaluate cut episodes that had not ended after {self.max_steps:,} steps, and "
                "counts their returns so far; give the environment a time limit or raise max_steps",
                stacklevel=2,
            )
        figures = {**match.shares.window.figures(), "episodes": self.episodes, "episodes_cut": cut}
        path = None if video is None else video.path
        return EvaluateEnd(evaluation_metrics=figures, video=path, source=SOURCE)

    def _score(self) -> dict[str, Any]:
        sums: dict[str, float] = {}
        weights: dict[str, int] = {}
        for batch in self.batches() if callable(self.batches) else self.batches or ():
            rows, scores = count_rows(batch), self.policy(batch)
            named = scores if isinstance(scores, Mapping) else {"score": scores}
            for key, value in flat_items(named):
                number = as_number(value)
                if number is None:
                    raise TypeError(f"Evaluate: {key!r} must be one number, found {value!r:.80}")
                if rows:
                    sums[key] = sums.get(key, 0.0) + number * rows
                    weights[key] = weights.get(key, 0) + rows
        if not sums:
            raise ValueError("Evaluate: batches gave no rows to score")
        return {key: total / weights[key] for key, total in sums.items()}


def _training_view(bus: Bus) -> "Pipeline | None":
    """Return a view of what the policy sees through in training, also after that has closed."""
    from rlbus.connectors import Pipeline

    streams = [one for one in bus.handlers if isinstance(one, Pipeline | EpisodeTracker)]
    if any(one.source == SOURCE and one.bound_bus is bus for one in streams):
        return None  # evaluation has a pipeline of its own on the bus
    training = [one for one in streams if one.source == "train"]
    live = [one for one in training if one.bound_bus is bus]
    views = [one.frozen() for one in live or training if isinstance(one, Pipeline)]
    return Pipeline(views) if len(views) > 1 else next(iter(views), None)
