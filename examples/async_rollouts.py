"""Many rollouts at once in asyncio, with a model server that times out and a slow judge.

The model is a table of logits, so that this runs anywhere. It learns from each group's advantages.

python examples/async_rollouts.py
rlbus rollouts runs/async_rollouts --task 3 --best 1 --worst 1
"""

import argparse
import asyncio

import numpy as np

import rlbus

TASKS, GROUP = 9, 16


class Model:
    def __init__(self):
        self.logits = np.zeros((TASKS, 10))
        self.rng = np.random.default_rng(0)

    async def answer(self, task):
        await asyncio.sleep(0)
        if self.rng.random() < 0.03:
            raise TimeoutError("the model server did not answer")
        return int(np.argmax(self.logits[task] + self.rng.gumbel(size=10)))

    def learn(self, task, answers, scores):
        np.add.at(self.logits[task], answers, 0.5 * (scores - scores.mean()))

    def state_dict(self):
        return {"logits": self.logits}

    def load_state_dict(self, state):
        self.logits = state["logits"].copy()


async def judge(task, answer):
    await asyncio.sleep(0.01)
    return None if answer == 0 else float(answer == task + 1)  # it cannot read a zero


async def attempt(bus, model, task):
    version = bus.clock.iterations
    with rlbus.rollout(bus, task=task, group=(version, task), version=version) as r:
        r.messages.append({"role": "user", "content": f"next {task} ="})
        answer = await model.answer(task)
        r.messages.append({"role": "assistant", "content": str(answer)})
        r.tokens += 1
        r.scores["correct"] = await judge(task, answer)
    return answer, r.scores["correct"]


async def practise(bus, model, task):
    attempts = (attempt(bus, model, task) for _ in range(GROUP))
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    scored = [one for one in outcomes if isinstance(one, tuple) and one[1] is not None]
    if scored:
        model.learn(task, *map(np.array, zip(*scored, strict=True)))


async def main(out):
    model = Model()
    handlers = [rlbus.Groups(), rlbus.Transcripts(f"{out}/rollouts.jsonl")]
    with rlbus.run(out, objects={"model": model}, handlers=handlers, steps=2000) as bus:
        while not bus.stop_requested:
            await asyncio.gather(*(practise(bus, model, task) for task in range(TASKS)))
            result = bus.emit(rlbus.TrainResult()).result
            print(f"return {result['episode_return_mean']:.2f}, flat {result['groups/flat']:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/async_rollouts")
    asyncio.run(main(parser.parse_args().out))
