"""The connectors against outputs recorded from RLlib 2.61."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rlbus import connectors as c
from rlbus.events import EnvStep, PostprocessTrajectory
from support.steps import assert_same, box, ready, step

CASES = json.loads(Path(__file__).with_name("rllib_cases.json").read_text())["cases"]


def space(data):
    match data["type"]:
        case "Discrete":
            return spaces.Discrete(data["n"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Dict":
            return spaces.Dict([(key, space(sub)) for key, sub in data["spaces"].items()])
        case "Tuple":
            return spaces.Tuple(map(space, data["spaces"]))
    low, high = (
        np.full(data["shape"], default if data[key] is None else data[key], data["dtype"])
        for key, default in (("low", -np.inf), ("high", np.inf))
    )
    return spaces.Box(low, high, dtype=data["dtype"])


def serve(pipeline, observations, actions=None, rewards=None):
    seen = [pipeline.start(observations[0])]
    for t, obs in enumerate(observations[1:]):
        if actions:
            pipeline.act(actions[t])
        seen.append(pipeline.observe(obs, rewards[t] if rewards else 0.0))
    return seen


def learn(connector, **columns):
    length = len(next(iter(columns.values())))
    flags = dict.fromkeys(("terminated", "truncated", "first"), [False] * length)
    batch = {name: np.array(values)[:, None] for name, values in {**flags, **columns}.items()}
    return c.Pipeline([connector])(
        PostprocessTrajectory(postprocessed_batch=batch)
    ).postprocessed_batch


def statistics(pipeline):
    return {"count": pipeline[0].count, "mean": pipeline[0].mean, "var": pipeline[0].var}


def mean_std_sequence(given, shape, dtype, **settings):
    pipeline = ready(c.MeanStdFilter(**settings), obs=box(*shape, dtype=dtype))
    train = serve(pipeline, given["train"])
    return {
        "train": train,
        "frozen": serve(pipeline.frozen(), given["frozen"]),
        **statistics(pipeline),
    }


def mean_std_merge(given, shape):
    local = ready(c.MeanStdFilter(), obs=box(*shape, dtype=np.float64))
    workers, merged = [local.copy() for _ in given["rounds"][0]], []
    for seen in given["rounds"]:
        for worker, rows in zip(workers, seen, strict=True):
            worker(EnvStep.start(np.reshape(rows, (-1, *shape))))
        c.synchronize(local, workers)
        merged.append(statistics(workers[-1]))
    return merged


def frame_stack_acting(given, num_frames, **params):
    pipeline = ready(c.FrameStack(num_frames), obs=space(params["space"]))
    return [serve(pipeline, episode) for episode in given["episodes"]]


def frame_stack_learner(given, num_frames, lookback, **params):
    pipeline = ready(c.FrameStack(num_frames), obs=space(params["space"]))
    return pipeline.replay(given["observations"], lookback=lookback)[:-1]


def flatten(given, **params):
    return serve(ready(c.Flatten(), obs=space(params["space"])), given)


def clip_reward(given, **settings):
    return ready(c.ClipReward(**settings))(step(*given, reward=given)).reward


def unsquash_action(given, **params):
    return list(map(ready(c.NormalizeActions(), act=space(params["space"])).act, given))


def clip_action(given, **params):
    return list(map(ready(c.ClipActions(), act=space(params["space"])).act, given))


def prev_actions_rewards(given, action_space, **counts):
    pipeline = ready(c.PrevActionsPrevRewards(**counts), act=space(action_space))
    seen = serve(pipeline, [[0.0]] * (len(given["actions"]) + 1), **given)
    return [{key: part for key, part in obs.items() if key != "obs"} for obs in seen]


def view_requirement(given, **view):
    pipeline = ready(c.Views({"v": c.ViewRequirement(**view)}), obs=box(2), act=spaces.Discrete(9))
    return [obs["v"] for obs in serve(pipeline, given["obs"], given["actions"], given["rewards"])]


def gae(given, gamma, **params):
    results = []
    for episode in given["episodes"]:
        last = np.arange(len(episode["rewards"]))[::-1] == 0
        batch = learn(
            c.GeneralAdvantageEstimation(gamma, params["lambda"], standardize=False),
            rewards=episode["rewards"],
            values=episode["values"][:-1],
            next_values=episode["values"][1:],
            terminated=last & (episode["end"] == "terminated"),
            truncated=last & (episode["end"] == "truncated"),
        )
        results.append({key: batch[key][:, 0] for key in ("value_targets", "advantages")})
    return results


def returns_to_go(given, gamma):
    return learn(c.ReturnsToGo(gamma), rewards=given)["returns_to_go"][:, 0]


def zero_pad(given, max_seq_len):
    padded = learn(c.SplitSequences(max_seq_len), x=given)["sequences"]
    return {"rows": padded["x"], "seq_lens": padded["seq_lens"], "mask": padded["loss_mask"]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['kind']}-{case['name']}")
def test_matches_rllib(case):
    assert_same(globals()[case["kind"]](case["input"], **case["params"]), case["expected"], 1e-5)
