"""The handler that sends a run to MLflow."""

import os
import re
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse

from rlbus.events import AlgorithmEnd, Bus
from rlbus.handlers.loggers.tracker import NEEDS_THE_END, Row, Tracker
from rlbus.traces import without_secrets
from rlbus.utils.extras import needs_extra
from rlbus.utils.text import as_utf8
from rlbus.utils.trees import flat_items
from rlbus.utils.types import StrPath

_ID_TAG = "rlbus.run_id"
_STEP_TAG = "rlbus.step"
_REPLACED_TAG = "rlbus.replaced_by"
_STATUSES = {"failed": "FAILED", "interrupted": "KILLED"}
_REFUSED = re.compile(r"[^\w./ -]|^[./]|/(?=[./]|$)|^$")
_CHANGE = re.compile(r"(.*) from step (\d+)( again)*")
_MAX_KEY = 200
_MAX_TEXT = 5000


class MLflow(Tracker):
    """Sends the config, results, videos and status of each run to MLflow.

    Metrics are logged against the clock's steps. The MLflow run is tagged with `bus.run_id`, so a
    restored run finds it and continues it. A key with characters that MLflow refuses is mended,
    and gets a short checksum. A failure is a warning.

    MLflow cannot delete a point. So if a restore undid some, the run continues in a copy without
    them. The original gets the tag `rlbus.replaced_by`, and unless it is yours, goes to MLflow's
    deleted runs.

    Args:
        experiment: The experiment's name. It is made if it is missing. The default is the one
            that `mlflow.set_experiment` or MLflow's environment variables name.
        tracking_uri: The server or database. The default is `mlflow.get_tracking_uri()`. A
            folder gets the database `mlflow.db`, unless `MLFLOW_ALLOW_FILE_STORE` is set.
        run_id: A run of your own, which you also end. With no arguments at all,
            `mlflow.active_run()` is used if there is one.
        run_name: The name of a new run. The default is the name given to `bus.run`.
        tags: Tags for the run.

    Attributes:
        run_id: The id of the MLflow run that is, or was last, written to.

    Raises:
        ModuleNotFoundError: Without the extra `mlflow`.
        ValueError: From `bus.add`, if MLflow refuses the store.
    """

    refuses_filters = NEEDS_THE_END

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: StrPath | None = None,
        run_id: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> None:
        with needs_extra("mlflow"):
            import mlflow

        super().__init__()
        self.run_id = self._given = run_id
        self._mlflow, self._experiment, self._name = mlflow, experiment, run_name
        self._uri = None if tracking_uri is None else _uri_of(os.fspath(tracking_uri))
        self._tags = without_secrets({key: str(value) for key, value in (tags or {}).items()})
        self._joins_active = not (experiment or tracking_uri or run_id or run_name or tags)
        self._is_own = False
        self._client: Any = None

    def attach(self, bus: Bus) -> None:
        """Open a local store, so that one which cannot work is found at once."""
        if not bus.rank:
            if (self._uri or self._mlflow.get_tracking_uri()).startswith("sqlite"):
                with needs_extra("mlflow"):
                    import alembic  # noqa: F401  (MLflow would call the URI unsupported)
                    import sqlalchemy  # noqa: F401
            try:
                self._mlflow.MlflowClient(self._uri)
            except self._mlflow.MlflowException as error:
                raise ValueError(f"MLflow cannot use this tracking_uri: {error}") from error
        super().attach(bus)

    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        active = self._mlflow.active_run() if self._joins_active else None
        given = active.info.run_id if active else self._given
        run = client.get_run(given) if given else self._own_run(run_id, name)
        while _REPLACED_TAG in run.data.tags:
            run = client.get_run(run.data.tags[_REPLACED_TAG])
        self.run_id = run.info.run_id
        self._is_own = self.run_id != given
        if self._is_own:
            client.update_run(self.run_id, status="RUNNING")
        self._tag({**self._tags, "rlbus.status": "running", "rlbus.reason": ""})
        params = _new_params(config, run.data.params, self._start())
        client.log_batch(self.run_id, params=[self._mlflow.entities.Param(*p) for p in params])

    def _start(self) -> int:
        restored = self.bus.clock.restored
        return int(restored["steps"] or restored["iterations"]) if restored else self._step()

    def _own_run(self, run_id: str, name: str | None) -> Any:
        client, key = self._client, _key(run_id)
        experiment = self._experiment_id()
        if found := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{key}'", max_results=1):
            return found[0]
        return client.create_run(experiment, tags={_ID_TAG: key}, run_name=self._name or name)

    def _experiment_id(self) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except self._mlflow.MlflowException:  # another seed of the sweep may have been first
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def _write(self, row: Row) -> None:
        now, metric = int(row.time * 1000), self._mlflow.entities.Metric
        metrics = [metric(_key(key), value, now, row.step) for key, value in row.numbers.items()]
        reached = self._mlflow.entities.RunTag(_STEP_TAG, str(row.step))
        self._client.log_batch(self.run_id, metrics=metrics, tags=[reached])

    def _drop_after(self, step: int) -> None:
        client = self._client
        old = client.get_run(self.run_id)
        if int(old.data.tags.get(_STEP_TAG, 0)) <= step:
            return
        # Only a whole copy gets the tag that a later restore looks for.
        tags = {key: value for key, value in old.data.tags.items() if key != _ID_TAG}
        tags[_STEP_TAG] = str(step)
        new = client.create_run(old.info.experiment_id, old.info.start_time, tags).info.run_id
        try:
            self._copy(old, new, step)
            self._tag({_REPLACED_TAG: new})
        except BaseException:
            client.delete_run(new)
            raise
        self.run_id, was_own, self._is_own = new, self._is_own, True
        if _ID_TAG in old.data.tags:
            self._tag({_ID_TAG: old.data.tags[_ID_TAG]})
        if was_own:
            client.set_terminated(old.info.run_id, "KILLED")
            client.delete_run(old.info.run_id)

    def _copy(self, old: Any, new: str, step: int) -> None:
        """Copy a run's files, and its points and parameters as far as this step."""
        client, source = self._client, old.info.run_id
        for key in old.data.metrics:
            points = client.get_metric_history(source, key)
            client.log_batch(new, metrics=[point for point in points if point.step <= step])
        params = [pair for pair in old.data.params.items() if _changed_at(pair[0]) <= step]
        client.log_batch(new, params=[self._mlflow.entities.Param(*pair) for pair in params])
        if client.list_artifacts(source):
            with tempfile.TemporaryDirectory() as folder:
                client.log_artifacts(new, client.download_artifacts(source, "", folder))

    def _write_video(self, step: int, path: Path) -> None:
        self._client.log_artifact(self.run_id, str(path), "videos")

    def _finish(self, end: AlgorithmEnd) -> None:
        self._tag({"rlbus.status": end.status, "rlbus.reason": _text(end.reason or "")})
        if self._is_own:
            self._client.set_terminated(self.run_id, _STATUSES.get(end.status, "FINISHED"))

    def _tag(self, tags: dict[str, str]) -> None:
        tag = self._mlflow.entities.RunTag
        self._client.log_batch(self.run_id, tags=[tag(*pair) for pair in tags.items()])


