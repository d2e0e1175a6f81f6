"""A simulator that is no gymnasium environment, put on the bus with a `Stream`."""

import numpy as np
from gymnasium.spaces import Box

from rlbus.adapters import Stream
from rlbus.connectors import ClipActions, MeanStdFilter, Pipeline
from rlbus.events import Bus, TrainResult
from rlbus.handlers import Metrics, Trace

WALKERS, GOAL = 4, 5.0
rng = np.random.default_rng(0)
pipeline = Pipeline([MeanStdFilter(), ClipActions()])

with Bus() as bus:
    bus.add(Metrics())
    bus.add(Trace("runs/own_loop.jsonl"))
    stream = Stream(bus, pipeline, action_space=Box(-1, 1, (1,)), num_envs=WALKERS)

    with bus.run("walkers"), stream:
        position = np.zeros((WALKERS, 1), np.float32)
        obs = stream.reset(position)
        for _ in range(5):
            for _ in range(100):
                reached = position + stream.act(rng.normal(0.5 - 0.1 * obs, 1.0))
                arrived = reached[:, 0] >= GOAL
                position = np.where(arrived[:, None], np.float32(0), reached)  # those start again
                never = np.zeros(WALKERS, bool)
                obs = stream.step(position, arrived - 0.1, arrived, never, final_obs=reached).obs
            result = bus.emit(TrainResult()).result

length = result["episode_len_mean"]
print(f"{bus.clock.episodes} episodes in {bus.clock.steps} steps, lately {length:.1f} long")
