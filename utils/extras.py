"""Saying which extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put this around the imports of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed; it comes with rlbus's extra {extra!r}: "
            f'run pip install ".[{extra}]" in a clone of rlbus',
            name=error.name,
        ) from error
