"""The wrapper of a single gymnasium environment, which is a batch of one."""

import copy
import dataclasses
from contextlib import closing
from typing import Any, SupportsFloat, cast

import numpy as np
from gymnasium import Env, Wrapper
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import Autoreset

from rlbus.adapters.feed import attached_pipelines, closed_on_error
from rlbus.adapters.scores import follow_scores
from rlbus.adapters.stream import Stream
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.connectors.spaces.layout import Layout, add_row_axis
from rlbus.events import Bus
from rlbus.events.types.infos import SingleInfo
from rlbus.events.types.step import check_reward
from rlbus.utils.trees import copy_arrays, take_rows
from rlbus.utils.types import Space


class BusEnv(Wrapper[Any, Any, Any, Any]):
    """What `wrap` returns for a single environment."""

    def __init__(
        self,
        env: Env[Any, Any],
        bus: Bus,
        pipeline: Pipeline | None,
        source: str,
        history: int | None,
        mode: AutoresetMode | None,
    ) -> None:
        if mode is AutoresetMode.SAME_STEP:
            raise ValueError("same-step autoreset is for vector environments, found a single one")
        super().__init__(env)
        has_autoreset = _has_autoreset(env)
        self._autoresets = mode is AutoresetMode.NEXT_STEP if mode else has_autoreset
        self._stream = stream = Stream(
            bus,
            pipeline,
            observation_space=env.observation_space,
            action_space=env.action_space,
            num_envs=1,
            autoreset="next_step" if self._autoresets else "disabled",
            source=source,
            history=history,
            env=env,
        )
        stream.doubts_autoreset = not has_autoreset
        with closed_on_error(stream):
            follow_scores(stream, bus, lambda method, *given: [getattr(env, method)(*given)])
        self.observation_space = cast(Space, stream.observation_space)
        self.action_space = cast(Space, stream.action_space)
        self._pipelines = attached_pipelines(bus, source)
        self._observations = Layout(env.observation_space, "the environment's observation")
        self._actions = Layout(self.action_space, "the action")
        self._is_lost = False  # a reset has failed

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """What `gymnasium.make` needs to build one like this, on a bus of its own.

        Its connectors are new, and have learnt nothing. While statistics move, a seed does not fix
        the observations, so the spec says `nondeterministic`.
        """
        spec = self.env.spec
        if spec is None:
            return None
        settings = {"pipelines": [_recipe(pipeline) for pipeline in self._pipelines]}
        wrapper = WrapperSpec(self.class_name(), f"{__name__}:remake", settings)
        moves = any(pipeline.is_updating for pipeline in self._pipelines)
        return dataclasses.replace(
            copy.deepcopy(spec),
            additional_wrappers=(*spec.additional_wrappers, wrapper),
            nondeterministic=spec.nondeterministic or moves,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, and abort the one that is open."""
        self._is_lost = True
        self._stream.expect_reset()
        obs, info = self.env.reset(seed=seed, options=options)
        batch, self._is_lost = self._observations.batch_of_one(obs), False
        seen = self._stream.reset(batch, SingleInfo(info))
        return obs if self._stream.is_raw else _bare(seen), info

    def step(
        self, action: Any, extras: dict[str, Any] | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step with the policy's action. `extras` holds its other outputs, such as its state."""
        stream, due = self._stream, self._stream.due
        if due is None or self._is_lost or (due[0] and not self._autoresets):
            raise ResetNeeded("no episode is running: call reset before step")
        chosen = _batch_of_one(self._actions, action)
        sent = stream.act(chosen, None if extras is None else add_row_axis(extras))
        result = self.env.step(action if sent is chosen else _bare(sent))
        obs, reward, terminated, truncated, info = result
        paid = reward if type(reward) is float else check_reward(reward)
        step = stream.step(
            _batch_of_one(self._observations, obs),
            [paid],
            [bool(terminated)],
            [bool(truncated)],
            info=SingleInfo(info),
        )
        if (changed := step.reward.item()) != paid:
            reward = changed
        return obs if stream.is_raw else _bare(step.obs), reward, terminated, truncated, info

    def close(self) -> None:
        """Abort the open episode, leave the bus, and close the environment."""
        with closing(self.env):
            self._stream.close()


def remake(env: Env[Any, Any], pipelines: list[Any]) -> BusEnv:
    """The entry point of a `BusEnv` in a spec."""
    members = [one if isinstance(one, Pipeline) else Pipeline.from_config(one) for one in pipelines]
    return BusEnv(env, Bus(), Pipeline(members) if members else None, "train", 1, None)


def _recipe(pipeline: Pipeline) -> Any:
    try:
        return pipeline.config()
    except ConnectorError:  # it holds a function, or a connector that is not registered
        return pipeline.copy()


def _batch_of_one(layout: Layout, value: Any) -> Any:
    """A view will do for plain numbers, since the stream copies what it keeps."""
    value = np.asarray(value) if type(value) is int else value
    is_plain = isinstance(value, (np.ndarray, np.number)) and value.dtype.kind in "fiu"
    is_one = is_plain and value.shape == layout.space.shape
    return value[None] if is_one else layout.batch_of_one(value)


def _bare(batch: Any) -> Any:
    """Return a copy of the one row, as a view would change what an event holds."""
    return copy_arrays(batch[0] if type(batch) is np.ndarray else take_rows(batch, 0))


def _has_autoreset(env: Any) -> bool:
    return isinstance(env, Autoreset) or (isinstance(env, Wrapper) and _has_autoreset(env.env))
