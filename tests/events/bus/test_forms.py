"""Every ending is heard once singly and once in a batch, however it was emitted."""

import numpy as np
import pytest

from rlbus.events import (
    Episode,
    EpisodeAborted,
    EpisodeEnd,
    EpisodesAborted,
    EpisodesEnded,
    EpisodeTracker,
    HandlerFailed,
)
from rlbus.handlers import Metrics
from support.counting import collect
from support.runs import end_episode, result
from support.steps import start, step


def batch(returns, **fields):
    size = len(returns)
    flags = {"terminated": [True] * size, "truncated": [False] * size}
    return EpisodesEnded(slots=range(size), returns=returns, lengths=[2] * size, **flags, **fields)


def test_a_batch_is_heard_singly_and_takes_up_the_custom_data(bus):
    def note(event):
        if event.env_index:
            event.episode.custom_data.update(more={"x": np.float32(2)}, name="b", other=[1])

    ends, batches = collect(bus, EpisodeEnd), collect(bus, EpisodesEnded)
    bus.subscribe(EpisodeEnd, note)
    bus.emit(batch([1, 5], custom={"won": [None, True]}))
    assert [(e.episode.get_return(), e.episode.is_terminated) for e in ends] == [(1, 1), (5, 1)]
    assert [e.episode.custom_data.get("won") for e in ends] == [None, 1]
    (heard,) = batches
    custom = {key: column.tolist() for key, column in heard.custom.items()}
    assert custom == {"won": [None, 1], "more/x": [None, 2], "name": [None, "b"]}


def test_a_single_ending_or_abort_is_heard_as_a_batch(bus):
    ends, batches = collect(bus, EpisodeEnd), collect(bus, EpisodesEnded)
    aborts = collect(bus, EpisodesAborted)
    end_episode(bus, 3.0, 7, {"x": 1}, env_index=4, source="eval")
    bus.emit(EpisodeAborted(episode=Episode(), reason="TimeoutError"))
    (heard,) = batches
    assert (heard.slots, heard.returns, heard.lengths, heard.custom) == (4, 3, 7, {"x": 1})
    assert (heard.source, heard.singly()) == ("eval", ends)
    assert [one.reason for one in aborts] == ["TimeoutError"]


def test_an_ending_counts_although_a_handler_raises(bus):
    bus.add(EpisodeTracker())
    bus.add(Metrics())
    bus.subscribe(EpisodeEnd, lambda event: 1 / event.env_index)
    failures = collect(bus, HandlerFailed)
    bus.emit(start(0, 0))
    with pytest.raises(ZeroDivisionError):
        bus.emit(step(1, 1, reward=[1, 2], terminated=[1, 1]))
    with pytest.raises(ZeroDivisionError):
        end_episode(bus, 6.0)
    assert (result(bus)["episode_return_mean"], len(failures)) == (3, 2)


def test_batches_of_one_tick_stay_together_in_the_window(bus):
    bus.add(Metrics(window=1))
    for returns, tick in (([100], 1), ([1], 2), ([2, 3], 2)):
        bus.emit(batch(returns, tick=tick))
    assert result(bus)["episode_return_mean"] == 2


def test_a_column_of_another_length_is_refused():
    with pytest.raises(ValueError, match=r"custom\['x'\] of shape \(2,\)"):
        batch([1, 2], custom={"x": [1]})
