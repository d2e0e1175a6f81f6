"""The global random generators of `random`, NumPy and, if the program has imported it, torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rlbus.utils.types import State


class Generators:
    """Holds their state as a handler would."""

    def state_dict(self) -> State:
        state: State = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if (torch := sys.modules.get("torch")) is not None:
            on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
            state["torch"] = [one.numpy() for one in (torch.get_rng_state(), *on_gpus)]
            if torch.backends.mps.is_available():
                state["mps"] = torch.mps.get_rng_state().numpy()
        return state

    def load_state_dict(self, state: State) -> None:
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        if "torch" in state and (torch := sys.modules.get("torch")) is not None:
            on_cpu, *on_gpus = map(torch.from_numpy, state["torch"])
            torch.set_rng_state(on_cpu)
            torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
            if "mps" in state and torch.backends.mps.is_available():
                torch.mps.set_rng_state(torch.from_numpy(state["mps"]))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the global generators of `random`, NumPy and torch as the block found them."""
    before = Generators().state_dict()
    try:
        yield
    finally:
        Generators().load_state_dict(before)
