"""These fail when RLlib changes what `private.py` relies on."""

from contextlib import contextmanager

import pytest

pytest.importorskip("ray.rllib")

from ray.rllib.algorithms.algorithm import Algorithm

from rlbus.adapters.rllib import private
from support.rllib import BUILDERS, note_builders, ppo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rllib_ray")]


def test_the_builders_of_a_connector_are_on_the_call_stack():
    config = ppo().env_runners(env_to_module_connector=note_builders)
    algo, found = config.evaluation(evaluation_interval=1).build_algo(), BUILDERS
    algo.stop()
    assert [(one.in_evaluation, owner) for one, owner in found] == [(False, algo), (True, algo)]
    assert isinstance(algo.callbacks, list)
    assert private.builders() == (None, None)


def test_rllib_calls_the_watched_methods_through_the_object(tmp_path):
    algo, calls = ppo().evaluation(evaluation_interval=1, evaluation_duration=1).build_algo(), []

    def note(name):
        @contextmanager
        def around():
            calls.append(name)
            yield

        return around

    for name in ("step", "evaluate", "cleanup", *private.RESTORING_METHODS):
        assert callable(getattr(Algorithm, name))
        private.watch(algo, name, note(name))
    private.watch(algo.env_runner, "stop", note("the runner's stop"))
    algo.train()
    algo.save(str(tmp_path))
    algo.restore(str(tmp_path))
    algo.stop()
    restore = ["load_checkpoint", "restore_from_path", "set_state"]
    assert calls == ["step", "evaluate", *restore, "cleanup", "the runner's stop"]
