import multiprocessing
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlbus.events import (
    Bus,
    EnvReset,
    EnvStep,
    Episode,
    EpisodeAborted,
    EpisodeEnd,
    EpisodeEvent,
    EpisodeStart,
    EpisodeStep,
    EpisodeTracker,
)
from rlbus.events.episodes.ledger import Frame
from rlbus.utils.archive import read_archive, write_archive
from support.steps import column, start, step


def listen(bus, cls=EpisodeEvent, **options):
    heard = []
    bus.add(EpisodeTracker(**options))
    bus.subscribe(cls, heard.append)
    return heard


def names(events):
    return " ".join(f"{type(event).__name__[7:]}{event.env_index}" for event in events)


def three_steps(bus, history):
    heard = listen(bus, EpisodeStart, history=history)
    bus.emit(start(0, info=[{"t": 0}]))
    for t in (1, 2, 3):
        bus.emit(step(t, reward=[10 * t], action=np.array([t]), info=[{"t": t}]))
    return heard[0].episode


@pytest.mark.thorough
@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from([0, 1, 3, None]),
    st.sampled_from([0.0, 0.003, 0.3]),
    st.sampled_from([0.004, 0.2]),
)
def test_episodes_equal_a_list_per_slot(seed, history, partial, ending):
    """Whole and partial steps, restarts and growth, with episodes longer than a reward block."""
    rng, bus = np.random.default_rng(seed), Bus()
    bus.add(EpisodeTracker(history))
    got, expected, running, count = [], [], {}, 2
    bus.subscribe(EpisodeEnd, lambda event: got.append(event.episode))
    bus.subscribe(EpisodeAborted, lambda event: got.append(event.episode))
    for t in range(int(3 / ending) + 30):
        count += rng.random() < 0.01
        is_partial = rng.random() < partial
        slots = rng.permutation(count)[: rng.integers(1, count)] if is_partial else np.arange(count)
        first = np.array([slot not in running or rng.random() < ending / 4 for slot in slots])
        ends = (rng.random(len(slots)) < ending) & ~first
        values, rewards = 100.0 * t + slots, rng.integers(-5, 5, len(slots)) * ~first
        expected += [running.pop(s) for s in slots[first] if s in running]
        for slot, value, reward in zip(slots, values, rewards, strict=True):
            running.setdefault(slot, []).append((value, reward))
        expected += [running.pop(slot) for slot in slots[ends]]
        fields = {"reward": rewards, "first": first, "terminated": ends, "action": values}
        bus.emit(step(*values, slots=slots if is_partial else None, info={"v": values}, **fields))
    bus.close()
    expected += [running[slot] for slot in sorted(running)]
    assert len(got) == len(expected)
    for episode, rows in zip(got, expected, strict=True):
        values, rewards = map(list, zip(*rows, strict=True))
        back = len(rows) - 1 if history is None else min(history, len(rows) - 1)
        assert (len(episode), episode.get_return()) == (len(rows) - 1, sum(rewards))
        assert episode.get_rewards() == rewards[1:]
        tail = slice(-back - 1, None)
        assert [obs[0] for obs in episode.get_observations(tail)] == values[tail]
        assert [info["v"] for info in episode.get_infos(tail)] == values[tail]
        assert episode.get_actions(list(range(-back, 0))) == values[len(values) - back :]


def test_the_life_of_episodes(bus):
    heard = listen(bus)
    bus.emit(EnvReset(slots=[0, 1]))
    assert names(heard) == "Created0 Created1"
    assert (len(heard[0].episode), heard[0].episode.get_observations()) == (0, [])
    bus.emit(start(0, 0))
    bus.emit(step(1, 1, truncated=[1, 0]))
    bus.emit(step(0, 2, first=[1, 0]))
    bus.emit(EnvReset(slots=[1]))
    bus.emit(start(0, slots=[1]))
    bus.close()
    assert names(heard[2:]) == (
        "Start0 Start1 Step0 Step1 End0 Created0 Start0 Step1 Aborted1 Created1 Start1 "
        "Aborted0 Aborted1"
    )
    ended = heard[0].episode
    assert [event.episode is ended for event in heard].count(True) == 4
    assert (ended.is_truncated, ended.is_terminated, ended.is_done) == (True, False, True)
    assert len({event.episode.id_ for event in heard}) == 4


