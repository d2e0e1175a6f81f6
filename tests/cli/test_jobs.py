"""`rlbus status`, `stop` and `save`, on handlers that were added by hand."""

import gzip
import json

import pytest

from rlbus.adapters import Stream
from rlbus.events import Bus, EpisodeStart, TrainResult
from rlbus.handlers import FlightRecorder, Heartbeat, Trace


@pytest.fixture
def states(rlbus):
    def states(*paths):
        rows = json.loads(rlbus("status", *paths, "--json").out)
        return [(row["run"], row["state"], row["step"]) for row in rows]

    return states


def test_a_heartbeat_alone(bus, tmp_path, rlbus, states):
    bus.add(Heartbeat(tmp_path))
    assert not bus.hears(EpisodeStart)  # or every episode would be built
    for name in ("first", "second\x1b[2J"):
        with bus.run(name):
            assert "has no Checkpoint" in rlbus("save", tmp_path, status=1).err
            bus.emit(TrainResult())
            assert not bus.stop_requested
            assert rlbus("stop", tmp_path).out == f"asked {tmp_path} to stop at its next result\n"
            bus.emit(TrainResult())
            assert bus.stop_reason == "asked by rlbus stop"
    assert states(tmp_path, tmp_path) == [("second\\x1b[2J", "stopped", 0)]
    head, row = rlbus("status", tmp_path).out.splitlines()
    assert head.split() == ["path", "run", "state", "step", "idle", "host", "pid"]
    assert row.split()[:4] == [str(tmp_path), "second\\x1b[2J", "stopped", "0"]


def test_a_trace_alone_tells_by_its_end_and_its_writer(bus, tmp_path, rlbus, states, process):
    with pytest.raises(KeyError), Bus() as failing:
        failing.add(Trace(tmp_path / "a.jsonl"))
        failing.add(FlightRecorder(tmp_path / "flight.jsonl"))
        Stream(failing, num_envs=2).reset([[0.0], [0.0]])  # its aborts come after the end
        with failing.run("a"):
            raise KeyError
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    with process(tmp_path / "c.jsonl") as loop:
        with loop.bus.run("earlier"):
            loop.iterate(1)
        loop.begin("c")
    with (tmp_path / "c.jsonl").open("ab") as file:
        file.write(b'{"event":"train_res')
    (tmp_path / "other.jsonl").write_text('{"loss": 1}\n')
    bus.add(Trace(tmp_path / "d.jsonl"))
    with bus.run("d"):
        expected = [("a", "failed", 0), ("a", "failed", 0), ("c", "dead", 10), ("d", "running", 0)]
        assert states(tmp_path) == expected
        assert "holds 4 runs; name one" in rlbus("stop", tmp_path, status=1).err
        assert "add a Heartbeat" in rlbus("stop", tmp_path / "d.jsonl", status=1).err


def test_only_the_ends_of_a_trace_are_read(path, process, states):
    with process() as loop, loop.bus.run("ppo"):
        loop.iterate(1)
    first, *rest = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([first, b"damage\n", *rest]))
    assert states(path) == [("ppo", "completed", 10)]


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": "x"}'])
def test_a_spoilt_status_gives_way_to_the_trace(bus, path, states, content):
    with bus.add(Trace(path)), bus.add(Heartbeat(path.parent)), bus.run("ppo"):
        pass
    path.with_name("rlbus-status.json").write_text(content)
    assert states(path.parent) == [("ppo", "completed", 0)]


def test_mistakes(tmp_path, rlbus):
    assert "holds no run" in rlbus("status", tmp_path, status=1).err
    assert "does not exist" in rlbus("stop", tmp_path / "nowhere", status=2).err
    (tmp_path / "rlbus-status.json").write_text('{"format": 2}')
    assert "needs a newer rlbus" in rlbus("status", tmp_path, status=1).err
    with pytest.raises(ValueError, match="stall_after"):
        Heartbeat(tmp_path, stall_after=0)
