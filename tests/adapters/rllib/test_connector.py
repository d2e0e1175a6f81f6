import pickle

import numpy as np
import pytest

pytest.importorskip("ray.rllib")

from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, FlattenObservations
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rlbus.adapters.rllib import as_connector, pipeline_of
from rlbus.connectors import (
    ClipActions,
    ClipReward,
    ConnectorError,
    Flatten,
    FrameStack,
    MeanStdFilter,
    PerAgent,
    Pipeline,
    PrevActionsPrevRewards,
    ReturnsToGo,
)
from support.rllib import Counter, Relay, Turns, kill_runners, policy_of, ppo

SPACES = Box(-1e4, 1e4, (1,)), Discrete(2)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rllib_ray")]


def using(config, pipeline, **options):
    return config.env_runners(env_to_module_connector=lambda *_: as_connector(pipeline, **options))


def normalising():
    return Pipeline([MeanStdFilter(clip=None), FrameStack(2)])


def given(algo):
    """Return every observation that the training environments have given, by their own record."""
    lists = algo.env_runner_group.foreach_env_runner(
        lambda runner: [env.unwrapped.given for env in runner.env.unwrapped.envs],
        local_env_runner=not algo.config.num_env_runners,
    )
    return [one for runner in lists for one in runner]


def assert_statistics_of(values, member):
    assert member.count == len(values)
    np.testing.assert_allclose(member.mean, np.mean(values), rtol=1e-12)
    np.testing.assert_allclose(member.var, np.var(values, ddof=1), rtol=1e-10)


def observations_of(chunks):
    """Join one episode's chunks. Each begins with the observation on which the last ended."""
    first, *rest = (np.array(chunk.get_observations()).tolist() for chunk in chunks)
    return first + [obs for more in rest for obs in more[1:]]


def feed(connector, *values):
    episodes = [SingleAgentEpisode(observations=[np.float32([value])]) for value in values]
    connector(rl_module=None, batch={}, explore=False, episodes=episodes)
    return [episode.get_observations(-1) for episode in episodes]


def standalone(pipeline):
    return EnvToModulePipeline(*SPACES, connectors=[as_connector(pipeline)])


def test_frames_survive_cuts_and_never_cross_a_reset():
    runner = SingleAgentEnvRunner(config=using(ppo(envs=2), Pipeline([FrameStack(4)])))
    runner.sample(num_timesteps=6)
    chunks = runner.sample(num_timesteps=2, force_reset=True)
    chunks += [chunk for _ in range(15) for chunk in runner.sample(num_timesteps=2)]
    done = [chunk.id_ for chunk in chunks if chunk.is_done]
    assert len(done) == 4
    for id_ in done:
        stacks = observations_of([chunk for chunk in chunks if chunk.id_ == id_])
        assert stacks == [[max(t - back, 0) for back in (3, 2, 1, 0)] for t in range(8)]


def test_past_actions_and_changed_rewards_reach_the_episode():
    pipeline = Pipeline([ClipReward(limit=2), PrevActionsPrevRewards(), Flatten()])
    runner = SingleAgentEnvRunner(config=using(ppo(envs=2), pipeline, rewrite_rewards=True))
    for episode in runner.sample(num_timesteps=20)[:2]:
        rewards = [1, 2, 2, 2, 2, 2, 2]
        assert list(episode.get_rewards()) == rewards
        expected = [range(8), [0, *episode.get_actions()[:, 0]], [0, *rewards]]
        np.testing.assert_array_equal(episode.get_observations().T, expected)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Relay, {"a": range(10, 17), "b": [20, 21, 22], "c": [33, 34, 35, 36]}),
        (Turns, {"a": [10, 12, 12], "b": [21, 23, 23]}),  # RLlib repeats a missing last one
    ],
)
def test_each_agent_has_its_own_frames(env, expected):
    pipelines = {"first": Pipeline([FrameStack(2)]), "rest": Pipeline([FrameStack(3)])}
    runner = MultiAgentEnvRunner(config=using(ppo(env, envs=2), PerAgent(pipelines, policy_of)))
    games = runner.sample(num_episodes=4)
    assert len(games) == 4
    for game in games:
        for agent, values in expected.items():
            depth = 2 if agent == "a" else 3
            padded = [0] * (depth - 1) + list(values)
            stacks = [padded[t : t + depth] for t in range(len(values))]
            assert observations_of([game.agent_episodes[agent]]) == stacks


def test_merging_is_idempotent_and_ignores_late_reports():
    trained = Pipeline([MeanStdFilter()]).setup(*SPACES)
    trained.start([5.0])
    driver, first = standalone(trained), standalone(trained)
    second = pickle.loads(pickle.dumps(first))
    values, reports = [5.0], []
    for step in range(4):
        for worker, value in ((first, 10.0 + step), (second, -3.0 * step)):
            feed(worker, value, value + 1)
            values += [value, value + 1]
            reports += [worker.get_state(), worker.get_state()]
        feed(first, 7.0)  # after its report and before the answer, as in asynchronous sampling
        merged = driver.merge_states(reports[::-1])
        assert_statistics_of(values, driver[0].pipeline[0])
        values.append(7.0)
        if step % 2:
            for one in (driver, first, second):
                one.set_state(merged)
    assert trained[0].count == 1