def test_a_raising_handler_loses_no_other_slots_ending(bus):
    heard = listen(bus, EpisodeEnd)
    bus.subscribe(EpisodeStep, lambda event: 1 / event.env_index)
    bus.subscribe(EpisodeEnd, lambda event: 1 / event.env_index, priority=-1)
    bus.emit(start(0, 0, 0))
    with pytest.raises(ZeroDivisionError):
        bus.emit(step(1, 1, 1, terminated=[1, 1, 1]))
    assert names(heard) == "End0 End1 End2"


def test_the_tracker_hears_a_step_on_which_an_earlier_handler_raised(bus):
    heard = listen(bus, EpisodeEnd)
    bus.emit(start(0))
    with bus.subscribe(EnvStep, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        bus.emit(step(1, reward=[5]))
    bus.emit(step(2, reward=[5], terminated=[True]))
    assert heard[0].episode.get_return() == 10


def test_getters_follow_rllib(bus):
    episode = three_steps(bus, None)
    assert episode.get_rewards() == [10, 20, 30]
    assert (episode.get_rewards(0), episode.get_rewards([-1, 1])) == (10, [30, 20])
    assert episode.get_rewards(slice(-5, None)) == [10, 20, 30]
    assert episode.get_rewards(slice(-5, None), fill=0.0) == [0, 0, 10, 20, 30]
    assert episode.get_actions() == [1, 2, 3]
    assert episode.get_infos(0) == {"t": 0}
    filled = episode.get_observations(-9, fill=7)
    assert (filled.tolist(), filled.dtype) == ([7], np.float32)
    with pytest.raises(IndexError, match="outside"):
        episode.get_rewards(3)


def test_fill_pads_both_sides_of_a_slice(bus):
    got = three_steps(bus, 1).get_rewards(slice(-1, 5), fill=0.0, neg_index_as_lookback=True)
    assert got == [0, 10, 20, 30, 0, 0]


def test_reaching_past_the_history_names_it_even_with_fill(bus):
    episode = three_steps(bus, 1)
    assert episode.get_observations([-2, -1]) == [2, 3]
    for reach in (episode.get_observations, lambda: episode.get_actions(-2, fill=0)):
        with pytest.raises(IndexError, match="history=1"):
            reach()


def test_a_reused_buffer_does_not_change_an_episode(bus):
    heard = listen(bus, EpisodeStart)
    buffer, info = column(1), {"x": np.array([1])}
    bus.emit(EnvStep.start(buffer, info=info))
    buffer[0] = info["x"][0] = 2
    episode = heard[0].episode
    assert (episode.get_observations(-1), episode.get_infos(-1)) == (1, {"x": 1})


def test_a_snapshot_or_a_pickle_stands_still(bus):
    episode = three_steps(bus, 1)
    episode.custom_data["seen"] = [1]
    copies = episode.snapshot(), pickle.loads(pickle.dumps(episode))
    episode.custom_data["seen"].append(2)
    bus.emit(step(4))
    for copy in copies:
        assert (copy.id_, copy.get_return(), copy.custom_data) == (episode.id_, 60, {"seen": [1]})


@pytest.mark.thorough
@pytest.mark.parametrize("history", [0, 1, 5, None])
@pytest.mark.parametrize("often", [1, 0.3])
def test_snapshots_along_an_episode_each_keep_their_own_steps(bus, history, often):
    heard, rng, taken = listen(bus, EpisodeStart, history=history), np.random.default_rng(0), []
    bus.emit(start(0, info=[{"t": 0}]))
    for t in range(1, 150):
        bus.emit(step(t, reward=[-t], action=np.array([t]), info=[{"t": t}], terminated=[t == 149]))
        for _ in range(2 * (rng.random() < often)):
            taken.append((t, heard[0].episode.snapshot()))
            if t < 149:
                taken[-1][1].get_observations(-1)[0] = 999  # which no other snapshot may see
    for t, taken_then in taken:
        held = range(0 if history is None else max(t - history, 0), t + 1)
        for copy in (taken_then, taken_then.snapshot(), pickle.loads(pickle.dumps(taken_then))):
            assert copy.get_rewards() == list(range(-1, -t - 1, -1))
            assert np.ravel(copy.get_observations(held)).tolist() == list(held)
            assert copy.get_infos(held) == [{"t": place} for place in held]
            assert copy.get_actions(held[:-1]) == list(held[1:])
        if held[0]:
            with pytest.raises(IndexError, match="history"):
                taken_then.get_observations(held[0] - 1)


@pytest.mark.parametrize("history", [50, None])
def test_a_snapshot_at_each_step_reads_only_what_is_new(bus, history, monkeypatch):
    reads, read = [], Frame.read
    monkeypatch.setattr(Frame, "read", lambda *args: reads.append(1) or read(*args))
    heard = listen(bus, EpisodeStart, history=history)
    bus.emit(start(0))
    for t in range(300):
        bus.emit(step(t))
        heard[0].episode.snapshot()
    assert 3 * 300 <= len(reads) < 2 * 3 * 300  # an observation, an action and an info


def test_an_interrupted_snapshot_does_not_spoil_the_next(bus, monkeypatch):
    def interrupted(frame, column, row, read=Frame.read):
        if column == "infos":
            raise KeyboardInterrupt
        return read(frame, column, row)

    episode = three_steps(bus, None)
    episode.snapshot()
    bus.emit(step(4, reward=[40]))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Frame, "read", interrupted)
        episode.snapshot()
    bus.emit(step(5, reward=[50]))
    assert episode.snapshot().get_rewards() == [10, 20, 30, 40, 50]


