"""What each of two ranks does for the tests of `Distributed`: python ranks.py RANK FOLDER.

One pair of processes plays every scene in turn, as starting them is the slow part.
"""

import datetime
import os
import pickle
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from rlbus.adapters.gymnasium import wrap
from rlbus.adapters.torch.distributed import Distributed
from rlbus.connectors import MeanStdFilter, Pipeline
from rlbus.events import Bus, TrainResult, rollout
from rlbus.handlers import Checkpoint, Evaluate, Groups, Metrics, StopAfter, Trace, Transcripts
from support.rollouts import figures, play
from support.runs import Holder


class Ledger(gym.Env):
    """Episodes of `length` steps that pay `pay` each. It keeps all that it has given."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, pay):
        self.length, self.pay = length, pay
        self.rng = np.random.default_rng([length, int(pay)])
        self.given, self.returns, self.steps = [], [], 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.t == self.length:
            self.returns.append(self.pay * self.length)
        return self._observe(), self.pay, self.t == self.length, False, {}

    def _observe(self):
        self.given.append(self.rng.normal(self.pay, 3, 2))
        return self.given[-1].copy()


class Loop:
    """Rank 0 has two environments with short episodes, and rank 1 three with long ones."""

    def __init__(self, bus, rank, pipeline):
        self.bus, self.pipeline, self.results = bus, pipeline, []
        self.ledgers = [Ledger(3 + 4 * rank, 1.0 + n + 10 * rank) for n in range(2 + rank)]
        makers = [lambda one=one: one for one in self.ledgers]
        self.envs = wrap(gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep"), bus, pipeline)
        self.envs.reset()

    def sample(self, steps=10):
        for _ in range(steps):
            self.envs.step(np.zeros(len(self.ledgers), int))

    def report(self):
        self.results.append(self.bus.emit(TrainResult()).result)

    def outcome(self):
        return {
            "results": self.results,
            "clock": (self.bus.clock.steps, self.bus.clock.episodes, self.bus.clock.iterations),
            "statistics": (self.pipeline[0].count, self.pipeline[0].mean, self.pipeline[0].var),
            "stop": self.bus.stop_reason,
            "given": [obs for one in self.ledgers for obs in one.given],
            "returns": [value for one in self.ledgers for value in one.returns],
            "steps": sum(one.steps for one in self.ledgers),
        }


def train(rank, bus):
    torch.manual_seed(10 + rank)
    pipeline, metrics, model = Pipeline([MeanStdFilter()]), Metrics(1000), torch.nn.Linear(2, 1)
    bus.add(Trace(f"trace-{rank}.jsonl"))
    bus.add(Checkpoint(f"saved-{rank}", objects={"model": model}, random_state=True))
    bus.add(Distributed())
    bus.add(metrics)
    bus.add(Evaluate(lambda: Ledger(2, 5.0 + rank), lambda obs: 0, pipeline, episodes=1))
    stops_seen = []
    with bus.run("train"):
        loop = Loop(bus, rank, pipeline)
        while not bus.stop_requested:
            loop.sample()
            if rank == 1 and len(loop.results) == 2:
                bus.request_stop("rank 1 has had enough")
            stops_seen.append(bus.stop_requested)
            for _ in range(1 + 2 * rank):
                metrics.log_value("loss", 4.0 * rank)
                metrics.log_value("updates", 1, "lifetime_sum")
            loop.report()
        loop.sample(1)
    own = {"weight": model.weight.tolist(), "draw": torch.rand(1).item()}
    return {**loop.outcome(), "stops seen": stops_seen, **own}


def resume(rank, bus, folder="saved-0"):
    pipeline, metrics, model = Pipeline([MeanStdFilter()]), Metrics(1000), torch.nn.Linear(2, 1)
    checkpoint = Checkpoint("resumed", every=100, objects={"model": model})
    for handler in (Distributed(), metrics, checkpoint):
        bus.add(handler)
    torch.manual_seed(rank)
    path = checkpoint.restore(folder)
    restored = {"steps then": bus.clock.steps, "draw": torch.rand(1).item(), "path": str(path)}
    loop = Loop(bus, rank, pipeline)
    loop.sample()
    metrics.log_value("updates", 1, "lifetime_sum")
    loop.report()
    return {**loop.outcome(), **restored, "weight": model.weight.tolist()}


def resume_on_two_disks(rank, bus):
    """The one path names another folder in each process, and rank 1's is empty."""
    home = Path.cwd()
    if rank == 1:
        (home / "elsewhere").mkdir()
        os.chdir("elsewhere")
    try:
        return resume(rank, bus, "/proc/self/cwd/saved-0")
    finally:
        os.chdir(home)


def stop_at_once(rank, bus):
    checkpoint = Checkpoint("saved-0", objects={"model": torch.nn.Linear(2, 1)}, random_state=True)
    for handler in (Distributed(), Metrics(1000), checkpoint, StopAfter(steps=10)):
        bus.add(handler)
    checkpoint.restore()
    with bus.run("over"):
        return bus.stop_requested


