"""Playing a policy on a wrapped environment, and keeping what happens as a time-major batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlbus.adapters.gymnasium import BusEnv, BusVectorEnv
from rlbus.connectors import PolicyOutput
from rlbus.connectors.spaces.layout import ARRAY_SPACES, Layout, add_row_axis
from rlbus.events import Bus, EnvStep
from rlbus.utils import trees
from rlbus.utils.arrays import to_host
from rlbus.utils.trees import copy_arrays, map_leaves, stack_rows, take_rows, with_rows
from rlbus.utils.types import Tree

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
        self._ended = np.zeros(self.slots, bool)
        self._heard: list[EnvStep] = []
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
            elif not self._autoresets and self._ended.any():
                env.reset(options=None if single else {"reset_mask": self._ended.copy()})
            obs, extras = self._obs, None
            action = policy(copy_arrays(take_rows(obs, 0) if single else obs))
            if isinstance(action, PolicyOutput):
                action, extras = action.action, dict(action.extras)
            outputs.append(_kept(add_row_axis(extras or {}) if single else extras or {}))
            self._heard.clear()
            env.step(action, extras)
            step = self._heard[0]  # same-step autoreset follows the transition with a second event
            if step.repeated is not None and (step.repeated & ~step.terminated).any():
                raise RuntimeError(
                    "an episode was truncated and the environment gave no last observation, so "
                    "the batch's next_obs is unknown; have it put that in info['final_obs']"
                )
            others = _kept((step.reward, step.terminated, step.truncated, step.first))
            rows.append((obs, copy_arrays(step.policy_action), step.obs, others))
            progress.append((clock.steps, clock.episodes))
        obs, actions, next_obs, others = zip(*rows, strict=True)
        rewards, *flags = stack_rows(others)
        obs, next_obs = _stack(self._observations, obs), _stack(self._observations, next_obs)
        columns = obs, _stack(self._actions, actions), rewards, next_obs, *flags
        batch = {**dict(zip(COLUMNS, columns, strict=True)), **self._stack_extras(outputs)}
        if callable(getattr(policy, "value", None)):
            for name, source in (("values", obs), ("next_values", next_obs)):
                if name not in batch:
                    batch[name] = self._values(policy, source, steps)
        return batch, progress

    def _hear(self, event: EnvStep) -> None:
        self._heard.append(event)
        slots = slice(None) if event.slots is None else event.slots
        self._obs = event.obs if event.slots is None else with_rows(self._obs, slots, event.obs)
        self._ended[slots] = event.terminated | event.truncated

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
            for leaf in trees.leaves(column):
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
    return np.array(to_host(leaf))


def _kept(value: Tree) -> Tree:
    return map_leaves(_copied, value, branch=trees.is_state)


def _stack(layout: Layout, steps: Sequence[Tree]) -> Tree:
    """Join each step's leaves. Those that are not arrays, such as text, go in object arrays."""
    columns = zip(*map(layout.split, steps), strict=True)
    stacked = []
    for space, column in zip(layout.leaves, columns, strict=True):
        if isinstance(space, ARRAY_SPACES):
            stacked.append(np.array([to_host(leaf) for leaf in column]))
        else:
            stacked.append(np.array([np.fromiter(leaf, object) for leaf in column]))
    return layout.join(stacked)
