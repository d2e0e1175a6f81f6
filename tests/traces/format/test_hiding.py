"""A config's secrets reach nothing that is written, and its settings all do."""

import json
from pathlib import Path

import pytest

from rlbus.events import Bus, TrainResult
from rlbus.handlers import FlightRecorder, Trace
from rlbus.traces import as_recorded, read_trace, without_secrets

FAKE = "made-up-0123456789"
OLD = Path(__file__).parents[2] / "formats" / "v2" / "traces"


@pytest.mark.parametrize(
    "name",
    """api_key apiKey APIKey apikey WANDB_API_KEY wandb.api-key token hf_token hubToken
    use_auth_token password db_passwd PGPASSWORD db_pass passphrase client_secret secret
    secret_key aws_secret_access_key aws_access_key_id private_key api_key_2 credentials
    Authorization auth cookie""".split(),  # noqa: SIM905
)
def test_a_name_gives_a_secret_away(name):
    assert as_recorded({"a": [{name: "abc"}]}) == {"a": [{name: "<hidden>"}]}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"password": 1234}, {"password": "<hidden>"}),
        ({"api_keys": ["a", "b"]}, {"api_keys": "<hidden>"}),
        ({"auth": ("me", "abc")}, {"auth": "<hidden>"}),
        ({"secrets": {"hub": "abc"}}, {"secrets": "<hidden>"}),
        ({"wandb": {"key": "abc"}}, {"wandb": {"key": "<hidden>"}}),
        ({"headers": [("X-Api-Key", FAKE)]}, {"headers": [["X-Api-Key", "<hidden>"]]}),
        ({"columns": ["token", "mask"]}, {"columns": ["token", "mask"]}),
        ({"key": FAKE, "n": 1}, {"key": "<hidden>", "n": 1}),
        ({"someone_s_key": "x1234567890abcdefg"}, {"someone_s_key": "<hidden>"}),
        ({"token": FAKE, "copy": f"a {FAKE}b"}, {"token": "<hidden>", "copy": "a <hidden>b"}),
        (["--token", "a b", "password=c;d"], ["--token", "<hidden>", "password=<hidden>"]),
    ],
)
def test_so_does_its_place_or_its_look(config, expected):
    assert as_recorded(config) == expected


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:{}@db.invalid:5432/runs",
        "redis://:{}@db.invalid",
        "https://{}@git.invalid/a/b.git",
        "https://h.invalid/v1?model=a&api_key={}&n=2",
        "https://h.invalid/blob?sv=1&sig={}",
        "https://h.invalid/?X-Amz-Signature={}",
        "https://hooks.slack.com/services/{}",
        "host=db.invalid password={} user=me",
        "Server=db.invalid;Pwd={};Uid=me",
        "Client(url='h', api_key='{}')",
        '{{"token": "{}", "n": 1}}',
        "password: {}\nuser: me",
        "Authorization: Bearer {}",
        "train.py --lr 1 --hub-token {} --seed 2",
        "train.py +logger.wandb.api_key={}",
    ],
)
def test_a_secret_within_text(text):
    hidden = text.format("<hidden>")
    assert without_secrets(text.format(FAKE)) == hidden
    assert without_secrets(hidden) == hidden


def test_a_password_may_hold_any_sign_or_be_a_word():
    assert without_secrets("mysql://me:a@b/c:d@db.invalid/x") == "mysql://me:<hidden>@db.invalid/x"
    assert without_secrets("postgresql://me:postgres@h") == "postgresql://me:<hidden>@h"
    assert without_secrets("it is sk-" + "Ab1" * 9) == "it is <hidden>"


def test_settings_are_no_secrets():
    config = {
        "max_tokens": 64,
        "max_new_tokens": "64",
        "eos_token": "end",
        "eos_token_id": 2,
        "pad_token": "<pad>",
        "tool_token": "<|tool|>",
        "stop_tokens": ["a", "b"],
        "token": 7,
        "max_user_tokens": 512,
        "user_token": "<|user|>",
        "tokenizer": "gpt2",
        "loss_type": "token",
        "reward_per_token": 0.5,
        "top_k": 4,
        "obs_key": "robot0_agentview_left_image",
        "key": [0, 42],
        "sort_key": "return",
        "use_auth_token": True,
        "api_key": None,
        "password": "",
        "password_length": 8,
        "secret_word": "crane",
        "author": "me",
        "keyframes": "all",
        "single_pass": "yes",
        "tokens": {"prompt": 5},
        "urls": ["ssh://git@h.invalid/a", "http://h.invalid:80/a@v1", "s3://b/k?key=weights.pt"],
        "args": ["--max-tokens", "64", "--eos-token=end", "--use-auth-token", "--seed", "1"],
        "prompt": "Give the next token: then stop.",
        "source": "token = tokens[0]",
    }
    assert as_recorded(config) == config


def test_no_line_of_a_trace_or_a_flight_record_has_one(tmp_path):
    trace, flight = tmp_path / "trace.jsonl", tmp_path / "flight.jsonl"
    config = {"api_key": FAKE, "lr": 0.5}
    with pytest.raises(ValueError, match=FAKE), Bus() as bus:
        bus.add(Trace(trace))
        bus.add(FlightRecorder(flight, last=3))  # too few to hold the config
        with bus.run("job", config):
            bus.emit(TrainResult(result={"config": {"password": "abc"}, "secrets": 3}))
            bus.emit(TrainResult(result={"note": f"used {FAKE}"}))
            bus.request_stop(f"{FAKE} has run out")
            raise ValueError(f"{FAKE} was refused by ftp://me:{'x' * 3}@h.invalid")
    assert config["api_key"] == FAKE
    for path in (trace, flight):
        assert not any(secret in path.read_text() for secret in (FAKE, '"abc"', "xxx"))
        *_, first, second, end = (line["data"] for line in read_trace(path))
        assert first["result"] == {"config": {"password": "<hidden>"}, "secrets": 3}
        assert second["result"] == {"note": "used <hidden>"}
        assert end["error"]["message"] == "<hidden> was refused by ftp://me:<hidden>@h.invalid"


@pytest.mark.parametrize("kind", ["each", "batched"])
def test_readers_hide_those_of_an_old_trace(kind, rlbus):
    old = OLD / f"{kind}.jsonl"
    assert FAKE in old.read_text()
    assert next(read_trace(old))["data"]["config"] == {
        "seed": 0,
        "lr": 0.01,
        "max_tokens": 64,
        "wandb_api_key": "<hidden>",
        "hub": {"token": "<hidden>"},
        "storage": "postgresql://me:<hidden>@db.invalid/runs",
    }
    assert FAKE not in json.dumps(list(read_trace(old)))
    for command in (["summary", "--json"], ["show"]):
        printed = rlbus(*command, old).out
        assert "max_tokens" in printed
        assert FAKE not in printed


@pytest.mark.slow
def test_so_do_the_page_and_the_table(rlbus, tmp_path):
    page, table = tmp_path / "page.html", tmp_path / "table.csv"
    rlbus("report", OLD / "each.jsonl", "-o", page)
    rlbus("export", OLD / "each.jsonl", "--to", "csv", "--table", "results", "-o", table)
    for text in (page.read_text(), table.read_text()):
        assert "db.invalid" in text
        assert FAKE not in text
