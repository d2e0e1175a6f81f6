"""The bus of one RLlib algorithm in one process: its run, its clock and its end."""

import atexit
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

from rlbus.adapters.rllib import private
from rlbus.connectors import Pipeline
from rlbus.events import (
    AlgorithmEnd,
    AlgorithmEvent,
    AlgorithmInit,
    Bus,
    CheckpointLoaded,
    TrainResult,
)
from rlbus.events.bus.errors import HeldErrors
from rlbus.utils.checks import check_instance

STOP_KEY = "rlbus_stop_requests"
"""The metric in which a remote runner's requests to stop travel, each as `kind:reason`."""


class BusOwner:
    """What the callbacks of an algorithm and its local runners, or of a remote one, share."""

    def __init__(self, make_bus: Callable[[], Bus]) -> None:
        self.bus = bus = check_instance("what make_bus returns", make_bus(), Bus)
        if bus.closed:
            raise ValueError(
                "bus_callback: make_bus returned a closed bus. Stopping an algorithm closes its "
                "bus, so build a new one in each call"
            )
        if any(isinstance(one, Pipeline) and one.source == "train" for one in bus.handlers):
            raise ValueError(
                "bus_callback: a pipeline on this bus would transform nothing, since RLlib steps "
                "the environments; give as_connector(pipeline) to env_to_module_connector instead"
            )
        self.algorithm: Any = None
        self.evaluates_on_train_runner = False
        self.counts_each_step = True
        self.runners: set[Callable[[], None]] = set()  # for each, what aborts its open episodes
        self.is_over = False
        self._owns_bus = bus.run_name is None  # or the user's own `with bus.run` is around it all
        self._run: AbstractContextManager[Bus] | None = None
        self._reported = (0, 0, 0, 0)  # RLlib's counts when they were last read
        self._before_restore: tuple[int, ...] | None = None  # those counts, while one is under way
        self._old_stack_episodes = 0  # that stack keeps no total

    def begin(self, algorithm: Any) -> None:
        self.algorithm, config = algorithm, algorithm.config
        # Here RLlib counts an episode's steps only once they are in a batch, and some never are.
        self.counts_each_step = (
            config.enable_env_runner_and_connector_v2 or config.batch_mode != "complete_episodes"
        )
        private.watch(algorithm, "step", self._stepping)
        private.watch(algorithm, "cleanup", self._finishing)
        for name in private.RESTORING_METHODS:
            private.watch(algorithm, name, self._restoring)
        atexit.register(self.finish)
        self._start()

    def report(self, result: dict[str, Any], metrics_logger: Any) -> None:
        """Count the steps that the clock has yet to hear of, and emit the result."""
        if not self.algorithm.config.enable_env_runner_and_connector_v2:
            self._old_stack_episodes += result["env_runners"]["num_episodes"]
        counts = self._counts(result)
        if self.algorithm.config.num_env_runners or not self.counts_each_step:
            steps, agent_steps, episodes = (max(0, counts[i] - self._reported[i]) for i in range(3))
            self.bus.clock.advance(steps, episodes, agent_steps=agent_steps)
        for part in (result, result.get("evaluation", {})):
            stops = part.get("env_runners", {}).pop(STOP_KEY, ())
            for stop in [stops] if isinstance(stops, str) else stops:
                kind, _, reason = stop.partition(":")
                self.bus.request_stop(reason, cast(Any, kind))
        self._reported = counts
        with self._failing():
            self.bus.emit(
                TrainResult(result=result, algorithm=self.algorithm, metrics_logger=metrics_logger)
            )
        if self.bus.stop_requested:
            result["done"] = True  # what Tune stops a trial on

    def announce_restore(self) -> None:
        """Set the clock to a restored algorithm's counts, and emit `CheckpointLoaded`."""
        counts = self._reported = self._counts()
        if self._before_restore is not None:
            self._before_restore = counts
        names, clock = ("steps", "agent_steps", "episodes", "iterations"), self.bus.clock
        clock.load_state_dict({**clock.state_dict(), **dict(zip(names, counts, strict=True))})
        self.bus.emit(CheckpointLoaded(algorithm=self.algorithm))

    def leave(self, abort: Callable[[], None]) -> None:
        """A runner has stopped. Where there is no algorithm, the last one closes the bus."""
        self.runners.discard(abort)
        try:
            abort()
        finally:
            if self.algorithm is None and not self.runners:
                self.finish()

    def finish(self) -> None:
        with self._finishing():
            pass

    @contextmanager
    def _finishing(self) -> Iterator[None]:
        """Abort the open episodes, and end the run while the algorithm still works. Then close."""
        held, closes = HeldErrors(), self._owns_bus and not self.is_over
        self.is_over = True
        atexit.unregister(self.finish)
        for abort in list(self.runners):
            held.call(abort)
        held.call(self._end, None)
        with held:
            yield
        if closes:
            held.call(self.bus.close)
        held.raise_first()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        with self._failing():
            self._start()  # again, if training goes on after a failure
            yield

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        """Announce a restore that moved the counts and called no hook, once it is whole."""
        if self._before_restore is not None:  # these methods call each other
            yield
            return
        self._before_restore = self._counts()
        try:
            yield
            if self._counts() != self._before_restore:
                self.announce_restore()
        finally:
            self._before_restore = None

    def _start(self) -> None:
        if self._owns_bus and self.bus.run_name is None:
            run = self.bus.run(type(self.algorithm).__name__, self.algorithm.config.to_dict())
            with self.bus.subscribe(AlgorithmInit, self._fill_in, priority=math.inf):
                run.__enter__()
            self._run = run

    def _end(self, error: BaseException | None) -> None:
        run, self._run = self._run, None
        if run is not None and not self.bus.closed:
            with self.bus.subscribe(AlgorithmEnd, self._fill_in, priority=math.inf):
                if error is None:
                    run.__exit__(None, None, None)
                else:
                    run.__exit__(type(error), error, error.__traceback__)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(error)
            raise

    def _fill_in(self, event: AlgorithmEvent) -> None:
        event.algorithm, event.metrics_logger = self.algorithm, self.algorithm.metrics

    def _counts(self, result: Mapping[str, Any] | None = None) -> tuple[int, int, int, int]:
        """Return RLlib's lifetime steps, agent steps, episodes and iterations."""
        algorithm = self.algorithm
        if not algorithm.config.enable_env_runner_and_connector_v2:
            counters = result or algorithm.__getstate__()["counters"]
            steps = counters["num_env_steps_sampled"], counters["num_agent_steps_sampled"]
            return *steps, self._old_stack_episodes, algorithm.iteration

        def lifetime(name: str) -> int:
            count = algorithm.metrics.peek(("env_runners", f"num_{name}_lifetime"), default=0)
            return int(sum(count.values()) if isinstance(count, Mapping) else count)

        steps = lifetime("env_steps_sampled"), lifetime("agent_steps_sampled")
        return *steps, lifetime("episodes"), algorithm.iteration
