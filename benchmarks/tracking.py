"""What episode tracking and normalising add to a step of a simulator."""

import io
import itertools
import tempfile
from contextlib import redirect_stderr
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from harness import alternate, rows
from rsl_rl.modules import EmpiricalNormalization
from rsl_rl.utils.logger import Logger

import rlbus
from rlbus.adapters import Stream
from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import MeanStdFilter, Pipeline
from rlbus.events import Bus, EpisodeEnd
from rlbus.handlers import Checkpoint, Metrics, Trace


def stepper(envs, actions):
    envs.reset(seed=0)
    supply = itertools.cycle(actions)
    return lambda: envs.step(next(supply))


def added_cost(slots, calls, *handlers):
    """A random policy's episodes last about 22 steps, so some end on most steps."""
    actions = list(np.random.default_rng(0).integers(0, 2, (257, slots)))
    bare, ours, theirs = (gym.make_vec("CartPole-v1", slots) for _ in range(3))
    with Bus() as bus:
        returns = []
        for handler in handlers:
            bus.add(handler)
        if not handlers:
            bus.subscribe(EpisodeEnd, lambda event: returns.append(event.episode.get_return()))
        recorder = RecordEpisodeStatistics(theirs, buffer_length=10**7)
        sides = {
            "rlbus": stepper(wrap(ours, bus, Pipeline([MeanStdFilter()])), actions),
            "gymnasium": stepper(NormalizeObservation(recorder), actions),
            "bare": stepper(bare, actions),
        }
        for _ in range(100):
            mine, other, _ = (step()[0] for step in sides.values())
        np.testing.assert_allclose(mine, other.clip(-10, 10), atol=0.01)  # gymnasium does not clip
        times = alternate(sides, calls, rounds=101)  # a difference of two times is noisy
    assert bus.clock.episodes == len(recorder.return_queue)
    assert returns == ([] if handlers else list(recorder.return_queue))
    base = times.pop("bare")
    return {name: np.subtract(total, base).tolist() for name, total in times.items()}


def on_tensors(slots=4096, width=64):
    """Episodes last 200 steps on average, so about 20 end on each step."""
    torch.manual_seed(0)
    batches = [
        (torch.randn(slots, width) * 2 + 3, torch.rand(slots), torch.rand(slots) < 0.005)
        for _ in range(16)
    ]
    mine, other, never = itertools.cycle(batches), itertools.cycle(batches), torch.zeros(slots) > 0
    bus, metrics = Bus(), Metrics()
    bus.add(metrics)
    stream = Stream(bus, Pipeline([MeanStdFilter()], keep_tensors=True), num_envs=slots)
    stream.reset(batches[-1][0])
    normalizer = EmpiricalNormalization(width, eps=1e-6)
    logger = Logger(None, {"algorithm": {"rnd_cfg": None}}, {}, slots, False, 1, 0, "cpu")
    logger.writer = SimpleNamespace()  # it keeps the episodes' sums only if it has one

    steps = itertools.count(1)

    def ours():
        obs, reward, done = next(mine)
        return stream.step(obs, reward, done, never).obs

    def theirs():
        obs, reward, done = next(other)
        normalizer.update(obs)
        logger.process_env_step(done, {}, {"reward": reward})
        if next(steps) % 24 == 0:  # as its `log` does, once an iteration
            logger._flush_pending_sums()
        return normalizer(obs)

    for _ in range(48):
        outputs = ours(), theirs()
    np.testing.assert_allclose(*outputs, atol=0.02)
    best = max(logger.step_buffers["reward"])
    np.testing.assert_allclose(metrics.peek("episode_return_max"), best, 0.1)
    return alternate({"rlbus": ours, "rsl_rl": theirs})


def old_episodes(folder, slots=4096, age=900):
    """Time a checkpoint of `rlbus.run`, and 100 steps of CartPoles whose episodes never end."""
    envs = gym.make_vec("CartPole-v1", slots, max_episode_steps=10**9)
    envs.unwrapped.x_threshold = envs.unwrapped.theta_threshold_radians = np.inf
    actions = np.random.default_rng(0).integers(0, 2, (257, slots))
    with redirect_stderr(io.StringIO()), rlbus.run(folder) as bus:
        checkpoint = next(one for one in bus.handlers if isinstance(one, Checkpoint))
        step = stepper(wrap(envs, bus, Pipeline([MeanStdFilter()])), actions)

        def steps(count=100):
            for _ in range(count):
                step()

        steps(age)
        times = alternate({"rlbus": checkpoint.save, "100 steps": steps}, calls=1, rounds=7)
    assert bus.clock.episodes == 0
    return times


def measure():
    with tempfile.TemporaryDirectory() as folder:
        few, batched, many = (Path(folder, f"{name}.jsonl") for name in ("few", "batched", "many"))
        for slots, work, share, handlers in (
            (16, "EpisodeEnd heard", 0.5, ()),
            (16, "Metrics", None, (Metrics(),)),
            (16, "Metrics and Trace", 1, (Metrics(), Trace(few))),
            (
                16,
                "Metrics and a batched Trace",
                None,
                (Metrics(), Trace(batched, episodes="batched")),
            ),
            (4096, "EpisodeEnd heard", None, ()),
            (4096, "Metrics", 0.6, (Metrics(),)),
            (4096, "Metrics and Trace", 1, (Metrics(), Trace(many))),
        ):
            samples = added_cost(slots, 100 if slots == 16 else 20, *handlers)
            targets = {"gymnasium": share and 1 / share}
            yield from rows(f"Added to {slots} CartPoles, {work}", samples, targets)
        samples = old_episodes(Path(folder, "run"))
        yield from rows("Checkpoint, 4096 episodes 900 steps old", samples, {"100 steps": 1})
    yield from rows("Stream, filter and Metrics, 4096 x 64 tensors", on_tensors(), {"rsl_rl": 1.5})
