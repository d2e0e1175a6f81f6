"""A pipeline as pure functions of a pytree, for `jit`, `scan` and `vmap`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from rlbus.connectors import ConnectorError, Pipeline, PureCall
from rlbus.connectors.pure.chain import DTYPES, ByStage, Chain, Kept
from rlbus.connectors.pure.sums import Sums
from rlbus.connectors.state.statistics import Moments
from rlbus.utils.types import Array, Tree


def functional(pipeline: Pipeline) -> "Functional":
    """Return the pipeline as pure functions, which give what `Stream` gives to float32 rounding.

    They follow its members and settings as they are now. A connector that is frozen never updates
    its statistics. Trajectory connectors have no part in a step, and are left out.

    Args:
        pipeline: One that is set up, of stock connectors and others that have a `pure_form`.

    Raises:
        ConnectorError: A connector has no pure form or no spaces, or is frozen with no statistics.
    """
    return Functional(Chain(pipeline, "functional"))


class PipelineState(NamedTuple):
    statistics: ByStage
    memory: ByStage
    acted: tuple[()] | None = None
    """Neither value has a leaf, so a step knows while it is traced whether `act` came first."""


class Functional:
    """What `functional` returns. Every array has a row for each slot, so put `vmap` outside it.

    The state is a pytree. Its `statistics` are the pipeline's, and the rest is per slot.

    Compiled code cannot raise an error on a value. So where a pipeline would refuse one that is
    not finite, or a category that is out of range, it gives NaN, and no statistic takes the row.
    """

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._constants = jax.tree.map(_narrowed, chain.declared("constants"))
        self._readers = chain.needing("actions", "extras")

    def reset(self, obs: Tree, statistics: ByStage | None = None) -> tuple[PipelineState, Tree]:
        """Begin an episode in every slot. Return the state, and the observations for the policy.

        Args:
            obs: The environment's first observations.
            statistics: Another state's `statistics`. By default it takes the pipeline's, which
                under `jit` are those of the moment when it is traced.
        """
        own = self._chain.statistics(has_float64=_held("float64") == np.float64)
        if statistics is not None and _structure(statistics) != _structure(own):
            raise ConnectorError(
                f"reset: expected the `statistics` of a state of this pipeline, for {list(own)}"
            )
        start = jax.tree.map(jnp.asarray, own if statistics is None else statistics)
        call = _first_call(self._fitted(obs))
        return self._run("step", call, Kept(start, self._blank(len(call.first)))), call.obs

    def act(
        self, state: PipelineState, action: Tree, extras: Mapping[str, Tree] | None = None
    ) -> tuple[PipelineState, Tree]:
        """Return the next state, and the environment's actions.

        Args:
            state: The latest state.
            action: The policy's actions.
            extras: Its other outputs, such as `{"state": ...}` for a `StateBuffer`.
        """
        call = _call(action=action, policy_action=action, extras=extras)
        state = self._run("act", call, _kept(state))
        return state._replace(acted=() if self._readers else None), call.action

    def step(
        self,
        state: PipelineState,
        obs: Tree,
        reward: Array,
        done: Array,
        final_obs: Tree | None = None,
    ) -> tuple[PipelineState, Tree, Array]:
        """Return the next state, the observations to act on, and the rewards to learn from.

        Args:
            state: The latest state.
            obs: The environment's observations. A row that ended holds its next episode's first.
            reward: One number a slot.
            done: Set where an episode ended, by termination or by truncation.
            final_obs: A whole batch, read on the rows that ended, which then enter the statistics.

        Raises:
            ConnectorError: A shape does not fit, or a connector needs `act` to come first.
        """
        # As in a `Stream`, the transitions come first, and then the episodes that begin. Only
        # statistics can tell that from one pass over the rows that go on, which is twice as fast.
        # So each connector gets all three, and `jit` drops whichever nothing depends on.
        obs = self._fitted(obs)
        ending, done = self._transition(state, obs, reward, done, final_obs)
        beginning, going_on = _first_call(obs), _call(obs=obs, first=done, repeated=ending.first)
        beginning.repeated = ~done
        constants, blank = self._constant_arrays(), self._blank(len(done))
        kept = Kept(state.statistics, _where(done, blank, state.memory))
        for stage in self._chain.stages:
            going_on.reward = jnp.where(done, 0, ending.reward)
            ended = stage.run("step", ending, constants, Kept(kept.statistics, state.memory))
            begun = stage.run("step", beginning, constants, Kept(ended.statistics, blank))
            if not (stage.training and stage.form.statistics):
                kept = stage.run("step", going_on, constants, kept)
                continue
            if not stage.form.changes_only_rewards:
                going_on.obs = _where(done, beginning.obs, ending.obs)
            if (label := stage.label) in blank:
                kept.memory[label] = _where(done, begun.memory[label], ended.memory[label])
            kept = Kept(begun.statistics, kept.memory)
        return PipelineState(*kept), going_on.obs, ending.reward

    def next_obs(
        self, state: PipelineState, obs: Tree, reward: Array, done: Array, final_obs: Tree
    ) -> Tree:
        """Return each transition's true next observation as the policy would see it.

        It is for bootstrapping after a truncation. Give it the same arguments as `step`, with the
        state from before that step. Under `jit`, the work that the two share is done once.
        """
        if final_obs is None:
            raise ConnectorError("next_obs: an episode's last observation needs final_obs")
        call, _ = self._transition(state, self._fitted(obs), reward, done, final_obs)
        self._run("step", call, _kept(state))
        return call.obs

    def write_back(self, state: PipelineState) -> None:
        """Give the state's statistics to the pipeline. Those of frozen connectors stay as they are.

        Raises:
            ConnectorError: It is called under `jit`, or the state is that of several seeds, or of
                another pipeline. Nothing changes.
        """
        found = _kept(state).statistics
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(found)):
            raise ConnectorError("write_back changes the pipeline, so call it outside jit and vmap")
        if found.keys() != (expected := self._chain.declared("statistics")).keys():
            raise ConnectorError(
                f"write_back: expected statistics for {list(expected)}, found {list(found)}"
            )
        taken = [
            (stats, _moments(label, found[label][name], connector.statistics_width(stats)))
            for label, connector, form, training in self._chain.stages
            for name, stats in form.statistics.items()
            if training
        ]
        for stats, moments in taken:
            stats.moments = moments

    def _transition(
        self, state: PipelineState, obs: Tree, reward: Array, done: Array, final_obs: Tree | None
    ) -> tuple[PureCall, Array]:
        """Return the call in which each row that ended holds its episode's last observation."""
        memory = _kept(state).memory
        if state.acted is None and self._readers:
            raise ConnectorError(
                f"{self._readers[0]} shows the policy what it gave, so each step needs "
                "state, action = fn.act(state, policy_action) before it"
            )
        rows = _count_rows(obs)
        for leaf in jax.tree.leaves(memory):
            if leaf.shape[0] != rows:
                raise ConnectorError(
                    f"functional: expected the state's {leaf.shape[0]} rows, found {rows}"
                )
        reward = _column("reward", reward, rows).astype(jnp.float32)
        done = _column("done", done, rows).astype(bool)
        call = _call(obs=obs, reward=reward, first=jnp.zeros(rows, bool), repeated=done)
        if final_obs is not None:
            call.obs = _where(done, self._fitted(final_obs), obs)
            call.repeated = call.first
        return call, done

    def _blank(self, rows: int) -> ByStage:
        """Return the memory of episodes that are about to begin."""
        return {
            label: {name: jnp.zeros((rows, *x.shape), _held(x.dtype)) for name, x in named.items()}
            for label, named in self._chain.declared("memory").items()
        }

    def _constant_arrays(self) -> Tree:
        return jax.tree.map(jnp.asarray, self._constants)

    def _run(self, hook: str, call: PureCall, kept: Kept) -> PipelineState:
        return PipelineState(*self._chain.run(hook, call, self._constant_arrays(), kept))

    def _fitted(self, obs: Tree) -> Tree:
        layout = self._chain.fit.layout
        fitted = self._chain.fit(_call(), obs)
        for index, (leaf, space) in enumerate(zip(layout.split(obs), layout.leaves, strict=True)):
            if space.dtype.kind != "f" and jnp.issubdtype(leaf.dtype, jnp.floating):
                raise ConnectorError(
                    f"{layout.name(index)}: expected dtype {space.dtype}, found {leaf.dtype}"
                )
        return layout.join(fitted)


