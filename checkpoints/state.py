"""Collecting the state of everything on a bus, and giving it back: all of it, or none."""

import copy
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from rlbus.checkpoints.format import CheckpointError
from rlbus.events import Bus, EpisodeTracker, StreamHandler
from rlbus.utils.testing import difference

States = dict[str, list[Any]]
"""By label or by source, in the order of adding."""


def label_of(handler: Any) -> str:
    """Name a handler's state: its class, and its `state_key` if it has one."""
    key = getattr(handler, "state_key", None)
    return type(handler).__name__ + ("" if key is None else f"({key})")


class Holders:
    """The objects on a bus that have state, in three kinds."""

    def __init__(self, bus: Bus, ignored: Collection[Any] = ()) -> None:
        self.handlers: States = {}
        self.pipelines: States = {}
        self.streams: States = {}
        """By source, the trackers and wrappers. All their state is per slot."""
        for handler in bus.handlers:
            if any(handler is one for one in ignored):
                continue
            if not hasattr(handler, "state_dict") or getattr(handler, "is_view", False):
                continue
            if not hasattr(handler, "load_state_dict"):
                raise CheckpointError(f"{label_of(handler)} has state_dict but no load_state_dict")
            if not isinstance(handler, StreamHandler):
                self.handlers.setdefault(label_of(handler), []).append(handler)
            else:
                kind = self.pipelines if handler.outlives_subscription else self.streams
                kind.setdefault(handler.source, []).append(handler)
        for streams in self.streams.values():
            # A tracker emits as it loads, so it goes after whatever might refuse.
            streams.sort(key=lambda one: (isinstance(one, EpisodeTracker), label_of(one)))


def states_of(holders: States) -> States:
    return {name: [one.state_dict() for one in group] for name, group in holders.items()}


def match_handlers(present: States, saved: States) -> list[tuple[Any, Any]]:
    def lacking(have: States, want: States) -> list[str]:
        return sorted(name for name in want if len(have.get(name, ())) < len(want[name]))

    problems = []
    if absent := lacking(present, saved):
        problems.append(f"it has state for {absent}, which must be added before restoring")
    if extra := lacking(saved, present):
        problems.append(f"it has no state for {extra}, which can be added after restoring")
    if problems:
        raise CheckpointError("; and ".join(problems))
    for name, (first, *others) in saved.items():
        if any(difference(first, other) for other in others):
            warnings.warn(
                f"several {name} handlers get their states by the order in which they were added; "
                "give each a state_key attribute to tell them apart",
                stacklevel=2,
            )
    return [pair for name in saved for pair in zip(present[name], saved[name], strict=True)]


def match_source(what: str, source: str, present: States, saved: States) -> list[tuple[Any, Any]]:
    found, states = present.get(source, []), saved.get(source, [])
    if len(found) != len(states):
        raise CheckpointError(
            f"it has {len(states)} {what} for source {source!r}, and the bus has {len(found)}"
        )
    return list(zip(found, states, strict=True))


@contextmanager
def all_or_none() -> Iterator[Callable[..., None]]:
    """Give `load(holder, state, **options)`. If the block raises, every load is undone."""
    with ExitStack() as undo:

        def load(holder: Any, state: Mapping[str, Any], **options: Any) -> None:
            before = holder.state_dict()
            if not isinstance(holder, StreamHandler):  # a user's may be its live containers
                before = copy.deepcopy(before)
            undo.callback(functools.partial(holder.load_state_dict, before, **options))
            try:
                holder.load_state_dict(state, **options)
            except Exception as error:
                raise CheckpointError(
                    f"{label_of(holder)} refused its state ({type(error).__name__}: {error})"
                ) from error

        yield load
        undo.pop_all()
