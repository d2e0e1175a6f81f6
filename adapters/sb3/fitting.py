"""What a callback puts right in a model, and in its other callbacks, for one call of `learn`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecTransposeImage

from rlbus.adapters.feed import attached_pipelines
from rlbus.adapters.sb3 import private
from rlbus.adapters.sb3.buffering import moving_among, refuse_stale
from rlbus.adapters.sb3.layers import layers
from rlbus.adapters.sb3.normalizing import REMEDY, NormalizingVecEnv
from rlbus.adapters.sb3.vec_env import BusVecEnv, real_normalizer
from rlbus.connectors import Pipeline
from rlbus.events import Bus


def callbacks_in(callback: Any) -> Iterator[BaseCallback]:
    """Yield a callback, and all that it holds."""
    if isinstance(callback, BaseCallback):
        yield callback
        held = callback.callbacks if isinstance(callback, CallbackList) else []
        for member in (*held, getattr(callback, "callback", None)):
            yield from callbacks_in(member)


def check_buffer(model: BaseAlgorithm, bus: Bus, allow_stale: bool, undo: ExitStack) -> None:
    """Let the wrapper be the model's `VecNormalize` only where that gives right values."""
    env, normalizer = model.get_env(), model.get_vec_normalize_env()
    pipelines = attached_pipelines(bus, "train")
    stored = [one for pipeline in pipelines for one in pipeline.connectors()]
    why = "the model stores what they give, as it does unless sb3.wrap is outermost"
    if isinstance(normalizer, NormalizingVecEnv) and env is not None:
        outside = layers(env)[: layers(env).index(normalizer)]
        if isinstance(model, OffPolicyAlgorithm) and all(map(_keeps_observations, outside)):
            why = "a later connector, such as a frame stack, keeps what they gave"
            stored = normalizer.split.before_buffer
        else:  # `EvalCallback` would demand the same wrappers of its environment
            private.set_normalizer(model, None)
            undo.callback(private.set_normalizer, model, normalizer)
    if (
        isinstance(model, OffPolicyAlgorithm)
        and not allow_stale
        and (moving := moving_among(stored))
    ):
        refuse_stale(moving, why)


def _keeps_observations(wrapper: Any) -> bool:
    is_same = wrapper.observation_space == wrapper.venv.observation_space
    return bool(is_same or isinstance(wrapper, VecTransposeImage))


def mend_evaluations(callback: Any, wrapper: BusVecEnv, undo: ExitStack) -> None:
    """Give each `EvalCallback` on a plain environment a frozen view of the pipeline."""
    for one in callbacks_in(callback):
        if not isinstance(one, EvalCallback) or not any(map(len, wrapper.pipelines)):
            continue
        env = one.eval_env
        if any(isinstance(layer, BusVecEnv) for layer in layers(env)):
            continue
        if real_normalizer(env) is not None and real_normalizer(one.training_env) is None:
            raise ValueError(f"EvalCallback's VecNormalize would never get statistics; {REMEDY}")
        if env.observation_space == wrapper.venv.observation_space:
            if real_normalizer(env) is not None:
                continue  # it has the wrappers that training has outside the pipeline
            view = Pipeline([pipeline.frozen() for pipeline in wrapper.pipelines])
            one.eval_env = type(wrapper)(env, undo.enter_context(Bus()), view, "eval", 0, True)
            undo.callback(setattr, one, "eval_env", env)


def check_clock(model: BaseAlgorithm, bus: Bus) -> None:
    """Steps that warmed a pipeline up, before any result, are on the clock alone."""
    clock = bus.clock
    is_warm_up = not (model.num_timesteps or clock.iterations or clock.restored)
    if model.num_timesteps == clock.steps or is_warm_up:
        return
    counts = (
        f"the model has counted {model.num_timesteps:,} steps and the bus's clock {clock.steps:,}"
    )
    is_resuming = clock.restored is not None and clock.restored["steps"] == clock.steps
    has_schedule = isinstance(model, OffPolicyAlgorithm) or callable(model.learning_rate)
    if is_resuming and has_schedule and not model.num_timesteps:
        raise ValueError(
            f"{counts}, so this resumed run would begin its exploration or its learning rate anew; "
            "load the whole model, or set model.num_timesteps = bus.clock.steps, and call "
            "learn(..., reset_num_timesteps=False)"
        )
    warnings.warn(
        f"{counts}, so their schedules, such as DQN's exploration, part ways. To go on "
        "with a run, load the whole model, call learn(..., reset_num_timesteps=False), and "
        "restore a checkpoint or call bus.clock.advance(steps=model.num_timesteps)",
        stacklevel=2,
    )


def wrap_for_now(model: BaseAlgorithm, bus: Bus, history: int | None, undo: ExitStack) -> None:
    """Put the environment of a model that shows its callbacks no steps, as ARS, on the bus."""
    env: Any = model.get_env()
    normalizer = real_normalizer(env)
    holder, name = (model, "env") if normalizer is None else (normalizer, "venv")
    env = getattr(holder, name)
    wrapper = BusVecEnv(env, bus, None, "train", history, True)
    undo.callback(wrapper.leave)
    undo.callback(setattr, holder, name, env)
    setattr(holder, name, wrapper)
