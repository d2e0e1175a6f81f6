"""The objects that were added to a bus, from `attach` to `close`."""

import functools
import threading

from attrs import define

from rlbus.events.bus.errors import HeldErrors
from rlbus.events.bus.hooks import StreamHandler
from rlbus.events.bus.protocols import lifecycle_of
from rlbus.events.bus.subscription import Options, Subscription
from rlbus.events.types.run import AlgorithmEnd


@define(eq=False)
class _Member:
    """An added object and its subscriptions: none, if it has outlived them."""

    handler: object
    priority: float
    subscriptions: list[tuple[Subscription, Options]]


class Roster:
    """Attaches an object for its first subscription, and detaches it after its last."""

    def __init__(self, bus: object, lock: threading.RLock) -> None:
        self._bus, self._lock = bus, lock
        self._members: dict[int, _Member] = {}  # by identity, as a handler need not be hashable
        self._outlived: dict[str, list[_Member]] = {}  # by source

    def handlers(self) -> tuple[object, ...]:
        with self._lock:
            return tuple(member.handler for member in self._members.values())

    def refuse_repeat(self, handler: object, source: str | None) -> None:
        member = self._members.get(id(handler))
        for _, options in () if member is None else member.subscriptions:
            if source is None or options.source in (None, source):
                raise ValueError(
                    f"this {type(handler).__name__} is on the bus already, "
                    "and would hear each event twice"
                )

    def attach(self, handler: object, options: Options, subscription: Subscription) -> None:
        held = subscription, options
        with self._lock:
            if isinstance(handler, StreamHandler):
                handler.bind(self._bus, "train" if options.source is None else options.source)
            member = self._members.get(id(handler))
            if member is None or not member.subscriptions:
                member = _Member(handler, options.priority_for(AlgorithmEnd), [])
                self._members.pop(id(handler), None)
                self._members[id(handler)] = member
            is_new = not member.subscriptions
            member.subscriptions.append(held)
        try:
            if is_new:
                lifecycle_of(handler).attach(self._bus)
        except BaseException:
            self._drop(member)
            if isinstance(handler, StreamHandler):
                handler.unbind()
            raise
        if isinstance(handler, StreamHandler) and handler.outlives_subscription:
            for replaced in self._outlived.pop(handler.source, ()):
                self._drop(replaced)
        subscription.on_cancel(functools.partial(self._detach, member, held))

    def close(self, errors: HeldErrors) -> None:
        with self._lock:
            members, self._members = list(self._members.values()), {}
        # Trackers go first, since they emit as they close, and logs last, so that they hear it.
        members.sort(key=lambda one: (not isinstance(one.handler, StreamHandler), -one.priority))
        for member in members:
            errors.call(lifecycle_of(member.handler).close)
        for member in members:
            for subscription, _ in tuple(member.subscriptions):
                errors.call(subscription.cancel)
        self._outlived.clear()

    def _drop(self, member: _Member) -> None:
        with self._lock:
            if self._members.get(id(member.handler)) is member:
                del self._members[id(member.handler)]

    def _detach(self, member: _Member, held: tuple[Subscription, Options]) -> None:
        handler = member.handler
        with self._lock:
            member.subscriptions[:] = [one for one in member.subscriptions if one is not held]
            if member.subscriptions:
                return
            if isinstance(handler, StreamHandler) and handler.outlives_subscription:
                self._outlived.setdefault(handler.source, []).append(member)
            else:
                self._drop(member)
        if isinstance(handler, StreamHandler):
            handler.unbind()
        lifecycle_of(handler).detach(self._bus)
