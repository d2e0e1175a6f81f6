import functools
import json
import warnings

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)

from rlbus.adapters import gymnasium as gymnasium_adapter
from rlbus.adapters.sb3 import BusCallback, wrap
from rlbus.connectors import ClipReward, FrameStack, MeanStdFilter, NormalizeActions, Pipeline
from rlbus.events import (
    AlgorithmEnd,
    AlgorithmInit,
    Bus,
    EnvStep,
    EpisodeAborted,
    EpisodeEnd,
    EpisodeStart,
    EpisodeStep,
    Every,
    LearnEnd,
    LearningEvent,
    LearnOnBatch,
    SampleEnd,
    SampleStart,
    TrainResult,
)
from rlbus.handlers import ApplySchedule, Checkpoint, Metrics, StopAfter, Trace
from support.episode_script import SCRIPT, ScriptedEpisodes

pytestmark = pytest.mark.slow
torch.set_num_threads(1)


def scripted(count=2, monitor=True, **options):
    def make(first):
        env = ScriptedEpisodes(first, **options)
        return Monitor(env) if monitor else env

    return DummyVecEnv([functools.partial(make, first) for first in range(count)])


def build(algorithm, env, **options):
    if algorithm is PPO:
        options = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, **options}
    else:
        options = {"buffer_size": 3000, "batch_size": 8, "learning_starts": 20, **options}
    policy = options.pop("policy", "MlpPolicy")
    return algorithm(policy, env, seed=0, device="cpu", policy_kwargs={"net_arch": [8]}, **options)


def heard(bus, *classes):
    events = []
    for cls in classes:
        bus.subscribe(cls, events.append)
    return events


def episodes(ends, slot):
    return [(e.episode.get_return(), len(e.episode)) for e in ends if e.env_index == slot]


def monitored(env, slot):
    (returns,) = env.env_method("get_episode_rewards", indices=slot)
    (lengths,) = env.env_method("get_episode_lengths", indices=slot)
    return list(zip(returns, lengths, strict=True))


@pytest.fixture(scope="module")
def subprocesses():
    """Starting one imports torch again, so the tests share them."""
    started = {}

    class Borrowed(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

        def close(self):
            pass

    def borrow(name):
        if name not in started:
            options = {"env_kwargs": {"max_episode_steps": 17}, "vec_env_cls": SubprocVecEnv}
            started[name] = make_vec_env(name, 2, **options)
        return Borrowed(started[name])

    yield borrow
    for env in started.values():
        env.close()


@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "bare"])
@pytest.mark.parametrize(
    ("algorithm", "name", "key", "processes"),
    [
        (PPO, "CartPole-v1", "train/value_loss", False),
        (PPO, "CartPole-v1", "train/value_loss", True),
        (SAC, "Pendulum-v1", "train/critic_loss", False),
        (DQN, "CartPole-v1", "train/loss", True),
    ],
)
def test_episodes_equal_monitors(bus, subprocesses, algorithm, name, key, processes, wrapped):
    if processes:
        env = subprocesses(name)
    else:
        env = make_vec_env(name, 2, env_kwargs={"max_episode_steps": 17})
    earlier = [len(monitored(env, slot)) for slot in range(2)]
    ends, results = heard(bus, EpisodeEnd), heard(bus, TrainResult)
    if wrapped:
        pipeline = Pipeline([MeanStdFilter(), FrameStack(2), ClipReward(limit=0.5)])
        env = wrap(env, bus, pipeline, allow_stale=True)
    model = build(algorithm, env).learn(128, callback=BusCallback(bus))

    for slot in range(2):
        expected = monitored(env, slot)[earlier[slot] :]
        assert len(expected) >= 3
        np.testing.assert_allclose(episodes(ends, slot), expected, rtol=1e-6)
    assert (bus.clock.steps, bus.clock.episodes) == (model.num_timesteps, len(ends))
    assert results[-1].result[key] == model.logger.name_to_value[key]
    assert type(results[-1].result[key]) is float


