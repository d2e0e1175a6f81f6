"""Noticing that an evaluation scores an Atari game's lives, and not its games."""

import math
import warnings

from rlbus.adapters.gymnasium.final_steps import is_summary
from rlbus.events import EpisodeEnd
from rlbus.utils.checks import as_number


class LivesWarning:
    """Warns once if an episode ends while the game inside the wrappers goes on."""

    def __init__(self) -> None:
        self._has_warned = False

    def on_episode_end(self, event: EpisodeEnd) -> None:
        if not self._has_warned and (evidence := _evidence(event)):
            self._has_warned = True
            warnings.warn(
                f"{evidence}: source {event.source!r} seems to score lives in place of games. "
                "Build its environment without EpisodicLifeEnv, terminal_on_life_loss or "
                "episodic_life",
                RuntimeWarning,
                stacklevel=2,
            )


def _evidence(event: EpisodeEnd) -> str | None:
    episode = event.episode
    info, total = episode.get_infos(-1), episode.get_return()
    if episode.is_terminated and "episode_frame_number" in info and as_number(info.get("lives")):
        return f"an episode ended with {info['lives']} lives left"
    summary = info.get("episode")
    is_longer = is_summary(summary) and summary["l"] > len(episode)
    if is_longer and not math.isclose(summary["r"], total, rel_tol=1e-3, abs_tol=1e-5):
        return f"a wrapper inside reports a return of {summary['r']:g} where the bus saw {total:g}"
    return None
