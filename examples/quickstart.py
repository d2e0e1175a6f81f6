import gymnasium as gym

import rlbus

pipeline = rlbus.Pipeline([rlbus.MeanStdFilter(), rlbus.FrameStack(4)])

with rlbus.run("runs/cartpole", {"seed": 0}, name="random", steps=8000) as bus:
    envs = rlbus.wrap(gym.make_vec("CartPole-v1", 8), bus, pipeline)
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    while not bus.stop_requested:
        for _ in range(100):
            obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
        bus.emit(rlbus.TrainResult(result={"loss": 0.0}))  # your update goes here
