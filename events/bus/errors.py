"""Holding an error until the work in hand is done, and logging those that cannot be raised."""

import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any


class HeldErrors:
    """Holds what a block or a call raises, so that the rest of a step still happens.

    The first error is kept, unless a later one is an interrupt. The others are logged.

    >>> held = HeldErrors()
    >>> for text in ("x", "2"):
    ...     with held:
    ...         print(int(text))
    2
    >>> held.raise_first()
    Traceback (most recent call last):
    ValueError: invalid literal for int() with base 10: 'x'
    """

    def __init__(self, first: BaseException | None = None) -> None:
        self.first = first

    def keep(self, error: BaseException) -> None:
        """Hold an error that the caller has caught."""
        is_interrupt = not isinstance(error, Exception)
        if self.first is None or (is_interrupt and isinstance(self.first, Exception)):
            self.first = error
        elif error is not self.first:
            log_error("a further error is hidden by the first", error)

    def call(self, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn(*args)`, and hold what it raises."""
        try:
            fn(*args)
        except BaseException as error:
            self.keep(error)

    def raise_first(self) -> None:
        """Raise the error that is held, if there is one, and hold it no longer."""
        if self.first is not None:
            error, self.first = self.first, None
            raise error

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if error is not None:
            self.keep(error)
        return True


def error_text(error: BaseException) -> str:
    """Give an error's class and message, even if its `__str__` fails."""
    return traceback.format_exception_only(error)[0].strip()


def log_error(message: str, error: BaseException, **details: str) -> None:
    """Send a warning to structlog's logger `rlbus`."""
    import structlog  # slow to import, and most runs never get here

    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    structlog.get_logger("rlbus").warning(message, **details, error=error_text(error) + place)
