"""The figures of the latest episodes."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlbus.events import Episode
from rlbus.handlers.results import flat_numbers

MAX_POLICIES = 1_000
"""Past this many policies, the one whose last episode is oldest is forgotten."""

Totals = tuple[float, int]


class EpisodeWindow:
    """The returns, lengths and custom numbers of the last `size` episodes. NaN is not hidden."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._games: deque[Totals] = deque(maxlen=size)
        self._policies: dict[str, deque[Totals]] = {}
        self._custom: deque[dict[str, float]] = deque(maxlen=size)

    def add(
        self, episode: Episode, game_return: float | None = None, game_length: int | None = None
    ) -> None:
        totals = (episode.get_return(), len(episode))
        self._custom.append(flat_numbers(episode.custom_data, "custom/"))
        if episode.agent_id is not None:
            name = str(episode.agent_id if episode.policy_id is None else episode.policy_id)
            self._policies[name] = self._policies.pop(name, deque(maxlen=self.size))
            self._policies[name].append(totals)
            if len(self._policies) > MAX_POLICIES:
                del self._policies[next(iter(self._policies))]
        if game_return is not None:
            length = totals[1] if game_length is None else game_length
            self._games.append((float(game_return), int(length)))
        elif episode.agent_id is None:
            self._games.append(totals)

    def figures(self) -> dict[str, float]:
        figures = _figures(self._games, "")
        for name, totals in self._policies.items():
            figures.update(_figures(totals, f"policy/{name}/"))
        columns: dict[str, list[float]] = {}
        for numbers in self._custom:
            for key, number in numbers.items():
                columns.setdefault(key, []).append(number)
        return figures | {key: _mean(column) for key, column in columns.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "games": [list(totals) for totals in self._games],
            "policies": {name: list(map(list, held)) for name, held in self._policies.items()},
            "custom": list(self._custom),
        }

    @classmethod
    def from_state(cls, size: int, state: Mapping[str, Any]) -> "EpisodeWindow":
        def held(rows: Iterable[Sequence[Any]]) -> deque[Totals]:
            return deque(((total, length) for total, length in rows), size)

        window = cls(size)
        window._games = held(state["games"])
        window._policies = {name: held(rows) for name, rows in state["policies"].items()}
        window._custom.extend(state["custom"])
        return window


def _mean(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    # Rounding must not put the mean of equal values just below them, and so below a target.
    return mean if math.isnan(mean) else float(min(max(mean, min(values)), max(values)))


def _figures(totals: deque[Totals], prefix: str) -> dict[str, float]:
    if not totals:
        return {}
    returns, lengths = zip(*totals, strict=True)
    has_nan = any(map(math.isnan, returns))
    return {
        f"{prefix}episode_return_mean": _mean(returns),
        f"{prefix}episode_return_min": math.nan if has_nan else min(returns),
        f"{prefix}episode_return_max": math.nan if has_nan else max(returns),
        f"{prefix}episode_len_mean": _mean(lengths),
    }
