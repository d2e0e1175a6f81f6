from support.traces import path, process, resumed, rlbus, summaries  # noqa: F401
