"""A Stable-Baselines3 callback that turns a model's hooks into events."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from attrs import Factory, define
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rlbus.adapters.feed import attached_pipelines
from rlbus.adapters.gymnasium import BusEnv
from rlbus.adapters.sb3 import fitting
from rlbus.adapters.sb3.layers import layers
from rlbus.adapters.sb3.observer import Observer
from rlbus.adapters.sb3.run import OwnRun
from rlbus.adapters.sb3.vec_env import BusVecEnv
from rlbus.events import (
    Bus,
    EpisodeTracker,
    Every,
    LearnEnd,
    LearnOnBatch,
    SampleEnd,
    SampleStart,
    TrainResult,
)


@define
class _Iteration:
    """The rollouts and updates that one `TrainResult` covers."""

    rollouts: int = 0
    sampling: bool = True
    updating: bool = False
    values: dict[str, Any] = Factory(dict)
    update: LearnOnBatch | None = None


class BusCallback(BaseCallback):
    """Emits a model's algorithm and learning events, and stops it when the bus asks.

    Each iteration is `SampleStart`, `SampleEnd`, `LearnOnBatch` and `LearnEnd` if the model
    updates, then `TrainResult` with the latest `train/*` values. If the environment is not wrapped,
    this emits its episodes too. An `EvalCallback` beside it gets a frozen view of the pipeline.

    Args:
        bus: The bus that hears the events.
        every: An iteration's length: a number of rollouts or an `Every`. By default it is one
            rollout, or `Every(steps=1000)` for an off-policy model.
        history: As for `wrap`, if the environment is not wrapped.
        allow_stale: As for `wrap`.

    Attributes:
        bus: As given.

    Raises:
        ValueError: From `learn`, if the model would never see the pipeline's output, would store
            stale values, or would begin its schedules anew after a restore.
    """

    def __init__(
        self,
        bus: Bus,
        every: int | Every | None = None,
        *,
        history: int | None = 1,
        allow_stale: bool = False,
    ) -> None:
        if not isinstance(bus, Bus):
            raise TypeError(f"expected a Bus, found {bus!r}")
        if not (every is None or isinstance(every, Every) or (type(every) is int and every > 0)):
            raise ValueError(f"every must be a count of rollouts or an Every, found {every!r}")
        if isinstance(every, Every) and every.iterations is not None:
            raise ValueError(f"every sets an iteration's length, so it cannot be {every!r}")
        super().__init__()
        self.bus, self.every, self.history, self.allow_stale = bus, every, history, allow_stale
        self._run: OwnRun | None = None
        self._observer: Observer | None = None
        self._iteration: _Iteration | None = None
        self._undo = ExitStack()
        self._counted = 0

    def _on_training_start(self) -> None:
        bus, model = self.bus, self.model
        self._refuse_twin()
        if (crashed := OwnRun.of(bus)) is not None:
            crashed.close()
        self._undo.close()  # what a `learn` that raised has left
        is_wrapped = self._check_environment()
        fitting.check_clock(model, bus)
        self._iteration = self._observer = None
        self._total_timesteps = self.locals.get("total_steps", self.locals["total_timesteps"])
        self._shows_steps = isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm)
        self._counted = model.num_timesteps
        self._run = OwnRun(bus, model) if bus.run_name is None else None
        with self._recording_failure():
            self._due = self._gate()
            observer = Observer.of(bus)
            if observer is not None and observer.env is not self.training_env:
                observer.leave()
                observer = None
            if not is_wrapped and not self._shows_steps:
                fitting.wrap_for_now(model, bus, self.history, self._undo)
            elif not is_wrapped:
                self._observer = observer or Observer(self.training_env, bus, self.history)
                was_reset = self.locals["reset_num_timesteps"] or not model.num_timesteps
                self._observer.begin(model, was_reset)

    def _on_rollout_start(self) -> None:
        with self._recording_failure():
            self._after_update()
            # A model can only be stopped from a step, so one more is taken after a request.
            if self._iteration is None and not self.bus.stop_requested:
                self._iteration = _Iteration()
                self.bus.emit(SampleStart())

    def _on_step(self) -> bool:
        if self._observer is not None:
            with self._recording_failure():
                self._observer.step(self.locals)
        return not self.bus.stop_requested

    def _on_rollout_end(self) -> None:
        model, iteration = self.model, self._iteration
        if self.locals.get("async_eval") is not None:  # ARS stepped in other processes
            self.bus.clock.advance(model.num_timesteps - self._counted)
        self._counted = model.num_timesteps
        if self.bus.stop_requested and not self._shows_steps:  # ARS ends by its count alone
            self._undo.callback(setattr, model, "num_timesteps", model.num_timesteps)
            model.num_timesteps = max(model.num_timesteps, self._total_timesteps)
        if iteration is None:
            return
        iteration.rollouts += 1
        iteration.updating = not isinstance(model, OffPolicyAlgorithm) or (
            model.num_timesteps > model.learning_starts and model.gradient_steps != 0
        )
        if self._due() or model.num_timesteps >= self._total_timesteps:
            with self._recording_failure():
                self._end_sampling(iteration)
                if iteration.updating:
                    event = LearnOnBatch(train_batch=self._buffer(), policy=model.policy)
                    iteration.update = self.bus.emit(event)

    def _on_training_end(self) -> None:
        with self._recording_failure():
            if self._iteration is not None and self._iteration.sampling:  # it was stopped
                self._end_sampling(self._iteration)
            self._after_update()
            if self._observer is not None:
                self._observer.pause(self.model)
            self._undo.close()
        run, self._run = self._run, None
        if run is not None:
            run.end()

    def _end_sampling(self, iteration: _Iteration) -> None:
        iteration.sampling = False
        self.bus.emit(SampleEnd(samples=self._buffer()))

    def _after_update(self) -> None:
        """Read what the last update logged, before a dump clears it, and report if that is due."""
        iteration = self._iteration
        if iteration is None:
            return
        if iteration.updating:
            iteration.updating = False
            iteration.values = {
                key: value.item() if isinstance(value, np.generic) else value
                for key, value in self.logger.name_to_value.items()
                if key.startswith("train/")
            }
        if iteration.sampling:
            return
        self._iteration, result = None, iteration.values
        if iteration.update is not None:
            result = self.bus.emit(LearnEnd(metrics={**result, **iteration.update.result})).metrics
        if iteration.rollouts:
            self.bus.emit(TrainResult(result=dict(result), algorithm=self.model))

    def _buffer(self) -> Any:
        if isinstance(self.model, OffPolicyAlgorithm):
            return self.model.replay_buffer
        return getattr(self.model, "rollout_buffer", None)

    def _gate(self) -> Callable[[], bool]:
        every = self.every
        if every is None:
            every = Every(steps=1000) if isinstance(self.model, OffPolicyAlgorithm) else 1
        if isinstance(every, Every):
            return every.gate(self.bus.clock)
        rollouts, period = itertools.count(1), every
        return lambda: next(rollouts) % period == 0

    def _refuse_twin(self) -> None:
        others = fitting.callbacks_in(self.locals.get("callback"))
        if sum(isinstance(one, BusCallback) and one.bus is self.bus for one in others) > 1:
            raise ValueError("learn() has two BusCallbacks on one bus, and would count twice")

    def _check_environment(self) -> bool:
        """Refuse what would give wrong numbers, and tell whether a wrapper emits the steps."""
        bus, env = self.bus, self.training_env
        wrappers = [one for one in layers(env) if isinstance(one, BusVecEnv) and one.bus is bus]
        for wrapper in wrappers:
            if wrapper.source != "train":
                raise ValueError(
                    f"the model's environment has source {wrapper.source!r}, and the clock counts "
                    "only 'train'; wrap it with that source"
                )
            wrapper.allow_stale |= self.allow_stale
        is_wrapped = bool(wrappers) or (
            # A model puts a single environment from the gymnasium adapter in a VecEnv of its own.
            any(isinstance(h, EpisodeTracker) and h.source == "train" for h in bus.handlers)
            and Observer.of(bus) is None
            and env.env_is_wrapped(BusEnv) == [True]
        )
        if not is_wrapped and attached_pipelines(bus, "train"):
            raise ValueError(
                "a callback comes too late to run the pipeline that is on this bus, so the model "
                "would never see its output; give the model wrap(vec_env, bus, pipeline)"
            )
        allow_stale = self.allow_stale or any(wrapper.allow_stale for wrapper in wrappers)
        fitting.check_buffer(self.model, bus, allow_stale, self._undo)
        for wrapper in wrappers:
            fitting.mend_evaluations(self.locals.get("callback"), wrapper, self._undo)
        return is_wrapped

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            run, self._run = self._run, None
            if run is not None:
                run.end(error)
            raise
