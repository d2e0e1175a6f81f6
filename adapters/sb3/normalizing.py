"""The wrapper as a `VecNormalize`, which is how a model learns that its buffer holds raw values."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rlbus.adapters.feed import attached_pipelines
from rlbus.adapters.sb3.buffering import Split, moving_among, refuse_stale
from rlbus.adapters.sb3.vec_env import BusVecEnv
from rlbus.adapters.stream import Stream
from rlbus.connectors import Pipeline
from rlbus.connectors.spaces.layout import Layout
from rlbus.events import Bus, EnvStep
from rlbus.utils.testing import difference
from rlbus.utils.trees import copy_arrays, take_rows, with_rows
from rlbus.utils.types import Array, Space, StrPath, Tree

REMEDY = "evaluate on rlbus.adapters.sb3.wrap(eval_env, bus, pipeline.frozen(), source='eval')"


def hides_a_change(venv: VecEnv, stream: Stream, bus: Bus) -> bool:
    """Say whether the pipelines have statistics, or change values with no new shape to show it."""
    if any(
        pipeline.get_statistics() for pipeline in attached_pipelines(bus, stream.tracker.source)
    ):
        return True
    raw = Layout(venv.observation_space, "wrap")
    given = Layout(cast(Space, stream.observation_space), "wrap")
    if (raw.paths, [s.shape for s in raw.leaves]) != (given.paths, [s.shape for s in given.leaves]):
        return False
    return bool(raw.space != given.space or stream.action_space != venv.action_space)


class _NotHeld(RunningMeanStd):
    """What `sync_envs_normalization` copies. A real `VecNormalize` that is given it refuses."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ValueError(
            f"the statistics are the pipeline's, and no VecNormalize has them; {REMEDY}"
        )


