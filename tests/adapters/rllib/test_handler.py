import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from rlbus import events as ev
from rlbus.adapters.gymnasium import wrap
from rlbus.adapters.rllib import RLlibCallbacks
from rlbus.handlers import Checkpoint, Evaluate
from support.rllib_callback import Tidy


class Steps(gym.Env):
    """Step t gives the observation t, the reward t and `info["speed"]` 10 t, for 3 steps."""

    observation_space = gym.spaces.Box(0, 9, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)
    t = 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {"speed": 0}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), float(self.t), self.t == 3, False, {"speed": 10 * self.t}


def play(bus, source="train"):
    with wrap(Steps(), bus, source=source) as env:
        env.reset()
        for _ in range(3):
            env.step(1)


class Speed:
    def on_episode_start(self, *, episode, **kwargs):
        episode.custom_data["speeds"] = []

    def on_episode_step(self, *, episode, env, env_index, **kwargs):
        assert env.envs[env_index].unwrapped.t == episode.t == len(episode)
        episode.custom_data["speeds"].append(episode.get_infos(-1)["speed"])

    def on_episode_end(self, *, episode, prev_episode_chunks, env_runner, metrics_logger, **kwargs):
        total = sum(chunk.get_return() for chunk in [*prev_episode_chunks, episode])
        speed = np.mean(episode.custom_data["speeds"])
        metrics_logger.log_value("speed", speed, reduce="mean", window=100)
        metrics_logger.log_value(("return", "sum"), total, reduce="sum")
        metrics_logger.log_value("ever", 1, reduce="lifetime_sum")
        who = env_runner.worker_index, env_runner.config.in_evaluation
        metrics_logger.log_value("who", who, reduce="item")


def test_logged_values_arrive_where_rllib_puts_them(bus):
    bus.add(RLlibCallbacks(Speed))
    seen = []
    bus.subscribe(ev.TrainResult, lambda event: seen.append(set(event.result)))
    with wrap(gym.vector.SyncVectorEnv([Steps] * 2), bus) as envs:
        envs.reset()
        for _ in range(7):
            envs.step(np.zeros(2, int))
    play(bus, "eval")
    result = bus.emit(ev.TrainResult()).result
    assert result == {
        "env_runners": {"speed": 20, "return": {"sum": 24}, "ever": 4, "who": (0, False)},
        "evaluation": {
            "env_runners": {"speed": 20, "return": {"sum": 6}, "ever": 1, "who": (0, True)}
        },
    }
    assert seen == [{"env_runners", "evaluation"}]
    assert bus.emit(ev.TrainResult(result=result)).result["env_runners"] == {"ever": 4}


def test_an_algorithms_hook_reaches_the_runners_keys(bus):
    handler = RLlibCallbacks(Tidy)
    bus.add(handler)
    for episodes in (2, 3, 3):
        for _ in range(episodes):
            play(bus)
        bus.emit(ev.TrainResult())
    assert handler.callback.seen == list(Tidy.SEEN)


def test_an_algorithms_hook_can_reset_everything(bus):
    class Forget(Speed):
        def on_train_result(self, *, metrics_logger, **kwargs):
            metrics_logger.log_value("mine", 1)
            assert ("evaluation", "env_runners", "return", "sum") in metrics_logger
            with pytest.raises(KeyError):
                metrics_logger.delete("env_runners", "absent")
            metrics_logger.reset()

    bus.add(RLlibCallbacks(Forget))
    for _ in range(2):
        play(bus)
        play(bus, "eval")
        result = bus.emit(ev.TrainResult()).result
        assert result["env_runners"]["ever"] == 1 and "mine" not in result


def test_logged_values_survive_a_restore(bus):
    first, second = RLlibCallbacks(Speed()), RLlibCallbacks(lambda: Speed())
    with bus.add(first):
        play(bus)
    second.load_state_dict(first.state_dict())
    bus.add(second)
    play(bus)
    assert bus.emit(ev.TrainResult()).result["env_runners"]["ever"] == 2


def test_an_evaluation_shows_its_figures_under_rllibs_keys(bus):
    class Report(Speed):
        def on_evaluate_end(self, *, evaluation_metrics, **kwargs):
            self.figures = evaluation_metrics["env_runners"]

    handler = RLlibCallbacks(Report)
    bus.add(handler)
    bus.add(Evaluate(Steps, lambda obs: 0, episodes=2))
    bus.emit(ev.TrainResult())
    figures = handler.callback.figures
    assert (figures["episode_return_mean"], figures["speed"], figures["ever"]) == (6, 20, 2)


