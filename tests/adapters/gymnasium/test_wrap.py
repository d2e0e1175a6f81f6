import gc
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlbus import connectors as c
from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.events import Bus, EnvStep, EpisodeAborted, EpisodeEnd, EpisodeEvent
from support.counting import LENGTHS, Counter, collect, counters
from support.steps import assert_same

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Nested(Counter):
    observation_space = Dict({"x": Counter.observation_space, "odd": Discrete(2)})

    def observe(self):
        return {"x": super().observe(), "odd": self.t % 2}


def play(envs, steps):
    """Yield what the policy sees and the last observations that the caller is given."""
    yield envs.reset(seed=0)[0], {}
    for _ in range(steps):
        obs, _, terminated, truncated, info = envs.step(np.zeros(envs.action_space.shape, int))
        done = terminated | truncated
        lasts = info.get("final_obs", obs)
        ended = {slot: lasts[slot] for slot in done.nonzero()[0]}
        if done.any() and envs.autoreset_mode is DISABLED:
            options = {"reset_mask": done}
            obs = envs.reset(options=options)[0]
            assert "reset_mask" in options
        yield obs, ended


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(SyncVectorEnv, {}), (SyncVectorEnv, {"copy": False}), (AsyncVectorEnv, {})],
)
def test_every_mode_gives_the_same_episodes_frames_and_counts(bus, mode, kind, options):
    ends, steps = collect(bus), collect(bus, EnvStep)
    members = c.MeanStdFilter(False, False, None), c.FrameStack(2), c.ClipReward(sign=True)
    pipeline = Pipeline([*members, c.NormalizeActions()])
    with wrap(counters(mode, kind, **options), bus, pipeline, history=None) as envs:
        seen = list(play(envs, 12))
    for obs, ended in seen:
        assert obs in envs.observation_space
        for older, newer in [*obs, *ended.values()]:
            assert older == (newer - 1 if newer % 100 else 0)
        assert all(last[1] % 100 == LENGTHS[slot] for slot, last in ended.items())
    for slot, length in enumerate(LENGTHS):
        episodes = [end.episode for end in ends if end.env_index == slot]
        assert len(episodes) == (13 // (length + 1) if mode is NEXT else 12 // length)
        for number, episode in enumerate(episodes, 1):
            ts = list(range(1, length + 1))
            assert (episode.get_return(), episode.get_rewards()) == (sum(ts), ts)
            assert episode.get_observations() == [100 * number + t for t in [0, *ts]]
            assert episode.get_infos() == [{"began": number}, *({"t": t, "got": 5} for t in ts)]
            assert episode.get_actions() == [5] * length
            assert (episode.is_terminated, episode.is_truncated) == (number % 2, 1 - number % 2)
    rows = [
        (row if event.slots is None else event.slots[row], obs[0])
        for event in steps
        for row, obs in enumerate(event.raw_obs)
    ]
    assert len(set(rows)) == len(rows) == pipeline[0].count  # each observation once
    assert bus.clock.steps == sum(obs % 100 > 0 for _, obs in rows)
    assert bus.clock.episodes == len(ends)


@pytest.mark.parametrize("mode", ["native", NEXT, SAME, DISABLED, "single"])
def test_cartpole_agrees_with_gymnasiums_statistics(bus, mode):
    ends, recorders, rng = collect(bus), [], np.random.default_rng(0)

    def record(env, wrapper=gym.wrappers.RecordEpisodeStatistics):
        recorders.append(wrapper(env, buffer_length=1000))
        return recorders[-1]

    if mode == "native":
        env = record(gym.make_vec("CartPole-v1", 4), gym.wrappers.vector.RecordEpisodeStatistics)
    elif mode == "single":
        env = gym.wrappers.Autoreset(record(gym.make("CartPole-v1")))
    else:
        env = SyncVectorEnv([lambda: record(gym.make("CartPole-v1"))] * 4, autoreset_mode=mode)
    with wrap(env, bus, Pipeline([c.MeanStdFilter(), c.NormalizeReward()])) as env:
        env.reset(seed=0)
        for _ in range(400):
            _, _, terminated, truncated, _ = env.step(rng.integers(0, 2, env.action_space.shape))
            if mode is DISABLED and (terminated | truncated).any():
                env.reset(options={"reset_mask": terminated | truncated})
    if mode != "native":
        ends.sort(key=lambda end: end.env_index)
    expected = [
        pair for r in recorders for pair in zip(r.return_queue, r.length_queue, strict=True)
    ]
    assert len(expected) > 10
    assert [(end.episode.get_return(), len(end.episode)) for end in ends] == expected


@pytest.mark.parametrize("as_list", [False, True])
def test_nested_final_observations_are_transformed(bus, as_list):
    ends, envs = collect(bus), counters(SAME, env=Nested)
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    with wrap(envs, bus, Pipeline([c.FrameStack(2)])) as envs:
        envs.reset()
        obs, *_, info = envs.step(np.zeros((3, 1)))
    final = info[0]["final_obs"] if as_list else info["final_obs"][0]
    assert_same(final, {"odd": [0, 1], "x": [100, 101]})
    assert_same(obs["x"], [[0, 200], [100, 101], [100, 101]])
    assert ends[0].episode.get_infos() == [{"began": 1}, {"t": 1, "got": 0}]


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
def test_a_partial_reset_touches_only_its_slots(bus, mode):
    aborted = collect(bus, EpisodeAborted)
    pipeline = Pipeline([c.MeanStdFilter(False, False, None), c.FrameStack(2)])
    with wrap(SyncVectorEnv([Counter] * 2, autoreset_mode=mode), bus, pipeline) as envs:
        envs.reset()
        envs.step(np.zeros((2, 1)))[0].fill(-1)  # the caller may write into what it gets
        obs, _ = envs.reset(options={"reset_mask": np.array([False, True])})
        assert_same(obs, [[100, 101], [0, 200]])
        assert ([event.env_index for event in aborted], pipeline[0].count) == ([1], 5)
        assert_same(envs.step(np.zeros((2, 1)))[0], [[101, 102], [200, 201]])


@pytest.mark.parametrize("options", [None, {"reset_mask": np.array([True, False, False])}])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_manual_reset_of_an_ended_slot_gives_no_false_step(bus, shared_memory, options):
    ends = collect(bus, when=lambda event: event.env_index == 0)
    with wrap(counters(NEXT, AsyncVectorEnv, shared_memory=shared_memory), bus) as envs:
        envs.reset()
        envs.step(np.zeros((3, 1)))
        envs.reset(options=options)
        for _ in range(2):
            envs.step(np.zeros((3, 1)))
    assert [len(end.episode) for end in ends] == [1, 1]


def test_an_environment_that_ignores_the_mask_raises(bus):
    with wrap(gym.make_vec("CartPole-v1", 2), bus) as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="bool array"):
            envs.reset(options={"reset_mask": [True, False]})
        with pytest.raises(RuntimeError, match="outside reset_mask"):
            envs.reset(options={"reset_mask": np.array([True, False])})


