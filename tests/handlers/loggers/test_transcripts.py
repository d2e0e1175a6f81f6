import dataclasses
import gzip
import json
import math
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
import uuid
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import rlbus
from rlbus.events import Bus, TrainResult
from rlbus.handlers import Checkpoint, Trace, Transcripts
from rlbus.traces import TraceError, TraceWarning, read_rollouts
from support.rollouts import chat, play

RECORDED = Path(__file__).parents[2] / "formats" / "v3" / "rollouts.jsonl"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "rollouts.jsonl"


@contextmanager
def launch(path, restore=None, **options):
    with Bus() as bus:
        bus.add(Trace(path.with_name("trace.jsonl")))
        bus.add(Transcripts(path, **options))
        bus.add(checkpoint := Checkpoint(path.with_name("saved"), every=10**9, keep=None))
        if restore is not None:
            checkpoint.restore(restore)
        yield bus, checkpoint
        checkpoint.detach(bus)  # as if killed, it saves nothing more


def returns(path, **options):
    return [one["return"] for one in read_rollouts(path, **options)]


def test_a_rollout_comes_back_whole(path):
    messages = [{"role": "user", "content": f"{turn} é\n" + 20_000 * "x"} for turn in range(40)]
    with launch(path) as (bus, _):
        ids = {"task": 7, "group": ("a", 1), "version": 0}
        play(bus, {"a": 0.25, "b": None}, tokens=12, messages=messages, truncated=True, **ids)
        play(bus, 1, messages=["why?"], error=TimeoutError("after 30 s"))
        play(bus, None, -math.inf, math.nan)
        play(bus, 5, source="eval")
    first, failed, *others = read_rollouts(path)
    assert first == {
        "step": 12,
        "task": 7,
        "group": ["a", 1],
        "version": 0,
        "return": 0.25,
        "tokens": 12,
        "scores": {"a": 0.25, "b": None},
        "messages": messages,
        "truncated": True,
        "reason": None,
        "error": None,
        "cut": False,
    }
    assert [failed[key] for key in ("return", "reason", "error", "messages")] == [
        *(None, "TimeoutError", "after 30 s", ["why?"])
    ]
    assert str([(one["return"], one["scores"]["judge"]) for one in others]) == (
        "[(None, None), (-inf, -inf), (nan, nan)]"
    )
    assert returns(path, source="eval") == [5]
    for line in path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_any_message_is_written_as_data(path):
    class Reply:
        def model_dump(self, exclude_none):
            return {"role": "assistant", "content": "4"}

    loop = {"role": "tool"}
    loop["content"] = loop
    call = dataclasses.make_dataclass("Call", ["name", "arguments"])("add", {1: np.arange(2)})
    task = uuid.uuid4()
    with launch(path) as (bus, _):
        play(bus, 1, task=task, messages=[Reply(), call, "\ud800", loop, np.zeros((9, 9))])
    (one,) = read_rollouts(path)
    assert one["task"] == str(task)
    assert one["messages"] == [
        {"role": "assistant", "content": "4"},
        {"name": "add", "arguments": {"1": [0, 1]}},
        "\\ud800",
        {"role": "tool", "content": "<dict>"},
        {"shape": [9, 9], "dtype": "float64", "min": 0, "max": 0},
    ]


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [{"role": "tool", "content": "<" + 3_000_000 * "é" + ">"}],
        lambda: 3000 * [{"role": "tool", "content": 2000 * "x"}],
        lambda: [{"role": "tool", "content": 45_000 * [99 * "x"]}],
    ],
    ids=["one text", "many messages", "many parts"],
)
def test_what_is_too_large_is_cut_in_its_middle_and_marked(path, middle):
    question, answer = chat("2 + 2?", "4")
    with launch(path) as (bus, _):
        play(bus, 1, messages=[question, *middle(), answer])
    (one,) = read_rollouts(path)
    assert (one["cut"], one["messages"][0], one["messages"][-1]) == (True, question, answer)
    assert str(one["messages"]).count(" cut …]") == 1
    assert 2**17 < path.stat().st_size < 2**22 + 1000


def test_a_share_of_the_groups_is_kept_whole_with_every_failure(path):
    state = random.getstate()
    with launch(path, keep=0.25) as (bus, _):
        for _ in range(2):
            for group in range(200):
                play(bus, 1, group=group)
        play(bus, *200 * [2])
        for group in range(20):
            play(bus, 1, group=group, error=OSError())
    kept = list(read_rollouts(path))
    sizes = Counter(one["group"] for one in kept if one["return"] == 1)
    assert set(sizes.values()) == {2}
    assert 35 <= len(sizes) <= 65  # 2.5 standard deviations of the binomial
    assert 35 <= sum(one["return"] == 2 for one in kept) <= 65
    assert sum(one["reason"] is not None for one in kept) == 20
    assert random.getstate() == state


