"""Which events a handler declares to be its business."""

from collections.abc import Mapping
from typing import Any, Self

from attrs import fields, frozen

from rlbus.events.types.base import Event, check_event_class
from rlbus.events.types.run import AlgorithmEnd, AlgorithmInit, CheckpointLoaded, CheckpointSaved

_OF_THE_WHOLE_RUN = (AlgorithmInit, AlgorithmEnd, CheckpointSaved, CheckpointLoaded)


def by_class(setting: Any, cls: type[Event], default: Any) -> Any:
    """Read a setting that is one value, or a dict in which the nearest base class counts."""
    if not isinstance(setting, Mapping):
        return setting
    return next((setting[base] for base in cls.__mro__ if base in setting), default)


@frozen
class Scope:
    """A handler's attributes of these names. Each is one value, or a dict by event class."""

    hears_source: Any = None
    hears_relayed: Any = True
    rank_zero_only: Any = False
    reads_steps: Any = True

    @classmethod
    def of(cls, handler: object) -> Self:
        return cls(*(getattr(handler, one.name, one.default) for one in fields(cls)))

    def __attrs_post_init__(self) -> None:
        for one in fields(Scope):
            setting = getattr(self, one.name)
            kind, wanted = (bool, "True or False") if one.default is not None else _A_SOURCE
            for cls, value in (
                setting.items() if isinstance(setting, Mapping) else [(Event, setting)]
            ):
                check_event_class(cls)
                if not isinstance(value, kind):
                    raise TypeError(f"{one.name} must be {wanted}, found {value!r}")

    def source_for(self, cls: type[Event]) -> str | None:
        return (
            None if issubclass(cls, _OF_THE_WHOLE_RUN) else by_class(self.hears_source, cls, None)
        )

    def covers(self, cls: type[Event], source: str, is_relayed: bool, rank: int) -> bool:
        return (
            self.source_for(cls) in (None, source)
            and (not is_relayed or by_class(self.hears_relayed, cls, True))
            and not (rank and by_class(self.rank_zero_only, cls, False))
        )


_A_SOURCE: tuple[Any, str] = (str | None, "a source's name or None")
