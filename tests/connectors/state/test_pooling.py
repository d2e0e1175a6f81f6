import copy
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from rlbus import connectors as c
from rlbus.connectors import ConnectorError, Pipeline, synchronize
from rlbus.events import EnvStep
from support.pickled_cases import Drift
from support.steps import assert_same, box, ready, start, step


def assert_pooled(member, rows, tolerance=1e-9):
    rows = np.array(rows, float)
    expected = len(rows), rows.mean(0), rows.var(0, ddof=1)
    assert_same((member.count, member.mean, member.var), expected, tolerance)


@given(
    st.lists(st.lists(st.integers(0, 5), min_size=3, max_size=3), max_size=8), st.integers(0, 99)
)
def test_merged_statistics_equal_pooled_ones(rounds, seed):
    rng = np.random.default_rng(seed)
    local = ready(c.MeanStdFilter(), obs=box(2, 2, dtype=np.float64))
    everyone, seen = [local, local.copy(), local.copy()], []
    for counts in [*rounds, [0, 1, 1]]:
        for pipeline, count in zip(everyone, counts, strict=True):
            batch = rng.normal(1e4 * (seed % 2), 1 + count, (count, 2, 2))
            pipeline(EnvStep.start(batch))
            seen += list(batch)
        synchronize(local, everyone[1:])
    for pipeline in everyone:
        assert_pooled(pipeline[0], seen)


@pytest.mark.slow
def test_a_thousand_rounds_with_idle_workers_late_joiners_nesting_and_agents():
    def make():
        policies = {name: Pipeline([Pipeline([c.MeanStdFilter()])]) for name in "xy"}
        return Pipeline([c.PerAgent(policies, {"a": "x", "b": "y"}), c.NormalizeReward(gamma=0)])

    rng, local = np.random.default_rng(0), make()
    workers, seen, rewards = [make().setup(box(1), Discrete(2))], [], []
    for number in range(1000):
        if number % 250 == 100:
            workers.append(local.copy() if number > 500 else make().setup(box(1), Discrete(2)))
        for worker in workers:
            if rng.random() < 0.5:
                event = step(*rng.normal([1e6, 0], 1), reward=rng.normal(size=2), agent_ids="ab")
                seen.append(event.obs)
                rewards += list(event.reward)
                worker(event)
        synchronize(local, workers)
    for pipeline in (local, *workers):
        assert_pooled(pipeline[0]["x"][0][0], np.array(seen)[:, 0], 1e-7)
        assert_pooled(pipeline[0]["y"][0][0], np.array(seen)[:, 1])
        assert_pooled(pipeline[1], rewards)


def test_a_constant_stays_constant_round_after_round():
    local = ready(c.MeanStdFilter())
    workers = [local.copy(), local.copy()]
    for number in (1, 2, 3, 4):
        for worker in workers:
            worker.start([10.0])
        synchronize(local, workers)
        assert_same((local[0].count, local[0].mean, local[0].var), (2 * number, [10], [0]))


def test_merging_without_a_broadcast_counts_each_sample_once():
    local, worker = ready(c.MeanStdFilter()), ready(c.MeanStdFilter())
    for values in ((1, 2, 3), (4,)):
        worker(start(*values))
        local.merge_statistics([worker.collect_new_statistics()])
    assert_pooled(local[0], [[1], [2], [3], [4]])


def test_setting_statistics_keeps_what_was_not_collected():
    local, worker = ready(c.MeanStdFilter()), ready(c.MeanStdFilter())
    local(start(1, 2))
    worker(start(7))
    worker.set_statistics(local.get_statistics())
    local.merge_statistics([worker.collect_new_statistics()])
    assert_pooled(local[0], [[1], [2], [7]])
    assert_pooled(worker[0], [[1], [2], [7]])


def test_two_filters_behind_a_stateless_member_stay_apart():
    local = ready(c.Flatten(), c.MeanStdFilter(destd=False), c.MeanStdFilter())
    worker = local.copy()
    worker(start(1, 5))
    synchronize(local, [worker])
    assert_pooled(local[1], [[1], [5]])
    assert_pooled(local[2], [[-2], [2]])


def by_state(pipeline, _):
    twin = ready(c.MeanStdFilter())
    twin.load_state_dict(pipeline.state_dict())
    return twin


def by_file(pipeline, path):
    pipeline.save(path)
    return Pipeline.load(path, training=True)


@pytest.mark.parametrize(
    "clone",
    [
        lambda pipeline, _: pipeline.copy(),
        lambda pipeline, _: copy.deepcopy(pipeline),
        lambda pipeline, _: pickle.loads(pickle.dumps(pipeline)),
        by_state,
        by_file,
    ],
)
def test_what_a_worker_was_copied_with_is_not_new(clone, tmp_path):
    local = ready(c.MeanStdFilter())
    local(start(1, 2))
    workers = [clone(local, tmp_path / "p.npz") for _ in range(2)]
    workers[0](start(9))
    synchronize(local, [*workers, workers[0], local.frozen()])
    assert_pooled(local[0], [[1], [2], [9]])


@pytest.mark.parametrize(
    "odd",
    [
        ready(c.MeanStdFilter(clip=5), obs=box(4)),
        ready(c.MeanStdFilter(), c.Flatten(), obs=box(4)),
        ready(c.MeanStdFilter(), obs=box(2, 2)),
    ],
)
def test_a_mismatch_is_refused_before_anything_changes(odd):
    local = ready(c.MeanStdFilter(), obs=box(4))
    worker = local.copy()
    worker.start(np.ones(4))
    with pytest.raises(ConnectorError, match="worker 1"):
        synchronize(local, [worker, odd])
    assert local[0].count == 0
    synchronize(local, [worker])
    assert local[0].count == 1


def test_statistics_of_another_width_are_refused():
    local, worker = ready(c.MeanStdFilter()), ready(c.MeanStdFilter(), obs=box(3))
    worker.start(np.ones(3))
    with pytest.raises(ConnectorError, match="1 values, found 3"):
        local.merge_statistics([worker.collect_new_statistics()])


def test_a_pipeline_in_the_middle_of_a_tree_passes_its_workers_samples_on():
    root, middle, leaf = (ready(c.MeanStdFilter()) for _ in range(3))
    seen = []
    for values in ([1, 2, 4], [8, 16, 32]):
        for pipeline, value in zip((root, middle, leaf), values, strict=True):
            seen.append(pipeline(start(value)).raw_obs[0])
        middle.merge_statistics([leaf.collect_new_statistics()])
        root.merge_statistics([middle.collect_new_statistics()])
        for pipeline in (root, middle, leaf):
            if pipeline is not root:
                pipeline.set_statistics(root.get_statistics())
            assert_pooled(pipeline[0], seen)


def test_two_may_change_roles_but_a_worker_with_workers_is_refused():
    one, other, root = (ready(c.MeanStdFilter()) for _ in range(3))
    for local, worker, values in ((one, other, (1, 2)), (other, one, (4, 8))):
        local(start(values[0])), worker(start(values[1]))
        synchronize(local, [worker])
    assert_pooled(one[0], [[1], [2], [4], [8]])
    with pytest.raises(ConnectorError, match="all the workers to one call"):
        synchronize(root, [other])


def test_what_cannot_be_pooled_is_refused():
    local = ready(Drift())
    worker = local.copy()
    synchronize(local, [worker])
    worker(start(1, 3))
    with pytest.raises(ConnectorError, match=r"Drift learns what cannot be pooled .*'steps'"):
        synchronize(local, [worker])
    local.merge_statistics([worker.collect_new_statistics()])
    assert local[0].stats.count == 2
