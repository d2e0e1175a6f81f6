"""A run: which one it is, and why it is to stop."""

import secrets

from attrs import evolve

from rlbus.events.types.run import Stop


class Run:
    """What `bus.current_run` gives: the run under way, or else the last or the coming one.

    Attributes:
        id: Tells runs apart. A restored run has the id of the one that it continues.
        name: What was given to `bus.run` while it is under way, and otherwise `None`.
        resumed: Whether it continues another.
        is_over: Whether it has ended, so that the next `bus.run` begins another.
    """

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.name: str | None = None
        self.resumed = False
        self.is_over = False
        self._stops: dict[Stop, None] = {}  # a rule repeats its request until the loop obeys

    @property
    def stops(self) -> tuple[Stop, ...]:
        """Every request to stop, in order."""
        return tuple(self._stops)

    @property
    def diverged(self) -> str | None:
        """The reason of the first stop for a NaN that no restore has undone, or `None`."""
        live = (stop for stop in self.stops if stop.kind == "nan" and not stop.undone)
        return next((stop.reason for stop in live), None)

    def add_stop(self, stop: Stop) -> None:
        """Record a request at once. `bus.request_stop` waits for the other ranks, if any."""
        self._stops[stop] = None

    def take_stops(self) -> tuple[Stop, ...]:
        """Return the requests so far, and forget them."""
        stops, self._stops = self._stops, {}
        return tuple(stops)

    def resume(self, id_: str) -> None:
        """Continue the run that has this id. A restore calls this, having replaced the weights."""
        self.id, self.resumed, self.is_over = id_, True, False
        for stop in self.take_stops():
            self.add_stop(evolve(stop, undone=stop.kind == "nan"))

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, name={self.name!r}, resumed={self.resumed})"
