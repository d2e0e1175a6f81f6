"""The objects on a bus that hold state, and loading into all of them or none."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from rlbus.checkpoints.format import CheckpointError, States
from rlbus.events import Bus, EpisodeTracker, StreamHandler
from rlbus.events.bus.protocols import Stateful, has_state, state_key_of
from rlbus.utils import arrays
from rlbus.utils.archive import ArchiveError, check_storable
from rlbus.utils.testing import difference
from rlbus.utils.trees import is_container, leaves

if TYPE_CHECKING:
    from rlbus.connectors import Pipeline

Load = Callable[..., None]

Pairs = list[tuple[Any, Any]]
"""Holders, each with the state that it is to load."""


def label_of(handler: object) -> str:
    """Name a handler's state: its class, and its `state_key` if it has one."""
    key = state_key_of(handler)
    return type(handler).__name__ + ("" if key is None else f"({key})")


class Holders:
    """The objects on a bus that have state, in three kinds."""

    def __init__(self, bus: Bus) -> None:
        self.handlers: States = {}
        self.pipelines: States = {}
        self.streams: States = {}
        """By source, the trackers and wrappers. All their state is per slot."""
        for handler in filter(has_state, bus.handlers):
            if not callable(getattr(handler, "load_state_dict", None)):
                raise CheckpointError(f"{label_of(handler)} has state_dict but no load_state_dict")
            if not isinstance(handler, StreamHandler):
                self.handlers.setdefault(label_of(handler), []).append(handler)
            elif not (_is_pipeline(handler) and handler.is_view):
                kind = self.pipelines if handler.outlives_subscription else self.streams
                kind.setdefault(handler.source, []).append(handler)
        for streams in self.streams.values():
            # A tracker emits as it loads, so it goes after whatever might refuse.
            streams.sort(key=lambda one: (isinstance(one, EpisodeTracker), label_of(one)))

    def match_handlers(self, saved: States) -> Pairs:
        have, want = Counter(labels(self.handlers)), Counter(labels(saved))
        problems = []
        if absent := sorted(want - have):
            problems.append(f"it has state for {absent}, which must be added before restoring")
            problems[0] += " (for the weights alone, restore with a Checkpoint that is on no bus)"
        if extra := sorted(have - want):
            problems.append(f"it has no state for {extra}, which can be added after restoring")
        if problems:
            raise CheckpointError("; and ".join(problems))
        for name, (first, *others) in saved.items():
            if any(difference(first, other) for other in others):
                warnings.warn(
                    f"several {name} handlers get their states by the order in which they were "
                    "added; give each a state_key attribute to tell them apart",
                    stacklevel=2,
                )
        return [p for name in saved for p in zip(self.handlers[name], saved[name], strict=True)]

    def match(self, source: str, pipelines: list[Any] | None, slots: list[Any] | None) -> Pairs:
        """Pair one source's pipelines and streams with those of the states that are given."""
        pairs = Pairs()
        for what, found, states in (
            ("pipeline(s)", self.pipelines.get(source, []), pipelines),
            ("holder(s) of per-slot state", self.streams.get(source, []), slots),
        ):
            if states is not None and len(found) != len(states):
                raise CheckpointError(
                    f"it has {len(states)} {what} for source {source!r}, "
                    f"and the bus has {len(found)}"
                )
            pairs += zip(found, states or (), strict=False)
        return pairs


def _is_pipeline(handler: object) -> TypeGuard["Pipeline"]:
    from rlbus.connectors import Pipeline  # gymnasium is slow to import

    return isinstance(handler, Pipeline)


def pipelines_among(holders: list[Any]) -> list["Pipeline"]:
    return list(filter(_is_pipeline, holders))


def labels(groups: States) -> list[str]:
    return [name for name, group in groups.items() for _ in group]


def states_of(holders: States) -> States:
    return {name: [one.state_dict() for one in group] for name, group in holders.items()}


def refuse_unstorable(holder: Stateful, name: str) -> None:
    """Raise `CheckpointError` if the holder's present state could not be written."""
    try:
        state = holder.state_dict()
    except Exception:  # it may have none until it has heard its first events
        return
    try:
        check_storable(state, name)
    except ArchiveError as error:
        raise CheckpointError(f"cannot checkpoint this run: {error}") from None


@contextmanager
def all_or_none(path: Path) -> Iterator[Load]:
    """Give `load(holder, state, name, **options)`. If the block raises, every load is undone."""
    with ExitStack() as undo:

        def load(holder: Any, state: Any, name: str | None = None, **options: Any) -> None:
            before = holder.state_dict()
            # What was made under torch.inference_mode can be loaded into only under it.
            own = list(filter(arrays.is_tensor, leaves(before, is_container)))

            def put(state: Any) -> None:
                with arrays.editing(own):
                    holder.load_state_dict(state, **options)

            if not isinstance(holder, StreamHandler):  # a user's may be its live containers
                with arrays.editing(own):
                    before = copy.deepcopy(before, {id(one): arrays.copy(one) for one in own})
            elif _is_pipeline(holder):  # a load freezes what was frozen, and thaws nothing
                for member in holder.connectors():
                    undo.callback(setattr, member, "training", member.training)
            undo.callback(put, before)
            try:
                put(state)
            except Exception as error:
                raise CheckpointError(
                    f"{name or label_of(holder)} refused its state "
                    f"({type(error).__name__}: {error})"
                ) from error

        try:
            yield load
        except CheckpointError as error:
            raise CheckpointError(f"cannot restore {path}: {error}") from error.__cause__
        undo.pop_all()
