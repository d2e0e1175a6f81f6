"""What the driver and its runners send each other."""

import io
import pickle
import traceback
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, Self

import ray.cloudpickle
import ray.util

from rlbus.events import Bus, EpisodeEvent, Event, StepEvent, Stop, event_classes

Heard = frozenset[str]
"""The event classes that the driver hears."""


class RunnerError(RuntimeError):
    """A runner raised, could not be started, or was lost too often.

    The message has the runner's traceback, and `__cause__` is its exception if that pickles.

    Attributes:
        runner: The runner's index, or `None` if no one runner is to blame.
    """

    def __init__(self, message: str, runner: int | None = None) -> None:
        super().__init__(message)
        self.runner = runner


class Order(NamedTuple):
    """The driver's state, which comes with every call, so that no runner can fall behind."""

    statistics: dict[str, Any]
    training: list[bool]
    heard: Heard
    settings: Sequence[dict[str, Any]] = ()  # for each member, those that have been assigned


class Update(NamedTuple):
    """How an episode has changed since the driver was last told about it."""

    id_: str
    slot: int
    is_last: bool
    terminated: bool
    truncated: bool
    totals: tuple[float, int, float] | None  # return, length and duration, once it has started
    items: tuple[list[Any], ...]  # the new observations, actions, rewards and infos
    edits: list[Any]  # to custom_data


class Note(NamedTuple):
    """An event, an update to an episode, or both."""

    key: str | None  # the event's class; a script's own class would otherwise travel whole
    fields: dict[str, Any]
    update: Update | None
    rows: "list[Note] | None" = None  # of a batch, if the driver is to have its episodes


class Reply(NamedTuple):
    """All that a round produced. It arrives whole or not at all."""

    batch: dict[str, Any]
    progress: Any  # the runner's steps and episodes: at its last reply, then before and after steps
    statistics: dict[str, Any]
    notes: list[bytes]  # pickled apart: loaded all at once, they keep the garbage collector busy
    ticks: list[int]  # for each note, its row of `progress`
    stops: tuple[Stop, ...]


class Failure(NamedTuple):
    """An exception, as text too, since not every one survives pickling."""

    text: str
    pickled: bytes | None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        text = "".join(traceback.format_exception(error))
        try:
            return cls(text, pack(error, "the exception"))
        except TypeError:
            return cls(text, None)

    def as_error(self, runner: int) -> RunnerError:
        error = RunnerError(f"runner {runner} raised:\n\n{self.text.rstrip()}", runner)
        try:
            error.__cause__ = pickle.loads(self.pickled or b"")
        except Exception:
            error.__cause__ = None
        return error


def key_of(cls: type[Event]) -> str:
    """Name an event class alike in every process."""
    return f"{cls.__module__}.{cls.__name__}"


def classes_by_key() -> dict[str, type[Event]]:
    return {key_of(cls): cls for named in event_classes().values() for cls in named}


def heard_by(bus: Bus, unwanted: Container[type[Event]]) -> Heard:
    """Name what to relay: steps, episodes and the user's own events, if the driver hears them."""
    return frozenset(
        key
        for key, cls in classes_by_key().items()
        if issubclass(cls, EpisodeEvent | StepEvent) or not key.startswith("rlbus.")
        if cls not in unwanted and bus.hears(cls, relayed=True)
    )


def pack(value: Any, name: str) -> bytes:
    """Pickle a value, or say what it is and what in it is to blame."""
    try:
        packed: bytes = ray.cloudpickle.dumps(value)
    except Exception as error:
        raise unsendable(value, name, error) from error
    return packed


def unpack(packed: bytes, name: str) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise TypeError(f"{name} cannot be loaded in this process: {error!r}") from error


def unsendable(value: Any, name: str, error: Exception) -> TypeError:
    _, blamed = ray.util.inspect_serializability(value, name, print_file=io.StringIO())
    paths = sorted({" -> ".join(map(str, one.path)) for one in blamed} - {name})
    where = f" (through {', '.join(paths)})" if paths else ""
    return TypeError(f"{name} cannot be sent to another process{where}: {error}")
