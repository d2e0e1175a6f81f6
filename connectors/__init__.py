"""Connectors, the pipelines that run them, and their saved form."""

from rlbus.connectors.actions import ClipActions, ConvertToNumpy, ImmutableActions, NormalizeActions
from rlbus.connectors.base import Connector
from rlbus.connectors.checking import check_connector
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.filters import ConcurrentMeanStdFilter, MeanStdFilter
from rlbus.connectors.flatten import Flatten
from rlbus.connectors.frame_stack import FrameStack
from rlbus.connectors.history import History
from rlbus.connectors.lambdas import lambda_connector
from rlbus.connectors.per_agent import PerAgent
from rlbus.connectors.pipeline import Pipeline
from rlbus.connectors.policy_output import PolicyOutput
from rlbus.connectors.prev_actions import PrevActionsPrevRewards
from rlbus.connectors.registry import get_connector, register_connector
from rlbus.connectors.rewards import ClipReward, NormalizeReward
from rlbus.connectors.rllib_config import pipeline_from_config
from rlbus.connectors.state_buffer import StateBuffer
from rlbus.connectors.statistics import RunningStats
from rlbus.connectors.sync import synchronize
from rlbus.connectors.trajectories import GeneralAdvantageEstimation, ReturnsToGo, SplitSequences
from rlbus.connectors.views import ViewRequirement, Views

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
