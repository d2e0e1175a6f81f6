"""The logger that an algorithm's hook gets outside RLlib, and where each logger's keys belong."""

from collections.abc import Mapping
from typing import Any

from rlbus.utils.containers import force_tuple
from rlbus.utils.metrics import MetricsLogger


def place_of(source: str) -> tuple[str, ...]:
    """Return the path in a result under which RLlib has the figures of this source's runners."""
    above = {"train": (), "eval": ("evaluation",)}.get(source, (source,))
    return (*above, "env_runners")


class AlgorithmLogger(MetricsLogger):
    """As in RLlib, it reaches the runners' keys too, by their paths in the result."""

    def __init__(self, runners: Mapping[str, MetricsLogger]) -> None:
        super().__init__()
        self._runners = runners

    def __contains__(self, key: Any) -> bool:
        return self._of_runners(key) is not None or super().__contains__(key)

    def peek(self, key: Any = None, *args: Any, **options: Any) -> Any:
        if found := self._of_runners(key):
            return found[0].peek(found[1], *args, **options)
        return super().peek(key, *args, **options)

    def delete(self, *key: Any, key_error: bool = True) -> None:
        if found := self._of_runners(key[0] if len(key) == 1 else key):
            found[0].delete(found[1])
        else:
            super().delete(*key, key_error=key_error)

    def reset(self) -> None:
        super().reset()
        for logger in self._runners.values():
            logger.reset()

    def _of_runners(self, key: Any) -> tuple[MetricsLogger, tuple[Any, ...]] | None:
        path = force_tuple(key)
        for source, logger in self._runners.items():
            place = place_of(source)
            rest = path[len(place) :]
            if rest and path[: len(place)] == place and rest in logger:
                return logger, rest
        return None