def test_a_curriculum_reads_and_edits_the_result(bus):
    class Curriculum:
        def on_train_result(self, *, algorithm, metrics_logger, result, **kwargs):
            result["promoted"] = result["env_runners"]["episode_return_mean"] > 5
            metrics_logger.log_value("level", 2, reduce="max")

    bus.add(RLlibCallbacks(Curriculum))
    add_mean = lambda event: event.result.update(episode_return_mean=6.0)  # noqa: E731
    bus.subscribe(ev.TrainResult, add_mean, priority=ev.Priority.METRICS)
    result = bus.emit(ev.TrainResult()).result
    assert (result["promoted"], result["level"]) == (True, 2)


@pytest.mark.parametrize(
    ("use", "error", "named"),
    [
        (lambda rl_module, **_: rl_module.get_state(), RuntimeError, "rl_module.get_state"),
        (lambda rl_module, **_: rl_module["main"], RuntimeError, r"rl_module\['main'\]"),
        (lambda env_runner, **_: getattr(env_runner, "module", 0), RuntimeError, "runner.module"),
        (lambda env_runner, **_: env_runner.config.lr, RuntimeError, "env_runner.config.lr"),
        (lambda worker, **_: worker.policy_map, RuntimeError, "worker.policy_map"),
        (lambda episode, **_: episode.set_rewards(), AttributeError, "episode.set_rewards"),
        (lambda episode, **_: episode.custom_metrics, AttributeError, "episode.custom_metrics"),
    ],
)
def test_what_only_rllib_has_raises_when_used(bus, use, error, named):
    bus.add(RLlibCallbacks(type("Uses", (), {"on_episode_end": staticmethod(use)})))
    with pytest.raises(error, match=f"{named}.*no meaning outside RLlib"):
        play(bus)


def test_mistakes_are_named():
    class Misspelt:
        def on_episode_ended(self, **kwargs): ...

    class TakesAnEvent:
        def on_episode_end(self, event): ...

    with pytest.raises(TypeError, match=r"did you mean on_episode_end\?"):
        RLlibCallbacks(Misspelt)
    with pytest.raises(TypeError, match=r"requires \['event'\]"):
        RLlibCallbacks(TakesAnEvent)
    with pytest.raises(TypeError, match="none of RLlib's hooks"):
        RLlibCallbacks(object())