def test_frame_stack_equals_vec_frame_stack(bus):
    ours = wrap(scripted(3), bus, Pipeline([FrameStack(3)]))
    theirs = VecFrameStack(scripted(3), 3)
    assert isinstance(ours, VecEnv)
    assert ours.observation_space == theirs.observation_space
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    ended = 0
    for _ in range(15):
        found, expected = ours.step(np.zeros(3, int)), theirs.step(np.zeros(3, int))
        np.testing.assert_equal(found[:3], expected[:3])
        for row in expected[2].nonzero()[0]:
            ended += 1
            for key in ("terminal_observation", "TimeLimit.truncated"):
                np.testing.assert_array_equal(found[3][row][key], expected[3][row][key])
    assert ended > 10


def test_the_terminal_observation_is_normalised_and_counted(bus):
    pipeline = Pipeline([MeanStdFilter()])
    env = wrap(scripted(1), bus, pipeline)
    env.reset()
    for _ in range(3):
        obs, _, _, (info,) = env.step(np.zeros(1, int))
    seen = np.array([[1, 0], [1, 1], [1, 2], [1, 3], [2, 0]])

    def last_of(rows):
        return (rows[-1] - rows.mean(0)) / (rows.std(0, ddof=1) + 1e-6)

    np.testing.assert_allclose(info["terminal_observation"], last_of(seen[:4]), atol=1e-6)
    np.testing.assert_allclose(obs[0], last_of(seen), atol=1e-6)
    assert env.reset_infos[0] == {"coins": 0}


