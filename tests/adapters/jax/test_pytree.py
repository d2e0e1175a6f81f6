import numpy as np
import pytest

pytest.importorskip("flax")

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from rlbus.adapters.jax import PyTree
from rlbus.checkpoints.format import CheckpointError
from rlbus.events import Bus
from rlbus.handlers import Checkpoint

pytestmark = pytest.mark.slow

ADAM = optax.adam(0.1)


def fresh():
    params = {"w": jnp.asarray(np.ones(3, jnp.bfloat16)), "b": jnp.asarray(np.float32([1]))}
    learner = TrainState.create(apply_fn=jnp.dot, params=params, tx=ADAM)
    return {"learner": learner, "key": jax.random.key(0, impl="rbg"), "scale": 1.0, "none": None}


@jax.jit
def update(tree):
    key, noise = jax.random.split(tree["key"])
    # The scale stays weakly typed, and would otherwise turn bfloat16 into float32.
    grads = jax.tree.map(lambda x: x * tree["scale"], tree["learner"].params)
    grads["b"] += jax.random.bits(noise) % 7
    learner = tree["learner"].apply_gradients(grads=grads)
    return {**tree, "learner": learner, "key": key, "scale": tree["scale"] * 0.9}


def save(folder, tree):
    with Bus() as bus:
        bus.add(checkpoint := Checkpoint(folder, objects={"carry": PyTree(tree)}))
        checkpoint.save()


def bits(tree):
    tree = {**tree, "key": jax.random.key_data(tree["key"])}
    return [(jax.typeof(x), x.committed, np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]


def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path):
    save(tmp_path, saved := update(update(fresh())))
    Checkpoint(tmp_path, objects={"carry": (carry := PyTree(fresh()))}).restore()
    assert jax.tree.structure(carry.tree) == jax.tree.structure(saved)
    assert carry.tree["learner"].step == 2 and bits(carry.tree) == bits(saved)
    assert bits(update(carry.tree)) == bits(update(saved))


def test_an_array_goes_where_the_present_one_is(tmp_path):
    save(tmp_path, jnp.asarray(np.arange(2)))
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("slots",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("slots"))
    carry = PyTree(jax.device_put(np.zeros(2, np.int32), sharding))
    Checkpoint(tmp_path, objects={"carry": carry}).restore()
    assert carry.tree.sharding == sharding and carry.tree.tolist() == [0, 1]


def test_what_has_changed_is_refused_with_its_path(tmp_path):
    zeros = np.zeros(2, np.float32)
    save(tmp_path, {"net": [zeros, zeros], "name": "a"})
    for net, message in [
        ([zeros], r"tree\['net'\]\[1\] was saved, and is gone"),
        ([zeros, {"w": zeros}], r"tree\['net'\]\[1\]\['w'\] was not saved"),
        ([zeros + 1, zeros[:1]], r"\[1\] was saved as float32 of shape \(2,\), .* \(1,\)"),
        ([zeros, 0.0], r"\[1\] was saved as float32 of shape \(2,\), .* \(\)"),
        ([zeros.astype(np.int32), zeros], r"\[0\] was saved as float32 .* now int32"),
    ]:
        carry = PyTree({"net": net, "name": "b"})
        with pytest.raises(CheckpointError, match=message):
            Checkpoint(tmp_path, objects={"carry": carry}).restore()
        np.testing.assert_equal(carry.tree, {"net": net, "name": "b"})
