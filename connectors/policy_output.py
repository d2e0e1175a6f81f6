"""A policy's action together with its other outputs."""

from collections.abc import Mapping
from typing import Any

from attrs import Factory, define


@define
class PolicyOutput:
    """What a policy that `Evaluate` or `RunnerGroup` calls may return in place of its action.

    The pipeline gets `extras` as `EnvAction.extras`, and a runner also makes each a column of its
    batch. Like `action`, they have a row per slot, or are bare for a single environment.
    """

    action: Any
    extras: Mapping[str, Any] = Factory(dict)
