import numpy as np
import pytest

pytest.importorskip("rsl_rl")

import torch
from rsl_rl.utils import LogWriter

from rlbus.adapters.rsl_rl import RunnerState, learn, wrap
from rlbus.connectors import ConnectorError, FrameStack, MeanStdFilter, Pipeline
from rlbus.events import AlgorithmEnd, AlgorithmInit, Bus, TrainResult
from rlbus.handlers import Checkpoint, Evaluate, Metrics, StopAfter
from support.rsl_rl import STEPS, Stairs, ppo, sac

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
    assert result["Optimizer/learning_rate"] == runner.alg.learning_rate
    assert result["Loss/value"] > 0 and results[1].algorithm is runner
    assert not runner.iteration_callbacks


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
    assert (ends[0].status, runner.logger.writer.notes) == ("failed", ["crashed"])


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
        assert second.current_learning_iteration == 3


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
