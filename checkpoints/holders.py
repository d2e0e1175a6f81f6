"""The objects on a bus that hold state, and what they are called in a checkpoint."""

from typing import Any

from rlbus.checkpoints.format import CheckpointError, States
from rlbus.events import Bus, EpisodeTracker, StreamHandler
from rlbus.events.bus.protocols import has_state, state_key_of
from rlbus.utils.archive import ArchiveError, check_storable
from rlbus.utils.testing import difference


def label_of(handler: object) -> str:
    """Name a handler's state: its class, and its `state_key` if it has one."""
    key = state_key_of(handler)
    return type(handler).__name__ + ("" if key is None else f"({key})")


class Holders:
    """The objects on a bus that have state, in three kinds."""

    def __init__(self, bus: Bus) -> None:
        self.handlers: States = {}
        """By label. A pipeline that is on no bus, and that a handler holds, counts as one."""
        self.pipelines: States = {}
        self.streams: States = {}
        """By source, the trackers and wrappers. All their state is per slot."""
        self.held: dict[str, Any] = {}
        """Those pipelines again, by the name that their handler gives."""
        handlers = bus.handlers
        for handler in filter(has_state, handlers):
            if not callable(getattr(handler, "load_state_dict", None)):
                raise CheckpointError(f"{label_of(handler)} has state_dict but no load_state_dict")
            if not isinstance(handler, StreamHandler):
                self.handlers.setdefault(label_of(handler), []).append(handler)
            elif not getattr(handler, "is_view", False):
                kind = self.pipelines if handler.outlives_subscription else self.streams
                kind.setdefault(handler.source, []).append(handler)
        for streams in self.streams.values():
            # A tracker emits as it loads, so it goes after whatever might refuse.
            streams.sort(key=lambda one: (isinstance(one, EpisodeTracker), label_of(one)))
        for handler in handlers:
            for name, pipeline in held_by(handler).items():
                is_known = any(pipeline is one for one in (*handlers, *self.held.values()))
                if pipeline.input_spaces is not None and not is_known:
                    self.handlers[held_label(name)], self.held[name] = [pipeline], pipeline

    def refuse_unstorable(self) -> None:
        for label, group in self.handlers.items():
            for index, handler in enumerate(group):
                refuse_unstorable(present_state(handler), f"{label}[{index}]")
        for source, group in self.pipelines.items():
            for pipeline in group:
                refuse_unstorable(present_state(pipeline), f"the pipeline of {source!r}: state")

    def refuse_twins(self) -> None:
        """Refuse handlers that would get each other's states if they came in another order."""
        for label, (first, *others) in self.handlers.items():
            # Those that share a key say that they keep the same state, as two EarlyStops may.
            if others and (
                state_key_of(first) is None
                or any(difference(present_state(first), present_state(one)) for one in others)
            ):
                raise CheckpointError(
                    f"a checkpoint cannot tell the {len(others) + 1} {label} handlers apart; give "
                    "each a state_key attribute of its own"
                )


def held_by(handler: object) -> dict[str, Any]:
    """Return a handler's `held_pipelines` by name, each view as the pipeline that it follows."""
    held = getattr(handler, "held_pipelines", {}).items()
    return {name: one.origin if one.is_view else one for name, one in held if one.members}


def held_label(name: str) -> str:
    return f"Pipeline({name})"


def is_pipeline(holder: object) -> bool:
    if not isinstance(holder, StreamHandler):
        return False
    from rlbus.connectors import Pipeline  # gymnasium is slow to import

    return isinstance(holder, Pipeline)


def is_sharded(holder: object) -> bool:
    """Tell whether this is a ZeRO optimiser, whose `optim` has this rank's part of the state."""
    return hasattr(holder, "consolidate_state_dict") and hasattr(holder, "optim")


def labels(groups: States) -> list[str]:
    return [name for name, group in groups.items() for _ in group]


def states_of(holders: States) -> States:
    return {name: [one.state_dict() for one in group] for name, group in holders.items()}


def present_state(holder: Any) -> Any:
    """Return a holder's state, or `None`: it may have none until it has heard its first events."""
    try:
        return holder.state_dict()
    except Exception:
        return None


def refuse_unstorable(state: Any, name: str) -> None:
    try:
        check_storable(state, name)
    except ArchiveError as error:
        raise CheckpointError(f"cannot checkpoint this run: {error}") from None
