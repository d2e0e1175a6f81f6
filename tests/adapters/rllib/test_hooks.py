import functools
import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("ray.rllib")

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter as TheirFilter
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.wrappers.atari_wrappers import EpisodicLifeEnv, FireResetEnv

from rlbus import events as ev
from rlbus.adapters.rllib import bus_callback, bus_of
from rlbus.connectors import Pipeline
from rlbus.handlers import Metrics
from support.rllib import (
    Counter,
    Relay,
    Turns,
    Uneven,
    kill_runners,
    ppo,
    recording_bus,
    traced_bus,
)
from support.rllib_callback import Tidy

REWARDS = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
RELAY = {("a", "first", 6.0, 6), ("b", "rest", 20.0, 2), ("c", "rest", 400.0, 3)}

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rllib_ray")]


def heard(bus, cls):
    return [event for event in bus.heard if isinstance(event, cls)]


def counts(bus):
    return bus.clock.steps, bus.clock.episodes, bus.clock.iterations


def summary(episode):
    return episode.agent_id, episode.policy_id, episode.get_return(), len(episode)


def runner_with_bus(config, **options):
    bus = recording_bus()
    config.callbacks(bus_callback(lambda: bus, **options))
    cls = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    return cls(config=config), bus


def assert_each_ends_once(bus):
    created = [event.episode.id_ for event in heard(bus, ev.EpisodeCreated)]
    ended = [event.episode.id_ for event in heard(bus, ev.EpisodeEnd | ev.EpisodeAborted)]
    assert created and sorted(created) == sorted(set(ended)) == sorted(ended)


def test_episodes_are_whole_and_raw_across_cuts():
    config = ppo(envs=2).env_runners(env_to_module_connector=lambda *_: TheirFilter())
    runner, bus = runner_with_bus(config, history=None)

    @bus.on(ev.EpisodeStep)
    def count(event):
        event.episode.custom_data["steps"] = event.episode.custom_data.get("steps", 0) + 1

    chunks = [chunk for _ in range(8) for chunk in runner.sample(num_timesteps=4)]
    runner.stop()
    assert max(map(len, chunks)) <= 2
    ends = heard(bus, ev.EpisodeEnd)
    assert [(end.env_index, end.runner) for end in ends] == [(0, 0), (1, 0)] * 2
    for episode in (end.episode for end in ends):
        assert (episode.get_return(), len(episode), episode.is_terminated) == (28.0, 7, True)
        assert episode.get_rewards() == REWARDS
        assert [obs[0] for obs in episode.get_observations()] == [0, *REWARDS]
        assert [a[0] for a in episode.get_actions()] == [i["got"] for i in episode.get_infos()[1:]]
        assert episode.custom_data == {"steps": 7}
    steps = [s for s in heard(bus, ev.EpisodeStep) if s.episode is ends[0].episode]
    theirs = [chunk for chunk in chunks if chunk.id_ == ends[0].episode.id_]
    assert [s.obs for s in steps] == [o for c in theirs for o in c.get_observations()[1:]]
    assert [s.policy_action for s in steps] == [a for c in theirs for a in c.get_actions()]
    assert [s.raw_obs[0] for s in steps] == REWARDS != [s.obs[0] for s in steps]
    assert (bus.clock.steps, bus.clock.episodes) == (32, 4)
    assert_each_ends_once(bus)
    assert bus.closed


def test_history_is_bounded_and_a_snapshot_stands_still():
    runner, bus = runner_with_bus(ppo())
    runner.sample(num_timesteps=3)
    episode = heard(bus, ev.EpisodeStart)[0].episode
    snapshot = episode.snapshot()
    runner.sample(num_timesteps=2)
    runner.stop()
    assert (snapshot.get_rewards(), episode.get_rewards()) == (REWARDS[:3], REWARDS[:5])
    assert [obs[0] for obs in episode.get_observations([-2, -1])] == [4, 5]
    with pytest.raises(IndexError, match="history=1"):
        episode.get_observations(-3)


