"""An evaluation's own time limit."""

import numpy as np

from rlbus.events import EnvStep, EpisodesAborted, EpisodesEnded, Priority
from rlbus.utils.types import Slots


class Limit:
    """Truncates each episode, or game, that reaches a length, so that it ends as any other does.

    Attributes:
        cut: The slots of the last cut, until someone clears it. A game is slot 0.
        step: The step that it was made on.
    """

    priority = Priority.CONNECT + 1
    hears_relayed = False

    def __init__(self, max_steps: int, slots: int) -> None:
        self.cut: Slots = np.zeros(0, np.intp)
        self.step: EnvStep | None = None
        self._max_steps, self._lengths = max_steps, np.zeros(slots, int)
        self._agents: set[int] = set()

    def on_env_step(self, event: EnvStep) -> None:
        slots = np.arange(len(event.first)) if event.slots is None else event.slots
        if event.agent_ids is not None:
            self._limit_game(event, slots)
            return
        self._lengths[slots] += ~event.first
        goes_on = ~(event.first | event.terminated | event.truncated)
        if (is_cut := goes_on & (self._lengths[slots] >= self._max_steps)).any():
            event.truncated = event.truncated | is_cut
            self.cut, self.step = slots[is_cut], event

    def on_episodes_ended(self, event: EpisodesEnded) -> None:
        if event.agent_ids is None:
            self._lengths[event.slots] = 0
        elif event.game_return is not None:
            self._lengths[0] = 0

    def on_episodes_aborted(self, event: EpisodesAborted) -> None:
        if event.game_id is None:
            self._lengths[event.slots] = 0

    def _limit_game(self, event: EnvStep, slots: Slots) -> None:
        """One step of a game is several events: those who join, and then the transitions."""
        length = self._lengths[0] = self._lengths[0] + (event.env_steps or 0)
        if event.first.any():
            if not length or length + 1 < self._max_steps:  # or it joins too late to act
                self._agents.update(slots.tolist())
            return
        if length >= self._max_steps:
            event.truncated = event.truncated | ~event.terminated
        self._agents.difference_update(slots[event.terminated | event.truncated].tolist())
        if length >= self._max_steps and not (self._agents or event.game_over):
            event.game_over, self.cut = True, np.zeros(1, np.intp)
