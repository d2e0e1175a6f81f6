"""A rollout that is one `jax.lax.scan` under `jit`, with metrics, early stopping and a trace.

Nothing of rlbus runs inside the compiled code: `stream.record` takes the rewards and flags
afterwards. A point learns to slide to the origin, by the gradient through the simulator.
"""

import jax
import jax.numpy as jnp

from rlbus.adapters import Stream
from rlbus.events import Bus, TrainResult
from rlbus.handlers import EarlyStop, Metrics, StopAfter, Trace

NUM_ENVS, STEPS, TIME_LIMIT = 1024, 32, 40


def starts(key):
    return jax.random.choice(key, jnp.array([-1.0, -0.5, 0.5, 1.0]), (NUM_ENVS,))


def rollout(gain, state, key):
    def step(state, key):
        position, age = state
        position, age = position - 0.1 * gain * position, age + 1
        terminated = jnp.abs(position) < 0.05
        truncated = (age >= TIME_LIMIT) & ~terminated
        done = terminated | truncated
        state = jnp.where(done, starts(key), position), jnp.where(done, 0, age)
        return state, (-jnp.abs(position), terminated, truncated)

    state, outcome = jax.lax.scan(step, state, jax.random.split(key, STEPS))
    return -outcome[0].mean(), (state, outcome)


@jax.jit
def update(gain, state, key):
    (loss, (state, outcome)), slope = jax.value_and_grad(rollout, has_aux=True)(gain, state, key)
    return gain - 2.0 * slope, state, loss, outcome


key = jax.random.key(0)
gain, state = jnp.float32(0), (starts(key), jnp.zeros(NUM_ENVS, int))

with Bus() as bus:
    bus.add(Metrics())
    bus.add(EarlyStop("episode_return_mean", at_least=-2.5))
    bus.add(StopAfter(iterations=200))
    bus.add(Trace("runs/jax_scan.jsonl", episodes="batched"))
    with bus.run("slide"), Stream(bus, num_envs=NUM_ENVS) as stream:
        while not bus.stop_requested:
            key, subkey = jax.random.split(key)
            gain, state, loss, (rewards, terminated, truncated) = update(gain, state, subkey)
            stream.record(rewards, terminated, truncated)  # each is (STEPS, NUM_ENVS)
            bus.emit(TrainResult(result={"loss": loss, "gain": gain}))

print(f"{bus.clock.episodes} episodes in {bus.clock.steps} steps: {bus.stop_reason}")
