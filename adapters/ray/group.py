"""The driver's side of a group of runners: its rounds, its losses and its end."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

import numpy as np
import ray

from rlbus.adapters.copies import refuse_unshared_state
from rlbus.adapters.ray import cluster
from rlbus.adapters.ray.actors import Actors
from rlbus.adapters.ray.inbox import Inbox
from rlbus.adapters.ray.messages import Failure, Order, Reply, heard_by, pack, unpack, unsendable
from rlbus.adapters.ray.outbox import STEP_EVENTS
from rlbus.adapters.ray.runner import Recipe, Runner
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.events import Bus, EnvironmentCreated, EnvRunnersRecreated, Event, SampleEnd, SampleStart
from rlbus.utils.checks import check_count, check_function, check_instance, check_number
from rlbus.utils.types import Tree

T = TypeVar("T")
Factory = Callable[[], object] | Callable[[Runner], object]


class RunnerGroup:
    """Ray actors that each have a bus, an environment, a policy and a copy of the pipeline.

    To `bus`, the group is one vector environment with the slots of all runners in order. The
    factories run on each runner, and one that requires an argument is given the `Runner`.

    Args:
        bus: The driver's bus, which hears the runners' episodes and counts their steps.
        make_env: Builds a gymnasium environment, single or vector.
        make_policy: Builds a callable from observations to actions, or to a `PolicyOutput`. It
            may have `set_weights(weights)`, and `value(obs)` for the columns of values.
        pipeline: The driver's pipeline, which gets the pooled statistics of the runners' copies.
        num_runners: How many actors to start.
        make_handlers: Builds a handler, or a list of them, for a runner's own bus.
        seed: The source of every runner's seed. Without it, each run differs.
        step_events: `True`, or the classes of the step events to relay to the driver.
        history: How many steps back an episode's observations, actions and infos reach. `None`
            keeps them all.
        timeout: The seconds after which a runner that has not answered a call counts as lost.
        max_restarts: How often each runner may be replaced after it has died or timed out.
        start_timeout: The seconds that runners get to start, in which the cluster may grow.
            Without it they get 120, on a cluster that has room for them already.
        runner_options: Ray's actor options. A runner reserves one CPU unless they say otherwise.

    Attributes:
        num_runners: How many runners there are.
        num_envs: The slots of all runners together.
        observation_space: One slot's, as the policy sees it.
        action_space: One slot's, as the policy acts in it.

    Raises:
        TypeError: A factory or the pipeline cannot be pickled, or an argument has the wrong type.
        ValueError: A number is out of range, or `runner_options` has one that the group manages.
        RunnerError: A factory raised, the runners' spaces differ, or they could not be started.
    """

    def __init__(
        self,
        bus: Bus,
        make_env: Factory,
        make_policy: Factory,
        pipeline: Pipeline | None = None,
        *,
        num_runners: int,
        make_handlers: Factory | None = None,
        seed: int | None = None,
        step_events: bool | Iterable[type[Event]] = False,
        history: int | None = 1,
        timeout: float | None = 600.0,
        max_restarts: int = 3,
        start_timeout: float | None = None,
        runner_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_instance("bus", bus, Bus)
        if pipeline is not None:
            check_instance("pipeline", pipeline, Pipeline)
        parts: dict[str, Any] = {"make_env": make_env, "make_policy": make_policy}
        parts["make_handlers"] = list if make_handlers is None else make_handlers
        for name, factory in parts.items():
            check_function(name, factory)
        self.num_runners = check_count("num_runners", num_runners)
        history = None if history is None else check_count("history", history, 0)
        seed = None if seed is None else check_count("seed", seed, 0)
        self._actors = Actors(
            self.num_runners,
            runner_options or {},
            timeout=_seconds("timeout", timeout),
            start_timeout=_seconds("start_timeout", start_timeout),
            max_restarts=check_count("max_restarts", max_restarts, 0),
        )
        self._unwanted = _unwanted(step_events)
        self._bus, self._pipeline = bus, pipeline
        self._members = [] if pipeline is None else pipeline.connectors()
        self._replies: dict[int, Reply] = {}  # those of the round under way
        self._replaced: list[int] = []  # the runners whose loss the bus has yet to hear of
        self._weights: Any = None
        self._repeats: list[bytes] = []
        self._is_open = self._is_sampling = self._is_delivering = False
        parts["pipeline"] = None if pipeline is None else pipeline.copy()
        packed = {name: pack(part, name) for name, part in parts.items()}
        with ExitStack() as stack:
            if pipeline is not None:
                stack.enter_context(bus.add(pipeline, source="train"))
            stack.enter_context(cluster.connected())
            stack.callback(self._actors.kill)
            self._actors.start(
                Recipe(packed, np.random.SeedSequence(seed).entropy, history), self._order()
            )
            first = self._actors.descriptions[0]
            slots = [description.slots for description in self._actors.descriptions]
            self._inbox = Inbox(bus, pipeline, slots, history)
            created = EnvironmentCreated(
                observation_space=first.observation_space,
                action_space=first.action_space,
                num_envs=sum(slots),
            )
            bus.emit(created)
            if pipeline is not None:
                refuse_unshared_state(pipeline)
            self._stack = stack.pop_all()
        self._is_open = True
        self.num_envs = created.num_envs
        self.observation_space = created.policy_observation_space
        self.action_space = created.policy_action_space

    @property
    def restarts(self) -> tuple[int, ...]:
        """How often each runner has been replaced."""
        return tuple(self._actors.restarts)

    def sample(self, steps: int, weights: object = None) -> list[dict[str, Tree]]:
        """Step each runner, and return their time-major batches in order.

        Args:
            steps: How often each runner steps its environment.
            weights: Given to each `policy.set_weights` first. Without them, the last ones stay.

        Raises:
            RunnerError: A runner raised or was lost too often. Nothing of the round is counted,
                and the group closes.
            TypeError: The weights cannot be pickled, or the policy has no `set_weights`.
            ConnectorError: The pipeline's members have changed since the group was built.
            ValueError: A handler on the driver waits for step events that are not relayed.
            RuntimeError: The group is closed, or a round is under way.
        """
        self._check_open()
        self._refuse_within_round("sample")
        steps = check_count("steps", steps)
        if weights is not None and not all(one.takes_weights for one in self._actors.descriptions):
            raise TypeError("weights were given, but the policy has no set_weights method")
        self._bus.emit(SampleStart())  # first, as a schedule may write into the weights
        self._check_open()
        try:
            is_stored = weights is None or isinstance(weights, ray.ObjectRef)
            stored = weights if is_stored else ray.put(weights)
        except TypeError as error:
            raise unsendable(weights, "weights", error) from error
        order = self._order()
        self._refuse_missed_steps()
        self._weights = self._weights if stored is None else stored
        with self._closing_on_error():
            self._is_sampling = True
            try:
                batches = self._round(order, stored, steps)
            finally:
                self._is_sampling = False
        self._inbox.held.raise_first()
        self._bus.emit(SampleEnd(samples=batches))
        return batches

    def foreach(self, fn: Callable[[Runner], T], *, repeat_on_restart: bool = False) -> list[T]:
        """Call `fn(runner)` on every runner, and return the results in order.

        Args:
            fn: Takes a `Runner`. It and its result must pickle.
            repeat_on_restart: Makes every later replacement run it too, before it samples.

        Raises:
            RunnerError: `fn` raised on a runner. The group stays open.
            RuntimeError: The group is closed.
        """
        self._check_open()
        packed, order = pack(check_function("fn", fn), "fn"), self._order()
        results: dict[int, bytes | Failure] = {}
        with self._closing_on_error():
            while missing := [i for i in range(self.num_runners) if i not in results]:
                answers = self._actors.call(missing, "apply", ray.put(order), packed)
                self._replace(self._sort_out(answers, results, raising=False))
        values = []
        for index, result in sorted(results.items()):
            if isinstance(result, Failure):
                raise result.as_error(index)
            values.append(unpack(result, "the result of fn"))
        if repeat_on_restart:
            self._repeats.append(packed)
        if not self._is_sampling and not self._is_delivering:
            self._inbox.held.raise_first()
        return values

    def close(self) -> None:
        """Abort the open episodes, end the runners, and stop Ray if the group started it.

        Raises:
            RunnerError: Closing a runner's environment or handlers raised.
            RuntimeError: A round is under way.
        """
        self._refuse_within_round("close")
        self._close(in_step=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            self._close_after(error, in_step=True)

    def _round(self, order: Order, weights: Any, steps: int) -> list[dict[str, Any]]:
        everyone = range(self.num_runners)
        # Nothing is delivered until every runner has replied, and a lost one's share is redone.
        while missing := [index for index in everyone if index not in self._replies]:
            answers = self._actors.call(missing, "sample", ray.put(order), weights, steps)
            self._replace(self._sort_out(answers, self._replies, raising=True))
        replies, self._replies = self._replies, {}
        with self._delivering():
            batches = self._inbox.deliver(replies)
        self._announce()
        return batches

    def _sort_out(
        self, answers: Iterable[tuple[int, Any]], results: dict[int, Any], *, raising: bool
    ) -> dict[int, Exception]:
        """Put the answers in `results`, and return the lost runners with the cause of each."""
        lost = {}
        for index, answer in answers:
            if isinstance(answer, Exception):
                lost[index] = answer
            elif raising and isinstance(answer, Failure):
                raise answer.as_error(index)
            else:
                results[index] = answer
        return lost

    def _replace(self, lost: dict[int, Exception]) -> None:
        if lost:
            for index in lost:
                self._replies.pop(index, None)  # its episodes are about to be aborted
            self._actors.replace(lost, self._order(), self._weights, self._repeats)
            self._replaced += lost
            self._announce()

    def _announce(self) -> None:
        """Emit the losses. One that a handler's `foreach` finds waits for the delivery to end."""
        while self._replaced and not self._is_delivering:
            indices, self._replaced = sorted(set(self._replaced)), []
            with self._delivering():
                for index in indices:
                    self._inbox.abort(index)
                event = EnvRunnersRecreated(env_runner_indices=indices, env_runner_group=self)
                self._inbox.emit(event)

    def _order(self) -> Order:
        pipeline = self._pipeline
        if pipeline is not None and pipeline.connectors() != self._members:
            raise ConnectorError(
                "the pipeline was edited after the runners copied it; edit it before the group "
                "is built"
            )
        statistics = {} if pipeline is None else pipeline.get_statistics()
        training = [member.training for member in self._members]
        settings = [{n: getattr(one, n) for n in one.changed_settings} for one in self._members]
        return Order(statistics, training, heard_by(self._bus, self._unwanted), settings)

    def _refuse_missed_steps(self) -> None:
        """A handler that asks for a step class by name would go without, and never know."""
        for cls in self._unwanted:
            for entry in self._bus.signal(cls).entries_for("train"):
                # Pipelines and the stock handlers are made to work without them.
                is_stock = str(getattr(entry.fn, "__module__", "")).startswith("rlbus.")
                if not is_stock and entry.options.scope.covers(cls, "train", True, self._bus.rank):
                    raise ValueError(
                        f"{entry.name} would hear no {cls.__name__} from the runners; move it to "
                        f"make_handlers, give RunnerGroup step_events=[{cls.__name__}], or "
                        "subscribe it to another source"
                    )

    def _close(self, *, in_step: bool) -> None:
        """`in_step` says that the driver has all that the runners have done."""
        if not self._is_open:
            return
        self._is_open, self._weights, self._replies = False, None, {}
        with self._stack, self._delivering():
            answers: dict[int, Any] = {}
            try:
                answers = self._actors.finish(heard_by(self._bus, self._unwanted))
                if in_step:
                    self._inbox.deliver({i: a for i, a in answers.items() if isinstance(a, Reply)})
            finally:
                for index in range(self.num_runners):
                    self._inbox.abort(index, closing=True)
        self._inbox.held.raise_first()
        for index, answer in answers.items():
            if in_step and isinstance(answer, Failure):
                raise answer.as_error(index)

    def _close_after(self, error: BaseException, *, in_step: bool) -> None:
        try:
            self._close(in_step=in_step)
        except Exception as another:
            error.add_note(f"rlbus: closing the runners then raised {another!r}")

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._close_after(error, in_step=False)
            raise

    @contextmanager
    def _delivering(self) -> Iterator[None]:
        before, self._is_delivering = self._is_delivering, True
        try:
            yield
        finally:
            self._is_delivering = before

    def _check_open(self) -> None:
        if not self._is_open or self._bus.closed:
            raise RuntimeError("the runner group, or its bus, is closed")

    def _refuse_within_round(self, doing: str) -> None:
        if self._is_open and (self._is_sampling or self._is_delivering):
            raise RuntimeError(
                f"cannot {doing} while a round is under way; a handler can call bus.request_stop"
            )


def _seconds(name: str, value: float | None) -> float | None:
    return None if value is None else check_number(name, value, above=0)


def _unwanted(step_events: Any) -> set[type[Event]]:
    if isinstance(step_events, bool):
        return set() if step_events else set(STEP_EVENTS)
    wanted = list(step_events) if isinstance(step_events, Iterable) else [step_events]
    if not all(cls in STEP_EVENTS for cls in wanted):
        names = ", ".join(cls.__name__ for cls in STEP_EVENTS)
        raise TypeError(f"step_events must be a bool or some of {names}, found {step_events!r}")
    return set(STEP_EVENTS) - set(wanted)
