import math
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

from rlbus.events import (
    AlgorithmEnd,
    AlgorithmInit,
    EnvAction,
    EnvStep,
    Episode,
    EpisodeAborted,
    EpisodeEnd,
    EpisodesAborted,
    EpisodesEnded,
    EpisodeStart,
    EpisodeTracker,
    Event,
    Every,
    HandlerFailed,
    RolloutEvent,
    TrainResult,
    event_classes,
)
from rlbus.traces import RecordedError, TraceError, TraceWarning, read_trace, replay

V1 = Path(__file__).parents[1] / "formats" / "v1" / "trace.jsonl"


def heard(bus, cls=Event, what=lambda event: event, **options):
    found = []
    bus.subscribe(cls, lambda event: found.append(what(event)), **options)
    return found


def test_events_come_back_typed_with_the_recorded_clock(bus, process, path):
    def watch(bus):
        return heard(
            bus, what=lambda e: (type(e), e.source, bus.run_name, repr(bus.clock)), priority=-100
        )

    with process(steps=True) as loop:
        live = watch(loop.bus)
        with loop.bus.run("ppo"):
            loop.iterate(1, 2, evaluate=[3], save=True)
            loop.bus.clock.advance(steps=1, agent_steps=4)
            loop.bus.emit(EnvStep(obs=np.zeros((2, 1)), reward=[1, 2]))
    replayed, seconds = (
        watch(bus),
        heard(bus, what=lambda event: bus.clock.seconds, exclude=EpisodesEnded),
    )
    assert replay(path, bus) == sum(cls is not EpisodesEnded for cls, *_ in live)
    assert replayed == live
    assert seconds == [line["seconds"] for line in read_trace(path)]
    assert bus.run_name is None
    assert bus.clock.seconds > seconds[-1]


@pytest.mark.filterwarnings("error")
def test_every_built_in_event_comes_back(bus, process, path):
    needed = {
        "episode": Episode(),
        "postprocessed_batch": {},
        "action": np.zeros(1),
        "obs": np.zeros((1, 1)),
        "reward": [0.0],
        "terminated": [False],
        "truncated": [False],
        "returns": [0.0],
        "lengths": [1],
        "slots": [0],
        "first": [False],
        "info": {},
        "handler": "h",
        "failed_event": TrainResult(),
        "error": KeyError(),
    }
    classes = [c for cs in event_classes().values() for c in cs if c.__module__.startswith("rlbus")]
    classes = [c for c in classes if not issubclass(c, RolloutEvent)]  # a trace has their episodes
    with process(steps=True) as loop:
        for cls in classes:
            names = [f.name for f in attrs.fields(cls) if f.default is attrs.NOTHING]
            loop.bus.emit(cls(**{name: needed[name] for name in names if name in needed}, runner=2))
    replayed = heard(bus, what=lambda event: (type(event), event.runner))
    replay(path, bus)
    both = [(EpisodeEnd, EpisodesEnded), (EpisodeAborted, EpisodesAborted)]
    forms = {cls: pair for pair in both for cls in pair}
    assert replayed == [(form, 2) for cls in classes for form in forms.get(cls, [cls])]


def test_an_episode_answers_its_totals_and_says_what_is_missing(bus, process, path):
    with process() as loop:
        loop.episode(-math.inf, custom_data={"coins": np.int64(3), "speed": math.nan})
    ends = heard(bus, EpisodeEnd)
    replay(path, bus)
    episode = ends[0].episode
    assert (episode.get_return(), len(episode), episode.is_terminated) == (-math.inf, 10, True)
    assert repr(episode.custom_data) == "{'coins': 3, 'speed': nan}"
    with pytest.raises(IndexError, match="only this episode's summary was recorded"):
        episode.get_rewards()


def test_a_game_and_its_steps(bus, process, path):
    obs, agents = np.array([[0.5], [math.nan]]), [("red", 0), ("red", 1)]
    with process(steps=True) as loop:
        loop.bus.add(EpisodeTracker())
        loop.bus.emit(EnvStep.start(obs, agent_ids=agents))
        loop.bus.emit(EnvAction(action=np.array([1, 0])))
        loop.bus.emit(EnvStep(obs=obs, reward=[1, 2], truncated=[1, 1], agent_ids=agents))
    ends, steps = heard(bus, EpisodeEnd), heard(bus, EnvStep)
    bus.subscribe(EpisodeStart, lambda event: event.episode.custom_data.update(mine=1))
    replay(path, bus)
    assert [(e.episode.agent_id, e.game_return, e.game_length) for e in ends] == [
        (("red", 0), None, None),
        (("red", 1), 3, 1),
    ]
    assert ends[0].episode.env_episode_id == ends[1].episode.env_episode_id
    assert ends[0].episode.custom_data == {"mine": 1}
    assert (bus.clock.steps, bus.clock.agent_steps, bus.clock.episodes) == (1, 2, 1)
    np.testing.assert_array_equal(steps[1].obs, obs, strict=True)


