"""What `rlbus summary` says went wrong, and why it says that a run stopped."""

import contextlib
import math

import pytest

from rlbus.events import Episode, EpisodeAborted, LearnEnd, TrainResult
from rlbus.handlers import StopAfter, StopOnNaN


def pick(entry, *keys):
    return tuple(entry[key] for key in keys)


@pytest.fixture
def rows(rlbus, path):
    """Give the summary's texts under one label, less the lines of tracebacks."""

    def rows(label, *options):
        found, current = [], None
        for line in rlbus("summary", path, *options).out.splitlines()[1:]:
            current = line[:17].strip() or current
            if current == label and line[17] != " ":
                found.append(line[17:])
        return found

    return rows


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (["user"], None),
        (["nan"], "nan"),
        (["signal"], "signal"),
        (["pruned"], "pruning"),
        (["limit", "signal"], None),
        (["signal", "limit"], None),
        (["pruned", "limit"], None),
        (["user", "signal"], None),
    ],
)
def test_a_stop_is_known_by_its_kind_and_not_its_words(process, summaries, kinds, expected):
    with process() as loop, loop.bus.run("ppo"):
        loop.iterate(1)
        for kind in kinds:
            loop.bus.request_stop("received SIGNS that the margin is inf", kind=kind)
    (run,) = summaries()
    causes = [cause for cause in ("nan", "signal", "pruning") if run[f"stopped_for_{cause}"]]
    assert causes == [expected] * bool(expected)
    assert [stop["kind"] for stop in run["stops"]] == kinds


def test_a_nan_counts_though_a_limit_fired_first(process, summaries, rows):
    with process() as loop:
        loop.bus.add(StopAfter(iterations=2))
        loop.bus.add(StopOnNaN())
        with loop.bus.run("ppo"):
            loop.iterate(1, loss=0.5)
            loop.iterate(2, loss=math.nan)
    assert summaries()[0]["stopped_for_nan"]
    assert rows("ended") == ["stopped: reached 2 iterations; loss is nan"]


def test_a_nan_stop_that_a_restore_undid_does_not_count(process, summaries):
    with process() as loop, loop.bus.run("ppo"):
        loop.bus.add(StopOnNaN())
        state = loop.iterate(1, save=True, loss=0.5)
        loop.iterate(2, loss=math.nan)
        loop.bus.current_run.resume(loop.bus.run_id)
        loop.restore(state)
        loop.iterate(3, loss=0.25)
    (run,) = summaries()
    assert not run["stopped_for_nan"]
    assert pick(run["non_finite"][0], "undone", "fatal") == (1, False)


def test_a_nan_before_and_after_a_resume(process, summaries, rows):
    state = None
    for healthy in (1, 3):
        with process() as loop:
            loop.bus.add(StopOnNaN())
            if state:
                loop.restore(state)
            with loop.bus.run("ppo"):
                for _ in range(healthy):
                    state = loop.iterate(1, save=True, loss=0.5)
                loop.iterate(1, loss=math.nan)
    (entry,) = summaries()[0]["non_finite"]
    assert pick(entry, "count", "step", "last_step") == (2, 20, 50)
    assert pick(entry, "undone", "undone_step", "fatal_step", "resumed") == (1, 20, 50, False)
    assert rows("non-finite") == [
        "loss = nan in train_result 2 times, first at step 20 and last at 50; "
        "a resume undid the one at step 20; NaN ended the run at step 50"
    ]


def test_an_error_before_and_after_a_resume(process, rows):
    state = None
    for batch in (7, 31):
        with process() as loop:
            if state:
                loop.restore(state)
            with pytest.raises(OSError, match="lost"), loop.bus.run("ppo"):
                state = loop.iterate(1, save=True)
                loop.iterate(1)
                raise OSError(f"lost batch {batch}")
    assert rows("errors") == [
        "OSError: lost batch 7; 2 times, first at step 20 and last at 30; the last said: "
        "lost batch 31; a resume undid the one at step 20; it ended the run at step 30"
    ]


def test_messages_that_keep_changing_make_few_errors(process, summaries):
    def counting(event):
        raise ValueError(f"batch {loop.bus.clock.steps} of 3f{loop.bus.clock.steps}c is -1.5e-3")

    def wordy(event):
        raise KeyError("x" * loop.bus.clock.iterations)

    with process() as loop, loop.bus.run("ppo"):
        for handler in (counting, wordy):
            loop.bus.subscribe(TrainResult, handler, on_error="log")
        for _ in range(40):
            loop.iterate(1)
    counts = [pick(error, "type", "count") for error in summaries()[0]["errors"]]
    assert counts == [("ValueError", 40), *[("KeyError", 1)] * 5, ("KeyError", 35)]


def test_keys_that_turn_together_share_a_line(process, rows):
    with process() as loop, loop.bus.run("ppo"):
        loop.iterate(1, **{f"k{i}": math.nan if i % 2 else math.inf for i in range(60)})
    told = "k0, k1, k2, k3 and 56 more keys = inf or nan in train_result at step 10"
    assert rows("non-finite") == [told]


@pytest.mark.parametrize(("on_error", "count"), [("raise", 1), ("log", 2)])
def test_a_nan_that_a_handler_fails_on_keeps_its_key(process, summaries, on_error, count):
    with process() as loop, contextlib.suppress(ValueError), loop.bus.run("ppo"):
        loop.bus.subscribe(LearnEnd, lambda event: int(event.metrics["loss"]), on_error=on_error)
        for _ in range(2):
            loop.bus.emit(LearnEnd(metrics={"loss": math.nan}))
    (run,) = summaries()
    assert [pick(one, "key", "event", "count") for one in run["non_finite"]] == [
        ("loss", "learn_end", count)
    ]
    assert [pick(one, "count", "fatal") for one in run["errors"]] == [(count, on_error == "raise")]


def test_signals_aborted_episodes_and_damage_are_told(process, path, rows):
    with process() as loop, loop.bus.run("ppo"):
        state = loop.iterate(1, save=True)
        loop.bus.request_stop("received SIGTERM", kind="signal")
    with process() as loop:
        loop.restore(state)
        with pytest.raises(KeyboardInterrupt), loop.bus.run("ppo"):
            loop.iterate(1)
            for _ in range(18):
                episode = Episode.from_summary(episode_return=0, length=3)
                loop.bus.emit(EpisodeAborted(episode=episode))
            raise KeyboardInterrupt
    path.write_text(path.read_text().replace('{"event":"learn_on_batch"', "damage"))
    assert rows("signals", "--skip-bad") == [
        "interrupted, and later resumed, at step 10: received SIGTERM",
        "interrupted at step 20: KeyboardInterrupt",
    ]
    assert rows("aborted", "--skip-bad")[0].startswith("18 of 20 episodes were aborted")
    assert rows("damage", "--skip-bad") == ["4 damaged line(s) of the trace were skipped"]


@pytest.mark.parametrize(("count", "words"), [(8, 9000), (60, 2000), (3000, 1)])
def test_any_number_of_stops_leaves_the_trace_readable(process, summaries, count, words):
    with process() as loop, loop.bus.run("ppo"):
        for slot in range(count - 1):
            loop.bus.request_stop(f"slot {slot} " + "is done " * words)
        loop.bus.request_stop("loss is nan", "nan")
    (run,) = summaries()
    assert [stop["kind"] for stop in run["stops"]] == ["user"] * (7 if count == 8 else 1) + ["nan"]
    assert run["stops"][0]["reason"].startswith("slot 0 ") and run["stopped_for_nan"]
