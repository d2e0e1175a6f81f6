"""Putting the pipeline into the files that a runner exports."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from rsl_rl.runners import OnPolicyRunner

from rlbus.adapters.patching import replaced
from rlbus.adapters.rsl_rl import private, scaling
from rlbus.adapters.rsl_rl.env import BusVecEnv
from rlbus.connectors import ConnectorError, Pipeline

_EXPORTS = {"export_policy_to_jit": "as_jit", "export_policy_to_onnx": "as_onnx"}


def include_pipeline(runner: OnPolicyRunner) -> None:
    """From now on, this runner's exports take raw observations, or raise if they cannot."""
    if isinstance(runner.env, BusVecEnv) and runner.env.pipeline is not None:
        for name, converter in _EXPORTS.items():
            export = getattr(runner, name)
            if getattr(export, "func", None) is not _export:
                setattr(runner, name, functools.partial(_export, runner, export, converter))


def _export(
    runner: OnPolicyRunner, export: Callable[..., Any], converter: str, /, *args: Any, **kwargs: Any
) -> Any:
    """A subclass may export in its own way, as mjlab's do, but begins from the converted model."""
    policy, pipeline = runner.alg.get_policy(), runner.env.pipeline
    if (obstacle := scaling.obstacle_in(pipeline)) is not None:
        _refuse(obstacle.name)
    first, last = _input_scaling(policy, pipeline), scaling.of_actions(pipeline)
    convert = getattr(policy, converter)

    def with_pipeline(*args: Any, **kwargs: Any) -> Any:
        exported = convert(*args, **kwargs)
        private.put_around(exported, first, last)
        return exported

    with replaced(policy, **{converter: with_pipeline}):
        return export(*args, **kwargs)


def _input_scaling(policy: Any, pipeline: Pipeline) -> scaling.Scaling | None:
    """An exported model takes its vectors side by side, and any images apart."""
    scalings = scaling.of_observations(pipeline)
    for group in getattr(policy, "obs_groups_2d", ()):
        if (group,) in scalings:
            _refuse(f"the filter of the images {group!r}")
    if all((group,) not in scalings for group in policy.obs_groups):
        return None
    space: Any = pipeline.observation_space
    parts = []
    for group in policy.obs_groups:
        unchanged = scaling.Scaling(np.zeros(space[group].shape), 1, -np.inf, np.inf)
        parts.append(scalings.get((group,), unchanged))
    return scaling.Scaling.side_by_side(parts)


def _refuse(what: str) -> NoReturn:
    raise ConnectorError(
        f"rsl_rl's export has no place for {what}, and would act wrongly without it; export "
        "rlbus.adapters.torch.to_module(pipeline, runner.get_inference_policy()) instead"
    )
