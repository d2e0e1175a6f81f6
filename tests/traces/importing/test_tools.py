"""The real tools write their logs, and what they themselves read or reported is the reference."""

import json
import shutil
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest

from rlbus.traces import read_table

pytestmark = pytest.mark.slow

MEAN = "episode_return_mean"


def test_stable_baselines3(imported, rlbus, tmp_path):
    import yaml
    from stable_baselines3 import A2C
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure
    from stable_baselines3.common.monitor import Monitor, load_results

    logs = tmp_path / "logs" / "run_1"
    env = make_vec_env("CartPole-v1", 3, seed=0, monitor_dir=str(logs))
    model = A2C("MlpPolicy", env, n_steps=20, policy_kwargs={"net_arch": [4]}, seed=0)
    model.set_logger(configure(str(logs), ["csv", "tensorboard"]))
    other = Monitor(gym.make("CartPole-v1"), str(logs / "eval" / "0"))
    evaluation = EvalCallback(other, eval_freq=50, log_path=str(logs / "eval"), verbose=0)
    model.learn(600, evaluation, log_interval=1)
    for closing in (env, other, model.logger):
        closing.close()
    (zoo := logs / "CartPole-v1").mkdir()
    (zoo / "args.yml").write_text(yaml.dump(OrderedDict(algo="a2c", env="CartPole-v1", seed=7)))
    (zoo / "config.yml").write_text(yaml.dump(OrderedDict(net=(4,), act=gym.Env)))

    folder, (summary,) = imported(logs.parent)
    expected, episodes = load_results(str(logs)), read_table(folder, "episodes")
    assert episodes["return"].tolist() == expected["r"].tolist()
    assert episodes["step"].tolist() == expected["l"].cumsum().tolist()
    assert (summary["run"], summary["status"], summary["steps"]) == ("a2c", "completed", 600)
    assert summary["config"] == {
        "algo": "a2c",
        "env": "CartPole-v1",
        "seed": 7,
        "net": [4],
        "act": "gymnasium.core.Env",
    }
    means = np.mean(evaluation.evaluations_results, axis=1)
    assert summary["evaluations"]["count"] == len(means) == 4
    assert summary["evaluations"]["best"] == evaluation.best_mean_reward
    assert summary["other_sources"]["eval"]["episodes"] == 20

    latest = np.mean([info["r"] for info in model.ep_info_buffer])
    for path in (logs / "progress.csv", *logs.glob("events.*")):
        table = read_table(imported(path)[0])
        assert table[MEAN].dropna().iloc[-1] == pytest.approx(latest)
        assert table[f"evaluation/{MEAN}"].dropna().tolist() == pytest.approx(means)
    alone = imported(logs / "eval" / "evaluations.npz")[0]
    assert read_table(alone, "runs")["score"][0] == means[-1]
    for path in (logs, logs / "0.monitor.csv", logs / "progress.csv", *logs.glob("*/*.npz")):
        assert "rlbus import" in rlbus("compare", path, status=1).err


