import gymnasium as gym

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd, TrainResult
from rlbus.handlers import Trace

pipeline = Pipeline([MeanStdFilter(), FrameStack(4)])

with Bus() as bus:
    bus.add(Trace("runs/cartpole.jsonl"))

    @bus.on(EpisodeEnd, priority=10, source="train", every=50)
    def report(event: EpisodeEnd) -> None:
        print(f"step {bus.clock.steps}: return {event.episode.get_return()}")

    with bus.run("random-agent"), wrap(gym.make_vec("CartPole-v1", 8), bus, pipeline) as envs:
        obs, _ = envs.reset(seed=0)
        for _ in range(10):
            for _ in range(100):
                obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
            bus.emit(TrainResult(result={"loss": 0.0}))

pipeline.save("runs/pipeline.npz")