def new_id(queue):
    queue.put(Episode().id_)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ids_differ_across_a_fork():
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    child = context.Process(target=new_id, args=(queue,))
    child.start()
    assert queue.get() != Episode().id_
    child.join()


def test_agents_of_one_game_share_its_id_and_totals(bus):
    heard = listen(bus, EpisodeEnd)
    for _ in range(2):
        bus.emit(start(0, 0, agent_ids="ab"))
        bus.emit(step(1, 1, reward=[1, 2], agent_ids="ab", terminated=[1, 0]))
        bus.emit(step(2, reward=[4], slots=[1], agent_ids="b", terminated=[1]))
    got = [
        (e.episode.agent_id, e.episode.get_return(), e.game_return, e.game_length) for e in heard
    ]
    assert got == [("a", 1, None, None), ("b", 6, 7, 2)] * 2
    one, same, other, _ = (event.episode.env_episode_id for event in heard)
    assert one == same != other


def test_open_episodes_resume_from_a_file(bus, tmp_path):
    episode = three_steps(bus, 1)
    episode.custom_data["note"] = 1
    write_archive(tmp_path / "s.npz", bus.handlers[0].state_dict(), kind="s", version=1)
    with Bus() as resumed:
        heard = listen(resumed, EpisodeEnd)
        resumed.handlers[0].load_state_dict(read_archive(tmp_path / "s.npz", kind="s", version=1))
        resumed.emit(step(4, reward=[40], terminated=[True]))
    end = heard[0].episode
    assert (end.id_, end.custom_data, end.get_return()) == (episode.id_, {"note": 1}, 100)
    assert (end.get_rewards(), end.get_observations([-2, -1])) == ([10, 20, 30, 40], [3, 4])


def test_what_would_miscount_is_refused(bus):
    listen(bus)
    with pytest.raises(ValueError, match="twice"):
        bus.add(EpisodeTracker())
    with pytest.raises(TypeError, match="every step"):
        bus.add(EpisodeTracker(), source="eval", every=2)
    bus.emit(start(0, 0))
    with pytest.raises(ValueError, match="expected 2 rows, found 1"):
        bus.emit(step(1))
    bus.emit(step(1, 1, terminated=[0, 1]))
    with pytest.raises(ValueError, match=r"slot 1 .*EnvStep\.start"):
        bus.emit(step(2, 2))
