"""Restoring 100 MB of weights, against `torch.load` and `load_state_dict`."""

import tempfile
from pathlib import Path

import torch
from harness import alternate, rows

from rlbus.events import Bus
from rlbus.handlers import Checkpoint


def layers():
    return torch.nn.Sequential(*[torch.nn.Linear(1000, 1000) for _ in range(25)])


def measure():
    trained, model = layers(), layers()
    with tempfile.TemporaryDirectory() as folder, Bus() as bus:
        with Bus() as first:
            first.add(saving := Checkpoint(folder, objects={"model": trained}))
            saving.save()
        torch.save(trained.state_dict(), plain := Path(folder, "model.pt"))
        bus.add(resuming := Checkpoint(folder, objects={"model": model}))
        resuming.restore()
        assert all(map(torch.equal, model.parameters(), trained.parameters()))
        against = "torch.load and load_state_dict"
        serving = Checkpoint(folder, objects={"model": model})
        for work, checkpoint in (("to resume", resuming), ("to serve", serving)):
            sides = {
                "rlbus": checkpoint.restore,
                against: lambda: model.load_state_dict(torch.load(plain)),
            }
            samples = alternate(sides, calls=1, rounds=15)
            yield from rows(f"Restore 100 MB of weights, {work}", samples, {against: 0.5})
