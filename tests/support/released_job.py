"""A job with every stateful stock handler. Version 0.1 ran it for `formats/checkpoints-0.1`."""

import json

from rlbus.adapters.gymnasium import wrap
from rlbus.connectors import FrameStack, MeanStdFilter, NormalizeReward, Pipeline
from rlbus.events import Bus, EpisodeStart
from rlbus.handlers import Background, Checkpoint, EarlyStop, Metrics
from support.runs import corridors, end_episode, result


class Counter:
    count = 0

    def on_train_result(self, event):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def tag(event):
    event.episode.custom_data["slot"] = event.env_index


def job(directory, iterations, start=None):
    """Return what each iteration gave, going on from the checkpoint `start` if there is one."""
    raw, seen = corridors(4, 7), []

    def save(folder):
        (folder / "steps.json").write_text(json.dumps(3 * bus.clock.iterations))

    def load(folder):
        raw.reset()
        for _ in range(json.loads((folder / "steps.json").read_text())):
            raw.step([0, 0])

    with Bus() as bus:
        checkpoint = Checkpoint(directory, best="x", keep=None, save=save, load=load)
        metrics, games, counter = Metrics(3), Metrics(source="games"), Counter()
        stops = EarlyStop("x", patience=9), EarlyStop("x", patience=9, mode="min")
        for handler in (checkpoint, metrics, games, *stops, late := Background(counter)):
            bus.add(handler)
        bus.subscribe(EpisodeStart, tag)
        pipeline = Pipeline([MeanStdFilter(), FrameStack(2), NormalizeReward()])
        with bus.run("job"), wrap(raw, bus, pipeline) as envs:
            if start is None:
                envs.reset()
            else:
                checkpoint.restore(start, slots=True)
            while (done := bus.clock.iterations) < iterations:
                steps = [envs.step([0, 0])[:2] for _ in range(3)]
                metrics.log_value("smooth", done, window=4)
                metrics.log_value("ever", done, reduce="lifetime_sum")
                end_episode(bus, done, agent="a", policy="p", source="games")
                figures = result(bus, x=done % 2 - done / 8)
                del figures["steps_per_second"]
                late.drain()
                seen.append(
                    {
                        "steps": [[obs.tolist(), reward.tolist()] for obs, reward in steps],
                        "result": figures,
                        "games": games.peek(),
                        "stops": [[stop.best, stop.waited] for stop in stops],
                        "counts": [counter.count, bus.clock.steps, bus.clock.episodes],
                    }
                )
    return seen
