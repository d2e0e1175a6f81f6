"""What an RLlib callback gets in place of RLlib's own objects."""

from collections.abc import Hashable
from typing import Any, ClassVar, NoReturn

from rlbus.events import Episode
from rlbus.events.episodes.episode import places_of


class StandIn:
    """An argument that has the given attributes. Any other use of it raises."""

    # Not an AttributeError, which `getattr(algorithm, name, default)` would hide.
    _error: ClassVar[type[Exception]] = RuntimeError

    def __init__(self, name: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, _name=name)

    def __getattr__(self, attribute: str) -> Any:
        self._refuse(f".{attribute}")

    def __setattr__(self, attribute: str, value: Any) -> None:
        self._refuse(f".{attribute}")

    def __getitem__(self, key: Any) -> Any:
        self._refuse(f"[{key!r}]")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse("()")

    def __iter__(self) -> Any:
        self._refuse("'s contents")

    __len__ = __iter__

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<no {vars(self).get('_name')} outside RLlib>"

    def _refuse(self, use: str) -> NoReturn:
        raise (AttributeError if use.startswith(".__") else self._error)(
            f"the callback uses {vars(self).get('_name')}{use}, which has no meaning outside RLlib"
        )


class AgentEpisode(StandIn):
    """An `Episode` under the names of RLlib's `SingleAgentEpisode`. It is never cut."""

    _error = AttributeError  # callbacks tell the two kinds of episode apart with `hasattr`
    _episode: Episode

    def __init__(self, episode: Episode) -> None:
        super().__init__("episode", _episode=episode, t_started=0)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") or not hasattr(Episode, attribute):
            self._refuse(f".{attribute}")
        return getattr(self._episode, attribute)

    def __len__(self) -> int:
        return len(self._episode)

    def __repr__(self) -> str:
        return repr(self._episode)

    env_steps = agent_steps = __len__
    t = property(__len__)

    @property
    def module_id(self) -> Hashable:
        return self._episode.policy_id


class GameEpisode(StandIn):
    """The agents' episodes of one game, under the names of RLlib's `MultiAgentEpisode`.

    Its agents step together, from the step on which they join to the one on which they leave.
    """

    _error = AttributeError
    id_: str
    env_t: int
    agent_episodes: dict[Hashable, AgentEpisode]
    _joined_at: dict[Hashable, int]

    def __init__(self, id_: str) -> None:
        super().__init__(
            "episode", id_=id_, custom_data={}, env_t=0, agent_episodes={}, _joined_at={}
        )

    def __len__(self) -> int:
        return self.env_t

    def __repr__(self) -> str:
        return f"GameEpisode(id_={self.id_!r}, len={len(self)}, return={self.get_return():g})"

    env_steps = __len__

    @property
    def agent_ids(self) -> set[Hashable]:
        return set(self.agent_episodes)

    @property
    def is_done(self) -> bool:
        episodes = self.agent_episodes.values()
        return bool(episodes) and all(episode.is_done for episode in episodes)

    @property
    def is_terminated(self) -> bool:
        return self.is_done and any(self.agent_episodes[a].is_terminated for a in self._latest())

    @property
    def is_truncated(self) -> bool:
        return self.is_done and any(self.agent_episodes[a].is_truncated for a in self._latest())

    def agent_steps(self) -> int:
        return sum(map(len, self.agent_episodes.values()))

    def module_for(self, agent_id: Hashable) -> Hashable:
        """Return the agent's policy under `PerAgent`, or without one RLlib's default name."""
        policy = self.agent_episodes[agent_id].module_id
        return "default_policy" if policy is None else policy

    def get_return(self) -> float:
        return float(sum(episode.get_return() for episode in self.agent_episodes.values()))

    def get_duration_s(self) -> float:
        return max((one.get_duration_s() for one in self.agent_episodes.values()), default=0.0)

    def get_agents_that_stepped(self) -> set[Hashable]:
        return self._latest()

    def get_agents_to_act(self) -> set[Hashable]:
        return {agent for agent in self._latest() if not self.agent_episodes[agent].is_done}

    def get_observations(self, indices: Any = None, agent_ids: Any = None, **how: Any) -> Any:
        return self._get("get_observations", 1, indices, agent_ids, **how)

    def get_infos(self, indices: Any = None, agent_ids: Any = None, **how: Any) -> Any:
        return self._get("get_infos", 1, indices, agent_ids, **how)

    def get_actions(self, indices: Any = None, agent_ids: Any = None, **how: Any) -> Any:
        return self._get("get_actions", 0, indices, agent_ids, **how)

    def get_rewards(self, indices: Any = None, agent_ids: Any = None, **how: Any) -> Any:
        return self._get("get_rewards", 0, indices, agent_ids, **how)

    def add_agent(self, episode: Episode, env_t: int) -> None:
        self.agent_episodes[episode.agent_id] = AgentEpisode(episode)
        self._joined_at[episode.agent_id] = env_t

    def advance(self) -> None:
        vars(self)["env_t"] += 1

    def _latest(self) -> set[Hashable]:
        episodes = self.agent_episodes.items()
        return {agent for agent, one in episodes if self._joined_at[agent] + len(one) == self.env_t}

    def _get(
        self,
        getter: str,
        extra: int,
        indices: Any,
        agent_ids: Any,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
    ) -> Any:
        """`extra` is 1 for the columns that have an item for the reset."""
        chosen = agent_ids if isinstance(agent_ids, list | set | tuple) else [agent_ids]
        agents = [a for a in self.agent_episodes if agent_ids is None or a in chosen]
        read = {agent: getattr(self.agent_episodes[agent], getter) for agent in agents}
        is_one = not (indices is None or isinstance(indices, slice | list | tuple))
        if not env_steps:
            if return_list:
                raise ValueError("return_list=True needs env_steps=True")
            own = {
                agent: read[agent](indices, fill, neg_index_as_lookback=neg_index_as_lookback)
                for agent in agents
                if fill is not None or len(self.agent_episodes[agent]) + extra
            }
            return {agent: values for agent, values in own.items() if is_one or values}

        def at(step: int) -> dict[Hashable, Any]:
            found = {}
            for agent in agents:
                index = step - self._joined_at[agent]
                if fill is not None or 0 <= index < len(self.agent_episodes[agent]) + extra:
                    found[agent] = read[agent](index, fill, neg_index_as_lookback=True)
            return found

        size, asked = self.env_t + extra, [indices] if is_one else indices
        steps = places_of(asked, size, neg_index_as_lookback, shorten=False)
        if fill is None:
            inside = [step for step in steps if 0 <= step < size]
            if len(inside) < len(steps) and not isinstance(indices, slice):
                raise IndexError(f"index {indices} is outside this game of {self.env_t} steps")
            steps = inside
        rows = list(map(at, steps))
        if return_list or is_one:
            return rows if return_list else rows[0]
        columns = {agent: [row[agent] for row in rows if agent in row] for agent in agents}
        return {agent: values for agent, values in columns.items() if values}
