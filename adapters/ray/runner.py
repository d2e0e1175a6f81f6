"""What runs in each actor: a bus, an environment, a policy, a pipeline and handlers."""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from rlbus.adapters.gymnasium import BusEnv, wrap
from rlbus.adapters.ray.messages import Failure, Heard, Order, Reply, pack, unpack
from rlbus.adapters.ray.outbox import Outbox
from rlbus.adapters.rollout import Rollout
from rlbus.connectors import Pipeline
from rlbus.events import Bus, HandlerGroup, SampleEnd, SampleStart


class Runner:
    """One runner's parts. `foreach` passes it, as does a factory that requires an argument.

    The environment is made first, then the policy, then the handlers. Each is `None` until then.

    Attributes:
        index: Its place in the group, from 0.
        restarts: How often it has been replaced.
        seed: The seed of its first reset. It differs for each runner and after each restart.
        bus: Its own bus.
        pipeline: Its copy of the group's pipeline, or `None`.
        env: What `make_env` built, wrapped onto `bus`.
        policy: What `make_policy` built.
        handlers: A list of what `make_handlers` built.
    """

    def __init__(self, index: int, restarts: int, seed: int, pipeline: Pipeline | None) -> None:
        self.index = index
        self.restarts = restarts
        self.seed = seed
        self.bus = Bus()
        self.pipeline = pipeline
        self.env: Any = None
        self.policy: Any = None
        self.handlers: Any = None


class Recipe(NamedTuple):
    """How to build a runner. The parts are pickled apart, so that one that fails has a name."""

    parts: Mapping[str, bytes]
    entropy: Any
    history: int | None


class Description(NamedTuple):
    """What the driver must know of a runner. The spaces are one slot's, before the pipeline."""

    observation_space: Any
    action_space: Any
    slots: int
    takes_weights: bool


class RunnerActor:
    """The actor. It returns an exception as a value, so whatever Ray raises means a lost runner."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._counted = 0, 0

    def start(
        self,
        recipe: Recipe,
        index: int,
        restarts: int,
        order: Order,
        weights: Any,
        repeats: Sequence[bytes],
    ) -> Description | Failure:
        try:
            description = self._build(recipe, index, restarts)
            self._obey(order, weights)
            for packed in repeats:
                unpack(packed, "fn")(self._runner)
        except Exception as error:
            return self._fail(error)
        return description

    def sample(self, order: Order, weights: Any, steps: int) -> Reply | Failure:
        runner = self._runner
        try:
            self._obey(order, weights)
            runner.bus.emit(SampleStart())
            batch, progress = self._rollout.play(runner.policy, steps)
            runner.bus.emit(SampleEnd(samples=batch, env_runner=runner))
            return self._reply(batch, progress)
        except Exception as error:
            return self._fail(error)

    def apply(self, order: Order, packed: bytes) -> bytes | Failure:
        try:
            self._obey(order, None)
            return pack(unpack(packed, "fn")(self._runner), "the result of fn")
        except Exception as error:
            return Failure.of(error)

    def close(self, heard: Heard) -> Reply | Failure:
        try:
            self._outbox.listen_for(heard)
            self._stack.close()
            return self._reply({}, [])
        except Exception as error:
            return Failure.of(error)

    def _build(self, recipe: Recipe, index: int, restarts: int) -> Description:
        parts = {name: unpack(packed, name) for name, packed in recipe.parts.items()}
        sequence = np.random.SeedSequence(recipe.entropy, spawn_key=(index, restarts))
        # Below 2**30, as a vector environment adds to its seed and some take only an int32.
        seed, *others = (sequence.generate_state(3) >> 2).tolist()
        random.seed(others[0])
        np.random.seed(others[1])
        self._runner = runner = Runner(index, restarts, seed, parts["pipeline"])
        bus = self._stack.enter_context(runner.bus)
        self._outbox = Outbox(bus, recipe.history)
        with ExitStack() as stack:
            inner = _make(parts["make_env"], runner)
            runner.env = env = wrap(inner, bus, runner.pipeline, history=recipe.history)
            stack.enter_context(env).action_space.seed(others[1] + 1)
            self._rollout = Rollout(bus, env, seed)
            runner.policy = _make(parts["make_policy"], runner)
            if not callable(runner.policy):
                raise TypeError(f"make_policy must return a callable, found {runner.policy!r}")
            runner.handlers = _listed(_make(parts["make_handlers"], runner))
            for handler in runner.handlers:
                bus.add(handler)
            self._stack.enter_context(bus.run(f"runner-{index}", {"seed": seed}))
            self._stack.enter_context(stack.pop_all())  # so episodes abort within the run
        if isinstance(env, BusEnv):
            spaces = inner.observation_space, inner.action_space
        else:
            spaces = inner.single_observation_space, inner.single_action_space
        return Description(*spaces, self._rollout.slots, hasattr(runner.policy, "set_weights"))

    def _obey(self, order: Order, weights: Any) -> None:
        runner = self._runner
        self._outbox.listen_for(order.heard)
        if runner.pipeline is not None:
            runner.pipeline.set_statistics(order.statistics)
            members = runner.pipeline.connectors()
            for member, training in zip(members, order.training, strict=True):
                member.training = training
            for member, settings in zip(members, order.settings, strict=False):
                for name, value in settings.items():
                    setattr(member, name, value)
        if weights is not None:
            runner.policy.set_weights(weights)

    def _reply(self, batch: dict[str, Any], progress: list[tuple[int, int]]) -> Reply:
        bus, pipeline = self._runner.bus, self._runner.pipeline
        before, self._counted = self._counted, (bus.clock.steps, bus.clock.episodes)
        statistics = {} if pipeline is None else pipeline.collect_new_statistics()
        counts = np.array([before, *progress, self._counted])
        stops = bus.current_run.take_stops()  # a request is passed on once
        notes, times = self._outbox.take()
        ticks = counts[:, 0].searchsorted(times).tolist()
        return Reply(batch, counts, statistics, notes, ticks, stops)

    def _fail(self, error: Exception) -> Failure:
        """End the runner's own run as failed, so that its handlers can record why."""
        failure = Failure.of(error)
        try:
            self._stack.__exit__(type(error), error, error.__traceback__)
        except Exception as another:
            return failure._replace(text=f"{failure.text}\nThen closing it raised {another!r}")
        return failure


def _make(factory: Callable[..., Any], runner: Runner) -> Any:
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return factory(runner)
    except ValueError:  # a built-in with no signature
        pass
    return factory()


def _listed(handlers: Any) -> list[Any]:
    is_many = hasattr(handlers, "__iter__") and not isinstance(handlers, HandlerGroup | Pipeline)
    return list(handlers) if is_many else [handlers]
