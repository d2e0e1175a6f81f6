import dataclasses
import functools
import gc
import pickle
import threading

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlbus.events import (
    AlgorithmEvent,
    Bus,
    EpisodeEnd,
    EvaluateStart,
    Event,
    Every,
    LearnEnd,
    LearningEvent,
    Priority,
    SampleStart,
    TrainResult,
    event_classes,
    event_name,
)

CLASSES = [Event, AlgorithmEvent, TrainResult, EvaluateStart, LearningEvent, SampleStart]
classes = st.sampled_from(CLASSES)
sources = st.sampled_from(["train", "eval"])


@attrs.define(kw_only=True)
class HTTPGoalReached(Event):
    score: float = 0.0


@given(
    st.lists(
        st.tuples(
            st.just("subscribe"),
            classes,
            st.integers(-2, 2),
            st.none() | sources,
            st.lists(classes, max_size=1),
        )
        | st.tuples(st.just("cancel"), st.integers(0, 30))
        | st.tuples(st.just("emit"), classes, sources),
        max_size=40,
    )
)
def test_order_is_by_priority_then_subscription_under_any_changes(operations):
    bus, heard, model, subscriptions = Bus(), [], {}, []
    for kind, *args in [*operations, ("emit", TrainResult, "train")]:
        if kind == "subscribe":
            cls, priority, source, exclude = args
            number = len(subscriptions)
            model[number] = args
            subscriptions.append(
                bus.subscribe(
                    cls, lambda _, n=number: heard.append(n), priority, source, exclude=exclude
                )
            )
        elif kind == "cancel" and args[0] < len(subscriptions):
            subscriptions[args[0]].cancel()
            model.pop(args[0], None)
        elif kind == "emit":
            emitted, origin = args
            expected = [
                number
                for level in (2, 1, 0, -1, -2)
                for number, (cls, priority, source, exclude) in model.items()
                if priority == level
                and issubclass(emitted, cls)
                and source in (None, origin)
                and not issubclass(emitted, tuple(exclude))
            ]
            heard.clear()
            bus.emit(emitted(source=origin))
            assert heard == expected
            assert bus.hears(emitted, origin) == bool(expected)


def test_every_rllib_hook_has_an_event():
    hooks = """algorithm_init train_result evaluate_start evaluate_end evaluate_offline_start
    evaluate_offline_end env_runners_recreated workers_recreated offline_eval_runners_recreated
    checkpoint_loaded environment_created sub_environment_created create_policy episode_created
    episode_start episode_step episode_end postprocess_trajectory sample_end learn_on_batch"""
    assert len(hooks.split()) == 20
    assert set(hooks.split()) <= set(event_classes())


def test_events_take_keywords_only_and_have_slots():
    with pytest.raises(TypeError):
        TrainResult({})
    with pytest.raises(AttributeError):
        TrainResult().reslut = {}


def test_a_users_event_has_a_hook(bus):
    class Handler:
        def on_http_goal_reached(self, event):
            event.score += 1

    bus.add(Handler())
    assert event_name(HTTPGoalReached) == "http_goal_reached"
    assert bus.emit(HTTPGoalReached(score=1)).score == 2


def test_changes_during_an_emit(bus):
    heard = []

    @bus.on(TrainResult, priority=1, once=True)
    def change(event):
        doomed.cancel()
        bus.subscribe(TrainResult, lambda _: heard.append("new"))
        bus.emit(SampleStart())
        heard.append("changed")

    doomed = bus.subscribe(TrainResult, lambda _: heard.append("doomed"))
    bus.subscribe(SampleStart, lambda _: heard.append("nested"))
    bus.emit(TrainResult())
    assert heard == ["nested", "changed"]
    bus.emit(TrainResult())
    assert heard == ["nested", "changed", "new"]


def test_handlers_are_held_strongly_until_the_block_ends(bus):
    heard = []
    with bus.subscribe(TrainResult, lambda event: heard.append(1)) as subscription:
        gc.collect()
        bus.emit(TrainResult())
        assert subscription.active
    bus.emit(TrainResult())
    assert heard == [1]
    assert not subscription.active


def test_filters_apply_in_order(bus):
    thirds, once = [], []
    options = {"source": "train", "when": lambda e: e.metrics["n"] % 2 == 0, "every": 3}
    bus.subscribe(LearnEnd, lambda e: thirds.append(e.metrics["n"]), **options)
    bus.subscribe(LearnEnd, lambda e: once.append(e.metrics["n"]), **options, once=True)
    for n in range(1, 20):
        bus.emit(LearnEnd(metrics={"n": n}))
        bus.emit(LearnEnd(metrics={"n": 0}, source="eval"))
    assert (thirds, once) == ([6, 12, 18], [6])


def test_every_fires_once_per_crossing_and_not_for_a_restore(bus):
    fired = []
    bus.subscribe(SampleStart, lambda _: fired.append(bus.clock.steps), every=Every(steps=100))
    for steps in (60, 60, 60, 350, 10):
        bus.clock.advance(steps=steps)
        bus.emit(SampleStart())
    bus.clock.load_state_dict({**bus.clock.state_dict(), "steps": 1050})
    for steps in (10, 40):
        bus.clock.advance(steps=steps)
        bus.emit(SampleStart())
    assert fired == [120, 530, 1100]


def test_every_by_seconds_and_episodes(bus):
    bus.clock.hold(0.0)
    by_time, by_episodes = Every(seconds=2).gate(bus.clock), Every(episodes=2).gate(bus.clock)
    bus.clock.hold(2.5)
    bus.clock.advance(episodes=1)
    assert [by_time(), by_time(), by_episodes()] == [True, False, False]


