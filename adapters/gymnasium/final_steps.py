"""Under same-step autoreset, parting an episode's last step from the next one's start.

The step returns the new episode's observation and info. The old episode's are in the info: as an
object array and a masked dict in gymnasium, in each row's dict after `DictInfoToList`, and as a
whole batch with no info in ale-py and in simulators on tensors.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from rlbus.adapters import crossing
from rlbus.connectors.spaces.layout import Layout
from rlbus.events.types.infos import take_info
from rlbus.utils import arrays
from rlbus.utils.trees import copy_arrays, take_rows, with_rows
from rlbus.utils.types import Flags, Info, Slots, Space, Tree

_FINAL = ("final_obs", "_final_obs", "final_info", "_final_info")


class FinalSteps:
    """Reads and rewrites the infos of one vector environment."""

    def __init__(self, space: Space) -> None:
        self._layout = Layout(space, "final_obs")
        self._seen: dict[int, Any] = {}

    def are_in(self, info: Info) -> bool:
        if isinstance(info, dict):
            return "final_obs" in info
        return any("final_obs" in one for one in info)

    def last_obs(self, obs: Tree, done: Flags, info: Info) -> Tree:
        """Return the batch with the true last observation in each row that ended."""
        finals = info["final_obs"] if isinstance(info, dict) else [i.get("final_obs") for i in info]
        if _is_dense(finals):
            return crossing.merged(obs, finals, done, "final_obs")
        rows = done.nonzero()[0]
        columns = list(zip(*(self._layout.split(finals[row]) for row in rows), strict=True))
        firsts = self._layout.split(obs)
        for row, final in zip(rows.tolist(), columns[0], strict=True):
            self._warn_of_reuse(row, final, firsts[0])
        stacked = [
            arrays.stack(column) if arrays.is_array(first) else copy_arrays(list(column))
            for first, column in zip(firsts, columns, strict=True)
        ]
        return with_rows(obs, rows, self._layout.join(stacked))

    def last_info(self, info: Info, done: Flags) -> Info:
        """Return the info from which `info_for` reads the ending episodes' own."""
        if not isinstance(info, dict):
            rows = zip(info, done, strict=True)
            return [_final_info(one) if ended else one for one, ended in rows]
        return {"_final_info": done, **info, "final_info": _final_info(info)}

    def first_info(self, info: Info, rows: Slots, count: int) -> Info:
        if not isinstance(info, dict):
            return [_without_finals(info[row]) for row in rows]
        return take_info(_without_finals(info), rows, count)

    def with_last_obs(self, info: Info, obs: Tree, rows: Slots) -> Info:
        """Return the info with the transformed last observations, in the form that it had."""
        if isinstance(info, dict) and _is_dense(info["final_obs"]):
            return {**info, "final_obs": copy_arrays(obs)}
        lasts = {row: copy_arrays(take_rows(obs, row)) for row in rows.tolist()}
        if not isinstance(info, dict):
            return with_rows(info, rows, [{**info[row], "final_obs": lasts[row]} for row in lasts])
        finals = copy.copy(info["final_obs"])
        for row, last in lasts.items():
            finals[row] = last
        return {**info, "final_obs": finals}

    def _warn_of_reuse(self, row: int, final: Any, firsts: Any) -> None:
        is_reused = isinstance(final, np.ndarray) and self._seen.get(row) is final
        self._seen[row] = final
        if is_reused and np.array_equal(final, arrays.to_host(firsts)[row]):
            warnings.warn(
                "the environment seems to reuse its observation array, so final_obs holds the "
                "next episode's first observation; make it return a copy",
                RuntimeWarning,
                stacklevel=2,
            )


def is_summary(value: Any) -> TypeGuard[Mapping[str, Any]]:
    """Tell an episode's return and length, as `RecordEpisodeStatistics` and `Monitor` give them."""
    return isinstance(value, dict) and "r" in value and "l" in value


def _is_dense(finals: Any) -> bool:
    if arrays.is_array(finals):
        return arrays.dtype_of(finals).kind != "O"
    return not isinstance(finals, list)


def _summaries(info: dict[str, Any]) -> list[str]:
    """Return the keys, masks included, under which a vector wrapper reports ended episodes."""
    keys = [key for key, value in info.items() if is_summary(value) and key not in _FINAL]
    return [name for key in keys for name in (key, f"_{key}") if name in info]


def _final_info(info: dict[str, Any]) -> dict[str, Any]:
    return {**{key: info[key] for key in _summaries(info)}, **info.get("final_info", {})}


def _without_finals(info: dict[str, Any]) -> dict[str, Any]:
    old = (*_FINAL, *_summaries(info))
    return {key: value for key, value in info.items() if key not in old}
