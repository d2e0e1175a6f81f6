import csv
import json
import math

import numpy as np
import pytest

from rlbus.events import EnvStep, EpisodeTracker, SampleEnd, SampleStart, TrainResult


@pytest.fixture
def table(rlbus, path, tmp_path):
    def table(*options):
        output = tmp_path / "new" / "table.csv"
        rlbus("export", path, "--to", "csv", "-o", output, *options)
        with open(output, newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return table


def column(rows, name):
    return [row[name] for row in rows]


def test_tables_hold_one_source_and_no_undone_rows(resumed, table):
    episodes = table()
    assert column(episodes, "return") == ["1.0", "2.0", "7.0", "4.0"]
    assert column(episodes, "step") == ["10", "20", "30", "40"]
    assert column(table("--source", "eval"), "return") == ["10.0", "20.0", "12.0"]
    assert column(table("--table", "results"), "loss") == ["0.5", "0.25"]


def test_late_nested_and_clashing_keys_each_get_a_column(process, table):
    with process() as loop:
        loop.iterate(1, step=-7, a={"b": 1 / 3})
        loop.bus.emit(TrainResult(result={"late": math.inf, "a": {"b": math.nan}, "a/b": 2}))
    rows = table("--table", "results")
    assert column(rows, "step") == ["10", "10"]
    assert column(rows, "result/step") == ["-7", ""]
    assert column(rows, "a/b") == [repr(1 / 3), "nan"]
    assert column(rows, "a/b'") == ["", "2"]
    assert column(rows, "late") == ["", "inf"]


def test_text_is_never_a_formula(process, table):
    texts = {"=key": "=1+1", "b": "+1", "c": "-1", "d": "@A1", "e": "\t=1", "f": 'a,"b"\nc'}
    with process() as loop, loop.bus.run("=run"):
        loop.episode(-3.5, custom_data=texts)
        loop.iterate(**texts)
    (row,) = table("--table", "results")
    assert [row[key] for key in ("run", "'=key", *"bcdef")] == [
        *("'=run", "'=1+1", "'+1", "'-1", "'@A1", "'\t=1"),
        'a,"b"\nc',
    ]
    (row,) = table()
    assert (row["return"], row["custom/=key"]) == ("-3.5", "'=1+1")


def test_episodes_are_games_and_agents_have_their_own_table(process, table):
    with process() as loop:
        loop.bus.add(EpisodeTracker())
        obs, agents = np.zeros((2, 1)), ["a", "b"]
        loop.bus.emit(EnvStep.start(obs, agent_ids=agents))
        loop.bus.emit(EnvStep(obs=obs, reward=[1, 2], terminated=[1, 1], agent_ids=agents))
    games, agents = table(), table("--table", "agents")
    assert column(games, "return") == ["3.0"]
    assert column(agents, "return") == ["1.0", "2.0"]
    assert column(agents, "env_episode_id") == column(games, "id") * 2


def test_an_export_that_fails_leaves_the_old_file(resumed, rlbus, tmp_path):
    output = tmp_path / "table.csv"
    output.write_text("old")
    error = rlbus("export", resumed, "--to=csv", "--source=evl", "-o", output, status=1).err
    assert "no episodes of the source 'evl'" in error
    assert output.read_text() == "old"


def test_perfetto_has_spans_on_a_track_for_each_runner(process, rlbus, path, tmp_path):
    with process() as loop:
        loop.begin("killed")
        loop.bus.emit(SampleStart(runner=4))
    with process() as loop, loop.bus.run("ppo"):
        loop.bus.emit(SampleEnd(runner=4))
        loop.bus.emit(SampleStart(runner=0))
        loop.iterate(1, evaluate=[1], save=True)
        loop.bus.emit(SampleEnd(runner=0))
    rlbus("export", path, "--to", "perfetto", "-o", tmp_path / "spans.json")
    events = json.loads((tmp_path / "spans.json").read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    assert [
        (names[e["pid"], None], names[e["pid"], e["tid"]], e["name"], e["ts"], e["dur"])
        for e in events
        if e["ph"] == "X"
    ] == [
        ("ppo", "main", "sampling", 3600e6, 3e6),
        ("ppo", "main", "learning", 3603e6, 2e6),
        ("ppo", "main", "evaluating", 3605e6, 1e6),
        ("ppo", "runner 0", "sampling", 3600e6, 6e6),
    ]
    assert "checkpoint_saved" in [e["name"] for e in events if e["ph"] == "i"]
