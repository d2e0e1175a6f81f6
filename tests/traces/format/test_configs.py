"""A config is recorded by value."""

import argparse
import functools
import json

import numpy as np
import pytest

from rlbus.handlers import Trace
from rlbus.traces import as_recorded, read_trace


def linear(start):
    def schedule(left):
        return start * left

    return schedule


class Shaper:
    scale = 2

    def __init__(self, bonus):
        self.bonus, self._cache = bonus, object()

    def shape(self, reward):
        return reward + self.bonus


@pytest.mark.parametrize(
    "make",
    [
        linear,
        lambda x: linear(linear(x)),
        lambda x: lambda left: x * left,
        lambda x: lambda left, x=x: x * left,
        lambda x: eval(f"lambda left: {x} * left"),
        lambda x: eval("lambda left: RATE * left", {"RATE": x}),
        lambda x: functools.partial(max, x),
        lambda x: functools.partial(linear(1), left=x),
        Shaper,
        lambda x: Shaper(x).shape,
        lambda x: np.array([0, 9, x, *[0] * 100]),
        lambda x: [0] * 5000 + [x],
        lambda x: argparse.Namespace(schedule=linear(x)),
    ],
)
def test_equal_settings_are_equal_and_others_are_not(make):
    made = [make(1), make(1), make(2)]
    one, same, other = (json.dumps(as_recorded({"x": value})) for value in made)
    assert one == same != other
    assert "0x" not in one


def test_what_a_trace_holds(bus, tmp_path):
    bus.add(Trace(tmp_path / "trace.jsonl"))
    config = {"lr": linear(0.5), "f": linear, "shaper": Shaper(1), "tags": {"b", "c", "a"}}
    config["rng"], config["login"] = np.random.default_rng(), functools.partial(dict, token="abc")
    with bus.run("job", config):
        pass
    expected = {
        "lr": "<function linear.<locals>.schedule with start=0.5>",
        "f": "<function linear>",
        "shaper": "<Shaper object with scale=2, bonus=1>",
        "tags": ["a", "b", "c"],
        "rng": "Generator(PCG64)",
        "login": "<partial with function=\"<class 'dict'>\", args=[], token='<hidden>'>",
    }
    assert next(read_trace(tmp_path / "trace.jsonl"))["data"]["config"] == expected
    assert as_recorded(config) == expected


def test_a_plain_object_as_the_config_gives_its_settings():
    assert as_recorded(Shaper(1)) == {"scale": 2, "bonus": 1}


def test_a_cycle_ends():
    def recurse():
        return recurse, config

    config = {"f": recurse}
    assert as_recorded(config)["f"].endswith("with config='<dict>', recurse='<function>'>")


@pytest.mark.slow
def test_omegaconf_s_lists_and_references():
    omegaconf = pytest.importorskip("omegaconf")
    given = {"width": 32, "net": {"layers": ["${width}", {"n": "${width}"}]}, "later": "???"}
    given |= {"token": "made-up-0123456789", "header": "key ${token}"}
    assert as_recorded(omegaconf.OmegaConf.create(given)) == {
        "width": 32,
        "net": {"layers": [32, {"n": 32}]},
        "later": "???",
        "token": "<hidden>",
        "header": "key <hidden>",
    }


@pytest.mark.slow
def test_pydantic_s_fields():
    pydantic = pytest.importorskip("pydantic")

    class Config(pydantic.BaseModel):
        lr: float = 0.5
        private: str = pydantic.Field("abc", repr=False)

    assert as_recorded(Config()) == {"lr": 0.5}