@pytest.mark.parametrize("units", [{}, {"steps": 1, "seconds": 1}, {"steps": 0}])
def test_every_takes_one_positive_unit(units):
    with pytest.raises(ValueError, match="Every"):
        Every(**units)


def test_add_uses_the_objects_priority_exclude_attach_and_close():
    log = []

    class Handler:
        priority = {TrainResult: 5, LearningEvent: -5}
        exclude = (EvaluateStart,)
        on_policy = True  # not a method, so not a hook

        def attach(self, bus):
            log.append("attach")

        def on_event(self, event):
            log.append(type(event).__name__)

        def close(self):
            log.append("close")

    with Bus() as bus:
        bus.subscribe(Event, lambda _: log.append("default"))
        bus.add(Handler())
        for cls in (TrainResult, SampleStart, EvaluateStart):
            bus.emit(cls())
    assert log == ["attach", "TrainResult", "default", "default", "SampleStart", "default", "close"]
    with pytest.raises(RuntimeError, match="closed"):
        bus.emit(TrainResult())


def test_close_reaches_every_handler_though_one_raises():
    closed = []

    class Handler:
        def close(self):
            closed.append(self)
            raise OSError(len(closed))

    bus = Bus()
    bus.add(Handler())
    bus.add(Handler())
    with pytest.raises(OSError, match="1"):
        bus.close()
    assert len(closed) == 2


async def waits(event):
    pass


def yields(event):
    yield


@pytest.mark.parametrize(
    ("cls", "fn", "message"),
    [
        (TrainResult, lambda: None, "one event"),
        (TrainResult, lambda a, b: None, "one event"),
        (TrainResult, lambda *, result: None, "one event"),
        (TrainResult, waits, "Background"),
        (TrainResult, functools.partial(waits), "Background"),
        (TrainResult, yields, "generator"),
        (TrainResult, 3, "function"),
        (dict, print, "event class"),
        (TrainResult(), print, "event class"),
    ],
)
def test_mistakes_raise_when_subscribing(bus, cls, fn, message):
    with pytest.raises(TypeError, match=message):
        bus.subscribe(cls, fn)


def test_a_misspelt_hook_names_the_nearest_and_adds_nothing(bus):
    class Handler:
        def on_train_result(self, event):
            pass

        def on_epsiode_end(self, event):
            pass

    with pytest.raises(TypeError, match="did you mean on_episode_end"):
        bus.add(Handler())
    with pytest.raises(TypeError, match=r"Handler\(\)"):
        bus.add(Handler)
    assert not bus.hears(TrainResult)
    assert bus.handlers == ()


def test_an_object_cannot_hear_one_source_twice(bus):
    class Handler:
        def on_train_result(self, event):
            pass

    handler = Handler()
    bus.add(handler, source="train")
    bus.add(handler, source="eval")
    with pytest.raises(ValueError, match="twice"):
        bus.add(handler)


def test_only_events_are_emitted(bus):
    with pytest.raises(TypeError, match="instance"):
        bus.emit(TrainResult)


def test_describe_gives_the_resolved_order(bus):
    bus.subscribe(EpisodeEnd, print, Priority.LOG, name="late", source="eval", every=2)
    bus.subscribe(EpisodeEnd, print, 10, name="early")
    assert bus.describe() == "EpisodeEnd\n      10  early\n    -100  late  (source='eval', every=2)"


@pytest.mark.thorough
def test_threads_emit_and_subscribe_at_once(bus):
    steady, once = [], []
    bus.subscribe(TrainResult, steady.append)
    bus.subscribe(TrainResult, once.append, once=True)
    missed = []

    def work():
        for _ in range(300):
            mine, heard = TrainResult(), []
            with bus.subscribe(AlgorithmEvent, heard.append):
                bus.emit(mine)
            missed.extend([mine] * (mine not in heard))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(steady), len(once), bus.clock.iterations, missed) == (1200, 1, 1200, [])


def test_profile_counts_calls_and_parts_nested_time(bus):
    bus.subscribe(TrainResult, lambda _: bus.emit(SampleStart()), name="outer")
    bus.subscribe(SampleStart, lambda _: sum(range(1000)), name="inner")
    with bus.profile() as profile:
        for _ in range(3):
            bus.emit(TrainResult())
    bus.emit(TrainResult())
    outer, inner = profile.timings["outer"], profile.timings["inner"]
    assert (outer.calls, inner.calls, bus.clock.iterations) == (3, 3, 4)
    assert outer.own_seconds + inner.seconds == pytest.approx(outer.seconds)
    assert {line.split()[0] for line in str(profile).splitlines()} == {"handler", "outer", "inner"}


def test_a_users_event_class_survives_a_trip_through_cloudpickle():
    import pickle

    import cloudpickle  # gymnasium depends on it

    @attrs.define(kw_only=True)
    class Travels(Event):
        pass

    pickle.loads(cloudpickle.dumps(Travels))
    assert Travels in event_classes()["travels"]
    gc.collect()
    assert event_classes()["travels"] == [Travels]


def test_a_bus_says_why_it_does_not_pickle(bus):
    with pytest.raises(TypeError, match="make the bus in the process that uses it"):
        pickle.dumps(bus)


def test_a_dataclass_event_is_told_to_use_attrs(bus):
    @dataclasses.dataclass
    class Promoted(Event):
        level: int

    with pytest.raises(TypeError, match=r"attrs\.define.*@dataclass"):
        bus.emit(Promoted(3))