def test_errors_come_back_as_stand_ins(bus, process, path):
    with process() as loop, pytest.raises(ZeroDivisionError), loop.bus.run("r"):
        loop.bus.subscribe(TrainResult, lambda event: 1 / 0)
        loop.iterate(loss=2)
    failures, ends = heard(bus, HandlerFailed), heard(bus, AlgorithmEnd)
    replay(path, bus)
    assert failures[0].failed_event.result == {"loss": 2}
    assert isinstance(ends[0].error, RecordedError)
    assert str(ends[0].error) == "ZeroDivisionError: division by zero"


def test_user_events_come_back_if_defined_and_are_otherwise_counted(bus, process, path):
    @attrs.define(kw_only=True)
    class LevelPassed(Event):
        _level: int
        bonus: float = attrs.field(init=False, default=0.0)

    with process() as loop:
        for level in range(5):
            event = LevelPassed(level=level)
            event.bonus = level / 2
            loop.bus.emit(event)
        loop.bus.emit(TrainResult(result={"text": "x" * 10**5}))
    text = path.read_text().replace("level_passed", "tabnanny", 2).replace('"_level":2', '"x":2')
    path.write_text(text)
    events = heard(bus, LevelPassed, lambda event: (event._level, event.bonus))
    with pytest.warns(TraceWarning) as caught:
        assert replay(path, bus) == 3
    (message,) = (str(warning.message) for warning in caught)
    assert "skipped 2 of 'tabnanny' (no such class is defined)" in message
    assert "skipped 1 of 'level_passed' (its recorded fields do not fit" in message
    assert "1 event(s) had values that were cut" in message
    assert events == [(3, 1.5), (4, 2.0)]
    assert "tabnanny" not in sys.modules


def test_it_stops_when_a_handler_asks(bus, resumed):
    bus.subscribe(EpisodeEnd, lambda event: bus.request_stop("seen one"))
    assert replay(resumed, bus) == replay(resumed, bus) == 3
    assert (bus.stop_reason, bus.clock.steps) == ("seen one", 10)


@pytest.mark.parametrize(
    ("undone", "expected"), [(False, [1, 2, 7, 4]), (True, [1, 2, 900, 800, 7, 4])]
)
def test_undone_work_is_left_out_unless_asked(bus, resumed, undone, expected):
    returns = heard(bus, EpisodeEnd, lambda event: event.episode.get_return(), source="train")
    losses = heard(bus, TrainResult, lambda event: event.result["loss"])
    replay(resumed, bus, undone=undone)
    assert returns == expected
    assert losses == ([0.5, 99, 0.25] if undone else [0.5, 0.25])


def test_a_restore_is_not_progress(bus, process, path):
    with process() as loop, loop.bus.run("ppo"):
        loop.restore({**loop.bus.clock.state_dict(), "steps": 1000})
        loop.iterate(1, 2, 3)
    due = heard(bus, EpisodeEnd, lambda event: bus.clock.steps, every=Every(steps=20))
    replay(path, bus)
    assert due == [1020]


def test_one_run_of_several(bus, process, path):
    for name in "abc":
        with process() as loop, loop.bus.run(name):
            loop.iterate(1)
    names = heard(bus, AlgorithmInit, lambda event: event.name)
    assert replay(path, bus, run=1) == replay(path, bus, run=-1) == 9
    assert names == ["b", "c"]
    with pytest.raises(IndexError, match="holds 3 run"):
        replay(path, bus, run=3)


def test_a_damaged_file_emits_nothing(bus, resumed):
    resumed.write_text(resumed.read_text() + "damage\n")
    events = heard(bus)
    with pytest.raises(TraceError):
        replay(resumed, bus)
    assert events == []


def test_a_file_of_format_1_is_still_read(bus):
    """This file is never written again: it is what users' old traces look like."""
    lines = list(read_trace(V1))
    ends = heard(bus, EpisodeEnd, lambda event: (event.source, event.episode.get_return()))
    results = heard(bus, TrainResult, lambda event: repr(event.result))
    assert lines[0]["format"] == 1
    assert replay(V1, bus) == len(lines)
    assert ends == [("train", 3.0), ("train", 2.0), ("eval", 8.0)]
    assert results == ["{'loss': 0.5}", "{'loss': nan}"]
    assert (bus.clock.steps, bus.clock.episodes, bus.clock.iterations) == (5, 2, 2)


def test_lines_that_lack_stops_or_custom_columns_are_read(bus, process, path, rlbus):
    with process(episodes="batched") as loop, loop.bus.run("ppo"):
        loop.iterate(7)
    text = path.read_text()
    assert ',"stops":[]' in text and ',"custom":{}' in text
    path.write_text(text.replace(',"stops":[]', "").replace(',"custom":{}', ""))
    assert "status=completed" in rlbus("show", path).out
    rlbus("export", path, "--to=csv", "--table=episodes", "-o", table := path.with_suffix(".csv"))
    assert len(table.read_text().splitlines()) == 2
    stops = heard(bus, AlgorithmEnd, what=lambda event: event.stops)
    replay(path, bus)
    assert stops == [()]
