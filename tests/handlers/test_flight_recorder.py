import json
import tracemalloc

import numpy as np
import pytest

from rlbus.events import EnvStep, Priority, TrainResult
from rlbus.handlers.flight_recorder import FlightRecorder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "crashes" / "last.jsonl"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_failed_run_leaves_its_last_events_as_they_were_then(bus, path):
    bus.add(FlightRecorder(path, last=4))
    obs, info = np.zeros((1, 1)), {}
    with pytest.raises(ValueError, match="boom"), bus.run("r"):
        for step in range(1, 11):
            obs[:] = info["at"] = step  # one buffer, reused
            bus.emit(EnvStep(obs=obs, reward=[1.0], info=info))
        raise ValueError("boom")
    *steps, end = lines_of(path)
    assert steps[0]["format"] == 1
    assert [(s["step"], s["data"]["obs"], s["data"]["info"]) for s in steps] == [
        (n, [[n]], {"at": n}) for n in (8, 9, 10)
    ]
    assert (end["run"], end["data"]["error"]["message"]) == ("r", "boom")


def test_the_step_that_a_connector_refused_is_there(bus, path):
    bus.add(FlightRecorder(path))
    bus.subscribe(EnvStep, lambda event: 1 / 0, priority=Priority.CONNECT)
    with pytest.raises(ZeroDivisionError), bus.run("r"):
        bus.emit(EnvStep(obs=np.array([[1.0, np.nan]]), reward=[0.0]))
    assert lines_of(path)[1]["non_finite"]["data.failed_event.data.obs.0.1"] == "nan"


def test_other_endings_write_nothing(bus, path):
    bus.add(FlightRecorder(path))
    with bus.run("completed"):
        pass
    with bus.run("stopped"):
        bus.request_stop()
    with pytest.raises(KeyboardInterrupt), bus.run("interrupted"):
        raise KeyboardInterrupt
    assert not path.exists()


def test_a_second_failure_is_appended(bus, path):
    bus.add(FlightRecorder(path))
    for name in "ab":
        with pytest.raises(KeyError), bus.run(name):
            raise KeyError
    assert [line["run"] for line in lines_of(path)] == ["a", "a", "b", "b"]


def test_large_and_cyclic_values_are_not_held(bus, path):
    bus.add(FlightRecorder(path, last=50))
    cycle = {}
    cycle["self"] = cycle
    tracemalloc.start()
    for _ in range(200):
        bus.emit(EnvStep(obs=np.zeros((16, 84, 84), np.uint8), reward=np.zeros(16)))
        bus.emit(TrainResult(result=cycle))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500_000  # 25 such observations are 2.8 MB


def test_it_must_keep_something(path):
    with pytest.raises(ValueError, match="at least 1"):
        FlightRecorder(path, last=0)
