from support.traces import rlbus as command  # noqa: F401
