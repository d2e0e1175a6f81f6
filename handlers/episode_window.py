"""The figures of the latest episodes."""

import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbus.events import EpisodesAborted, EpisodesEnded
from rlbus.utils.windows import are_aborts_routine

MAX_POLICIES = 1_000
"""Past this many policies, the one whose last episode is oldest is forgotten."""


class Ended(NamedTuple):
    """Some episodes of one step, as a window keeps them."""

    returns: Any
    lengths: Any
    custom: dict[str, Any]
    policies: Sequence[str] | None
    """In a game, each episode's policy."""
    game: tuple[float, int] | None

    @staticmethod
    def of(event: EpisodesEnded) -> "Ended":
        names = None
        if event.agent_ids is not None:
            policies = event.policy_ids or itertools.repeat(None)
            names = list(map(_policy_name, event.agent_ids, policies))
        game = None
        if event.game_return is not None:
            length = event.lengths[-1] if event.game_length is None else event.game_length
            game = float(event.game_return), int(length)
        custom = {key: column.copy() for key, column in event.custom.items()}
        return Ended(event.returns.copy(), event.lengths.copy(), custom, names, game)

    def by_value(self, key: str) -> Iterator[tuple[str, "Ended"]]:
        """Yield each value of a custom key as text, with the episodes that have it."""
        rows: dict[Any, list[int]] = {}
        for row, value in enumerate(self.custom[key].tolist() if key in self.custom else ()):
            if value is not None:
                rows.setdefault(value, []).append(row)
        for value, own in rows.items():
            custom = {name: column[own] for name, column in self.custom.items() if name != key}
            is_whole = isinstance(value, float) and value.is_integer()
            name = str(int(value) if is_whole else value)
            yield name, Ended(self.returns[own], self.lengths[own], custom, None, None)


def _policy_name(agent_id: Hashable, policy_id: Hashable) -> str:
    return str(agent_id if policy_id is None else policy_id)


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

    It is never cut between episodes of one step, as those come in the order of their slots. While
    resets routinely cut episodes short it gives no figures, since only the short ones would count.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._step = 0
        self._tick: Hashable = None
        self._games, self._custom = _Recent(size), _Recent(size)
        self._policies: dict[str, _Recent] = {}
        self._cuts: deque[list[int]] = deque()  # the endings before them, resets, and episodes
        self._ended = 0
        self._cut_game: str | None = None

    @property
    def is_biased(self) -> bool:
        """Whether aborts are routine."""
        resets, cut = (sum(one[place] for one in self._cuts) for place in (1, 2))
        return are_aborts_routine(resets, cut, min(self._ended, self.size))

    def count_cut(self, event: EpisodesAborted) -> int:
        """Return how many episodes this cut short. A game counts once.

        A reset before the first step cuts nothing, but a failure there counts.
        """
        count = 0 if event.closing else int(((event.lengths > 0) | bool(event.reason)).sum())
        if count and event.game_id is not None:
            count, self._cut_game = int(event.game_id != self._cut_game), event.game_id
        return count

    def add_cut(self, count: int) -> None:
        """Note that one reset has cut so many episodes short."""
        if not self._cuts or self._cuts[-1][0] != self._ended:
            self._cuts.append([self._ended, 0, 0])
        self._cuts[-1][1] += 1
        self._cuts[-1][2] += count

    def add(self, ended: Ended, tick: Hashable = None) -> None:
        """Take some episodes. With the same `tick` as the last, they are of the same step."""
        self._step += tick is None or tick != self._tick
        step, count, self._tick = self._step, len(ended.returns), tick
        if not count:
            return
        self._ended += count
        while self._cuts and self._ended - self._cuts[0][0] >= self.size:
            self._cuts.popleft()
        self._custom.add(step, count, (count, _without_texts(ended.custom)))
        for row, name in enumerate(ended.policies or ()):
            known = self._policies.pop(name, None)
            self._policies[name] = known or _Recent(self.size)
            self._policies[name].add(step, 1, ([ended.returns[row]], [ended.lengths[row]]))
            if len(self._policies) > MAX_POLICIES:
                del self._policies[next(iter(self._policies))]
        if ended.game is not None:
            self._games.add(step, 1, ([ended.game[0]], [ended.game[1]]))
        elif ended.policies is None:
            self._games.add(step, count, (ended.returns, ended.lengths))

    def custom_keys(self) -> set[str]:
        return {key for _, custom in self._custom.parts() for key in custom}

    def figures(self) -> dict[str, float]:
        if self.is_biased:
            return {}
        figures = _figures(self._games, "")
        for name, totals in self._policies.items():
            figures.update(_figures(totals, f"policy/{name}/"))
        columns: dict[str, list[float]] = {}
        for _, custom in self._custom.parts():
            for key, column in custom.items():
                numbers = [one for one in column.tolist() if isinstance(one, int | float)]
                columns.setdefault(f"custom/{key}", []).extend(numbers)
        return figures | {key: _mean(column) for key, column in columns.items() if column}

    def state_dict(self) -> dict[str, Any]:
        policies = self._policies.items()
        return {
            "games": _rows(self._games),
            "policies": {name: _rows(held) for name, held in policies},
            "custom": [row for part in self._custom.parts() for row in _custom_rows(*part)],
            "together": {
                "games": self._games.sizes(),
                "policies": {name: held.sizes() for name, held in policies},
                "custom": self._custom.sizes(),
            },
        } | ({"ended": self._ended, "cuts": list(map(list, self._cuts))} if self._cuts else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sizes = state["together"]
        self._ended = state.get("ended", len(state["custom"]))
        self._cuts = deque(map(list, state.get("cuts", ())))

        def held(parts: list[Any], sizes: list[int]) -> _Recent:
            recent = _Recent(self.size)
            steps = np.repeat(range(len(sizes)), sizes)
            for step, part in zip(steps, parts, strict=True):
                recent.add(-2 - step, 1, part)
            return recent

        def totals(rows: list[Any], sizes: list[int]) -> _Recent:
            return held([([total], [length]) for total, length in rows], sizes)

        self._games, self._custom, self._policies = (
            totals(state["games"], sizes["games"]),
            held([(1, _custom_columns(row)) for row in state["custom"]], sizes["custom"]),
            {n: totals(r, sizes["policies"][n]) for n, r in state["policies"].items()},
        )


def _without_texts(custom: Mapping[str, Any]) -> dict[str, Any]:
    """No figure is made of them, and they may be long or private."""
    kept = dict(custom)
    for key, column in custom.items():
        if column.dtype == object:
            kept[key] = np.array([None if isinstance(one, str) else one for one in column.tolist()])
    return kept


def _custom_rows(count: int, custom: Mapping[str, Any]) -> list[dict[str, Any]]:
    columns = [(f"custom/{key}", column.tolist()) for key, column in custom.items()]
    return [{key: one[row] for key, one in columns if one[row] is not None} for row in range(count)]


def _custom_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("custom/"): np.array([value], object) for key, value in row.items()}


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
