import pytest

from rlbus.events import AlgorithmEnd, Bus
from rlbus.handlers import OptunaPrune
from support.counting import collect
from support.runs import result

optuna = pytest.importorskip("optuna")


def test_a_hopeless_trial_is_pruned_and_its_run_is_stopped():
    ends = []

    def objective(trial):
        with Bus() as bus:
            bus.add(OptunaPrune(trial, "score"))
            ends.append(collect(bus, AlgorithmEnd))
            with bus.run("trial"):
                while not bus.stop_requested and bus.clock.iterations < 5:
                    score = result(bus, score=9.0 - trial.number * bus.clock.iterations)["score"]
        return score

    study = optuna.create_study(
        direction="maximize", pruner=optuna.pruners.ThresholdPruner(lower=7.5)
    )
    study.optimize(objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert study.trials[1].intermediate_values == {1: 9, 2: 8, 3: 7}
    assert [end.status for (end,) in ends] == ["completed", "stopped"]


def test_with_no_run_the_result_raises(bus):
    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1)).ask()
    bus.add(OptunaPrune(trial, "loss"))
    result(bus, loss=0.5)
    with pytest.raises(optuna.TrialPruned, match="result 2"):
        result(bus, loss=2.0)


def study_of(*trials):
    """Each trial is its rollouts' length, and how much its score gains from a step."""

    def objective(trial):
        rollout, gain = trials[trial.number]
        with Bus() as bus:
            bus.add(OptunaPrune(trial, "score"))
            with bus.run("trial"):
                while not bus.stop_requested and bus.clock.steps < 400:
                    bus.clock.advance(steps=rollout)
                    result(bus, score=gain * bus.clock.steps)
                    result(bus, score=-1.0)  # no step has passed
        return gain

    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    study.optimize(objective, n_trials=len(trials))
    return study.trials


def test_trials_are_compared_at_equal_steps_whatever_their_rollouts():
    trials = study_of((100, 1), (70, 1), (13, 2), (13, 0.5), (170, 0.5), (170, 3))
    assert [trial.number for trial in trials if trial.state.name == "PRUNED"] == [3, 4]
    assert trials[0].intermediate_values == {100: 100, 200: 200, 300: 300, 400: 400}
    assert trials[2].intermediate_values == {100: 200, 200: 400, 300: 600, 400: 800, 403: 806}
    assert trials[4].intermediate_values == {200: 100}
