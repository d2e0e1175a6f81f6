"""Writing an episode's frames as an MP4 file."""

import itertools
import secrets
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from rlbus.utils import arrays
from rlbus.utils.extras import needs_extra


def video_writer() -> Any:
    """Return imageio's function that opens a video, or say which extra to install."""
    with needs_extra("video"):
        import imageio.v2
        import imageio_ffmpeg  # type: ignore[import-untyped]  # noqa: F401
    return imageio.v2.get_writer


class Video:
    """A file that appears whole when its block ends without an error, and replaces no other."""

    def __init__(self, folder: Path, stem: str, fps: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        self.path = next(p for name in names if not (p := folder / f"{name}.mp4").exists())
        self._draft = folder / f".{secrets.token_hex(4)}.mp4"
        self._writer = video_writer()(self._draft, fps=fps, macro_block_size=1)

    def add(self, frame: Any) -> None:
        frame = arrays.to_host(frame)
        if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.dtype != np.uint8:
            raise ValueError(
                "Evaluate(video=...) needs pictures of bytes from render(), found "
                f"{frame!r:.40}; have make_env pass render_mode='rgb_array'"
            )
        height, width, _ = frame.shape  # the codec takes even sizes only
        self._writer.append_data(np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge"))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self._writer.close()
            if error is None:
                self._draft.rename(self.path)
        finally:
            self._draft.unlink(missing_ok=True)
