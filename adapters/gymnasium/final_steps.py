"""Under same-step autoreset, parting an episode's last step from the next one's start.

The step returns the new episode's observation and info. The old episode's are in the info: as an
object array and a masked dict in gymnasium, in each row's dict after `DictInfoToList`, and as a
dense array with no info in ale-py.
"""

import warnings
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from rlbus.connectors.spaces.layout import Layout
from rlbus.events.types.infos import take_info
from rlbus.utils.trees import copy_arrays, take_rows, with_rows

_FINAL = ("final_obs", "_final_obs", "final_info", "_final_info")


class FinalSteps:
    def __init__(self, space: Space[Any]) -> None:
        self._layout = Layout(space, "final_obs")
        self._seen: dict[int, Any] = {}

    def check_mode(self, info: Any, mode: AutoresetMode) -> None:
        """On a step where an episode ended, raise if the environment belies its mode."""
        has_final = (
            "final_obs" in info if isinstance(info, dict) else any("final_obs" in i for i in info)
        )
        if has_final != (mode is AutoresetMode.SAME_STEP):
            raise RuntimeError(
                f"the autoreset mode is {mode.value}, but an episode ended "
                f"{'with' if has_final else 'without'} final_obs in its info; "
                "give wrap the right autoreset_mode"
            )

    def last_obs(self, obs: Any, done: Any, info: Any) -> Any:
        """Return the batch with the true last observation in each row that ended."""
        rows = done.nonzero()[0]
        finals = info["final_obs"] if isinstance(info, dict) else [i.get("final_obs") for i in info]
        if _is_dense(finals):
            return with_rows(obs, rows, finals[rows])
        leaves = self._layout.split(copy_arrays(obs))
        leaves = [leaf if isinstance(leaf, np.ndarray) else list(leaf) for leaf in leaves]
        for row in rows.tolist():
            parts = self._layout.split(finals[row])
            self._warn_of_reuse(row, parts[0], leaves[0][row])
            for leaf, part in zip(leaves, parts, strict=True):
                leaf[row] = part
        return self._layout.join(leaves)

    def last_info(self, info: Any, done: Any) -> Any:
        """Return the info from which `info_for` reads the ending episodes' own."""
        if not isinstance(info, dict):
            rows = zip(info, done, strict=True)
            return [one.get("final_info", {}) if ended else one for one, ended in rows]
        return info if "_final_info" in info else {**info, "final_info": {}, "_final_info": done}

    def first_info(self, info: Any, rows: Any, count: int) -> Any:
        if not isinstance(info, dict):
            return [_without_finals(info[row]) for row in rows]
        return take_info(_without_finals(info), rows, count)

    def with_last_obs(self, info: Any, obs: Any, rows: Any) -> Any:
        """Return the info with the transformed last observations, in the form that it had."""
        if not isinstance(info, dict):
            info = list(info)
            for row in rows:
                info[row] = {**info[row], "final_obs": copy_arrays(take_rows(obs, row))}
            return info
        if _is_dense(info["final_obs"]):
            return {**info, "final_obs": obs}
        finals = info["final_obs"].copy()
        for row in rows:
            finals[row] = copy_arrays(take_rows(obs, row))
        return {**info, "final_obs": finals}

    def _warn_of_reuse(self, row: int, final: Any, first: Any) -> None:
        if not isinstance(final, np.ndarray):
            return
        if np.array_equal(final, first) and self._seen.get(row) is final:
            warnings.warn(
                "the environment seems to reuse its observation array, so final_obs holds the "
                "next episode's first observation; make it return a copy",
                RuntimeWarning,
                stacklevel=2,
            )
        self._seen[row] = final


def _is_dense(finals: Any) -> bool:
    return isinstance(finals, np.ndarray) and finals.dtype != object


def _without_finals(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _FINAL}