class Pictures(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        picture = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
        self.observation_space = gym.spaces.Dict(picture=picture, state=env.observation_space)

    def observation(self, obs):
        return {"picture": np.full((36, 36, 1), obs[1] + 1, np.uint8), "state": obs}


def test_nested_pictures_survive_the_models_own_transposing(bus):
    inner = DummyVecEnv([lambda: Pictures(ScriptedEpisodes())])
    env = wrap(inner, bus, Pipeline([FrameStack(2)]))
    model = build(DQN, env, policy="MultiInputPolicy", buffer_size=10)
    model.learn(4, callback=BusCallback(bus))
    stored = model.replay_buffer.next_observations["picture"][:4, 0, :, 0, 0]
    assert stored.tolist() == [[1, 2], [2, 3], [3, 4], [1, 2]]
    assert bus.clock.steps == 4


def test_the_environment_gets_the_pipelines_actions(bus):
    inner, steps = scripted(1, continuous=True), heard(bus, EpisodeStep)
    env = wrap(inner, bus, Pipeline([NormalizeActions()]))
    env.reset()
    env.step(np.array([[0.5]], np.float32))
    assert env.action_space == gym.spaces.Box(-1, 1, (1,))
    assert inner.get_attr("received") == [[[1.0]]]
    assert (steps[0].action, steps[0].policy_action) == ([1.0], [0.5])


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_derived_steps_hold_the_action_that_the_environment_got(bus, algorithm):
    env, steps = scripted(1, continuous=True), heard(bus, EpisodeStep)
    model = build(algorithm, env)
    if algorithm is PPO:
        model.policy.log_std.data.fill_(1.5)
    model.learn(32, callback=BusCallback(bus))
    np.testing.assert_array_equal([step.action for step in steps], env.get_attr("received")[0])
    assert (max(abs(step.policy_action[0]) for step in steps) > 2) == (algorithm is PPO)


@pytest.mark.parametrize("wrapped", [True, False])
def test_ppos_bootstrap_does_not_reach_kept_events(bus, wrapped):
    steps = heard(bus, EnvStep)
    env = wrap(scripted(1), bus) if wrapped else scripted(1)
    model = build(PPO, env).learn(16, callback=BusCallback(bus))
    script = [reward for rewards, _ in SCRIPT * 2 for reward in rewards][:16]
    assert model.rollout_buffer.rewards.ravel().tolist() != script
    assert [step.reward[0] for step in steps if not step.first[0]] == script


@pytest.mark.parametrize("wrapped", [True, False])
def test_returns_are_raw_under_vec_normalize(bus, wrapped):
    ends = heard(bus, EpisodeEnd)
    env = VecNormalize(wrap(scripted(), bus) if wrapped else scripted())
    build(PPO, env).learn(32, callback=BusCallback(bus))
    assert episodes(ends, 1) == monitored(env, 1) != []
    assert bus.clock.steps == 32


def test_a_single_environment_from_the_gymnasium_adapter_counts_once(bus):
    ends = heard(bus, EpisodeEnd)
    model = build(PPO, gymnasium_adapter.wrap(ScriptedEpisodes(), bus))
    model.learn(16, callback=BusCallback(bus))
    assert episodes(ends, 0) == monitored(model.get_env(), 0) != []
    assert bus.clock.steps == 16


@pytest.mark.parametrize("wrapped", [True, False])
def test_returns_are_monitors_if_a_wrapper_outside_it_changes_rewards(bus, wrapped):
    halved = gym.wrappers.TransformReward(Monitor(ScriptedEpisodes()), lambda reward: reward / 2)
    env, ends = DummyVecEnv([lambda: halved]), heard(bus, EpisodeEnd)
    build(PPO, wrap(env, bus) if wrapped else env).learn(16, callback=BusCallback(bus))
    assert episodes(ends, 0) == [(sum(rewards), len(rewards)) for rewards, _ in SCRIPT * 2][:6]


def test_a_reset_does_not_overwrite_the_terminal_observation(bus):
    buffer = np.zeros(2, np.float32)

    def into_buffer(obs):
        buffer[:] = obs
        return buffer

    reusing = gym.wrappers.TransformObservation(ScriptedEpisodes(), into_buffer, None)
    env = wrap(DummyVecEnv([lambda: reusing]), bus)
    env.reset()
    infos = [env.step(np.zeros(1, int))[3][0] for _ in range(3)]
    assert infos[-1]["terminal_observation"].tolist() == [1, 3]


def test_on_policy_iterations(bus):
    events = heard(bus, AlgorithmInit, LearningEvent, TrainResult, AlgorithmEnd)
    bus.subscribe(LearnOnBatch, lambda event: event.result.update(rows=event.train_batch.size()))
    model = build(PPO, scripted()).learn(96, callback=BusCallback(bus))
    iteration = [SampleStart, SampleEnd, LearnOnBatch, LearnEnd, TrainResult]
    assert [type(event) for event in events] == [AlgorithmInit, *iteration * 3, AlgorithmEnd]
    assert (events[0].name, events[0].config["n_steps"]) == ("PPO", 16)
    results = [event for event in events if isinstance(event, TrainResult)]
    assert [event.result["train/n_updates"] for event in results] == [1, 2, 3]
    assert (results[0].result["rows"], results[0].algorithm) == (16, model)
    assert events[-1].status == "completed"


def test_train_values_equal_the_models_own_log(bus, tmp_path):
    results, model = heard(bus, TrainResult), build(PPO, scripted())
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.learn(96, callback=BusCallback(bus))
    model.logger.dump()
    model.logger.close()
    lines = map(json.loads, (tmp_path / "progress.json").read_text().splitlines())
    logged = [{k: v for k, v in line.items() if k.startswith("train/")} for line in lines]
    assert [event.result for event in results] == logged[1:]


@pytest.mark.parametrize(
    ("algorithm", "every", "total", "expected"),
    [
        (DQN, None, 2200, [1000, 2000, 2200]),
        (DQN, 5, 96, [40, 80, 96]),
        (PPO, 2, 160, [64, 128, 160]),
        (PPO, Every(steps=50), 160, [64, 128, 160]),
    ],
)
def test_every(bus, algorithm, every, total, expected):
    steps, starts = [], heard(bus, SampleStart)
    bus.subscribe(TrainResult, lambda event: steps.append(bus.clock.steps))
    build(algorithm, scripted()).learn(total, callback=BusCallback(bus, every))
    assert steps == expected
    assert len(starts) == len(expected)


def test_no_update_is_reported_before_learning_starts(bus):
    events = heard(bus, LearnOnBatch, TrainResult)
    model = build(SAC, scripted(continuous=True), learning_starts=20)
    model.learn(30, callback=BusCallback(bus, Every(steps=10)), log_interval=1)
    assert [type(event) for event in events] == [*[TrainResult] * 2, LearnOnBatch, TrainResult]
    assert events[0].result == events[1].result == {}
    assert events[3].result["train/n_updates"] == 5


def test_a_stop_after_a_result_takes_one_more_step_and_no_update(bus):
    events = heard(bus, SampleStart, TrainResult, AlgorithmEnd)
    bus.subscribe(TrainResult, lambda event: bus.request_stop("enough"))
    model = build(PPO, scripted()).learn(1000, callback=BusCallback(bus))
    assert [type(event) for event in events] == [SampleStart, TrainResult, AlgorithmEnd]
    assert (events[-1].status, events[-1].reason) == ("stopped", "enough")
    assert model.num_timesteps == bus.clock.steps == 34


def test_a_stop_within_an_iteration_reports_the_updates_so_far(bus):
    events = heard(bus, SampleEnd, TrainResult)
    bus.subscribe(EnvStep, lambda event: bus.request_stop(), when=lambda _: bus.clock.steps == 30)
    model = build(SAC, scripted(continuous=True))
    model.learn(1000, callback=BusCallback(bus), log_interval=1)
    assert [type(event) for event in events] == [SampleEnd, TrainResult]
    assert (model.num_timesteps, events[1].result["train/n_updates"]) == (30, 4)


def crash(*_):
    raise OSError("the disk is full")


def test_inside_a_run_there_is_no_second_run_and_a_crash_is_recorded(bus):
    events = heard(bus, AlgorithmInit, AlgorithmEnd, EpisodeAborted)
    with pytest.raises(OSError) as caught, bus.run("mine"):
        build(PPO, scripted()).learn(64, callback=[BusCallback(bus), ConvertCallback(crash)])
    init, *aborted, end = events
    assert (init.name, end.status, end.error) == ("mine", "failed", caught.value)
    assert [type(event) for event in aborted] == [EpisodeAborted] * 2


def test_its_own_run_fails_with_a_handler(bus):
    ends = heard(bus, AlgorithmEnd)
    bus.subscribe(TrainResult, crash)
    with pytest.raises(OSError) as caught:
        build(PPO, scripted()).learn(64, callback=BusCallback(bus))
    assert [(end.status, end.error) for end in ends] == [("failed", caught.value)]


def test_its_own_run_is_traced_as_failed_when_a_crash_closes_the_bus(tmp_path):
    with pytest.raises(OSError), Bus() as bus:
        bus.add(Trace(tmp_path / "run.jsonl"))
        build(PPO, scripted()).learn(64, callback=[BusCallback(bus), ConvertCallback(crash)])
    last = json.loads((tmp_path / "run.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["data"]["status"]) == ("algorithm_end", "failed")
    assert "the disk is full" in last["data"]["reason"]


def test_learning_again_after_a_crash_is_a_new_run(bus):
    ends, model = heard(bus, AlgorithmEnd), build(PPO, scripted())
    with pytest.raises(OSError):
        model.learn(64, callback=[BusCallback(bus), ConvertCallback(crash)])
    model.learn(32, callback=BusCallback(bus))
    assert [end.status for end in ends] == ["failed", "completed"]


@pytest.mark.parametrize("monitor", [True, False])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_episodes_span_the_calls_of_learn_in_one_run(bus, algorithm, monitor):
    ends, model = heard(bus, EpisodeEnd), build(algorithm, scripted(1, monitor))
    with bus.run("three-parts"):
        for _ in range(3):
            model.learn(16, callback=BusCallback(bus), reset_num_timesteps=False)
    script = [(sum(rewards), len(rewards)) for rewards, _ in SCRIPT]
    assert episodes(ends, 0) == (script * 5)[:18]


@pytest.mark.parametrize("monitor", [True, False])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_an_episode_joined_midway_is_counted_but_not_reported(bus, algorithm, monitor):
    model = build(algorithm, scripted(2, monitor)).learn(32)  # both stop within an episode
    ends = heard(bus, EpisodeEnd)
    bus.clock.advance(steps=model.num_timesteps)
    model.learn(32, callback=BusCallback(bus), reset_num_timesteps=False)
    script = [(sum(rewards), len(rewards)) for rewards, _ in SCRIPT]
    assert episodes(ends, 0) == (script * 3)[7:11]
    assert episodes(ends, 1) == (script * 3)[7:12]
    assert (bus.clock.steps, bus.clock.episodes) == (64, 4 + 5 + 2)


def test_episodes_do_not_span_an_evaluation_on_the_training_environment(bus):
    ends, aborted = heard(bus, EpisodeEnd), heard(bus, EpisodeAborted)
    model = build(PPO, scripted(1))
    with bus.run("two-parts"):
        model.learn(16, callback=BusCallback(bus))
        evaluate_policy(model, model.get_env(), n_eval_episodes=1)
        assert not aborted
        model.learn(16, callback=BusCallback(bus), reset_num_timesteps=False)
        assert len(aborted) == 1
    everything = monitored(model.get_env(), 0)
    assert episodes(ends, 0) == everything[:6] + everything[7:]


def test_with_no_monitor_an_episode_that_was_stepped_in_between_is_left_out(bus):
    ends, model = heard(bus, EpisodeEnd), build(PPO, scripted(1, monitor=False))
    with bus.run("two-parts"):
        model.learn(16, callback=BusCallback(bus))
        model.get_env().step(np.zeros(1, int))
        model.learn(16, callback=BusCallback(bus), reset_num_timesteps=False)
    script = [(sum(rewards), len(rewards)) for rewards, _ in SCRIPT] * 4
    assert episodes(ends, 0) == (script[:6] + script[7:])[: len(ends)] and len(ends) > 9


def test_a_resume_that_would_explore_anew_is_refused_and_the_advice_works(tmp_path):
    def train(steps, knows_steps):
        with Bus() as bus:
            model = build(DQN, scripted())
            bus.add(checkpoint := Checkpoint(tmp_path))
            checkpoint.restore()
            model.num_timesteps = bus.clock.steps * knows_steps
            model.learn(steps, callback=BusCallback(bus), reset_num_timesteps=False)
        return bus.clock.steps, model.num_timesteps

    train(16, False)
    with pytest.raises(ValueError, match="begin its exploration"):
        train(16, False)
    assert train(16, True) == (32, 32)


def test_reset_infos_come_back_from_other_processes(bus, subprocesses):
    env = wrap(subprocesses("CartPole-v1"), bus)
    env.reset()
    assert all(a is b for a, b in zip(env.reset_infos, env.unwrapped.reset_infos, strict=True))


def test_a_loaded_model_reports_its_first_episodes(bus, tmp_path):
    build(DQN, scripted()).learn(8).save(tmp_path / "model")
    env, ends = scripted(), heard(bus, EpisodeEnd)
    model = DQN.load(tmp_path / "model", env)
    bus.clock.advance(steps=model.num_timesteps)
    model.learn(24, callback=BusCallback(bus), reset_num_timesteps=False)
    assert episodes(ends, 0) == monitored(env, 0) != []


@pytest.mark.parametrize("wrapped", [True, False])
def test_the_stock_handlers_stop_and_resume_a_model(tmp_path, wrapped):
    def train(iterations):
        with Bus() as bus:
            env = wrap(scripted(), bus, Pipeline([MeanStdFilter()])) if wrapped else scripted()
            model, results = build(PPO, env), heard(bus, TrainResult)
            checkpoint = Checkpoint(
                tmp_path,
                save=lambda folder: model.save(folder / "model.zip"),
                load=lambda folder: model.set_parameters(folder / "model.zip"),
            )
            rate = ApplySchedule(
                lambda steps: 1 / (1000 + steps),
                lambda value: setattr(model, "lr_schedule", ConstantSchedule(value)),
            )
            for handler in (Metrics(), checkpoint, rate, StopAfter(iterations=iterations)):
                bus.add(handler)
            checkpoint.restore()
            model.num_timesteps = bus.clock.steps
            model.learn(1000, callback=BusCallback(bus), reset_num_timesteps=False)
        return [event.result for event in results], model

    first, model = train(2)
    returns = [info["r"] for info in model.ep_info_buffer]
    assert first[-1]["episode_return_mean"] == pytest.approx(np.mean(returns))
    second, _ = train(4)
    rates = [result["train/learning_rate"] for result in first + second]
    assert rates == [1 / (1000 + steps) for steps in (0, 32, 66, 98)]


def test_a_handler_can_save_the_model(bus, tmp_path):
    bus.subscribe(TrainResult, lambda event: event.algorithm.save(tmp_path / "model"))
    build(PPO, wrap(scripted(), bus)).learn(32, callback=BusCallback(bus))
    assert PPO.load(tmp_path / "model").num_timesteps == 32


def test_eval_callback_works_on_a_frozen_view(bus):
    pipeline = Pipeline([MeanStdFilter(), FrameStack(2)])
    env = wrap(scripted(), bus, pipeline)
    evaluation = EvalCallback(
        wrap(scripted(1), bus, pipeline.frozen(), source="eval"), eval_freq=16, n_eval_episodes=4
    )
    ends = heard(bus, EpisodeEnd)
    build(PPO, env).learn(32, callback=[BusCallback(bus), evaluation])
    returns = [end.episode.get_return() for end in ends if end.source == "eval"]
    assert np.mean(returns) == evaluation.last_mean_reward
    assert pipeline[0].count == 2 + 32 + bus.clock.episodes


def test_a_failing_handler_loses_no_episode(bus):
    env, starts = wrap(scripted(), bus), heard(bus, EpisodeStart)
    env.reset()
    bus.subscribe(EpisodeEnd, crash, once=True)
    with pytest.raises(OSError):
        env.step(np.zeros(2, int))
    ends = heard(bus, EpisodeEnd)
    assert len(starts) == 3
    with warnings.catch_warnings(action="error"):
        for _ in range(5):
            env.step(np.zeros(2, int))
    assert episodes(ends, 1) == [(10.25, 5)]


def test_closing_aborts_and_frees_the_source(bus):
    aborted = heard(bus, EpisodeAborted)
    with wrap(scripted(), bus) as env:
        env.reset()
        with pytest.raises(ValueError, match="live environment"):
            wrap(scripted(), bus)
    assert [event.env_index for event in aborted] == [0, 1]
    with pytest.raises(gym.error.ResetNeeded):
        wrap(scripted(), bus).step(np.zeros(2, int))


def test_mistakes_are_named(bus):
    with pytest.raises(TypeError, match="make_vec_env"):
        wrap(ScriptedEpisodes(), bus)
    with pytest.raises(ValueError, match="VecNormalize inside"):
        wrap(VecNormalize(scripted()), bus)
    with pytest.raises(TypeError, match="expected a Bus"):
        BusCallback(None)
    for every in (0, 1.5, True, Every(iterations=2)):
        with pytest.raises(ValueError, match="every"):
            BusCallback(bus, every)
    with wrap(scripted(), bus, source="eval") as env, pytest.raises(ValueError, match="'eval'"):
        build(PPO, env).learn(32, callback=BusCallback(bus))
    bus.add(Pipeline([MeanStdFilter()]))
    with pytest.raises(ValueError, match="never see its output"):
        build(PPO, scripted()).learn(32, callback=BusCallback(bus))
    assert (bus.clock.steps, bus.run_name) == (0, None)


def test_two_callbacks_on_one_bus_are_refused(bus):
    with pytest.raises(ValueError, match="twice"), bus.run("doubled"):
        build(PPO, scripted()).learn(32, callback=[BusCallback(bus), BusCallback(bus)])
    assert bus.clock.steps == 0


def test_a_missing_terminal_observation_is_named(bus):
    class Forgetful(DummyVecEnv):
        def step_wait(self):
            return *super().step_wait()[:3], [{}]

    env = wrap(Forgetful([lambda: ScriptedEpisodes(1)]), bus)
    env.reset()
    with pytest.raises(RuntimeError, match="terminal_observation"):
        env.step(np.zeros(1, int))