class NormalizingVecEnv(BusVecEnv, VecNormalize):
    """What `wrap` returns if a plain environment would give the model other values, unnoticed.

    Off-policy models store what `get_original_obs` and `get_original_reward` give, and pass each
    sample through `normalize_obs` and `normalize_reward`. `EvalCallback` refuses a plain one.
    """

    obs_rms: Any = _NotHeld()
    ret_rms: Any = _NotHeld()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        BusVecEnv.__init__(self, *arguments, **options)
        self._members: list[Any] | None = None
        self._heard: dict[str, list[Any]] = {"obs": [], "reward": []}
        self._original_obs: Tree = None
        self._original_reward: Array = None
        self._finals: list[tuple[dict[str, Any], Tree]] = []
        self._given: tuple[Tree, Array] | None = None
        self._stream.leaving.callback(self._tap, None)

    @property
    def training(self) -> bool:
        """Whether the pipeline may update its statistics."""
        return any(pipeline.training for pipeline in self.pipelines)

    @training.setter
    def training(self, training: bool) -> None:
        for pipeline in self.pipelines:
            pipeline.training = training

    def reset(self) -> Any:
        self._listen()
        obs = super().reset()
        self._original_obs = copy_arrays(next(iter(self._heard["obs"]), obs))
        self._first_obs = self._first_obs[0], self._original_obs
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        self._listen()
        obs, rewards, dones, infos = super().step_wait()
        ended, (last, *firsts) = np.nonzero(dones)[0], self._heard["obs"] or [None]
        if last is None:
            self._original_obs = copy_arrays(obs)
            finals = [copy_arrays(infos[row]["terminal_observation"]) for row in ended]
        else:
            self._original_obs = with_rows(last, ended, firsts[0]) if firsts else last
            finals = [take_rows(last, row) for row in ended]
        self._finals = list(zip((infos[row] for row in ended), finals, strict=True))
        self._original_reward = np.array(next(iter(self._heard["reward"]), rewards))
        # After an ending, the statistics have moved again since these were given.
        self._given = copy_arrays((obs, rewards)) if self.split.must_check and not firsts else None
        return obs, rewards, dones, infos

    def get_original_obs(self) -> Tree:
        """Return the last observations as a replay buffer should hold them."""
        return self._stored(self._original_obs)

    def get_original_reward(self) -> Array:
        """Return the last rewards as a replay buffer should hold them. Only such a model asks."""
        if not self.allow_stale and (moving := moving_among(self.split.before_buffer)):
            refuse_stale(moving, "a later connector, such as a frame stack, keeps what they gave")
        if self._given is not None:
            again = (
                self.split.finish_obs(self._original_obs),
                self.normalize_reward(self._original_reward),
            )
            if difference(again, self._given, 1e-4, 1e-4):
                raise ValueError(
                    "a connector of your own gives other values on a sample than on the step, as "
                    "one does that mixes observations and rewards; put it before the statistics"
                )
        return self._original_reward.copy()

    def normalize_obs(self, obs: Tree) -> Tree:
        """Return observations from a replay buffer as the policy would see them now."""
        return self._transposed(self.split.finish_obs(self._transposed(obs, -3, -1)), -1, -3)

    def normalize_reward(self, reward: Array) -> Array:
        """Return rewards from a replay buffer as the learner would get them now."""
        return self.split.finish_rewards(reward).astype(np.float32)

    def unnormalize_obs(self, obs: Tree) -> Tree:
        """Return the buffer's form of a `terminal_observation` of the last step."""
        for index, (info, original) in enumerate(self._finals):
            if not difference(obs, info["terminal_observation"], 0, 1e-6):
                self._finals.append(self._finals.pop(index))  # clipped ones may be equal
                return self._stored(original)
        raise ValueError("a pipeline cannot be undone; read an event's raw_obs")

    def unnormalize_reward(self, reward: Array) -> NoReturn:
        """Raise `ValueError`."""
        raise ValueError("a pipeline cannot be undone; read an event's raw_reward")

    def save(self, save_path: StrPath) -> None:
        """Write the pipeline, as a file for `Pipeline.load`."""
        (self.pipelines[0] if len(self.pipelines) == 1 else Pipeline(self.pipelines)).save(
            save_path
        )

    def __repr__(self) -> str:
        # Stable-Baselines3 quotes this when it refuses an evaluation's environment.
        return f"<an environment with an rlbus pipeline: {REMEDY}>"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a wrapped environment cannot be pickled; call pipeline.save(path)")

    def _listen(self) -> None:
        """Follow the pipeline's edits, and forget the step before."""
        members = [one for pipeline in self.pipelines for one in pipeline.connectors()]
        if members != self._members:
            self._tap(None)
            self._members, self.split = members, Split(self.pipelines, self.observation_space)
            self._tap(self._hear)
        for heard in self._heard.values():
            heard.clear()

    def _tap(self, hear: Callable[..., None] | None) -> None:
        cuts = (
            {}
            if self._members is None
            else {"obs": self.split.obs_cut, "reward": self.split.reward_cut}
        )
        for connector in filter(None, cuts.values()):
            names = [name for name, cut in cuts.items() if cut is connector]
            self.pipelines[0].tap_before(connector, hear and partial(hear, names))

    def _hear(self, names: list[str], event: EnvStep) -> None:
        for name in names:
            self._heard[name].append(getattr(event, name))

    def _stored(self, obs: Tree) -> Tree:
        layout = Layout(self.observation_space, "the observation")
        pairs = zip(layout.split(obs), layout.leaves, strict=True)
        return self._transposed(layout.join([np.array(x, leaf.dtype) for x, leaf in pairs]), -1, -3)

    def _transposed(self, obs: Tree, source: int, destination: int) -> Tree:
        """A model moves its pictures' channels first, outside this wrapper."""
        layout = Layout(self.observation_space, "the observation")
        leaves = layout.split(obs)
        for index, leaf in enumerate(layout.leaves):
            is_picture = isinstance(leaf, spaces.Box) and is_image_space(leaf)
            if is_picture and not is_image_space_channels_first(leaf):
                leaves[index] = np.moveaxis(leaves[index], source, destination)
        return layout.join(leaves)
