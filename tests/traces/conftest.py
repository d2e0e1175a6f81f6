from support.sweeps import trial  # noqa: F401
from support.traces import path, process, resumed, rlbus, summaries  # noqa: F401