@pytest.mark.slow
def test_without_ray_it_works_and_the_rest_names_the_extra():
    program = """
import sys
class Absent:
    def find_spec(self, name, *rest):
        if name == "ray":
            raise ModuleNotFoundError("no ray", name="ray")
sys.meta_path.insert(0, Absent())
from rlbus.adapters.rllib import RLlibCallbacks
from rlbus.events import Bus, TrainResult
class Old:
    def on_train_result(self, *, result, **kwargs):
        print(result)
bus = Bus()
bus.add(RLlibCallbacks(Old))
bus.emit(TrainResult(result={"loss": 1}))
from rlbus.adapters.rllib import bus_callback
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "{'loss': 1}\n"
    assert "extra 'rllib'" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_every_hook_of_a_real_subclass_gets_arguments_that_rllib_accepts(bus):
    base = pytest.importorskip("ray.rllib.callbacks.callbacks").RLlibCallback
    hooks, called = [name for name in dir(base) if name.startswith("on_")], []

    def override(name):
        def hook(self, **kwargs):
            getattr(base, name)(self, **kwargs)  # RLlib's own signature checks them
            called.append(name)

        return hook

    bus.add(RLlibCallbacks(type("All", (base,), {name: override(name) for name in hooks})))
    for name in hooks:
        (cls,) = ev.event_classes()[name.removeprefix("on_")]
        needed = {"episode": ev.Episode()} if issubclass(cls, ev.EpisodeEvent) else {}
        bus.emit(cls(postprocessed_batch={}) if cls is ev.PostprocessTrajectory else cls(**needed))
    assert called == hooks and len(hooks) == 20

    with ev.Bus() as other:  # inherited hooks cost nothing
        other.add(RLlibCallbacks(type("One", (base,), {"on_sample_end": lambda self, **_: None})))
        assert other.hears(ev.SampleEnd) and not other.hears(ev.EpisodeStep)


@pytest.mark.slow
def test_a_game_looks_as_it_does_inside_rllib(bus):
    """One callback records what it sees of one scripted game, under RLlib and under PettingZoo."""
    pettingzoo = pytest.importorskip("pettingzoo")
    pytest.importorskip("ray.rllib")
    from ray.rllib.callbacks.callbacks import RLlibCallback
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    from rlbus.adapters.pettingzoo import wrap
    from rlbus.connectors import PerAgent, Pipeline
    from support.rllib import Relay, policy_of, ppo

    class Game(Relay):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            # RLlib drops a joiner's first reward, and rlbus keeps it.
            return obs, {**rewards, "c": 0.0} if self.t == 3 else rewards, *rest

    class Parallel(pettingzoo.ParallelEnv):
        def __init__(self):
            self.game = Game()
            self.metadata, self.possible_agents = {}, self.game.possible_agents
            self.observation_space = self.game.observation_spaces.get
            self.action_space = self.game.action_spaces.get

        def reset(self, seed=None, options=None):
            self.agents = ["a", "b"]
            return self.game.reset()

        def step(self, actions):
            obs, rewards, ended, cut, infos = self.game.step(actions)
            self.agents = [a for a in obs if not (ended.get(a) or cut["__all__"])]
            flags = {a: ended.get(a, False) for a in obs}, dict.fromkeys(obs, cut["__all__"])
            return obs, rewards, *flags, infos

    class Watch(RLlibCallback):
        def __init__(self):
            self.seen = []

        def note(self, hook, episode):
            episode.custom_data["calls"] = episode.custom_data.get("calls", 0) + 1
            self.seen.append(
                {
                    "hook": hook,
                    "calls": episode.custom_data["calls"],
                    "size": (len(episode), episode.env_t, episode.agent_steps()),
                    "flags": (episode.is_terminated, episode.is_truncated, episode.is_done),
                    "return": episode.get_return(),
                    "modules": {agent: episode.module_for(agent) for agent in episode.agent_ids},
                    "own": {a: one.get_return() for a, one in episode.agent_episodes.items()},
                    "stepped": episode.get_agents_that_stepped(),
                    "to act": episode.get_agents_to_act(),
                    "obs": {agent: obs[0] for agent, obs in episode.get_observations(-1).items()},
                    "rewards": episode.get_rewards(),
                    "one agent": episode.get_rewards(agent_ids="a"),
                    "by own steps": episode.get_rewards(slice(-1, None), env_steps=False),
                }
            )

        def on_episode_start(self, *, episode, **kwargs):
            self.note("start", episode)

        def on_episode_step(self, *, episode, **kwargs):
            self.note("step", episode)

        def on_episode_end(self, *, episode, **kwargs):
            self.note("end", episode)

    inside, outside = Watch(), Watch()
    MultiAgentEnvRunner(config=ppo(Game).callbacks(lambda: inside)).sample(num_episodes=1)
    bus.add(RLlibCallbacks(outside))
    ends = []
    bus.add(
        RLlibCallbacks(type("E", (), {"on_episode_end": lambda _, episode: ends.append(episode)}))
    )
    pipeline = PerAgent({"first": Pipeline([]), "rest": Pipeline([])}, policy_of)
    with wrap(Parallel(), bus, pipeline) as env:
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, 0))
    assert [seen["hook"] for seen in inside.seen] == ["start", *["step"] * 6, "end"]
    for ours, theirs in zip(outside.seen, inside.seen, strict=True):
        assert ours == theirs
    (game,) = ends
    assert game.get_rewards([1, -1], return_list=True) == [{"a": 1, "b": 10}, {"a": 1, "c": 100}]
    assert game.get_rewards(2, fill=-1.0) == {"a": 1, "b": -1, "c": -1}
    with pytest.raises(IndexError, match="outside this game of 6 steps"):
        game.get_rewards(6)


def test_a_game_whose_steps_cannot_be_told_apart_is_refused(bus):
    bus.add(ev.EpisodeTracker())
    bus.add(RLlibCallbacks(Speed))
    bus.emit(ev.EnvStep.start(np.zeros((2, 1)), agent_ids=["a", "b"]))
    with pytest.raises(RuntimeError, match="no EnvAction before it"):
        bus.emit(ev.EnvStep(obs=np.zeros((2, 1)), reward=[1, 1], agent_ids=["a", "b"]))


def test_two_callbacks_resume_with_their_own_values_in_any_order(tmp_path):
    class Ones:
        key, value = "ones", 1

        def on_train_result(self, *, metrics_logger, **kwargs):
            metrics_logger.log_value(self.key, self.value, reduce="lifetime_sum")

    class Tens(Ones):
        key, value = "tens", 10

    for classes in ((Ones, Tens), (Tens, Ones)):
        with ev.Bus() as bus:
            for handler in (checkpoint := Checkpoint(tmp_path), *map(RLlibCallbacks, classes)):
                bus.add(handler)
            checkpoint.restore()
            result = bus.emit(ev.TrainResult()).result
    assert result == {"ones": 2, "tens": 20}
