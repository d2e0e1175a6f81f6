import contextlib
import math

import pytest

from rlbus.events import AlgorithmInit
from rlbus.handlers import StopOnNaN


@pytest.fixture
def trial(process, tmp_path):
    """Write one run, with an iteration for each return, into the folder `sweep`."""

    def trial(config, *returns, end="completed", name="ppo", **result):
        folder = tmp_path / "sweep"
        with process(folder / f"{len(list(folder.glob('*'))):03}.jsonl") as loop:
            loop.bus.add(StopOnNaN())
            if end == "killed":
                loop.bus.emit(AlgorithmInit(name=name, config=config))
            run = contextlib.nullcontext() if end == "killed" else loop.bus.run(name, config)
            with contextlib.suppress(ZeroDivisionError), run:
                for value in returns:
                    loop.iterate(value, **{"loss": -value, **result})
                if end == "nan":
                    loop.iterate(loss=math.nan)
                if end == "signal":
                    loop.bus.request_stop("received SIGTERM", kind="signal")
                if end == "pruned":
                    loop.bus.request_stop("behind the others", kind="pruned")
                if end == "failed":
                    raise ZeroDivisionError("no luck")
        return folder

    return trial
