"""Putting the rollouts of language models and agents on a bus."""

import hashlib
import itertools
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from attrs import Factory, define, evolve, field, setters

from rlbus.events.bus.bus import Bus
from rlbus.events.bus.errors import HeldErrors, error_text
from rlbus.events.episodes.episode import Episode
from rlbus.events.types.endings import EpisodesEnded
from rlbus.events.types.episode import EpisodeAborted, EpisodeEnd
from rlbus.events.types.rollouts import RolloutEnd, RolloutStart
from rlbus.utils.checks import as_number, check_flag, check_instance
from rlbus.utils.containers import force_list

_MAX_ID = 200  # characters; a task may be a whole prompt, and a trace repeats it for each episode
_MAX_WAVE = 2**16  # a window keeps a whole one, and a loop may never pause or emit a result


@define(kw_only=True, eq=False)
class Rollout:
    """What `rollout` gives you to fill in.

    Attributes:
        task: As given.
        group: As given. It cannot be changed.
        version: As given.
        messages: What was said, in order: texts, or dicts such as `{"role": ..., "content": ...}`.
        tokens: How many it has used.
        scores: A number for each name, or `None` where the judge cannot say.
        truncated: Set this if it was cut short, as by a limit on tokens or turns.
    """

    task: Any = None
    group: Hashable = field(default=None, on_setattr=setters.frozen)
    version: Any = None
    messages: list[Any] = Factory(list)
    tokens: int = 0
    scores: dict[str, Any] = Factory(dict)
    truncated: bool = False


class _Waves:
    """Gives one tick to the rollouts that overlap in time, up to the next result.

    The last of a batch to end are its longest, so a window that held only those would mislead.
    """

    _ticks = itertools.count()

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open = self._ended = self._iteration = self._tick = 0

    def begin(self) -> None:
        with self._lock:
            if not self._open:
                self._ended = 0
            self._open += 1

    def end(self, iteration: int) -> int:
        with self._lock:
            if self._ended in (0, _MAX_WAVE) or iteration != self._iteration:
                self._tick, self._ended, self._iteration = next(self._ticks), 0, iteration
            self._open -= 1
            self._ended += 1
            return self._tick


_WAVES: WeakKeyDictionary[Bus, dict[str, _Waves]] = WeakKeyDictionary()  # by source


@contextmanager
def rollout(
    bus: Bus,
    *,
    task: Any = None,
    group: Hashable = None,
    version: Any = None,
    source: str = "train",
) -> Iterator[Rollout]:
    """Record one rollout as an episode. Any number may be open, in asyncio tasks and in threads.

    Leaving the block emits the episode's end. Its return is the sum of its scores, each of which
    is a custom number too. Its length, and the clock's steps, are its tokens. With no score it is
    counted on the clock, and enters no mean. An exception or a cancellation emits `EpisodeAborted`
    with the name of its class as the `reason`, and goes on its way.

    Rollouts that overlap in time, between two results, are of one step. So a window of the latest
    episodes has all of them or none, and never the slowest alone.

    >>> bus = Bus()
    >>> _ = bus.subscribe(EpisodeEnd, lambda event: print(event.episode.get_return()))
    >>> with rollout(bus, task="2 + 2") as r:
    ...     r.tokens += 3
    ...     r.scores.update(correct=1, style=0.5, judge=None)
    1.5

    Args:
        bus: The bus to emit on.
        task: What it is asked. It is the custom key `"task"`, as text, for `Metrics(by="task")`.
        group: An id shared by the rollouts that are compared with each other, on any rank.
        version: `bus.clock.iterations` as it was when the weights that play it were made.
        source: Its stream, such as `"eval"`.

    Raises:
        TypeError: `group` is not hashable. On leaving, a score or `tokens` is not a number.
    """
    check_instance("the first argument of rollout", bus, Bus)
    try:
        hash(group)
    except TypeError:
        raise TypeError(f"group must be an id, such as text or a tuple: {group!r:.80}") from None
    one, began = Rollout(task=task, group=group, version=version), time.monotonic()
    bus.clock.has_environment |= source == "train"  # results may come before the first has ended
    waves = _WAVES.setdefault(bus, {}).setdefault(source, _Waves())
    waves.begin()
    try:
        bus.emit(RolloutStart(task=task, group=group, version=version, source=source))
        yield one
        _check(one)
    except BaseException as error:
        waves.end(bus.clock.iterations)
        if not bus.closed:  # a task may be cancelled only as the program ends
            end_rollouts(bus, [failed(_end_of(one, bus, source, began), error)])
        raise
    end_rollouts(bus, [_end_of(one, bus, source, began)], waves.end(bus.clock.iterations))


