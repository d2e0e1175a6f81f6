"""Act from a saved pipeline, with no bus and no environment.

python examples/quickstart.py && python examples/serve.py
"""

import argparse

from rlbus import Checkpoint, Pipeline

# Cart position and speed, pole angle and speed, as a robot's sensors might send them.
READINGS = [[0.0, 0.0, 0.02, 0.0], [0.0, 0.2, 0.02, -0.3], [0.0, 0.0, -0.05, -0.4]]


def policy(obs):
    """Push towards the side to which the pole leans. The newest frame is the last."""
    return int(obs[-2] + obs[-1] > 0)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("path", nargs="?", help="a CartPole pipeline, or a checkpoint with one")
path = parser.parse_args().path or Checkpoint("runs/cartpole/checkpoints").latest
pipeline = Pipeline.load(path)  # frozen, and it knows its spaces
print(pipeline)

for step, reading in enumerate(READINGS):
    obs = pipeline.observe(reading) if step else pipeline.start(reading)
    print(reading, "-> action", pipeline.act(policy(obs)))