def _uri_of(place: str) -> str:
    """MLflow keeps a store of plain files only for those who ask for it by this variable."""
    wants_files = os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
    if not place or urlparse(place).scheme or place == "databricks" or wants_files:
        return place
    return f"sqlite:///{quote(str(Path(place, 'mlflow.db').absolute()))}"


def _changed_at(param: str) -> int:
    change = _CHANGE.fullmatch(param)
    return int(change[2]) if change else 0


def _new_params(config: dict[str, Any], known: dict[str, str], step: int) -> list[tuple[str, str]]:
    """MLflow never changes a parameter, so a new value goes under a name that has the step."""
    latest = dict(known)
    changes = map(_CHANGE.fullmatch, known)
    for change in sorted(filter(None, changes), key=lambda found: (int(found[2]), found[0])):
        latest[change[1]] = known[change[0]]
    settings: dict[str, str] = {}
    for key, value in flat_items(config):
        while _key(key) in settings:  # "a/b" beside {"a": {"b": ...}}
            key += "'"
        settings[_key(key)] = _text(value)
    params = []
    for name, text in settings.items():
        if latest.get(name) != text:
            name += f" from step {step}" * (name in known)
            while name in known:
                name += " again"
            params.append((name, text))
    return params


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one odd name. A checksum keeps mended names apart.

    >>> _key("loss/policy"), _key("reward[0]")
    ('loss/policy', 'reward_0_-e328')
    """
    mended = _REFUSED.sub("_", name[:_MAX_KEY])
    return name if mended == name else f"{mended}-{zlib.crc32(ascii(name).encode()) % 2**16:04x}"


def _text(value: object) -> str:
    return as_utf8(str(value))[:_MAX_TEXT]
