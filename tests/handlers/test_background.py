import asyncio
import json
import multiprocessing
import threading

import numpy as np
import pytest

from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, EpisodeStep, HandlerFailed, SampleEnd, TrainResult
from rlbus.handlers import Background, Callback, Checkpoint, Metrics, Recorder, Trace
from support.runs import Corridor, result


class Gate:
    """A handler that holds its thread until it is opened."""

    def __init__(self):
        self.entered, self.open, self.events = threading.Event(), threading.Event(), []

    def __call__(self, event):
        self.entered.set()
        assert self.open.wait(30)
        self.events.append(event)


def test_it_gets_snapshots_in_order_and_drains_when_the_run_ends(bus):
    gate, weights = Gate(), np.zeros(1)
    background = Background(gate)
    bus.subscribe(EpisodeStep, background)
    bus.subscribe(TrainResult, background)
    with bus.run("run"), wrap(Corridor(3), bus) as env:
        env.reset()
        for _ in range(3):
            env.step(0)
            result(bus, nested={"weights": weights})["nested"].clear()
            weights += 1
        assert not gate.events
        gate.open.set()
    assert [len(event.episode) for event in gate.events[::2]] == [1, 2, 3]
    assert [event.result["nested"]["weights"][0] for event in gate.events[1::2]] == [0, 1, 2]


def test_a_late_handler_reads_the_clock_of_its_event(tmp_path):
    gate = Gate()

    class SlowTrace(Trace):
        def on_event(self, event):
            gate(event)
            super().on_event(event)

    with Bus() as bus:
        bus.add(Background(SlowTrace(tmp_path / "trace.jsonl")))
        for _ in range(3):
            bus.clock.advance(steps=10)
            result(bus)
        gate.open.set()
    lines = map(json.loads, (tmp_path / "trace.jsonl").read_text().splitlines())
    assert [(line["step"], line["iteration"]) for line in lines] == [(10, 1), (20, 2), (30, 3)]


@pytest.mark.parametrize(("overflow", "kept"), [("drop", 3), ("block", 6)])
def test_a_full_queue(bus, overflow, kept):
    gate = Gate()
    bus.subscribe(TrainResult, background := Background(gate, max_queue=2, overflow=overflow))
    loop = threading.Thread(target=lambda: [result(bus, n=n) for n in range(6)])
    loop.start()
    loop.join(0.2 if overflow == "block" else 30)
    assert loop.is_alive() == (overflow == "block")
    gate.open.set()
    loop.join()
    background.drain()
    assert [event.result["n"] for event in gate.events] == list(range(kept))
    assert background.dropped == 6 - kept


def test_async_hooks_and_close_share_one_loop_on_a_thread_that_ends():
    places = []

    class Uploader:
        async def on_train_result(self, event):
            await asyncio.sleep(0)
            places.append((asyncio.get_running_loop(), threading.current_thread()))

        async def close(self):
            await self.on_train_result(None)

    with Bus() as bus:
        bus.add(Background(Uploader()))
        result(bus), result(bus)
    ((loop, thread),) = set(places)
    assert len(places) == 3 and loop.is_closed() and not thread.is_alive()


def test_an_error_comes_back_to_the_emitting_thread_and_later_events_are_handled(bus):
    gate, failures = Gate(), []
    bus.subscribe(HandlerFailed, failures.append)
    bus.subscribe(TrainResult, Background(lambda event: gate(event) or 1 / event.result["n"]))
    with pytest.raises(ZeroDivisionError) as caught, bus.run("run"):
        for n in (0, 0, 1):
            result(bus, n=n)
        gate.open.set()
    assert "in the background, and 1 more" in caught.value.__notes__[0]
    assert len(gate.events) == 3 and len(failures) == 1


def test_a_handler_may_emit_into_its_own_full_queue(bus):
    class Echo(Recorder):
        def on_train_result(self, event):
            for _ in range(5):
                self.bus.emit(SampleEnd())

    bus.add(background := Background(Echo(), max_queue=1))
    result(bus)
    background.drain()
    assert len(background.handler.events) == 6


def test_its_handlers_state_is_checkpointed_once_it_has_caught_up(bus, tmp_path):
    class Counter(Callback):
        count = 0

        def on_train_result(self, event):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    bus.add(Background(counter := Counter()))
    bus.add(checkpoint := Checkpoint(tmp_path, every=3))
    for _ in range(5):
        result(bus)
    checkpoint.restore()
    assert counter.count == 3


def test_mistakes(bus):
    for make, cause in [
        (lambda: bus.add(Background(print)), "bus.subscribe"),
        (lambda: Background(Metrics()), "live run"),
        (lambda: Background(lambda: None), "one event"),
        (lambda: Background(print, overflow="skip"), "overflow"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            make()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_handles_its_own_events(bus):
    context = multiprocessing.get_context("fork")
    heard = context.SimpleQueue()
    bus.subscribe(TrainResult, late := Background(lambda event: heard.put(event.result["by"])))
    result(bus, by="parent")
    late.drain()

    def work():
        with bus.run("child"):
            result(bus, by="child")
        late.drain()

    (child := context.Process(target=work)).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and [heard.get(), heard.get()] == ["parent", "child"]


def test_a_late_handler_sees_the_run_as_it_was_before_a_restore(bus):
    class Late(Callback):
        def on_train_result(self, event):
            restored.wait()
            seen.append((self.bus.run_id, self.bus.resumed, self.bus.clock.restored is not None))

    seen, restored, first = [], threading.Event(), bus.run_id
    bus.add(late := Background(Late()))
    bus.emit(TrainResult())
    bus.current_run.resume("other")
    bus.clock.load_state_dict(bus.clock.state_dict())
    bus.emit(TrainResult())
    restored.set()
    late.drain()
    assert seen == [(first, False, False), ("other", True, True)]
