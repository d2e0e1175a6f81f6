"""The real trainers, with TRL's own logs as the reference. One file, as the import is slow."""

import functools
import json
import math
import os
import runpy
import subprocess
import sys
import textwrap
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import pytest

pytest.importorskip("trl")

import torch
from transformers import TrainerCallback

import rlbus as rl
from rlbus.adapters.trl import attach
from rlbus.events import AlgorithmEnd, Bus, EpisodeEnd, EvaluateEnd, RolloutEnd, TrainResult
from rlbus.handlers import CheckpointError, EarlyStop, StopAfter, StopOnNaN, Trace
from rlbus.traces import read_rollouts, read_trace
from support import language
from support.counting import collect
from support.language import correct, judge, logs, trainer
from support.paths import with_support
from support.traces import rlbus  # noqa: F401

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]

approx = functools.partial(pytest.approx, abs=1e-6)


@contextmanager
def recording(folder, window=100):
    with Bus() as bus:
        for handler in (*language.handlers(folder, window), Trace(folder / "trace.jsonl")):
            bus.add(handler)
        yield bus


def results_in(folder):
    lines = read_trace(folder / "trace.jsonl", "train_result")
    return [line["data"]["result"] for line in lines if line["source"] == "train"]


def grouped(rollouts, key):
    groups = defaultdict(list)
    for one in rollouts:
        groups[one[key]].append(one)
    return list(groups.values())


def check_against_logs(results, logs, rollouts):
    """Each log is of one batch, which the window of `Metrics` covers."""
    batches = grouped(rollouts, "version")
    for result, log, batch in zip(results, logs, batches, strict=True):
        assert {key: result[key] for key in log if key != "step"} | {"step": log["step"]} == log
        assert result["episode_return_mean"] == approx(log["reward"])
        assert result["rollouts/truncated"] == approx(log["completions/clipped_ratio"])
        assert fmean(one["tokens"] for one in batch) == approx(log["completions/mean_length"])
        if not result["rollouts/unscored"]:
            assert result["episode_len_mean"] == approx(log["completions/mean_length"])


def weights(trainer):
    return torch.cat([one.flatten() for one in trainer.model.parameters()])


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_the_figures_are_trls_under_accumulation_and_training_is_unchanged(kind, tmp_path):
    options = {"gradient_accumulation_steps": 2, "reward_weights": [2, 0.1], "kind": kind}
    ours = trainer(tmp_path, [correct, functools.partial(judge)], **options)
    before, callbacks = dict(vars(ours)), list(ours.callback_handler.callbacks)
    with recording(tmp_path, window=1) as bus, attach(bus, ours):
        ours.train()
    rollouts, results = list(read_rollouts(tmp_path)), results_in(tmp_path)
    check_against_logs(results, logs(ours), rollouts)
    for result in results:
        for name in ("correct", "judge"):
            assert result[f"custom/{name}"] == approx(result[f"rewards/{name}/mean"])
        assert result["groups/flat"] == result["frac_reward_zero_std"]
    assert (bus.clock.episodes, bus.clock.steps) == (4 * 16, sum(r["tokens"] for r in rollouts))
    assert {one["scores"]["judge"] is None for one in rollouts} == {True, False}
    for group in grouped(rollouts, "group"):
        assert [one["task"] for one in group] == 4 * [group[0]["messages"][0]["content"]]
    for one in rollouts:
        answer = str(int(one["task"].split()[1]) + 1)
        assert one["scores"]["correct"] == (answer in one["messages"][1]["content"].split())

    assert ours.reward_funcs is before["reward_funcs"]
    assert ours.callback_handler.callbacks == callbacks
    plain = trainer(tmp_path, [correct, judge], **options)
    plain.train()
    assert torch.equal(weights(plain), weights(ours))
    assert vars(ours).keys() == vars(plain).keys()


def test_rollouts_that_no_function_scores_enter_no_mean(tmp_path):
    data = language.dataset(chat=True, task=[10, 11, None, 13])
    ours = trainer(tmp_path, judge, data=data)
    with recording(tmp_path, window=1) as bus, attach(bus, ours):
        bus.add(StopOnNaN())
        ours.train()
    rollouts, results = list(read_rollouts(tmp_path)), results_in(tmp_path)
    check_against_logs(results, logs(ours), rollouts)
    unscored = fmean(one["return"] is None for one in rollouts)
    assert 0 < unscored == fmean(result["rollouts/unscored"] for result in results)
    assert {one["task"] for one in rollouts} == {10, 11, "next 2 =", 13}
    assert [one["role"] for one in rollouts[0]["messages"]] == ["system", "user", "assistant"]


def test_flat_groups_are_seen_where_trl_logs_none_and_no_batch_counts_twice(tmp_path):
    ours = trainer(tmp_path, scale_rewards="batch", num_iterations=2, max_steps=7, logging_steps=9)
    with recording(tmp_path) as bus, attach(bus, ours):
        ours.train()
    groups = grouped(read_rollouts(tmp_path), "group")
    (result,) = results_in(tmp_path)  # the last step is always logged
    assert len(groups) == 4 * 2
    flat = fmean(len({one["return"] for one in group}) == 1 for group in groups)
    assert result["groups/flat"] == flat > result["frac_reward_zero_std"]


