"""Emitting events by hand, from a simulator that is no gymnasium environment."""

import numpy as np
from gymnasium.spaces import Box

from rlbus.connectors import ClipActions, MeanStdFilter, Pipeline
from rlbus.events import (
    Bus,
    EnvAction,
    EnvironmentCreated,
    EnvStep,
    EpisodeEnd,
    EpisodeTracker,
    TrainResult,
)
from rlbus.handlers import Trace

WALKERS, GOAL = 4, 5.0
rng = np.random.default_rng(0)
lengths = []

with Bus() as bus:
    bus.add(Pipeline([MeanStdFilter(), ClipActions()]))
    bus.add(EpisodeTracker())  # turns the steps into episode events
    bus.add(Trace("runs/own_loop.jsonl"))
    bus.subscribe(EpisodeEnd, lambda event: lengths.append(len(event.episode)))

    with bus.run("walkers"):
        spaces = {"observation_space": Box(-np.inf, np.inf, (1,)), "action_space": Box(-1, 1, (1,))}
        bus.emit(EnvironmentCreated(**spaces, num_envs=WALKERS))  # sets the pipeline up
        position = np.zeros((WALKERS, 1), np.float32)
        obs = bus.emit(EnvStep.start(position)).obs

        for _ in range(5):
            for _ in range(100):
                wish = rng.normal(0.5 - 0.1 * obs, 1.0)
                action = bus.emit(EnvAction(action=wish)).action
                position = position + action
                arrived = position[:, 0] >= GOAL
                step = EnvStep(
                    obs=position, reward=arrived - 0.1, terminated=arrived, action=action
                )
                obs = bus.emit(step).obs.copy()  # a row that ends holds its true last observation

                if arrived.any():  # then the slots that ended start again
                    slots = arrived.nonzero()[0]
                    position = np.where(arrived[:, None], np.float32(0), position)
                    obs[slots] = bus.emit(EnvStep.start(position[slots], slots)).obs
            bus.emit(TrainResult(result={"mean_length": np.mean(lengths)}))

print(
    f"{bus.clock.episodes} episodes in {bus.clock.steps} steps, {np.mean(lengths):.1f} on average"
)
