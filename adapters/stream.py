"""The core of every adapter, and the one place that knows when a simulator resets."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
from attrs import define, field
from gymnasium.vector import AutoresetMode

from rlbus import kernels
from rlbus.adapters import crossing
from rlbus.adapters.feed import ClosedOnExit, Feed
from rlbus.adapters.latest import Latest, Pending
from rlbus.adapters.spaces import UNKNOWN, space_of_rows, spaces_for
from rlbus.connectors import Pipeline
from rlbus.connectors.spaces.gymnax import as_gymnasium
from rlbus.events import Bus, EnvReset, EnvStep, EpisodeCreated, EpisodeTracker
from rlbus.events.types.infos import take_info
from rlbus.utils import arrays
from rlbus.utils.checks import check_choice, check_count
from rlbus.utils.trees import copy_arrays, is_mapping, map_leaves, take_rows, tensor_in, with_rows
from rlbus.utils.types import Array, Flags, Info, Slots, Space, State, Tree

Autoreset = Literal["same_step", "next_step", "disabled"]


def autoreset_named(name: Any, argument: str = "autoreset") -> AutoresetMode:
    """Read a mode in any of its spellings."""
    for mode in AutoresetMode:
        if name in (mode, mode.value, mode.name, mode.name.lower()):
            return mode
    valid = [mode.name.lower() for mode in AutoresetMode]
    raise ValueError(f"{argument} must be one of {valid}, found {name!r}")


@define(eq=False)
class StreamStep:
    """What `Stream.step` returns: values after the pipeline, in the simulator's kind of array."""

    obs: Tree
    """What the policy acts on next. Under `"same_step"`, a row that ended holds a first one."""
    reward: Array
    """The rewards to learn from."""
    first: Flags
    """The rows that only began an episode, and are no transition."""
    _next_obs: Tree = field(repr=False)

    @property
    def next_obs(self) -> Tree:
        """Each transition's true next observation, for bootstrapping. If no row ended, it is `obs`.

        With no `final_obs`, a row that terminated repeats the observation before.

        Raises:
            RuntimeError: A row was truncated, and the step had no `final_obs`.
        """
        if self._next_obs is None:
            raise RuntimeError(
                "an episode was truncated and the step had no final_obs, so the observation to "
                "bootstrap from is unknown; give stream.step the last observations as final_obs"
            )
        return self._next_obs


