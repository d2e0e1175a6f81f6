"""One evaluation, from the first reset to the last episode."""

from collections.abc import Callable
from typing import Any

from rlbus.adapters.gymnasium.lives import LivesWarning
from rlbus.events import Bus
from rlbus.handlers.playing.environments import Game, Single
from rlbus.handlers.playing.shares import Shares
from rlbus.handlers.playing.video import Video


class Match:
    """Plays a policy in an environment that is on the bus."""

    def __init__(
        self,
        env: Single,
        policy: Callable[[Any], Any],
        episodes: int,
        max_steps: int,
        video: Video | None,
    ) -> None:
        self._env, self._policy, self._max_steps, self._video = env, policy, max_steps, video
        self.shares = Shares(episodes, env.slots)
        self._first_share = self.shares.owed[0]

    def play(self, bus: Bus, source: str, seed: int | None) -> None:
        with bus.add(self.shares, source=source), bus.add(LivesWarning(), source=source):
            while self.shares.owed.any():
                self._play_from_reset(seed)
                seed = None

    def _play_from_reset(self, seed: int | None) -> None:
        """Play until every slot has played its share, or was cut and needs a reset."""
        env, shares, is_game = self._env, self.shares, isinstance(self._env, Game)
        shares.resume()
        obs, steps = env.reset(seed), 0
        self._film()
        while shares.playing.any():
            obs, ended = env.step(self._policy(obs))
            steps = 0 if env.slots == 1 and ended.all() else steps + 1
            if steps >= self._max_steps:
                cut = shares.cut_game if is_game else shares.cut_episodes
                cut(self._max_steps)
            self._film(shows_next=env.resets_itself and ended[0])
            if shares.playing.any() and ended.any():
                obs = env.restart(obs, ended)

    def _film(self, shows_next: bool = False) -> None:
        if self._video is not None:
            if not shows_next:
                self._video.add(self._env.frame())
            if self.shares.owed[0] < self._first_share:
                self._video = None
