"""Two policies in a game whose agents come and go. Needs the extra `pettingzoo`."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from rlbus.adapters.pettingzoo import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, PerAgent, Pipeline
from rlbus.events import Bus, TrainResult
from rlbus.handlers import Metrics, Trace


class Chase(ParallelEnv):
    """A fox hunts on a ring of eight cells for twenty steps, and every fifth brings a hare.

    A hare earns 1 for each step that it survives, and the fox 5 for each hare that it meets.
    """

    def __init__(self):
        self.metadata = {"name": "chase"}
        self.possible_agents = ["fox", *(f"hare_{number}" for number in range(4))]
        self.views = {"fox": Box(0, 7, (1,)), "hare": Box(0, 7, (2,))}
        self.moves = Discrete(3, start=-1)

    def observation_space(self, agent):
        return self.views[species(agent)]

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.time, self.cells = 0, {"fox": 0, "hare_0": 4}
        self.agents = list(self.cells)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        self.cells = {agent: (self.cells[agent] + actions[agent]) % 8 for agent in self.agents}
        fox, is_over = self.cells["fox"], self.time == 20
        if self.time % 5 == 0 and not is_over:
            self.cells[f"hare_{self.time // 5}"] = (fox + 4) % 8
        caught = {agent: agent != "fox" and cell == fox for agent, cell in self.cells.items()}
        rewards = {agent: float(not caught[agent]) for agent in self.cells}
        rewards["fox"] = 5.0 * sum(caught.values())
        self.agents = [agent for agent in self.cells if not (caught[agent] or is_over)]
        truncations = dict.fromkeys(self.cells, is_over)
        return self.observe(), rewards, caught, truncations, {agent: {} for agent in self.cells}

    def observe(self):
        fox = self.cells["fox"]
        return {
            agent: np.array([fox] if agent == "fox" else [cell, fox], np.float32)
            for agent, cell in self.cells.items()
        }


def species(agent):
    return agent.split("_")[0]


pipeline = PerAgent(
    {"fox": Pipeline([FrameStack(3)]), "hare": Pipeline([MeanStdFilter(), FrameStack(2)])}, species
)
rng = np.random.default_rng(0)

with Bus() as bus:
    bus.add(Metrics())
    bus.add(Trace("runs/pettingzoo_game.jsonl"))
    total = 0.0
    with bus.run("chase"), wrap(Chase(), bus, pipeline) as env:
        for _ in range(25):
            obs, infos = env.reset()
            while env.agents:
                obs, rewards, *_ = env.step({agent: rng.integers(-1, 2) for agent in env.agents})
                total += sum(rewards.values())
        result = bus.emit(TrainResult()).result

print(f"{bus.clock.episodes} games, {bus.clock.steps} steps, {total:g} in rewards")
print(f"game: {result['episode_return_mean']:.2f}")
for policy in ("fox", "hare"):
    print(f"{policy}: {result[f'policy/{policy}/episode_return_mean']:.2f}")