class _Call(PureCall):
    def update(self, name: str, rows: Array, left_out: Array) -> None:
        # A gradient through a simulator must treat the statistics as constants.
        super().update(name, jax.lax.stop_gradient(rows), left_out)


def _call(**values: Any) -> PureCall:
    return _Call(jnp, {name: _held(name) for name in DTYPES}, **values)


def _first_call(obs: Tree) -> PureCall:
    first = jnp.ones(_count_rows(obs), bool)
    return _call(obs=obs, reward=jnp.zeros(first.shape, jnp.float32), first=first, repeated=~first)


def _where(rows: Array, chosen: Tree, others: Tree) -> Tree:
    return jax.tree.map(functools.partial(_call().where, rows), chosen, others)


def _held(dtype: Any) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _narrowed(constant: Any) -> NDArray[Any]:
    """Return a constant in a dtype that JAX has. A bound that is past its range is none."""
    array = np.asarray(constant)
    if (dtype := _held(array.dtype)).kind in "iu":
        array = np.clip(array, np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype)


def _structure(tree: Tree) -> object:
    return jax.tree.structure(tree)


def _count_rows(obs: Tree) -> int:
    counts = {leaf.shape[0] for leaf in jax.tree.leaves(obs)}
    if len(counts) != 1:
        raise ConnectorError(f"functional: expected obs of one length, found {sorted(counts)} rows")
    return int(counts.pop())


def _column(name: str, values: Array, rows: int) -> Array:
    if (array := jnp.asarray(values)).shape != (rows,):
        raise ConnectorError(f"functional: expected {name} of shape {(rows,)}, found {array.shape}")
    return array


def _kept(state: Any) -> Kept:
    if not isinstance(state, PipelineState):
        raise TypeError(f"expected the state that reset gave, found a {type(state).__name__}")
    return Kept(state.statistics, state.memory)


def _moments(label: str, sums: Sums, width: int | None) -> Moments:
    if sums.samples.high.ndim:
        raise ConnectorError(
            "write_back: this is the state of several seeds, and a pipeline holds one's "
            "statistics; pass jax.tree.map(lambda leaf: leaf[0], state) for the first"
        )
    moments = Moments.from_data(sums.to_data(), label)
    if moments.samples and width not in (None, len(moments.mean)):
        raise ConnectorError(
            f"{label}: expected statistics of {width} values, found {len(moments.mean)}"
        )
    return moments