def test_the_mode_is_the_environments_own_and_a_wrong_one_raises(bus):
    same, _other = counters(SAME), counters(NEXT)  # on gymnasium 1.2.2 they share their metadata
    with wrap(same, bus) as envs:
        assert envs.autoreset_mode is SAME
    for mode, claimed in ((SAME, "NextStep"), (NEXT, "same_step")):
        with wrap(counters(mode), bus, autoreset_mode=claimed) as envs:
            envs.reset()
            with pytest.raises(RuntimeError, match="autoreset_mode"):
                envs.step(np.zeros((3, 1)))


def test_a_reward_wrapper_cannot_pay_for_a_reset(bus):
    envs = gym.wrappers.vector.TransformReward(counters(NEXT), lambda reward: reward + 5)
    with wrap(envs, bus) as envs:
        envs.reset()
        rewards = [envs.step(np.zeros((3, 1)))[1][0] for _ in range(2)]
        assert (rewards, envs.first.tolist()) == ([6, 0], [True, False, False])


class Reuses(Counter):
    def observe(self):
        vars(self).setdefault("buffer", np.zeros(1, np.float32))[:] = super().observe()
        return self.buffer


def test_a_reset_does_not_overwrite_the_last_observation(bus):
    ends, inner = collect(bus), counters(SAME, env=Reuses)
    with wrap(inner, bus) as envs:
        lasts = [ended[0][0] for _, ended in list(play(envs, 3))[1:]]
    assert lasts == [101, 201, 301]
    assert [end.episode.get_observations(-1)[0] for end in ends] == [101, 201, 301, 103]
    assert "step" not in vars(inner.envs[0])


