"""Under same-step autoreset, finding an episode's last observation and info in the step's info.

They are an object array and a masked dict in gymnasium, in each row's dict after `DictInfoToList`,
and whole batches in ale-py and in simulators on tensors. ManiSkill says `final_observation`.
"""

import copy
from typing import Any

import numpy as np

from rlbus.connectors.spaces.layout import Layout
from rlbus.utils import arrays
from rlbus.utils.trees import copy_arrays, take_rows, with_rows
from rlbus.utils.types import Flags, Info, Slots, Space, Tree

_NAMES = ("final_obs", "final_observation")
_FINAL = {prefix + name for name in (*_NAMES, "final_info") for prefix in ("", "_")}


def final_name(info: Info) -> str | None:
    """Return the key of the last observations, if the info has them."""
    for one in (info,) if isinstance(info, dict) else info:
        for name in _NAMES:
            if name in one:
                return name
    return None


class FinalSteps:
    """Reads and rewrites the infos of one vector environment, on a step that ends episodes."""

    def __init__(self, space: Space) -> None:
        self._layout = Layout(space, "final_obs")

    def last_obs(self, obs: Tree, rows: Slots, info: Info, name: str) -> Tree:
        """Return a whole batch that has the true last observation in these rows."""
        finals = info[name] if isinstance(info, dict) else [one.get(name) for one in info]
        if _is_dense(finals):
            return finals
        if type(obs) is np.ndarray:
            return with_rows(obs, rows, np.array([finals[row] for row in rows]))
        columns = zip(*(self._layout.split(finals[row]) for row in rows), strict=True)
        stacked = [
            arrays.stack(column) if arrays.is_array(first) else list(column)
            for first, column in zip(self._layout.split(obs), columns, strict=True)
        ]
        return with_rows(obs, rows, self._layout.join(stacked))

    def with_last_obs(self, info: Info, obs: Tree, rows: Slots, name: str) -> Info:
        """Return the info with the transformed last observations, in the form that it had."""
        if isinstance(info, dict) and _is_dense(info[name]):
            return {**info, name: copy_arrays(obs)}
        lasts = {row: copy_arrays(take_rows(obs, row)) for row in rows.tolist()}
        if not isinstance(info, dict):
            return with_rows(info, rows, [{**info[row], name: lasts[row]} for row in lasts])
        finals = copy.copy(info[name])
        for row, last in lasts.items():
            finals[row] = last
        return {**info, name: finals}


def split_info(info: Info, done: Flags) -> tuple[Info, Info]:
    """Return the step's own info, and that from which the new episodes' is read."""
    if not isinstance(info, dict):
        own = [_final_info(one) if ended else one for one, ended in zip(info, done, strict=True)]
        return own, [_first_info(one) for one in info]
    if "final_info" in info and _is_dense(info.get("final_observation", [])):
        return _final_info(info), _first_info(info)  # ManiSkill's holds the whole step's
    first_info = _first_info(info)
    return {**first_info, "final_info": _final_info(info), "_final_info": done}, first_info


def without_finals(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _FINAL}


def _is_dense(finals: Any) -> bool:
    if arrays.is_array(finals):
        return arrays.dtype_of(finals).kind != "O"
    return not isinstance(finals, list)


def _summaries(info: dict[str, Any]) -> list[str]:
    """Return the keys, masks included, under which a vector wrapper reports ended episodes."""
    keys = [
        key
        for key, value in info.items()
        if isinstance(value, dict) and "r" in value and "l" in value and key not in _FINAL
    ]
    return [name for key in keys for name in (key, f"_{key}") if name in info]


def _final_info(info: dict[str, Any]) -> dict[str, Any]:
    return {**{key: info[key] for key in _summaries(info)}, **info.get("final_info", {})}


def _first_info(info: dict[str, Any]) -> dict[str, Any]:
    summaries = _summaries(info)
    return {key: value for key, value in without_finals(info).items() if key not in summaries}
