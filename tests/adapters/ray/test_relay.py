"""The runner's and the driver's own code, joined in one process by Ray's pickler."""

import copy
import pickle
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("ray")

from rlbus.adapters.gymnasium import wrap
from rlbus.adapters.ray.edits import apply_edits, edits_since
from rlbus.adapters.ray.inbox import Inbox
from rlbus.adapters.ray.messages import Failure, Order, heard_by, key_of, pack
from rlbus.adapters.ray.outbox import STEP_EVENTS
from rlbus.adapters.ray.runner import Recipe, RunnerActor
from rlbus.connectors import ClipReward, FrameStack, Pipeline, PolicyOutput, StateBuffer
from rlbus.events import (
    Bus,
    EnvAction,
    EnvReset,
    EnvStep,
    EpisodeAborted,
    EpisodeCreated,
    EpisodeEnd,
    EpisodeEvent,
    EpisodesEnded,
    EpisodeStart,
    EpisodeStep,
    Event,
)
from rlbus.handlers import Metrics, Trace
from support.ray_parts import Annotate, Milestone, Policy, Walk, walks

pytestmark = pytest.mark.slow

EPISODES = (EpisodeCreated, EpisodeStart, EpisodeEnd, EpisodeAborted)
ENVS = {
    "next-step": lambda: walks(mode="NextStep"),
    "same-step": lambda: walks(mode="SameStep"),
    "disabled": lambda: walks(mode="Disabled"),
    "single": Walk,
    "single-autoreset": lambda: gym.wrappers.Autoreset(Walk()),
}


class Link:
    def __init__(self, bus, env, policy=Policy, pipeline=None, handlers=list, history=1):
        parts = {"make_env": env, "make_policy": policy, "make_handlers": handlers}
        parts = {name: pack(part, name) for name, part in {**parts, "pipeline": pipeline}.items()}
        self.training = [True] * len(pipeline or ())
        self.worker = RunnerActor()
        self.sizes = []
        found = self.worker.start(Recipe(parts, 0, history), 0, 0, self.order(()), None, ())
        assert not isinstance(found, Failure), found.text
        self.inbox = Inbox(bus, None, [found.slots], history)

    def order(self, heard):
        return Order({}, self.training, frozenset(map(key_of, heard)))

    def sample(self, steps, heard=()):
        reply = self.worker.sample(self.order(heard), None, steps)
        if isinstance(reply, Failure):
            raise reply.as_error(0)
        self.sizes.append(sum(map(len, reply.notes)))
        self.inbox.deliver({0: pickle.loads(pack(reply, "reply"))})
        self.inbox.held.raise_first()
        return reply.batch

    def apply(self, fn):
        return pickle.loads(self.worker.apply(self.order(()), pack(fn, "fn")))


@pytest.fixture(autouse=True)
def keep_global_random_state():
    state = np.random.get_state()
    yield
    np.random.set_state(state)


@pytest.mark.parametrize("kind", ENVS)
def test_batches_hold_true_transitions(bus, kind):
    link = Link(bus, ENVS[kind])
    batches = [link.sample(steps) for steps in (1, 17, 22)]
    slots = 1 if kind.startswith("single") else 3
    for batch, steps in zip(batches, (1, 17, 22), strict=True):
        real = ~batch["first"]
        assert real.shape == (steps, slots)
        t, length, _ = batch["obs"]["raw"][real].T
        np.testing.assert_array_equal(batch["next_obs"]["raw"][real][:, :2].T, [t + 1, length])
        np.testing.assert_array_equal(batch["actions"][real], t % 3)
        np.testing.assert_array_equal(batch["rewards"][real], t + 1 + t % 3 / 4)
        ends = t + 1 == length
        np.testing.assert_array_equal(batch["terminated"][real], ends & (length % 2 == 1))
        np.testing.assert_array_equal(batch["truncated"][real], ends & (length % 2 == 0))
        assert not batch["rewards"][~real].any()
    first = np.concatenate([batch["first"] for batch in batches])
    done = np.concatenate([batch["terminated"] | batch["truncated"] for batch in batches])
    obs, following = (np.concatenate([b[k]["raw"] for b in batches]) for k in ("obs", "next_obs"))
    np.testing.assert_array_equal(first[1:], done[:-1] & (kind == "next-step"))
    np.testing.assert_array_equal(obs[1:][~done[:-1]], following[:-1][~done[:-1]])
    assert (bus.clock.steps, bus.clock.episodes) == ((~first).sum(), done.sum())
    assert done.sum() > 3


