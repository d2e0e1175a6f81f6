"""Keeping Ray, gloo and the trackers that a test or a benchmark starts away from the network."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path


def stay_on_loopback():
    """Call this before Ray is imported. Child processes inherit the settings.

    Without a bootstrap file in the home folder, Ray asks cloud metadata addresses where it runs,
    even with usage statistics off. In multi-node mode it finds its own address through a public
    DNS server's.
    """
    if os.environ.get("RLBUS_LOOPBACK_HOME") == os.environ.get("HOME", ""):
        return
    if "ray" in sys.modules:
        raise RuntimeError("stay_on_loopback() must be called before Ray is imported")
    home, owner = tempfile.mkdtemp(prefix="rlbus-home-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(home, ignore_errors=True))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=home,
        RLBUS_LOOPBACK_HOME=home,
        RLBUS_USERS_HOME=os.path.expanduser("~"),  # for pip, whose settings and cache are there
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        GLOO_SOCKET_IFNAME="lo",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        MLFLOW_DISABLE_TELEMETRY="true",
        ORT_DISABLE_TELEMETRY="1",
        DO_NOT_TRACK="1",
    )
