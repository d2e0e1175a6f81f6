"""Connectors, the pipelines that run them, and their saved form."""

from rlbus.connectors.base import Connector
from rlbus.connectors.checking import check_connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.pipeline.per_agent import PerAgent
from rlbus.connectors.pipeline.pipeline import Pipeline
from rlbus.connectors.pipeline.pooling import synchronize
from rlbus.connectors.policy_output import PolicyOutput
from rlbus.connectors.pure.form import PureCall, PureForm
from rlbus.connectors.registry import get_connector, register_connector
from rlbus.connectors.state.history import History
from rlbus.connectors.state.statistics import RunningStats
from rlbus.connectors.stock.actions import (
    ClipActions,
    ConvertToNumpy,
    ImmutableActions,
    NormalizeActions,
)
from rlbus.connectors.stock.filters import ConcurrentMeanStdFilter, MeanStdFilter
from rlbus.connectors.stock.flatten import Flatten
from rlbus.connectors.stock.frame_stack import FrameStack
from rlbus.connectors.stock.lambdas import lambda_connector
from rlbus.connectors.stock.prev_actions import PrevActionsPrevRewards
from rlbus.connectors.stock.rewards import ClipReward, NormalizeReward
from rlbus.connectors.stock.rllib_config import pipeline_from_config
from rlbus.connectors.stock.state_buffer import StateBuffer
from rlbus.connectors.stock.trajectories import (
    GeneralAdvantageEstimation,
    ReturnsToGo,
    SplitSequences,
)
from rlbus.connectors.stock.view_requirements import ViewRequirement, Views

__all__ = [
    "ClipActions",
    "ClipReward",
    "ConcurrentMeanStdFilter",
    "Connector",
    "ConnectorError",
    "ConvertToNumpy",
    "Flatten",
    "FrameStack",
    "GeneralAdvantageEstimation",
    "History",
    "ImmutableActions",
    "MeanStdFilter",
    "NormalizeActions",
    "NormalizeReward",
    "PerAgent",
    "Pipeline",
    "PolicyOutput",
    "PrevActionsPrevRewards",
    "PureCall",
    "PureForm",
    "ReturnsToGo",
    "RunningStats",
    "SplitSequences",
    "StateBuffer",
    "ViewRequirement",
    "Views",
    "check_connector",
    "get_connector",
    "lambda_connector",
    "pipeline_from_config",
    "register_connector",
    "synchronize",
]
