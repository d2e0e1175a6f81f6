import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import attrs
import numpy as np
import pytest
import structlog
from hypothesis import given
from hypothesis import strategies as st

from rlbus.events import (
    AlgorithmInit,
    Bus,
    EnvironmentCreated,
    EnvStep,
    Episode,
    EpisodeEnd,
    EpisodeStart,
    EpisodeTracker,
    Event,
    LearnOnBatch,
    SampleStart,
    StepEvent,
    TrainResult,
)
from rlbus.handlers.loggers.trace import Trace
from rlbus.traces.format.encoding import decoded_data, encode


def strict(raw):
    """Parse with the standard library, which is not what wrote the line."""

    def unique(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    assert len(raw) < 64 * 1024
    return json.loads(raw.decode(), parse_constant=pytest.fail, object_pairs_hook=unique)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "folder" / "trace.jsonl"


def lines_of(path):
    return [strict(raw) for raw in path.read_bytes().splitlines(keepends=True)]


@pytest.fixture
def traced(bus, path):
    bus.add(Trace(path))

    def traced(event):
        bus.emit(event)
        return lines_of(path)[-1]

    return traced


def test_every_line_has_the_header_and_the_first_has_the_format(bus, path):
    bus.add(Trace(path))
    with bus.run("ppo", {"lr": 0.1}):
        bus.clock.advance(steps=64, episodes=2)
        bus.emit(TrainResult(result={"step": "mine", "event": 1}))
        bus.emit(SampleStart(source="eval", runner=3))
    init, result, sample, end = lines = lines_of(path)
    assert [line.get("format") for line in lines] == [2, None, None, None]
    assert [line["seq"] for line in lines] == [0, 1, 2, 3]
    assert init["data"] == {"name": "ppo", "config": {"lr": 0.1}}
    assert result.pop("time") == pytest.approx(path.stat().st_mtime, abs=60)
    assert init["seconds"] <= result.pop("seconds") <= bus.clock.seconds
    assert result == {
        "event": "train_result",
        "seq": 1,
        "run": "ppo",
        "source": "train",
        "runner": None,
        "step": 64,
        "episodes": 2,
        "iteration": 1,
        "data": {"result": {"step": "mine", "event": 1}},
    }
    assert (sample["source"], sample["runner"]) == ("eval", 3)
    assert end["data"] == {"status": "completed", "reason": None, "error": None, "stops": []}


def test_the_run_is_the_bus_s_or_else_the_last_init_heard(bus, path):
    with bus.run("late"):
        bus.add(Trace(path))
    bus.emit(AlgorithmInit(name="by hand"))
    bus.emit(SampleStart())
    assert [line["run"] for line in lines_of(path)] == ["late", "by hand", "by hand"]


@pytest.mark.parametrize("steps", [False, True])
def test_steps_are_left_out_unless_asked(bus, path, steps):
    bus.add(Trace(path, steps=steps))
    bus.add(EpisodeTracker())
    bus.emit(EnvStep.start(np.zeros((1, 2))))
    bus.emit(EnvStep(obs=np.ones((1, 2)), reward=[2.5], terminated=[True]))
    lines = lines_of(path)
    expected = {"episode_created": 1, "episode_start": 1, "episode_end": 1}
    expected |= {"env_step": 2, "episode_step": 1} if steps else {}
    assert Counter(line["event"] for line in lines) == expected
    summary = lines[-1]["data"]["episode"]
    assert summary.pop("id") == lines[-2]["data"]["episode"]["id"]
    assert summary.pop("duration_s") >= 0
    assert summary == {
        "return": 2.5,
        "length": 1,
        "terminated": True,
        "truncated": False,
        "custom_data": {},
    }


def test_an_agent_s_episode_names_its_agent_and_game(bus, traced):
    bus.clock.advance(steps=3, agent_steps=6)
    episode = Episode.from_summary(episode_return=1, length=3, agent_id=0, env_episode_id="g")
    line = traced(EpisodeEnd(episode=episode, game_return=4.0, game_length=3))
    assert line["data"]["episode"].items() >= {("agent_id", 0), ("env_episode_id", "g")}
    assert (line["data"]["game_return"], line["data"]["game_length"]) == (4.0, 3)
    assert line["agent_steps"] == 6


def test_framework_objects_are_only_named(traced):
    @attrs.define(kw_only=True)
    class PolicyChosen(Event):
        policy: dict

    data = traced(EnvironmentCreated(env=threading.Event()))["data"]
    assert data["env"] == "<Event>"
    assert "algorithm" not in data
    assert traced(PolicyChosen(policy={"a": 1}))["data"] == {"policy": {"a": 1}}


def test_numpy_values(traced):
    batch = {
        "numbers": [np.float32(0.5), np.int8(-3), np.True_, np.array(7), np.longdouble(2)],
        "small": np.arange(4, dtype=np.uint8).reshape(2, 2),
        "large": np.arange(1000.0).reshape(10, 100),
        "vast": np.broadcast_to(0, (10**6, 10**6)),
    }
    assert traced(LearnOnBatch(train_batch=batch))["data"]["train_batch"] == {
        "numbers": [0.5, -3, True, 7, 2.0],
        "small": [[0, 1], [2, 3]],
        "large": {"shape": [10, 100], "dtype": "float64", "min": 0.0, "max": 999.0},
        "vast": {"shape": [10**6, 10**6], "dtype": "int64"},
    }


@pytest.mark.slow
def test_tensors(traced):
    torch = pytest.importorskip("torch")
    result = {"loss": torch.tensor(0.5, requires_grad=True) * 3, "w": torch.zeros(9, 9)}
    assert traced(TrainResult(result=result))["data"]["result"] == {
        "loss": 1.5,
        "w": {"shape": [9, 9], "dtype": "torch.float32"},
    }


def test_non_finite_values_are_null_and_listed(traced):
    result = {
        "loss": math.nan,
        "a": {"b": None},
        "a.b": np.float32("inf"),
        "row": np.array([1, -np.inf]),
        "batch": np.full(100, np.nan),
    }
    line = traced(TrainResult(result=result))
    assert line["data"]["result"]["loss"] is None
    assert line["non_finite"] == {
        "data.result.loss": "nan",
        "data.result.a\\.b": "inf",
        "data.result.row.1": "-inf",
        "data.result.batch.min": "nan",
        "data.result.batch.max": "nan",
    }
    assert decoded_data(line)["result"]["a"] == {"b": None}


def test_a_config_object_gives_its_fields_but_not_hidden_ones(traced):
    @dataclasses.dataclass
    class Config:
        folder: Path = Path("runs")
        token: str = dataclasses.field(default="secret", repr=False)

    assert traced(AlgorithmInit(config=Config()))["data"]["config"] == {"folder": "runs"}


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no")


def cyclic():
    value = {"list": []}
    value["list"].append(value)
    return value


def wrapped(times, wrap):
    value = 0
    for _ in range(times):
        value = wrap(value)
    return value


def array_within_itself():
    array = np.empty((), object)
    array[()] = array
    return array


ODD = {
    "cycle": (cyclic, "cycle"),
    "deep": (lambda: wrapped(5000, lambda v: [v]), "too deep"),
    "doubling": (lambda: wrapped(200, lambda v: {"a": v, "b": v}), "too deep"),
    "text": (lambda: "\x00" * 10**7, "of 10000000 characters"),
    "bytes": (lambda: b"x" * 10**7, "characters"),
    "list": (lambda: range(10**12), "of 1000000000000 items"),
    "dict": (lambda: {str(i): math.nan for i in range(10**5)}, "of 100000 keys"),
    "long keys": (lambda: {"k" * 10**5 + str(i): i for i in range(3)}, "key renamed"),
    "unprintable": (Unprintable, "unprintable (RuntimeError)"),
    "huge int": (lambda: 10**5000, "integer past 64 bits"),
    "array cycle": (array_within_itself, "unprintable"),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_value_is_cut_and_its_neighbours_are_kept(traced, name):
    make, note = ODD[name]
    line = traced(TrainResult(result={"before": 1, "odd": make(), "after": 0.25}))
    assert line["data"]["result"]["before"] == 1
    assert line["data"]["result"]["after"] == 0.25
    assert all(place.startswith("data.result.odd") for place in line["cut"])
    assert any(note in text for text in line["cut"].values())


def test_huge_custom_data_does_not_cost_the_return(traced):
    custom = {f"{i:0190}": {f"{j:0190}": "x" * 300 for j in range(40)} for i in range(300)}
    episode = Episode.from_summary(episode_return=7.0, length=3, custom_data=custom)
    assert traced(EpisodeEnd(episode=episode))["data"]["episode"]["return"] == 7.0


def test_no_key_overwrites_another(traced):
    result = {1: "a", "1": "b", None: "c", (1, 2): "d", "\ud800": "e", "\\ud800": "f", "é": "g"}
    written = traced(TrainResult(result={**result, Unprintable(): "h"}))["data"]["result"]
    assert "".join(written.values()) == "abcdefgh"
    assert written.items() >= {("1", "b"), ("None", "c"), ("(1, 2)", "d"), ("é", "g")}


def test_surrogates_and_wide_integers_are_kept_as_text(bus, traced):
    with bus.run("run\udc80"):
        line = traced(TrainResult(result={"seed": 2**100, "top": 2**64 - 1}))
    assert line["run"] == "run\\udc80"
    assert line["data"]["result"] == {"seed": str(2**100), "top": 2**64 - 1}


plain = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab.\\0é", max_size=3), inner),
    max_leaves=20,
)


@given(plain)
def test_plain_data_comes_back_exactly(value):
    assert repr(decoded_data(strict(encode({"data": {"x": value}})))) == repr({"x": value})


def test_a_failure_is_recorded_with_its_event_and_traceback(bus, path):
    bus.add(Trace(path))
    bus.subscribe(TrainResult, lambda event: 1 / 0, name="divide")
    with pytest.raises(ZeroDivisionError), bus.run("r"):
        bus.emit(TrainResult(result={"loss": 2}))
    _, failure, end = (line["data"] for line in lines_of(path))
    assert failure["handler"] == "divide"
    assert failure["failed_event"] == {"event": "train_result", "data": {"result": {"loss": 2}}}
    assert end["error"]["type"] == "ZeroDivisionError"
    assert "1 / 0" in end["error"]["traceback"]


def test_lines_go_to_the_application_s_logger(bus):
    with structlog.testing.capture_logs() as logs:
        bus.add(Trace(logger=structlog.get_logger().bind(job=7)))
        bus.emit(TrainResult(result={"loss": np.float32("nan")}))
    (log,) = logs
    assert (log["event"], log["job"], log["format"]) == ("train_result", 7, 2)
    assert log["non_finite"] == {"data.result.loss": "nan"}


def test_the_application_s_configuration_does_not_touch_the_file(traced):
    with structlog.testing.capture_logs() as logs:
        assert traced(SampleStart())["event"] == "sample_start"
    assert logs == []


def test_threads_write_whole_lines_in_order(bus, path):
    bus.add(Trace(path))

    def work():
        for _ in range(500):
            bus.emit(SampleStart())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [line["seq"] for line in lines_of(path)] == list(range(2000))


@pytest.mark.thorough
@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_process_loses_no_line(path):
    script = f"""
import os, sys
from rlbus.events import Bus, SampleStart
from rlbus.handlers.loggers.trace import Trace
assert not {{"click", "rich", "plotly", "structlog", "torch"}} & set(sys.modules)
bus = Bus()
bus.add(Trace({str(path)!r}))
for _ in range(25):
    bus.emit(SampleStart())
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert len(lines_of(path)) == 25


def test_appending_to_a_cut_file_starts_a_new_line(bus, tmp_path):
    path = tmp_path / "cut.jsonl"
    path.write_bytes(b'{"event":"sam')
    bus.add(Trace(path))
    bus.emit(SampleStart())
    cut, whole = path.read_bytes().splitlines()
    assert cut == b'{"event":"sam'
    assert strict(whole)["format"] == 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_disk_names_the_file(bus):
    bus.add(Trace("/dev/full"))
    with pytest.raises(OSError, match="/dev/full"):
        bus.emit(SampleStart())


def test_mistakes_are_refused(bus, path):
    with pytest.raises(TypeError, match="path or a logger"):
        Trace()
    with pytest.raises(ValueError, match="compress it afterwards"):
        Trace("run.jsonl.gz")
    trace = Trace(path)
    with bus.add(trace), pytest.raises(ValueError, match="on a bus already"):
        Bus().add(trace)


@pytest.mark.parametrize(
    "options",
    [{"every": 2}, {"once": True}, {"source": "eval"}, {"when": bool}, {"exclude": SampleStart}],
)
def test_filters_that_would_falsify_it_are_refused(bus, path, options):
    with pytest.raises(TypeError, match="its own arguments"):
        bus.add(Trace(path), **options)


def test_it_leaves_out_only_what_no_figure_needs(bus, path):
    with pytest.raises(ValueError, match="wrong without EpisodesEnded"):
        Trace(path, exclude=StepEvent)
    bus.add(Trace(path, exclude=[LearnOnBatch, EpisodeStart]))
    for event in (LearnOnBatch(), EpisodeStart(episode=Episode()), SampleStart()):
        bus.emit(event)
    assert [line["event"] for line in lines_of(path)] == ["sample_start"]


SECOND_WRITER = """
import sys
from rlbus.events import Bus
from rlbus.handlers import Trace
with Bus() as bus, bus.add(Trace(sys.argv[1])), bus.run("second"):
    pass
"""


@pytest.mark.thorough
def test_a_file_takes_one_writer(bus, path):
    with bus.add(Trace(path)), bus.run("first"):
        (link := path.with_name("link.jsonl")).symlink_to(path)
        with (
            Bus() as other,
            other.add(Trace(link)),
            pytest.raises(RuntimeError, match=r"another run in this process is writing .*link"),
            other.run("second"),
        ):
            pass
        done = subprocess.run([sys.executable, "-c", SECOND_WRITER, path], capture_output=True)
        assert b"another process is writing" in done.stderr
    assert [line["run"] for line in lines_of(path)] == ["first", "first"]
    assert sorted(os.listdir(path.parent)) == ["link.jsonl", "trace.jsonl"]


def test_a_notebook_s_cell_takes_over_from_its_last_bus(bus, path):
    with Bus() as again:
        for one in (bus, again):
            one.add(Trace(path))
            with one.run("cell"):
                pass
        with pytest.raises(RuntimeError, match="one writer"):
            bus.emit(SampleStart())
    assert len(lines_of(path)) == 4