def test_an_overwritten_last_observation_in_another_process_is_refused(bus):
    with wrap(counters(SAME, AsyncVectorEnv, Reuses), bus) as envs:
        with pytest.raises(RuntimeError, match="Reuses reuses its observation array"):
            list(play(envs, 1))
        assert bus.clock.steps == 0


def test_an_episode_may_end_where_the_next_begins(bus):
    class Still(Counter):
        def observe(self):
            return np.ones(1, np.float32)

    with wrap(counters(SAME, AsyncVectorEnv, Still), bus) as envs:
        list(play(envs, 2))
    assert bus.clock.episodes == 2


def test_a_single_environment_keeps_its_conventions(bus):
    heard = collect(bus, EpisodeEvent)
    members = c.FrameStack(2), c.StateBuffer(np.zeros(1)), c.ClipReward(limit=1.5)
    with wrap(Counter(2), bus, Pipeline([*members, c.NormalizeActions()])) as env:
        assert isinstance(env, gym.Env)
        assert env.reset()[0] in env.observation_space
        env.step([0.0], extras={"state": [1.0]})
        result = env.step([1.0], extras={"state": [7.0]})
        expected = {"obs": [101, 102], "state": [7]}, 1.5, True, False, {"t": 2, "got": 10}
        assert_same(result, expected)
        with pytest.raises(ResetNeeded):
            env.step([0.0])
        env.reset()
    names = " ".join(type(event).__name__[7:] for event in heard)
    assert names == "Created Start Step Step End Created Start Aborted"
    last = heard[3]
    assert (last.reward, last.raw_reward, last.action, last.policy_action) == (1.5, 2, [10], [1])


def test_evaluation_through_a_view_changes_nothing_in_training():
    def train(evaluate):
        pipeline = Pipeline([c.MeanStdFilter(), c.FrameStack(3), c.NormalizeReward()])
        with Bus() as bus, wrap(gym.make_vec("CartPole-v1", 4), bus, pipeline) as envs:
            seen = []
            for number, (obs, _) in enumerate(play(envs, 60)):
                seen.append(obs)
                if evaluate and number % 20 == 5:
                    others = gym.make_vec("CartPole-v1", 2)
                    with wrap(others, bus, pipeline.frozen(), source="eval") as others:
                        list(play(others, 30))
            return seen, pipeline.state_dict(), bus.clock.steps, bus.clock.episodes

    assert_same(train(True), train(False))


def test_one_source_has_one_live_environment(bus):
    pipeline = Pipeline([c.FrameStack(2)])
    with wrap(Counter(), bus, pipeline) as env:
        with pytest.raises(ValueError, match="live environment"):
            wrap(Counter(), bus)
        with pytest.raises(ConnectorError, match="frozen"):
            wrap(Counter(), bus, pipeline, source="eval")
        env.reset()
    assert (bus.handlers, bus.hears(EnvStep)) == ((pipeline,), False)
    for use in (lambda: env.step([0]), env.reset):
        with pytest.raises(RuntimeError, match="closed"):
            use()
    with wrap(counters(NEXT), bus, pipeline) as envs:
        assert_same(envs.reset()[0], [[0, 100]] * 3)


def test_a_pipeline_added_to_the_bus_gives_the_wrapper_its_spaces(bus):
    bus.add(Pipeline([c.FrameStack(2)]))
    with wrap(counters(NEXT), bus) as envs:
        assert envs.reset()[0].shape == envs.observation_space.shape == (3, 2)


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_the_loop_can_go_on_after_a_handler_raised(bus, mode):
    ends = collect(bus, priority=1, when=lambda event: event.env_index == 0)
    with wrap(counters(mode), bus) as envs:
        envs.reset()
        with bus.subscribe(EpisodeEnd, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            envs.step(np.zeros((3, 1)))
        for _ in range(2):
            envs.step(np.zeros((3, 1)))
    assert [end.episode.get_observations() for end in ends[:2]] == [[100, 101], [200, 201]]


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_steps(bus):
    bus.subscribe(EpisodeEnd, lambda event: event.episode.get_return())
    pipeline = Pipeline([c.MeanStdFilter(), c.FrameStack(4)])
    actions, sizes = np.random.default_rng(0).integers(0, 2, (1100, 256)), []
    with wrap(gym.make_vec("CartPole-v1", 256), bus, pipeline) as envs:
        envs.reset(seed=0)
        tracemalloc.start()
        try:
            for _ in range(4):
                for action in actions:
                    envs.step(action)
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert bus.clock.steps > 1_000_000
    assert sizes[-1] - sizes[0] < 100_000
