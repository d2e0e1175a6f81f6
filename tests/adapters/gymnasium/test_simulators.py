"""Isaac Lab and ManiSkill need a GPU, so these stand-ins keep the conventions of their 3.0."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlbus import connectors as c
from rlbus.adapters import wrap
from rlbus.events import EnvStep, EpisodeAborted
from rlbus.handlers import Evaluate, FromInfo, Metrics
from support.counting import LENGTHS, Counter, Counters, collect, counters
from support.libraries import NUMPY, STRICT, TORCH, on, transfers, uploads

ACTIONS = np.zeros((3, 1), "f")


class Lab(gym.Env):
    """A plain `Env` that steps a batch, and returns one dict of extras for ever."""

    is_vector_env, num_envs = True, 3
    single_observation_space = Dict(policy=Counter.observation_space)
    single_action_space = Counter.action_space
    observation_space = batch_space(Counter.observation_space, 3)
    action_space = batch_space(single_action_space, 3)
    episode_length_buf = None

    def __init__(self, library=NUMPY, has_final_obs=False):
        self.simulator, self.has_final_obs, self.extras = Counters(library), has_final_obs, {}

    def reset(self, seed=None, options=None):
        return {"policy": self.simulator.reset()}, self.extras

    def step(self, action):
        obs, reward, terminated, truncated, last = self.simulator.step(action)
        self.extras.update(log={"Curriculum/level": 1.0}, paid=reward)
        if self.has_final_obs and 0 in self.simulator.t:
            self.extras["final_obs"] = {"policy": last}
        return {"policy": obs}, reward, terminated, truncated, self.extras


class Arms(VectorEnv):
    """Its `final_info` is the step's whole info, and the reset's takes that one's place."""

    num_envs, base_env = 3, None
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # whatever `auto_reset` is
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, library=NUMPY, auto_reset=True):
        self.library, self.auto_reset = library, auto_reset
        self.episode, self.t = np.zeros(3, int), np.zeros(3, int)

    def observe(self):
        return self.library(np.float32(100 * self.episode + self.t)[:, None])

    def reset(self, *, seed=None, options=None):
        rows = self.library.read(options["env_idx"]) if options else slice(None)
        self.episode[rows] += 1
        self.t[rows] = 0
        return self.observe(), {"reconfigure": False}

    def step(self, actions):
        self.t += 1
        over, obs, reward = self.t == LENGTHS, self.observe(), self.library(np.float32(self.t))
        info = {"paid": reward, "episode": {"return": reward}}
        if over.any() and self.auto_reset:
            mask = self.library(over)
            final = {"final_observation": obs, "final_info": info}
            self.episode, self.t = self.episode + over, np.where(over, 0, self.t)
            obs, info = self.observe(), {**final, "_final_observation": mask, "_final_info": mask}
        return obs, reward, *self.library((over & False, over)), info


def totals(ends):
    found = ((e.env_index, e.episode) for e in ends)
    return sorted((slot, len(e), e.get_return(), e.custom_data["paid"]) for slot, e in found)


TWELVE_STEPS = [(0, 1, 1, 1)] * 12 + [(1, 3, 6, 6)] * 4 + [(2, 4, 10, 10)] * 3


@on(TORCH, STRICT)
@pytest.mark.parametrize("has_final_obs", [False, True])
def test_isaac_lab(bus, library, has_final_obs):
    ends, steps, lab = collect(bus), collect(bus, EnvStep), Lab(library, has_final_obs)
    bus.add(FromInfo(sums="paid"))
    with wrap(gym.wrappers.OrderEnforcing(lab), bus, c.Pipeline([c.FrameStack(2)])) as envs:
        assert envs.unwrapped is lab and envs.observation_space["policy"].shape == (3, 2)
        envs.reset(seed=0)
        for _ in range(12):
            obs, *_, info = envs.step(library(ACTIONS))
    assert totals(ends) == TWELVE_STEPS
    assert library.read(obs["policy"]).tolist() == [[0, 1300], [0, 500], [0, 400]]
    last = library.read(ends[-1].episode.get_observations(-1))["policy"]
    assert (last, steps[-2].repeated is None) == ((304, True) if has_final_obs else (303, False))
    if has_final_obs:
        assert library.read(info["final_obs"])["policy"][2].tolist() == [303, 304]
    library.read(steps[-1].obs)  # it has stayed on the device


@on(TORCH, STRICT)
@pytest.mark.parametrize("auto_reset", [True, False])
def test_maniskill(bus, library, auto_reset):
    ends, aborted = collect(bus), collect(bus, EpisodeAborted)
    bus.add(FromInfo(sums="paid"))
    with wrap(Arms(library, auto_reset), bus, c.Pipeline([c.FrameStack(2)])) as envs:
        assert envs.action_space.shape == (3, 1)
        envs.reset()
        for _ in range(12):
            obs, _, _, over, info = envs.step(library(ACTIONS))
            last = info["final_observation"] if auto_reset else obs
            if not auto_reset:
                envs.reset(options={"reset_mask": over})
        assert totals(ends) == TWELVE_STEPS
        assert library.read(last).tolist() == [[1200, 1201], [402, 403], [303, 304]]
        before = library.read(envs.step(library(ACTIONS))[0])
        obs, _ = envs.reset(options={"env_idx": library([2])})
        assert library.read(obs).tolist() == [*before[:2].tolist(), [0, 500]]
        assert [(event.env_index, len(event.episode)) for event in aborted] == [(2, 1)]


