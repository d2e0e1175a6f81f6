from types import SimpleNamespace

import pytest

from rlbus.traces.analysis.configurations import design_of

GRID = [(algo, seed) for algo in ("ppo", "dqn") for seed in range(3)]


def design(pairs, **options):
    return design_of([SimpleNamespace(name=n, config=config) for n, config in pairs], **options)


@pytest.mark.parametrize(
    ("key", "make"),
    [
        *[
            (key, lambda i, seed: seed)
            for key in ("SEED", "env/rngSeed", "random_state", "seed_id")
        ],
        ("out", lambda i, seed: f"/scratch/job{i * 7919}"),
        ("out", lambda i, seed: f"runs/seed{seed}"),
        ("tag", lambda i, seed: f"{GRID[i][0]}_{seed}"),
        ("nickname", lambda i, seed: "abcdef"[i] * 3),
        ("started", lambda i, seed: f"2025-01-0{i + 1}T10:00"),
    ],
)
def test_seeds_and_text_made_for_each_run_are_ignored(key, make):
    runs = [("x", {"algo": a, "seed": s, key: make(i, s)}) for i, (a, s) in enumerate(GRID)]
    found = design(runs)
    assert found.configs == [{"algo": algo} for algo, _ in GRID]
    assert found.ignored == ["seed", key]


@pytest.mark.parametrize(
    "name", ["{algo}", "{algo}-seed{i}", "{i}_{algo}", "{algo}__{i}__17000000{i}5", "{algo}_1{i}"]
)
def test_a_name_counts_without_its_seed_or_serial(name):
    runs = [(name.format(algo=algo, i=i), {"seed": i}) for i, (algo, _) in enumerate(GRID)]
    assert design(runs).configs == [{"run": algo} for algo, _ in GRID]


def test_a_path_is_ignored_in_runs_that_were_given_no_seed():
    runs = [("x", {"seed": None, "out": f"runs/{letter}"}) for letter in "abc"]
    assert design(runs).configs == [{}] * 3


def test_names_that_say_nothing_are_ignored():
    names = ["brave-otter-17", "calm-heron-18", "wise-tapir-19"]
    found = design([(name, {"seed": seed}) for seed, name in enumerate(names)])
    assert (found.configs, found.ignored) == ([{}] * 3, ["run", "seed"])


@pytest.mark.parametrize(
    "runs",
    [
        [("a2c", {"seed": 0}), ("td3", {"seed": 1})],
        [("ppo-0", {"seed": 0}), ("dqn-1", {"seed": 1})],
        [("job-2024", {}), ("job-2025", {})],
        [("x", {"act": act, "seed": i}) for i, act in enumerate(["relu", "tanh", "gelu"])],
        [("x", {"net": f"resnet{depth}"}) for depth in (18, 50, 101)],
        [("x", {"model": model, "seed": 0}) for model in ("a/small", "b/large", "c/huge")],
        [
            ("x", {"algo": algo, "replay": algo in "dqn sac"})
            for algo in ("ppo", "a2c", "dqn", "sac")
        ],
        [("x", {"seed_steps": steps}) for steps in (10, 20)],
    ],
)
def test_settings_with_one_run_each_stay_apart(runs):
    assert len(set(map(repr, design(runs).configs))) == len(runs)


def test_a_task_is_named_by_every_key_that_varies():
    pairs = [("walker", "run"), ("walker", "walk"), ("cheetah", "run")]
    runs = [(f"sac-{env}", {"env": env, "args/task": task, "game": "dmc"}) for env, task in pairs]
    assert design(runs).tasks == ["walker/run", "walker/walk", "cheetah/run"]
    assert design(runs, task="env").tasks == ["walker", "walker", "cheetah"]
    assert design(runs, task="game").tasks == [""] * 3


def test_a_name_counts_without_its_task():
    runs = [(f"{a}-{env}", {"env": env, "seed": s}) for a, s in GRID for env in ("Ant-v5", "Pong")]
    assert design(runs).configs == [{"run": algo} for algo, _ in GRID for _ in range(2)]