@pytest.mark.parametrize("with_function", [False, True])
def test_a_reward_model_is_heard_and_leaves_no_mark(tmp_path, with_function):
    scorer = language.reward_model()

    def uses_it_too(prompts, **_):
        return [scorer(torch.tensor([[4]])).logits.item()] * len(prompts)

    rewards = [scorer, uses_it_too] if with_function else [scorer]
    given = {"reward_processing_classes": [language.tokenizer(), None][: len(rewards)]}
    ours = trainer(tmp_path, rewards, given=given, max_steps=2)
    with recording(tmp_path, window=1) as bus, attach(bus, ours):
        ours.train()
    check_against_logs(results_in(tmp_path), logs(ours), read_rollouts(tmp_path))
    assert results_in(tmp_path)[0]["custom/model"] == approx(logs(ours)[0]["rewards//mean"])
    assert "rlbus" not in str([ours.state.log_history, ours._logs, ours.reward_func_names])
    assert not scorer._forward_hooks
    assert ours.reward_weights.tolist() == [1] * len(rewards)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
def test_what_an_environment_wrote_is_no_part_of_a_length(tmp_path):
    def play(prompts, _):
        each = {"prompt_ids": [2, 4, 3], "completion_ids": [5, 6, 7, 1], "env_mask": [1, 0, 0, 1]}
        return {key: [one] * len(prompts) for key, one in (each | {"logprobs": 4 * [0.0]}).items()}

    rewards = [lambda prompts, **_: range(len(prompts)), lambda prompts, **_: [1] * len(prompts)]
    ours = trainer(tmp_path, rewards, given={"rollout_func": play}, max_steps=1)
    with recording(tmp_path) as bus, attach(bus, ours):
        ours.train()
    check_against_logs(results := results_in(tmp_path), logs(ours), read_rollouts(tmp_path))
    keys = ("episode_len_mean", "custom/<lambda>", "custom/<lambda>_2")
    assert [results[0][key] for key in keys] == [2, 3.5, 1]
    assert "_generate" not in vars(ours)


@pytest.mark.parametrize("strategy", ["no", "best"])
def test_evaluations_are_of_another_source_and_a_stop_saves(tmp_path, strategy):
    options = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}
    options |= {"save_strategy": strategy, "metric_for_best_model": "num_tokens", "max_steps": 50}
    ours = trainer(tmp_path, logging_steps=10, greater_is_better=False, **options)
    with recording(tmp_path) as bus:
        bus.add(EarlyStop("eval_num_tokens", patience=1, mode="min", source="eval"))
        ends, episodes = collect(bus, EvaluateEnd), collect(bus, EpisodeEnd, source="eval")
        with attach(bus, ours):
            ours.train()
    assert (ours.state.global_step, bus.clock.episodes, len(episodes)) == (4, 4 * 8, 2 * 16)
    for end, log in zip(ends, logs(ours, "eval_reward"), strict=True):
        assert end.evaluation_metrics["episode_return_mean"] == approx(log["eval_reward"])
    assert len(grouped(read_rollouts(tmp_path, source="eval"), "group")) == 2 * 4
    assert (tmp_path / "trl" / "checkpoint-4" / "model.safetensors").exists()


def test_a_stop_between_logs_is_obeyed_at_once_and_a_nan_saves_nothing(tmp_path):
    ours = trainer(tmp_path, max_steps=50, logging_steps=10, gradient_accumulation_steps=2)
    with Bus() as bus:
        bus.add(StopAfter(episodes=40))
        ends = collect(bus, AlgorithmEnd)
        with attach(bus, ours):
            ours.train()
    assert (ours.state.global_step, bus.clock.iterations, ends[0].status) == (3, 1, "stopped")

    class Break(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            bus.subscribe(TrainResult, lambda event: event.result.update(loss=math.nan))

    ours = trainer(tmp_path, given={"callbacks": [Break()]}, save_strategy="steps", save_steps=1)
    with Bus() as bus, attach(bus, ours):
        bus.add(StopOnNaN())
        ours.train()
    assert ours.state.global_step == 1
    assert [path.name for path in tmp_path.glob("trl/checkpoint-*")] == ["checkpoint-3"]


def failing_at(step):
    def flaky(trainer_state, **batch):
        if trainer_state.global_step == step:
            raise ConnectionError("the judge is down")
        return correct(**batch)

    return flaky


def test_a_resume_from_trls_checkpoint_is_the_same_run(tmp_path, rlbus):  # noqa: F811
    options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "logging_steps": 2}
    ours = trainer(tmp_path, failing_at(5), **options)
    with recording(tmp_path) as bus, pytest.raises(ConnectionError), attach(bus, ours):
        ours.train()
    first = list(read_rollouts(tmp_path))
    assert [one["reason"] for one in first] == 40 * [None] + 8 * ["ConnectionError"]
    first_id, ours = bus.run_id, trainer(tmp_path, failing_at(None), **options)
    with recording(tmp_path) as bus, attach(bus, ours):
        second = collect(bus, RolloutEnd)
        ours.train(resume_from_checkpoint=True)
    assert (bus.run_id, len(second)) == (first_id, 24)
    kept = [(one["return"], one["tokens"]) for one in first[:24]]
    kept += [(end.total, end.tokens) for end in second]
    found = read_rollouts(tmp_path / "trace.jsonl")
    assert [(one["return"], one["tokens"]) for one in found] == kept
    mean, steps = fmean(total for total, _ in kept), sum(tokens for _, tokens in kept)
    assert results_in(tmp_path)[-1]["episode_return_mean"] == approx(mean)
    (summary,) = json.loads(rlbus("summary", tmp_path, "--json").out)
    keys = ("status", "steps", "episodes", "iterations", "aborted_episodes")
    assert [summary[key] for key in keys] == ["completed", steps, 48, len(logs(ours)), 0]
    assert summary["returns"]["recent_mean"] == approx(mean)

    path = tmp_path / "trl" / "checkpoint-6" / "trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"]["rlbus"]["state"] = "AAAA"
    path.write_text(json.dumps(state))
    damaged = pytest.raises(CheckpointError, match="checkpoint-6: it is empty")
    with Bus() as bus, damaged, attach(bus, ours):
        ours.train(resume_from_checkpoint=True)


