"""The pipeline that does what Stable-Baselines3's own wrappers do."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from rlbus.adapters.sb3.layers import layers
from rlbus.connectors import (
    Connector,
    FrameStack,
    MeanStdFilter,
    NormalizeReward,
    Pipeline,
    RunningStats,
)
from rlbus.connectors.state.statistics import Moments
from rlbus.kernels.generic import EPSILON

_HARMLESS = (VecCheckNan, VecMonitor, VecVideoRecorder)


def pipeline_from(vec_env: VecEnv) -> Pipeline:
    """Return the pipeline that equals a live `VecNormalize` and `VecFrameStack`, statistics too.

    It is set up for the environment inside those two, which is the one to `wrap`. It is frozen if
    the `VecNormalize` is.

    Args:
        vec_env: The wrapped environment, such as `VecNormalize.load(path, venv)` gives.

    Raises:
        TypeError: It is no `VecEnv`. rlbus unpickles no file.
        ValueError: It has neither wrapper, or one around them whose work a pipeline would lack.
    """
    if not isinstance(vec_env, VecEnv):
        raise TypeError(
            f"expected a live VecEnv, found {vec_env!r:.80}; rlbus never unpickles, so read a file "
            "that you trust with VecNormalize.load(path, venv)"
        )
    wrappers: list[Any] = layers(vec_env)
    ours = [
        index for index, one in enumerate(wrappers) if type(one) in (VecNormalize, VecFrameStack)
    ]
    if not ours:
        raise ValueError("found no VecNormalize and no VecFrameStack among the wrappers")
    members: list[Connector] = []
    for index, wrapper in reversed(list(enumerate(wrappers[: ours[-1] + 1]))):
        if type(wrapper) is VecNormalize:
            members += _normalizers(wrapper)
        elif type(wrapper) is VecFrameStack:
            members += _stacks(wrapper.stacked_obs)
        # A model transposes pictures for itself, after everything else.
        elif type(wrapper) not in (*_HARMLESS, *[VecTransposeImage] * (index < ours[0])):
            raise ValueError(
                f"a pipeline would lack the work of {type(wrapper).__name__}; pass the environment "
                "inside it, and add a connector that does that work"
            )
    inner = wrappers[ours[-1]].venv
    return Pipeline(members).setup(inner.observation_space, inner.action_space)


def _normalizers(wrapper: Any) -> list[Connector]:
    members: list[Any] = []
    if wrapper.norm_obs:
        parts, keys = [wrapper.obs_rms], None
        if isinstance(wrapper.obs_rms, dict):
            keys = sorted(wrapper.obs_rms)  # the order of the filter's columns
            parts = [wrapper.obs_rms[key] for key in keys]
        members.append(MeanStdFilter(clip=wrapper.clip_obs, keys=keys))
        _fill(members[-1].stats, parts, wrapper.epsilon)
    if wrapper.norm_reward:
        members.append(NormalizeReward(wrapper.gamma, wrapper.clip_reward))
        _fill(members[-1].stats, [wrapper.ret_rms], wrapper.epsilon)
    for member in members:
        member.training = wrapper.training
    return members


def _fill(stats: RunningStats, parts: list[Any], epsilon: float) -> None:
    """Choose the variance so that `deviation + 1e-6` here is `sqrt(var + epsilon)` there."""
    mean, var = (
        np.concatenate([np.ravel(getattr(p, name)) for p in parts]) for name in ("mean", "var")
    )
    deviation = np.maximum(np.sqrt(var.astype(float) + epsilon) - EPSILON, 0)
    count = max(round(parts[0].count), 2)
    stats.adopt(Moments(count, mean.astype(float), deviation**2 * (count - 1)))


def _stacks(stacked: Any) -> list[Connector]:
    parts = getattr(stacked, "sub_stacked_observations", None)
    if parts is None:
        return [FrameStack(stacked.n_stack, axis=0 if stacked.channels_first else -1)]
    by_axis: dict[int, list[str]] = {}
    for key, part in parts.items():
        by_axis.setdefault(0 if part.channels_first else -1, []).append(key)
    return [FrameStack(stacked.n_stack, axis=axis, keys=keys) for axis, keys in by_axis.items()]
