"""The traces that 0.2.0 wrote, of both kinds.

Each holds four runs of two slots. "ppo" ended episodes of 10, 11, 20 and 21, saved, ended two of
900, and was killed. It resumed, ended 30 and 31, and reached its limit. The others stopped after
one result: for a NaN, for SIGTERM, and at the user's request.
"""

import json
import math
from pathlib import Path

import pytest

from rlbus.events import AlgorithmEnd, EpisodeEnd, TrainResult
from rlbus.handlers import Metrics, Recorder
from rlbus.traces import read_trace, replay

FOLDER = Path(__file__).parents[1] / "formats" / "v2" / "traces"
STOPS = [
    ("limit", "reached 3 iterations"),
    ("nan", "loss is nan"),
    ("signal", "received SIGTERM"),
    ("user", "enough for today"),
]


@pytest.fixture(params=["each", "batched"])
def old(request):
    return FOLDER / f"{request.param}.jsonl"


def test_every_line_is_read_with_today_s_fields(old):
    lines = list(read_trace(old))
    assert len(lines) == len(old.read_text().splitlines())
    ends = [line["data"]["stops"] for line in lines if line["event"] == "algorithm_end"]
    assert ends == [[{"kind": kind, "reason": reason, "undone": False}] for kind, reason in STOPS]
    batches = [line["data"]["custom"] for line in lines if line["event"] == "episodes_ended"]
    assert batches == ([{}] * 7 if old.stem == "batched" else [])


def test_the_summary_joins_the_resume(old, rlbus):
    ppo, *others = runs = json.loads(rlbus("summary", old, "--json").out)
    assert [run["run"] for run in runs] == ["ppo", "diverged", "preempted", "bored"]
    assert (ppo["steps"], ppo["episodes"], ppo["undone_steps"]) == (12, 6, 2)
    assert ppo["returns"]["recent_mean"] == (10 + 11 + 20 + 21 + 30 + 31) / 6
    assert [run["stopped_for_nan"] for run in others] == [True, False, False]
    assert [run["stopped_for_signal"] for run in others] == [False, True, False]


def test_a_replay_gives_the_episodes_that_were_not_undone(old, bus):
    bus.add(metrics := Metrics())
    bus.add(heard := Recorder())
    replay(old, bus, run=0)
    ends = [event for event in heard.events if isinstance(event, EpisodeEnd)]
    assert [end.episode.get_return() for end in ends] == [10, 11, 20, 21, 30, 31]
    assert metrics.peek("episode_return_mean") == 20.5


def test_a_replay_gives_the_stops_and_the_nan(old, bus):
    stops, losses = [], []
    bus.subscribe(AlgorithmEnd, lambda event: stops.extend(event.stops))
    bus.subscribe(TrainResult, lambda event: losses.append(event.result["loss"]))
    replay(old, bus)
    assert [(stop.kind, stop.reason) for stop in stops] == STOPS
    assert losses == pytest.approx([0.5, 0.25, 0.125, math.nan, 1, 1], nan_ok=True)
