"""Counting an evaluation's episodes."""

import sys

import numpy as np

from rlbus.events import Episode, EpisodeAborted, EpisodeEnd, EpisodeStart
from rlbus.events.bus.hooks import local_only
from rlbus.handlers.episode_window import Ended, EpisodeWindow
from rlbus.handlers.metrics import AFTER_USERS


class Shares:
    """Takes a fixed number of episodes from each slot. The first to end would be the short ones.

    A game is one episode of slot 0, whichever slots its agents have.
    """

    priority = AFTER_USERS

    def __init__(self, episodes: int, slots: int) -> None:
        self.owed = episodes // slots + (np.arange(slots) < episodes % slots)
        self.playing = self.owed > 0
        self.window = EpisodeWindow(sys.maxsize)  # a game has any number of agents' episodes
        self.cut = 0
        self._open: dict[int, Episode] = {}
        self._game_so_far = 0.0  # what the agents who have left the game took with them

    def resume(self) -> None:
        """Count again the slots that were cut, after a reset."""
        self.playing = self.owed > 0

    @local_only
    def on_episode_start(self, event: EpisodeStart) -> None:
        if event.episode.agent_id is not None or self.playing[event.env_index]:
            self._open[event.env_index] = event.episode

    def on_episode_aborted(self, event: EpisodeAborted) -> None:
        self._close(event)

    def on_episode_end(self, event: EpisodeEnd) -> None:
        if not self._close(event):
            return
        if event.episode.agent_id is None:
            self._count(event.env_index, event.episode)
        elif event.game_return is None:
            self.window.add(Ended.one(event.episode))
            self._game_so_far += event.episode.get_return()
        else:
            self._count(0, event.episode, event.game_return, event.game_length)

    def cut_episodes(self, length: int) -> None:
        """Count as they are those of the open episodes that have reached this length."""
        for slot in [slot for slot, episode in self._open.items() if len(episode) >= length]:
            self._count(slot, self._open.pop(slot))
            self._stop(slot)

    def cut_game(self, length: int) -> None:
        """Count a game of this length as it is."""
        (*others, last), self._open = self._open.values(), {}
        total = self._game_so_far + sum(episode.get_return() for episode in (*others, last))
        for episode in others:
            self.window.add(Ended.one(episode))
        self._count(0, last, total, length)
        self._stop(0)

    def _close(self, event: EpisodeEnd | EpisodeAborted) -> bool:
        is_counted = self._open.get(event.env_index) is event.episode
        if is_counted:
            del self._open[event.env_index]
        return is_counted

    def _count(
        self,
        slot: int,
        episode: Episode,
        game_return: float | None = None,
        game_length: int | None = None,
    ) -> None:
        self.window.add(Ended.one(episode, game_return, game_length))
        self.owed[slot] -= 1
        self.playing[slot], self._game_so_far = self.owed[slot] > 0, 0.0

    def _stop(self, slot: int) -> None:
        self.playing[slot] = False
        self.cut += 1
