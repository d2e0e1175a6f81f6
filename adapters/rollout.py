"""Playing a policy on a wrapped environment, and keeping what happens as a time-major batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlbus.adapters.gymnasium import BusEnv, BusVectorEnv
from rlbus.connectors import PolicyOutput
from rlbus.connectors.spaces.layout import (
    ARRAY_SPACES,
    Layout,
    add_row_axis,
    is_list_of_arrays,
    to_numpy,
)
from rlbus.events import Bus, EnvStep
from rlbus.utils.trees import copy_arrays, leaves, map_leaves, stack_rows, take_rows, with_rows

COLUMNS = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated", "first")


class Rollout:
    """Reads the step events, in which every autoreset mode has one form."""

    def __init__(self, bus: Bus, env: BusEnv | BusVectorEnv, seed: int) -> None:
        self._env, self._seed = env, seed
        self._single = isinstance(env, BusEnv)
        if isinstance(env, BusEnv):
            self.slots, self._autoresets = 1, False
            spaces = env.observation_space, env.action_space
        else:
            self.slots = env.num_envs
            self._autoresets = env.autoreset_mode is not AutoresetMode.DISABLED
            spaces = env.single_observation_space, env.single_action_space
            if len(env.first) != env.num_envs:
                raise ValueError(
                    f"a time-major batch needs all {env.num_envs} environments in every step, "
                    f"found batch_size={len(env.first)}"
                )
        self._observations = Layout(spaces[0], "the observation")
        self._actions = Layout(spaces[1], "the policy's action")
        self._obs: Any = None
        self._ended: Any = None
        self._step: EnvStep | None = None
        self._clock = bus.clock
        bus.subscribe(EnvStep, self._hear, priority=-math.inf, source="train")

    def play(self, policy: Any, steps: int) -> tuple[dict[str, Any], list[tuple[int, int]]]:
        """Return the batch, and the clock's steps and episodes before it and after each step."""
        env, clock, single = self._env, self._clock, self._single
        rows, outputs, progress = [], [], [(clock.steps, clock.episodes)]
        for _ in range(steps):
            # Resets wait until they are needed, so that a round holds the observations it counted.
            if self._obs is None:
                env.reset(seed=self._seed)
            elif not self._autoresets and 1 in self._ended.tobytes():
                env.reset(options=None if single else {"reset_mask": self._ended})
            obs, extras = self._obs, None
            action = policy(copy_arrays(take_rows(obs, 0) if single else obs))
            if isinstance(action, PolicyOutput):
                action, extras = action.action, dict(action.extras)
            outputs.append(_kept(add_row_axis(extras) if single else extras) if extras else {})
            self._step = None
            env.step(action, extras)
            rows.append((obs, *self._transition()))
            progress.append((clock.steps, clock.episodes))
        obs, actions, rewards, next_obs, *flags = zip(*rows, strict=True)
        columns = (
            _stack(self._observations, [self._observations.split(one) for one in obs]),
            _stack(self._actions, actions),
            np.array(rewards),
            _stack(self._observations, [self._observations.split(one) for one in next_obs]),
            *(np.frombuffer(b"".join(one), bool).reshape(steps, -1).copy() for one in flags),
        )
        batch = {**dict(zip(COLUMNS, columns, strict=True)), **self._stack_extras(outputs)}
        if callable(getattr(policy, "value", None)):
            for name, source in (("values", "obs"), ("next_values", "next_obs")):
                if name not in batch:
                    batch[name] = self._values(policy, batch[source], steps)
        return batch, progress

    def _hear(self, event: EnvStep) -> None:
        if self._step is None:  # same-step autoreset follows the transition with a second event
            self._step = event
        self._obs = (
            event.obs if event.slots is None else with_rows(self._obs, event.slots, event.obs)
        )
        if not self._autoresets:
            ended = event.terminated | event.truncated
            self._ended = (
                ended if event.slots is None else with_rows(self._ended, event.slots, ended)
            )

    def _transition(self) -> tuple[Any, ...]:
        """Return the step's columns, with copies of those whose buffers may be used again."""
        step = self._step
        assert step is not None
        actions = list(map(_copied, self._actions.split(step.policy_action)))
        flags = step.terminated.tobytes(), step.truncated.tobytes(), step.first.tobytes()
        return actions, step.reward.copy(), step.obs, *flags

    def _stack_extras(self, outputs: list[dict[str, Any]]) -> dict[str, Any]:
        names = outputs[0].keys()
        if taken := [name for name in names if name in COLUMNS]:
            raise ValueError(f"the policy's extras {taken} would replace the batch's own columns")
        for step, extras in enumerate(outputs):
            if extras.keys() != names:
                raise ValueError(
                    f"the policy's extras were {list(names)}, and {list(extras)} at step {step}"
                )
        columns: dict[str, Any] = stack_rows(outputs)
        for name, column in columns.items():
            for leaf in leaves(column):
                if leaf.shape[1:2] != (self.slots,):
                    raise ValueError(
                        f"the policy's extra {name!r} must have a row for each of "
                        f"{self.slots} slots, found shape {leaf.shape[1:]}"
                    )
        return columns

    def _values(self, policy: Any, obs: Any, steps: int) -> Any:
        rows = steps * self.slots
        flat = map_leaves(lambda leaf: leaf.reshape(rows, *leaf.shape[2:]).copy(), obs)
        values = _copied(policy.value(flat))
        if values.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"policy.value must give one number for each of {rows} observations, "
                f"found shape {values.shape}"
            )
        return values.reshape(steps, self.slots)


def _copied(leaf: Any) -> Any:
    return leaf.copy() if type(leaf) is np.ndarray else np.array(to_numpy(leaf))


def _kept(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _kept(sub) for key, sub in value.items()}
    if isinstance(value, tuple) or is_list_of_arrays(value):
        return tuple(map(_kept, value))
    return _copied(value)


def _stack(layout: Layout, steps: Sequence[list[Any]]) -> Any:
    """Join each step's leaves. Those that are not arrays, such as text, go in object arrays."""
    stacked = []
    for space, column in zip(layout.leaves, zip(*steps, strict=True), strict=True):
        if isinstance(space, ARRAY_SPACES):
            stacked.append(np.array(column))
            continue
        objects = np.empty((len(column), len(column[0])), object)
        for step, slot in np.ndindex(objects.shape):
            objects[step, slot] = column[step][slot]
        stacked.append(objects)
    return layout.join(stacked)