def test_remote_statistics_are_exact_through_saves_restores_and_a_crash(tmp_path):
    config = using(ppo(runners=2, envs=2, batch=40), normalising())
    algo = config.build_algo()
    for _ in range(3):
        algo.train()
        algo.get_state()
        saved = np.concatenate(given(algo))
        assert_statistics_of(saved, pipeline_of(algo)[0])
    on_runners = algo.env_runner_group.foreach_env_runner(
        lambda runner: runner._env_to_module[0].pipeline[0].count, local_env_runner=False
    )
    assert on_runners == [len(saved)] * 2
    algo.save_to_path(tmp_path)

    algo.train()
    algo.restore_from_path(tmp_path)  # into runners that have gone on since
    assert_statistics_of(saved, pipeline_of(algo)[0])
    before = given(algo)
    algo.train()
    since = [new[len(old) :] for old, new in zip(before, given(algo), strict=True)]
    assert_statistics_of(np.concatenate([saved, *since]), pipeline_of(algo)[0])
    algo.stop()

    algo = Algorithm.from_checkpoint(str(tmp_path))
    assert_statistics_of(saved, pipeline_of(algo)[0])
    algo.train()
    saved = np.concatenate([saved, *given(algo)])
    assert_statistics_of(saved, pipeline_of(algo)[0])
    kill_runners(algo)
    while algo.env_runner_group.num_healthy_remote_env_runners() < 2 and algo.iteration < 20:
        algo.train()
    assert_statistics_of(np.concatenate([saved, *given(algo)]), pipeline_of(algo)[0])
    algo.stop()


def test_remote_multi_agent_statistics_are_exact_by_policy():
    pipeline = PerAgent({"first": normalising(), "rest": normalising()}, policy_of)
    algo = using(ppo(Relay, runners=1, envs=2), pipeline).build_algo()
    for _ in range(3):
        algo.train()
    envs, trained = given(algo), pipeline_of(algo)
    algo.stop()
    for policy, agents in (("first", "a"), ("rest", "bc")):
        values = [value for env in envs for agent in agents for value in env[agent]]
        assert_statistics_of(values, trained[policy][0])


@pytest.mark.parametrize(("runners", "evaluators"), [(0, 0), (0, 1), (1, 0)])
def test_evaluation_follows_the_training_statistics_and_never_updates(runners, evaluators):
    config = using(ppo(runners=runners), normalising()).evaluation(
        evaluation_interval=1,
        evaluation_duration=1,
        evaluation_num_env_runners=evaluators,
        evaluation_config={"env_config": {"offset": 1000}},
    )
    algo = config.build_algo()
    for _ in range(2):
        algo.train()
    algo.evaluate()
    ((episode,),) = algo.eval_env_runner_group.foreach_env_runner(
        lambda runner: runner.sample(num_episodes=1), local_env_runner=not evaluators
    )
    values = np.concatenate(given(algo))
    assert_statistics_of(values, pipeline_of(algo)[0])
    algo.stop()
    raw = 1000 + 100 * evaluators + np.arange(8)
    expected = (raw - values.mean()) / (values.std(ddof=1) + 1e-6)
    np.testing.assert_allclose(episode.get_observations()[:, 1], expected, rtol=1e-5)


def test_a_local_run_is_saved_and_served(tmp_path):
    algo = using(ppo(), normalising()).build_algo()
    algo.train()
    algo.evaluate()  # on the training runner, where it must leave no mark
    assert pipeline_of(algo)[0].count == 23
    values = given(algo)[0][:23]  # 20 steps and 3 resets
    algo.save_to_path(tmp_path)
    algo.train()
    assert pipeline_of(algo)[0].count == 46
    algo.restore_from_path(tmp_path)
    pipeline_of(algo).save(tmp_path / "pipeline.npz")
    algo.stop()
    served = Pipeline.load(tmp_path / "pipeline.npz").start([9.0])
    expected = (9 - np.mean(values)) / np.std(values, ddof=1)
    np.testing.assert_allclose(served, [0, expected], rtol=1e-5)
    theirs = EnvToModulePipeline.from_checkpoint(tmp_path / "env_runner/env_to_module_connector")
    assert_statistics_of(values, theirs[0].pipeline[0])


def test_what_would_go_wrong_silently_is_refused():
    with pytest.raises(TypeError, match="pipeline must be a Pipeline"):
        as_connector(MeanStdFilter())
    for member, why in [
        (ClipReward(sign=True), "rewrite_rewards"),
        (ClipActions(), "ClipActions works on actions"),
        (ReturnsToGo(0.9), "ReturnsToGo works on trajectories"),
    ]:
        with pytest.raises(ConnectorError, match=why):
            as_connector(Pipeline([member]))

    late = [FlattenObservations(), as_connector(normalising())]
    late = EnvToModulePipeline(*SPACES, connectors=late)
    with pytest.raises(ConnectorError, match="put it first"):
        late.set_state(late.merge_states([late.get_state()]))

    two = EnvToModulePipeline(*SPACES, connectors=[as_connector(normalising()) for _ in "ab"])
    with pytest.raises(ConnectorError, match="two as_connector"):
        feed(two, 1.0)

    shared = as_connector(normalising())
    config = ppo(Counter).env_runners(env_to_module_connector=lambda *_: shared)
    SingleAgentEnvRunner(config=config)
    with pytest.raises(ConnectorError, match="two runners would share"):
        SingleAgentEnvRunner(config=config)

    midway = SingleAgentEpisode(observations=[np.float32([0])])
    midway.add_env_step(np.float32([1]), 0, 0.0)
    with pytest.raises(ConnectorError, match=r"expected step 0 .* found step 1"):
        standalone(normalising())(rl_module=None, batch={}, explore=False, episodes=[midway])
