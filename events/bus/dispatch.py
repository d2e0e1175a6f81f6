"""The former way to hold an error, until its users have moved to `HeldErrors`."""

from rlbus.events.bus.errors import HeldErrors


def first_of(error: BaseException | None, another: BaseException) -> BaseException:
    held = HeldErrors(error)
    held.keep(another)
    return held.first or another
