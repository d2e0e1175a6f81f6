import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from rlbus import connectors as c
from rlbus.adapters import Stream
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.events import Bus, EnvStep, EpisodeAborted, EpisodeEnd
from rlbus.handlers import Checkpoint
from support.counting import LENGTHS, Counters, collect
from support.libraries import NUMPY, every_library
from support.steps import assert_same

SPACES = {"observation_space": Box(0, np.inf, (1,)), "action_space": Box(0, 10, (1,))}
NO = np.zeros(3, bool)


def unchanged():
    """Return a filter that only counts."""
    return c.MeanStdFilter(False, False, None)


def play(stream, sim, steps, finals=True):
    library, seen = sim.library, []
    for _ in range(steps):
        *outcome, final_obs = sim.step(stream.act(library(np.zeros((3, 1), "f"))))
        seen.append(stream.step(*outcome, final_obs if finals else None))
    return seen


@every_library
@pytest.mark.parametrize("has_pipeline", [False, True])
def test_episodes_hold_what_the_simulator_did(bus, library, has_pipeline):
    ends, sim = collect(bus), Counters(library)
    members = unchanged(), c.ClipReward(limit=2), c.NormalizeActions()
    pipeline = Pipeline(members) if has_pipeline else None
    with Stream(bus, pipeline, **SPACES, num_envs=3, history=None) as stream:
        assert library.read(stream.reset(sim.reset())).tolist() == [[100]] * 3
        steps = play(stream, sim, 12)
    for slot, length in enumerate(LENGTHS):
        episodes = [end.episode for end in ends if end.env_index == slot]
        assert len(episodes) == 12 // length
        for number, episode in enumerate(episodes, 1):
            observations = [library.read(obs)[0] for obs in episode.get_observations()]
            assert observations == [100 * number + t for t in range(length + 1)]
            assert episode.get_rewards() == list(range(1, length + 1))
            assert (episode.is_terminated, episode.is_truncated) == (number % 2, 1 - number % 2)
        for index, step in enumerate(steps):
            number, t = index // length + 1, index % length + 1
            assert library.read(step.next_obs)[slot] == 100 * number + t
            assert library.read(step.obs)[slot] == 100 * number + (100 if t == length else t)
            assert library.read(step.reward)[slot] == (min(t, 2) if has_pipeline else t)
    assert library.read(sim.got).tolist() == [[5 if has_pipeline else 0]] * 3
    assert (bus.clock.steps, bus.clock.episodes) == (36, len(ends))
    assert members[0].count == has_pipeline * (3 + 36 + len(ends))


@every_library
def test_with_no_final_obs_the_last_observation_repeats(bus, library):
    ends, sim = collect(bus), Counters(library)
    with Stream(bus, Pipeline([c.FrameStack(2)]), num_envs=3, history=None) as stream:
        stream.reset(sim.reset())
        step = play(stream, sim, 3, finals=False)[-1]
    assert library.read(step.next_obs).tolist() == [[300, 300], [102, 102], [102, 103]]
    assert library.read(step.obs).tolist() == [[0, 400], [0, 200], [102, 103]]
    found = [[library.read(obs)[0] for obs in end.episode.get_observations()] for end in ends]
    assert found == [[100, 100], [200, 200], [300, 300], [100, 101, 102, 102]]


@pytest.mark.parametrize("members", [[], [c.ClipReward(sign=True)], [c.Flatten()]])
def test_the_caller_may_write_into_all_that_it_gives_and_gets(bus, members):
    ends, sim = collect(bus), Counters(NUMPY)
    with Stream(bus, Pipeline(members), num_envs=3, history=None) as stream:
        stream.reset(sim.reset()).fill(-1)
        for t in range(3):
            action = np.full((3, 1), t, "f")
            sent = stream.act(action)
            step = stream.step(*sim.step(sent))
            for array in (action, sent, step.obs, step.next_obs, step.reward):
                array.fill(-1)
    episode = ends[-1].episode
    assert episode.get_observations() == [100, 101, 102, 103]
    assert (episode.get_actions(), episode.get_rewards()) == ([0, 1, 2], [1, 2, 3])


def test_spaces_are_taken_from_the_first_observations(bus):
    pipeline = Pipeline([c.MeanStdFilter(), c.FrameStack(2)])
    with Stream(bus, pipeline, num_envs=2) as stream:
        obs = stream.reset({"x": np.float32([[1], [3]]), "y": (np.zeros((2, 2)),)})
        assert stream.observation_space["y"][0].shape == (4,)
        assert stream.action_space is None
    assert_same(obs["x"], [[0, -(0.5**0.5)], [0, 0.5**0.5]], 1e-5)
    with pytest.raises(ConnectorError, match=r"ClipActions works on actions.*action_space"):
        Stream(bus, Pipeline([c.ClipActions()]), num_envs=2)


