"""Which Ray the group uses: one that it starts, or a cluster of two nodes on loopback."""

import signal

import pytest

pytest.importorskip("ray")

import ray
from ray.cluster_utils import Cluster

from rlbus.adapters.ray import RunnerGroup
from rlbus.events import EnvRunnersRecreated
from support import ray_parts as parts
from support.ray_parts import Policy, Walk, make_pipeline, walks

pytestmark = pytest.mark.slow


def test_it_starts_a_ray_and_the_last_group_stops_it(bus, monkeypatch):
    def on_sigterm(number, frame):
        bus.request_stop("SIGTERM")

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    before = signal.signal(signal.SIGTERM, on_sigterm)
    options = {"num_runners": 1, "runner_options": {"num_cpus": 0}}
    try:
        assert not ray.is_initialized()
        with (
            RunnerGroup(bus, Walk, Policy, **options) as first,
            RunnerGroup(bus, Walk, Policy, **options) as second,
        ):
            signal.raise_signal(signal.SIGTERM)
            assert bus.stop_reason == "SIGTERM"
            first.close()
            (batch,) = second.sample(5000)
        assert not ray.is_initialized()
        assert batch["obs"]["raw"][:, 0, 0].max() == 7  # the batch outlives Ray's store
    finally:
        signal.signal(signal.SIGTERM, before)
        ray.shutdown()


@pytest.fixture
def cluster():
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
        ray.init(address=cluster.address, include_dashboard=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_two_nodes_and_the_loss_of_one(bus, cluster):
    def node_of(runner):
        return ray.get_runtime_context().get_node_id()

    def add_node():
        return cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)

    node, pipeline, recreated = add_node(), make_pipeline(), []
    bus.subscribe(EnvRunnersRecreated, lambda event: recreated.extend(event.env_runner_indices))
    assert [one["NodeManagerAddress"] for one in ray.nodes()] == ["127.0.0.1"] * 2
    with RunnerGroup(bus, walks, Policy, pipeline, num_runners=2) as group:
        before = group.foreach(node_of)
        assert len(set(before)) == 2
        batches = group.sample(400, weights=1)  # large enough to travel through the stores
        cluster.remove_node(node)
        spare = add_node()
        batches += group.sample(400)
        assert recreated == [before.index(node.node_id)]
        assert group.foreach(node_of)[recreated[0]] == spare.node_id
        assert group.foreach(lambda runner: runner.policy.weights) == [1, 1]
    assert ray.is_initialized()
    assert bus.clock.steps == parts.count_steps(batches)
    parts.check_pooled(pipeline, batches)
