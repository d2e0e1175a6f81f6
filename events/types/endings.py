"""The episodes that ended, or were aborted, on one step. The bus gives each singly too."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from attrs import Factory, define, field

from rlbus import kernels
from rlbus.events.episodes.episode import Episode
from rlbus.events.types.episode import EpisodeAborted, EpisodeEnd
from rlbus.events.types.step import StepEvent
from rlbus.utils import arrays
from rlbus.utils.checks import as_figure
from rlbus.utils.trees import flat_items
from rlbus.utils.types import Array

_DTYPES = {
    "slots": np.dtype(np.intp),
    "returns": np.dtype(np.float64),
    "lengths": np.dtype(np.int64),
    "terminated": np.dtype(np.bool_),
    "truncated": np.dtype(np.bool_),
}


@define(kw_only=True, eq=False)
class EpisodesEnded(StepEvent):
    """Every episode that ended on one step, a row each, in NumPy arrays.

    It costs the same for one episode as for thousands. The bus gives each row to the handlers of
    `EpisodeEnd`, and an `EpisodeEnd` that you emit to the handlers of this. So emit only one of
    the two, and hear either.

    Attributes:
        slots: The slot of each episode.
        returns: The sums of their raw rewards.
        lengths: Their numbers of steps.
        terminated: Which of them reached an end state.
        truncated: Which of them were cut short.
        custom: A column for each number or text in their `custom_data`, with `"a/b"` for a nested
            key. One that some episodes lack is a masked array. A handler at `Priority.CONNECT` or
            above runs before those of `EpisodeEnd`, and may add columns.
        tick: Batches in a row that have the same one, as from several runners, are of one step.
        agent_ids: The agent of each row, in a multi-agent game.
        policy_ids: The policy of each row, in a multi-agent game.
        game_return: If this step ended a multi-agent game, its return summed over the agents.
        game_length: That game's length in environment steps.
        events: The `EpisodeEnd` of each row, if those have been built.

    Raises:
        ValueError: The columns are not flat and of one length.
    """

    slots: Array
    returns: Array
    lengths: Array
    terminated: Array
    truncated: Array
    custom: dict[str, Array] = Factory(dict)
    tick: int | None = None
    agent_ids: Sequence[Hashable] | None = None
    policy_ids: Sequence[Hashable] | None = None
    game_return: float | None = None
    game_length: int | None = None
    events: list[EpisodeEnd] | None = field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        columns = self.slots, self.returns, self.lengths, self.terminated, self.truncated
        if not kernels.are_columns("qdqbb", *columns):
            _check_columns(self, _DTYPES)
        given, self.custom = self.custom, {}
        for key, values in given.items():
            column = self.custom[key] = custom_column(values)
            if column.shape != self.slots.shape:
                raise ValueError(
                    f"EpisodesEnded: expected custom[{key!r}] of shape {self.slots.shape}, "
                    f"found {column.shape}"
                )

    @classmethod
    def of(cls, events: Sequence[EpisodeEnd], tick: int | None = None) -> Self:
        """Gather the endings of one step, source and runner."""
        episodes, last = [event.episode for event in events], events[-1]
        is_game = last.episode.agent_id is not None
        batch = cls(
            **_totals_of(events),
            terminated=[episode.is_terminated for episode in episodes],
            truncated=[episode.is_truncated for episode in episodes],
            tick=tick,
            agent_ids=[episode.agent_id for episode in episodes] if is_game else None,
            policy_ids=[episode.policy_id for episode in episodes] if is_game else None,
            game_return=last.game_return,
            game_length=last.game_length,
        )
        batch.custom = custom_columns(episodes)  # which need no second conversion
        return batch

    def singly(self) -> list[EpisodeEnd]:
        """Return `events`. If there are none yet, build episodes that know only their totals."""
        if self.events is None:
            ends = self.events = [EpisodeEnd(**fields) for fields in _rows_of(self)]
            flags = zip(self.terminated.tolist(), self.truncated.tolist(), strict=True)
            for end, pair in zip(ends, flags, strict=True):
                end.episode.is_terminated, end.episode.is_truncated = pair
            for row, agent in enumerate(self.agent_ids or ()):
                ends[row].episode.agent_id = agent
            for row, policy in enumerate(self.policy_ids or ()):
                ends[row].episode.policy_id = policy
            for end in ends[-1:]:
                end.game_return, end.game_length = self.game_return, self.game_length
            self.fill_custom_data()
        return self.events

    def fill_custom_data(self) -> None:
        """Put into the episodes of `events` the columns that their `custom_data` lacks."""
        if not self.custom or self.events is None:
            return
        columns = {key: column.tolist() for key, column in self.custom.items()}
        for row, event in enumerate(self.events):
            data = event.episode.custom_data
            known = dict(flat_items(data)) if data else data
            for key, column in columns.items():
                if column[row] is not None and key not in known:
                    data[key] = column[row]


@define(kw_only=True, eq=False)
class EpisodesAborted(StepEvent):
    """Every episode that one reset cut short. The bus gives each row as `EpisodeAborted` too.

    Attributes:
        slots: The slot of each episode.
        returns: The sums of their raw rewards so far.
        lengths: Their numbers of steps so far.
        closing: As that of `EpisodeAborted`.
        reason: Why they were lost, if it was not by a reset or by closing.
        game_id: In a multi-agent game, its id. Batches in a row may be of one game.
        events: The `EpisodeAborted` of each row, if those have been built.
    """

    slots: Array
    returns: Array
    lengths: Array
    closing: bool | None = None
    reason: str | None = None
    game_id: str | None = None
    events: list[EpisodeAborted] | None = field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        _check_columns(self, ("slots", "returns", "lengths"))

    @classmethod
    def of(cls, events: Sequence[EpisodeAborted]) -> Self:
        """Gather the aborts of one reset, source and runner."""
        last = events[-1]
        game_id = None if last.episode.agent_id is None else last.episode.env_episode_id
        return cls(**_totals_of(events), closing=last.closing, reason=last.reason, game_id=game_id)

    def singly(self) -> list[EpisodeAborted]:
        """Return `events`. If there are none yet, build episodes that know only their totals."""
        if self.events is None:
            why: Any = {"closing": self.closing, "reason": self.reason}
            self.events = [EpisodeAborted(**row, **why) for row in _rows_of(self)]
        return self.events


def custom_columns(episodes: Sequence[Episode]) -> dict[str, Array]:
    """Return the numbers and texts in these episodes' `custom_data`, as columns."""
    found: dict[str, list[Any]] = {}
    for row, episode in enumerate(episodes):
        for key, value in flat_items(episode.custom_data) if episode.custom_data else ():
            plain = value if isinstance(value, str) else as_figure(value)
            if plain is not None:
                if key not in found:
                    found[key] = [None] * len(episodes)
                found[key][row] = plain
    return {key: custom_column(values) for key, values in found.items()}


