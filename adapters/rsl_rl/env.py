"""An rsl_rl `VecEnv` whose steps go through a bus and a pipeline."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from gymnasium import spaces
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from rlbus.adapters.feed import ClosedOnExit
from rlbus.adapters.spaces import space_of_rows
from rlbus.adapters.stream import Stream
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.events import Bus, CheckpointLoaded, Priority
from rlbus.utils import arrays
from rlbus.utils.checks import check_instance
from rlbus.utils.trees import map_leaves
from rlbus.utils.types import Space, Tree

_WRAPPED: "WeakValueDictionary[int, BusVecEnv]" = WeakValueDictionary()  # by the inner one's id
_NO_INFO = ("episode", "log", "final_obs", "images")


def wrap(
    env: VecEnv,
    bus: Bus,
    pipeline: Pipeline | None = None,
    *,
    action_space: Space | None = None,
    source: str = "train",
    history: int | None = 1,
) -> "BusVecEnv":
    """Put an rsl_rl environment on the bus. Give the result to the runner.

    Args:
        env: A `VecEnv`. Its present observations are the first of its episodes.
        bus: The bus that hears its steps and episodes.
        pipeline: Transforms its observations, rewards and actions. To it, an observation is a
            dict of the observation groups, and it must give such a dict.
        action_space: One environment's, for connectors that need its bounds. By default they are
            those of `env.action_space`, batched or not, or else those that the pipeline has.
        source: The source of its events.
        history: How many steps back an episode's observations, actions and infos reach. `None`
            keeps them all.

    Raises:
        TypeError: `env` is no `VecEnv`, or its observations are no `TensorDict`.
        ValueError: `env` is on a bus already, or the pipeline needs the actions' bounds and they
            differ between its environments.
        ConnectorError: The pipeline does not fit the observations, or joins the groups into one.
    """
    return BusVecEnv(env, bus, pipeline, action_space=action_space, source=source, history=history)


class BusVecEnv(ClosedOnExit, VecEnv):  # type: ignore[misc]
    """What `wrap` returns. Attributes that it lacks are those of the environment inside."""

    env: VecEnv
    """The environment inside."""
    bus: Bus
    """The bus that it is on."""
    pipeline: Pipeline | None
    """The pipeline that its steps go through."""

    def __init__(
        self,
        env: VecEnv,
        bus: Bus,
        pipeline: Pipeline | None = None,
        *,
        action_space: Space | None = None,
        source: str = "train",
        history: int | None = 1,
    ) -> None:
        self.env, self.bus, self.pipeline = check_instance("env", env, VecEnv), bus, pipeline
        if isinstance(env, BusVecEnv) or id(env) in _WRAPPED:
            raise ValueError(
                "this environment is on a bus already, and a second user would break into its "
                "episodes; build another one, for Evaluate in each call of make_env"
            )
        groups = _groups(check_instance("get_observations()", env.get_observations(), TensorDict))
        if action_space is None:
            action_space = _action_space_of(env, pipeline)
        self._raw: Tree = None
        self._obs: TensorDict | None = None
        self._has_stepped = False
        self._logged: dict[str, tuple[Any, int]] = {}  # each key's sum, and its number of values
        with ExitStack() as stack:
            stream = Stream(
                bus,
                pipeline,
                observation_space=space_of_rows(groups),
                action_space=action_space,
                num_envs=env.num_envs,
                source=source,
                history=history,
                env=env,
            )
            self._stream = stack.enter_context(stream)
            if not isinstance(stream.observation_space, spaces.Dict):
                raise ConnectorError(
                    "rsl_rl needs observation groups, and this pipeline gives "
                    f"{stream.observation_space}; keep the keys, as Flatten(per_key=True) does"
                )
            stack.enter_context(bus.subscribe(CheckpointLoaded, self._restored, Priority.CONNECT))
            _WRAPPED[id(env)] = self
            stack.callback(_WRAPPED.pop, id(env), None)
            self._stack = stack.pop_all()

    @property
    def episode_length_buf(self) -> torch.Tensor:
        """The environment's own, which the runner may set to stagger the first episodes.

        An episode that is staggered is a piece of one. It is aborted when it ends, and not scored.
        """
        lengths: torch.Tensor = self.env.episode_length_buf
        return lengths

    @episode_length_buf.setter
    def episode_length_buf(self, lengths: torch.Tensor) -> None:
        self.env.episode_length_buf = lengths
        if self._has_stepped:
            self._stream.tracker.mark_pieces()
        else:
            self._obs = None  # they may show the time

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.env, name)

    def get_observations(self) -> TensorDict:
        """Return the policy's present observations. Asking again counts nothing again."""
        if self._obs is None:
            self._raw = _groups(self.env.get_observations())
            self._obs = self._as_groups(self._stream.reset(self._raw))
            if (ages := getattr(self.env, "episode_length_buf", None)) is not None:
                self._stream.tracker.mark_pieces(np.flatnonzero(ages.tolist()))
        return self._obs

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        """Reset an environment that has `reset`, and abort the open episodes.

        Returns:
            The policy's first observations, and no extras.
        """
        self.env.reset()
        self._obs = None
        return self.get_observations(), {}

    def step(
        self, actions: torch.Tensor, extras: dict[str, Any] | None = None
    ) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
        """Step every environment. An episode is truncated where `time_outs` says so.

        Args:
            actions: The policy's, a row for each environment.
            extras: The policy's other outputs, for connectors such as `StateBuffer`.

        Returns:
            The observations and rewards after the pipeline, the environment's `dones`, and its
            extras, in which `final_obs` has gone through the pipeline too. Groups that
            `final_obs` lacks, as no network reads them, repeat the step before.
        """
        self.get_observations()
        obs, rewards, dones, given = self.env.step(self._stream.act(actions.detach(), extras))
        terminated, truncated = endings(dones, given)
        final_obs = given.get("final_obs")
        before, self._raw, self._has_stepped = self._raw, _groups(obs), True
        self._add_logged(given.get("episode", given.get("log", {})))
        step = self._stream.step(
            self._raw,
            rewards.reshape(-1),
            terminated,
            truncated,
            final_obs=None if final_obs is None else {**before, **_groups(final_obs)},
            info=self._columns({key: given[key] for key in given if key not in _NO_INFO}),
        )
        self._obs = self._as_groups(step.obs)
        if final_obs is not None:
            given = {**given, "final_obs": self._as_groups(step.next_obs)}
        return self._obs, step.reward.reshape(rewards.shape), dones, given

    def take_logged(self) -> dict[str, float]:
        """Return the means of what `extras["log"]` has held since the last call."""
        logged, self._logged = self._logged, {}
        return {key: float(total) / count for key, (total, count) in logged.items() if count}

    def close(self) -> None:
        """Abort the open episodes, leave the bus, and close the environment if it has `close`."""
        try:
            self._stack.close()
        finally:
            if hasattr(self.env, "close"):
                self.env.close()

    def _restored(self, event: CheckpointLoaded) -> None:
        # A runner asks for the first observations as it is built, which is before any restore.
        if not self._has_stepped:
            self._obs = None

    def _as_groups(self, obs: Tree) -> TensorDict:
        return TensorDict(obs, batch_size=[self.env.num_envs])

    def _columns(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors that have a row for each environment, at any depth."""
        found: dict[str, Any] = {}
        for key, value in extras.items():
            if isinstance(value, dict | TensorDict) and (inner := self._columns(value)):
                found[key] = inner
            elif isinstance(value, torch.Tensor) and value.shape[:1] == (self.env.num_envs,):
                found[key] = value
        return found

    def _add_logged(self, values: Mapping[str, Any]) -> None:
        """Sum on the device, so that no step waits for it."""
        for name, value in values.items():
            key = name.lstrip("/") if "/" in name else f"Episode/{name}"  # as rsl_rl names it
            tensor = torch.as_tensor(value).detach()
            total, count = self._logged.get(key, (0.0, 0))
            self._logged[key] = total + tensor.sum(dtype=torch.float32), count + tensor.numel()


def endings(dones: torch.Tensor, extras: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the flags `terminated` and `truncated`."""
    ended = dones.reshape(-1).bool()
    # Some environments leave an earlier step's time-outs there until the next episode ends.
    cut = ended & extras.get("time_outs", torch.zeros_like(ended)).reshape(-1).bool()
    return ended & ~cut, cut


def _groups(obs: Any) -> Tree:
    return map_leaves(arrays.detach, obs.to_dict() if isinstance(obs, TensorDict) else obs)


def _action_space_of(env: VecEnv, pipeline: Pipeline | None) -> Space:
    """Isaac Lab's space has a row for each environment, and mjlab's `Box` is not gymnasium's."""
    own: Any = getattr(env, "action_space", None)
    row, batch = (env.num_actions,), (env.num_envs, env.num_actions)
    if hasattr(own, "low") and tuple(own.shape) in (row, batch):
        low, high = (np.broadcast_to(bound, batch) for bound in (own.low, own.high))
        if (low != low[0]).any() or (high != high[0]).any():
            if isinstance(pipeline, Pipeline) and pipeline.transforms_actions:
                raise ValueError(
                    "the environments' actions have different bounds, and a pipeline has one "
                    "set; give wrap the action_space to use for all"
                )
        elif np.isfinite([low, high]).any():
            dtype: Any = own.dtype
            return spaces.Box(low[0].astype(dtype), high[0].astype(dtype), dtype=dtype)
    if isinstance(pipeline, Pipeline) and pipeline.input_spaces is not None:
        known = pipeline.input_spaces[1]
        if isinstance(known, spaces.Box) and known.shape == row:
            return known
    return spaces.Box(-np.inf, np.inf, row, np.float32)
