"""The handler that runs a callback written for RLlib, from any loop and without Ray."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from rlbus.adapters.rllib.games import Games
from rlbus.adapters.rllib.loggers import AlgorithmLogger, place_of
from rlbus.adapters.rllib.stand_ins import AgentEpisode, GameEpisode, StandIn
from rlbus.events import EnvAction, EpisodeEvent, EvaluateEnd, Event, Priority, TrainResult
from rlbus.utils.metrics import MetricsLogger
from rlbus.utils.text import nearest
from rlbus.utils.types import State

_DRIVER = ("algorithm", "metrics_logger")
_EPISODE = ("episode", "env_runner", "metrics_logger", "env", "rl_module", "env_index")

# Each of RLlib's hooks, with its arguments. The events have fields of the same names.
_HOOKS: dict[str, tuple[str, ...]] = {
    "on_algorithm_init": _DRIVER,
    "on_train_result": (*_DRIVER, "result"),
    "on_evaluate_start": _DRIVER,
    "on_evaluate_end": (*_DRIVER, "evaluation_metrics"),
    "on_evaluate_offline_start": _DRIVER,
    "on_evaluate_offline_end": (*_DRIVER, "evaluation_metrics"),
    "on_env_runners_recreated": (
        "algorithm",
        "env_runner_group",
        "env_runner_indices",
        "is_evaluation",
    ),
    "on_workers_recreated": ("algorithm", "worker_set", "worker_ids", "is_evaluation"),
    "on_offline_eval_runners_recreated": (
        "algorithm",
        "offline_eval_runner_group",
        "offline_eval_runner_indices",
    ),
    "on_checkpoint_loaded": ("algorithm",),
    "on_environment_created": ("env_runner", "metrics_logger", "env", "env_context"),
    "on_sub_environment_created": ("worker", "sub_environment", "env_context", "env_index"),
    "on_create_policy": ("policy_id", "policy"),
    "on_episode_created": _EPISODE,
    "on_episode_start": _EPISODE,
    "on_episode_step": _EPISODE,
    "on_episode_end": (*_EPISODE, "prev_episode_chunks"),
    "on_postprocess_trajectory": (
        "worker",
        "episode",
        "agent_id",
        "policy_id",
        "policies",
        "postprocessed_batch",
        "original_batches",
    ),
    "on_sample_end": ("env_runner", "metrics_logger", "samples"),
    "on_learn_on_batch": ("policy", "train_batch", "result"),
}
_EPISODE_HOOKS = {hook for hook in _HOOKS if hook.startswith("on_episode_")}
_MAY_BE_NONE = ("agent_id", "policy_id", "env_index")
_EPISODE_FIGURES = ("episode_return_", "episode_len_")

_Places = list[tuple[dict[Any, Any], Any]]


class RLlibCallbacks:
    """Calls an RLlib-style callback's hooks, with RLlib's keyword arguments.

    What the hooks give to `metrics_logger` arrives in `TrainResult.result`, where RLlib puts it.

    >>> from rlbus.events import Bus
    >>> class Old:
    ...     def on_train_result(self, *, metrics_logger, result, **kwargs):
    ...         metrics_logger.log_value("twice", 2 * result["loss"])
    >>> bus = Bus()
    >>> _ = bus.add(RLlibCallbacks(Old))
    >>> bus.emit(TrainResult(result={"loss": 0.5})).result
    {'loss': 0.5, 'twice': 1.0}

    Args:
        class_or_object: An `RLlibCallback`, any object with such hooks, or a class or function
            that builds one.

    Attributes:
        callback: The callback object.
        state_key: The name of its class, by which a checkpoint finds the logged values.

    Raises:
        TypeError: It has none of RLlib's hooks, or a hook is misspelt, is async, or requires an
            argument that RLlib does not give.
    """

    priority: Mapping[type[Event], float] = {TrainResult: Priority.METRICS - 1}
    """After `Metrics`, whose figures callbacks read, and before the handlers that read theirs."""

    def __init__(self, class_or_object: object) -> None:
        self.callback: Any = class_or_object
        if isinstance(class_or_object, type | functools.partial | FunctionType):
            self.callback = class_or_object()
        self._hooks = _hooks_of(self.callback)
        self.state_key = type(self.callback).__name__
        self._runners: dict[str, MetricsLogger] = defaultdict(MetricsLogger)  # by source
        self._logger = AlgorithmLogger(self._runners)
        self._games = Games(self._call)
        self._result: dict[str, Any] | None = None
        self._added: _Places = []
        # The bus finds hooks by name, so only those that the callback has are set.
        for hook in self._hooks.keys() - _EPISODE_HOOKS - {"on_train_result"}:
            setattr(self, hook, self._named(hook, self._call))
        if self._hooks.keys() & _EPISODE_HOOKS:
            for hook in (*_EPISODE_HOOKS, "on_episode_aborted"):
                setattr(self, hook, self._named(hook, self._hear_episode))
            self.on_env_action = self._hear_action

    def on_train_result(self, event: TrainResult) -> None:
        """Add what the hooks have logged to the result, and call the callback's own hook."""
        result, is_train = event.result, event.source == "train"
        if result is self._result:  # a loop uses it again, and old figures would pass for new
            for branch, key in self._added:
                branch.pop(key, None)
        self._result, self._added = result, []
        if is_train:
            for source, logger in list(self._runners.items()):
                self._added += _merge(result, _placed(source, logger.compile()))
        if "on_train_result" in self._hooks:
            self._added += _merge(result, _placed("train", _episode_figures(result)))
            self._call("on_train_result", event)
        if is_train:
            self._added += _merge(result, self._logger.compile())

    def state_dict(self) -> State:
        """Return the logged values. As in RLlib, the callback's own attributes are not saved."""
        loggers = [(None, self._logger), *self._runners.items()]
        return {"loggers": [[source, one.state_dict()] for source, one in loggers]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back the logged values that `state_dict` gave."""
        runners: dict[str, MetricsLogger] = defaultdict(MetricsLogger)
        logger = AlgorithmLogger(runners)
        for source, saved in state["loggers"]:
            (logger if source is None else runners[source]).load_state_dict(saved)
        self._runners, self._logger = runners, logger

    def _named(self, hook: str, fn: Callable[[str, Any], None]) -> Callable[[Event], None]:
        def hear(event: Event) -> None:
            fn(hook, event)

        hear.__name__ = hook  # for `bus.describe` and errors
        return hear

    def _hear_action(self, event: EnvAction) -> None:
        if event.agent_ids is not None:
            self._games.act(event)

    def _hear_episode(self, hook: str, event: EpisodeEvent) -> None:
        if event.episode.agent_id is None:
            self._call(hook, event)
        elif hook != "on_episode_created":
            self._games.hear(event)

    def _call(self, hook: str, event: Event, game: GameEpisode | None = None) -> None:
        if hook not in self._hooks:
            return
        method, names = self._hooks[hook]
        if isinstance(event, EvaluateEnd):
            logged = self._runners["eval"].peek()
            figures = {**_episode_figures(event.evaluation_metrics), **logged}
            _merge(event.evaluation_metrics, _placed("train", figures))
        arguments = {name: self._argument(name, hook, event) for name in names}
        if game is not None:
            arguments.update({n: v for n, v in (("episode", game), ("env_index", 0)) if n in names})
        method(**arguments)

    def _argument(self, name: str, hook: str, event: Event) -> Any:
        value = getattr(event, name, None)
        if name == "episode" and isinstance(event, EpisodeEvent):
            return AgentEpisode(event.episode)
        if name == "env" and value is not None:
            return _as_vector(value)
        if value is not None or name in _MAY_BE_NONE:
            return value
        if name == "metrics_logger":
            return self._logger if "algorithm" in _HOOKS[hook] else self._runners[event.source]
        if name == "prev_episode_chunks":
            return []  # the episode is whole
        if name in ("env_runner", "worker"):
            config = StandIn(f"{name}.config", in_evaluation=event.source == "eval")
            return StandIn(name, worker_index=event.runner or 0, config=config)
        return StandIn(name)


def _hooks_of(callback: Any) -> dict[str, tuple[Callable[..., Any], list[str]]]:
    """Return the hooks that the callback defines, each with the arguments to give it."""
    hooks = {}
    for hook in dir(callback):
        if not hook.startswith("on_") or not callable(method := getattr(callback, hook)):
            continue
        name = f"{type(callback).__name__}.{hook}"
        if hook not in _HOOKS:
            hint = nearest(hook, _HOOKS)
            raise TypeError(f"{name} is none of RLlib's hooks; did you mean {hint}?")
        if inspect.iscoroutinefunction(method):
            raise TypeError(f"{name} is async, and RLlib's hooks are not awaited")
        if not _is_rllibs_default(method):
            hooks[hook] = method, _arguments_of(name, method, _HOOKS[hook])
    if not hooks:
        raise TypeError(f"RLlibCallbacks: {callback!r} defines none of RLlib's hooks")
    return hooks


def _is_rllibs_default(method: Any) -> bool:
    where = f"{getattr(method, '__module__', '')}.{getattr(method, '__qualname__', '')}"
    return where.startswith("ray.rllib.callbacks.callbacks.RLlibCallback.")


def _arguments_of(name: str, method: Any, offered: tuple[str, ...]) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    required = [p.name for p in named if p.default is p.empty and p.name not in offered]
    # The old stack's arguments may be asked for, though little can be done with them.
    if unknown := set(required) - {"worker", "base_env", "policies"}:
        raise TypeError(
            f"{name} requires {sorted(unknown)}, but RLlib's hook has {list(offered)}; "
            "a handler that takes an event goes to bus.add itself"
        )
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return [n for n in offered if takes_all or n in {p.name for p in named}] + required


def _as_vector(env: Any) -> Any:
    """RLlib's `env` is always an unwrapped vector environment."""
    if hasattr(env, "num_envs"):
        return getattr(env, "unwrapped", env)
    vector = StandIn("env", envs=[env], num_envs=1)
    vars(vector)["unwrapped"] = vector
    return vector


def _episode_figures(result: Mapping[Any, Any]) -> dict[str, Any]:
    """Pick those that `Metrics` and `Evaluate` give, which RLlib has under `env_runners`."""
    return {key: value for key, value in result.items() if str(key).startswith(_EPISODE_FIGURES)}


def _placed(source: str, figures: dict[Any, Any]) -> dict[Any, Any]:
    for name in reversed(place_of(source)) if figures else ():
        figures = {name: figures}
    return figures


def _merge(into: dict[Any, Any], figures: Mapping[Any, Any]) -> _Places:
    """Add nested figures, and return each dict and key that was written."""
    written: _Places = []
    for key, value in figures.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            written += _merge(into[key], value)
        else:
            into[key] = value
            written.append((into, key))
    return written