def test_a_forced_reset_and_a_lost_environment_abort_their_episodes():
    runner, bus = runner_with_bus(ppo().fault_tolerance(restart_failed_sub_environments=True))
    runner.sample(num_timesteps=3)
    runner.sample(num_timesteps=2, force_reset=True)
    runner.env.unwrapped.envs[0].unwrapped.fail_next = True
    runner.sample(num_timesteps=7)
    assert [len(event.episode) for event in heard(bus, ev.EpisodeAborted)] == [3, 2]
    assert [event.episode.get_return() for event in heard(bus, ev.EpisodeEnd)] == [28.0]
    assert len(heard(bus, ev.EnvironmentCreated)) == 2
    runner.stop()
    assert_each_ends_once(bus)


def test_agents_that_take_turns_lose_no_reward():
    runner, bus = runner_with_bus(ppo(Turns))
    runner.sample(num_timesteps=3)
    runner.sample(num_timesteps=1)
    runner.stop()
    first, last = heard(bus, ev.EpisodeEnd)
    assert (first.episode.get_rewards(), last.episode.get_rewards()) == ([2, 2], [30, 10])
    assert (first.game_return, last.game_return, last.game_length) == (None, 44.0, 4)


def test_a_failing_handler_costs_no_other_agent_its_ending():
    runner, bus = runner_with_bus(ppo(Relay))
    bus.subscribe(ev.EpisodeEnd, lambda e: 1 / 0, -1, when=lambda e: e.episode.agent_id == "a")
    with pytest.raises(ZeroDivisionError):
        runner.sample(num_timesteps=6)
    assert {summary(event.episode) for event in heard(bus, ev.EpisodeEnd)} == RELAY
    runner.stop()


@pytest.mark.parametrize("env", [Counter, Relay])
def test_the_clock_counts_the_steps_that_complete_episodes_drops(env):
    runner, bus = runner_with_bus(ppo(env, envs=3).env_runners(batch_mode="complete_episodes"))
    at_sample_end = []
    bus.subscribe(ev.SampleEnd, lambda event: at_sample_end.append(bus.clock.steps))
    returned = sum(map(len, runner.sample(num_episodes=1)))  # the first of three to end
    theirs = runner.metrics.peek("num_env_steps_sampled_lifetime")
    agents = runner.metrics.peek("num_agent_steps_sampled_lifetime")
    runner.stop()
    assert at_sample_end == [theirs] == [bus.clock.steps] and theirs > returned
    if env is Counter:  # RLlib also counts a step for an agent that only joins
        assert bus.clock.agent_steps == sum(agents.values())
    assert_each_ends_once(bus)


