"""Connectors for the learner. They add columns to a time-major `(T, slots, ...)` batch.

A row with `first` set is not a transition: it enters no sum or statistic, and its advantage and
return are 0.
"""

import math
from typing import Any, ClassVar

import numpy as np

from rlbus import kernels
from rlbus.connectors.errors import ConnectorError
from rlbus.connectors.registry import stock
from rlbus.connectors.spaces.derived import check_size
from rlbus.connectors.spaces.layout import as_array
from rlbus.connectors.stock.base import Stock
from rlbus.events import PostprocessTrajectory
from rlbus.kernels.generic import continuing, temporal_differences
from rlbus.utils import arrays
from rlbus.utils.checks import check_count, check_flag, check_number
from rlbus.utils.trees import leaves, map_leaves, tensor_in
from rlbus.utils.types import Array

_FLAGS = ("terminated", "truncated", "first")


class _OnTrajectories(Stock):
    needs_spaces: ClassVar[bool] = False

    def _columns(self, event: PostprocessTrajectory, *numbers: str) -> tuple[list[Array], Array]:
        """Return the named columns and the three flags in one place, and a tensor among them.

        That place is the host, unless some are on a device.
        """
        batch, names = event.postprocessed_batch, (*numbers, *_FLAGS)
        if missing := [name for name in names if name not in batch]:
            raise ConnectorError(
                f"{self.name}: expected the columns {missing}, found {list(batch)}"
            )
        given = tuple(as_array(batch[name], self.keep_tensors) for name in names)
        shape, example = tuple(given[0].shape), tensor_in(given)
        place = example if arrays.is_on_device(example) else None
        columns = []
        for name, column in zip(names, given, strict=True):
            dtype = arrays.dtype_of(column)
            if len(shape) != 2 or column.shape != shape or dtype.kind not in "fiub":
                raise ConnectorError(
                    f"{self.name}: expected {name} to be numbers of shape "
                    f"{shape if len(shape) == 2 else '(T, slots)'}, "
                    f"found {dtype} of shape {tuple(column.shape)}"
                )
            if arrays.is_tensor(column):
                arrays.require_alike(f"{self.name}: {name}", example, column, ConnectorError)
            column = arrays.like(column, place)
            columns.append(arrays.astype(column, bool) if name in _FLAGS else column)
        return columns, example

    def _discounted(self, columns: list[Array], gamma: float, lambda_: float, what: str) -> Array:
        """Return the advantages of rewards, values and next values, followed by the flags."""
        rewards, values, next_values, terminated, truncated, first = columns
        with np.errstate(invalid="ignore"):
            sums = kernels.estimate_advantages(
                rewards, values, next_values, terminated, truncated, first, gamma, lambda_
            )
            if arrays.all_finite(sums):
                return sums
            terms = temporal_differences(rewards, values, next_values, terminated, first, gamma)
        terms = arrays.to_host(terms)
        step, slot = np.unravel_index(np.argmin(np.isfinite(terms)), terms.shape)
        raise ConnectorError(
            f"{self.name}: expected finite {what}, found {terms[step, slot]} at step {step} "
            f"of slot {slot}"
        )


def _as_column(values: Array, example: Array) -> Array:
    return arrays.like(arrays.astype(values, np.float32), example)


@stock
class GeneralAdvantageEstimation(_OnTrajectories):
    """Adds float32 `advantages` and `value_targets`.

    `next_values` bootstraps after truncation and at the end of the batch, not after termination.
    It reads the columns `rewards`, `values`, `next_values`, `terminated`, `truncated` and `first`.

    Args:
        gamma: The discount.
        lambda_: The weight of later steps, from 0 to 1.
        standardize: Whether the transitions' advantages get mean 0 and deviation 1 (ddof 0).

    Raises:
        ConnectorError: A column is missing, has another shape, or is not finite where it is used.
    """

    def __init__(self, gamma: float, lambda_: float, standardize: bool = True) -> None:
        self.gamma = check_number(
            f"{self.name}: gamma", gamma, at_least=0, at_most=1, error=ConnectorError
        )
        self.lambda_ = check_number(
            f"{self.name}: lambda_", lambda_, at_least=0, at_most=1, error=ConnectorError
        )
        self.standardize = check_flag(
            f"{self.name}: standardize", standardize, error=ConnectorError
        )

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        columns, example = self._columns(event, "rewards", "values", "next_values")
        advantages = self._discounted(columns, self.gamma, self.lambda_, "rewards and values")
        targets = arrays.astype(columns[1], float) + advantages
        if self.standardize and math.prod(advantages.shape):
            xp, moved = arrays.namespace(advantages), arrays.astype(~columns[-1], float)
            count = xp.clip(xp.sum(moved), 1.0, None)
            advantages = (advantages - xp.sum(advantages) / count) * moved
            deviation = xp.sqrt(xp.sum(advantages * advantages) / count)
            advantages = advantages / xp.clip(deviation, 1e-4, None)
        event.postprocessed_batch["advantages"] = _as_column(advantages, example)
        event.postprocessed_batch["value_targets"] = _as_column(targets, example)


