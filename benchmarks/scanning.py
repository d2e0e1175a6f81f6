"""A JAX scan through `functional`, against a normaliser and a stack that are written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from harness import alternate, rows

from rlbus.adapters.jax import functional
from rlbus.connectors import FrameStack, MeanStdFilter, Pipeline

STEPS, FEATURES, FRAMES = 128, 17, 4


def updated(stats, obs, kept):
    count, mean, squares = stats
    weights = kept[:, None].astype(jnp.float32)
    added = weights.sum()
    batch_mean = (obs * weights).sum(0) / jnp.maximum(added, 1)
    gap, share = batch_mean - mean, added / jnp.maximum(count + added, 1)
    squares += (((obs - batch_mean) * weights) ** 2).sum(0) + gap**2 * count * share
    return count + added, mean + gap * share, squares


def normalized(stats, obs):
    count, mean, squares = stats
    return jnp.clip((obs - mean) / (jnp.sqrt(squares / jnp.maximum(count - 1, 1)) + 1e-6), -10, 10)


def stacked(frames, seen, done):
    return jnp.concatenate([jnp.where(done[:, None], 0, frames[:, FEATURES:]), seen], axis=1)


def same_step(state, row):
    """Gives rlbus's outputs: the slots that go on update the statistics before those that begin."""
    (stats, frames), (obs, _, done) = state, row
    going_on = updated(stats, obs, ~done)
    stats = updated(going_on, obs, done)
    seen = jnp.where(done[:, None], normalized(stats, obs), normalized(going_on, obs))
    frames = stacked(frames, seen, done)
    return (stats, frames), frames


def usual_step(state, row):
    (stats, frames), (obs, _, done) = state, row
    stats = updated(stats, obs, jnp.ones_like(done))
    frames = stacked(frames, normalized(stats, obs), done)
    return (stats, frames), frames


def compare(slots):
    rng = np.random.default_rng(0)
    obs = jnp.float32(rng.normal(3, 2, (STEPS, slots, FEATURES)))
    columns = obs, jnp.ones((STEPS, slots)), jnp.asarray(rng.random((STEPS, slots)) < 0.02)
    pipeline = Pipeline([MeanStdFilter(), FrameStack(FRAMES)])
    fn = functional(pipeline.setup(Box(-np.inf, np.inf, (FEATURES,)), Discrete(2)))

    def our_step(state, row):
        state, seen, _ = fn.step(state, *row)
        return state, seen

    def scanning(step, state):
        scan = jax.jit(lambda state, columns: jax.lax.scan(step, state, columns))
        return lambda: jax.block_until_ready(scan(state, columns))[1]

    blank = (0.0, jnp.zeros(FEATURES), jnp.zeros(FEATURES)), jnp.zeros((slots, FEATURES * FRAMES))
    start, _ = same_step(blank, (obs[0], None, jnp.ones(slots, bool)))
    sides = {
        "rlbus": scanning(our_step, fn.reset(obs[0])[0]),
        "by hand": scanning(same_step, start),
        "by hand, one update": scanning(usual_step, start),
    }
    np.testing.assert_allclose(sides["rlbus"](), sides["by hand"](), atol=1e-4)
    return alternate(sides, rounds=15)


def measure():
    for slots in (16, 256, 1024):
        work = f"Scan {STEPS} steps of {slots:,} slots, filter and {FRAMES} frames"
        yield from rows(work, compare(slots), {"by hand": 1 / 1.2})
