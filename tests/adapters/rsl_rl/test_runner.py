import dataclasses
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rsl_rl")

import torch
from rsl_rl.runners import OnPolicyRunner
from rsl_rl.utils import LogWriter

from rlbus.adapters.rsl_rl import RunnerState, learn, wrap
from rlbus.connectors import ConnectorError, FrameStack, MeanStdFilter, Pipeline
from rlbus.events import AlgorithmEnd, AlgorithmInit, Bus, TrainResult
from rlbus.handlers import Checkpoint, Evaluate, FromInfo, Metrics, StopAfter, WandB
from support.rsl_rl import IS_VERSION_5, STEPS, Stairs, Toll, ppo, sac
from support.wandb import wandb_run

pytestmark = pytest.mark.slow


def heard(bus, cls):
    events = []
    bus.subscribe(cls, events.append, priority=-1000)
    return events


def weights(runner):
    return torch.nn.utils.parameters_to_vector(runner.alg.actor.parameters()).tolist()


def test_the_bus_changes_nothing_of_what_is_learnt(bus):
    torch.manual_seed(0)
    plain = ppo(Stairs())
    plain.learn(2, init_at_random_ep_len=False)
    torch.manual_seed(0)
    runner = ppo(wrap(Stairs(), bus))
    learn(runner, bus, 2)
    assert weights(runner) == weights(plain)


def test_each_iteration_is_a_result(bus):
    starts, results, ends = (heard(bus, cls) for cls in (AlgorithmInit, TrainResult, AlgorithmEnd))
    bus.add(Metrics())
    runner = ppo(wrap(Stairs(), bus, Pipeline([MeanStdFilter()])))
    learn(runner, bus, 2)
    assert (starts[0].name, starts[0].config["num_steps_per_env"]) == ("PPO", STEPS)
    assert (bus.clock.steps, bus.clock.iterations, ends[0].status) == (48, 2, "completed")
    result = results[1].result
    returns = [3] * 6 + [6] * 4 + [10] * 3 + [15] * 2
    assert result["episode_return_mean"] == pytest.approx(np.mean(returns))
    steps = [t % (slot + 2) + 1 for slot in range(4) for t in range(6, 12)]
    assert result["speed/mean"] == pytest.approx(np.mean(steps))
    assert result["Episode/steps"] == 9.5
    assert (
        result[f"{'Loss' if IS_VERSION_5 else 'Optimizer'}/learning_rate"]
        == runner.alg.learning_rate
    )
    assert result["Loss/value"] > 0 and results[1].algorithm is runner
    assert "log" not in vars(runner.logger)


def test_staggered_first_episodes_are_not_scored(bus):
    torch.manual_seed(0)
    results = heard(bus, TrainResult)
    bus.add(Metrics())
    bus.add(FromInfo(sums=["terms/toll"]))
    runner = ppo(wrap(Toll(), bus), num_steps_per_env=3)
    for _ in range(2):  # the second call staggers episodes that are under way
        learn(runner, bus, 7, init_at_random_ep_len=True)
    assert "episode_return_mean" not in results[0].result
    for key in ("episode_return_min", "episode_return_max"):
        assert {event.result.get(key) for event in results} == {None, -10}
    assert results[6].result["custom/terms/toll"] == 5


class Notes(LogWriter):
    def __init__(self, log_dir):
        self.notes = []

    def add_scalar(self, tag, value, step):
        if tag == "Loss/value":
            self.notes.append(step)

    def stop(self):
        self.notes.append("finished")

    def abort(self):
        self.notes.append("crashed")


