"""Each connector's own behaviour, above all where RLlib's is wrong."""

import importlib.util
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from rlbus import connectors as c
from rlbus.connectors import ConnectorError, Pipeline
from rlbus.events import EnvAction, PostprocessTrajectory
from support.pipelines import ACT, OBS, VIEWS, play
from support.steps import assert_same, box, ready, start, step


@pytest.mark.parametrize(
    ("shape", "stacked"),
    [((1,), (3,)), ((2, 1), (2, 3)), ((1, 1, 1, 1), (1, 1, 1, 3)), ((17,), (51,)), ((), (3,))],
)
def test_frames_join_on_the_last_axis_at_any_rank(shape, stacked):
    pipeline = ready(c.FrameStack(3), obs=box(*shape))
    assert pipeline.start(np.ones(shape)).shape == pipeline.observation_space.shape == stacked


def test_a_cut_does_not_put_zeros_in_mid_episode():
    pipeline = ready(c.FrameStack(4))
    assert_same(pipeline.replay([[2], [3], [4], [5]], lookback=pipeline.lookback), [[2, 3, 4, 5]])


def test_history_ends_with_the_episode_even_without_a_first_row():
    pipeline = ready(c.FrameStack(2))
    pipeline(start(1, 1))
    pipeline(step(2, 2, terminated=[1, 0]))
    assert_same(pipeline(step(3, 3)).obs, [[0, 3], [2, 3]])


def test_flatten_pairs_values_with_their_own_spaces_in_sorted_order():
    pipeline = ready(c.Flatten(), obs=Dict([("b", Discrete(2)), ("a", Discrete(3))]))
    assert_same(pipeline.start({"b": 1, "a": 0}), [1, 0, 0, 0, 1])


def test_one_hots_honour_the_start_and_refuse_strangers():
    pipeline = ready(c.Flatten(), obs=Discrete(3, start=1))
    assert_same(pipeline.replay([1, 3]), [[1, 0, 0], [0, 0, 1]])
    for stranger in (0, -1, 4):
        with pytest.raises(ConnectorError, match=f"found {stranger} in slot 0"):
            pipeline.start(stranger)
    matrix = ready(c.Flatten(), obs=MultiDiscrete([[2, 1], [1, 3]]))
    assert_same(matrix.start([[1, 0], [0, 2]]), [0, 1, 1, 1, 0, 0, 1])


def test_flatten_for_a_learner_reads_every_observation():
    assert_same(ready(c.Flatten(), obs=box(2)).replay([[1, 2], [3, 4]]), [[1, 2], [3, 4]])


def test_flatten_per_key_and_drop():
    space = Dict({"a": Tuple([Discrete(2), box(1)]), "b": box(2, 1), "c": box(1)})
    obs = {"a": (1, [5]), "b": [[6], [7]], "c": [8]}
    per_key = ready(c.Flatten(per_key=True, drop=["c"]), obs=space)
    assert_same(per_key.start(obs), {"a": [0, 1, 5], "b": [6, 7]})
    assert_same(ready(c.Flatten(drop=["a"]), obs=space).start(obs), [6, 7, 8])
    with pytest.raises(ConnectorError, match="'d'"):
        ready(c.Flatten(drop=["d"]), obs=space)


def test_one_infinite_bound_does_not_turn_off_the_others():
    space = Box(np.float32([0, 0]), np.float32([1, np.inf]))
    assert_same(ready(c.NormalizeActions(), c.ClipActions(), act=space).act([5, -5]), [1, 0])
    assert_same(ready(c.NormalizeActions(), act=space).act([0, 7]), [0.5, 7])


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (Box(2, 5, (1,), np.int64), 9, 5),
        (Box(2, 5, (1,), np.uint8), 1, 3),
        (Box(2, 5, (1,), np.uint8), -300, 2),
        (Box(0, 10, (1,), np.float16), 1.0, 10),
        (Box(0, 10, (1,), np.float32), -0.5, 2.5),
        (Box(-3e38, 3e38, (1,), np.float32), 0.0, 0),
    ],
)
def test_normalised_actions_have_the_spaces_bounds_and_dtype(space, action, expected):
    result = ready(c.NormalizeActions(), act=space).act([action])
    assert (result.tolist(), result.dtype) == ([expected], space.dtype)


