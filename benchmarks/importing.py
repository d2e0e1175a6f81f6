"""The time that an import takes, and the process's peak memory after it, in fresh interpreters."""

import os
import subprocess
import sys

from harness import rows

MODULES = {
    "rlbus": "rlbus.events, rlbus.connectors, rlbus.handlers, rlbus.adapters.gymnasium",
    "RLlib's callbacks": "ray.rllib.callbacks.callbacks",
    "Stable-Baselines3's": "stable_baselines3.common.callbacks",
    "floor: NumPy alone": "numpy",
}
PROBE = """
import time
start = time.perf_counter()
import {}
seconds = time.perf_counter() - start
print(seconds, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6)
"""


def probe(modules):
    # pip compiled the peers' bytecode, so a linked checkout must be allowed to keep its own.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", PROBE.format(modules)]
    printed = subprocess.check_output(command, env=env, text=True)
    return [float(word) for word in printed.split()[-2:]]


def measure():
    rounds = [{name: probe(modules) for name, modules in MODULES.items()} for _ in range(4)]
    peers = list(MODULES)[1:3]
    for index, (work, unit, target) in enumerate((("time", "s", 5), ("memory", "MB", 4))):
        # The first round only fills the disk cache and compiles the bytecode.
        samples = {name: [one[name][index] for one in rounds[1:]] for name in MODULES}
        yield from rows(f"Import {work}", samples, dict.fromkeys(peers, target), unit)
