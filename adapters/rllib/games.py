"""One call for each step of a multi-agent game, as RLlib makes, from each agent's own events."""

from collections.abc import Callable, Hashable

from attrs import Factory, define

from rlbus.adapters.rllib.stand_ins import GameEpisode
from rlbus.events import (
    EnvAction,
    EpisodeAborted,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStart,
    EpisodeStep,
)


@define
class _Game:
    episode: GameEpisode
    latest: EpisodeEvent
    has_started: bool = False
    due: set[Hashable] = Factory(set)  # the agents that the step under way has yet to reach


class Games:
    """Calls `call(hook, event, episode)`. A game has started once its agents first act."""

    def __init__(self, call: Callable[[str, EpisodeEvent, GameEpisode], None]) -> None:
        self._call = call
        self._games: dict[str, _Game] = {}

    def act(self, event: EnvAction) -> None:
        for game in list(self._games.values()):
            if (game.latest.source, game.latest.runner) == (event.source, event.runner):
                game.due = game.episode.get_agents_to_act()
                if not game.has_started:
                    game.has_started = True
                    self._call("on_episode_start", game.latest, game.episode)

    def hear(self, event: EpisodeEvent) -> None:
        id_ = event.episode.env_episode_id
        if isinstance(event, EpisodeAborted):
            self._games.pop(id_, None)
        elif isinstance(event, EpisodeStart):
            self._join(id_, event)
        elif id_ not in self._games:
            raise RuntimeError(
                "RLlibCallbacks must hear a multi-agent game from its start, and all of its "
                "events: add it before the reset, with no filter but `source`"
            )
        elif isinstance(event, EpisodeStep):
            self._step(self._games[id_], event)
        elif isinstance(event, EpisodeEnd) and event.game_return is not None:
            self._call("on_episode_end", event, self._games.pop(id_).episode)

    def _join(self, id_: str, event: EpisodeEvent) -> None:
        try:
            if id_ not in self._games:
                self._games[id_] = _Game(GameEpisode(id_), event)
                self._call("on_episode_created", event, self._games[id_].episode)
        finally:
            game = self._games[id_]
            game.episode.add_agent(event.episode, game.episode.env_t + bool(game.due))

    def _step(self, game: _Game, event: EpisodeStep) -> None:
        agent = event.episode.agent_id
        if agent in game.due:
            game.due.remove(agent)
            if not game.due:
                game.episode.advance()
                self._call("on_episode_step", event, game.episode)
        elif game.has_started and len(event.episode) == 1:  # it joined and left within one step
            game.episode.add_agent(event.episode, game.episode.env_t + bool(game.due) - 1)
        else:
            raise RuntimeError(
                f"RLlibCallbacks: agent {agent!r} stepped with no EnvAction before it, so the "
                "steps of its game cannot be told apart. Emit one before each step; inside RLlib, "
                "give the callback to config.callbacks itself"
            )
