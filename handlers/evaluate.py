"""The handler that measures the policy apart from its training."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from rlbus.events import (
    Bus,
    Episode,
    EpisodeEnd,
    EpisodeStart,
    EvaluateEnd,
    EvaluateOfflineEnd,
    EvaluateOfflineStart,
    EvaluateStart,
    Every,
    Priority,
    StreamHandler,
    TrainResult,
)
from rlbus.events.bus.hooks import local_only
from rlbus.events.bus.protocols import lifecycle_of
from rlbus.handlers.callback import Callback
from rlbus.handlers.episode_window import EpisodeWindow
from rlbus.handlers.metrics import AFTER_USERS
from rlbus.handlers.results import Additions, OnLiveRun, as_every, refuse_twin, result_gate
from rlbus.utils.checks import as_number, check_count, check_function
from rlbus.utils.trees import count_rows, flat_items

if TYPE_CHECKING:
    from rlbus.connectors import Pipeline

SOURCE = "eval"


class Evaluate(Callback, OnLiveRun):
    """On every `every`th result, plays `policy(obs)` and adds figures as `<name>/<figure>`.

    Each evaluation has a new `make_env()`, single or vector, reset with `seed`, under the source
    `"eval"` and behind `pipeline.frozen()`. An episode is cut at `max_steps`, and counts as it is.

    With `batches` in place of `make_env`, `policy(batch)` returns a number or a dict of them, each
    a mean over the batch's rows. `batches` is a collection, or a function that returns an iterable.
    """

    priority = Priority.EVALUATE

    def __init__(
        self,
        make_env: Callable[[], Any] | None = None,
        policy: Callable[[Any], Any] | None = None,
        pipeline: "Pipeline | None" = None,
        *,
        episodes: int = 10,
        every: int | Every = 1,
        seed: int | None = None,
        max_steps: int = 100_000,
        batches: Iterable[Any] | Callable[[], Iterable[Any]] | None = None,
        name: str = "evaluation",
    ) -> None:
        if (make_env is None) == (batches is None):
            raise TypeError("Evaluate takes either make_env or batches")
        if make_env is not None and not callable(make_env):
            raise TypeError(f"make_env must be a function that builds one, found {make_env!r}")
        if isinstance(batches, Iterator):
            raise TypeError("batches would be used up by one evaluation; pass a list or a function")
        if batches is not None and pipeline is not None:
            raise TypeError("batches go to policy as they are; call pipeline.replay in there")
        self.make_env, self.pipeline, self.batches = make_env, pipeline, batches
        self.policy: Any = check_function("policy", policy)
        self.episodes = check_count("episodes", episodes)
        self.max_steps = check_count("max_steps", max_steps)
        self.every, self.seed, self.name = as_every(every), seed, name
        self._additions = Additions()

    def attach(self, bus: Bus) -> None:
        refuse_twin(self, bus, "name")
        super().attach(bus)
        self._is_due = result_gate("Evaluate", self.every, bus.clock)

    @local_only
    def on_train_result(self, event: TrainResult) -> None:
        if event.source == "train":
            self._additions.withdraw(event.result)
            if self._is_due():
                figures = {f"{self.name}/{key}": value for key, value in self.evaluate().items()}
                self._additions.add(event.result, figures)

    def evaluate(self) -> dict[str, Any]:
        """Evaluate now, and return the figures."""
        emit = self.bus.emit
        if self.make_env is not None:
            emit(EvaluateStart(source=SOURCE))
            figures = self._play(self.make_env)
            return emit(EvaluateEnd(evaluation_metrics=figures, source=SOURCE)).evaluation_metrics
        emit(EvaluateOfflineStart(source=SOURCE))
        end = EvaluateOfflineEnd(evaluation_metrics=self._score(), source=SOURCE)
        return emit(end).evaluation_metrics

    def _play(self, make_env: Callable[[], Any]) -> dict[str, Any]:
        from rlbus.adapters.gymnasium import wrap  # gymnasium is slow to import

        streams = [one for one in self.bus.handlers if isinstance(one, StreamHandler)]
        if self.pipeline is None and any(getattr(one, "members", ()) for one in streams):
            warnings.warn(
                "Evaluate has no pipeline but training has one, so the policy gets raw "
                "observations; pass that pipeline, or Pipeline([]) if this is meant",
                stacklevel=2,
            )
        view = None if self.pipeline is None else self.pipeline.frozen()
        with ExitStack() as stack:
            raw = make_env()
            stack.callback(lifecycle_of(raw).close)
            env = wrap(raw, self.bus, view, source=SOURCE)
            stack.pop_all()
        shares, seed = _Shares(self.episodes, getattr(env, "num_envs", 1)), self.seed
        with env, self.bus.add(shares, source=SOURCE):
            while any(shares.owed):
                self._play_from_reset(env, shares, seed)
                seed = None
        if shares.cut:
            warnings.warn(
                f"Evaluate cut episodes that had not ended after {self.max_steps:,} steps, and "
                "counts their returns so far; give the environment a time limit or raise max_steps",
                stacklevel=2,
            )
        return {**shares.window.figures(), "episodes": self.episodes, "episodes_cut": shares.cut}

    def _play_from_reset(self, env: Any, shares: "_Shares", seed: int | None) -> None:
        """Play until every slot has played its share, or was cut and needs a reset."""
        from gymnasium.vector import AutoresetMode, VectorEnv

        from rlbus.connectors import PolicyOutput

        is_vector = isinstance(env, VectorEnv)
        shares.resume()
        obs, steps = env.reset(seed=seed)[0], 0
        while shares.playing:
            output = self.policy(obs)
            has_extras = isinstance(output, PolicyOutput)
            given = (output.action, dict(output.extras)) if has_extras else (output,)
            obs, _, terminated, truncated, _ = env.step(*given)
            steps += 1
            if steps >= self.max_steps:
                shares.cut_at(self.max_steps)
            done = np.logical_or(terminated, truncated)
            if not shares.playing or not done.any():
                continue
            if not is_vector:
                obs = env.reset()[0]
            elif env.autoreset_mode is AutoresetMode.DISABLED:
                obs = env.reset(options={"reset_mask": done})[0]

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


class _Shares:
    """Takes a fixed number of episodes from each slot. The first to end would be the short ones."""

    priority = AFTER_USERS

    def __init__(self, episodes: int, slots: int) -> None:
        self.owed = [episodes // slots + (slot < episodes % slots) for slot in range(slots)]
        self.window = EpisodeWindow(episodes)
        self.playing: set[int] = set()
        self.cut = 0
        self._open: dict[int, Episode] = {}

    def resume(self) -> None:
        self.playing = {slot for slot, owed in enumerate(self.owed) if owed}

    @local_only
    def on_episode_start(self, event: EpisodeStart) -> None:
        if event.env_index in self.playing:
            self._open[event.env_index] = event.episode

    def on_episode_end(self, event: EpisodeEnd) -> None:
        if self._open.get(event.env_index) is event.episode:
            self._count(event.env_index)

    def cut_at(self, length: int) -> None:
        for slot in [slot for slot, episode in self._open.items() if len(episode) >= length]:
            self._count(slot)
            self.playing.discard(slot)
            self.cut += 1

    def _count(self, slot: int) -> None:
        self.window.add(self._open.pop(slot))
        self.owed[slot] -= 1
        if not self.owed[slot]:
            self.playing.discard(slot)