def test_secrets_stay_out_and_other_text_stays_as_it_is(path):
    key, innocent = "k3y-0f-the-judge", "the puzzle's password=swordfish1"
    with launch(path) as (bus, _), bus.run("agent", {"judge": {"api_key": key}}):
        play(bus, 1, messages=[f"$ env\nJUDGE={key}"])
        play(bus, 1, error=OSError("cannot reach https://me:hunter2hunter2@judge/v1"))
        play(bus, 1, messages=[innocent])
    assert key not in path.read_text()
    assert "hunter2" not in path.read_text()
    assert [one["messages"] for one in read_rollouts(path)] == [
        *(["$ env\nJUDGE=<hidden>"], [], [innocent])
    ]


def test_undone_work_is_left_out_along_every_branch(path):
    with launch(path) as (bus, checkpoint):
        play(bus, 1)
        first = checkpoint.save()
        play(bus, 0, tokens=0, error=OSError())  # which leaves the clock as it was
        play(bus, 2)
        second = checkpoint.save()
        play(bus, 3)
    with launch(path, first) as (bus, _):
        play(bus, 4, 5)
    assert returns(path) == [1, 4, 5]
    with launch(path, second) as (bus, checkpoint):
        play(bus, 6)
        third = checkpoint.save()
        play(bus, 7)
        checkpoint.restore(third)
        play(bus, 8)
    assert returns(path) == [1, None, 2, 6, 8]
    with launch(path, first) as (bus, _):  # to look at an old checkpoint undoes nothing
        play(bus, 9, source="eval")
    assert (returns(path), returns(path, source="eval")) == ([1, None, 2, 6, 8], [9])


def test_a_save_that_is_not_marked_is_found_by_the_clock(path):
    with Bus() as bus:
        bus.add(Transcripts(path))
        play(bus, 1, 2)
        state = bus.clock.state_dict()
        play(bus, 3)
        bus.clock.load_state_dict(state)
        play(bus, 4)
    assert returns(path) == [1, 2, 4]


def test_neither_another_run_nor_another_handler_undoes_anything(path):
    for value in (1, 3):
        with Bus() as bus:
            for more in (0, 1):
                with bus.add(Transcripts(path)):
                    play(bus, value + more)
    assert returns(path) == [1, 2, 3, 4]