def test_a_stop_leaves_rsl_rls_own_records_as_a_natural_end_does(bus, tmp_path):
    """It fails if rsl_rl changes the end of `learn`, which `private.py` repeats."""
    plain = ppo(Stairs(), tmp_path / "plain", logger={"class_name": Notes})
    runner = ppo(wrap(Stairs(), bus), tmp_path / "stopped", logger={"class_name": Notes})
    ends, logger = heard(bus, AlgorithmEnd), runner.logger
    bus.add(StopAfter(iterations=3))
    plain.learn(3)
    learn(runner, bus, 1000)
    assert (ends[0].status, bus.clock.steps, runner.logger) == ("stopped", 72, logger)
    assert logger.writer.notes == plain.logger.writer.notes == [0, 1, 2, "finished"]
    for name in ("plain", "stopped"):
        assert sorted(path.name for path in tmp_path.glob(f"{name}/*.pt")) == [
            "model_0.pt",
            "model_2.pt",
        ]
    learn(runner, bus, 1000)
    assert bus.clock.steps == 72


def test_a_failure_is_one_for_both(bus, tmp_path):
    runner = ppo(wrap(Stairs(), bus), tmp_path, logger={"class_name": Notes})
    ends = heard(bus, AlgorithmEnd)
    bus.subscribe(TrainResult, lambda event: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learn(runner, bus, 2)
    assert (ends[0].status, runner.logger.writer.notes) == (
        "failed",
        [] if IS_VERSION_5 else ["crashed"],
    )


@pytest.mark.skipif(version("rsl-rl-lib") < "5.5", reason="its own logger fails on this wandb")
def test_wandb_beside_rsl_rls_own_logger_loses_no_row(bus, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb.teardown()
    logger = {"class_name": "WandbLogWriter", "project_name": "demo"}
    runner = ppo(wrap(Stairs(), bus), tmp_path, logger=logger)
    runner.logger.env_cfg = dataclasses.make_dataclass("Settings", [])()  # version 5 takes no dict
    bus.add(WandB())
    learn(runner, bus, 3)
    wandb.teardown()
    rows = wandb_run(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))["rows"]
    theirs = "Perf/learning_time" if IS_VERSION_5 else "Performance/learning_time"
    assert [(row["_step"], row["global_step"], theirs in row) for row in rows] == [
        (n, 24 * (n + 1), True) for n in range(3)
    ]


@pytest.mark.parametrize("actor", ["MLPModel", "RNNModel"])
def test_evaluation_scores_the_policy_and_leaves_training_alone(actor):
    def train(evaluates):
        torch.manual_seed(0)
        pipeline, made = Pipeline([MeanStdFilter(), FrameStack(2)]), []
        with Bus() as bus:
            runner, results = (
                ppo(wrap(Stairs(), bus, pipeline), actor=actor),
                heard(bus, TrainResult),
            )

            def make_env():
                made.append(Stairs(2))
                return made[-1]

            def policy(obs):
                return runner.get_inference_policy()(obs)

            if evaluates:
                bus.add(Evaluate(make_env, policy, pipeline, episodes=4))
            learn(runner, bus, 2)
            assert runner.alg.actor.training and bus.clock.steps == 48
        return weights(runner), pipeline[0].count, results[-1].result, made

    *with_it, result, made = train(True)
    assert with_it == list(train(False)[:2])
    assert result["evaluation/episode_return_mean"] == (3 + 6) / 2
    # Slot 0 plays one episode of two steps again and again, each time with a blank memory.
    actions = [float(batch[0]) for batch in made[-1].actions]
    assert actions[:2] == actions[2:4] and actions[0] != actions[1] and made[-1].closed


def test_evaluation_waits_for_whole_episodes_where_a_reset_staggers_them(bus):
    class Staggered(Toll):  # as several of Isaac Lab's tasks are
        def reset(self):
            self.episode_length_buf = torch.arange(16) % 10

    bus.add(Evaluate(Staggered, lambda obs: torch.zeros(16, 1), episodes=16))
    result = bus.emit(TrainResult()).result
    assert result["evaluation/episode_return_max"] == result["evaluation/episode_return_min"] == -10


def test_evaluation_refuses_the_training_environment(bus):
    inner = Stairs()
    runner = ppo(wrap(inner, bus))
    bus.add(Evaluate(lambda: inner, lambda obs: torch.zeros(4, 1)))
    with pytest.raises(ValueError, match=r"source 'train' is using"):
        learn(runner, bus, 1)
    assert not inner.closed


def test_a_checkpoint_brings_back_the_runner_and_the_statistics(tmp_path):
    def build(bus):
        pipeline = Pipeline([MeanStdFilter(clip=None)])
        runner = ppo(wrap(Stairs(), bus, pipeline))
        checkpoint = Checkpoint(tmp_path, objects={"runner": RunnerState(runner)})
        bus.add(checkpoint)
        checkpoint.restore()
        return runner, pipeline[0]

    with Bus() as bus:
        first, saved = build(bus)
        learn(first, bus, 3)
    with Bus() as bus:
        second, restored = build(bus)
        assert weights(second) == weights(first) and restored.count == saved.count
        assert second.alg.learning_rate == first.alg.learning_rate != 0.001
        torch.testing.assert_close(*(r.alg.optimizer.state_dict() for r in (first, second)))
        # The runner had asked for these before the restore, under other statistics.
        obs = second.env.get_observations()["policy"]
        expected = (np.c_[0:40:10] - restored.mean["policy"]) / np.sqrt(restored.var["policy"])
        np.testing.assert_allclose(obs, expected, rtol=1e-5)
        assert restored.count == saved.count + 4
        learn(second, bus, 1)
        assert (bus.clock.steps, bus.clock.iterations) == (96, 4)
        assert second.current_learning_iteration == 3 - IS_VERSION_5  # which repeats a number


class WithCurriculum(OnPolicyRunner):
    """As mjlab's, it keeps a count of the environment's in its file, and exports beside that."""

    beside = ".onnx"

    def save(self, path, infos=None):
        super().save(path, {"level": self.env.env.level})
        Path(path).with_suffix(self.beside).touch()

    def load(self, path, *args, **kwargs):
        self.env.env.level = super().load(path, *args, **kwargs)["level"]


class Uploads(Notes):
    def save_model(self, path, it):
        self.notes.append(Path(path).parent.name)


def test_a_checkpoint_goes_through_a_subclasss_save_and_load(tmp_path):
    runners = []
    for level, iterations in ((7, 2), (0, 0)):
        with Bus() as bus, wrap(inner := Stairs(), bus) as env:
            inner.level = level
            runner = ppo(
                env, tmp_path / "log", runner=WithCurriculum, logger={"class_name": Uploads}
            )
            bus.add(
                checkpoint := Checkpoint(tmp_path / "saved", objects={"r": RunnerState(runner)})
            )
            checkpoint.restore()
            runners.append(runner)
            if iterations:
                learn(runner, bus, iterations)
    first, second = runners
    assert (inner.level, second.current_learning_iteration) == (7, 1)
    assert (weights(second), second.alg.learning_rate) == (weights(first), first.alg.learning_rate)
    assert first.logger.writer.notes == [0, "log", 1, "log", "finished"]
    second.beside = ".json"
    with pytest.raises(ValueError, match=r"writes model_0.json beside .* would lose"):
        RunnerState(second).state_dict()


@pytest.mark.skipif(IS_VERSION_5, reason="it has no SAC")
def test_sac_learns_behind_frames_and_is_refused_moving_statistics(bus):
    with wrap(Stairs(), bus, Pipeline([MeanStdFilter()])) as env:
        runner = sac(env)
        with pytest.raises(ConnectorError, match=r"replay buffer would mix"):
            learn(runner, bus, 1)
    runner = sac(wrap(Stairs(), bus, Pipeline([FrameStack(2)])))
    before = weights(runner)
    learn(runner, bus, 2)
    assert bus.clock.steps == 48 and weights(runner) != before


def test_the_runner_must_be_on_this_bus(bus):
    with Bus() as other:
        for env in (Stairs(), wrap(Stairs(), other)):
            with pytest.raises(ValueError, match=r"with this bus"):
                learn(ppo(env), bus, 1)


def test_several_ranks_need_distributed(bus):
    runner = ppo(wrap(Stairs(), bus))
    runner.is_distributed = True  # its process group needs GPUs
    with pytest.raises(ValueError, match=r"others waiting.*Distributed\(\)"):
        learn(runner, bus, 1)
