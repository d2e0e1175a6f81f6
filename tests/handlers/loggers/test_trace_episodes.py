"""How a trace holds episodes: singly or in batches, and always whole."""

import json
import math
from collections import Counter

import numpy as np
import pytest

from rlbus.adapters import Stream
from rlbus.events import Bus, EpisodeEnd, EpisodesEnded, EpisodeStart
from rlbus.handlers import Trace
from rlbus.traces import TraceError, read_trace, replay


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def counts(path):
    return Counter(line["event"] for line in read_trace(path) if "episode" in line["event"])


def end_all(stream, slots):
    ends = np.ones((1, slots), bool)
    stream.record(np.arange(slots)[None], ends, ~ends)


@pytest.mark.parametrize(
    ("episodes", "slots", "is_batched"),
    [("auto", 256, False), ("auto", 257, True), ("each", 257, False), ("batched", 2, True)],
)
def test_many_slots_are_batched_by_default(bus, path, episodes, slots, is_batched):
    bus.add(Trace(path) if episodes == "auto" else Trace(path, episodes=episodes))
    with Stream(bus, num_envs=slots) as stream:
        end_all(stream, slots)
        assert bus.hears(EpisodeStart) == bus.hears(EpisodeEnd) == (not is_batched)
    each = dict.fromkeys(["episode_created", "episode_start", "episode_end"], slots)
    assert counts(path) == ({"episodes_ended": 1} if is_batched else each)


def test_a_trace_that_comes_after_the_environment_finds_out(bus, path):
    with Stream(bus, num_envs=1000) as stream:
        bus.add(Trace(path))
        end_all(stream, 1000)
    assert not bus.hears(EpisodeEnd)
    (line,) = read_trace(path, ["episodes_ended", "episode_end"])
    assert line["data"]["returns"] == list(range(1000))


def batch(rows, custom):
    returns = np.arange(rows) / 7
    returns[:1000:5] = math.nan
    flags = np.arange(rows) % 2 == 0
    return EpisodesEnded(
        slots=np.arange(rows),
        returns=returns,
        lengths=np.arange(rows) + 1,
        terminated=flags,
        truncated=~flags,
        custom=custom,
    )


CUSTOM = {
    "rows": (20_000, lambda n: {"x": np.arange(n) / 3}),
    "strides": (3000, lambda n: {"x": np.arange(2.0 * n)[::2]}),
    "NaN": (3000, lambda n: {"a.b" * 30: np.full(n, -math.inf)}),
    "gaps": (3000, lambda n: {"x": [None, 1.5] * (n // 2), "task": ["a", None] * (n // 2)}),
    "columns": (3, lambda n: {f"terms/{i}": np.arange(n) / (i + 1) for i in range(6000)}),
    "names": (2, lambda n: {"k" * 70_000 + end: [1.0, math.nan] for end in "ab"}),
    "text": (3, lambda n: {"text": ["short", '"\\\x00é😀' * 200_000, "x" * 20_000]}),
}


@pytest.mark.parametrize("case", CUSTOM)
def test_a_batch_comes_back_whole(bus, path, case):
    rows, make = CUSTOM[case]
    given = batch(rows, make(rows))
    with Bus() as writing:
        writing.add(Trace(path, episodes="batched"))
        writing.emit(given)
    assert all(len(raw) < 2**16 and json.loads(raw) for raw in path.read_bytes().splitlines())
    first, *_ = lines = list(read_trace(path))
    assert (first["format"], first["run_id"]) == (2, writing.run_id)
    assert {line["event"] for line in lines} == {"episodes_ended"}
    heard = []
    bus.subscribe(EpisodesEnded, heard.append)
    replay(path, bus)
    assert len({part.tick for part in heard}) == 1
    for name in ("slots", "returns", "lengths", "terminated", "truncated"):
        found = np.concatenate([getattr(part, name) for part in heard])
        np.testing.assert_array_equal(found, getattr(given, name))
    for key, column in given.custom.items():
        found = [value for part in heard for value in part.custom[key].tolist()]
        assert repr(found) == repr(column.tolist())


def test_a_lost_piece_is_damage(bus, path):
    bus.add(Trace(path, episodes="batched"))
    bus.emit(batch(1, {"text": ["x" * 50_000]}))
    first, _, *rest = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([first, *rest]))
    with pytest.raises(TraceError, match="lacks some of the pieces"):
        list(read_trace(path))
