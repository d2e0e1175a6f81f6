"""Running a pipeline on the newest step of RLlib's episodes, and writing the result back."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from attrs import define

from rlbus.connectors import ConnectorError, Pipeline
from rlbus.events import EnvStep
from rlbus.utils.trees import map_leaves, stack_rows, take_rows

REWARDS_CHANGE = (
    "as_connector: this pipeline changes rewards, and RLlib would report the changed ones as "
    "episode returns; pass rewrite_rewards=True to accept that"
)

_Key = tuple[str, Hashable]  # RLlib's episode id, and the agent


@define
class _Place:
    slot: int
    env_t: int = -1  # of the step that it saw last
    steps: int = -1
    is_over: bool = False


@define
class _Row:
    episode: Any  # one agent's
    place: _Place
    env_t: int


class Rows:
    """Gives each agent of each live episode a slot, which it keeps across RLlib's cuts."""

    def __init__(self, pipeline: Pipeline, rewrite_rewards: bool) -> None:
        self._pipeline = pipeline
        self._rewrite_rewards = rewrite_rewards
        self._places: dict[_Key, _Place] = {}

    def run(self, episodes: Sequence[Any], spaces: dict[Hashable, Any], *, is_all: bool) -> None:
        """`spaces` are the outputs' by agent. `is_all` says that any other episode was dropped."""
        present = {episode.id_ for episode in episodes}
        self._places = {
            key: place
            for key, place in self._places.items()
            if key[0] in present or not (is_all or place.is_over)
        }
        # One event needs one form of observation, and agents may differ in theirs.
        groups: list[tuple[Any, list[_Row]]] = []
        for row in self._new_rows(episodes):
            agent = row.episode.agent_id
            if agent not in spaces:
                raise ConnectorError(
                    f"as_connector: expected an agent among {list(spaces)}, found {agent!r}; "
                    "check multi_agent= and the environment's spaces"
                )
            form = self._pipeline.policy_for(agent), spaces[agent]
            rows = next((rows for other, rows in groups if other == form), None)
            if rows is None:
                groups.append((form, rows := []))
            rows.append(row)
        for (_, space), rows in groups:
            self._transform(rows, space)

    def _new_rows(self, episodes: Sequence[Any]) -> Iterator[_Row]:
        for game in episodes:
            if hasattr(game, "agent_episodes"):
                stepped, env_t = game.get_agents_that_stepped(), game.env_t
                members = [one for agent, one in game.agent_episodes.items() if agent in stepped]
            else:
                members, env_t = [game], game.t
            for episode in members:
                place = self._place((game.id_, episode.agent_id))
                if place.env_t == env_t:
                    continue
                if episode.t != place.steps + 1:
                    raise ConnectorError(
                        f"as_connector: expected step {place.steps + 1} of episode {game.id_}, "
                        f"found step {episode.t}; it must see each one, from the reset on"
                    )
                yield _Row(episode, place, env_t)
            if game.is_done:
                for key in self._places:
                    self._places[key].is_over |= key[0] == game.id_

    def _place(self, key: _Key) -> _Place:
        if key not in self._places:
            taken = {place.slot for place in self._places.values()}
            self._places[key] = _Place(next(n for n in itertools.count() if n not in taken))
        return self._places[key]

    def _transform(self, rows: list[_Row], space: Any) -> None:
        episodes = [row.episode for row in rows]
        moved = [episode for episode in episodes if episode.t]
        action = None
        if moved:
            blank = map_leaves(np.zeros_like, moved[0].get_actions(-1))
            action = stack_rows([one.get_actions(-1) if one.t else blank for one in episodes])
        event = EnvStep(
            obs=stack_rows([one.get_observations(-1) for one in episodes]),
            reward=[float(one.get_rewards(-1)) if one.t else 0.0 for one in episodes],
            terminated=[one.is_terminated for one in episodes],
            truncated=[one.is_truncated for one in episodes],
            first=[not one.t for one in episodes],
            action=action,
            policy_action=action,
            info=[one.get_infos(-1) for one in episodes],
            slots=[row.place.slot for row in rows],
            agent_ids=None if episodes[0].agent_id is None else [e.agent_id for e in episodes],
        )
        self._pipeline(event)
        changed = not np.array_equal(event.reward, event.raw_reward, equal_nan=True)
        if changed and not self._rewrite_rewards:
            raise ConnectorError(REWARDS_CHANGE)
        for index, (row, episode) in enumerate(zip(rows, episodes, strict=True)):
            row.place.env_t, row.place.steps = row.env_t, episode.t
            # In the episode, so that the learner gets exactly what the policy acted on.
            episode.set_observations(new_data=take_rows(event.obs, index), at_indices=-1)
            episode.observation_space = space
            if changed and episode.t:
                episode.set_rewards(new_data=float(event.reward[index]), at_indices=-1)