@pytest.mark.parametrize("make", [Lab, Arms, lambda: Arms(auto_reset=False)])
def test_evaluate_plays_them(make):
    figures = Evaluate(make, lambda obs: ACTIONS, episodes=6).evaluate()
    assert figures["episode_return_mean"] == pytest.approx((1 + 6 + 10) / 3)


class Undeclared(gym.vector.VectorWrapper):
    """Hides all that would tell when the vector inside resets."""

    metadata = {}
    unwrapped = property(lambda self: self)

    def step(self, actions):
        return *self.env.step(actions)[:4], {}


@pytest.mark.parametrize(
    ("make", "claimed"),
    [
        (Arms, "NextStep"),
        (Arms, "Disabled"),
        (Lab, "NextStep"),
        (lambda: Lab(has_final_obs=True), "Disabled"),
        (lambda: Arms(auto_reset=False), "SameStep"),
        (
            lambda: Undeclared(gym.vector.SyncVectorEnv([Counter], autoreset_mode="SameStep")),
            "NextStep",
        ),
        (lambda: Undeclared(counters(AutoresetMode.NEXT_STEP)), "SameStep"),
    ],
)
def test_a_wrong_mode_is_found_out_before_anything_is_miscounted(bus, make, claimed):
    ends = collect(bus)
    with wrap(make(), bus, autoreset_mode=claimed) as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="right autoreset_mode"):
            for _ in range(4):
                envs.step(ACTIONS[: envs.num_envs])
    assert all(e.episode.get_rewards() == list(range(1, len(e.episode) + 1)) for e in ends)
    assert bus.clock.steps <= 3


def test_a_batch_that_is_no_vector_names_the_remedy(bus):
    lab = Lab()
    lab.is_vector_env = False
    with pytest.raises(TypeError, match=r"ManiSkillVectorEnv.*Stream"):
        wrap(lab, bus)
    with pytest.raises(TypeError, match=r"found str.*Stream"):
        wrap("CartPole-v1", bus)


class OnDevice(gym.vector.VectorWrapper):
    def reset(self, **options):
        return STRICT(self.env.reset(**options)[0]), {}

    def step(self, actions):
        return *STRICT(self.env.step(ACTIONS)[:4]), {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Lab(STRICT),
        lambda: Lab(STRICT, has_final_obs=True),
        lambda: Arms(STRICT),
        lambda: OnDevice(counters(AutoresetMode.NEXT_STEP)),
    ],
    ids=["no final_obs", "final_obs", "final_observation", "next step"],
)
def test_by_default_a_step_makes_two_transfers_each_way(bus, make):
    bus.add(Metrics())
    members = c.MeanStdFilter(), c.FrameStack(2), c.NormalizeActions(), c.NormalizeReward()
    env, actions = make(), STRICT(ACTIONS)
    with wrap(env, bus, c.Pipeline(members)) as envs:
        envs.reset()
        envs.step(actions)  # the bounds go to the device once
        inner = envs.env.step

        def uncounted(actions):  # the stand-ins make their arrays on the host
            before, result = len(up), inner(actions)
            del up[before:]
            return result

        envs.env.step = uncounted
        for _ in range(10):
            with uploads() as up, transfers() as down:
                envs.step(actions)
            assert len(up) <= 2 and len(down) == 2
            assert all(np.prod(shape) <= 9 for shape in up + down)
    assert bus.clock.episodes > 8


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_a_vector_recorder_that_miscounts_is_not_believed(bus, mode):
    def recorded():
        return gym.wrappers.vector.RecordEpisodeStatistics(counters(AutoresetMode(mode)))

    ends = collect(bus)
    with wrap(recorded(), bus) as envs:
        envs.reset()
        for _ in range(12):
            done = np.logical_or(*envs.step(ACTIONS)[2:4])
            if mode == "Disabled":
                envs.reset(options={"reset_mask": done})
    found = sorted((end.env_index, end.episode.get_return()) for end in ends)
    assert found == [(slot, total) for slot, _, total, _ in TWELVE_STEPS]
    if mode == "Disabled":
        with pytest.raises(ValueError, match="around each environment"):
            wrap(gym.wrappers.vector.ClipReward(recorded(), 0, 1), bus)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_recorder_in_each_environment_gives_the_true_returns(bus, mode):
    def scaled(length):
        recorded = gym.wrappers.RecordEpisodeStatistics(Counter(length))
        return gym.wrappers.TransformReward(recorded, lambda reward: reward / 10)

    def make():
        return gym.wrappers.vector.ClipReward(counters(mode, env=scaled), 0, 0.2)

    figures = Evaluate(make, lambda obs: ACTIONS, episodes=9).evaluate()
    assert figures["episode_return_mean"] == pytest.approx((1 + 6 + 10) / 3)
