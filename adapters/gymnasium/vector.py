"""The wrapper of a vector environment."""

from itertools import zip_longest
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from rlbus.adapters import crossing
from rlbus.adapters.feed import ClosedOnExit, Feed
from rlbus.adapters.gymnasium.ale import Traffic
from rlbus.adapters.gymnasium.autoreset import TRANSLATORS
from rlbus.adapters.gymnasium.final_steps import FinalSteps
from rlbus.adapters.gymnasium.ragged import Ragged
from rlbus.connectors import Pipeline
from rlbus.events import Bus, EnvReset, EnvStep, SubEnvironmentCreated
from rlbus.events.types.infos import take_info
from rlbus.utils.arrays import to_host
from rlbus.utils.trees import copy_arrays, is_container, leaves, take_rows, tensor_in, with_rows
from rlbus.utils.types import Array, Flags, Info, Tree

Step = tuple[Tree, Array, Array, Array, Info]


class BusVectorEnv(ClosedOnExit, VectorWrapper):
    """What `wrap` returns for a vector environment.

    `autoreset_mode` is the mode that it follows. `first` tells which rows of the last `reset` or
    `step` held an episode's first observation in place of a transition: a trajectory's `first`.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        bus: Bus,
        pipeline: Pipeline | None,
        source: str,
        history: int | None,
        mode: AutoresetMode,
    ) -> None:
        super().__init__(env)
        self._traffic = Traffic(env)
        self._feed = feed = Feed(
            bus,
            pipeline,
            env=env,
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            num_envs=env.num_envs,
            source=source,
            history=history,
            # `due` and `doubtful` are the translator's. `raw` and `obs` are the last observations,
            # which a partial reset repeats for the slots that it leaves alone.
            memory={"due": None, "doubtful": None, "raw": None, "obs": None},
        )
        self._memory = feed.memory
        self._translator = TRANSLATORS[mode](feed, env, FinalSteps(env.single_observation_space))
        self._raw_obs = Ragged(env.single_observation_space, "the environment's observation")
        self._obs = Ragged(feed.observation_space, "the pipeline's observation")
        self._actions = Ragged(feed.action_space, "the action")
        self._env_actions = Ragged(env.single_action_space, "the environment's action")
        self.autoreset_mode = mode
        self.first = np.ones(self._traffic.rows, bool)
        self.single_observation_space = feed.observation_space
        self.single_action_space = feed.action_space
        if feed.observation_space is not env.single_observation_space:
            self.observation_space = batch_space(feed.observation_space, self._traffic.rows)
        if feed.action_space != env.single_action_space:
            self.action_space = batch_space(feed.action_space, self._traffic.rows)
        for index, member in enumerate(getattr(env.unwrapped, "envs", ())):
            bus.emit(SubEnvironmentCreated(env_index=index, sub_environment=member, source=source))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, Any]]:
        """Reset every slot, or those of `options["reset_mask"]`, and abort their open episodes."""
        feed, memory, traffic = self._feed, self._memory, self._traffic
        feed.check_open()
        mask = self._checked_mask(options)
        traffic.drain()
        feed.bus.emit(EnvReset(slots=mask.nonzero()[0], source=feed.source))
        # A copy of the options, as gymnasium takes the mask out of the dict that it is given.
        given, info = self.env.reset(seed=seed, options=options and dict(options))
        raw = copy_arrays(self._raw_obs.for_bus(given))
        self._translator.note_reset(mask)
        traffic.arrive(info)
        self.first = mask[: traffic.rows].copy()
        if mask.all():
            memory["due"] = np.full(self.num_envs, traffic.is_partial)
            memory["due"][traffic.slots] = False
            feed.emit(start := EnvStep.start(raw, traffic.slots, info, feed.source))
            obs = start.obs
        else:
            self._refuse_other_changes(raw, mask)
            memory["due"] &= ~mask
            slots = mask.nonzero()[0]
            taken = take_rows(raw, slots), slots, take_info(info, slots, len(mask))
            feed.emit(start := EnvStep.start(*taken, feed.source))
            obs = with_rows(memory["obs"], slots, start.obs)
        return self._hand_back(raw, obs), info

    def step(self, actions: Tree, extras: dict[str, Tree] | None = None) -> Step:
        """Step with the policy's actions. `extras` holds its other outputs, such as its state."""
        return self._receive(self.env.step(self._act(actions, extras)))

    def send(self, actions: Tree, extras: dict[str, Tree] | None = None) -> None:
        """The first half of `step`, for an environment that has `send` and `recv`."""
        self.env.send(self._act(actions, extras))  # type: ignore[attr-defined]
        self._traffic.is_waiting = True

    def recv(self) -> Step:
        """The second half of `step`."""
        if not self._traffic.is_waiting:
            raise RuntimeError("no actions are waiting for their results: call send before recv")
        return self._receive(self.env.recv())  # type: ignore[attr-defined]

    def close(self, **kwargs: Any) -> None:
        """Abort the open episodes, leave the bus, and close the environment."""
        try:
            self._feed.close()
        finally:
            self.env.close(**kwargs)

    def __del__(self) -> None:
        """Emit nothing from the garbage collector. The environment closes itself."""

    def _act(self, actions: Tree, extras: dict[str, Tree] | None) -> Tree:
        if self._memory["due"] is None:
            raise ResetNeeded("no episode is running: call reset before step")
        self._traffic.check_idle()
        given = self._actions.for_bus(actions)
        for_env, *remembered = self._translator.act(given, extras, self._traffic.slots)
        self._traffic.hold(tuple(remembered))
        if for_env is given:
            return actions
        example = tensor_in(self._memory["raw"])
        return self._env_actions.for_gymnasium(crossing.in_kind(for_env, example))

    def _receive(self, result: Step) -> Step:
        given, reward, terminated, truncated, info = result
        action, policy_action = self._traffic.arrive(info)
        raw = copy_arrays(self._raw_obs.for_bus(given))
        slots, due = self._traffic.slots, self._memory["due"]
        outcome = crossing.outcome_on_host(reward, terminated, truncated)
        step = EnvStep(
            obs=raw,
            reward=outcome[0],
            terminated=outcome[1],
            truncated=outcome[2],
            first=due.copy() if slots is None else due[slots],
            action=action,
            policy_action=policy_action,
            info=info,
            slots=slots,
            source=self._feed.source,
        )
        self.first = step.first
        obs, info = self._translator.emit(step)
        reward = crossing.rewards_for_caller(step.reward, outcome[0], reward)
        return self._hand_back(raw, obs), reward, terminated, truncated, info

    def _hand_back(self, raw: Tree, obs: Tree) -> Tree:
        """Return a copy, as the caller may write into it, and a partial reset reads this one."""
        self._memory["raw"], self._memory["obs"] = raw, obs
        return self._obs.for_gymnasium(crossing.in_kind_of(raw, copy_arrays(obs)))

    def _checked_mask(self, options: dict[str, Any] | None) -> Flags:
        """Return the slots that a reset covers."""
        mask: Flags = to_host((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        is_flags = isinstance(mask, np.ndarray) and mask.dtype == bool
        if not is_flags or mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(
                f"reset_mask must be a bool array of shape ({self.num_envs},) with at least one "
                f"slot set, found {mask!r}"
            )
        if not mask.all():
            if self._traffic.is_partial:
                raise ValueError("a partial reset needs batch_size to equal num_envs")
            if self._memory["due"] is None:
                raise ResetNeeded("the first reset must cover every slot")
            self._traffic.check_idle()
        return mask

    def _refuse_other_changes(self, raw: Tree, mask: Flags) -> None:
        others = (~mask).nonzero()[0]
        before, after = take_rows(self._memory["raw"], others), take_rows(raw, others)
        for pair in zip_longest(leaves(before, is_container), leaves(after, is_container)):
            old, new = map(to_host, pair)
            if not np.array_equal(old, new, equal_nan=np.asarray(old).dtype.kind == "f"):
                self._memory["due"] = None  # where the episodes stand is no longer known
                raise RuntimeError(
                    f"{type(self.env.unwrapped).__name__} changed slots outside reset_mask, so it "
                    "has no partial reset; reset every slot, or build it with "
                    "vectorization_mode='sync'"
                )
