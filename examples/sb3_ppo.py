"""Stable-Baselines3's PPO with a pipeline and the stock handlers. Needs the extra `sb3`."""

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from rlbus.adapters.sb3 import BusCallback, wrap
from rlbus.connectors import MeanStdFilter, Pipeline
from rlbus.events import Bus, Priority, TrainResult
from rlbus.handlers import EarlyStop, Evaluate, Metrics, Trace

torch.set_num_threads(1)
pipeline = Pipeline([MeanStdFilter()])

with Bus() as bus, wrap(make_vec_env("CartPole-v1", 8), bus, pipeline) as envs:
    model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, seed=0, device="cpu")

    def policy(obs):
        return model.predict(obs, deterministic=True)[0]

    bus.add(Metrics())
    bus.add(Evaluate(lambda: gym.make_vec("CartPole-v1", 5), policy, pipeline, episodes=5, seed=0))
    bus.add(EarlyStop("evaluation/episode_return_mean", at_least=300))
    bus.add(Trace("runs/sb3_ppo.jsonl"))

    @bus.on(TrainResult, priority=Priority.LOG)
    def report(event):
        result = event.result
        print(
            f"step {bus.clock.steps}: value loss {result['train/value_loss']:.1f}, "
            f"training return {result['episode_return_mean']:.1f}, "
            f"evaluation return {result['evaluation/episode_return_mean']:.1f}"
        )

    with bus.run("sb3-ppo"):
        model.learn(20_000, callback=BusCallback(bus))
    print(bus.stop_reason or "the target was not reached")

# The model expects normalised observations, so the two files belong together.
model.save("runs/sb3_ppo.zip")
pipeline.save("runs/sb3_ppo.npz")