def test_rllib(imported, tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.tune.experiment import Trial
    from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

    from support.rllib import local_ray

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.training(train_batch_size=100, minibatch_size=100, num_epochs=1).debugging(seed=3)
    logs = tmp_path / "PPO_CartPole-v1_1a2b3_00000_0_2025-01-02_03-04-05"
    logs.mkdir()

    class Here(Trial):
        """Tune's loggers write for it, without the seconds that its actors take to start."""

        local_path = str(logs)

        def init_local_path(self):
            pass

    with local_ray():
        algo = config.build_algo()
        results = [algo.train() for _ in range(2)]
        trial = Here("PPO", config=config.to_dict(), stub=True)
        for logger in (JsonLoggerCallback(), CSVLoggerCallback(), TBXLoggerCallback()):
            for result in results:
                logger.log_trial_result(0, trial, result)
            logger.log_trial_end(trial)
        algo.stop()

    expected = [result["env_runners"][MEAN] for result in results]
    (logs / "params.pkl").write_bytes(b"not to be opened")
    for path in (logs, logs / "progress.csv", *logs.glob("events.*")):
        folder, (summary,) = imported(path)
        table = read_table(folder)
        assert table[MEAN].tolist() == pytest.approx(expected)
        assert table["step"].tolist() == [100, 200]
        assert (summary["run"], summary["status"]) == ("PPO", "completed")
        assert (summary["config"]["env"], summary["config"]["seed"]) == ("CartPole-v1", 3)


def test_rllibs_old_stack_has_nan_until_an_episode_ends(imported, tmp_path):
    lines = [
        {"training_iteration": 1, "timesteps_total": 50, "episode_reward_mean": np.nan},
        {"training_iteration": 2, "timesteps_total": 90, "episode_reward_mean": -3, "loss": np.nan},
    ]
    (tmp_path / "result.json").write_text("\n".join(map(json.dumps, lines)) + '\n{"cut')
    folder, (summary,) = imported(tmp_path / "result.json")
    assert [entry["key"] for entry in summary["non_finite"]] == ["loss"]
    assert read_table(folder, "runs")[["score", "step"]].to_numpy().tolist() == [[-3, 90]]


def test_rsl_rl_counts_iterations_which_become_steps(imported, tmp_path):
    from support.rsl_rl import STEPS, Stairs, ppo

    runner = ppo(Stairs(), tmp_path / "logs")
    runner.learn(3)
    runner.logger.writer.close()
    table = read_table(imported(tmp_path / "logs")[0])
    assert table["step"].tolist() == [4 * STEPS * count for count in (1, 2, 3)]
    # In 18 steps, the four slots end 9, 6, 4 and 3 episodes, whose returns are 3, 6, 10 and 15.
    assert table[MEAN].iloc[-1] == pytest.approx((27 + 36 + 40 + 45) / 22)
    assert not [column for column in table if column.endswith("/time")]


@pytest.fixture
def cleanrl(tmp_path):
    """Make the calls that CleanRL's scripts make."""
    from torch.utils.tensorboard import SummaryWriter

    def cleanrl(episodes, part=0):
        folder = tmp_path / "runs" / "Pong-v5__ppo__1__1700000000"
        with SummaryWriter(str(folder), filename_suffix=f".{part}") as writer:
            rows = "|exp_name|ppo|\n|seed|1|\n|env_id|Pong-v5|\n|learning_rate|0.00025|"
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
            for step, total in episodes:
                writer.add_scalar("charts/episodic_return", total, step)
                writer.add_scalar("charts/episodic_length", 7, step)
                writer.add_histogram("weights", np.arange(3), step)
            writer.add_scalar("losses/value_loss", 0.5, step + 4, new_style=True)
        return folder

    return cleanrl


def test_cleanrl_logs_each_episode_and_a_resume_repeats_steps(cleanrl, imported):
    cleanrl([(8, 1), (8, 2), (16, 900), (24, 900)])
    folder, (summary,) = imported(cleanrl([(16, 3), (24, 6)], part=1))
    episodes = read_table(folder, "episodes")[["step", "return", "length"]]
    assert episodes.to_numpy().tolist() == [[8, 1, 7], [8, 2, 7], [16, 3, 7], [24, 6, 7]]
    results = read_table(folder)[["step", "losses/value_loss", MEAN]]
    assert results.to_numpy().tolist() == [[28, 0.5, 3]]
    config = {"exp_name": "ppo", "seed": 1, "env_id": "Pong-v5", "learning_rate": 0.00025}
    assert (summary["run"], summary["config"]) == ("ppo", config)


def test_a_cut_event_file_is_read_and_a_damaged_one_refused(cleanrl, rlbus, tmp_path):
    (path,) = cleanrl([(8, 1)]).iterdir()
    whole, output = path.read_bytes(), tmp_path / "traces"
    path.write_bytes(whole[:-5])
    printed = rlbus("import", path, "-o", output)
    assert "as after a kill" in printed.err and "1 episodes, 0 results" in printed.out
    shutil.rmtree(output)
    for damaged in (whole.replace(b"episodic_return", b"episodic_retorn"), b"\1" + whole):
        path.write_bytes(damaged)
        assert "damaged at byte" in rlbus("import", path, "-o", output, status=1).err
        assert not list(output.iterdir())


def test_nothing_in_a_file_is_run(imported, rlbus, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    arrays = {"timesteps": [5], "ep_lengths": [[1]]}
    np.savez(logs / "evaluations.npz", results=[[2.0]], **arrays)
    (logs / "config.yml").write_text(f"x: !!python/object/apply:os.mkdir [{tmp_path}/made]")
    assert imported(logs)[1][0]["config"] == {"x": [f"{tmp_path}/made"]}
    assert not (tmp_path / "made").exists()
    np.savez(logs / "evaluations.npz", results=np.array([[2.0]], object), **arrays)
    assert "allow_pickle=False" in rlbus("import", logs, "-o", tmp_path / "o", status=1).err
