"""Building the pipeline that RLlib would build from the same settings."""

import numbers
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from rlbus.connectors.base import Connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.pipeline import Pipeline
from rlbus.connectors.stock.actions import (
    ClipActions,
    ConvertToNumpy,
    ImmutableActions,
    NormalizeActions,
)
from rlbus.connectors.stock.filters import ConcurrentMeanStdFilter, MeanStdFilter
from rlbus.connectors.stock.flatten import Flatten
from rlbus.connectors.stock.rewards import ClipReward

_FILTERS = {"MeanStdFilter": MeanStdFilter, "ConcurrentMeanStdFilter": ConcurrentMeanStdFilter}
_FLAG = (False, True, None)


def pipeline_from_config(config: Any) -> Pipeline:
    """Build a pipeline from a mapping, or an object, with RLlib's keys. Other keys are ignored.

    >>> [member.name for member in pipeline_from_config({"clip_rewards": True})]
    ['ClipReward', 'Flatten', 'ConvertToNumpy', 'ImmutableActions']

    Raises:
        ConnectorError: A setting has a value that RLlib does not know.
    """

    def choice(key: str, valid: tuple[Any, ...]) -> Any:
        value = _setting(config, key, valid[0])
        if value not in valid:
            raise ConnectorError(f"{key} must be one of {list(valid)}, found {value!r}")
        return value

    is_atari = choice("is_atari", (None, False, True))
    if is_atari is None:  # `config.to_dict()` leaves it out
        is_atari = choice("_is_atari", (None, False, True))
    if is_atari is None:
        is_atari = _names_atari(_setting(config, "env", None))
    members: list[Connector] = _reward_clipping(_setting(config, "clip_rewards", None), is_atari)
    preference = choice("preprocessor_pref", ("deepmind", "rllib", None))
    is_skipped = preference is None or (preference == "deepmind" and is_atari)
    if not choice("_disable_preprocessor_api", _FLAG) and not is_skipped:
        members.append(Flatten(keep_arrays=True))
    kind = choice("observation_filter", ("NoFilter", *_FILTERS))
    if kind in _FILTERS:
        members.append(_FILTERS[kind](clip=None))
    members.append(ConvertToNumpy())
    if choice("normalize_actions", _FLAG):
        members.append(NormalizeActions())
    if choice("clip_actions", _FLAG):
        members.append(ClipActions())
    return Pipeline([*members, ImmutableActions()])


def _setting(config: Any, key: str, default: Any) -> Any:
    return (
        config.get(key, default) if isinstance(config, Mapping) else getattr(config, key, default)
    )


def _names_atari(env: Any) -> bool:
    if not isinstance(env, str):
        return False
    spec = gymnasium.registry.get(env)
    return env.startswith(("ALE/", "ale_py:")) or str(spec and spec.entry_point).startswith(
        "ale_py"
    )


def _reward_clipping(setting: Any, is_atari: bool) -> list[Connector]:
    if setting is None:
        setting = bool(is_atari)
    if not isinstance(setting, numbers.Real | np.bool_):
        raise ConnectorError(
            f"clip_rewards must be None, False, True (by sign) or a limit, found {setting!r}"
        )
    if not setting:
        return []
    if isinstance(setting, bool | np.bool_):
        return [ClipReward(sign=True)]
    return [ClipReward(limit=abs(float(setting)))]
