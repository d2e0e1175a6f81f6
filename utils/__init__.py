"""Schedules, and small numeric and container helpers."""

from rlbus.utils import moved  # noqa: F401  (keeps the released module paths importable)
from rlbus.utils.containers import add_mixins, deep_update, force_list, force_tuple, merge_dicts
from rlbus.utils.metrics import MetricsLogger
from rlbus.utils.numeric import (
    LARGE_INTEGER,
    MAX_LOG_NN_OUTPUT,
    MIN_LOG_NN_OUTPUT,
    SMALL_NUMBER,
    fc,
    lstm,
    one_hot,
    relu,
    sigmoid,
    softmax,
)
from rlbus.utils.schedules import (
    ConstantSchedule,
    ExponentialSchedule,
    LinearSchedule,
    PiecewiseSchedule,
    PolynomialSchedule,
    Schedule,
)
from rlbus.utils.testing import check, check_train_results

__all__ = [
    "LARGE_INTEGER",
    "MAX_LOG_NN_OUTPUT",
    "MIN_LOG_NN_OUTPUT",
    "SMALL_NUMBER",
    "ConstantSchedule",
    "ExponentialSchedule",
    "LinearSchedule",
    "MetricsLogger",
    "PiecewiseSchedule",
    "PolynomialSchedule",
    "Schedule",
    "add_mixins",
    "check",
    "check_train_results",
    "deep_update",
    "fc",
    "force_list",
    "force_tuple",
    "lstm",
    "merge_dicts",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
]