def failed(end: RolloutEnd, error: BaseException) -> RolloutEnd:
    """Return the end of a rollout that this error cut off."""
    message = error_text(error).partition(": ")[2]
    return evolve(end, total=None, reason=type(error).__name__, error=message)


def end_rollouts(bus: Bus, ends: Sequence[RolloutEnd], tick: int | None = None) -> None:
    """Count and emit some rollouts of one source, which are over together."""
    if not ends:
        return
    source, held = ends[0].source, HeldErrors()
    if source == "train":
        bus.clock.advance(sum(end.tokens for end in ends), sum(not end.reason for end in ends))
    scored = []
    for row, end in enumerate(ends):
        fields: Any = {"episode": _episode_of(end), "env_index": row, "source": source}
        if end.reason:
            held.call(bus.emit, EpisodeAborted(**fields, reason=end.reason))
        elif end.total is not None:
            scored.append(EpisodeEnd(**fields))
    if scored:
        held.call(bus.emit, EpisodesEnded.of(scored, tick))
    for end in ends:  # whatever a handler has raised, or their groups would stay open
        held.call(bus.emit, end)
    held.raise_first()


def _check(one: Rollout) -> None:
    if _count(one.tokens) is None:
        raise TypeError(f"a rollout's tokens must be a count, found {one.tokens!r:.80}")
    check_flag("a rollout's truncated", one.truncated)
    for name, score in check_instance("a rollout's scores", one.scores, dict).items():
        check_instance("the name of a score", name, str)
        if score is not None and as_number(score) is None:
            raise TypeError(f"the score {name!r} must be a number or None, found {score!r:.80}")


def _count(value: Any) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and number >= 0 and number % 1 == 0 else None


def _end_of(one: Rollout, bus: Bus, source: str, began: float) -> RolloutEnd:
    """It must not raise for what `_check` refuses, since a failure is recorded too."""
    given = one.scores.items() if isinstance(one.scores, dict) else ()
    scores = {str(name): as_number(score) for name, score in given}
    known = [score for score in scores.values() if score is not None]
    version = as_number(one.version)
    return RolloutEnd(
        task=one.task,
        group=one.group,
        version=one.version,
        total=float(sum(known)) if known else None,
        scores=scores,
        tokens=_count(one.tokens) or 0,
        truncated=as_number(one.truncated) == 1,
        messages=force_list(one.messages),
        lag=None if version is None else bus.clock.iterations - version,
        seconds=time.monotonic() - began,
        source=source,
    )


def _episode_of(end: RolloutEnd) -> Episode:
    ids = {"task": end.task, "group": end.group}
    custom: dict[str, Any] = {key: _as_text(id_) for key, id_ in ids.items() if id_ is not None}
    return Episode.from_summary(
        episode_return=end.total or 0.0,
        length=end.tokens,
        duration_s=end.seconds,
        terminated=not end.reason and not end.truncated,
        truncated=not end.reason and end.truncated,
        custom_data=custom | {name: one for name, one in end.scores.items() if one is not None},
    )


def _as_text(id_: Any) -> str:
    """Text is never averaged. A digest keeps long ones apart, as prompts often begin alike."""
    number = as_number(id_)
    text = str(id_ if number is None else number)
    if len(text) <= _MAX_ID:
        return text
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()
    return f"{text[:80]}…{text[-80:]} #{digest}"
