"""Checks of values that lie on a device, read together so that they cost one transfer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import numpy as np

from rlbus.connectors.errors import ConnectorError
from rlbus.utils import arrays
from rlbus.utils.types import Array

Explain = Callable[..., str]

_GATHERING: ContextVar["Verdicts | None"] = ContextVar("rlbus_verdicts", default=None)


def refuse_where(bad: Array, explain: Explain) -> None:
    """Raise a `ConnectorError` if any of these flags is set.

    Flags on the host are read at once. Those on a device are read with the step's other checks, so
    this may return first: keep the bad values out of whatever you learn.

    Args:
        bad: Booleans of any shape, in any library.
        explain: Takes the position of the first flag that is set, and returns the message.
    """
    view, verdicts = arrays.host_view(bad), _GATHERING.get()
    if view is None and verdicts is not None:
        verdicts.add(bad, explain)
    else:
        _raise_at_first(arrays.to_host(bad) if view is None else view, explain)


def _raise_at_first(bad: Array, explain: Explain) -> None:
    if np.count_nonzero(bad):
        raise ConnectorError(explain(*np.argwhere(bad)[0].tolist()))


class Verdicts:
    """The checks of one stream whose results are still on the device."""

    def __init__(self) -> None:
        self._unread: list[tuple[Array, Explain]] = []

    def add(self, bad: Array, explain: Explain) -> None:
        """Keep a check for the next `read`."""
        self._unread.append((bad, explain))

    @contextmanager
    def gathering(self, *, read: bool = True) -> Iterator[None]:
        """Keep the checks that the block makes, and `read` all that are kept when it ends."""
        token = _GATHERING.set(self)
        try:
            yield
        except BaseException:
            self._unread.clear()
            raise
        finally:
            _GATHERING.reset(token)
        if read:
            self.read()

    def read(self) -> None:
        """Bring the results to the host in one transfer, and raise for the first that failed."""
        if not self._unread:
            return
        checks, self._unread = self._unread, []
        failed = arrays.to_host_together(*(arrays.namespace(bad).any(bad) for bad, _ in checks))
        for has_failed, (bad, explain) in zip(failed, checks, strict=True):
            if has_failed:
                _raise_at_first(arrays.to_host(bad), explain)


def read_together() -> AbstractContextManager[None]:
    """Give a block whose checks are read when it ends, or with those of a block around it."""
    return Verdicts().gathering() if _GATHERING.get() is None else nullcontext()
