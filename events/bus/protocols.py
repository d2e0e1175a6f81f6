"""What the bus and checkpoints ask of a handler, beside its `on_<event>` hooks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, TypeGuard, TypeVar, cast, runtime_checkable

from rlbus.events.types.endings import EpisodesEnded
from rlbus.events.types.run import Stop
from rlbus.utils.types import State

T = TypeVar("T")


class Handler(Protocol):
    """A handler's life on a `Bus`. A handler defines only those of the three that it needs."""

    def attach(self, bus: Any) -> None:
        """Called by `bus.add`, before the hooks are subscribed."""

    def detach(self, bus: Any) -> None:
        """Called once its last subscription to that bus is cancelled."""

    def close(self) -> None:
        """Called by `bus.close`, while the bus can still emit."""


class Stateful(Protocol):
    """A handler whose state checkpoints keep, under its class's name.

    An attribute `state_key` tells two handlers of one class apart.
    """

    def state_dict(self) -> State:
        """Return the state as numbers, text, bytes, arrays and containers of those."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave, or raise and change nothing."""


class Ranks(Protocol):
    """The processes of one distributed run, as `bus.ranks` gives them."""

    endings: Sequence[tuple[int, EpisodesEnded]]
    """All ranks' training episodes of the latest pooling, by time, each batch after its rank."""

    @property
    def size(self) -> int:
        """How many ranks there are."""

    def gather(self, value: T, moment: str = "a gather", *, everywhere: bool = True) -> list[T]:
        """Return every rank's value, in order of rank. Every rank must call this, in step.

        Args:
            value: Anything that pickles.
            moment: Where the program is. Ranks that differ in it get an error that names both.
            everywhere: If false, the values go to rank 0 alone, and the others get an empty list.

        Raises:
            RuntimeError: Another rank has died, has failed or is out of step.
        """

    def defer_stop(self, stop: Stop) -> None:
        """Hold a stop request until all ranks agree: one that left alone would hang the others."""

    def shared(self, find: Callable[[], Path | None]) -> AbstractContextManager[Path | None]:
        """Give every rank, within the block, the folder that `find` gives on rank 0."""


@runtime_checkable
class Pooled(Protocol):
    """A handler that learns what it heard on the other ranks. Every rank must have it.

    Shares are exchanged before any handler hears a result, or the end of a run that went well.
    """

    def begin_pooling(self) -> None:
        """From now on, keep what is new apart."""

    def take_share(self) -> Any:
        """Return what this rank added since the last merge or load, in a form that pickles."""

    def merge_shares(self, shares: Sequence[Any]) -> None:
        """Take every rank's share, this one's included, in order of rank."""


def _nothing(*args: object) -> None:
    pass


def lifecycle_of(handler: object) -> Handler:
    """Return the whole `Handler` protocol of any object: what it leaves out does nothing."""
    methods = {name: getattr(handler, name, None) for name in ("attach", "detach", "close")}
    whole = {name: method if callable(method) else _nothing for name, method in methods.items()}
    return cast(Handler, SimpleNamespace(**whole))


def has_lifecycle(handler: object) -> bool:
    """Tell whether an object has any part of the `Handler` protocol."""
    return any(method is not _nothing for method in vars(lifecycle_of(handler)).values())


def has_state(handler: object) -> TypeGuard[Stateful]:
    """Tell whether an object offers its state. One that cannot load it again is still counted."""
    return callable(getattr(handler, "state_dict", None))


def state_key_of(handler: object) -> object:
    """Return a handler's `state_key`, or `None`."""
    return getattr(handler, "state_key", None)