class Stream(ClosedOnExit):
    """Emits the step and episode events of a batched simulator, and runs a pipeline on its steps.

    Its arrays may be NumPy's, torch's, JAX's or those of another Array API library, and it may
    reuse them. Tensors stay on their device, unless the pipeline has `keep_tensors=False` or, by
    default, a connector of your own. Closing the stream, as `with` does, aborts the open episodes
    and frees the source.

    >>> with Bus() as bus, Stream(bus, num_envs=2) as stream:
    ...     _ = stream.reset(np.zeros((2, 3)))
    ...     _ = stream.step(np.ones((2, 3)), [1.0, 1.0], [False, True], [False, False])
    >>> bus.clock.steps, bus.clock.episodes
    (2, 1)

    A batch has a row for each slot. With `slots=`, its rows are those slots alone, in that order,
    as an asynchronous pool gives them.

    Args:
        bus: The bus that hears its events.
        pipeline: Transforms observations, rewards and actions.
        observation_space: One slot's. By default the pipeline keeps the space that it has, or
            takes boxes with no bounds in the shapes of the first observations.
        action_space: One slot's. It is needed only by connectors that work on actions.
        num_envs: The number of slots.
        autoreset: When a slot that has ended begins again. Under `"same_step"`, the row that ends
            holds the next episode's first observation. Under `"next_step"`, the slot's next row
            does, and its action and reward are dropped. Under `"disabled"`, you call `reset`.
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
    autoreset: AutoresetMode
    """When a slot begins again."""
    doubts_autoreset: bool
    """Set it if the mode may be wrong. A reward on a row that only resets is then an error."""
    due: Flags | None
    """The slots that have no episode open, or `None` before the first reset. Do not edit it."""
    is_raw: bool
    """Whether the last `reset` or `step` returned the simulator's observations as they were."""
    tracker: EpisodeTracker
    """What turns its steps into episodes."""
    leaving: ExitStack
    """For an adapter's own undoing. Its callbacks run as the stream closes."""
    memory: dict[str, Any]
    """For an adapter's own values, which a checkpoint restores along with the open episodes."""

    def __init__(
        self,
        bus: Bus,
        pipeline: Pipeline | None = None,
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        num_envs: int,
        autoreset: Autoreset | AutoresetMode = "same_step",
        source: str = "train",
        history: int | None = 1,
        env: object = None,
    ) -> None:
        self.num_envs = check_count("num_envs", num_envs)
        self.autoreset, self.doubts_autoreset = autoreset_named(autoreset), False
        self._is_same_step = self.autoreset is AutoresetMode.SAME_STEP
        self._is_next_step = self.autoreset is AutoresetMode.NEXT_STEP
        self.due, self.is_raw, self.memory = None, True, {}
        self._resetting: Flags | None = None  # the slots whose `EnvReset` has been emitted
        self._due_in_record: Flags | None = None
        self._observed = Latest(self.num_envs)
        self._actions = Pending(self.num_envs)
        self._has_met = False
        self._example: Array = None  # of the observations, if they are tensors
        observation_space, action_space = map(as_gymnasium, (observation_space, action_space))
        if isinstance(pipeline, Pipeline):
            observation_space, action_space = spaces_for(pipeline, observation_space, action_space)
        self._feed = feed = Feed(
            bus,
            pipeline,
            env=env,
            observation_space=observation_space,
            action_space=action_space,
            num_envs=self.num_envs,
            source=source,
            history=history,
            remember=self._remember,
            recall=self._recall,
        )
        self.tracker, self.leaving = feed.tracker, feed.leaving
        self.observation_space = feed.observation_space
        self.action_space = None if action_space is UNKNOWN else feed.action_space
        self._env_action_space = UNKNOWN if action_space is None else action_space

    @property
    def raw_obs(self) -> Tree:
        """A copy of each slot's latest observation, as the simulator gave it."""
        return copy_arrays(self._observed.whole())

    def expect_reset(self, slots: Array = None) -> None:
        """Say that these slots, by default all, are about to be reset. Their episodes are aborted.

        Call it if handlers should hear of a reset before it happens, or if some of the first
        observations will come through `step`, as they do from an asynchronous pool.
        """
        self._feed.check_open()
        chosen = np.arange(self.num_envs) if slots is None else self._checked(slots)
        self.due = self._with(self.due, chosen, True, default=True)
        self._resetting = self._with(self._resetting, chosen, True, default=False)
        self._feed.bus.emit(EnvReset(slots=chosen, source=self._feed.source))

    def reset(self, obs: Tree, info: Info = None, *, slots: Array = None) -> Tree:
        """Begin an episode in every slot, or in `slots`, and abort those that are open there.

        Args:
            obs: The simulator's first observations.
            info: Their infos: a dict of arrays, or a list with a dict for each row.
            slots: The slot of each row.

        Returns:
            Those rows, as the policy gets them.

        Raises:
            ValueError: `obs` does not have a row for each slot.
        """
        feed = self._feed
        feed.check_open()
        slots = None if slots is None else self._checked(slots)
        chosen = np.arange(self.num_envs) if slots is None else slots
        raw = copy_arrays(crossing.checked_rows("obs", obs, len(chosen)))
        self._meet(raw)
        untold = chosen if self._resetting is None else chosen[~self._resetting[chosen]]
        if untold.size:
            self.expect_reset(untold)
        self._began(chosen)
        self.due = self._with(self.due, chosen, False, default=True)
        self._observed.put(raw, slots)
        self._actions.forget(slots)
        feed.emit(start := EnvStep.start(raw, slots, info, feed.source))
        self.is_raw = start.obs is raw
        return crossing.for_caller(start.obs, raw)

    def act(
        self, action: Tree, extras: Mapping[str, Tree] | None = None, *, slots: Array = None
    ) -> Tree:
        """Pass the policy's actions through the pipeline, and remember them for `step`.

        Args:
            action: The policy's actions.
            extras: Its other outputs, such as its recurrent state, for the connectors.
            slots: The slot of each row.

        Returns:
            The simulator's actions, in the kind of array that its observations are.

        Raises:
            RuntimeError: `reset` has not been called.
            ValueError: `action` does not have a row for each slot.
        """
        feed, due = self._feed, self._running()
        if slots is not None:
            slots = self._checked(slots)
            due = due[slots]
        crossing.checked_rows("action", action, len(due))
        has_resets = kernels.any_set(due)
        if has_resets and not self._is_next_step:
            self._refuse_ended(due, slots)
        for_env, sent, chosen = feed.choose(action, extras, slots)
        self._actions.keep(sent, chosen, slots)
        if has_resets and self._is_next_step:
            bus, source = feed.bus, feed.source
            # The tracker always hears `EnvReset`, but for ended slots it only creates episodes.
            if bus.count_handlers(EnvReset, source) > 1 or bus.hears(EpisodeCreated, source):
                bus.emit(EnvReset(slots=_slots_of(due.nonzero()[0], slots), source=source))
        return crossing.in_kind(for_env, self._example)

    def step(
        self,
        obs: Tree,
        reward: Array,
        terminated: Array,
        truncated: Array,
        final_obs: Tree | None = None,
        info: Info = None,
        *,
        slots: Array = None,
        first_info: Info = None,
        action: Tree = None,
        policy_action: Tree = None,
    ) -> StreamStep:
        """Take what the simulator's step gave. Each argument has the same rows.

        Args:
            obs: The observations.
            reward: One number a row.
            terminated: Set where the episode reached an end of its own.
            truncated: Set where it was cut short, as by a time limit.
            final_obs: Under `"same_step"`, the last observations, read on the rows that end.
                Without it, an episode's last one repeats the one before, and enters no statistic.
            info: A dict of arrays, or a list with a dict for each row. On a row that ends, it
                belongs to the episode that ends.
            slots: The slot of each row.
            first_info: Under `"same_step"`, the next episodes' infos, read on the rows that end.
            action: What the simulator was given, in a loop that cannot call `act`.
            policy_action: What the policy gave in such a loop, if that differs.

        Raises:
            RuntimeError: A slot needs `reset`, or the step belies `autoreset`. Nothing is emitted.
            ValueError: An argument does not have a row for each slot. Nothing is emitted.
        """
        feed, first = self._feed, self._running()
        if slots is not None:
            slots = self._checked(slots)
            first = first[slots]
        given, terminated, truncated = crossing.outcome(reward, terminated, truncated, first.shape)
        crossing.checked_rows("obs", obs, len(first))
        done, rewards = terminated | truncated, given
        if kernels.any_set(first):
            rewards = self._first_rows(given, done, first, slots)
        restarts = self._is_same_step and kernels.any_set(done)
        if restarts:
            last = self._last_observations(obs, final_obs, done, slots)
        elif final_obs is not None and kernels.any_set(done):
            raise self._belied("an episode ended with a final_obs")
        else:
            last = copy_arrays(obs)
        if not self._has_met:  # a checkpoint has stood in for `reset`
            self._meet(last)
        sent, chosen = self._actions.take(slots, first)
        if action is not None:
            sent = copy_arrays(crossing.checked_rows("action", action, len(first)))
            chosen = sent if policy_action is None else copy_arrays(policy_action)
        step = EnvStep(
            obs=last,
            reward=rewards,
            terminated=terminated,
            truncated=truncated,
            first=first,
            action=sent,
            policy_action=chosen,
            info=info,
            slots=slots,
            repeated=done if restarts and final_obs is None else None,
            source=feed.source,
        )
        due = np.zeros(len(done), bool) if self._is_same_step else done
        self.due = due if slots is None else self._with(self.due, slots, due, default=True)
        if self._resetting is not None:
            self._began(_slots_of(first.nonzero()[0], slots))
        self._observed.put(last, slots)
        if restarts:
            ended = done.nonzero()[0]
            taken = take_rows(obs, ended), _slots_of(ended, slots)
            start = EnvStep.start(*taken, take_info(first_info, ended, len(done)), feed.source)
            self._observed.put(start.obs, start.slots)
            feed.emit(step, start)
            next_obs = crossing.for_caller(step.obs, last)
            obs = with_rows(next_obs, ended, start.obs)
            self.is_raw = step.obs is last and start.obs is start.raw_obs
            if final_obs is None and kernels.any_set(truncated & ~terminated):
                next_obs = None
        else:
            feed.emit(step)
            obs = next_obs = crossing.for_caller(step.obs, last)
            self.is_raw = step.obs is last
        reward = crossing.rewards_for_caller(step.reward, given, reward)
        return StreamStep(obs, reward, first, next_obs)

    def record(
        self,
        rewards: Array,
        terminated: Array,
        truncated: Array,
        info: Info = None,
        time_axis: int = 0,
        *,
        slots: Array = None,
    ) -> None:
        """Take a whole rollout after the fact, in place of `reset` and `step`.

        It moves the clock and ends the episodes, which may span calls and hold only rewards. No
        `EnvStep` is emitted, so a pipeline has nothing to work on. Under `"next_step"`, the row
        after an ending is a reset, and is not counted.

        Args:
            rewards: `(T, slots)` raw rewards, in any array library.
            terminated: `(T, slots)` flags.
            truncated: `(T, slots)` flags.
            info: A dict of `(T, slots)` columns, for `FromInfo`.
            time_axis: With 1, each of those is `(slots, T)`.
            slots: The slots that the rollout is of.

        Raises:
            RuntimeError: This stream has been used with `reset` and `step`, or the rollout belies
                `autoreset`.
            ValueError: An argument has another shape. Nothing changes.
        """
        self._feed.check_open()
        if self.due is not None:
            raise RuntimeError("record takes the place of reset and step, and would count twice")
        check_choice("time_axis", time_axis, (0, 1))
        chosen = np.arange(self.num_envs) if slots is None else self._checked(slots)
        steps = np.shape(rewards)[time_axis : time_axis + 1]
        shape = (len(chosen), *steps) if time_axis else (*steps, len(chosen))
        columns = crossing.outcome(rewards, terminated, truncated, shape)
        if time_axis:
            columns = columns[0].T, columns[1].T, columns[2].T
            info = None if info is None else map_leaves(_time_first, info, branch=is_mapping)
        first, due = None, self._due_in_record
        if self._is_next_step:
            done = columns[1] | columns[2]
            flags = np.vstack([np.zeros(len(chosen), bool) if due is None else due[chosen], done])
            first, due = flags[:-1], self._with(due, chosen, flags[-1], default=False)
            if (first & done).any():
                raise self._belied("a row that should only reset ended an episode")
        self.tracker.record(
            *columns, first=first, info=info, slots=None if slots is None else chosen
        )
        self._due_in_record = due

    def close(self) -> None:
        """Abort the open episodes and leave the bus."""
        self._feed.close()

    def _running(self) -> Flags:
        if self.due is None or self._feed.bound_bus is None:
            self._feed.check_open()
            raise RuntimeError("no episode is running: call stream.reset(obs) first")
        return self.due

    def _checked(self, slots: Array) -> Slots:
        checked: Slots = EnvReset(slots=slots).slots
        if not checked.size or checked.max() >= self.num_envs:
            raise ValueError(f"slots must be some of 0 to {self.num_envs - 1}, found {slots!r}")
        return checked

    def _with(self, flags: Flags | None, slots: Slots, values: Any, *, default: bool) -> Flags:
        """Return new flags, since events hold the old ones."""
        flags = np.full(self.num_envs, default) if flags is None else flags.copy()
        flags[slots] = values
        return flags

    def _meet(self, raw: Tree) -> None:
        """Learn from the first observations what they are."""
        pipeline = self._feed.pipeline
        if pipeline is not None and self.observation_space is None:
            if pipeline.input_spaces is None:
                pipeline.setup(space_of_rows(raw), self._env_action_space)
            self.observation_space = pipeline.observation_space
        self._has_met, self._example = True, tensor_in(raw)
        if crossing.is_all_tensors(raw):
            self._feed.expect_tensors()

    def _began(self, slots: Slots) -> None:
        resetting = self._with(self._resetting, slots, False, default=False)
        self._resetting = resetting if kernels.any_set(resetting) else None

    def _refuse_ended(self, due: Flags, slots: Slots | None) -> None:
        waiting = _slots_of(due.nonzero()[0], slots)
        if self._resetting is not None:
            waiting = waiting[~self._resetting[waiting]]
        if waiting.size:
            raise RuntimeError(
                f"slots {waiting.tolist()} have no episode open: call stream.reset(obs, slots=...)"
            )

    def _first_rows(self, rewards: Array, done: Flags, first: Flags, slots: Slots | None) -> Array:
        """Check the rows that only begin an episode, and return the rewards with 0 there."""
        if not self._is_next_step:
            self._refuse_ended(first, slots)
        if kernels.any_set(done & first):
            raise self._belied("a row that should only reset ended an episode")
        cleared = kernels.clear_rows(rewards, first)
        if cleared is not rewards and self.doubts_autoreset:
            raise self._belied("a row that should only reset has a reward")
        return cleared

    def _belied(self, evidence: str) -> RuntimeError:
        return RuntimeError(
            f"the autoreset mode is {self.autoreset.name.lower()!r}, but {evidence}; give wrap the "
            "right autoreset_mode, or Stream the right autoreset"
        )

    def _last_observations(
        self, obs: Tree, final_obs: Tree | None, done: Flags, slots: Slots | None
    ) -> Tree:
        if final_obs is not None:
            return crossing.merged(obs, final_obs, done, "final_obs")
        before = self._observed.whole()
        before = before if slots is None else take_rows(before, slots)
        return crossing.merged(obs, before, done, "the observation before")

    def _remember(self) -> State:
        return {
            "due": self.due,
            "due_in_record": self._due_in_record,
            "raw": self._observed.whole(),
            "adapter": self.memory,
        }

    def _recall(self, state: State) -> None:
        if self.memory.keys() - state["adapter"].keys():
            raise ValueError("expected the per-slot state of this kind of wrapper, found another's")
        self.due, self.memory, self._resetting = state["due"], state["adapter"], None
        self._due_in_record = state["due_in_record"]
        self._observed.put(state["raw"])
        self._example = tensor_in(state["raw"])


def _slots_of(rows: Slots, slots: Slots | None) -> Slots:
    return rows if slots is None else slots[rows]


def _time_first(column: Array) -> Array:
    return np.swapaxes(np.asarray(arrays.to_host(column)), 0, 1)
