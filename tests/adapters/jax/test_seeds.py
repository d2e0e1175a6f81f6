import contextlib
import io
import json

import numpy as np
import pytest

pytest.importorskip("jax")

import jax.numpy as jnp

from rlbus.adapters.jax import Seeds
from rlbus.cli.main import main
from rlbus.events import Bus
from rlbus.handlers import Checkpoint
from rlbus.traces import read_trace

pytestmark = pytest.mark.slow


def rollout(number, seeds=3):
    """Four steps of two slots. Seed `i` earns `i + 1` a step, in episodes of three steps."""
    rewards = np.ones((seeds, 4, 2), np.float32) * np.arange(1, seeds + 1)[:, None, None]
    ends = np.broadcast_to(((4 * number + np.arange(4)) % 3 == 2)[:, None], rewards.shape)
    return jnp.asarray(rewards), ends, np.zeros_like(ends)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(list(map(str, arguments))) == 0
    return printed.getvalue()


def data(folder, seed, event):
    return [line["data"] for line in read_trace(folder / f"seed{seed}.jsonl", event)]


def test_the_commands_read_as_many_runs_as_there_are_seeds(tmp_path):
    with Seeds(tmp_path, {"rate": 0.1}, np.array([5, 6, 7])) as seeds:
        for number in range(3):
            seeds.record(*rollout(number))
            seeds.log({"loss": jnp.asarray(np.float32([1, 2, 3])), "of": {"rate": 0.5}})
    assert data(tmp_path, 6, "algorithm_init")[0]["config"] == {"rate": 0.1, "seed": 6}
    assert [one["returns"] for one in data(tmp_path, 6, "episodes_ended")] == [[6, 6]] * 4
    assert data(tmp_path, 7, "train_result")[0]["result"] == {"loss": 3, "of": {"rate": 0.5}}
    (row,) = json.loads(command("compare", tmp_path, "--json"))
    assert (row["n"], row["mean"], row["step"]) == (3, 6, 24)
    command("plot", tmp_path, "-o", tmp_path / "figure.svg")
    assert (tmp_path / "figure.svg").read_text().startswith("<?xml")
    command("report", tmp_path, "-o", tmp_path / "report.html")
    assert all(f"seed{seed}" in (tmp_path / "report.html").read_text() for seed in (5, 6, 7))


@pytest.mark.parametrize("is_an_object", [False, True])
def test_episodes_stay_whole_across_a_resume_and_undone_work_is_left_out(tmp_path, is_an_object):
    for numbers in ([0, 1], [1, 2]):  # the first time, rollout 1 comes after the checkpoint
        seeds = Seeds(tmp_path, {}, 3)
        checkpoint = Checkpoint(
            tmp_path / "saved", objects={"seeds": seeds} if is_an_object else {}
        )
        with Bus() as bus:
            bus.add(checkpoint)
            if not is_an_object:
                bus.add(seeds)
                checkpoint.restore()
            with seeds:
                if is_an_object:
                    checkpoint.restore()
                for number in numbers:
                    seeds.record(*rollout(number))
                    if number == 0:
                        checkpoint.save()
    assert {value for one in data(tmp_path, 1, "episodes_ended") for value in one["returns"]} == {6}
    (row,) = json.loads(command("compare", tmp_path, "--json"))
    assert (row["n"], row["mean"], row["step"]) == (3, 6, 24)
    with pytest.raises(ValueError, match=r"seeds \[0, 1, 2\], and has \[0, 1\]"):
        Seeds(tmp_path, {}, 2).load_state_dict(seeds.state_dict())


def test_each_run_ends_as_the_loop_does_unless_it_diverged(tmp_path):
    with Bus() as bus, Seeds(tmp_path, None, 2) as seeds:
        bus.add(seeds)
        seeds.log({"loss": [1.0, np.nan]})
        bus.request_stop("SIGTERM", "signal")
    ends = [data(tmp_path, seed, "algorithm_end")[0] for seed in range(2)]
    assert [[stop["kind"] for stop in end["stops"]] for end in ends] == [
        ["signal"],
        ["nan", "signal"],
    ]
    with pytest.raises(KeyError), Seeds(tmp_path / "failed", None, 2):
        raise KeyError
    assert data(tmp_path / "failed", 1, "algorithm_end")[0]["status"] == "failed"


def test_bad_input_is_refused_and_changes_nothing(tmp_path):
    with pytest.raises(ValueError, match="all differ"):
        Seeds(tmp_path, {}, [1, 1])
    with pytest.raises(TypeError, match="integers, not keys"):
        Seeds(tmp_path, {}, np.zeros((2, 2), np.uint32))
    with Seeds(tmp_path, {}, 2) as seeds:
        with pytest.raises(ValueError, match=r"\(2 seeds, T, slots\), found \[\(3, 4, 2\)"):
            seeds.record(*rollout(0))
        with pytest.raises(ValueError, match="a/b must have a value for each of 2 seeds"):
            seeds.log({"loss": [1, 2], "a": {"b": [1, 2, 3]}})
        assert [(bus.clock.steps, bus.clock.iterations) for bus in seeds.buses] == [(0, 0)] * 2
    with pytest.raises(RuntimeError, match="within its block"):
        seeds.log({})


def test_seeds_that_are_in_no_checkpoint_do_not_write_on(tmp_path):
    with Seeds(tmp_path, {}, 3) as seeds:
        seeds.record(*rollout(0))
    before = (tmp_path / "seed0.jsonl").read_bytes()
    with pytest.raises(FileExistsError, match="in no checkpoint"), Seeds(tmp_path, {}, 3) as seeds:
        seeds.record(*rollout(1))
    assert (tmp_path / "seed0.jsonl").read_bytes() == before
