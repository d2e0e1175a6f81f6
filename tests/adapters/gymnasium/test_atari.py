"""ale-py's native vector environment through the gymnasium adapter."""

from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("ale_py")

from ale_py.vector_env import AtariVectorEnv

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import ClipReward, FrameStack, Pipeline
from rlbus.events import EpisodeAborted, EpisodeEnd, EpisodeStart

pytestmark = pytest.mark.slow

MODES = ["NextStep", "SameStep"]
SETTINGS = {
    "num_threads": 2,
    "stack_num": 1,
    "img_height": 42,
    "img_width": 42,
    "noop_max": 4,
    "reward_clipping": False,
    "max_num_frames_per_episode": 200,
}


class Audited(AtariVectorEnv):
    """Keeps its own account of each `env_id`, from what the emulator returns.

    It knows a first row by the emulator's frame counter, and not by the flags before it.
    """

    def __init__(self, mode, num_envs=4, batch_size=0, game="asteroids", **settings):
        settings = {**SETTINGS, **settings}
        super().__init__(game, num_envs, batch_size=batch_size, autoreset_mode=mode, **settings)
        self.spec = gym.envs.registration.EnvSpec("Audited", kwargs=SETTINGS)
        self.finished, self.running, self.sent = defaultdict(list), {}, {}
        self.transitions = 0
        # A generator for each slot, so that its games do not depend on the threads' timing.
        self.players = [np.random.default_rng(slot) for slot in range(num_envs)]

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        self.running = {slot: one for slot, one in self.running.items() if not mask[slot]}
        self.ids = info["env_id"].tolist()
        for row, slot in enumerate(self.ids):
            if mask[slot]:
                self._begin(slot, obs[row], info["episode_frame_number"][row])
        return obs, info

    def step(self, actions):
        self.send(actions)
        return self.recv()

    def send(self, actions):
        self.sent.update(zip(self.ids, actions.tolist(), strict=True))
        super().send(actions)

    def recv(self):
        obs, rewards, terminated, truncated, info = result = super().recv()
        self.ids = info["env_id"].tolist()
        for row, slot in enumerate(self.ids):
            frame, done = info["episode_frame_number"][row], terminated[row] or truncated[row]
            if slot not in self.running:
                self._begin(slot, obs[row], frame)
                continue
            episode, restarts = self.running[slot], done and "final_obs" in info
            assert restarts or frame > episode.pop("frame"), "an episode began unannounced"
            episode["frame"] = frame
            episode["obs"].append((info["final_obs"] if restarts else obs)[row].copy())
            episode["actions"].append(self.sent[slot])
            episode["rewards"].append(int(rewards[row]))
            self.transitions += 1
            if done:
                episode["flags"] = terminated[row], truncated[row]
                self.finished[slot].append(self.running.pop(slot))
            if restarts:
                self._begin(slot, obs[row], frame)
        return result

    def _begin(self, slot, obs, frame):
        assert frame <= 12, "a first row is from the middle of an episode"
        self.running[slot] = {"frame": frame, "obs": [obs.copy()], "actions": [], "rewards": []}


def heard(bus, cls):
    events = []
    bus.subscribe(cls, events.append)
    return events


def play(envs, steps, halves=False):
    for _ in range(steps):
        actions = np.array([envs.env.players[slot].integers(4) for slot in envs.env.ids])
        if halves:
            envs.send(actions)
        yield envs.recv() if halves else envs.step(actions)


def assert_equal_accounts(bus, ends, inner):
    for slot, expected in inner.finished.items():
        found = [end.episode for end in ends if end.env_index == slot]
        for episode, own in zip(found, expected, strict=True):
            assert episode.get_return() == sum(own["rewards"])
            assert episode.get_actions() == own["actions"]
            assert (episode.is_terminated, episode.is_truncated) == own["flags"]
            np.testing.assert_array_equal(episode.get_observations(), own["obs"])
    assert bus.clock.episodes == len(ends) == sum(map(len, inner.finished.values())) > 0


