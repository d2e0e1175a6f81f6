"""Events about the rollouts of language models and agents. A trace has their episodes instead."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from attrs import Factory, define, field

from rlbus.events.types.base import Event


@define(kw_only=True, eq=False)
class RolloutEvent(Event):
    """Base of the events about one rollout.

    Attributes:
        task: What it is asked, such as a problem's id or its prompt.
        group: Shared by the rollouts that are compared with each other, or `None`.
        version: Which weights play it.
    """

    task: Any = None
    group: Hashable = None
    version: Any = None


@define(kw_only=True, eq=False)
class RolloutStart(RolloutEvent):
    """A rollout begins."""


@define(kw_only=True, eq=False)
class RolloutEnd(RolloutEvent):
    """A rollout is over, however it went. This follows its `EpisodeEnd` or `EpisodeAborted`.

    One that ended with no score has no return, and so has neither of those.

    Attributes:
        total: Its return, or `None` if it has no score or failed.
        scores: Each score by name, with `None` where there is none.
        tokens: Its length.
        truncated: Whether it was cut short.
        messages: What was said, in order.
        lag: How many versions behind it was, or `None` if that is unknown.
        seconds: How long it took.
        reason: If it failed, the name of the exception's class.
        error: That exception's message.
    """

    total: float | None = None
    scores: dict[str, float | None] = Factory(dict)
    tokens: int = 0
    truncated: bool = False
    messages: list[Any] = field(factory=list, repr=False)
    lag: float | None = None
    seconds: float = 0.0
    reason: str | None = None
    error: str | None = None


@define(kw_only=True, eq=False)
class TranscriptsOpened(Event):
    """This run's rollouts are being written to `path`. That is how its trace names the file."""

    path: str | Path | None = None