@stock
class ReturnsToGo(_OnTrajectories):
    """Adds float32 `returns_to_go`: the discounted rewards to the episode's end or the batch's.

    It reads the columns `rewards`, `terminated`, `truncated` and `first`.

    Args:
        gamma: The discount.

    Raises:
        ConnectorError: A column is missing or has another shape, or a reward is not finite.
    """

    def __init__(self, gamma: float) -> None:
        self.gamma = check_number(
            f"{self.name}: gamma", gamma, at_least=0, at_most=1, error=ConnectorError
        )

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        (rewards, *flags), example = self._columns(event, "rewards")
        zeros = arrays.namespace(rewards).zeros_like(rewards)
        returns = self._discounted([rewards, zeros, zeros, *flags], self.gamma, 1.0, "rewards")
        event.postprocessed_batch["returns_to_go"] = _as_column(returns, example)


@stock
class SplitSequences(_OnTrajectories):
    """Adds `sequences`: every `(T, slots, ...)` column as `(rows, max_seq_len, ...)`.

    Rows go by slot and then by time, never span episodes, and are padded on the right with zeros.
    `seq_lens` and `loss_mask` in it say how much of each row is real.

    Args:
        max_seq_len: The length of a row.

    Raises:
        ConnectorError: One of the columns `terminated`, `truncated` and `first` is missing.
    """

    def __init__(self, max_seq_len: int) -> None:
        self.max_seq_len = check_count(
            f"{self.name}: max_seq_len", max_seq_len, 1, error=ConnectorError
        )
        check_size(self.name, self.max_seq_len)

    def on_postprocess_trajectory(self, event: PostprocessTrajectory) -> None:
        flags, _ = self._columns(event)
        terminated, truncated, first = arrays.to_host_together(*flags)  # they decide the shapes
        goes_on = continuing(terminated, truncated, first)
        slots, steps = (~first.T).nonzero()
        order = np.arange(len(steps))
        begins = ~goes_on[steps - 1, slots]  # step 0 looks at the last step, which never goes on
        places = (order - np.maximum.accumulate(order * begins)) % self.max_seq_len
        rows = np.cumsum(places == 0) - 1
        seq_lens = np.bincount(rows).astype(np.int32)

        mask = np.arange(self.max_seq_len) < seq_lens[:, None]
        sources = np.zeros(mask.shape, np.intp)
        sources[rows, places] = steps * first.shape[1] + slots

        def pad(leaf: Any) -> Array:
            column = as_array(leaf, self.keep_tensors)
            flat = arrays.reshape(column, (first.size, *column.shape[2:]))
            taken = arrays.take(flat, sources.ravel())
            zeros = arrays.namespace(taken).zeros_like(taken)
            padded = arrays.where_rows(mask.ravel(), taken, zeros)
            return arrays.reshape(padded, (*mask.shape, *column.shape[2:]))

        sequences = {
            name: map_leaves(pad, column)
            for name, column in event.postprocessed_batch.items()
            if name != "sequences"
            and all(tuple(getattr(x, "shape", ())[:2]) == first.shape for x in leaves(column))
        }
        example = tensor_in(sequences)
        event.postprocessed_batch["sequences"] = {
            **sequences,
            "seq_lens": arrays.like(seq_lens, example),
            "loss_mask": arrays.like(mask, example),
        }
