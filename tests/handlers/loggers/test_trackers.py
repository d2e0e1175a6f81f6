"""Each tracker against its real package, by reading back what that stored."""

import itertools
import json
import time
from contextlib import suppress

import numpy as np
import pytest

from rlbus.events import Bus, EvaluateEnd
from rlbus.handlers import Checkpoint, MLflow, TensorBoard, WandB
from support.runs import result

pytestmark = pytest.mark.slow


def leg(tracker, directory, results, crashes=False, config=None):
    """Train with a checkpoint on every third result. The loss is the clock's steps."""
    with Bus() as bus, suppress(ZeroDivisionError):
        bus.add(tracker)
        bus.add(checkpoint := Checkpoint(directory / "saved", every=3))
        checkpoint.restore()
        with bus.run("ppo", config or {"lr": 0.5, "net": {"width": 64}}):
            for _ in range(results):
                bus.clock.advance(100)
                result(bus, learner={"loss": np.float32(bus.clock.steps)}, note="text")
            if crashes:
                raise ZeroDivisionError("no luck")
    return bus.run_id


def film(tracker, tmp_path):
    imageio = pytest.importorskip("imageio.v2")
    imageio.mimwrite(video := tmp_path / "step-7.mp4", np.zeros((3, 16, 16, 3), np.uint8))
    with Bus() as bus:
        bus.add(tracker)
        with bus.run("ppo"):
            bus.emit(EvaluateEnd(video=video, source="eval"))
            result(bus, loss=1.0)
    return video.read_bytes()


def test_tensorboard_drops_the_points_that_a_resume_undid(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    leg(TensorBoard(tmp_path / "board"), tmp_path, 5, crashes=True)
    time.sleep(1.01)  # its files are read in the order of their names, which have whole seconds
    leg(TensorBoard(tmp_path / "board"), tmp_path, 1)
    points = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("learner/loss")
    assert [(one.step, one.value) for one in points] == [(n, n) for n in (100, 200, 300, 400)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "store").as_uri()


def mlflow_runs(store):
    import mlflow

    client = mlflow.MlflowClient(store)
    return client, client.search_runs([client.get_experiment_by_name("sweep").experiment_id])


def test_mlflow_has_the_config_results_and_status_of_one_run_across_a_restore(store, tmp_path):
    leg(MLflow("sweep", tracking_uri=store), tmp_path, 3, crashes=True)
    client, (run,) = mlflow_runs(store)
    assert (run.info.run_name, run.info.status) == ("ppo", "FAILED")
    assert run.data.params == {"lr": "0.5", "net/width": "64"}
    leg(MLflow("sweep", tracking_uri=store), tmp_path, 2, config={"lr": 0.25})
    client, (run,) = mlflow_runs(store)
    assert (run.info.status, run.data.params["lr from step 300"]) == ("FINISHED", "0.25")
    points = client.get_metric_history(run.info.run_id, "learner/loss")
    assert [(one.step, one.value) for one in points] == [(n, n) for n in range(100, 600, 100)]


def test_mlflow_keeps_two_runs_apart_and_takes_videos(store, tmp_path):
    videos = [film(MLflow("sweep", tracking_uri=store), tmp_path) for _ in range(2)]
    client, runs = mlflow_runs(store)
    assert [
        one.path for run in runs for one in client.list_artifacts(run.info.run_id, "videos")
    ] == ["videos/step-7.mp4"] * 2
    assert [one.read_bytes() for one in (tmp_path / "store").rglob("*.mp4")] == videos


def test_a_failing_tracker_warns_once_and_training_goes_on(store, tmp_path):
    with pytest.warns(UserWarning, match="MLflow failed at step 100.*training goes on") as caught:
        leg(MLflow(tracking_uri=store, run_id="0" * 32), tmp_path, 4)
    assert len(caught) == 1 and len(list(tmp_path.glob("saved/checkpoint-*"))) == 2


@pytest.fixture
def offline(tmp_path):
    import wandb

    yield {"mode": "offline", "dir": tmp_path, "settings": {"silent": True}}
    wandb.teardown()


def wandb_records(file):
    """Yield the records of an offline run. Its log is LevelDB's, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(whole)
            whole = b""


def wandb_run(file):
    def plain(items):
        return {one.key or "/".join(one.nested_key): json.loads(one.value_json) for one in items}

    run = {"config": {}, "summary": {}, "rows": []}
    for record in wandb_records(file):
        kind = record.WhichOneof("record_type")
        if kind in ("config", "summary"):
            run[kind] |= plain(getattr(record, kind).update)
        elif kind == "history":
            run["rows"].append(plain(record.history.item))
        elif kind == "run":
            run |= {"id": record.run.run_id, "name": record.run.display_name}
        elif kind == "exit":
            run["exit"] = record.exit.exit_code
    return run


def test_wandb_has_the_config_results_and_status_of_one_run_across_a_restore(offline, tmp_path):
    run_id = leg(WandB(**offline), tmp_path, 3, crashes=True)
    time.sleep(1.01)  # an offline run's folder is named by the second
    leg(WandB(**offline), tmp_path, 2)
    first, second = map(wandb_run, sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    assert (first["id"], second["id"], first["name"]) == (run_id, run_id, "ppo")
    assert first["config"].items() >= {"lr": 0.5, "net": {"width": 64}}.items()
    assert (first["exit"], first["summary"]["rlbus/status"]) == (1, "failed")
    assert (second["exit"], second["summary"]["rlbus/status"]) == (0, "completed")
    rows = itertools.chain(first["rows"], second["rows"])
    points = [(row["global_step"], row["learner/loss"]) for row in rows]
    assert points == [(n, n) for n in range(100, 600, 100)]


def test_wandb_takes_videos_into_a_run_of_the_users_which_stays_open(offline, tmp_path):
    import wandb

    with wandb.init(**offline) as run:
        video = film(WandB(run), tmp_path)
        run.log({"later": 1})
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert [one.read_bytes() for one in folder.rglob("*.mp4")] == [video]
    first, last = wandb_run(next(folder.glob("*.wandb")))["rows"]
    assert first["loss"] == last["later"] == 1 and any(key.startswith("video") for key in first)


def test_wandb_refuses_a_misspelt_argument():
    with pytest.raises(TypeError, match="projet"):
        WandB(projet="a")
