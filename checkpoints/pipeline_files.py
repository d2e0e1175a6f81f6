"""Each source's pipeline again, as the file that `Pipeline.load(checkpoint)` reads."""

from pathlib import Path
from typing import TYPE_CHECKING

from rlbus.checkpoints.generators import generators_kept

if TYPE_CHECKING:
    from rlbus.connectors import Pipeline


def files_of(checkpoint: Path, source: str) -> tuple[Path, Path]:
    """Return where a source's pipeline is, and where the reason is if it could not be written."""
    from rlbus.connectors.pipeline import saving  # gymnasium is slow to import

    return saving.files_of(checkpoint, source)


def write_pipeline(draft: Path, source: str, pipelines: list["Pipeline"]) -> None:
    """A pipeline that no file can rebuild must not cost the checkpoint, which has its state."""
    file, note = files_of(draft, source)
    reason = f"it had {len(pipelines)} pipelines; join them, as in Pipeline([first, second])"
    if len(pipelines) == 1:
        try:
            with generators_kept():  # saving builds each connector again, as a check
                pipelines[0].save(file)
        except OSError:
            raise
        except Exception as error:
            reason = str(error).replace(f"cannot write {file}: ", "")
        else:
            return
    remedy = "Then restore this checkpoint in the training script, and call pipeline.save(file)"
    note.write_text(f"{reason}. {remedy}", encoding="utf-8")
