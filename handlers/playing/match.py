"""One evaluation, from the first reset to the last episode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlbus.events import Bus, EnvStep, EpisodeTracker
from rlbus.handlers.playing.environments import Single
from rlbus.handlers.playing.limit import Limit
from rlbus.handlers.playing.shares import Shares
from rlbus.handlers.playing.video import Video
from rlbus.utils.trees import take_rows

_UNKNOWN = (
    "Evaluate: an episode was cut before the Monitor or RecordEpisodeStatistics inside could "
    "report it, and a wrapper outside changes the rewards, so its return is unknown; give the "
    "environment a TimeLimit inside them, no longer than max_steps"
)


class Match:
    """Plays a policy in an environment that is on the bus.

    Attributes:
        shares: What has been counted.
        cut: How many of those episodes reached `max_steps`.
    """

    def __init__(
        self,
        env: Single,
        policy: Callable[[Any], Any],
        episodes: int,
        max_steps: int,
        video: Video | None,
    ) -> None:
        self._env, self._policy, self._video = env, policy, video
        self.shares, self.cut = Shares(episodes, env.slots), 0
        self._limit = Limit(max_steps, env.slots)
        self._first_share = self.shares.owed[0]

    def play(self, bus: Bus, source: str, seed: int | None) -> None:
        with bus.add(self.shares, source=source), bus.add(self._limit, source=source):
            while self.shares.owed.any():
                self._play_from_reset(bus, seed)
                seed = None

    def _play_from_reset(self, bus: Bus, seed: int | None) -> None:
        """Play until every slot has played its share, or was cut and needs a reset."""
        env, shares = self._env, self.shares
        obs = env.reset(seed)
        shares.resume()
        self._film()
        while shares.playing.any():
            counted = shares.playing.copy()
            obs, ended = env.step(self._policy(obs))
            if shares.is_unknown:
                raise RuntimeError(_UNKNOWN)
            if self._limit.cut.size:
                self._set_aside(bus, counted)
            self._film(shows_next=env.resets_itself and ended[0])
            if shares.playing.any() and ended.any():
                obs = env.restart(obs, ended)

    def _set_aside(self, bus: Bus, counted: Any) -> None:
        """The slots that were cut wait for a reset, though the environment goes on with them."""
        cut, step, self._limit.cut = self._limit.cut, self._limit.step, self._limit.cut[:0]
        mine, known = cut[counted[cut]], self._env.monitored_returns()
        if known is not None and not np.allclose(
            np.take(known, mine), self.shares.returns[mine], 1e-3, 1e-3, equal_nan=True
        ):
            raise RuntimeError(_UNKNOWN)
        self.cut += len(mine)
        self.shares.playing[cut] = False
        if step is not None and self.shares.playing.any():
            rows = cut if step.slots is None else np.isin(step.slots, cut).nonzero()[0]
            bus.emit(EnvStep.start(take_rows(step.raw_obs, rows), cut, source=step.source))
            for one in bus.handlers:
                if isinstance(one, EpisodeTracker) and one.source == step.source:
                    one.mark_pieces(cut)

    def _film(self, shows_next: bool = False) -> None:
        if self._video is not None:
            if not shows_next:
                self._video.add(self._env.frame())
            if self.shares.owed[0] < self._first_share:
                self._video = None
