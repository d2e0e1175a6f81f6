import json
import tracemalloc

import attrs
import numpy as np
import pytest

from rlbus.events import EnvAction, EnvStep, Priority, TrainResult
from rlbus.events.types.infos import SingleInfo
from rlbus.handlers import StopOnNaN, Trace
from rlbus.handlers.loggers.flight_recorder import FlightRecorder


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
    assert steps[0]["format"] == 2
    assert [(s["step"], s["data"]["obs"], s["data"]["info"]) for s in steps] == [
        (n, [[n]], {"at": n}) for n in (8, 9, 10)
    ]
    assert (end["run"], end["data"]["error"]["message"]) == ("r", "boom")


def spoil(value):
    """Overwrite all that can be overwritten, as a loop that reuses its buffers would."""
    if isinstance(value, np.ndarray):
        value[...] = ~value if value.dtype == bool else 77
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            spoil(item)
        if not isinstance(value, tuple):
            value.clear()


VALUES = {
    "array": lambda n: np.arange(6.0).reshape(3, 2).T + n,
    "nested": lambda n: {"a": (np.array([n, np.nan]), [n, "b"]), "c": {"d": np.float32(n)}},
    "list of infos": lambda n: [{"lives": n}, {"frame": np.array([n])}],
    "single info": lambda n: SingleInfo(lives=np.array([n])),
    "objects": lambda n: np.array([{"a": n}, None]),
    "large": lambda n: np.full((2, 4096), n),
    "long list": lambda n: [[n] * 100, [n] * 100],
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_every_field_is_written_as_a_trace_wrote_it_at_the_time(bus, path, tmp_path, make):
    bus.add(FlightRecorder(path))
    bus.add(Trace(tmp_path / "trace.jsonl", steps=True))
    full_step = EnvStep(
        obs=make(1),
        raw_obs=make(2),
        reward=[1.0, 2.0],
        raw_reward=[3.0, 4.0],
        terminated=[True, False],
        truncated=[False, True],
        action=make(3),
        policy_action=make(4),
        info=make(5),
        slots=[4, 2],
        agent_ids=["a", "b"],
        policy_ids=["p", "q"],
    )
    full_action = EnvAction(
        action=make(1), policy_action=make(2), extras={"x": make(3)}, slots=[1], agent_ids=["a"]
    )
    events = [full_step, EnvStep(obs=make(1), reward=[1, 2], action=make(2))]
    events += [full_action, EnvAction(action=make(1)), TrainResult(result={"x": make(1)})]
    with pytest.raises(KeyError), bus.run("r"):
        for event in events:
            bus.emit(event)
            spoil([getattr(event, field.name) for field in attrs.fields(type(event))])
        raise KeyError
    found, expected = (
        [line | {"time": 0, "seconds": 0} for line in lines_of(file)]
        for file in (path, tmp_path / "trace.jsonl")
    )
    assert len(found) == 7
    assert found[0].pop("excerpt")
    assert found == expected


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


@pytest.mark.thorough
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


def test_a_stop_for_a_nan_leaves_the_last_events(bus, path):
    bus.add(FlightRecorder(path))
    bus.add(StopOnNaN())
    with bus.run("run"):
        bus.emit(TrainResult(result={"loss": np.nan}))
    *_, last_result, end = lines_of(path)
    assert (last_result["event"], end["data"]["reason"]) == ("train_result", "loss is nan")
