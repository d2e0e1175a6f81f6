"""Each source's pipeline again, as the file that `Pipeline.load(checkpoint)` reads."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rlbus.checkpoints.generators import generators_kept

PipelineFiles = dict[str, list[Any] | dict[str, bytes]]
"""By source, its pipelines, or the files that an earlier checkpoint had for them."""


def write_pipelines(checkpoint: Path, sources: PipelineFiles) -> None:
    (checkpoint / "pipelines").mkdir()
    for source, given in sources.items():
        file, note = _files_of(checkpoint, source)
        if isinstance(given, dict):
            for name, data in given.items():
                file.with_name(name).write_bytes(data)
        elif given and (reason := _try_to_save(given, file)):
            remedy = "restore this checkpoint in the training script, and call pipeline.save(file)"
            note.write_text(f"{reason}. Then {remedy}", encoding="utf-8")


def read_pipelines(checkpoint: Path, sources: Iterable[str]) -> PipelineFiles:
    return {
        source: {
            one.name: one.read_bytes() for one in _files_of(checkpoint, source) if one.exists()
        }
        for source in sources
    }


def _files_of(checkpoint: Path, source: str) -> tuple[Path, Path]:
    from rlbus.connectors.pipeline import saving  # gymnasium is slow to import

    return saving.files_of(checkpoint, source)


def _try_to_save(pipelines: list[Any], file: Path) -> str | None:
    """Say why not, if no file can rebuild it. That must not cost the checkpoint."""
    if len(pipelines) > 1:
        return f"it had {len(pipelines)} pipelines; join them, as in Pipeline([first, second])"
    # Saving builds each connector again, which may draw. Another thread's draws must not repeat.
    try:
        with generators_kept() if threading.active_count() == 1 else nullcontext():
            pipelines[0].save(file)
    except OSError:
        raise
    except Exception as error:
        return str(error).replace(f"cannot write {file}: ", "")
    return None
