"""Train RLlib's PPO on CartPole with a bus and a pipeline, then serve the pipeline without RLlib.

Needs the extra `rllib`. It writes a trace and the pipeline to runs/rllib_ppo/.
"""

from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig

from rlbus.adapters.rllib import as_connector, bus_callback, bus_of, pipeline_of
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd, TrainResult
from rlbus.handlers import Trace

FOLDER = Path("runs/rllib_ppo").resolve()
STEPS = 4_000


def make_bus() -> Bus:
    """Build one process's bus. With remote runners, each hears only its own episodes."""
    bus = Bus()
    bus.add(Trace(FOLDER / "trace.jsonl"))

    @bus.on(EpisodeEnd, source="train")
    def measure(event: EpisodeEnd) -> None:
        # RLlib's own logger carries values from any runner to the result.
        position = abs(float(event.episode.get_observations(-1)[0]))
        event.metrics_logger.log_value("final_distance", position, reduce="mean")

    @bus.on(TrainResult)
    def report(event: TrainResult) -> None:
        figures = event.result["env_runners"]
        print(
            f"{bus.clock.steps} steps, {bus.clock.episodes} episodes: "
            f"return {figures['episode_return_mean']:.1f}, "
            f"final distance {figures['final_distance']:.2f}"
        )
        if bus.clock.steps >= STEPS:
            bus.request_stop(f"reached {STEPS} steps")

    return bus


def main() -> None:
    pipeline = Pipeline([MeanStdFilter(), FrameStack(2)])
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=4,
            env_to_module_connector=lambda env, spaces, device: as_connector(pipeline),
        )
        .training(train_batch_size_per_learner=1_000, minibatch_size=125, num_epochs=6, lr=3e-3)
        .rl_module(model_config={"fcnet_hiddens": [32]})
        .callbacks(bus_callback(make_bus))
        .debugging(seed=0)
    )
    torch.set_num_threads(1)  # for a network this small, more threads only wait for each other
    ray.init(address="local", include_dashboard=False)
    algo = config.build_algo()
    try:
        while not bus_of(algo).stop_requested:
            algo.train()
        pipeline_of(algo).save(FOLDER / "pipeline.npz")
    finally:
        algo.stop()
        ray.shutdown()

    served = Pipeline.load(FOLDER / "pipeline.npz")
    print("the policy's first observation:", served.start([0.0, 0.1, 0.0, -0.1]).round(2))


if __name__ == "__main__":
    main()