def custom_column(values: Any) -> Array:
    """Return floats, or objects if there is text. `None` in a list is masked."""
    if not isinstance(values, list | tuple):
        column = np.asanyarray(arrays.to_host(values))
        return column.astype(float if column.dtype.kind in "biuf" else object, copy=False)
    dtype = object if any(isinstance(value, str) for value in values) else float
    lacking = [value is None for value in values]
    column = np.array(values, dtype)
    return np.ma.array(column, mask=lacking) if any(lacking) else column


def _check_columns(event: StepEvent, names: Iterable[str]) -> None:
    shape = None
    for name in names:
        column = np.asarray(arrays.to_host(getattr(event, name)), _DTYPES[name])
        setattr(event, name, column)
        shape = shape or (column.size,)
        if column.shape != shape:
            raise ValueError(
                f"{type(event).__name__}: expected {name} of shape {shape}, found {column.shape}"
            )


def _totals_of(events: Sequence[EpisodeEnd | EpisodeAborted]) -> Mapping[str, Any]:
    return {
        "slots": [event.env_index or 0 for event in events],
        "returns": [event.episode.get_return() for event in events],
        "lengths": [len(event.episode) for event in events],
        "events": list(events),
        "source": events[-1].source,
        "runner": events[-1].runner,
    }


def _rows_of(batch: EpisodesEnded | EpisodesAborted) -> list[dict[str, Any]]:
    rows = zip(batch.slots.tolist(), batch.returns.tolist(), batch.lengths.tolist(), strict=True)
    return [
        {
            "episode": Episode.from_summary(episode_return=total, length=length),
            "env_index": slot,
            "source": batch.source,
            "runner": batch.runner,
        }
        for slot, total, length in rows
    ]
