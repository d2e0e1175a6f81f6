"""PPO on gymnax's CartPole with flax and optax, for four seeds at once.

    python examples/jax_ppo.py [--out runs/jax_ppo] [--steps 150000]

The rollout, the pipeline and the update are one function, under `jit` and `vmap`. Kill it and run
it again, and it goes on from its checkpoint as if nothing had happened. At the end it saves the
first seed's pipeline for serving, and compares the runs.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from rlbus.adapters.jax import PyTree, Seeds, functional
from rlbus.connectors import MeanStdFilter, NormalizeReward, Pipeline
from rlbus.events import Bus, TrainResult
from rlbus.handlers import Checkpoint, StopAfter, StopOnSignal

SEEDS = [0, 1, 2, 3]
SLOTS, STEPS, EPOCHS, MINIBATCHES = 16, 128, 4, 4
CONFIG = {"env": "CartPole-v1", "rate": 2e-3, "gamma": 0.99, "lambda": 0.95, "clip": 0.2}

env, env_params = gymnax.make(CONFIG["env"])
pipeline = Pipeline([MeanStdFilter(), NormalizeReward(CONFIG["gamma"])])
fn = functional(pipeline.setup(env.observation_space(env_params), env.action_space(env_params)))


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, obs):
        small = nn.initializers.normal(0.01)
        logits = nn.Dense(env.num_actions, kernel_init=small)(nn.tanh(nn.Dense(64)(obs)))
        return nn.log_softmax(logits), nn.Dense(1)(nn.tanh(nn.Dense(64)(obs)))[..., 0]


network = ActorCritic()
optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(CONFIG["rate"]))


class Carry(NamedTuple):
    """All that one seed has between two updates."""

    learner: TrainState
    envs: Any
    pipeline: Any
    obs: jax.Array
    key: jax.Array


def begin(seed):
    key, for_envs, for_network = jax.random.split(jax.random.key(seed), 3)
    raw, envs = jax.vmap(env.reset, (0, None))(jax.random.split(for_envs, SLOTS), env_params)
    state, obs = fn.reset(raw)
    params = network.init(for_network, obs)
    learner = TrainState.create(apply_fn=network.apply, params=params, tx=optimizer)
    return Carry(learner, envs, state, obs, key)


def chosen(log_probs, action):
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def step(carry, _):
    key, for_action, for_envs = jax.random.split(carry.key, 3)
    log_probs, value = network.apply(carry.learner.params, carry.obs)
    action = jax.random.categorical(for_action, log_probs)
    state, sent = fn.act(carry.pipeline, action)
    raw, envs, raw_reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
        jax.random.split(for_envs, SLOTS), carry.envs, sent, env_params
    )
    done = terminated | truncated
    outcome = raw, raw_reward, done, info["final_observation"]
    _, next_value = network.apply(carry.learner.params, fn.next_obs(state, *outcome))
    state, obs, reward = fn.step(state, *outcome)
    error = reward + CONFIG["gamma"] * jnp.where(terminated, 0, next_value) - value
    taken = carry.obs, action, chosen(log_probs, action), value
    after = Carry(carry.learner, envs, state, obs, key)
    return after, (taken, error, done, (raw_reward, terminated, truncated))


def advantages_of(errors, done):
    def back(later, row):
        error, ended = row
        advantage = error + CONFIG["gamma"] * CONFIG["lambda"] * jnp.where(ended, 0, later)
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros(SLOTS), (errors, done), reverse=True)[1]


def loss_of(params, obs, action, old_log_prob, old_value, advantage):
    log_probs, value = network.apply(params, obs)
    value_loss = ((value - (old_value + advantage)) ** 2).mean()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
    clipped = ratio.clip(1 - CONFIG["clip"], 1 + CONFIG["clip"])
    policy_loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    return policy_loss + 0.5 * value_loss - 0.01 * entropy, metrics


@jax.jit
@jax.vmap
def update(carry):
    carry, (taken, errors, done, rollout) = jax.lax.scan(step, carry, length=STEPS)
    batch = [
        column.reshape(-1, *column.shape[2:]) for column in (*taken, advantages_of(errors, done))
    ]

    def learn(learner, rows):
        grads, metrics = jax.grad(loss_of, has_aux=True)(learner.params, *(x[rows] for x in batch))
        return learner.apply_gradients(grads=grads), metrics

    key, for_order = jax.random.split(carry.key)
    rows = jnp.tile(jnp.arange(STEPS * SLOTS), (EPOCHS, 1))
    rows = jax.random.permutation(for_order, rows, axis=1, independent=True)
    learner, metrics = jax.lax.scan(learn, carry.learner, rows.reshape(EPOCHS * MINIBATCHES, -1))
    return carry._replace(learner=learner, key=key), rollout, jax.tree.map(jnp.mean, metrics)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/jax_ppo"))
    parser.add_argument("--steps", type=int, default=150_000, help="of each seed")
    args = parser.parse_args()

    carry = PyTree(jax.jit(jax.vmap(begin))(jnp.array(SEEDS)))
    seeds = Seeds(args.out, CONFIG, SEEDS)
    checkpoint = Checkpoint(args.out / "checkpoints", every=10, objects={"carry": carry})
    with Bus() as bus:
        for handler in (seeds, checkpoint, StopAfter(steps=args.steps), StopOnSignal()):
            bus.add(handler)
        checkpoint.restore()
        with bus.run("ppo", CONFIG), seeds:
            while not bus.stop_requested:
                carry.tree, rollout, metrics = update(carry.tree)
                seeds.record(*rollout)
                seeds.log(metrics)
                bus.clock.advance(steps=STEPS * SLOTS)
                bus.emit(TrainResult())  # on which the checkpoint and the limit act

    fn.write_back(jax.tree.map(lambda leaf: leaf[0], carry.tree.pipeline))
    pipeline.save(args.out / "pipeline.npz")
    subprocess.run([sys.executable, "-m", "rlbus.cli", "compare", args.out], check=True)


if __name__ == "__main__":
    main()
