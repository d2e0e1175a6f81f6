"""The wrapper of a single gymnasium environment, which is a batch of one."""

import copy
import dataclasses
from contextlib import closing
from typing import Any, SupportsFloat

import numpy as np
from gymnasium import Env, Wrapper
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import Autoreset

from rlbus.adapters.feed import Feed, attached_pipelines
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.connectors.spaces.layout import Layout, add_row_axis
from rlbus.events import Bus, EnvReset, EnvStep
from rlbus.events.types.infos import SingleInfo
from rlbus.events.types.step import check_reward
from rlbus.utils.trees import copy_arrays, take_rows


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
        self._autoresets = mode is AutoresetMode.NEXT_STEP if mode else _has_autoreset(env)
        self._feed = feed = Feed(
            bus,
            pipeline,
            env=env,
            observation_space=env.observation_space,
            action_space=env.action_space,
            num_envs=1,
            source=source,
            history=history,
            memory={"began": False, "ended": False},
        )
        self.observation_space, self.action_space = feed.observation_space, feed.action_space
        self._pipelines = attached_pipelines(bus, source)
        self._observations = Layout(env.observation_space, "the environment's observation")
        self._actions = Layout(feed.action_space, "the action")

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
        self._feed.check_open()
        self._feed.bus.emit(EnvReset(slots=[0], source=self._feed.source))
        obs, info = self.env.reset(seed=seed, options=options)
        return self._start(obs, info), info

    def step(
        self, action: Any, extras: dict[str, Any] | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step with the policy's action. `extras` holds its other outputs, such as its state."""
        feed, memory = self._feed, self._feed.memory
        if not memory["began"] or (memory["ended"] and not self._autoresets):
            raise ResetNeeded("no episode is running: call reset before step")
        chosen = self._actions.batch_of_one(action)
        sent = feed.act(chosen, None if extras is None else add_row_axis(extras))
        if memory["ended"]:
            feed.bus.emit(EnvReset(slots=[0], source=feed.source))
        result = self.env.step(action if sent is chosen else copy_arrays(take_rows(sent, 0)))
        obs, reward, terminated, truncated, info = result
        if memory["ended"]:
            return self._start(obs, info), 0.0, False, False, info
        memory["ended"] = bool(terminated or truncated)
        event = feed.bus.emit(
            EnvStep(
                obs=self._observations.batch_of_one(obs),
                reward=np.array([check_reward(reward)], float),
                terminated=np.array([bool(terminated)]),
                truncated=np.array([bool(truncated)]),
                action=sent,
                policy_action=chosen,
                info=SingleInfo(info),
                source=feed.source,
            )
        )
        if event.reward is not event.raw_reward:
            reward = float(event.reward[0])
        return _bare(event, obs), reward, terminated, truncated, info

    def close(self) -> None:
        """Abort the open episode, leave the bus, and close the environment."""
        with closing(self.env):
            self._feed.close()

    def _start(self, obs: Any, info: dict[str, Any]) -> Any:
        self._feed.memory.update(began=True, ended=False)
        batch = self._observations.batch_of_one(obs)
        event = EnvStep.start(batch, info=SingleInfo(info), source=self._feed.source)
        return _bare(self._feed.bus.emit(event), obs)


def remake(env: Env[Any, Any], pipelines: list[Any]) -> BusEnv:
    """The entry point of a `BusEnv` in a spec."""
    members = [one if isinstance(one, Pipeline) else Pipeline.from_config(one) for one in pipelines]
    return BusEnv(env, Bus(), Pipeline(members) if members else None, "train", 1, None)


def _recipe(pipeline: Pipeline) -> Any:
    try:
        return pipeline.config()
    except ConnectorError:  # it holds a function, or a connector that is not registered
        return pipeline.copy()


def _bare(event: EnvStep, obs: Any) -> Any:
    if event.obs is event.raw_obs:
        return obs
    return copy_arrays(take_rows(event.obs, 0))  # a pipeline may give views of what is kept


def _has_autoreset(env: Any) -> bool:
    return isinstance(env, Autoreset) or (isinstance(env, Wrapper) and _has_autoreset(env.env))
