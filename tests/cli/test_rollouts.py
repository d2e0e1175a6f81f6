import json
import math

import pytest

from rlbus.events import Bus
from rlbus.handlers import Trace, Transcripts
from support.rollouts import chat, play


@pytest.fixture
def folder(tmp_path):
    with Bus() as bus:
        bus.add(Trace(tmp_path / "trace.jsonl"))
        bus.add(Transcripts(tmp_path / "rollouts.jsonl"))
        with bus.run("agent"):
            play(bus, 3, 1, None, task=1)
            play(bus, 9, math.nan, -2, task=10)
            play(bus, 3, task="What is 6 * 7?")
            play(bus, 1, task=1, error=TimeoutError("after 30 s"))
            play(bus, 4, source="eval")
    return tmp_path


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("", [1, 2, 3, 4, 5, 6, 7, 8]),
        ("--task 1", [1, 2, 3, 8]),
        ("--task 6", [7]),
        ("--best 3", [4, 1, 7]),
        ("--worst 2", [6, 2]),
        ("--best 1 --worst 1 --task 1", [1, 2]),
        ("--best 4 --worst 99", [4, 1, 7, 2, 6]),
        ("--failed", [8]),
        ("--source eval", [8]),
        ("--task 0", []),
    ],
)
def test_the_options_choose(folder, rlbus, options, steps):
    printed = rlbus("rollouts", folder, "--json", *options.split())
    assert [one["step"] for one in json.loads(printed.out, parse_constant=pytest.fail)] == steps
    assert ("no rollout" in printed.err) == (not steps)


def test_it_prints_a_conversation_that_a_terminal_cannot_obey(tmp_path, rlbus):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    parts = {"role": "tool\x07", "content": [{"type": "text", "text": "four"}, {"type": "image"}]}
    with Bus() as bus:
        bus.add(Transcripts(path := tmp_path / "rollouts.jsonl"))
        messages = [*chat("2 + 2?", "\x1b[2Jhm\n\ntask 9, return 1\r\u202e"), call, parts, "plain"]
        play(bus, {"a": 1, "b": None}, task="x\ny", group=3, tokens=1200, messages=messages)
        play(bus, None, truncated=True)
        play(bus, {}, error=OSError("refused"))
    assert rlbus("rollouts", path).out.splitlines() == [
        r"task x\ny, step 1,200, group 3, 1,200 tokens, return 1 (a 1, b none)",
        *("  user:", "    2 + 2?"),
        *("  assistant:", r"    \x1b[2Jhm", "", r"    task 9, return 1\r\u202e"),
        *("  assistant:", '    tool_calls: [{"name": "add"}]'),
        *(r"  tool\x07:", "    four", '    {"type": "image"}'),
        *("  message 5:", "    plain"),
        "",
        "step 1,201, 1 token, truncated, no score (judge none)",
        "",
        *("step 1,202, 1 token, failed with OSError", "  error:", "    refused"),
    ]
    assert rlbus("rollouts", path, "--json").out.replace("\n", "").isprintable()


def test_the_other_commands_pass_over_transcripts_and_never_replace_them(folder, rlbus):
    path = folder / "rollouts.jsonl"
    for given in ([folder], sorted(folder.glob("*.jsonl"))):
        printed = rlbus("summary", *given, "--json")
        assert (len(json.loads(printed.out)), printed.err) == (1, "")
    assert len(json.loads(rlbus("status", folder, "--json").out)) == 1
    assert "which rlbus rollouts reads" in rlbus("summary", path, status=1).err
    assert "overwritten" in rlbus("export", folder, "--to", "csv", "-o", path, status=1).err


def test_mistakes_get_one_line(folder, rlbus):
    assert "neither best" in rlbus("rollouts", folder, "--failed", "--best", 1, status=2).err
    assert "No such file" in rlbus("rollouts", folder / "none.jsonl", status=1).err
