"""Putting a simulator that has no gymnasium interface on a bus."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from attrs import frozen
from gymnasium import spaces

from rlbus.adapters import crossing
from rlbus.adapters.feed import Actions, ClosedOnExit, Feed
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.connectors.spaces.derived import unbounded
from rlbus.events import Bus, EnvReset, EnvStep
from rlbus.utils import arrays
from rlbus.utils.checks import check_count
from rlbus.utils.trees import (
    copy_arrays,
    count_rows,
    is_batch,
    leaves,
    rebuild,
    take_rows,
    tensor_in,
    with_rows,
)
from rlbus.utils.types import Array, Flags, Info, Space, Tree

_NO_ACTIONS = Actions(None, None, None)


@frozen(eq=False)
class StreamStep:
    """What `Stream.step` returns: values after the pipeline, in the simulator's kind of array."""

    obs: Tree
    """What the policy acts on next. A row that ended holds its next episode's first observation."""
    reward: Array
    """The rewards to learn from."""
    next_obs: Tree
    """Each transition's true next observation, for bootstrapping. If no row ended, it is `obs`."""


class Stream(ClosedOnExit):
    """Emits the step and episode events of a batched simulator, and runs a pipeline on its steps.

    The simulator resets a slot in the step that ends it. Its arrays may be NumPy's, torch's, JAX's
    or those of another Array API library, and it may reuse them. Closing the stream, as `with`
    does, aborts the open episodes and frees the source.

    >>> with Bus() as bus, Stream(bus, num_envs=2) as stream:
    ...     _ = stream.reset(np.zeros((2, 3)))
    ...     _ = stream.step(np.ones((2, 3)), [1.0, 1.0], [False, True], [False, False])
    >>> bus.clock.steps, bus.clock.episodes
    (2, 1)

    Args:
        bus: The bus that hears its events.
        pipeline: Transforms observations, rewards and actions. Make it with `keep_tensors=True`
            to leave observations on their device.
        observation_space: One slot's. By default the pipeline keeps the space that it has, or
            takes boxes with no bounds in the shapes of the first observations.
        action_space: One slot's. It is needed only by connectors that work on actions.
        num_envs: The number of slots, and so of rows in every batch.
        source: The source of its events.
        history: How many steps back episodes keep observations, actions and infos. `None` is all.
        env: What events give as `event.env`, such as the simulator.

    Raises:
        ValueError: The source has a live environment already.
        ConnectorError: The pipeline does not fit the spaces, or needs `action_space`.
    """

    observation_space: Space | None
    """One slot's observations as the policy gets them, or `None` if that is not known."""
    action_space: Space | None
    """One slot's actions as the policy gives them, or `None` if that is not known."""
    num_envs: int
    """The number of slots."""

    def __init__(
        self,
        bus: Bus,
        pipeline: Pipeline | None = None,
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        num_envs: int,
        source: str = "train",
        history: int | None = 1,
        env: object = None,
    ) -> None:
        self.num_envs = check_count("num_envs", num_envs)
        given = observation_space, action_space
        if isinstance(pipeline, Pipeline):
            observation_space, action_space = _spaces_for(pipeline, *given)
        self._feed = feed = Feed(
            bus,
            pipeline,
            env=env,
            observation_space=observation_space,
            action_space=action_space,
            num_envs=self.num_envs,
            source=source,
            history=history,
            # The last step's observations, and the slots that began again after it, with theirs.
            memory={"last": None, "began": None, "first": None},
        )
        self.observation_space = feed.observation_space
        self.action_space = None if action_space is _UNKNOWN else feed.action_space
        self._env_action_space = _UNKNOWN if action_space is None else action_space
        self._actions = _NO_ACTIONS

    def reset(self, obs: Tree, info: Info = None) -> Tree:
        """Begin an episode in every slot, and abort those that are open.

        Args:
            obs: The simulator's first observations, a row for each slot.
            info: Their infos: a dict of arrays, or a list with a dict for each slot.

        Returns:
            The observations as the policy gets them.

        Raises:
            ValueError: `obs` does not have a row for each slot.
        """
        feed = self._feed
        feed.check_open()
        raw = copy_arrays(self._whole("obs", obs))
        if (pipeline := feed.pipeline) is not None and self.observation_space is None:
            if pipeline.input_spaces is None:
                pipeline.setup(space_of_rows(raw), self._env_action_space)
            self.observation_space = pipeline.observation_space
        feed.bus.emit(EnvReset(slots=np.arange(self.num_envs), source=feed.source))
        feed.memory.update(last=raw, began=None, first=None)
        self._actions = _NO_ACTIONS
        feed.emit(start := EnvStep.start(raw, info=info, source=feed.source))
        return crossing.for_caller(start.obs, raw)

    def act(self, action: Tree, extras: Mapping[str, Tree] | None = None) -> Tree:
        """Pass the policy's actions through the pipeline, and remember them for the next `step`.

        Args:
            action: The policy's actions, a row for each slot.
            extras: Its other outputs, such as its recurrent state, for the connectors.

        Returns:
            The simulator's actions, in the kind of array that its observations are.

        Raises:
            RuntimeError: `reset` has not been called.
            ValueError: `action` does not have a row for each slot.
        """
        example = tensor_in(self._last())
        self._actions = self._feed.choose(self._whole("action", action), extras)
        return crossing.in_kind(self._actions.for_env, example)

    def step(
        self,
        obs: Tree,
        reward: Array,
        terminated: Array,
        truncated: Array,
        final_obs: Tree | None = None,
        info: Info = None,
    ) -> StreamStep:
        """Take what the simulator's step gave. Each argument has a row for each slot.

        Args:
            obs: The observations. A row that ended holds its next episode's first one.
            reward: One number a slot.
            terminated: Set where the episode reached an end of its own.
            truncated: Set where it was cut short, as by a time limit.
            final_obs: A whole batch, read on the rows that end. Without it, such an episode's last
                observation repeats the one before, and enters no statistic.
            info: A dict of arrays, or a list with a dict for each slot. On a row that ends, it
                belongs to the episode that ends.

        Raises:
            RuntimeError: `reset` has not been called.
            ValueError: An argument does not have a row for each slot. Nothing is emitted.
        """
        feed = self._feed
        self._last()
        outcome = crossing.outcome_on_host(reward, terminated, truncated)
        rewards, terminated, truncated = _checked_outcome(outcome, (self.num_envs,))
        obs, done = self._whole("obs", obs), terminated | truncated
        ended = done.nonzero()[0]
        if not ended.size:
            last = copy_arrays(obs)
        elif final_obs is None:
            last = crossing.merged(obs, self._previous(done), done, "the observation before")
        else:
            last = crossing.merged(obs, final_obs, done, "final_obs")
        step = EnvStep(
            obs=last,
            reward=rewards,
            terminated=terminated,
            truncated=truncated,
            action=self._actions.action,
            policy_action=self._actions.policy_action,
            info=info,
            repeated=done if ended.size and final_obs is None else None,
            source=feed.source,
        )
        self._actions = _NO_ACTIONS
        if ended.size:
            start = EnvStep.start(take_rows(obs, ended), ended, source=feed.source)
            feed.memory.update(last=last, began=ended, first=start.obs)
            feed.emit(step, start)
            next_obs = crossing.for_caller(step.obs, last)
            obs = with_rows(next_obs, ended, start.obs)
        else:
            feed.memory.update(last=last, began=None, first=None)
            feed.emit(step)
            obs = next_obs = crossing.for_caller(step.obs, last)
        return StreamStep(obs, crossing.rewards_for_caller(step.reward, rewards, reward), next_obs)

    def record(self, rewards: Array, terminated: Array, truncated: Array) -> None:
        """Take a whole rollout after the fact, in place of `reset` and `step`.

        It moves the clock and ends the episodes, which may span calls and hold only rewards. No
        `EnvStep` is emitted, so a pipeline has nothing to work on.

        Args:
            rewards: `(T, slots)` raw rewards, in any array library.
            terminated: `(T, slots)` flags.
            truncated: `(T, slots)` flags.

        Raises:
            RuntimeError: This stream has been used with `reset` and `step`.
            ValueError: An argument is not `(T, slots)`. Nothing changes.
        """
        self._feed.check_open()
        if self._feed.memory["last"] is not None:
            raise RuntimeError("record takes the place of reset and step, and would count twice")
        outcome = crossing.outcome_on_host(rewards, terminated, truncated)
        steps = np.shape(outcome[0])[:1]
        self._feed.tracker.record(*_checked_outcome(outcome, (*steps, self.num_envs)))

    def close(self) -> None:
        """Abort the open episodes and leave the bus."""
        self._feed.close()

    def _last(self) -> Tree:
        self._feed.check_open()
        if self._feed.memory["last"] is None:
            raise RuntimeError("no episode is running: call stream.reset(obs) first")
        return self._feed.memory["last"]

    def _previous(self, done: Flags) -> Tree:
        """Return a batch whose rows that end hold the observation from before this step."""
        memory = self._feed.memory
        if memory["began"] is not None and done[memory["began"]].any():  # episodes of one step
            return with_rows(memory["last"], memory["began"], memory["first"])
        return memory["last"]

    def _whole(self, name: str, batch: Tree) -> Tree:
        for rows in map(count_rows, leaves(batch, is_batch)):
            if rows != self.num_envs:
                raise ValueError(
                    f"{name} must have a row for each of {self.num_envs} slots, found {rows}"
                )
        return batch