def test_a_local_ppo_from_start_to_stop(tmp_path):
    config = ppo().callbacks(bus_callback(recording_bus))
    algo = config.evaluation(evaluation_interval=1, evaluation_duration=2).build_algo()
    bus = bus_of(algo)
    bus.subscribe(ev.TrainResult, lambda event: event.result.update(mine=bus.clock.steps))
    first = algo.train()
    algo.save(str(tmp_path))
    bus.request_stop("enough")
    second = algo.train()
    assert (first["mine"], first["done"], second["mine"], second["done"]) == (20, False, 40, True)
    assert (bus.clock.episodes, bus.clock.iterations) == (40 // 7, 2)
    sources = [event.source for event in heard(bus, ev.EpisodeEnd)]
    assert sources == ["train"] * 2 + ["eval"] * 2 + ["train"] * 3 + ["eval"] * 2
    metrics = heard(bus, ev.EvaluateEnd)[0].evaluation_metrics
    assert metrics["env_runners"]["episode_return_mean"] == 28
    later = algo.get_state()
    algo.restore(str(tmp_path))
    assert [event.algorithm for event in heard(bus, ev.CheckpointLoaded)] == [algo]
    assert counts(bus) == (20, 2, 1)
    algo.set_state({"learner_group": later["learner_group"]})  # weights alone are no restore
    assert (counts(bus), len(heard(bus, ev.CheckpointLoaded))) == ((20, 2, 1), 1)
    algo.set_state(later)
    assert (counts(bus), len(heard(bus, ev.CheckpointLoaded))) == ((40, 5, 2), 2)

    other = Algorithm.from_checkpoint(str(tmp_path))  # a second algorithm has a bus of its own
    assert bus_of(other) is not bus and len(heard(bus_of(other), ev.EnvironmentCreated)) == 2
    assert counts(bus_of(other)) == (20, 2, 1)
    assert [event.algorithm for event in heard(bus_of(other), ev.CheckpointLoaded)] == [other]
    assert other.train()["env_runners"]["num_env_steps_sampled_lifetime"] == 40
    assert counts(bus_of(other)) == (40, 4, 2)
    other.stop()
    assert not bus.closed
    algo.stop()
    (init,) = heard(bus, ev.AlgorithmInit)
    assert (init.name, init.algorithm, init.config["num_epochs"]) == ("PPO", algo, 1)
    assert heard(bus, ev.AlgorithmEnd) == bus.heard[-1:] and bus.closed
    assert (bus.heard[-1].status, bus.heard[-1].reason) == ("stopped", "enough")
    assert_each_ends_once(bus)


def test_rllibs_own_logger_gives_what_is_expected_of_the_stand_in():
    algo = ppo().callbacks(type("Both", (Tidy, RLlibCallback), {})).build_algo()
    for _ in range(3):
        algo.train()
    algo.stop()
    assert algo.callbacks[0].seen == list(Tidy.SEEN)


def test_a_local_multi_agent_ppo_and_its_crash():
    algo = ppo(Relay, envs=2).callbacks(bus_callback(recording_bus)).build_algo()
    bus = bus_of(algo)
    bus.add(Metrics())
    for _ in range(2):
        result = algo.train()
    assert (result["episode_return_mean"], result["episode_len_mean"]) == (426, 6)
    games = {}
    for end in heard(bus, ev.EpisodeEnd):
        games.setdefault(end.episode.env_episode_id, []).append(end)
    whole = [ends for ends in games.values() if len(ends) == 3]
    assert len(whole) == bus.clock.episodes == result["env_runners"]["num_episodes_lifetime"] == 6
    for ends in whole:
        assert {summary(end.episode) for end in ends} == RELAY
        assert [(e.game_return, e.game_length) for e in ends] == [(None, None)] * 2 + [(426, 6)]
        assert [(e.episode.is_terminated, e.episode.is_truncated) for e in ends] == [
            (True, False),
            (False, True),
            (False, True),
        ]
    assert (bus.clock.steps, bus.clock.agent_steps) == (40, 6 * 11 + 2 * 4)

    algo.evaluate()  # with no evaluation runners, RLlib borrows the training one
    assert bus.clock.steps == 40 and heard(bus, ev.EpisodeEnd)[-1].source == "eval"

    bus.subscribe(ev.SampleEnd, lambda event: 1 / 0, once=True)
    with pytest.raises(ZeroDivisionError):
        algo.train()
    algo.train()
    algo.stop()
    assert [event.status for event in heard(bus, ev.AlgorithmEnd)] == ["failed", "completed"]


@pytest.mark.parametrize("multi_agent", [False, True])
def test_remote_runners_each_have_a_bus(tmp_path, multi_agent):
    config = ppo(Relay, runners=1) if multi_agent else ppo(runners=2, batch=40)
    algo = config.callbacks(bus_callback(functools.partial(traced_bus, tmp_path))).build_algo()
    bus = bus_of(algo)
    results = [algo.train() for _ in range(2)]
    expected = (40, 6) if multi_agent else (80, 10)
    assert (bus.clock.steps, bus.clock.episodes) == expected
    assert [result["done"] for result in results] == [False, True]
    assert bus.stop_reason == "a runner has seen 30 steps"
    assert not heard(bus, ev.EpisodeEvent)
    if multi_agent:
        kill_runners(algo)
        while not heard(bus, ev.EnvRunnersRecreated) and algo.iteration < 20:
            algo.train()
        assert heard(bus, ev.EnvRunnersRecreated)[0].env_runner_indices == [1]
        assert heard(bus, ev.WorkersRecreated)[0].worker_ids == [1]
    algo.stop()

    paths = tmp_path.glob("*.jsonl")  # a killed runner leaves its lock's file too
    traces = [list(map(json.loads, path.read_text().splitlines())) for path in paths]
    assert len(traces) == 3  # the driver and two runners, or one runner and its replacement
    remote = [lines for lines in traces if lines[0]["event"] == "environment_created"]
    runners = sorted(tuple({line["runner"] for line in lines}) for lines in remote)
    assert runners == ([(1,), (1,)] if multi_agent else [(1,), (2,)])
    ends = [line for lines in remote for line in lines if line["event"] == "episode_end"]
    totals = {(end["data"]["episode"]["return"], end["data"]["episode"]["length"]) for end in ends}
    assert totals == ({(6, 6), (20, 2), (400, 3)} if multi_agent else {(28, 7)})
    if not multi_agent:
        assert len(ends) == 10
        assert [lines[-1]["event"] for lines in remote] == ["episode_aborted"] * 2


def on_the_old_stack(config):
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.training(train_batch_size=20, model={"fcnet_hiddens": [4]})
    return config.callbacks(bus_callback(recording_bus))


def test_the_old_stacks_clock_with_complete_episodes_and_after_a_restore(tmp_path):
    config = on_the_old_stack(ppo(Uneven, envs=2)).env_runners(batch_mode="complete_episodes")
    algo = config.build_algo()
    for _ in range(2):
        steps = algo.train()["num_env_steps_sampled"]
        assert bus_of(algo).clock.steps == steps
    assert len(heard(bus_of(algo), ev.EpisodeStep)) > steps
    algo.save(str(tmp_path))
    algo.stop()
    algo = Algorithm.from_checkpoint(str(tmp_path))
    bus = bus_of(algo)
    assert (bus.clock.steps, bus.clock.iterations) == (steps, 2)
    assert len(heard(bus, ev.CheckpointLoaded)) == 1
    assert algo.train()["num_env_steps_sampled"] == bus.clock.steps > steps
    algo.stop()


@pytest.mark.parametrize("multi_agent", [False, True])
def test_the_old_stack(multi_agent):
    config = on_the_old_stack(ppo(Relay) if multi_agent else ppo(envs=2))
    algo = config.environment(clip_rewards=True).build_algo()
    bus = bus_of(algo)
    bus.subscribe(ev.LearnOnBatch, lambda event: event.result.update(mine=3.0))
    result = algo.train()
    algo.stop()
    totals = {summary(event.episode) for event in heard(bus, ev.EpisodeEnd)}
    assert totals == (RELAY if multi_agent else {(None, None, 28.0, 7)})
    assert (bus.clock.steps, bus.clock.episodes) == (20, 3 if multi_agent else 2)
    indices = [event.env_index for event in heard(bus, ev.SubEnvironmentCreated)]
    assert indices == ([0] if multi_agent else [0, 1])
    policies = {event.policy_id for event in heard(bus, ev.CreatePolicy)}
    assert policies == ({"first", "rest"} if multi_agent else {"default_policy"})
    assert "advantages" in heard(bus, ev.PostprocessTrajectory)[0].postprocessed_batch
    assert all(result["info"]["learner"][p]["custom_metrics"] == {"mine": 3.0} for p in policies)
    assert_each_ends_once(bus)


def test_all_twenty_hooks_are_overridden_and_the_offline_ones_emit():
    bus = recording_bus()
    cls = bus_callback(lambda: bus)
    hooks = [name for name in dir(RLlibCallback) if name.startswith("on_")]
    assert len(hooks) == 20
    assert all(getattr(cls, name) is not getattr(RLlibCallback, name) for name in hooks)
    callback, algo, metrics = cls(), SimpleNamespace(), {"loss": 1.0}
    callback.on_evaluate_offline_start(algorithm=algo, metrics_logger=None)
    callback.on_evaluate_offline_end(algorithm=algo, evaluation_metrics=metrics, unknown=1)
    callback.on_offline_eval_runners_recreated(
        algorithm=algo, offline_eval_runner_group=None, offline_eval_runner_indices=[2]
    )
    start, end, recreated = bus.heard
    assert isinstance(start, ev.EvaluateOfflineStart) and start.algorithm is algo
    assert isinstance(end, ev.EvaluateOfflineEnd) and end.evaluation_metrics is metrics
    assert recreated.offline_eval_runner_indices == [2]


def test_mistakes_are_named(bus):
    with pytest.raises(TypeError, match="function that builds a Bus"):
        bus_callback(bus)
    with pytest.raises(ValueError, match="history"):
        bus_callback(recording_bus, history=-1)
    with pytest.raises(TypeError, match="make_bus returns must be a Bus, found None"):
        SingleAgentEnvRunner(config=ppo().callbacks(bus_callback(lambda: None)))
    bus.add(Pipeline([]))
    with pytest.raises(ValueError, match="as_connector"):
        SingleAgentEnvRunner(config=ppo().callbacks(bus_callback(lambda: bus)))
    bus.close()
    with pytest.raises(ValueError, match="closed bus"):
        SingleAgentEnvRunner(config=ppo().callbacks(bus_callback(lambda: bus)))
    with pytest.raises(ValueError, match="one bus_callback, found 0"):
        bus_of(SimpleNamespace(callbacks=[RLlibCallback()]))


@pytest.mark.parametrize("ends", ["each life", "the game", "the first life"])
def test_an_atari_episode_is_a_whole_game(ends):
    ale_py = pytest.importorskip("ale_py")
    gym.register_envs(ale_py)
    scores = []

    class Scored(gym.Wrapper):
        def reset(self, **options):
            self.score = 0
            return self.env.reset(**options)

        def step(self, action):
            obs, reward, terminated, truncated, info = self.env.step(action)
            self.score += reward
            terminated |= ends == "the first life" and info["lives"] < 5
            scores.extend([self.score] * terminated)
            return obs, reward, terminated, truncated, info

    class Breakout(gym.Wrapper):
        def __init__(self, config):
            env = Scored(gym.make("ALE/Breakout-v5", obs_type="ram", frameskip=8))
            env = FireResetEnv(EpisodicLifeEnv(env)) if ends == "each life" else env
            super().__init__(gym.wrappers.DtypeObservation(env, np.float32))

    runner, bus = runner_with_bus(ppo(Breakout).debugging(seed=0))
    runner.env.action_space.seed(5)  # with which a point falls in a step that `reset` takes
    while len(scores) < 3 or not any(scores):
        runner.sample(num_timesteps=40, random_actions=True, force_reset=ends == "each life")
    runner.sample(num_timesteps=1, random_actions=True)
    runner.stop()
    returns = [end.episode.get_return() for end in heard(bus, ev.EpisodeEnd)]
    assert len(returns) == bus.clock.episodes >= 3 and returns == scores[: len(returns)]
    assert len(heard(bus, ev.EpisodeAborted)) <= 1
    assert_each_ends_once(bus)


def test_a_game_that_ends_within_a_reset_is_not_joined_to_the_next():
    gym.register_envs(pytest.importorskip("ale_py"))

    class Breakout(gym.Wrapper):
        def __init__(self, config):
            env = gym.make("ALE/Breakout-v5", obs_type="ram", frameskip=8)
            env = FireResetEnv(EpisodicLifeEnv(env))
            super().__init__(gym.wrappers.DtypeObservation(env, np.float32))

        def reset(self, *, seed=None, options=None):
            obs, info = self.env.reset(seed=seed, options=options)
            lives.append(info["lives"])
            return obs, info

    lives = []
    runner, bus = runner_with_bus(ppo(Breakout).debugging(seed=0))
    runner.env.action_space.seed(31)  # with which the second game ends so
    while 0 not in lives and bus.clock.steps < 400:
        runner.sample(num_timesteps=40, random_actions=True, force_reset=True)
    assert 0 in lives and len(heard(bus, ev.EpisodeAborted)) == 1
    runner.stop()
    assert_each_ends_once(bus)
