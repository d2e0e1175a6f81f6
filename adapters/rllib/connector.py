"""A pipeline as one of RLlib's env-to-module connectors."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR

from rlbus.adapters.copies import refuse_unshared_state
from rlbus.adapters.rllib import private
from rlbus.adapters.rllib.pooling import Pool
from rlbus.adapters.rllib.rows import REWARDS_CHANGE, Rows
from rlbus.connectors import ClipReward, ConnectorError, NormalizeReward, Pipeline
from rlbus.connectors.stock.action_memory import RemembersActions
from rlbus.utils.checks import check_instance
from rlbus.utils.types import State


def as_connector(
    pipeline: Pipeline, *, multi_agent: bool | None = None, rewrite_rewards: bool = False
) -> ConnectorV2:
    """Return an RLlib connector that runs a copy of the pipeline. It must be first in RLlib's list.

    Call it inside the function that you give to `env_to_module_connector`. RLlib then pools the
    runners' statistics exactly and saves them, and `pipeline_of(algorithm)` returns the result.

    Args:
        pipeline: Connectors that work on observations and rewards.
        multi_agent: Whether the spaces are dicts by agent. By default the config decides.
        rewrite_rewards: Allows connectors that change rewards. RLlib's own episode returns are
            then those of the changed rewards.

    Raises:
        TypeError: `pipeline` is no `Pipeline`.
        ConnectorError: A member works on actions or trajectories, or changes rewards without
            `rewrite_rewards`.
    """
    return PipelineConnector(pipeline, multi_agent, rewrite_rewards)


def pipeline_of(algorithm: Algorithm) -> Pipeline:
    """Return a frozen copy of the algorithm's pipeline, with the statistics pooled so far.

    Raises:
        ValueError: The algorithm has no `as_connector` among its env-to-module connectors.
    """
    pieces: Any = algorithm.env_to_module_connector
    if algorithm.env_runner is not None:
        runner: Any = algorithm.env_runner
        pieces = dict(runner.get_checkpointable_components())[COMPONENT_ENV_TO_MODULE_CONNECTOR]
    found: list[PipelineConnector] = pieces[PipelineConnector] if pieces else []
    if not found:
        raise ValueError("this algorithm has no as_connector among its env-to-module connectors")
    pipeline = found[0].pipeline.copy()
    pipeline.training = False
    return pipeline


class PipelineConnector(ConnectorV2):
    """RLlib's checkpoints hold this class's name, module and arguments, so those must stay."""

    def __init__(self, pipeline: Pipeline, multi_agent: bool | None, rewrite_rewards: bool) -> None:
        _check(pipeline, rewrite_rewards)
        self.pipeline = pipeline.copy()
        self._multi_agent, self._rewrite_rewards = multi_agent, rewrite_rewards
        self._pool = Pool(self.pipeline)
        self._rows = Rows(self.pipeline, rewrite_rewards)
        self._spaces: dict[Hashable, Any] = {}
        self._config: Any = None
        self._evaluates = False
        self._unfrozen = [one for one, _ in self.pipeline.running_stats().values() if one.training]
        super().__init__()

    def recompute_output_observation_space(
        self, input_observation_space: Any, input_action_space: Any
    ) -> Any:
        self._meet_runner()
        if input_observation_space is None or input_action_space is None:
            return input_observation_space
        space = self._set_up(input_observation_space, input_action_space)
        if self._config is not None and self._config.num_env_runners and not self._evaluates:
            refuse_unshared_state(self.pipeline)
        return space

    def _set_up(self, obs: Any, act: Any) -> Any:
        if self._multi_agent is None:
            self._multi_agent = self.pipeline.per_agent is not None
        if not self._multi_agent:
            self._spaces = {None: self.pipeline.setup(obs, act).observation_space}
            return self._spaces[None]
        if not (isinstance(obs, spaces.Dict) and isinstance(act, spaces.Dict)):
            raise ConnectorError(
                f"as_connector: expected Dict spaces by agent, found {obs} and {act}; give the "
                "environment observation_spaces and action_spaces"
            )
        self.pipeline.setup(dict(obs), dict(act))
        self._spaces = {a: self.pipeline.setup_agent(a, obs[a], act[a])[0] for a in obs}
        return spaces.Dict(list(self._spaces.items()))  # type: ignore[arg-type]

    def __call__(
        self, *, batch: dict[str, Any], episodes: Any, shared_data: Any = None, **given: Any
    ) -> Any:
        if shared_data is not None and shared_data.setdefault(__name__, id(self)) != id(self):
            raise ConnectorError(
                "RLlib would keep one state for two as_connector pieces; "
                "join them, as in as_connector(Pipeline([first, second]))"
            )
        # A runner passes `obs`, and all its live episodes unless it passes only finished ones.
        is_all = "obs" in given and not all(episode.is_done for episode in episodes)
        self._rows.run(episodes, self._spaces, is_all=is_all)
        return batch

    def get_state(self, components: Any = None, **options: Any) -> State:
        state = self._pool.get()
        return {**state, "own": {}} if self._evaluates else state  # never to be pooled

    def set_state(self, state: State) -> None:
        if "pipeline" in state or "statistics" in state:
            self._pool.set(state)
            self._freeze_for_evaluation()
        elif self.pipeline.is_updating:
            # RLlib pairs states with connectors by position, and skips connectors without one.
            raise ConnectorError(
                "as_connector: RLlib has lost its statistics, as it does when a connector without "
                "state comes before it; put it first in env_to_module_connector's list"
            )

    def merge_states(self, states: list[State]) -> State:
        return self._pool.merge(states)

    def reset_state(self) -> None:
        empty = {"count": 0, "mean": [0.0], "squares": [0.0]}
        self.set_state({"statistics": dict.fromkeys(self.pipeline.get_statistics(), empty)})

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.pipeline.copy(), self._multi_agent, self._rewrite_rewards), {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_config": None}  # a copy may serve another runner

    def _meet_runner(self) -> None:
        config, algorithm = private.builders()
        if config is None or config is self._config:
            return
        if self._config is not None:
            raise ConnectorError(
                "as_connector: two runners would share this connector; call as_connector inside "
                "the function that you give to env_to_module_connector"
            )
        self._config, self._evaluates = config, config.in_evaluation
        if self._multi_agent is None:
            self._multi_agent = config.is_multi_agent
        if algorithm is not None and not self._evaluates:
            algorithm.callbacks.append(_HandOver(self))
            private.watch(algorithm, "evaluate", lambda: self._lent_if_needed(algorithm))
        self._freeze_for_evaluation()

    def _freeze_for_evaluation(self) -> None:
        # With remote runners the first evaluation comes before the first pooling. Until there are
        # statistics to follow it gathers its own, and those never reach training.
        if self._evaluates:
            for owner, stats in self.pipeline.running_stats().values():
                if any(owner is one for one in self._unfrozen):
                    owner.training = not stats.count

    @contextmanager
    def _lent_if_needed(self, algorithm: Any) -> Iterator[None]:
        """With no evaluation runners RLlib borrows this one, and no hook tells of a failure."""
        if algorithm.eval_env_runner_group is not None:
            yield
            return
        state, self._evaluates = self.get_state(), True
        self._freeze_for_evaluation()
        try:
            yield
        finally:
            self._evaluates = False
            for owner in self._unfrozen:
                owner.training = True
            self.set_state(state)


class _HandOver(RLlibCallback):
    """Gives the evaluation runners the statistics.

    RLlib never sends them to a local one, and drops its message to a remote one whenever the
    weights, sent just before, are still on their way.
    """

    def __init__(self, connector: PipelineConnector) -> None:
        self._connector = connector

    def on_evaluate_start(self, *, algorithm: Any, **given: Any) -> None:
        if algorithm.eval_env_runner_group is not None:
            state = {type(self._connector).__name__: self._connector.get_state()}
            message = {COMPONENT_ENV_TO_MODULE_CONNECTOR: state}
            algorithm.eval_env_runner_group.foreach_env_runner(lambda one: one.set_state(message))


def _check(pipeline: Pipeline, rewrite_rewards: bool) -> None:
    for member in check_instance("pipeline", pipeline, Pipeline).connectors():
        if isinstance(member, ClipReward | NormalizeReward) and not rewrite_rewards:
            raise ConnectorError(f"{REWARDS_CHANGE}, or leave out {member.name}")
        acts = member.hears("on_env_action") and not isinstance(member, RemembersActions)
        if acts or member.hears("on_postprocess_trajectory"):
            raise ConnectorError(
                f"as_connector: {member.name} works on {'actions' if acts else 'trajectories'}, "
                "which never pass an env-to-module connector; leave it out, and use RLlib's own"
            )