def test_under_the_one_call_the_bus_goes_back_to_where_the_weights_are(tmp_path):
    def launch(failing, resume=None):
        ours = trainer(
            tmp_path, failing_at(failing), save_strategy="steps", save_steps=3, max_steps=6
        )
        handlers = [*language.handlers(tmp_path), rl.Checkpoint(tmp_path / "checkpoints")]
        with rl.run(tmp_path, handlers=handlers) as bus, attach(bus, ours):
            ours.train(resume_from_checkpoint=resume)
        return bus

    for failing in (2, 5):  # before the trainer's first checkpoint, and after it
        with pytest.raises(ConnectionError):
            launch(failing)
    with pytest.raises(RuntimeError, match=r"overwrite .*checkpoint-3\. Call train\(resume_from"):
        launch(None)
    bus = launch(None, resume=True)
    rollouts = list(read_rollouts(tmp_path))
    assert [one["version"] for one in rollouts] == [step for step in range(6) for _ in range(8)]
    assert (bus.clock.episodes, bus.clock.iterations) == (48, 6)
    mean = fmean(one["return"] for one in rollouts)
    assert results_in(tmp_path)[-1]["episode_return_mean"] == approx(mean)


def test_mistakes_are_refused(tmp_path, bus):
    with pytest.raises(TypeError, match="expected a GRPOTrainer"), attach(bus, object()):
        pass
    ours, ends = trainer(tmp_path, lambda **_: [1]), collect(bus, RolloutEnd)
    with attach(bus, ours), pytest.raises(RuntimeError, match="already"), attach(bus, ours):
        pass
    with pytest.raises(ValueError, match="returned 1 rewards"), attach(bus, ours):
        ours.train()
    assert [end.reason for end in ends] == 8 * ["ValueError"]


def test_two_ranks_are_one_run_whose_groups_straddle_them(tmp_path):
    environment = {**os.environ, "PYTHONPATH": with_support(), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "support.language", tmp_path]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in "01")
    for ours, theirs in zip(first["results"], second["results"], strict=True):
        assert ours | {"step_time": 0} == theirs | {"step_time": 0}  # which TRL takes by rank
    rollouts, results = list(read_rollouts(tmp_path)), first["results"]
    check_against_logs(results, [log for log in first["logs"] if "loss" in log], rollouts)
    assert [one["groups/flat"] for one in results] == approx(
        [one["frac_reward_zero_std"] for one in results]
    )
    groups = grouped(rollouts, "group")
    assert [(len(group), len({one["task"] for one in group})) for group in groups] == 12 * [(4, 1)]
    assert first["steps"] == second["steps"] == sum(one["tokens"] for one in rollouts)
    ends = [line["source"] for line in read_trace(tmp_path / "trace.jsonl", "episode_end")]
    assert (ends.count("train"), ends.count("eval")) == (48, 16)
    (log,) = (log for log in first["logs"] if "eval_reward" in log)
    evaluated = [one["return"] for one in read_rollouts(tmp_path, source="eval")]
    assert (len(evaluated), fmean(evaluated)) == (16, approx(log["eval_reward"]))


def test_the_example_learns_and_the_guide_quotes_it(tmp_path):
    example = ROOT / "examples" / "trl_grpo.py"
    runpy.run_path(str(example))["main"](tmp_path)
    first, *_, last = results_in(tmp_path)
    assert first["reward"] < 0.4 < 0.8 < last["episode_return_mean"]
    guide = (ROOT / "docs" / "guides" / "language-models.md").read_text()
    assert (
        textwrap.indent(guide.split("```py\n")[1].split("```")[0], 4 * " ") in example.read_text()
    )
