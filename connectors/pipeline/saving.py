"""A pipeline's file: its members, settings, spaces and statistics, without per-slot history."""

from typing import TYPE_CHECKING

from rlbus.connectors import registry
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.states import load_state, state_of
from rlbus.utils.archive import ArchiveError, read_archive, write_archive
from rlbus.utils.types import StrPath

if TYPE_CHECKING:
    from rlbus.connectors.pipeline.pipeline import Pipeline

FORMAT = 1


def save(pipeline: "Pipeline", path: StrPath) -> None:
    entry = registry.describe(pipeline)
    # Better to find now than at loading that the file would give another pipeline.
    rebuilt = registry.describe(registry.build(entry))
    if repr(rebuilt) != repr(entry):
        raise ConnectorError(
            f"cannot write {path}: expected config() to rebuild {entry}, found {rebuilt}"
        )
    data = {"pipeline": entry, "state": state_of(pipeline, slots=False)}
    try:
        write_archive(path, data, kind="pipeline", version=FORMAT)
    except ArchiveError as error:
        raise ConnectorError(str(error)) from None


def load(path: StrPath, base: type["Pipeline"]) -> "Pipeline":
    try:
        data = read_archive(path, kind="pipeline", version=FORMAT)
    except ArchiveError as error:
        raise ConnectorError(str(error)) from error.__cause__
    try:
        pipeline = registry.build(data["pipeline"])
        if not isinstance(pipeline, base):
            raise ConnectorError(f"expected a {base.__name__}, found a {pipeline.name}")
        load_state(pipeline, data["state"], slots=False)
    except ConnectorError as error:
        raise ConnectorError(f"cannot read {path}: {error}") from None
    except Exception as error:  # whatever a damaged manifest makes a constructor raise
        raise ConnectorError(f"cannot read {path}: it is damaged ({error!r:.200})") from error
    pipeline.collect_new_statistics()  # many workers may load one file, and it is news to none
    return pipeline
