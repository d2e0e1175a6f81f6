"""A script that checks the guide on other frameworks against what each of them counts itself."""

import re
from pathlib import Path

import numpy as np
import torchrl.envs
from torch.nn.parameter import is_lazy

from rlbus.traces import read_trace

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "other-frameworks.md"


def blocks_under(heading):
    section = GUIDE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


def lines_of(folder, event):
    return [line for line in read_trace(f"{folder}/trace.jsonl") if line["event"] == event]


def returns_in(folder):
    return [line["data"]["episode"]["return"] for line in lines_of(folder, "episode_end")]


def check_resumes(setup, recipe, trained, weights_of, folder):
    """Run again, the recipe has the trained weights. Given more steps, it goes on from there."""
    exec(setup, again := {})
    assert weights_of(again) != weights_of(trained)
    exec(recipe, again)
    assert weights_of(again) == weights_of(trained)
    exec(setup, again)
    exec(recipe.replace("steps=512", "steps=640"), again)
    assert weights_of(again) != weights_of(trained)
    assert [line["step"] for line in lines_of(folder, "train_result")] == [128, 256, 384, 512, 640]


def listed(module):
    return [one.tolist() for one in module.parameters() if not is_lazy(one)]


def check_torchrl():
    envs = torchrl.envs
    setup, recipe = blocks_under("TorchRL")
    plain = 'GymEnv("CartPole-v1")'
    assert plain in setup
    names, batches = {"added": lambda: envs.Compose(envs.StepCounter(25), envs.RewardSum())}, []
    exec(setup.replace(plain, f"{plain}.append_transform(added())"), names)
    names["collector"].post_collect_hook = lambda batch: batches.append(batch["next"].clone())
    exec(recipe, names)
    theirs = [
        float(x) for one in batches for x in one["episode_reward"][..., 0].T[one["done"][..., 0].T]
    ]
    assert theirs == returns_in("runs/torchrl") and 25 in theirs
    assert names["bus"].clock.steps == sum(one.numel() for one in batches) == 512
    result = lines_of("runs/torchrl", "train_result")[-1]["data"]["result"]
    np.testing.assert_allclose(result["episode_return_mean"], np.mean(theirs))
    assert result["loss_critic"] > 0
    check_resumes(setup, recipe, names, lambda run: listed(run["collector"].policy), "runs/torchrl")


def check_skrl():
    setup, recipe = blocks_under("skrl")
    exec(setup, names := {})
    agent = names["agent"]
    agent.write_interval = 10**9  # so that it counts episodes, and never writes
    exec(recipe, names)
    assert np.ravel(agent._track_rewards).tolist() == returns_in("runs/skrl") != []
    assert names["bus"].clock.steps == 4 * agent._rollout == 512
    assert lines_of("runs/skrl", "train_result")[-1]["data"]["result"]["Loss / Value loss"] > 0
    check_resumes(setup, recipe, names, lambda run: listed(run["agent"].policy), "runs/skrl")


def check_minari():
    exec("\n".join(blocks_under("Minari")), names := {})
    episodes = list(names["dataset"])
    assert (len(episodes), names["dataset"].total_steps) == (3, names["bus"].clock.steps)
    seen = np.concatenate([one.observations for one in episodes])
    np.testing.assert_allclose(np.hypot(seen[:, 0], seen[:, 1]), 1, rtol=1e-6)  # raw: cos and sin
    scaled = (episodes[-1].observations[:-1] - seen.mean(0)) / seen.std(0, ddof=1)
    np.testing.assert_allclose(names["inputs"][:, 3:], scaled, atol=1e-4)
    np.testing.assert_allclose(names["targets"], episodes[-1].actions / 2, atol=1e-6)
    assert np.abs(episodes[-1].actions).max() > 1.5


if __name__ == "__main__":
    for check in (check_torchrl, check_skrl, check_minari):
        check()
        print("passed", check.__name__)