def _checked_outcome(outcome: Any, shape: tuple[int, ...]) -> list[Any]:
    """Return copies of the rewards and the two kinds of flag, which must have this shape."""
    checked: list[Any] = []
    for name, values in zip(("reward", "terminated", "truncated"), outcome, strict=True):
        array = np.asarray(values)
        if array.shape != shape or array.dtype.kind not in "fiub":
            raise ValueError(
                f"{name} must be numbers of shape {shape}, found {array.dtype} of shape "
                f"{array.shape}"
            )
        checked.append(array.astype(bool) if checked else array.copy())
    return checked


# A pipeline is set up with both spaces, also when none of its members looks at actions.
_UNKNOWN = spaces.Box(-np.inf, np.inf, ())


def _spaces_for(pipeline: Pipeline, *given: Space | None) -> list[Space | None]:
    """Fill in the spaces that were not given."""
    known = pipeline.input_spaces or (None, None)
    obs, action = (old if new is None else new for new, old in zip(given, known, strict=True))
    if action is None:
        for one in pipeline.connectors():
            if one.needs_spaces and one.hears("on_env_action"):
                raise ConnectorError(f"{one.name} works on actions, so Stream needs action_space")
    return [obs, _UNKNOWN if action is None else action]


def space_of_rows(batch: Tree) -> Space:
    """Return boxes with no bounds, in the form of one row."""
    space: Space = rebuild(batch, _box_of_rows, spaces.Dict, spaces.Tuple)
    return space


def _box_of_rows(batch: Array) -> Space:
    if not arrays.is_array(batch) or arrays.dtype_of(batch).kind not in "fiub":
        raise ConnectorError(
            f"Stream needs observation_space, as it cannot tell one from {arrays.describe(batch)}"
        )
    return unbounded(tuple(batch.shape[1:]), arrays.dtype_of(batch))