KILLED = """
import os, signal, sys, rlbus
folder, launch = sys.argv[1], int(sys.argv[2])
handlers = [rlbus.Transcripts(f"{folder}/rollouts.jsonl"), rlbus.Checkpoint(f"{folder}/saved")]
with rlbus.run(folder, handlers=handlers) as bus:
    for turn in range(3):
        with rlbus.rollout(bus) as r:
            r.tokens, r.scores["judge"] = 1, 10 * launch + turn
        if turn == 0 and launch > 1:
            bus.emit(rlbus.TrainResult())
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.thorough
def test_it_survives_kills_before_and_after_the_first_checkpoint(path):
    for number, kept in ((1, [10, 11, 12]), (2, [20, 21, 22]), (3, [20, 30, 31, 32])):
        command = [sys.executable, "-c", KILLED, path.parent, str(number)]
        done = subprocess.run(command, capture_output=True, cwd=path.parents[1])
        assert done.returncode == -signal.SIGKILL, done.stderr
        assert returns(path) == returns(path.with_name("trace.jsonl")) == kept


def test_a_line_cut_at_any_byte_loses_no_other(path):
    with Bus() as bus:
        bus.add(Transcripts(path))
        play(bus, 1, 2, messages=["é"])
    whole = path.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == 10]
    for size in {*range(3, len(whole), 13), *ends}:
        path.write_bytes(whole[:size])
        with Bus() as bus:
            bus.add(Transcripts(path))
            play(bus, 3)
        expected = [*(value for value in (1, 2) if size >= ends[value]), 3]
        if size in ends or size - 1 in ends:
            assert returns(path) == expected
        else:
            with pytest.warns(TraceWarning, match="cut short, as by a kill"):
                assert returns(path) == expected
    path.write_bytes(whole[:-9])
    with pytest.warns(TraceWarning, match="line 3: skipped"):
        assert returns(path) == [1]


@pytest.mark.parametrize("bad", [b'{"step":1,"ta', b'{"step":1}', b"[]", 9_000_000 * b"x"], ids=len)
def test_damage_is_an_error_that_names_its_line(path, bad):
    with launch(path) as (bus, _):
        play(bus, 1, 2)
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([*lines[:2], bad, *lines[2:]]))
    with pytest.raises(TraceError, match=r"line 3 is not a rollout; --skip-bad"):
        returns(path)
    with pytest.warns(TraceWarning, match="skipped 1 damaged"):
        assert returns(path, skip_bad=True) == [1, 2]


def test_the_recorded_file_opens_however_it_was_saved_and_a_newer_one_does_not(tmp_path):
    whole = RECORDED.read_bytes()
    forms = {
        "plain.jsonl": whole,
        "windows.jsonl": b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"),
        "packed.jsonl.gz": gzip.compress(whole),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        found = list(read_rollouts(tmp_path / name))
        assert [(one["step"], one["return"], one["reason"]) for one in found] == [
            *((4, 1.5, None), (8, None, None), (8, None, "TimeoutError"), (13, math.inf, None))
        ]
        assert found[0] == {
            "step": 4,
            "task": "2 + 2",
            "group": [0, 1],
            "version": 0,
            "return": 1.5,
            "scores": {"correct": 1, "style": 0.5},
            "tokens": 4,
            "messages": chat("2 + 2", "4"),
            "reason": None,
            "error": None,
            "truncated": False,
            "cut": False,
        }
        assert returns(tmp_path / name, source="eval") == [0]
    (tmp_path / "returns.jsonl").write_bytes(whole.replace(b"\n", b"\r"))
    with pytest.raises(TraceError, match="line 1 is not a rollout"):  # and no line cut by a kill
        returns(tmp_path / "returns.jsonl")
    (tmp_path / "newer.jsonl").write_bytes(whole.replace(b'"format":1', b'"format":99'))
    with pytest.raises(TraceError, match="a newer format needs a newer rlbus"):
        returns(tmp_path / "newer.jsonl")


def test_a_trace_names_the_file_even_after_a_move_and_gives_its_own_runs(path, tmp_path):
    with launch(path) as (bus, _):
        play(bus, 1)
    with Bus() as bus:
        bus.add(Transcripts(path))
        play(bus, 2)
    moved = Path(shutil.move(path.parent, tmp_path / "moved"))
    assert (returns(moved / "trace.jsonl"), returns(moved)) == ([1], [1, 2])
    (moved / path.name).unlink()
    with pytest.raises(TraceError, match=r"names the transcripts .*rollouts\.jsonl, which are not"):
        returns(moved)


def test_reading_takes_constant_memory(path):
    with launch(path) as (bus, _):
        play(bus, *range(400), messages=[50_000 * "x"])
    tracemalloc.start()
    try:
        assert sum(1 for _ in rlbus.read_rollouts(path)) == 400
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


def test_mistakes_are_refused_and_spoil_no_file(path):
    with pytest.raises(ValueError, match="compress them afterwards"):
        Transcripts("rollouts.jsonl.gz")
    with pytest.raises(ValueError, match="keep must be a number from 0 to 1"):
        Transcripts(path, keep=10)
    with launch(path) as (bus, _), bus.run("first"), Bus() as other:
        play(bus, 1)
        other.add(Transcripts(path))
        with pytest.raises(RuntimeError, match="takes one writer at a time"):
            play(other, 2)
    trace = path.with_name("trace.jsonl")
    before = trace.read_bytes()
    with Bus() as bus, pytest.raises(ValueError, match="holds something else"):
        bus.add(Transcripts(trace))
        play(bus, 3)
    assert (trace.read_bytes(), returns(path)) == (before, [1])
    with Bus() as bus:
        bus.add(Trace(trace := path.parents[1] / "plain.jsonl"))
        bus.emit(TrainResult())
    with pytest.raises(TraceError, match="has no transcripts"):
        returns(trace)


def test_two_runs_of_one_lineage_give_each_rollout_once(path):
    with launch(path) as (bus, checkpoint), bus.run("first"):
        play(bus, 1, 2)
        saved = checkpoint.save()
    with launch(path, saved) as (bus, _), bus.run("fine-tuning"):
        play(bus, 3)
    assert returns(path.with_name("trace.jsonl")) == returns(path) == [1, 2, 3]