@pytest.mark.parametrize("kind", ENVS)
def test_the_last_observation_goes_through_the_pipeline(bus, kind):
    def policy():
        return lambda obs: np.zeros(obs["raw"].shape[:-1], int)

    pipeline = Pipeline([FrameStack(2), ClipReward(sign=True)])
    batch = Link(bus, ENVS[kind], policy, pipeline).sample(30)
    ended = batch["next_obs"]["raw"][batch["terminated"] | batch["truncated"]]
    assert len(ended) > 2
    np.testing.assert_array_equal(ended[:, [0, 3]].T, [ended[:, 4] - 1, ended[:, 4]])
    np.testing.assert_array_equal(batch["rewards"], ~batch["first"])


@pytest.mark.parametrize("kind", ENVS)
def test_extras_become_columns_and_reach_the_pipeline(bus, kind):
    class Recurrent:
        def __call__(self, obs):
            state = obs["state"] + 1
            extras = {"state": state, "log_prob": -obs["obs"]["raw"][..., 2]}
            return PolicyOutput(np.zeros(state.shape[:-1], int), extras)

        def value(self, obs):
            return obs["obs"]["raw"][:, 2] * 2

    batch = Link(bus, ENVS[kind], Recurrent, Pipeline([StateBuffer(np.zeros(2))])).sample(25)
    raw, real = batch["obs"]["obs"]["raw"], ~batch["first"]
    np.testing.assert_array_equal(batch["state"][real][:, 1], raw[real][:, 0] + 1)
    np.testing.assert_array_equal(batch["log_prob"], -raw[..., 2])
    np.testing.assert_array_equal(batch["values"], raw[..., 2] * 2)
    np.testing.assert_array_equal(batch["next_values"], batch["next_obs"]["obs"]["raw"][..., 2] * 2)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (lambda t: {"rewards": np.zeros(3)}, "would replace"),
        (lambda t: {"state": np.zeros(8)}, "'state' must have a row for each of 3 slots"),
        (lambda t: {"late": np.zeros(3)} if t else {}, r"\['late'\] at step 1"),
    ],
)
def test_extras_that_do_not_fit_are_refused(bus, extras, message):
    def policy():
        return lambda obs: PolicyOutput(np.zeros(3, int), extras(obs["raw"][0, 0]))

    with pytest.raises(RuntimeError, match=message):
        Link(bus, walks, policy).sample(2)
    assert bus.clock.steps == 0


@pytest.mark.parametrize("vector", [False, True])
def test_text_observations_are_time_major(bus, vector):
    class Words(gym.Env):
        observation_space, action_space = gym.spaces.Text(9), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.word = "a"
            return self.word, {}

        def step(self, action):
            self.word += "b"
            return self.word, 0.0, False, False, {}

    env = (lambda: gym.vector.SyncVectorEnv([Words] * 2)) if vector else Words
    batch = Link(bus, env, lambda: lambda obs: [0, 1] if vector else 0).sample(3)
    assert batch["obs"].tolist() == [[word] * (1 + vector) for word in ("a", "ab", "abb")]


def watch(bus, history):
    """Keep what a handler can see of each event, at the time that it hears it."""
    seen, episodes = [], {}

    @bus.on(Event, priority=-1, exclude=Milestone)
    def look(event):
        if isinstance(event, EnvStep):
            slots = range(len(event.first)) if event.slots is None else event.slots
            seen.append((list(slots), event.obs, event.reward, event.info_for(0), bus.clock.steps))
        elif isinstance(event, EnvReset | EnvAction):
            seen.append(type(event).__name__)
        elif isinstance(event, EpisodeEvent):
            episode = event.episode
            assert episodes.setdefault(episode.id_, episode) is episode
            held = slice(None if history is None else max(len(episode) - history, 0), None)
            seen.append(
                {
                    "event": (type(event).__name__, event.env_index, getattr(event, "obs", None)),
                    "episode": list(episodes).index(episode.id_),
                    "totals": (len(episode), episode.get_return(), episode.get_rewards()),
                    "ends": (episode.is_terminated, episode.is_truncated),
                    "held": (episode.get_observations(held), episode.get_infos(held)),
                    "actions": episode.get_actions(held),
                    "custom_data": copy.deepcopy(episode.custom_data),
                    "clock": (bus.clock.steps, bus.clock.episodes),
                }
            )

    return seen


@pytest.mark.parametrize("history", [0, 1, 3, None])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("with_steps", [False, True])
def test_the_driver_sees_what_one_process_would(bus, history, mode, with_steps):
    heard = (*EPISODES, EpisodeStep, EnvStep, EnvAction, EnvReset) if with_steps else EPISODES
    link = Link(bus, lambda: walks(mode=mode), handlers=Annotate, history=history)
    relayed = watch(bus, history)
    for steps in (4, 1, 25):
        link.sample(steps, heard)
    link.inbox.abort(0)

    with Bus() as local:
        local.add(Annotate())
        expected, policy = watch(local, history), Policy()
        with wrap(walks(mode=mode), local, history=history) as envs:
            obs, _ = envs.reset(seed=link.apply(lambda runner: runner.seed))
            for _ in range(30):
                obs = envs.step(policy(obs))[0]
    if not with_steps:
        expected = [e for e in expected if isinstance(e, dict) and e["event"][0] != "EpisodeStep"]
    assert len(expected) > 30
    np.testing.assert_equal(relayed, expected)


