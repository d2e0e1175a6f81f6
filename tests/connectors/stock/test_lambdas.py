import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlbus.connectors import (
    Connector,
    ConnectorError,
    Pipeline,
    lambda_connector,
    register_connector,
)
from support.steps import assert_same, box, ready, step


def test_each_target_runs_and_loads(tmp_path):
    def swap(event):
        event.obs[:, 0], event.reward = event.reward, event.obs[:, 0].copy()
        return event

    classes = (
        lambda_connector("Twice", lambda obs: np.tile(obs, 2), space=lambda _: box(2)),
        lambda_connector("Bonus", lambda reward: reward + 5, on="reward"),
        lambda_connector("Swap", swap, on="step"),
        lambda_connector("Push", lambda a: a[:, None] * 2.0, "action", lambda _: Discrete(2)),
    )
    ready(*(cls() for cls in classes), act=Box(0, 2, (1,))).save(tmp_path / "p.npz")
    pipeline = Pipeline.load(tmp_path / "p.npz")
    event = pipeline(step(3, 4, reward=[1, 0], first=[0, 1]))
    assert_same((event.obs, event.reward), ([[6, 3], [0, 4]], [3, 0]))
    assert (pipeline.action_space, pipeline.act(1)) == (Discrete(2), [2])


def test_a_function_that_works_in_place_leaves_the_raw_values():
    event = ready(lambda_connector("InPlace", lambda obs: np.negative(obs, out=obs))())(step(3))
    assert (event.obs, event.raw_obs) == (-3, 3)


@pytest.mark.parametrize(
    "fn", [lambda obs: np.tile(obs, 2), lambda obs: obs * 10, lambda obs: None]
)
def test_an_output_that_does_not_fit_points_to_space(fn):
    pipeline = ready(lambda_connector("Misfit", fn, replace=True)(), obs=Box(0, 1, (1,)))
    with pytest.raises(ConnectorError, match=r"Misfit.*space="):
        pipeline.start([0.5])


def test_a_name_is_not_shared_by_two_functions():
    def scale(factor):
        return lambda obs: obs * factor

    lambda_connector("Taken", scale(2))
    lambda_connector("Taken", scale(2))
    for other in (scale(3), lambda obs: obs + 2, np.tanh):
        with pytest.raises(ConnectorError, match="different connector"):
            lambda_connector("Taken", other)


def test_a_notebook_cell_can_run_again():
    cell = """
class Mine(Connector):
    pass
register_connector("Mine", Mine)
lambda_connector("MyLambda", lambda obs: obs * 2)
"""
    notebook = {**globals(), "__name__": "__main__"}
    for _ in range(2):
        exec(cell, notebook)
    assert type(Pipeline.from_config({"connectors": [{"name": "Mine"}]})[0]) is notebook["Mine"]
    with pytest.raises(ConnectorError, match="different connector"):
        register_connector("Mine", type("Other", (Connector,), {}))
    with pytest.raises(TypeError, match="Connector"):
        register_connector("Mine", dict)
