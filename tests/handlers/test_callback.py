import subprocess
import sys

import attrs
import pytest

from rlbus.events import (
    EnvRunnersRecreated,
    EnvStep,
    Event,
    OfflineEvalRunnersRecreated,
    SampleStart,
    TrainResult,
    event_name,
)
from rlbus.handlers import Callback, MultiCallback, Recorder, make_callback


@attrs.define(kw_only=True)
class LevelCleared(Event):
    pass


@pytest.mark.parametrize("cls", [EnvRunnersRecreated, OfflineEvalRunnersRecreated, LevelCleared])
def test_a_group_forwards_every_hook_and_no_other(bus, cls):
    heard = []
    member = Callback.from_functions(**{f"on_{event_name(cls)}": heard.append})
    bus.add(MultiCallback([member]))
    assert heard == [] and [bus.emit(cls())] == heard
    assert member.bus is bus and not bus.hears(EnvStep)


def test_members_keep_their_priorities_and_ties_go_by_list_order(bus):
    def member(name, priority=0):
        hook = lambda self, event: event.result.setdefault(name)  # noqa: E731
        return type(name, (Callback,), {"priority": priority, "on_train_result": hook})

    bus.add(
        MultiCallback([member("a"), MultiCallback([member("b")(), member("c", 5)]), member("d")])
    )
    assert list(bus.emit(TrainResult()).result) == ["c", "a", "b", "d"]


def test_from_functions_calls_a_list_in_order(bus):
    calls = []
    bus.add(
        Callback.from_functions(
            on_sample_start=[lambda e: calls.append(1), lambda e: calls.append(2)]
        )
    )
    bus.add(recorder := Recorder())
    assert [bus.emit(SampleStart())] == recorder.events
    assert calls == [1, 2]


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"on_epsiode_end": print}, "on_episode_end"),
        ({"episode_end": print}, "expected a hook"),
        ({"on_episode_end": [print, lambda: None]}, "one event"),
    ],
)
def test_from_functions_refuses_mistakes(hooks, cause):
    with pytest.raises(TypeError, match=cause):
        Callback.from_functions(**hooks)


def test_make_callback_calls_objects_then_functions_until_one_raises():
    class Member:
        def on_episode_end(self, calls, *, tag):
            calls.append(f"object {tag}")

    def function(calls, *, tag):
        calls.append(f"function {tag}")
        raise ZeroDivisionError

    calls, objects = [], [Member(), Callback(), MultiCallback([Member])]
    with pytest.raises(ZeroDivisionError):
        make_callback("on_episode_end", objects, [function] * 2, args=[calls], kwargs={"tag": 1})
    assert calls == ["object 1", "object 1", "function 1"]
    with pytest.raises(AttributeError, match="on_epsiode_end"):
        make_callback("on_epsiode_end", Member())


def test_importing_the_handlers_leaves_the_heavy_packages_alone():
    code = "import sys, rlbus.handlers; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "rlbus.handlers" in loaded
    assert not loaded & {"rich", "tensorboard", "asyncio", "structlog", "torch", "ray"}
