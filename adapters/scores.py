"""Finding out whether the rewards and endings that reach an adapter are the game's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlbus.adapters.stream import Stream
from rlbus.events import Bus, EnvStep, Priority
from rlbus.events.types.info_columns import info_columns

Call = Callable[..., Sequence[Any]]
"""Calls a method, by its name, on each of a vector's gymnasium environments."""

_ATARI = {"lives", "episode_frame_number"}
_MONITORS = ("Monitor", "RecordEpisodeStatistics")
_CLIPPERS = ("ClipReward", "ClipRewardEnv")
LIVES = (
    "its episodes end on a lost life, so their returns are no game's score; turn off episodic_life "
    "or terminal_on_life_loss, or use EpisodicLifeEnv with a Monitor or RecordEpisodeStatistics "
    "inside it"
)


def follow_scores(stream: Stream, bus: Bus, call: Call | None) -> None:
    """Tell the tracker if games span episodes, and refuse those whose score nothing reports."""
    lives = _Lives(stream)
    lives.subscription = bus.subscribe(
        EnvStep, lives.check, Priority.CONNECT + 1, source=stream.tracker.source
    )
    stream.leaving.callback(lives.subscription.cancel)
    if call is None:
        return
    is_atari = _all_have(call, "ale")
    if is_atari or _all_have(call, "lives"):
        if _all_have(call, "get_episode_rewards") or _values(call, "_stats_key") == {"episode"}:
            stream.tracker.expects_reports = True
        if True in _values(call, "terminal_on_life_loss"):  # its reset begins a new game
            raise ValueError(f"this environment is refused, as {LIVES}")
    if is_atari and _clips_unreported(call("__str__")[0].split("<")):
        raise ValueError(
            "this emulator's rewards are clipped, so its returns are no game's score; put a "
            "Monitor or RecordEpisodeStatistics inside the clipping, or clip in the pipeline, "
            "with rlbus.connectors.ClipReward"
        )


def _all_have(call: Call, name: str) -> bool:
    return all(call("has_wrapper_attr", name))


def _values(call: Call, name: str) -> set[Any]:
    return set(call("get_wrapper_attr", name)) if _all_have(call, name) else set()


def _clips_unreported(wrappers: list[str]) -> bool:
    """The names go from the outermost in."""
    known = [name for name in wrappers if name in _MONITORS + _CLIPPERS]
    return bool(known) and known[-1] in _CLIPPERS


class _Lives:
    """Raises if an Atari episode ends on a lost life, and nothing will report the game."""

    subscription: Any

    def __init__(self, stream: Stream) -> None:
        self._tracker = stream.tracker
        self._lives = np.zeros(stream.num_envs)
        self._is_atari = False

    def check(self, event: EnvStep) -> None:
        if event.runner is not None:  # its own runner has checked it
            return
        found = info_columns(event.info, _ATARI, len(event.first), strict=False)
        if not found.keys() >= _ATARI:
            if not (self._is_atari or event.first.all()):
                self.subscription.cancel()
            return
        self._is_atari = True
        slots = np.arange(len(event.first)) if event.slots is None else event.slots
        lives, given = found["lives"]
        lives = lives if given is None else np.where(given, lives, 0)
        is_life = event.terminated & (lives > 0) & (lives < self._lives[slots])
        self._lives[slots] = lives
        if is_life.any() and self._tracker.expects_reports:
            is_life = [bool(event.info_for(row).get("episode")) for row in is_life.nonzero()[0]]
        if any(is_life):
            raise ValueError(f"source {event.source!r} is refused, as {LIVES}")
