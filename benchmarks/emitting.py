"""Building one event and emitting it to some handlers, each of which adds its value to a total.

Every side builds the same event. A second set of rows lets the peers pass the bare value, which
spares them the event object.
"""

import attrs
import blinker
import ignite.engine
import pluggy
import psygnal
import pyee
from harness import alternate, rows
from ray.rllib.callbacks.utils import make_callback

from rlbus.events import Bus, Event


@attrs.define(kw_only=True)
class Scored(Event):
    score: float


class Total:
    def __init__(self):
        self.value = 0.0


def handlers(count, total, bare, signature="event"):
    """Make distinct functions with the arguments that a peer passes."""
    body = "total.value += event" if bare else "total.value += event.score"
    made = []
    for _ in range(count):
        scope = {"total": total}
        exec(f"def scored({signature}):\n    {body}", scope)
        made.append(scope["scored"])
    return made


def with_rlbus(count, total, bare):
    bus = Bus()
    for fn in handlers(count, total, bare=False):
        bus.subscribe(Scored, fn)
    return lambda: bus.emit(Scored(score=1.0))


def with_blinker(count, total, bare):
    signal = blinker.Signal()
    for fn in handlers(count, total, bare, "sender, event"):
        signal.connect(fn, weak=False)
    if bare:
        return lambda: signal.send("train", event=1.0)
    return lambda: signal.send("train", event=Scored(score=1.0))


def with_pyee(count, total, bare):
    emitter = pyee.EventEmitter()
    for fn in handlers(count, total, bare):
        emitter.on("scored", fn)
    if bare:
        return lambda: emitter.emit("scored", 1.0)
    return lambda: emitter.emit("scored", Scored(score=1.0))


def with_psygnal(count, total, bare):
    signal = psygnal.SignalInstance((object,))
    for fn in handlers(count, total, bare):
        signal.connect(fn)
    return (lambda: signal.emit(1.0)) if bare else lambda: signal.emit(Scored(score=1.0))


def with_pluggy(count, total, bare):
    manager = pluggy.PluginManager("bench")
    spec = pluggy.HookspecMarker("bench")(handlers(1, total, bare)[0])
    manager.add_hookspecs(type("Spec", (), {"scored": staticmethod(spec)}))
    for fn in handlers(count, total, bare):
        hook = staticmethod(pluggy.HookimplMarker("bench")(fn))
        manager.register(type("Plugin", (), {"scored": hook})())
    call = manager.hook.scored
    return (lambda: call(event=1.0)) if bare else lambda: call(event=Scored(score=1.0))


def with_ignite(count, total, bare):
    engine = ignite.engine.Engine(lambda engine, batch: None)
    engine.register_events("scored")
    state = engine.state  # Ignite's handlers read their values from the engine's state

    def plain(engine):
        total.value += state.output

    def boxed(engine):
        total.value += state.output.score

    for _ in range(count):
        engine.add_event_handler("scored", plain if bare else boxed)

    def fire():
        state.output = 1.0 if bare else Scored(score=1.0)
        engine.fire_event("scored")

    return fire


def with_rllib(count, total, bare):
    functions = handlers(count, total, bare)
    if bare:
        return lambda: make_callback("scored", None, functions, kwargs={"event": 1.0})
    return lambda: make_callback("scored", None, functions, kwargs={"event": Scored(score=1.0)})


def with_a_loop(count, total, bare):
    functions = tuple(handlers(count, total, bare=False))

    def loop():
        event = Scored(score=1.0)
        for fn in functions:
            fn(event)

    return loop


PEERS = {
    "blinker": with_blinker,
    "pyee": with_pyee,
    "psygnal": with_psygnal,
    "pluggy": with_pluggy,
    "Ignite": with_ignite,
    "RLlib make_callback": with_rllib,
}


def compare(count, bare):
    sides = {}
    floor = {} if bare else {"floor: a bare loop": with_a_loop}
    for name, make in {"rlbus": with_rlbus, **PEERS, **floor}.items():
        total = Total()
        sides[name] = make(count, total, bare)
        sides[name]()
        assert total.value == count, name
    return alternate(sides)


def measure():
    for count in (0, 1, 5, 20):
        targets = dict.fromkeys(PEERS, 1) | ({"blinker": 5, "pyee": 2} if count == 5 else {})
        yield from rows(f"Build and emit, {count} handlers", compare(count, False), targets)
    for count in (0, 1, 5, 20):
        yield from rows(f"Emit, {count} handlers, peers build no event", compare(count, True), {})