def start_from_a_file(rank, bus):
    pipeline = Pipeline([MeanStdFilter()]).setup(Ledger.observation_space, Ledger.action_space)
    for value in (1.0, 2.0, 6.0):
        pipeline.start([value, -value])
    pipeline.save(f"pipeline-{rank}.npz")
    bus.add(Distributed())
    loop = Loop(bus, rank, Pipeline.load(f"pipeline-{rank}.npz", training=True))
    for _ in range(2):
        loop.sample()
        loop.report()
    return loop.outcome()


def fill_a_small_window(rank, bus):
    bus.add(Distributed())
    bus.add(Metrics(window=10))
    if rank == 0:
        bus.add(Trace("window.jsonl", episodes="batched"))
    loop = Loop(bus, rank, Pipeline([MeanStdFilter()]))
    loop.sample(42)
    loop.report()
    return loop.outcome()


def roll_out(rank, bus):
    """Rank 1 holds the group open over the first result, and fails after the last."""

    class Meanwhile(Groups):
        def take_share(self):
            bus.clock.advance(steps=1000)  # as another thread may, once the clock has been read
            return super().take_share()

    for handler in (Distributed(), Metrics(window=2), Meanwhile(), Transcripts("rollouts.jsonl")):
        bus.add(handler)
    with bus.run("agents"):
        with rollout(bus, group="shared") if rank else nullcontext():
            with rollout(bus):
                play(bus, *range(10 * rank, 10 * rank + 5), group="shared")
            first = figures(bus)
        second = figures(bus), bus.clock.steps
        play(bus, *[0] * rank, error=OSError())
    return first, *second, bus.clock.restored


def gather(rank, bus):
    bus.add(Distributed())
    return bus.ranks.gather({"rank": rank}), bus.ranks.gather(10 + rank, everywhere=False)


def sharded_learner(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Sequential(*[torch.nn.Linear(300, 300) for _ in "ab"]))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    mixed = Holder({"common": np.ones(200_000), "own": np.full(1000, -1.0)})
    return {"model": model, "optimizer": optimizer, "mixed": mixed}


def update(objects):
    objects["optimizer"].zero_grad()
    objects["model"](torch.randn(4, 300)).pow(2).mean().backward()
    objects["optimizer"].step()
    return objects["model"].module[1].weight.tolist()[0][:5]


def train_sharded(rank, bus):
    """Rank 1 alone asks for the first save. Its own object has turned NaN by the second."""
    objects, handler = sharded_learner(rank), Holder(f"of rank {rank}")
    objects["mixed"].state["value"]["own"][:] = rank
    for one in (Distributed(), handler, saver := Checkpoint("sharded", every=99, objects=objects)):
        bus.add(one)
    torch.manual_seed(rank)
    update(objects)
    if rank == 1:
        saver.request_save()
    bus.emit(TrainResult())
    weights = update(objects)
    objects["mixed"].state["value"]["own"][0] = np.nan if rank else 0
    return weights, saver.save()


def resume_sharded(rank, bus):
    checkpoint = Checkpoint("sharded", objects=(objects := sharded_learner(rank)))
    bus.add(Distributed())
    bus.add(checkpoint)
    checkpoint.restore()
    bus.add(handler := Holder())
    mixed = objects["mixed"].state["value"]
    return update(objects), set(mixed["own"]), mixed["common"].sum(), handler.state["value"]


def refuse_a_restore(rank, bus):
    checkpoint = Checkpoint("saved-0", objects={"model": torch.nn.Linear(2 + rank, 1)})
    for handler in (Distributed(), Metrics(1000), checkpoint):
        bus.add(handler)
    checkpoint.restore()


def fall_out_of_step(rank, bus):
    bus.add(Distributed())
    with bus.run("uneven"):
        for _ in range(1 + rank):
            bus.emit(TrainResult())


def fail_and_live_on(rank, bus):
    bus.add(Distributed(timeout=600))
    try:
        with bus.run("failing"):
            if rank == 1:
                raise OSError("the simulator is gone")
            bus.emit(TrainResult())
    finally:
        dist.barrier()  # rank 1 and its bus are still there when rank 0 gets its error


def fall_silent(rank, bus):
    bus.add(Distributed(timeout=3))
    try:
        if rank == 0:
            bus.emit(TrainResult())
    finally:
        dist.barrier()


def get_killed(rank, bus):
    bus.add(Distributed(timeout=600))
    with bus.run("doomed"):
        bus.emit(TrainResult())
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        bus.emit(TrainResult())


SCENES = [
    train,
    resume,
    *[resume_on_two_disks] * (sys.platform == "linux"),
    stop_at_once,
    start_from_a_file,
    fill_a_small_window,
    roll_out,
    gather,
    train_sharded,
    resume_sharded,
    refuse_a_restore,
    fall_out_of_step,
    fail_and_live_on,
    fall_silent,
    get_killed,
]


def main(rank, folder):
    os.chdir(folder)
    dist.init_process_group(
        "gloo",
        f"file://{folder}/rendezvous",
        datetime.timedelta(seconds=120),
        world_size=2,
        rank=rank,
    )
    for scene in SCENES:
        dist.barrier()
        try:
            with Bus() as bus:
                outcome = scene(rank, bus)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        Path(f"{scene.__name__}-{rank}.pickle").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