@pytest.mark.parametrize("batch_size", [3, 2])
@pytest.mark.parametrize("mode", MODES)
def test_episodes_equal_an_account_by_env_id(bus, mode, batch_size):
    inner, ends = Audited(mode, 3, batch_size), heard(bus, EpisodeEnd)
    with wrap(inner, bus, history=None) as envs:
        envs.reset(seed=0)
        for halves in (False, True):
            list(play(envs, 300 // batch_size, halves))
    assert_equal_accounts(bus, ends, inner)
    assert bus.clock.steps == inner.transitions
    assert len({end.episode.get_return() for end in ends}) > 2


@pytest.mark.parametrize("mode", MODES)
def test_a_lost_game_terminates(bus, mode):
    inner = Audited(mode, 3, 2, "breakout", max_num_frames_per_episode=5000)
    ends = heard(bus, EpisodeEnd)
    with wrap(inner, bus, history=None) as envs:
        envs.reset(seed=0)
        list(play(envs, 400))
    assert_equal_accounts(bus, ends, inner)
    assert all(end.episode.is_terminated for end in ends)


def test_an_emulator_that_hides_the_score_is_refused(bus):
    with pytest.raises(ValueError, match="reward_clipping=False"):
        wrap(gym.make_vec("ALE/Breakout-v5", 1), bus)
    with pytest.raises(ValueError, match="make_vec"):
        wrap(AtariVectorEnv("breakout", 1), bus)
    with pytest.raises(ValueError, match="life_loss_info"):
        wrap(gym.make_vec("ALE/Breakout-v5", 1, reward_clipping=False, life_loss_info=True), bus)
    with pytest.raises(ValueError, match="turn off episodic_life"):
        wrap(gym.make_vec("ALE/Breakout-v5", 1, reward_clipping=False, episodic_life=True), bus)
    with wrap(Audited("NextStep", 1, game="breakout", episodic_life=True), bus) as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="end on a lost life"):
            list(play(envs, 50))
    game = gym.make("ALE/Breakout-v5", frameskip=1)
    recorded = gym.wrappers.RecordEpisodeStatistics(game)
    with pytest.raises(ValueError, match="terminal_on_life_loss"):
        wrap(gym.wrappers.AtariPreprocessing(recorded, terminal_on_life_loss=True), bus)
    with pytest.raises(ValueError, match="inside the clipping"):
        wrap(gym.wrappers.RecordEpisodeStatistics(gym.wrappers.ClipReward(game, 0, 1)), bus)
    with wrap(gym.wrappers.ClipReward(recorded, 0, 1), bus) as env:
        assert env.reset()[1]["lives"] == 5


def test_the_usual_atari_wrappers_give_the_games_score(bus):
    from stable_baselines3.common.env_util import make_atari_env

    from rlbus.adapters import sb3

    ends, rng = heard(bus, EpisodeEnd), np.random.default_rng(0)
    with sb3.wrap(make_atari_env("ALE/Qbert-v5", seed=0), bus) as envs:
        envs.reset()
        lives = clipped = 0
        while not ends:
            _, reward, done, _ = envs.step(rng.integers(6, size=1))
            lives, clipped = lives + done[0], clipped + reward[0]
        assert [[ends[0].episode.get_return()]] == envs.env_method("get_episode_rewards")
    assert lives == 4 and ends[0].episode.get_return() >= 25 * clipped > 0


@pytest.mark.parametrize("batch_size", [4, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_pipeline_keeps_each_env_ids_frames_apart(bus, mode, batch_size):
    inner, ends = Audited(mode, 4, batch_size), heard(bus, EpisodeEnd)
    pipeline = Pipeline([FrameStack(3, axis=0), ClipReward(limit=0.5)])

    def stacked(episode):
        return np.concatenate([*np.zeros((2, 1, 42, 42), np.uint8), *episode["obs"]][-3:])

    with wrap(inner, bus, pipeline, history=None) as envs:
        obs, _ = envs.reset(seed=0)
        assert obs.shape == (batch_size, 3, 42, 42)
        total = 0.0
        for obs, rewards, *flags, info in play(envs, 600 // batch_size):
            assert envs.observation_space.contains(obs)
            total += rewards.sum()
            for row, slot in enumerate(info["env_id"]):
                episode = inner.running.get(slot) or inner.finished[slot][-1]
                np.testing.assert_array_equal(obs[row], stacked(episode))
                if mode == "SameStep" and (flags[0][row] or flags[1][row]):
                    final = stacked(inner.finished[slot][-1])
                    np.testing.assert_array_equal(info["final_obs"][row], final)
    assert_equal_accounts(bus, ends, inner)
    everything = [*inner.running.values(), *(e for some in inner.finished.values() for e in some)]
    assert total == 0.5 * sum(np.count_nonzero(episode["rewards"]) for episode in everything) > 0


@pytest.mark.parametrize("mode", MODES)
def test_partial_resets(bus, mode):
    inner, rng = Audited(mode, game="breakout"), np.random.default_rng(0)
    ends, aborted = heard(bus, EpisodeEnd), heard(bus, EpisodeAborted)
    cut = []
    with wrap(inner, bus, Pipeline([FrameStack(2, axis=0)]), history=None) as envs:
        envs.reset(seed=0)
        for step, (before, _, terminated, truncated, _) in enumerate(play(envs, 250)):
            done = terminated | truncated
            if step % 40 and not done.any():
                continue
            # Ended slots are sometimes reset, which cancels an autoreset, and sometimes left.
            mask = np.arange(4) == rng.choice([*done.nonzero()[0], rng.integers(4)])
            cut += [slot for slot in mask.nonzero()[0] if slot in inner.running]
            obs, _ = envs.reset(options={"reset_mask": mask})
            np.testing.assert_array_equal(obs[~mask], before[~mask])
            assert not obs[mask, 0].any()
        assert [event.env_index for event in aborted] == cut != []
    assert_equal_accounts(bus, ends, inner)
    assert bus.clock.steps == inner.transitions


@pytest.mark.parametrize(
    ("mode", "batch_size"), [("NextStep", 2), ("SameStep", 2), ("NextStep", 4)]
)
def test_a_second_reset_takes_no_step_in_flight_for_a_start(bus, mode, batch_size):
    inner, frames = Audited(mode, 4, batch_size), []
    bus.subscribe(
        EpisodeStart, lambda e: frames.append(e.episode.get_infos(0)["episode_frame_number"])
    )
    with wrap(inner, bus) as envs:
        for pending in (False, True, False):
            envs.reset(seed=0)
            list(play(envs, 12))
            if pending:
                envs.send(np.zeros(batch_size, int))
    assert len(frames) >= 3 * batch_size
    assert max(frames) <= 12


def test_what_a_smaller_batch_cannot_do_is_refused(bus):
    inner, ends = Audited("NextStep", 3, 2), heard(bus, EpisodeEnd)
    with wrap(inner, bus, history=None) as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="partial reset needs batch_size"):
            envs.reset(options={"reset_mask": np.array([True, False, False])})
        with pytest.raises(RuntimeError, match="batch_size divides num_envs"):
            envs.reset()
        with pytest.raises(RuntimeError, match="call send"):
            envs.recv()
        envs.send(np.zeros(2, int))
        with pytest.raises(RuntimeError, match="call recv"):
            envs.send(np.zeros(2, int))
        envs.recv()
        list(play(envs, 150))
    assert_equal_accounts(bus, ends, inner)


def test_make_vec_and_two_modes_side_by_side(bus):
    """The second environment overwrites the mode in the metadata that they share."""
    ends = heard(bus, EpisodeEnd)
    settings = {**SETTINGS, "max_num_frames_per_episode": 40}
    made = [gym.make_vec("ALE/Breakout-v5", 1, autoreset_mode=mode, **settings) for mode in MODES]
    for mode, env in zip(MODES, made, strict=True):
        with wrap(env, bus, source=mode) as envs:
            envs.reset(seed=0)
            for _ in range(35):
                envs.step(np.zeros(1, int))
    # Forty frames are ten steps of four.
    assert [(end.source, len(end.episode)) for end in ends] == [
        (mode, 10) for mode in MODES for _ in range(3)
    ]
    assert all(end.episode.is_truncated for end in ends)