def test_a_bad_action_is_named():
    pipeline = ready(c.ClipActions(), act=Box(0, 1, (2,)))
    with pytest.raises(ConnectorError, match="NaN in slot 1"):
        pipeline(EnvAction(action=np.array([[0, 0], [0, np.nan]])))
    with pytest.raises(ConnectorError, match=r"ClipActions.*\(2, 2\).*found \(2,\)"):
        pipeline(EnvAction(action=np.zeros(2)))


@pytest.mark.slow
def test_torch_values_become_arrays_with_the_same_values():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(1, requires_grad=True) * 2
    action = {"n": torch.tensor([2**40]), "rest": (tensor, tensor.to(torch.bfloat16))}
    event = Pipeline([c.ConvertToNumpy()])(EnvAction(action=action, extras={"state": [tensor]}))
    assert event.action["n"].tolist() == [2**40]
    assert [type(x) for x in (*event.action["rest"], *event.extras["state"])] == [np.ndarray] * 3
    event.action["rest"][0][0] = 9
    assert_same((tensor.item(), event.action["rest"][1]), (2, [2]))


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@pytest.mark.slow
def test_jax_values_become_arrays():
    # In a process of its own, since JAX's threads make the forks of later tests unsafe.
    code = """
import jax.numpy as jnp
from rlbus.connectors import ConvertToNumpy, Pipeline
from rlbus.events import EnvAction
action = (jnp.array([1.5]), {"half": jnp.array([2], jnp.bfloat16)})
print(Pipeline([ConvertToNumpy()])(EnvAction(action=action)).action)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "(array([1.5], dtype=float32), {'half': array([2.], dtype=float32)})\n"


def test_immutable_actions_are_views_and_leave_the_callers_arrays_writable():
    mine = np.zeros(1)
    action = Pipeline([c.ImmutableActions()])(EnvAction(action={"a": mine})).action
    with pytest.raises(TypeError, match="read-only"):
        action["a"] = None
    with pytest.raises(ValueError, match="read-only"):
        action["a"][0] = 1
    mine[0] = 2
    assert pickle.loads(pickle.dumps(action)) == {"a": [2]}


@pytest.mark.parametrize(
    ("shift", "offsets"), [("0:2", (0, 1, 2)), ("0:0", (0,)), ((-1, 0), (-1, 0))]
)
def test_shifts_are_understood_at_once(shift, offsets):
    assert c.ViewRequirement("obs", shift).offsets == offsets


@pytest.mark.parametrize(
    ("column", "shift"),
    [("obs", "0:2"), ("actions", 0), ("infos", 0), ("obs", "0:-2"), ("obs", "a"), ("obs", 0.5)],
)
def test_a_view_that_cannot_be_given_while_acting_is_refused_at_once(column, shift):
    with pytest.raises(ConnectorError):
        c.Views({"v": c.ViewRequirement(column, shift)})


@pytest.mark.parametrize(("space", "action"), [(Discrete(2), 1), (Box(0, 10, (2,)), [3.0, -0.5])])
def test_previous_actions_are_the_policys_and_lie_in_the_declared_space(space, action):
    pipeline = ready(c.NormalizeActions(), c.PrevActionsPrevRewards(2, 2), act=space)
    assert pipeline.start([0]) in pipeline.observation_space
    pipeline.act(action)
    obs = pipeline.observe([1], reward=0.1)
    assert obs in pipeline.observation_space
    assert_same(obs["prev_n_actions"], [[0, 0], [0, 1] if action == 1 else action])
    with pytest.raises(ConnectorError, match="expected the action"):
        pipeline.observe([2])


def test_the_state_is_the_same_served_and_replayed_and_never_made_up():
    pipeline = ready(c.StateBuffer([np.zeros(1), np.ones(1)]))
    extras = [{"state": [np.full(1, t), np.full(1, -t)]} for t in (5.0, 6.0)]
    replayed = pipeline.replay(np.zeros((3, 1)), extras=extras)
    assert_same(replayed["state"], ([[0], [5], [6]], [[1], [-5], [-6]]))
    pipeline.start([0])
    pipeline.act(0, extras=extras[0])
    assert_same(pipeline.observe([0])["state"], ([5], [-5]))
    with pytest.raises(ConnectorError, match=r"next state with its action.*extras="):
        pipeline.act(0)
    with pytest.raises(ConnectorError, match="found no action since the step before"):
        pipeline.observe([0])
    pipeline.act(0, extras=extras[1])
    assert_same(pipeline.observe([0])["state"], ([6], [-6]))


def test_a_state_outlasts_a_step_that_failed():
    pipeline = ready(c.StateBuffer(np.zeros(1)), c.MeanStdFilter(keys=["obs"]))
    pipeline.start([0])
    pipeline.act(0, extras={"state": np.ones(1)})
    with pytest.raises(ConnectorError, match="finite"):
        pipeline.observe([np.nan])
    assert pipeline.observe([1])["state"] == [1]


def two_steps(**changes):
    batch = {"rewards": [1, 1], "values": [0, 0], "next_values": [0, 4], "terminated": [0, 1]}
    batch |= {"truncated": [0, 0], "first": [0, 0]}
    batch = {name: np.array(values)[:, None] for name, values in batch.items()} | changes
    event = PostprocessTrajectory(
        postprocessed_batch={k: v for k, v in batch.items() if v is not None}
    )
    return Pipeline([c.GeneralAdvantageEstimation(0.5, 1)])(event).postprocessed_batch


def test_only_real_transitions_enter_the_standardisation():
    assert_same(two_steps()["advantages"], [[1], [-1]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"first": None}, "first"),
        ({"values": np.zeros((2, 1, 1))}, r"values.*\(2, 1\).*\(2, 1, 1\)"),
        ({"rewards": np.array([[1], [np.nan]])}, "step 1 of slot 0"),
    ],
)
def test_a_bad_trajectory_is_named(changes, message):
    with pytest.raises(ConnectorError, match=message):
        two_steps(**changes)


@pytest.mark.parametrize(
    ("config", "reward"),
    [
        ({"clip_rewards": 1}, 1),
        ({"clip_rewards": np.float64(-2)}, 2),
        ({"clip_rewards": True}, 1),
        ({"clip_rewards": False, "is_atari": True}, 5),
        ({"is_atari": True}, 1),
        ({}, 5),
    ],
)
def test_the_reward_setting_is_obeyed(config, reward):
    pipeline = c.pipeline_from_config(config).setup(box(1), Discrete(2))
    assert pipeline(step(0, reward=[5])).reward == [reward]


def test_settings_give_rllibs_order():
    config = types.SimpleNamespace(
        observation_filter="MeanStdFilter", normalize_actions=True, clip_actions=True
    )
    assert " ".join(member.name for member in c.pipeline_from_config(config)) == (
        "Flatten MeanStdFilter ConvertToNumpy NormalizeActions ClipActions ImmutableActions"
    )
    for off in (
        {"preprocessor_pref": None},
        {"_disable_preprocessor_api": True},
        {"is_atari": True},
    ):
        assert "Flatten" not in str(c.pipeline_from_config(off))


@pytest.mark.slow
def test_rllibs_own_config_object_is_understood():
    ppo = pytest.importorskip("ray.rllib.algorithms.ppo")
    pipeline = c.pipeline_from_config(ppo.PPOConfig().environment("CartPole-v1", clip_rewards=2.0))
    assert (pipeline["ClipReward"].limit, pipeline[-2].name) == (2, "NormalizeActions")


@pytest.mark.parametrize("shape", [(128,), (210, 160, 3)])
def test_no_shape_is_mistaken_for_atari(shape):
    pipeline = c.pipeline_from_config({}).setup(Box(-1, 1, shape), Discrete(2))
    assert_same(pipeline.start(np.zeros(shape)), np.zeros(shape))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: c.pipeline_from_config({"observation_filter": "Mean"}), "NoFilter.*MeanStdFilter"),
        (lambda: c.pipeline_from_config({"preprocessor_pref": "x"}), "deepmind.*rllib"),
        (lambda: c.pipeline_from_config({"clip_rewards": "1"}), "True.*limit"),
        (lambda: c.ClipReward(sign=True, limit=1), "both"),
        (lambda: c.ClipReward(5), "limit="),
        (lambda: c.ClipReward(limit=-1), "positive"),
        (lambda: c.FrameStack(0), "at least 1"),
        (lambda: c.FrameStack(2, pad="edge"), "zeros"),
        (lambda: ready(c.FrameStack(2, axis=1)), "axis 1"),
        (lambda: c.MeanStdFilter(non_finite="ignore"), "skip"),
        (lambda: c.ReturnsToGo(99), "0 to 1"),
        (lambda: ready(c.Flatten(), obs=Discrete(2**40)), "limit"),
    ],
)
def test_a_bad_setting_says_what_is_valid(build, message):
    with pytest.raises(ConnectorError, match=message):
        build()


def test_recorded_actions_are_turned_back_into_the_policys():
    act = Dict(
        push=Box(np.float32([0, -np.inf, 3]), np.float32([4, 1, 3])),
        gear=Box(2, 5, (1,), np.uint8),
        key=Discrete(3),
    )
    members = c.PrevActionsPrevRewards(), c.ConvertToNumpy(), c.NormalizeActions(), c.ClipActions()
    pipeline = ready(*members, c.ImmutableActions(), act=act)
    recorded = {
        "push": [[3, -7, 3], [0, 1, 3], [9, 9, 9]],
        "gear": [[2], [5], [0]],
        "key": [2, 0, 1],
    }
    chosen = pipeline.to_policy_actions(recorded)
    expected = {"push": [[0.5, -7, 0], [-1, 1, 0], [1, 1, 0]], "gear": [[0], [3], [0]]}
    assert_same(chosen, recorded | expected)
    assert (chosen["push"].dtype, chosen["gear"].dtype) == (np.float32, np.int64)
    sent = pipeline(EnvAction(action=chosen)).action
    assert_same(sent["push"], [[3, -7, 3], [0, 1, 3], [4, 1, 3]])
    with pytest.raises(ConnectorError, match=r"\['push'\]: expected a number, found NaN in row 1"):
        pipeline.to_policy_actions(recorded | {"push": [[0, 0, 3], [np.nan] * 3, [0, 0, 3]]})


LATER = [
    (c.MeanStdFilter, {}, {"demean": False, "destd": False, "clip": 0.5}, {"keys": ["pos"]}),
    (c.FrameStack, {"num_frames": 2}, {}, {"num_frames": 3, "axis": 0, "new_axis": True}),
    (c.FrameStack, {"num_frames": 2}, {}, {"pad": "first", "keys": ["pos"]}),
    (c.Flatten, {}, {}, {"per_key": True, "drop": ["pos"], "keep_arrays": True}),
    (c.PrevActionsPrevRewards, {}, {}, {"n_prev_actions": 2, "n_prev_rewards": 0}),
    (c.Views, {"views": VIEWS}, {}, {"views": {"obs": c.ViewRequirement()}}),
    (c.StateBuffer, {"initial_state": (np.zeros(2),)}, {}, {"initial_state": (np.ones(2),)}),
    (c.ClipReward, {}, {"sign": True, "limit": 0.5}, {}),
    (c.NormalizeReward, {}, {"gamma": 0.5, "clip": 0.5}, {}),
]


@pytest.mark.parametrize(("kind", "given", "followed", "refused"), LATER)
def test_a_setting_assigned_later_takes_effect_or_is_refused(kind, given, followed, refused):
    def built(**settings):
        return ready(kind(**given, **settings), obs=OBS, act=ACT)

    for name, value in followed.items():
        setattr((pipeline := built())[0], name, value)
        assert_same(play(pipeline), play(built(**{name: value})))
    for name, value in refused.items():
        with pytest.raises(ConnectorError, match=f"{name} cannot change once it is set up"):
            setattr((pipeline := built())[0], name, value)
        assert pipeline.config() == built().config()
