"""Each tracker against its real package, by reading back what that stored."""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from rlbus.events import Bus, EvaluateEnd, TrainResult
from rlbus.handlers import Checkpoint, MLflow, TensorBoard, WandB
from support.runs import result
from support.wandb import wandb_run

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


def test_each_run_in_a_tensorboard_folder_is_its_own_also_when_it_resumes(tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    board = tmp_path / "board"
    leg(TensorBoard(board), tmp_path / "first", 3)
    second = leg(TensorBoard(board), tmp_path / "second", 3)
    leg(TensorBoard(board), tmp_path / "second", 2)
    leg(TensorBoard(board), tmp_path / "first", 1)
    runs = EventMultiplexer().AddRunsFromDirectory(str(board)).Reload()
    assert {
        run: [one.step for one in runs.Scalars(run, "learner/loss")] for run in runs.Runs()
    } == {
        ".": [100, 200, 300, 400],
        f"run-{second}": [100, 200, 300, 400, 500],
    }


def test_results_from_several_threads_are_each_sent_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with Bus() as bus, ThreadPoolExecutor(4) as pool:
        bus.add(TensorBoard(tmp_path))
        list(pool.map(lambda number: result(bus, number=number), range(40)))
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("number")
    assert sorted(one.value for one in points) == list(range(40))


def test_an_integer_that_no_float_holds_costs_a_result_none_of_its_figures(bus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    bus.add(TensorBoard(tmp_path))
    result(bus, digest=2**2048, loss=0.5)
    board = EventAccumulator(str(tmp_path)).Reload()
    assert board.Tags()["scalars"] == ["loss"]
    assert [one.value for one in board.Scalars("loss")] == [0.5]


def test_a_tracker_gets_what_it_missed_once_it_works_again(bus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    bus.add(TensorBoard(board := tmp_path / "board"))
    board.rmdir()
    board.touch()
    with pytest.warns(UserWarning, match="TensorBoard failed at step 1;"):
        result(bus, loss=0.5, **{"\udc80": 1})
    saved = bus.clock.state_dict()
    result(bus, loss=99.0)
    bus.clock.load_state_dict(saved)
    board.unlink()
    result(bus, loss=0.25)
    points = EventAccumulator(str(board)).Reload().Scalars("loss")
    assert [(one.step, one.value) for one in points] == [(1, 0.5), (2, 0.25)]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """One for all tests, as MLflow takes seconds to make its tables."""
    return tmp_path_factory.mktemp("a store?")


@pytest.fixture
def sweep(database, tmp_path, monkeypatch):
    """The arguments of an `MLflow`, for an experiment of this test's own."""
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE", raising=False)
    monkeypatch.chdir(tmp_path)
    return {"experiment": tmp_path.name, "tracking_uri": database}


def mlflow_client(sweep):
    import mlflow

    (file,) = sweep["tracking_uri"].glob("mlflow.db")
    return mlflow.MlflowClient(file.as_uri().replace("file://", "sqlite:///"))


def mlflow_runs(sweep):
    client = mlflow_client(sweep)
    experiment = client.get_experiment_by_name(sweep["experiment"])
    return client, client.search_runs([experiment.experiment_id])


def history(client, run_id):
    return [(one.step, one.value) for one in client.get_metric_history(run_id, "learner/loss")]


def test_mlflow_has_the_config_results_and_status_of_one_run_across_a_restore(sweep, tmp_path):
    leg(MLflow(**sweep), tmp_path, 3, crashes=True)
    client, (first,) = mlflow_runs(sweep)
    assert (first.info.run_name, first.info.status) == ("ppo", "FAILED")
    assert first.data.params == {"lr": "0.5", "net/width": "64"}
    leg(MLflow(**sweep), tmp_path, 2, config={"lr": 0.25, "a": {"b": 1}, "a/b": 2})
    client, (run,) = mlflow_runs(sweep)
    assert (run.info.status, run.data.params["lr from step 300"]) == ("FINISHED", "0.25")
    assert sorted(text for key, text in run.data.params.items() if key[:3] == "a/b") == ["1", "2"]
    assert history(client, first.info.run_id) == [(n, n) for n in range(100, 600, 100)]


def test_mlflow_leaves_out_the_work_that_a_restore_undid(sweep, tmp_path):
    leg(tracker := MLflow(**sweep, tags={"team": "a"}), tmp_path, 5, crashes=True)
    mlflow_client(sweep).log_text(tracker.run_id, "kept", "notes/mine.txt")
    leg(MLflow(**sweep), tmp_path, 2, crashes=True)
    leg(tracker := MLflow(**sweep), tmp_path, 1)
    client, (run,) = mlflow_runs(sweep)
    assert history(client, run.info.run_id) == [(n, n) for n in (100, 200, 300, 400)]
    assert (run.info.run_id, run.data.metrics) == (tracker.run_id, {"learner/loss": 400})
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("ppo", "FINISHED", "a")
    assert run.data.params == {"lr": "0.5", "net/width": "64"}
    assert [one.path for one in client.list_artifacts(run.info.run_id, "notes")] == [
        "notes/mine.txt"
    ]


def test_a_users_own_mlflow_run_is_kept_and_names_its_replacement(sweep, tmp_path):
    film(MLflow(**sweep), tmp_path)
    client, (other,) = mlflow_runs(sweep)
    own = client.create_run(other.info.experiment_id).info.run_id
    for results, crashes in ((5, True), (1, False), (1, False)):
        tracker = MLflow(tracking_uri=sweep["tracking_uri"], run_id=own)
        leg(tracker, tmp_path, results, crashes)
    given, copy = client.get_run(own), client.get_run(tracker.run_id)
    assert given.data.tags["rlbus.replaced_by"] == tracker.run_id
    assert (given.info.lifecycle_stage, copy.info.status) == ("active", "FINISHED")
    assert history(client, tracker.run_id) == [(n, n) for n in range(100, 600, 100)]


def test_mlflow_keeps_two_runs_apart_and_takes_videos(sweep, tmp_path):
    videos = [film(MLflow(**sweep), tmp_path) for _ in range(2)]
    client, runs = mlflow_runs(sweep)
    files = [client.download_artifacts(run.info.run_id, "videos/step-7.mp4") for run in runs]
    assert [Path(file).read_bytes() for file in set(files)] == videos


def test_a_failing_tracker_warns_once_and_training_goes_on(sweep, tmp_path):
    with pytest.warns(UserWarning, match="MLflow failed at step 100.*training goes on") as caught:
        leg(MLflow(tracking_uri=sweep["tracking_uri"], run_id="0" * 32), tmp_path, 4)
    assert len(caught) == 1 and len(list(tmp_path.glob("saved/checkpoint-*"))) == 2


def test_mlflow_says_at_once_that_it_cannot_record(bus, sweep, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="set `MLFLOW_ALLOW_FILE_STORE=true`"):
        bus.add(MLflow(tracking_uri=(tmp_path / "files").as_uri()))
    with pytest.raises(TypeError, match="refuses every=10"):
        bus.add(MLflow(**sweep), every=10)
    monkeypatch.setitem(sys.modules, "alembic", None)
    with pytest.raises(ModuleNotFoundError, match="extra 'mlflow'"):
        bus.add(MLflow())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    bus.add(MLflow(tracking_uri=tmp_path / "files"))
    result(bus, loss=1.0)
    assert len(list(tmp_path.glob("files/0/*/metrics/loss"))) == 1


@pytest.fixture
def offline(tmp_path):
    import wandb

    yield {"mode": "offline", "dir": tmp_path, "settings": {"silent": True}}
    wandb.teardown()


def test_wandb_has_the_config_results_and_status_of_one_run_across_a_restore(offline, tmp_path):
    run_id = leg(WandB(**offline | {"dir": tmp_path / "1"}), tmp_path, 3, crashes=True)
    leg(WandB(**offline | {"dir": tmp_path / "2"}), tmp_path, 2)
    first, second = map(wandb_run, sorted(tmp_path.glob("?/wandb/offline-run-*/*.wandb")))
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


def test_wandb_loses_no_row_of_its_own_or_of_one_who_logs_by_step(offline, bus, tmp_path):
    import wandb

    bus.add(WandB())
    with wandb.init(**offline) as run:
        for step in range(3):
            result(bus, loss=step)
            bus.emit(TrainResult(result={"loss": -step}, source="other"))
            run.log({"theirs": step}, step=step)
    rows = wandb_run(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))["rows"]
    assert [(row["loss"], row["other/loss"], row["theirs"]) for row in rows] == [
        (step, -step, step) for step in range(3)
    ]


def test_trackers_get_a_config_by_value_and_none_of_its_secrets(sweep, offline, bus, tmp_path):
    def linear(start):
        return lambda left: start * left

    config = {"api_key": "s3cret-1", "db": "mysql://me:s3cret-2@localhost/a", "max_tokens": 7}
    config |= {"actor_lr": linear(0.25), "critic_lr": linear(0.75)}
    bus.add(TensorBoard(tmp_path / "board"))
    bus.add(WandB(**offline, config={"hub": {"token": "s3cret-3"}}))
    bus.add(MLflow(**sweep, tags={"password": "s3cret-4"}))
    with suppress(PermissionError), bus.run("ppo", config):
        result(bus, loss=1.0)
        raise PermissionError(f"{config['db']} refused {config['api_key']}")
    _, (run,) = mlflow_runs(sweep)
    logged = wandb_run(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    for params in (run.data.params, logged["config"]):
        assert (str(params["max_tokens"]), params["api_key"]) == ("7", "<hidden>")
        assert "0.25" in params["actor_lr"] and "0.75" in params["critic_lr"]
    for reason in (run.data.tags["rlbus.reason"], logged["summary"]["rlbus/reason"]):
        assert "@localhost/a refused <hidden>" in reason
    files = [*tmp_path.rglob("*"), *sweep["tracking_uri"].rglob("*")]
    assert [one for one in files if one.is_file() and b"s3cret" in one.read_bytes()] == []


def test_wandb_refuses_a_misspelt_argument():
    with pytest.raises(TypeError, match="projet"):
        WandB(projet="a")
