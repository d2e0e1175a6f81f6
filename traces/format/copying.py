"""A copy of what a trace line says about an event, to be encoded later or never."""

from typing import Any

import numpy as np
from numpy import ndarray

from rlbus.events import EnvAction, EnvStep, Event
from rlbus.events.types.infos import SingleInfo
from rlbus.traces.format.lines import data_of

_MAX_BYTES = 4096  # of one array or string
_MAX_ITEMS = 128  # of one value, at all its depths together
_FIXED = frozenset({type(None), bool, int, float, np.bool_, np.int64, np.float32, np.float64})


class NotSmall(Exception):
    """A value is too large to hold, or of a kind that only encoding can pin down."""


def copy_of_data(event: Event) -> dict[str, Any]:
    """Return the event's `data`, sharing nothing that can change, or raise `NotSmall`."""
    # These two come on every step, and naming their fields costs half as much as walking them.
    if type(event) is EnvStep:
        return _step(event)
    if type(event) is EnvAction:
        return _action(event)
    data: dict[str, Any] = _nested(data_of(event), _MAX_ITEMS)[0]
    return data


def _step(step: EnvStep) -> dict[str, Any]:
    obs, reward, action = _copy(step.obs), _copy(step.reward), _copy(step.action)
    return {
        "slots": None if step.slots is None else _copy(step.slots),
        "obs": obs,
        "reward": reward,
        "terminated": _copy(step.terminated),
        "truncated": _copy(step.truncated),
        "first": _copy(step.first),
        "raw_obs": obs if step.raw_obs is step.obs else _copy(step.raw_obs),
        "raw_reward": reward if step.raw_reward is step.reward else _copy(step.raw_reward),
        "action": action,
        "policy_action": action if step.policy_action is step.action else _copy(step.policy_action),
        "info": _nested(step.info, _MAX_ITEMS)[0],
        "agent_ids": None if step.agent_ids is None else _copy(step.agent_ids),
        "policy_ids": None if step.policy_ids is None else _copy(step.policy_ids),
        "env_steps": step.env_steps,
        "game_over": step.game_over,
    }


def _action(step: EnvAction) -> dict[str, Any]:
    action = _copy(step.action)
    return {
        "slots": None if step.slots is None else _copy(step.slots),
        "action": action,
        "policy_action": action if step.policy_action is step.action else _copy(step.policy_action),
        "extras": None if step.extras is None else _copy(step.extras),
        "agent_ids": None if step.agent_ids is None else _copy(step.agent_ids),
    }


def _copy(value: Any) -> Any:
    if type(value) is not ndarray:
        return _nested(value, _MAX_ITEMS)[0]
    if value.nbytes > _MAX_BYTES or value.dtype.hasobject:
        raise NotSmall
    return value.copy("K")


def _nested(value: Any, room: int) -> tuple[Any, int]:
    """Copy a value, and return it with the number of items that may follow."""
    kind = type(value)
    copy: Any
    if kind is dict or kind is SingleInfo:
        copy, items = dict, value.items()
    elif kind is list or kind is tuple:
        copy, items = list, enumerate(value)
    elif kind is ndarray:
        return _copy(value), room
    elif kind in _FIXED or (kind is str and len(value) <= _MAX_BYTES):
        return value, room
    else:
        raise NotSmall
    room -= len(value)
    if room < 0:
        raise NotSmall
    twin = copy(value)
    for key, item in items:
        if type(item) is ndarray:
            twin[key] = _copy(item)
        elif type(item) not in _FIXED:
            twin[key], room = _nested(item, room)
    return twin, room
