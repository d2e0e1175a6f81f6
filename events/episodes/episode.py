"""One episode of one slot."""

import itertools
import operator
import os
import secrets
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from rlbus.events.episodes.stores import EMPTY, Column, Moment, Record, Store, record_of
from rlbus.utils import arrays
from rlbus.utils.trees import deep_copy, map_leaves
from rlbus.utils.types import Tree

Indices = int | Sequence[int] | slice | None


class _Ids:
    """A random prefix per process and a counter: a tenth of the cost of a UUID."""

    def __init__(self) -> None:
        self.renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.renew)

    def renew(self) -> None:
        self._ids: Iterator[str] = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())

    def __call__(self) -> str:
        return next(self._ids)


new_id = _Ids()


class Episode:
    """One live object from an episode's creation to its end. It holds raw values.

    T steps have T actions and rewards, and T + 1 observations and infos. `len(episode)` is T. Every
    reward is kept, and the rest reaches back as far as the tracker's `history`. Tensors stay on
    their device. The getters index as RLlib's do, and shorten a slice unless there is a `fill`.

    Args:
        id_: Its id. By default a new one.
        agent_id: Its agent, in a multi-agent game.
        env_episode_id: The id of that game.
        policy_id: The policy that plays that agent.

    Attributes:
        agent_id: Its agent, or `None` outside a multi-agent game.
        policy_id: The policy that plays that agent, or `None`.
        is_terminated: Whether it has reached an end state.
        is_truncated: Whether it was cut short, as by a time limit.
    """

    __slots__ = (
        "__weakref__",
        "_custom_data",
        "_game_id",
        "_id",
        "_moment",
        "_slot",
        "_store",
        "agent_id",
        "is_terminated",
        "is_truncated",
        "policy_id",
    )

    def __init__(
        self,
        id_: str | None = None,
        agent_id: Hashable = None,
        env_episode_id: str | None = None,
        policy_id: Hashable = None,
    ) -> None:
        # The id and the dict are made when first asked for; most episodes never are.
        self._id = id_
        self._game_id = env_episode_id
        self._custom_data: dict[Any, Any] | None = None
        self._store: Store = EMPTY
        self._slot = 0
        self._moment: Moment | None = None  # of the latest snapshot
        self.agent_id = agent_id
        self.policy_id = policy_id
        self.is_terminated = False
        self.is_truncated = False

    @classmethod
    def from_summary(
        cls,
        *,
        episode_return: float,
        length: int,
        duration_s: float = 0.0,
        terminated: bool = False,
        truncated: bool = False,
        custom_data: dict[Any, Any] | None = None,
        id_: str | None = None,
        agent_id: Hashable = None,
        env_episode_id: str | None = None,
        policy_id: Hashable = None,
    ) -> "Episode":
        """Build an episode that knows its totals and none of its steps.

        `length` is its number of steps, and the other arguments set the members of their names.

        >>> episode = Episode.from_summary(episode_return=9.5, length=12, terminated=True)
        >>> episode.get_return(), len(episode), episode.is_done
        (9.5, 12, True)
        """
        episode = cls(id_, agent_id, env_episode_id, policy_id)
        keep_in(episode, Record(float(episode_return), int(length), float(duration_s), True))
        if custom_data is not None:
            episode.custom_data = custom_data
        episode.is_terminated, episode.is_truncated = bool(terminated), bool(truncated)
        return episode

    @property
    def id_(self) -> str:
        """Unique across processes."""
        if self._id is None:
            self._id = new_id()
        return self._id

    @property
    def env_episode_id(self) -> str:
        """Shared by the agents of one game. With a single agent it is `id_`."""
        return self._game_id or self.id_

    @env_episode_id.setter
    def env_episode_id(self, id_: str) -> None:
        self._game_id = id_

    @property
    def custom_data(self) -> dict[Any, Any]:
        """A dict for the handlers' own values. `Metrics` averages the numbers in it."""
        if self._custom_data is None:
            self._custom_data = {}
        return self._custom_data

    @custom_data.setter
    def custom_data(self, data: dict[Any, Any]) -> None:
        self._custom_data = data

    @property
    def is_done(self) -> bool:
        """Whether it is terminated or truncated. An aborted episode is neither."""
        return self.is_terminated or self.is_truncated

    def __len__(self) -> int:
        return self._store.length(self._slot)

    def __bool__(self) -> bool:
        return True  # or `if episode:` would be false until its first step

    def get_return(self) -> float:
        """Return the sum of all raw rewards so far."""
        return self._store.total(self._slot)

    def get_duration_s(self) -> float:
        """Return the time from the first observation to the latest."""
        return self._store.duration(self._slot)

    def get_observations(
        self, indices: Indices = None, fill: Any = None, *, neg_index_as_lookback: bool = False
    ) -> Tree:
        """Return raw observations. Index 0 is the first, before any step.

        Args:
            indices: One index gives one item. A list, a slice, or `None` for all, gives a list.
            fill: The value for positions outside the episode.
            neg_index_as_lookback: Whether -1 is the position before the start, and not the last.

        Raises:
            IndexError: An index is outside the episode and there is no `fill`, or is further
                back than `history`.
        """
        return self._get("observations", indices, fill, neg_index_as_lookback)

    def get_actions(
        self, indices: Indices = None, fill: Any = None, *, neg_index_as_lookback: bool = False
    ) -> Tree:
        """Return the actions that the environment was given.

        Args:
            indices: One index gives one item. A list, a slice, or `None` for all, gives a list.
            fill: The value for positions outside the episode.
            neg_index_as_lookback: Whether -1 is the position before the start, and not the last.

        Raises:
            IndexError: An index is outside the episode and there is no `fill`, or is further
                back than `history`.
        """
        return self._get("actions", indices, fill, neg_index_as_lookback)

    def get_rewards(
        self, indices: Indices = None, fill: Any = None, *, neg_index_as_lookback: bool = False
    ) -> Any:
        """Return raw rewards, as floats.

        Args:
            indices: One index gives one item. A list, a slice, or `None` for all, gives a list.
            fill: The value for positions outside the episode.
            neg_index_as_lookback: Whether -1 is the position before the start, and not the last.

        Raises:
            IndexError: An index is outside the episode and there is no `fill`.
        """
        return self._get("rewards", indices, fill, neg_index_as_lookback)

    def get_infos(
        self, indices: Indices = None, fill: Any = None, *, neg_index_as_lookback: bool = False
    ) -> Any:
        """Return infos, as plain dicts. Index 0 is that of the reset.

        Args:
            indices: One index gives one item. A list, a slice, or `None` for all, gives a list.
            fill: The value for positions outside the episode.
            neg_index_as_lookback: Whether -1 is the position before the start, and not the last.

        Raises:
            IndexError: An index is outside the episode and there is no `fill`, or is further
                back than `history`.
        """
        return self._get("infos", indices, fill, neg_index_as_lookback)

    def snapshot(self) -> "Episode":
        """Return a copy, with the same id, that later steps and edits leave unchanged."""
        store = self._store
        if type(store) not in (Record, Moment):
            store = self._moment = Moment(store, self._slot, self._moment)
        twin = Episode()
        twin.__setstate__(self._state_with(store))
        twin.custom_data = deep_copy(self.custom_data)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return self._state_with(record_of(self._store, self._slot))

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"Episode(id_={self.id_!r}, len={len(self)}, return={self.get_return():g})"

    def _state_with(self, store: Store) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in Episode.__slots__ if name != "__weakref__"}
        return {**state, "_id": self.id_, "_store": store, "_moment": None}

    def _get(self, column: Column, indices: Indices, fill: Any, as_lookback: bool) -> Any:
        store, slot = self._store, self._slot
        size = store.length(slot) + (column in ("observations", "infos") and store.started(slot))
        span = store.span(slot, column)

        def at(place: int, held: Sequence[Any] | None) -> Any:
            if not 0 <= place < size:
                if fill is None:
                    raise IndexError(f"the index is outside this episode's {size} {column}")
                if column == "infos" or not span:
                    return fill
                return map_leaves(lambda leaf: _filled(leaf, fill), store.item(slot, column, 0))
            back = size - 1 - place
            if back >= span:
                raise IndexError(
                    f"item {place} of this episode's {size} {column} is not held: "
                    f"{store.missing(column)}"
                )
            value = store.item(slot, column, back) if held is None else held[-1 - back]
            return float(value) if column == "rewards" else value

        if isinstance(indices, int | np.integer):
            return at(_place(int(indices), size, as_lookback), None)
        places = places_of(indices, size, as_lookback, shorten=fill is None)
        held = store.items(slot, column) if 8 * len(places) > span else None
        return [at(place, held) for place in places]


def places_of(indices: Any, size: int, as_lookback: bool, *, shorten: bool) -> Sequence[int]:
    """Return the places that a list, a slice or `None` means to RLlib. They may lie outside."""
    if indices is None:
        return range(size)
    if not isinstance(indices, slice):
        return [_place(operator.index(index), size, as_lookback) for index in indices]
    if (indices.step or 1) < 0:
        return range(*indices.indices(size))
    start = 0 if indices.start is None else _place(indices.start, size, as_lookback)
    stop = size if indices.stop is None else _place(indices.stop, size, as_lookback)
    if shorten:
        start, stop = max(start, 0), min(stop, size)
    return range(start, stop, indices.step or 1)


def _place(index: int, size: int, as_lookback: bool) -> int:
    return index + size if index < 0 and not as_lookback else index


def keep_in(episode: Episode, store: Store, slot: int = 0) -> None:
    """Make an episode read its values from this store."""
    episode._store, episode._slot = store, slot  # noqa: SLF001


def _filled(leaf: Any, fill: Any) -> Any:
    if arrays.is_tensor(leaf):
        return arrays.namespace(leaf).full_like(leaf, fill)
    return np.full_like(leaf, fill)[()]
