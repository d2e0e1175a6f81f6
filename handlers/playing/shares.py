"""Counting an evaluation's episodes."""

import sys

import numpy as np

from rlbus.events import EpisodesAborted, EpisodesEnded
from rlbus.handlers.episode_window import Ended, EpisodeWindow
from rlbus.handlers.metrics import AFTER_USERS


class Shares:
    """Takes a fixed number of episodes from each slot. The first to end would be the short ones.

    A game is one episode of slot 0, whichever slots its agents have.

    Attributes:
        owed: How many episodes each slot has yet to play.
        playing: The slots whose present episode counts.
        returns: The return of each slot's last counted episode.
        is_unknown: Whether an episode that counts has ended with a return that nobody knows.
    """

    priority = AFTER_USERS
    hears_relayed = False

    def __init__(self, episodes: int, slots: int) -> None:
        self.owed = episodes // slots + (np.arange(slots) < episodes % slots)
        self.playing = np.zeros(slots, bool)
        self.returns = np.zeros(slots)
        self.is_unknown = False
        self.window = EpisodeWindow(sys.maxsize)  # a game has any number of agents' episodes

    def resume(self) -> None:
        """Count the slots that owe episodes, after a reset."""
        self.playing = self.owed > 0

    def on_episodes_ended(self, event: EpisodesEnded) -> None:
        if event.agent_ids is not None:
            self.window.add(Ended.of(event))
            slots = np.zeros(int(event.game_return is not None), np.intp)
        else:
            rows = self.playing[event.slots]
            custom = {key: column[rows] for key, column in event.custom.items()}
            self.window.add(Ended(event.returns[rows], event.lengths[rows], custom, None, None))
            slots = event.slots[rows]
            self.returns[slots] = event.returns[rows]
        self.owed[slots] -= 1
        self.playing[slots] = self.owed[slots] > 0

    def on_episodes_aborted(self, event: EpisodesAborted) -> None:
        if event.game_id is None and not event.closing:
            self.is_unknown |= bool((self.playing[event.slots] & (event.lengths > 0)).any())
