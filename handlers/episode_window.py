"""The figures of the latest episodes."""

import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbus.events import Episode, EpisodeEnd, EpisodesEnded
from rlbus.handlers.results import flat_numbers

MAX_POLICIES = 1_000
"""Past this many policies, the one whose last episode is oldest is forgotten."""


class Ended(NamedTuple):
    """Some episodes of one step, as a window keeps them."""

    returns: Any
    lengths: Any
    custom: dict[str, float]
    policies: Sequence[str] | None
    """In a game, each episode's policy."""
    game: tuple[float, int] | None

    @staticmethod
    def one(
        episode: Episode, game_return: float | None = None, game_length: int | None = None
    ) -> "Ended":
        name = _policy_name(episode.agent_id, episode.policy_id)
        return Ended(
            [episode.get_return()],
            [len(episode)],
            flat_numbers(episode.custom_data, "custom/") if episode.custom_data else {},
            None if episode.agent_id is None else [name],
            _game(game_return, game_length, len(episode)),
        )

    @staticmethod
    def of(event: EpisodeEnd | EpisodesEnded) -> "Ended":
        if isinstance(event, EpisodeEnd):
            return Ended.one(event.episode, event.game_return, event.game_length)
        names = None
        if event.agent_ids is not None:
            policies = event.policy_ids or itertools.repeat(None)
            names = list(map(_policy_name, event.agent_ids, policies))
        game = _game(event.game_return, event.game_length, 0)
        return Ended(event.returns.copy(), event.lengths.copy(), {}, names, game)


def _policy_name(agent_id: Hashable, policy_id: Hashable) -> str:
    return str(agent_id if policy_id is None else policy_id)


def _game(total: float | None, length: int | None, default: int) -> tuple[float, int] | None:
    return None if total is None else (float(total), int(default if length is None else length))


class _Recent:
    """The last `size` episodes, and any others that ended on the same step as one of them."""

    def __init__(self, size: int) -> None:
        self.steps: deque[list[Any]] = deque()  # each step's number of episodes, and then its parts
        self._size, self._count, self._last_step = size, 0, -1

    def add(self, step: int, count: int, part: Any) -> None:
        if step != self._last_step:
            self.steps.append([0])
        self.steps[-1].append(part)
        self.steps[-1][0] += count
        self._count, self._last_step = self._count + count, step
        while self._count - self.steps[0][0] >= self._size:
            self._count -= self.steps.popleft()[0]

    def parts(self) -> Iterator[Any]:
        return (part for _, *parts in self.steps for part in parts)

    def sizes(self) -> list[int]:
        return [step[0] for step in self.steps]


class EpisodeWindow:
    """The returns, lengths and custom numbers of the last `size` episodes. NaN is not hidden.

    It is never cut between episodes of one step, as those come in the order of their slots.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._step = 0
        self._games, self._custom = _Recent(size), _Recent(size)
        self._policies: dict[str, _Recent] = {}

    def add(self, ended: Ended, more: bool | None = None) -> None:
        """Take some episodes. `more` says that the next are of the same step."""
        step, count = self._step, len(ended.returns)
        self._step += not more
        if not count:
            return
        self._custom.add(step, count, (count, ended.custom))
        for name, *totals in zip(ended.policies or (), ended.returns, ended.lengths, strict=False):
            known = self._policies.pop(name, None)
            self._policies[name] = known or _Recent(self.size)
            self._policies[name].add(step, 1, ([totals[0]], [totals[1]]))
            if len(self._policies) > MAX_POLICIES:
                del self._policies[next(iter(self._policies))]
        if ended.game is not None:
            self._games.add(step, 1, ([ended.game[0]], [ended.game[1]]))
        elif ended.policies is None:
            self._games.add(step, count, (ended.returns, ended.lengths))

    def figures(self) -> dict[str, float]:
        figures = _figures(self._games, "")
        for name, totals in self._policies.items():
            figures.update(_figures(totals, f"policy/{name}/"))
        columns: dict[str, list[float]] = {}
        for _, numbers in self._custom.parts():
            for key, number in numbers.items():
                columns.setdefault(key, []).append(number)
        return figures | {key: _mean(column) for key, column in columns.items()}

    def state_dict(self) -> dict[str, Any]:
        policies = self._policies.items()
        return {
            "games": _rows(self._games),
            "policies": {name: _rows(held) for name, held in policies},
            "custom": [numbers for count, numbers in self._custom.parts() for _ in range(count)],
            "together": {
                "games": self._games.sizes(),
                "policies": {name: held.sizes() for name, held in policies},
                "custom": self._custom.sizes(),
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sizes = state.get("together", {})  # version 0.1 kept each episode apart

        def held(parts: list[Any], sizes: list[int] | None) -> _Recent:
            recent = _Recent(self.size)
            steps = np.repeat(range(len(sizes)), sizes) if sizes else range(len(parts))
            for step, part in zip(steps, parts, strict=True):
                recent.add(-2 - step, 1, part)
            return recent

        def totals(rows: list[Any], sizes: list[int] | None) -> _Recent:
            return held([([total], [length]) for total, length in rows], sizes)

        self._games, self._custom, self._policies = (
            totals(state["games"], sizes.get("games")),
            held([(1, numbers) for numbers in state["custom"]], sizes.get("custom")),
            {n: totals(r, sizes.get("policies", {}).get(n)) for n, r in state["policies"].items()},
        )


def _columns(totals: _Recent) -> list[list[Any]]:
    return [np.concatenate(column).tolist() for column in zip(*totals.parts(), strict=True)]


def _rows(totals: _Recent) -> list[list[Any]]:
    return [list(row) for row in zip(*_columns(totals), strict=True)]


def _mean(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    # Rounding must not put the mean of equal values just below them, and so below a target.
    return mean if math.isnan(mean) else float(min(max(mean, min(values)), max(values)))


def _figures(totals: _Recent, prefix: str) -> dict[str, float]:
    if not totals.steps:
        return {}
    returns, lengths = _columns(totals)
    has_nan = any(map(math.isnan, returns))
    return {
        f"{prefix}episode_return_mean": _mean(returns),
        f"{prefix}episode_return_min": math.nan if has_nan else min(returns),
        f"{prefix}episode_return_max": math.nan if has_nan else max(returns),
        f"{prefix}episode_len_mean": _mean(lengths),
    }