def test_both_ends_write_to_custom_data(bus):
    ended = []
    bus.subscribe(EpisodeEnd, lambda event: ended.append(event.episode))

    @bus.on(EpisodeStart)
    def mark(event):
        event.episode.custom_data["driver"] = 1
        event.episode.custom_data["nested"]["driver"] = 2

    link = Link(bus, Walk, handlers=Annotate)
    for _ in range(10):
        link.sample(3, EPISODES)
    assert len(ended) > 2
    for episode in ended:
        assert episode.custom_data == {
            "driver": 1,
            "nested": {"driver": 2, "total": episode.get_return()},
            "seen": list(range(1, len(episode) + 1)),
        }


def test_a_snapshot_stays_while_the_episode_goes_on(bus):
    started = []
    bus.subscribe(EpisodeStart, lambda event: started.append(event.episode))
    link = Link(bus, lambda: Walk((50, 51)))
    link.sample(2, [EpisodeStart])
    snapshot = started[0].snapshot()
    link.sample(3, [EpisodeStart])
    assert (snapshot.get_rewards(), len(started[0])) == ([1.0, 2.25], 5)
    with pytest.raises(IndexError, match="give RunnerGroup a larger history"):
        started[0].get_observations(0)


def test_a_handler_that_joins_midway_gets_whole_episodes(bus):
    link, ended = Link(bus, lambda: Walk((6, 7)), handlers=Annotate), []
    link.sample(4)
    bus.subscribe(EpisodeEnd, lambda event: ended.append(event.episode))
    link.sample(2, [EpisodeEnd])
    assert ended[0].get_rewards() == [1, 2.25, 3.5, 4, 5.25, 6.5]
    assert ended[0].custom_data["seen"] == [1, 2, 3, 4, 5, 6]


def test_an_episode_whose_end_went_unheard_is_not_aborted(bus):
    aborted = []
    bus.subscribe(EpisodeAborted, lambda event: aborted.append(len(event.episode)))
    link = Link(bus, lambda: Walk((4, 5)))
    for _ in range(3):
        link.sample(3, [EpisodeAborted])
    link.inbox.abort(0)
    assert aborted == [1]


def test_only_what_is_heard_is_sent(bus):
    link = Link(bus, walks, handlers=Annotate)
    for heard in ((), [EpisodeEnd], EPISODES, (*EPISODES, EpisodeStep)):
        link.sample(50, heard)
    assert link.sizes[0] == 0
    assert link.sizes == sorted(set(link.sizes))


@pytest.mark.parametrize("history", [1, None])
def test_bytes_sent_are_linear_in_an_episodes_length(bus, history):
    link = Link(bus, lambda: Walk((9000, 9001)), handlers=Annotate, history=history)
    for _ in range(8):
        link.sample(100, [EpisodeStep])
    assert link.sizes[-1] < 1.05 * link.sizes[1]


def test_what_cannot_be_sent_back_is_named(bus):
    class Locker:
        def on_episode_start(self, event):
            event.episode.custom_data["tools"] = {"lock": threading.Lock()}

    with pytest.raises(RuntimeError, match=r"custom_data\['tools'\]\['lock'\] cannot be sent"):
        Link(bus, Walk, handlers=Locker).sample(20, [EpisodeEnd])


def test_an_info_that_cannot_be_sent_is_reported(bus):
    class Guarded(Walk):
        def reset(self, **options):
            return super().reset(**options)[0], {"lock": threading.Lock()}

    with pytest.raises(RuntimeError, match=r"in EpisodeStart, such as an info .*_thread.lock"):
        Link(bus, Guarded).sample(1, [EpisodeStart])


def test_steps_taken_between_rounds_are_followed(bus):
    link = Link(bus, lambda: Walk((50, 51)))
    link.sample(2)
    link.apply(lambda runner: runner.env.step(0))
    assert link.sample(1)["obs"]["raw"][0, 0, 0] == 3
    assert bus.clock.steps == 4


