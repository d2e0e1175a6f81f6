"""The RLlib callback that turns every hook into an event."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import gymnasium
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rlbus import events
from rlbus.adapters.rllib import private
from rlbus.adapters.rllib.episodes import Game
from rlbus.adapters.rllib.owner import STOP_KEY, BusOwner
from rlbus.adapters.rllib.tap import Tap
from rlbus.events import Bus, Event
from rlbus.events.bus.errors import HeldErrors
from rlbus.utils.checks import check_count

# This process's latest owner for each class that `bus_callback` made. It is not kept on the class,
# which Ray pickles whole.
_OWNERS: dict[str, BusOwner] = {}


def bus_callback(make_bus: Callable[[], Bus], *, history: int | None = 1) -> type[RLlibCallback]:
    """Return a class for `config.callbacks(...)` that emits RLlib's hooks as events.

    Stopping the algorithm ends the run and closes the buses.

    Args:
        make_bus: Builds a bus with its handlers. It is called once in the driver and once in each
            remote runner, so Ray must be able to pickle it. Building the algorithm fails if it
            gives a closed bus, or one with a pipeline on it.
        history: How many steps back an episode's observations, actions and infos reach. `None`
            keeps them all.

    Raises:
        TypeError: `make_bus` is no function.
        ValueError: `history` is negative.
    """
    if not callable(make_bus):
        raise TypeError(
            f"bus_callback: expected a function that builds a Bus, found {make_bus!r}; "
            "each process needs a bus of its own"
        )
    history = None if history is None else check_count("history", history, 0)
    settings = {"_make_bus": staticmethod(make_bus), "_history": history, "_key": uuid.uuid4().hex}
    return type("BusCallback", (_Hooks,), {**settings, "__module__": __name__})


def bus_of(algorithm: Algorithm) -> Bus:
    """Return the driver's bus of an algorithm that was built with a `bus_callback`.

    Raises:
        ValueError: The algorithm has no `bus_callback`, or several.
    """
    callbacks = algorithm.callbacks
    listed = callbacks if isinstance(callbacks, list) else [callbacks]
    found = [callback for callback in listed if isinstance(callback, _Hooks)]
    if len(found) != 1:
        raise ValueError(f"expected an algorithm with one bus_callback, found {len(found)}")
    return found[0].join().bus


class _Hooks(RLlibCallback):
    """RLlib builds one for the algorithm, one for each runner, and one for each old policy."""

    _make_bus: ClassVar["staticmethod[[], Bus]"]
    _history: ClassVar[int | None]
    _key: ClassVar[str]

    def __init__(self) -> None:
        self._owner: BusOwner | None = None
        self._runner: Any = None
        self._taps: dict[int | None, Tap] = {}  # by member, or `None` for the whole vector
        self._games: dict[int, Game] = {}
        self._undecided: dict[int, Game] = {}  # those that begin only if a reset ends the last

    def on_algorithm_init(self, *, algorithm: Any, **given: Any) -> None:
        self.join(is_setup=True).begin(algorithm)

    def on_train_result(self, *, result: dict[str, Any], **given: Any) -> None:
        self.join().report(result, given.get("metrics_logger"))

    def on_evaluate_start(self, *, algorithm: Any, **given: Any) -> None:
        self.join().evaluates_on_train_runner = algorithm.eval_env_runner_group is None
        self._emit(events.EvaluateStart, given, algorithm=algorithm, source="eval")

    def on_evaluate_end(self, **given: Any) -> None:
        self.join().evaluates_on_train_runner = False
        self._emit(events.EvaluateEnd, given, source="eval")

    def on_evaluate_offline_start(self, **given: Any) -> None:
        self._emit(events.EvaluateOfflineStart, given, source="eval")

    def on_evaluate_offline_end(self, **given: Any) -> None:
        self._emit(events.EvaluateOfflineEnd, given, source="eval")

    def on_env_runners_recreated(self, **given: Any) -> None:
        self._emit(events.EnvRunnersRecreated, given, source=_source(given["is_evaluation"]))

    def on_workers_recreated(self, **given: Any) -> None:
        self._emit(events.WorkersRecreated, given, source=_source(given["is_evaluation"]))

    def on_offline_eval_runners_recreated(self, **given: Any) -> None:
        self._emit(events.OfflineEvalRunnersRecreated, given, source="eval")

    def on_checkpoint_loaded(self, **given: Any) -> None:
        self.join().announce_restore()

    def on_create_policy(self, **given: Any) -> None:
        self.join(is_setup=True)
        self._emit(events.CreatePolicy, given)

    def on_environment_created(self, *, env_runner: Any, **given: Any) -> None:
        self._serve(env_runner)
        self._abort()  # the environment before this one, if any, has failed
        env, is_multi_agent = env_runner.env, env_runner.config.is_multi_agent
        self._taps[None] = Tap(env, is_vector=True, is_multi_agent=is_multi_agent)
        spaces = env.single_observation_space, env.single_action_space
        if is_multi_agent:
            spaces = _by_agent(env.envs[0].unwrapped)
        self._emit(
            events.EnvironmentCreated,
            given,
            observation_space=spaces[0],
            action_space=spaces[1],
            num_envs=env.num_envs,
            env_runner=env_runner,
        )

    def on_sub_environment_created(self, *, worker: Any, **given: Any) -> None:
        self._serve(worker)
        env, index = given["sub_environment"], given["env_context"].vector_index
        if isinstance(env, gymnasium.Env):
            is_multi_agent = isinstance(env.unwrapped, MultiAgentEnv)
            self._taps[index] = Tap(env, is_vector=False, is_multi_agent=is_multi_agent)
        self._emit(events.SubEnvironmentCreated, given, worker=worker, env_index=index)

    def on_episode_created(self, *, episode: Any, env_index: int, **given: Any) -> None:
        is_multi_agent = self._tap(env_index).is_multi_agent
        fields = {
            **self._address(),
            **{name: given.get(name) for name in ("metrics_logger", "rl_module")},
            "env": given.get("env", given.get("base_env")),
            "env_runner": self._runner,
            "env_index": env_index,
        }
        id_ = episode.id_ if hasattr(episode, "id_") else str(episode.episode_id)  # new, old stack
        owner = self.join()
        game = Game(owner.bus, id_, self._history, is_multi_agent, fields)
        game.is_counted &= owner.counts_each_step
        self._count_unannounced(env_index)
        if env_index in self._games and self._games[env_index].may_outlast_reset:
            self._undecided[env_index] = game
        else:
            self._begin(env_index, game)

    def on_episode_start(self, *, episode: Any, env_index: int, **given: Any) -> None:
        raw = self._tap(env_index).read(env_index)
        if game := self._undecided.pop(env_index, None):
            if self._games[env_index].goes_on(raw, self._tap(env_index).points(env_index)):
                return
            self._begin(env_index, game)
        self._games[env_index].start(raw, episode)

    def on_episode_step(self, *, episode: Any, env_index: int, **given: Any) -> None:
        self._games[env_index].step(self._tap(env_index).read(env_index), episode)

    def on_episode_end(self, *, env_index: int, **given: Any) -> None:
        # The old stack also calls this when an environment crashes, perhaps before any episode.
        if env_index in self._games and not self._games[env_index].may_outlast_reset:
            self._games.pop(env_index).close()

    def on_postprocess_trajectory(self, **given: Any) -> None:
        self._emit(events.PostprocessTrajectory, given)

    def on_sample_end(self, **given: Any) -> None:
        self._serve(given.get("env_runner") or given["worker"])
        for env_index in self._games:
            self._count_unannounced(env_index)
        self._emit(events.SampleEnd, given, env_runner=self._runner)
        owner, logger = self.join(), given.get("metrics_logger")
        if owner.bus.stop_requested and owner.algorithm is None and logger is not None:
            for stop in owner.bus.current_run.stops:
                logger.log_value(STOP_KEY, f"{stop.kind}:{stop.reason}", reduce="item_series")

    def on_learn_on_batch(self, **given: Any) -> None:
        self._emit(events.LearnOnBatch, given)

    def join(self, is_setup: bool = False) -> BusOwner:
        if self._owner is None:
            owner = _OWNERS.get(self._key)
            # Set-up hooks come before an algorithm's own first, so these belong to another one.
            if owner is None or owner.is_over or (is_setup and owner.algorithm is not None):
                owner = _OWNERS[self._key] = BusOwner(self._make_bus)
            self._owner = owner
        return self._owner

    def _begin(self, env_index: int, game: Game) -> None:
        before, self._games[env_index] = self._games.get(env_index), game
        try:
            if before is not None:  # a forced reset, which RLlib does not announce
                before.close()
        finally:
            game.create()

    def _serve(self, runner: Any) -> None:
        """Become this runner's callback."""
        if self._runner is None:
            self.join(is_setup=True).runners.add(self._abort)
            self._runner = runner
            private.watch(runner, "stop", self._stopping)

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        held = HeldErrors()
        held.call(self.join().leave, self._abort)
        with held:
            yield
        held.raise_first()

    def _abort(self) -> None:
        games, self._games, held = self._games, {}, HeldErrors()
        self._undecided.clear()
        for game in games.values():
            held.call(game.close)
        held.raise_first()

    def _count_unannounced(self, env_index: int) -> None:
        """A runner that has enough episodes calls no hook for the rest of that vector step."""
        tap, game = self._taps.get(None), self._games.get(env_index)
        if tap is not None and game is not None and tap.has_unread_step(env_index):
            game.count_dropped(tap.read(env_index))

    def _tap(self, env_index: int) -> Tap:
        tap = self._taps.get(None) or self._taps.get(env_index)
        if tap is None:
            raise RuntimeError(
                f"bus_callback cannot see the raw steps of environment {env_index}: it needs a "
                "gymnasium or multi-agent environment that the runner builds in its own process"
            )
        return tap

    def _address(self) -> dict[str, Any]:
        if self._runner is None:
            return {}
        evaluates = self._runner.config.in_evaluation or self.join().evaluates_on_train_runner
        return {"source": _source(evaluates), "runner": self._runner.worker_index or 0}

    def _emit(self, cls: type[Event], given: dict[str, Any], **fields: Any) -> None:
        """Emit the hook's arguments as the fields of the same names."""
        named = {name: value for name, value in given.items() if hasattr(cls, name)}
        self.join().bus.emit(cls(**{**named, **self._address(), **fields}))


def _source(is_evaluation: bool) -> str:
    return "eval" if is_evaluation else "train"


def _by_agent(env: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    agents = env.possible_agents
    return (
        {agent: env.get_observation_space(agent) for agent in agents},
        {agent: env.get_action_space(agent) for agent in agents},
    )
