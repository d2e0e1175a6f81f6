"""Under same-step autoreset, parting an episode's last step from the next one's start.

The step returns the new episode's observation and info. The old episode's are in the info: as an
object array and a masked dict in gymnasium, in each row's dict after `DictInfoToList`, and as a
dense array with no info in ale-py.
"""

import warnings
from typing import Any

import numpy as np

from rlbus.connectors.spaces.layout import Layout
from rlbus.events.types.infos import take_info
from rlbus.utils.trees import copy_arrays, take_rows, with_rows
from rlbus.utils.types import Flags, Info, Slots, Space, Tree

_FINAL = ("final_obs", "_final_obs", "final_info", "_final_info")


class FinalSteps:
    def __init__(self, space: Space) -> None:
        self._layout = Layout(space, "final_obs")
        self._seen: dict[int, Any] = {}

    def are_in(self, info: Info) -> bool:
        return any("final_obs" in one for one in ([info] if isinstance(info, dict) else info))

    def last_obs(self, obs: Tree, rows: Slots, info: Info) -> Tree:
        """Return the batch with the true last observation in each row that ended."""
        finals = info["final_obs"] if isinstance(info, dict) else [i.get("final_obs") for i in info]
        if _is_dense(finals):
            return with_rows(obs, rows, finals[rows])
        columns = list(zip(*(self._layout.split(finals[row]) for row in rows), strict=True))
        firsts = self._layout.split(obs)
        for row, final in zip(rows.tolist(), columns[0], strict=True):
            self._warn_of_reuse(row, final, firsts[0][row])
        return with_rows(obs, rows, self._layout.join(columns))

    def last_info(self, info: Info, done: Flags) -> Info:
        """Return the info from which `info_for` reads the ending episodes' own."""
        if not isinstance(info, dict):
            rows = zip(info, done, strict=True)
            return [one.get("final_info", {}) if ended else one for one, ended in rows]
        return {"final_info": {}, "_final_info": done, **info}

    def first_info(self, info: Info, rows: Slots, count: int) -> Info:
        if not isinstance(info, dict):
            return [_without_finals(info[row]) for row in rows]
        return take_info(_without_finals(info), rows, count)

    def with_last_obs(self, info: Info, obs: Tree, rows: Slots) -> Info:
        """Return the info with the transformed last observations, in the form that it had."""
        if isinstance(info, dict) and _is_dense(info["final_obs"]):
            return {**info, "final_obs": obs}
        lasts = {row: copy_arrays(take_rows(obs, row)) for row in rows.tolist()}
        if not isinstance(info, dict):
            return with_rows(info, rows, [{**info[row], "final_obs": lasts[row]} for row in lasts])
        finals = info["final_obs"].copy()
        for row, last in lasts.items():
            finals[row] = last
        return {**info, "final_obs": finals}

    def _warn_of_reuse(self, row: int, final: Any, first: Any) -> None:
        is_reused = isinstance(final, np.ndarray) and self._seen.get(row) is final
        self._seen[row] = final
        if is_reused and np.array_equal(final, first):
            warnings.warn(
                "the environment seems to reuse its observation array, so final_obs holds the "
                "next episode's first observation; make it return a copy",
                RuntimeWarning,
                stacklevel=2,
            )


def _is_dense(finals: Any) -> bool:
    return isinstance(finals, np.ndarray) and finals.dtype != object


def _without_finals(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _FINAL}
