import gc

import blinker
import pytest

from rlbus.connectors import ClipReward, Pipeline
from rlbus.events import AlgorithmEvent, Bus, EnvStep, EvaluateStart, TrainResult
from support.steps import step


def test_plain_receivers_run_in_their_place_at_default_priority(bus):
    heard = []

    def receiver(source, event):
        heard.append((source, type(event)))

    signal = bus.signal(TrainResult)
    assert isinstance(signal, blinker.Signal)
    bus.subscribe(TrainResult, lambda _: heard.append("before"))
    signal.connect(receiver)
    bus.subscribe(TrainResult, lambda _: heard.append("after"))
    bus.subscribe(TrainResult, lambda _: heard.append("high"), priority=1)
    bus.emit(TrainResult(source="eval"))
    assert heard == ["high", "before", ("eval", TrainResult), "after"]
    assert len(signal.receivers) == 4
    signal.disconnect(receiver)
    bus.emit(TrainResult())
    assert heard[4:] == ["high", "before", "after"]


@pytest.mark.parametrize("weak", [True, False])
def test_plain_receivers_are_as_weak_as_blinkers(bus, weak):
    heard = []

    class Listener:
        def hear(self, source, event):
            heard.append(source)

    listener = Listener()
    bus.signal(TrainResult).connect(listener.hear, weak=weak)
    bus.emit(TrainResult())
    del listener
    gc.collect()
    bus.emit(TrainResult())
    assert len(heard) == (1 if weak else 2)
    assert bus.hears(TrainResult) != weak


def test_connected_to_follows_the_source(bus):
    heard = []
    with bus.signal(AlgorithmEvent).connected_to(
        lambda source, event: heard.append(source), "eval"
    ):
        bus.emit(TrainResult())
        bus.emit(TrainResult(source="eval"))
    bus.emit(TrainResult(source="eval"))
    assert heard == ["eval"]


def test_disconnect_also_takes_a_subscribed_function(bus):
    bus.subscribe(TrainResult, print)
    bus.signal(TrainResult).disconnect(print)
    assert not bus.hears(TrainResult)


def test_muting_silences_exactly_that_class(bus):
    heard = []
    bus.subscribe(AlgorithmEvent, lambda event: heard.append(type(event)))
    with bus.signal(TrainResult).muted(), bus.signal(AlgorithmEvent).muted():
        bus.emit(TrainResult())
        bus.emit(EvaluateStart())
    bus.emit(TrainResult())
    assert heard == [EvaluateStart, TrainResult]
    assert bus.clock.iterations == 2


def test_muting_silences_connectors_too(bus):
    bus.add(Pipeline([ClipReward(sign=True)]))
    with bus.signal(EnvStep).muted():
        assert bus.emit(step(0, reward=[5])).reward == [5]
    assert bus.emit(step(0, reward=[5])).reward == [1]


def test_buses_share_nothing(bus):
    bus.subscribe(TrainResult, print)
    assert not Bus().hears(TrainResult)
