"""A handler with a priority for each hook, and an event class of your own."""

import attrs
import gymnasium as gym

from rlbus.adapters.gymnasium import wrap
from rlbus.events import Bus, EpisodeEnd, EpisodeStep, Event, Priority
from rlbus.handlers import Callback, Trace


@attrs.define(kw_only=True)
class NewRecord(Event):
    """Its hook is `on_new_record`, and a trace calls it `new_record`."""

    episode_return: float


class Records(Callback):
    def __init__(self):
        self.priority = {EpisodeStep: Priority.DEFAULT, EpisodeEnd: 10}
        self.best = float("-inf")

    def on_episode_step(self, event):
        data = event.episode.custom_data
        data["widest_angle"] = max(data.get("widest_angle", 0.0), abs(float(event.raw_obs[2])))

    def on_episode_end(self, event):
        if event.episode.get_return() > self.best:
            self.best = event.episode.get_return()
            self.bus.emit(NewRecord(episode_return=self.best))


class Announcer:
    """Any object with `on_<event>` methods will do."""

    def on_new_record(self, event):
        print("new record:", event.episode_return)


with Bus() as bus:
    bus.add(Announcer())
    bus.add(Records())
    bus.add(Trace("runs/custom_handler.jsonl"))
    with bus.run("records"), wrap(gym.make_vec("CartPole-v1", 4), bus) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(500):
            envs.step(envs.action_space.sample())
    order = bus.describe().split("\nEpisodeEnd\n")[1].split("\nEpisodeAborted")[0]
    print(f"EpisodeEnd goes to\n{order}")