def test_a_pipeline_keeps_its_statistics_when_it_learns_the_action_space(bus):
    pipeline = Pipeline([c.MeanStdFilter()])
    with Stream(bus, pipeline, num_envs=2) as stream:
        stream.reset(np.float32([[1], [3]]))
    pipeline.setup(Box(-np.inf, np.inf, (1,)), Box(-1, 1, (2,)))
    assert (pipeline[0].count, pipeline[0].mean) == (2, 2)


def test_an_info_on_a_row_that_ends_belongs_to_the_episode_that_ends(bus):
    ends = collect(bus)
    with Stream(bus, num_envs=3, env="sim") as stream:
        stream.reset(np.zeros((3, 1)), {"cost": np.zeros(3)})
        stream.step(np.ones((3, 1)), np.ones(3), [0, 1, 0], NO, info={"cost": np.arange(3.0)})
    assert (ends[0].episode.get_infos(), ends[0].env) == ([{"cost": 0}, {"cost": 1}], "sim")


def test_a_second_reset_aborts_the_open_episodes(bus):
    aborted, sim = collect(bus, EpisodeAborted), Counters(NUMPY)
    with Stream(bus, num_envs=3) as stream:
        stream.reset(sim.reset())
        play(stream, sim, 2)
        stream.reset(sim.reset())
        assert [len(event.episode) for event in aborted] == [0, 2, 2]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"obs": {"x": np.zeros((2, 1))}}, "obs must have a row for each of 3 slots, found 2"),
        ({"reward": np.zeros((3, 1))}, r"reward must be numbers of shape \(3,\)"),
        ({"terminated": [True]}, "terminated must be"),
        ({"truncated": "no"}, "truncated must be"),
        ({"final_obs": {"x": np.zeros((1, 1))}}, r"final_obs must be a whole batch.*\(1, 1\)"),
        ({"final_obs": {"y": np.zeros((3, 1))}}, "final_obs must be a whole batch.*'x'"),
        ({"final_obs": np.zeros((3, 1))}, "final_obs must be a whole batch"),
    ],
)
def test_a_malformed_step_is_refused_whole(bus, wrong, message):
    obs = {"x": np.zeros((3, 1))}
    good = {"obs": obs, "reward": np.ones(3), "terminated": [True, False, False], "truncated": NO}
    with Stream(bus, observation_space=Dict(x=Box(0, 1, (1,))), num_envs=3) as stream:
        stream.reset(obs)
        steps = collect(bus, EnvStep)
        with pytest.raises(ValueError, match=message):
            stream.step(**good | wrong)
        assert (steps, bus.clock.steps) == ([], 0)
        stream.step(**good)
        assert bus.clock.episodes == 1


def test_a_stream_must_be_reset_and_open(bus):
    with Stream(bus, num_envs=3) as stream:
        for call in (lambda: stream.act(NO), lambda: stream.step(NO, NO, NO, NO)):
            with pytest.raises(RuntimeError, match=r"stream\.reset"):
                call()
        stream.reset(NO)
        with pytest.raises(ValueError, match="action must have a row for each of 3"):
            stream.act([0])
    with pytest.raises(RuntimeError, match="closed"):
        stream.step(NO, NO, NO, NO)


def test_the_loop_can_go_on_after_a_handler_raised(bus):
    ends, sim = collect(bus, priority=1), Counters(NUMPY)
    with Stream(bus, num_envs=3) as stream:
        stream.reset(sim.reset())
        with bus.subscribe(EpisodeEnd, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            play(stream, sim, 1)
        play(stream, sim, 1, finals=False)
    assert [end.episode.get_observations() for end in ends] == [[100, 101], [200, 200]]


def test_a_stream_resumes_in_the_middle_of_its_episodes(tmp_path):
    def run(sim, saves):
        pipeline = Pipeline([c.MeanStdFilter(), c.FrameStack(2)])
        with Bus() as bus, Stream(bus, pipeline, num_envs=3) as stream:
            bus.add(checkpoint := Checkpoint(tmp_path))
            if saves:
                stream.reset(sim.reset())
                play(stream, sim, 2)
                checkpoint.save()
            else:
                checkpoint.restore(slots=True)
            ends = collect(bus)
            steps = play(stream, sim, 4, finals=False)
            return (
                [s.obs for s in steps],
                [(e.episode.get_return(), e.episode.get_observations(-1)) for e in ends],
                steps[0].next_obs,
            )

    ahead = Counters(NUMPY)
    ahead.reset()
    for _ in range(2):
        ahead.step(np.zeros((3, 1)))
    assert_same(run(Counters(NUMPY), True), run(ahead, False))
