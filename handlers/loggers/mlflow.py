"""The handler that sends a run to MLflow."""

import os
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlbus.events import AlgorithmEnd
from rlbus.handlers.loggers.tracker import Tracker
from rlbus.utils.extras import needs_extra
from rlbus.utils.types import StrPath

_ID_TAG = "rlbus.run_id"
_STATUSES = {"failed": "FAILED", "interrupted": "KILLED"}
_REFUSED = re.compile(r"[^\w./ -]|^[./]|/(?=[./]|$)|^$")
_MAX_KEY = 200
_MAX_TEXT = 5000


class MLflow(Tracker):
    """Sends the config, results, videos and status of each run to MLflow.

    Metrics are logged against the clock's steps. The MLflow run is tagged with `bus.run_id`, so a
    restored run finds it and continues it. A failure is a warning.

    Args:
        experiment: The experiment's name. It is made if it is missing. The default is the one
            that `mlflow.set_experiment` or MLflow's environment variables name.
        tracking_uri: The server or store. The default is `mlflow.get_tracking_uri()`.
        run_id: A run of your own, which you also end. With no arguments at all,
            `mlflow.active_run()` is used if there is one.
        run_name: The name of a new run. The default is the name given to `bus.run`.
        tags: Tags for the run.

    Attributes:
        run_id: The id of the MLflow run that is, or was last, written to.

    Raises:
        ModuleNotFoundError: Without the extra `mlflow`.
    """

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
        self._uri = None if tracking_uri is None else os.fspath(tracking_uri)
        self._tags = {key: str(value) for key, value in (tags or {}).items()}
        self._joins_active = not (experiment or tracking_uri or run_id or run_name or tags)
        self._is_own = False
        self._client: Any = None

    def _open(self, run_id: str, name: str | None, config: dict[str, Any]) -> None:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        active = self._mlflow.active_run() if self._joins_active else None
        given = active.info.run_id if active else self._given
        self._is_own = given is None
        run = client.get_run(given) if given else self._own_run(run_id, name)
        self.run_id = run.info.run_id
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

    def _write(self, step: int, numbers: dict[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        metrics = [metric(_key(key), float(value), now, step) for key, value in numbers.items()]
        self._client.log_batch(self.run_id, metrics=metrics)

    def _write_video(self, step: int, path: Path) -> None:
        self._client.log_artifact(self.run_id, str(path), "videos")

    def _finish(self, end: AlgorithmEnd) -> None:
        self._tag({"rlbus.status": end.status, "rlbus.reason": _text(end.reason or "")})
        if self._is_own:
            self._client.set_terminated(self.run_id, _STATUSES.get(end.status, "FINISHED"))

    def _tag(self, tags: dict[str, str]) -> None:
        tag = self._mlflow.entities.RunTag
        self._client.log_batch(self.run_id, tags=[tag(*pair) for pair in tags.items()])


def _new_params(config: dict[str, Any], known: dict[str, str], step: int) -> list[tuple[str, str]]:
    """MLflow never changes a parameter, so a new value goes under a name that has the step."""
    from rlbus.traces.analysis.figures import settings_of  # which imports the trace reader

    latest = dict(known)
    changes = (re.fullmatch(r"(.*) from step (\d+)( again)*", name) for name in known)
    for change in sorted(filter(None, changes), key=lambda found: (int(found[2]), found[0])):
        latest[change[1]] = known[change[0]]
    params = []
    for key, value in settings_of(config).items():
        name, text = _key(key), _text(value)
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
    return str(value).encode(errors="backslashreplace").decode()[:_MAX_TEXT]