CHANGES = {
    "append": lambda data, n: data["list"].append(n),
    "grow": lambda data, n: data["list"].extend(range(40)),
    "array": lambda data, n: data["list"].append(np.full(2, n)),
    "replace": lambda data, n: data["list"].__setitem__(slice(n, n + 1), [np.full(2, -n)]),
    "shrink": lambda data, n: data["list"].__delitem__(slice(n * 10, None)),
    "in place": lambda data, n: data["array"].__iadd__(n),
    "nest": lambda data, n: data.__setitem__(n % 2, {n: {"deep": [n]}}),
    "flatten": lambda data, n: data.__setitem__(n % 2, n),
    "delete": lambda data, n: data.pop(n % 2, None),
}


@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 9), st.booleans())))
def test_edits_reproduce_custom_data(changes):
    data, sent, mirror = {"list": list(range(60)), "array": np.zeros(2)}, {}, {}
    for name, number, thorough in changes:
        CHANGES[name](data, number)
        apply_edits(mirror, edits_since(sent, data, thorough=thorough))
        np.testing.assert_equal(mirror, data)


def test_a_change_deep_in_a_long_list_arrives_by_the_end():
    data, sent, mirror = {"list": [[n] for n in range(100)]}, {}, {}
    apply_edits(mirror, edits_since(sent, data, thorough=False))
    data["list"][3].append("late")
    apply_edits(mirror, edits_since(sent, data, thorough=True))
    assert mirror["list"][3] == [3, "late"]


def test_episodes_that_nobody_needs_singly_travel_in_batches():
    def relayed(cls):
        with Bus() as bus:
            bus.subscribe(cls, (heard := []).append)
            link = Link(bus, ENVS["same-step"])
            link.sample(600, [cls])
        return heard, link.sizes[0]

    (ends, singly), (batches, together) = relayed(EpisodeEnd), relayed(EpisodesEnded)
    totals = [row for one in batches for row in zip(one.returns, one.lengths, strict=True)]
    assert totals == [(end.episode.get_return(), len(end.episode)) for end in ends] != []
    assert len(batches) < len(ends) and together < singly


@pytest.mark.parametrize("handlers", [list, Annotate])
def test_metrics_and_a_batched_trace_get_no_single_episodes(bus, tmp_path, handlers):
    bus.add(metrics := Metrics(window=10_000))
    bus.add(Trace(tmp_path / "trace.jsonl", episodes="batched"))
    link = Link(bus, ENVS["same-step"], handlers=handlers)
    reply = link.worker.sample(Order({}, [], heard_by(bus, STEP_EVENTS)), None, 200)
    notes = [one for one in map(pickle.loads, reply.notes) if one.key.startswith("rlbus.")]
    assert {(note.key, note.rows) for note in notes} == {(key_of(EpisodesEnded), None)}
    assert all(bool(note.fields["custom"]) == (handlers is Annotate) for note in notes)
    (batch,) = link.inbox.deliver({0: reply})
    ends = batch["terminated"] | batch["truncated"]
    finished = np.flip(np.logical_or.accumulate(np.flip(ends, 0)), 0)
    expected = batch["rewards"][finished].sum() / ends.sum()
    assert metrics.peek("episode_return_mean") == pytest.approx(expected)


@pytest.mark.parametrize("cls", [EpisodeEnd, EpisodesEnded])
def test_the_endings_of_one_step_share_a_tick(bus, cls):
    heard = []
    bus.subscribe(EpisodesEnded, lambda e: heard.append((bus.clock.steps, e.runner, e.tick)))
    links = [Link(bus, partial(walks, 1, "SameStep", lengths=(n, n + 1))) for n in (2, 3, 4)]
    inbox = Inbox(bus, None, [1, 1, 1], 1)
    for _ in range(2):
        replies = [link.worker.sample(link.order([cls]), None, 6) for link in links]
        inbox.deliver(dict(enumerate(replies)))
    expected = []
    for step in range(1, 13):
        ending = [runner for runner, length in enumerate((2, 3, 4)) if step % length == 0]
        expected += [(3 * step, runner, 3 * step) for runner in ending]
    assert heard == expected


def test_a_note_that_the_driver_cannot_load_leaves_no_step_half_told(bus):
    heard = []
    bus.subscribe(EpisodeEnd, lambda event: heard.append((bus.clock.steps, event.runner)))
    links = [Link(bus, partial(walks, 1, "SameStep", lengths=(2, 3))) for _ in range(2)]
    replies = [link.worker.sample(link.order([EpisodeEnd]), None, 4) for link in links]
    # The second runner's last ending names a class that the driver lacks.
    notes = replies[1].notes
    last = max(i for i, note in enumerate(notes) if pickle.loads(note).rows)
    notes[last] = b"cthat_the_driver_lacks\nThing\n."
    with pytest.raises(TypeError, match=r"cannot be loaded.*that_the_driver_lacks"):
        Inbox(bus, None, [1, 1], 1).deliver(dict(enumerate(replies)))
    assert heard == [(4, 0), (4, 1)]
